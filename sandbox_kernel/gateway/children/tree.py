"""Who is whose child, and what each family's children hold."""

from dataclasses import dataclass, field

from ...policy.spawn import ChildSize, SpawnPolicy
from ..network.network import InheritedPolicy, Network
from ..sandbox.sandbox import Sandbox


@dataclass(eq=False)
class ChildReservation:
    """A child's share of its family's budget: from before it is created until its box has gone."""

    parent: Sandbox
    name: str
    size: ChildSize
    inherited: InheritedPolicy
    is_taken: bool = False
    """Whether a sandbox has it, whose removal then frees it."""
    began: float | None = None
    """When the child's lifetime did."""


@dataclass
class FamilyBudget:
    reservations: list[ChildReservation] = field(default_factory=list)
    spawned: int = 0


class SandboxTree:
    def __init__(self, sandboxes: dict[str, Sandbox]) -> None:
        self.reservations: dict[Sandbox, ChildReservation] = {}
        """By child."""
        self._sandboxes = sandboxes
        self._budgets: dict[Sandbox, FamilyBudget] = {}
        """By each family's first sandbox."""

    def budget(self, member: Sandbox) -> FamilyBudget:
        return self._budgets.get(root_of(member)) or FamilyBudget()

    def children(self, parent: Sandbox) -> list[Sandbox]:
        """Those that are ending too."""
        return [box for box in self._sandboxes.values() if box.parent is parent]

    def find_child(self, parent: Sandbox, reference: str) -> Sandbox | None:
        """By its id or its name, with or without the parent's."""
        for child in self.children(parent):
            names = child.identity.id, child.identity.name, child.identity.name.rpartition(":")[2]
            if reference in names and not child.is_ending:
                return child
        return None

    def reserve(self, reservation: ChildReservation) -> None:
        budget = self._budgets.setdefault(root_of(reservation.parent), FamilyBudget())
        budget.reservations.append(reservation)
        budget.spawned += 1

    def give_up(self, reservation: ChildReservation) -> None:
        """After an error or a cancellation. A child that never started does not count."""
        if reservation.began is None:
            self.budget(reservation.parent).spawned -= 1
        if not reservation.is_taken:
            self._free(reservation)

    def add_child(self, child: Sandbox, reservation: ChildReservation) -> None:
        reservation.is_taken = True
        self.reservations[child] = reservation
        reservation.parent.feature(Network).children.append(child.feature(Network))

    def forget(self, sandbox: Sandbox) -> None:
        """Free the share of a sandbox that has been removed."""
        self._budgets.pop(sandbox, None)
        if reservation := self.reservations.pop(sandbox, None):
            reservation.parent.feature(Network).children.remove(sandbox.feature(Network))
            self._free(reservation)

    def children_with_extra_files(self) -> list[Sandbox]:
        """List the children that have files which their parents, under later settings, no longer have."""
        return [
            child
            for child in self.reservations
            if child.feature(Network).is_planned and not has_only_its_parents_files(child)
        ]

    def _free(self, reservation: ChildReservation) -> None:
        if reservation in (reservations := self.budget(reservation.parent).reservations):
            reservations.remove(reservation)


def ancestors(sandbox: Sandbox) -> list[Sandbox]:
    return [sandbox.parent, *ancestors(sandbox.parent)] if sandbox.parent else []


def root_of(sandbox: Sandbox) -> Sandbox:
    return [sandbox, *ancestors(sandbox)][-1]


def policy_of(member: Sandbox) -> SpawnPolicy | None:
    """As the settings now stand."""
    network = root_of(member).feature(Network)
    return network.rules.settings.profile.spawn if network.is_planned else None


def has_only_its_parents_files(child: Sandbox) -> bool:
    assert child.parent
    own, above = child.feature(Network).plan, child.parent.feature(Network).plan
    space, parents = own.workspace, above.workspace
    if space.shared and not (parents.shared and space.inode == parents.inode and parents.mode in ("rw", space.mode)):
        return False
    mounts = {share.source for share in own.settings.profile.mounts} <= {extra.source for extra in above.extra_mounts}
    return mounts and {volume.name for volume in own.volumes} <= {volume.name for volume in above.volumes}
