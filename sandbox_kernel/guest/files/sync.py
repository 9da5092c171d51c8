"""The guest agent's half of workspace sync, for a workspace that cannot be mounted. The gateway makes every decision.

One channel serves a box for its whole life. A path is bytes, sent as Latin-1 text. A stat is the list
[mode, size, modified, changed]. Each change carries the stat that it expects to find, so it never overwrites what
the sandbox's code has written in the meantime.

  scan     The replies list what differs from the last scan of that folder. The last reply has `done`.
  get      For each path, the file's bytes come in STDOUT records, and then a result.
  digest   For each path, there is a result.
  change   The client sends each file's bytes in STDIN records, and an empty record after each file. Then there is
           a result for each change.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...wire import records
from ..agent.stream import Channel
from .changes import ignoring_errors, temporary_sibling
from .walk import ignore_error, walk

Stat = tuple[int, int, int, int]

# These three match the constants in the gateway's `workspace_sync.reconcile`.
_FOLDER: Stat = (stat.S_IFDIR, 0, 0, 0)
_UNREADABLE: Stat = (stat.S_IFDIR, -1, 0, 0)
_UNKNOWN: Stat = (stat.S_IFREG, 0, 0, 0)
_CHUNK_SIZE = 96 * 1024
_CLOCK_TICK = 0.012


class _ChangedError(Exception):
    """The file is not in the state that the gateway expects."""


def serve(channel: Channel, limits: dict[str, Any]) -> None:
    """Answer sync requests until the channel closes. `limits` is the request that opened it."""
    session = _SyncSession(channel, limits)
    actions = {"scan": session.scan, "get": session.get, "digest": session.digest, "change": session.change}
    while True:
        request = channel.read_json()
        top = request["top"].encode("latin-1") + b"/"
        actions[request["action"]](top, request)


class _SyncSession:
    """The actions of one channel. Each takes the synced folder, with a slash at its end, and the request."""

    def __init__(self, channel: Channel, limits: dict[str, Any]) -> None:
        self._channel = channel
        self._max_entries: int = limits["entries"]
        self._max_depth: int = limits["depth"]
        self._ignored_names = {name.encode() for name in limits["ignored_names"]}
        self._ignored_prefixes = tuple(prefix.encode() for prefix in limits["ignored_prefixes"])
        self._last_listings: dict[bytes, dict[bytes, Stat]] = {}

    def scan(self, top: bytes, request: dict[str, Any]) -> None:
        listing = self._list(top, {top + path.encode("latin-1") for path in request["skipped"]})
        if len(listing) > self._max_entries:
            self._reply({"done": True, "too_large": True})
            return
        previous = self._last_listings.get(top, {})
        self._last_listings[top] = listing
        deleted = previous.keys() - listing.keys()
        changed = [path for path, status in listing.items() if status != previous.get(path)]
        batch: dict[str, Stat | None] = {}
        size = 0
        for path in (*deleted, *changed):
            batch[path.decode("latin-1")] = listing.get(path)
            size += 6 * len(path) + 100  # the most that an entry can take in JSON
            if size > _CHUNK_SIZE:
                self._reply({"entries": batch})
                batch = {}
                size = 0
        self._reply({"entries": batch, "done": True, "used": sum(map(_disk_use, request["measured"]))})

    def get(self, top: bytes, request: dict[str, Any]) -> None:
        for path in request["paths"]:
            self._reply(_result_of(self._send_file, top + path.encode("latin-1")))

    def digest(self, top: bytes, request: dict[str, Any]) -> None:
        for path in request["paths"]:
            self._reply(_result_of(_digest_file, top + path.encode("latin-1")))

    def change(self, top: bytes, request: dict[str, Any]) -> None:
        results = []
        for change in request["changes"]:
            chunks = self._receive_chunks() if change["kind"] == "file" else iter(())
            results.append(_result_of(_apply_change, top, change, chunks))
            for _ in chunks:  # read the rest of a refused file, to keep the channel in step
                pass
        for result in results:
            self._reply(result)

    def _list(self, top: bytes, skipped: set[bytes]) -> dict[bytes, Stat]:
        """Return the stats below `top` by relative path. Stop at one entry over the limit. `skipped` is full paths."""
        listing: dict[bytes, Stat] = {}
        start = len(top)

        def synced(entries: Iterator[os.DirEntry[bytes]]) -> Iterator[os.DirEntry[bytes]]:
            for entry in entries:
                is_ignored = entry.name in self._ignored_names or entry.name.startswith(self._ignored_prefixes)
                if not is_ignored and entry.path not in skipped:
                    yield entry

        def mark_unreadable(folder: bytes, error: OSError | None = None) -> None:
            listing[folder[start:]] = _UNREADABLE  # as an empty folder, it would have its files deleted on the host

        def enter(folder: os.DirEntry[bytes]) -> bool:
            is_too_deep = folder.path.count(b"/", start) + 1 >= self._max_depth
            if is_too_deep:
                mark_unreadable(folder.path)
            return not is_too_deep

        for entry in walk(top, synced, enter, mark_unreadable, with_stat=True):
            listing[entry.path[start:]] = _to_stat(entry.stat(follow_symlinks=False))
            if len(listing) > self._max_entries:
                break
        return listing

    def _send_file(self, path: bytes) -> dict[str, Any]:
        return {"stat": _read_file(path, lambda chunk: self._channel.write(records.record(records.STDOUT, chunk)))}

    def _receive_chunks(self) -> Iterator[bytes]:
        while chunk := self._channel.read_record()[1]:
            yield chunk

    def _reply(self, value: object) -> None:
        self._channel.write(records.json_record(value))


def _result_of(action: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """Call `action`, and turn its failure into a result for the gateway."""
    try:
        return action(*arguments)
    except (_ChangedError, FileNotFoundError):
        return {"changed": True}
    except OSError as error:
        return {"error": error.strerror or "it failed"}


def _read_file(path: bytes, consume: Callable[[bytes], object]) -> Stat:
    """Pass a regular file's content to `consume`, up to the size that it had when opened. Return its stat then."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise _ChangedError
        # File times move in ticks. Wait out the tick of the last change, so that any later write changes the stat.
        time.sleep(max(0, min(_CLOCK_TICK, status.st_ctime + _CLOCK_TICK - time.time())))
        remaining = status.st_size
        while remaining and (chunk := file.read(min(remaining, _CHUNK_SIZE))):
            remaining -= len(chunk)
            consume(chunk)
    return _to_stat(status)


def _digest_file(path: bytes) -> dict[str, Any]:
    digest = hashlib.sha256()
    status = _read_file(path, digest.update)
    return {"stat": status, "digest": digest.hexdigest()}


def _apply_change(top: bytes, change: dict[str, Any], chunks: Iterator[bytes]) -> dict[str, Any]:
    path = top + change["path"].encode("latin-1")
    kind = change["kind"]
    expected = tuple(change["expected"]) if change["expected"] else None
    if kind == "move":
        target = top + change["text"].encode("latin-1")
        _require_stat(target, None)
        os.rename(path, target)
        return {}
    if kind == "remove":
        _require_stat(path, expected)
        if expected == _FOLDER:
            _remove_folder(path)
        else:
            os.unlink(path)
        return {}
    if kind == "folder":
        os.makedirs(path, exist_ok=True)
        return {"stat": _FOLDER}
    return {"stat": _replace(path, change, chunks, expected)}


def _replace(path: bytes, change: dict[str, Any], chunks: Iterator[bytes], expected: Stat | None) -> Stat:
    """Put a file or symlink at `path` atomically. Return its stat, or _UNKNOWN if it has been changed already."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = temporary_sibling(path)
    try:
        if change["kind"] == "link":
            os.symlink(change["text"].encode("latin-1"), temporary)
        else:
            with open(temporary, "xb") as file:
                file.writelines(chunks)
                os.fchmod(file.fileno(), change["mode"])
            os.utime(temporary, ns=(change["modified"], change["modified"]))
        written = _to_stat(os.lstat(temporary))
        _require_stat(path, expected)
        os.replace(temporary, path)
    except BaseException:
        ignoring_errors(os.unlink, temporary)
        raise
    current = _to_stat(os.lstat(path))
    return current if current[:3] == written[:3] else _UNKNOWN  # the rename itself moves the change time


def _require_stat(path: bytes, expected: Stat | None) -> None:
    """Raise _ChangedError unless `path` has this stat. None means that it must not exist."""
    current = _to_stat(os.lstat(path)) if os.path.lexists(path) else None
    if current != expected:
        raise _ChangedError


def _remove_folder(path: bytes) -> None:
    """Remove a folder that holds nothing but Python's cache. Raise _ChangedError if it holds more."""
    shutil.rmtree(path + b"/__pycache__", ignore_errors=True)
    ignoring_errors(os.rmdir, path)
    _require_stat(path, None)


def _to_stat(status: os.stat_result) -> Stat:
    if stat.S_ISDIR(status.st_mode):
        return _FOLDER
    return status.st_mode, status.st_size, max(0, min(status.st_mtime_ns, 1 << 62)), status.st_ctime_ns


def _disk_use(top: str) -> int:
    entries = walk(top, iter, on_error=ignore_error, with_stat=True)
    return sum(entry.stat(follow_symlinks=False).st_blocks * 512 for entry in entries)
