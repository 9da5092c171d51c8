"""Decide what to do with each path, from both sides' listings and the baselines. Nothing here does I/O.

Work is never dropped: a change wins over a deletion, and if both sides changed a file, both versions are kept.
"""

import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ...hostfs.diff import Baseline, diff_three_way
from ...hostfs.safe_dir import FileStat
from ...policy.folders import NEVER_COPIED
from ...wire.records import DRAFT_PREFIX

FOLDER = FileStat(stat.S_IFDIR, 0, 0, 0)
"""The stat of every folder, because a folder's own times and mode are not synced."""
UNREADABLE = FileStat(stat.S_IFDIR, -1, 0, 0)
"""The stat of a folder that cannot be listed."""
UNKNOWN = FileStat(stat.S_IFREG, 0, 0, 0)
"""A stat that no file has. In a baseline, it makes the next pass look at the file again."""
IGNORED_PREFIXES = (".~", DRAFT_PREFIX)
"""The names of Jupyter's backup while it saves, and of our own unfinished files."""

Listing = Mapping[str, FileStat]


@dataclass
class SyncPlan:
    """The paths for each action of a pass. Each list is sorted, so a folder comes before its content."""

    push: list[str] = field(default_factory=list)
    """The guest gets the host's version."""
    pull: list[str] = field(default_factory=list)
    """The host gets the guest's version."""
    compare: list[str] = field(default_factory=list)
    """Files with a new stat on both sides. Their content decides."""
    conflicts: list[str] = field(default_factory=list)
    """The guest's version gets another name."""
    accept: list[str] = field(default_factory=list)
    """Nothing is copied, and the present stats become the baseline."""
    revived: list[str] = field(default_factory=list)
    """Among the pushed and pulled: deleted on one side, but changed on the other."""
    undone: list[str] = field(default_factory=list)
    """Among the pushed: the guest changed a file that it may not change."""
    guest_only: list[str] = field(default_factory=list)
    """Among the accepted: the guest made something that the host does not take, such as a symlink."""


def is_ignored(name: str) -> bool:
    return name in NEVER_COPIED or name.startswith(IGNORED_PREFIXES)


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a path, nearest first. The last is "", the top."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def lies_in(path: str, folders: set[str]) -> bool:
    """Return True if `path` is one of `folders`, or is below one."""
    return bool(folders) and (path in folders or not folders.isdisjoint(parents(path)))


def plan_sync(
    host: Listing, guest: Listing, baselines: Mapping[str, Baseline], writable: bool, is_held: Callable[[str], bool]
) -> SyncPlan:
    """Plan one pass. A folder that either side cannot read is left alone, with all its content.

    `is_held` says whether the guest's changes to a path are kept from the host. Without `writable`, all of them are.
    """
    changes = diff_three_way(baselines, host, guest)
    unreadable = {path for path in ("", *changes) if UNREADABLE in (host.get(path), guest.get(path))}
    changes = {path: sides for path, sides in changes.items() if not lies_in(path, unreadable)}
    # A folder counts as changed if anything in it was added or modified, so the other side cannot delete it.
    busy_on_host = _all_parents(path for path, sides in changes.items() if sides.host and path in host)
    busy_in_guest = _all_parents(path for path, sides in changes.items() if sides.guest and path in guest)
    plan = SyncPlan()
    renamed: set[str] = set()
    for path, sides in changes.items():
        if lies_in(path, renamed):
            continue
        on_host = host.get(path)
        in_guest = guest.get(path)
        baseline = baselines.get(path, Baseline())
        host_changed = sides.host or (on_host == FOLDER and path in busy_on_host)
        guest_changed = sides.guest or (in_guest == FOLDER and path in busy_in_guest)
        if on_host == in_guest and on_host in (None, FOLDER):
            plan.accept.append(path)
        elif not writable or (is_held(path) and (on_host or baseline.host)):
            plan.push.append(path)
            if writable and sides.guest in ("modified", "deleted"):
                plan.undone.append(path)
        elif not guest_changed:
            plan.push.append(path)
        elif not (host_changed and on_host):
            if not in_guest or ((in_guest.is_file or in_guest == FOLDER) and not is_held(path)):
                plan.pull.append(path)
            else:
                plan.accept.append(path)
                plan.guest_only.append(path)
            if host_changed and in_guest and in_guest.is_file:
                plan.revived.append(path)
        elif not in_guest:
            plan.push.append(path)
            if on_host != FOLDER:
                plan.revived.append(path)
        elif on_host.is_file and in_guest.is_file:
            plan.compare.append(path)
        elif on_host.is_symlink and in_guest.is_symlink:
            plan.push.append(path)
        else:
            plan.conflicts.append(path)
            renamed.add(path)
    return plan


def conflict_name(path: str, when: str) -> str:
    """Return the path for the guest's version of a file. It keeps the extension, so the same program opens it."""
    folder, slash, name = path.rpartition("/")
    stem, dot, extension = name.rpartition(".")
    if not stem or len(extension) > 10:
        return f"{folder}{slash}{name[:45]}.conflict-{when}"
    return f"{folder}{slash}{stem[:45]}.conflict-{when}{dot}{extension}"


def _all_parents(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in parents(path)}
