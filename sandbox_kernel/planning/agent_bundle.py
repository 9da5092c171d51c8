"""The code that the gateway delivers to each box, so that an image needs nothing of ours installed."""

import importlib.machinery
import importlib.util
import io
import json
import marshal
import os
import signal
import zipfile
from collections.abc import Callable
from pathlib import Path

from ..api.operations import grammar
from ..wire import records

READY = b"sandbox agent\n"
"""What the guest agent writes first, once it can serve."""

_ROOT = Path(__file__).parent.parent
_FILES = (
    "errors.py",
    "magics/*.py",
    "text.py",
    "views/*.py",
    "guest/**/*.py",
    "wire/__init__.py",
    "wire/mux.py",
    "wire/filenames.py",
    "wire/records.py",
)

# The box's command. Its syntax is plain enough for any Python 3 to reach the version check.
BOOTSTRAP = f"""\
import os, sys
if sys.version_info < (3, 9):
    sys.exit("This is Python %d.%d, which is too old." % sys.version_info[:2])
def read(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or os._exit(1)
    return data
with open({records.BUNDLE!r}, "wb") as file:
    file.write(read(int.from_bytes(read(4), "big")))
sys.path.insert(0, {records.BUNDLE!r})
from {records.PACKAGE}.guest.agent.main import main
main({READY!r})
"""


def build() -> bytes:
    """Return what BOOTSTRAP reads: a zip file, after its length. A guest on another Python ignores the bytecode."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        bundle.writestr(f"{records.PACKAGE}/__init__.py", "")
        bundle.writestr(f"{records.PACKAGE}/{records.GRAMMAR}", json.dumps(grammar()))
        sources = {path.relative_to(_ROOT): path for pattern in _FILES for path in sorted(_ROOT.glob(pattern))}
        bundle.writestr(f"{records.PACKAGE}/cloudpickle/__init__.py", "")
        for relative, path in (sources | _cloudpickle()).items():
            name = f"{records.PACKAGE}/{relative}"
            code = importlib.machinery.SourceFileLoader(name, str(path)).get_code(name)
            unchecked_header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
            bundle.writestr(name, path.read_bytes())
            bundle.writestr(name + "c", unchecked_header + marshal.dumps(code))
    data = archive.getvalue()
    return len(data).to_bytes(4, "big") + data


def build_aside() -> Callable[[], bytes]:
    """Start `build` in a forked process, and return a function that waits for its result.

    Another core then compiles the bundle while the gateway imports its own code. Call this before any thread starts.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if this signal were ignored, waitpid would get no status
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(reader)
            with open(writer, "wb") as pipe:
                pipe.write(build())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)

    def result() -> bytes:
        with open(reader, "rb") as pipe:
            data = pipe.read()
        return build() if os.waitpid(pid, 0)[1] else data

    return result


def _cloudpickle() -> dict[Path, Path]:
    """Return cloudpickle's file by its path in the bundle. Saved variables name that path, so it must not change."""
    found = importlib.util.find_spec("cloudpickle")
    assert found and found.origin
    return {Path("cloudpickle/cloudpickle.py"): Path(found.origin).with_name("cloudpickle.py")}
