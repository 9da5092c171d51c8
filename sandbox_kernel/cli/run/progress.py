"""A bar on a terminal, and otherwise a line for each cell. Both go to stderr."""

import shutil
import sys
import time

import click

from ...text import printable

_WIDTH = 30


class Progress:
    def __init__(self, total: int) -> None:
        self._total, self._began = total, time.monotonic()
        self._is_bar, self._last = sys.stderr.isatty(), ""

    def show(self, done: int) -> None:
        """Call it now and then, so that the time moves."""
        line = f"Cell {min(done + 1, self._total)} of {self._total}"
        if self._is_bar and self._total:
            minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
            bar = "#" * (_WIDTH * done // self._total)
            line = f"[{bar:{_WIDTH}}] {100 * done // self._total:3}%  {line}  {minutes}:{seconds:02}"
            line = f"\r{line[1 - shutil.get_terminal_size().columns :]}"
        if line != self._last and self._total:
            click.echo(line, nl=not self._is_bar, err=True)
        self._last = line

    def say(self, text: str) -> None:
        self.end()
        click.echo(printable(text), err=True)

    def end(self) -> None:
        if self._is_bar and self._last and self._total:
            click.echo(err=True)
            self._last = ""
