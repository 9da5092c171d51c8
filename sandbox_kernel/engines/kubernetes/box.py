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
from .api import Json
from .exec_session import ExecSession
from .manifests import MAIN
from .pod import Pod, container_state, removal_reason

_SILENCE_TIMEOUT = 90
"""Seconds without a report after which the pod counts as lost. The stdio bridge reports every ten."""
_EXIT_REASON_TIMEOUT = 5.0
_STOP_TIMEOUT = 15.0
_DROPPED = "its connection to the cluster was dropped"


class _ReportedUsage(msgspec.Struct):
    cpu: float
    memory: int
    processes: int


class _Report(msgspec.Struct):
    """A message from `pod_scripts/stdio_bridge.py`."""

    usage: _ReportedUsage | None = None
    estimated: frozenset[str] = frozenset()
    stderr: str = ""


class PodBox(Box):
    engine = KUBERNETES
    has_interface = True

    @classmethod
    async def create(cls, pod: Pod, session: ExecSession, spec: BoxSpec, greeting: Json) -> "PodBox":
        """Wrap the stdio bridge's session. A socket pair turns its WebSocket into a stream with flow control."""
        gateway_end, bridge_end = socket.socketpair()
        streams = [await asyncio.open_connection(sock=end) for end in (gateway_end, bridge_end)]
        box = cls(streams[0], streams[1], pod, session, spec)
        with contextlib.suppress(msgspec.ValidationError):
            files = msgspec.convert(greeting.get("limits"), dict[str, str])
            box.enforced = cgroups.enforced_by(files, spec.limits)
        return box

    def __init__(
        self,
        gateway_end: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        bridge_end: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        pod: Pod,
        session: ExecSession,
        spec: BoxSpec,
    ) -> None:
        super().__init__(*gateway_end)
        self.handle = pod.name
        runtime = f"of the RuntimeClass {spec.runtime}" if spec.runtime else "on its node's default runtime"
        self.isolation = f"the Kubernetes pod {pod.name} in {pod.api.access}, {runtime}"
        # On any other runtime that limit would count every sandbox on the node, since they have one uid.
        self.process_rlimit = is_gvisor(spec.runtime or "")
        self.has_host_inodes = not self.process_rlimit
        self.has_pinned_mounts = not spec.mounts
        self._bridge_end = bridge_end
        self._pod = pod
        self._session = session
        self._limits = spec.limits
        self._usage: Usage | None = None
        self._was_killed_for_memory = self._had_too_many_processes = self._is_stopping = False
        session.on_output = self._forward_output
        self._input_task = asyncio.create_task(self._forward_input())
        self._report_task = asyncio.create_task(self._watch())

    def usage(self) -> Usage | None:
        return None if self._report_task.done() else self._usage

    def counters(self) -> Counters:
        """Return the limit that ended the container. Kills that it survives are reported by the guest agent."""
        if self._had_too_many_processes:
            return Counters(process_refusals=1)
        return Counters(memory_kills=1) if self._was_killed_for_memory else Counters()

    def explain_failure(self) -> SandboxError | None:
        if not self.ended_because:
            return None
        return SandboxError("start_failed", f"The sandbox did not start, because {self.ended_because}.", "Try again.")

    async def stop(self) -> None:
        """Close the guest agent's input, which ends it at once, and delete the pod, which is slow but ends anything."""
        self.last_usage = self._usage
        self._is_stopping = True
        self._input_task.cancel()
        self.writer.transport.abort()
        self._bridge_end[1].transport.abort()
        deleting = asyncio.create_task(to_thread_uncancellable(self._pod.delete))
        try:
            has_ended = False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    if not self._report_task.done() and await self._session.end_input():
                        await asyncio.wait([self._report_task])
                        has_ended = self._session.has_exited
            self._report_task.cancel()
            await self._session.close()
        finally:
            await deleting
        if not has_ended:
            await self._wait_until_ended(_STOP_TIMEOUT, lambda pod: False)

    async def _forward_input(self) -> None:
        with contextlib.suppress(OSError):
            while data := await self._bridge_end[0].read(1 << 16):
                await self._session.send(data)

    async def _forward_output(self, data: bytes) -> None:
        if not (writer := self._bridge_end[1]).is_closing():
            writer.write(data)
            with contextlib.suppress(OSError):
                await writer.drain()

    async def _watch(self) -> None:
        try:
            reason = await self._follow_reports()
            if not reason and not self._is_stopping:
                reason = await self._find_exit_reason()
            self.ended_because = reason
        finally:
            self._bridge_end[1].close()

    async def _follow_reports(self) -> str | None:
        """Read the bridge's reports until the stream ends. Return early with a reason if the box must be ended."""
        try:
            async with asyncio.timeout(_SILENCE_TIMEOUT) as silence:
                while (message := await self._session.next_message()) is not None:
                    report = msgspec.convert(message, _Report)
                    self.stderr.add(report.stderr.encode(errors="replace"))
                    if usage := report.usage:
                        silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_TIMEOUT)
                        estimated = report.estimated | {"processes"}  # we enforce this limit, not the kernel
                        self._usage = Usage(usage.cpu, usage.memory, usage.processes, estimated)
                        if usage.processes > self._limits.processes and not self.process_rlimit:
                            self._had_too_many_processes = True
                            return f"it ran out of processes (`processes` in sandbox.toml is {self._limits.processes})"
        except TimeoutError:
            return f"its pod said nothing for {_SILENCE_TIMEOUT} s"
        except msgspec.ValidationError:
            return "its pod's reports were malformed"
        return None

    async def _find_exit_reason(self) -> str | None:
        """Ask the cluster why the stream has ended."""
        has_exited = self._session.has_exited
        pod = await self._wait_until_ended(
            _EXIT_REASON_TIMEOUT if has_exited else 0, lambda pod: bool(removal_reason(pod))
        )
        if reason := removal_reason(pod):
            return reason
        if not has_exited:
            return _DROPPED
        if pod and container_state(pod, MAIN).get("terminated", {}).get("reason") == "OOMKilled":
            self._was_killed_for_memory = True
            return f"it ran out of memory (`memory` in sandbox.toml is {format_size(self._limits.memory)})"
        return None

    async def _wait_until_ended(self, timeout: float, is_enough: Callable[[Json], bool]) -> Json | None:
        """Poll until the pod has ended, `is_enough` holds or the time is up.

        Return the pod, or None if it was deleted. If the cluster is unreachable, return the pod as it was last seen.
        """
        deadline = time.monotonic() + timeout
        with contextlib.suppress(EngineUnavailable):
            while pod := await self._pod.read():
                has_ended = pod["status"].get("phase") in ("Succeeded", "Failed")
                if has_ended or is_enough(pod) or time.monotonic() >= deadline:
                    return pod
                await asyncio.sleep(0.1)
            return None
        return self._pod.last_seen
