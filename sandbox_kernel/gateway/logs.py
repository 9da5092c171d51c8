"""The gateway's log. Every record names the sandbox that the work was for. `client/gateway_log.py` reads the files."""

import contextlib
import logging
import os
import sys
from contextvars import ContextVar
from pathlib import Path

MAX_BYTES = 4 << 20
"""The size at which a log is renamed to NAME.1, replacing the one before."""
NO_SANDBOX = "-"
_FORMAT = "%(asctime)s %(levelname)s [%(sandbox)s] %(name)s: %(message)s"

current_sandbox: ContextVar[str] = ContextVar("current_sandbox", default=NO_SANDBOX)
"""The id of the sandbox that the current task works for. Tasks and threads inherit it from their creator."""


class SandboxFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__(_FORMAT)

    def format(self, record: logging.LogRecord) -> str:
        record.sandbox = current_sandbox.get()
        return super().format(record)


class _RotatingStderr(logging.Handler):
    """Writes to stderr, which is the log file, so that a crash's traceback ends up among the records."""

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        # A full disk or a removed folder must not disturb a sandbox.
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), f"{self.format(record)}\n".encode(errors="backslashreplace"))
            if self._path and os.fstat(sys.stderr.fileno()).st_size > MAX_BYTES:
                self._path.replace(f"{self._path}.1")
                redirect_output(self._path)


def configure(path: Path | None = None) -> None:
    """Log the product's debug records, and libraries' warnings, to stderr. `path` is the file behind stderr."""
    handler = _RotatingStderr(path)
    handler.setFormatter(SandboxFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("sandbox_kernel").setLevel(logging.DEBUG)


def redirect_output(path: Path) -> None:
    """Append this process's stdout and stderr to a file."""
    with path.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
