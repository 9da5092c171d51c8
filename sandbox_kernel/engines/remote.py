"""The engine `remote`: boxes that a Hub's shared gateway runs.

A box has two connections to the shared gateway. One is its stream. The other is the control connection, "line" in the
protocol, with channels for the guest's connections, usage readings and events.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from ..api import shared_gateway as s
from ..api.shared_gateway import SharedClient, error_from
from ..errors import SandboxError
from ..policy.hosts import Endpoint
from ..policy.regions import Region
from ..policy.remote_policy import REMOTE, TOKEN_VARIABLE
from ..text import printable
from ..wire.aio import Channel, MuxConnection, keep_alive
from ..wire.mux import ProtocolError
from .base import (
    Box,
    BoxContext,
    BoxSpec,
    Capabilities,
    Counters,
    Engine,
    EngineUnavailable,
    Progress,
    RemoteBox,
    Usage,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_TIMEOUT = 5
_STOP_TIMEOUT = 30
_CONNECTION_ERRORS = (OSError, EOFError, ValueError, ProtocolError)


class _SharedGatewayBox(RemoteBox):
    engine = REMOTE
    has_pinned_mounts = True
    has_host_inodes = False

    def __init__(self, stream: Streams, control: Streams, info: s.BoxInfo, url: str) -> None:
        super().__init__(*stream)
        self.isolation = f"{printable(info.isolation)}, by the shared gateway at {url}"
        self.enforced = frozenset(info.enforced)
        self.process_rlimit = info.process_rlimit
        self.dies_of_processes = info.dies_of_processes
        self.has_interface = info.has_interface
        self._loop = asyncio.get_running_loop()
        self._control = MuxConnection(*control, is_caller=True)
        self._exit = s.BoxExit()
        self._control_task = asyncio.create_task(self._control.run(lambda channel, _: channel.close()))
        self._events_task = asyncio.create_task(self._follow_events(self._control.open("news")))
        for _, writer in (stream, control):
            keep_alive(writer)

    async def dial(self, endpoint: Endpoint) -> tuple[Channel, s.DialResult]:
        channel = self._control.open(f"dial {endpoint}")
        try:
            return channel, await _read_json(channel, s.DialResult)
        except BaseException as error:
            channel.close()
            if isinstance(error, _CONNECTION_ERRORS):
                raise ConnectionResetError from None
            raise

    def report_blocked(self, subject: str) -> None:
        with contextlib.suppress(OSError):
            self._control.open(f"blocked {subject}").close()

    async def read(self) -> bytes:
        if not (data := await super().read()):
            await asyncio.wait([self._events_task], timeout=_TIMEOUT)  # the last event says why it ended
        return data

    def usage(self) -> Usage | None:
        try:
            reading = asyncio.run_coroutine_threadsafe(self._query("usage", s.UsageReading), self._loop).result()
        except (*_CONNECTION_ERRORS, concurrent.futures.CancelledError):
            return None
        usage = Usage(reading.cpu_seconds, reading.memory, reading.processes, frozenset(reading.estimated))
        return usage if reading.is_known else None

    def counters(self) -> Counters:
        """Return the final counts. Until the box has ended, only the guest agent reports them."""
        return Counters(self._exit.memory_kills or None, self._exit.process_refusals or None)

    def explain_failure(self) -> SandboxError | None:
        return error_from(self._exit.failure) if self._exit.failure else None

    async def memory_kills(self) -> int:
        with contextlib.suppress(*_CONNECTION_ERRORS):
            return await self._query("kills", int)
        return self._exit.memory_kills

    async def stop(self) -> None:
        """Close the stream, and wait until the shared gateway confirms that the box has gone.

        Without the wait, the user's next box could be refused as one too many.
        """
        self.writer.transport.abort()
        await asyncio.wait([self._events_task], timeout=_STOP_TIMEOUT)
        for task in (self._events_task, self._control_task):
            task.cancel()
        self._control.close()

    async def _query(self, label: str, kind: type[T]) -> T:
        """Open a control channel, and return its one reply."""
        async with asyncio.timeout(_TIMEOUT):
            with contextlib.closing(self._control.open(label)) as channel:
                return await _read_json(channel, kind)

    async def _follow_events(self, channel: Channel) -> None:
        try:
            while not (event := await _read_json(channel, s.RemoteEvent)).ending:
                self.on_news(event)
            self._exit = event.ending
            self.stderr.add(event.ending.stderr.encode())
        except _CONNECTION_ERRORS:
            self._exit = s.BoxExit("the connection to the shared gateway was lost")
        self.ended_because = self._exit.cause and printable(self._exit.cause)
        log.debug("The box at the shared gateway has ended. Its cause: %r", self.ended_because)
        self.writer.transport.abort()


async def _read_json(channel: Channel, kind: type[T]) -> T:
    return msgspec.json.decode((await channel.read_record())[1], type=kind)


class Remote(Engine):
    """An engine with no sweep: the shared gateway ends a box when its stream closes, and removes the volumes later."""

    name = REMOTE
    runs_images = True

    def __init__(self) -> None:
        self._sandboxes_started: set[str] = set()

    def is_present(self, env: Mapping[str, str]) -> bool:
        return TOKEN_VARIABLE in env

    def capabilities(self, region: Region, env: Mapping[str, str], folder: Path) -> Capabilities:
        assert region.shared
        return Capabilities(mount=False, place=SharedClient.own(region.shared, env).url)

    async def start(self, spec: BoxSpec, context: BoxContext, progress: Progress) -> Box:
        shared = context.region.shared
        client = _client(context)
        if not (shared and client and spec.image) or spec.builder or spec.mounts:
            hint = "Install with pip, npm or conda, or ask an administrator for an image with those packages."
            raise EngineUnavailable("The shared gateway runs only its own images, and builds none.", hint)
        request = s.StartBox(
            profile=shared.profile,
            sandbox=_sandbox_key(context),
            image=spec.image,
            command=list(spec.command),
            volumes=[
                s.VolumeTarget(name=volume.name, target=volume.target, writable=volume.writable)
                for volume in spec.volumes
            ],
            gpus=spec.gpus.count,
            **vars(spec.limits),
        )
        reader, writer = await client.stream("box", request)
        try:
            info = await _wait_for_start(reader, progress, client.url)
            control = await client.stream("line", s.BoxIdRequest(box=info.id))
            box = _SharedGatewayBox((reader, writer), control, info, client.url)
        except BaseException:
            writer.transport.abort()
            raise
        box.has_lost_its_files = info.is_first and context.sandbox in self._sandboxes_started
        self._sandboxes_started.add(context.sandbox)
        log.debug("The shared gateway at %s started a box", client.url)
        return box

    def discard_volumes(self, context: BoxContext, names: Collection[str]) -> None:
        if client := _client(context):
            client.call("discard", s.VolumesRequest(sandbox=_sandbox_key(context), volumes=list(names)), s.KeptVolumes)

    def release_volumes(self, context: BoxContext, spared: Collection[str]) -> list[str]:
        self._sandboxes_started.discard(context.sandbox)
        if not (client := _client(context)):
            return []
        request = s.VolumesRequest(sandbox=_sandbox_key(context), volumes=list(spared))
        try:
            return client.call("release", request, s.KeptVolumes).places
        except SandboxError:  # the shared gateway removes them by itself later
            return [f"its volume at {client.url}, which only an administrator can open,"] if spared else []


def _client(context: BoxContext) -> SharedClient | None:
    return SharedClient.own(context.region.shared, context.env) if context.region.shared else None


def _sandbox_key(context: BoxContext) -> str:
    return f"{context.gateway}-{context.sandbox}"


async def _wait_for_start(reader: asyncio.StreamReader, progress: Progress, url: str) -> s.BoxInfo:
    """Pass on the shared gateway's progress until it describes the started box, or raise its error."""
    with contextlib.suppress(OSError, ValueError):
        while True:
            event = msgspec.json.decode(await reader.readline(), type=s.BoxEvent)
            if event.error:
                raise error_from(event.error)
            if event.box:
                return event.box
            progress(printable(event.progress or ""))
    raise EngineUnavailable(f"The shared gateway at {url} hung up while the box was starting.", "Try again.")
