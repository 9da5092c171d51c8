"""Starting a warm box, and removing one that was not used."""

import contextlib
import logging
import os
from dataclasses import dataclass, replace

import msgspec

from ... import planning
from ...aio import to_thread_uncancellable
from ...api.lifecycle import CreateSandbox
from ...api.paths import RuntimePaths
from ...egress.tls import CertificateAuthority
from ...egress.vault import new_placeholder
from ...engines import EngineUnavailable
from ...errors import SandboxError
from ...hostfs.folders import remove_tree
from ...hostfs.settings_files import load_settings
from ...planning import Plan
from ...policy.folders import LAYER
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
from .warm_box import DeferredAcceptor, WarmBox, read_host_state
from .warm_kernel import WarmKernel, can_prestart

log = logging.getLogger(__name__)


class CannotHotMount(Exception):
    """The engine cannot add mounts to a running box, so a warm box needs its workspace from the start."""


class NotPoolable(Exception):
    """No warm box could serve this kind of request."""


@dataclass(frozen=True)
class WarmBoxFactory:
    """Starts warm boxes. Each gets a sandbox's id, folders and row in the store, which its sandbox takes over."""

    host: BoxHost
    runtime_paths: RuntimePaths
    store: Store
    snapshot_store: SnapshotStore

    def settings(self, request: CreateSandbox) -> Settings:
        """Read the current settings for a request. This blocks."""
        return load_settings(request.caller, request.profile, request.overrides, GuestWriteHistory(self.store))[0]

    async def make(self, request: CreateSandbox, profile: Profile, hot_mounts: bool) -> WarmBox:
        """Start a warm box, with a warm kernel if possible. An error or a cancellation leaves nothing behind.

        With `hot_mounts`, the box starts without a workspace and can serve any. Otherwise it mounts the request's.
        Raise NotPoolable, CannotHotMount or SandboxError if it cannot be started.
        """
        if not _has_fresh_layer(profile) or not (hot_mounts or _can_mount_early(request, profile)):
            raise NotPoolable
        id = new_id()
        logs.current_sandbox.set(id)
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(self._remove, id)
            # The row lets a sweep find the box's folders if this gateway is killed.
            await to_thread_uncancellable(
                self.store.add_sandbox, id, f"warm box {id}", str(os.getuid()), self.host.gateway_id
            )
            layers = LayerStore(self.snapshot_store, own_folder(self.runtime_paths, id), ("", id, ""), None)
            plan = await to_thread_uncancellable(self._plan, id, request, layers, hot_mounts)
            undo.callback(plan.close)
            warm_box = await self._boot(id, plan, layers, hot_mounts, undo)
            warm_box.limit_disk()
            if can_prestart(plan):
                warm_box.kernel = await _start_kernel(warm_box.box.connection, plan)
            undo.pop_all()
        return warm_box

    async def discard(self, warm_box: WarmBox) -> None:
        """Stop an unused warm box, and delete its volumes, its folders and its row in the store."""
        await warm_box.stop()
        await warm_box.booter.release_volumes()
        await self._remove(warm_box.id)

    def _plan(self, id: str, request: CreateSandbox, layers: LayerStore, hot_mounts: bool) -> Plan:
        if hot_mounts:
            overrides: dict[str, object] = request.overrides | {"mounts": [], "volumes": {}}
            request = msgspec.structs.replace(request, overrides=overrides, workspace=None)
        folders = folders_for(self.runtime_paths, self.host.folder, id, None)
        folders.runtime.mkdir()
        plan = planning.make_plan(
            request,
            request.caller,
            folders,
            self.store,
            self.host.engines,
            None,
            _refuse_review,
            lambda profile, *given: layers.provide(request, None, replace(profile, caches=(), keep=False), *given),
            with_secrets=False,
        )
        box = replace(plan.box, bind={**plan.box.bind, "home_links": {}, "is_spare": True})
        if hot_mounts:
            mounts = tuple(mount for mount in box.spec.mounts if mount not in plan.mount_plan.mounts)
            box = replace(box, spec=replace(box.spec, mounts=mounts), inodes={})
        return replace(plan, box=box)

    async def _boot(
        self, id: str, plan: Plan, layers: LayerStore, hot_mounts: bool, undo: contextlib.AsyncExitStack
    ) -> WarmBox:
        booter = Booter(self.host, id, layers, first_number=0)
        engine: str | None = plan.box.engine
        if hot_mounts:
            engine = self.host.engines.hot_mounting_engine(plan.box.engine, plan.box.spec, booter.context(plan))
        if not layers.layer:
            raise NotPoolable
        if engine is None:
            raise CannotHotMount
        acceptor = DeferredAcceptor()
        host_state: list[object] = []
        undo.push_async_callback(booter.release_volumes)
        try:
            box = await booter.boot(
                replace(plan, box=replace(plan.box, engine=engine)),
                layers.layer,
                acceptor,
                ignore_progress,
                before_start=lambda: host_state.extend(read_host_state(plan)),
            )
        except EngineUnavailable as error:
            log.debug("The engine cannot start this warm box: %r", error.message)
            if hot_mounts:
                raise CannotHotMount from None
            raise NotPoolable from None
        undo.push_async_callback(box.connection.stop)
        if host_state[0] != plan.network_stamps:  # the settings changed during planning, so the box is stale
            host_state.clear()
        if hot_mounts and not await to_thread_uncancellable(box.connection.box.prepare_hot_mount):
            raise CannotHotMount
        authority = await to_thread_uncancellable(CertificateAuthority)
        placeholders = {name: new_placeholder() for name in plan.settings.profile.secrets}
        sender = GuestConfigSender(box.connection)
        await sender.send(GuestNetworkConfig.of(plan.network, RuleOverrides(), plan.env, authority, placeholders))
        await sender.wait_for_listeners()
        return WarmBox(
            id=id,
            box=replace(box, plan=plan),
            booter=booter,
            acceptor=acceptor,
            host_state=host_state,
            hot_mounts=hot_mounts,
            authority=authority,
            placeholders=placeholders,
            config_sender=sender,
        )

    async def _remove(self, id: str) -> None:
        await to_thread_uncancellable(remove_tree, self.host.folder / id)
        with contextlib.suppress(SandboxError):  # the row is then left for a later sweep
            await to_thread_uncancellable(delete_sandbox_state, self.runtime_paths, self.store, self.snapshot_store, id)


def _has_fresh_layer(profile: Profile) -> bool:
    """Return True if a profile starts on an empty layer, as a warm box does, and not on a snapshot or a volume."""
    return not (profile.snapshot or any(volume.target == LAYER for volume in profile.volumes))


def _can_mount_early(request: CreateSandbox, profile: Profile) -> bool:
    """Return True if a request's folders can be mounted before its sandbox exists.

    A private copy is made, and a volume or a cache is claimed, only for a sandbox. A folder that has been deleted must
    not be created again.
    """
    if profile.volumes or profile.caches:
        return False
    return not request.workspace or (profile.workspace not in ("copy", "review") and os.path.isdir(request.workspace))


def _refuse_review(folder: str) -> None:
    raise NotPoolable


async def _start_kernel(connection: AgentConnection, plan: Plan) -> WarmKernel | None:
    """Start a warm kernel in a warm box. Return None if that fails, since the box is useful without one."""
    kernel = WarmKernel(connection, plan)
    try:
        await kernel.start("alone")
    except SandboxError as error:
        log.debug("The warm box gets no warm kernel: %r", error.message)
        kernel.close()
        return None
    except BaseException:
        kernel.close()
        raise
    return kernel
