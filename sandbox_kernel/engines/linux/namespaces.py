"""Access to a running box from the host. This needs root, or a box in a user namespace that we own."""

import contextlib
import json
import logging
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...policy.folders import outermost
from ..base import Mask, Mount, Overmount, Usage
from . import syscalls, uid_mapping

log = logging.getLogger(__name__)

_HELPER_TIMEOUT = 10
# Read at import, so that an upgrade cannot give a running gateway the script of another version.
_HELPER = Path(__file__).with_name("namespace_helper.py").read_text()


class BoxNamespaces:
    """A box's processes, mounts and network, reached through its first process. Its methods block.

    If that process cannot be reached, they find nothing and do nothing.
    """

    def __init__(self, first_pid: int) -> None:
        # Unlike a pid, this descriptor can never refer to another process.
        self._process = -1
        with contextlib.suppress(OSError):
            self._process = os.open(f"/proc/{first_pid}", os.O_RDONLY | os.O_DIRECTORY)

    def is_in_group(self, name: str) -> bool:
        return any(name in path for _, path in self.groups())

    def groups(self) -> list[list[str]]:
        """Return the controllers and the path of each cgroup that the first process is in."""
        return [line.split(":", 2)[1:] for line in self._read("cgroup").splitlines()]

    def usage(self) -> Usage | None:
        """Add up the usage of the box's processes. This misses the CPU time of one that was never waited for."""
        ticks = pages = threads = 0
        for pid in self._pids():
            # proc_pid_stat(5), from the third field on. The process name before that may contain any character.
            fields = self._read(f"root/proc/{pid}/stat").rpartition(")")[2].split()
            sizes = self._read(f"root/proc/{pid}/statm").split()
            if fields and sizes:
                ticks += sum(map(int, fields[11:15]))
                threads += int(fields[17])
                pages += int(sizes[1]) - int(sizes[2])  # resident, less shared
        if not threads:
            return None
        return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), threads)

    def overmount(self, overmounts: Sequence[Overmount]) -> bool:
        """Add mounts over replaced files, as `Box.overmount` describes."""
        plan = json.dumps([(item.target, item.inode, item.how, item.source) for item in overmounts])
        return self._run_helper("mnt", "overmount", plan)

    def start_hot_mount_helper(self, stream: int) -> subprocess.Popen[bytes] | None:
        """Start the helper for `HotMounter`, with this socket as its stdin. Return None on failure."""
        with contextlib.suppress(OSError), open(self._open("ns/mnt")) as namespace:
            command = _helper_command(namespace.fileno(), "hot-mount")
            passed = [namespace.fileno()]
            return subprocess.Popen(command, stdin=stream, stderr=subprocess.DEVNULL, pass_fds=passed, env={})
        return None

    def open_low_ports(self) -> bool:
        return self._run_helper("net", "low-ports")

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        """Return the space that deleted but still open files take on these devices."""
        sizes = {}
        for pid in self._pids():
            for name in self._list(f"root/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    info = os.stat(f"root/proc/{pid}/fd/{name}", dir_fd=self._process)
                    if not info.st_nlink and info.st_dev in devices:
                        sizes[info.st_dev, info.st_ino] = info.st_blocks * 512
        return sum(sizes.values())

    def written_bytes(self) -> int | None:
        """Return an upper bound of what the processes and their reaped children have written, or None if unknown."""
        counts = []
        for pid in self._pids():
            try:
                with open(self._open(f"root/proc/{pid}/io")) as lines:
                    counted = dict(line.split(": ") for line in lines)
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError:
                return None
            # wchar misses writes through mmap, and write_bytes misses writes to a tmpfs.
            counts.append(max(int(counted["wchar"]), int(counted["write_bytes"])))
        return sum(counts) if counts else None

    def kill(self, timeout: float) -> bool:
        """Kill the box. Return True if all its processes have gone within the timeout.

        Watching the first process is enough: it cannot be reaped before the others in its pid namespace.
        """
        try:
            syscalls.send_signal(self._process, signal.SIGKILL)
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                time.sleep(0.001)
                syscalls.send_signal(self._process, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def __del__(self) -> None:
        if self._process >= 0:
            os.close(self._process)

    def _run_helper(self, kind: str, *arguments: str) -> bool:
        try:
            with open(self._open(f"ns/{kind}")) as namespace:
                command = _helper_command(namespace.fileno(), *arguments)
                result = subprocess.run(
                    command, pass_fds=[namespace.fileno()], env={}, capture_output=True, timeout=_HELPER_TIMEOUT
                )
        except (OSError, subprocess.TimeoutExpired) as error:
            log.debug("The helper could not do %s: %s", arguments[0], type(error).__name__)
            return False
        if result.returncode:
            log.debug("The helper could not do %s: %r", arguments[0], result.stderr)
        return result.returncode == 0

    def _pids(self) -> list[str]:
        return [name for name in self._list("root/proc") if name.isdigit()]

    def _open(self, path: str) -> int:
        return os.open(path, os.O_RDONLY, dir_fd=self._process)

    def _read(self, path: str) -> str:
        try:
            with open(self._open(path), errors="surrogateescape") as file:
                return file.read()
        except OSError:
            return ""

    def _list(self, path: str) -> list[str]:
        try:
            folder = self._open(path)
            try:
                return os.listdir(folder)
            finally:
                os.close(folder)
        except OSError:
            return []


def _helper_command(namespace: int, *arguments: str) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", _HELPER, str(namespace), *arguments]


class HotMounter:
    """Adds mounts to a running box, once. Its methods block.

    The helper process starts ahead of its use, because starting Python takes longer than the mounting.
    """

    def __init__(self, namespaces: BoxNamespaces) -> None:
        self._socket, helper_end = socket.socketpair()
        self._socket.settimeout(_HELPER_TIMEOUT)
        with helper_end:
            self._process = namespaces.start_hot_mount_helper(helper_end.fileno())

    def is_ready(self) -> bool:
        """Wait for the helper to start. Return False if this host does not allow hot mounts."""
        with contextlib.suppress(OSError):
            return self._socket.recv(16) == b"ready"
        return False

    def hot_mount(self, layout: Sequence[Mount | Mask]) -> bool:
        """Add mounts and masks in order, as `Box.hot_mount` describes."""
        user_namespaces: list[int] = []
        try:
            items = [_describe_mount(item, user_namespaces) for item in layout]
            tops = set(outermost(item.target for item in layout))
            uid, gid = uid_mapping.guest_ids()
            top_items = [item for item in items if item["target"] in tops]
            request = {"items": items, "tops": top_items, "uid": uid, "gid": gid}
            data = json.dumps(request).encode()
            sent = socket.send_fds(self._socket, [data], user_namespaces)
            self._socket.sendall(data[sent:])
            self._socket.shutdown(socket.SHUT_WR)
            return self._socket.recv(16) == b"done"
        except (OSError, subprocess.SubprocessError) as error:
            log.debug("A hot mount failed: %r", error)
            return False

    def close(self) -> None:
        self._socket.close()
        if self._process:
            self._process.kill()
            # Linux takes some milliseconds to tear down the helper's namespace. A start need not wait for that.
            threading.Thread(target=self._process.wait, daemon=True).start()


def _describe_mount(item: Mount | Mask, user_namespaces: list[int]) -> dict[str, Any]:
    """Describe a mount or mask for the helper. Add the user namespace that maps its ids to `user_namespaces`."""
    if isinstance(item, Mask):
        return {"target": item.target, "is_folder": item.is_folder, "source": None}
    info = os.stat(item.source if item.descriptor is None else item.descriptor)
    if (mapping := uid_mapping.id_map_for(item, info)) is not None and mapping not in user_namespaces:
        user_namespaces.append(mapping)
    return {
        "target": item.target,
        "is_folder": stat.S_ISDIR(info.st_mode),
        "source": os.path.realpath(item.source) if item.descriptor is None else item.source,
        "inode": [info.st_dev, info.st_ino],
        "writable": item.writable,
        "id_map": None if mapping is None else user_namespaces.index(mapping),
    }
