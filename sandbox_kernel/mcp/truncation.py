"""Fitting a reply into a model's context. Each long value keeps its start and end, and every cut is reported."""

import re
from typing import Any

import msgspec

from ..text import printable

MAX_BYTES = 30_000
"""The limit for a result's text, and separately for its structured content."""
MAX_DEPTH = 20
_MIN_VALUE_BYTES = 200
"""No value is cut shorter than this. If there are too many values for that, whole ones are left out."""
_UNLIMITED = 1 << 60
_GAP = re.compile(rb"\n\[\xe2\x80\xa6 ([0-9][0-9,]{0,24}) bytes cut \xe2\x80\xa6\]\n")


def cut(text: str, limit: int) -> str:
    """Cut the middle out of a text that is over `limit` bytes. The count in the marker includes earlier cuts there."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return text
    half = max(limit - 40, 2) // 2
    start = data[:half].decode(errors="ignore")
    end = data[-half:].decode(errors="ignore")
    middle = data[len(start.encode()) : len(data) - len(end.encode())]
    omitted = len(middle) + sum(int(gap[1].replace(b",", b"")) - len(gap[0]) for gap in _GAP.finditer(middle))
    return f"{start}\n[… {omitted:,} bytes cut …]\n{end}"


def fit(reply: dict[str, Any], limit: int = MAX_BYTES) -> dict[str, Any]:
    """Shrink a reply to about `limit` bytes. If anything is cut, add the key `cut`, with a line for each part."""
    notes: list[str] = []
    fitted: dict[str, Any] = _fit(reply, limit, (), notes)
    return fitted | {"cut": list(dict.fromkeys(notes))[:10]} if notes else fitted


def _fit(value: Any, limit: int, path: tuple[str, ...], notes: list[str]) -> Any:
    where = printable(".".join(path[:3]), 60)
    if isinstance(value, str):
        room = limit * len(value.encode()) // _size(value)  # JSON needs six bytes for a control character
        if _size(value) > limit and (kept := cut(value, max(room, _MIN_VALUE_BYTES))) != value:
            notes.append(f"{where}: its middle was cut")
            return kept
    if not isinstance(value, dict | list):
        return value
    if len(path) >= MAX_DEPTH:
        notes.append(f"{where}: it is nested too deeply")
        return None
    if isinstance(value, dict):
        items = [(cut(key, _MIN_VALUE_BYTES), item) for key, item in value.items()]
    else:
        items = [("", item) for item in value]
    sizes = [len(key) + _size(item) for key, item in items]
    # Keep every field of the reply and of its records, because the view reads them.
    if sum(sizes) > limit and (len(items) > 64 or isinstance(value, list) or len(path) > 2):
        head = _count_that_fit(sizes, limit // 2) or 1
        tail = _count_that_fit(sizes[head:][::-1], limit // 2)
        if left_out := len(items) - head - tail:
            notes.append(f"{where}: {left_out:,} of {len(items):,} entries were left out, after the first {head}")
            del items[head : head + left_out], sizes[head : head + left_out]
    share = _fair_share(sizes, limit)
    fitted = [
        (key, _fit(item, share - len(key) if size > share else _UNLIMITED, (*path, key or "*"), notes))
        for (key, item), size in zip(items, sizes, strict=True)
    ]
    return dict(fitted) if isinstance(value, dict) else [item for _, item in fitted]


def _size(value: object) -> int:
    return len(msgspec.json.encode(value)) + 4


def _count_that_fit(sizes: list[int], limit: int) -> int:
    """Return how many of the first items fit in `limit`, if each is cut to at most a quarter of it."""
    most = max(limit // 4, _MIN_VALUE_BYTES)
    for count, size in enumerate(sizes):
        limit -= min(size, most)
        if limit < 0:
            return count
    return len(sizes)


def _fair_share(sizes: list[int], limit: int) -> int:
    """Return the most that one item may use, once all smaller items have got what they need."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > limit:
            return limit // left
        limit -= size
    return max(sizes, default=0)
