"""A box that has started ahead of its sandbox, under the id and in the folders that the sandbox will have."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...egress.tls import CertificateAuthority
from ...engines import Mask, Mount
from ...errors import SandboxError
from ...hostfs.folders import empty_tree
from ...planning import Plan, etc, settings_stamps
from ...policy.folders import LAYER, within
from ...wire.aio import Channel
from ..box.boot import Booter, RunningBox
from ..box.connection import Accept
from ..box.layers import Layer
from ..box.protected_mounts import ProtectedMounts
from ..monitor.disk import DiskMeter
from ..network.guest_config import GuestConfigSender
from .warm_kernel import WarmKernel

log = logging.getLogger(__name__)

_AGENT_TIMEOUT = 5
_DISK_INTERVAL = 2
_DIFFERENT_WHEN_WARM = ("home_links", "holders", "is_spare")
"""The keys of the bind request in which a warm box may differ from the plan that it serves."""
_BOUND_LATE = ("environment", "home", "home_links", "holders")
"""The parts of the bind request that the guest agent gets again once the sandbox is known."""


class DeferredAcceptor:
    """Closes a box's channels until it has a sandbox, so that it reaches neither a host nor the gateway."""

    accept: Accept | None = None

    async def __call__(self, channel: Channel, label: str) -> None:
        if self.accept:
            await self.accept(channel, label)


@dataclass(kw_only=True)
class WarmBox:
    id: str
    box: RunningBox
    booter: Booter
    acceptor: DeferredAcceptor
    host_state: list[object]
    """The value of `read_host_state` when the box started."""
    hot_mounts: bool
    """True if the box gets its workspace when it is bound. If False, it has one workspace mounted already."""
    authority: CertificateAuthority
    placeholders: dict[str, str]
    config_sender: GuestConfigSender
    kernel: WarmKernel | None = None
    _disk_task: asyncio.Task[None] | None = None

    def limit_disk(self) -> None:
        """End the box if it fills its disk, as a module in `preload` could."""
        box = self.box

        async def watch() -> None:
            meter = DiskMeter(counts_all=True)
            meter.include([str(box.plan.layer)])
            while not await to_thread_uncancellable(meter.is_over, box.plan.disk, (), box.connection.box, False):
                await asyncio.sleep(_DISK_INTERVAL)
            box.connection.end("it filled its disk")

        self._disk_task = box.connection.tasks.spawn(watch())

    def is_stale(self) -> bool:
        """Return True if the box has ended, or the host has changed since it started. This blocks."""
        box = self.box
        return not box.alive or read_host_state(box.plan) != self.host_state or box.protected_mounts.any_replaced()

    async def bind(
        self, plan: Plan, layer: Layer, accept: Accept, move_layer: Callable[[Path], bool]
    ) -> RunningBox | None:
        """Make this box serve a sandbox's plan. If it does not fit, stop it, empty its layer and return None.

        `move_layer` is `LayerStore.move_layer_into`, for a sandbox that has a kept layer.
        """
        try:
            with contextlib.suppress(SandboxError, TimeoutError):
                if protected_mounts := await to_thread_uncancellable(self._mount, plan, move_layer):
                    async with asyncio.timeout(_AGENT_TIMEOUT):
                        await self.box.connection.ask("finish-bind", {key: plan.box.bind[key] for key in _BOUND_LATE})
                    self.acceptor.accept = accept
                    self._release()
                    log.debug("The warm box serves the sandbox, and its mounts are as planned")
                    return replace(self.box, plan=plan, layer=layer, protected_mounts=protected_mounts)
        except BaseException:
            await self.stop()
            raise
        log.debug("The warm box does not fit the plan")
        await self.stop()
        await to_thread_uncancellable(empty_tree, self.box.plan.layer)
        await self.booter.release_volumes()
        return None

    async def stop(self) -> None:
        if self.kernel:
            self.kernel.close()
        self._release()
        await self.box.connection.stop()

    def _mount(self, plan: Plan, move_layer: Callable[[Path], bool]) -> ProtectedMounts | None:
        """Add the mounts that the plan needs, and check them. Return None if the box cannot serve the plan."""
        engine_box = self.box.connection.box
        own = self.box.plan
        added = _missing_mounts(own, _with_layer(plan, own.layer))
        if added is None or (not self.hot_mounts and (added or plan.box.inodes != own.box.inodes)):
            return None
        protected_mounts = ProtectedMounts(plan)
        if self.is_stale() or (plan.box.spec.image and engine_box.is_outdated()):
            return None
        # A kept layer that another notebook has mounted cannot be moved, and is mounted over this box's own.
        if plan.layer != own.layer and not move_layer(own.layer):
            added = _missing_mounts(own, plan) if self.hot_mounts else None
        if added is None or (self.hot_mounts and not engine_box.hot_mount(added)):
            return None
        plan.verify(engine_box, plan.box.inodes)  # the box reported these inodes when it started
        return protected_mounts

    def _release(self) -> None:
        """Give up what the box held while it waited for a sandbox."""
        if self._disk_task:
            self._disk_task.cancel()
        self.box.protected_mounts.close()
        self.box.plan.close()


def _missing_mounts(warm: Plan, plan: Plan) -> list[Mount | Mask] | None:
    """Return the mounts that a warm box needs to show exactly what `plan` shows, or None if no mounts can do that."""
    if _fixed_parts(warm) != _fixed_parts(plan):
        return None
    present = warm.box.spec.layout()
    wanted = plan.box.spec.layout()
    added = [item for item in wanted if item not in present]
    tops = [item.target for item in added if isinstance(item, Mount)]

    def is_covered(item: Mount | Mask) -> bool:
        return any(within(item.target, top) for top in tops)

    # A new mount hides what is under it, such as a project's own environment. What is wanted there is added again.
    if not all(map(is_covered, (*added, *(item for item in present if item not in wanted)))):
        return None
    return list(filter(is_covered, wanted))


def _with_layer(plan: Plan, layer: Path) -> Plan:
    """Return the plan as it would be with another folder mounted as its layer."""
    spec = plan.box.spec
    mounts = tuple(replace(mount, source=str(layer)) if mount.target == LAYER else mount for mount in spec.mounts)
    return replace(plan, box=replace(plan.box, spec=replace(spec, mounts=mounts)))


def read_host_state(plan: Plan) -> list[object]:
    """Return a value that changes with the settings, the host's packages, and what the box mounts. This blocks.

    The first item is the stamps of the settings files.
    """
    changing = (*(plan.box.bind["site_folders"] or ()), *etc.copied())
    sources = (mount.source for mount in plan.box.spec.mounts)
    return [
        settings_stamps(plan.network_source.caller),
        *(status and (status.st_ino, status.st_mtime_ns) for status in map(_stat, changing)),
        *(status and (status.st_dev, status.st_ino) for status in map(_stat, sources)),
    ]


def _fixed_parts(plan: Plan) -> object:
    box = plan.box
    bind = {key: value for key, value in box.bind.items() if key not in _DIFFERENT_WHEN_WARM}
    return replace(box, spec=replace(box.spec, mounts=(), masks=()), bind=bind, inodes={})


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
