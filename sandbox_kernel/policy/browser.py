"""The allowlist as a browser's content security policy, which has no way to say "except"."""

from .hosts import Endpoint
from .network import NetworkPolicy
from .rules import Rule

PAGE_RIGHTS = "allow-scripts allow-forms allow-modals allow-downloads allow-pointer-lock"
"""What a preview's sandbox allows. Not pop-ups or leaving its frame, which would get round the allowlist."""


def content_sources(policy: NetworkPolicy) -> list[str]:
    """Only rules that hold in full, and only HTTPS: a browser cannot vet addresses, but it checks certificates."""
    sources = []
    for rule in () if policy.locked else policy.allow:
        if isinstance(rule.target, str) and not (rule.mirror or rule.preset) and rule.port != 80:
            port = rule.port or 443
            denied = any(_overlap(rule.target, port, deny) for deny in (*policy.deny, *policy.withdrawn))
            permitted = all(any(_includes(limit, rule.target, port) for limit in rules) for rules in policy.ceilings)
            if permitted and not denied and Endpoint(rule.target, port) not in policy.routes:
                sources.append(f"https://{rule.target}:{port}")
    return list(dict.fromkeys(sources))


def _includes(rule: Rule, target: str, port: int) -> bool:
    """A wildcard is included where a name that is spelled like it would be. A browser cannot be held to downloads."""
    return not rule.preset and rule.allows(Endpoint(target, port))


def _overlap(target: str, port: int, deny: Rule) -> bool:
    if not isinstance(deny.target, str):
        return target == "*"
    return deny.port in (None, port) and (
        deny.denies(Endpoint(target, port)) or _includes(Rule(target, port), deny.target, port)
    )
