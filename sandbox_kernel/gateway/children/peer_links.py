"""Which sandbox may reach which. A tie is between sandboxes, so it outlasts their boxes.

To the user it is a link, as in `net link`. In the gateway a `Link` is the stream to a box.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

from ...errors import SandboxError
from ...policy import hosts as links
from ...policy.hosts import Endpoint
from ...text import quoted
from ..network.ingress import Ingress
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import tree


@dataclass(frozen=True)
class PeerLink:
    """One way: `source` may connect to that port of `target`."""

    source: Sandbox
    target: Sandbox
    port: int

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(host_of(self.target), self.port)

    @property
    def is_locked(self) -> bool:
        """At either end, since a reply carries data as well as a request does."""
        return self.source.feature(Network).rule_overrides.locked or self.target.feature(Network).rule_overrides.locked


def host_of(sandbox: Sandbox) -> str:
    return links.peer_host_name(sandbox.identity.name, sandbox.identity.id)


class PeerLinks:
    def __init__(self, sandboxes: dict[str, Sandbox]) -> None:
        self._sandboxes = sandboxes
        self._made: list[PeerLink] = []
        """By the user."""

    def all(self) -> dict[PeerLink, Literal["user", "family"]]:
        members: defaultdict[Sandbox, list[Sandbox]] = defaultdict(list)
        for sandbox in self._live():
            members[tree.root_of(sandbox)].append(sandbox)
        found: dict[PeerLink, Literal["user", "family"]] = {}
        for root, sandboxes in members.items():
            for port in policy.ports if (policy := tree.policy_of(root)) else ():
                ties = (PeerLink(source, target, port) for source, target in permutations(sandboxes, 2))
                # Not even listed, since a locked sandbox chooses its children's names.
                found |= {tie: "family" for tie in ties if not tie.is_locked}
        taken = {(tie.source, tie.endpoint.host): tie.target for tie in self._made}
        found = {
            tie: by for tie, by in found.items() if taken.get((tie.source, tie.endpoint.host), tie.target) is tie.target
        }
        return found | dict.fromkeys(self._made, "user")

    def add(self, tie: PeerLink) -> None:
        source, target = tie.source.identity.name, tie.target.identity.name
        if tie.source is tie.target:
            raise SandboxError("bad_request", "A sandbox needs no link to itself.", "Connect to localhost there.")
        if tie.target.feature(Network).ingress.is_egress_port(tie.port):
            message = f"Port {tie.port} is how {target} reaches its own network."
            raise SandboxError("bad_request", message, "Have the server listen on another.")
        if tie.is_locked:
            locked = source if tie.source.feature(Network).rule_overrides.locked else target
            message = f"{locked} is locked, so it takes no link."
            raise SandboxError("locked", message, "Only a new sandbox has a network.")
        if needed := self._lacking(tie):
            command = f"jupyter sandbox net link {needed.source.identity.name} {needed.target.identity.name} {tie.port}"
            message = "A child may have only those links to other families that its parent has."
            raise SandboxError("above_parent", message, f"Run `{command}` first.")
        others = [other for other in self.all() if other.source is tie.source and other != tie]
        same_host = [other for other in others if other.endpoint.host == tie.endpoint.host]
        if any(other.target is not tie.target for other in same_host):
            message = f"{source} reaches another sandbox as {quoted(str(tie.endpoint.host))} already."
            raise SandboxError("name_taken", message, "Unlink that one, or give this one another name.")
        if len(same_host) >= links.MAX_PEER_PORTS:
            message = f"One sandbox may reach {links.MAX_PEER_PORTS} ports of another."
            raise SandboxError("too_large", message, "Unlink some.")
        if tie not in self._made:
            self._made.append(tie)
        self.enforce()

    def remove(self, source: Sandbox, target: Sandbox, port: int | None) -> tuple[list[PeerLink], int]:
        """With no port, all. Returns those that there were, and how many connections that closed."""
        gone = [tie for tie in self._made if (tie.source, tie.target) == (source, target) and port in (None, tie.port)]
        self._made = [tie for tie in self._made if tie not in gone]
        return gone, self.enforce()

    def enforce(self) -> int:
        """Call it after any change to a sandbox's rules, and when one ends. Returns how many connections it closed."""
        live, count = set(self._live()), None
        self._made = [tie for tie in self._made if {tie.source, tie.target} <= live]
        while count != len(self._made):  # a child's goes with its parent's
            count, self._made = len(self._made), [tie for tie in self._made if not self._lacking(tie)]
        peers: dict[Sandbox, dict[Endpoint, Ingress]] = {sandbox: {} for sandbox in self._sandboxes.values()}
        for tie in self.all():
            if not tie.is_locked:
                peers[tie.source][tie.endpoint] = tie.target.feature(Network).ingress
        return sum(sandbox.feature(Network).set_peers(own) for sandbox, own in peers.items())

    def _lacking(self, tie: PeerLink) -> PeerLink | None:
        """A parent's link, without which this one would give a child more than the parent has."""
        if tree.root_of(tie.source) is tree.root_of(tie.target):
            return None
        needed = [PeerLink(parent, tie.target, tie.port) for parent in tree.ancestors(tie.source)[:1]]
        needed += [PeerLink(tie.source, parent, tie.port) for parent in tree.ancestors(tie.target)[:1]]
        return next((each for each in needed if each not in self._made), None)

    def _live(self) -> list[Sandbox]:
        return [box for box in self._sandboxes.values() if box.feature(Network).is_planned and not box.is_ending]
