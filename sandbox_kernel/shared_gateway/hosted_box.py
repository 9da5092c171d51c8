"""One user's box at the shared gateway, from its admission until it has gone."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ..aio import Interrupted, TaskSet, run_until, wait_at_most
from ..api import shared_gateway as s
from ..egress.dialer import Blocked, Dialer, Unreachable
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

log = logging.getLogger(__name__)

_READING_LIFETIME = 0.9
"""Seconds for which a usage reading is reused, however often one is requested."""
_IDLE_READING_LIFETIME = 5.0
_IDLE_CPUS = 0.01
_REPORT_EXIT_TIMEOUT = 5
_CONTROL_TIMEOUT = 60


async def _send_json(channel: Duplex, value: object) -> None:
    await channel.write(records.record(records.JSON, msgspec.json.encode(value)))


class BoxEgress:
    """One box's way to the network, and the observer of its gate.

    Every connection is checked here, whatever the user's own gateway allowed. Only this side has the administrator's
    secrets.
    """

    def __init__(self, account: UserAccount, sandbox: str, send_event: Callable[[s.RemoteEvent], None]) -> None:
        self._account = account
        self._sandbox = sandbox
        self._send_event = send_event
        self._channels = EgressChannels()
        self.gate = Gate(Dialer(), self)
        self.gate.authority = account.authority
        self.gate.carried = account.carried

    def apply_policy(self, user_policy: UserPolicy) -> None:
        """Switch to a policy, and cut the connections that it does not allow."""
        gate = self.gate
        gate.vault.reserve(self._account.placeholders(user_policy.secrets))
        gate.vault.hold(user_policy.secrets)
        gate.vault.credentials = user_policy.credentials
        gate.policy = user_policy.network_policy()
        gate.roots = user_policy.rules.roots
        gate.mirror_roots = user_policy.rules.mirror_roots
        gate.inspects_all = user_policy.settings.profile.inspect_tls
        gate.enforce()

    async def dial(self, channel: Channel, endpoint_text: str) -> None:
        """Serve a `dial` channel: answer with a DialResult, and then relay the connection."""
        with contextlib.suppress(ValueError):
            await self._channels.serve(channel, partial(self._connect, endpoint=parse_endpoint(endpoint_text)))

    def blocked_by_user(self, endpoint_text: str) -> None:
        """Audit a connection that the user's own gateway says it has blocked."""
        with contextlib.suppress(ValueError):
            self._count("reported", parse_endpoint(endpoint_text), "blocked by the user's own gateway")

    async def _connect(self, user: Duplex, endpoint: Endpoint) -> None:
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

    def refused(self, endpoint: Endpoint, denial: Denial) -> None:
        self._count("blocked", endpoint, denial.reason)
        # A refused connection is reported in the answer to `dial`. A refusal inside an open one needs a notice.
        if denial.reason == "above_ceiling" and not self.gate.policy.check_name(endpoint):
            self._send_event(s.RemoteEvent(notice=f"Blocked: {denial.message}. {denial.hint}"))

    def failed(self, endpoint: Endpoint, cause: str) -> None:
        self._count("failed", endpoint, cause)

    def withheld(self, endpoint: Endpoint, secret: str, cause: str) -> None:
        self._count("withheld", endpoint, secret)

    def opened(self, endpoint: Endpoint) -> None:
        self._count("allowed", endpoint, "")

    def traffic_count(self, endpoint: Endpoint) -> TrafficCount:
        return self._account.count("allowed", self._sandbox, str(endpoint))

    def _count(self, event: str, endpoint: Endpoint, detail: str) -> None:
        self._account.count(event, self._sandbox, str(endpoint)).add(detail)


@dataclass
class BoxRequest:
    """Who asked for a box, and with what. It is checked again while the box runs."""

    identity: HubIdentity
    """The user, as the Hub last described them."""
    token: str = field(repr=False)
    profile: str
    """The profile's name, as the user gave it."""
    limits: Limits
    """The limits that the box got."""


class HostedBox:
    """A user's box. It exists, and counts against the limits, before the engine has started `box`."""

    def __init__(self, account: UserAccount, lease: Lease, user_policy: UserPolicy, request: BoxRequest) -> None:
        self.id = secrets.token_hex(8)
        self.account = account
        self.lease = lease
        self.user_policy = user_policy
        self.request = request
        self.started = time.time()
        self.egress = BoxEgress(account, lease.id, self.send_event)
        self.egress.apply_policy(user_policy)
        self.box: Box | None = None
        self.reading: Usage | None = None
        self.cause: str | None = None
        self.ending = asyncio.Event()
        """Set when the box is to stop. `cause` then says why, if the service decided it."""
        self.gone = asyncio.Event()
        """Set when the box has stopped and no longer counts against any limit."""
        self._read_at = time.monotonic()
        self._reading_lock = asyncio.Lock()
        self._is_idle = False
        self._tasks = TaskSet()
        self._control: MuxConnection | None = None
        self._events: Channel | None = None
        self._has_event_channel = asyncio.Event()

    def set_box(self, box: Box) -> None:
        self.box = box
        self._read_at = time.monotonic()

    def summary(self) -> s.BoxSummary:
        choice = self.user_policy.choice
        reading = self.reading
        return s.BoxSummary(
            id=self.lease.id,
            user=self.account.name,
            group=choice.group,
            profile=choice.profile,
            started=self.started,
            memory=reading.memory if reading else 0,
            cpu_seconds=reading.cpu_seconds if reading else 0,
            connections=len(self.egress.gate.connections),
        )

    def end(self, cause: str) -> None:
        """Ask for the box to be stopped. Only the first cause is kept."""
        if not self.ending.is_set():
            log.debug("Ending the box of lease %s, because %r", self.lease.id, cause)
            self.cause = cause
            self.ending.set()

    def apply_policy(self, user_policy: UserPolicy) -> None:
        """Switch to the user's current policy. End the box if that no longer offers its profile or its limits."""
        old = self.user_policy.choice
        new = user_policy.choice
        limits = self.request.limits
        if new.profile != old.profile or (new.group != old.group and user_policy.capped(limits) != limits):
            self.end(f"you no longer have the profile {old.profile} of the group {old.group}")
        elif user_policy != self.user_policy:
            log.debug("The box of lease %s has a new policy", self.lease.id)
            self.user_policy = user_policy
            self.egress.apply_policy(user_policy)
            self.send_event(s.RemoteEvent(has_new_terms=True))

    def send_event(self, event: s.RemoteEvent) -> None:
        if not self.ending.is_set():
            self._tasks.spawn(self._send_event(event))

    async def relay_stream(self, user: Duplex) -> None:
        """Copy the box's stream in both directions, without reading it, until either end closes or `end` is called."""
        box = self.box
        assert box

        async def to_user() -> None:
            while data := await box.read():
                await user.write(data)

        async def to_box() -> None:
            while data := await user.read():
                box.writer.write(data)
                await box.writer.drain()

        with contextlib.suppress(OSError, Interrupted):
            # Wait for the event channel first, or a box that fails at once could not say why.
            async with asyncio.timeout(_CONTROL_TIMEOUT):
                await run_until(self._has_event_channel.wait(), self.ending.wait())
            await run_until(run_until(to_user(), to_box()), self.ending.wait())

    async def serve_control_connection(self, control: MuxConnection) -> None:
        """Serve the box's one control connection. The box ends when it does."""
        self._control = control
        try:
            await control.run(lambda channel, label: self._tasks.spawn(self._serve_channel(channel, label)))
        finally:
            self.ending.set()

    @property
    def has_control_connection(self) -> bool:
        return self._control is not None

    async def measure(self) -> None:
        """Take a usage reading and charge it to the user, unless the last reading is recent enough."""
        async with self._reading_lock:
            lifetime = _IDLE_READING_LIFETIME if self._is_idle else _READING_LIFETIME
            is_fresh = self.reading is not None and time.monotonic() < self._read_at + lifetime
            if self.box and not is_fresh and not self.ending.is_set():
                self._add_reading(await asyncio.to_thread(self.box.usage))

    async def stop(self) -> s.BoxExit:
        """Stop the box, charge its last usage, and return how it ended. Call this once."""
        self.ending.set()
        for connection in list(self.egress.gate.connections):
            connection.abort()
        if not (box := self.box):
            return s.BoxExit(self.cause)
        async with self._reading_lock:
            self._add_reading(await asyncio.to_thread(box.usage) or self._worst_case_usage())
        await box.stop()
        error = box.explain_failure()
        failure = s.Failure(**error.to_json()) if error else None
        kills = await box.memory_kills()
        refusals = box.counters().process_refusals or 0
        return s.BoxExit(self.cause or box.ended_because, box.stderr.text(), kills, failure, refusals)

    async def report_exit(self, ending: s.BoxExit) -> None:
        """Send the final event, and close the control connection."""
        await wait_at_most(_REPORT_EXIT_TIMEOUT, self._send_event(s.RemoteEvent(ending=ending)))
        if self._control:
            self._control.close()
        await self._tasks.cancel()

    def _worst_case_usage(self) -> Usage:
        """Return the most that the box could have used since the last reading.

        This is charged for a box that has ended by itself. If that time were free, many short boxes could evade a
        quota.
        """
        limits = self.request.limits
        before = self.reading.cpu_seconds if self.reading else 0
        return Usage(before + limits.cpus * (time.monotonic() - self._read_at), limits.memory, None)

    def _add_reading(self, reading: Usage | None) -> None:
        """Charge the user for the CPU time and the memory used since the previous reading."""
        if not reading:
            return
        now = time.monotonic()
        elapsed = now - self._read_at
        previous = self.reading
        cpu_seconds = max(0.0, reading.cpu_seconds - (previous.cpu_seconds if previous else 0))
        mean_memory = (reading.memory + (previous or reading).memory) / 2
        self.account.total.cpu_seconds += cpu_seconds
        self.account.total.memory_hours += mean_memory / (1 << 30) * elapsed / 3600
        self._is_idle = cpu_seconds < _IDLE_CPUS * elapsed
        self.reading = reading
        self._read_at = now

    async def _send_event(self, event: s.RemoteEvent) -> None:
        if self._events:
            with contextlib.suppress(OSError):
                await _send_json(self._events, event)

    async def _serve_channel(self, channel: Channel, label: str) -> None:
        service, _, argument = label.partition(" ")
        if service == "news" and not self._events:
            self._events = channel
            self._has_event_channel.set()
            return
        with contextlib.closing(channel), contextlib.suppress(OSError, SandboxError):
            if service == "dial" and not self.ending.is_set():
                await self.egress.dial(channel, argument)
            elif service == "blocked":
                self.egress.blocked_by_user(argument)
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
