"""The guest agent's file service. Its client is `GuestFiles` in the gateway.

A channel carries one request, which has an `action` and absolute paths, escaped as `wire.filenames` describes.

  stat    The reply is an entry.
  walk    The replies are entries and `unreadable` folders. The last reply has `truncated`.
  read    The reply is an entry. As many bytes as its size follow, in STDOUT records.
  lines   The lines come in STDOUT records. The last reply has `size` and `more`.
  write   The first reply comes when the paths are checked. The client then sends each file in STDIN records, and
          an empty record after each file. The second reply comes when all files are in place.
  mkdir, link, move, remove    There is one reply.

Any reply may be an error instead: `errno`, the `path` that failed, and that path's `real_path`. Three codes have a
special meaning: ENXIO is "not a regular file", EDOM is "the path does not end in a name", and EALREADY is "a move
into itself".
"""

from __future__ import annotations

import errno
import heapq
import io
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

from ...wire import records
from ...wire.filenames import escape_filename, unescape_filename
from ..agent.stream import Channel
from . import changes
from .changes import errors_name, require_regular_file
from .walk import walk

_CHUNK_SIZE = records.MAX_FROM_GUEST - records.HEADER.size
_MAX_UNSIZED_BYTES = 8 << 20
"""The most that is read from a file that is longer than its reported size, as files in /proc and /sys are."""
_BATCH_SIZE = 32 << 10
"""How many bytes of a listing are collected before they are sent."""
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def serve(channel: Channel, request: dict[str, Any]) -> None:
    """Carry out one request, and send its last reply."""
    path = unescape_filename(request.get("path", ""))
    try:
        with errors_name(path):
            reply = _ACTIONS[request["action"]](channel, path, request)
    except OSError as error:
        reply = {
            "errno": errno.errorcode.get(error.errno or 0, "EIO"),
            "path": escape_filename(error.filename),
            "real_path": escape_filename(os.path.realpath(error.filename)),
        }
    channel.write_json(reply or {})


def _describe(name: bytes, path: bytes, status: os.stat_result) -> dict[str, Any]:
    """Return the entry for the file at `path`, which the client will see as `name`."""
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    return {
        "path": escape_filename(name),
        "kind": kind,
        "size": status.st_size if kind == "file" else 0,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": min(max(status.st_mtime_ns, 0), (1 << 63) - 1),
        "target": escape_filename(os.readlink(path)) if kind == "link" else None,
    }


def _stat(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    status = os.stat(path, follow_symlinks=request["follow"])
    name = os.path.realpath(path) if request["follow"] else path
    return {"entry": _describe(name, path, status)}


def _walk(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    """Send a folder's entries, breadth first and by name, so that the limit cuts off the deepest ones."""
    top = os.path.join(path, b"")
    skipped_names = set(map(unescape_filename, request["skip"]))
    remaining = request["limit"]
    unreadable: set[bytes] = set()
    batch = bytearray()

    def first_by_name(entries: Iterator[os.DirEntry[bytes]]) -> list[os.DirEntry[bytes]]:
        candidates = (entry for entry in entries if entry.name not in skipped_names)
        # One more than the limit shows that the listing is truncated.
        return heapq.nsmallest(remaining + 1, candidates, key=lambda entry: entry.name)

    def is_within_depth(folder: os.DirEntry[bytes]) -> bool:
        return bool(folder.path.count(b"/", len(top)) + 1 < request["depth"])

    def report_unreadable(folder: bytes, error: OSError) -> None:
        name = folder[len(top) :]
        if not name:
            raise error  # an unreadable top folder fails the request
        if name not in unreadable:
            unreadable.add(name)
            batch.extend(records.json_record({"unreadable": escape_filename(name)}))

    for entry in walk(top, first_by_name, is_within_depth, report_unreadable, with_stat=True):
        try:
            described = _describe(entry.path[len(top) :], entry.path, entry.stat(follow_symlinks=False))
        except FileNotFoundError:
            continue
        except OSError as error:
            report_unreadable(os.path.dirname(entry.path), error)
            continue
        remaining -= 1
        if remaining < 0:
            break
        batch.extend(records.json_record({"entry": described}))
        if len(batch) >= _BATCH_SIZE:
            if channel.wait_closed(0):
                break
            channel.write(bytes(batch))
            batch.clear()
    channel.write(bytes(batch))
    return {"truncated": remaining < 0}


def _open_regular_file(path: bytes) -> io.FileIO:
    require_regular_file(os.stat(path))  # checked first, since opening a pipe would wake the process at its other end
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        require_regular_file(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return io.FileIO(descriptor)


def _read(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    """Send a file's entry and its content. Bytes that are appended after the entry is sent are left out."""
    with _open_regular_file(path) as file:
        entry = _describe(b"", path, os.fstat(file.fileno()))
        head = bytearray()
        if entry["size"] <= _CHUNK_SIZE:  # read a small file first, because sizes in /proc and /sys are wrong
            while chunk := file.read(_CHUNK_SIZE):
                head += chunk
                if len(head) > _MAX_UNSIZED_BYTES:
                    raise OSError(errno.ESTALE, "")
            entry["size"] = len(head)
        channel.write_json({"entry": entry})
        _send(channel, bytes(head))
        remaining = entry["size"] - len(head)
        while remaining:
            chunk = file.read(min(remaining, _CHUNK_SIZE))
            if not chunk:
                raise OSError(errno.ESTALE, "")
            _send(channel, chunk)
            remaining -= len(chunk)


def _read_lines(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    """Send `limit` lines after the first `offset`. Only a newline ends a line.

    There is no size limit here: the gateway closes the channel when it has received too much.
    """
    to_skip = request["offset"]
    to_send = request["limit"]
    has_more = False
    with _open_regular_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        while not has_more and not channel.wait_closed(0) and (chunk := file.read(_CHUNK_SIZE)):
            _, chunk, to_skip = _split_after_lines(chunk, to_skip)
            if to_send is not None:
                chunk, rest, to_send = _split_after_lines(chunk, to_send)
                has_more = bool(rest)
            _send(channel, chunk)
        return {"size": max(size, file.tell()), "more": has_more}


def _split_after_lines(chunk: bytes, lines: int) -> tuple[bytes, bytes, int]:
    """Return the first `lines` lines of `chunk`, the rest of it, and how many of those lines it lacked."""
    available = chunk.count(b"\n")
    if available < lines:
        return chunk, b"", lines - available
    rest = chunk.split(b"\n", lines)[-1]
    return chunk[: len(chunk) - len(rest)], rest, 0


def _send(channel: Channel, data: bytes) -> None:
    for start in range(0, len(data), _CHUNK_SIZE):
        channel.write(records.record(records.STDOUT, data[start : start + _CHUNK_SIZE]))


_ACTIONS: dict[str, Callable[[Channel, bytes, dict[str, Any]], dict[str, Any] | None]] = {
    "stat": _stat,
    "walk": _walk,
    "read": _read,
    "lines": _read_lines,
    "write": changes.write,
    "mkdir": changes.make_folder,
    "link": changes.make_symlink,
    "move": changes.move,
    "remove": changes.remove,
}
