"""Restore the workspace files of a snapshot into a folder on the host."""

import stat
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ...api.paths import digest
from ...errors import SandboxError
from ...hostfs.diff import diff
from ...hostfs.safe_dir import FileStat, SafeDir, mode_for_guest_file
from ...hostfs.transaction import Transaction
from ...policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file, is_unprotected
from ...policy.folders import NEVER_COPIED
from .blobs import Blobs
from .folders import stat_object
from .manifest import Manifest, ManifestEntry

Effect = Literal["deleted", "overwritten", "added"]


@dataclass(frozen=True)
class RestoreTarget:
    """The folder on the host that a guest has as its workspace."""

    path: str
    inode: tuple[int, int]
    skipped: frozenset[str]
    """Paths in it that are hidden, protected, or mounted from elsewhere. They are neither saved nor written."""
    is_users: bool
    """True for the user's own folder, as opposed to a copy. No symlink or autorun file is written there."""
    unprotect: tuple[str, ...] = ()

    def skips(self, path: str) -> bool:
        return path in self.skipped or path.rpartition("/")[2] in NEVER_COPIED

    def open(self) -> SafeDir:
        """Open the folder. Raise OSError if another folder has replaced it."""
        directory = SafeDir(self.path)
        if directory.inode != self.inode:
            directory.close()
            raise OSError(f"another folder has taken the place of {self.path}")
        return directory


@dataclass(frozen=True)
class RestorePlan:
    """How a folder differs from a saved workspace."""

    manifest: Manifest
    existing: dict[str, FileStat]
    changed: list[str]
    """The paths that the restore changes, sorted."""
    held: set[str]
    """The paths that differ too, but may not be changed."""

    def effects(self) -> dict[str, Effect]:
        """Return what the restore does to each file and symlink that it changes."""
        effects: dict[str, Effect] = {}
        for path in self.changed:
            is_saved = path in self.manifest and self.manifest[path].kind != "folder"
            if path in self.existing and not self.existing[path].is_folder:
                effects[path] = "overwritten" if is_saved else "deleted"
            elif is_saved:
                effects[path] = "added"
        return effects

    def token(self) -> str:
        """Return a digest of the effects. A restore that is given it refuses to have any other effects."""
        return digest(self.effects(), length=24)


def plan_restore(
    manifest: Manifest, target: RestoreTarget, directory: SafeDir, only: Collection[str] | None = None
) -> RestorePlan:
    """Compare the opened target with the manifest, in all paths or `only` these. Nothing is changed."""

    def has_saved_content(path: str, current: FileStat, saved: ManifestEntry) -> bool:
        if saved.kind == "folder":
            return current.is_folder
        if saved.kind == "link":
            return current.is_symlink and directory.read_symlink(path) == saved.content
        is_alike = current.size == saved.size and current.is_executable == bool(saved.mode & stat.S_IXUSR)
        return current.is_file and is_alike and directory.digest(path, current) == saved.content

    existing, unreadable = directory.listing(target.skips)
    if unreadable:
        raise PermissionError(f"{target.path}/{unreadable[0]} cannot be read")
    # A snapshot holds no pipes, sockets or devices, so one is left alone unless a saved file needs its name.
    old = {path: entry for path, entry in existing.items() if path in manifest or not entry.is_special}
    new = manifest
    if only is not None:
        old = {path: old[path] for path in only if path in old}
        new = {path: new[path] for path in only if path in new}
    differing = diff(old, new, has_saved_content)
    held = _held_paths(differing, manifest, existing, target)
    return RestorePlan(manifest, existing, [path for path in differing if path not in held], held)


def restore(
    blobs: Blobs,
    manifest: Manifest,
    target: RestoreTarget,
    transaction: Transaction,
    only: Collection[str] | None = None,
    as_shown: str | None = None,
) -> list[str]:
    """Make the target match the manifest, in all paths or `only` these. Return the paths that may not be changed.

    `as_shown` is the token of an earlier plan. If the effects differ from that plan's, raise SandboxError and change
    nothing.
    """
    directory = transaction.directory
    plan = plan_restore(manifest, target, directory, only)
    if as_shown not in (None, plan.token()):
        message = "Nothing was restored, because it would now change other files than the ones shown."
        raise SandboxError("changed", message, "Look at the list again, with `--dry-run`.")
    existing = dict(plan.existing)
    held = set(plan.held)
    # First remove, deepest first, whatever a new file cannot simply overwrite.
    for path in reversed(plan.changed):
        current = existing.get(path)
        saved = manifest.get(path)
        if current and (current.is_folder or not saved or saved.kind == "folder"):
            transaction.record_change(path, existing.pop(path), None)
            if current.is_folder:
                directory.remove_if_empty(path)
            else:
                directory.remove(path)
    for path in plan.changed:
        if saved := manifest.get(path):
            if saved.kind != "folder" and (current := directory.stat(path)) and current.is_folder:
                held.add(path)  # the folder still holds something that a restore may not remove
            else:
                _write(blobs, path, existing.get(path), saved, target, transaction)
    return sorted(held)


def _write(
    blobs: Blobs,
    path: str,
    current: FileStat | None,
    saved: ManifestEntry,
    target: RestoreTarget,
    transaction: Transaction,
) -> None:
    transaction.record_change(path, current, (saved.size, saved.modified))
    directory = transaction.directory
    if saved.kind == "folder":
        directory.make_folder(path)
    elif saved.kind == "link":
        directory.make_symlink(path, saved.content, saved.modified)
    else:
        stat_object(blobs, saved)  # raises if the stored content is missing or damaged
        mode = saved.mode
        if target.is_users:
            mode = mode_for_guest_file(current, FileStat(stat.S_IFREG | saved.mode, 0, 0, 0))
        with (
            directory.atomic_file(path, mode, saved.modified) as file,
            open(blobs.object(saved.content), "rb") as content,
        ):
            file.copy_from(content, saved.size)
            file.commit(current)


def _held_paths(
    paths: Collection[str], manifest: Manifest, existing: dict[str, FileStat], target: RestoreTarget
) -> set[str]:
    """Return those of `paths` that a restore may not change.

    These are the skipped paths. In the user's own folder they also include symlinks, and files that the host runs.
    """
    untouchable = list(target.skipped)
    if target.is_users:
        untouchable += [path for path, entry in existing.items() if entry.is_symlink]
    prefixes = tuple(f"{path}/" for path in untouchable)
    held = {path for path in paths if f"{path}/".startswith(prefixes)}
    if not target.is_users:
        return held
    split_paths = (path.rpartition("/") for path in {*existing, *manifest})
    environments = tuple(f"{folder}/" for folder, _, name in split_paths if folder and name in ENVIRONMENT_MARKS)
    for path in paths:
        is_run_by_host = is_in_autorun_file(path) or f"{path}/".startswith(environments)
        is_symlink = path in manifest and manifest[path].kind == "link"
        if is_symlink or (is_run_by_host and not is_unprotected(path, target.unprotect)):
            held.add(path)
    return held
