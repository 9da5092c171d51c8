"""Reading the gateways' logs.

Each gateway writes to KEY.log beside its socket, and renames that file to KEY.log.1 when it grows large. The files
outlast the gateway. A record begins with a line such as

    2030-01-31 09:00:00,123 DEBUG [0123abcd] sandbox_kernel.gateway.pool: message

Any other line, such as one of a traceback, belongs to the record before it. A line may hold text from a guest, so
escape it before you show it.
"""

import contextlib
import heapq
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_RECORD_START = re.compile(
    r"(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[,.]\d+) (?P<level>[A-Z]+) +(?:\[(?P<sandbox>[^\]]*)\] )?"
)
_ROUTINE_LEVELS = ("DEBUG", "INFO")


@dataclass(frozen=True)
class LogLine:
    text: str
    time: str
    """The time of the line's record, as written. It is empty for a line before the first record."""
    sandbox: str | None
    """The id of the sandbox that the line's record is about, if any."""


class LogReader:
    """Reads the logs of all gateways in a runtime folder, and follows them as they grow and rotate."""

    def __init__(self, runtime: Path) -> None:
        self._runtime = runtime
        self._logs: dict[str, _RotatingLog] = {}

    def read(self, include_unfinished: bool = False) -> list[LogLine]:
        """Return the lines written since the last call, oldest first.

        A last line with no newline is held for the next call, unless `include_unfinished` is true.
        """
        for path in sorted(self._runtime.glob("*.log*")):
            name = path.name.removesuffix(".1")
            if name.endswith(".log") and name not in self._logs:
                self._logs[name] = _RotatingLog(self._runtime / name)
        by_gateway = [log.read(include_unfinished) for log in self._logs.values()]
        return list(heapq.merge(*by_gateway, key=lambda line: line.time))

    def close(self) -> None:
        for log in self._logs.values():
            log.close()


class _RotatingLog:
    """One gateway's log. Its files are held open, so that a rotation neither loses nor repeats a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[int, BinaryIO] = {}
        """By inode, oldest first."""
        self._unfinished = b""
        self._time = ""
        self._sandbox: str | None = None

    def read(self, include_unfinished: bool) -> list[LogLine]:
        self._open_new_files()
        data = self._unfinished
        for inode, file in list(self._files.items()):
            status = os.fstat(file.fileno())
            if status.st_size < file.tell():  # someone emptied the file
                file.seek(0)
            data += file.read()
            if status.st_nlink == 0:
                del self._files[inode]
                file.close()
        if include_unfinished and data and not data.endswith(b"\n"):
            data += b"\n"
        *lines, self._unfinished = data.split(b"\n")
        return [self._parse(line.decode(errors="backslashreplace")) for line in lines]

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _open_new_files(self) -> None:
        for path in (self._path.with_suffix(".log.1"), self._path):
            with contextlib.suppress(FileNotFoundError):
                file = path.open("rb")
                inode = os.fstat(file.fileno()).st_ino
                if inode in self._files:
                    file.close()
                else:
                    self._files[inode] = file

    def _parse(self, text: str) -> LogLine:
        if start := _RECORD_START.match(text):
            self._time = start["time"]
            self._sandbox = start["sandbox"]
        return LogLine(text, self._time, self._sandbox)


def problems_in(data: bytes) -> str:
    """Return a part of a log without its debug and info messages, to quote in an error.

    A crash writes its traceback with no record of its own, so every line that does not begin a record is kept.
    """
    kept = []
    for line in data.decode(errors="replace").splitlines():
        start = _RECORD_START.match(line)
        if not (start and start["level"] in _ROUTINE_LEVELS):
            kept.append(line)
    return "\n".join(kept)
