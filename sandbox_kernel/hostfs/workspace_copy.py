"""A private copy of a folder, and what has changed on each side since the two last agreed.

HOME/files/      the copy, which a guest writes
HOME/base.json   for each file, how both sides were when they agreed
HOME/lock        held while either is being worked on

A file that is the same on both sides counts as agreed, so a crash at any point loses nothing.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from ..errors import SandboxError
from ..policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file, is_shown_whole, is_unprotected
from ..policy.folders import NEVER_COPIED, within
from ..text import format_size, printable
from . import credentials
from .safe_dir import MAX_DEPTH, FileStat, SafeDir

FORMAT = 1
_MAX_DIGESTED = 16 << 20
"""A larger file is judged by its stamp alone, so touching it counts as changing it."""


class _Base(NamedTuple):
    real: FileStat
    copy: FileStat
    digest: str | None


@dataclass(frozen=True)
class PendingChange:
    path: str
    real: FileStat | None
    copy: FileStat | None
    kind: Literal["added", "modified", "deleted"]
    conflict: bool
    """The real file has changed too."""
    held: str | None
    """Why it cannot be applied."""


class CopyTooLarge(SandboxError):
    """A guest has made its copy too large or too deep to compare."""


class WorkspaceCopy:
    def __init__(self, home: Path, real: SafeDir, files: SafeDir) -> None:
        self.real, self.files = real, files
        self.may_stay_unsaved = False
        """Set once an apply stands: the record can be worked out again, and an error would say that it had failed."""
        self._record = home / "base.json"
        self._text = self._record.read_text() if self._record.exists() else ""
        try:
            saved = json.loads(self._text or "{}")
            if saved.get("format", FORMAT) > FORMAT:
                raise SandboxError(
                    "store_too_new", f"{self._record} was written by a newer sandbox-kernel.", "Upgrade sandbox-kernel."
                )
            self._base = {
                path: _Base(FileStat(*r), FileStat(*c), d) for path, (r, c, d) in saved.get("files", {}).items()
            }
        except (ValueError, TypeError, AttributeError):
            raise SandboxError(
                "store_failed",
                f"{self._record} is damaged.",
                "Delete it. The copy is kept, and each file that differs is then shown as a conflict.",
            ) from None
        self._folders = set(saved.get("folders", ()))
        self._skipped: Sequence[str] = saved.get("skipped", [])
        self._unprotect: Sequence[str] = saved.get("unprotect", [])

    @classmethod
    @contextlib.contextmanager
    def open(cls, home: Path, folder: str) -> Iterator[Self]:
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            with (home / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                (home / "files").mkdir(exist_ok=True)
                with SafeDir(folder) as real, SafeDir(str(home / "files")) as files:
                    copy = cls(home, real, files)
                    try:
                        yield copy
                    finally:
                        copy._save()
        except OSError as error:
            raise SandboxError(
                "bad_workspace",
                printable(f"Cannot work on the copy of {folder}: {error}."),
                f"Check that folder, and the disk's free space. The copy is in {home / 'files'}.",
            ) from None

    def configure(self, skipped: Sequence[str], unprotect: Sequence[str]) -> None:
        """`skipped` are neither copied nor compared."""
        if newly_skipped := set(skipped) - set(self._skipped):
            for change in self.changes() if self._text else ():
                if place := next((path for path in newly_skipped if within(change.path, path)), None):
                    raise SandboxError(
                        "bad_workspace",
                        printable(
                            f"{self.real.path}/{place} is now mounted or protected, "
                            f"which would hide changes that wait for review, such as {change.path}."
                        ),
                        "Apply or discard them first: run `jupyter sandbox diff` in that folder.",
                    )
        self._skipped, self._unprotect = list(skipped), list(unprotect)

    def make_placeholder(self, path: str) -> None:
        """An empty file to mount over. Once it is no longer skipped, the real file takes its place."""
        self.files.make_file(path)
        if made := self.files.stat(path):
            self._base[path] = _Base(FileStat(0, 0, 0, 0), made, None)

    def exclude_file(self, path: str) -> bool:
        """Skip one file from now on, and see that the copy has a file there to mount over.

        Return False if the guest has put something of its own there, which then goes on waiting for review.
        """
        with contextlib.suppress(OSError):
            present = self.files.stat(path)
            if not self._is_skipped(path):
                if self._change(path, _unless_folder(present), in_environment=False):
                    return False
                self._skipped = [*self._skipped, path]
            if not present:
                self.make_placeholder(path)
            return not present or present.is_file
        return False

    def refresh(self, room: int, withheld: Container[str] = ()) -> list[str]:
        """Bring in what changed in the real folder alone, up to `room` bytes. Returns what could not be read.

        The `withheld` files are never brought in.
        """
        listed, unreadable = self.real.listing(self._is_skipped)
        real = {path: stamp for path, stamp in listed.items() if stamp.is_file or stamp.is_symlink}
        stale = [
            path
            for path in (*(self._base.keys() - real.keys()), *real)
            if real.get(path) != self._agreed(path, "real")
            and not (self._is_skipped(path) or path in withheld or path.startswith(tuple(unreadable)))
        ]
        if (size := sum(real[path].size for path in stale if path in real)) > room:
            raise SandboxError(
                "too_large",
                printable(f"Copying {self.real.path} takes {format_size(size)}; the limit is {format_size(room)}."),
                "Raise `disk`, or share its large folders with `jupyter sandbox mount`, which leaves them out.",
            )
        for path in stale:
            try:
                if not self._differs("copy", path, _unless_folder(self.files.stat(path))):
                    self._bring_in(path, real.get(path))
            except (PermissionError, FileNotFoundError):
                unreadable.append(path)
            except (NotADirectoryError, IsADirectoryError):
                pass  # the guest has put something else in its way, which shows as a change
        folders = {path for path, stamp in listed.items() if stamp.is_folder}
        for path in sorted(self._folders - folders, reverse=True):
            self.files.remove_if_empty(path)
        for path in folders - self._folders:
            with contextlib.suppress(OSError):
                self.files.make_folder(path)
        self._folders = folders
        return unreadable

    def changes(self) -> list[PendingChange]:
        listed = self._whole_listing()
        environments = [
            folder for folder, _, name in (path.rpartition("/") for path in listed) if name in ENVIRONMENT_MARKS
        ]
        paths = (path for path in sorted({*listed, *self._base}) if not self._is_skipped(path))
        inside = tuple(f"{folder}/" for folder in environments)
        found = (self._change(path, _unless_folder(listed.get(path)), path.startswith(inside)) for path in paths)
        return [change for change in found if change]

    def real_file(self, path: str) -> FileStat | None:
        return _unless_folder(self.real.stat(path))

    def take_real(self, path: str, real: FileStat | None) -> None:
        """Make the copy's file what the real one is. One that holds credentials is left empty, for its stand-in."""
        if real and self.masked_text(path) is not None:
            self._bring_in(path, None)
            self.make_placeholder(path)
        else:
            self._bring_in(path, real)

    def masked_text(self, path: str) -> str | None:
        """Return what a guest may see of a real file that holds credentials, or None for any other."""
        return None if is_shown_whole(path, self._unprotect) else credentials.masked_text(f"{self.real.path}/{path}")

    def _bring_in(self, path: str, real: FileStat | None) -> None:
        if real:
            self.files.remove_if_empty(path)
            self.agree(path, real, self.files.copy_from(self.real, path, real))
        else:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                self.files.remove(path)
            self.agree(path, None, None)

    def agree(self, path: str, real: FileStat | None, copy: FileStat | None) -> None:
        if real and copy:
            digest = self.real.digest(path, real) if real.size <= _MAX_DIGESTED else None
            self._base[path] = _Base(real, copy, digest if self.real.stat(path) == real else None)
        else:
            self._base.pop(path, None)

    def _whole_listing(self) -> dict[str, FileStat]:
        """A guest can take away the right to read a folder, and what is in it must not pass for no change."""
        for _ in range(MAX_DEPTH):
            try:
                listed, unreadable = self.files.listing(self._is_skipped)
            except SandboxError as error:
                hint = "Tidy it from a sandbox there, or set all of it aside with `jupyter sandbox discard`."
                raise CopyTooLarge(error.reason, error.message, hint) from None
            if not unreadable:
                return listed
            for prefix in unreadable:
                with contextlib.suppress(OSError):
                    self.files.restore_owner_access(prefix)
        raise PermissionError(f"{unreadable[0]} cannot be read")

    def _change(self, path: str, copy: FileStat | None, in_environment: bool) -> PendingChange | None:
        if not self._differs("copy", path, copy):
            return None
        real = self.real_file(path)
        if self._are_equal(path, real, copy):
            self.agree(path, real, copy)
            return None
        held = None
        if (in_environment or is_in_autorun_file(path)) and not is_unprotected(path, self._unprotect):
            held = "the host runs such files; list it in `unprotect` to allow that"
        elif copy and not copy.is_file:
            held = "only regular files are applied"
        kind: Literal["added", "modified", "deleted"] = "modified" if path in self._base else "added"
        return PendingChange(path, real, copy, kind if copy else "deleted", self._differs("real", path, real), held)

    def _agreed(self, path: str, side: str) -> FileStat | None:
        return getattr(self._base.get(path), side, None)

    def _differs(self, side: str, path: str, now: FileStat | None) -> bool:
        then = self._agreed(path, side)
        if now == then:
            return False
        if now and then and _alike(now, then) and (digest := self._base[path].digest):
            with contextlib.suppress(OSError):
                return (self.real if side == "real" else self.files).digest(path, now) != digest
        return True

    def _are_equal(self, path: str, real: FileStat | None, copy: FileStat | None) -> bool:
        if real and copy and _alike(real, copy):
            with contextlib.suppress(OSError):
                return self.real.digest(path, real) == self.files.digest(path, copy)
        return real is None and copy is None

    def _is_skipped(self, path: str) -> bool:
        return path.rpartition("/")[2] in NEVER_COPIED or any(within(path, other) for other in self._skipped)

    def _save(self) -> None:
        record = {"format": FORMAT, "folder": self.real.path, "skipped": self._skipped, "unprotect": self._unprotect}
        text = json.dumps({**record, "folders": sorted(self._folders), "files": self._base})
        if text != self._text:
            try:
                with (partial := self._record.with_suffix(".new")).open("w") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self._record)
            except OSError:
                if not self.may_stay_unsaved:
                    raise


def _unless_folder(stamp: FileStat | None) -> FileStat | None:
    return None if stamp and stamp.is_folder else stamp


def _alike(one: FileStat, other: FileStat) -> bool:
    return len({(s.is_file, s.is_symlink, s.is_executable, s.size) for s in (one, other)}) == 1
