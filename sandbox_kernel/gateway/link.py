"""The gateway's end of the stream to one box. Whatever the guest does to it ends that box and no other."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from ..engines import Box, Counters, Limits
from ..errors import SandboxError
from ..text import printable
from ..wire import records
from ..wire.aio import Channel
from ..wire.mux import Mux, ProtocolError
from .pace import Pace
from .tasks import Interrupted, Tasks, unless

Accept = Callable[[Channel, str], Awaitable[None]]
Spareness = Literal["alone", "beside"] | None
"""For a kernel that is not yet wanted: whether its box is a spare too, or has a sandbox's code in it already."""

_MAX_UNREAD = 64 << 20
_LINGER = 5
_LAST_WORDS = 4
"""Lines, which is enough for an exception and where it was raised."""

log = logging.getLogger(__name__)


class AgentReply(msgspec.Struct):
    error: str | None = None
    exit_code: int = 0
    busy: bool = False
    memory_kills: int | None = None
    process_refusals: int | None = None
    threads: int = 0
    inodes: dict[str, tuple[int, int]] = {}
    python: str = ""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    path: Sequence[str]
    """Goes before the image's own PATH."""
    files: Mapping[str, str] = field(default_factory=dict)
    kill_group: bool = False
    """Whether what it leaves running ends with it."""
    own_env: Mapping[str, str] = field(default_factory=dict)
    """Stronger than the link's variables, which are stronger than `env`."""
    terminal: tuple[int, int] | None = None
    """Rows and columns, to run it on one."""
    says_started: bool = False
    preferred: Sequence[Sequence[str]] = ()
    """The first of these that can be started takes the place of `argv`."""
    spare: Spareness = None

    def of(self, argv: Sequence[str]) -> "Command":
        """Another, in the same surroundings."""
        return replace(self, argv=argv, preferred=())


class Link:
    def __init__(self, box: Box, accept: Accept, limits: Limits) -> None:
        self.box = box
        self.limits = limits
        self.fault: str | None = None
        """Why the box ended, if it was not asked to."""
        self.tasks = Tasks(self.fail)
        """Cancelled when the box ends. An exception in one ends the box."""
        self.pace = Pace()
        self.kills_seen_by_agent = 0
        self.variables: Mapping[str, str] = {}
        self._kills_explained = 0
        self._was_stopped = self._hung_up = False
        self._accept = accept
        self._mux = Mux(self._send, gateway=True)
        self._process_ids = itertools.count(1)
        self._ending = asyncio.Event()
        self._life = asyncio.create_task(self._live())
        self.tasks.spawn(self._pump())

    @property
    def alive(self) -> bool:
        return not self._ending.is_set()

    async def stop(self) -> None:
        """Returns once the box has gone."""
        self._was_stopped |= self.alive
        self._ending.set()
        await asyncio.shield(self._life)

    def end(self, because: str) -> None:
        if self.alive:
            self.fault = because
            self._ending.set()

    def fail(self, error: BaseException) -> None:
        if self.alive:
            if isinstance(error, ProtocolError):
                self.fault = f"it broke the stream's rules ({printable(str(error), 200)})"
                log.warning("A box was stopped: %s", self.fault)
            else:
                self.fault = "of an error in the gateway"
                log.error("A box was stopped", exc_info=error)
            self._ending.set()

    async def counters(self) -> Counters:
        """From the engine, or else from the agent, whose word is good enough for a notice."""
        found = self.box.counters()
        if found == Counters():
            with contextlib.suppress(SandboxError, TimeoutError):
                async with asyncio.timeout(1):
                    reply = await self.ask("count", {})
                found = Counters(reply.memory_kills, reply.process_refusals)
        return found

    async def ran_out_of_memory(self) -> bool:
        """Whether the memory limit has ended a process since this was last asked."""
        kills = self.kills_seen_by_agent
        return self.are_new_kills(kills) or self.are_new_kills(await self.box.memory_kills())

    @property
    def known_kills(self) -> int:
        return max(self.kills_seen_by_agent, self._kills_explained)

    def are_new_kills(self, kills: int) -> bool:
        is_new = kills > self._kills_explained
        self._kills_explained = max(kills, self._kills_explained)
        return is_new

    def lost(self) -> SandboxError:
        cause = f" because {self.fault}" if self.fault else ""
        if not (cause or self._was_stopped) and self.box.dies_of_processes:
            cause = (
                f", perhaps because it ran out of processes (`processes` in sandbox.toml is {self.limits.processes})"
            )
        return SandboxError("sandbox_lost", f"The sandbox stopped{cause}.", "Try again: its files are kept.")

    async def open(self, service: str, request: object) -> Channel:
        if not self.alive:
            raise self.lost()
        channel = Channel(self._mux, self._mux.open(service.encode()), self.box.writer.drain)
        try:
            with contextlib.suppress(OSError):  # whoever reads the channel will find it closed
                await channel.write(records.record(records.JSON, msgspec.json.encode(request)))
        except BaseException:
            channel.close()
            raise
        return channel

    async def read_record(self, channel: Channel) -> tuple[int, bytes]:
        try:
            return await channel.read_record()
        except EOFError:
            if self.alive:
                raise self._busy() from None
        except ProtocolError as error:
            self.fail(error)
        raise self.lost()

    def parse_reply(self, body: bytes) -> AgentReply:
        try:
            reply = msgspec.json.decode(body, type=AgentReply)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            self.fail(ProtocolError("a reply is malformed"))
            raise self.lost() from None
        if reply.busy:
            raise self._busy()
        if reply.error is not None:
            raise SandboxError(
                "guest_error",
                f"In the sandbox: {printable(reply.error, 500)}",
                "Check the program and the folder. The sandbox sees only its workspace and its image.",
            )
        return reply

    async def ask(self, service: str, request: object) -> AgentReply:
        with contextlib.closing(await self.open(service, request)) as channel:
            return self.parse_reply((await self.read_record(channel))[1])

    async def connect(self, address: str | int, waits: bool = True) -> Channel:
        """Join a unix socket or a loopback port in the box. `waits` is for something to listen there."""
        channel = await self.open("connect", {"address": address, "waits": waits})
        try:
            self.parse_reply((await self.read_record(channel))[1])
        except BaseException:
            channel.close()
            raise
        return channel

    async def run(self, command: Command) -> "Process":
        id = next(self._process_ids)
        self.pace.stir()
        return Process(
            self,
            id,
            await self.open(
                "run", {**vars(command), "env": {**command.env, **self.variables, **command.own_env}, "id": id}
            ),
        )

    def _busy(self) -> SandboxError:
        return SandboxError(
            "sandbox_busy",
            f"The sandbox did not take the request. It may have used all its {self.limits.processes} processes.",
            "End some of its processes, or raise `processes` in sandbox.toml.",
        )

    def _send(self, frame: bytes) -> None:
        if not self.box.writer.is_closing():
            self.box.writer.write(frame)

    async def _live(self) -> None:
        await self._ending.wait()
        self._mux.abort()
        try:
            await self.box.stop()
        except Exception:
            log.exception("A box could not be removed")
        if self._hung_up and (said := self.box.stderr.text(_LAST_WORDS)):
            log.warning("A box ended by itself. It last said: %s", printable(said))
        await self.tasks.cancel()

    async def _pump(self) -> None:
        while data := await self.box.read():
            for state, label in self._mux.receive(data):
                channel = Channel(self._mux, state, self.box.writer.drain)
                self.tasks.spawn(self._serve(channel, label.decode(errors="replace")))
            if self.box.writer.transport.get_write_buffer_size() > _MAX_UNREAD:
                raise ProtocolError("it has stopped reading")
            # A read that finds data waiting does not yield, so a flood would starve other sandboxes.
            await asyncio.sleep(0)
        self._hung_up = self.alive
        if self.box.ended_because:
            self.end(self.box.ended_because)
        self._ending.set()

    async def _serve(self, channel: Channel, label: str) -> None:
        async def abandoned() -> None:
            await channel.closed()
            await asyncio.sleep(_LINGER)

        with contextlib.closing(channel), contextlib.suppress(Interrupted):
            await unless(self._accept(channel, label), abandoned())


class Process:
    """A process in the box. Closing it before it has exited kills its group."""

    def __init__(self, link: Link, id: int, channel: Channel) -> None:
        self._link = link
        self._id = id
        self._channel = channel

    async def started(self) -> None:
        """For a command that `says_started`. Raises if it could not be."""
        kind, body = await self._link.read_record(self._channel)
        if kind == records.JSON:
            self._link.parse_reply(body)

    async def feed(self, data: bytes) -> None:
        """Give it its whole input."""
        await self.give(records.STDIN, data)
        self._channel.end()

    async def give(self, kind: int, body: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._channel.write(records.record(kind, body))

    async def follow(self, on_output: Callable[[int, bytes], Awaitable[None]]) -> int:
        """Pass on each STDOUT and STDERR record. Returns the exit status, or minus the signal's number."""
        while True:
            kind, body = await self._link.read_record(self._channel)
            if kind == records.JSON:
                reply = self._link.parse_reply(body)
                self._link.kills_seen_by_agent = max(reply.memory_kills or 0, self._link.kills_seen_by_agent)
                return max(-255, min(255, reply.exit_code))
            await on_output(kind, body)

    async def note_sockets(self) -> None:
        """Those that it has now are left out of `ports`."""
        with contextlib.suppress(SandboxError):
            await self._link.ask("kernel-ready", {"id": self._id})

    async def signal(self, number: int) -> None:
        with contextlib.suppress(SandboxError):
            (await self._link.open("signal", {"id": self._id, "signal": number})).close()

    def close(self) -> None:
        self._channel.close()
