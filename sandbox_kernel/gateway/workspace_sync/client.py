"""Calls to the agent's sync service, from a thread. Nothing that it answers is trusted."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ...errors import SandboxError
from ...hostfs.safe_dir import MAX_DEPTH, MAX_ENTRIES, FileStat
from ...policy.folders import NEVER_COPIED
from ...wire import records
from ...wire.aio import Channel
from ...wire.mux import ProtocolError
from ..box.connection import AgentConnection
from .reconcile import FOLDER, IGNORED_PREFIXES, UNREADABLE, is_ignored, lies_in

T = TypeVar("T")

GUEST_TIMEOUT = 120
"""Seconds that the guest may be silent."""
_MAX_PATH = 4352
_MAX_PATH_BYTES = 48 << 20
_BUFFER = 256 * 1024

_Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Stamp = tuple[
    Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)], Annotated[int, msgspec.Meta(ge=-1, le=1 << 62)], _Number, _Number
]


class _Reply(msgspec.Struct):
    entries: dict[str, _Stamp | None] = {}
    done: bool = False
    too_large: bool = False
    used: _Number = 0
    stat: _Stamp | None = None
    digest: Annotated[str, msgspec.Meta(max_length=64)] = ""
    changed: bool = False
    error: Annotated[str, msgspec.Meta(max_length=200)] | None = None


@dataclass(frozen=True)
class GuestResult:
    stamp: FileStat | None = None
    digest: str = ""
    changed: bool = False
    """It was no longer as expected, so nothing was done."""
    error: str | None = None


@dataclass(frozen=True)
class GuestChange:
    kind: Literal["file", "link", "folder", "remove", "move"]
    path: str
    expected: FileStat | None = None
    text: str = ""
    """A link's, or the new name."""
    like: FileStat = FOLDER
    chunks: Iterable[bytes] = field(default=(), repr=False)


def too_large(what: str) -> SandboxError:
    return SandboxError(
        "too_large",
        f"{what} has more than {MAX_ENTRIES:,} files, or folders nested {MAX_DEPTH} deep, which is too much to sync.",
        "Move some of them out of the workspace.",
    )


class GuestSyncClient:
    """After an exception it is out of step, and must be closed."""

    def __init__(self, link: AgentConnection, channel: Channel) -> None:
        self.link = link
        self.used = 0
        """The guest's word for the size of what was last measured."""
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._listed: dict[str, dict[str, FileStat]] = {}
        self._incoming, self._outgoing = bytearray(), bytearray()

    @classmethod
    async def open(cls, link: AgentConnection) -> "GuestSyncClient":
        ignored = {"ignored_names": NEVER_COPIED, "ignored_prefixes": IGNORED_PREFIXES}
        return cls(link, await link.open("sync", {"entries": MAX_ENTRIES, "depth": MAX_DEPTH, **ignored}))

    def close(self) -> None:
        """On the loop. It wakes the thread, with an error."""
        self._channel.close()

    def begin_scan(self, top: str, skipped: Iterable[str], measured: Sequence[str] = ()) -> None:
        self._request("scan", top, skipped=list(map(_encode, skipped)), measured=measured)
        self._flush()

    def finish_scan(self, top: str, skipped: set[str]) -> dict[str, FileStat]:
        listed, count, size = self._listed.setdefault(top, {}), 0, 0
        while True:
            reply = self._reply()
            if reply.too_large:
                raise too_large("The sandbox's workspace")
            for text, stamp in reply.entries.items():
                path = _decode(text)
                if stamp is None or lies_in(path, skipped):
                    listed.pop(path, None)
                elif path or stamp == UNREADABLE:
                    listed[path] = _stamp(stamp)
                size += len(text)
            count += len(reply.entries)
            if count > 2 * MAX_ENTRIES or len(listed) > 2 * MAX_ENTRIES or not (reply.entries or reply.done):
                raise ProtocolError("a listing has no end")
            if size > 2 * _MAX_PATH_BYTES or (reply.done and size and sum(map(len, listed)) > _MAX_PATH_BYTES):
                raise too_large("The sandbox's workspace")
            if reply.done:
                self.used = reply.used or self.used
                return listed

    def ask_for(self, top: str, paths: Sequence[str]) -> None:
        """Call `receive` once for each."""
        self._request("get", top, paths=list(map(_encode, paths)))

    def receive(self, write: Callable[[bytes], object], most: int) -> GuestResult:
        digest = hashlib.sha256()
        while (record := self._record())[0] == records.STDOUT and record[1]:
            if (most := most - len(record[1])) < 0:
                raise ProtocolError("a file is larger than any may be")
            digest.update(record[1])
            write(record[1])
        return self._outcome(_parse(*record), digest.hexdigest())

    def digests(self, top: str, paths: Sequence[str]) -> list[GuestResult]:
        self._request("digest", top, paths=list(map(_encode, paths)))
        return [self._outcome(reply := self._reply(), reply.digest) for _ in paths]

    def change(self, top: str, changes: Sequence[GuestChange]) -> list[GuestResult]:
        self._request("change", top, changes=list(map(_described, changes)))
        for change in (change for change in changes if change.kind == "file"):
            for chunk in change.chunks:
                self._send(records.record(records.STDIN, chunk))
            self._send(records.record(records.STDIN, b""))
        return [self._outcome(self._reply(), "") for _ in changes]

    def _outcome(self, reply: _Reply, digest: str) -> GuestResult:
        return GuestResult(reply.stat and _stamp(reply.stat), digest, reply.changed, reply.error)

    def _request(self, action: str, top: str, **fields: object) -> None:
        self._send(records.record(records.JSON, json.dumps({"action": action, "top": top, **fields}).encode()))

    def _send(self, data: bytes) -> None:
        self._outgoing += data
        if len(self._outgoing) > _BUFFER:
            self._flush()

    def _flush(self) -> None:
        if self._outgoing:
            self._wait(self._channel.write(bytes(self._outgoing)))
            self._outgoing.clear()

    def _reply(self) -> _Reply:
        return _parse(*self._record())

    def _record(self) -> tuple[int, bytes]:
        self._flush()
        kind, size = records.HEADER.unpack(self._read(records.HEADER.size))
        if size > records.MAX_FROM_GUEST:
            raise ProtocolError(f"a record has {size} bytes")
        return kind, self._read(size)

    def _read(self, size: int) -> bytes:
        while len(self._incoming) < size:
            if not (data := self._wait(self._channel.read())):
                raise _silent()
            self._incoming += data
        data = bytes(self._incoming[:size])
        del self._incoming[:size]
        return data

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Never an OSError, which callers take for one file's."""
        try:
            return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, GUEST_TIMEOUT), self._loop).result()
        except OSError:
            raise _silent() from None


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + 500] for start in range(0, len(items), 500))


def _described(change: GuestChange) -> dict[str, object]:
    """Its owner can always read it there, or it could not come back."""
    texts = {"path": _encode(change.path), "text": _encode(change.text), "kind": change.kind}
    like = {"mode": change.like.mode & 0o777 | 0o400, "modified": max(0, change.like.modified)}
    return {**texts, **like, "expected": change.expected}


def _silent() -> SandboxError:
    return SandboxError("sync_failed", "The sandbox stopped answering while its files were synced.", "Try again.")


def _parse(kind: int, body: bytes) -> _Reply:
    with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        if kind == records.JSON:
            return msgspec.json.decode(body, type=_Reply)
    raise ProtocolError("a reply about files is malformed")


def _stamp(fields: _Stamp) -> FileStat:
    stamp = FileStat(*fields)
    return UNREADABLE if stamp.size < 0 else FOLDER if stamp.is_folder else stamp


def _encode(path: str) -> str:
    return os.fsencode(path).decode("latin-1")


def _decode(text: str) -> str:
    with contextlib.suppress(UnicodeError):
        path = os.fsdecode(text.encode("latin-1"))
        names = path.split("/") if path else []
        is_plain = "\0" not in path and not any(name in ("", ".", "..") or is_ignored(name) for name in names)
        if is_plain and len(names) <= MAX_DEPTH and len(text) <= _MAX_PATH:
            return path
    raise ProtocolError("a path in a listing leads out of the workspace, or is not one")
