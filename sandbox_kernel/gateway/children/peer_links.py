"""Peer links, which let one sandbox connect to a port of another. They join sandboxes, so they outlast their boxes.

A link is made by the user, or comes from the `ports` of a family's spawn policy. A child never has a link to another
family that its parent lacks.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass
from itertools import permutations, product
from typing import Literal

from ...errors import SandboxError
from ...policy import hosts
from ...policy.hosts import Endpoint
from ...text import quoted
from ..network.ingress import Ingress
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import tree

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeerLink:
    """Permission for `source` to connect to one port of `target`. It does not allow the other direction."""

    source: Sandbox
    target: Sandbox
    port: int

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(host_of(self.target), self.port)

    @property
    def locked_end(self) -> Sandbox | None:
        """An end that is locked, if any. Both ends count, since a reply carries data just as a request does."""
        return next((end for end in (self.source, self.target) if end.feature(Network).rule_overrides.locked), None)


def host_of(sandbox: Sandbox) -> str:
    """Return the host name by which linked sandboxes reach this one."""
    return hosts.peer_host_name(sandbox.identity.name, sandbox.identity.id)


class PeerLinks:
    """All the peer links of one gateway. `sandboxes` is the gateway's own table, by id."""

    def __init__(self, sandboxes: dict[str, Sandbox]) -> None:
        self._sandboxes = sandboxes
        self._user_links: list[PeerLink] = []

    def all(self) -> dict[PeerLink, Literal["user", "family"]]:
        """Return every link, with its origin."""
        families: defaultdict[Sandbox, list[Sandbox]] = defaultdict(list)
        for sandbox in self._live():
            families[tree.root_of(sandbox)].append(sandbox)
        user_targets = {(link.source, link.endpoint.host): link.target for link in self._user_links}
        found: dict[PeerLink, Literal["user", "family"]] = {}
        for root, members in families.items():
            policy = tree.policy_of(root)
            if not (policy and policy.ports):
                continue
            for port, (source, target) in product(policy.ports, permutations(members, 2)):
                link = PeerLink(source, target, port)
                is_name_free = user_targets.get((source, link.endpoint.host), target) is target
                # A locked link is not even listed, since a locked sandbox could leak data in its children's names.
                if is_name_free and not link.locked_end:
                    found[link] = "family"
        return found | dict.fromkeys(self._user_links, "user")

    def add(self, link: PeerLink) -> None:
        """Add a link for the user. Raise SandboxError if it is not allowed."""
        source = link.source.identity.name
        target = link.target.identity.name
        if link.source is link.target:
            raise SandboxError("bad_request", "A sandbox needs no link to itself.", "Connect to localhost there.")
        if link.target.feature(Network).ingress.is_egress_port(link.port):
            message = f"Port {link.port} is how {target} reaches its own network."
            raise SandboxError("bad_request", message, "Have the server listen on another port.")
        if locked := link.locked_end:
            message = f"{locked.identity.name} is locked, so it cannot be linked."
            raise SandboxError("locked", message, "A lock cannot be undone. Create a new sandbox.")
        if needed := self._missing_parent_link(link):
            command = (
                f"jupyter sandbox net link {needed.source.identity.name} {needed.target.identity.name} {link.port}"
            )
            message = "A child may have only those links to other families that its parent has."
            raise SandboxError("above_parent", message, f"Run `{command}` first.")
        others = [other for other in self.all() if other.source is link.source and other != link]
        same_host = [other for other in others if other.endpoint.host == link.endpoint.host]
        if any(other.target is not link.target for other in same_host):
            message = f"{source} reaches another sandbox as {quoted(str(link.endpoint.host))} already."
            raise SandboxError("name_taken", message, "Unlink that one, or give this one another name.")
        if len(same_host) >= hosts.MAX_PEER_PORTS:
            message = f"One sandbox may reach {hosts.MAX_PEER_PORTS} ports of another."
            raise SandboxError("too_large", message, "Unlink some of them first.")
        if link not in self._user_links:
            log.debug("Linked %r to port %d of %r", source, link.port, target)
            self._user_links.append(link)
        self.enforce()

    def remove(self, source: Sandbox, target: Sandbox, port: int | None) -> tuple[list[PeerLink], int]:
        """Remove the user's link to a port, or to all ports. Return them, and how many connections were closed."""
        removed = [
            link
            for link in self._user_links
            if (link.source, link.target) == (source, target) and port in (None, link.port)
        ]
        self._user_links = [link for link in self._user_links if link not in removed]
        return removed, self.enforce()

    def enforce(self) -> int:
        """Drop the links that are no longer valid, and give each sandbox its own. Return how many connections closed.

        Call this after any change to a sandbox's rules, and when a sandbox ends.
        """
        live = set(self._live())
        self._user_links = [link for link in self._user_links if {link.source, link.target} <= live]
        # A child loses a link when its parent does, and so on down the family.
        while orphaned := [link for link in self._user_links if self._missing_parent_link(link)]:
            log.debug("Dropping %d links of children, because their parents no longer have them", len(orphaned))
            self._user_links = [link for link in self._user_links if link not in orphaned]
        peers: dict[Sandbox, dict[Endpoint, Ingress]] = {sandbox: {} for sandbox in self._sandboxes.values()}
        for link in self.all():
            if not link.locked_end:
                peers[link.source][link.endpoint] = link.target.feature(Network).ingress
        return sum(sandbox.feature(Network).set_peers(own) for sandbox, own in peers.items())

    def _missing_parent_link(self, link: PeerLink) -> PeerLink | None:
        """Return a link that a parent must have before its child may have this one, if any is missing."""
        if tree.root_of(link.source) is tree.root_of(link.target):
            return None
        needed = [PeerLink(parent, link.target, link.port) for parent in tree.ancestors(link.source)[:1]]
        needed += [PeerLink(link.source, parent, link.port) for parent in tree.ancestors(link.target)[:1]]
        return next((each for each in needed if each not in self._user_links), None)

    def _live(self) -> list[Sandbox]:
        return [
            sandbox
            for sandbox in self._sandboxes.values()
            if sandbox.feature(Network).is_planned and not sandbox.is_ending
        ]
