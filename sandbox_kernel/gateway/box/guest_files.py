"""The client of the guest's file service. Everything that it returns has been checked and capped.

Paths are as `os.fsdecode` gives them, and are either absolute in the guest or relative to its working folder.
"""

import contextlib
import errno
import os
import posixpath
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...api.files import Kind
from ...errors import SandboxError
from ...hostfs.safe_dir import MAX_DEPTH, MAX_ENTRIES
from ...planning import Plan
from ...policy.folders import WORKSPACE, within
from ...text import printable
from ...wire import records
from ...wire.aio import Channel
from ...wire.filenames import escape_filename, unescape_filename
from ...wire.mux import ProtocolError
from .connection import AgentConnection

_Name = Annotated[str, Meta(max_length=32 * 1024, pattern=r"\A[^\x00]*\Z")]
_Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

_FULL = "no_space", "There is no room for {}", "Remove some files, or raise `disk` in sandbox.toml."
_DENIED = "permission_denied", "The sandbox's user has no permission for {}", "Check its mode and its folder's."
_ERRORS = {
    "ENOENT": ("no_such_file", "There is no {} in the sandbox", "Paths begin at the workspace, which `ls` lists."),
    "EEXIST": ("file_exists", "{} is there already", "Choose another name, or remove it. `mv` can `overwrite` it."),
    "ENOTEMPTY": ("file_exists", "The folder {} is not empty", "`rm` with `recursive` removes all that it holds."),
    "EISDIR": ("not_a_file", "{} is a folder", "Name a file. `ls`, `upload` and `download` take folders."),
    "ENXIO": ("not_a_file", "{} is a pipe, a socket or a device", "Use a command for anything but an ordinary file."),
    "ENOTDIR": ("not_a_folder", "Something on the way to {} is not a folder", "Check the path with `ls`."),
    "ELOOP": ("bad_request", "The symlinks in {} form a loop", "Remove one of them."),
    "ENAMETOOLONG": ("bad_request", "A name is too long in {}", "A name may have 255 bytes, and a path 4,095."),
    "EALREADY": ("bad_request", "{} is, or lies inside, what is being moved", "Choose another target."),
    "EDOM": ("bad_request", "{} does not end in a name", "Name the folder itself, rather than . or .. or /."),
    "ESTALE": ("changed", "{} changed while it was being read", "Try again."),
    "EROFS": ("read_only", "{} is read-only in the sandbox", "`status` shows the modes of the workspace and mounts."),
    "EBUSY": ("read_only", "{} is, or holds, the workspace or a mount", "Change what is inside it instead."),
    **dict.fromkeys(("EACCES", "EPERM"), _DENIED),
    **dict.fromkeys(("ENOSPC", "EDQUOT", "EFBIG"), _FULL),
}
"""The reason, message and hint for each errno."""


class GuestEntry(Struct):
    """A file, folder or symlink in the guest."""

    path: _Name
    kind: Kind
    size: _Number
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    modified: _Number
    """In nanoseconds."""
    target: _Name | None
    unreadable: bool = False

    def __post_init__(self) -> None:
        self.path = unescape_path(self.path)
        self.target = self.target and unescape_path(self.target)


class FileReply(Struct):
    entry: GuestEntry | None = None
    unreadable: _Name | None = None
    truncated: bool | None = None
    size: _Number = 0
    more: bool = False
    path: _Name = ""
    errno: _Name | None = None
    real_path: _Name = ""
    error: str | None = None


def unescape_path(text: str) -> str:
    """Turn a path from its spelling in JSON into the form that `os` takes."""
    return os.fsdecode(unescape_filename(text))


def escape_path(path: str) -> str:
    return escape_filename(os.fsencode(path))


def printable_path(path: str) -> str:
    return printable(escape_path(path), 500)


def file_error(reply: FileReply, plan: Plan) -> SandboxError:
    """Explain a reply's errno, and name the fix if the file is protected."""
    path = printable(reply.path, 500)
    real_path = unescape_path(reply.real_path)
    if reply.errno in ("EROFS", "EBUSY", "EACCES") and (name := _masked_name(real_path, plan)):
        return SandboxError(
            "protected",
            f"{path} cannot be changed: it holds credentials, and the sandbox sees it without them.",
            f'Edit it outside the sandbox. Or add "{printable_path(name)}" to `unprotect` in sandbox.toml '
            "to show it whole.",
        )
    if reply.errno in ("EROFS", "EBUSY") and (protected := _protected_source(real_path, reply.errno, plan)):
        top = plan.workspace.path
        entry = os.path.relpath(protected, top) if within(protected, top) else os.path.basename(protected)
        return SandboxError(
            "protected",
            f"{path} cannot be changed: {printable_path(entry)} is protected, since the host runs what is in it.",
            f'To allow it, add "{printable_path(entry)}" to `unprotect` in sandbox.toml, and start the sandbox again.',
        )
    code = next((code for code, name in errno.errorcode.items() if name == reply.errno), errno.EIO)
    other = "file_error", f"{{}} could not be used: {os.strerror(code)}", "Check it with `ls`."
    reason, message, hint = _ERRORS.get(reply.errno or "", other)
    return SandboxError(reason, message.format(path) + ".", hint)


def _masked_name(path: str, plan: Plan) -> str | None:
    """Return the name of the credential file that has this path in the box, if one has."""
    workspace = plan.workspace
    real = workspace.path + path.removeprefix(WORKSPACE) if within(path, WORKSPACE) else path
    return next((os.path.basename(file.path) for file in plan.mount_plan.masked.needed if file.path == real), None)


def _protected_source(path: str, code: str, plan: Plan) -> str | None:
    """Return the host path of the protected mount that blocks a change to a guest's path, if there is one.

    A folder that holds a protected path cannot be moved or removed either.
    """
    is_top = path == WORKSPACE or within(plan.workspace.guest_path, path)
    for mount in plan.mounts:
        contains_mount = code == "EBUSY" and within(mount.target, path) and not is_top
        if mount.source in plan.mount_plan.protected and (within(path, mount.target) or contains_mount):
            return mount.source
    return None


_MAX_NAME_CHARACTERS = 48 << 20
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class FileToWrite:
    """A file to write."""

    path: str
    content: bytes | AsyncIterable[bytes]
    mode: int | None = None
    """The default is the mode of the file that this one replaces."""
    modified: int | None = None
    """In nanoseconds."""
    exact: bool = False
    """Whether to replace a symlink instead of its target, and to replace a file whatever its mode. Copies do that."""


class GuestFiles:
    """The files of one box. A refusal raises SandboxError, and a reply that breaks the protocol ends the box."""

    def __init__(self, connection: AgentConnection, plan: Plan) -> None:
        self.connection = connection
        self.plan = plan

    def absolute(self, path: str) -> str:
        return posixpath.join(self.plan.workspace.cwd, path)

    async def stat(self, path: str, follow: bool = True) -> GuestEntry:
        """Describe a path. With `follow`, symlinks are resolved, and the entry has the real path."""
        return self._entry_in(await self._ask("stat", path, follow=follow))

    async def find(self, path: str) -> GuestEntry | None:
        """Describe a path as `stat` does, but return None if it does not exist."""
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
        room: int = _MAX_NAME_CHARACTERS,
    ) -> tuple[dict[str, GuestEntry], bool]:
        """List a folder by relative path, each folder before its contents. Also return whether a limit cut the list.

        The walk follows no symlink, and enters nothing whose name is in `skip`. No path has an empty name, `.` or `..`
        in it. `room` is the most characters for all the paths and symlink targets together.
        """
        found: dict[str, GuestEntry] = {}
        async with self._open("walk", path, depth=depth, limit=limit, skip=list(map(escape_path, skip))) as channel:
            while (reply := await self._reply(channel)).truncated is None:
                if reply.unreadable is not None:
                    folder_entry = found.get(unescape_path(reply.unreadable))
                    if not folder_entry or folder_entry.unreadable:
                        raise self._protocol_error()
                    folder_entry.unreadable = True
                    continue
                entry = self._entry_in(reply)
                folder, slash, name = entry.path.rpartition("/")
                has_folder = not slash or (folder in found and found[folder].kind == "folder")
                is_over_limit = len(found) >= limit or entry.path.count("/") >= depth
                if name in ("", ".", "..") or not has_folder or is_over_limit or entry.path in found:
                    raise self._protocol_error()
                room -= len(path) + len(entry.path) + len(entry.target or "")
                if room < 0:
                    return found, True
                found[entry.path] = entry
        return found, bool(reply.truncated)

    @contextlib.asynccontextmanager
    async def read(self, path: str) -> AsyncIterator[tuple[GuestEntry, AsyncIterator[bytes]]]:
        """Open a regular file. Yield its entry, and an iterator over exactly as many bytes as the entry says."""

        async def pieces(left: int) -> AsyncIterator[bytes]:
            while left:
                piece = await self._receive(channel)
                if not isinstance(piece, bytes) or len(piece) > left:
                    raise self._protocol_error()
                left -= len(piece)
                yield piece

        async with self._open("read", path) as channel:
            entry = self._entry_in(await self._reply(channel))
            yield entry, pieces(entry.size)

    async def read_lines(self, path: str, offset: int, limit: int | None, most: int) -> tuple[bytes, int, bool]:
        """Return some lines of a file, the file's size, and whether more lines follow. `most` caps them, in bytes."""
        data = bytearray()
        async with self._open("lines", path, offset=offset, limit=limit) as channel:
            while isinstance(piece := await self._receive(channel), bytes):
                data += piece
                if len(data) > most:
                    raise SandboxError(
                        "too_large",
                        f"What was asked of {printable_path(self.absolute(path))} is more than {most >> 20} MiB.",
                        "Ask for fewer lines with `offset` and `limit`, or download it.",
                    )
        return bytes(data), piece.size, piece.more

    async def write(self, *files: FileToWrite) -> list[int]:
        """Write every file whole, with the folders that it needs, or else write none. Return their sizes."""
        described = [
            {"path": escape_path(self.absolute(f.path)), "mode": f.mode, "modified": f.modified, "exact": f.exact}
            for f in files
        ]
        async with self._open("write", files[0].path, files=described) as channel:
            await self._reply(channel)
            sizes = await _send_all(channel, files)
            await self._reply(channel)
        if len(sizes) != len(files):
            raise self._protocol_error()
        return sizes

    async def mkdir(self, path: str, mode: int | None = None, modified: int | None = None, exact: bool = False) -> None:
        """Make a folder and its parents, unless it exists. With `exact`, a symlink in its place is replaced."""
        await self._ask("mkdir", path, mode=mode, modified=modified, exact=exact)

    async def symlink(self, path: str, target: str) -> None:
        await self._ask("link", path, target=escape_path(target))

    async def move(self, source: str, target: str, overwrite: bool = False) -> str:
        """Move a file or a folder, and return its new path."""
        reply = await self._ask("move", source, target=escape_path(self.absolute(target)), overwrite=overwrite)
        return unescape_path(reply.path)

    async def remove(self, path: str, recursive: bool = False, missing_ok: bool = False) -> None:
        """Remove a path. A symlink is not followed. Unless `recursive` is set, a folder must be empty."""
        try:
            await self._ask("remove", path, recursive=recursive)
        except SandboxError as error:
            if not (missing_ok and error.reason in ("no_such_file", "not_a_folder")):
                raise

    @contextlib.asynccontextmanager
    async def _open(self, action: str, path: str, **fields: object) -> AsyncIterator[Channel]:
        request = {"action": action, "path": escape_path(self.absolute(path)), **fields}
        with contextlib.closing(await self.connection.open("files", request)) as channel:
            yield channel

    async def _ask(self, action: str, path: str, **fields: object) -> FileReply:
        async with self._open(action, path, **fields) as channel:
            return await self._reply(channel)

    async def _reply(self, channel: Channel) -> FileReply:
        if isinstance(reply := await self._receive(channel), bytes):
            raise self._protocol_error()
        return reply

    async def _receive(self, channel: Channel) -> FileReply | bytes:
        kind, body = await self.connection.read_record(channel)
        if kind == records.STDOUT and body:
            return body
        try:
            reply = msgspec.json.decode(body, type=FileReply)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise self._protocol_error() from None
        if reply.errno is not None:
            raise file_error(reply, self.plan)
        if reply.error is not None:
            self.connection.parse_reply(body)
        return reply

    def _entry_in(self, reply: FileReply) -> GuestEntry:
        if reply.entry is None:
            raise self._protocol_error()
        return reply.entry

    def _protocol_error(self) -> SandboxError:
        """End the box because of a malformed reply, and return the error to raise."""
        self.connection.fail(ProtocolError("a reply about files is malformed"))
        return self.connection.lost()


async def _send_all(channel: Channel, files: Sequence[FileToWrite]) -> list[int]:
    """Send the files' contents, and return their sizes. Stop early if the guest hangs up, as its reply will explain."""

    async def send(data: bytes) -> bool:
        try:
            for at in range(0, len(data) or 1, _CHUNK_BYTES):
                await channel.write(records.record(records.STDIN, data[at : at + _CHUNK_BYTES]))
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
