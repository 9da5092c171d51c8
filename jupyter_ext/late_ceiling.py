"""Following `sandbox_only` when it is set while the server runs."""

import asyncio
import logging
from typing import Any

from sandbox_kernel import client
from sandbox_kernel.hostfs.settings_files import is_sandbox_only

from .kernel_guard import refuse_other_kernels

_POLL_SECONDS = 5


async def follow_sandbox_only(server: Any, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
    """Wait until a settings file sets `sandbox_only`, then refuse other kernels and say what needs a restart."""
    caller = client.surroundings()
    while not await asyncio.to_thread(is_sandbox_only, caller):
        await asyncio.sleep(_POLL_SECONDS)
    refuse_other_kernels(server)
    log.warning(
        "sandbox.toml now sets sandbox_only, so only sandboxed kernels start. "
        "Restart Jupyter to turn its terminals off and end the other kernels."
    )
