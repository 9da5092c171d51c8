"""One preview."""

import asyncio
import secrets
import time

from ...policy.access import Principal
from ...policy.browser import content_sources
from ...policy.previews import PreviewSettings, new_key
from ..sandbox import Sandbox


class Entry:
    def __init__(self, sandbox: Sandbox, port: int, public: bool, by: Principal) -> None:
        self.sandbox, self.port, self.public, self.by = sandbox, port, public, by
        self.id = f"{sandbox.identity.id}-{secrets.token_hex(8)}"
        self.key = new_key(sandbox.identity.gateway)
        self.created = time.time()
        self.expires: float | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.sources = content_sources(sandbox.network.gate.policy)
        self.was_locked = sandbox.network.gate.policy.locked
        self.cookies: dict[bytes, None] = {}
        """Each NAME=VALUE that the app has set, for any visitor, oldest first."""
        self.visits: set[asyncio.Task[None]] = set()
        self.trouble: str | None = None
        """What the app has tried, and path mode cannot serve."""

    @property
    def settings(self) -> PreviewSettings:
        return self.sandbox.network.rules.settings.preview

    def cut(self) -> int:
        """Returns how many connections it had."""
        return sum(visit.cancel() for visit in self.visits)
