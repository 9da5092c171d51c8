"""The client of the guest agent's sync service, for use from a thread. No reply is trusted.

`guest.files.sync` describes the protocol.
"""

import asyncio
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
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
_BUFFER_SIZE = 256 * 1024

_Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Stat = tuple[
    Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)], Annotated[int, msgspec.Meta(ge=-1, le=1 << 62)], _Number, _Number
]


class _Reply(msgspec.Struct):
    entries: dict[str, _Stat | None] = {}
    done: bool = False
    too_large: bool = False
    used: _Number = 0
    stat: _Stat | None = None
    digest: Annotated[str, msgspec.Meta(max_length=64)] = ""
    changed: bool = False
    error: Annotated[str, msgspec.Meta(max_length=200)] | None = None


@dataclass(frozen=True)
class GuestResult:
    """The guest's answer about one path."""

    stat: FileStat | None = None
    digest: str = ""
    changed: bool = False
    """True if the file was no longer as expected, so nothing was done."""
    error: str | None = None


@dataclass(frozen=True)
class GuestChange:
    """One change for the guest to make."""

    kind: Literal["file", "link", "folder", "remove", "move"]
    path: str
    expected: FileStat | None = None
    """The stat that the guest's file must still have. None means that it must not exist."""
    text: str = ""
    """A symlink's target, or the new path for a move."""
    like: FileStat = FOLDER
    """The stat that a new file takes its mode and time from."""
    chunks: Iterable[bytes] = field(default=(), repr=False)


def too_large(what: str) -> SandboxError:
    return SandboxError(
        "too_large",
        f"{what} has more than {MAX_ENTRIES:,} files, or folders nested {MAX_DEPTH} deep, which is too much to sync.",
        "Move some of them out of the workspace.",
    )


class GuestSyncClient:
    """One channel to the sync service. `top` is always the synced folder's path in the guest.

    The methods block, and raise ProtocolError for a bad reply or SandboxError for a silent guest. After an exception
    the client is out of step, and must be closed.
    """

    def __init__(self, connection: AgentConnection, channel: Channel) -> None:
        self.connection = connection
        self.used = 0
        """The size of the folders that were last measured, as the guest reports it."""
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._listed: dict[str, dict[str, FileStat]] = {}
        """The guest's listing of each folder. A scan sends only the differences from it."""
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @classmethod
    async def open(cls, connection: AgentConnection) -> "GuestSyncClient":
        ignored = {"ignored_names": NEVER_COPIED, "ignored_prefixes": IGNORED_PREFIXES}
        return cls(connection, await connection.open("sync", {"entries": MAX_ENTRIES, "depth": MAX_DEPTH, **ignored}))

    def close(self) -> None:
        """Close the channel. Call this on the event loop. A thread that is waiting gets an error."""
        self._channel.close()

    def begin_scan(self, top: str, skipped: Iterable[str], measured: Sequence[str] = ()) -> None:
        """Have the guest list a folder, and measure the folders `measured`. Call `finish_scan` next."""
        self._request("scan", top, skipped=list(map(_encode, skipped)), measured=measured)
        self._flush()

    def finish_scan(self, top: str, skipped: set[str]) -> dict[str, FileStat]:
        """Return the guest's whole listing of a folder, without the `skipped` paths."""
        listed = self._listed.setdefault(top, {})
        count = 0
        size = 0
        while True:
            reply = self._reply()
            if reply.too_large:
                raise too_large("The sandbox's workspace")
            for text, fields in reply.entries.items():
                path = _decode(text)
                if fields is None or lies_in(path, skipped):
                    listed.pop(path, None)
                elif path or fields == UNREADABLE:
                    listed[path] = _to_stat(fields)
                size += len(text)
            count += len(reply.entries)
            if count > 2 * MAX_ENTRIES or len(listed) > 2 * MAX_ENTRIES or not (reply.entries or reply.done):
                raise ProtocolError("a listing has no end")
            if size > 2 * _MAX_PATH_BYTES or (reply.done and size and sum(map(len, listed)) > _MAX_PATH_BYTES):
                raise too_large("The sandbox's workspace")
            if reply.done:
                self.used = reply.used or self.used
                return listed

    def request_files(self, top: str, paths: Sequence[str]) -> None:
        """Ask for the content of some files. Call `receive` once for each, in order."""
        self._request("get", top, paths=list(map(_encode, paths)))

    def receive(self, write: Callable[[bytes], object], max_size: int) -> GuestResult:
        """Pass the next requested file to `write`. The result has the digest of the bytes that really arrived."""
        digest = hashlib.sha256()
        while True:
            kind, body = self._record()
            if kind != records.STDOUT or not body:
                return _result(_parse(kind, body), digest.hexdigest())
            max_size -= len(body)
            if max_size < 0:
                raise ProtocolError("a file is larger than any may be")
            digest.update(body)
            write(body)

    def digests(self, top: str, paths: Sequence[str]) -> list[GuestResult]:
        self._request("digest", top, paths=list(map(_encode, paths)))
        replies = [self._reply() for _ in paths]
        return [_result(reply, reply.digest) for reply in replies]

    def change(self, top: str, changes: Sequence[GuestChange]) -> list[GuestResult]:
        self._request("change", top, changes=list(map(_encode_change, changes)))
        for change in (change for change in changes if change.kind == "file"):
            for chunk in change.chunks:
                self._send(records.record(records.STDIN, chunk))
            self._send(records.record(records.STDIN, b""))
        return [_result(self._reply()) for _ in changes]

    def _request(self, action: str, top: str, **fields: object) -> None:
        self._send(records.record(records.JSON, json.dumps({"action": action, "top": top, **fields}).encode()))

    def _send(self, data: bytes) -> None:
        self._outgoing += data
        if len(self._outgoing) > _BUFFER_SIZE:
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
                raise _no_answer_error()
            self._incoming += data
        data = bytes(self._incoming[:size])
        del self._incoming[:size]
        return data

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the event loop. Never raise OSError, which callers take for the failure of one file."""

        async def limited() -> T:
            async with asyncio.timeout(GUEST_TIMEOUT):
                return await work

        try:
            return asyncio.run_coroutine_threadsafe(limited(), self._loop).result()
        except OSError:
            raise _no_answer_error() from None


def _encode_change(change: GuestChange) -> dict[str, object]:
    return {
        "kind": change.kind,
        "path": _encode(change.path),
        "text": _encode(change.text),
        "mode": change.like.mode & 0o777 | 0o400,  # a file that its owner cannot read could not be synced back
        "modified": max(0, change.like.modified),
        "expected": change.expected,
    }


def _result(reply: _Reply, digest: str = "") -> GuestResult:
    return GuestResult(reply.stat and _to_stat(reply.stat), digest, reply.changed, reply.error)


def _no_answer_error() -> SandboxError:
    return SandboxError("sync_failed", "The sandbox stopped answering while its files were synced.", "Try again.")


def _parse(kind: int, body: bytes) -> _Reply:
    with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        if kind == records.JSON:
            return msgspec.json.decode(body, type=_Reply)
    raise ProtocolError("a reply about files is malformed")


def _to_stat(fields: _Stat) -> FileStat:
    entry = FileStat(*fields)
    if entry.size < 0:
        return UNREADABLE
    return FOLDER if entry.is_folder else entry


def _encode(path: str) -> str:
    return os.fsencode(path).decode("latin-1")


def _decode(text: str) -> str:
    """Decode a path from a listing. Raise ProtocolError unless it is a plain path inside the folder."""
    with contextlib.suppress(UnicodeError):
        path = os.fsdecode(text.encode("latin-1"))
        names = path.split("/") if path else []
        is_plain = "\0" not in path and not any(name in ("", ".", "..") or is_ignored(name) for name in names)
        if is_plain and len(names) <= MAX_DEPTH and len(text) <= _MAX_PATH:
            return path
    raise ProtocolError("a path in a listing leads out of the workspace, or is not one")
