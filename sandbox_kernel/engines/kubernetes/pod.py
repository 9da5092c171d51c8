"""One pod from its creation to its deletion, and its status put into words."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...text import printable
from ..base import EngineUnavailable, Progress
from .api import EVENTS, PODS, ApiRefused, CleanupNote, ClusterApi, Json, find_notes
from .exec_session import ExecSession, SetupClient
from .pod_scripts import SETUP_SERVER

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
_BAD_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")

_EXPLAIN_AFTER = 4.0
"""Seconds after which the user is told what a start is waiting for."""
_EXEC_TRIES = 3

log = logging.getLogger(__name__)


def container_state(pod: Json, name: str) -> Json:
    """Return a container's state. It has one of the keys waiting, running and terminated, or is empty so far."""
    for container in _containers(pod):
        if container["name"] == name:
            return dict(container.get("state", {}))
    return {}


def pod_addresses(pod: Json) -> list[str]:
    return [entry["ip"] for entry in pod["status"].get("podIPs", ())]


def removal_reason(pod: Json | None) -> str | None:
    """Return why the cluster has ended the pod or is ending it, as a phrase to follow "because"."""
    if pod is None:
        return "its pod was deleted or evicted"
    status = pod["status"]
    disruption = _condition(pod, "DisruptionTarget", "True")
    if disruption or status.get("reason") == "Evicted":
        return f"the cluster evicted its pod ({_message_of(status if status.get('message') else disruption or {})})"
    if pod["metadata"].get("deletionTimestamp"):
        return "its pod was deleted"
    if status.get("phase") == "Failed" and status.get("reason"):
        return f"its node gave up its pod ({_message_of(status)})"
    return None


def start_failure(pod: Json | None) -> SandboxError | None:
    """Return the error if the pod will never start, or None if it still may."""
    if reason := removal_reason(pod):
        return SandboxError("start_failed", f"The sandbox did not start, because {reason}.", "Try again.")
    assert pod
    for container in _containers(pod):
        state = container.get("state", {})
        waiting = state.get("waiting") or {}
        ended = state.get("terminated") or {}
        if waiting.get("reason") in _PULL_FAILURES:
            return SandboxError(
                "image_missing",
                f"The cluster cannot pull the image {printable(container['image'])}: {_message_of(waiting)}.",
                "Check its name. A private registry needs `pull_secrets`, under [kubernetes] in sandbox.toml.",
            )
        if ended.get("exitCode"):
            return SandboxError(
                "start_failed",
                f"Python did not start in the pod's image {printable(container['image'])}: {_message_of(ended)}.",
                "The image needs Python 3.9 or newer, as `python3`.",
            )
    return None


def pending_reason(pod: Json, events: Sequence[Json]) -> str | None:
    """Return what delays the pod's start and may yet pass, as a phrase to follow "because"."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return f"no node can take its pod ({_message_of(unscheduled)})"
    for container in _containers(pod):
        if (waiting := container.get("state", {}).get("waiting") or {}).get("reason") in _BAD_CONTAINER:
            return f"its container cannot be made ({_message_of(waiting)})"
    latest = _latest_node_event(events)
    return f"its node cannot start its pod ({_message_of(latest)})" if latest.get("type") == "Warning" else None


def waits_for_a_claim(pod: Json) -> bool:
    unscheduled = _condition(pod, "PodScheduled", "False") or {}
    return "unbound immediate PersistentVolumeClaims" in unscheduled.get("message", "")


def pull_progress(events: Sequence[Json]) -> str | None:
    """Return the node's message if it is pulling an image."""
    latest = _latest_node_event(events)
    return _message_of(latest) if latest.get("reason") == "Pulling" else None


def _latest_node_event(events: Sequence[Json]) -> Json:
    """Return the latest event that is not the scheduler's, or {}."""
    from_node = [event for event in events if event.get("reason") not in ("FailedScheduling", "Scheduled")]
    return max(reversed(from_node), key=lambda event: event.get("lastTimestamp") or "", default={})


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _condition(pod: Json, kind: str, status: str) -> Json | None:
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == kind and condition["status"] == status:
            return dict(condition)
    return None


def _message_of(subject: Json) -> str:
    cause = " ".join(str(subject.get("message") or subject.get("reason") or "no reason was given").split())
    return printable(cause, 500).rstrip(".")


class Pod:
    """A pod that we create from a manifest. `kind` is that of its CleanupNote."""

    on_unbound_claim: Callable[[], None] = staticmethod(lambda: None)
    """Called in a thread, repeatedly, while the scheduler believes that one of the pod's claims is unbound."""

    def __init__(
        self, api: ClusterApi, manifest: Json, pending_timeout: float, progress: Progress, kind: str = "pod"
    ) -> None:
        self.api = api
        self.name = str(manifest["metadata"]["name"])
        self.last_seen = manifest
        """The pod as it was last read."""
        self._note = CleanupNote(api, kind, self.name)
        self._pending_timeout = pending_timeout
        self._progress = progress

    async def create(self) -> None:
        """Create the pod. Call `delete` afterwards, even if this fails."""
        await to_thread_uncancellable(self._create)

    def delete(self) -> None:
        """Delete the pod. If the cluster is unreachable, its note stays for a sweep. This blocks."""
        try:
            if self._note.path.exists():
                log.debug("Deleting the pod %s", self.name)
                self.api.delete(PODS, self.name)
                self._note.remove()
        except EngineUnavailable as error:
            log.warning("The pod %s could not be deleted: %s", self.name, error.message)

    async def read(self) -> Json | None:
        """Return the pod's current state, or None if it has been deleted."""
        found = await asyncio.to_thread(self.api.get, PODS, self.name)
        self.last_seen = found or self.last_seen
        return found

    async def run(self, container: str, script: str, pings: bool = False) -> tuple[ExecSession, Json]:
        """Wait for a container to start, and run a script in it. Return the session and the script's first message."""
        cause = ""
        for _ in range(_EXEC_TRIES):
            await self._wait_until_running(container)
            try:
                session = await ExecSession.open(self.api, self.name, container, script, pings)
            except ApiRefused as refusal:
                if refusal.status in (401, 403):
                    raise
                cause = refusal.message
            else:
                async with contextlib.AsyncExitStack() as on_error:
                    on_error.push_async_callback(session.close)
                    if (first := await session.next_message()) is not None:
                        on_error.pop_all()
                        return session, first
                cause = session.stray_output.text()
            log.debug("No script started in the container %s of the pod %s: %r", container, self.name, cause)
            await asyncio.sleep(1)  # time for the pod's status to show whether its container has failed
        raise start_failure(await self.read()) or SandboxError(
            "start_failed",
            f"The pod {self.name} runs, but no program could be started in it:\n{cause or 'No reason was given.'}",
            "Check that `kubectl exec` works in this cluster, through any proxy in front of it.",
        )

    async def open_setup_client(self, container: str) -> SetupClient:
        session, _ = await self.run(container, SETUP_SERVER, pings=True)
        return SetupClient(session, f"The pod {self.name}")

    def _create(self) -> None:
        self.api.credentials()  # if these are unusable, there is nothing to note
        self._note.write()
        log.debug("Creating the pod %s in %s", self.name, self.api.access)
        try:
            self.last_seen = self.api.create(PODS, self.last_seen)
        except ApiRefused as refusal:
            if refusal.status == 409:  # the name is new, so an earlier try of this request created the pod
                return
            if refusal.status < 500:
                self._note.remove()
            raise

    async def _wait_until_running(self, container: str) -> None:
        """Wait for a container and the pod's address. Report delays, and give up on one that lasts too long."""
        started_at = time.monotonic()
        pending_since: float | None = None
        last_report = None
        while True:
            pod = await self.read()
            if failure := start_failure(pod):
                raise failure
            assert pod
            if container_state(pod, container).keys() & {"running", "terminated"} and pod_addresses(pod):
                return
            now = time.monotonic()
            if now - started_at > min(_EXPLAIN_AFTER, self._pending_timeout):
                if waits_for_a_claim(pod):
                    await asyncio.to_thread(self.on_unbound_claim)
                subject = f"involvedObject.uid={pod['metadata']['uid']}"
                events = await asyncio.to_thread(self.api.items, EVENTS, fieldSelector=subject)
                obstacle = pending_reason(pod, events)
                pending_since = (pending_since or now) if obstacle else None
                if obstacle and pending_since and now - pending_since >= self._pending_timeout:
                    raise self._pending_error(obstacle)
                report = f"The sandbox waits, because {obstacle}." if obstacle else pull_progress(events)
                if report and report != last_report:
                    last_report = report
                    self._progress(report)
            await asyncio.sleep(min(1.0, 0.1 + (now - started_at) / 20))

    def _pending_error(self, obstacle: str) -> SandboxError:
        return SandboxError(
            "start_failed",
            f"The sandbox did not start, because {obstacle}.",
            "Check `region`, `runtime` and the keys of [kubernetes] in sandbox.toml. "
            f"If the cluster only needs more than {self._pending_timeout:g} s, raise `pending_timeout` there.",
        )


def sweep_pods(folder: Path) -> None:
    """Delete the pods that a gateway noted in its folder."""
    for note in (*find_notes(folder, "pod"), *find_notes(folder, "listener")):
        log.debug("Deleting the pod %s, which a gateway left", note.name)
        note.api.delete(PODS, note.name)
        note.remove()
