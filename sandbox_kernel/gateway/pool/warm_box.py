"""One box that has started ahead of its sandbox, under the id and in the folders that the sandbox will have."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...egress.ca import CertificateAuthority
from ...engines import BoxContext, EngineRegistry
from ...errors import SandboxError
from ...hostfs.removal import empty_tree
from ...planning import Plan
from ...wire.aio import Channel
from ..box.boot import Started
from ..box.connection import Accept
from ..box.protected_mounts import ProtectedMounts
from ..monitor.disk import DiskMeter
from ..network.guest_config import GuestConfigSender
from . import compatibility
from .warm_kernel import WarmKernel

_PATIENCE = 5
_LOOK_EVERY = 2
_SETTLED = ("environment", "home", "home_links", "holders")


class DeferredAcceptor:
    """Until it has a sandbox, a box reaches nothing: no host, and not the gateway."""

    accept: Accept | None = None

    async def __call__(self, channel: Channel, label: str) -> None:
        if self.accept:
            await self.accept(channel, label)


@dataclass
class WarmBox:
    id: str
    engines: EngineRegistry
    site: BoxContext
    plan: Plan
    started: Started
    door: DeferredAcceptor
    surroundings: list[object]
    attaches: bool
    """If not, it has one workspace mounted already."""
    authority: CertificateAuthority
    placeholders: dict[str, str]
    delivery: GuestConfigSender
    kernel: WarmKernel | None = None
    _minding: asyncio.Task[None] | None = None

    def mind_disk(self) -> None:
        """What `preload` imports is held to the limit too."""

        async def rounds() -> None:
            meter, link = DiskMeter(counts_all=True), self.started.link
            meter.include([str(self.plan.layer)])
            while not await to_thread_uncancellable(meter.is_over, self.plan.disk, (), link.box, False):
                await asyncio.sleep(_LOOK_EVERY)
            link.end("it filled its disk")

        self._minding = self.started.link.tasks.spawn(rounds())

    def is_stale(self) -> bool:
        """Blocks."""
        started = self.started
        return (
            not started.link.alive
            or compatibility.surroundings(self.plan) != self.surroundings
            or started.covers.any_replaced()
        )

    async def serve(
        self, plan: Plan, accept: Accept, on_ready: Callable[[], object], move_layer: Callable[[Path], bool]
    ) -> Started | None:
        """Bind this box to `plan`. If it does not fit, stop it, empty its layer and return None.

        `move_layer` is `Storage.move_layer_into`, for a sandbox that has a kept layer.
        """
        link = self.started.link
        try:
            with contextlib.suppress(SandboxError, TimeoutError):
                if covers := await to_thread_uncancellable(self._fit, plan, on_ready, move_layer):
                    async with asyncio.timeout(_PATIENCE):
                        await link.ask("finish-bind", {key: plan.box.bind[key] for key in _SETTLED})
                    self.door.accept = accept
                    self._let_go()
                    return Started(link, covers, self.started.python)
        except BaseException:
            await self.stop()
            raise
        await self.stop()
        await to_thread_uncancellable(empty_tree, self.plan.layer)
        await release_volumes(self.engines, self.site, self.plan)
        return None

    async def stop(self) -> None:
        if self.kernel:
            self.kernel.close()
        self._let_go()
        await self.started.link.stop()

    def _fit(
        self, plan: Plan, on_ready: Callable[[], object], move_layer: Callable[[Path], bool]
    ) -> ProtectedMounts | None:
        box, added = (
            self.started.link.box,
            compatibility.missing(self.plan, compatibility.on_layer(plan, self.plan.layer)),
        )
        if added is None or not (self.attaches or (not added and plan.box.inodes == self.plan.box.inodes)):
            return None
        on_ready()
        covers = ProtectedMounts(plan)
        if self.is_stale() or (plan.box.spec.image and box.is_outdated()):
            return None
        # A kept layer that another notebook has mounted cannot be moved, and is mounted over this box's own.
        if plan.layer != self.plan.layer and not move_layer(self.plan.layer):
            added = compatibility.missing(self.plan, plan) if self.attaches else None
        if added is None or (self.attaches and not box.hot_mount(added)):
            return None
        plan.verify(box, plan.box.inodes)  # what the box showed was checked against the same when it started
        return covers

    def _let_go(self) -> None:
        if self._minding:
            self._minding.cancel()
        self.started.covers.close()
        self.plan.close()


async def release_volumes(engines: EngineRegistry, site: BoxContext, plan: Plan) -> None:
    if plan.box.spec.volumes:
        await to_thread_uncancellable(engines.release_volumes, site, ())
