"""A gateway's files in the runtime folder, which it keeps in place even though that folder is in /tmp.

`systemd-tmpfiles` leaves a folder alone while a process holds a lock on it. Other cleaners and `rm -rf` do not. So the
gateway also watches the folder, and makes again whatever has gone. A second lock, in the state folder, shows that the
gateway is alive, so that no other gateway removes its sandboxes meanwhile.
"""

import asyncio
import contextlib
import fcntl
import functools
import logging
import operator
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from ..api.paths import RuntimePaths, is_listening, try_lock
from ..engines.poller import POLLER, Watch, file_stamp
from ..errors import SandboxError
from . import logs

log = logging.getLogger(__name__)

_TOUCH_SECONDS = 60
_FULL_CHECK_SECONDS = 10
"""A change in the runtime folder or in the gateway's folder is seen at once. A deeper change waits for this check."""

Accept = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]


class RuntimeFolder:
    """Owns one gateway's folder, socket, locks and log file."""

    def __init__(self, paths: RuntimePaths, gateway: str, listener: socket.socket) -> None:
        """`listener` is the socket that the gateway was started with."""
        self.path = paths.runtime / f"g-{gateway}"
        self.log = Path(listener.getsockname()).with_suffix(".log")
        self._paths = paths
        self._gateway = gateway
        self._lock_file = paths.gateway_lock(gateway)
        self._listener = listener
        self._socket = Path(listener.getsockname())
        self._socket_inode = _inode_of(self._socket)
        self._servers: list[asyncio.Server] = []
        self._locks: dict[Path, int] = {}
        self._cleanup_records: list[dict[Path, bytes]] = [{}, {}]
        """The engines' cleanup records at the last two checks. The last check may have seen half of a removal."""

    async def claim(self) -> None:
        """Make the gateway's folder, and take the locks that show it to be alive."""
        async with self._paths.locked():
            self._take_locks()

    async def listen(self, accept: Accept) -> None:
        self._servers.append(await asyncio.start_unix_server(accept, sock=self._listener, backlog=1024))

    async def keep(self, accept: Accept, restore_sockets: Callable[[], None]) -> None:
        """Make again whatever is removed, until cancelled.

        `restore_sockets` does the same for the sandboxes' sockets.
        """
        while True:
            stamps = {path: file_stamp(path) for path in map(str, (self._paths.runtime, self.path))}
            # If the state folder has gone too, the user is removing everything.
            if self._paths.state.is_dir():
                with contextlib.suppress(OSError, SandboxError):  # the removal may still be under way
                    await self._restore(accept)
                    restore_sockets()
            watches = [Watch((file_stamp, path), functools.partial(operator.ne, seen)) for path, seen in stamps.items()]
            await POLLER.wait(watches, seconds=_FULL_CHECK_SECONDS)

    async def stop_listening(self) -> None:
        """Remove the socket, so that the next client starts another gateway."""
        with contextlib.suppress(OSError, KeyError):
            os.ftruncate(self._locks[self._lock_file], 0)
        with contextlib.suppress(FileNotFoundError):
            async with self._paths.locked():
                if _inode_of(self._socket) == self._socket_inode:
                    self._socket.unlink()
        for server in self._servers:
            server.close()

    def remove(self) -> None:
        """Remove the lock and the folder. Raise OSError if the folder still holds something for the janitor."""
        self._lock_file.unlink(missing_ok=True)
        self.path.rmdir()

    async def _restore(self, accept: Accept) -> None:
        was_removed = not self._holds(self.path)
        has_locks = not was_removed and all(map(self._holds, (self._paths.runtime, self._lock_file)))
        if not has_locks or _inode_of(self._socket) != self._socket_inode:
            log.debug("Restoring the runtime folder, since a part of it was removed")
            self._paths.prepare()
            async with self._paths.locked():
                self._take_locks()
                if was_removed:
                    self._restore_cleanup_records()
                if _inode_of(self._socket) != self._socket_inode:
                    self._bind()
                    await self.listen(accept)
        with contextlib.suppress(OSError):
            if self._lock_file.stat().st_mtime < time.time() - _TOUCH_SECONDS:
                os.utime(self._lock_file)
        if not self.log.exists():
            logs.redirect_output(self.log)
        self._cleanup_records = [self._cleanup_records[-1], await asyncio.to_thread(_read_files, self.path)]

    def _take_locks(self) -> None:
        self.path.mkdir(0o700, exist_ok=True)
        self._lock(self.path, os.O_RDONLY)
        self._lock(self._paths.runtime, os.O_RDONLY, shared=True)
        with contextlib.suppress(OSError):  # on a full disk it must still serve `prune`
            self._lock_file.parent.mkdir(0o700, exist_ok=True)
            if self._lock(self._lock_file, os.O_RDWR | os.O_CREAT):
                os.write(self._locks[self._lock_file], os.fsencode(self._socket.name))

    def _lock(self, path: Path, flags: int, shared: bool = False) -> bool:
        """Lock the file or folder that is at `path` now. Return whether a new lock was taken."""
        if self._holds(path):
            return False
        descriptor = os.open(path, flags, 0o600)
        if not shared:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # others hold it only for the moment of a test
        elif not try_lock(descriptor, shared=True):  # a cleaner is at work in it
            os.close(descriptor)
            return False
        if path in self._locks:
            os.close(self._locks[path])
        self._locks[path] = descriptor
        return True

    def _holds(self, path: Path) -> bool:
        return path in self._locks and os.fstat(self._locks[path]).st_ino == _inode_of(path)

    def _bind(self) -> None:
        if is_listening(self._socket):  # another gateway has started; clients find this one by listing the sockets
            self._socket = self._socket.with_stem(self._gateway)
        self._socket.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._socket))
        listener.listen(1024)
        self._listener = listener
        self._socket_inode = _inode_of(self._socket)

    def _restore_cleanup_records(self) -> None:
        for path, content in (self._cleanup_records[0] | self._cleanup_records[1]).items():
            path.parent.mkdir(0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError), open(path, "xb", opener=_open_private) as file:
                file.write(content)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _inode_of(path: Path) -> int | None:
    found = file_stamp(str(path))
    return found[0] if found else None


def _read_files(folder: Path) -> dict[Path, bytes]:
    """Return the content of the regular files in a folder, and in the folders that Kubernetes' client keeps there."""
    found = {}
    with contextlib.suppress(OSError):
        for path in (*folder.glob("*"), *folder.glob("kubernetes-*/*")):
            with contextlib.suppress(OSError):
                if path.is_file():
                    found[path] = path.read_bytes()
    return found
