"""A sandbox's network policy, with its presets read from this host."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from ...api.messages import Caller
from ...egress import presets, trust
from ...errors import SandboxError
from ...policy.hosts import Endpoint, parse_endpoint
from ...policy.network import NetworkPolicy
from ...policy.rules import Rule
from ...policy.settings import Entries, Settings


@dataclass(frozen=True)
class NetworkPlan:
    policy: NetworkPolicy
    env: dict[str, str]
    certificates: str
    tunnels: list[tuple[int, str]]
    """Mirrors on the host's loopback, which the guest finds at the same port on its own."""
    notes: list[str]


def plan_network(settings: Settings, caller: Caller, prefix: str, trusted: Callable[[str], bool]) -> NetworkPlan:
    profile = settings.profile
    pip = presets.Preset()
    if "@pip" in (*profile.allow_net, *profile.deny_net) or any("@pip" in rules for rules in settings.net_ceilings):
        pip = presets.read("@pip", presets.Surroundings(caller.home, prefix, caller.variables, trusted))

    def expand(entries: Entries) -> tuple[Rule, ...]:
        return tuple(rule for entry in entries for rule in (pip.rules if isinstance(entry, str) else [entry]))

    policy = NetworkPolicy(
        expand(profile.allow_net),
        expand(profile.deny_net),
        tuple(map(expand, settings.net_ceilings)),
        settings.routes,
    )
    mirrors = [parse_endpoint(str(rule)) for rule in policy.allow if rule.mirror]
    tunnels = {mirror.port: str(mirror) for mirror in mirrors if _is_loopback(mirror)}
    ca_files = [*(caller.variables.get(name, "") for name in trust.VARIABLES), *pip.ca_files]
    ca_files = [_expand_home(path, caller) for path in ca_files if path]
    if settings.ca_file:
        ca_files.append(_expand_home(settings.ca_file, caller))
        if not os.path.isabs(ca_files[-1]) or not trust.certificates(ca_files[-1]):
            raise SandboxError(
                "bad_settings",
                f"network.ca_file names {ca_files[-1]}, where there is no certificate to read.",
                "Give the full path of a PEM file.",
            )
    return NetworkPlan(policy, pip.env, trust.bundle(ca_files), list(tunnels.items()), pip.notes)


def _is_loopback(endpoint: Endpoint) -> bool:
    return str(endpoint.host) in ("localhost", "127.0.0.1")


def _expand_home(path: str, caller: Caller) -> str:
    return caller.home + path[1:] if path.startswith("~/") else path
