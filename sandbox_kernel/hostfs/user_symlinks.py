"""Record the user's symlinks in a workspace, so that they stay trusted if they are created again while a guest runs.

`git checkout` and `rsync` recreate symlinks, after which their times no longer show who made them.
"""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

from ..errors import SandboxError
from ..policy.autorun_files import ENVIRONMENT_MARKS
from ..text import printable
from .symlinks import ResolvedPath
from .write_history import WriteHistory, inode_key, inode_of

MAX_ENTRIES = 100_000
MAX_LINKS = 2000
_FIRST_ENTRIES = 3000
"""This many entries are read at once. The rest wait for a second, so that they do not slow the sandbox's start."""
_NOT_SEARCHED = frozenset({".git", ".hg", "node_modules", "__pycache__", ".ipynb_checkpoints"})

log = logging.getLogger(__name__)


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
