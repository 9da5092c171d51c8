"""Who is whose child, and what each family's children hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ...policy.access import Target
from ...policy.spawn import ChildSize, SpawnPolicy
from ..network.network import InheritedPolicy
from ..sandbox.sandbox import Sandbox


@dataclass(eq=False)
class ChildReservation:
    """A child's share of its family's budget: from before it is created until its box has gone."""

    parent: Sandbox
    name: str
    size: ChildSize
    heritage: InheritedPolicy
    is_taken: bool = False
    """Whether a sandbox has it, whose removal then frees it."""
    began: float | None = None
    """When the child's lifetime did."""


class Child(Sandbox):
    seat: ChildReservation

    @property
    def target(self) -> Target:
        """Whoever may use the parent may use the child, and nobody else."""
        return replace(self.seat.parent.target, sandbox=self.identity.id, parent=self.seat.parent.identity.id)


@dataclass
class FamilyBudget:
    seats: list[ChildReservation] = field(default_factory=list)
    spawned: int = 0


class SandboxTree:
    def __init__(self, sandboxes: dict[str, Sandbox]) -> None:
        self._sandboxes = sandboxes
        self._budgets: dict[Sandbox, FamilyBudget] = {}
        """By each family's first sandbox."""

    def budget(self, member: Sandbox) -> FamilyBudget:
        return self._budgets.get(root_of(member)) or FamilyBudget()

    def children(self, parent: Sandbox) -> list[Child]:
        """Those that are ending too."""
        return [box for box in self._sandboxes.values() if isinstance(box, Child) and box.seat.parent is parent]

    def find_child(self, parent: Sandbox, reference: str) -> Child | None:
        """By its id or its name, with or without the parent's."""
        for child in self.children(parent):
            names = child.identity.id, child.identity.name, child.identity.name.rpartition(":")[2]
            if reference in names and child.state != "destroyed":
                return child
        return None

    def reserve(self, seat: ChildReservation) -> None:
        budget = self._budgets.setdefault(root_of(seat.parent), FamilyBudget())
        budget.seats.append(seat)
        budget.spawned += 1

    def give_up(self, seat: ChildReservation) -> None:
        """After an error or a cancellation. A child that never started does not count."""
        if seat.began is None:
            self.budget(seat.parent).spawned -= 1
        if not seat.is_taken:
            self._free(seat)

    def settle(self, child: Child, seat: ChildReservation) -> None:
        child.seat, seat.is_taken = seat, True
        child.shared_with, child.network.heritage = seat.parent.shared_with, seat.heritage
        seat.parent.network.heirs.append(child.network)

    def forget(self, sandbox: Sandbox) -> None:
        """Once it has been removed."""
        self._budgets.pop(sandbox, None)
        if isinstance(sandbox, Child):
            sandbox.seat.parent.network.heirs.remove(sandbox.network)
            self._free(sandbox.seat)

    def outgrown(self) -> Iterator[Child]:
        """Those that have files which their parents, under later settings, no longer have."""
        for child in self._sandboxes.values():
            if isinstance(child, Child) and child.network.is_planned and not has_only_its_parents_files(child):
                yield child

    def _free(self, seat: ChildReservation) -> None:
        if seat in (seats := self.budget(seat.parent).seats):
            seats.remove(seat)


def parent_of(sandbox: Sandbox) -> Sandbox | None:
    return sandbox.seat.parent if isinstance(sandbox, Child) else None


def ancestors(sandbox: Sandbox) -> list[Sandbox]:
    parent = parent_of(sandbox)
    return [parent, *ancestors(parent)] if parent else []


def root_of(sandbox: Sandbox) -> Sandbox:
    return [sandbox, *ancestors(sandbox)][-1]


def policy_of(member: Sandbox) -> SpawnPolicy | None:
    """As the settings now stand."""
    network = root_of(member).network
    return network.rules.settings.profile.spawn if network.is_planned else None


def has_only_its_parents_files(child: Child) -> bool:
    own, above = child.network.plan, child.seat.parent.network.plan
    space, parents = own.workspace, above.workspace
    if space.shared and not (parents.shared and space.inode == parents.inode and parents.mode in ("rw", space.mode)):
        return False
    mounts = {share.source for share in own.settings.profile.mounts} <= {extra.source for extra in above.extra_mounts}
    return mounts and {volume.name for volume in own.volumes} <= {volume.name for volume in above.volumes}
