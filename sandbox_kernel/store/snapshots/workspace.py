"""Putting a saved workspace back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from ...api.paths import digest
from ...errors import SandboxError
from ...hostfs.safe_dir import FileStat, SafeDir, mode_for_guest_file
from ...hostfs.transaction import Transaction
from ...policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file, is_unprotected
from ...policy.folders import NEVER_COPIED
from .blobs import Blobs
from .folders import stat_object
from .manifest import Manifest, ManifestEntry


@dataclass(frozen=True)
class RestoreTarget:
    """The folder on the host that a guest has as its workspace."""

    path: str
    inode: tuple[int, int]
    skipped: frozenset[str]
    """Paths in it that are hidden, protected, or mounted from elsewhere. They are neither saved nor written."""
    is_users: bool
    """Whether it is the user's folder itself, where only regular files that the host does not run are changed."""
    unprotect: tuple[str, ...] = ()

    def skips(self, path: str) -> bool:
        return path in self.skipped or path.rpartition("/")[2] in NEVER_COPIED

    def open(self) -> SafeDir:
        tree = SafeDir(self.path)
        if tree.inode != self.inode:
            tree.close()
            raise OSError(f"another folder has taken the place of {self.path}")
        return tree


@dataclass(frozen=True)
class RestorePlan:
    """How a folder differs from a saved workspace."""

    wanted: Manifest
    present: dict[str, FileStat]
    differing: list[str]
    """The paths that a restore changes, sorted."""
    held: set[str]
    """The paths that differ too, but may not be changed."""

    def effects(self) -> dict[str, Literal["deleted", "overwritten", "added"]]:
        """Say what a restore does to each file and symlink that it changes."""
        effects: dict[str, Literal["deleted", "overwritten", "added"]] = {}
        for path in self.differing:
            is_wanted = path in self.wanted and self.wanted[path].kind != "folder"
            if path in self.present and not self.present[path].is_folder:
                effects[path] = "overwritten" if is_wanted else "deleted"
            elif is_wanted:
                effects[path] = "added"
        return effects

    def token(self) -> str:
        """Name these effects, so that a restore can refuse to have any others."""
        return digest(self.effects(), length=24)


def plan_restore(
    wanted: Manifest, place: RestoreTarget, tree: SafeDir, only: Collection[str] | None = None
) -> RestorePlan:
    """Compare the folder with the manifest, or `only` these paths. Nothing is changed."""
    present, unreadable = tree.listing(place.skips)
    if unreadable:
        raise PermissionError(f"{place.path}/{unreadable[0]} cannot be read")
    is_held = _holding(place, {*present, *wanted}, [path for path, there in present.items() if there.is_symlink])
    paths = sorted({*present, *wanted} if only is None else only)
    differing = [path for path in paths if not _is_same(tree, path, present.get(path), wanted.get(path))]
    held = {path for path in differing if is_held(path, wanted.get(path))}
    return RestorePlan(wanted, present, [path for path in differing if path not in held], held)


def restore(
    blobs: Blobs,
    wanted: Manifest,
    place: RestoreTarget,
    change: Transaction,
    only: Collection[str] | None = None,
    as_shown: str | None = None,
) -> list[str]:
    """Make the folder what the manifest says, or `only` these paths. Returns those that may not be changed.

    `as_shown` is the token of an earlier comparison. Nothing is changed if the effects would now be different.
    """
    tree = change.directory
    found = plan_restore(wanted, place, tree, only)
    if as_shown not in (None, found.token()):
        message = "Nothing was restored, because it would now change other files than the ones shown."
        raise SandboxError("changed", message, "Look at the list again, with `--dry-run`.")
    present = dict(found.present)
    differing = found.differing
    held = set(found.held)
    for path in reversed(differing):
        there, entry = present.get(path), wanted.get(path)
        if there and (there.is_folder or not entry or entry.kind == "folder"):
            change.record_change(path, present.pop(path), None)
            tree.remove_if_empty(path) if there.is_folder else tree.remove(path)
    for path in differing:
        if entry := wanted.get(path):
            if entry.kind != "folder" and (there := tree.stat(path)) and there.is_folder:
                held.add(path)  # it still has something that is not ours to remove
            else:
                _write(blobs, path, present.get(path), entry, place, change)
    return sorted(held)


def _write(
    blobs: Blobs, path: str, there: FileStat | None, entry: ManifestEntry, place: RestoreTarget, change: Transaction
) -> None:
    change.record_change(path, there, (entry.size, entry.modified))
    if entry.kind == "folder":
        change.directory.make_folder(path)
    elif entry.kind == "link":
        change.directory.make_symlink(path, entry.content, entry.modified)
    else:
        stat_object(blobs, entry)
        mode = mode_for_guest_file(there, FileStat(0o100000 | entry.mode, 0, 0, 0)) if place.is_users else entry.mode
        draft = change.directory.atomic_file(path, mode, entry.modified)
        try:
            with open(blobs.object(entry.content), "rb") as content:
                draft.copy_from(content, entry.size)
            draft.commit(there)
        finally:
            draft.close()


def _is_same(tree: SafeDir, path: str, there: FileStat | None, entry: ManifestEntry | None) -> bool:
    if not (there and entry):
        return not entry and not (there and (there.is_file or there.is_symlink or there.is_folder))
    if entry.kind == "file":
        is_alike = there.is_file and (there.size, there.is_executable) == (entry.size, bool(entry.mode & 0o100))
        return is_alike and tree.digest(path, there) == entry.content
    return there.is_folder if entry.kind == "folder" else there.is_symlink and tree.read_symlink(path) == entry.content


def _holding(
    place: RestoreTarget, paths: Collection[str], links: Collection[str]
) -> Callable[[str, ManifestEntry | None], bool]:
    parts = (path.rpartition("/") for path in paths)
    environments = tuple(f"{folder}/" for folder, _, name in parts if folder and name in ENVIRONMENT_MARKS)
    skipped = tuple(f"{path}/" for path in (*place.skipped, *(links if place.is_users else ())))

    def is_held(path: str, entry: ManifestEntry | None) -> bool:
        if f"{path}/".startswith(skipped):
            return True
        is_run = (is_in_autorun_file(path) or f"{path}/".startswith(environments)) and not is_unprotected(
            path, place.unprotect
        )
        return place.is_users and (is_run or bool(entry and entry.kind == "link"))

    return is_held
