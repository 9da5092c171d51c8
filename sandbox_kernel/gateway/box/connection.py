"""The gateway's end of the stream to one box. Whatever the guest does to it ends that box and no other."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from ...aio import Interrupted, TaskSet, run_until, uncancellable
from ...api.messages import Cause
from ...engines import Box, Counters, Limits
from ...engines.poller import POLLER, Watch
from ...errors import SandboxError
from ...text import HeadTailBuffer, TailBuffer, printable
from ...wire import records
from ...wire.aio import Channel
from ...wire.mux import Mux, ProtocolError
from . import exits
from .exits import ExitReason, MemoryKills

_DELAY = 0.1
_ACTIVE_FOR = 1.0
"""A look that comes sooner after a stir may have been too early."""
_NOISE = 0.001
_NOISE_A_SECOND = 0.0003
"""Seconds of CPU. An idle kernel's timers take about a quarter of that."""


class BoxActivity:
    def __init__(self) -> None:
        self._stirred = self._read_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._resting: set[asyncio.Event] = set()

    def mark_active(self) -> None:
        """It is about to run something, or has."""
        self._stirred = time.monotonic() + _ACTIVE_FOR
        while self._resting:  # not at once, when a quick cell would have to share the loop with them
            asyncio.get_running_loop().call_later(_DELAY, self._resting.pop().set)

    def note_cpu(self, cpu_seconds: float) -> None:
        """All that the box has used so far."""
        now = time.monotonic()
        if cpu_seconds - self._cpu_seconds > _NOISE + _NOISE_A_SECOND * (now - self._read_at):
            self.mark_active()
        self._cpu_seconds, self._read_at = cpu_seconds, now

    async def wait_for_activity(self, looked: float, queue: str, spacing: float, alarms: Iterable[Watch] = ()) -> None:
        """Unless it has run since the moment `looked`, wait until it does, an alarm rings, or its turn comes."""
        if self._stirred < looked:
            self._resting.add(woken := asyncio.Event())
            try:
                with POLLER.stagger(queue, spacing) as seconds:
                    await POLLER.wait(alarms, woken, seconds)
            finally:
                self._resting.discard(woken)


Accept = Callable[[Channel, str], Awaitable[None]]
PrestartMode = Literal["alone", "beside"] | None
"""For a kernel that is not yet wanted: whether its box is a spare too, or has a sandbox's code in it already."""

_MAX_UNREAD = 64 << 20
_LINGER = 5
_PATIENCE = 5
"""Seconds that an engine has to say whether the memory limit has acted."""
_TRIVIAL = 0.05
"""A process that succeeds sooner is not worth reading the counters for."""
_QUICK = 0.5
"""A process that fails sooner is not worth a slow question to the engine."""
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
    left_running: bool = False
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
    keeps_orphans: bool = False
    """Whether, in spite of that, it is left alone after an exit with status 0, as after a kernel's own shutdown."""
    own_env: Mapping[str, str] = field(default_factory=dict)
    """Stronger than the link's variables, which are stronger than `env`."""
    terminal: tuple[int, int] | None = None
    """Rows and columns, to run it on one."""
    says_started: bool = False
    preferred: Sequence[Sequence[str]] = ()
    """The first of these that can be started takes the place of `argv`."""
    prestart: PrestartMode = None

    def with_argv(self, argv: Sequence[str]) -> "Command":
        """Another, in the same surroundings."""
        return replace(self, argv=argv, preferred=())


class AgentConnection:
    def __init__(self, box: Box, accept: Accept, limits: Limits) -> None:
        self.box = box
        self.limits = limits
        self.exit_reason: ExitReason | None = None
        """Why the box ended. None while it is alive."""
        self.tasks = TaskSet(self.fail)
        """Cancelled when the box ends. An exception in one ends the box."""
        self.activity = BoxActivity()
        self.memory_kills = MemoryKills()
        self.variables: Mapping[str, str] = {}
        self._hung_up = False
        self._accept = accept
        self._mux = Mux(self._send, gateway=True)
        self._process_ids = itertools.count(1)
        self._ending = asyncio.Event()
        self._life = asyncio.create_task(self._live())
        self.tasks.spawn(self._pump())

    @property
    def alive(self) -> bool:
        return not self._ending.is_set()

    async def stop(self, reason: ExitReason = exits.BOX_REPLACED) -> None:
        """End the box, and wait until it has gone. A cancellation waits too."""
        self.end_with(reason)
        await uncancellable(self._life)

    def on_exit(self, callback: Callable[[], object]) -> None:
        """Call a function once the box has gone."""
        self._life.add_done_callback(lambda _: callback())

    def end(self, because: str, cause: Cause = "stopped") -> None:
        """End the box without waiting. `because` goes after "The sandbox stopped because"."""
        self.end_with(exits.of_box(cause, because))

    def end_with(self, ending: ExitReason) -> None:
        """End the box without waiting. Only the first cause counts."""
        if self.alive:
            self.exit_reason = ending
            self._ending.set()

    def fail(self, error: BaseException) -> None:
        if not self.alive:
            return
        if isinstance(error, ProtocolError):
            because = f"it broke the stream's rules ({printable(str(error), 200)})"
            log.warning("A box was stopped: %s", because)
            self.end(because)
        else:
            log.error("A box was stopped", exc_info=error)
            self.end("of an error in the gateway", "crash")

    async def counters(self) -> Counters:
        """From the engine, or else from the agent, whose word is good enough for a notice."""
        found = self.box.counters()
        if found == Counters():
            with contextlib.suppress(SandboxError, TimeoutError):
                async with asyncio.timeout(1):
                    reply = await self.ask("counters", {})
                found = Counters(reply.memory_kills, reply.process_refusals)
        self.memory_kills.note(found.memory_kills)
        return found

    async def was_killed_for_memory(self) -> bool:
        """Say whether the memory limit explains a kill that has just happened. It explains each kill only once."""
        self.memory_kills.note(self.box.counters().memory_kills)
        if self.memory_kills.claim_one():
            return True
        await self.ask_engine_for_kills()
        return self.memory_kills.claim_one()

    async def ask_engine_for_kills(self) -> None:
        """Bring `memory_kills` up to date from the engine's own record, which can be slow to read."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                self.memory_kills.note(await self.box.memory_kills())

    def claim_new_kills(self, kills: int) -> bool:
        """Say whether this count holds a kill by the memory limit that has not been reported yet."""
        self.memory_kills.note(kills)
        return self.memory_kills.claim_all()

    def lost(self) -> SandboxError:
        """Make the error for work that the end of the box has cut short."""
        return (self.exit_reason or exits.BOX_REPLACED).as_error("sandbox_lost")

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
        self.activity.mark_active()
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
        # Before the channels close, so that all who wait on one are given the same cause.
        if self._hung_up and not self.box.ended_because and await self.was_killed_for_memory():
            self.exit_reason = exits.box_out_of_memory(self.limits.memory)
        log.debug("The box has ended: %r", self.exit_reason and self.exit_reason.message)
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
        if because := self.box.ended_because:
            self.end(because, "memory" if because.startswith("it ran out of memory") else "stopped")
        self.end_with(exits.box_crashed(self.limits.processes if self.box.dies_of_processes else None))

    async def _serve(self, channel: Channel, label: str) -> None:
        async def abandoned() -> None:
            await channel.closed()
            await asyncio.sleep(_LINGER)

        with contextlib.closing(channel), contextlib.suppress(Interrupted):
            await run_until(self._accept(channel, label), abandoned())


class Process:
    """A process in the box. Closing it before it has exited kills its group."""

    def __init__(self, connection: AgentConnection, id: int, channel: Channel) -> None:
        self._connection = connection
        self._id = id
        self._channel = channel
        self._began = time.monotonic()
        self._kills_before = connection.memory_kills.count
        self._has_count = False

    async def started(self) -> None:
        """For a command that `says_started`. Raises if it could not be."""
        kind, body = await self._connection.read_record(self._channel)
        if kind == records.JSON:
            self._connection.parse_reply(body)

    async def feed(self, data: bytes) -> None:
        """Give it its whole input."""
        await self.send_record(records.STDIN, data)
        self._channel.end()

    async def send_record(self, kind: int, body: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._channel.write(records.record(kind, body))

    async def follow(self, on_output: Callable[[int, bytes], Awaitable[None]]) -> int:
        """Pass on each STDOUT and STDERR record. Returns the exit status, or minus the signal's number."""
        while True:
            kind, body = await self._connection.read_record(self._channel)
            if kind == records.JSON:
                reply = self._connection.parse_reply(body)
                self._connection.memory_kills.note(reply.memory_kills)
                self._has_count = reply.memory_kills is not None
                return max(-255, min(255, reply.exit_code))
            await on_output(kind, body)

    async def explain(self, subject: str, code: int) -> ExitReason:
        """Say why it ended, given what `follow` returned. `subject` begins the message, as "The job" does."""
        if exits.could_be_memory(code) and await self._connection.was_killed_for_memory():
            return exits.out_of_memory(subject, self._connection.limits.memory)
        return exits.of_process(subject, code)

    async def outlived_a_memory_kill(self, code: int) -> bool:
        """Say whether the memory limit killed some other process while this one ran, unknown to anyone so far."""
        seconds = time.monotonic() - self._began
        if code == 0 and seconds < _TRIVIAL:
            return False
        kills = self._connection.memory_kills
        kills.note(count := self._connection.box.counters().memory_kills)
        if count is None and not self._has_count and code and seconds > _QUICK:
            await self._connection.ask_engine_for_kills()
        return kills.count > self._kills_before and kills.claim_all()

    async def mark_kernel_ready(self) -> None:
        """Those that it has now are left out of `ports`."""
        with contextlib.suppress(SandboxError):
            await self._connection.ask("kernel-ready", {"id": self._id})

    async def signal(self, number: int) -> None:
        with contextlib.suppress(SandboxError):
            (await self._connection.open("signal", {"id": self._id, "signal": number})).close()

    def close(self) -> None:
        self._channel.close()


_PROBE_TIMEOUT = 60
_MAX_ANSWER = 32 * 1024


class ProbeResult(NamedTuple):
    exit_code: int
    stdout: str
    """The command's stdout."""
    stderr: str
    """The end of the command's stderr, which is safe to print."""


async def probe(connection: AgentConnection, command: Command) -> ProbeResult:
    """Run a command with no input, and return its output. Raise SandboxError if it takes too long."""
    stdout = HeadTailBuffer(_MAX_ANSWER)
    stderr = TailBuffer()

    async def keep(kind: int, data: bytes) -> None:
        (stdout if kind == records.STDOUT else stderr).add(data)

    try:
        async with asyncio.timeout(_PROBE_TIMEOUT):
            with contextlib.closing(await connection.run(command)) as process:
                await process.feed(b"")
                return ProbeResult(await process.follow(keep), stdout.text(), stderr.text())
    except TimeoutError:
        hint = "End some of its processes, or reset it."
        raise SandboxError("sandbox_busy", f"The sandbox did not answer within {_PROBE_TIMEOUT} s.", hint) from None
