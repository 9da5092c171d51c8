"""The operations on a guest's files. The guest agent carries them out, with the guest's view and permissions."""

import base64
import contextlib
import posixpath
from collections.abc import AsyncIterator

from ...api import files as f
from ...api.messages import Event
from ...errors import SandboxError, still_starting
from ...planning.etc import expand_home
from ...text import format_size, quoted
from ...wire import records
from ..box.guest_files import FileToWrite, GuestEntry, GuestFiles, escape_path, unescape_path
from ..call import Call, pair

_MAX_GUEST_REPLY_BYTES = 1 << 20


@contextlib.asynccontextmanager
async def guest_files(call: Call) -> AsyncIterator[GuestFiles]:
    """Yield the file service of the sandbox's box, starting one if needed. A refused protected file is recorded."""
    try:
        yield (await call.sandbox.ensure_running(call.progress)).files
    except SandboxError as error:
        if error.reason == "protected":
            call.record("permission-violated", message=error.message)
        raise
    finally:
        call.sandbox.touch()


def _files_if_running(call: Call) -> contextlib.nullcontext[GuestFiles]:
    """Return the file service without starting a box, and without counting as a use of the sandbox."""
    box = call.sandbox.box
    if box is None:
        raise still_starting()
    if not box.alive:
        raise SandboxError("sandbox_lost", "The sandbox has stopped.", "Run something in it to start it again.")
    return contextlib.nullcontext(box.files)


def guest_path(text: str) -> str:
    """Turn a path from a request into a path for `GuestFiles`, with `~` expanded."""
    return unescape_path(expand_home(text))


async def ls(call: Call, request: f.Ls) -> f.Listing:
    path = guest_path(request.path)
    async with _files_if_running(call) if request.passive else guest_files(call) as files:
        top = await files.stat(path, follow=False)
        if top.kind == "link":
            with contextlib.suppress(SandboxError):  # a broken symlink is shown as it is
                target = await files.stat(path)
                if target.kind == "folder":
                    top = target
        if top.kind != "folder":
            return f.Listing([_describe(request.path, top)], False)
        found, truncated = await files.walk(path, request.depth, request.limit, room=_max_reply_bytes(call))
    entries = []
    for name in sorted(found, key=lambda name: name.split("/")):
        # Leave out "./", unless the name would then be taken for the home folder.
        is_plain = request.path == "." and name.partition("/")[0] != "~"
        entries.append(_describe(posixpath.join("" if is_plain else request.path, escape_path(name)), found[name]))
    return f.Listing(entries, truncated)


async def read(call: Call, request: f.Read) -> f.Content:
    async with guest_files(call) as files:
        data, size, more = await files.read_lines(
            guest_path(request.path), request.offset, request.limit, _max_reply_bytes(call)
        )
    try:
        content = (base64.b64encode(data) if request.encoding == "base64" else data).decode()
    except UnicodeDecodeError as error:
        line = request.offset + data.count(b"\n", 0, error.start) + 1
        raise SandboxError(
            "not_text",
            f"{quoted(request.path)} is not UTF-8 text: line {line} has the byte 0x{data[error.start]:02x}.",
            "Read it with the encoding base64, or download it.",
        ) from None
    call.record("file-read", path=request.path, size=len(data))
    next_offset = request.offset + request.limit if more and request.limit else None
    return f.Content(path=request.path, content=content, encoding=request.encoding, size=size, next_offset=next_offset)


async def write(call: Call, request: f.Write) -> f.WriteResult:
    given = request.files
    if request.path is not None and request.content is not None and not given:
        given = {request.path: request.content}
    elif request.path is not None or request.content is not None or not given:
        raise SandboxError(
            "bad_request", "A write needs either `path` and `content`, or `files`.", "Give one of the two, whole."
        )
    wanted = [FileToWrite(guest_path(path), _decode(path, text, request.encoding)) for path, text in given.items()]
    async with guest_files(call) as files:
        written = list(map(f.FileInfo, given, await files.write(*wanted)))
    for file in written:
        call.record("file-written", path=file.path, size=file.size)
    return f.WriteResult(written)


async def read_bytes(call: Call, request: f.PathRequest) -> f.FileInfo:
    async with guest_files(call) as files, files.read(guest_path(request.path)) as (entry, pieces):
        call.record("file-read", path=request.path, size=entry.size)
        await call.emit(Event(total=entry.size))
        async for piece in pieces:
            await call.emit(Event(stdout=piece))
    return f.FileInfo(request.path, entry.size)


async def write_bytes(call: Call, request: f.PathRequest) -> f.FileInfo:
    pieces = (body async for kind, body in call.input.records() if kind == records.STDIN)
    path = guest_path(request.path)
    async with guest_files(call) as files:
        [size] = await files.write(FileToWrite(path, _within_disk(files, path, pieces)))
    call.record("file-written", path=request.path, size=size)
    return f.FileInfo(request.path, size)


async def _within_disk(files: GuestFiles, path: str, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Pass the pieces on, and refuse a file that would add more than `disk`. The file that it replaces stays whole."""
    size = 0
    replaced: int | None = None
    async for piece in pieces:
        size += len(piece)
        if size > files.plan.disk and replaced is None:
            existing = await files.find(path)
            replaced = existing.size if existing else 0
        if size > files.plan.disk + (replaced or 0):
            message = f"That file would add more than the {format_size(files.plan.disk)} that the sandbox may write."
            raise SandboxError("no_space", message, "Raise `disk` in sandbox.toml, or share it with `mount`.")
        yield piece


async def mkdir(call: Call, request: f.PathRequest) -> f.PathResult:
    async with guest_files(call) as files:
        await files.mkdir(guest_path(request.path))
    return f.PathResult(request.path)


async def mv(call: Call, request: f.MovePath) -> f.PathResult:
    target = guest_path(request.target)
    async with guest_files(call) as files:
        moved = await files.move(guest_path(request.source), target, request.overwrite)
    if moved == files.absolute(target):
        return f.PathResult(request.target)
    return f.PathResult(posixpath.join(request.target, escape_path(posixpath.basename(moved))))


async def rm(call: Call, request: f.Rm) -> f.PathResult:
    async with guest_files(call) as files:
        await files.remove(guest_path(request.path), request.recursive, request.missing_ok)
    return f.PathResult(request.path)


def _max_reply_bytes(call: Call) -> int:
    """Return the limit on a reply. A guest's is lower, since it could leave many replies in the gateway's memory."""
    return _MAX_GUEST_REPLY_BYTES if call.principal.sandbox else f.MAX_READ_BYTES


def _decode(path: str, text: str, encoding: f.Encoding) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True) if encoding == "base64" else text.encode()
    except ValueError:
        raise SandboxError(
            "bad_request", f"The content for {quoted(path)} is not Base64.", "Encode it, or use the encoding text."
        ) from None


def _describe(path: str, entry: GuestEntry) -> f.DirEntry:
    return f.DirEntry(
        path=path,
        kind=entry.kind,
        size=entry.size,
        mode=entry.mode,
        modified=entry.modified / 1e9,
        target=entry.target and escape_path(entry.target),
        unreadable=entry.unreadable,
    )


HANDLERS = [
    pair(f.LS, ls),
    pair(f.READ, read),
    pair(f.WRITE, write),
    pair(f.READ_BYTES, read_bytes),
    pair(f.WRITE_BYTES, write_bytes),
    pair(f.MKDIR, mkdir),
    pair(f.MV, mv),
    pair(f.RM, rm),
]
