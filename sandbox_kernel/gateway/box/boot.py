"""Starting one box: giving it its layer, booting it, and binding it."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...engines import Box, BoxContext, BoxSpec, EngineRegistry, EngineUnavailable, Progress
from ...hostfs.errors import translate_os_errors
from ...planning import Plan, agent_bundle, start_timeout
from . import remote_layer
from .connection import Accept, AgentConnection
from .guest_files import GuestFiles
from .layers import Layer, LayerStore
from .protected_mounts import ProtectedMounts


@dataclass(frozen=True)
class Started:
    link: AgentConnection
    covers: ProtectedMounts
    python: str


@dataclass(frozen=True)
class Start:
    plan: Plan
    storage: LayerStore
    layer: Layer
    site: BoxContext
    engines: EngineRegistry
    agent: bytes
    progress: Progress

    async def run(self, accept: Accept, on_ready: Callable[[], object]) -> Started:
        """No code of the guest's has run when it returns. On an error or on cancellation, no box is left."""
        plan = self.plan
        box, covers = await self._boot_with_layer(on_ready)
        link = AgentConnection(box, accept, plan.box.spec.limits)
        try:
            if plan.box.spec.volumes and self.layer.base and not self.layer.is_sent:
                await self._send_layer(link, self.layer.base.about.layer)
            with self.layer.as_suspect():
                async with start_timeout(self.plan):
                    reply = await link.ask("bind", plan.bind_request(box))
            await asyncio.to_thread(plan.verify, box, reply.inodes)
        except BaseException:
            await link.stop()
            raise
        return Started(link, covers, reply.python[:20])

    async def _boot_with_layer(self, on_ready: Callable[[], object]) -> tuple[Box, ProtectedMounts]:
        """A snapshot's files lie under an overlay where that works, and are copied where it does not."""
        plan, spec = self.plan, self.plan.box.spec
        if not (self.layer.is_whole or spec.volumes):
            if self.engines.may_overlay(plan.box.engine, spec, self.site):
                with contextlib.suppress(EngineUnavailable):
                    return await self._boot(
                        await to_thread_uncancellable(self.storage.over_base, self.layer, spec), on_ready
                    )
            await to_thread_uncancellable(self.storage.fill, self.layer)
        return await self._boot(spec, on_ready)

    async def _boot(self, spec: BoxSpec, on_ready: Callable[[], object]) -> tuple[Box, ProtectedMounts]:
        def prepare() -> ProtectedMounts:
            self.plan.write_files()
            on_ready()
            return ProtectedMounts(self.plan)

        def tell(text: str) -> None:
            news[:] = [text]
            self.progress(text)

        news: list[str] = []
        async with start_timeout(self.plan, news):
            covers = await asyncio.to_thread(prepare)
            greeting = self.agent, agent_bundle.READY
            return await self.engines.boot(self.plan.box.engine, spec, self.site, greeting, tell), covers

    async def _send_layer(self, link: AgentConnection, digest: str) -> None:
        blobs = self.storage.depot.blobs
        with translate_os_errors():
            await remote_layer.fill(
                GuestFiles(link, self.plan), blobs, await to_thread_uncancellable(blobs.manifest, digest)
            )
        self.layer.is_sent, self.layer.last = True, digest
