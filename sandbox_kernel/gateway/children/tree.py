"""Which sandbox is whose child, and how much of its budget each family uses.

A family is a sandbox that has no parent (its root) and all of its descendants. They share the root's spawn policy.
"""

import logging
from dataclasses import dataclass, field

from ...policy.spawn import ChildSize, SpawnPolicy
from ..network.network import InheritedPolicy, Network
from ..sandbox.sandbox import Sandbox

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ChildReservation:
    """A child's share of its family's budget. It is held from before the child is created until its box has gone."""

    parent: Sandbox
    name: str
    size: ChildSize
    inherited: InheritedPolicy
    began: float | None = None
    """When the child's lifetime began. None until the child has started."""


@dataclass
class FamilyBudget:
    """The reservations that a family holds now, and the number of children that it has ever spawned."""

    reservations: list[ChildReservation] = field(default_factory=list)
    spawned: int = 0


class SandboxTree:
    """The families of one gateway. `sandboxes` is the gateway's own table, by id."""

    def __init__(self, sandboxes: dict[str, Sandbox]) -> None:
        self.reservations: dict[Sandbox, ChildReservation] = {}
        """Each child's reservation."""
        self._sandboxes = sandboxes
        self._budgets: dict[Sandbox, FamilyBudget] = {}
        """Each family's budget, by its root."""

    def budget(self, member: Sandbox) -> FamilyBudget:
        return self._budgets.get(root_of(member)) or FamilyBudget()

    def children(self, parent: Sandbox) -> list[Sandbox]:
        """Return a sandbox's children, including those that are ending."""
        return [sandbox for sandbox in self._sandboxes.values() if sandbox.parent is parent]

    def find_child(self, parent: Sandbox, reference: str) -> Sandbox | None:
        """Find a live child by its id, or by its name with or without the parent's name in front."""
        for child in self.children(parent):
            names = child.identity.id, child.identity.name, child.identity.name.rpartition(":")[2]
            if reference in names and not child.is_ending:
                return child
        return None

    def reserve(self, reservation: ChildReservation) -> None:
        budget = self._budgets.setdefault(root_of(reservation.parent), FamilyBudget())
        budget.reservations.append(reservation)
        budget.spawned += 1
        log.debug("Reserved %r for the child %r", reservation.size, reservation.name)

    def cancel_reservation(self, reservation: ChildReservation) -> None:
        """Undo `reserve` after an error or a cancellation. A child that never started is not counted as spawned."""
        if reservation.began is None:
            self.budget(reservation.parent).spawned -= 1
        if reservation not in self.reservations.values():  # or else removing its sandbox frees it
            self._free(reservation)

    def add_child(self, child: Sandbox, reservation: ChildReservation) -> None:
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
        reservations = self.budget(reservation.parent).reservations
        if reservation in reservations:
            log.debug("Freed the reservation of the child %r", reservation.name)
            reservations.remove(reservation)


def ancestors(sandbox: Sandbox) -> list[Sandbox]:
    """Return a sandbox's ancestors, starting with its parent."""
    return [sandbox.parent, *ancestors(sandbox.parent)] if sandbox.parent else []


def root_of(sandbox: Sandbox) -> Sandbox:
    return [sandbox, *ancestors(sandbox)][-1]


def policy_of(member: Sandbox) -> SpawnPolicy | None:
    """Return the family's spawn policy under the current settings, or None if it may not spawn."""
    network = root_of(member).feature(Network)
    return network.rules.settings.profile.spawn if network.is_planned else None


def has_only_its_parents_files(child: Sandbox) -> bool:
    """Return whether the parent has the child's workspace, mounts and volumes too."""
    assert child.parent
    plan = child.feature(Network).plan
    parent_plan = child.parent.feature(Network).plan
    workspace = plan.workspace
    allowed = parent_plan.workspace
    is_same_folder = allowed.shared and workspace.inode == allowed.inode
    if workspace.shared and not (is_same_folder and allowed.mode in ("rw", workspace.mode)):
        return False
    mounts = {mount.source for mount in plan.settings.profile.mounts}
    volumes = {volume.name for volume in plan.volumes}
    parent_mounts = {mount.source for mount in parent_plan.extra_mounts}
    parent_volumes = {volume.name for volume in parent_plan.volumes}
    return mounts <= parent_mounts and volumes <= parent_volumes
