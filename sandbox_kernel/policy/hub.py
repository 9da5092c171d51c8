"""Where a JupyterHub is, by the variables that it gives its servers and services."""

import contextlib
from collections.abc import Mapping
from urllib.parse import urlsplit

from .hosts import parse_endpoint
from .rules import Rule, rule_for

_WITH_SUBDOMAINS = "JUPYTERHUB_HOST"
VARIABLES = ("JUPYTERHUB_API_URL", "JUPYTERHUB_PUBLIC_HUB_URL", "JUPYTERHUB_PUBLIC_URL", _WITH_SUBDOMAINS)


def hub_rules(variables: Mapping[str, str]) -> tuple[Rule, ...]:
    """Its API, its public address and, where users have domains of their own, those."""
    found = []
    for name in VARIABLES:
        with contextlib.suppress(ValueError):  # unset, or a unix socket
            url = urlsplit(variables.get(name, ""))
            found.append(rule := rule_for(parse_endpoint(url.netloc, 443 if url.scheme == "https" else 80)))
            if name == _WITH_SUBDOMAINS and isinstance(rule.target, str):
                found.append(Rule(f"*.{rule.target}", rule.port))
    return tuple(dict.fromkeys(found))
