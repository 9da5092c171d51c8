"""A box at the shared gateway: its stream, and the line beside it for connections, readings and news."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import TypeVar

import msgspec

from ...api import shared_gateway as s
from ...api.shared_gateway import error_from
from ...errors import SandboxError
from ...policy.hosts import Endpoint
from ...policy.terms import REMOTE
from ...text import printable
from ...wire.aio import Channel
from ...wire.line import Line, keep_alive
from ...wire.mux import ProtocolError
from ..base import Box, Counters, Usage

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_PATIENCE = 5
_STOP_PATIENCE = 30
_BROKEN = (OSError, EOFError, ValueError, ProtocolError)


class RemoteBox(Box):
    engine = REMOTE
    pinned = True
    true_inodes = False
    has_lost_its_files = False
    """Whether an earlier box of the sandbox had volumes, which have gone since."""

    def __init__(self, stream: Streams, line: Streams, facts: s.BoxInfo, url: str) -> None:
        super().__init__(*stream)
        self.isolation = f"{printable(facts.isolation)}, by the shared gateway at {url}"
        self.enforced = frozenset(facts.enforced)
        self.process_rlimit, self.dies_of_processes = facts.process_rlimit, facts.dies_of_processes
        self.has_interface = facts.has_interface
        self.on_news: Callable[[s.RemoteEvent], object] = lambda news: None
        self._loop = asyncio.get_running_loop()
        self._line = Line(*line, is_caller=True)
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
