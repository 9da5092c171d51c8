"""The store as the guards use it, in a process that must go on saving files whatever becomes of the store."""

import contextlib
import math
import time
from typing import Any

from ..api.places import Places
from ..errors import SandboxError
from .marks import Inode, Marks, Visit
from .store import Store

_PATIENCE = 0.5
"""Seconds. Jupyter's event loop waits for each query."""
_REST_FACTOR = 10
"""After a failure, the store is left alone for this many times as long as the failure took, or until it changes."""


class StoreUnreadable(SandboxError):
    """Neither the store nor its backup can be read."""


class GuardStore(Store):
    """A store that reads its backup while it cannot be read itself, and never waits long for a lock."""

    def __init__(self, places: Places) -> None:
        super().__init__(places)
        self.wait_at_most(_PATIENCE)
        self.own_links.wait_at_most(_PATIENCE)
        self.trouble: SandboxError | None = None
        """Why the last query of the store itself failed."""
        self._resting_until = 0.0
        self._failed_stamp: object = None

    def query(self, statement: str, *values: object) -> list[Any]:
        began = time.monotonic()
        trouble = self.trouble
        if trouble is None or began >= self._resting_until or self._stamp() != self._failed_stamp:
            try:
                rows = super().query(statement, *values)
            except SandboxError as error:
                trouble = self.trouble = error
                self._failed_stamp = self._stamp()
                self._resting_until = began + _REST_FACTOR * (time.monotonic() - began)
            else:
                self.trouble = None
                return rows
        # A newer release may not have kept the backup up to date.
        saved = None if trouble.reason == "store_too_new" else self._query_backup(statement, *values)
        if saved is None:
            raise StoreUnreadable(trouble.reason, trouble.message, trouble.hint)
        return saved

    def _stamp(self) -> object:
        with contextlib.suppress(OSError):
            return self._file.stamp()
        return None


class GuardMarks(Marks):
    """Marks that assume the worst while no record can be read: a guest may have written any folder, at any time."""

    def visits(self, folder: str, inode: Inode) -> list[Visit]:
        try:
            return super().visits(folder, inode)
        except StoreUnreadable as error:
            return [Visit(0, math.inf, assumed_because=str(error))] if self.could_be_a_workspace(folder) else []

    def folders(self) -> set[str]:
        try:
            return super().folders()
        except StoreUnreadable:
            return {""}
