"""Keeping a warm box ready from before the first notebook is opened, for as long as the server runs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

from sandbox_kernel import client
from sandbox_kernel.api.lifecycle import WARM, KeepWarm
from sandbox_kernel.client.kernel import BUILT_IN, config_of, is_sandboxed
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.settings_files import load_settings
from sandbox_kernel.policy.settings import Settings
from sandbox_kernel.store.write_history import GuestWriteHistory

_POLL_SECONDS = 10

T = TypeVar("T")
_WarmTarget = tuple[client.KernelConfig, Settings]


class Prewarmer:
    """Asks the gateway for a warm box for the server's default kernel."""

    def __init__(
        self, server: Any, write_history: GuestWriteHistory, log: logging.Logger | logging.LoggerAdapter[Any]
    ) -> None:
        self._server = server
        self._write_history = write_history
        self._log = log
        self._thread = ThreadPoolExecutor(1)

    async def run(self) -> None:
        """Keep a box warm until cancelled. A gateway that was stopped is not restarted; the next kernel does that."""
        is_first = True
        while True:
            try:
                target = await self._in_thread(self._find_target)
                connect = client.connect if is_first else client.connect_if_up
                if target and (connection := await connect()):
                    with connection:
                        await self._keep_warm(connection, target)
            except SandboxError as error:  # a kernel's start reports it to the user
                self._log.debug("No box is being kept warm. %s", error)
            is_first = False
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep_warm(self, connection: client.Connection, target: _WarmTarget) -> None:
        """Hold the request for a warm box until the gateway stops or is outdated, or the settings change."""
        config, _ = target
        caller = await client.describe_caller(connection, config.profile, with_secrets=False)
        request = KeepWarm(caller=caller, profile=config.profile, program=config.kernel, root=self._server.root_dir)
        await connection.send(WARM, request)
        while await self._in_thread(lambda: self._find_target() == target and not client.is_outdated(connection)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(3 * _POLL_SECONDS):
                    await connection.receive(WARM)
                return

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _find_target(self) -> _WarmTarget | None:
        """Return the config and settings to warm a box for, or None if the pool is off.

        They are the default kernel's if that is sandboxed, and otherwise the built-in kernel's.
        """
        for name in (self._server.kernel_manager.default_kernel_name, BUILT_IN):
            try:
                spec = KernelSpecManager().get_kernel_spec(name)
            except (NoSuchKernel, OSError, ValueError):  # it may be half written
                continue
            if is_sandboxed(spec):
                config = config_of(spec)
                settings, _ = load_settings(client.base_caller(), config.profile, {}, self._write_history)
                return (config, settings) if settings.pool else None
        return None
