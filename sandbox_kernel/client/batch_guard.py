"""The symlink guard for programs that run a notebook and then write beside it: nbclient, and those built on it.

Unlike Jupyter's server, these programs have no root folder. So the guard covers each path that leads through a folder
that a guest could ever write.
"""

import contextlib
import sys
import threading

from ..api.paths import RuntimePaths
from ..hostfs.symlink_guard import SymlinkGuard, absolute_path
from ..hostfs.symlinks import GuestSymlinkError, ResolvedPath
from ..store.write_history import GuardStore, GuardWriteHistory, GuestWriteHistory


def guard_this_process() -> None:
    """Install the guard, or update its folders. Call this again whenever a guest has been given another folder.

    If no guest has ever had a folder, nothing is installed.
    """
    write_history = GuardWriteHistory(GuardStore(RuntimePaths.locate()))
    folders = write_history.folders()
    if folders and SymlinkGuard.installed is None:
        _BatchGuard(write_history).install()
    guard = SymlinkGuard.installed
    if isinstance(guard, _BatchGuard):  # otherwise this is Jupyter's server, which has its own guard
        guard.marks = write_history
        guard.folders = folders


def refuse_symlinked_notebooks() -> None:
    """Raise GuestSymlinkError if this program's command line names a notebook through a guest's symlink.

    nbclient and nbconvert read the notebook before they load any code of ours. Call this before the kernel starts,
    or the cells of a notebook from outside the workspace would be sent to the guest.
    """
    write_history = GuardWriteHistory(GuardStore(RuntimePaths.locate()))
    for argument in sys.argv[1:]:
        with contextlib.suppress(OSError, ValueError):  # most arguments are not paths
            ResolvedPath(absolute_path(f"{argument.removesuffix('.ipynb')}.ipynb"), write_history).close()


class _BatchGuard(SymlinkGuard):
    def __init__(self, write_history: GuestWriteHistory) -> None:
        super().__init__(write_history)
        self.folders: set[str] = set()
        self._thread = threading.local()

    def covers(self, path: str) -> bool:
        # Resolving a path opens the store. That creates its folder, which calls this method again.
        if not path or getattr(self._thread, "is_resolving", False):
            return False
        self._thread.is_resolving = True
        try:
            with ResolvedPath(absolute_path(path), self.marks) as resolved:
                return not self.folders.isdisjoint(resolved.entered)
        except (GuestSymlinkError, OSError):  # a guest could make a loop for just this moment
            return True
        finally:
            self._thread.is_resolving = False
