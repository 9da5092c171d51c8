"""One folder, held open, in which no link is ever followed. Paths are relative to it."""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, Self

from ..errors import SandboxError
from ..text import printable
from ..wire.records import DRAFT_PREFIX, draft_name
from .file_info import name_on_disk

MAX_ENTRIES = 200_000
MAX_DEPTH = 100
CASE_COLLISION = "On this disk, a name that differs only in letter case is taken"

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FICLONE = 0x40049409
_CHUNK = 1 << 20
TEMPORARY_NAME = re.compile(re.escape(DRAFT_PREFIX) + "[0-9a-f]{12}")


class FileStat(NamedTuple):
    """If this is the same, so is the file: nobody can set a change time."""

    mode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, found: os.stat_result) -> Self:
        return cls(found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_executable(self) -> bool:
        return self.is_file and bool(self.mode & stat.S_IXUSR)


class AtomicFile:
    """Under a temporary name until it is placed. Closing it sooner leaves nothing."""

    def __init__(self, folder: int, name: str, mode: int, modified: int) -> None:
        self._name, self._mode, self._modified, self._temporary = name, mode, modified, draft_name()
        with contextlib.ExitStack() as stack:
            self._folder = os.dup(folder)
            stack.callback(os.close, self._folder)
            descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            stack.callback(_unlink_if_there, self._folder, self._temporary)
            self._file = stack.enter_context(open(descriptor, "wb"))
            self.close = stack.pop_all().close

    def write(self, data: bytes | bytearray) -> None:
        self._file.write(data)

    def copy_from(self, original: BinaryIO, size: int) -> None:
        """Instead of `write`."""
        copy_content(original, self._file, size)

    def commit(self, replacing: FileStat | None) -> FileStat:
        """It fails unless what has the name now is as stamped, or with None, unless nothing has."""
        self._file.flush()
        os.fchmod(self._file.fileno(), self._mode & 0o777)  # never setuid
        os.utime(self._file.fileno(), ns=(self._modified, self._modified))
        _give_to_owner(self._folder, self._temporary)
        there = None
        with contextlib.suppress(FileNotFoundError):
            there = FileStat.of(os.lstat(self._name, dir_fd=self._folder))
        if there and not replacing and name_on_disk(self._folder, self._name) != self._name:
            raise OSError(errno.EINVAL, CASE_COLLISION, self._name)
        if there != replacing:
            raise OSError(errno.EEXIST, "Something else has written it meanwhile", self._name)
        os.replace(self._temporary, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        return FileStat.of(os.fstat(self._file.fileno()))


class SafeDir:
    def __init__(self, path: str) -> None:
        """`path` is absolute, with no link in it."""
        self.path = path
        self._well_spelled: dict[int, tuple[int, set[str]]] = {}
        self._top = os.open("/", getattr(os, "O_PATH", os.O_RDONLY))
        try:
            for name in filter(None, path.split("/")):
                inner = os.open(name, _FOLDER | getattr(os, "O_PATH", 0), dir_fd=self._top)
                os.close(self._top)
                self._top = inner
        except OSError as error:
            os.close(self._top)
            raise OSError(error.errno, error.strerror, path) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._top)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with self._holder(".") as (folder, _):
            yield folder

    @property
    def inode(self) -> tuple[int, int]:
        return (found := os.fstat(self._top)).st_dev, found.st_ino

    def listing(self, skip: Callable[[str], bool]) -> tuple[dict[str, FileStat], list[str]]:
        """Every entry, each folder before what it holds; and the folders that could not be read."""
        found: dict[str, FileStat] = {}
        pending, unreadable = [""], []
        while pending:
            prefix = pending.pop()
            try:
                with self._holder(f"{prefix}.") as (folder, _), os.scandir(folder) as entries:
                    for entry in entries:
                        if not skip(path := prefix + entry.name):
                            with contextlib.suppress(FileNotFoundError):
                                found[path] = FileStat.of(entry.stat(follow_symlinks=False))
                                pending += [f"{path}/"] if found[path].is_folder else []
                        if len(found) > MAX_ENTRIES or prefix.count("/") > MAX_DEPTH:
                            raise self._too_large()
            except OSError:
                unreadable.append(prefix)
        return found, unreadable

    def restore_owner_access(self, prefix: str) -> None:
        """Let the owner read and write a folder again. `prefix` is as `listing` gives it."""
        if sys.platform == "darwin":  # it cannot open such a folder, but can change a mode without following a link
            with self._holder(prefix.removesuffix("/")) if prefix else contextlib.nullcontext((None, self.path)) as at:
                mode = stat.S_IMODE(os.lstat(at[1], dir_fd=at[0]).st_mode) | 0o700
                os.chmod(at[1], mode, dir_fd=at[0], follow_symlinks=False)
            return
        if not prefix:
            os.chmod(f"/proc/self/fd/{self._top}", 0o700)
            return
        with self._holder(prefix.removesuffix("/")) as (folder, name):
            descriptor = os.open(name, _FOLDER | getattr(os, "O_PATH", 0), dir_fd=folder)
        try:
            os.chmod(f"/proc/self/fd/{descriptor}", stat.S_IMODE(os.fstat(descriptor).st_mode) | 0o700)
        finally:
            os.close(descriptor)

    def stat(self, path: str) -> FileStat | None:
        try:
            with self._holder(path) as (folder, name):
                return FileStat.of(os.lstat(name, dir_fd=folder))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str) -> io.BufferedReader:
        with self._holder(path) as (folder, name):
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "It is not a regular file", path)
        return open(descriptor, "rb")

    def read_symlink(self, path: str) -> str:
        with self._holder(path) as (folder, name):
            return os.readlink(name, dir_fd=folder)

    def digest(self, path: str, stamp: FileStat) -> str:
        """Of a file's bytes or a link's text."""
        if stamp.is_symlink:
            return "link " + hashlib.sha256(os.fsencode(self.read_symlink(path))).hexdigest()
        with self.open(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def make_folder(self, path: str) -> None:
        with self._holder(f"{path}/.", create=True):
            pass

    def make_file(self, path: str) -> None:
        with self._holder(path, create=True) as (folder, name):
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))

    def copy_from(self, source: "SafeDir", path: str, stamp: FileStat, mode: int | None = None) -> FileStat:
        """Put a file or link here, whole or not at all. It fails if the source is no longer as stamped."""
        with self._holder(path, create=True) as (folder, name):
            temporary = draft_name()
            try:
                if stamp.is_symlink:
                    os.symlink(source.read_symlink(path), temporary, dir_fd=folder)
                else:
                    with source.open(path) as original:
                        _write(original, stamp, stamp.mode if mode is None else mode, folder, temporary)
                if source.stat(path) != stamp:
                    raise OSError(errno.EBUSY, "It changed while it was being copied", path)
                os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                _unlink_if_there(folder, temporary)
                raise
            return FileStat.of(os.lstat(name, dir_fd=folder))

    def make_symlink(self, path: str, text: str, modified: int) -> None:
        """In the place of anything but a folder."""
        with self._holder(path, create=True) as (folder, name):
            os.symlink(text, temporary := draft_name(), dir_fd=folder)
            try:
                os.utime(temporary, ns=(modified, modified), dir_fd=folder, follow_symlinks=False)
                os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                _unlink_if_there(folder, temporary)

    def remove_temporary_files(self, path: str) -> None:
        """Those beside it, which a writer that was killed has left."""
        with self._holder(path) as (folder, _):
            for name in filter(TEMPORARY_NAME.fullmatch, os.listdir(folder)):
                os.unlink(name, dir_fd=folder)

    def atomic_file(self, path: str, mode: int, modified: int) -> "AtomicFile":
        """A file to be written piece by piece, with the folders that it needs. `modified` is in nanoseconds."""
        with self._holder(path, create=True) as (folder, name):
            return AtomicFile(folder, name, mode, modified)

    def set_folder_metadata(self, path: str, mode: int, modified: int) -> None:
        """Its owner keeps all rights to it."""
        with self._holder(f"{path}/.") as (folder, _):
            os.fchmod(folder, mode & 0o777 | 0o700)
            os.utime(folder, ns=(modified, modified))

    def remove(self, path: str) -> None:
        """Anything but a folder."""
        with self._holder(path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    def remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError), self._holder(path) as (folder, name):
            os.rmdir(name, dir_fd=folder)

    @contextlib.contextmanager
    def _holder(self, path: str, create: bool = False) -> Iterator[tuple[int, str]]:
        *folders, name = path.split("/")
        if {"", ".."} & {*folders, name}:
            raise OSError(errno.EINVAL, "It is not a path inside the folder", path)
        descriptor = os.open(".", _FOLDER, dir_fd=self._top)
        try:
            for folder in folders:
                if create:
                    self._provide(descriptor, folder)
                inner = os.open(folder, _FOLDER, dir_fd=descriptor)
                os.close(descriptor)
                descriptor = inner
            yield descriptor, name
        finally:
            os.close(descriptor)

    def _provide(self, parent: int, name: str) -> None:
        """Make a folder, unless it is there by that very name."""
        try:
            os.mkdir(name, dir_fd=parent)
        except FileExistsError:
            # Finding out may take a listing of its parent, so the answer is kept while that stays the same.
            found = os.fstat(parent)
            known = self._well_spelled.get(found.st_ino)
            if not known or known[0] != found.st_ctime_ns:
                known = self._well_spelled[found.st_ino] = found.st_ctime_ns, set()
            if name not in known[1] and name_on_disk(parent, name) != name:
                raise OSError(errno.EINVAL, CASE_COLLISION, name) from None
            known[1].add(name)
        else:
            _give_to_owner(parent, name)

    def _too_large(self) -> SandboxError:
        return SandboxError(
            "too_large",
            f"{printable(self.path)} has more than {MAX_ENTRIES:,} files, or folders nested {MAX_DEPTH} deep.",
            "Share its large folders with `jupyter sandbox mount`, which leaves them out of the copy.",
        )


def _unlink_if_there(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _write(original: BinaryIO, stamp: FileStat, mode: int, folder: int, name: str) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
        copy_content(original, file, stamp.size)
        os.fchmod(file.fileno(), mode & 0o777)  # never setuid
        os.utime(file.fileno(), ns=(stamp.modified, stamp.modified))
    _give_to_owner(folder, name)


def copy_content(original: BinaryIO, file: BinaryIO, size: int) -> None:
    """By reflink where there is one. Or else no more than `size`, however it grows; and a sparse file stays sparse."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.ioctl(file, _FICLONE, original.fileno())
            return
    if size > shutil.disk_usage(file.fileno()).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    while (left := size - file.tell()) and (chunk := original.read(min(left, _CHUNK))):
        file.write(chunk) if chunk.strip(b"\0") else file.seek(len(chunk), os.SEEK_CUR)
    file.truncate()
    file.flush()


def _give_to_owner(folder: int, name: str) -> None:
    """What root writes in a user's folder belongs to that user, as what its guests write does."""
    if os.geteuid() == 0:
        owner = os.fstat(folder)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


def mode_for_guest_file(real: FileStat | None, copy: FileStat) -> int:
    """The guest says whether a file is a program. It does not choose who else may use it."""
    mode = real.mode if real and real.is_file else copy.mode & 0o644 | 0o600
    return mode | (mode & 0o444) >> 2 if copy.is_executable else mode & ~0o111
