"""A kernel in a sandbox of its own, as the provisioner, the launcher and `jupyter sandbox run` drive it."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from ..api import kernels
from ..api import messages as m
from ..api.kernels import RUN_KERNEL, SIGNAL_KERNEL, ConnectionInfo, KernelExit, RunKernel, SignalKernel
from ..api.lifecycle import (
    CREATE,
    DESTROY,
    RECONFIGURE,
    UNTIL_DISCONNECT,
    CreateSandbox,
    DestroySandbox,
    Reconfigure,
    Status,
)
from ..api.operation import Operation, RequestT
from ..errors import SandboxError, suggest
from ..policy.folders import within
from ..text import printable, quoted
from .caller import describe_caller
from .connection import Connection, GatewayLost
from .gateways import connect

BUILT_IN = "sandboxed-python"
PROVISIONER = "sandbox-provisioner"
_LOST_EXIT_CODE = 1


class KernelConfig(m.Request):
    """The `config` of the provisioner in a kernelspec."""

    profile: str = "default"
    kernel: m.Program | None = None
    image: str | None = None
    """An image to use instead of the profile's."""


def is_sandboxed(spec: Any) -> bool:
    """Return True if a kernelspec names our provisioner."""
    return bool(spec.metadata.get("kernel_provisioner", {}).get("provisioner_name") == PROVISIONER)


def config_of(spec: Any) -> KernelConfig:
    """Check and return the provisioner config of a sandboxed kernelspec."""
    config = spec.metadata["kernel_provisioner"].get("config", {})
    return read_config(config, os.path.join(spec.resource_dir, "kernel.json"))


def read_config(config: Mapping[str, Any], where: str) -> KernelConfig:
    """Check a kernelspec's provisioner config. `where` names the file in errors."""
    known = KernelConfig.__struct_fields__
    for key in config:
        if key not in known:
            hint = f"{suggest(key, known)} Other settings go in sandbox.toml."
            raise SandboxError("bad_kernelspec", f"In {where}, {quoted(key)} is not a key of the provisioner.", hint)
    try:
        return msgspec.convert(config, KernelConfig)
    except msgspec.ValidationError as error:
        raise SandboxError(
            "bad_kernelspec",
            f"In {where}, the provisioner's config is wrong: {printable(str(error), 200)}.",
            "Make the entry again with `jupyter sandbox kernelspec add`.",
        ) from None


def _describe_loss(error: SandboxError, last: Status) -> str:
    """Say why a kernel has a new sandbox, and what became of the old one's files."""
    if isinstance(error, GatewayLost):
        cause = "The kernel restarted because the sandbox gateway, the process that runs all sandboxes, stopped."
    else:
        cause = "The kernel restarted because its sandbox had been ended."
    if last.kept:
        return f"{cause} Its variables are gone. Its installed packages and home folder were kept."
    return f"{cause} Its variables, installed packages and home folder are gone."


class SandboxedKernel:
    """A kernel and its sandbox, across restarts.

    The sandbox is tied to an open connection, so it ends with this process, however that ends. A second connection
    carries the call that runs the kernel, and its reply is the kernel's exit code.
    """

    def __init__(
        self,
        config: KernelConfig,
        kernel_id: str,
        progress: Callable[[str], object],
        warn: Callable[[str], object],
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """`progress` and `warn` get messages for the user. `overrides` are profile keys, as in sandbox.toml."""
        self.overrides = dict(overrides or {})
        self.status: Status | None = None
        self._config = config
        self._kernel_id = kernel_id
        self._progress = progress
        self._warn = warn
        self._owner_connection: Connection | None = None
        self._caller: m.Caller | None = None
        self._loss_notice: str | None = None
        """Why the previous sandbox ended. The next kernel shows it to the user."""
        self._has_reported_end = False
        self._kernel_connection: Connection | None = None
        self._exit_code: int | None = _LOST_EXIT_CODE
        self._start_lock = asyncio.Lock()
        """Needed because a user's restart or a shutdown can overlap Jupyter's restart of a dead kernel."""

    async def start(
        self,
        sockets: ConnectionInfo,
        folder: str,
        env: Mapping[str, str],
        arguments: Sequence[str] = (),
        notices: Sequence[str] = (),
    ) -> None:
        """Start or restart the kernel, and return once it can take requests.

        If the first start fails, the sandbox is destroyed. If a restart fails, the sandbox is kept.
        """
        overlaps_another = self._start_lock.locked()
        async with self._start_lock:
            if overlaps_another and self.poll() is None:
                return  # the other start made the new kernel that both want
            self._close_kernel_connection()
            is_restart = self.status is not None
            try:
                owner_connection, self.status = await self._ensure_sandbox(folder, env)
                self._stop_importing_from(self.status)
                request = RunKernel(
                    sandbox=self.status.id,
                    sockets=sockets,
                    arguments=list(arguments),
                    session_name=env.get("JPY_SESSION_NAME"),
                    notices=[*notices, *filter(None, [self._loss_notice])],
                    is_restart=is_restart,
                )
                self._kernel_connection = await Connection.open(owner_connection.path)
                await self._kernel_connection.send(RUN_KERNEL, request)
                while True:
                    event = await self._kernel_connection.receive(RUN_KERNEL)
                    if not isinstance(event, m.Event) or event.ready:
                        break
                    self._on_event(event)
                self._exit_code = None
                self._loss_notice = None
                self._has_reported_end = False
            except Exception:
                if is_restart:
                    await self._release_sockets()
                else:
                    await self._close()
                raise
            except BaseException:
                self.disconnect()
                raise

    def poll(self) -> int | None:
        """Return the kernel's exit code, or None while it runs. This never waits."""
        if self._exit_code is None and self._kernel_connection:
            try:
                answer = self._kernel_connection.poll(RUN_KERNEL)
                self._exit_code = answer.exit_code if isinstance(answer, KernelExit) else None
            except SandboxError as error:
                self._exit_code = _LOST_EXIT_CODE
                if error.reason == "kernel_failed":  # its sandbox ended, or it replaced an unsuitable warm kernel
                    self._warn(str(error))
                    self._has_reported_end = True
        return self._exit_code

    async def wait(self, seconds: float) -> int | None:
        """Wait up to `seconds` for the kernel to exit, and return what `poll` does."""
        deadline = time.monotonic() + seconds
        while (code := self.poll()) is None and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        return code

    async def signal(self, number: int) -> None:
        """Send a signal to the kernel. Do nothing if it has exited."""
        if self.poll() is None and self.status:
            await self._call_if_alive(SIGNAL_KERNEL, SignalKernel(sandbox=self.status.id, signal=number))

    async def move_to(self, folder: str) -> None:
        """Tell the sandbox that its notebook is now in another folder."""
        if self.status:
            request = kernels.MoveNotebook(sandbox=self.status.id, folder=folder)
            await self._call_if_alive(kernels.MOVE_NOTEBOOK, request)

    async def _release_sockets(self) -> None:
        self._close_kernel_connection()
        if self.status:
            await self._call_if_alive(kernels.RELEASE_SOCKETS, m.Addressed(sandbox=self.status.id))

    async def _call_if_alive(self, operation: Operation[RequestT, m.Nothing], request: RequestT) -> None:
        """Call the sandbox's gateway on a new connection. Ignore errors, since either may have gone."""
        if self._owner_connection:
            with contextlib.suppress(SandboxError), await Connection.open(self._owner_connection.path) as connection:
                await connection.call(operation, request)

    async def close(self) -> None:
        """Destroy the sandbox. It is safe to call this again."""
        async with self._start_lock:
            await self._close()

    async def _close(self) -> None:
        owner_connection = self._owner_connection
        self._owner_connection = None
        self._close_kernel_connection()
        if owner_connection:
            with owner_connection, contextlib.suppress(SandboxError):
                if self.status:
                    for note in (await owner_connection.call(DESTROY, DestroySandbox(sandbox=self.status.id))).notes:
                        self._warn(note)

    async def _ensure_sandbox(self, folder: str, env: Mapping[str, str]) -> tuple[Connection, Status]:
        """Apply the current settings to the existing sandbox, or create one if it has gone."""
        if self._owner_connection and self.status:
            try:
                request = Reconfigure(sandbox=self.status.id, caller=await self._describe(self._owner_connection, env))
                return self._owner_connection, await self._owner_connection.call(RECONFIGURE, request, self._on_event)
            except SandboxError as error:
                if not isinstance(error, GatewayLost) and error.reason not in ("not_found", "destroyed"):
                    raise
                if isinstance(error, GatewayLost) or not self._has_reported_end:
                    self._loss_notice = _describe_loss(error, self.status)
                    self._progress(self._loss_notice)
        self.disconnect()
        self._caller = None
        owner_connection = await connect()
        try:
            status = await self._create(owner_connection, folder, env)
        except BaseException:
            owner_connection.close()
            raise
        self._owner_connection = owner_connection
        return owner_connection, status

    async def _describe(self, owner_connection: Connection, env: Mapping[str, str]) -> m.Caller:
        """Describe this process. If the settings have become invalid, reuse the last description."""
        try:
            self._caller = await describe_caller(owner_connection, self._config.profile, env, overrides=self.overrides)
        except SandboxError as error:
            if self._caller is None or error.reason not in kernels.BAD_SETTINGS:
                raise
        return self._caller

    async def _create(self, owner_connection: Connection, folder: str, env: Mapping[str, str]) -> Status:
        request = CreateSandbox(
            caller=await self._describe(owner_connection, env),
            kernel_id=self._kernel_id,
            profile=self._config.profile,
            image=self._config.image,
            workspace=folder,
            lifetime=UNTIL_DISCONNECT,
            overrides=self.overrides,
            program=self._config.kernel,
        )
        return await owner_connection.call(CREATE, request, self._on_event)

    def _stop_importing_from(self, status: Status) -> None:
        """Remove folders that the guest can write from sys.path.

        `python -m papermill` has its working folder there, and would run a module that the guest left in it.
        """
        writable = [mount.source for mount in status.mounts if mount.mode == "rw"]
        if status.workspace_mode == "rw":
            writable.append(status.workspace)
        for entry in list(sys.path):
            real = os.path.realpath(entry)
            is_protected = any(within(real, path) for path in status.protected)
            if any(within(real, path) for path in writable) and not is_protected:
                sys.path.remove(entry)
                self._progress(f"Took {real} off sys.path, because sandboxed code can write there.")

    def _on_event(self, event: m.Event) -> None:
        if event.progress:
            self._progress(event.progress)

    def _close_kernel_connection(self) -> None:
        if self._kernel_connection:
            self._kernel_connection.close()
        self._kernel_connection = None
        if self._exit_code is None:
            self._exit_code = _LOST_EXIT_CODE

    def disconnect(self) -> None:
        """Close the connections. The gateway then destroys the sandbox, and this does not wait for that."""
        self._close_kernel_connection()
        if self._owner_connection:
            self._owner_connection.close()
        self._owner_connection = None

    def __del__(self) -> None:
        self.disconnect()
