"""One pod, from its creation to its deletion."""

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
from . import api as notes
from .api import EVENTS, PODS, ApiRefused, CleanupNote, ClusterApi, Json
from .exec_session import ExecSession, SetupClient
from .pod_scripts import SETUP_SERVER

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
_BAD_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


def container_state(pod: Json, container: str) -> Json:
    """It has one of the keys waiting, running and terminated, or none so far."""
    return next((dict(each.get("state", {})) for each in _containers(pod) if each["name"] == container), {})


def pod_addresses(pod: Json) -> list[str]:
    return [entry["ip"] for entry in pod["status"].get("podIPs", ())]


def removal_reason(pod: Json | None) -> str | None:
    """Why the cluster is ending it, or has. It goes after "because"."""
    if pod is None:
        return "its pod was deleted or evicted"
    status = pod["status"]
    disruption = _condition(pod, "DisruptionTarget", "True")
    if disruption or status.get("reason") == "Evicted":
        return f"the cluster evicted its pod ({_words(status if status.get('message') else disruption or {})})"
    if pod["metadata"].get("deletionTimestamp"):
        return "its pod was deleted"
    if status.get("phase") == "Failed" and status.get("reason"):
        return f"its node gave up its pod ({_words(status)})"
    return None


def start_failure(pod: Json | None) -> SandboxError | None:
    """Why it will never start."""
    if why := removal_reason(pod):
        return SandboxError("start_failed", f"The sandbox did not start, because {why}.", "Try again.")
    assert pod
    for each in _containers(pod):
        waiting, ended = (each.get("state", {}).get(key) or {} for key in ("waiting", "terminated"))
        if waiting.get("reason") in _PULL_FAILURES:
            return SandboxError(
                "image_missing",
                f"The cluster cannot pull the image {printable(each['image'])}: {_words(waiting)}.",
                "Check its name. A private registry needs `pull_secrets`, under [kubernetes] in sandbox.toml.",
            )
        if ended.get("exitCode"):
            return SandboxError(
                "start_failed",
                f"Python did not start in the pod's image {printable(each['image'])}: {_words(ended)}.",
                "The image needs Python 3.9 or newer, as `python3`.",
            )
    return None


def pending_reason(pod: Json, events: Sequence[Json]) -> str | None:
    """What holds it up, and may yet pass."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return f"no node can take its pod ({_words(unscheduled)})"
    for each in _containers(pod):
        if (waiting := each.get("state", {}).get("waiting") or {}).get("reason") in _BAD_CONTAINER:
            return f"its container cannot be made ({_words(waiting)})"
    latest = _latest(events)
    return f"its node cannot start its pod ({_words(latest)})" if latest.get("type") == "Warning" else None


def waits_for_a_claim(pod: Json) -> bool:
    unscheduled = _condition(pod, "PodScheduled", "False") or {}
    return "unbound immediate PersistentVolumeClaims" in unscheduled.get("message", "")


def pull_progress(events: Sequence[Json]) -> str | None:
    latest = _latest(events)
    return _words(latest) if latest.get("reason") == "Pulling" else None


def _latest(events: Sequence[Json]) -> Json:
    """Of the node's own."""
    of_node = [event for event in events if event.get("reason") not in ("FailedScheduling", "Scheduled")]
    return max(reversed(of_node), key=lambda event: event.get("lastTimestamp") or "", default={})


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _condition(pod: Json, kind: str, status: str) -> Json | None:
    conditions = pod["status"].get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def _words(about: Json) -> str:
    said = " ".join(str(about.get("message") or about.get("reason") or "no reason was given").split())
    return printable(said, 500).rstrip(".")


_QUIET = 4.0
"""A start that takes no longer needs no explaining."""
_EXEC_TRIES = 3

log = logging.getLogger(__name__)


class Pod:
    on_unbound: Callable[[], None] = staticmethod(lambda: None)
    """Blocks. Called for as long as the scheduler takes one of its claims for unbound."""

    def __init__(
        self, api: ClusterApi, manifest: Json, pending_timeout: float, progress: Progress, kind: str = "pod"
    ) -> None:
        self.api, self.name = api, str(manifest["metadata"]["name"])
        self.seen = manifest
        """As it was when last read."""
        self._note = CleanupNote(api, kind, self.name)
        self._pending_timeout, self._progress = pending_timeout, progress

    async def create(self) -> None:
        """Call `delete` afterwards, whatever comes of it."""
        await to_thread_uncancellable(self._create)

    def delete(self) -> None:
        """Blocks. If the cluster is out of reach, the note stays for a sweep."""
        try:
            if self._note.path.exists():
                self.api.delete(PODS, self.name)
                self._note.remove()
        except EngineUnavailable as error:
            log.warning("The pod %s could not be deleted: %s", self.name, error.message)

    async def read(self) -> Json | None:
        found = await asyncio.to_thread(self.api.get, PODS, self.name)
        self.seen = found or self.seen
        return found

    async def run(self, container: str, program: str, pings: bool = False) -> tuple[ExecSession, Json]:
        """Once that container has started. Returns with the program's first message."""
        said = ""
        for _ in range(_EXEC_TRIES):
            await self._until_running(container)
            try:
                session = await ExecSession.open(self.api, self.name, container, program, pings)
            except ApiRefused as refusal:
                if refusal.status in (401, 403):
                    raise
                said = refusal.message
            else:
                async with contextlib.AsyncExitStack() as undo:
                    undo.push_async_callback(session.close)
                    if (first := await session.hear()) is not None:
                        undo.pop_all()
                        return session, first
                said = session.noise.text()
            await asyncio.sleep(1)  # by when the pod's status tells, if its container has failed
        raise start_failure(await self.read()) or SandboxError(
            "start_failed",
            f"The pod {self.name} runs, but no program could be started in it:\n{said or 'No reason was given.'}",
            "Check that `kubectl exec` works in this cluster, through any proxy in front of it.",
        )

    async def errands(self, container: str) -> SetupClient:
        return SetupClient((await self.run(container, SETUP_SERVER, pings=True))[0], f"The pod {self.name}")

    def _create(self) -> None:
        self.api.credentials()  # if these are unusable, there is nothing to note
        self._note.write()
        try:
            self.seen = self.api.create(PODS, self.seen)
        except ApiRefused as refusal:
            if refusal.status == 409:  # its name is new, so a request that was repeated had arrived after all
                return
            if refusal.status < 500:
                self._note.remove()
            raise

    async def _until_running(self, container: str) -> None:
        began = time.monotonic()
        held_since: float | None = None
        told = None
        while True:
            if failure := start_failure(pod := await self.read()):
                raise failure
            assert pod
            if container_state(pod, container).keys() & {"running", "terminated"} and pod_addresses(pod):
                return
            now = time.monotonic()
            if now - began > min(_QUIET, self._pending_timeout):
                if waits_for_a_claim(pod):
                    await asyncio.to_thread(self.on_unbound)
                about = f"involvedObject.uid={pod['metadata']['uid']}"
                events = await asyncio.to_thread(self.api.items, EVENTS, fieldSelector=about)
                obstacle = pending_reason(pod, events)
                held_since = (held_since or now) if obstacle else None
                if obstacle and held_since and now - held_since >= self._pending_timeout:
                    raise self._held_up(obstacle)
                news = f"The sandbox waits, because {obstacle}." if obstacle else pull_progress(events)
                if news and news != told:
                    self._progress(told := news)
            await asyncio.sleep(min(1.0, 0.1 + (now - began) / 20))

    def _held_up(self, obstacle: str) -> SandboxError:
        return SandboxError(
            "start_failed",
            f"The sandbox did not start, because {obstacle}.",
            "Check `region`, `runtime` and the keys of [kubernetes] in sandbox.toml. "
            f"If the cluster only needs more than {self._pending_timeout:g} s, raise `pending_timeout` there.",
        )


def sweep_pods(folder: Path) -> None:
    for note in (*notes.find_notes(folder, "pod"), *notes.find_notes(folder, "listener")):
        note.api.delete(PODS, note.name)
        note.remove()
