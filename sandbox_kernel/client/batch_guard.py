"""The link guard for programs that run a notebook and then write beside it: nbclient and all that is built on it.

They have no root, as Jupyter's server has. So it covers each path that leads through a folder that a guest has had.
"""

import contextlib
import sys
import threading

from ..api.paths import RuntimePaths
from ..hostfs.symlink_guard import SymlinkGuard, absolute_path
from ..hostfs.symlinks import GuestSymlinkError, ResolvedPath
from ..store.write_history import GuardStore, GuardWriteHistory, GuestWriteHistory


def guard_this_process() -> None:
    """Call it again when a guest has been given another folder. Where none ever had one, it changes nothing."""
    marks = GuardWriteHistory(GuardStore(RuntimePaths.locate()))
    if (folders := marks.folders()) and SymlinkGuard.installed is None:
        _BatchGuard(marks).install()
    if isinstance(guard := SymlinkGuard.installed, _BatchGuard):  # or else this is Jupyter's server, which has its own
        guard.marks, guard.folders = marks, folders


def refuse_symlinked_notebooks() -> None:
    """Raise GuestLink if this program's command line names a notebook through a guest's link.

    nbclient and nbconvert read the notebook before they load any code of ours. Call this before the kernel starts,
    or the cells of a notebook from outside the workspace would be sent to the guest.
    """
    marks = GuardWriteHistory(GuardStore(RuntimePaths.locate()))
    for argument in sys.argv[1:]:
        with contextlib.suppress(OSError, ValueError):  # most arguments are not paths
            ResolvedPath(absolute_path(f"{argument.removesuffix('.ipynb')}.ipynb"), marks).close()


class _BatchGuard(SymlinkGuard):
    def __init__(self, marks: GuestWriteHistory) -> None:
        super().__init__(marks)
        self.folders: set[str] = set()
        self._thread = threading.local()

    def covers(self, path: str) -> bool:
        # The store that a walk asks makes its folder, which comes back here.
        if not path or getattr(self._thread, "is_walking", False):
            return False
        self._thread.is_walking = True
        try:
            with ResolvedPath(absolute_path(path), self.marks) as walk:
                return not self.folders.isdisjoint(walk.entered)
        except (GuestSymlinkError, OSError):  # a guest could make a loop for just this moment
            return True
        finally:
            self._thread.is_walking = False
