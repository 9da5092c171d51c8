"""Fitting a reply into a model's context. Both ends of each long thing are kept, and what was cut is said."""

import re
from typing import Any

import msgspec

from ..text import printable

MAX_BYTES = 30_000
"""Of a result's text, and again of its structured content."""
MAX_DEPTH = 20
_LEAST = 200
"""A value is not cut below this. Where there are too many for that, whole ones are left out."""
_ALL = 1 << 60
_GAP = re.compile(rb"\n\[\xe2\x80\xa6 ([0-9][0-9,]{0,24}) bytes cut \xe2\x80\xa6\]\n")


def cut(text: str, limit: int) -> str:
    """As `HeadTailBuffer`. The count takes in what an earlier cut took from the same middle."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return text
    half = max(limit - 40, 2) // 2
    start, end = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    middle = data[len(start.encode()) : len(data) - len(end.encode())]
    omitted = len(middle) + sum(int(gap[1].replace(b",", b"")) - len(gap[0]) for gap in _GAP.finditer(middle))
    return f"{start}\n[… {omitted:,} bytes cut …]\n{end}"


def fit(reply: dict[str, Any], limit: int = MAX_BYTES) -> dict[str, Any]:
    """With `cut` added if anything was: a line for each part."""
    notes: list[str] = []
    fitted: dict[str, Any] = _fit(reply, limit, (), notes)
    return fitted | {"cut": list(dict.fromkeys(notes))[:10]} if notes else fitted


def _fit(value: Any, limit: int, path: tuple[str, ...], notes: list[str]) -> Any:
    where = printable(".".join(path[:3]), 60)
    if isinstance(value, str):
        room = limit * len(value.encode()) // _size(value)  # JSON spells a control character in six bytes
        if _size(value) > limit and (kept := cut(value, max(room, _LEAST))) != value:
            notes.append(f"{where}: its middle was cut")
            return kept
    if not isinstance(value, dict | list):
        return value
    if len(path) >= MAX_DEPTH:
        notes.append(f"{where}: it is nested too deeply")
        return None
    items = [(cut(key, _LEAST), item) for key, item in value.items()] if isinstance(value, dict) else None
    items = [("", item) for item in value] if items is None else items
    sizes = [len(key) + _size(item) for key, item in items]
    # A reply's own fields all stay, and so do those of its records, since its view reads them.
    if sum(sizes) > limit and (len(items) > 64 or isinstance(value, list) or len(path) > 2):
        head = _room_for(sizes, limit // 2) or 1
        tail = _room_for(sizes[head:][::-1], limit // 2)
        if left_out := len(items) - head - tail:
            notes.append(f"{where}: {left_out:,} of {len(items):,} entries were left out, after the first {head}")
            del items[head : head + left_out], sizes[head : head + left_out]
    share = _fair_share(sizes, limit)
    fitted = [
        (key, _fit(item, share - len(key) if size > share else _ALL, (*path, key or "*"), notes))
        for (key, item), size in zip(items, sizes, strict=True)
    ]
    return dict(fitted) if isinstance(value, dict) else [item for _, item in fitted]


def _size(value: object) -> int:
    return len(msgspec.json.encode(value)) + 4


def _room_for(sizes: list[int], limit: int) -> int:
    """How many fit, if each is cut to a quarter of the room at most."""
    most = max(limit // 4, _LEAST)
    for count, size in enumerate(sizes):
        if (limit := limit - min(size, most)) < 0:
            return count
    return len(sizes)


def _fair_share(sizes: list[int], limit: int) -> int:
    """The most that any one may have, once those that need less have had theirs."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > limit:
            return limit // left
        limit -= size
    return max(sizes, default=0)
