"""Reaching into a running box from the host. That takes root, or a box in a user namespace of ours."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .base import Cover

_COVER = Path(__file__).with_name("cover.py").read_text()
_LOW_PORTS = Path(__file__).with_name("low_ports.py").read_text()


class Inside:
    """Its methods block. If the process cannot be reached, they find nothing and do nothing."""

    def __init__(self, first_pid: int) -> None:
        # Unlike its number, this can never come to mean another process.
        self._process = -1
        with contextlib.suppress(OSError):
            self._process = os.open(f"/proc/{first_pid}", os.O_RDONLY | os.O_DIRECTORY)

    def is_in_group(self, name: str) -> bool:
        try:
            with open(self._open("cgroup")) as groups:
                return name in groups.read()
        except OSError:
            return False

    def cover(self, covers: Sequence[Cover]) -> bool:
        plan = json.dumps([(cover.target, cover.inode, cover.how) for cover in covers])
        return self._run_helper(_COVER, "mnt", plan)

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

    def __del__(self) -> None:
        if self._process >= 0:
            os.close(self._process)

    def _run_helper(self, script: str, kind: str, *arguments: str) -> bool:
        try:
            with open(self._open(f"ns/{kind}")) as namespace:
                command = [sys.executable, "-I", "-S", "-c", script, str(namespace.fileno()), *arguments]
                done = subprocess.run(command, pass_fds=[namespace.fileno()], env={}, capture_output=True, timeout=10)
        except (OSError, subprocess.TimeoutExpired):
            return False
        return done.returncode == 0

    def _open(self, path: str) -> int:
        return os.open(path, os.O_RDONLY, dir_fd=self._process)

    def _list(self, path: str) -> list[str]:
        try:
            folder = self._open(path)
            try:
                return os.listdir(folder)
            finally:
                os.close(folder)
        except OSError:
            return []
