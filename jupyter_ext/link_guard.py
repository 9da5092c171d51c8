"""Keeping the server from reading or writing through a guest's link.

Jupyter's managers, their checkpoints and /files each handle paths themselves, and other packages replace
or extend all three. What they have in common is Python's own file functions. So in the server's process
those are wrapped, for paths below its root alone: each call walks its path by descriptor, and then acts
relative to the folder that it holds open. That leaves no moment between the check and the use.
"""

import builtins
import contextlib
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

from tornado import web

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.links import Walk, read_link
from sandbox_kernel.hostfs.marks import Marks
from sandbox_kernel.policy.folders import within
from sandbox_kernel.text import printable

_NOT_FILES = ("/dev", "/proc", "/sys")
_LOOK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_open, _os_open, _listdir, _unlink = io.open, os.open, os.listdir, os.unlink


def install(marks: Marks) -> "Guard":
    guard = Guard(marks)
    wrappers: dict[str, Callable[..., Any]] = {
        "open": guard.os_open,
        "readlink": guard.readlink,
        "scandir": guard.scandir,
        **dict.fromkeys(("rename", "replace"), guard.rename),
        **dict.fromkeys(("mkdir", "rmdir", "remove", "unlink"), guard.on_entry),
        **dict.fromkeys(("listdir", "chmod", "utime", "setxattr", "getxattr"), guard.on_file),
    }
    for name, wrapper in wrappers.items():
        if hasattr(os, name):
            _wrap_in_os(name, guard, wrapper)
    builtins.open = io.open = guard.open
    return guard


def keep_language_servers_out_of_workspaces(marks: Marks) -> None:
    """jupyter-lsp runs the servers that it finds in the node_modules of the folder that Jupyter started in."""
    try:
        from jupyter_lsp.types import LanguageServerManagerAPI as Manager
    except ImportError:
        return
    find = Manager.find_node_module

    def find_elsewhere(manager: Any, *names: str) -> Any:
        found = find(manager, *names)
        is_a_guests = found and marks.folder_holding(str(found)) and not marks.protected_holding(str(found))
        return None if is_a_guests else found

    Manager.find_node_module = find_elsewhere


def _wrap_in_os(name: str, guard: "Guard", wrapper: Callable[..., Any]) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        paths = arguments[: 2 if name in ("rename", "replace") else 1]
        by_descriptor = any(value is not None for key, value in options.items() if key.endswith("dir_fd"))
        if by_descriptor or not any(map(guard.covers, paths)):
            return original(*arguments, **options)
        return wrapper(original, *arguments, **{k: v for k, v in options.items() if not k.endswith("dir_fd")})

    for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in group:
            group.add(wrapped)
    setattr(os, name, wrapped)


class Guard:
    def __init__(self, marks: Marks) -> None:
        self._roots: frozenset[str] = frozenset()
        self._marks = marks

    def add(self, contents_manager: Any, root: str) -> None:
        self._roots |= {root, os.path.realpath(root)}
        if hasattr(contents_manager, "_get_os_path"):
            contents_manager._get_os_path = self._checking_folders(contents_manager._get_os_path)

    def covers(self, path: object) -> bool:
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        text = os.fsdecode(path)
        return any(within(text, root) for root in self._roots) and not any(within(text, top) for top in _NOT_FILES)

    def open(self, file: Any, *arguments: Any, **options: Any) -> Any:
        if self.covers(file) and len(arguments) < 7 and not options.get("opener"):
            options["opener"] = lambda path, flags: self.os_open(_os_open, path, flags, 0o666)
        return _open(file, *arguments, **options)

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777) -> int:
        if flags & os.O_TRUNC:
            self._clear_scratch_name(path)
        with self._walk(path, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL)) as walk:
            descriptor = _os_open(walk.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=walk.descriptor)
            try:
                if stat.S_ISFIFO(os.fstat(descriptor).st_mode) and walk.workspaces():
                    raise SandboxError("forbidden", f"{walk.path} is a pipe, which would stall Jupyter.", "Delete it.")
                with contextlib.suppress(OSError):  # one opened as a mere path has no such mode
                    os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
            except BaseException:
                os.close(descriptor)
                raise
        return descriptor

    def on_entry(self, original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        with self._walk(path, follow=False) as walk:
            return original(walk.name, *arguments, dir_fd=walk.descriptor, **options)

    def on_file(self, original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        follow = options.pop("follow_symlinks", True)
        with self._walk(path, follow) as walk:
            if isinstance(path, bytes) or not (follow and walk.workspaces()):
                return original(path, *arguments, **options, **({} if follow else {"follow_symlinks": False}))
            descriptor = _os_open(walk.name, _LOOK, dir_fd=walk.descriptor)
        try:
            return original(descriptor, *arguments, **options)
        finally:
            os.close(descriptor)

    def scandir(self, original: Any, path: Any) -> Any:
        """Entries from a descriptor would lack their paths. So it is by path, less what the real folder lacks."""
        with self._walk(path) as walk:
            if not walk.workspaces():
                return original(path)
        names = set(self.on_file(_listdir, os.fsdecode(path)))
        with original(path) as entries:
            return _Entries([entry for entry in entries if os.fsdecode(entry.name) in names])

    def readlink(self, original: Any, path: Any) -> Any:
        """Jupyter reads a link itself before it saves, and then writes to the path that it found.

        One that must not be followed reads as leading to itself, so it is refused then, and can still be deleted.
        """
        with self._walk(path, follow=False) as link:
            target, makers = read_link(link.descriptor, link.name, link.workspaces())
        if makers:
            target = link.path
            with contextlib.suppress(web.HTTPError, OSError), self._walk(path) as destination:
                target = destination.path
        return os.fsencode(target) if isinstance(path, bytes) else target

    def rename(self, original: Any, source: Any, destination: Any) -> None:
        with self._walk(source, follow=False) as old, self._walk(destination, follow=False) as new:
            if not any(f"/{name}" in new.path for name in ("Trash/files/", ".Trash")):
                self._refuse_to_move_guests_links(old, new)
            original(old.name, new.name, src_dir_fd=old.descriptor, dst_dir_fd=new.descriptor)

    def _checking_folders(self, get_os_path: Callable[..., str]) -> Callable[..., str]:
        """So that not even the names and sizes of what lies behind a guest's link are shown."""

        def checked(*arguments: Any, **options: Any) -> str:
            path = get_os_path(*arguments, **options)
            with contextlib.suppress(OSError), self._walk(os.path.dirname(path)):
                pass
            return path

        return checked

    def _refuse_to_move_guests_links(self, old: Walk, new: Walk) -> None:
        """Outside its workspace, or with a new change time, a link would pass for the user's."""
        workspaces = old.workspaces()
        mode = os.lstat(old.name, dir_fd=old.descriptor).st_mode if workspaces else 0
        found = [(old.path, old.descriptor, old.name)] if stat.S_ISLNK(mode) else []
        is_leaving = stat.S_ISDIR(mode) and workspaces.keys() - new.workspaces().keys()
        for path, folder, name in _links_below(old) if is_leaving else found:
            if read_link(folder, name, workspaces)[1]:
                message = f"{path} is a link that sandboxed code may have made, so Jupyter does not move it."
                raise SandboxError("guest_link", message, "Delete it, or check it and move it in a terminal.")

    def _clear_scratch_name(self, path: Any) -> None:
        """A link in the place of a backup or a checkpoint is hidden from the user, and would block every save."""
        folder, name = os.path.split(os.fsdecode(path))
        if name.startswith(".~") or folder.endswith("/.ipynb_checkpoints"):
            with self._walk(path, follow=False) as walk, contextlib.suppress(OSError):
                if read_link(walk.descriptor, walk.name, walk.workspaces())[1]:
                    _unlink(walk.name, dir_fd=walk.descriptor)

    @contextlib.contextmanager
    def _walk(self, path: Any, follow: bool = True) -> Iterator[Walk]:
        """A refusal is not an OSError, or callers would hide its words, or try another way."""
        text = os.fsdecode(path)
        try:
            with Walk(text if os.path.isabs(text) else os.path.abspath(text), self._marks, follow) as walk:
                yield walk
        except SandboxError as error:
            raise web.HTTPError(403, printable(f"{error.message} {error.hint}")) from None
        except OSError as error:
            error.filename = os.fspath(path)
            raise


def _links_below(walk: Walk) -> Iterator[tuple[str, int, str]]:
    for below, folders, files, folder in os.fwalk(walk.name, dir_fd=walk.descriptor):
        for name in (*folders, *files):
            if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                yield os.path.join(os.path.dirname(walk.path), below, name), folder, name


class _Entries:
    """As `os.scandir` returns them."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
