"""The one place where a sandbox's connections are opened, counted, and cut when the rules change.

- A connection is checked before it is dialled, and again afterwards, since the rules may change meanwhile.
- Whoever changes the gate's policy or secrets must then call `Gate.enforce`.
- No byte passes on a connection after it has been cut.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..policy.hosts import Endpoint, is_peer_link
from ..policy.network import DOWNLOAD_ONLY, Denial, NetworkPolicy
from ..policy.rules import Rule, rule_for
from ..wire.aio import Duplex
from .dialer import Blocked, Dialer, DialResult, Unreachable
from .tls import CertificateAuthority
from .tokens import HUBS, IssuedTokens
from .vault import Vault

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 200
IDLE_SECONDS = 4 * 3600
_QUERIES_AT_ONCE = 8


@dataclass
class TrafficCount:
    """The bytes sent and received, and the names of the secrets that were used."""

    sent: int = 0
    received: int = 0
    secrets: set[str] = field(default_factory=set)


class GateObserver(Protocol):
    """What a gate reports to, and asks. All calls are made on the event loop, and must not block."""

    async def appeal(self, endpoint: Endpoint) -> bool:
        """Decide on a connection or an upload that no rule allows, such as by asking the user.

        Return True to allow this one connection. Changing the gate's policy before returning also takes effect.
        """

    def refused(self, endpoint: Endpoint, why: Denial) -> None:
        """Note that the policy refused a connection or a request."""

    def failed(self, endpoint: Endpoint, why: str) -> None:
        """Note that an allowed connection failed."""

    def withheld(self, endpoint: Endpoint, secret: str, why: str) -> None:
        """Note that a request held the placeholder of the secret with this name, and that it was not replaced."""

    def opened(self, endpoint: Endpoint) -> None:
        """Note that a connection was made."""

    def traffic_count(self, endpoint: Endpoint) -> TrafficCount:
        """Return the count to add to. It is asked for each read and write, as a connection may outlast its cell."""


class EgressConnection:
    """A duplex to one allowed endpoint, which counts its traffic. `once` is a rule granted for it alone."""

    def __init__(self, endpoint: Endpoint, dialled: DialResult, once: Rule | None, gate: "Gate") -> None:
        self.endpoint = endpoint
        self.dialled = dialled
        self.once = once
        self.is_opaque = False
        """Whether it carries TLS that is passed through without being inspected."""
        self.is_unverified = False
        """Whether the server's certificate was accepted without a check."""
        self.may_upload = False
        """Whether it has been allowed more than downloads. It is cut if that permission ends."""
        self.last_used = time.monotonic()
        self._gate = gate
        self._inner = dialled.duplex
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
        """Return the count to add `size` bytes to. Raise if the connection is cut, or the allowance is spent."""
        if size and not self._is_cut and (denial := self._gate.spent):
            self._gate.observer.refused(self.endpoint, denial)
            self.abort()
        if self._is_cut:
            raise ConnectionAbortedError
        self.last_used = time.monotonic()
        return self._gate.observer.traffic_count(self.endpoint)


class Gate:
    """The gate of one sandbox. Until it is given a policy, it denies everything."""

    def __init__(self, dialer: Dialer, observer: GateObserver) -> None:
        self.policy = NetworkPolicy()
        self.vault = Vault()
        self.observer = observer
        self.connections: set[EgressConnection] = set()
        self.authority: CertificateAuthority | None = None
        self.roots = ""
        """The root certificates that servers are verified against, as PEM. They never include the sandbox's own CA."""
        self.mirror_roots: Mapping[Rule, str | None] = {}
        """The roots for each mirror. None means that the user has told the mirror's tool not to verify it."""
        self.tls_setup_lock = asyncio.Lock()
        self.handshakes: set[asyncio.Future[None]] = set()
        """One for each TLS handshake that the proxy is in. It is done once a failure would have been reported."""
        self.tokens = IssuedTokens()
        self.query_slots = asyncio.Semaphore(_QUERIES_AT_ONCE)
        """Held while the body of a read-only POST is read into memory."""
        self.inspects_all = False
        self.carried = TrafficCount()
        self.allowance = math.inf
        """The most bytes that may be carried, both ways together. After that, `when_spent` refuses everything."""
        self.when_spent: Denial | None = None
        self.peers: Mapping[Endpoint, Callable[[Endpoint], Awaitable[Duplex]]] = {}
        """For each endpoint of a peer link, the function that connects to it."""
        self._dialer = dialer
        self._opening_count = 0

    @property
    def spent(self) -> Denial | None:
        """The denial to give if the traffic allowance is spent, and otherwise None."""
        return self.when_spent if self.carried.sent + self.carried.received >= self.allowance else None

    def inspects(self, endpoint: Endpoint, once: Rule | None = None) -> bool:
        """Return whether TLS to this endpoint is decrypted. `once` is a rule that was granted for one connection."""
        return self.inspects_all or self.vault.is_for(endpoint) or bool(self._policy_with(once).check_upload(endpoint))

    def roots_for(self, endpoint: Endpoint) -> str | None:
        """Return the roots to verify this endpoint against. None means no check; a secret's host never gets that."""
        choices = [roots for rule, roots in self.mirror_roots.items() if rule.allows(endpoint)]
        if None in choices and not self.vault.is_for(endpoint):
            return None
        return next(filter(None, choices), self.roots)

    def check_upload(self, connection: EgressConnection, what: str = "an upload") -> Denial | None:
        """Return a denial if this connection may only download. Otherwise note that it may upload, for `enforce`."""
        denial = self._policy_with(connection.once).check_upload(connection.endpoint, what)
        connection.may_upload |= denial is None
        return denial

    async def ask_for_upload(self, connection: EgressConnection, what: str) -> Denial | None:
        """Do what `check_upload` does, but first let the observer ask the user."""
        denial = self.check_upload(connection, what)
        if denial and denial.reason == DOWNLOAD_ONLY and await self.observer.appeal(connection.endpoint):
            connection.once = rule_for(connection.endpoint)
        return self.check_upload(connection, what)

    def may_hold_unseen_tokens(self, presets: Collection[str]) -> bool:
        """Return whether a hub among these presets has a host that is not inspected, and so issues tokens unseen."""
        hubs = HUBS.intersection(presets)
        rules = (rule for rule in self.policy.allow if rule.preset in hubs and isinstance(rule.target, str))
        endpoints = (Endpoint(str(rule.target), rule.port or 443) for rule in rules)
        return any(not self.inspects(endpoint) and not self.policy.check_name(endpoint) for endpoint in endpoints)

    async def open(self, endpoint: Endpoint, for_http: bool = False) -> EgressConnection:
        """Connect to the endpoint, or raise Blocked or Unreachable. The observer is told. The caller closes the result.

        `for_http` says that only plain HTTP will be sent.
        """
        with self.reporting(endpoint), self._opening_slot(endpoint):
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
        """Cut each connection that the rules refuse, limit to downloads, or need to inspect or verify anew.

        Return the number that were cut because they are refused.
        """
        denied = [connection for connection in self.connections if self._recheck(connection)]
        for connection in list(self.connections):
            if connection in denied or self._lacks_checks(connection):
                log.debug("Cutting the connection to %s, because the rules changed", connection.endpoint)
                connection.abort()
        return len(denied)

    def cut_idle(self) -> None:
        """Cut the connections that have carried nothing for IDLE_SECONDS."""
        for connection in list(self.connections):
            if connection.last_used < time.monotonic() - IDLE_SECONDS:
                log.debug("Cutting the idle connection to %s", connection.endpoint)
                connection.abort()

    @contextlib.contextmanager
    def reporting(self, endpoint: Endpoint) -> Iterator[None]:
        """Tell the observer of a Blocked or Unreachable error in the block, and raise it again."""
        try:
            yield
        except Blocked as blocked:
            log.debug("Refused %s: %s", endpoint, blocked.denial.reason)
            self.observer.refused(endpoint, blocked.denial)
            raise
        except Unreachable as error:
            log.debug("Could not reach %s: %r", endpoint, str(error))
            self.observer.failed(endpoint, str(error))
            raise

    @contextlib.contextmanager
    def _opening_slot(self, endpoint: Endpoint) -> Iterator[None]:
        """Count a connection that is being opened. Raise Blocked at the connection limit or the traffic allowance."""
        if len(self.connections) + self._opening_count >= MAX_CONNECTIONS:
            message = f"{endpoint} would be more than the {MAX_CONNECTIONS} connections that a sandbox may have open"
            raise Blocked(Denial("too_many", message, "Close some first."))
        if denial := self.spent:
            raise Blocked(denial)
        self._opening_count += 1
        try:
            yield
        finally:
            self._opening_count -= 1

    async def _dial(self, endpoint: Endpoint, once: Rule | None, for_http: bool) -> DialResult:
        if not is_peer_link(endpoint.host):
            return await self._dialer.dial(endpoint, self._policy_with(once), for_http)
        if denial := self.policy.check_name(endpoint):
            raise Blocked(denial)
        return DialResult(await self.peers[endpoint](endpoint), None)

    def _lacks_checks(self, connection: EgressConnection) -> bool:
        """Return whether an allowed connection was set up with fewer checks than the current rules require."""
        return (
            (connection.is_opaque and self.inspects(connection.endpoint, connection.once))
            or (connection.is_unverified and self.roots_for(connection.endpoint) is not None)
            or (connection.may_upload and self.check_upload(connection) is not None)
        )

    def _policy_with(self, once: Rule | None) -> NetworkPolicy:
        return replace(self.policy, allow=[*self.policy.allow, once]) if once else self.policy

    def _recheck(self, connection: EgressConnection) -> Denial | None:
        """Return a denial if the current policy refuses a connection that has been dialled."""
        policy = self._policy_with(connection.once)
        endpoint = connection.endpoint
        dialled = connection.dialled
        if denial := policy.check_name(endpoint):
            return denial
        if not is_peer_link(endpoint.host) and policy.routes.get(endpoint) != dialled.route:
            return Denial("route_changed", f"the route of {endpoint} has changed", "Connect again.")
        if dialled.actual is None or isinstance(dialled.actual.host, str):
            return None
        if dialled.route:
            return policy.check_routed(endpoint, dialled.actual)
        return policy.check_address(endpoint, dialled.actual.host, dialled.own)
