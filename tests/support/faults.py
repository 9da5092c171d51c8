"""Killing the gateway, or filling its disk, at a chosen write. The gateway loads a copy of this as `sitecustomize`."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

_WRITING = os.O_WRONLY | os.O_RDWR
_TAKE_SPACE = ("open", "os.mkdir", "os.rename", "os.link", "os.symlink")
_FREE_SPACE = ("os.remove", "os.rmdir")


class Faults:
    def __init__(self, world):
        """Install the hook. Call this before the world's gateway starts."""
        (folder := world.root / "faults").mkdir()
        shutil.copy(__file__, folder / "sitecustomize.py")
        os.environ["PYTHONPATH"] = str(folder)
        self._order = folder / "order"

    def at(self, write, how):
        """Cause a fault at a write, counted from 1 and from now. `how` is "kill" or "full"."""
        self._order.write_text(f"{write} {how}")

    def on_removing_from(self, folder):
        """Kill the gateway just before it removes a file in a folder of that name."""
        self._order.write_text(f"{folder} remove")

    def has_struck(self):
        """Return True if the fault has happened. If it has not, cancel it."""
        struck = not self._order.exists()
        self._order.unlink(missing_ok=True)
        return struck


def _exists(path, folder):
    return os.access(path, os.F_OK, dir_fd=folder if folder >= 0 else None)


def _watch(order, home):
    counted = {}

    def hook(event, arguments):
        if event not in (*_TAKE_SPACE, *_FREE_SPACE) or (event == "open" and not arguments[2] & _WRITING):
            return
        path = str(arguments[1 if event in ("os.link", "os.symlink") else 0])
        if isinstance(arguments[0], int) or (path.startswith("/") and not path.startswith(home)):
            return
        try:
            key, (wanted, how) = order.stat().st_mtime_ns, order.read_text().split()
        except (OSError, ValueError):
            return
        if how == "remove":
            if event == "os.remove" and f"/{wanted}/" in path:
                order.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return
        is_there = event in ("open", "os.mkdir") and _exists(path, arguments[2] if event == "os.mkdir" else -1)
        if not is_there and (how == "kill" or event in _TAKE_SPACE):
            counted[key] = counted.get(key, 0) + 1
            if counted[key] == int(wanted):
                order.unlink()
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)


if __name__ == "sitecustomize" and {"sandbox_kernel.gateway", "serve"} <= set(sys.orig_argv):
    _watch(Path(__file__).with_name("order"), str(Path(__file__).parents[1] / "home"))
