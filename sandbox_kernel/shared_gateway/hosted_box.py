"""One user's box, from when it has a place to when it has gone."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ..aio import Interrupted, TaskSet, run_until
from ..api import shared_gateway as s
from ..egress.dialer import Dialer
from ..egress.errors import Blocked, Unreachable
from ..egress.gate import Gate, TrafficCount
from ..egress.proxy import relay_tunnel
from ..engines import Box, Limits, Usage
from ..errors import SandboxError
from ..gateway.network.channels import EgressChannels
from ..policy.hosts import Endpoint, parse_endpoint
from ..policy.network import Denial
from ..wire import records
from ..wire.aio import Channel, Duplex, MuxConnection
from .accounts import UserAccount
from .database import Lease
from .hub import HubIdentity
from .user_policy import UserPolicy


async def _send_json(channel: Duplex, value: object) -> None:
    await channel.write(records.record(records.JSON, msgspec.json.encode(value)))


class BoxEgress:
    """It is its gate's observer too."""

    def __init__(self, account: UserAccount, sandbox: str, tell: Callable[[s.RemoteEvent], None]) -> None:
        self._account, self._sandbox = account, sandbox
        self._tell = tell
        self._lines = EgressChannels()
        self.gate = Gate(Dialer(), self)
        self.gate.authority, self.gate.carried = account.authority, account.carried

    def follow(self, offer: UserPolicy) -> None:
        """Connections that it no longer allows are cut."""
        gate = self.gate
        gate.vault.reserve(self._account.placeholders(offer.secrets))
        gate.vault.hold(offer.secrets)
        gate.vault.credentials, gate.policy = offer.credentials, offer.policy()
        gate.roots, gate.mirror_roots = offer.rules.roots, offer.rules.mirror_roots
        gate.inspects_all = offer.settings.profile.inspect_tls
        gate.enforce()

    async def dial(self, channel: Channel, written: str) -> None:
        with contextlib.suppress(ValueError):
            await self._lines.serve(channel, partial(self._carry, endpoint=parse_endpoint(written)))

    def blocked_by_user(self, written: str) -> None:
        with contextlib.suppress(ValueError):
            self._count("reported", parse_endpoint(written), "blocked by the user's own gateway")

    async def _carry(self, user: Duplex, endpoint: Endpoint) -> None:
        with contextlib.suppress(OSError):
            try:
                connection = await self.gate.open(endpoint, for_http=endpoint.port == 80)
            except Blocked as blocked:
                await _send_json(user, s.DialResult(blocked=s.Failure(**vars(blocked.denial))))
            except Unreachable as error:
                await _send_json(user, s.DialResult(unreachable=str(error)))
            else:
                with contextlib.closing(connection):
                    actual = None if connection.dialled.route else connection.dialled.actual
                    await _send_json(user, s.DialResult(address=str(actual) if actual else None))
                    await relay_tunnel(user, connection, self.gate)

    async def appeal(self, endpoint: Endpoint) -> bool:
        return False

    def refused(self, endpoint: Endpoint, why: Denial) -> None:
        self._count("blocked", endpoint, why.reason)
        # A refusal to connect is in the answer to `dial`. One inside a connection has no other way to the user.
        if why.reason == "above_ceiling" and not self.gate.policy.check_name(endpoint):
            self._tell(s.RemoteEvent(notice=f"Blocked: {why.message}. {why.hint}"))

    def failed(self, endpoint: Endpoint, why: str) -> None:
        self._count("failed", endpoint, why)

    def withheld(self, endpoint: Endpoint, secret: str, why: str) -> None:
        self._count("withheld", endpoint, secret)

    def opened(self, endpoint: Endpoint) -> None:
        self._count("allowed", endpoint, "")

    def tally(self, endpoint: Endpoint) -> TrafficCount:
        return self._account.count("allowed", self._sandbox, str(endpoint))

    def _count(self, event: str, endpoint: Endpoint, detail: str) -> None:
        self._account.count(event, self._sandbox, str(endpoint)).add(detail)


_FRESH, _FRESH_WHEN_IDLE = 0.9, 5.0
"""A reading serves for so long, however often it is asked for."""
_IDLE_CPUS = 0.01
_LAST_WORDS = 5
_LINE_TIMEOUT = 60


@dataclass
class BoxRequest:
    member: HubIdentity
    """As the Hub last described them."""
    token: str = field(repr=False)
    profile: str
    """The name that they gave."""
    limits: Limits
    """Those that they got."""


class HostedBox:
    def __init__(self, account: UserAccount, lease: Lease, offer: UserPolicy, asked: BoxRequest) -> None:
        self.id = secrets.token_hex(8)
        self.account, self.lease, self.offer, self.asked = account, lease, offer, asked
        self.started = time.time()
        self.outlet = BoxEgress(account, lease.id, self.tell)
        self.outlet.follow(offer)
        self.box: Box | None = None
        self.reading: Usage | None = None
        self.cause: str | None = None
        self.ending, self.gone = asyncio.Event(), asyncio.Event()
        self._read_at, self._reading = time.monotonic(), asyncio.Lock()
        self._is_idle = False
        self._tasks = TaskSet()
        self._line: MuxConnection | None = None
        self._news: Channel | None = None
        self._is_heard = asyncio.Event()

    def begin(self, box: Box) -> None:
        self.box, self._read_at = box, time.monotonic()

    def described(self) -> s.BoxSummary:
        choice, reading = self.offer.choice, self.reading
        return s.BoxSummary(
            id=self.lease.id,
            user=self.account.name,
            group=choice.group,
            profile=choice.profile,
            started=self.started,
            memory=reading.memory if reading else 0,
            cpu_seconds=reading.cpu_seconds if reading else 0,
            connections=len(self.outlet.gate.connections),
        )

    def end(self, because: str) -> None:
        if not self.ending.is_set():
            self.cause = because
            self.ending.set()

    def follow(self, offer: UserPolicy) -> None:
        then, now, limits = self.offer.choice, offer.choice, self.asked.limits
        if now.profile != then.profile or (now.group != then.group and offer.capped(limits) != limits):
            self.end(f"you no longer have the profile {then.profile} of the group {then.group}")
        elif offer != self.offer:
            self.offer = offer
            self.outlet.follow(offer)
            self.tell(s.RemoteEvent(has_new_terms=True))

    def tell(self, news: s.RemoteEvent) -> None:
        if not self.ending.is_set():
            self._tasks.spawn(self._tell(news))

    async def carry(self, user: Duplex) -> None:
        """Until either end has gone. Nothing of the stream is read here."""
        box = self.box
        assert box

        async def outwards() -> None:
            while data := await box.read():
                await user.write(data)

        async def inwards() -> None:
            while data := await user.read():
                box.writer.write(data)
                await box.writer.drain()

        with contextlib.suppress(OSError, Interrupted):
            async with asyncio.timeout(_LINE_TIMEOUT):  # without it, a box that fails at once could not say why
                await run_until(self._is_heard.wait(), self.ending.wait())
            await run_until(run_until(outwards(), inwards()), self.ending.wait())

    async def serve_line(self, line: MuxConnection) -> None:
        """The box does not outlive it. There is only ever one."""
        self._line = line
        try:
            await line.run(lambda channel, label: self._tasks.spawn(self._serve(channel, label)))
        finally:
            self.ending.set()

    @property
    def has_line(self) -> bool:
        return self._line is not None

    async def measure(self) -> None:
        async with self._reading:
            is_fresh = time.monotonic() < self._read_at + (_FRESH_WHEN_IDLE if self._is_idle else _FRESH)
            if self.box and not ((self.reading and is_fresh) or self.ending.is_set()):
                self._add(await asyncio.to_thread(self.box.usage))

    async def stop(self) -> s.BoxExit:
        """Called once."""
        self.ending.set()
        for connection in list(self.outlet.gate.connections):
            connection.abort()
        if not (box := self.box):
            return s.BoxExit(self.cause)
        async with self._reading:
            self._add(await asyncio.to_thread(box.usage) or self._at_most())
        await box.stop()
        failure = s.Failure(**error.to_json()) if (error := box.explain_failure()) else None
        kills, refusals = await box.memory_kills(), box.counters().process_refusals or 0
        return s.BoxExit(self.cause or box.ended_because, box.stderr.text(), kills, failure, refusals)

    async def say_goodbye(self, ending: s.BoxExit) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS):
                await self._tell(s.RemoteEvent(ending=ending))
        if self._line:
            self._line.close()
        await self._tasks.cancel()

    def _at_most(self) -> Usage:
        """For a box that has ended by itself. If that were free, many short ones would get round a quota."""
        limits, before = self.asked.limits, self.reading.cpu_seconds if self.reading else 0
        return Usage(before + limits.cpus * (time.monotonic() - self._read_at), limits.memory, None)

    def _add(self, reading: Usage | None) -> None:
        if reading:
            now, before, total = time.monotonic(), self.reading, self.account.total
            used = max(0.0, reading.cpu_seconds - (before.cpu_seconds if before else 0))
            total.cpu_seconds, self._is_idle = total.cpu_seconds + used, used < _IDLE_CPUS * (now - self._read_at)
            held = (reading.memory + (before or reading).memory) / 2
            total.memory_hours += held / (1 << 30) * (now - self._read_at) / 3600
            self.reading, self._read_at = reading, now

    async def _tell(self, news: s.RemoteEvent) -> None:
        if self._news:
            with contextlib.suppress(OSError):
                await _send_json(self._news, news)

    async def _serve(self, channel: Channel, label: str) -> None:
        service, _, argument = label.partition(" ")
        if service == "news" and not self._news:
            self._news = channel
            self._is_heard.set()
            return
        with contextlib.closing(channel), contextlib.suppress(OSError, SandboxError):
            if service == "dial" and not self.ending.is_set():
                await self.outlet.dial(channel, argument)
            elif service == "blocked":
                self.outlet.blocked_by_user(argument)
            elif service == "kills" and self.box:
                self.account.calls.take()
                await _send_json(channel, await self.box.memory_kills())
            elif service == "usage":
                await self.measure()
                await _send_json(channel, _as_reading(self.reading))


def _as_reading(usage: Usage | None) -> s.UsageReading:
    if usage is None:
        return s.UsageReading()
    return s.UsageReading(usage.cpu_seconds, usage.memory, usage.processes, sorted(usage.estimated), is_known=True)
