"""`%sandbox net` and `%sandbox secrets`. It is delivered to the guest with the agent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import net_views
from .errors import SandboxError, suggest
from .text import quoted

Send = Callable[[str, dict[str, Any]], Any]

_NET = ("status", "log", "request", "revoke", "lock", "allow", "deny", "grant", "reject", "suggest")


def net(send: Send, words: Sequence[str]) -> str:
    verb, *rest = words or ["status"]
    verb = "status" if verb == "requests" else verb
    if verb not in _NET:
        raise SandboxError("bad_request", f"%sandbox net has no command {quoted(verb)}.", suggest(verb, _NET))
    if verb in ("status", "log", "lock", "suggest"):
        if rest:
            raise SandboxError("bad_request", f"%sandbox net {verb} takes no arguments.", "Run it by itself.")
        show = {"status": net_views.status, "log": net_views.log, "lock": net_views.changed}.get(verb)
        reply = send(f"net-{verb}", {})
        return show(reply) if show else str(reply["toml"])
    if not rest or (rest[1:] and verb in ("grant", "reject")):
        raise SandboxError("bad_request", f"%sandbox net {verb} needs a rule.", f"Try: %sandbox net {verb} example.org")
    if verb != "request" and any(word.startswith("-") for word in rest):
        hint = f"See `%sandbox help`. `jupyter sandbox net {verb}`, in a terminal, has options."
        raise SandboxError("bad_request", f"%sandbox net {verb} takes only rules.", hint)
    if verb == "request":
        return "\n".join(send("net-request", {"rule": rest[0], "reason": " ".join(rest[1:])})["notes"])
    return net_views.changed(send(f"net-{verb}", {"rule": rest[0]} if verb in ("grant", "reject") else {"rules": rest}))


def secrets(send: Send, words: Sequence[str]) -> str:
    if list(words) not in ([], ["list"]):
        raise SandboxError(
            "bad_request",
            "%sandbox secrets can only list them: a value that is typed in a cell stays in the notebook.",
            "Run `jupyter sandbox secrets set` or `unset` in a terminal.",
        )
    return net_views.secrets(send("secrets-list", {}))
