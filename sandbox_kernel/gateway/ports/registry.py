"""A gateway's previews, and keeping them within what their sandboxes may do."""

import asyncio
import time
from functools import partial
from pathlib import Path

from ...errors import SandboxError
from ...policy.access import Principal, Role
from ...policy.browser import content_sources
from ...policy.previews import new_key
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from .listeners import PreviewListeners
from .preview import ActivePreview
from .proxy import serve

MAX_PREVIEWS = 32
"""For each sandbox."""


def refusal_for_code(sandbox: Sandbox) -> SandboxError | None:
    """A page has ways out that no policy covers, so where frames are ruled out only the user may ask for one."""
    if sandbox.feature(Network).gate.policy.locked:
        why = "its network is locked"
    elif sandbox.settings.profile.outputs == "strict":
        why = 'its profile has outputs = "strict"'
    else:
        return None
    hint = f"Run `jupyter sandbox preview {sandbox.identity.name} PORT` in a terminal, or use Jupyter's Sandbox panel."
    return SandboxError("forbidden", f"Only the user may open a preview of this sandbox, because {why}.", hint)


class PreviewRegistry:
    def __init__(self, folder: Path) -> None:
        self._by_key: dict[str, ActivePreview] = {}
        self.doors = PreviewListeners(folder, partial(serve, self._by_key))

    def of(self, sandbox: Sandbox) -> list[ActivePreview]:
        return sorted((e for e in self._by_key.values() if e.sandbox is sandbox), key=lambda e: (e.port, e.public))

    def open(self, sandbox: Sandbox, port: int, public: bool, by: Principal, seconds: float | None) -> ActivePreview:
        """Asking again gives the same one. Only the user, or whoever opened it, changes its lifetime by that."""
        own = self.of(sandbox)
        entry = next((entry for entry in own if (entry.port, entry.public) == (port, public)), None)
        if entry is None:
            if len(own) >= MAX_PREVIEWS:
                raise SandboxError("too_many", f"A sandbox may have {MAX_PREVIEWS} previews.", "Unpreview one first.")
            self.doors.open_for_jupyter()
            entry = ActivePreview(sandbox, port, public, by)
            self._by_key[entry.key] = entry
            sandbox.record("previewed", by=by.label, port=port, public=public, removed=False)
        if by.role is Role.USER:
            entry.by = by
        if seconds and by == entry.by:
            if entry.timer:
                entry.timer.cancel()
            entry.expires = time.time() + seconds
            entry.timer = asyncio.get_running_loop().call_later(seconds, self.end, entry)
        return entry

    def end(self, entry: ActivePreview, by: Principal | None = None) -> int:
        """Returns how many connections it cut."""
        del self._by_key[entry.key]
        if entry.timer:
            entry.timer.cancel()
        if not self._by_key:
            self.doors.close()
        entry.sandbox.record("previewed", by=by and by.label, port=entry.port, public=entry.public, removed=True)
        return entry.cut()

    def enforce(self) -> None:
        """A page that is open keeps the policy that it came with, so what narrows that must part it from its server."""
        for entry in list(self._by_key.values()):
            policy, is_users = entry.sandbox.feature(Network).gate.policy, entry.by.role is Role.USER
            if policy.locked > entry.was_locked or (not is_users and refusal_for_code(entry.sandbox)):
                self.end(entry)
                continue
            earlier, entry.sources = entry.sources, content_sources(policy)
            if not set(earlier) <= set(entry.sources):
                entry.cut()
                if not is_users:  # the user may have passed theirs on
                    del self._by_key[entry.key]
                    entry.key = new_key(entry.sandbox.identity.gateway)
                    self._by_key[entry.key] = entry
