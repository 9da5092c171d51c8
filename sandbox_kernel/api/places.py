"""Where clients and gateways find each other.

STATE/                      durable, and perhaps on NFS
RUNTIME/                    on a local disk, private to the user, with a short path
  KEY.sock                  the API of the gateway for one environment and code version
  lock                      held by whoever creates or removes such a socket
  g-ID/                     one gateway's files; it holds a lock on the folder while it lives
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
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import SandboxError, unsupported_system

# A socket's path has at most 103 bytes on macOS, and ours add up to 34 to the runtime folder's.
_MAX_RUNTIME_PATH = 69


def digest(*parts: object, length: int = 10) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]


@functools.cache
def machine_name() -> str:
    """A Mac's host name changes with the network that it is on."""
    if sys.platform == "darwin":
        import ctypes

        uuid, patience = ctypes.create_string_buffer(16), (ctypes.c_long * 2)(5, 0)
        if ctypes.CDLL(None).gethostuuid(uuid, patience) == 0:
            return uuid.raw.hex()
    return socket.gethostname()


@dataclass(frozen=True)
class Places:
    state: Path
    runtime: Path

    @classmethod
    def locate(cls) -> "Places":
        from jupyter_core.paths import jupyter_data_dir

        if refusal := unsupported_system():  # every face comes this way first
            raise refusal
        state = os.environ.get("JUPYTER_SANDBOX_HOME") or os.path.join(jupyter_data_dir(), "sandbox")
        state = os.path.realpath(os.path.expanduser(state))
        # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a terminal, cron and a Hub, and logging
        # out empties the first.
        parent = os.path.realpath(os.environ.get("JUPYTER_SANDBOX_RUNTIME_DIR") or "/tmp")
        return cls(Path(state), Path(parent, f"sandbox-kernel-{os.getuid()}", digest(state)))

    def prepare(self) -> None:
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

    def gateway_sockets(self) -> list[Path]:
        return sorted(self.runtime.glob("*.sock")) if _is_private(self.runtime.parent) else []

    def door(self, gateway: str, name: str) -> Path | None:
        """A socket in one gateway's folder, unless another user could have put it there."""
        return self.runtime / f"g-{gateway}" / name if _is_private(self.runtime.parent) else None

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        descriptor = os.open(self.runtime / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while not try_lock(descriptor):
                await asyncio.sleep(0.005)
            yield
        finally:
            os.close(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    import fcntl  # Windows lacks it, and must get as far as `locate`

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_alive(gateway_folder: Path) -> bool:
    try:
        descriptor = os.open(gateway_folder, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not try_lock(descriptor, shared=True)
    finally:
        os.close(descriptor)


def is_listening(path: Path) -> bool:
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
