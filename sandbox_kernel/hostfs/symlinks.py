"""Resolve a path as the system would, but refuse a guest's symlink that leads out of the guest's reach.

A symlink may be a guest's if it lies in a workspace and was created or changed while a guest could write there, unless
it is recorded as the user's. Such a symlink is followed only to a place that the guest could read and write itself.

The user's symlinks are recorded when a guest gets a workspace, because `git checkout` and `rsync` recreate symlinks.
After that, their times no longer show who made them.
"""

import contextlib
import errno
import logging
import os
import shlex
import stat
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from ..errors import SandboxError
from ..policy.autorun_files import ENVIRONMENT_MARKS, is_in_autorun_file
from ..policy.folders import within
from ..text import printable
from .file_info import birth_time
from .write_history import WriteHistory, WriteWindow, inode_key, inode_of

_OPEN_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_SYMLINKS = 40
_os_open = os.open
"""The original function, from before a `SymlinkGuard` wraps it."""

Workspaces = dict[str, list[WriteWindow]]
"""Folders that a guest could write, with the times when it could."""
MAX_ENTRIES = 100_000
MAX_LINKS = 2000
_FIRST_ENTRIES = 3000
"""This many entries are read at once. The rest wait for a second, so that they do not slow the sandbox's start."""
_NOT_SEARCHED = frozenset({".git", ".hg", "node_modules", "__pycache__", ".ipynb_checkpoints"})

log = logging.getLogger(__name__)


class GuestSymlinkError(SandboxError):
    """A path leads through a symlink that a guest may have made, to a place that the guest could not reach."""

    def __init__(self, link: str, destination: str, why_assumed: str = "") -> None:
        hint = f"Delete it. Or, if you made it, run `jupyter sandbox trust-link {shlex.quote(link)}` in a terminal."
        super().__init__(
            "guest_link",
            printable(f"{link} is a link that sandboxed code may have made, and it leads to {destination}."),
            printable(" ".join([*why_assumed.splitlines(), hint])),
        )


@dataclass(frozen=True)
class _SuspectSymlink:
    path: str
    workspace: str
    """The workspace whose guest may have made the symlink."""
    assumed_because: str
    """If there is no record that the folder was a workspace, the reason to assume it."""


class ResolvedPath:
    """A resolved path whose parent folder is held open, so that nothing on the way can be swapped afterwards.

    Use `name` relative to `descriptor`, without following symlinks. If a folder on the way is missing, `path` is
    still set, and `descriptor` raises the error. The caller must close it.
    """

    def __init__(self, path: str, history: WriteHistory, follow: bool = True) -> None:
        """Resolve an absolute path, or raise GuestSymlinkError. `follow` applies to a symlink at its very end."""
        self.name = "."
        self.entered: set[str] = set()
        """Every folder on the way, including those that a symlink then led out of."""
        self._history = history
        self._folders = [("/", _os_open("/", _OPEN_FOLDER))]
        """The path and the descriptor of each folder from the root to the parent."""
        self._missing: OSError | None = None
        try:
            suspects = self._resolve(path, follow)
            self.path = os.path.normpath(os.path.join(self._folders[-1][0], self.name))
            """The resolved path."""
            for suspect in suspects:
                if not self._is_harmless(suspect):
                    raise GuestSymlinkError(suspect.path, self.path, suspect.assumed_because)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close_below(0)

    @property
    def descriptor(self) -> int:
        """The descriptor of the parent folder."""
        if self._missing:
            raise self._missing
        return self._folders[-1][1]

    def workspaces(self) -> Workspaces:
        """Return the folders above this path that a guest could ever write."""
        workspaces = {}
        for path, folder in self._folders:
            if windows := self._history.windows(path, inode_of(os.fstat(folder))):
                workspaces[path] = windows
        return workspaces

    def read_symlink(self) -> tuple[str, list[str]]:
        """Return the target of the symlink at this path, and the workspaces whose guests may have made it."""
        return self.inspect_symlink(self.descriptor, self.path, self.workspaces())

    def inspect_symlink(self, folder: int, path: str, workspaces: Workspaces) -> tuple[str, list[str]]:
        """Do as `read_symlink` does, for another symlink in or below the parent folder.

        `folder` is a descriptor of the folder that holds it. `workspaces` is the result of `workspaces()`.
        """
        target, suspected = _read_symlink(folder, path, workspaces)
        return target, [workspace for workspace in suspected if not self._is_users(workspace, path, target)]

    def record_as_users(self, target: str) -> None:
        """Record that the symlink at this path, with this target, is the user's."""
        for workspace in self.workspaces():
            name = os.path.relpath(self.path, workspace)
            self._history.own_links.change(workspace, self._inode_key(workspace), {name: target})

    def _inode_key(self, folder: str) -> str:
        return inode_key(inode_of(os.fstat(dict(self._folders)[folder])))

    def _resolve(self, path: str, follow: bool) -> list[_SuspectSymlink]:
        """Open each folder on the way and set `name`. Return the followed symlinks that a guest may have made."""
        suspects: list[_SuspectSymlink] = []
        pending = _reversed_names(path)
        followed = 0
        while pending:
            name = pending.pop()
            folder_path, folder = self._folders[-1]
            if name == "..":
                self._close_below(max(1, len(self._folders) - 1))
                continue
            entry_path = os.path.join(folder_path, name)
            if pending:
                try:
                    self._folders.append((entry_path, _os_open(name, _OPEN_FOLDER, dir_fd=folder)))
                    self.entered.add(entry_path)
                    continue
                except OSError as error:
                    self._missing = OSError(error.errno, error.strerror, path)
            if not (pending or follow) or not _is_symlink(folder, name):
                self.name = "/".join((name, *reversed(pending)))
                break
            self._missing = None
            followed += 1
            if followed > _MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            workspaces = self.workspaces()
            target, suspected = self.inspect_symlink(folder, entry_path, workspaces)
            for workspace in suspected:
                assumed_because = max(window.assumed_because for window in workspaces[workspace])
                suspects.append(_SuspectSymlink(entry_path, workspace, assumed_because))
            pending += _reversed_names(target)
            if target.startswith("/"):
                self._close_below(1)
        return suspects

    def _close_below(self, depth: int) -> None:
        while len(self._folders) > depth:
            os.close(self._folders.pop()[1])

    def _is_users(self, workspace: str, path: str, target: str) -> bool:
        with contextlib.suppress(SandboxError):  # if the records are unreadable, the symlink stays a suspect
            name = os.path.relpath(path, workspace)
            return self._history.own_links.has(workspace, self._inode_key(workspace), name, target)
        return False

    def _is_harmless(self, suspect: _SuspectSymlink) -> bool:
        """Return True if the guest could have read and written the resolved path itself."""
        if suspect.assumed_because or not within(self.path, suspect.workspace):
            return False
        common_folder = os.path.commonpath((suspect.path, self.path))
        protected = self._history.protected_holding(self.path)
        if is_in_autorun_file(self.path.removeprefix(common_folder)):
            return False
        return protected is None or within(suspect.path, protected)


def resolve(path: str, history: WriteHistory) -> str:
    """Return the real path, as `os.path.realpath` does. Raise GuestSymlinkError for an unsafe symlink on the way."""
    try:
        with ResolvedPath(path, history) as resolved:
            return resolved.path
    except OSError as error:
        message = f"{path} cannot be followed: {error.strerror}."
        raise SandboxError("bad_workspace", message, "Check its symlinks.") from None


def _read_symlink(folder: int, path: str, workspaces: Workspaces) -> tuple[str, list[str]]:
    """Return a symlink's target, and the workspaces whose guests may have made it, judging by its times."""
    parent, name = os.path.split(path)
    before = os.lstat(name, dir_fd=folder)
    target = os.readlink(name, dir_fd=folder)
    if not workspaces:
        return target, []
    created = birth_time(folder, name)
    after = os.lstat(name, dir_fd=folder)
    was_swapped = (before.st_ino, before.st_ctime_ns) != (after.st_ino, after.st_ctime_ns)
    # Moving a folder does not change the times of the symlinks in it. So a guest can choose where a target that
    # ends in `..` leads, unless the symlink is directly in the workspace, which the guest cannot move.
    ends_upward = not target.startswith("/") and _reversed_names(target)[:1] == [".."]

    def was_written_during(window: WriteWindow) -> bool:
        if created is None:  # a later chown or rename would hide when it was made
            return window.covers(min(after.st_ctime, window.ended))
        return window.covers(created) or window.covers(after.st_ctime)

    return target, [
        workspace
        for workspace, windows in workspaces.items()
        if was_swapped or (ends_upward and workspace != parent) or any(map(was_written_during, windows))
    ]


def _reversed_names(path: str) -> list[str]:
    """Return the names in a path, the last one first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _is_symlink(folder: int, name: str) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode)
    except OSError:
        return False


def open_write_window(history: WriteHistory, sandbox: str, folders: Iterable[str], protected: Iterable[str]) -> None:
    """Call `history.begin`, and update the records of the user's symlinks in those folders.

    The search runs in a background thread. A guest cannot mislead it, because it judges by the same times as the guard.
    """
    folders = list(folders)
    for folder in folders:
        _forget_removed(history, folder)
    history.begin(sandbox, folders, protected)
    if folders:
        threading.Thread(target=_record_all, args=(history, folders), daemon=True).start()


def trust_symlink(history: WriteHistory, path: str) -> str:
    """Record that the symlink at this absolute path is the user's. Return its target."""
    try:
        with ResolvedPath(path, history, follow=False) as resolved:
            target = os.readlink(resolved.name, dir_fd=resolved.descriptor)
            resolved.record_as_users(target)
    except OSError:
        raise SandboxError("bad_request", printable(f"{path} is not a symlink."), "Give the link's own path.") from None
    return target


def _forget_removed(history: WriteHistory, workspace: str) -> None:
    """Forget the symlinks that the user has removed or changed, so that the next guest cannot bring them back.

    Nothing is forgotten while a sandbox has the folder, because another branch may be checked out for a while.
    """
    inode = inode_of(os.stat(workspace))
    key = inode_key(inode)
    recorded = history.own_links.all_in(workspace, key)
    removed = [name for name, target in recorded if _target_of(f"{workspace}/{name}") != target]
    if removed and not any(window.is_under_way for window in history.windows(workspace, inode)):
        history.own_links.change(workspace, key, dict.fromkeys(removed))


def _target_of(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _record_all(history: WriteHistory, workspaces: list[str]) -> None:
    for workspace in workspaces:
        try:
            key = inode_key(inode_of(os.stat(workspace)))
            recorded = history.own_links.all_in(workspace, key)
            for level in _symlinks_by_depth(workspace):
                targets: dict[str, str] = {}
                for folder, names in level.items():
                    targets.update(_new_user_symlinks(history, workspace, folder, names, recorded))
                history.own_links.change(workspace, key, targets)
        except (SandboxError, OSError) as error:  # the remaining symlinks are judged by their times alone
            log.debug("Could not record the user's symlinks in %r: %r", workspace, error)


def _new_user_symlinks(
    history: WriteHistory, workspace: str, folder: str, names: list[str], recorded: set[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """Yield the path in the workspace and the target of each of these symlinks that is the user's and not recorded."""
    unrecorded = {}
    for name in names:
        path = f"{folder}/{name}"
        relative_path = os.path.relpath(path, workspace)
        if (relative_path, _target_of(path)) not in recorded:
            unrecorded[relative_path] = path
    if not unrecorded:
        return
    with (
        contextlib.suppress(SandboxError, OSError),
        ResolvedPath(f"{folder}/{names[0]}", history, follow=False) as resolved,
    ):
        if os.path.dirname(resolved.path) != folder:  # a guest has replaced the folder with a symlink
            return
        workspaces = resolved.workspaces()
        for relative_path, path in unrecorded.items():
            target, suspected = resolved.inspect_symlink(resolved.descriptor, path, workspaces)
            if not suspected:
                yield relative_path, target


def _symlinks_by_depth(top: str) -> Iterator[dict[str, list[str]]]:
    """Yield the names of the symlinks in each folder, one depth at a time, until a limit is reached."""
    pending = deque([top])
    entries_read = 0
    symlinks_left = MAX_LINKS
    while pending:
        level = {}
        for _ in range(len(pending)):
            folder = pending.popleft()
            if entries_read >= MAX_ENTRIES or symlinks_left <= 0:
                continue
            symlinks, folders, count = _list_folder(folder, MAX_ENTRIES - entries_read, is_top=folder == top)
            if entries_read < _FIRST_ENTRIES <= entries_read + count:
                time.sleep(1)
            entries_read += count
            pending += folders
            if symlinks:
                level[folder] = symlinks[:symlinks_left]
                symlinks_left -= len(symlinks)
        yield level


def _list_folder(folder: str, max_entries: int, is_top: bool) -> tuple[list[str], list[str], int]:
    """Return the names of a folder's symlinks, the subfolders to search, and the number of entries read.

    A Python environment is not searched.
    """
    symlinks = []
    folders = []
    count = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for count, entry in enumerate(entries, 1):
            if entry.name in ENVIRONMENT_MARKS and not is_top:
                return [], [], count
            if entry.is_symlink():
                symlinks.append(entry.name)
            elif entry.is_dir(follow_symlinks=False) and entry.name not in _NOT_SEARCHED:
                folders.append(entry.path)
            if count >= max_entries:
                break
    return symlinks, folders, count
