"""An SFTP server on standard input and output, since few images have OpenSSH's. It is a command like any other.

This is version 3 (draft-ietf-secsh-filexfer-02), with those of OpenSSH's extensions that its clients use for files.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator

_INIT, _VERSION, _EXTENDED = 1, 2, 200
_STATUS, _HANDLE, _DATA, _NAME, _ATTRS, _EXTENDED_REPLY = 101, 102, 103, 104, 105, 201
_OK, _END, _NO_SUCH_FILE, _DENIED, _FAILURE, _BAD_MESSAGE, _UNSUPPORTED = 0, 1, 2, 3, 4, 5, 8
_SIZE, _OWNER, _MODE, _TIMES = 1, 2, 4, 8
_CODES = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), _NO_SUCH_FILE),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _DENIED),
}
_ACCESS = {0: os.O_RDONLY, 1: os.O_RDONLY, 2: os.O_WRONLY, 3: os.O_RDWR}
_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_MAX_PACKET = 256 << 10
_MAX_DATA = _MAX_PACKET - 1024
_NAMES_AT_ONCE = 100

Reply = tuple[int, bytes]
Attributes = dict[int, tuple[int, ...]]


class _Request:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, layout: str) -> tuple[int, ...]:
        found = struct.unpack_from(f">{layout}", self._data, self._at)
        self._at += struct.calcsize(f">{layout}")
        return found

    def text(self) -> bytes:
        (size,) = self.take("I")
        self._at += size
        if self._at > len(self._data):
            raise struct.error("a string is cut short")
        return self._data[self._at - size : self._at]

    def attributes(self) -> Attributes:
        (flags,) = self.take("I")
        layouts = {_SIZE: "Q", _OWNER: "II", _MODE: "I", _TIMES: "II"}
        return {flag: self.take(layout) for flag, layout in layouts.items() if flags & flag}


def _text(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


def _status(code: int, message: str) -> Reply:
    return _STATUS, struct.pack(">I", code) + _text(message.encode()) + _text(b"")


def _described(found: os.stat_result) -> bytes:
    times = (min(max(int(moment), 0), 0xFFFFFFFF) for moment in (found.st_atime, found.st_mtime))
    flags = _SIZE | _OWNER | _MODE | _TIMES
    return struct.pack(">IQIIIII", flags, found.st_size, found.st_uid, found.st_gid, found.st_mode, *times)


def _named(path: bytes) -> Reply:
    return _NAME, struct.pack(">I", 1) + _text(path) * 2 + struct.pack(">I", 0)


def _listed(folder: bytes, names: list[bytes]) -> Iterator[bytes]:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(os.path.join(folder, name))
            when = time.strftime("%b %d %H:%M", time.localtime(min(max(found.st_mtime, 0), 0xFFFFFFFF)))
            owner = f"{found.st_nlink:4} {found.st_uid:<8} {found.st_gid:<8}"
            line = f"{stat.filemode(found.st_mode)} {owner} {found.st_size:8} {when} ".encode() + name
            yield _text(name) + _text(line) + _described(found)


def _change(target: bytes | int, wanted: Attributes) -> None:
    if _SIZE in wanted:
        os.truncate(target, wanted[_SIZE][0])
    if _MODE in wanted:
        os.chmod(target, stat.S_IMODE(wanted[_MODE][0]))
    if _TIMES in wanted:
        os.utime(target, (wanted[_TIMES][0], wanted[_TIMES][1]))
    if _OWNER in wanted:
        os.chown(target, wanted[_OWNER][0], wanted[_OWNER][1])


def _rename(request: _Request) -> None:
    source, target = request.text(), request.text()
    if os.path.lexists(target):
        raise OSError(errno.EEXIST, "")
    os.rename(source, target)


def _real(path: bytes) -> Reply:
    """Its last part need not exist: clients ask about what they are going to make."""
    real = os.path.realpath(path)
    os.stat(os.path.dirname(real))
    return _named(real)


def _room(request: _Request) -> Reply:
    found = os.statvfs(request.text())
    return _EXTENDED_REPLY, struct.pack(">11Q", *found[:8], found.f_fsid, found.f_flag & 3, found.f_namemax)


class _Server:
    def __init__(self) -> None:
        self._files: dict[bytes, int] = {}
        self._folders: dict[bytes, Iterator[bytes]] = {}
        self._handles = (b"%d" % number for number in itertools.count())
        self._actions: dict[int | bytes, Callable[[_Request], Reply | None]] = {
            3: self._open,
            4: self._close,
            5: self._read,
            6: self._write,
            7: lambda r: (_ATTRS, _described(os.lstat(r.text()))),
            8: lambda r: (_ATTRS, _described(os.fstat(self._files[r.text()]))),
            9: lambda r: _change(r.text(), r.attributes()),
            10: lambda r: _change(self._files[r.text()], r.attributes()),
            11: self._open_folder,
            12: self._read_folder,
            13: lambda r: os.unlink(r.text()),
            14: lambda r: os.mkdir(r.text(), r.attributes().get(_MODE, (0o777,))[0] & 0o7777),
            15: lambda r: os.rmdir(r.text()),
            16: lambda r: _real(r.text()),
            17: lambda r: (_ATTRS, _described(os.stat(r.text()))),
            18: _rename,
            19: lambda r: _named(os.readlink(r.text())),
            20: lambda r: os.symlink(r.text(), r.text()),  # in OpenSSH's order, which is not the draft's
            b"expand-path@openssh.com": lambda r: _real(os.path.expanduser(r.text())),
            b"fsync@openssh.com": lambda r: os.fsync(self._files[r.text()]),
            b"hardlink@openssh.com": lambda r: os.link(r.text(), r.text()),
            b"limits@openssh.com": lambda r: (_EXTENDED_REPLY, struct.pack(">4Q", _MAX_PACKET, *[_MAX_DATA] * 2, 0)),
            b"posix-rename@openssh.com": lambda r: os.replace(r.text(), r.text()),
            b"statvfs@openssh.com": _room,
        }

    def answer(self, packet: bytes) -> bytes:
        request = _Request(packet)
        kind, number = request.take("BI")
        if kind == _INIT:
            names = (name for name in self._actions if isinstance(name, bytes))
            offers = (_text(name) + _text(b"2" if name.startswith(b"statvfs") else b"1") for name in names)
            return struct.pack(">BI", _VERSION, 3) + b"".join(offers)
        try:
            action = self._actions.get(request.text() if kind == _EXTENDED else kind)
            kind, body = (
                (action(request) or _status(_OK, "Success")) if action else _status(_UNSUPPORTED, "Unsupported")
            )
        except OSError as error:
            kind, body = _status(_CODES.get(error.errno or 0, _FAILURE), os.strerror(error.errno or 0))
        except KeyError:
            kind, body = _status(_FAILURE, "No such handle")
        except (struct.error, ValueError, OverflowError):
            kind, body = _status(_BAD_MESSAGE, "Bad message")
        return struct.pack(">BI", kind, number) + body

    def _open(self, request: _Request) -> Reply:
        path, (wanted,), attributes = request.text(), request.take("I"), request.attributes()
        flags = _ACCESS[wanted & 3] | sum(flag for bit, flag in _FLAGS.items() if wanted & bit)
        # A pipe with nobody at its other end must not hold up the whole session.
        descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, attributes.get(_MODE, (0o666,))[0] & 0o7777)
        self._files[handle := next(self._handles)] = descriptor
        return _HANDLE, _text(handle)

    def _close(self, request: _Request) -> None:
        if self._folders.pop(handle := request.text(), None) is None:
            os.close(self._files.pop(handle))

    def _read(self, request: _Request) -> Reply:
        descriptor, (offset, size) = self._files[request.text()], request.take("QI")
        data = os.pread(descriptor, min(size, _MAX_DATA), offset)
        return (_DATA, _text(data)) if data else _status(_END, "End of file")

    def _write(self, request: _Request) -> None:
        descriptor, (offset,), rest = self._files[request.text()], request.take("Q"), memoryview(request.text())
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[written:], offset + written

    def _open_folder(self, request: _Request) -> Reply:
        folder = request.text()
        self._folders[handle := next(self._handles)] = _listed(folder, [b".", b"..", *os.listdir(folder)])
        return _HANDLE, _text(handle)

    def _read_folder(self, request: _Request) -> Reply:
        names = list(itertools.islice(self._folders[request.text()], _NAMES_AT_ONCE))
        return (_NAME, struct.pack(">I", len(names)) + b"".join(names)) if names else _status(_END, "End of folder")


def main() -> None:
    server, incoming, outgoing = _Server(), sys.stdin.buffer, sys.stdout.buffer
    while size := int.from_bytes(incoming.read(4), "big"):
        if not 5 <= size <= _MAX_PACKET or len(packet := incoming.read(size)) < size:
            sys.exit(f"An SFTP request is cut short, or is larger than {_MAX_PACKET >> 10} KiB.")
        outgoing.write(_text(server.answer(packet)))
        outgoing.flush()
