"""The gateway's sandboxes, from creation to removal, and knowing when nothing needs the gateway."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ..aio import TaskSet, to_thread_uncancellable
from ..api.lifecycle import STATUS, CreateSandbox
from ..api.paths import RuntimePaths
from ..engines import EngineRegistry, Progress
from ..errors import SandboxError, no_sandbox, sandbox_ended
from ..hostfs.removal import remove_tree
from ..policy.access import Principal, Role, Target, authorize
from ..store.net_log import NetLog
from ..store.snapshots.store import SnapshotStore
from ..store.store import Store
from ..store.write_history import GuestWriteHistory
from ..text import quoted
from ..wire.aio import Channel, Duplex
from ..wire.mux import ProtocolError
from .box import compatibility, exits
from .box.exits import ExitReason
from .box.layers import LayerStore
from .box.orphans import delete_sandbox_state, own_folder
from .children.peer_links import PeerLinks
from .children.tree import Child, ChildReservation, SandboxTree
from .heap import HeapTrimmer
from .lifecycle.expiry import Expiries, what_goes
from .pool.budget import WarmBudget
from .pool.factory import WarmBoxFactory
from .pool.pool import Pool
from .ports.registry import PreviewRegistry
from .sandbox.planner import Planner, default_name, folders_for, new_id
from .sandbox.sandbox import Identity, Sandbox, Services
from .telemetry.telemetry import Telemetry

DEFAULT_IDLE = 60.0
MAX_GUEST_CALLS = 32
_ENDS_REMEMBERED = 256

ServeConnection = Callable[["Gateway", Duplex, Principal], Awaitable[None]]


class Gateway:
    def __init__(
        self,
        id: str,
        places: RuntimePaths,
        folder: Path,
        store: Store,
        engines: EngineRegistry,
        serve: ServeConnection,
        agent: bytes,
    ) -> None:
        self.id = id
        self.places = places
        self.folder = folder
        self.store = store
        self.engines = engines
        self.marks = GuestWriteHistory(store)
        self.depot = SnapshotStore(places.state)
        self.net_log = NetLog(places)
        self.owner = str(os.getuid())
        self.sandboxes: dict[str, Sandbox] = {}
        self.families, self.ties = SandboxTree(self.sandboxes), PeerLinks(self.sandboxes)
        self.previews = PreviewRegistry(folder)
        self.unlisted = 0
        """How many are being created, and are not yet among those."""
        self.stopping = asyncio.Event()
        self.swept: asyncio.Future[None] = asyncio.Future()
        """Done once dead gateways' names are free again."""
        self._serve = serve
        self.insight = Telemetry(places, self.depot)
        room = WarmBudget()
        self.pool = Pool(WarmBoxFactory(id, places, folder, store, engines, self.depot, agent), room)
        self._garbage = HeapTrimmer()
        self._services = Services(self._serve_guest, engines, agent, self.net_log, self.insight, room, self._garbage)
        self.tasks = TaskSet()
        self._removals: dict[str, asyncio.Task[None]] = {}
        self.expiries = Expiries(self.families, self._removal)
        self._ended: deque[tuple[Identity, Target, ExitReason]] = deque(maxlen=_ENDS_REMEMBERED)
        """The latest first. The record of events has them for longer, but only once their removal is over."""
        self._users = 0
        self._idle = DEFAULT_IDLE
        self._abandoned = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._reconsider()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        self._reconsider()
        try:
            yield
        finally:
            self._users -= 1
            self._garbage.trim_soon()
            self._reconsider()

    def find(self, reference: str) -> Sandbox | None:
        """By id, then by name, then by kernel id."""
        for key in ("id", "name", "kernel_id"):
            for sandbox in self.sandboxes.values():
                if getattr(sandbox.identity, key) == reference and sandbox.state != "destroyed":
                    return sandbox
        return None

    def not_found(self, principal: Principal, reference: str) -> SandboxError:
        """Make the error for a sandbox that is not here. It says why one has ended, if the caller could use it."""
        return self.why_ended(principal, reference) or no_sandbox(quoted(reference))

    def why_ended(self, principal: Principal, reference: str) -> SandboxError | None:
        """Make the error for a sandbox that has ended lately, or return None if the caller has known no such one."""
        for identity, target, ending in self._ended:
            names = [identity.id, identity.name, identity.kernel_id]
            if principal.sandbox:  # a parent may leave its own name out of a child's
                names.append(identity.name.rpartition(":")[2])
            if reference in names and not authorize(principal, STATUS, target):
                return sandbox_ended(quoted(reference), ending.message, ending.hint)
        return None

    async def create(
        self,
        request: CreateSandbox,
        by: Principal,
        progress: Progress,
        prepare: Callable[[Sandbox], None] | None = None,
        seat: ChildReservation | None = None,
    ) -> Sandbox:
        """Returns with its box running. `prepare` comes before that. An error or a cancellation leaves nothing."""
        if self.stopping.is_set():
            raise SandboxError("gateway_lost", "The sandbox gateway is stopping.", "Try again.")
        is_plain = not (prepare or seat)
        spare = self.pool.claim(request) if is_plain else None
        id = spare.id if spare else new_id()
        name = request.name or default_name(request, id)
        name, agent = (seat.name, seat.parent.identity.agent) if seat else (name, by.agent)
        identity = Identity(id, name, by.owner, request.kernel_id, self.id, request.title, agent)
        kept_as = request.name and (f"{name}@{by.agent}" if by.agent else name)
        folders = folders_for(self.places, self.folder, id, kept_as)
        planner = Planner(request, [id, name, *filter(None, [request.kernel_id])], folders, self.store, self.engines)
        storage = LayerStore(self.depot, own_folder(self.places, id), (by.owner, id, name), agent)
        kind = Child if seat else Sandbox
        sandbox = kind(identity, folders.runtime, request.caller, planner, storage, self._services)
        sandbox.network.after_change = self._after_change
        if spare:
            sandbox.inherit(spare)
        if seat and isinstance(sandbox, Child):
            self.families.settle(sandbox, seat)
        self._abandoned = False
        try:
            self.unlisted += 1
            try:
                await self._register(sandbox)
            finally:
                self.unlisted -= 1
            if prepare:
                prepare(sandbox)
            link, plan = await sandbox.running(progress)
            if (base := sandbox.layer.base) and not sandbox.layer.volume:
                await compatibility.check_box(base, link, plan, sandbox.python)
        except BaseException:
            await self.destroy(sandbox)
            raise
        self._idle = plan.settings.idle or DEFAULT_IDLE
        for notice in plan.notices:
            sandbox.relay.notify(notice)
        is_warm = spare is not None and link is spare.started.link
        if is_plain:
            self.pool.note(request, is_warm, bool(plan.settings.pool))
        sandbox.record("created", by=by.label, profile=request.profile, warm=is_warm)
        return sandbox

    async def destroy(self, sandbox: Sandbox, ending: ExitReason = exits.DESTROYED, wipe: bool = False) -> None:
        """Goes on to the end even if the caller is cancelled. `wipe` says that the caller deletes its workspace."""
        if sandbox.state != "destroyed" or sandbox.identity.id in self._removals:
            await asyncio.shield(self._removal(sandbox, ending, wipe))

    async def abandon(self, sandbox: Sandbox) -> None:
        """Its owner vanished. If nothing else needs the gateway, that leaves at once too."""
        if sandbox.state != "destroyed":
            self._abandoned = True
            why = "the program that created it has closed it, or has exited"
            await self.destroy(sandbox, exits.of_sandbox("destroyed", why))

    async def destroy_children(self, parent: Sandbox, because: str) -> None:
        """Destroy them all. `because` is what happened to the parent, as in "was reset"."""
        cause = parent.ending.cause if parent.ending else "destroyed"
        ending = exits.of_sandbox(cause, f"its parent {parent.identity.name} {because}")
        removals = (self.destroy(child, ending) for child in self.families.children(parent))
        await asyncio.gather(*removals, return_exceptions=True)

    async def destroy_all(self) -> None:
        ending = exits.of_sandbox("destroyed", "its gateway was stopped")
        removals = [self.destroy(sandbox, ending) for sandbox in self.sandboxes.values()]
        await asyncio.gather(self.pool.close(), *removals, return_exceptions=True)

    def _after_change(self) -> int:
        for child in self.families.outgrown():
            if child.is_set_up and child.state != "destroyed":
                text = f"The child {child.identity.name} was destroyed: it had files that its parent no longer has."
                child.seat.parent.relay.notify(text)
                why = "it had files that its parent no longer has"
                self._removal(child, exits.of_sandbox("destroyed", why))
        self.previews.enforce()
        return self.ties.enforce()

    async def _register(self, sandbox: Sandbox) -> None:
        identity = sandbox.identity
        row = identity.id, identity.name, identity.owner, self.id
        if not await to_thread_uncancellable(self.store.add_sandbox, *row):
            await asyncio.wait([self.swept])
            if not await to_thread_uncancellable(self.store.add_sandbox, *row):
                raise SandboxError(
                    "name_taken",
                    f"There is a sandbox named {quoted(identity.name)} already.",
                    f"Pick another name, or run `jupyter sandbox destroy {identity.name}`.",
                )
        self.sandboxes[identity.id] = sandbox
        sandbox.folder.mkdir(exist_ok=True)

    def _removal(self, sandbox: Sandbox, ending: ExitReason, wipe: bool = False) -> asyncio.Task[None]:
        """Begin to remove a sandbox, unless that has begun. Only the first cause counts."""
        id = sandbox.identity.id
        if id not in self._removals:
            sandbox.ending = replace(ending, message=f"{ending.message} {what_goes(sandbox, wipe)}".strip())
            if sandbox.link:
                sandbox.link.sandbox_ending = sandbox.ending
            if sandbox.is_set_up:
                self._ended.appendleft((sandbox.identity, sandbox.target, sandbox.ending))
            self._removals[id] = self.tasks.spawn(self._remove(sandbox))
        return self._removals[id]

    async def _remove(self, sandbox: Sandbox) -> None:
        id = sandbox.identity.id
        try:
            self.expiries.forget(sandbox)
            for preview in self.previews.of(sandbox):
                self.previews.end(preview)
            children = self.tasks.spawn(self.destroy_children(sandbox, "ended"))
            try:
                await sandbox.end()
            finally:
                await children
            await asyncio.to_thread(remove_tree, sandbox.folder)
            with contextlib.suppress(SandboxError):  # the row is then left for a later sweep
                await asyncio.to_thread(delete_sandbox_state, self.places, self.store, self.depot, id)
        finally:
            self.sandboxes.pop(id, None)
            del self._removals[id]
            self._garbage.collect_soon()
            self.families.forget(sandbox)
            self.ties.enforce()
            self._reconsider()

    async def _serve_guest(self, sandbox: Sandbox, channel: Channel, label: str) -> None:
        service, _, argument = label.partition(" ")
        if service in sandbox.network.SERVICES:
            await sandbox.network.serve(channel, service, argument)
        elif service != "api":
            raise ProtocolError(f"it asked for the unknown service {quoted(service)}")
        elif sandbox.guest_calls < MAX_GUEST_CALLS:
            sandbox.guest_calls += 1
            try:
                await self._serve(self, channel, Principal(Role.GUEST, sandbox.identity.owner, sandbox.identity.id))
            finally:
                sandbox.guest_calls -= 1

    def _reconsider(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self._users and not self.sandboxes:
            wait = min(self._idle, 1.0) if self._abandoned else self._idle
            self._idle_timer = asyncio.get_running_loop().call_later(wait, self.stopping.set)
