"""Importing this makes a Python on Linux pass for one on macOS, with what only Linux has taken away.

It runs from a .pth file, so that it holds in every process of an environment. Each leaves a line in `seen` beside it.
"""

# These pick their way once, by the system's name, and must still work here.
import asyncio  # noqa: F401
import ctypes
import errno
import fcntl
import os
import resource
import select
import selectors
import shutil
import socket
import sys
import sysconfig
import urllib.request  # noqa: F401

import psutil  # noqa: F401
import send2trash  # noqa: F401

_GONE = {
    os: "O_PATH O_TMPFILE O_DIRECT O_NOATIME pidfd_open P_PIDFD eventfd memfd_create unshare setns getxattr setxattr "
    "listxattr removexattr sched_getaffinity sched_setaffinity pipe2 splice copy_file_range fdatasync posix_fadvise "
    "posix_fallocate getrandom waitid getresuid setresuid",
    socket: "SO_PEERCRED SO_PASSCRED TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK TCP_QUICKACK SOCK_CLOEXEC SOCK_NONBLOCK",
    select: "epoll",
    fcntl: "F_SETPIPE_SZ F_GETPIPE_SZ F_OFD_SETLK FICLONE",
    resource: "prlimit",
}
_NOT_IN_LIBC = (
    "inotify_init1 inotify_add_watch statx syncfs sync_file_range mallopt malloc_trim memfd_create unshare setns "
    "umount2 renameat2 prctl"
)
_FICLONE, _MAX_SOCKET_PATH, _MAX_OPEN_FILES = 0x40049409, 103, 10240


def _is_psutils():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("psutil"):
        frame = frame.f_back
    return frame is not None


def _refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.chmod") and isinstance(arguments[0], str | os.PathLike):
        if f"{os.fspath(arguments[0])}/".startswith(("/proc/", "/sys/")) and not _is_psutils():
            raise FileNotFoundError(errno.ENOENT, "macOS has no such folder", arguments[0])
    elif event == "ctypes.dlsym" and arguments[1] in (*_NOT_IN_LIBC.split(), "syscall"):
        raise AttributeError(arguments[1])
    elif event == "ctypes.dlopen" and "seccomp" in str(arguments[0]):
        raise OSError("macOS has no such library")
    elif event in ("socket.bind", "socket.connect") and isinstance(path := arguments[1], str | bytes):
        if len(path) > _MAX_SOCKET_PATH or path[:1] in ("\0", b"\0"):
            raise OSError("AF_UNIX path too long, or abstract")
    elif event == "fcntl.ioctl" and arguments[1] == _FICLONE:
        raise RuntimeError("on macOS that number means something else")
    elif event == "resource.setrlimit" and arguments[0] == resource.RLIMIT_NOFILE and arguments[1][0] > _MAX_OPEN_FILES:
        raise ValueError("current limit exceeds maximum limit")


def _gethostuuid(uuid, patience):
    uuid.raw = b"one and only Mac"
    return 0


def _chmod(path, mode, *, dir_fd=None, follow_symlinks=True, real=os.chmod):
    """Imitate macOS's `chmod`, which need not follow a symlink."""
    if follow_symlinks or not os.path.stat.S_ISLNK(os.lstat(path, dir_fd=dir_fd).st_mode):
        real(path, mode, dir_fd=dir_fd)


sysconfig.get_config_vars()
for _module, _names in _GONE.items():
    for _name in _names.split():
        vars(_module).pop(_name, None)
selectors.DefaultSelector = selectors.PollSelector
shutil._copyxattr = lambda *_, **__: None
ctypes.CDLL.gethostuuid = staticmethod(_gethostuuid)
os.chmod = _chmod
socket.gethostname = lambda: f"on-network-{os.getpid()}.local"
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
sys.platform = "darwin"
sys.addaudithook(_refuse)
with open(os.path.join(os.path.dirname(__file__), "seen"), "a") as _seen:
    print(os.getpid(), *(word[:60].replace("\n", " ") for word in sys.orig_argv[1:]), file=_seen)
