"""Deciding on a connection: first by its name, then by each address that the name leads to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from .addresses import Reach, classify
from .hosts import Address, Endpoint, is_localhost, unmapped
from .rules import WEB_PORTS, Rule, rule_for


@dataclass(frozen=True)
class Denial:
    reason: str
    message: str
    hint: str


@dataclass(frozen=True)
class NetworkPolicy:
    """With no rules it denies everything."""

    allow: Sequence[Rule] = ()
    deny: Sequence[Rule] = ()
    ceilings: Sequence[Sequence[Rule]] = ()
    """A connection must also be within every one of these."""
    routes: Mapping[Endpoint, Endpoint] = field(default_factory=dict)

    def check_name(self, endpoint: Endpoint) -> Denial | None:
        """Called before any lookup, since the name in a DNS query can itself carry data out."""
        if rule := self._denied_by(endpoint):
            return Denial("denied", f"{endpoint} matches '{rule}' in deny_net", "Remove that rule to allow it.")
        if not all(_allowing(ceiling, endpoint) for ceiling in self.ceilings):
            return Denial(
                "above_ceiling",
                f"{endpoint} is outside the ceiling's allow_net",
                "Ask whoever keeps [ceiling] in sandbox.toml to add it.",
            )
        allowing = _allowing(self.allow, endpoint)
        if is_localhost(endpoint.host) and not any(rule.mirror for rule in allowing):
            return Denial(
                "localhost",
                f"{endpoint} means the sandbox itself",
                "Connect without the proxy, or give the host's service a name under [network.routes].",
            )
        if not allowing:
            rule = rule_for(endpoint)
            entry = Rule(rule.target) if endpoint.port in WEB_PORTS else rule
            return Denial(
                "not_allowed",
                f"{endpoint} is not in allow_net",
                f'Add "{entry}" to allow_net in sandbox.toml and restart the kernel.',
            )
        return None

    def check_address(self, endpoint: Endpoint, address: Address, own: Collection[Address]) -> Denial | None:
        """Vet one answer for a name that passed `check_name`. `own` holds this machine's addresses."""
        address = unmapped(address)
        actual = Endpoint(address, endpoint.port)
        if denial := self.check_routed(endpoint, actual):
            return denial
        reach = classify(address)
        if reach is Reach.PUBLIC and address in own:
            reach = Reach.PRIVATE

        def opens(rules: Sequence[Rule]) -> bool:
            is_mirror = any(rule.mirror for rule in _allowing(rules, endpoint))
            return bool(_allowing(rules, actual)) or (is_mirror and reach is Reach.PRIVATE)

        if reach is Reach.PUBLIC or all(opens(rules) for rules in (self.allow, *self.ceilings)):
            return None
        return Denial(
            "private_address",
            f"{endpoint} leads to the {reach.value} address {address}",
            f'If that is meant, add "{endpoint}" = "{actual}" under [network.routes] in sandbox.toml.',
        )

    def check_routed(self, endpoint: Endpoint, actual: Endpoint) -> Denial | None:
        """A route is the user's own word on where a name is, so only a deny rule can refuse its address."""
        if rule := self._denied_by(actual):
            return Denial(
                "denied",
                f"{endpoint} leads to {actual.host}, which matches '{rule}' in deny_net",
                "Remove that rule to allow it.",
            )
        return None

    def _denied_by(self, endpoint: Endpoint) -> Rule | None:
        return next((rule for rule in self.deny if rule.denies(endpoint)), None)


def _allowing(rules: Sequence[Rule], endpoint: Endpoint) -> list[Rule]:
    return [rule for rule in rules if rule.allows(endpoint)]
