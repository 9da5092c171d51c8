"""Bringing a running kernel's variables up to date, as when a secret is set."""

from __future__ import annotations

import contextlib
import json
import os

from ..wire import records


class Variables:
    def __init__(self) -> None:
        self._stamp: tuple[int, int] | None = None
        self._known: dict[str, str] = {}
        self.refresh(apply=False)

    def refresh(self, *_: object, apply: bool = True) -> None:
        """Only what the gateway has changed is touched, so what the code set for itself stays."""
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(records.VARIABLES)
            if (stamp := (found.st_ino, found.st_mtime_ns)) == self._stamp:
                return
            with open(records.VARIABLES) as file:
                wanted = dict(json.load(file))
            for name in self._known.keys() - wanted.keys():
                os.environ.pop(name, None)
            changed = {name: value for name, value in wanted.items() if self._known.get(name) != value}
            os.environ.update({name: value for name, value in changed.items() if apply or name not in os.environ})
            self._stamp, self._known = stamp, wanted
