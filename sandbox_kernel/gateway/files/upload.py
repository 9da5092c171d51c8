"""Copying the host's files into a guest. A link is copied as a link, so nothing outside the source is ever read."""

import contextlib
import io
import os
import posixpath
from collections.abc import AsyncIterator, Callable, Mapping

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...hostfs.tree import Stamp, Tree
from ...policy.folders import within
from ...text import format_size
from .guest import GuestFiles, Wanted
from .hosting import Bounds, on_host
from .replies import Reply, failure, shown, spelled
from .tally import PIECE, Tally, each


async def upload(files: GuestFiles, bounds: Bounds, target: str, tally: Tally) -> str:
    """Returns the target, with the file's name after it if it was a folder to put that in."""
    folder, name = os.path.split(bounds.top)
    with on_host(bounds.top):
        tree = await to_thread_uncancellable(Tree, folder)
    with tree, on_host(bounds.top):
        stamp = await to_thread_uncancellable(tree.stamp, name or ".")
        if stamp is None:
            raise SandboxError("no_such_file", f"There is no {shown(bounds.top)} on the host.", "Check the path.")
        there = await files.find(target)
        if stamp.is_folder:
            await _upload_folder(files, bounds, target, stamp, there.path if there else None, tally)
            return target
        if not stamp.is_file:
            raise SandboxError("not_a_file", f"{shown(bounds.top)} is a pipe, a socket or a device.", "Name a file.")
        if target.endswith("/") or (there and there.kind == "folder"):
            target = posixpath.join(target, name)
        require_room(files, {name: stamp}, tally)
        await send(files, tree, name, stamp, target, tally)
    return target


async def _upload_folder(
    files: GuestFiles, bounds: Bounds, target: str, top: Stamp, really: str | None, tally: Tally
) -> None:
    async def send_one(path: str) -> None:
        try:
            await send(files, tree, path, found[path], posixpath.join(target, path), tally)
        except (FileNotFoundError, PermissionError) as error:
            tally.skip(path, f"it could not be read ({error.strerror})")

    with await to_thread_uncancellable(Tree, bounds.top) as tree:
        found, _ = await to_thread_uncancellable(survey, tree, bounds, lambda path: False, tally.skip)
        require_room(files, found, tally)
        if really:
            _require_unprotected(files, really, found)
        folders = {posixpath.join(target, path): stamp for path, stamp in found.items() if stamp.is_folder}
        await files.mkdir(target, None if really else top.mode)
        for path, stamp in folders.items():
            await files.mkdir(path, stamp.mode, exact=True)
        await each((path for path, stamp in found.items() if not stamp.is_folder), send_one)
    folders |= {} if really else {target: top}
    await each(folders, lambda path: files.mkdir(path, modified=folders[path].modified))


def survey(
    tree: Tree, bounds: Bounds, ignore: Callable[[str], bool], skip: Callable[[str, str], None]
) -> tuple[dict[str, Stamp], list[str]]:
    """Blocks. What can be copied, and the folders that could not be listed, each with a slash at its end."""

    def is_left_out(path: str) -> bool:
        if why := bounds.unreadable(os.path.join(tree.path, path)):
            skip(path, why)
        return bool(why) or ignore(path)

    found, unreadable = tree.listing(is_left_out)
    if "" in unreadable:
        raise SandboxError("permission_denied", f"{shown(tree.path)} on the host cannot be listed.", "Check its mode.")
    for folder in unreadable:
        skip(folder, "it could not be listed")
    for path in [path for path, stamp in found.items() if not (stamp.is_file or stamp.is_folder or stamp.is_link)]:
        skip(path, "it is a pipe, a socket or a device")
        del found[path]
    return found, unreadable


def require_room(files: GuestFiles, found: Mapping[str, Stamp], tally: Tally) -> None:
    tally.total = sum(stamp.size for stamp in found.values() if stamp.is_file)
    if tally.total > files.plan.disk:
        message = f"That is {format_size(tally.total)}, and the sandbox may hold {format_size(files.plan.disk)}."
        raise SandboxError("no_space", message, "Raise `disk` in sandbox.toml, or share it with `mount`.")


async def send(files: GuestFiles, tree: Tree, path: str, stamp: Stamp, target: str, tally: Tally) -> None:
    """A file or a link. The host's failures are left as OSError. What is appended meanwhile is left out."""

    def begin() -> tuple[io.BufferedReader, Stamp, bytes]:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tree.open(path))
            now = Stamp.of(os.fstat(file.fileno()))
            first = file.read(min(now.size, PIECE))
            stack.pop_all()
        return file, now, first

    async def pieces(piece: bytes, left: int) -> AsyncIterator[bytes]:
        while left:
            if not (piece := piece or await to_thread_uncancellable(file.read, min(left, PIECE))):
                raise SandboxError("changed", f"{shown(path)} shrank while it was being read.", "Try again.")
            yield piece
            await tally.advance(len(piece))
            piece, left = b"", left - len(piece)

    if stamp.is_link:
        await files.symlink(target, await to_thread_uncancellable(tree.link_text, path))
    else:
        file, now, first = await to_thread_uncancellable(begin)
        with file:
            await files.write(Wanted(target, pieces(first, now.size), now.mode, now.modified, exact=True))
    tally.files += 1


def _require_unprotected(files: GuestFiles, really: str, found: Mapping[str, Stamp]) -> None:
    """The guest would refuse it too, but halfway."""
    for mount in files.plan.mounts:
        if not mount.writable and within(mount.target, really) and os.path.relpath(mount.target, really) in found:
            raise failure(Reply(errno="EROFS", path=spelled(mount.target), really=spelled(mount.target)), files.plan)
