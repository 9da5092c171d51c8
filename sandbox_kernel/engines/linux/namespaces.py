"""Reaching into a running box from the host. That takes root, or a box in a user namespace of ours."""

import contextlib
import json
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

_MOUNTER = Path(__file__).with_name("mount_helper.py").read_text()
_LOW_PORTS = Path(__file__).with_name("low_ports_helper.py").read_text()


class BoxNamespaces:
    """Its methods block. If the process cannot be reached, they find nothing and do nothing."""

    def __init__(self, first_pid: int) -> None:
        # Unlike its number, this can never come to mean another process.
        self._process = -1
        with contextlib.suppress(OSError):
            self._process = os.open(f"/proc/{first_pid}", os.O_RDONLY | os.O_DIRECTORY)

    def is_in_group(self, name: str) -> bool:
        return any(name in path for _, path in self.groups())

    def groups(self) -> list[list[str]]:
        """The controllers and the path of each control group that it is in."""
        return [line.split(":", 2)[1:] for line in self._read("cgroup").splitlines()]

    def usage(self) -> Usage | None:
        """The sum of its processes. The time of one that ended with nothing waiting for it is missed."""
        ticks = pages = threads = 0
        for pid in filter(str.isdigit, self._list("root/proc")):
            # proc_pid_stat(5), from the third field on: the name before that may hold anything.
            stat = self._read(f"root/proc/{pid}/stat").rpartition(")")[2].split()
            sizes = self._read(f"root/proc/{pid}/statm").split()
            if stat and sizes:
                ticks, threads = ticks + sum(map(int, stat[11:15])), threads + int(stat[17])
                pages += int(sizes[1]) - int(sizes[2])
        seconds, memory = ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")
        return Usage(seconds, memory, threads) if threads else None

    def overmount(self, covers: Sequence[Overmount]) -> bool:
        plan = json.dumps([(cover.target, cover.inode, cover.how, cover.source) for cover in covers])
        return self._run_helper(_MOUNTER, "mnt", "cover", plan)

    def start_attaching(self, stream: int) -> subprocess.Popen[bytes] | None:
        with contextlib.suppress(OSError), open(self._open("ns/mnt")) as namespace:
            command, passed = _helper(_MOUNTER, namespace.fileno(), "attach"), [namespace.fileno()]
            return subprocess.Popen(command, stdin=stream, stderr=subprocess.DEVNULL, pass_fds=passed, env={})
        return None

    def open_low_ports(self) -> bool:
        return self._run_helper(_LOW_PORTS, "net")

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        """In files on these devices that are deleted but still open, and so still take their space."""
        sizes = {}
        for pid in filter(str.isdigit, self._list("root/proc")):
            for name in self._list(f"root/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found = os.stat(f"root/proc/{pid}/fd/{name}", dir_fd=self._process)
                    if not found.st_nlink and found.st_dev in devices:
                        sizes[found.st_dev, found.st_ino] = found.st_blocks * 512
        return sum(sizes.values())

    def written_bytes(self) -> int | None:
        """At least all that its processes have written to files, those that have been waited for included."""
        counts = []
        for pid in filter(str.isdigit, self._list("root/proc")):
            try:
                with open(self._open(f"root/proc/{pid}/io")) as lines:
                    counted = dict(line.split(": ") for line in lines)
            except (FileNotFoundError, ProcessLookupError):
                continue
            except OSError:
                return None
            # The first misses what is written through a mapping, and the second what is written to a tmpfs.
            counts.append(max(int(counted["wchar"]), int(counted["write_bytes"])))
        return sum(counts) if counts else None

    def kill(self, patience: float) -> bool:
        """Whether all its processes have gone. The first of a namespace cannot be reaped before the rest are."""
        try:
            syscalls.send_signal(self._process, signal.SIGKILL)
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline:
                time.sleep(0.001)
                syscalls.send_signal(self._process, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def __del__(self) -> None:
        if self._process >= 0:
            os.close(self._process)

    def _run_helper(self, script: str, kind: str, *arguments: str) -> bool:
        try:
            with open(self._open(f"ns/{kind}")) as namespace:
                command = _helper(script, namespace.fileno(), *arguments)
                done = subprocess.run(command, pass_fds=[namespace.fileno()], env={}, capture_output=True, timeout=10)
        except (OSError, subprocess.TimeoutExpired):
            return False
        return done.returncode == 0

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


def _helper(script: str, namespace: int, *arguments: str) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", script, str(namespace), *arguments]


_PATIENCE = 10


class HotMounter:
    """A helper, started ahead of its one use since Python's start takes longer than the work. All of it blocks."""

    def __init__(self, inside: BoxNamespaces) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_PATIENCE)
        with theirs:
            self._process = inside.start_attaching(theirs.fileno())

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            return self._socket.recv(16) == b"ready"
        return False

    def hot_mount(self, layout: Sequence[Mount | Mask]) -> bool:
        owners: list[int] = []
        try:
            items = [_describe(item, owners) for item in layout]
            tops = set(outermost(item.target for item in layout))
            uid, gid = uid_mapping.guest_ids()
            request = {"items": items, "tops": [i for i in items if i["target"] in tops], "uid": uid, "gid": gid}
            said = json.dumps(request).encode()
            self._socket.sendall(said[socket.send_fds(self._socket, [said], owners) :])
            self._socket.shutdown(socket.SHUT_WR)
            return self._socket.recv(16) == b"done"
        except (OSError, subprocess.SubprocessError):
            return False

    def close(self) -> None:
        self._socket.close()
        if self._process:
            self._process.kill()
            # Its namespace takes the kernel some milliseconds to undo, which no start need wait for.
            threading.Thread(target=self._process.wait, daemon=True).start()


def _describe(item: Mount | Mask, owners: list[int]) -> dict[str, Any]:
    """`owners` gathers the user namespaces that translate ids."""
    if isinstance(item, Mask):
        return {"target": item.target, "is_folder": item.is_folder, "source": None}
    found = os.stat(item.source if item.descriptor is None else item.descriptor)
    if (mapping := uid_mapping.translation(item, found)) is not None and mapping not in owners:
        owners.append(mapping)
    return {
        "target": item.target,
        "is_folder": stat.S_ISDIR(found.st_mode),
        "source": os.path.realpath(item.source) if item.descriptor is None else item.source,
        "inode": [found.st_dev, found.st_ino],
        "writable": item.writable,
        "owners": None if mapping is None else owners.index(mapping),
    }
