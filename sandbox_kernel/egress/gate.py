"""The one place where a sandbox's connections are opened, counted, and closed when the rules change."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..policy.hosts import Endpoint, is_peer_link
from ..policy.network import DOWNLOAD_ONLY, Denial, NetworkPolicy
from ..policy.rules import Rule, rule_for
from ..wire.aio import Duplex
from .ca import CertificateAuthority
from .dialer import Dialer, DialResult
from .errors import Blocked, Unreachable
from .tokens import HUBS, IssuedTokens
from .vault import Vault

MAX_CONNECTIONS = 200
IDLE_SECONDS = 4 * 3600
_QUERIES_AT_ONCE = 8


@dataclass
class TrafficCount:
    sent: int = 0
    received: int = 0
    secrets: set[str] = field(default_factory=set)


class GateObserver(Protocol):
    async def appeal(self, endpoint: Endpoint) -> bool:
        """No rule names the endpoint. True lets this one connection through; so does changing the policy."""

    def refused(self, endpoint: Endpoint, why: Denial) -> None: ...

    def failed(self, endpoint: Endpoint, why: str) -> None: ...

    def withheld(self, endpoint: Endpoint, secret: str, why: str) -> None: ...

    def opened(self, endpoint: Endpoint) -> None: ...

    def tally(self, endpoint: Endpoint) -> TrafficCount:
        """Where to count what passes now. A connection may outlast the cell that opened it."""


class EgressConnection:
    """To one allowed endpoint. Once it has been cut, nothing more passes either way."""

    def __init__(self, endpoint: Endpoint, dialled: DialResult, once: Rule | None, gate: "Gate") -> None:
        self.endpoint, self.dialled, self.once = endpoint, dialled, once
        self.is_opaque = False
        self.is_unverified = False
        self.may_upload = False
        """Whether it has been allowed more than downloads, and so must be cut when that ends."""
        self.last_used = time.monotonic()
        self._gate, self._inner = gate, dialled.duplex
        self._is_cut = False

    async def read(self) -> bytes:
        data = await self._inner.read()
        self._count(len(data)).received += len(data)
        self._gate.carried.received += len(data)
        return data

    async def write(self, data: bytes) -> None:
        self._count(len(data)).sent += len(data)
        self._gate.carried.sent += len(data)
        await self._inner.write(data)

    def end(self) -> None:
        self._inner.end()

    def close(self) -> None:
        self._gate.connections.discard(self)
        self._inner.close()

    def abort(self) -> None:
        self._is_cut = True
        self._gate.connections.discard(self)
        self._inner.abort()

    def _count(self, size: int) -> TrafficCount:
        if size and not self._is_cut and (denial := self._gate.spent):
            self._gate.observer.refused(self.endpoint, denial)
            self.abort()
        if self._is_cut:
            raise ConnectionAbortedError
        self.last_used = time.monotonic()
        return self._gate.observer.tally(self.endpoint)


class Gate:
    """One for each sandbox. With no policy it denies everything."""

    def __init__(self, dialer: Dialer, observer: GateObserver) -> None:
        self.policy = NetworkPolicy()
        self.vault = Vault()
        self.observer = observer
        self.connections: set[EgressConnection] = set()
        self.authority: CertificateAuthority | None = None
        self.roots = ""
        """What a server's certificate must lead to. Never the sandbox's own authority."""
        self.mirror_roots: Mapping[Rule, str | None] = {}
        """None stands for a mirror whose certificate the user has told its tool not to check."""
        self.preparing_tls = asyncio.Lock()
        self.tokens = IssuedTokens()
        self.query_slots = asyncio.Semaphore(_QUERIES_AT_ONCE)
        """Held while the body of a read-only POST is taken into memory."""
        self.inspects_all = False
        self.carried = TrafficCount()
        self.allowance = math.inf
        """Once that many bytes have been carried, both ways together, all is refused with `when_spent`."""
        self.when_spent: Denial | None = None
        self.peers: Mapping[Endpoint, Callable[[Endpoint], Awaitable[Duplex]]] = {}
        """How to reach each endpoint that the policy has as linked."""
        self._dialer = dialer
        self._opening = 0

    @property
    def spent(self) -> Denial | None:
        return self.when_spent if self.carried.sent + self.carried.received >= self.allowance else None

    def inspects(self, endpoint: Endpoint, once: Rule | None = None) -> bool:
        """Say whether TLS to this endpoint is opened. `once` is a rule that was granted for one connection."""
        return self.inspects_all or self.vault.is_for(endpoint) or bool(self._with(once).check_upload(endpoint))

    def roots_for(self, endpoint: Endpoint) -> str | None:
        """Return what the server's certificate must lead to. None means no check, which a secret's host never gets."""
        choices = [roots for rule, roots in self.mirror_roots.items() if rule.allows(endpoint)]
        if None in choices and not self.vault.is_for(endpoint):
            return None
        return next(filter(None, choices), self.roots)

    def check_upload(self, connection: EgressConnection, what: str = "an upload") -> Denial | None:
        """Say why this connection may only download. If it may do more, `enforce` cuts it once that is no longer so."""
        denial = self._with(connection.once).check_upload(connection.endpoint, what)
        connection.may_upload |= denial is None
        return denial

    async def appeal_upload(self, connection: EgressConnection, what: str) -> Denial | None:
        """Like `check_upload`, but first let the user allow it, where the profile has them asked."""
        denial = self.check_upload(connection, what)
        if denial and denial.reason == DOWNLOAD_ONLY and await self.observer.appeal(connection.endpoint):
            connection.once = rule_for(connection.endpoint)
        return self.check_upload(connection, what)

    def may_hold_unseen_tokens(self, presets: Collection[str]) -> bool:
        """Say whether a hub among these presets has a host whose TLS is not opened, so that its tokens pass unseen."""
        hubs = HUBS.intersection(presets)
        rules = (rule for rule in self.policy.allow if rule.preset in hubs and isinstance(rule.target, str))
        endpoints = (Endpoint(str(rule.target), rule.port or 443) for rule in rules)
        return any(not self.inspects(endpoint) and not self.policy.check_name(endpoint) for endpoint in endpoints)

    async def open(self, endpoint: Endpoint, for_http: bool = False) -> EgressConnection:
        with self.reporting(endpoint), self._slot(endpoint):
            denial = self.policy.check_name(endpoint)
            is_granted = denial and denial.reason == "not_allowed" and await self.observer.appeal(endpoint)
            once = rule_for(endpoint) if is_granted else None
            connection = EgressConnection(endpoint, await self._dial(endpoint, once, for_http), once, self)
            if denial := self._recheck(connection):  # the rules changed while it was dialled
                connection.abort()
                raise Blocked(denial)
        self.check_upload(connection)
        self.connections.add(connection)
        self.observer.opened(endpoint)
        return connection

    def enforce(self) -> int:
        """Cut what is no longer allowed, may now only download, or would miss a new secret.

        Returns how many were not allowed.
        """
        denied = [connection for connection in self.connections if self._recheck(connection)]
        for connection in list(self.connections):
            if connection in denied or self._is_unfit(connection):
                connection.abort()
        return len(denied)

    def cut_idle(self) -> None:
        for connection in list(self.connections):
            if connection.last_used < time.monotonic() - IDLE_SECONDS:
                connection.abort()

    @contextlib.contextmanager
    def reporting(self, endpoint: Endpoint) -> Iterator[None]:
        try:
            yield
        except Blocked as blocked:
            self.observer.refused(endpoint, blocked.denial)
            raise
        except Unreachable as error:
            self.observer.failed(endpoint, str(error))
            raise

    @contextlib.contextmanager
    def _slot(self, endpoint: Endpoint) -> Iterator[None]:
        if len(self.connections) + self._opening >= MAX_CONNECTIONS:
            message = f"{endpoint} would be more than the {MAX_CONNECTIONS} connections that a sandbox may have open"
            raise Blocked(Denial("too_many", message, "Close some first."))
        if denial := self.spent:
            raise Blocked(denial)
        self._opening += 1
        try:
            yield
        finally:
            self._opening -= 1

    async def _dial(self, endpoint: Endpoint, once: Rule | None, for_http: bool) -> DialResult:
        if not is_peer_link(endpoint.host):
            return await self._dialer.dial(endpoint, self._with(once), for_http)
        if denial := self.policy.check_name(endpoint):
            raise Blocked(denial)
        return DialResult(await self.peers[endpoint](endpoint), None)

    def _is_unfit(self, connection: EgressConnection) -> bool:
        """Say whether an allowed connection was set up with fewer checks than it would get now."""
        return (
            (connection.is_opaque and self.inspects(connection.endpoint, connection.once))
            or (connection.is_unverified and self.roots_for(connection.endpoint) is not None)
            or (connection.may_upload and self.check_upload(connection) is not None)
        )

    def _with(self, once: Rule | None) -> NetworkPolicy:
        return replace(self.policy, allow=[*self.policy.allow, once]) if once else self.policy

    def _recheck(self, connection: EgressConnection) -> Denial | None:
        policy, endpoint, dialled = self._with(connection.once), connection.endpoint, connection.dialled
        if denial := policy.check_name(endpoint):
            return denial
        if not is_peer_link(endpoint.host) and policy.routes.get(endpoint) != dialled.route:
            return Denial("route_changed", f"the route of {endpoint} has changed", "Connect again.")
        if dialled.actual is None or isinstance(dialled.actual.host, str):
            return None
        if dialled.route:
            return policy.check_routed(endpoint, dialled.actual)
        return policy.check_address(endpoint, dialled.actual.host, dialled.own)
