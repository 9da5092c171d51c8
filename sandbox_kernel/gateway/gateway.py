"""The gateway's state: its stores and its sandboxes, from their creation to their removal."""

import asyncio
import contextlib
import functools
import logging
import os
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..aio import TaskSet, to_thread_uncancellable
from ..api.lifecycle import STATUS, CreateSandbox
from ..api.paths import RuntimePaths, digest, machine_name
from ..engines import BoxContext, EngineRegistry, Progress
from ..errors import SandboxError, no_sandbox, sandbox_ended
from ..hostfs.folders import remove_tree
from ..policy.access import Principal, Role, Target, authorize
from ..policy.regions import Region
from ..store.history import NetLog
from ..store.snapshots.store import SnapshotStore
from ..store.store import Store
from ..store.write_history import GuestWriteHistory
from ..text import quoted
from ..wire.aio import Channel, Duplex
from ..wire.mux import ProtocolError
from . import logs
from .assemble import SharedServices, create_features
from .box import compatibility, exits
from .box.boot import BoxHost
from .box.exits import ExitReason
from .box.layers import LayerStore
from .box.orphans import delete_sandbox_state, own_folder
from .children.peer_links import PeerLinks
from .children.tree import ChildReservation, SandboxTree
from .heap import HeapTrimmer
from .images.image_store import ImageStore
from .lifecycle.lifetime import describe_what_is_deleted
from .network.network import Network
from .pool.factory import WarmBoxFactory
from .pool.pool import Pool
from .pool.warm_box import WarmBox
from .pool.warm_start import WarmBudget
from .ports.registry import PreviewRegistry
from .sandbox.planner import Planner, folders_for, new_id
from .sandbox.sandbox import Identity, Sandbox
from .telemetry.telemetry import Telemetry

log = logging.getLogger(__name__)

DEFAULT_IDLE = 60.0
"""Seconds for which a gateway with no sandbox and no client stays."""
MAX_GUEST_CALLS = 32
_ENDS_REMEMBERED = 256

ServeConnection = Callable[["Gateway", Duplex, Principal], Awaitable[None]]


class Gateway:
    """Everything that one gateway process has. It does no I/O with clients, so a test can create one in process."""

    def __init__(
        self,
        id: str,
        runtime_paths: RuntimePaths,
        folder: Path,
        store: Store,
        engines: EngineRegistry,
        serve: ServeConnection,
        agent_bundle: bytes,
    ) -> None:
        """`folder` is the gateway's runtime folder. `serve` answers the calls that a guest makes."""
        self.id = id
        self.owner = str(os.getuid())
        self.runtime_paths = runtime_paths
        self.folder = folder
        self.engines = engines
        self.box_host = BoxHost(id, folder, engines, agent_bundle)
        self.store = store
        self.write_history = GuestWriteHistory(store)
        self.snapshot_store = SnapshotStore(runtime_paths.state)
        self.net_log = NetLog(runtime_paths)
        self.telemetry = Telemetry(runtime_paths, self.snapshot_store)
        self.sandboxes: dict[str, Sandbox] = {}
        """By id. A sandbox stays here until its removal is over."""
        self.unlisted = 0
        """The number of sandboxes that are being created and are not yet in `sandboxes`."""
        self.tree = SandboxTree(self.sandboxes)
        self.peer_links = PeerLinks(self.sandboxes)
        self.previews = PreviewRegistry(folder)
        warm_budget = WarmBudget()
        self.pool = Pool(WarmBoxFactory(self.box_host, runtime_paths, store, self.snapshot_store), warm_budget)
        self.tasks = TaskSet()
        self.stopping = asyncio.Event()
        self.swept: asyncio.Future[None] = asyncio.Future()
        """Done once the names of dead gateways' sandboxes are free again."""
        self._serve = serve
        self._heap_trimmer = HeapTrimmer()
        self._services = SharedServices(
            self.net_log,
            self.telemetry,
            warm_budget,
            self._heap_trimmer,
            self.tree,
            self._after_policy_change,
            self._begin_destroy,
        )
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._ended: deque[tuple[Identity, Target, ExitReason]] = deque(maxlen=_ENDS_REMEMBERED)
        """The latest sandboxes that ended, newest first. The event log has them only after their removal."""
        self._guest_calls: Counter[Sandbox] = Counter()
        self._clients = 0
        self._idle_seconds = DEFAULT_IDLE
        self._was_abandoned = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._reset_idle_timer()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the gateway from exiting during the block."""
        self._clients += 1
        self._reset_idle_timer()
        try:
            yield
        finally:
            self._clients -= 1
            self._heap_trimmer.trim_soon()
            self._reset_idle_timer()

    @property
    def live_sandboxes(self) -> list[Sandbox]:
        """The sandboxes that are not being destroyed."""
        return [sandbox for sandbox in self.sandboxes.values() if not sandbox.is_ending]

    def find(self, reference: str) -> Sandbox | None:
        """Find a live sandbox by its id, or else by its name, or else by its kernel's id."""
        for key in ("id", "name", "kernel_id"):
            for sandbox in self.sandboxes.values():
                if getattr(sandbox.identity, key) == reference and not sandbox.is_ending:
                    return sandbox
        return None

    def not_found(self, principal: Principal, reference: str) -> SandboxError:
        """Make the error for a sandbox that is not here. It says why one has ended, if the caller could use it."""
        return self.why_ended(principal, reference) or no_sandbox(quoted(reference))

    def why_ended(self, principal: Principal, reference: str) -> SandboxError | None:
        """Make the error for a sandbox that has ended lately. Return None if the caller could use no such sandbox."""
        for identity, target, reason in self._ended:
            names = [identity.id, identity.name, identity.kernel_id]
            if principal.sandbox:  # a parent may leave its own name out of a child's
                names.append(identity.name.rpartition(":")[2])
            if reference in names and not authorize(principal, STATUS, target):
                return sandbox_ended(quoted(reference), reason.message, reason.hint)
        return None

    def open_image_store(self, region: Region, variables: Mapping[str, str]) -> ImageStore:
        """Return the images that this user has made on a region's engine. This blocks."""
        context = BoxContext(self.id, "", self.folder, variables, region)
        store_id = digest(machine_name(), str(self.runtime_paths.state), self.owner)
        return ImageStore(self.engines.images(context), context, store_id, self.snapshot_store.catalog, self.sandboxes)

    async def create(
        self,
        request: CreateSandbox,
        by: Principal,
        progress: Progress,
        prepare: Callable[[Sandbox], None] | None = None,
        reservation: ChildReservation | None = None,
    ) -> Sandbox:
        """Create a sandbox and start its first box. An error or a cancellation leaves nothing behind.

        `prepare` is called before the first plan is made. A `reservation` makes the sandbox a child.
        """
        if self.stopping.is_set():
            raise SandboxError("gateway_lost", "The sandbox gateway is stopping.", "Try again.")
        may_be_warm = not (prepare or reservation)
        warm_box = self.pool.claim(request) if may_be_warm else None
        sandbox = self._assemble(request, by, warm_box, reservation)
        logs.current_sandbox.set(sandbox.identity.id)
        log.debug("Creating %r for %s, with a warm box: %s", sandbox.identity.name, by.label, bool(warm_box))
        self._was_abandoned = False
        try:
            await self._register(sandbox)
            if prepare:
                prepare(sandbox)
            box = await sandbox.ensure_running(progress)
            if (base := box.layer.base) and not box.layer.volume:
                await compatibility.check_box(base, box.connection, box.plan, box.python)
        except BaseException:
            await self.destroy(sandbox)
            raise
        self._idle_seconds = box.plan.settings.idle or DEFAULT_IDLE
        for notice in box.plan.notices:
            sandbox.notices.show(notice)
        is_warm = warm_box is not None and box.connection is warm_box.box.connection
        if may_be_warm:
            self.pool.record_start(request, is_warm, bool(box.plan.settings.pool))
        sandbox.record("created", by=by.label, profile=request.profile, warm=is_warm)
        return sandbox

    async def destroy(self, sandbox: Sandbox, reason: ExitReason = exits.DESTROYED, wipe: bool = False) -> None:
        """End a sandbox and its children, and remove their files. This goes on even if the caller is cancelled.

        `wipe` only words the reason: it says that the caller deletes the workspace afterwards.
        """
        self._begin_destroy(sandbox, reason, wipe)
        if removal := self._removals.get(sandbox.identity.id):
            await asyncio.shield(removal)

    async def abandon(self, sandbox: Sandbox) -> None:
        """Destroy a sandbox whose client has gone. If nothing else needs the gateway, it then exits soon."""
        if not sandbox.is_ending:
            self._was_abandoned = True
            why = "the program that created it has closed it, or has exited"
            await self.destroy(sandbox, exits.of_sandbox("destroyed", why))

    async def destroy_children(self, parent: Sandbox, because: str) -> None:
        """Destroy a sandbox's children. `because` is what happened to the parent, such as "was reset"."""
        cause = parent.end_reason.cause if parent.end_reason else "destroyed"
        reason = exits.of_sandbox(cause, f"its parent {parent.identity.name} {because}")
        removals = (self.destroy(child, reason) for child in self.tree.children(parent))
        await asyncio.gather(*removals, return_exceptions=True)

    async def destroy_all(self) -> None:
        """Destroy every sandbox and every warm box, as the gateway stops."""
        reason = exits.of_sandbox("destroyed", "its gateway was stopped")
        removals = [self.destroy(sandbox, reason) for sandbox in self.sandboxes.values()]
        await asyncio.gather(self.pool.close(), *removals, return_exceptions=True)

    def _assemble(
        self, request: CreateSandbox, by: Principal, warm_box: WarmBox | None, reservation: ChildReservation | None
    ) -> Sandbox:
        id = warm_box.id if warm_box else new_id()
        if reservation:
            name = reservation.name
            agent = reservation.parent.identity.agent
        else:
            name = request.name or f"{'kernel' if request.kernel_id else 'sandbox'}-{id}"
            agent = by.agent
        identity = Identity(id, name, by.owner, request.kernel_id, self.id, request.title, agent)
        kept_as = request.name and (f"{name}@{by.agent}" if by.agent else name)
        folders = folders_for(self.runtime_paths, self.folder, id, kept_as)
        planner = Planner(request, [id, name, *filter(None, [request.kernel_id])], folders, self.store, self.engines)
        layers = LayerStore(self.snapshot_store, own_folder(self.runtime_paths, id), (by.owner, id, name), agent)
        inherited = reservation.inherited if reservation else None
        features = functools.partial(create_features, self._services, warm_box, inherited)
        parent = reservation.parent if reservation else None
        sandbox = Sandbox(identity, self.box_host, planner, layers, self._serve_guest, features, parent)
        if reservation:
            self.tree.add_child(sandbox, reservation)
        return sandbox

    async def _register(self, sandbox: Sandbox) -> None:
        """Claim the sandbox's name in the store, which all gateways share, and list the sandbox."""
        identity = sandbox.identity
        add_row = functools.partial(self.store.add_sandbox, identity.id, identity.name, identity.owner, self.id)
        self.unlisted += 1
        try:
            if not await to_thread_uncancellable(add_row):
                await asyncio.wait([self.swept])
                if not await to_thread_uncancellable(add_row):
                    raise SandboxError(
                        "name_taken",
                        f"There is a sandbox named {quoted(identity.name)} already.",
                        f"Pick another name, or run `jupyter sandbox destroy {identity.name}`.",
                    )
        finally:
            self.unlisted -= 1
        self.sandboxes[identity.id] = sandbox
        sandbox.folder.mkdir(exist_ok=True)

    def _after_policy_change(self) -> int:
        for child in self.tree.children_with_extra_files():
            if child.parent and child.is_set_up and not child.is_ending:
                why = "it had files that its parent no longer has"
                child.parent.notices.show(f"The child {child.identity.name} was destroyed: {why}.")
                self._begin_destroy(child, exits.of_sandbox("destroyed", why))
        self.previews.enforce()
        return self.peer_links.enforce()

    def _begin_destroy(self, sandbox: Sandbox, reason: ExitReason, wipe: bool = False) -> None:
        """Begin to remove a sandbox, unless that has begun. Only the first reason counts."""
        if sandbox.is_ending:
            return
        reason = replace(reason, message=f"{reason.message} {describe_what_is_deleted(sandbox, wipe)}".strip())
        if sandbox.is_set_up:
            self._ended.appendleft((sandbox.identity, sandbox.target, reason))
        self._removals[sandbox.identity.id] = self.tasks.spawn(self._remove(sandbox))
        sandbox.request_destroy(reason)

    async def _remove(self, sandbox: Sandbox) -> None:
        id = sandbox.identity.id
        logs.current_sandbox.set(id)
        try:
            for preview in self.previews.of(sandbox):
                self.previews.end(preview)
            children = self.tasks.spawn(self.destroy_children(sandbox, "ended"))
            try:
                await sandbox.wait_destroyed()
            finally:
                await children
            await asyncio.to_thread(remove_tree, sandbox.folder)
            with contextlib.suppress(SandboxError):  # the row is then left for a later sweep
                await asyncio.to_thread(delete_sandbox_state, self.runtime_paths, self.store, self.snapshot_store, id)
        finally:
            self.sandboxes.pop(id, None)
            del self._removals[id]
            self._heap_trimmer.collect_soon()
            self.tree.forget(sandbox)
            self.peer_links.enforce()
            self._reset_idle_timer()

    async def _serve_guest(self, sandbox: Sandbox, channel: Channel, label: str) -> None:
        logs.current_sandbox.set(sandbox.identity.id)
        service, _, argument = label.partition(" ")
        if service in Network.SERVICES:
            await sandbox.feature(Network).serve(channel, service, argument)
        elif service != "api":
            raise ProtocolError(f"it asked for the unknown service {quoted(service)}")
        elif self._guest_calls[sandbox] < MAX_GUEST_CALLS:
            self._guest_calls[sandbox] += 1
            try:
                await self._serve(self, channel, Principal(Role.GUEST, sandbox.identity.owner, sandbox.identity.id))
            finally:
                self._guest_calls -= Counter([sandbox])

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self._clients and not self.sandboxes:
            wait = min(self._idle_seconds, 1.0) if self._was_abandoned else self._idle_seconds
            self._idle_timer = asyncio.get_running_loop().call_later(wait, self.stopping.set)
