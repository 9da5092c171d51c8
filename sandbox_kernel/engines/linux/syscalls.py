"""Linux system calls that Python lacks, or that conda's builds of Python leave out."""

import ctypes
import functools
import os
import struct

# These numbers are the same on every architecture.
_PIDFD_SEND_SIGNAL, _OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 424, 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 1, 4
_MS_PRIVATE = 1 << 18
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_NOSUID, _NODEV, _IDMAP = 0x2, 0x4, 0x100000


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _syscall(*arguments: int | bytes) -> int:
    return _checked(_libc().syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _set_attributes(tree: int, flags: int, user_namespace: int = 0) -> None:
    attributes = struct.pack("4Q", flags, 0, _MS_PRIVATE, user_namespace)
    _syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, len(attributes))


def bind(source: int, target: str, user_namespace: int | None) -> None:
    """Mount an open file or folder at `target`, with its owners translated by `user_namespace` if given."""
    tree = _syscall(_OPEN_TREE, source, b"", _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE)
    try:
        # Make it private before attaching it, or unmounting it would also unmount the mounts below the source.
        _set_attributes(tree, _NOSUID | _NODEV | (0 if user_namespace is None else _IDMAP), user_namespace or 0)
        _syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)
    finally:
        os.close(tree)


def unmount(target: str) -> None:
    """Detach a mount, without following a symlink at `target`."""
    _checked(_libc().umount2(os.fsencode(target), _MNT_DETACH | _UMOUNT_NOFOLLOW))


def memory_file() -> int:
    """Create an anonymous file in memory, and return its descriptor."""
    return _checked(_libc().memfd_create(b"sandbox-kernel", 1))  # MFD_CLOEXEC


def send_signal(process: int, number: int) -> None:
    """Signal a process, given a descriptor of its folder in /proc. Unlike a pid, that is never reused."""
    _syscall(_PIDFD_SEND_SIGNAL, process, number, 0, 0)
