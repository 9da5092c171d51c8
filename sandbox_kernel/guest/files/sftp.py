"""An SFTP server on standard input and output. It runs as an ordinary command, because few images have OpenSSH's.

It speaks version 3 (draft-ietf-secsh-filexfer-02), with the OpenSSH extensions that clients use for files.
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

# Packet types (section 3 of the draft). The other requests are in `_SftpServer._actions`.
_INIT = 1
_VERSION = 2
_STATUS = 101
_HANDLE = 102
_DATA = 103
_NAME = 104
_ATTRS = 105
_EXTENDED = 200
_EXTENDED_REPLY = 201

# Status codes (section 7).
_OK = 0
_END = 1
_NO_SUCH_FILE = 2
_DENIED = 3
_FAILURE = 4
_BAD_MESSAGE = 5
_UNSUPPORTED = 8

# Attribute flags (section 5).
_SIZE = 1
_OWNER = 2
_MODE = 4
_TIMES = 8

_STATUS_BY_ERRNO = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), _NO_SUCH_FILE),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _DENIED),
}
_ACCESS_MODES = {0: os.O_RDONLY, 1: os.O_RDONLY, 2: os.O_WRONLY, 3: os.O_RDWR}
_OPEN_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_MAX_PACKET = 256 << 10
_MAX_DATA = _MAX_PACKET - 1024
_LIMITS = struct.pack(">4Q", _MAX_PACKET, _MAX_DATA, _MAX_DATA, 0)
_NAMES_AT_ONCE = 100

Reply = tuple[int, bytes]
"""A packet type and the packet's body."""
Attributes = dict[int, tuple[int, ...]]
"""The values of each attribute, by its flag."""


class _Request:
    """A packet whose fields are read in order. Reading past its end raises struct.error."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def unpack(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(f">{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f">{layout}")
        return values

    def string(self) -> bytes:
        (size,) = self.unpack("I")
        self._offset += size
        if self._offset > len(self._data):
            raise struct.error("a string is cut short")
        return self._data[self._offset - size : self._offset]

    def attributes(self) -> Attributes:
        (flags,) = self.unpack("I")
        layouts = {_SIZE: "Q", _OWNER: "II", _MODE: "I", _TIMES: "II"}
        return {flag: self.unpack(layout) for flag, layout in layouts.items() if flags & flag}

    def mode(self, default: int) -> int:
        """Read the attributes, and return only their permission bits."""
        (mode,) = self.attributes().get(_MODE, (default,))
        return mode & 0o7777


def _pack_string(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


def _status_reply(code: int, message: str) -> Reply:
    return _STATUS, struct.pack(">I", code) + _pack_string(message.encode()) + _pack_string(b"")


def _pack_attributes(status: os.stat_result) -> bytes:
    times = (min(max(int(moment), 0), 0xFFFFFFFF) for moment in (status.st_atime, status.st_mtime))
    flags = _SIZE | _OWNER | _MODE | _TIMES
    return struct.pack(">IQIIIII", flags, status.st_size, status.st_uid, status.st_gid, status.st_mode, *times)


def _name_reply(path: bytes) -> Reply:
    return _NAME, struct.pack(">I", 1) + _pack_string(path) + _pack_string(path) + struct.pack(">I", 0)


def _pack_entries(folder: bytes, names: list[bytes]) -> Iterator[bytes]:
    """Yield each entry's name, its line as `ls -l` prints it, and its attributes."""
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(os.path.join(folder, name))
            when = time.strftime("%b %d %H:%M", time.localtime(min(max(status.st_mtime, 0), 0xFFFFFFFF)))
            owner = f"{status.st_nlink:4} {status.st_uid:<8} {status.st_gid:<8}"
            line = f"{stat.filemode(status.st_mode)} {owner} {status.st_size:8} {when} ".encode() + name
            yield _pack_string(name) + _pack_string(line) + _pack_attributes(status)


def _set_attributes(target: bytes | int, attributes: Attributes) -> None:
    if _SIZE in attributes:
        os.truncate(target, attributes[_SIZE][0])
    if _MODE in attributes:
        os.chmod(target, stat.S_IMODE(attributes[_MODE][0]))
    if _TIMES in attributes:
        os.utime(target, (attributes[_TIMES][0], attributes[_TIMES][1]))
    if _OWNER in attributes:
        os.chown(target, attributes[_OWNER][0], attributes[_OWNER][1])


def _rename(request: _Request) -> None:
    """Rename without overwriting, as the draft requires."""
    source = request.string()
    target = request.string()
    if os.path.lexists(target):
        raise OSError(errno.EEXIST, "")
    os.rename(source, target)


def _real_path(path: bytes) -> Reply:
    """Resolve a path. Its last name need not exist, because clients ask about files before they create them."""
    real = os.path.realpath(path)
    os.stat(os.path.dirname(real))
    return _name_reply(real)


def _statvfs(request: _Request) -> Reply:
    status = os.statvfs(request.string())
    return _EXTENDED_REPLY, struct.pack(">11Q", *status[:8], status.f_fsid, status.f_flag & 3, status.f_namemax)


class _SftpServer:
    def __init__(self) -> None:
        self._files: dict[bytes, int] = {}
        self._folders: dict[bytes, Iterator[bytes]] = {}
        self._handles = (b"%d" % number for number in itertools.count())
        self._actions: dict[int | bytes, Callable[[_Request], Reply | None]] = {
            3: self._open,
            4: self._close,
            5: self._read,
            6: self._write,
            7: lambda r: (_ATTRS, _pack_attributes(os.lstat(r.string()))),  # LSTAT
            8: lambda r: (_ATTRS, _pack_attributes(os.fstat(self._files[r.string()]))),  # FSTAT
            9: lambda r: _set_attributes(r.string(), r.attributes()),  # SETSTAT
            10: lambda r: _set_attributes(self._files[r.string()], r.attributes()),  # FSETSTAT
            11: self._open_folder,
            12: self._read_folder,
            13: lambda r: os.unlink(r.string()),
            14: lambda r: os.mkdir(r.string(), r.mode(default=0o777)),
            15: lambda r: os.rmdir(r.string()),
            16: lambda r: _real_path(r.string()),
            17: lambda r: (_ATTRS, _pack_attributes(os.stat(r.string()))),  # STAT
            18: _rename,
            19: lambda r: _name_reply(os.readlink(r.string())),
            20: lambda r: os.symlink(r.string(), r.string()),  # in OpenSSH's order, the reverse of the draft's
            b"expand-path@openssh.com": lambda r: _real_path(os.path.expanduser(r.string())),
            b"fsync@openssh.com": lambda r: os.fsync(self._files[r.string()]),
            b"hardlink@openssh.com": lambda r: os.link(r.string(), r.string()),
            b"limits@openssh.com": lambda r: (_EXTENDED_REPLY, _LIMITS),
            b"posix-rename@openssh.com": lambda r: os.replace(r.string(), r.string()),
            b"statvfs@openssh.com": _statvfs,
        }

    def answer(self, packet: bytes) -> bytes:
        """Carry out one request, and return the reply packet without its length."""
        request = _Request(packet)
        kind, number = request.unpack("BI")
        if kind == _INIT:
            names = (name for name in self._actions if isinstance(name, bytes))
            extensions = (
                _pack_string(name) + _pack_string(b"2" if name.startswith(b"statvfs") else b"1") for name in names
            )
            return struct.pack(">BI", _VERSION, 3) + b"".join(extensions)
        try:
            action = self._actions.get(request.string() if kind == _EXTENDED else kind)
            if action is None:
                kind, body = _status_reply(_UNSUPPORTED, "Unsupported")
            else:
                kind, body = action(request) or _status_reply(_OK, "Success")
        except OSError as error:
            kind, body = _status_reply(_STATUS_BY_ERRNO.get(error.errno or 0, _FAILURE), os.strerror(error.errno or 0))
        except KeyError:
            kind, body = _status_reply(_FAILURE, "No such handle")
        except (struct.error, ValueError, OverflowError):
            kind, body = _status_reply(_BAD_MESSAGE, "Bad message")
        return struct.pack(">BI", kind, number) + body

    def _open(self, request: _Request) -> Reply:
        path = request.string()
        (sftp_flags,) = request.unpack("I")
        mode = request.mode(default=0o666)
        flags = _ACCESS_MODES[sftp_flags & 3] | sum(flag for bit, flag in _OPEN_FLAGS.items() if sftp_flags & bit)
        handle = next(self._handles)
        # Without O_NONBLOCK, a pipe with no process at its other end would block the whole session.
        self._files[handle] = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode)
        return _HANDLE, _pack_string(handle)

    def _close(self, request: _Request) -> None:
        handle = request.string()
        if self._folders.pop(handle, None) is None:
            os.close(self._files.pop(handle))

    def _read(self, request: _Request) -> Reply:
        descriptor = self._files[request.string()]
        offset, size = request.unpack("QI")
        data = os.pread(descriptor, min(size, _MAX_DATA), offset)
        return (_DATA, _pack_string(data)) if data else _status_reply(_END, "End of file")

    def _write(self, request: _Request) -> None:
        descriptor = self._files[request.string()]
        (offset,) = request.unpack("Q")
        rest = memoryview(request.string())
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            rest = rest[written:]
            offset += written

    def _open_folder(self, request: _Request) -> Reply:
        folder = request.string()
        handle = next(self._handles)
        self._folders[handle] = _pack_entries(folder, [b".", b"..", *os.listdir(folder)])
        return _HANDLE, _pack_string(handle)

    def _read_folder(self, request: _Request) -> Reply:
        names = list(itertools.islice(self._folders[request.string()], _NAMES_AT_ONCE))
        return (
            (_NAME, struct.pack(">I", len(names)) + b"".join(names)) if names else _status_reply(_END, "End of folder")
        )


def main() -> None:
    """Serve requests until standard input ends."""
    server = _SftpServer()
    incoming = sys.stdin.buffer
    outgoing = sys.stdout.buffer
    while size := int.from_bytes(incoming.read(4), "big"):
        if not 5 <= size <= _MAX_PACKET or len(packet := incoming.read(size)) < size:
            sys.exit(f"An SFTP request is cut short, or is larger than {_MAX_PACKET >> 10} KiB.")
        outgoing.write(_pack_string(server.answer(packet)))
        outgoing.flush()
