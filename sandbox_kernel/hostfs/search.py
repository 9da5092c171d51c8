"""Search a whole shared folder, however large, for the files that need protection.

Each folder's listing is cached, so a later search lists only the folders whose change time has moved. A large tree on
a local disk is also watched with inotify. While that reports nothing, a search does not touch the disk at all.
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
"""A tree below both limits is not watched, because a user can have only a few inotify queues."""
_QUICK_CHECKS = 500
"""How many unwatched folders a quick search checks. A full search checks all of them."""
_WATCH_SHARE_DIVISOR = 8
"""One tree takes at most this fraction of the user's inotify watches."""

Version = object
"""A value that equals an earlier version of a file only if the file has not changed since."""


@dataclass
class Findings:
    """The result of a search. Each list holds full paths, the shallowest first."""

    autorun: list[str] = field(default_factory=list)
    """Autorun files and Python environments, which the host may run."""
    credentials: list[str] = field(default_factory=list)
    """Files and symlinks whose names suggest that they hold credentials."""
    sockets_and_pipes: list[str] = field(default_factory=list)
    locked: list[str] = field(default_factory=list)
    """The user's own folders that cannot be listed until their mode is changed."""


@dataclass
class _Listing:
    """The cached content of one folder."""

    version: Version
    watch: int | None
    folders: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    is_environment: bool = False


def version_of(path: str) -> Version:
    """Return a file's version, or None if it is missing.

    A file that changed in the clock's last tick can change again with the same time, so its version equals no other.
    """
    try:
        status = os.lstat(path)
    except OSError:
        return None
    has_whole_seconds = status.st_ctime_ns % 1_000_000_000 == 0
    tick = 2 if has_whole_seconds else 0.02
    if abs(time.time() - status.st_ctime) < tick:
        return object()
    return status.st_dev, status.st_ino, status.st_ctime_ns


class FolderSearch:
    """The repeated search of one folder, with its cache. It is thread-safe."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._lock = threading.Lock()
        self._listings: dict[str, _Listing] = {}
        self._unwatched: list[str] = []
        self._findings: Findings | None = None
        self._inotify: inotify.Inotify | None = None
        self._watched: dict[int, str] = {}
        self._changed: set[int] = set()
        self._entries_seen = 0
        self._mounts: list[bytes] | None = None
        self._full_search_due = math.inf
        """When a quick search must become a full one. It is finite only if quick searches skip some folders."""

    def is_current(self, findings: Findings) -> bool:
        """Return True if a quick search would return this same object. Return False at once during a search."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return findings is self._findings and time.monotonic() < self._full_search_due and not self._has_changed()
        finally:
            self._lock.release()

    def run(self, is_quick: bool = False) -> Findings:
        """Search the folder. A quick search trusts inotify, and checks a limited number of unwatched folders."""
        with self._lock:
            began = time.monotonic()
            if not is_quick:
                mounts = _mounts_below(self._top)  # inotify does not report when a folder is mounted over
                is_quick = mounts == self._mounts and len(self._unwatched) < _QUICK_CHECKS
                self._mounts = mounts
            is_quick = is_quick and began < self._full_search_due
            if self._has_changed() or self._findings is None or not is_quick:
                self._search(is_quick)
                if not is_quick:
                    pause = max(5, 200 * (time.monotonic() - began))  # full searches take at most 0.5% of the time
                    self._full_search_due = began + pause if len(self._unwatched) == _QUICK_CHECKS else math.inf
            assert self._findings is not None
            return self._findings

    def _search(self, is_quick: bool) -> None:
        was_watched = self._inotify is not None
        findings = self._walk(is_quick)
        if self._inotify and not was_watched:  # the tree has turned out to be large, so watch its first folders too
            self._listings = {path: listing for path, listing in self._listings.items() if listing.watch}
            findings = self._walk(is_quick=True)
        if findings != self._findings:
            self._findings = findings

    def _has_changed(self) -> bool:
        """Read the inotify events, and return True if a watched or a checked folder has changed."""
        for event in self._inotify.events() if self._inotify else ():
            if event.flags & inotify.OVERFLOW:
                self._changed |= self._watched.keys()
            elif event.flags & inotify.IS_FOLDER or _affects_findings(self._watched.get(event.watch, ""), event.name):
                self._changed.add(event.watch)
        return bool(self._changed) or any(version_of(path) != self._listings[path].version for path in self._unwatched)

    def _walk(self, is_quick: bool) -> Findings:
        """Collect the findings breadth first, and list again each folder whose cached listing is stale."""
        findings = Findings()
        listings: dict[str, _Listing] = {}
        unwatched: list[str] = []
        # A folder whose parent has changed may have been replaced, which its own watch would not report.
        pending = deque([(self._top, False, True)])
        while pending:
            path, is_in_autorun, may_be_replaced = pending.popleft()
            listing = cached = self._listings.get(path)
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
            findings.credentials += listing.findings.credentials
            if listing.is_environment and path != self._top:
                if not is_in_autorun:
                    findings.autorun.append(path)
                continue
            if not is_in_autorun:
                findings.autorun += listing.findings.autorun
            findings.sockets_and_pipes += listing.findings.sockets_and_pipes
            findings.locked += listing.findings.locked
            for inner in listing.folders:
                pending.append((inner, is_in_autorun or inner in listing.findings.autorun, listing is not cached))
        self._listings = listings
        self._unwatched = unwatched
        self._watched = {listing.watch: path for path, listing in listings.items() if listing.watch}
        self._changed = set()
        return findings

    def _list(self, path: str, folders_so_far: int) -> _Listing:
        watch = self._watch(path, folders_so_far)  # before listing, so that no change is missed
        listing = _Listing(version_of(path), watch)
        findings = listing.findings
        if not os.access(path, os.R_OK | os.X_OK):
            listing.watch = None  # poll it: a change of mode causes no event, but does change its version
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                    findings.locked.append(path)
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                self._entries_seen += 1
                _add_to_listing(entry, listing)
        for paths in (listing.folders, findings.autorun, findings.credentials):
            paths.sort()
        return listing

    def _watch(self, path: str, folders_so_far: int) -> int | None:
        """Watch a folder if the tree is large and the disk is local. Return the watch's number, or None."""
        is_large = folders_so_far > _SMALL_FOLDERS or self._entries_seen > _SMALL_ENTRIES
        if self._inotify is None and is_large and inotify.is_local(path):
            self._inotify = inotify.Inotify()
        if self._inotify and folders_so_far < inotify.most_watches() // _WATCH_SHARE_DIVISOR and inotify.is_local(path):
            return self._inotify.watch(path, inotify.NAME_CHANGES)
        return None


@functools.lru_cache(16)
def shared_search(top: str) -> FolderSearch:
    """Return the search of a folder, which all sandboxes there share."""
    return FolderSearch(top)


def _mounts_below(top: str) -> list[bytes]:
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(top))
    with contextlib.suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        return [line for line in mounts if escaped in line]
    return []


def _affects_findings(folder: str, name: str) -> bool:
    return name in AUTORUN_NAMES or name in ENVIRONMENT_MARKS or kind_of(f"{folder}/{name}") is not None


def _add_to_listing(entry: os.DirEntry[str], listing: _Listing) -> None:
    name = entry.name
    findings = listing.findings
    if name in AUTORUN_NAMES:
        findings.autorun.append(entry.path)
    elif name in ENVIRONMENT_MARKS:
        listing.is_environment = True
    if entry.is_dir(follow_symlinks=False):
        if name == ".git":
            findings.credentials += _git_config_files(entry.path)
        elif name not in _NOT_SEARCHED:
            listing.folders.append(entry.path)
    elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
        findings.sockets_and_pipes.append(entry.path)
    elif kind_of(entry.path):
        findings.credentials.append(entry.path)


def _git_config_files(repository: str) -> list[str]:
    """List the config files of a Git repository and of its submodules."""
    paths = [f"{repository}/config"]
    for folder, inner, files in os.walk(f"{repository}/modules"):
        if "HEAD" in files:
            paths.append(f"{folder}/config")
            inner[:] = [name for name in inner if name == "modules"]
    return paths
