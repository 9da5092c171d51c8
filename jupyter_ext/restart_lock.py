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


def serialize_restarts(kernels: Any) -> None:
    """Give each sandboxed kernel a lock, which its restarts and its shutdown hold.

    `kernels` is the server's manager of all kernels. A blocking manager needs nothing, since its calls cannot overlap.
    """
    locks: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()
    restart_kernel = kernels.restart_kernel
    shutdown_kernel = kernels.shutdown_kernel
    shutdown_all = kernels.shutdown_all

    async def restart(kernel_id: str, *arguments: Any, **options: Any) -> Any:
        async with locked(kernel_id):
            return await ensure_async(restart_kernel(kernel_id, *arguments, **options))

    async def shut_down(kernel_id: str, *arguments: Any, **options: Any) -> Any:
        existed = kernel_id in kernels
        async with locked(kernel_id, is_shutdown=True):
            if existed and kernel_id not in kernels:  # as in Jupyter, the second of two succeeds too
                return None
            return await ensure_async(shutdown_kernel(kernel_id, *arguments, **options))

    async def shut_down_all(*arguments: Any, **options: Any) -> Any:
        """Wait for all restarts, then shut down. No lock is held then, since the manager may call `shut_down`."""
        for kernel_id in kernels.list_kernel_ids():
            async with locked(kernel_id, is_shutdown=True):
                pass
        return await shutdown_all(*arguments, **options)

    @contextlib.asynccontextmanager
    async def locked(kernel_id: str, is_shutdown: bool = False) -> AsyncIterator[None]:
        manager = kernels.get_kernel(kernel_id) if kernel_id in kernels else None
        if manager is None or not isinstance(manager.provisioner, SandboxProvisioner):
            yield
            return
        async with locks.setdefault(manager, asyncio.Lock()):
            # A restart after a crash does not take the lock. Its stop and its start each replace `ready`, so poll.
            while not manager.ready.done():
                await asyncio.sleep(_POLL_SECONDS)
            if is_shutdown:
                manager.stop_restarter()
            yield

    if inspect.iscoroutinefunction(shutdown_all):
        kernels.restart_kernel = restart
        kernels.shutdown_kernel = shut_down
        kernels.shutdown_all = shut_down_all
