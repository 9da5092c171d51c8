"""Asking a Python on the host where its code lives."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ..errors import SandboxError
from ..text import TailBuffer, printable

VARIABLES = ("PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH")

_PROBE = Path(__file__).with_name("probe.py").read_text()


class Interpreter(msgspec.Struct):
    executable: str
    """The real program, behind any virtual environment."""
    prefix: str
    base_prefixes: list[str]
    site_folders: list[str]
    watched: list[str]
    """Folders whose change makes this description stale."""
    user_programs: str | None
    sources: list[str]
    """Other folders that it imports from."""
    packages: list[str]
    """Single packages and modules that editable installs point to."""
    scripts: list[str] = []
    """Commands that its packages installed, which run on it."""

    @property
    def is_virtual(self) -> bool:
        return self.prefix not in self.base_prefixes


_known: dict[object, tuple[list[int], Interpreter]] = {}


def search_path(text: str | None) -> list[str]:
    """The absolute entries of a PATH-like variable. The others would mean the workspace."""
    return [os.path.normpath(entry) for entry in (text or "").split(":") if os.path.isabs(entry)]


def describe(python: str, home: str, variables: Mapping[str, str]) -> Interpreter:
    if not os.path.exists(python):
        hint = "Make that environment again, or remove its entry with `jupyter kernelspec remove`."
        raise SandboxError("bad_python", printable(f"The kernel's Python, {python}, is no longer there."), hint)
    env = {name: variables[name] for name in VARIABLES if variables.get(name)} | {"HOME": home}
    env |= {name: ":".join(search_path(env[name])) for name in env if name.endswith("PATH")}
    key = python, os.path.realpath(python), tuple(env.items())
    if key in _known and _known[key][0] == _stamp(_known[key][1]):
        return _known[key][1]
    interpreter = _probe(python, env)
    folders = [f"{interpreter.prefix}/bin"] if interpreter.prefix != "/usr" else []
    interpreter.scripts = [s for f in (interpreter.user_programs, *folders) if f for s in _scripts(f)]
    _known[key] = _stamp(interpreter), interpreter
    return interpreter


def warm_up(home: str) -> None:
    """Describe our own Python, as a caller with no unusual variables will ask for it."""
    with contextlib.suppress(SandboxError):
        describe(sys.executable, home, {name: value for name, value in os.environ.items() if name.endswith("PATH")})


def _probe(python: str, env: dict[str, str]) -> Interpreter:
    said = TailBuffer()
    try:
        # From the root folder, so that nothing in a workspace is imported on the host.
        done = subprocess.run([python, "-S", "-c", _PROBE], env=env, cwd="/", capture_output=True, timeout=60)
        said.add(done.stderr)
        return msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=Interpreter)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise SandboxError(
            "bad_python",
            f"Could not ask {python} about its packages: {said.text(lines=2) or error}",
            "The kernel's Python must exist and be 3.9 or newer.",
        ) from None


def _stamp(interpreter: Interpreter) -> list[int]:
    return [os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in interpreter.watched]


def _scripts(folder: str) -> list[str]:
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
