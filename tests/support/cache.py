"""A cache in the checkout for what the tests download or build once."""

import fcntl
import shutil
import signal
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache"
_PATIENCE = 1200


def once(name, make):
    """Return the path of a cached file or folder. If it is missing or incomplete, call `make` with the path first.

    That can take minutes on a slow machine, so pytest-timeout's alarm is postponed meanwhile.
    """
    CACHE.mkdir(exist_ok=True)
    path, whole = CACHE / name, CACHE / f"{name}.whole"
    if left := signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, _PATIENCE)
    try:
        with open(CACHE / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (whole.exists() and path.exists()):
                whole.unlink(missing_ok=True)
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
                make(path)
                whole.touch()
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)
    return path
