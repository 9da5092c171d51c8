"""A box that has started ahead of its sandbox, under the id and in the folders that the sandbox will have."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...egress.tls import CertificateAuthority
from ...errors import SandboxError
from ...hostfs.folders import empty_tree
from ...planning import Plan
from ...wire.aio import Channel
from ..box.boot import Booter, RunningBox
from ..box.connection import Accept
from ..box.layers import Layer
from ..box.protected_mounts import ProtectedMounts
from ..monitor.disk import DiskMeter
from ..network.guest_config import GuestConfigSender
from . import compatibility
from .warm_kernel import WarmKernel

log = logging.getLogger(__name__)

_AGENT_TIMEOUT = 5
_DISK_INTERVAL = 2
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
    """The value of `compatibility.host_state` when the box started."""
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
        return (
            not box.alive
            or compatibility.host_state(box.plan) != self.host_state
            or box.protected_mounts.any_replaced()
        )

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
        added = compatibility.missing_mounts(own, compatibility.with_layer(plan, own.layer))
        if added is None or (not self.hot_mounts and (added or plan.box.inodes != own.box.inodes)):
            return None
        protected_mounts = ProtectedMounts(plan)
        if self.is_stale() or (plan.box.spec.image and engine_box.is_outdated()):
            return None
        # A kept layer that another notebook has mounted cannot be moved, and is mounted over this box's own.
        if plan.layer != own.layer and not move_layer(own.layer):
            added = compatibility.missing_mounts(own, plan) if self.hot_mounts else None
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
