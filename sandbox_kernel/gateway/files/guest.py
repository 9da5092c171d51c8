"""The gateway's end of the guest's file service. Nothing that it returns has not been checked and bounded.

Paths are as `os.fsdecode` gives them, and either absolute in the guest or relative to its working folder.
"""

import contextlib
import posixpath
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from ...errors import SandboxError
from ...hostfs.tree import MAX_DEPTH, MAX_ENTRIES
from ...planning import Plan
from ...wire import records
from ...wire.aio import Channel
from ...wire.mux import ProtocolError
from ..link import Link
from .replies import Entry, Reply, failure, native, shown, spelled

_MAX_NAMES = 48 << 20
_PIECE = 1 << 20


@dataclass(frozen=True)
class Wanted:
    """A file to write."""

    path: str
    content: bytes | AsyncIterable[bytes]
    mode: int | None = None
    """By default, that of the file that it replaces."""
    modified: int | None = None
    """In nanoseconds."""
    exact: bool = False
    """For copies: replace a link rather than what it leads to, and a file whatever its mode."""


class GuestFiles:
    """For one box. A refusal is a SandboxError; a reply that breaks the rules ends the box."""

    def __init__(self, link: Link, plan: Plan) -> None:
        self.link, self.plan = link, plan

    def full(self, path: str) -> str:
        return posixpath.join(self.plan.workspace.cwd, path)

    async def stat(self, path: str, follow: bool = True) -> Entry:
        """With `follow`, the entry's path is where it really is."""
        return self._entry_in(await self._ask("stat", path, follow=follow))

    async def find(self, path: str) -> Entry | None:
        """Like `stat`, with None for what is not there."""
        try:
            return await self.stat(path)
        except SandboxError as error:
            if error.reason not in ("no_such_file", "not_a_folder"):
                raise
        return None

    async def walk(
        self,
        path: str,
        depth: int = MAX_DEPTH,
        limit: int = MAX_ENTRIES,
        skip: Iterable[str] = (),
        room: int = _MAX_NAMES,
    ) -> tuple[dict[str, Entry], bool]:
        """What a folder holds, by relative path, each folder before its own; and whether a limit cut that short.

        No link is entered, nor anything that has a name in `skip`. No path has an empty name, `.` or `..` in it.
        `room` is for all the paths and links' texts together, in characters.
        """
        found: dict[str, Entry] = {}
        async with self._open("walk", path, depth=depth, limit=limit, skip=list(map(spelled, skip))) as channel:
            while (reply := await self._reply(channel)).truncated is None:
                if reply.unreadable is not None:
                    locked = found.get(native(reply.unreadable))
                    if not locked or locked.unreadable:
                        raise self._broken()
                    locked.unreadable = True
                    continue
                entry = self._entry_in(reply)
                folder, slash, name = entry.path.rpartition("/")
                has_folder = not slash or (folder in found and found[folder].kind == "folder")
                is_beyond = len(found) >= limit or entry.path.count("/") >= depth
                if name in ("", ".", "..") or not has_folder or is_beyond or entry.path in found:
                    raise self._broken()
                if (room := room - len(path) - len(entry.path) - len(entry.target or "")) < 0:
                    return found, True
                found[entry.path] = entry
        return found, bool(reply.truncated)

    @contextlib.asynccontextmanager
    async def read(self, path: str) -> AsyncIterator[tuple[Entry, AsyncIterator[bytes]]]:
        """A regular file, and exactly as many bytes as its entry says."""

        async def pieces(left: int) -> AsyncIterator[bytes]:
            while left:
                piece = await self._receive(channel)
                if not isinstance(piece, bytes) or len(piece) > left:
                    raise self._broken()
                left -= len(piece)
                yield piece

        async with self._open("read", path) as channel:
            entry = self._entry_in(await self._reply(channel))
            yield entry, pieces(entry.size)

    async def lines(self, path: str, offset: int, limit: int | None, most: int) -> tuple[bytes, int, bool]:
        """Those lines, the file's size, and whether more follow."""
        data = bytearray()
        async with self._open("lines", path, offset=offset, limit=limit) as channel:
            while isinstance(piece := await self._receive(channel), bytes):
                data += piece
                if len(data) > most:
                    raise SandboxError(
                        "too_large",
                        f"What was asked of {shown(self.full(path))} is more than {most >> 20} MiB.",
                        "Ask for fewer lines with `offset` and `limit`, or download it.",
                    )
        return bytes(data), piece.size, piece.more

    async def write(self, *files: Wanted) -> list[int]:
        """All of them whole, with the folders that they need, or else nothing. Returns their sizes."""
        described = [
            {"path": spelled(self.full(f.path)), "mode": f.mode, "modified": f.modified, "exact": f.exact}
            for f in files
        ]
        async with self._open("write", files[0].path, files=described) as channel:
            await self._reply(channel)
            sizes = await _send_all(channel, files)
            await self._reply(channel)
        if len(sizes) != len(files):
            raise self._broken()
        return sizes

    async def mkdir(self, path: str, mode: int | None = None, modified: int | None = None, exact: bool = False) -> None:
        """With the folders that lead to it, unless it is there. With `exact`, a link in its place is replaced."""
        await self._ask("mkdir", path, mode=mode, modified=modified, exact=exact)

    async def symlink(self, path: str, target: str) -> None:
        await self._ask("link", path, target=spelled(target))

    async def move(self, source: str, target: str, overwrite: bool = False) -> str:
        """Returns where it went."""
        return native((await self._ask("move", source, target=spelled(self.full(target)), overwrite=overwrite)).path)

    async def remove(self, path: str, recursive: bool = False, missing_ok: bool = False) -> None:
        """A link is removed itself. Unless `recursive`, a folder must be empty."""
        try:
            await self._ask("remove", path, recursive=recursive)
        except SandboxError as error:
            if not (missing_ok and error.reason in ("no_such_file", "not_a_folder")):
                raise

    @contextlib.asynccontextmanager
    async def _open(self, action: str, path: str, **fields: object) -> AsyncIterator[Channel]:
        request = {"action": action, "path": spelled(self.full(path)), **fields}
        with contextlib.closing(await self.link.open("files", request)) as channel:
            yield channel

    async def _ask(self, action: str, path: str, **fields: object) -> Reply:
        async with self._open(action, path, **fields) as channel:
            return await self._reply(channel)

    async def _reply(self, channel: Channel) -> Reply:
        if isinstance(reply := await self._receive(channel), bytes):
            raise self._broken()
        return reply

    async def _receive(self, channel: Channel) -> Reply | bytes:
        kind, body = await self.link.read_record(channel)
        if kind == records.STDOUT and body:
            return body
        try:
            reply = msgspec.json.decode(body, type=Reply)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise self._broken() from None
        if reply.errno is not None:
            raise failure(reply, self.plan)
        if reply.error is not None:
            self.link.parse_reply(body)
        return reply

    def _entry_in(self, reply: Reply) -> Entry:
        if reply.entry is None:
            raise self._broken()
        return reply.entry

    def _broken(self) -> SandboxError:
        self.link.fail(ProtocolError("a reply about files is malformed"))
        return self.link.lost()


async def _send_all(channel: Channel, files: Sequence[Wanted]) -> list[int]:
    """Stops early if the guest hangs up. Its reply then says why."""

    async def send(data: bytes) -> bool:
        try:
            for at in range(0, len(data) or 1, _PIECE):
                await channel.write(records.record(records.STDIN, data[at : at + _PIECE]))
        except OSError:
            return False
        return True

    sizes: list[int] = []
    for file in files:
        size = 0
        async for data in _once(file.content) if isinstance(file.content, bytes) else file.content:
            if data and not await send(data):
                return sizes
            size += len(data)
        if not await send(b""):
            return sizes
        sizes.append(size)
    return sizes


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
