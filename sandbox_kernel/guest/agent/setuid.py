"""A system call filter that refuses to make setuid files, for engines whose own filter allows them.

Such a file in the workspace would lend the user's account to anyone on the host. A filter can never be removed, and
every process of the box inherits this one from the agent. A filter cannot tell a file from a folder, and setgid folders
are ordinary, so `chmod g+s` is left to the gateway, which clears that bit on files.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

# BPF operations.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
# Offsets in `struct seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_ARGUMENTS = 16
# From seccomp(2) and open(2).
_ALLOW = 0x7FFF0000
_ERRNO = 0x00050000
_SET_FILTER = 1
_ALL_THREADS = 1
_X32_CALLS = 0x40000000
_TMPFILE = 0o20000000

# These calls have the same number on every architecture.
_FCHMODAT2 = 452
_OPENAT2 = 437
_IO_URING_SETUP = 425

_GENERIC_CALLS = {"seccomp": 277, "fchmod": 52, "fchmodat": 53, "mknodat": 33, "openat": 56}
_OLDEST_CALLS = {"chmod": 15, "fchmod": 94, "creat": 8, "mknod": 14, "open": 5}
_MACHINES = {
    "x86_64": (
        0xC000003E,
        {"seccomp": 317, "chmod": 90, "fchmod": 91, "fchmodat": 268, "creat": 85, "mknod": 133, "mknodat": 259}
        | {"open": 2, "openat": 257},
    ),
    "aarch64": (0xC00000B7, _GENERIC_CALLS),
    "riscv64": (0xC00000F3, _GENERIC_CALLS),
    "ppc64le": (0xC0000015, {**_OLDEST_CALLS, "seccomp": 358, "fchmodat": 297, "mknodat": 288, "openat": 286}),
    "s390x": (0x80000016, {**_OLDEST_CALLS, "seccomp": 348, "fchmodat": 299, "mknodat": 290, "openat": 288}),
}
"""Each machine's number in the kernel's audit.h, and the numbers of its calls."""
_CHANGES_MODE = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2}
_CREATES = {"creat": 1, "mknod": 1, "mknodat": 2, "open": 2, "openat": 3}
"""The index of each call's mode argument. In `open` and `openat`, the flags come just before it."""


def forbid() -> None:
    """Install the filter, unless the engine's already refuses. Raise RuntimeError if that cannot be done."""
    if not _is_refused():
        _install()
    if not _is_refused():
        raise RuntimeError("this runtime takes no seccomp filter, so the code could leave setuid files")


def _is_refused() -> bool:
    """Return True if a filter refuses the setuid bit. Without a filter, the call fails on its bad descriptor."""
    try:
        os.fchmod(-1, stat.S_ISUID)
    except OSError as error:
        return error.errno == errno.EPERM
    return False


def _install() -> None:
    machine = os.uname().machine
    try:
        import ctypes

        architecture, calls = _MACHINES[machine]
    except (ImportError, KeyError):
        raise RuntimeError(f"forbidding setuid files needs ctypes, on one of {', '.join(_MACHINES)}") from None
    steps = _program(architecture, {**calls, "fchmodat2": _FCHMODAT2})
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    description = struct.pack("HP", len(steps), ctypes.addressof(code))
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, (calls["seccomp"], _SET_FILTER, _ALL_THREADS)), description)


def _program(architecture: int, calls: dict[str, int]) -> list[tuple[int, int, int, int]]:
    """Return the filter in BPF. A step is its operation, the steps to skip if true and if false, and a value."""
    allow = (_RETURN, 0, 0, _ALLOW)
    refuse = (_RETURN, 0, 0, _ERRNO | errno.EPERM)
    absent = (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)
    # Another ABI numbers its calls differently, and openat2 and io_uring keep the mode where a filter cannot see it.
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), absent, (_LOAD, 0, 0, _NUMBER)]
    steps += [(_IF_AT_LEAST, 0, 1, _X32_CALLS), absent]
    for number in (_OPENAT2, _IO_URING_SETUP):
        steps += [(_IF_EQUAL, 0, 1, number), absent]
    for name, mode in {**_CHANGES_MODE, **_CREATES}.items():
        if name not in calls:
            continue
        bits = stat.S_ISUID | (stat.S_ISGID if name in _CREATES else 0)
        check = [_load_argument(mode), (_IF_ANY_BIT, 0, 1, bits), refuse, allow]
        if name.startswith("open"):
            check = [_load_argument(mode - 1), (_IF_ANY_BIT, 0, 3, os.O_CREAT | _TMPFILE), *check]
        steps += [(_IF_EQUAL, 0, len(check), calls[name]), *check]
    return [*steps, allow]


def _load_argument(index: int) -> tuple[int, int, int, int]:
    """Return the step that loads the lower half of a call's argument."""
    lower_half = struct.pack("Q", 1).index(1) // 4 * 4
    return _LOAD, 0, 0, _ARGUMENTS + 8 * index + lower_half
