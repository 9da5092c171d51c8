"""A copy's changes as a unified diff, for people to read."""

import difflib
from collections.abc import Iterator, Sequence

from ..text import format_size, printable
from .copies import Change, Copy
from .tree import Stamp, Tree

# The comparison's time grows with the square of the lines.
MAX_FILE_BYTES = 512 << 10
MAX_FILE_LINES = 5000
MAX_LINES = 30_000


def patch(copy: Copy, changes: Sequence[Change]) -> str:
    """Control characters are spelled out, so that no line can hide another."""
    shown, lines_left = [], MAX_LINES
    for change in (change for change in changes if not change.held):
        if lines_left <= 0:
            shown.append("… and more. Name the files that you want to see.")
            break
        masked = copy.masked_text(change.path)  # a guest may ask for the diff too
        old = _lines(copy.real, change.path, change.real) if masked is None else masked.splitlines()
        new = _lines(copy.files, change.path, change.copy)
        lines_left -= len(old or ()) + len(new or ()) + 5
        shown += [printable(line, MAX_FILE_BYTES, keep="\t") for line in _describe(change, old, new)]
    return "\n".join(shown)


def _describe(change: Change, old: list[str] | None, new: list[str] | None) -> Iterator[str]:
    if change.copy and change.copy.is_program != bool(change.real and change.real.is_program):
        yield f"{change.path} {'becomes' if change.copy.is_program else 'is no longer'} executable"
    if old is None or new is None:
        before, after = (format_size(stamp.size) if stamp else "nothing" for stamp in (change.real, change.copy))
        yield f"{change.path} is not text, or is too long to show: {before} becomes {after}"
    else:
        source, target = (f"a/{change.path}" if change.real else "", f"b/{change.path}" if change.copy else "")
        yield from difflib.unified_diff(old, new, source or "/dev/null", target or "/dev/null", lineterm="")


def _lines(tree: Tree, path: str, stamp: Stamp | None) -> list[str] | None:
    if stamp is None:
        return []
    try:
        with tree.open(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES or b"\0" in data or data.count(b"\n") > MAX_FILE_LINES:
            return None
        *lines, last = data.decode().split("\n")
    except (OSError, UnicodeDecodeError):
        return None
    return [*lines, f"{last}  (no newline at the end)"] if last else lines
