"""Making a kernel save its variables into the layer."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable

from ...aio import wait_at_most
from ...errors import SandboxError
from ...text import printable
from ...wire import records
from ..box.guest_files import GuestFiles
from .result import ExecutionResult

Run = Callable[[str, ExecutionResult], Awaitable[None]]
"""Runs Python code in a kernel, and collects its outputs."""


async def leave_for_next_kernel(run: Run, files: GuestFiles) -> None:
    """Save the variables where the next kernel that starts on the same layer looks for them."""
    async with dumped(run, files) as dump:
        await files.move(f"{records.SAVED_VARIABLES}-{dump}", records.SAVED_VARIABLES, overwrite=True)


@contextlib.asynccontextmanager
async def dumped(run: Run, files: GuestFiles) -> AsyncIterator[str]:
    """Save the variables to a file in the layer, and yield the file's id. The file is removed after the block."""
    dump = secrets.token_hex(6)
    result = ExecutionResult()
    try:
        code = f"__import__('{records.PACKAGE}.guest.namespace', fromlist='*').save('{dump}')"
        await run(code, result)
        if result.error and result.error.name == "Aborted":  # the cell before it failed
            result = ExecutionResult()
            await run(code, result)
        if error := result.error:
            message = printable(f"The variables could not be saved: {error.name}: {error.value}", 500)
            raise SandboxError("guest_error", message, "Try again, or do without them.")
        yield dump
    finally:
        with contextlib.suppress(SandboxError):
            await wait_at_most(5, files.remove(f"{records.SAVED_VARIABLES}-{dump}", missing_ok=True))
