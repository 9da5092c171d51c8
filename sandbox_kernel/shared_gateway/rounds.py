"""Work that is done again and again, whatever came of the last time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from ..errors import SandboxError

_REPEAT = 600
"""How soon the same failure is logged again."""

log = logging.getLogger(__name__)


async def every(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    said, said_at = "", 0.0
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except SandboxError as error:
            if error.message != said or time.monotonic() > said_at + _REPEAT:
                said, said_at = error.message, time.monotonic()
                log.error("%s %s", error.message, error.hint)
        except Exception:
            log.exception("A round failed")
