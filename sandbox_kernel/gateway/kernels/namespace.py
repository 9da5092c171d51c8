"""Having a kernel write its variables into the layer."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from ...engines import Progress
from ...errors import SandboxError
from ...planning import Plan
from ...text import printable
from ...wire import records
from ..box.connection import AgentConnection
from ..box.guest_files import GuestFiles
from ..relay import GuestKernel
from .result import ExecutionResult

if TYPE_CHECKING:
    from ..sandbox.sandbox import Sandbox

Run = Callable[[str, ExecutionResult], Awaitable[None]]


def in_turn(
    sandbox: "Sandbox", link: AgentConnection, plan: Plan, notebook: GuestKernel | None, progress: Progress
) -> Run:
    """After the notebook's cells. With no notebook, in the kernel that `run-code` has."""

    async def run(code: str, outcome: ExecutionResult) -> None:
        if notebook is None:
            await sandbox.interpreters.run(link, plan, True, code, outcome, asyncio.Event())
            return
        if sandbox.relay.is_busy:
            progress("Waiting for the notebook's cells to end.")
        await sandbox.interpreters.run_in_notebook(sandbox.relay, notebook, code, outcome, asyncio.Event())

    return run


async def leave_for_next_kernel(run: Run, files: GuestFiles) -> None:
    """Write the variables where a kernel looks for them that starts on the same layer."""
    async with dumped(run, files) as dump:
        await files.move(f"{records.SAVED_VARIABLES}-{dump}", records.SAVED_VARIABLES, overwrite=True)


@contextlib.asynccontextmanager
async def dumped(run: Run, files: GuestFiles) -> AsyncIterator[str]:
    """Yields the dump's id, and removes its file afterwards."""
    dump, outcome = secrets.token_hex(6), ExecutionResult()
    try:
        code = f"__import__('{records.PACKAGE}.guest.namespace', fromlist='*').save('{dump}')"
        await run(code, outcome)
        if outcome.error and outcome.error.name == "Aborted":  # the cell before it failed
            await run(code, outcome := ExecutionResult())
        if error := outcome.error:
            message = printable(f"The variables could not be saved: {error.name}: {error.value}", 500)
            raise SandboxError("guest_error", message, "Try again, or do without them.")
        yield dump
    finally:
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(5):
                await files.remove(f"{records.SAVED_VARIABLES}-{dump}", missing_ok=True)
