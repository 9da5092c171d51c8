"""A kernel in a sandbox of its own, as the provisioner and the launcher both drive it."""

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
_LOST = 1


class KernelConfig(m.Request):
    """The `config` of the provisioner in a kernelspec."""

    profile: str = "default"
    kernel: m.Program | None = None
    image: str | None = None
    """In the place of the profile's."""


def read_config(config: Mapping[str, Any], where: str) -> KernelConfig:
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
    """The sandbox is tied to an open connection, so it ends with this process, however that ends."""

    def __init__(
        self,
        config: KernelConfig,
        kernel_id: str,
        progress: Callable[[str], object],
        warn: Callable[[str], object],
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """`overrides` are keys of the profile, as sandbox.toml spells them."""
        self.overrides = dict(overrides or {})
        self.status: Status | None = None
        self._config = config
        self._kernel_id = kernel_id
        self._progress, self._warn = progress, warn
        self._lifeline: Connection | None = None
        self._caller: m.Caller | None = None
        self._loss: str | None = None
        """Why the last sandbox went, until the next kernel has been told."""
        self._has_told_of_end = False
        self._run: Connection | None = None
        self._exit_code: int | None = _LOST
        self._starting = asyncio.Lock()
        """Jupyter lets a user's restart, or a shutdown, overtake its own restart of a kernel that died."""

    async def start(
        self,
        sockets: ConnectionInfo,
        folder: str,
        env: Mapping[str, str],
        arguments: Sequence[str] = (),
        notices: Sequence[str] = (),
    ) -> None:
        """Returns once the kernel answers. A later start keeps the sandbox, even if it fails."""
        is_second = self._starting.locked()
        async with self._starting:
            if not (is_second and self.poll() is None):  # or else the first has made the new kernel that both want
                await self._start(sockets, folder, env, arguments, notices)

    async def _start(
        self,
        sockets: ConnectionInfo,
        folder: str,
        env: Mapping[str, str],
        arguments: Sequence[str],
        notices: Sequence[str],
    ) -> None:
        self._forget_run()
        is_restart = self.status is not None
        try:
            lifeline, self.status = await self._sandbox(folder, env)
            self._stop_importing_from(self.status)
            request = RunKernel(
                sandbox=self.status.id,
                sockets=sockets,
                arguments=list(arguments),
                session_name=env.get("JPY_SESSION_NAME"),
                notices=[*notices, *filter(None, [self._loss])],
            )
            self._run = await Connection.open(lifeline.path)
            await self._run.send(RUN_KERNEL, request)
            while isinstance(event := await self._run.receive(RUN_KERNEL), m.Event) and not event.ready:
                self._on_event(event)
            self._exit_code = None
            self._loss = None
            self._has_told_of_end = False
        except Exception:
            await (self._release_sockets() if is_restart else self._close())
            raise
        except BaseException:
            self.hang_up()
            raise

    def poll(self) -> int | None:
        """None while the kernel runs. It costs one read that does not wait."""
        if self._exit_code is None and self._run:
            try:
                answer = self._run.poll(RUN_KERNEL)
                self._exit_code = answer.exit_code if isinstance(answer, KernelExit) else None
            except SandboxError as error:
                self._exit_code = _LOST
                if error.reason == "kernel_failed":  # its sandbox was ended, or it took an unfit spare's place
                    self._warn(str(error))
                    self._has_told_of_end = True
        return self._exit_code

    async def wait(self, seconds: float) -> int | None:
        """As `poll`, but it returns only once the kernel has gone or the time has passed."""
        deadline = time.monotonic() + seconds
        while (code := self.poll()) is None and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        return code

    async def signal(self, number: int) -> None:
        """Does nothing if the kernel has gone."""
        if self.poll() is None and self.status:
            await self._tell(SIGNAL_KERNEL, SignalKernel(sandbox=self.status.id, signal=number))

    async def move_to(self, folder: str) -> None:
        """Tell the sandbox that its notebook is now in another folder."""
        if self.status:
            await self._tell(kernels.MOVE_NOTEBOOK, kernels.MoveNotebook(sandbox=self.status.id, folder=folder))

    async def _release_sockets(self) -> None:
        self._forget_run()
        if self.status:
            await self._tell(kernels.RELEASE_SOCKETS, m.Addressed(sandbox=self.status.id))

    async def _tell(self, operation: Operation[RequestT, m.Nothing], request: RequestT) -> None:
        """Call the sandbox's gateway on a connection of its own. Do nothing if either has gone."""
        if self._lifeline:
            with contextlib.suppress(SandboxError), await Connection.open(self._lifeline.path) as connection:
                await connection.call(operation, request)

    async def close(self) -> None:
        """End the sandbox. It is safe to call again."""
        async with self._starting:
            await self._close()

    async def _close(self) -> None:
        lifeline, self._lifeline = self._lifeline, None
        self._forget_run()
        if lifeline:
            with lifeline, contextlib.suppress(SandboxError):
                if self.status:
                    for note in (await lifeline.call(DESTROY, DestroySandbox(sandbox=self.status.id))).notes:
                        self._warn(note)

    async def _sandbox(self, folder: str, env: Mapping[str, str]) -> tuple[Connection, Status]:
        if self._lifeline and self.status:
            try:
                again = Reconfigure(sandbox=self.status.id, caller=await self._describe(self._lifeline, env))
                return self._lifeline, await self._lifeline.call(RECONFIGURE, again, self._on_event)
            except SandboxError as error:
                if not isinstance(error, GatewayLost) and error.reason not in ("not_found", "destroyed"):
                    raise
                if isinstance(error, GatewayLost) or not self._has_told_of_end:
                    self._loss = _describe_loss(error, self.status)
                    self._progress(self._loss)
        self.hang_up()
        self._caller = None
        lifeline = await connect()
        try:
            status = await self._create(lifeline, folder, env)
        except BaseException:
            lifeline.close()
            raise
        self._lifeline = lifeline
        return lifeline, status

    async def _describe(self, lifeline: Connection, env: Mapping[str, str]) -> m.Caller:
        """Describe this process. If the settings cannot say what to include, repeat the last description."""
        try:
            self._caller = await describe_caller(lifeline, self._config.profile, env, overrides=self.overrides)
        except SandboxError as error:
            if self._caller is None or error.reason not in kernels.BAD_SETTINGS:
                raise
        return self._caller

    async def _create(self, lifeline: Connection, folder: str, env: Mapping[str, str]) -> Status:
        request = CreateSandbox(
            caller=await self._describe(lifeline, env),
            kernel_id=self._kernel_id,
            profile=self._config.profile,
            image=self._config.image,
            workspace=folder,
            lifetime=UNTIL_DISCONNECT,
            overrides=self.overrides,
            program=self._config.kernel,
        )
        return await lifeline.call(CREATE, request, self._on_event)

    def _stop_importing_from(self, status: Status) -> None:
        """`python -m papermill` has its folder on sys.path, and would run a module that the guest left there."""
        written = [mount.source for mount in status.mounts if mount.mode == "rw"]
        written += [status.workspace] if status.workspace_mode == "rw" else []
        for entry in list(sys.path):
            real = os.path.realpath(entry)
            if any(within(real, path) for path in written) and not any(within(real, path) for path in status.protected):
                sys.path.remove(entry)
                self._progress(f"Took {real} off sys.path, because sandboxed code can write there.")

    def _on_event(self, event: m.Event) -> None:
        if event.progress:
            self._progress(event.progress)

    def _forget_run(self) -> None:
        if self._run:
            self._run.close()
        self._run = None
        self._exit_code = _LOST if self._exit_code is None else self._exit_code

    def hang_up(self) -> None:
        """End the sandbox without waiting for that."""
        self._forget_run()
        if self._lifeline:
            self._lifeline.close()
        self._lifeline = None

    def __del__(self) -> None:
        self.hang_up()
