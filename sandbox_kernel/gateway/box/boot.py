"""Booting a box: giving it its layer, starting it on an engine, and checking its mounts."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...engines import Box, BoxContext, BoxSpec, EngineRegistry, EngineUnavailable, Progress
from ...hostfs.safe_dir import translate_os_errors
from ...planning import Plan, agent_bundle, start_timeout
from . import remote_layer
from .connection import Accept, AgentConnection
from .exits import ExitReason
from .guest_files import GuestFiles
from .layers import Layer, LayerStore
from .protected_mounts import ProtectedMounts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningBox:
    """One run of an engine, whose mounts have been checked. Its parts always belong together.

    The value outlives the box: once that has ended, `exit_reason` says why. If the settings change in a way that needs
    no new box, the sandbox gets a new value with the same connection.
    """

    connection: AgentConnection
    plan: Plan
    layer: Layer
    python: str
    """The version of the guest's Python."""
    protected_mounts: ProtectedMounts

    @property
    def alive(self) -> bool:
        return self.connection.alive

    @property
    def exit_reason(self) -> ExitReason | None:
        return self.connection.exit_reason

    @property
    def files(self) -> GuestFiles:
        return GuestFiles(self.connection, self.plan)


@dataclass(frozen=True)
class BoxHost:
    """What a gateway brings to every box that it starts."""

    gateway_id: str
    folder: Path
    """The gateway's runtime folder."""
    engines: EngineRegistry
    agent_bundle: bytes


class Booter:
    """Starts the boxes of one sandbox, and removes the volumes that an engine keeps for them."""

    def __init__(self, host: BoxHost, sandbox_id: str, layers: LayerStore, first_number: int = 1) -> None:
        self._host = host
        self._sandbox_id = sandbox_id
        self._layers = layers
        self._numbers = itertools.count(first_number)
        self._volumes_at: BoxContext | None = None

    async def boot(
        self,
        plan: Plan,
        layer: Layer,
        accept: Accept,
        progress: Progress,
        before_start: Callable[[], object] = lambda: None,
    ) -> RunningBox:
        """Start a box, and return it once its mounts have been checked. No untrusted code has run by then.

        An error or a cancellation leaves no box behind. `accept` serves the channels that the guest opens.
        `before_start` is called in a thread, when all files that the box will mount exist.
        """
        self.expect_volumes(plan)
        context = self.context(plan, f"{self._sandbox_id}-{next(self._numbers)}")
        start = functools.partial(self._start, plan, context, progress, before_start)
        box, protected_mounts = await self._start_with_layer(plan, layer, context, start)
        connection = AgentConnection(box, accept, plan.box.spec.limits)
        try:
            if plan.box.spec.volumes and layer.base and not layer.is_sent:
                await self._send_layer(GuestFiles(connection, plan), layer, layer.base.about.layer)
            with layer.hint_on_failure():
                async with start_timeout(plan):
                    reply = await connection.ask("bind", plan.bind_request(box))
            await to_thread_uncancellable(plan.verify, box, reply.inodes)
        except BaseException:
            await connection.stop()
            raise
        log.debug("The box %s is up on %s, and its mounts are as planned", context.box, box.engine)
        return RunningBox(connection, plan, layer, reply.python[:20], protected_mounts)

    def context(self, plan: Plan, box_id: str = "") -> BoxContext:
        host = self._host
        return BoxContext(
            host.gateway_id, box_id, host.folder, plan.engine_variables, plan.box.region, self._sandbox_id
        )

    def expect_volumes(self, plan: Plan) -> None:
        """Remember where a plan's volumes are. Even a box that fails to start may have created them."""
        if plan.box.spec.volumes:
            self._volumes_at = self.context(plan)

    async def discard_volumes(self, names: Collection[str]) -> None:
        """Remove some of the engine's volumes. No box may be using them."""
        if self._volumes_at:
            await to_thread_uncancellable(self._host.engines.discard_volumes, self._volumes_at, names)

    async def release_volumes(self, spared: Collection[str] = ()) -> list[str]:
        """Remove the engine's volumes after the last box, except those in `spared`. Return where those are."""
        if not self._volumes_at:
            return []
        return await to_thread_uncancellable(self._host.engines.release_volumes, self._volumes_at, spared)

    async def _start_with_layer(
        self,
        plan: Plan,
        layer: Layer,
        context: BoxContext,
        start: Callable[[BoxSpec], Awaitable[tuple[Box, ProtectedMounts]]],
    ) -> tuple[Box, ProtectedMounts]:
        """Put a snapshot's files under an overlay where that works, and copy them where it does not."""
        spec = plan.box.spec
        if not (layer.is_whole or spec.volumes):
            if self._host.engines.may_overlay(plan.box.engine, spec, context):
                with contextlib.suppress(EngineUnavailable):
                    return await start(await to_thread_uncancellable(self._layers.overlay_spec, layer, spec))
            log.debug("No overlay is possible, so the snapshot's files are copied into the layer")
            await to_thread_uncancellable(self._layers.fill, layer)
        return await start(spec)

    async def _start(
        self, plan: Plan, context: BoxContext, progress: Progress, before_start: Callable[[], object], spec: BoxSpec
    ) -> tuple[Box, ProtectedMounts]:
        latest_progress: list[str] = []

        def prepare() -> ProtectedMounts:
            plan.write_files()
            before_start()
            return ProtectedMounts(plan)

        def on_progress(text: str) -> None:
            latest_progress[:] = [text]
            progress(text)

        async with start_timeout(plan, latest_progress):
            protected_mounts = await to_thread_uncancellable(prepare)
            greeting = self._host.agent_bundle, agent_bundle.READY
            box = await self._host.engines.boot(plan.box.engine, spec, context, greeting, on_progress)
        return box, protected_mounts

    async def _send_layer(self, files: GuestFiles, layer: Layer, digest: str) -> None:
        blobs = self._layers.snapshot_store.blobs
        with translate_os_errors():
            manifest = await to_thread_uncancellable(blobs.manifest, digest)
            await remote_layer.fill(files, blobs, manifest)
        layer.is_sent = True
        layer.last_manifest = digest
