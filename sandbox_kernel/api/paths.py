"""Where clients and gateways find each other.

STATE/                      durable, and perhaps on NFS
  gateways/SITE-ID          locked while its gateway lives; it holds the path of the gateway's socket, and is
                            touched each minute
RUNTIME/                    on a local disk, private to the user, with a short path
  KEY.sock                  the API of the gateway for one environment and code version
  lock                      held by whoever creates or removes such a socket
  g-ID/                     one gateway's files; the folder is locked while that gateway lives
  k-ID -> g-ID/SANDBOX/     a kernel's sockets, under a name that outlasts the gateway
"""

import asyncio
import contextlib
import functools
import hashlib
import os
import socket
import stat
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import SandboxError, unsupported_system

# A socket's path has at most 103 bytes on macOS, and ours add up to 34 to the runtime folder's.
_MAX_RUNTIME_PATH = 69
_ABANDONED_SECONDS = 600


def digest(*parts: object, length: int = 10) -> str:
    """Return a short hash of some values. Stored file names use it, so its result must not change."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]


@functools.cache
def machine_name() -> str:
    """Return a lasting name for this machine. On a Mac that is its UUID, since the host name follows the network."""
    if sys.platform == "darwin":
        import ctypes

        uuid = ctypes.create_string_buffer(16)
        timeout = (ctypes.c_long * 2)(5, 0)
        if ctypes.CDLL(None).gethostuuid(uuid, timeout) == 0:
            return uuid.raw.hex()
    return socket.gethostname()


@dataclass(frozen=True)
class RuntimePaths:
    """The state folder and the runtime folder of one user's gateways."""

    state: Path
    runtime: Path

    @classmethod
    def locate(cls) -> "RuntimePaths":
        """Work out both folders from this process's environment. Nothing is created."""
        from jupyter_core.paths import jupyter_data_dir

        if refusal := unsupported_system():  # every face calls this first
            raise refusal
        state = os.environ.get("JUPYTER_SANDBOX_HOME") or os.path.join(jupyter_data_dir(), "sandbox")
        state = os.path.realpath(os.path.expanduser(state))
        # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a terminal, cron and a Hub, and logging
        # out empties the first.
        parent = os.path.realpath(os.environ.get("JUPYTER_SANDBOX_RUNTIME_DIR") or "/tmp")
        return cls(Path(state), Path(parent, f"sandbox-kernel-{os.getuid()}", digest(state)))

    def prepare(self) -> None:
        """Create both folders, and check that the runtime folder is private to this user."""
        move_runtime = "Set JUPYTER_SANDBOX_RUNTIME_DIR to a short path of yours on a local disk."
        if len(bytes(self.runtime)) > _MAX_RUNTIME_PATH:
            raise SandboxError("bad_folder", f"{self.runtime} is too long a path for sockets.", move_runtime)
        for folder, hint in (
            (self.state, "Set JUPYTER_SANDBOX_HOME to a folder that you can write."),
            (self.runtime.parent, move_runtime),
            (self.runtime, move_runtime),
        ):
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise SandboxError("bad_folder", f"Cannot create {folder}: {error.strerror}.", hint) from None
            if folder != self.state and not _is_private(folder):
                raise SandboxError("bad_folder", f"{folder} is not a folder private to you.", move_runtime)

    @property
    def site(self) -> str:
        """A name for this machine and runtime folder. A gateway's locks are sure to be visible only on its own site."""
        return f"{machine_name()}:{self.runtime}"

    def gateway_lock(self, gateway: str) -> Path:
        return self.state / "gateways" / f"{digest(self.site)}-{gateway}"

    def gateway_locks(self) -> list[Path]:
        """Return the lock files of this site's gateways, living or dead."""
        pattern = self.gateway_lock("*")
        return list(pattern.parent.glob(pattern.name))

    def abandoned_locks(self) -> list[Path]:
        """Return the lock files of dead gateways on other sites, such as a container that has been replaced.

        Some file servers do not show one machine's locks to another, so the file must also be old.
        """
        own = self.gateway_locks()
        found = []
        for lock in self.state.glob("gateways/*"):
            with contextlib.suppress(OSError):
                if lock not in own and lock.stat().st_mtime < time.time() - _ABANDONED_SECONDS and not is_locked(lock):
                    found.append(lock)
        return found

    def is_alive(self, gateway: str) -> bool:
        """Return True if a gateway on this site holds either of its two locks.

        One is enough, because the runtime folder may have been removed, or the state folder's disk may be full.
        """
        return is_locked(self.runtime / f"g-{gateway}") or is_locked(self.gateway_lock(gateway))

    def gateway_sockets(self) -> list[Path]:
        """List the gateways' API sockets, or none if another user could have put them there."""
        return sorted(self.runtime.glob("*.sock")) if _is_private(self.runtime.parent) else []

    def socket_in_gateway(self, gateway: str, name: str) -> Path | None:
        """Return the path of a socket in one gateway's folder, or None if another user could have put it there."""
        return self.runtime / f"g-{gateway}" / name if _is_private(self.runtime.parent) else None

    @contextlib.asynccontextmanager
    async def locked(self, name: str = "lock") -> AsyncIterator[None]:
        """Hold a lock that all processes share. The default one guards creating and removing the API sockets."""
        descriptor = os.open(self.runtime / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while not try_lock(descriptor):
                await asyncio.sleep(0.005)
            yield
        finally:
            os.close(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Lock an open file without waiting. Return False if another holder prevents that."""
    import fcntl  # Windows lacks it, and must get as far as `locate`

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    """Return whether a process holds an exclusive lock on the file or folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not try_lock(descriptor, shared=True)
    finally:
        os.close(descriptor)


def is_listening(path: Path) -> bool:
    """Return True if a process listens on this unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:  # its queue is full
            return True
        except OSError:
            return False
    return True


def _is_private(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
