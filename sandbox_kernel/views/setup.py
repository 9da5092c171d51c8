"""Replies of the operations for setting a sandbox up: packages and Git."""

from __future__ import annotations

from typing import Any

from ..text import printable
from .commands import result
from .shapes import View, joined


def repository(found: dict[str, Any]) -> str:
    commit = f"at {found['commit'][:12]}" if found["commit"] else "with no commits"
    state = printable(f"{found['path']} is on {found['branch'] or 'no branch'}, {commit}.")
    notices = (f"[sandbox] {notice}" for notice in found["notices"])
    return joined(found["output"].rstrip(), *notices, state)


VIEWS: dict[str, View] = {
    "install": result,
    **dict.fromkeys(("git-clone", "git-checkout", "git-pull", "git-commit", "git-push"), repository),
}
