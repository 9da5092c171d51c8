"""Finding the user's links in a workspace, so that they stay the user's if they are made again while a guest runs."""

import contextlib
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
"""These are read at once. The rest wait for a second, so that they do not slow the sandbox's start."""
_NOT_SEARCHED = frozenset({".git", ".hg", "node_modules", "__pycache__", ".ipynb_checkpoints"})


def open_write_window(marks: WriteHistory, sandbox: str, folders: Iterable[str], protected: Iterable[str]) -> None:
    """Call `Marks.begin`, and bring the records of the user's links in those folders up to date.

    The search runs in the background. A guest cannot mislead it, since it goes by the same times as the guard.
    """
    folders = list(folders)
    for folder in folders:
        _forget_removed(marks, folder)
    marks.begin(sandbox, folders, protected)
    if folders:
        threading.Thread(target=_record_all, args=(marks, folders), daemon=True).start()


def trust_symlink(marks: WriteHistory, path: str) -> str:
    """Record that the link at this absolute path is the user's. Return its text."""
    try:
        with ResolvedPath(path, marks, follow=False) as walk:
            text = os.readlink(walk.name, dir_fd=walk.descriptor)
            walk.record_as_users(text)
    except OSError:
        raise SandboxError("bad_request", printable(f"{path} is not a symlink."), "Give the link's own path.") from None
    return text


def _forget_removed(marks: WriteHistory, workspace: str) -> None:
    """Forget the links that the user has removed or changed, so that the next guest cannot bring them back.

    While a sandbox has the folder they are kept, since another branch may be checked out for a while.
    """
    inode = inode_of(os.stat(workspace))
    key = inode_key(inode)
    gone = [name for name, text in marks.own_links.all_in(workspace, key) if _text_of(f"{workspace}/{name}") != text]
    if gone and not any(visit.is_under_way for visit in marks.windows(workspace, inode)):
        marks.own_links.change(workspace, key, dict.fromkeys(gone))


def _text_of(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _record_all(marks: WriteHistory, workspaces: list[str]) -> None:
    for workspace in workspaces:
        with contextlib.suppress(SandboxError, OSError):  # such a link is then judged by its times alone
            key = inode_key(inode_of(os.stat(workspace)))
            known = marks.own_links.all_in(workspace, key)
            for level in _links_by_depth(workspace):
                found = {
                    name: text
                    for folder, names in level.items()
                    for name, text in _own_links_among(marks, workspace, folder, names, known)
                }
                marks.own_links.change(workspace, key, found)


def _own_links_among(
    marks: WriteHistory, workspace: str, folder: str, names: list[str], known: set[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """Yield the path in the workspace and the text of each of these links that is the user's and not yet `known`."""
    paths = {os.path.relpath(path := f"{folder}/{name}", workspace): path for name in names}
    new = {name: path for name, path in paths.items() if (name, _text_of(path)) not in known}
    if not new:
        return
    with contextlib.suppress(SandboxError, OSError), ResolvedPath(f"{folder}/{names[0]}", marks, follow=False) as walk:
        if os.path.dirname(walk.path) != folder:  # a guest has put a link in the folder's place
            return
        workspaces = walk.workspaces()
        for name, path in new.items():
            text, makers = walk.inspect_symlink(walk.descriptor, path, workspaces)
            if not makers:
                yield name, text


def _links_by_depth(top: str) -> Iterator[dict[str, list[str]]]:
    """Yield the names of the links in each folder, one depth at a time, until a limit is reached."""
    pending = deque([top])
    entries_left = MAX_ENTRIES
    links_left = MAX_LINKS
    while pending:
        level = {}
        for _ in range(len(pending)):
            folder = pending.popleft()
            if entries_left <= 0 or links_left <= 0:
                continue
            links, folders, count = _list(folder, entries_left, is_top=folder == top)
            if MAX_ENTRIES - entries_left < _FIRST_ENTRIES <= MAX_ENTRIES - entries_left + count:
                time.sleep(1)
            entries_left -= count
            pending += folders
            if links:
                level[folder] = links[:links_left]
                links_left -= len(links)
        yield level


def _list(folder: str, most: int, is_top: bool) -> tuple[list[str], list[str], int]:
    """Return the names of a folder's links, the paths of the folders to search in it, and how many entries it read."""
    links = []
    folders = []
    count = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for count, entry in enumerate(entries, 1):
            if entry.name in ENVIRONMENT_MARKS and not is_top:
                return [], [], count
            if entry.is_symlink():
                links.append(entry.name)
            elif entry.is_dir(follow_symlinks=False) and entry.name not in _NOT_SEARCHED:
                folders.append(entry.path)
            if count >= most:
                break
    return links, folders, count
