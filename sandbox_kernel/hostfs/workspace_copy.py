"""The private copy of a workspace in review, and what has changed in it and in the real folder.

REVIEW/files/      the copy, which a guest writes
REVIEW/base.json   the baselines: for each file, how both sides were when they last agreed
REVIEW/lock        locked while a process works on the other two

A file that is the same on both sides needs no baseline to count as unchanged, so a crash at any point loses nothing.
Only files and symlinks are compared. In a `Baseline`, the host's side is the real folder and the guest's is the copy.
"""

import contextlib
import fcntl
import functools
import json
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..errors import SandboxError
from ..policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file, is_shown_whole, is_unprotected
from ..policy.folders import NEVER_COPIED, within, within_any
from ..text import format_size, printable
from . import credentials
from .diff import Baseline, ChangeKind, diff, diff_entry, guest_listing, host_listing
from .safe_dir import MAX_DEPTH, FileStat, SafeDir

FORMAT = 1
_MAX_DIGESTED_BYTES = 16 << 20
"""A larger file is compared by its stat alone, so touching it counts as changing it."""


@dataclass(frozen=True)
class PendingChange:
    """A change in the copy that waits for review. `real` and `copy` are None where the file does not exist."""

    path: str
    real: FileStat | None
    copy: FileStat | None
    kind: ChangeKind
    conflict: bool
    """True if the real file has changed too."""
    held: str | None
    """The reason why the change cannot be applied, if it cannot."""


class CopyTooLarge(SandboxError):
    """A guest has made its copy too large or too deep to compare."""


class WorkspaceCopy:
    """A real folder, its copy and their baselines. Get one from `open`, which holds the lock."""

    def __init__(self, review_dir: Path, real: SafeDir, files: SafeDir) -> None:
        self.real = real
        self.files = files
        self.ignore_save_errors = False
        """Set after an apply has succeeded. The baselines can be rebuilt, and an error would say that it had failed."""
        self._record_path = review_dir / "base.json"
        self._record_text = self._record_path.read_text() if self._record_path.exists() else ""
        try:
            record = json.loads(self._record_text or "{}")
            if record.get("format", FORMAT) > FORMAT:
                message = f"{self._record_path} was written by a newer sandbox-kernel."
                raise SandboxError("store_too_new", message, "Upgrade sandbox-kernel.")
            self._baselines = {
                path: Baseline(FileStat(*real_stat), FileStat(*copy_stat), digest)
                for path, (real_stat, copy_stat, digest) in record.get("files", {}).items()
            }
        except (ValueError, TypeError, AttributeError):
            raise SandboxError(
                "store_failed",
                f"{self._record_path} is damaged.",
                "Delete it. The copy is kept, and each file that differs is then shown as a conflict.",
            ) from None
        self._folders = set(record.get("folders", ()))
        """The real folder's subfolders at the last refresh."""
        self._skipped: Sequence[str] = record.get("skipped", [])
        self._unprotect: Sequence[str] = record.get("unprotect", [])

    @classmethod
    @contextlib.contextmanager
    def open(cls, review_dir: Path, folder: str) -> Iterator[Self]:
        """Lock and open the copy of `folder`, and save its baselines on exit. An OSError becomes a SandboxError."""
        try:
            review_dir.mkdir(0o700, parents=True, exist_ok=True)
            with (review_dir / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                (review_dir / "files").mkdir(exist_ok=True)
                with SafeDir(folder) as real, SafeDir(str(review_dir / "files")) as files:
                    copy = cls(review_dir, real, files)
                    try:
                        yield copy
                    finally:
                        copy._save()
        except OSError as error:
            raise SandboxError(
                "bad_workspace",
                printable(f"Cannot work on the copy of {folder}: {error}."),
                f"Check that folder, and the disk's free space. The copy is in {review_dir / 'files'}.",
            ) from None

    def configure(self, skipped: Sequence[str], unprotect: Sequence[str]) -> None:
        """Set the paths that are neither copied nor compared, and the `unprotect` setting.

        Raise SandboxError if a newly skipped path would hide a pending change.
        """
        newly_skipped = set(skipped) - set(self._skipped)
        if newly_skipped and self._record_text:
            for change in self.changes():
                if hiding := next((path for path in newly_skipped if within(change.path, path)), None):
                    raise SandboxError(
                        "bad_workspace",
                        printable(
                            f"{self.real.path}/{hiding} is now mounted or protected, "
                            f"which would hide changes that wait for review, such as {change.path}."
                        ),
                        "Apply or discard them first: run `jupyter sandbox diff` in that folder.",
                    )
        self._skipped = list(skipped)
        self._unprotect = list(unprotect)

    def make_placeholder(self, path: str) -> None:
        """Create an empty file to mount over. When the path stops being skipped, the real file replaces it."""
        self.files.make_file(path)
        if placeholder := self.files.stat(path):
            self._baselines[path] = Baseline(FileStat(0, 0, 0, 0), placeholder)  # no real file has that stat

    def exclude_file(self, path: str) -> bool:
        """Start to skip one file, and make sure that the copy has a file at that path to mount over.

        Return False if that is not possible. A change that the guest has made there then stays pending.
        """
        with contextlib.suppress(OSError):
            existing = self.files.stat(path)
            if not self._is_skipped(path):
                kind = self._change_in_copy(path, _unless_folder(existing))
                if kind and self._pending_change(path, kind, _unless_folder(existing), is_in_environment=False):
                    return False
                self._skipped = [*self._skipped, path]
            if not existing:
                self.make_placeholder(path)
            return not existing or existing.is_file
        return False

    def refresh(self, max_bytes: int, withheld: Container[str] = ()) -> list[str]:
        """Update the files of the copy that changed only in the real folder. Return the paths that were unreadable.

        The `withheld` files are never copied. Raise SandboxError if more than `max_bytes` would be copied.
        """
        listing, unreadable = self.real.listing(self._is_skipped)
        real = {path: entry for path, entry in listing.items() if entry.is_file or entry.is_symlink}
        stale = [
            path
            for path in diff(host_listing(self._baselines), real)
            if not (self._is_skipped(path) or path in withheld or path.startswith(tuple(unreadable)))
        ]
        size = sum(real[path].size for path in stale if path in real)
        if size > max_bytes:
            raise SandboxError(
                "too_large",
                printable(
                    f"Copying {self.real.path} takes {format_size(size)}; the limit is {format_size(max_bytes)}."
                ),
                "Raise `disk`, or share its large folders with `jupyter sandbox mount`, which leaves them out.",
            )
        # Deletions go first, so that a file can take the place of a folder.
        for path in sorted(stale, key=lambda path: path in real):
            try:
                if not self._change_in_copy(path, _unless_folder(self.files.stat(path))):
                    self._copy_real_file(path, real.get(path))
            except (PermissionError, FileNotFoundError):
                unreadable.append(path)
            except (NotADirectoryError, IsADirectoryError):
                pass  # the guest has put something else in the way, which shows as a pending change
        self._refresh_folders(listing)
        return unreadable

    def changes(self) -> list[PendingChange]:
        """Return the changes that wait for review, sorted by path."""
        listing = self._list_whole_copy()
        files = {path: entry for path, entry in listing.items() if not entry.is_folder}
        split_paths = (path.rpartition("/") for path in listing)
        environments = tuple(f"{folder}/" for folder, _, name in split_paths if name in ENVIRONMENT_MARKS)
        is_unchanged = functools.partial(self._has_baseline_content, self.files)
        changes = []
        for path, kind in diff(guest_listing(self._baselines), files, is_unchanged).items():
            if self._is_skipped(path):
                continue
            if change := self._pending_change(path, kind, files.get(path), path.startswith(environments)):
                changes.append(change)
        return changes

    def real_file(self, path: str) -> FileStat | None:
        """Return the stat of a path in the real folder, or None if it is missing or is a folder."""
        return _unless_folder(self.real.stat(path))

    def revert(self, path: str, real: FileStat | None) -> None:
        """Make the copy's file match the real one. A credential file becomes an empty placeholder instead."""
        if real and self.masked_text(path) is not None:
            self._copy_real_file(path, None)
            self.make_placeholder(path)
        else:
            self._copy_real_file(path, real)

    def masked_text(self, path: str) -> str | None:
        """Return what a guest may see of a real file that holds credentials, or None for any other file."""
        return None if is_shown_whole(path, self._unprotect) else credentials.masked_text(f"{self.real.path}/{path}")

    def set_baseline(self, path: str, real: FileStat | None, copy: FileStat | None) -> None:
        """Record that both sides agree on `path`, with these stats."""
        if not (real and copy):
            self._baselines.pop(path, None)
            return
        digest = self.real.digest(path, real) if real.size <= _MAX_DIGESTED_BYTES else None
        if self.real.stat(path) != real:
            digest = None  # the file changed while it was read
        self._baselines[path] = Baseline(real, copy, digest)

    def _copy_real_file(self, path: str, real: FileStat | None) -> None:
        """Copy the real file into the copy. If `real` is None, remove the copy's file."""
        if real:
            self.files.remove_if_empty(path)
            self.set_baseline(path, real, self.files.copy_from(self.real, path, real))
        else:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                self.files.remove(path)
            self.set_baseline(path, None, None)

    def _refresh_folders(self, real_listing: Mapping[str, FileStat]) -> None:
        """Create the folders that are new in the real folder. Remove those that it has lost, if they are empty."""
        folders = {path for path, entry in real_listing.items() if entry.is_folder}
        for path in sorted(self._folders - folders, reverse=True):
            self.files.remove_if_empty(path)
        for path in folders - self._folders:
            with contextlib.suppress(OSError):
                self.files.make_folder(path)
        self._folders = folders

    def _list_whole_copy(self) -> dict[str, FileStat]:
        """List the copy, and restore access to each folder that the guest has locked, so that it hides no change."""
        for _ in range(MAX_DEPTH):
            try:
                listing, unreadable = self.files.listing(self._is_skipped)
            except SandboxError as error:
                hint = "Tidy it from a sandbox there, or set all of it aside with `jupyter sandbox discard`."
                raise CopyTooLarge(error.reason, error.message, hint) from None
            if not unreadable:
                return listing
            for prefix in unreadable:
                with contextlib.suppress(OSError):
                    self.files.restore_owner_access(prefix)
        raise PermissionError(f"{unreadable[0]} cannot be read")

    def _change_in_copy(self, path: str, copy: FileStat | None) -> ChangeKind | None:
        baseline = self._baselines.get(path, Baseline())
        return diff_entry(path, baseline.guest, copy, functools.partial(self._has_baseline_content, self.files))

    def _pending_change(
        self, path: str, kind: ChangeKind, copy: FileStat | None, is_in_environment: bool
    ) -> PendingChange | None:
        """Describe a change in the copy. If the real folder has the same change, set a baseline and return None."""
        real = self.real_file(path)
        if self._sides_match(path, real, copy):
            self.set_baseline(path, real, copy)
            return None
        held = None
        if (is_in_environment or is_in_autorun_file(path)) and not is_unprotected(path, self._unprotect):
            held = "the host runs such files; list it in `unprotect` to allow that"
        elif copy and not copy.is_file:
            held = "only regular files are applied"
        agreed = self._baselines.get(path, Baseline()).host
        is_conflict = bool(diff_entry(path, agreed, real, functools.partial(self._has_baseline_content, self.real)))
        return PendingChange(path, real, copy, kind, is_conflict, held)

    def _has_baseline_content(self, side: SafeDir, path: str, old: FileStat, new: FileStat) -> bool:
        digest = self._baselines[path].digest
        if digest and _may_have_same_content(old, new):
            with contextlib.suppress(OSError):
                return side.digest(path, new) == digest
        return False

    def _sides_match(self, path: str, real: FileStat | None, copy: FileStat | None) -> bool:
        """Return True if both sides lack the file or have the same content. Two files' equal stats prove nothing."""
        if real and copy and _may_have_same_content(real, copy):
            with contextlib.suppress(OSError):
                return self.real.digest(path, real) == self.files.digest(path, copy)
        return real is None and copy is None

    def _is_skipped(self, path: str) -> bool:
        return path.rpartition("/")[2] in NEVER_COPIED or within_any(path, self._skipped)

    def _save(self) -> None:
        record = {
            "format": FORMAT,
            "folder": self.real.path,
            "skipped": self._skipped,
            "unprotect": self._unprotect,
            "folders": sorted(self._folders),
            "files": {path: (each.host, each.guest, each.digest) for path, each in self._baselines.items()},
        }
        text = json.dumps(record)
        if text == self._record_text:
            return
        temporary = self._record_path.with_suffix(".new")
        try:
            with temporary.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._record_path)
        except OSError:
            if not self.ignore_save_errors:
                raise


def _unless_folder(entry: FileStat | None) -> FileStat | None:
    return None if entry and entry.is_folder else entry


def _may_have_same_content(first: FileStat, second: FileStat) -> bool:
    """Return True if two files have the same type, size and executable bit."""
    return len({(each.is_file, each.is_symlink, each.is_executable, each.size) for each in (first, second)}) == 1
