"""A pseudo-terminal for one command. Its ends are file objects, so that none is left open if the start fails."""

from __future__ import annotations

import fcntl
import os
import struct
import termios


class Terminal:
    def __init__(self, rows: int, columns: int) -> None:
        outer, inner = os.openpty()
        self.screen, self.keyboard = os.fdopen(outer, "rb", 0), os.fdopen(os.dup(outer), "wb", 0)
        self.inner = os.fdopen(inner, "rb", 0)
        self.resize(rows, columns)

    def controlling(self, argv: list[str]) -> list[str]:
        """A session's leader gets a controlling terminal by opening one."""
        return ["/bin/sh", "-c", 'exec "$@" <>"$0"', os.ttyname(self.inner.fileno()), *argv]

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hang_up(self) -> None:
        self.inner.close()
        self.screen.close()
