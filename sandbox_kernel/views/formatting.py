"""What a view yields, text or a table, and the pieces that it makes them of. All are safe to print."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, Union

from ..text import printable


class Table:
    def __init__(self, heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self._rows = [heading, *([printable("" if cell is None else str(cell)) for cell in row] for row in rows)]

    def __str__(self) -> str:
        return format_table(self._rows)

    def html(self) -> str:
        from html import escape

        def row(tag: str, cells: Sequence[str]) -> str:
            # The frontend typesets no formula inside <code>.
            return "".join(f'<{tag} style="text-align:left"><code>{escape(cell)}</code></{tag}>' for cell in cells)

        body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in self._rows[1:])
        return f"<table><thead><tr>{row('th', self._rows[0])}</tr></thead><tbody>{body}</tbody></table>"


View = Callable[[Any], Union[str, Table]]


def printable_lines(text: str) -> str:
    """A guest's text of any length, with its line breaks."""
    return printable(text.replace("\r\n", "\n"), len(text), keep="\n\t")


def join_lines(*parts: str | None) -> str:
    """Those that are not empty, each on lines of its own."""
    return "\n".join(printable_lines(part.rstrip("\n")) for part in parts if part)


def format_time(seconds: float, layout: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(layout, time.localtime(seconds))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def shell_command(words: Sequence[str]) -> str:
    import shlex

    return printable(shlex.join(words))
