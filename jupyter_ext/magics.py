"""`%sandbox` in an ordinary kernel, with the user's rights."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from sandbox_kernel import client
from sandbox_kernel.api import messages as m
from sandbox_kernel.api import operations
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.magics import Event, SandboxMagic


class DefaultSandbox:
    """Created on first use, in the kernel's folder. It ends with the kernel."""

    def __init__(self) -> None:
        self._lifeline: client.Connection | None = None
        self._id = ""

    def call(self, name: str, request: dict[str, Any], on_event: Callable[[Event], None]) -> Any:
        # The kernel's own loop is busy running this cell, so the call gets a loop on another thread.
        loop = asyncio.new_event_loop()
        task = loop.create_task(self._call(name, request, on_event))
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)
                thread.submit(loop.close)

    async def _call(self, name: str, fields: dict[str, Any], on_event: Callable[[Event], None]) -> Any:
        operation = operations.OPERATIONS[name]
        await self._ensure()
        request = msgspec.convert({**fields, "sandbox": self._id}, operation.request)
        reply = await client.call_sandbox(operation, request, lambda event: on_event(msgspec.to_builtins(event)))
        return msgspec.to_builtins(reply)

    async def _ensure(self) -> None:
        if self._lifeline:
            try:
                await self._lifeline.call(operations.STATUS, m.Addressed(sandbox=self._id))
                return
            except SandboxError:
                self._lifeline.close()
        lifeline = self._lifeline = await client.connect()
        caller = await client.describe_caller(lifeline, "default")
        request = m.Create(caller=caller, workspace=os.getcwd(), lifetime=m.UNTIL_DISCONNECT)
        status = await lifeline.call(operations.CREATE, request)
        self._id = status.id
        for note in status.notes:
            print(f"[sandbox] {note}")


def register(shell: Any) -> None:
    SandboxMagic(DefaultSandbox().call).register(shell)
