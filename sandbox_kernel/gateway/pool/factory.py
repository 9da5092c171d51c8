"""Starting a spare box, and removing one that was not used."""

import contextlib
import os
from dataclasses import dataclass, replace

import msgspec

from ... import planning
from ...aio import to_thread_uncancellable
from ...api.lifecycle import CreateSandbox
from ...api.paths import RuntimePaths
from ...egress.ca import CertificateAuthority
from ...egress.vault import new_placeholder
from ...engines import EngineUnavailable
from ...errors import SandboxError
from ...hostfs.folders import remove_tree
from ...hostfs.settings_files import load_settings
from ...planning import Plan
from ...policy.rules import RuleOverrides
from ...policy.settings import Profile, Settings
from ...store.snapshots.store import SnapshotStore
from ...store.store import Store
from ...store.write_history import GuestWriteHistory
from .. import logs
from ..box.boot import Booter, BoxHost
from ..box.connection import AgentConnection
from ..box.layers import LayerStore
from ..box.orphans import delete_sandbox_state, own_folder
from ..network.guest_config import GuestConfigSender, GuestNetworkConfig
from ..sandbox.owner import ignore_progress
from ..sandbox.planner import folders_for, new_id
from . import compatibility
from .warm_box import DeferredAcceptor, WarmBox
from .warm_kernel import WarmKernel, can_wait


class CannotAttach(Exception):
    """A box must be given its workspace as it starts."""


class NotPoolable(Exception):
    """No spare could serve such a request."""


@dataclass(frozen=True)
class WarmBoxFactory:
    host: BoxHost
    places: RuntimePaths
    store: Store
    snapshot_store: SnapshotStore

    def settings(self, request: CreateSandbox) -> Settings:
        """Blocks."""
        return load_settings(request.caller, request.profile, request.overrides, GuestWriteHistory(self.store))[0]

    async def make(self, request: CreateSandbox, profile: Profile, attaches: bool) -> WarmBox:
        """On an error or on cancellation, nothing is left."""
        if not compatibility.has_fresh_layer(profile) or not (attaches or _can_mount_early(request, profile)):
            raise NotPoolable
        id = new_id()
        logs.current_sandbox.set(id)
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(self._remove, id)
            # So that a sweep finds its folders.
            await to_thread_uncancellable(
                self.store.add_sandbox, id, f"warm box {id}", str(os.getuid()), self.host.gateway_id
            )
            storage = LayerStore(self.snapshot_store, own_folder(self.places, id), ("", id, ""), None)
            plan = await to_thread_uncancellable(self._plan, id, request, storage, attaches)
            undo.callback(plan.close)
            spare = await self._boot(id, plan, storage, attaches, undo)
            spare.limit_disk()
            if can_wait(plan):
                spare.kernel = await _kernel(spare.box.connection, plan)
            undo.pop_all()
        return spare

    async def discard(self, spare: WarmBox) -> None:
        await spare.stop()
        await spare.booter.release_volumes()
        await self._remove(spare.id)

    def _plan(self, id: str, request: CreateSandbox, storage: LayerStore, attaches: bool) -> Plan:
        overrides: dict[str, object] = request.overrides | ({"mounts": [], "volumes": {}} if attaches else {})
        request = msgspec.structs.replace(
            request, overrides=overrides, workspace=None if attaches else request.workspace
        )
        folders = folders_for(self.places, self.host.folder, id, None)
        folders.runtime.mkdir()
        plan = planning.make_plan(
            request,
            request.caller,
            folders,
            self.store,
            self.host.engines,
            None,
            _refuse,
            lambda profile, *given: storage.provide(request, None, replace(profile, caches=(), keep=False), *given),
            with_secrets=False,
        )
        box = replace(plan.box, bind={**plan.box.bind, "home_links": {}, "is_spare": True})
        if attaches:
            mounts = tuple(mount for mount in box.spec.mounts if mount not in plan.mount_plan.mounts)
            box = replace(box, spec=replace(box.spec, mounts=mounts), inodes={})
        return replace(plan, box=box)

    async def _boot(
        self, id: str, plan: Plan, storage: LayerStore, attaches: bool, undo: contextlib.AsyncExitStack
    ) -> WarmBox:
        booter = Booter(self.host, id, storage, first_number=0)
        engine: str | None = plan.box.engine
        if attaches:
            engine = self.host.engines.hot_mounting_engine(plan.box.engine, plan.box.spec, booter.context(plan))
        if not storage.layer:
            raise NotPoolable
        if engine is None:
            raise CannotAttach
        acceptor = DeferredAcceptor()
        host_state: list[object] = []
        undo.push_async_callback(booter.release_volumes)
        try:
            box = await booter.boot(
                replace(plan, box=replace(plan.box, engine=engine)),
                storage.layer,
                acceptor,
                ignore_progress,
                before_start=lambda: host_state.extend(compatibility.host_state(plan)),
            )
        except EngineUnavailable:
            raise CannotAttach if attaches else NotPoolable from None
        undo.push_async_callback(box.connection.stop)
        if host_state[0] != plan.network_stamps:  # the settings changed while it was being planned
            host_state.clear()
        if attaches and not await to_thread_uncancellable(box.connection.box.prepare_hot_mount):
            raise CannotAttach
        authority = await to_thread_uncancellable(CertificateAuthority)
        placeholders = {name: new_placeholder() for name in plan.settings.profile.secrets}
        sender = GuestConfigSender(box.connection)
        await sender.send(GuestNetworkConfig.of(plan.network, RuleOverrides(), plan.env, authority, placeholders))
        await sender.arrived()
        return WarmBox(
            id=id,
            box=replace(box, plan=plan),
            booter=booter,
            acceptor=acceptor,
            host_state=host_state,
            hot_mounts=attaches,
            authority=authority,
            placeholders=placeholders,
            config_sender=sender,
        )

    async def _remove(self, id: str) -> None:
        await to_thread_uncancellable(remove_tree, self.host.folder / id)
        with contextlib.suppress(SandboxError):  # the row is then left for a later sweep
            await to_thread_uncancellable(delete_sandbox_state, self.places, self.store, self.snapshot_store, id)


def _can_mount_early(request: CreateSandbox, profile: Profile) -> bool:
    """A copy is made when its sandbox is, and a volume is claimed then. A folder that has gone is not made again."""
    if profile.volumes or profile.caches:
        return False
    return not request.workspace or (profile.workspace not in ("copy", "review") and os.path.isdir(request.workspace))


def _refuse(folder: str) -> None:
    raise NotPoolable


async def _kernel(connection: AgentConnection, plan: Plan) -> WarmKernel | None:
    """A box is worth having even without one."""
    kernel = WarmKernel(connection, plan)
    try:
        await kernel.start("alone")
    except SandboxError:
        kernel.close()
        return None
    except BaseException:
        kernel.close()
        raise
    return kernel
