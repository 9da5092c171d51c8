"""Asking a Python on the host where its code lives."""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ..errors import SandboxError
from ..text import TailBuffer, printable

log = logging.getLogger(__name__)

VARIABLES = ("PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH")

_PROBE = Path(__file__).with_name("probe.py").read_text()


class Interpreter(msgspec.Struct):
    """The folders of one Python installation, as `probe.py` reports them."""

    executable: str
    """The real program, behind any virtual environment."""
    prefix: str
    base_prefixes: list[str]
    site_folders: list[str]
    watched: list[str]
    """The folders whose change makes this description stale."""
    user_programs: str | None
    sources: list[str]
    """The other folders that this Python imports from."""
    packages: list[str]
    """Single packages and modules that editable installs point to."""
    scripts: list[str] = []
    """The commands that its packages installed, and that run on it."""

    @property
    def is_virtual(self) -> bool:
        return self.prefix not in self.base_prefixes


_known: dict[object, tuple[list[int], Interpreter]] = {}


def search_path(text: str | None) -> list[str]:
    """List the absolute entries of a PATH-like variable. A relative entry would mean the workspace."""
    return [os.path.normpath(entry) for entry in (text or "").split(":") if os.path.isabs(entry)]


def describe(python: str, home: str, variables: Mapping[str, str]) -> Interpreter:
    """Describe a Python by running it. The result is cached until one of its site folders changes."""
    if not os.path.exists(python):
        hint = "Make that environment again, or remove its entry with `jupyter kernelspec remove`."
        raise SandboxError("bad_python", printable(f"The kernel's Python, {python}, is no longer there."), hint)
    env = {name: variables[name] for name in VARIABLES if variables.get(name)} | {"HOME": home}
    env |= {name: ":".join(search_path(env[name])) for name in env if name.endswith("PATH")}
    key = python, os.path.realpath(python), tuple(env.items())
    if key in _known and _known[key][0] == _stamp(_known[key][1]):
        return _known[key][1]
    interpreter = _probe(python, env)
    folders = [interpreter.user_programs] if interpreter.user_programs else []
    if interpreter.prefix != "/usr":
        folders.append(f"{interpreter.prefix}/bin")
    interpreter.scripts = [script for folder in folders for script in _scripts(folder)]
    _known[key] = _stamp(interpreter), interpreter
    log.debug("Probed the Python %r, whose prefix is %r", python, interpreter.prefix)
    return interpreter


def warm_up(home: str) -> None:
    """Fill the cache for the gateway's own Python, which is what most callers ask about."""
    with contextlib.suppress(SandboxError):
        describe(sys.executable, home, {name: value for name, value in os.environ.items() if name.endswith("PATH")})


def _probe(python: str, env: dict[str, str]) -> Interpreter:
    stderr = TailBuffer()
    try:
        # It runs in the root folder, so that nothing in a workspace is imported on the host.
        process = subprocess.run([python, "-S", "-c", _PROBE], env=env, cwd="/", capture_output=True, timeout=60)
        stderr.add(process.stderr)
        return msgspec.json.decode(process.stdout.rstrip().rpartition(b"\n")[2], type=Interpreter)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise SandboxError(
            "bad_python",
            f"Could not ask {python} about its packages: {stderr.text(lines=2) or error}",
            "The kernel's Python must exist and be 3.9 or newer.",
        ) from None


def _stamp(interpreter: Interpreter) -> list[int]:
    return [os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in interpreter.watched]


def _scripts(folder: str) -> list[str]:
    """List the scripts in a folder whose first line runs a Python."""
    found = []
    for path in sorted(Path(folder).glob("*")):
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                start = file.read(512).split(b"\n")[:2]
        except OSError:
            continue
        # Where the interpreter's path is long or has spaces, pip writes a shell line that runs it.
        line = start[-1] if start[-1].startswith(b"'''exec'") else start[0]
        if start[0].startswith(b"#!") and b"/python" in line and not path.name.startswith("python"):
            found.append(str(path))
    return found
