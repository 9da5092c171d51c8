"""The rules of `allow_net` and `deny_net`: their syntax, what they match, and their changes in a running sandbox."""

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any
from urllib.parse import urlsplit

from ..errors import suggest
from ..text import quoted
from .hosts import Endpoint, Host, format_host, is_localhost, parse_endpoint, parse_host, split_port

PRESETS = ("@pip", "@npm", "@conda", "@apt", "@apk", "@cargo", "@huggingface", "@github")
WEB_PORTS = (80, 443)

Block = IPv4Network | IPv6Network

MAX_ENTRIES = 5000
MAX_BY_A_GUEST = 1000
"""A lower limit for the guest's own revocations, so that it cannot use up the entries that the user needs."""

_WITH_SUBDOMAINS = "JUPYTERHUB_HOST"
HUB_VARIABLES = ("JUPYTERHUB_API_URL", "JUPYTERHUB_PUBLIC_HUB_URL", "JUPYTERHUB_PUBLIC_URL", _WITH_SUBDOMAINS)


@dataclass(frozen=True)
class Rule:
    """One network rule. It is matched differently as an allow rule and as a deny rule."""

    target: str | Block
    """A host name, `*.suffix`, `*`, or a block of addresses."""
    port: int | None = None
    mirror: bool = False
    """True for a rule from a package manager's settings, whose name may lead to a private address."""
    preset: str | None = field(default=None, compare=False)
    """The preset that the rule came from, if any."""

    def __str__(self) -> str:
        if isinstance(self.target, str):
            host = self.target
        else:
            host = format_host(self.target.network_address)
            host += f"/{self.target.prefixlen}" if self.target.num_addresses > 1 else ""
        return f"{host}:{self.port}" if self.port else host

    @property
    def allowed_ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def allows(self, endpoint: Endpoint) -> bool:
        """Match as an allow rule: no port means 80 and 443, and `*` covers only names."""
        return endpoint.port in self.allowed_ports and self._covers(endpoint.host)

    def denies(self, endpoint: Endpoint) -> bool:
        """Match as a deny rule: no port means every port, and `*` covers addresses too."""
        return self.port in (None, endpoint.port) and (self.target == "*" or self._covers(endpoint.host))

    def _covers(self, host: Host) -> bool:
        if not isinstance(self.target, str):
            return not isinstance(host, str) and host in self.target
        if not isinstance(host, str):
            return False
        return host.endswith(self.target[1:]) if self.target.startswith("*") else host == self.target


RuleEntry = Rule | str
"""A rule, or the name of a preset."""


def rule_for(endpoint: Endpoint, mirror: bool = False) -> Rule:
    """Return the narrowest rule that allows an endpoint."""
    host = endpoint.host
    return Rule(host if isinstance(host, str) else ip_network(host), endpoint.port, mirror)


def parse_denial(text: str) -> RuleEntry:
    """Parse a deny rule. A URL with no port then means its host on every port."""
    return parse_entry(text, url_implies_port=False)


def parse_entry(text: str, url_implies_port: bool = True) -> RuleEntry:
    """Parse a rule or a preset's name, as the user writes it."""
    if len(text) > 2000:
        raise ValueError(f"{quoted(text)} is too long for a rule")
    entry = text.strip().lower()
    if entry.startswith("@"):
        if entry not in PRESETS:
            raise ValueError(f"{quoted(text)} is not a preset. {suggest(entry, PRESETS)}")
        return entry
    if entry.startswith("-"):
        raise ValueError(f"{quoted(text)} is not a rule: no host name begins with a hyphen")
    if "://" in entry:
        return _from_url(entry, url_implies_port)
    if entry.count(":") > 1 and not entry.startswith("["):
        address, slash, prefix = entry.partition("/")
        if re.fullmatch(r"[0-9a-f:.]+", address):
            raise ValueError(f"an IPv6 address goes in brackets: write {quoted(f'[{address}]{slash}{prefix}')}")
    host, port = split_port(entry)
    return Rule(_target(host), port)


def to_ascii(name: str) -> str:
    """Convert an international host name to the ASCII form that is sent on the network."""
    if name.isascii():
        return name
    import idna

    try:
        return idna.encode(name, uts46=True).decode()
    except (idna.IDNAError, UnicodeError):
        raise ValueError(f"{quoted(name)} is not a host name") from None


def _from_url(url: str, implies_port: bool) -> Rule:
    scheme, _, rest = url.partition("://")
    authority, *path = re.split(r"(?=[/?#])", rest, maxsplit=1)
    if "@" in authority:
        raise ValueError("a rule holds no user name or password: write the host alone")
    host, port = split_port(authority)
    if implies_port:
        port = port or {"http": 80, "https": 443, "ws": 80, "wss": 443, "ssh": 22}.get(scheme)
        if port is None:
            raise ValueError(f"{quoted(url)} does not say which port: write {quoted(host + ':PORT')}")
    rule = Rule(_target(host), port)
    if path not in ([], ["/"]):
        raise ValueError(f"a rule covers a whole host, not a path on it: write '{rule}'")
    return rule


def _target(text: str) -> str | Block:
    if text == "*":
        return text
    if "/" in text:
        return _block(text)
    wildcard = "*." if text.startswith("*.") else ""
    name = text.removeprefix(wildcard)
    if "*" in name or name.startswith("."):
        example = "*." + (name.rpartition("*")[2].strip(".") or "example.org")
        raise ValueError(f"{quoted(text)} is not a rule: the one wildcard form is {quoted(example)}")
    host = parse_host(to_ascii(name))
    if is_localhost(host):
        raise ValueError(
            "localhost always means the sandbox itself. To reach a service on this machine, allow a name "
            'such as "app.test:80" and add "app.test:80" = "127.0.0.1:8000" under [network.routes]'
        )
    if isinstance(host, str):
        return wildcard + host
    if wildcard:
        raise ValueError(f"{quoted(text)} is not a rule: write a range of addresses as in '10.1.0.0/16'")
    return ip_network(host)


def _block(text: str) -> Block:
    start, _, prefix = text.partition("/")
    address = parse_host(to_ascii(start))
    if isinstance(address, str):
        raise ValueError(f"a rule covers a whole host, not a path on it: write '{address}'")
    if not re.fullmatch(r"[0-9]{1,3}", prefix) or int(prefix) > address.max_prefixlen:
        raise ValueError(f"{quoted(text)} needs a prefix length from 0 to {address.max_prefixlen}")
    block = ip_network(f"{address}/{int(prefix)}", strict=False)
    if block.network_address != address:
        raise ValueError(f"{quoted(text)} does not begin its block: write '{Rule(block)}'")
    return block


@dataclass(frozen=True)
class RuleOverrides:
    """The changes to one sandbox's rules since it was created. The methods return a new value."""

    granted: tuple[RuleEntry, ...] = ()
    revoked: tuple[RuleEntry, ...] = ()
    """These act as deny rules, so that no later setting or broader grant brings them back."""
    locked: bool = False

    def granting(self, entries: Sequence[RuleEntry]) -> "RuleOverrides":
        """Add allow rules, and undo their revocation. Raise ValueError if there would be too many."""
        return replace(self.restoring(entries), granted=_joined(self.granted, entries, MAX_ENTRIES))

    def restoring(self, entries: Sequence[RuleEntry]) -> "RuleOverrides":
        """Undo the revocation of these rules."""
        return replace(self, revoked=_without(self.revoked, entries))

    def revoking(self, entries: Sequence[RuleEntry], most: int) -> "RuleOverrides":
        """Revoke rules. Raise ValueError if more than `most` would then be revoked."""
        return replace(self, granted=_without(self.granted, entries), revoked=_joined(self.revoked, entries, most))


def _joined(entries: Iterable[RuleEntry], more: Iterable[RuleEntry], most: int) -> tuple[RuleEntry, ...]:
    joined = tuple(dict.fromkeys((*entries, *more)))
    if len(joined) > most:
        raise ValueError(f"a running sandbox takes {most} such rules at most; use a wildcard")
    return joined


def _without(entries: Iterable[RuleEntry], others: Sequence[RuleEntry]) -> tuple[RuleEntry, ...]:
    return tuple(entry for entry in entries if entry not in others)


def is_broad(rule: Rule) -> bool:
    """Return True for a wildcard under which anybody can get a name.

    The Public Suffix List decides. It has shared hosting as well as the registries' own suffixes. An unknown suffix,
    such as "corp", counts as a company's own.
    """
    if rule.target == "*":
        return True
    if not isinstance(rule.target, str) or not rule.target.startswith("*."):
        return False
    suffix = rule.target.removeprefix("*.")
    example = f"x.{suffix}"
    return public_suffixes().publicsuffix(example, accept_unknown=False) in (suffix, example)


@functools.cache
def public_suffixes() -> Any:
    """Load the Public Suffix List. The first call blocks."""
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()


def hub_rules(variables: Mapping[str, str]) -> tuple[Rule, ...]:
    """Return rules for a JupyterHub's API, its public address and its users' subdomains, from the Hub's variables."""
    rules = []
    for name in HUB_VARIABLES:
        with contextlib.suppress(ValueError):  # unset, or a unix socket
            url = urlsplit(variables.get(name, ""))
            rule = rule_for(parse_endpoint(url.netloc, 443 if url.scheme == "https" else 80))
            rules.append(rule)
            if name == _WITH_SUBDOMAINS and isinstance(rule.target, str):
                rules.append(Rule(f"*.{rule.target}", rule.port))
    return tuple(dict.fromkeys(rules))
