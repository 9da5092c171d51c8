"""Keeping the server from reading or writing through a guest's link.

Jupyter's managers, their checkpoints and /files each handle paths themselves, and other packages replace
or extend all three. What they have in common is Python's own file functions. So in the server's process
those are guarded, for paths below its root alone.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from tornado import web

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.symlink_guard import SymlinkGuard
from sandbox_kernel.hostfs.symlinks import ResolvedPath
from sandbox_kernel.policy.folders import within
from sandbox_kernel.store.write_history import GuestWriteHistory
from sandbox_kernel.text import printable

_NOT_FILES = ("/dev", "/proc", "/sys")


def keep_language_servers_out_of_workspaces(marks: GuestWriteHistory) -> None:
    """jupyter-lsp runs the servers that it finds in the node_modules of the folder that Jupyter started in."""
    try:
        from jupyter_lsp.types import LanguageServerManagerAPI as Manager
    except ImportError:
        return
    find = Manager.find_node_module

    def find_elsewhere(manager: Any, *names: str) -> Any:
        found = find(manager, *names)
        return None if found and _may_be_a_guests(str(found), marks) else found

    Manager.find_node_module = find_elsewhere


def _may_be_a_guests(file: str, marks: GuestWriteHistory) -> bool:
    try:
        assumed = [visit for visits in marks.windows_around(file).values() for visit in visits if visit.assumed_because]
        is_exposed = marks.folder_holding(file) or any(visit.covers(os.stat(file).st_ctime) for visit in assumed)
        return bool(is_exposed and not marks.protected_holding(file))
    except (SandboxError, OSError):
        return True


class ServerGuard(SymlinkGuard):
    _roots: frozenset[str] = frozenset()

    def add(self, contents_manager: Any, root: str) -> None:
        self._roots |= {root, os.path.realpath(root)}
        # With no records, the links that lead to the root must still be followed, or no file could be saved.
        self.marks.never_shared |= {os.path.dirname(path) for path in self._roots}
        if hasattr(contents_manager, "_get_os_path"):
            contents_manager._get_os_path = self._checking_folders(contents_manager._get_os_path)

    def covers(self, path: str) -> bool:
        return any(within(path, root) for root in self._roots) and not any(within(path, top) for top in _NOT_FILES)

    def refusal(self, error: SandboxError) -> Exception:
        return web.HTTPError(403, printable(f"{error.message} {error.hint}"))

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        return {**super().wrappers(), "readlink": self.readlink}

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777) -> int:
        if flags & os.O_TRUNC:
            self._clear_scratch_name(path)
        return super().os_open(original, path, flags, mode)

    def readlink(self, original: Any, path: Any) -> Any:
        """Jupyter reads a link itself before it saves, and then writes to the path that it found.

        One that must not be followed reads as leading to itself, so it is refused then, and can still be deleted.
        """
        with self.resolve(path, follow=False) as link:
            target, makers = link.read_symlink()
        if makers:
            target = link.path
            with contextlib.suppress(web.HTTPError, OSError), self.resolve(path) as destination:
                target = destination.path
        return os.fsencode(target) if isinstance(path, bytes) else target

    def check_move(self, old: ResolvedPath, new: ResolvedPath) -> None:
        if not any(f"/{name}" in new.path for name in ("Trash/files/", ".Trash")):
            super().check_move(old, new)

    def _checking_folders(self, get_os_path: Callable[..., str]) -> Callable[..., str]:
        """So that not even the names and sizes of what lies behind a guest's link are shown."""

        def checked(*arguments: Any, **options: Any) -> str:
            path = get_os_path(*arguments, **options)
            with contextlib.suppress(OSError), self.resolve(os.path.dirname(path)):
                pass
            return path

        return checked

    def _clear_scratch_name(self, path: Any) -> None:
        """A link in the place of a backup or a checkpoint is hidden from the user, and would block every save."""
        folder, name = os.path.split(os.fsdecode(path))
        if name.startswith(".~") or folder.endswith("/.ipynb_checkpoints"):
            with self.resolve(path, follow=False) as walk, contextlib.suppress(OSError):
                if walk.read_symlink()[1]:
                    os.unlink(walk.name, dir_fd=walk.descriptor)
