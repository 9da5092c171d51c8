"""Helpers that make text from users and guests safe to show, and limit its length."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str, limit: int = 4000, keep: str = "") -> str:
    """Escape control characters other than those in `keep`, and cut the text at `limit`."""
    shown = "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text[:limit])
    return shown + "…" if len(text) > limit else shown


def wellformed(text: str) -> str:
    """Escape lone surrogates, which JSON cannot carry. A path that is not UTF-8 has them."""
    return text.encode(errors="backslashreplace").decode()


def quoted(text: str) -> str:
    """Return the text in quotes, escaped and cut short, for use inside a message."""
    return f"'{printable(text, 200)}'"


def some_of(names: Sequence[str], most: int = 5) -> str:
    """List the first `most` names, and say how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(printable(name, 300) for name in names[:most]) + more


def format_duration(seconds: float) -> str:
    """Format a duration as the settings do, in the largest unit that divides it."""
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
    """The last bytes of a stream, for quoting in an error."""

    def __init__(self, limit: int = 4000) -> None:
        self._limit = limit
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data[-self._limit :])[-self._limit :]

    def text(self, lines: int = 12) -> str:
        last = self._data.decode(errors="replace").strip().splitlines()[-lines:]
        return printable("\n".join(last), self._limit, keep="\n")


class HeadTailBuffer:
    """The first and the last bytes of a stream, with a count of the bytes that were omitted between them."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.omitted = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = len(self._tail) - self._half
        if excess > 0:
            del self._tail[:excess]
            self.omitted += excess

    def text(self) -> str:
        gap = f"\n[… {self.omitted:,} bytes cut …]\n".encode() if self.omitted else b""
        return (self._head + gap + self._tail).decode(errors="replace")
