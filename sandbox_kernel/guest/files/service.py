"""The file service. A request has an `action`, and absolute paths as `wire.filenames` spells them.

  stat    answered by an entry
  walk    answered by entries, `unreadable` folders, and then `truncated`
  read    answered by an entry, and as many bytes as it says, in STDOUT records
  lines   answered by STDOUT records, and then `size` and `more`
  write   answered once the paths are checked. Each file follows in STDIN records, with an empty one at its end.
          Answered again once all are in place.
  mkdir, link, move, remove    answered once

In place of any answer may come `errno`, with the `path` that it is about and where that `really` leads. Three are
borrowed: ENXIO for what is not a regular file, EDOM for a path with no last name, and EALREADY for a move into itself.
"""

from __future__ import annotations

import errno
import heapq
import io
import os
import stat
from collections import deque
from typing import Any

from ...wire import records
from ...wire.filenames import escape_filename, unescape_filename
from ..agent.stream import Channel
from . import changes
from .paths import about, require_file

_PIECE = records.MAX_FROM_GUEST - records.HEADER.size
_MAX_UNSIZED = 8 << 20
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def serve(channel: Channel, request: dict[str, Any]) -> None:
    path = unescape_filename(request.get("path", ""))
    try:
        with about(path):
            reply = _ACTIONS[request["action"]](channel, path, request)
    except OSError as error:
        really = os.path.realpath(error.filename)
        reply = {"errno": errno.errorcode.get(error.errno or 0, "EIO"), "path": escape_filename(error.filename)}
        reply["really"] = escape_filename(really)
    channel.write(records.json_record(reply or {}))


def _entry(name: bytes, path: bytes, found: os.stat_result) -> dict[str, Any]:
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), "other")
    return {
        "path": escape_filename(name),
        "kind": kind,
        "size": found.st_size if kind == "file" else 0,
        "mode": stat.S_IMODE(found.st_mode),
        "modified": min(max(found.st_mtime_ns, 0), (1 << 63) - 1),
        "target": escape_filename(os.readlink(path)) if kind == "link" else None,
    }


def _stat(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    found = os.stat(path, follow_symlinks=request["follow"])
    return {"entry": _entry(os.path.realpath(path) if request["follow"] else path, path, found)}


def _walk(channel: Channel, top: bytes, request: dict[str, Any]) -> dict[str, Any]:
    """Breadth first, so that a limit cuts what is deepest."""
    pending, left, skipped = deque([b""]), request["limit"], set(map(unescape_filename, request["skip"]))
    while pending and left >= 0 and not channel.wait_closed(0):
        folder, batch = pending.popleft(), bytearray()
        try:
            with os.scandir(os.path.join(top, folder)) as entries:
                names = heapq.nsmallest(left + 1, (entry.name for entry in entries if entry.name not in skipped))
            for name in (os.path.join(folder, name) for name in names):
                try:
                    entry = _entry(name, path := os.path.join(top, name), os.lstat(path))
                except FileNotFoundError:
                    continue
                if (left := left - 1) >= 0:
                    batch += records.json_record({"entry": entry})
                if entry["kind"] == "folder" and name.count(b"/") + 1 < request["depth"]:
                    pending.append(name)
        except OSError:
            if not folder:
                raise
            batch += records.json_record({"unreadable": escape_filename(folder)})
        channel.write(bytes(batch))
    return {"truncated": left < 0}


def _open(path: bytes) -> io.FileIO:
    """Merely to open a pipe would wake whatever waits at its other end."""
    require_file(os.stat(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        require_file(os.fstat(descriptor))
    except OSError:
        os.close(descriptor)
        raise
    return io.FileIO(descriptor)


def _read(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    """What is appended meanwhile is left out."""
    with _open(path) as file:
        entry, first = _entry(b"", path, os.fstat(file.fileno())), bytearray()
        if entry["size"] <= _PIECE:  # the sizes in /proc and /sys mean nothing
            while piece := file.read(_PIECE):
                first += piece
                if len(first) > _MAX_UNSIZED:
                    raise OSError(errno.ESTALE, "")
            entry["size"] = len(first)
        channel.write(records.json_record({"entry": entry}))
        _send(channel, bytes(first))
        left = entry["size"] - len(first)
        while left:
            if not (piece := file.read(min(left, _PIECE))):
                raise OSError(errno.ESTALE, "")
            _send(channel, piece)
            left -= len(piece)


def _lines(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    """The gateway hangs up once it has too much. A line ends with a newline, and with nothing else."""
    to_skip, to_send = request["offset"], request["limit"]
    with _open(path) as file:
        size, more = os.fstat(file.fileno()).st_size, False
        while not more and not channel.wait_closed(0) and (piece := file.read(_PIECE)):
            _, piece, to_skip = _cut(piece, to_skip)
            if to_send is not None:
                piece, rest, to_send = _cut(piece, to_send)
                more = bool(rest)
            _send(channel, piece)
        return {"size": max(size, file.tell()), "more": more}


def _cut(piece: bytes, lines: int) -> tuple[bytes, bytes, int]:
    """That many lines, what follows them, and how many were lacking."""
    if (found := piece.count(b"\n")) < lines:
        return piece, b"", lines - found
    rest = piece.split(b"\n", lines)[-1]
    return piece[: len(piece) - len(rest)], rest, 0


def _send(channel: Channel, data: bytes) -> None:
    for at in range(0, len(data), _PIECE):
        channel.write(records.record(records.STDOUT, data[at : at + _PIECE]))


_ACTIONS: dict[str, Any] = {
    "stat": _stat,
    "walk": _walk,
    "read": _read,
    "lines": _lines,
    "write": changes.write,
    "mkdir": changes.make_folder,
    "link": changes.make_link,
    "move": changes.move,
    "remove": changes.remove,
}
