"""The protocol by which a feature takes part in a sandbox's life."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from ...engines import Progress
from ...planning import Plan
from ..box.boot import RunningBox
from ..box.connection import Accept
from ..box.layers import Layer
from ..relay import CellSummary, Execution
from .replacement import Replacement

LAYER_EVENTS = ("executed", "command-run", "packages-installed", "restored", "reset")
"""The kinds of event after which the layer's files may have changed."""


class Feature:
    """One sandbox's part of a feature, such as its network or its workspace sync. Every hook does nothing by default.

    `gateway/assemble.py` creates the features and fixes their order. Hooks are called in that order, except those that
    end something, which are called in reverse.

    The hooks down to `after_destroy` run in the sandbox's owner task, one at a time. They must not ask the sandbox for
    a box, since that request would wait for them. The later hooks run in the task of a call or a cell.
    """

    async def use_plan(self, plan: Plan) -> None:
        """Follow a new plan from now on. No box runs code under a plan before this has returned."""

    async def admit(self, plan: Plan) -> None:
        """Raise SandboxError if no box may be started now."""

    async def provide_box(self, plan: Plan, layer: Layer, accept: Accept) -> RunningBox | None:
        """Return a box that is running already and serves this plan, or None to have one booted."""
        return None

    def attached(self, box: RunningBox, progress: Progress) -> AbstractAsyncContextManager[None]:
        """Serve one box for the duration of the block. The sandbox hands the box out only once all have entered.

        The block is left before the box is stopped, or after it has been lost: check `box.alive`. If entering raises,
        the box is stopped. Tasks in `box.connection.tasks` end with the box by themselves.
        """
        return contextlib.nullcontext()

    async def reconfigured(self, box: RunningBox) -> None:
        """Take note that the attached box goes on under another plan."""

    async def prepare_replacement(self, box: RunningBox, replacement: Replacement, undo: AsyncExitStack) -> None:
        """Get a new box ready while the old one is still attached. Raising keeps the old one, and unwinds `undo`."""

    async def commit_replacement(self, replacement: Replacement) -> None:
        """Move to the box that was prepared. The old box is stopped next, and then the new one is attached."""

    @property
    def has_unsaved_work(self) -> bool:
        """True if a lost box left work on the engine, which attaching and detaching another box would fetch."""
        return False

    async def before_destroy(self) -> None:
        """Stop using the sandbox. Its last box, if it has one, is still attached."""

    async def after_destroy(self) -> None:
        """Clean up, now that the last box has gone. This is called even if no box ever started."""

    async def catch_up(self) -> None:
        """Finish any change of box that is due, before a call is given the box."""

    def is_box_current(self) -> bool:
        """Return False to hold the notebook's next request. The feature must then hold the relay until it is ready."""
        return True

    async def before_use(self, box: RunningBox) -> None:
        """Get the box ready for a cell or for any call that uses it. This may end the box."""

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        """Get ready for a cell, or for a command if `cell` is None. A SandboxError becomes the error of that run."""

    async def after_cell(self, cell: CellSummary) -> None:
        """Look at a cell that has ended. The notebook waits for this, so notices appear under that cell."""

    def during_call(self, operation: str) -> AbstractAsyncContextManager[None]:
        """Surround each call that is addressed to the sandbox."""
        return contextlib.nullcontext()

    def on_event(self, kind: str, details: Mapping[str, object]) -> None:
        """Take note of an event of the sandbox. This must not block."""
