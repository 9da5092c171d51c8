"""Having a sandboxed kernel's restarts and its shutdown take turns.

Jupyter fails a restart or a shutdown that comes during a restart, and then keeps the kernel, or never exits. A plain
kernel's restart is over once its process exists. Ours lasts until the kernel answers, which is long enough to be met.
"""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import AsyncIterator
from typing import Any

from jupyter_core.utils import ensure_async

from sandbox_kernel.provisioner import SandboxProvisioner

_POLL = 0.02


class RestartSerializer:
    def __init__(self, kernels: Any) -> None:
        """`kernels` is the server's manager of them all."""
        self._kernels = kernels
        self._locks: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()
        self._restart_kernel, self._shutdown_kernel = kernels.restart_kernel, kernels.shutdown_kernel
        self._shutdown_all = kernels.shutdown_all

    def install(self) -> None:
        """A blocking manager's calls cannot overlap."""
        if inspect.iscoroutinefunction(self._shutdown_all):
            self._kernels.restart_kernel, self._kernels.shutdown_kernel = self._restart, self._end
            self._kernels.shutdown_all = self._end_all

    async def _restart(self, kernel_id: str, *arguments: Any, **options: Any) -> Any:
        async with self._turn(kernel_id):
            return await ensure_async(self._restart_kernel(kernel_id, *arguments, **options))

    async def _end(self, kernel_id: str, *arguments: Any, **options: Any) -> Any:
        was_there = kernel_id in self._kernels
        async with self._turn(kernel_id, is_last=True):
            if was_there and kernel_id not in self._kernels:  # as in Jupyter, the second of two succeeds too
                return None
            return await ensure_async(self._shutdown_kernel(kernel_id, *arguments, **options))

    async def _end_all(self, *arguments: Any, **options: Any) -> Any:
        """It keeps no turn, since a manager may shut each kernel down through `_end`."""
        for kernel_id in self._kernels.list_kernel_ids():
            async with self._turn(kernel_id, is_last=True):
                pass
        return await self._shutdown_all(*arguments, **options)

    @contextlib.asynccontextmanager
    async def _turn(self, kernel_id: str, is_last: bool = False) -> AsyncIterator[None]:
        manager = self._kernels.get_kernel(kernel_id) if kernel_id in self._kernels else None
        if manager is None or not isinstance(manager.provisioner, SandboxProvisioner):
            yield
            return
        async with self._locks.setdefault(manager, asyncio.Lock()):
            # A restart after a crash takes no turn. `ready` is another future for each half of it.
            while not manager.ready.done():
                await asyncio.sleep(_POLL)
            if is_last:
                manager.stop_restarter()
            yield
