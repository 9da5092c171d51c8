"""What the gateway does about each connection, besides carrying it: recording, explaining and asking."""

from collections.abc import Callable
from dataclasses import replace

from ...aio import Interrupted, run_until
from ...api.network import Decision
from ...egress.gate import TrafficCount
from ...errors import SandboxError
from ...planning import NetworkPlan
from ...policy.hosts import Endpoint, format_host, is_localhost, is_peer_link
from ...policy.network import GRANTABLE, Denial, NetworkPolicy, entry_for
from ...policy.rules import WEB_PORTS, Rule, RuleEntry
from ...policy.settings import Settings
from ...text import printable
from ..sandbox.notices import CONNECTIONS
from ..sandbox.sandbox import Sandbox
from . import channels
from .access_requests import AccessRequest, AccessRequests
from .connection_log import ConnectionLog

MAX_UNRULED = 50
_LIMITS = {"too_many": {"limit": "connections"}, "quota": {"limit": "quota", "quota": "egress"}}


def _can_be_named(endpoint: Endpoint) -> bool:
    """Say whether a rule can name this endpoint, so that the user could allow it."""
    return not (str(endpoint).startswith("-") or is_localhost(endpoint.host))


class ConnectionObserver:
    on_blocked: Callable[[str], None] = staticmethod(lambda subject: None)

    def __init__(self, sandbox: Sandbox, connection_log: ConnectionLog, requests: AccessRequests) -> None:
        self.policy = NetworkPolicy()
        self.hold_seconds = 0.0
        """How long a connection that is in no rule waits for the user."""
        self.blocked_rules: dict[Rule, None] = {}
        """What would have allowed the latest hosts that were in no rule. The rules may have changed since."""
        self._relay, self._connection_log, self._requests = sandbox.relay, connection_log, requests
        self.record = sandbox.record
        self._notices = sandbox.notices
        self._warnings: list[str] = []
        self._warned_of: tuple[Settings, NetworkPlan] | None = None

    def _tell(self, text: str) -> None:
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
        """Where a stand-in for this name is to listen. With none, the lookup is refused."""
        ports = replace(self.policy, allow=[*self.policy.allow, *self._requests.single_grants]).ports_for(name)
        denial = None if ports else self.policy.check_name(Endpoint(name, 443))
        if denial and not (denial.reason == "not_allowed" and self.hold_seconds):
            self._remember(Endpoint(name, 443), denial)
            self._count(name, None, "blocked", denial.reason)
            ports_hint = " For a port other than 80 and 443, add :PORT." * (denial.reason == "not_allowed")
            self._tell(f"Blocked: {denial.message.replace(f'{name}:443', name)}. {denial.hint}{ports_hint}")
            return []
        return sorted(ports or WEB_PORTS)

    def file_request(self, entry: RuleEntry, reason: str, by: str) -> AccessRequest:
        is_new = entry not in self._requests.waiting
        request = self._requests.add(entry, reason)
        if is_new:
            self.record("requested", by=by, rule=str(entry), reason=reason)
        return request

    async def appeal(self, endpoint: Endpoint) -> bool:
        if self._requests.use_single_grant(endpoint):
            return True
        if not self.hold_seconds or not _can_be_named(endpoint):
            return False
        try:
            request = self.file_request(rule := entry_for(endpoint), "", "guest")
        except SandboxError:
            return False
        grant = self.policy.command("grant", rule)
        what = "An upload" if self.policy.downloads_only(rule) else "A connection"
        self._tell(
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
        self._tell(f"Blocked: {why.message}. {why.hint}")

    def failed(self, endpoint: Endpoint, why: str) -> None:
        self._count(format_host(endpoint.host), endpoint.port, "failed", why)
        self._tell(f"Allowed, but failed: {why}.")

    def withheld(self, endpoint: Endpoint, secret: str, why: str) -> None:
        self._count(format_host(endpoint.host), endpoint.port, "withheld", f"{secret}: {why}")
        self._tell(f"{endpoint} was sent the placeholder of {secret} and not its value, because {why}.")

    def opened(self, endpoint: Endpoint) -> None:
        allowing = (rule for rule in self.policy.allow if rule.allows(endpoint))
        rule = min(allowing, key=lambda rule: rule.preset is not None, default=None)
        reason = "link" if is_peer_link(endpoint.host) else str(rule.preset or rule) if rule else "once"
        self._count(format_host(endpoint.host), endpoint.port, "allowed", reason)

    def tally(self, endpoint: Endpoint) -> TrafficCount:
        return self._connection_log.row(self._relay.execution, format_host(endpoint.host), endpoint.port, "allowed")

    def _remember(self, endpoint: Endpoint, why: Denial) -> None:
        if why.reason in GRANTABLE and _can_be_named(endpoint):
            self.blocked_rules[entry_for(endpoint)] = None
            if len(self.blocked_rules) > MAX_UNRULED:
                del self.blocked_rules[next(iter(self.blocked_rules))]

    def _count(self, host: str, port: int | None, decision: Decision, reason: str) -> None:
        line = self._connection_log.row(self._relay.execution, host, port, decision)
        line.count, line.reason = line.count + 1, printable(reason, 300)
        if decision == "blocked" and reason in _LIMITS:
            self.record("limit-exceeded", by="guest", **_LIMITS[reason], host=host, port=port)
        elif decision == "blocked":
            self.record("permission-violated", by="guest", reason=reason, host=host, port=port)
            self.on_blocked(f"{host}:{port or 443}")
