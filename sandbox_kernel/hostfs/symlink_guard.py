"""Keeping another program's code, in this process, from reading or writing through a guest's link.

Python's own file functions are wrapped, for the paths that a guard covers: each call walks its path by
descriptor, and then acts relative to the folder that it holds open. That leaves no moment between the
check and the use.
"""

import abc
import builtins
import contextlib
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from ..errors import SandboxError
from .symlinks import ResolvedPath
from .write_history import WriteHistory

_LOOK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_os_open, _listdir = os.open, os.listdir


class SymlinkGuard(abc.ABC):
    installed: ClassVar["SymlinkGuard | None"] = None
    """The latest in this process."""

    def __init__(self, marks: WriteHistory) -> None:
        self.marks = marks

    @abc.abstractmethod
    def covers(self, path: str) -> bool:
        """Any other path is left to the function itself."""

    def refusal(self, error: SandboxError) -> Exception:
        """It must not be an OSError, or callers would hide its words, or try another way."""
        return error

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """By the names of the functions in `os`. Each is given that function first."""
        return {
            "open": self.os_open,
            "scandir": self.scandir,
            **dict.fromkeys(("rename", "replace"), self.rename),
            **dict.fromkeys(("mkdir", "rmdir", "remove", "unlink"), self.on_entry),
            **dict.fromkeys(("listdir", "chmod", "utime", "setxattr", "getxattr"), self.on_file),
        }

    def install(self) -> None:
        SymlinkGuard.installed, plain_open = self, io.open
        for name, wrapper in self.wrappers().items():
            if hasattr(os, name):
                self._wrap_in_os(name, wrapper)

        @functools.wraps(plain_open)
        def guarded_open(file: Any, *arguments: Any, **options: Any) -> Any:
            if len(arguments) < 7 and not options.get("opener") and self._is_covered(file):
                options["opener"] = lambda path, flags: self.os_open(_os_open, path, flags, 0o666)
            return plain_open(file, *arguments, **options)

        builtins.open = io.open = guarded_open

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777) -> int:
        with self.resolve(path, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL)) as walk:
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
        with self.resolve(path, follow=False) as walk:
            return original(walk.name, *arguments, dir_fd=walk.descriptor, **options)

    def on_file(self, original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        follow = options.pop("follow_symlinks", True)
        with self.resolve(path, follow) as walk:
            if isinstance(path, bytes) or not (follow and walk.workspaces()):
                return original(path, *arguments, **options, **({} if follow else {"follow_symlinks": False}))
            descriptor = _os_open(walk.name, _LOOK, dir_fd=walk.descriptor)
        try:
            return original(descriptor, *arguments, **options)
        finally:
            os.close(descriptor)

    def scandir(self, original: Any, path: Any) -> Any:
        """Entries from a descriptor would lack their paths. So it is by path, less what the real folder lacks."""
        with self.resolve(path) as walk:
            if not walk.workspaces():
                return original(path)
        names = set(self.on_file(_listdir, os.fsdecode(path)))
        with original(path) as entries:
            return _Entries([entry for entry in entries if os.fsdecode(entry.name) in names])

    def rename(self, original: Any, source: Any, destination: Any) -> None:
        with self.resolve(source, follow=False) as old, self.resolve(destination, follow=False) as new:
            self.check_move(old, new)
            own_text = _text_of_own_link(old)
            original(old.name, new.name, src_dir_fd=old.descriptor, dst_dir_fd=new.descriptor)
            if own_text is not None:  # its change time is now, which may be while a guest runs
                with contextlib.suppress(SandboxError):
                    new.record_as_users(own_text)

    def check_move(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Outside its workspace, or with a new change time, a link would pass for the user's."""
        workspaces = old.workspaces()
        mode = os.lstat(old.name, dir_fd=old.descriptor).st_mode if workspaces else 0
        found = [(old.path, old.descriptor)] if stat.S_ISLNK(mode) else []
        is_leaving = stat.S_ISDIR(mode) and workspaces.keys() - new.workspaces().keys()
        for path, folder in _links_below(old) if is_leaving else found:
            if old.inspect_symlink(folder, path, workspaces)[1]:
                message = f"{path} is a link that sandboxed code may have made, so Jupyter does not move it."
                raise SandboxError("guest_link", message, "Delete it, or check it and move it in a terminal.")

    @contextlib.contextmanager
    def resolve(self, path: Any, follow: bool = True) -> Iterator[ResolvedPath]:
        try:
            with ResolvedPath(absolute_path(os.fsdecode(path)), self.marks, follow) as walk:
                yield walk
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
            return wrapper(original, *arguments, **{k: v for k, v in options.items() if not k.endswith("dir_fd")})

        wrapped.__module__ = "os"  # where pickle is to find it
        for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in group:
                group.add(wrapped)
        setattr(os, name, wrapped)


def absolute_path(path: str) -> str:
    """Not `abspath`, which would take out a `..` that follows a link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _text_of_own_link(walk: ResolvedPath) -> str | None:
    """Return None unless the walk ended at a link that no guest may have made."""
    try:
        text, makers = walk.read_symlink()
    except OSError:
        return None
    return None if makers else text


def _links_below(walk: ResolvedPath) -> Iterator[tuple[str, int]]:
    for below, folders, files, folder in os.fwalk(walk.name, dir_fd=walk.descriptor):
        for name in (*folders, *files):
            if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                yield os.path.join(os.path.dirname(walk.path), below, name), folder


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
