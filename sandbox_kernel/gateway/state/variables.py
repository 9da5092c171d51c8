"""Having a kernel write its variables into the layer."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable

from ...errors import SandboxError
from ...text import printable
from ...wire import records
from ..files.guest import GuestFiles
from ..running import Outcome

Run = Callable[[str, Outcome], Awaitable[None]]


@contextlib.asynccontextmanager
async def dumped(run: Run, files: GuestFiles) -> AsyncIterator[str]:
    """Yields the dump's id, and removes its file afterwards."""
    dump, outcome = secrets.token_hex(6), Outcome()
    try:
        code = f"__import__('{records.PACKAGE}.guest.namespace', fromlist='*').save('{dump}')"
        await run(code, outcome)
        if outcome.error and outcome.error.name == "Aborted":  # the cell before it failed
            await run(code, outcome := Outcome())
        if error := outcome.error:
            message = printable(f"The variables could not be saved: {error.name}: {error.value}", 500)
            raise SandboxError("guest_error", message, "Try again, or do without them.")
        yield dump
    finally:
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(5):
                await files.remove(f"{records.SAVED_VARIABLES}-{dump}", missing_ok=True)
