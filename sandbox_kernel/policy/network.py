"""The decision on a guest's connection: first by its host name, and then by each address that the name leads to.

With no matching rule the answer is no, and a deny rule always wins. A connection must also be within every ceiling, and
within the policy of each ancestor. Each `check_*` method returns None to allow, or a `Denial` that says why not.
"""

import base64
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from urllib.parse import unquote

from . import values
from .hosts import Address, AddressClass, Endpoint, classify, is_localhost, is_peer_link, parse_endpoint, unmapped
from .rules import WEB_PORTS, Rule, RuleEntry, rule_for

DOWNLOAD_ONLY = "download_only"
"""The reason for refusing an upload or a login that a rule for the host would allow."""
GRANTABLE = ("not_allowed", DOWNLOAD_ONLY)
"""The reasons for a refusal that the user can lift by allowing the host."""


@dataclass(frozen=True)
class Upstream:
    """A company's proxy, through which the gateway reaches other hosts."""

    endpoint: Endpoint
    authorization: str | None = field(repr=False)
    bypassed: tuple[Rule, ...] = ()
    """The hosts that are reached directly."""


def read_proxy(value: object) -> Upstream:
    """Read a proxy's URL. An error never quotes it, since it may hold a password."""
    scheme, _, rest = values.text(value).strip().rpartition("://")
    login, _, authority = rest.rstrip("/").rpartition("@")
    try:
        if scheme.lower() not in ("", "http"):
            raise ValueError
        endpoint = parse_endpoint(authority, default_port=80)
    except ValueError:
        raise ValueError('it must be like "http://proxy.example.org:3128", with any user:password@ first') from None
    pair = unquote(login if ":" in login else f"{login}:")
    return Upstream(endpoint, f"Basic {base64.b64encode(pair.encode()).decode()}" if login else None)


@dataclass(frozen=True)
class Denial:
    """A refusal: a stable reason for programs, and a message and a hint for people."""

    reason: str
    message: str
    hint: str


@dataclass(frozen=True)
class NetworkPolicy:
    """One sandbox's network rules, with every preset expanded. With no rules it denies everything."""

    allow: Sequence[Rule] = ()
    deny: Sequence[Rule] = ()
    ceilings: Sequence[Sequence[Rule]] = ()
    """A connection must also match a rule in each of these lists."""
    routes: Mapping[Endpoint, Endpoint] = field(default_factory=dict)
    revoked: Sequence[Rule] = ()
    """The rules that were revoked while the sandbox ran. They act as deny rules."""
    locked: bool = False
    upstream: Upstream | None = None
    sandbox: str = "SANDBOX"
    """The sandbox's name, for hints."""
    parent: "NetworkPolicy | None" = None
    """The parent sandbox's policy. Whatever it refuses, this policy refuses too."""
    linked: Collection[Endpoint] = ()
    """The ports of other sandboxes that this one has peer links to."""
    hub: Sequence[Rule] = ()
    """The addresses of the JupyterHub itself. No rule can allow them."""
    has_administrators: bool = False
    """True if a request beyond the ceiling is passed on to a shared gateway's administrators."""
    is_one_run: bool = False
    """True for the sandbox of `jupyter sandbox run`, which has ended by the time the user reads a hint."""

    def check_name(self, endpoint: Endpoint) -> Denial | None:
        """Decide on an endpoint by its name. Call this before any lookup, since a DNS query can leak data."""
        if self.locked:
            return Denial(
                "locked", f"{endpoint} is out of reach: the network is locked", "Start a new sandbox to use it."
            )
        if denial := self._denial(endpoint, str(endpoint)):
            return denial
        if is_peer_link(endpoint.host):
            return None if endpoint in self.linked else self._not_linked(endpoint)
        if self.parent and (denial := self.parent.check_name(endpoint)):
            message = f"{endpoint} is outside the network of the parent, {self.parent.sandbox}"
            mirror = next((rule for rule in _allowing(self.allow, endpoint) if rule.preset), None)
            if mirror and denial.reason in ("not_allowed", "localhost", "above_parent"):
                return Denial("above_parent", message, f"Allow {mirror.preset} for the parent first.")
            return Denial("above_parent", message, denial.hint) if denial.reason == "not_allowed" else denial
        if not all(_allowing(ceiling, endpoint) for ceiling in self.ceilings):
            return Denial("above_ceiling", f"{endpoint} is outside the ceiling's allow_net", self._how_to_ask(endpoint))
        allowing = _allowing(self.allow, endpoint)
        if is_localhost(endpoint.host) and not any(rule.mirror for rule in allowing):
            return Denial(
                "localhost",
                f"{endpoint} means the sandbox itself",
                "Connect without the proxy, or give the host's service a name under [network.routes].",
            )
        if not allowing:
            return Denial("not_allowed", f"{endpoint} is not in allow_net", self.how_to_allow(entry_for(endpoint)))
        return None

    def check_upload(self, endpoint: Endpoint, what: str = "an upload") -> Denial | None:
        """Decide whether an endpoint that passed `check_name` may receive uploads and logins too.

        It may not if only a preset allows it, whether in these rules, in a ceiling or in an ancestor's rules.
        """
        refused = f"{what} was not sent to {endpoint}, because"
        if self.parent and (denial := self.parent.check_upload(endpoint, what)):
            if denial.reason != DOWNLOAD_ONLY:
                return denial
            message = f"{refused} the parent, {self.parent.sandbox}, may only download from it"
            return Denial("above_parent", message, denial.hint)
        for ceiling in self.ceilings:
            if preset := _only_preset(ceiling, endpoint):
                message = f"{refused} the ceiling's allow_net has it only in {preset}, which allows only downloads"
                return Denial("above_ceiling", message, self._how_to_ask(endpoint))
        if not (preset := _only_preset(self.allow, endpoint)):
            return None
        hint = self.how_to_allow(entry_for(endpoint))
        if is_localhost(endpoint.host):
            hint = "To allow it, give that server a name under [network.routes] in sandbox.toml, and allow the name."
        return Denial(DOWNLOAD_ONLY, f"{refused} {preset} allows only downloads", hint)

    def presets_for(self, endpoint: Endpoint) -> set[str]:
        """Return the presets that have this endpoint, in the rules, the ceilings and the ancestors' rules."""
        rules = _allowing([*self.allow, *chain(*self.ceilings)], endpoint)
        inherited = self.parent.presets_for(endpoint) if self.parent else set()
        return {rule.preset for rule in rules if rule.preset} | inherited

    def _how_to_ask(self, endpoint: Endpoint) -> str:
        if self.has_administrators and not str(endpoint).startswith("-"):
            return f"To ask the administrators, run `%sandbox net request {entry_for(endpoint)}`."
        return f"Ask whoever keeps [ceiling] in sandbox.toml to add {entry_for(endpoint)}."

    def how_to_allow(self, rule: Rule) -> str:
        """Return a hint that tells the user how to add this rule."""
        if str(rule).startswith("-"):  # in a command, it would be an option
            return "That is not a real host's name."
        if self.is_one_run:
            return f"To allow it, run the notebook again with `{shlex.join(['--allow-net', str(rule)])}`."
        command = self.command("allow", rule)
        return f'To allow it, run `{command}` in a terminal, or add "{rule}" to allow_net in sandbox.toml.'

    def command(self, verb: str, rule: RuleEntry) -> str:
        """Return the `jupyter sandbox net` command that applies `verb` to a rule in this sandbox."""
        return shlex.join(["jupyter", "sandbox", "net", verb, self.sandbox, str(rule)])

    def check_address(self, endpoint: Endpoint, address: Address, own: Collection[Address]) -> Denial | None:
        """Decide on one address of a name that passed `check_name`. `own` holds this machine's addresses."""
        if self.parent and (denial := self.parent.check_address(endpoint, address, own)):
            return denial
        address = unmapped(address)
        actual = Endpoint(address, endpoint.port)
        if denial := self.check_routed(endpoint, actual):
            return denial
        address_class = classify(address)
        if address_class is AddressClass.PUBLIC and address in own:
            address_class = AddressClass.PRIVATE

        def opens(rules: Sequence[Rule]) -> bool:
            is_mirror = any(rule.mirror for rule in _allowing(rules, endpoint))
            return bool(_allowing(rules, actual)) or (is_mirror and address_class is AddressClass.PRIVATE)

        if address_class is AddressClass.PUBLIC or all(opens(rules) for rules in (self.allow, *self.ceilings)):
            return None
        return Denial(
            "private_address",
            f"{endpoint} leads to the {address_class.value} address {address}",
            f'If that is meant, add "{endpoint}" = "{actual}" under [network.routes] in sandbox.toml.',
        )

    def check_routed(self, endpoint: Endpoint, actual: Endpoint) -> Denial | None:
        """Decide on the target of a route. The user chose that target, so only a deny rule can refuse it."""
        return self._denial(actual, f"{endpoint} leads to {actual.host}, which")

    def check_rule(self, rule: Rule) -> Denial | None:
        """Refuse a new allow rule if it would open none of its ports."""
        return _on_every_port(rule, replace(self, allow=[rule]).check_name)

    def check_widening(self, rule: Rule) -> Denial | None:
        """Like `check_rule`, but also refuse a rule for hosts that can be downloaded from, if it cannot add uploads."""
        widened = replace(self, allow=[rule])

        def check(endpoint: Endpoint) -> Denial | None:
            is_download_only = not rule.preset and not self.check_name(endpoint) and self.check_upload(endpoint)
            return widened.check_name(endpoint) or (widened.check_upload(endpoint) if is_download_only else None)

        return _on_every_port(rule, check)

    def is_decided(self, rule: Rule) -> bool:
        """Return True if granting this rule would change nothing: it is fully allowed already, or cannot be allowed."""
        without_presets = replace(self, allow=[other for other in self.allow if not other.preset])
        return without_presets.includes(rule) or self.check_widening(rule) is not None

    def downloads_only(self, rule: Rule) -> bool:
        """Return True if only a preset allows the rule's host, so that granting the rule would add uploads."""
        return any(_only_preset(self.allow, samples[0]) for samples in _samples(rule))

    def includes(self, rule: Rule) -> bool:
        """Return True if the allow rules already cover all of this rule."""
        return all(any(all(map(other.allows, samples)) for other in self.allow) for samples in _samples(rule))

    def overlaps(self, deny: Rule) -> bool:
        """Return True if a deny rule could take away anything that is allowed. A name may lead to any address."""
        covers_a_rule = any(deny.denies(samples[0]) for rule in self.allow for samples in _samples(rule))
        is_in_a_rule = any(rule.allows(samples[0]) for rule in self.allow for samples in _samples(deny))
        return covers_a_rule or is_in_a_rule or not isinstance(deny.target, str)

    def ports_for(self, name: str) -> set[int]:
        """Return the ports on which a host name is allowed."""
        ports = {port for rule in self.allow for port in rule.allowed_ports if rule.allows(Endpoint(name, port))}
        ports |= {endpoint.port for endpoint in self.linked if endpoint.host == name}
        return {port for port in ports if self.check_name(Endpoint(name, port)) is None}

    def proxy_for(self, endpoint: Endpoint) -> Upstream | None:
        """Return the upstream proxy to use for an endpoint, or None to connect directly."""
        host = endpoint.host
        is_loopback = is_localhost(host) or (not isinstance(host, str) and host.is_loopback)
        if self.upstream is None or is_loopback or endpoint in self.routes:
            return None
        return None if any(rule.denies(endpoint) for rule in self.upstream.bypassed) else self.upstream

    def _denial(self, endpoint: Endpoint, subject: str) -> Denial | None:
        """Apply the deny rules of this policy and its ancestors. `subject` begins the message."""
        if any(rule.denies(endpoint) for rule in self.hub):
            return Denial("denied", f"{subject} is the JupyterHub itself", "No sandbox may reach it.")
        for rule in self.deny:
            if rule.denies(endpoint):
                return Denial("denied", f"{subject} matches '{rule}' in deny_net", "Remove that rule to allow it.")
        for rule in self.revoked:
            if rule.denies(endpoint):
                hint = f"To undo that, run `{self.command('allow', rule.preset or rule)}` in a terminal."
                return Denial("revoked", f"{subject} matches '{rule.preset or rule}', which was revoked", hint)
        return self.parent._denial(endpoint, subject) if self.parent else None

    def _not_linked(self, endpoint: Endpoint) -> Denial:
        """Refuse a peer's name, in the same words whether or not such a sandbox exists."""
        command = shlex.join(["jupyter", "sandbox", "net", "link", self.sandbox, "TARGET", "PORT"])
        hint = f"To link it, run `{command}` in a terminal. No link leads to a locked sandbox."
        return Denial("not_linked", f"{endpoint} is not linked to this sandbox", hint)


def share_an_endpoint(one: Rule, other: Rule) -> bool:
    """Return True if two allow rules have a host and a port in common."""
    return any(a.allows(samples[0]) for a, b in ((one, other), (other, one)) for samples in _samples(b))


def entry_for(endpoint: Endpoint) -> Rule:
    """Return the rule that a person would write to allow an endpoint."""
    rule = rule_for(endpoint)
    return Rule(rule.target) if endpoint.port in WEB_PORTS else rule


def _samples(rule: Rule) -> list[list[Endpoint]]:
    """List the endpoints that represent a rule, for each of its ports.

    A wildcard is represented by itself, as if it were a name. A block is represented by its first and last address.
    """
    hosts = [rule.target] if isinstance(rule.target, str) else [rule.target[0], rule.target[-1]]
    return [[Endpoint(host, port) for host in hosts] for port in rule.allowed_ports]


def _on_every_port(rule: Rule, check: Callable[[Endpoint], Denial | None]) -> Denial | None:
    """Return a denial if `check` refuses some of the rule's hosts on each of its ports."""
    by_port = [list(map(check, samples)) for samples in _samples(rule)]
    return None if any(not any(denials) for denials in by_port) else next(filter(None, by_port[-1]))


def _only_preset(rules: Sequence[Rule], endpoint: Endpoint) -> str | None:
    """Return a preset that allows the endpoint, if nothing but presets do."""
    presets = [rule.preset for rule in _allowing(rules, endpoint)]
    return presets[0] if presets and all(presets) else None


def _allowing(rules: Sequence[Rule], endpoint: Endpoint) -> list[Rule]:
    return [rule for rule in rules if rule.allows(endpoint)]
