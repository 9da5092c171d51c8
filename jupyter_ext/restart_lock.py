"""Making a sandboxed kernel's restarts and its shutdown run one at a time.

Jupyter fails a restart or a shutdown that arrives during a restart, and then keeps the kernel, or never exits. That is
rare for a plain kernel, whose restart ends once its process exists. Ours lasts until the kernel answers.
"""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import AsyncIterator
from typing import Any

from jupyter_core.utils import ensure_async

from sandbox_kernel.provisioner import SandboxProvisioner

_POLL_SECONDS = 0.02


class RestartSerializer:
    """Gives each sandboxed kernel a lock, which its restarts and its shutdown hold."""

    def __init__(self, kernels: Any) -> None:
        """`kernels` is the server's manager of all kernels."""
        self._kernels = kernels
        self._locks: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()
        self._restart_kernel = kernels.restart_kernel
        self._shutdown_kernel = kernels.shutdown_kernel
        self._shutdown_all = kernels.shutdown_all

    def install(self) -> None:
        """Wrap the manager's methods. A blocking manager needs nothing, since its calls cannot overlap."""
        if inspect.iscoroutinefunction(self._shutdown_all):
            self._kernels.restart_kernel = self._restart
            self._kernels.shutdown_kernel = self._shut_down
            self._kernels.shutdown_all = self._shut_down_all

    async def _restart(self, kernel_id: str, *arguments: Any, **options: Any) -> Any:
        async with self._locked(kernel_id):
            return await ensure_async(self._restart_kernel(kernel_id, *arguments, **options))

    async def _shut_down(self, kernel_id: str, *arguments: Any, **options: Any) -> Any:
        existed = kernel_id in self._kernels
        async with self._locked(kernel_id, is_shutdown=True):
            if existed and kernel_id not in self._kernels:  # as in Jupyter, the second of two succeeds too
                return None
            return await ensure_async(self._shutdown_kernel(kernel_id, *arguments, **options))

    async def _shut_down_all(self, *arguments: Any, **options: Any) -> Any:
        """Wait for all restarts, then shut down. No lock is held then, since the manager may call `_shut_down`."""
        for kernel_id in self._kernels.list_kernel_ids():
            async with self._locked(kernel_id, is_shutdown=True):
                pass
        return await self._shutdown_all(*arguments, **options)

    @contextlib.asynccontextmanager
    async def _locked(self, kernel_id: str, is_shutdown: bool = False) -> AsyncIterator[None]:
        manager = self._kernels.get_kernel(kernel_id) if kernel_id in self._kernels else None
        if manager is None or not isinstance(manager.provisioner, SandboxProvisioner):
            yield
            return
        async with self._locks.setdefault(manager, asyncio.Lock()):
            # A restart after a crash does not take the lock. Its stop and its start each replace `ready`, so poll.
            while not manager.ready.done():
                await asyncio.sleep(_POLL_SECONDS)
            if is_shutdown:
                manager.stop_restarter()
            yield
