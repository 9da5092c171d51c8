"""Taking a kernel's variables along when its box is replaced after the cell that asked for that."""

from __future__ import annotations

import importlib
import os

from ..text import printable
from ..wire import records
from . import namespace


def save_after_cell() -> None:
    events = importlib.import_module("IPython").get_ipython().events

    def save(*_: object) -> None:
        events.unregister("post_run_cell", save)
        try:
            namespace.save(dump := os.urandom(6).hex())
            os.replace(f"{records.SAVED_VARIABLES}-{dump}", records.SAVED_VARIABLES)
        except Exception as error:  # an object's own methods can fail in any way
            print(printable(f"[sandbox] The variables could not be saved, and will be lost: {error!r}", 500))

    events.register("post_run_cell", save)
