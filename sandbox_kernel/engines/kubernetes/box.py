"""A box in a pod: starting it, and the stream to it.

A start creates the claim and the pod, proves that the pod has no network, and only then runs the guest's container.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from ...aio import to_thread_uncancellable, uncancellable
from ...errors import SandboxError
from ...policy.regions import KUBERNETES
from ...text import format_size
from ..base import Box, BoxContext, BoxSpec, Counters, EngineUnavailable, Progress, Usage, is_gvisor
from ..linux import cgroups
from . import isolation_check, kubeconfig, manifests, pvc
from .api import CLAIMS, ClusterApi, Json
from .exec_session import ExecSession, SetupClient
from .manifests import MAIN, NETWORK, PREPARE, PodContext
from .pod import Pod, container_state, removal_reason
from .pod_scripts import STDIO_BRIDGE

log = logging.getLogger(__name__)

_SILENCE_TIMEOUT = 90
"""Seconds without a report after which the pod counts as lost. The stdio bridge reports every ten."""
_EXIT_REASON_TIMEOUT = 5.0
_STOP_TIMEOUT = 15.0
_DROPPED = "its connection to the cluster was dropped"


async def launch(spec: BoxSpec, box_context: BoxContext, progress: Progress) -> Box:
    """Start a box in a new pod, as `Engine.start` describes."""
    if spec.image is None:
        raise EngineUnavailable(
            'A pod cannot mount this machine\'s files, which image = "host" is made of.',
            "Set `image`, in the region or the profile, to one with Python 3.9 and ipykernel, "
            "such as Jupyter's base-notebook.",
        )
    if spec.builder:
        raise EngineUnavailable("A pod is never root, so it cannot build an image.", "Have one built elsewhere.")
    helper_image = box_context.region.cluster.helper_image or spec.image
    api, context = await asyncio.to_thread(_inspect_cluster, spec, box_context, helper_image)
    on_error = contextlib.AsyncExitStack()
    try:
        return await _Launch(api, context, spec, progress, on_error).run()
    except BaseException:
        await uncancellable(on_error.aclose())
        raise


def _inspect_cluster(spec: BoxSpec, box_context: BoxContext, helper_image: str) -> tuple[ClusterApi, PodContext]:
    """Load the credentials and check the shared claims, before anything is created. This blocks."""
    api = ClusterApi(kubeconfig.find_cluster(box_context.region.cluster, box_context.env), box_context.folder)
    api.credentials()
    own_pod = None if api.access.files else kubeconfig.own_pod()
    owner = own_pod if own_pod and own_pod.namespace == api.access.namespace else None
    context = PodContext(box_context, helper_image, owner)
    for name in manifests.shared_claims(spec, context.cluster):
        if not (claim := api.get(CLAIMS, name)):
            hint = "Correct `shared_claims`. A pod can only mount a claim of its own namespace."
            raise SandboxError("bad_mount", f"There is no claim {name} in {api.access}.", hint)
        if own_pod and "ReadWriteMany" not in claim["spec"]["accessModes"]:
            context = replace(context, node=own_pod.node)
            log.debug("The claim %s is for one node, so the pod must run on %s", name, own_pod.node)
    return api, context


@dataclass
class _Launch:
    """One start. Whatever it creates is pushed on `on_error`, which the caller unwinds if the start fails."""

    api: ClusterApi
    context: PodContext
    spec: BoxSpec
    progress: Progress
    on_error: contextlib.AsyncExitStack
    has_new_claim: bool = False

    async def run(self) -> Box:
        spec = self.spec
        context = self.context
        manifest = manifests.box_pod(spec, context)
        with isolation_check.find_canary(self.api, context).in_use(self.progress) as canary:
            if spec.volumes:
                self.on_error.push_async_callback(to_thread_uncancellable, self._delete_new_claim)
                await to_thread_uncancellable(self._ensure_claim)
            if spec.volumes and spec.mounts:
                await self._prepare_claim_in_own_pod()
            pod = await self._create(manifest)
            await self._run_init_containers(pod, canary)
        session, greeting = await pod.run(MAIN, STDIO_BRIDGE)
        self.on_error.push_async_callback(session.close)
        box = await PodBox.create(pod, session, spec, greeting)
        box.has_new_volumes = self.has_new_claim
        return box

    def _ensure_claim(self) -> None:
        self.has_new_claim = pvc.ensure_claim(self.api, self.context)

    def _delete_new_claim(self) -> None:
        if self.has_new_claim:
            pvc.delete_new_claim(self.api, self.context.box_context)

    async def _create(self, manifest: Json) -> Pod:
        pod = Pod(self.api, manifest, self.context.cluster.pending_timeout, self.progress)
        pod.on_unbound_claim = lambda: pvc.wake_scheduler(self.api, self.context.box_context, pod.name)
        self.on_error.push_async_callback(to_thread_uncancellable, pod.delete)
        await pod.create()
        return pod

    async def _open_setup_client(self, pod: Pod, container: str) -> SetupClient:
        client = await pod.open_setup_client(container)
        self.on_error.push_async_callback(client.close)
        return client

    async def _prepare_claim_in_own_pod(self) -> None:
        pod = await self._create(manifests.claim_setup_pod(self.spec, self.context))
        client = await self._open_setup_client(pod, PREPARE)
        await pvc.prepare_volumes(self.api, self.context.box_context, self.spec.volumes, client)
        await client.finish()
        await to_thread_uncancellable(pod.delete)

    async def _run_init_containers(self, pod: Pod, canary: isolation_check.CanaryPod) -> None:
        spec = self.spec
        context = self.context
        client = await self._open_setup_client(pod, PREPARE)
        if spec.volumes and not spec.mounts:
            await pvc.prepare_volumes(self.api, context.box_context, spec.volumes, client)
        takes_interface_down = context.cluster.isolation == "interface"
        if takes_interface_down:
            await client.finish()
            client = await self._open_setup_client(pod, NETWORK)
        await isolation_check.isolate(pod, client, canary, takes_interface_down)
        await client.finish()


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
    """A running pod. Its stream and its usage reports come from `pod_scripts/stdio_bridge.py`."""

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
        self._was_killed_for_memory = False
        self._had_too_many_processes = False
        self._is_stopping = False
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
            log.debug("The stream of the pod %s has ended. Its cause: %r", self._pod.name, reason)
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
