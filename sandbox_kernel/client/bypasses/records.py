"""A server's facts, in a file beside the one by which Jupyter lists that server."""

import contextlib
import json
import os
from pathlib import Path

import msgspec
import psutil
from jupyter_core.paths import jupyter_runtime_dir, secure_write

from .facts import Facts, chosen, of_this_process

_CLOCK_SLACK = 2
"""Seconds. A process's start is reckoned from the boot's, which is known to the second."""


def record(facts: Facts) -> None:
    """Called by a server."""
    file = _file(os.getpid())
    with secure_write(str(draft := file.with_suffix(".part")), binary=True) as output:
        # A path that is not UTF-8 can be written only with escapes.
        output.write(json.dumps(msgspec.to_builtins(facts)).encode())
    draft.replace(file)


def forget() -> None:
    with contextlib.suppress(OSError):
        _file(os.getpid()).unlink()


def running_servers() -> list[Facts]:
    """One that has left no record gets this process's facts, with its own address and variables."""
    found = []
    for listing in sorted(Path(jupyter_runtime_dir()).glob("jpserver-*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, psutil.Error):
            said = json.loads(listing.read_bytes())
            process = psutil.Process(said["pid"])
            if process.uids().real == os.getuid() and _is_written_by(process, listing):
                found.append(_recorded(process) or _guessed(process, str(said["base_url"])))
    return found


def _recorded(process: psutil.Process) -> Facts | None:
    with contextlib.suppress(OSError, ValueError):
        if _is_written_by(process, file := _file(process.pid)):
            return msgspec.convert(json.loads(file.read_bytes()), Facts)
    return None


def _guessed(process: psutil.Process, base_url: str) -> Facts:
    return msgspec.structs.replace(of_this_process(), base_url=base_url, variables=chosen(process.environ()))


def _is_written_by(process: psutil.Process, file: Path) -> bool:
    """A killed server leaves its files, and in a container the next one has the same id."""
    return process.status() != psutil.STATUS_ZOMBIE and file.stat().st_mtime > process.create_time() - _CLOCK_SLACK


def _file(pid: int) -> Path:
    return Path(jupyter_runtime_dir(), f"sandbox-server-{pid}.json")
