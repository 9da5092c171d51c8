"""A running pod and the stream to it."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

import msgspec

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...policy.regions import KUBERNETES
from ...text import format_size
from ..base import Box, BoxSpec, Counters, EngineUnavailable, Usage
from ..containers import is_gvisor
from ..linux import cgroups
from . import pod as status
from .api import Json
from .exec_session import ExecSession
from .manifests import MAIN
from .pod import Pod

_SILENCE = 90
"""The holder speaks every ten seconds."""
_INQUEST, _STOPPING = 5.0, 15.0
_DROPPED = "its connection to the cluster was dropped"


class _Figures(msgspec.Struct):
    cpu: float
    memory: int
    processes: int


class _Report(msgspec.Struct):
    usage: _Figures | None = None
    estimated: frozenset[str] = frozenset()
    stderr: str = ""


class PodBox(Box):
    engine = KUBERNETES
    has_interface = True

    @classmethod
    async def around(cls, pod: Pod, session: ExecSession, spec: BoxSpec, greeting: Json) -> "PodBox":
        """A pair of sockets makes the WebSocket a plain stream, with flow control both ways."""
        near, far = socket.socketpair()
        box = cls(await asyncio.open_connection(sock=near), await asyncio.open_connection(sock=far), pod, session, spec)
        with contextlib.suppress(msgspec.ValidationError):
            files = msgspec.convert(greeting.get("limits"), dict[str, str])
            box.enforced = cgroups.enforced_by(files, spec.limits)
        return box

    def __init__(
        self,
        near: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        far: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        pod: Pod,
        session: ExecSession,
        spec: BoxSpec,
    ) -> None:
        super().__init__(*near)
        self.handle = pod.name
        runtime = f"of the RuntimeClass {spec.runtime}" if spec.runtime else "on its node's default runtime"
        self.isolation = f"the Kubernetes pod {pod.name} in {pod.api.access}, {runtime}"
        # On any other runtime that limit would count every sandbox on the node, since they have one uid.
        self.process_rlimit = is_gvisor(spec.runtime or "")
        self.has_host_inodes, self.has_pinned_mounts = not self.process_rlimit, not spec.mounts
        self._far, self._pod, self._session, self._limits = far, pod, session, spec.limits
        self._usage: Usage | None = None
        self._was_killed_for_memory = self._had_too_many_processes = self._is_stopping = False
        session.on_output = self._pass_on
        self._sending, self._hearing = asyncio.create_task(self._send()), asyncio.create_task(self._hear())

    def usage(self) -> Usage | None:
        return None if self._hearing.done() else self._usage

    def counters(self) -> Counters:
        if self._had_too_many_processes:
            return Counters(process_refusals=1)
        return Counters(memory_kills=1) if self._was_killed_for_memory else Counters()

    async def memory_kills(self) -> int:
        """Those that the container survives are the agent's to tell."""
        return int(self._was_killed_for_memory)

    def explain_failure(self) -> SandboxError | None:
        if not self.ended_because:
            return None
        return SandboxError("start_failed", f"The sandbox did not start, because {self.ended_because}.", "Try again.")

    async def stop(self) -> None:
        """The end of its input ends an agent at once. The deletion takes seconds, and ends anything."""
        self.last_usage, self._is_stopping = self._usage, True
        self._sending.cancel()
        self.writer.transport.abort()
        self._far[1].transport.abort()
        deleting = asyncio.create_task(to_thread_uncancellable(self._pod.delete))
        try:
            has_ended = False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    if not self._hearing.done() and await self._session.end_input():
                        await asyncio.wait([self._hearing])
                        has_ended = self._session.has_exited
            self._hearing.cancel()
            await self._session.close()
        finally:
            await deleting
        if not has_ended:
            await self._until_ended(_STOPPING, lambda pod: False)

    async def _send(self) -> None:
        with contextlib.suppress(OSError):
            while data := await self._far[0].read(1 << 16):
                await self._session.send(data)

    async def _pass_on(self, data: bytes) -> None:
        if not (writer := self._far[1]).is_closing():
            writer.write(data)
            with contextlib.suppress(OSError):
                await writer.drain()

    async def _hear(self) -> None:
        try:
            self.ended_because = await self._follow() or (None if self._is_stopping else await self._inquest())
        finally:
            self._far[1].close()

    async def _follow(self) -> str | None:
        """Until the stream ends, or there is a reason to end it."""
        try:
            async with asyncio.timeout(_SILENCE) as silence:
                while (message := await self._session.hear()) is not None:
                    report = msgspec.convert(message, _Report)
                    self.stderr.add(report.stderr.encode(errors="replace"))
                    if figures := report.usage:
                        silence.reschedule(asyncio.get_running_loop().time() + _SILENCE)
                        estimated = report.estimated | {"processes"}  # as its limit is ours, and not the kernel's
                        self._usage = Usage(figures.cpu, figures.memory, figures.processes, estimated)
                        if figures.processes > self._limits.processes and not self.process_rlimit:
                            self._had_too_many_processes = True
                            return f"it ran out of processes (`processes` in sandbox.toml is {self._limits.processes})"
        except TimeoutError:
            return f"its pod said nothing for {_SILENCE} s"
        except msgspec.ValidationError:
            return "its pod's reports were malformed"
        return None

    async def _inquest(self) -> str | None:
        has_exited = self._session.has_exited
        pod = await self._until_ended(_INQUEST if has_exited else 0, lambda pod: bool(status.removal_reason(pod)))
        if why := status.removal_reason(pod):
            return why
        if not has_exited:
            return _DROPPED
        if pod and status.container_state(pod, MAIN).get("terminated", {}).get("reason") == "OOMKilled":
            self._was_killed_for_memory = True
            return f"it ran out of memory (`memory` in sandbox.toml is {format_size(self._limits.memory)})"
        return None

    async def _until_ended(self, patience: float, is_enough: Callable[[Json], bool]) -> Json | None:
        """The pod as it then is, or as it was last seen if the cluster is out of reach."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(EngineUnavailable):
            while pod := await self._pod.read():
                has_ended = pod["status"].get("phase") in ("Succeeded", "Failed")
                if has_ended or is_enough(pod) or time.monotonic() >= deadline:
                    return pod
                await asyncio.sleep(0.1)
            return None
        return self._pod.seen
