"""What to do about each path, from how both sides are and how they were when they last agreed. No I/O.

`here` is the host and `there` the guest. Work is never dropped: a change outranks a deletion, and of two changes
both are kept.
"""

import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...hostfs.safe_dir import FileStat
from ...policy.folders import NEVER_COPIED
from ...wire.records import DRAFT_PREFIX

FOLDER = FileStat(stat.S_IFDIR, 0, 0, 0)
"""A folder's own times and mode are not synced."""
UNREADABLE = FileStat(stat.S_IFDIR, -1, 0, 0)
UNKNOWN = FileStat(stat.S_IFREG, 0, 0, 0)
"""No file has this stamp, so it is looked at again."""
IGNORED_PREFIXES = (".~", DRAFT_PREFIX)
"""Jupyter's backup while it saves, and our own unfinished files."""

Listing = Mapping[str, FileStat]


class Baseline(NamedTuple):
    """The two may differ, as where the guest made a link, which stays there."""

    here: FileStat | None = None
    there: FileStat | None = None
    digest: str | None = None
    by_guest: bool = False


@dataclass
class SyncPlan:
    """Each list is sorted, so a folder comes before what it holds."""

    push: list[str] = field(default_factory=list)
    pull: list[str] = field(default_factory=list)
    compare: list[str] = field(default_factory=list)
    """Files with a new stamp on both sides. Their bytes decide."""
    aside: list[str] = field(default_factory=list)
    """Conflicts: the guest's gets another name."""
    agree: list[str] = field(default_factory=list)
    revived: list[str] = field(default_factory=list)
    """Among the pushed and pulled: deleted on one side, but changed on the other."""
    undone: list[str] = field(default_factory=list)
    """Among the pushed: the guest changed what it may not."""
    stranded: list[str] = field(default_factory=list)
    """Among the agreed: the guest made what the host will not take."""


def is_ignored(name: str) -> bool:
    return name in NEVER_COPIED or name.startswith(IGNORED_PREFIXES)


def parents(path: str) -> Iterator[str]:
    """Nearest first. The last is "", the top."""
    while path:
        yield (path := path.rpartition("/")[0])


def lies_in(path: str, folders: set[str]) -> bool:
    return bool(folders) and (path in folders or not folders.isdisjoint(parents(path)))


def plan_sync(
    here: Listing, there: Listing, base: Mapping[str, Baseline], writable: bool, is_held: Callable[[str], bool]
) -> SyncPlan:
    """What lies in a folder that either side cannot read is left alone."""
    nothing = Baseline()
    paths = here.keys() | there.keys() | base.keys()
    changed = [path for path in paths if (here.get(path), there.get(path)) != base.get(path, nothing)[:2]]
    untouchable = {path for side in (here, there) for path in ("", *changed) if side.get(path) == UNREADABLE}
    changed = sorted(path for path in changed if not lies_in(path, untouchable))
    new_here = {path for path in changed if here.get(path) != base.get(path, nothing).here}
    new_there = {path for path in changed if there.get(path) != base.get(path, nothing).there}
    busy_here, busy_there = _holding(new_here & here.keys()), _holding(new_there & there.keys())
    steps, moved = SyncPlan(), set[str]()
    for path in changed:
        if lies_in(path, moved):
            continue
        mine, theirs, then = here.get(path), there.get(path), base.get(path, nothing)
        by_host = path in new_here or (mine == FOLDER and path in busy_here)
        by_guest = path in new_there or (theirs == FOLDER and path in busy_there)
        if mine == theirs and mine in (None, FOLDER):
            steps.agree.append(path)
        elif not writable or (is_held(path) and (mine or then.here)):
            steps.push.append(path)
            steps.undone += [path] * (writable and path in new_there and then.there is not None)
        elif not by_guest:
            steps.push.append(path)
        elif not (by_host and mine):
            is_taken = not theirs or ((theirs.is_file or theirs == FOLDER) and not is_held(path))
            (steps.pull if is_taken else steps.agree).append(path)
            steps.stranded += [path] * (not is_taken)
            steps.revived += [path] * bool(by_host and theirs and theirs.is_file)
        elif not theirs:
            steps.push.append(path)
            steps.revived += [path] * (mine != FOLDER)
        elif mine.is_file and theirs.is_file:
            steps.compare.append(path)
        elif mine.is_symlink and theirs.is_symlink:
            steps.push.append(path)
        else:
            steps.aside.append(path)
            moved.add(path)
    return steps


def conflict_name(path: str, when: str) -> str:
    """It keeps its ending, so that it opens as the other does."""
    folder, slash, name = path.rpartition("/")
    stem, dot, ending = name.rpartition(".")
    if not stem or len(ending) > 10:
        stem, dot, ending = name, "", ""
    return f"{folder}{slash}{stem[:45]}.conflict-{when}{dot}{ending}"


def _holding(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in parents(path)}
