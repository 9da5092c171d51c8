"""The gateway's end of the stream to one box. Whatever the guest does to the stream ends that box and no other."""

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

_WAKE_DELAY = 0.1
_ACTIVE_SECONDS = 1.0
"""How long a box counts as active after it was marked so, since a check in that time may be too early."""
_IDLE_CPU = 0.001
_IDLE_CPU_PER_SECOND = 0.0003
"""CPU seconds that do not count as activity. An idle kernel's timers take about a quarter of this."""


class BoxActivity:
    """Tracks whether a box is doing anything, so that the checks on an idle box can run less often."""

    def __init__(self) -> None:
        self._active_until = self._read_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._waiters: set[asyncio.Event] = set()

    def mark_active(self) -> None:
        """Record that the box is about to run something, or has done so, and wake the waiting checks."""
        self._active_until = time.monotonic() + _ACTIVE_SECONDS
        while self._waiters:  # after a delay, so that a quick cell does not share the event loop with them
            asyncio.get_running_loop().call_later(_WAKE_DELAY, self._waiters.pop().set)

    def note_cpu(self, cpu_seconds: float) -> None:
        """Record the box's total CPU time, and mark the box active if that has grown."""
        now = time.monotonic()
        if cpu_seconds - self._cpu_seconds > _IDLE_CPU + _IDLE_CPU_PER_SECOND * (now - self._read_at):
            self.mark_active()
        self._cpu_seconds = cpu_seconds
        self._read_at = now

    async def wait_for_activity(
        self, last_check: float, queue: str, spacing: float, watches: Iterable[Watch] = ()
    ) -> None:
        """Return at once if the box has been active since `last_check`.

        Otherwise wait until it is, until a watch triggers, or until its turn among the idle boxes in `queue`.
        """
        if self._active_until < last_check:
            woken = asyncio.Event()
            self._waiters.add(woken)
            try:
                with POLLER.stagger(queue, spacing) as seconds:
                    await POLLER.wait(watches, woken, seconds)
            finally:
                self._waiters.discard(woken)


Accept = Callable[[Channel, str], Awaitable[None]]
"""Serves a channel that the guest has opened, given the channel and its label."""
PrestartMode = Literal["alone", "beside"] | None
"""How a warm kernel starts: "alone" in a warm box, or "beside" a sandbox's code. None is a normal start."""

_MAX_UNREAD = 64 << 20
_LINGER_SECONDS = 5
"""How long a guest's request goes on after the guest has closed its channel."""
_ENGINE_SECONDS = 5
"""Seconds that an engine has to say whether the memory limit has acted."""
_QUICK_SUCCESS_SECONDS = 0.05
"""A process that succeeds sooner is not worth reading the counters for."""
_QUICK_FAILURE_SECONDS = 0.5
"""A process that fails sooner is not worth a slow question to the engine."""
_STDERR_LINES = 4
"""How many lines of a failed box's stderr are logged. That is enough for an exception and where it was raised."""

log = logging.getLogger(__name__)


class AgentReply(msgspec.Struct):
    """Any reply of the guest agent. Each service sets only some fields, and none of them can be trusted."""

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
    """A process to run in the guest. The field names are those of the guest agent's `run` request."""

    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    path: Sequence[str]
    """Folders that go before the image's own PATH."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Files to write before the process starts, by path."""
    kill_group: bool = False
    """Whether to kill the process group when the process ends."""
    keeps_orphans: bool = False
    """Whether to leave the group alone even so after an exit with status 0, such as a kernel's own shutdown."""
    own_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that override the connection's `variables`, which in turn override `env`."""
    terminal: tuple[int, int] | None = None
    """The rows and columns of a terminal to run it on."""
    says_started: bool = False
    """Whether the agent reports the start, for `Process.started`."""
    preferred: Sequence[Sequence[str]] = ()
    """Other commands to try first. The first one that starts takes the place of `argv`."""
    prestart: PrestartMode = None

    def with_argv(self, argv: Sequence[str]) -> "Command":
        """Return another command with the same folder and environment."""
        return replace(self, argv=argv, preferred=())


class AgentConnection:
    """The stream to one box's guest agent. It owns the box, and is created as soon as the box has booted.

    The connection is `alive` until the box ends: by `stop` or `end`, because the guest hung up or broke the protocol,
    or because one of `tasks` raised. Only the first cause is kept, in `exit_reason`. Every channel is then closed, the
    engine removes the box, and `tasks` are cancelled. A connection never comes back to life.

    Once the box has ended, every request raises the SandboxError that `lost` returns. While it is alive, a request
    raises SandboxError if the agent refuses it or is too busy. Requests have no timeout, and a guest may never answer.
    """

    def __init__(self, box: Box, accept: Accept, limits: Limits) -> None:
        self.box = box
        self.limits = limits
        self.exit_reason: ExitReason | None = None
        """Why the box ended. It is None while the box is alive."""
        self.tasks = TaskSet(self.fail)
        """Tasks that are cancelled when the box ends. An exception in one ends the box."""
        self.activity = BoxActivity()
        self.memory_kills = MemoryKills()
        self.variables: Mapping[str, str] = {}
        """Environment variables for every command. The network sets them."""
        self._hung_up = False
        self._accept = accept
        self._mux = Mux(self._send, gateway=True)
        self._process_ids = itertools.count(1)
        self._ended = asyncio.Event()
        self._cleanup = asyncio.create_task(self._clean_up_when_ended())
        self.tasks.spawn(self._read_stream())

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    async def stop(self, reason: ExitReason = exits.BOX_REPLACED) -> None:
        """End the box, and wait until it has gone. A cancellation waits too."""
        self.end_with(reason)
        await uncancellable(self._cleanup)

    def on_exit(self, callback: Callable[[], object]) -> None:
        """Call a function once the box has gone."""
        self._cleanup.add_done_callback(lambda _: callback())

    def end(self, because: str, cause: Cause = "stopped") -> None:
        """End the box without waiting. `because` goes after "The sandbox stopped because"."""
        self.end_with(exits.of_box(cause, because))

    def end_with(self, reason: ExitReason) -> None:
        """End the box without waiting. Only the first cause counts."""
        if self.alive:
            self.exit_reason = reason
            self._ended.set()

    def fail(self, error: BaseException) -> None:
        """End the box because of an exception, and log that."""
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
        """Read the box's counters from the engine, or else from the agent, which is reliable enough for a notice."""
        found = self.box.counters()
        if found == Counters() and (reply := await self.try_ask("counters", 1)):
            found = Counters(reply.memory_kills, reply.process_refusals)
        self.memory_kills.note(found.memory_kills)
        return found

    async def was_killed_for_memory(self) -> bool:
        """Return True if the memory limit explains a kill that has just happened. It explains each kill only once."""
        self.memory_kills.note(self.box.counters().memory_kills)
        if self.memory_kills.claim_one():
            return True
        await self.ask_engine_for_kills()
        return self.memory_kills.claim_one()

    async def ask_engine_for_kills(self) -> None:
        """Bring `memory_kills` up to date from the engine's own record, which can be slow to read."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ENGINE_SECONDS):
                self.memory_kills.note(await self.box.memory_kills())

    def claim_new_kills(self, kills: int) -> bool:
        """Record a count of memory kills. Return True if it includes one that has not been reported yet."""
        self.memory_kills.note(kills)
        return self.memory_kills.claim_all()

    def lost(self) -> SandboxError:
        """Return the error for work that the end of the box has cut short."""
        return (self.exit_reason or exits.BOX_REPLACED).as_error("sandbox_lost")

    async def open(self, service: str, request: object) -> Channel:
        """Open a channel to one of the agent's services, and send it a request. The caller closes the channel."""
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
        """Return the kind and the body of a channel's next record. Raise SandboxError if the channel has ended."""
        try:
            return await channel.read_record()
        except EOFError:
            if self.alive:
                raise self._busy_error() from None
        except ProtocolError as error:
            self.fail(error)
        raise self.lost()

    def parse_reply(self, body: bytes) -> AgentReply:
        """Decode a reply, and raise SandboxError if it is an error. A malformed reply ends the box."""
        try:
            reply = msgspec.json.decode(body, type=AgentReply)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            self.fail(ProtocolError("a reply is malformed"))
            raise self.lost() from None
        if reply.busy:
            raise self._busy_error()
        if reply.error is not None:
            raise SandboxError(
                "guest_error",
                f"In the sandbox: {printable(reply.error, 500)}",
                "Check the program and the folder. The sandbox sees only its workspace and its image.",
            )
        return reply

    async def ask(self, service: str, request: object) -> AgentReply:
        """Send one request to a service, and return its reply."""
        with contextlib.closing(await self.open(service, request)) as channel:
            return self.parse_reply((await self.read_record(channel))[1])

    async def try_ask(self, service: str, seconds: float) -> AgentReply | None:
        """Ask a service that takes no arguments. Return None if it fails, or does not answer in time."""
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(seconds):
                return await self.ask(service, {})
        return None

    async def connect(self, address: str | int, waits: bool = True) -> Channel:
        """Connect to a Unix socket or a loopback port in the box. With `waits`, wait until something listens there."""
        channel = await self.open("connect", {"address": address, "waits": waits})
        try:
            self.parse_reply((await self.read_record(channel))[1])
        except BaseException:
            channel.close()
            raise
        return channel

    async def run(self, command: Command) -> "Process":
        """Start a process in the box. The caller closes it."""
        id = next(self._process_ids)
        self.activity.mark_active()
        env = {**command.env, **self.variables, **command.own_env}
        channel = await self.open("run", {**vars(command), "env": env, "id": id})
        return Process(self, id, channel)

    def _busy_error(self) -> SandboxError:
        return SandboxError(
            "sandbox_busy",
            f"The sandbox did not take the request. It may have used all its {self.limits.processes} processes.",
            "End some of its processes, or raise `processes` in sandbox.toml.",
        )

    def _send(self, frame: bytes) -> None:
        if not self.box.writer.is_closing():
            self.box.writer.write(frame)

    async def _clean_up_when_ended(self) -> None:
        await self._ended.wait()
        # Decide the cause before the channels close, so that everything that waits on one gets the same cause.
        if self._hung_up and not self.box.ended_because and await self.was_killed_for_memory():
            self.exit_reason = exits.box_out_of_memory(self.limits.memory)
        log.debug("The box has ended: %r", self.exit_reason and self.exit_reason.message)
        self._mux.abort()
        try:
            await self.box.stop()
        except Exception:
            log.exception("A box could not be removed")
        if self._hung_up and (stderr := self.box.stderr.text(_STDERR_LINES)):
            log.warning("A box ended by itself. It last said: %s", printable(stderr))
        await self.tasks.close()

    async def _read_stream(self) -> None:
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
            await asyncio.sleep(_LINGER_SECONDS)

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
        """Wait until a command with `says_started` has started. Raise SandboxError if it could not be started."""
        kind, body = await self._connection.read_record(self._channel)
        if kind == records.JSON:
            self._connection.parse_reply(body)

    async def feed(self, data: bytes) -> None:
        """Send the process the rest of its input, and close its stdin."""
        await self.send_record(records.STDIN, data)
        self._channel.end()

    async def send_record(self, kind: int, body: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._channel.write(records.record(kind, body))

    async def follow(self, on_output: Callable[[int, bytes], Awaitable[None]]) -> int:
        """Pass each STDOUT and STDERR record to `on_output`. Return the exit status, or minus the signal's number."""
        while True:
            kind, body = await self._connection.read_record(self._channel)
            if kind == records.JSON:
                reply = self._connection.parse_reply(body)
                self._connection.memory_kills.note(reply.memory_kills)
                self._has_count = reply.memory_kills is not None
                return max(-255, min(255, reply.exit_code))
            await on_output(kind, body)

    async def explain(self, subject: str, code: int) -> ExitReason:
        """Return why the process ended, given the result of `follow`. `subject` is, for example, "The job"."""
        if exits.could_be_memory(code) and await self._connection.was_killed_for_memory():
            return exits.out_of_memory(subject, self._connection.limits.memory)
        return exits.of_process(subject, code)

    async def outlived_a_memory_kill(self, code: int) -> bool:
        """Return True if the memory limit killed another process while this one ran, and nobody has reported that."""
        seconds = time.monotonic() - self._began
        if code == 0 and seconds < _QUICK_SUCCESS_SECONDS:
            return False
        kills = self._connection.memory_kills
        count = self._connection.box.counters().memory_kills
        kills.note(count)
        if count is None and not self._has_count and code and seconds > _QUICK_FAILURE_SECONDS:
            await self._connection.ask_engine_for_kills()
        return kills.count > self._kills_before and kills.claim_all()

    async def mark_kernel_ready(self) -> None:
        """Tell the agent that this kernel is ready, so that `ports` leaves out the sockets that it has now."""
        with contextlib.suppress(SandboxError):
            await self._connection.ask("kernel-ready", {"id": self._id})

    async def signal(self, number: int) -> None:
        with contextlib.suppress(SandboxError):
            (await self._connection.open("signal", {"id": self._id, "signal": number})).close()

    def close(self) -> None:
        self._channel.close()


_PROBE_TIMEOUT = 60
_MAX_PROBE_OUTPUT = 32 * 1024


class ProbeResult(NamedTuple):
    exit_code: int
    stdout: str
    """The command's stdout."""
    stderr: str
    """The end of the command's stderr, which is safe to print."""


async def probe(connection: AgentConnection, command: Command) -> ProbeResult:
    """Run a command with no input, and return its output. Raise SandboxError if it takes too long."""
    stdout = HeadTailBuffer(_MAX_PROBE_OUTPUT)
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
