"""Running a short command in the guest for the gateway's own use. It is not recorded in the history."""

import asyncio
import contextlib
from typing import NamedTuple

from ...errors import SandboxError
from ...text import HeadTailBuffer, TailBuffer
from ...wire import records
from .connection import AgentConnection, Command

_PROBE_TIMEOUT = 60
_MAX_ANSWER = 32 * 1024


class ProbeResult(NamedTuple):
    exit_code: int
    text: str
    """The command's stdout."""
    complaint: str
    """The end of the command's stderr, which is safe to print."""


async def probe(connection: AgentConnection, command: Command) -> ProbeResult:
    """Run a command with no input, and return its output. Raise SandboxError if it takes too long."""
    stdout = HeadTailBuffer(_MAX_ANSWER)
    stderr = TailBuffer()

    async def keep(kind: int, data: bytes) -> None:
        (stdout if kind == records.STDOUT else stderr).add(data)

    try:
        async with asyncio.timeout(_PROBE_TIMEOUT):
            with contextlib.closing(await connection.run(command)) as process:
                await process.feed(b"")
                return ProbeResult(await process.follow(keep), stdout.text(), stderr.text())
    except TimeoutError:
        hint = "End some of its processes, or reset it."
        raise SandboxError("sandbox_busy", f"The sandbox did not answer within {_PROBE_TIMEOUT} s.", hint) from None
