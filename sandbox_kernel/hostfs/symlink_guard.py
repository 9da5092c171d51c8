"""Stop other code in this process, such as Jupyter's, from reading or writing through a guest's symlink.

A guard wraps Python's own file functions. For a path that the guard covers, each call resolves the path by descriptor
and then acts relative to the open parent folder. So nothing can be swapped between the check and the use.
"""

import abc
import builtins
import contextlib
import functools
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from ..errors import SandboxError
from .symlinks import ResolvedPath
from .write_history import WriteHistory

_OPEN_TO_INSPECT = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# The original functions, from before a guard wraps them.
_os_open = os.open
_os_listdir = os.listdir


class SymlinkGuard(abc.ABC):
    """The wrappers for Python's file functions. A subclass says which paths they apply to.

    After `install`, its methods are called from any thread, for the rest of the process's life.
    """

    installed: ClassVar["SymlinkGuard | None"] = None
    """The guard that was installed last in this process."""

    def __init__(self, marks: WriteHistory) -> None:
        self.marks = marks

    @abc.abstractmethod
    def covers(self, path: str) -> bool:
        """Return True if calls for `path` are to be guarded. Every call of a wrapped function asks this first."""

    def refusal(self, error: SandboxError) -> Exception:
        """Return the exception that a refused call raises.

        It must not be an OSError, because callers would hide its message or try another way.
        """
        return error

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """Return a wrapper for each `os` function, by name. Its first argument is the original function."""
        return {
            "open": self.os_open,
            "scandir": self.scandir,
            **dict.fromkeys(("rename", "replace"), self.rename),
            **dict.fromkeys(("mkdir", "rmdir", "remove", "unlink"), self.on_entry),
            **dict.fromkeys(("listdir", "chmod", "utime", "setxattr", "getxattr"), self.on_file),
        }

    def install(self) -> None:
        """Wrap the `os` functions and `open`. This cannot be undone."""
        SymlinkGuard.installed = self
        plain_open = io.open
        for name, wrapper in self.wrappers().items():
            if hasattr(os, name):
                self._wrap_in_os(name, wrapper)

        @functools.wraps(plain_open)
        def guarded_open(file: Any, *arguments: Any, **options: Any) -> Any:
            has_opener = len(arguments) >= 7 or options.get("opener")
            if not has_opener and self._is_covered(file):
                options["opener"] = lambda path, flags: self.os_open(_os_open, path, flags, 0o666)
            return plain_open(file, *arguments, **options)

        builtins.open = io.open = guarded_open

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777) -> int:
        """Wrap `os.open`. Also refuse a pipe in a workspace, which would block the caller."""
        with self.resolve(path, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL)) as resolved:
            descriptor = _os_open(
                resolved.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=resolved.descriptor
            )
            try:
                if stat.S_ISFIFO(os.fstat(descriptor).st_mode) and resolved.workspaces():
                    raise SandboxError(
                        "forbidden", f"{resolved.path} is a pipe, which would stall Jupyter.", "Delete it."
                    )
                with contextlib.suppress(OSError):  # an O_PATH descriptor has no blocking mode
                    os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
            except BaseException:
                os.close(descriptor)
                raise
        return descriptor

    def on_entry(self, original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        """Wrap a function that acts on a folder's entry and never follows it, such as `os.unlink`."""
        with self.resolve(path, follow=False) as resolved:
            return original(resolved.name, *arguments, dir_fd=resolved.descriptor, **options)

    def on_file(self, original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        """Wrap a function that follows its path and also accepts a descriptor, such as `os.chmod`."""
        follow = options.pop("follow_symlinks", True)
        with self.resolve(path, follow) as resolved:
            if not follow:
                return original(path, *arguments, **options, follow_symlinks=False)
            if isinstance(path, bytes) or not resolved.workspaces():
                return original(path, *arguments, **options)
            descriptor = _os_open(resolved.name, _OPEN_TO_INSPECT, dir_fd=resolved.descriptor)
        try:
            return original(descriptor, *arguments, **options)
        finally:
            os.close(descriptor)

    def scandir(self, original: Any, path: Any) -> Any:
        """Wrap `os.scandir`.

        Entries that come from a descriptor have no paths. So this scans by path, and keeps only the entries that a
        listing by descriptor has too.
        """
        with self.resolve(path) as resolved:
            if not resolved.workspaces():
                return original(path)
        names = set(self.on_file(_os_listdir, os.fsdecode(path)))
        with original(path) as entries:
            return _ScandirResult([entry for entry in entries if os.fsdecode(entry.name) in names])

    def rename(self, original: Any, source: Any, destination: Any) -> None:
        """Wrap `os.rename` and `os.replace`. A symlink of the user's stays the user's under its new name."""
        with self.resolve(source, follow=False) as old, self.resolve(destination, follow=False) as new:
            self.check_move(old, new)
            users_target = _target_if_users(old)
            original(old.name, new.name, src_dir_fd=old.descriptor, dst_dir_fd=new.descriptor)
            if users_target is not None:  # the rename has set its change time, and a guest may be running
                with contextlib.suppress(SandboxError):
                    new.record_as_users(users_target)

    def check_move(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Refuse to move a guest's symlink, or to move a folder that holds one out of its workspace.

        Outside the workspace, or with a new change time, the symlink would look like the user's.
        """
        workspaces = old.workspaces()
        if not workspaces:
            return
        mode = os.lstat(old.name, dir_fd=old.descriptor).st_mode
        symlinks: Iterable[tuple[str, int]] = ()
        if stat.S_ISLNK(mode):
            symlinks = [(old.path, old.descriptor)]
        elif stat.S_ISDIR(mode) and workspaces.keys() - new.workspaces().keys():
            symlinks = _symlinks_below(old)
        for path, folder in symlinks:
            _, suspected = old.inspect_symlink(folder, path, workspaces)
            if suspected:
                message = f"{path} is a link that sandboxed code may have made, so Jupyter does not move it."
                raise SandboxError("guest_link", message, "Delete it, or check it and move it in a terminal.")

    @contextlib.contextmanager
    def resolve(self, path: Any, follow: bool = True) -> Iterator[ResolvedPath]:
        """Resolve a caller's path. A SandboxError becomes the guard's `refusal`, and an OSError names that path."""
        try:
            with ResolvedPath(absolute_path(os.fsdecode(path)), self.marks, follow) as resolved:
                yield resolved
        except SandboxError as error:
            raise self.refusal(error) from None
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def _is_covered(self, path: object) -> bool:
        return isinstance(path, str | bytes | os.PathLike) and self.covers(os.fsdecode(path))

    def _wrap_in_os(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(os, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            paths = arguments[: 2 if name in ("rename", "replace") else 1]
            by_descriptor = any(value is not None for key, value in options.items() if key.endswith("dir_fd"))
            if by_descriptor or not any(map(self._is_covered, paths)):
                return original(*arguments, **options)
            other_options = {key: value for key, value in options.items() if not key.endswith("dir_fd")}
            return wrapper(original, *arguments, **other_options)

        wrapped.__module__ = "os"  # so that pickle finds it
        for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in group:
                group.add(wrapped)
        setattr(os, name, wrapped)


def absolute_path(path: str) -> str:
    """Make a path absolute. Unlike `abspath`, keep each `..`, because it may come after a symlink."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _target_if_users(resolved: ResolvedPath) -> str | None:
    """Return the target of the symlink at this path, or None if it is no symlink or may be a guest's."""
    try:
        target, suspected = resolved.read_symlink()
    except OSError:
        return None
    return None if suspected else target


def _symlinks_below(resolved: ResolvedPath) -> Iterator[tuple[str, int]]:
    """Yield the path of each symlink below a folder, and a descriptor of the folder that holds it."""
    for below, folders, files, folder in os.fwalk(resolved.name, dir_fd=resolved.descriptor):
        for name in (*folders, *files):
            if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                yield os.path.join(os.path.dirname(resolved.path), below, name), folder


class _ScandirResult:
    """A list of entries that behaves like the iterator from `os.scandir`."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_ScandirResult":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
