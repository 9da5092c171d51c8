"""The seccomp filter for bubblewrap, compiled for this machine by libseccomp.

One part allows a list of calls, much as Docker does for a container with no capabilities. It answers the rest with
ENOSYS, so that programs fall back as they would on an older kernel. The other part refuses certain arguments. A call
through another ABI, which could avoid those checks, kills the process.
"""

import ctypes
import errno
import functools
import os
import platform
import socket
import stat
import struct
from collections.abc import Iterable, Iterator

from ..base import EngineUnavailable
from . import syscalls

_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x00050000, 0x80000000
_ATTRIBUTE_BAD_ARCH, _ATTRIBUTE_OPTIMIZE = 2, 8
_EQUAL, _MASKED_EQUAL = 4, 7
_INSTRUCTION, _RETURN, _JUMP = struct.Struct("HBBI"), 0x06, 0x05
_LOW_HALF = 0xFFFFFFFF
NEW_NAMESPACE = 0x7E020000  # every CLONE_NEW* flag
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C

_FILES = """
    access cachestat chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
    faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync
    fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd
    getdents getdents64 getxattr inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel
    io_destroy io_getevents io_pgetevents io_setup io_submit ioctl lchown lgetxattr link linkat listxattr
    llistxattr lremovexattr lseek lsetxattr lstat memfd_create mkdir mkdirat mknod mknodat newfstatat open
    openat pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat
    readv removexattr rename renameat renameat2 rmdir sendfile setxattr splice stat statfs statx symlink
    symlinkat sync sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice
    write writev
"""
_MEMORY = """
    brk madvise map_shadow_stack membarrier mincore mlock mlock2 mlockall mmap mprotect mremap mseal msync
    munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect remap_file_pages
"""
_PROCESSES = """
    arch_prctl capget capset execve execveat exit exit_group fork get_robust_list getcpu getegid geteuid
    getgid getgroups getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit
    getrusage getsid gettid getuid ioprio_get ioprio_set landlock_add_rule landlock_create_ruleset
    landlock_restrict_self pidfd_open prctl prlimit64 process_vm_readv process_vm_writev ptrace
    restart_syscall riscv_flush_icache riscv_hwprobe rseq sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
    sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield seccomp set_robust_list
    set_tid_address setfsgid setfsuid setgid setgroups setpgid setpriority setregid setresgid setresuid
    setreuid setrlimit setsid setuid sysinfo uname vfork wait4 waitid
"""
_SIGNALS_AND_TIME = """
    alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday kill nanosleep pause
    pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend
    rt_sigtimedwait rt_tgsigqueueinfo setitimer sigaltstack signalfd signalfd4 tgkill time timer_create
    timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime
    times tkill
"""
_COMMUNICATION = """
    accept accept4 bind connect epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait
    eventfd eventfd2 futex futex_requeue futex_wait futex_waitv futex_wake getpeername getsockname getsockopt
    listen mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd
    poll ppoll pselect6 recvfrom recvmmsg recvmsg select semctl semget semop semtimedop sendmmsg sendmsg
    sendto setsockopt shmat shmctl shmdt shmget shutdown
"""
ALLOWED = tuple(f"{_FILES}{_MEMORY}{_PROCESSES}{_SIGNALS_AND_TIME}{_COMMUNICATION}".split())
"""The calls that a guest may make, besides `clone`, `personality` and those that create sockets."""
# Left off the list above, these would be refused anyway. EPERM tells the caller that it is policy.
_FORBIDDEN = """
    add_key bpf chroot fsconfig fsmount fsopen fspick io_uring_enter io_uring_register io_uring_setup keyctl
    mount mount_setattr move_mount open_by_handle_at open_tree perf_event_open pivot_root request_key setns
    syslog umount2 unshare userfaultfd
"""
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # 16 is AF_NETLINK
# Which argument holds the mode, and for calls that only sometimes create a file, which holds the flags.
_SETS_MODE = {
    **dict.fromkeys(("chmod", "creat", "fchmod", "mknod"), (1, None)),
    **dict.fromkeys(("fchmodat", "fchmodat2", "mknodat"), (2, None)),
    "open": (2, 1),
    "openat": (3, 2),
}


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


_Rule = tuple[int, str, list[_Comparison]]


def _masked(argument: int, mask: int, value: int) -> _Comparison:
    return _Comparison(argument, _MASKED_EQUAL, mask, value)


def _call_rules() -> Iterator[_Rule]:
    for name in (*ALLOWED, "clone"):
        yield _ALLOW, name, []
    for name in _FORBIDDEN.split():
        yield _ERRNO | errno.EPERM, name, []
    for name in ("socket", "socketpair"):
        for family in _SOCKET_FAMILIES:
            yield _ALLOW, name, [_Comparison(0, _EQUAL, family, 0)]
    for persona in (0, _LOW_HALF):  # the default, and the query
        yield _ALLOW, "personality", [_masked(0, _LOW_HALF, persona)]


def _argument_rules() -> Iterator[_Rule]:
    refuse = _ERRNO | errno.EPERM
    # clone3 keeps its flags where a filter cannot see them. It gets ENOSYS, and the C library uses clone.
    flags = 1 if platform.machine().startswith("s390") else 0
    for bit in (1 << shift for shift in range(32) if NEW_NAMESPACE >> shift & 1):
        yield refuse, "clone", [_masked(flags, bit, bit)]
    # The kernel ignores the upper half of an ioctl's request, so the filter must too.
    for request in (_TIOCSTI, _TIOCLINUX):
        yield refuse, "ioctl", [_masked(1, _LOW_HALF, request)]
    # A setuid file left in the workspace would lend the user's account to anyone on the host.
    # chmod may be for a folder, on which setgid is ordinary. The gateway clears that bit on files.
    for name, (mode, open_flags) in _SETS_MODE.items():
        for bit in (stat.S_ISUID,) if "chmod" in name else (stat.S_ISUID, stat.S_ISGID):
            has_bit = _masked(mode, bit, bit)
            if open_flags is None:
                yield refuse, name, [has_bit]
            else:
                for creating in (os.O_CREAT, os.O_TMPFILE):
                    yield refuse, name, [_masked(open_flags, creating, creating), has_bit]


def is_installed() -> bool:
    try:
        return bool(_library())
    except OSError:
        return False


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libseccomp.so.2")


@functools.cache
def build_filter() -> bytes:
    """Return the filter as one BPF program.

    Before 0.6, bubblewrap loads only one program, and libseccomp cannot express both parts in one. So they are compiled
    apart and joined.
    """
    library = _library()
    library.seccomp_init.restype = ctypes.c_void_p
    arguments = _compile(library, _ALLOW, _argument_rules())
    return _chain(arguments, _compile(library, _ERRNO | errno.ENOSYS, _call_rules()))


def _chain(first: bytes, second: bytes) -> bytes:
    """Join two BPF programs. Wherever the first would allow a call, it jumps to the second."""
    instructions = list(_INSTRUCTION.iter_unpack(first))
    for index, (code, _, _, value) in enumerate(instructions):
        if (code, value) == (_RETURN, _ALLOW):
            instructions[index] = _JUMP, 0, 0, len(instructions) - index - 1
    return b"".join(_INSTRUCTION.pack(*step) for step in instructions) + second


def _compile(library: ctypes.CDLL, default: int, rules: Iterable[_Rule]) -> bytes:
    def check(result: int, step: str) -> None:
        if result < 0:
            raise EngineUnavailable(
                f"libseccomp failed at {step}: {os.strerror(-result)}.", "Upgrade libseccomp to 2.5 or newer."
            )

    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(default)))
    try:
        check(library.seccomp_attr_set(context, _ATTRIBUTE_BAD_ARCH, ctypes.c_uint32(_KILL_PROCESS)), "set-up")
        check(library.seccomp_attr_set(context, _ATTRIBUTE_OPTIMIZE, 2), "set-up")
        for action, name, comparisons in rules:
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number != -1:  # a call that this libseccomp does not know gets the default, ENOSYS
                array = (_Comparison * len(comparisons))(*comparisons)
                check(
                    library.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, len(array), array),
                    name,
                )
        with open(syscalls.memory_file(), "w+b") as file:
            check(library.seccomp_export_bpf(context, file.fileno()), "export")
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)
