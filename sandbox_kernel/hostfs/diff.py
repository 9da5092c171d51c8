"""The one comparison of folder listings. Review, mirror, workspace sync and restore all use it.

A listing maps relative paths to entries. An entry can be any value but None, such as a `FileStat`, and the two
listings of a comparison may hold different types. A path that a listing lacks does not exist on that side.

Nothing here does I/O. Equal entries count as unchanged, so compare stats only with earlier stats of the same folder.
Unequal entries may still have the same content, as after `touch`, and a caller can pass `is_same` to check that. It
is called only for unequal entries, at most once for each path, so an untouched file is never read.

Results are sorted by path, which puts each folder before everything in it.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

from .safe_dir import FileStat

Old = TypeVar("Old")
New = TypeVar("New")

ChangeKind = Literal["added", "modified", "deleted"]


class Baseline(NamedTuple):
    """How a path was on the host and in the guest when the two sides last agreed. None means that it did not exist.

    Each side has its own stat, because a copy never has the change time of its original.
    """

    host: FileStat | None = None
    guest: FileStat | None = None
    digest: str | None = None
    """The digest of the content that both sides had, if it is known."""
    by_guest: bool = False
    """True if the host's file was written from the guest's."""


class SideChanges(NamedTuple):
    """What each side has done to a path since its baseline. None means nothing."""

    host: ChangeKind | None
    guest: ChangeKind | None


def diff_entry(
    path: str, old: Old | None, new: New | None, is_same: Callable[[str, Old, New], bool] | None = None
) -> ChangeKind | None:
    """Return how one path changed from `old` to `new`, or None if it did not."""
    if old == new:
        return None
    if old is None:
        return "added"
    if new is None:
        return "deleted"
    return None if is_same and is_same(path, old, new) else "modified"


def diff(
    old: Mapping[str, Old], new: Mapping[str, New], is_same: Callable[[str, Old, New], bool] | None = None
) -> dict[str, ChangeKind]:
    """Return the changes that turn the listing `old` into `new`, by path."""
    unequal = [path for path, entry in new.items() if old.get(path) != entry]
    unequal += [path for path in old if path not in new]
    changes = {}
    for path in sorted(unequal):
        if kind := diff_entry(path, old.get(path), new.get(path), is_same):
            changes[path] = kind
    return changes


def diff_three_way(
    baselines: Mapping[str, Baseline], host: Mapping[str, FileStat], guest: Mapping[str, FileStat]
) -> dict[str, SideChanges]:
    """Return each path that either side has changed since its baseline, and what each side did to it.

    This goes by stats alone. If both sides changed a path, the caller decides whether that is a conflict.
    """
    on_host = diff(host_listing(baselines), host)
    in_guest = diff(guest_listing(baselines), guest)
    return {path: SideChanges(on_host.get(path), in_guest.get(path)) for path in sorted(on_host | in_guest)}


def host_listing(baselines: Mapping[str, Baseline]) -> dict[str, FileStat]:
    """Return the host's listing as it was when the sides last agreed."""
    return {path: baseline.host for path, baseline in baselines.items() if baseline.host}


def guest_listing(baselines: Mapping[str, Baseline]) -> dict[str, FileStat]:
    """Return the guest's listing as it was when the sides last agreed."""
    return {path: baseline.guest for path, baseline in baselines.items() if baseline.guest}
