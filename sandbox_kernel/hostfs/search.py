"""Searching all of a shared folder for the files that need protection, however large it is.

What each folder holds is remembered, so a later search lists only the folders that have changed. A folder's change
time shows that. In a large tree on a local disk inotify shows it too, and then a search reads nothing at all.
"""

import contextlib
import functools
import math
import os
import re
import stat
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from ..policy.autorun_files import AUTORUN_NAMES, ENVIRONMENT_MARKS
from ..policy.credential_files import kind_of
from . import inotify

_NOT_SEARCHED = ("node_modules", "__pycache__", ".git", ".hg")
_SMALL_FOLDERS = 50
_SMALL_ENTRIES = 5000
"""A tree below both of these is not worth an inotify queue, of which a user has few."""
_QUICK_CHECKS = 500
"""How many folders that cannot be watched are looked at before a cell. Each full search looks at all."""
_SHARE_OF_WATCHES = 8

Version = object
"""Equal to an earlier one only if the file has not changed since."""


@dataclass
class Findings:
    """Full paths, nearest the top first."""

    autorun: list[str] = field(default_factory=list)
    """What the host runs, Python environments included."""
    credentials: list[str] = field(default_factory=list)
    """Files and links that may hold credentials, to judge by their names."""
    sockets_and_pipes: list[str] = field(default_factory=list)
    """Sockets and pipes."""
    locked: list[str] = field(default_factory=list)
    """The user's own folders that cannot be listed until their mode is changed."""


@dataclass
class _Listing:
    version: Version
    watch: int | None
    folders: list[str] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    is_environment: bool = False


def version_of(path: str) -> Version:
    """Read a file's version. One that changed within the clock's last tick may change again unseen, and equals none."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    tick = 0.02 if found.st_ctime_ns % 1_000_000_000 else 2
    if abs(time.time() - found.st_ctime) < tick:
        return object()
    return found.st_dev, found.st_ino, found.st_ctime_ns


class FolderSearch:
    """The searches of one folder. Safe to use from any thread."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._lock = threading.Lock()
        self._listings: dict[str, _Listing] = {}
        self._unwatched: list[str] = []
        self._findings: Findings | None = None
        self._notices: inotify.Inotify | None = None
        self._watched: dict[int, str] = {}
        self._changed: set[int] = set()
        self._entries = 0
        self._mounts: list[bytes] | None = None
        self._full_search_due = math.inf
        """Set where quick searches pass some folders by."""

    def is_current(self, findings: Findings) -> bool:
        """Whether a quick search would return these very findings. It does not wait for one that is under way."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return findings is self._findings and time.monotonic() < self._full_search_due and not self._has_changed()
        finally:
            self._lock.release()

    def run(self, is_quick: bool = False) -> Findings:
        """Search the folder. A quick search trusts inotify, and looks at only so many unwatched folders."""
        with self._lock:
            began = time.monotonic()
            if not is_quick:
                mounts = _mounts_below(self._top)  # inotify does not tell when a folder is mounted over
                is_quick = mounts == self._mounts and len(self._unwatched) < _QUICK_CHECKS
                self._mounts = mounts
            is_quick = is_quick and began < self._full_search_due
            if self._has_changed() or self._findings is None or not is_quick:
                self._search(is_quick)
                if not is_quick:
                    rest = max(5, 200 * (time.monotonic() - began))
                    self._full_search_due = began + rest if len(self._unwatched) == _QUICK_CHECKS else math.inf
            assert self._findings is not None
            return self._findings

    def _search(self, is_quick: bool) -> None:
        was_watched = self._notices is not None
        found = self._walk(is_quick)
        if self._notices and not was_watched:  # the tree has turned out to be large, so watch its first folders too
            self._listings = {path: listing for path, listing in self._listings.items() if listing.watch}
            found = self._walk(is_quick=True)
        if found != self._findings:
            self._findings = found

    def _has_changed(self) -> bool:
        for event in self._notices.events() if self._notices else ():
            if event.flags & inotify.OVERFLOW:
                self._changed |= self._watched.keys()
            elif event.flags & inotify.IS_FOLDER or _is_of_interest(self._watched.get(event.watch, ""), event.name):
                self._changed.add(event.watch)
        return bool(self._changed) or any(version_of(path) != self._listings[path].version for path in self._unwatched)

    def _walk(self, is_quick: bool) -> Findings:
        found = Findings()
        listings: dict[str, _Listing] = {}
        unwatched: list[str] = []
        pending = deque([(self._top, False, True)])
        while pending:
            path, is_in_hook, may_be_replaced = pending.popleft()
            listing = earlier = self._listings.get(path)
            is_trusted = is_quick and listing and (listing.watch or len(unwatched) >= _QUICK_CHECKS)
            if (
                listing is None
                or listing.watch in self._changed
                or ((may_be_replaced or not is_trusted) and version_of(path) != listing.version)
            ):
                listing = self._list(path, len(listings))
            listings[path] = listing
            if listing.watch is None and len(unwatched) < _QUICK_CHECKS:
                unwatched.append(path)
            found.credentials += listing.found.credentials
            if listing.is_environment and path != self._top:
                found.autorun += [] if is_in_hook else [path]
                continue
            found.autorun += [] if is_in_hook else listing.found.autorun
            found.sockets_and_pipes += listing.found.sockets_and_pipes
            found.locked += listing.found.locked
            for inner in listing.folders:
                pending.append((inner, is_in_hook or inner in listing.found.autorun, listing is not earlier))
        self._listings = listings
        self._unwatched = unwatched
        self._watched = {listing.watch: path for path, listing in listings.items() if listing.watch}
        self._changed = set()
        return found

    def _list(self, path: str, folders_so_far: int) -> _Listing:
        watch = self._watch(path, folders_so_far)  # first, so that nothing that happens meanwhile is missed
        listing = _Listing(version_of(path), watch)
        found = listing.found
        if not os.access(path, os.R_OK | os.X_OK):
            listing.watch = None  # its version tells when its mode changes
            with contextlib.suppress(OSError):
                about = os.lstat(path)
                found.locked += [path] if stat.S_ISDIR(about.st_mode) and about.st_uid == os.geteuid() else []
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                self._entries += 1
                _note(entry, listing)
        for paths in (listing.folders, found.autorun, found.credentials):
            paths.sort()
        return listing

    def _watch(self, path: str, folders_so_far: int) -> int | None:
        is_large = folders_so_far > _SMALL_FOLDERS or self._entries > _SMALL_ENTRIES
        if self._notices is None and is_large and inotify.is_local(path):
            self._notices = inotify.Inotify()
        if self._notices and folders_so_far < inotify.most_watches() // _SHARE_OF_WATCHES and inotify.is_local(path):
            return self._notices.watch(path, inotify.NAME_CHANGES)
        return None


@functools.lru_cache(16)
def shared_search(top: str) -> FolderSearch:
    """Return the search of a folder, which all sandboxes there share."""
    return FolderSearch(top)


def _mounts_below(top: str) -> list[bytes]:
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(top))
    with contextlib.suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        return [line for line in mounts if escaped in line]
    return []


def _is_of_interest(folder: str, name: str) -> bool:
    return name in AUTORUN_NAMES or name in ENVIRONMENT_MARKS or kind_of(f"{folder}/{name}") is not None


def _note(entry: os.DirEntry[str], listing: _Listing) -> None:
    name = entry.name
    found = listing.found
    if name in AUTORUN_NAMES:
        found.autorun.append(entry.path)
    elif name in ENVIRONMENT_MARKS:
        listing.is_environment = True
    if entry.is_dir(follow_symlinks=False):
        if name == ".git":
            found.credentials += _git_settings(entry.path)
        elif name not in _NOT_SEARCHED:
            listing.folders.append(entry.path)
    elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
        found.sockets_and_pipes.append(entry.path)
    elif kind_of(entry.path):
        found.credentials.append(entry.path)


def _git_settings(repository: str) -> list[str]:
    """List the settings files of a repository and of its submodules."""
    found = [f"{repository}/config"]
    for folder, inner, files in os.walk(f"{repository}/modules"):
        if "HEAD" in files:
            found.append(f"{folder}/config")
            inner[:] = [name for name in inner if name == "modules"]
    return found
