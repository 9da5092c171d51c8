"""What the steps of one round share."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ...hostfs.tree import Stamp, Tree
from ...planning import Synced
from .decide import Agreed
from .far import Far


@dataclass
class Account:
    """One for each sandbox."""

    replaced: Path
    limit: int = 0
    added: int = 0
    """What the guest's changes have added to the host's disk."""

    @property
    def room(self) -> int:
        return max(0, self.limit - self.added)


@dataclass
class Report:
    """Of one round. The keys are what happened, and the values the paths."""

    events: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unsynced: int = 0
    """Bytes that stay in the volume."""
    is_behind: bool = False
    """Whether the host failed to take some of the guest's work."""
    has_saved: bool = False


@dataclass
class Round:
    synced: Synced
    base: dict[str, Agreed]
    tree: Tree
    far: Far
    here: dict[str, Stamp]
    there: dict[str, Stamp]
    account: Account
    report: Report
    is_stale: bool = False
    """Whether the host has changed something since it was listed, so that another pass is needed."""

    def then(self, path: str) -> Agreed:
        return self.base.get(path, Agreed())

    def agree(self, path: str, agreed: Agreed) -> None:
        if agreed.here or agreed.there:
            self.base[path] = agreed
        else:
            self.base.pop(path, None)

    def failed(self, path: str, why: str) -> None:
        self.report.events[f"Could not be synced ({why})"].append(path)
