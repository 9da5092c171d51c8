"""`%sandbox` in an ordinary kernel, with the user's rights."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from sandbox_kernel.api.lifecycle import UNTIL_DISCONNECT
from sandbox_kernel.api.operations import OPERATIONS, grammar
from sandbox_kernel.client import Session
from sandbox_kernel.magics import Event, SandboxMagic


def register(shell: Any) -> None:
    """Add `%sandbox`. Its default sandbox is created on first use, in the kernel's folder, and ends with the kernel."""
    session = Session(default={"workspace": os.curdir, "lifetime": UNTIL_DISCONNECT})

    def call(name: str, request: dict[str, Any], on_event: Callable[[Event], None]) -> Any:
        # The kernel's own loop is busy running this cell, so the call gets a loop on another thread.
        loop = asyncio.new_event_loop()
        task = loop.create_task(
            session.invoke(OPERATIONS[name], request, lambda event: on_event(msgspec.to_builtins(event)))
        )
        with ThreadPoolExecutor(1) as thread:
            try:
                return msgspec.to_builtins(thread.submit(loop.run_until_complete, task).result())
            finally:
                loop.call_soon_threadsafe(task.cancel)
                thread.submit(loop.close)

    SandboxMagic(call, grammar, is_guest=False).register(shell)
