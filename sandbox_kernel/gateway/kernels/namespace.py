"""Having a kernel write its variables into the layer."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable

from ...errors import SandboxError
from ...text import printable
from ...wire import records
from ..box.guest_files import GuestFiles
from .result import ExecutionResult

Run = Callable[[str, ExecutionResult], Awaitable[None]]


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
