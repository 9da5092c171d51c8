"""Keeping the server from reading or writing through a guest's symlink.

Jupyter's managers, their checkpoints and /files each handle paths themselves, and other packages replace or extend all
three. But they all use Python's file functions. So those functions are guarded in the server's process, for paths below
its root only.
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


def keep_language_servers_out_of_workspaces(write_history: GuestWriteHistory) -> None:
    """Keep jupyter-lsp from running a language server that a guest may have written.

    jupyter-lsp looks for servers in the node_modules of the folder that Jupyter started in.
    """
    try:
        from jupyter_lsp.types import LanguageServerManagerAPI as Manager
    except ImportError:
        return
    find = Manager.find_node_module

    def find_elsewhere(manager: Any, *names: str) -> Any:
        found = find(manager, *names)
        return None if found and _may_be_guest_written(str(found), write_history) else found

    Manager.find_node_module = find_elsewhere


def _may_be_guest_written(file: str, write_history: GuestWriteHistory) -> bool:
    try:
        windows = [window for group in write_history.windows_around(file).values() for window in group]
        is_exposed = write_history.folder_holding(file) or any(
            window.assumed_because and window.covers(os.stat(file).st_ctime) for window in windows
        )
        return bool(is_exposed and not write_history.protected_holding(file))
    except (SandboxError, OSError):
        return True


class ServerGuard(SymlinkGuard):
    """The symlink guard for a Jupyter server. It refuses with HTTP 403."""

    _roots: frozenset[str] = frozenset()

    def add(self, contents_manager: Any, root: str) -> None:
        """Guard the paths below a contents manager's root."""
        self._roots |= {root, os.path.realpath(root)}
        # Even if the store cannot be read, symlinks on the way to the root must be followed, or no file could be saved.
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
        """Read a symlink. Jupyter does that before it saves, and then writes to the path that it found.

        A symlink that must not be followed reads as pointing to itself. So the write is refused, and the symlink can
        still be deleted.
        """
        with self.resolve(path, follow=False) as symlink:
            target, suspect_workspaces = symlink.read_symlink()
        if suspect_workspaces:
            target = symlink.path
            with contextlib.suppress(web.HTTPError, OSError), self.resolve(path) as destination:
                target = destination.path
        return os.fsencode(target) if isinstance(path, bytes) else target

    def check_move(self, old: ResolvedPath, new: ResolvedPath) -> None:
        if not any(f"/{name}" in new.path for name in ("Trash/files/", ".Trash")):
            super().check_move(old, new)

    def _checking_folders(self, get_os_path: Callable[..., str]) -> Callable[..., str]:
        """Wrap `_get_os_path`, so that not even the names and sizes behind a guest's symlink are shown."""

        def checked(*arguments: Any, **options: Any) -> str:
            path = get_os_path(*arguments, **options)
            with contextlib.suppress(OSError), self.resolve(os.path.dirname(path)):
                pass
            return path

        return checked

    def _clear_scratch_name(self, path: Any) -> None:
        """Remove a guest's symlink that has the name of a backup or a checkpoint.

        The user cannot see it, and it would block every save.
        """
        folder, name = os.path.split(os.fsdecode(path))
        if name.startswith(".~") or folder.endswith("/.ipynb_checkpoints"):
            with self.resolve(path, follow=False) as resolved, contextlib.suppress(OSError):
                if resolved.read_symlink()[1]:
                    os.unlink(resolved.name, dir_fd=resolved.descriptor)
