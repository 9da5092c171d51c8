"""Making text from users and guests safe to show, and keeping it within bounds."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str, limit: int = 4000, keep: str = "") -> str:
    """Spell out control characters other than those in `keep`, and cut the text at `limit`."""
    shown = "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text[:limit])
    return shown + "…" if len(text) > limit else shown


def wellformed(text: str) -> str:
    """A path that is not UTF-8 holds lone surrogates, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()


def quoted(text: str) -> str:
    """A short value in quotes, for use inside a message."""
    return f"'{printable(text, 200)}'"


def some_of(names: Sequence[str], most: int = 5) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - most} more" if names[most:] else ""
    return ", ".join(printable(name, 300) for name in names[:most]) + more


def format_duration(seconds: float) -> str:
    """Write a time as settings spell it, in the largest unit that divides it."""
    for unit, length in (("h", 3600), ("m", 60)):
        if seconds >= length and seconds % length == 0:
            return f"{seconds // length:g}{unit}"
    return f"{seconds:g}s"


def format_size(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{round(size / (1 << power), 1):g}{unit}"
    return f"{size}B"


class TailBuffer:
    """The end of a stream of bytes, for quoting in an error."""

    def __init__(self, limit: int = 4000) -> None:
        self._limit = limit
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data[-self._limit :])[-self._limit :]

    def text(self, lines: int = 12) -> str:
        last = self._data.decode(errors="replace").strip().splitlines()[-lines:]
        return printable("\n".join(last), self._limit, keep="\n")


class HeadTailBuffer:
    """The start and the end of a stream of bytes, with a count of what lay between."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._start = bytearray()
        self._end = bytearray()
        self.omitted = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        excess = len(self._end) - self._half
        if excess > 0:
            del self._end[:excess]
            self.omitted += excess

    def text(self) -> str:
        gap = f"\n[… {self.omitted:,} bytes cut …]\n".encode() if self.omitted else b""
        return (self._start + gap + self._end).decode(errors="replace")
