"""Run as a script, on the host: `cover.py NAMESPACE PLAN`. Adds read-only mounts to a running box.

NAMESPACE is an open descriptor of the box's mount namespace. PLAN is JSON: a list of [target, inode, how].
Once it has joined, every path is the guest's, so all imports come first and no link is followed.
"""

import ctypes
import fcntl
import json
import os
import struct
import sys

_NS_GET_USERNS = 0xB701
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_CLONE, _CREATE, _BOTH_PATHS_EMPTY = 1, 6, 0x44
_READ_ONLY = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(*arguments: int | bytes) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _reach(path: str) -> int:
    descriptor = os.open("/", os.O_PATH)
    for name in path.split("/")[1:]:
        outer, descriptor = descriptor, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
        os.close(outer)
    return descriptor


def _cover(target: str, inode: int, how: str) -> None:
    place = _reach(target)
    if os.fstat(place).st_ino != inode:
        sys.exit("it has changed again")
    if how == "empty folder":
        context = _call(_FSOPEN, b"tmpfs", 0)
        _call(_FSCONFIG, context, _CREATE, 0, 0, 0)
        tree = _call(_FSMOUNT, context, 0, 0)
    else:
        source = _reach("/dev/null") if how == "empty file" else place
        tree = _call(_OPEN_TREE, source, b"", _CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE)
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    _call(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, len(attributes))
    _call(_MOVE_MOUNT, tree, b"", place, b"", _BOTH_PATHS_EMPTY)


def main() -> None:
    namespace, plan = int(sys.argv[1]), json.loads(sys.argv[2])
    owner = fcntl.ioctl(namespace, _NS_GET_USERNS)
    if os.geteuid() != 0 and os.fstat(owner).st_ino != os.stat("/proc/self/ns/user").st_ino:
        _checked(_libc.setns(owner, 0))
    _checked(_libc.setns(namespace, 0))
    for target, inode, how in plan:
        _cover(target, inode, how)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        os.write(2, b"%d\n" % (error.errno or 0))  # no traceback: that would read source files
        os._exit(1)
