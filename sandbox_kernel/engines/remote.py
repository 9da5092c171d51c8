"""Asking the shared gateway for terms, boxes and the removal of volumes."""

import asyncio
import concurrent.futures
import contextlib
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

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_PATIENCE = 5
_STOP_PATIENCE = 30
_BROKEN = (OSError, EOFError, ValueError, ProtocolError)


class _SharedGatewayBox(RemoteBox):
    engine = REMOTE
    has_pinned_mounts = True
    has_host_inodes = False

    def __init__(self, stream: Streams, line: Streams, facts: s.BoxInfo, url: str) -> None:
        super().__init__(*stream)
        self.isolation = f"{printable(facts.isolation)}, by the shared gateway at {url}"
        self.enforced = frozenset(facts.enforced)
        self.process_rlimit, self.dies_of_processes = facts.process_rlimit, facts.dies_of_processes
        self.has_interface = facts.has_interface
        self._loop = asyncio.get_running_loop()
        self._line = MuxConnection(*line, is_caller=True)
        self._ending = s.BoxExit()
        self._running = asyncio.create_task(self._line.run(lambda channel, _: channel.close()))
        self._listening = asyncio.create_task(self._listen(self._line.open("news")))
        for _, writer in (stream, line):
            keep_alive(writer)

    async def dial(self, endpoint: Endpoint) -> tuple[Channel, s.DialResult]:
        """Raises OSError if the line is broken."""
        channel = self._line.open(f"dial {endpoint}")
        try:
            return channel, await _read(channel, s.DialResult)
        except BaseException as error:
            channel.close()
            if isinstance(error, _BROKEN):
                raise ConnectionResetError from None
            raise

    def report_blocked(self, subject: str) -> None:
        with contextlib.suppress(OSError):
            self._line.open(f"blocked {subject}").close()

    async def read(self) -> bytes:
        if not (data := await super().read()):
            await asyncio.wait([self._listening], timeout=_PATIENCE)  # for why
        return data

    def usage(self) -> Usage | None:
        try:
            found = asyncio.run_coroutine_threadsafe(self._measure(), self._loop).result()
        except (*_BROKEN, concurrent.futures.CancelledError):
            return None
        usage = Usage(found.cpu_seconds, found.memory, found.processes, frozenset(found.estimated))
        return usage if found.is_known else None

    def counters(self) -> Counters:
        """Until it has ended, they are the agent's to tell."""
        return Counters(self._ending.memory_kills or None, self._ending.process_refusals or None)

    def explain_failure(self) -> SandboxError | None:
        return error_from(self._ending.failure) if self._ending.failure else None

    async def memory_kills(self) -> int:
        with contextlib.suppress(*_BROKEN):
            async with asyncio.timeout(_PATIENCE):
                with contextlib.closing(self._line.open("kills")) as channel:
                    return await _read(channel, int)
        return self._ending.memory_kills

    async def stop(self) -> None:
        """Its word that the box has gone is waited for, or the next could find the user's places all taken."""
        self.writer.transport.abort()
        await asyncio.wait([self._listening], timeout=_STOP_PATIENCE)
        for task in (self._listening, self._running):
            task.cancel()
        self._line.close()

    async def _measure(self) -> s.UsageReading:
        async with asyncio.timeout(_PATIENCE):
            with contextlib.closing(self._line.open("usage")) as channel:
                return await _read(channel, s.UsageReading)

    async def _listen(self, channel: Channel) -> None:
        try:
            while not (news := await _read(channel, s.RemoteEvent)).ending:
                self.on_news(news)
            self._ending = news.ending
            self.stderr.add(news.ending.stderr.encode())
        except _BROKEN:
            self._ending = s.BoxExit("the connection to the shared gateway was lost")
        self.ended_because = self._ending.cause and printable(self._ending.cause)
        self.writer.transport.abort()


async def _read(channel: Channel, kind: type[T]) -> T:
    return msgspec.json.decode((await channel.read_record())[1], type=kind)


class Remote(Engine):
    name = REMOTE
    runs_images = True
    is_automatic = False
    may_make_images = False
    env_names = ()

    def __init__(self) -> None:
        self._started: set[str] = set()

    def is_present(self, variables: Mapping[str, str]) -> bool:
        return TOKEN_VARIABLE in variables

    def capabilities(self, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
        assert region.shared
        return Capabilities(mount=False, place=SharedClient.own(region.shared, variables).url)

    async def start(self, spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
        shared, client = site.region.shared, _client(site)
        if not (shared and client and spec.image) or spec.builder or spec.mounts:
            hint = "Install with pip, npm or conda, or ask an administrator for an image with those packages."
            raise EngineUnavailable("The shared gateway runs only its own images, and builds none.", hint)
        request = s.StartBox(
            profile=shared.profile,
            sandbox=_key(site),
            image=spec.image,
            command=list(spec.command),
            volumes=[
                s.VolumeTarget(name=each.name, target=each.target, writable=each.writable) for each in spec.volumes
            ],
            gpus=spec.gpus.count,
            **vars(spec.limits),
        )
        reader, writer = await client.stream("box", request)
        try:
            facts = await _until_started(reader, progress, client.url)
            box = _SharedGatewayBox(
                (reader, writer), await client.stream("line", s.BoxIdRequest(box=facts.id)), facts, client.url
            )
        except BaseException:
            writer.transport.abort()
            raise
        box.has_lost_its_files = facts.is_first and site.sandbox in self._started
        self._started.add(site.sandbox)
        return box

    def discard_volumes(self, site: BoxContext, volumes: Collection[str]) -> None:
        if client := _client(site):
            client.call("discard", s.VolumesRequest(sandbox=_key(site), volumes=list(volumes)), s.KeptVolumes)

    def release_volumes(self, site: BoxContext, spared: Collection[str]) -> list[str]:
        self._started.discard(site.sandbox)
        if not (client := _client(site)):
            return []
        with contextlib.suppress(SandboxError):  # it then removes them in its own time
            return client.call(
                "release", s.VolumesRequest(sandbox=_key(site), volumes=list(spared)), s.KeptVolumes
            ).places
        return [f"its volume at {client.url}, which only an administrator can open,"] * bool(spared)

    def sweep(self, gateway: str, folder: Path) -> None:
        """The shared gateway ends a box when its stream closes, and removes its volumes later."""


def _client(site: BoxContext) -> SharedClient | None:
    return SharedClient.own(site.region.shared, site.env) if site.region.shared else None


def _key(site: BoxContext) -> str:
    return f"{site.gateway}-{site.sandbox}"


async def _until_started(reader: asyncio.StreamReader, progress: Progress, url: str) -> s.BoxInfo:
    with contextlib.suppress(OSError, ValueError):
        while True:
            event = msgspec.json.decode(await reader.readline(), type=s.BoxEvent)
            if event.error:
                raise error_from(event.error)
            if event.box:
                return event.box
            progress(printable(event.progress or ""))
    raise EngineUnavailable(f"The shared gateway at {url} hung up while the box was starting.", "Try again.")
