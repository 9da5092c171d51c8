"""The agent's part in syncing a workspace that cannot be mounted. The gateway decides, and this obeys.

One channel serves a box for as long as it lasts. Paths are bytes, written as Latin-1. A stamp is
[mode, size, modified, changed]. Each change names the stamp that it expects to find, so that none
overwrites what the code has written meanwhile.

  scan     answered by what differs from the last scan of that folder, in records, the last with `done`
  get      for each path, the file's bytes in STDOUT records, and then an outcome
  digest   for each path, an outcome
  change   followed by each file's bytes in STDIN records, up to an empty one; then an outcome for each change
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from typing import Any

from ...wire import records
from ..agent.stream import Channel

Stamp = tuple[int, int, int, int]

_FOLDER: Stamp = (stat.S_IFDIR, 0, 0, 0)
_UNREADABLE: Stamp = (stat.S_IFDIR, -1, 0, 0)
_UNKNOWN: Stamp = (stat.S_IFREG, 0, 0, 0)
_CHUNK = 96 * 1024
_TICK = 0.012


class _Changed(Exception):
    """It is not as the gateway expects."""


def serve(channel: Channel, first: dict[str, Any]) -> None:
    session = _Session(channel, first)
    actions = {"scan": session.scan, "get": session.get, "digest": session.digest, "change": session.change}
    while True:
        request = channel.read_json()
        actions[request["action"]](request["top"].encode("latin-1") + b"/", request)


class _Session:
    def __init__(self, channel: Channel, limits: dict[str, Any]) -> None:
        self._channel = channel
        self._most, self._deepest = limits["entries"], limits["depth"]
        self._names = {name.encode() for name in limits["ignored_names"]}
        self._prefixes = tuple(prefix.encode() for prefix in limits["ignored_prefixes"])
        self._listed: dict[bytes, dict[bytes, Stamp]] = {}

    def scan(self, top: bytes, request: dict[str, Any]) -> None:
        now = self._listing(top, {path.encode("latin-1") for path in request["skipped"]})
        if len(now) > self._most:
            self._say({"done": True, "too_large": True})
            return
        before, self._listed[top] = self._listed.get(top, {}), now
        batch: dict[str, Stamp | None] = {}
        size = 0
        for path in (*(before.keys() - now.keys()), *(path for path in now if now[path] != before.get(path))):
            batch[path.decode("latin-1")] = now.get(path)
            if (size := size + 6 * len(path) + 100) > _CHUNK:
                self._say({"entries": batch})
                batch, size = {}, 0
        self._say({"entries": batch, "done": True, "used": sum(map(_disk_use, request["measured"]))})

    def get(self, top: bytes, request: dict[str, Any], send: bool = True) -> None:
        for path in request["paths"]:
            self._say(_outcome(self._read, top + path.encode("latin-1"), send))

    def digest(self, top: bytes, request: dict[str, Any]) -> None:
        self.get(top, request, send=False)

    def change(self, top: bytes, request: dict[str, Any]) -> None:
        outcomes = []
        for change in request["changes"]:
            chunks = self._chunks() if change["kind"] == "file" else iter(())
            outcomes.append(_outcome(_change, top, change, chunks))
            for _ in chunks:  # of a file that was refused
                pass
        for outcome in outcomes:
            self._say(outcome)

    def _listing(self, top: bytes, skipped: set[bytes]) -> dict[bytes, Stamp]:
        found: dict[bytes, Stamp] = {}
        pending = [b""]
        while pending and len(found) <= self._most:
            prefix = pending.pop()
            try:
                if prefix.count(b"/") >= self._deepest:
                    raise PermissionError
                with os.scandir(top + prefix) as entries:
                    for entry in entries:
                        name, path = entry.name, prefix + entry.name
                        if not (name in self._names or name.startswith(self._prefixes) or path in skipped):
                            with contextlib.suppress(FileNotFoundError):
                                found[path] = _stamp(entry.stat(follow_symlinks=False))
                                pending += [path + b"/"] if found[path] == _FOLDER else []
            except OSError:  # which must not pass for an empty folder
                found[prefix[:-1]] = _UNREADABLE
        return found

    def _read(self, path: bytes, send: bool) -> dict[str, Any]:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            stamp, digest = _stamp(os.fstat(file.fileno())), hashlib.sha256()
            if not stat.S_ISREG(stamp[0]):
                raise _Changed
            # The clock moves in steps, and a write within this one would leave the stamp as it is.
            time.sleep(max(0, min(_TICK, stamp[3] / 1e9 + _TICK - time.time())))
            left = stamp[1]
            while left and (chunk := file.read(min(left, _CHUNK))):
                left -= len(chunk)
                self._channel.write(records.record(records.STDOUT, chunk)) if send else digest.update(chunk)
        return {"stamp": stamp, "digest": "" if send else digest.hexdigest()}

    def _chunks(self) -> Iterator[bytes]:
        while chunk := self._channel.read_record()[1]:
            yield chunk

    def _say(self, value: object) -> None:
        self._channel.write(records.json_record(value))


def _outcome(work: Any, *arguments: object) -> Any:
    try:
        return work(*arguments)
    except (_Changed, FileNotFoundError):
        return {"changed": True}
    except OSError as error:
        return {"error": error.strerror or "it failed"}


def _change(top: bytes, change: dict[str, Any], chunks: Iterator[bytes]) -> dict[str, Any]:
    path, kind = top + change["path"].encode("latin-1"), change["kind"]
    expected = change["expected"] and tuple(change["expected"])
    if kind == "move":
        if os.path.lexists(target := top + change["text"].encode("latin-1")):
            raise _Changed
        os.rename(path, target)
        return {}
    if kind == "remove":
        _expect(path, expected)
        _remove_folder(path) if expected == _FOLDER else os.unlink(path)
        return {}
    if kind == "folder":
        os.makedirs(path, exist_ok=True)
        return {"stamp": _FOLDER}
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = os.path.dirname(path) + f"/{records.draft_name()}".encode()
    try:
        if kind == "link":
            os.symlink(change["text"].encode("latin-1"), partial)
        else:
            with open(partial, "xb") as file:
                file.writelines(chunks)
                os.fchmod(file.fileno(), change["mode"])
            os.utime(partial, ns=(change["modified"],) * 2)
        made = _stamp(os.lstat(partial))
        _expect(path, expected)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    now = _stamp(os.lstat(path))
    return {"stamp": now if now[:3] == made[:3] else _UNKNOWN}


def _expect(path: bytes, expected: Stamp | None) -> None:
    if (_stamp(os.lstat(path)) if os.path.lexists(path) else None) != expected:
        raise _Changed


def _remove_folder(path: bytes) -> None:
    shutil.rmtree(path + b"/__pycache__", ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(path)
    _expect(path, None)


def _stamp(found: os.stat_result) -> Stamp:
    if stat.S_ISDIR(found.st_mode):
        return _FOLDER
    return found.st_mode, found.st_size, max(0, min(found.st_mtime_ns, 1 << 62)), found.st_ctime_ns


def _disk_use(top: str) -> int:
    used, pending = 0, [top]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                used += entry.stat(follow_symlinks=False).st_blocks * 512
                pending += [entry.path] if entry.is_dir(follow_symlinks=False) else []
    return used
