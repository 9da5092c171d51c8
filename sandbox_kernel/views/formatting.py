"""The pieces that views are made of. Each returns text that is safe to print, whatever a guest put into it."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Union

from ..text import printable


class Table:
    """Rows under a heading, as text for a terminal or as HTML for a notebook. None is shown as an empty cell."""

    def __init__(self, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._heading = heading
        self._rows = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]

    def __str__(self) -> str:
        return format_table([self._heading, *self._rows])

    def html(self) -> str:
        from html import escape  # the CLI never needs this slow import

        def row(tag: str, cells: Sequence[str]) -> str:
            # Inside <code>, the frontend does not take dollar signs for a formula.
            return "".join(f'<{tag} style="text-align:left"><code>{escape(cell)}</code></{tag}>' for cell in cells)

        body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in self._rows)
        return f"<table><thead><tr>{row('th', self._heading)}</tr></thead><tbody>{body}</tbody></table>"


Reply = dict[str, Any]
"""An operation's reply, or a part of one, as decoded JSON."""
View = Callable[[Any], Union[str, Table]]
"""Turns a reply into what the user sees. An empty string shows nothing."""


def printable_lines(text: str) -> str:
    """Make a text of any length safe to print, keeping its line breaks and tabs."""
    return printable(text.replace("\r\n", "\n"), len(text), keep="\n\t")


def join_blocks(*blocks: str | None) -> str:
    """Join the blocks of text that are not empty. Each may have several lines."""
    return "\n".join(printable_lines(block.rstrip("\n")) for block in blocks if block)


def join_lines(*lines: str) -> str:
    """Join single lines. A line break inside one is escaped, so that a name cannot forge a line."""
    return "\n".join(map(printable, lines))


def format_time(seconds: float, layout: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(layout, time.localtime(seconds))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align rows in columns. There must be at least one row."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def shell_command(words: Sequence[str]) -> str:
    """Quote a command, so that the user can paste it into a shell."""
    return printable(shlex.join(words))
