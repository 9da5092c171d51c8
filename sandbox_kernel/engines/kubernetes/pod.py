"""One pod, from its creation to its deletion."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ..base import EngineUnavailable, Progress
from . import notes, status
from .api import EVENTS, PODS, Api, Json, Refused
from .errands import Errands
from .inside import ERRANDS
from .notes import Note
from .session import Session

_QUIET = 4.0
"""A start that takes no longer needs no explaining."""
_EXEC_TRIES = 3

log = logging.getLogger(__name__)


class Pod:
    on_unbound: Callable[[], None] = staticmethod(lambda: None)
    """Blocks. Called for as long as the scheduler takes one of its claims for unbound."""

    def __init__(self, api: Api, manifest: Json, pending_timeout: float, progress: Progress, kind: str = "pod") -> None:
        self.api, self.name = api, str(manifest["metadata"]["name"])
        self.seen = manifest
        """As it was when last read."""
        self._note = Note(api, kind, self.name)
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

    async def run(self, container: str, program: str, pings: bool = False) -> tuple[Session, Json]:
        """Once that container has started. Returns with the program's first message."""
        said = ""
        for _ in range(_EXEC_TRIES):
            await self._until_running(container)
            try:
                session = await Session.open(self.api, self.name, container, program, pings)
            except Refused as refusal:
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
        raise status.failure(await self.read()) or SandboxError(
            "start_failed",
            f"The pod {self.name} runs, but no program could be started in it:\n{said or 'No reason was given.'}",
            "Check that `kubectl exec` works in this cluster, through any proxy in front of it.",
        )

    async def errands(self, container: str) -> Errands:
        return Errands((await self.run(container, ERRANDS, pings=True))[0], f"The pod {self.name}")

    def _create(self) -> None:
        self.api.credentials()  # if these are unusable, there is nothing to note
        self._note.write()
        try:
            self.seen = self.api.create(PODS, self.seen)
        except Refused as refusal:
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
            if failure := status.failure(pod := await self.read()):
                raise failure
            assert pod
            if status.state_of(pod, container).keys() & {"running", "terminated"} and status.addresses(pod):
                return
            now = time.monotonic()
            if now - began > min(_QUIET, self._pending_timeout):
                if status.waits_for_a_claim(pod):
                    await asyncio.to_thread(self.on_unbound)
                about = f"involvedObject.uid={pod['metadata']['uid']}"
                events = await asyncio.to_thread(self.api.items, EVENTS, fieldSelector=about)
                obstacle = status.obstacle(pod, events)
                held_since = (held_since or now) if obstacle else None
                if obstacle and held_since and now - held_since >= self._pending_timeout:
                    raise self._held_up(obstacle)
                news = f"The sandbox waits, because {obstacle}." if obstacle else status.activity(events)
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


def sweep(folder: Path) -> None:
    for note in (*notes.find(folder, "pod"), *notes.find(folder, "listener")):
        note.api.delete(PODS, note.name)
        note.remove()
