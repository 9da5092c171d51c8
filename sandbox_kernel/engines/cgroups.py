"""Limits that the kernel enforces, for a box that is a plain process tree."""

import contextlib
import time
from pathlib import Path

from .base import Limits

_PERIOD = 100_000
_NOTE = "cgroup-"


class Cgroups:
    """One box's control groups, made below the gateway's own so that the user's own limits still hold.

    Whatever this user may not create is left out of `enforced`.
    """

    def __init__(self, name: str, notes: Path, root: Path = Path("/")) -> None:
        self._name = name
        self._note = notes / f"{_NOTE}{name}"
        self._root = root
        self._folders: dict[str, Path] = {}
        self._kills = 0

    @property
    def enforced(self) -> frozenset[str]:
        return frozenset(self._folders)

    def confine(self, pid: int, limits: Limits) -> None:
        """Blocks. The process must not have started any other yet."""
        settings = {
            "memory": ("memory", {"memory.limit_in_bytes": limits.memory}),
            "processes": ("pids", {"pids.max": limits.processes}),
            "cpus": ("cpu", {"cpu.cfs_period_us": _PERIOD, "cpu.cfs_quota_us": int(limits.cpus * _PERIOD)}),
        }
        own = self._own_groups()
        for limit, (controller, files) in settings.items():
            if controller not in own:
                continue
            folder = self._root / "sys/fs/cgroup" / controller / own[controller].lstrip("/") / self._name
            with contextlib.suppress(OSError):
                with self._note.open("a") as note:
                    note.write(f"{folder}\n")
                folder.mkdir(exist_ok=True)
                for name, value in files.items():
                    (folder / name).write_text(str(value))
                if (with_swap := folder / "memory.memsw.limit_in_bytes").exists():
                    with_swap.write_text(str(limits.memory))
                (folder / "cgroup.procs").write_text(str(pid))
                self._folders[limit] = folder

    def memory_kills(self) -> int:
        with contextlib.suppress(OSError, KeyError):
            lines = (self._folders["memory"] / "memory.oom_control").read_text().splitlines()
            self._kills = int(dict(line.split() for line in lines)["oom_kill"])
        return self._kills

    def remove(self) -> None:
        """Blocks until the last process has left."""
        self.memory_kills()
        _remove_noted(self._note)

    def _own_groups(self) -> dict[str, str]:
        lines = (self._root / "proc/self/cgroup").read_text().splitlines()
        rows = (line.split(":", 2) for line in lines)
        return {controller: path for _, controllers, path in rows for controller in controllers.split(",")}


def sweep(notes: Path) -> None:
    for note in notes.glob(f"{_NOTE}*"):
        _remove_noted(note)


def _remove_noted(note: Path) -> None:
    deadline = time.monotonic() + 5
    with contextlib.suppress(FileNotFoundError):
        for folder in map(Path, note.read_text().splitlines()):
            while folder.exists() and time.monotonic() < deadline:
                try:
                    folder.rmdir()
                except OSError:
                    time.sleep(0.005)
        note.unlink()
