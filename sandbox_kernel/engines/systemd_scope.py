"""A control group from systemd, which owns the v2 tree wherever it runs."""

import contextlib
import os
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from .base import Limits

_PATIENCE = 3.0
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")


class Scope:
    """A transient unit. It ends by itself once the box and the gateway have both let go, so it needs no sweeping."""

    def __init__(self, name: str, busctl: list[str]) -> None:
        self.unit = f"{name}.scope"
        self._busctl = busctl
        self._keeper: subprocess.Popen[bytes] | None = None

    @classmethod
    def offered(cls, name: str, root: Path) -> "Scope | None":
        """None if this user has no manager to ask."""
        if not (root / "run/systemd/system").is_dir():
            return None
        uid = os.geteuid()
        bus = root / ("run/dbus/system_bus_socket" if uid == 0 else f"run/user/{uid}/bus")
        program = shutil.which("busctl", path=f"{root / 'usr/bin'}:{root / 'bin'}")
        if program is None or not _shares_our_pids(bus):
            return None
        return cls(name, [program, f"--address=unix:path={bus}"])

    def start(self, pid: int, limits: Limits, is_inside: Callable[[int], bool]) -> bool:
        """Blocks for a few seconds at most. Whether the process is now in the scope."""
        deadline = time.monotonic() + _PATIENCE
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            # systemd removes an empty group at once, and with it the count that says why the box died.
            # This process keeps it until `release`, or until the gateway's end closes the pipe.
            self._keeper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={})
            pids = [pid, self._keeper.pid]
            request = [self.unit, "fail", *_properties(pids, limits), "0"]
            self._call(deadline, "StartTransientUnit", "ssa(sv)a(sa(sv))", *request)
            # The reply only says that a job is queued. If that fails the unit is forgotten, and GetUnit fails.
            while time.monotonic() < deadline:
                for _ in range(50):
                    if all(map(is_inside, pids)):
                        return True
                    time.sleep(0.002)
                self._call(deadline, "GetUnit", "s", self.unit)
        self.release()
        return False

    def release(self) -> None:
        if self._keeper:
            with self._keeper as keeper:
                keeper.kill()

    def _call(self, deadline: float, *words: str) -> None:
        command = [*self._busctl, "call", *_MANAGER, *words]
        timeout = deadline - time.monotonic()
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=timeout, check=True)


def _properties(pids: list[int], limits: Limits) -> list[str]:
    """An array in busctl's notation: its length, then each name with its type and value."""
    rows = [
        ("PIDs", "au", len(pids), *pids),
        ("MemoryMax", "t", limits.memory),
        ("MemorySwapMax", "t", 0),
        ("TasksMax", "t", limits.processes),
        ("CPUQuotaPerSecUSec", "t", int(limits.cpus * 1_000_000)),
        # Otherwise one process's OOM kill stops the whole scope. This implies OOMPolicy=continue,
        # which systemd before 253 may refuse by name.
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        # The first process of a pid namespace can ignore any other signal, and so hold up a shutdown.
        ("KillSignal", "i", 9),
    ]
    return [str(len(rows)), *(str(word) for row in rows for word in row)]


def _shares_our_pids(bus: Path) -> bool:
    """A container may be lent its host's bus, and to that manager our pids would name other processes."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(str(bus))
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    except OSError:
        return False
    return bool(struct.unpack("3i", credentials)[0])
