"""What the gateway does about each connection besides carrying it: logging it, explaining it and asking the user."""

import asyncio
import logging
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

from ...aio import Interrupted, run_until, wait_at_most
from ...api.network import Decision
from ...egress.gate import TrafficCount
from ...errors import SandboxError
from ...planning import NetworkPlan
from ...policy.hosts import Endpoint, format_host, is_localhost, is_peer_link
from ...policy.network import GRANTABLE, Denial, NetworkPolicy, entry_for
from ...policy.rules import WEB_PORTS, Rule, RuleEntry
from ...policy.settings import Settings
from ...text import printable, quoted
from ..sandbox.notices import CONNECTIONS
from ..sandbox.sandbox import Sandbox
from . import channels
from .connection_log import ConnectionLog

log = logging.getLogger(__name__)

MAX_WAITING = 20
LIFETIME = 3600
"""Seconds after which a request, or an unused grant for one connection, expires."""
_MAX_BLOCKED_RULES = 50
_LIMIT_DETAILS = {"too_many": {"limit": "connections"}, "quota": {"limit": "quota", "quota": "egress"}}


def is_covered(entry: RuleEntry, refused: Container[RuleEntry]) -> bool:
    """Return True if an allowing rule is one of the refused rules, or names one port of a refused host."""
    return entry in refused or (isinstance(entry, Rule) and Rule(entry.target) in refused)


@dataclass
class AccessRequest:
    reason: str
    expires: float
    held: int = 0
    """How many connections wait for the answer."""
    is_granted_once: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class AccessRequests:
    """One sandbox's waiting requests, its grants for a single connection, and the rules that were rejected."""

    def __init__(self) -> None:
        self._waiting: dict[RuleEntry, AccessRequest] = {}
        self._single_grants: dict[Rule, float] = {}
        self._rejected: set[RuleEntry] = set()

    @property
    def waiting(self) -> dict[RuleEntry, AccessRequest]:
        self._waiting = {entry: r for entry, r in self._waiting.items() if r.held or r.expires > time.time()}
        return self._waiting

    @property
    def single_grants(self) -> list[Rule]:
        """The rules that are each granted for one connection."""
        return [rule for rule, expires in self._single_grants.items() if expires > time.time()]

    def is_rejected(self, entry: RuleEntry) -> bool:
        return is_covered(entry, self._rejected)

    def add(self, entry: RuleEntry, reason: str) -> AccessRequest:
        """Add a request. An existing one is left as it is, so that it cannot change while the user reads it."""
        if self.is_rejected(entry):
            raise SandboxError(
                "rejected", f"The request for {entry} was turned down.", "Only the user can allow it now."
            )
        if entry not in self.waiting and len(self._waiting) >= MAX_WAITING:
            raise SandboxError("too_large", f"{MAX_WAITING} requests are waiting already.", "Have them answered first.")
        return self._waiting.setdefault(entry, AccessRequest(reason, time.time() + LIFETIME))

    def find(self, entry: RuleEntry) -> AccessRequest:
        if entry not in self.waiting:
            raise SandboxError(
                "no_request",
                f"No request for {quoted(str(entry))} is waiting. It may have been answered, or have expired.",
                "`jupyter sandbox net requests` lists them, and `jupyter sandbox net allow` needs none.",
            )
        return self._waiting[entry]

    async def hold(self, request: AccessRequest, seconds: float) -> bool:
        """Wait for the answer. Return True if it was granted once. A lasting grant shows in the policy instead."""
        request.held += 1
        try:
            await wait_at_most(seconds, request.answered.wait())
        finally:
            request.held -= 1
        return request.is_granted_once

    def grant_once(self, rule: Rule) -> None:
        """Allow the connections that wait for this rule, or else the next one."""
        request = self.find(rule)
        request.is_granted_once = True
        if not request.held:
            self._single_grants[rule] = time.time() + LIFETIME
        self._waiting.pop(rule).answered.set()

    def reject(self, entry: RuleEntry) -> None:
        """Reject a rule for good, and release any connections that wait for it."""
        if request := self._waiting.pop(entry, None):
            request.answered.set()
        self._rejected.add(entry)

    def use_single_grant(self, endpoint: Endpoint) -> bool:
        """Use up a single grant that allows this endpoint. Return True if there was one."""
        rule = next((rule for rule in self.single_grants if rule.allows(endpoint)), None)
        return rule is not None and bool(self._single_grants.pop(rule))

    def drop_decided(self, is_decided: Callable[[RuleEntry], bool]) -> None:
        """Drop the requests and single grants that the rules now allow or forbid."""
        for entry in list(filter(is_decided, self._waiting)):
            log.debug("The rules now decide the request for %r", str(entry))
            self._waiting.pop(entry).answered.set()
        self._single_grants = {rule: expires for rule, expires in self._single_grants.items() if not is_decided(rule)}


def _can_be_named(endpoint: Endpoint) -> bool:
    """Return True if a rule can name this endpoint, so that the user could allow it."""
    return not (str(endpoint).startswith("-") or is_localhost(endpoint.host))


class ConnectionObserver:
    """The gate's observer for one sandbox. The gate calls it for each decision about a connection."""

    on_blocked: Callable[[str], None] = staticmethod(lambda subject: None)

    def __init__(self, sandbox: Sandbox, connection_log: ConnectionLog, requests: AccessRequests) -> None:
        self.policy = NetworkPolicy()
        self.hold_seconds = 0.0
        """How long a connection that no rule covers waits for the user's answer."""
        self.blocked_rules: dict[Rule, None] = {}
        """The rules that would have allowed the latest blocked hosts. The policy may have changed since."""
        self._relay = sandbox.relay
        self._connection_log = connection_log
        self._requests = requests
        self.record = sandbox.record
        self._notices = sandbox.notices
        self._warnings: list[str] = []
        self._warned_of: tuple[Settings, NetworkPlan] | None = None

    def _notify(self, text: str) -> None:
        self._notices.show(text, CONNECTIONS)

    def warn_of_settings(self, running: Settings, rules: NetworkPlan) -> None:
        """Tell the notebook, and the next command, of each setting that has newly been found to have no effect."""
        if self._warned_of and self._warned_of[0] is running and self._warned_of[1] is rules:
            return
        self._warned_of = running, rules
        warnings = rules.ineffective(running)
        self._notices.show_to_next_command([text for text in warnings if text not in self._warnings])
        self._warnings = warnings

    def ports_for(self, name: str) -> list[int]:
        """Return the ports on which the guest listens for a name that it has looked up. With none, the lookup fails."""
        ports = replace(self.policy, allow=[*self.policy.allow, *self._requests.single_grants]).ports_for(name)
        denial = None if ports else self.policy.check_name(Endpoint(name, 443))
        if denial and not (denial.reason == "not_allowed" and self.hold_seconds):
            self._remember(Endpoint(name, 443), denial)
            self._count(name, None, "blocked", denial.reason)
            ports_hint = " For a port other than 80 and 443, add :PORT." if denial.reason == "not_allowed" else ""
            self._notify(f"Blocked: {denial.message.replace(f'{name}:443', name)}. {denial.hint}{ports_hint}")
            return []
        return sorted(ports or WEB_PORTS)

    def file_request(self, entry: RuleEntry, reason: str, by: str) -> AccessRequest:
        """File a request for access, and record an event if it is new."""
        is_new = entry not in self._requests.waiting
        request = self._requests.add(entry, reason)
        if is_new:
            self.record("requested", by=by, rule=str(entry), reason=reason)
        return request

    async def appeal(self, endpoint: Endpoint) -> bool:
        """Return True if the user allows this one connection. With `on_deny = "ask"`, wait for the answer."""
        if self._requests.use_single_grant(endpoint):
            return True
        if not self.hold_seconds or not _can_be_named(endpoint):
            return False
        rule = entry_for(endpoint)
        try:
            request = self.file_request(rule, "", "guest")
        except SandboxError:
            return False
        log.debug("Holding a connection to %r for the user's answer", str(endpoint))
        grant = self.policy.command("grant", rule)
        what = "An upload" if self.policy.downloads_only(rule) else "A connection"
        self._notify(
            f"{what} to {endpoint} waits up to {self.hold_seconds:g} s for you. "
            f"To allow it, run `{grant}` in a terminal."
        )
        try:
            return await run_until(self._requests.hold(request, self.hold_seconds), channels.current.get().ended())
        except Interrupted:  # a grant must not be spent on a client that has gone
            raise ConnectionAbortedError from None

    def refused(self, endpoint: Endpoint, why: Denial) -> None:
        self._remember(endpoint, why)
        self._count(format_host(endpoint.host), endpoint.port, "blocked", why.reason)
        self._notify(f"Blocked: {why.message}. {why.hint}")

    def failed(self, endpoint: Endpoint, why: str) -> None:
        self._count(format_host(endpoint.host), endpoint.port, "failed", why)
        self._notify(f"Allowed, but failed: {why}.")

    def withheld(self, endpoint: Endpoint, secret: str, why: str) -> None:
        self._count(format_host(endpoint.host), endpoint.port, "withheld", f"{secret}: {why}")
        self._notify(f"{endpoint} was sent the placeholder of {secret} and not its value, because {why}.")

    def opened(self, endpoint: Endpoint) -> None:
        allowing = (rule for rule in self.policy.allow if rule.allows(endpoint))
        rule = min(allowing, key=lambda rule: rule.preset is not None, default=None)
        if is_peer_link(endpoint.host):
            reason = "link"
        elif rule:
            reason = str(rule.preset or rule)
        else:
            reason = "once"
        self._count(format_host(endpoint.host), endpoint.port, "allowed", reason)

    def traffic_count(self, endpoint: Endpoint) -> TrafficCount:
        return self._connection_log.row(self._relay.execution, format_host(endpoint.host), endpoint.port, "allowed")

    def _remember(self, endpoint: Endpoint, why: Denial) -> None:
        if why.reason in GRANTABLE and _can_be_named(endpoint):
            self.blocked_rules[entry_for(endpoint)] = None
            if len(self.blocked_rules) > _MAX_BLOCKED_RULES:
                del self.blocked_rules[next(iter(self.blocked_rules))]

    def _count(self, host: str, port: int | None, decision: Decision, reason: str) -> None:
        row = self._connection_log.row(self._relay.execution, host, port, decision)
        row.count += 1
        row.reason = printable(reason, 300)
        if row.count == 1:
            log.debug("A connection to %r, port %s: %s (%r)", host, port, decision, row.reason)
        if decision == "blocked" and reason in _LIMIT_DETAILS:
            self.record("limit-exceeded", by="guest", **_LIMIT_DETAILS[reason], host=host, port=port)
        elif decision == "blocked":
            self.record("permission-violated", by="guest", reason=reason, host=host, port=port)
            self.on_blocked(f"{host}:{port or 443}")
