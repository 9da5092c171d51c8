"""Asking the guest's programs a quick question, off the record."""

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
    complaint: str
    """Safe to print."""


async def probe(link: AgentConnection, command: Command) -> ProbeResult:
    async def keep(kind: int, data: bytes) -> None:
        (said if kind == records.STDOUT else complained).add(data)

    said, complained = HeadTailBuffer(_MAX_ANSWER), TailBuffer()
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT):
            with contextlib.closing(await link.run(command)) as process:
                await process.feed(b"")
                return ProbeResult(await process.follow(keep), said.text(), complained.text())
    except TimeoutError:
        hint = "End some of its processes, or reset it."
        raise SandboxError("sandbox_busy", f"The sandbox did not answer within {_PROBE_TIMEOUT} s.", hint) from None
