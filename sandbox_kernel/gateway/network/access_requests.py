"""The guest's requests for network access, and the connections that wait for an answer."""

import asyncio
import logging
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from ...aio import wait_at_most
from ...errors import SandboxError
from ...policy.hosts import Endpoint
from ...policy.rules import Rule, RuleEntry
from ...text import quoted

log = logging.getLogger(__name__)

MAX_WAITING = 20
LIFETIME = 3600
"""Seconds after which a request, or an unused grant for one connection, expires."""


def is_covered(entry: RuleEntry, refused: Container[RuleEntry]) -> bool:
    """Return True if an allowing rule is one of the refused rules, or names one port of a refused host."""
    return entry in refused or (isinstance(entry, Rule) and Rule(entry.target) in refused)


@dataclass
class AccessRequest:
    reason: str
    expires: float
    held: int = 0
    """How many connections wait for the answer."""
    is_granted_once: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class AccessRequests:
    """One sandbox's waiting requests, its grants for a single connection, and the rules that were rejected."""

    def __init__(self) -> None:
        self._waiting: dict[RuleEntry, AccessRequest] = {}
        self._single_grants: dict[Rule, float] = {}
        self._rejected: set[RuleEntry] = set()

    @property
    def waiting(self) -> dict[RuleEntry, AccessRequest]:
        self._waiting = {entry: r for entry, r in self._waiting.items() if r.held or r.expires > time.time()}
        return self._waiting

    @property
    def single_grants(self) -> list[Rule]:
        """The rules that are each granted for one connection."""
        return [rule for rule, expires in self._single_grants.items() if expires > time.time()]

    def is_rejected(self, entry: RuleEntry) -> bool:
        return is_covered(entry, self._rejected)

    def add(self, entry: RuleEntry, reason: str) -> AccessRequest:
        """Add a request. An existing one is left as it is, so that it cannot change while the user reads it."""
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
        """Wait for the answer. Return True if it was granted once. A lasting grant shows in the policy instead."""
        request.held += 1
        try:
            await wait_at_most(seconds, request.answered.wait())
        finally:
            request.held -= 1
        return request.is_granted_once

    def grant_once(self, rule: Rule) -> None:
        """Allow the connections that wait for this rule, or else the next one."""
        request = self.find(rule)
        request.is_granted_once = True
        if not request.held:
            self._single_grants[rule] = time.time() + LIFETIME
        self._waiting.pop(rule).answered.set()

    def reject(self, entry: RuleEntry) -> None:
        """Reject a rule for good, and release any connections that wait for it."""
        if request := self._waiting.pop(entry, None):
            request.answered.set()
        self._rejected.add(entry)

    def use_single_grant(self, endpoint: Endpoint) -> bool:
        """Use up a single grant that allows this endpoint. Return True if there was one."""
        rule = next((rule for rule in self.single_grants if rule.allows(endpoint)), None)
        return rule is not None and bool(self._single_grants.pop(rule))

    def drop_decided(self, is_decided: Callable[[RuleEntry], bool]) -> None:
        """Drop the requests and single grants that the rules now allow or forbid."""
        for entry in list(filter(is_decided, self._waiting)):
            log.debug("The rules now decide the request for %r", str(entry))
            self._waiting.pop(entry).answered.set()
        self._single_grants = {rule: expires for rule, expires in self._single_grants.items() if not is_decided(rule)}
