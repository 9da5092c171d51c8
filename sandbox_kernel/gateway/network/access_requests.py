"""What the guest has asked for, and the connections that wait for the answer."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import SandboxError
from ...policy.hosts import Endpoint
from ...policy.rules import Rule, RuleEntry
from ...text import quoted

MAX_WAITING = 20
LIFETIME = 3600
"""Of a request, and of a grant for one connection that has not been used."""


@dataclass
class AccessRequest:
    reason: str
    expires: float
    held: int = 0
    is_granted_once: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class AccessRequests:
    def __init__(self) -> None:
        self._waiting: dict[RuleEntry, AccessRequest] = {}
        self._tickets: dict[Rule, float] = {}
        self._rejected: set[RuleEntry] = set()

    @property
    def waiting(self) -> dict[RuleEntry, AccessRequest]:
        self._waiting = {entry: r for entry, r in self._waiting.items() if r.held or r.expires > time.time()}
        return self._waiting

    @property
    def single_grants(self) -> list[Rule]:
        """Each is good for one connection."""
        return [rule for rule, expires in self._tickets.items() if expires > time.time()]

    def is_rejected(self, entry: RuleEntry) -> bool:
        return entry in self._rejected or (isinstance(entry, Rule) and Rule(entry.target) in self._rejected)

    def add(self, entry: RuleEntry, reason: str) -> AccessRequest:
        """One that is there already is left as it is, so that it cannot change under the user's eyes."""
        if self.is_rejected(entry):
            raise SandboxError(
                "rejected", f"The request for {entry} was turned down.", "Only the user can allow it now."
            )
        if entry not in self.waiting and len(self._waiting) >= MAX_WAITING:
            raise SandboxError("too_large", f"{MAX_WAITING} requests are waiting already.", "Have them answered first.")
        return self._waiting.setdefault(entry, AccessRequest(reason, time.time() + LIFETIME))

    def find(self, entry: RuleEntry) -> AccessRequest:
        if entry not in self.waiting:
            raise SandboxError(
                "no_request",
                f"No request for {quoted(str(entry))} is waiting. It may have been answered, or have expired.",
                "`jupyter sandbox net requests` lists them, and `jupyter sandbox net allow` needs none.",
            )
        return self._waiting[entry]

    async def hold(self, request: AccessRequest, seconds: float) -> bool:
        """Whether it was granted once. A lasting grant shows in the policy instead."""
        request.held += 1
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(request.answered.wait(), seconds)
        finally:
            request.held -= 1
        return request.is_granted_once

    def grant_once(self, rule: Rule) -> None:
        """For the connections that are held, or else for the next one."""
        request = self.find(rule)
        request.is_granted_once = True
        if not request.held:
            self._tickets[rule] = time.time() + LIFETIME
        self._waiting.pop(rule).answered.set()

    def reject(self, entry: RuleEntry) -> None:
        """Turn a rule down for good, and let go of any connections that wait for it."""
        if request := self._waiting.pop(entry, None):
            request.answered.set()
        self._rejected.add(entry)

    def use_single_grant(self, endpoint: Endpoint) -> bool:
        rule = next((rule for rule in self.single_grants if rule.allows(endpoint)), None)
        return rule is not None and bool(self._tickets.pop(rule))

    def drop_decided(self, is_decided: Callable[[RuleEntry], bool]) -> None:
        """Drop those that the rules now answer, one way or the other."""
        for entry in list(filter(is_decided, self._waiting)):
            self._waiting.pop(entry).answered.set()
        self._tickets = {rule: expires for rule, expires in self._tickets.items() if not is_decided(rule)}
