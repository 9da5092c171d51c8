"""Drafting a profile from the log."""

import json
from collections.abc import Sequence

from ...api.network import LogEntry, Suggestion
from ...policy.hosts import is_peer_link, parse_endpoint
from ...policy.network import GRANTABLE, entry_for
from .journal import OTHERS


def suggest_rules(entries: Sequence[LogEntry]) -> Suggestion:
    """What was refused is listed but left off: the code chose those names."""
    named = [entry for entry in entries if entry.host != OTHERS and not entry.host.startswith("-")]
    used = [entry for entry in named if entry.decision == "allowed" and entry.count and not is_peer_link(entry.host)]
    allowed = sorted({entry.reason if entry.reason.startswith("@") else _rule(entry) for entry in used})
    refused = (entry for entry in named if entry.decision == "blocked" and entry.reason in GRANTABLE)
    blocked = sorted(set(map(_rule, refused)) - set(allowed))
    lines = ["[profiles.suggested]", "allow_net = [", *(f"  {json.dumps(rule)}," for rule in allowed)]
    if blocked:
        lines += [
            "  # These were blocked. Take the # off the ones that you trust.",
            *(f"  # {json.dumps(rule)}," for rule in blocked),
        ]
    lines.append("]")
    for name in sorted({name for entry in named for name in entry.secrets if name.isidentifier()}):
        hosts = sorted({_rule(entry) for entry in named if name in entry.secrets})
        lines += ["", f"[profiles.suggested.secrets.{name}]", f'from_env = "{name}"', f"hosts = {json.dumps(hosts)}"]
    return Suggestion(allowed, blocked, "\n".join(lines))


def _rule(entry: LogEntry) -> str:
    return str(entry_for(parse_endpoint(entry.host, entry.port or 443)))
