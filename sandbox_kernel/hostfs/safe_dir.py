"""Access to a folder that a guest can change at any moment.

The rules:

- The folder is held open, and each path is opened from it one name at a time. No symlink is ever followed.
- Only regular files are opened, so a pipe cannot block the caller.
- A file is written under a temporary name and then renamed, so it appears complete or not at all.
- Nothing that is written is setuid or setgid.
- On a disk that ignores letter case, nothing is created through another spelling of an existing name.
"""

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
TEMPORARY_NAME = re.compile(re.escape(DRAFT_PREFIX) + "[0-9a-f]{12}")
"""Matches the name of a file that we have not finished writing."""

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_CREATE_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_O_PATH = getattr(os, "O_PATH", 0)
_FICLONE = 0x40049409
_CHUNK_SIZE = 1 << 20


class FileStat(NamedTuple):
    """The part of a file's status that shows a change. Times are in nanoseconds.

    If the stat is the same then so is the file, because no program can set a change time. Reviews and journals store
    it as a JSON list, so the order of the fields is a stored format.
    """

    mode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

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
    def is_special(self) -> bool:
        """True for a pipe, a socket or a device."""
        return not (self.is_file or self.is_folder or self.is_symlink)

    @property
    def is_executable(self) -> bool:
        return self.is_file and bool(self.mode & stat.S_IXUSR)


class AtomicFile:
    """A file that has a temporary name until `commit`. Closing it without a commit leaves nothing behind."""

    def __init__(self, folder: int, name: str, mode: int, modified: int) -> None:
        self._name = name
        self._mode = mode
        self._modified = modified
        self._temporary = draft_name()
        with contextlib.ExitStack() as stack:
            self._folder = os.dup(folder)
            stack.callback(os.close, self._folder)
            descriptor = os.open(self._temporary, _CREATE_FILE, 0o600, dir_fd=folder)
            stack.callback(_unlink_if_exists, self._folder, self._temporary)
            self._file = stack.enter_context(open(descriptor, "wb"))
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, data: bytes | bytearray) -> None:
        self._file.write(data)

    def copy_from(self, original: BinaryIO, size: int) -> None:
        """Take the whole content from an open file. Use this instead of `write`."""
        copy_content(original, self._file, size)

    def commit(self, replacing: FileStat | None) -> FileStat:
        """Give the file its real name, and return its stat.

        Raise FileExistsError unless the file that has the name matches `replacing`. None means that none may exist.
        """
        self._file.flush()
        _set_metadata(self._file, self._mode, self._modified)
        _chown_to_folder_owner(self._folder, self._temporary)
        existing = None
        with contextlib.suppress(FileNotFoundError):
            existing = FileStat.of(os.lstat(self._name, dir_fd=self._folder))
        if existing and not replacing and name_on_disk(self._folder, self._name) != self._name:
            raise OSError(errno.EINVAL, CASE_COLLISION, self._name)
        if existing != replacing:
            raise OSError(errno.EEXIST, "Something else has written it meanwhile", self._name)
        os.replace(self._temporary, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        return FileStat.of(os.fstat(self._file.fileno()))


class SafeDir:
    """An open folder in which no symlink is followed. Methods take paths relative to it, and raise OSError.

    A method that creates something also creates the missing folders above it.
    """

    def __init__(self, path: str) -> None:
        """Open `path`, which must be absolute and contain no symlink."""
        self.path = path
        self._checked_spellings: dict[int, tuple[int, set[str]]] = {}
        """By a folder's inode: its change time, and the names in it that are known to be spelled as on disk."""
        self._top = os.open("/", os.O_RDONLY | _O_PATH)
        try:
            for name in filter(None, path.split("/")):
                inner = os.open(name, OPEN_FOLDER | _O_PATH, dir_fd=self._top)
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
        """Yield a readable descriptor of the folder itself."""
        with self._open_parent(".") as (folder, _):
            yield folder

    @property
    def inode(self) -> tuple[int, int]:
        status = os.fstat(self._top)
        return status.st_dev, status.st_ino

    def listing(self, skip: Callable[[str], bool]) -> tuple[dict[str, FileStat], list[str]]:
        """Return the stats of everything in the folder, and the subfolders that could not be read.

        Each folder comes before its content. A path for which `skip` is true is neither listed nor entered. An
        unreadable folder is given as a prefix: its path and a slash, or "" for the top. Raise SandboxError beyond
        MAX_ENTRIES or MAX_DEPTH.
        """
        stats: dict[str, FileStat] = {}
        unreadable = []
        pending = [""]
        while pending:
            prefix = pending.pop()
            is_too_deep = prefix.count("/") > MAX_DEPTH
            try:
                with self._open_parent(f"{prefix}.") as (folder, _), os.scandir(folder) as entries:
                    for entry in entries:
                        path = prefix + entry.name
                        if not skip(path):
                            with contextlib.suppress(FileNotFoundError):
                                stats[path] = FileStat.of(entry.stat(follow_symlinks=False))
                                if stats[path].is_folder:
                                    pending.append(f"{path}/")
                        if is_too_deep or len(stats) > MAX_ENTRIES:
                            raise self._too_large()
            except OSError:
                unreadable.append(prefix)
        return stats, unreadable

    def restore_owner_access(self, prefix: str) -> None:
        """Let the owner read and write a folder again. `prefix` is an unreadable folder from `listing`."""
        path = prefix.removesuffix("/")
        if sys.platform == "darwin":
            # macOS cannot open such a folder, but it can change a mode without following a symlink.
            with self._open_parent(path) if path else contextlib.nullcontext((None, self.path)) as (parent, name):
                mode = stat.S_IMODE(os.lstat(name, dir_fd=parent).st_mode) | 0o700
                os.chmod(name, mode, dir_fd=parent, follow_symlinks=False)
            return
        if not path:
            os.chmod(f"/proc/self/fd/{self._top}", 0o700)
            return
        with self._open_parent(path) as (folder, name), opened(name, OPEN_FOLDER | _O_PATH, folder) as descriptor:
            os.chmod(f"/proc/self/fd/{descriptor}", stat.S_IMODE(os.fstat(descriptor).st_mode) | 0o700)

    def stat(self, path: str) -> FileStat | None:
        """Return the stat of `path` itself, or None if it does not exist."""
        try:
            with self._open_parent(path) as (folder, name):
                return FileStat.of(os.lstat(name, dir_fd=folder))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str) -> io.BufferedReader:
        """Open a regular file for reading."""
        with self._open_parent(path) as (folder, name):
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "It is not a regular file", path)
        return open(descriptor, "rb")

    def read_symlink(self, path: str) -> str:
        with self._open_parent(path) as (folder, name):
            return os.readlink(name, dir_fd=folder)

    def digest(self, path: str, file_stat: FileStat) -> str:
        """Return the SHA-256 of a file's content or of a symlink's target. The two can never be equal."""
        if file_stat.is_symlink:
            return "link " + hashlib.sha256(os.fsencode(self.read_symlink(path))).hexdigest()
        with self.open(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def make_folder(self, path: str) -> None:
        """Create a folder, unless it exists."""
        with self._open_parent(f"{path}/.", create=True):
            pass

    def make_file(self, path: str) -> None:
        """Create an empty file, which must not exist yet."""
        with self._open_parent(path, create=True) as (folder, name):
            os.close(os.open(name, _CREATE_FILE, 0o644, dir_fd=folder))

    def copy_from(self, source: "SafeDir", path: str, expected: FileStat, mode: int | None = None) -> FileStat:
        """Copy a file or symlink from `source` to the same path here, and return the copy's stat.

        Raise OSError, and change nothing, if the original's stat is not `expected` once it has been read.
        """
        with self._open_parent(path, create=True) as (folder, name):
            with replacing_entry(folder, name) as temporary:
                if expected.is_symlink:
                    os.symlink(source.read_symlink(path), temporary, dir_fd=folder)
                else:
                    with (
                        source.open(path) as original,
                        open(os.open(temporary, _CREATE_FILE, 0o600, dir_fd=folder), "wb") as file,
                    ):
                        copy_content(original, file, expected.size)
                        _set_metadata(file, expected.mode if mode is None else mode, expected.modified)
                    _chown_to_folder_owner(folder, temporary)
                if source.stat(path) != expected:
                    raise OSError(errno.EBUSY, "It changed while it was being copied", path)
            return FileStat.of(os.lstat(name, dir_fd=folder))

    def make_symlink(self, path: str, target: str, modified: int) -> None:
        """Create a symlink. It replaces anything at `path` except a folder."""
        with self._open_parent(path, create=True) as (folder, name), replacing_entry(folder, name) as temporary:
            os.symlink(target, temporary, dir_fd=folder)
            os.utime(temporary, ns=(modified, modified), dir_fd=folder, follow_symlinks=False)

    def remove_temporary_files(self, path: str) -> None:
        """Remove the unfinished files that a killed writer left in the folder that holds `path`."""
        with self._open_parent(path) as (folder, _):
            for name in filter(TEMPORARY_NAME.fullmatch, os.listdir(folder)):
                os.unlink(name, dir_fd=folder)

    def atomic_file(self, path: str, mode: int, modified: int) -> AtomicFile:
        """Begin to write a file. `modified` is in nanoseconds. The caller must close the result."""
        with self._open_parent(path, create=True) as (folder, name):
            return AtomicFile(folder, name, mode, modified)

    def set_folder_metadata(self, path: str, mode: int, modified: int) -> None:
        """Set a folder's mode and modification time. Its owner always keeps full access."""
        with self._open_parent(f"{path}/.") as (folder, _):
            os.fchmod(folder, mode & 0o777 | 0o700)
            os.utime(folder, ns=(modified, modified))

    def remove(self, path: str) -> None:
        """Remove anything except a folder."""
        with self._open_parent(path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    def remove_if_empty(self, path: str) -> None:
        """Remove `path` if it is an empty folder. This never raises."""
        with contextlib.suppress(OSError), self._open_parent(path) as (folder, name):
            os.rmdir(name, dir_fd=folder)

    @contextlib.contextmanager
    def _open_parent(self, path: str, create: bool = False) -> Iterator[tuple[int, str]]:
        """Yield a descriptor of the folder that holds `path`, and the path's last name."""
        *folders, name = path.split("/")
        if {"", ".."} & {*folders, name}:
            raise OSError(errno.EINVAL, "It is not a path inside the folder", path)
        descriptor = os.open(".", OPEN_FOLDER, dir_fd=self._top)
        try:
            for folder in folders:
                if create:
                    self._ensure_folder(descriptor, folder)
                inner = os.open(folder, OPEN_FOLDER, dir_fd=descriptor)
                os.close(descriptor)
                descriptor = inner
            yield descriptor, name
        finally:
            os.close(descriptor)

    def _ensure_folder(self, parent: int, name: str) -> None:
        """Create a folder, unless something has exactly that name. Refuse another spelling of an existing name."""
        try:
            os.mkdir(name, dir_fd=parent)
        except FileExistsError:
            # The check may list the parent, so its result is cached until the parent changes.
            status = os.fstat(parent)
            checked_at, names = self._checked_spellings.get(status.st_ino, (None, set()))
            if checked_at != status.st_ctime_ns:
                names = set()
                self._checked_spellings[status.st_ino] = status.st_ctime_ns, names
            if name not in names and name_on_disk(parent, name) != name:
                raise OSError(errno.EINVAL, CASE_COLLISION, name) from None
            names.add(name)
        else:
            _chown_to_folder_owner(parent, name)

    def _too_large(self) -> SandboxError:
        return SandboxError(
            "too_large",
            f"{printable(self.path)} has more than {MAX_ENTRIES:,} files, or folders nested {MAX_DEPTH} deep.",
            "Share its large folders with `jupyter sandbox mount`, which leaves them out of the copy.",
        )


def copy_content(original: BinaryIO, file: BinaryIO, size: int) -> None:
    """Copy one open file to another, by reflink if the file system can.

    Otherwise copy at most `size` bytes, however much the original grows, and keep a sparse file sparse.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.ioctl(file, _FICLONE, original.fileno())
            return
    if size > shutil.disk_usage(file.fileno()).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    while chunk := original.read(min(size - file.tell(), _CHUNK_SIZE)):
        if chunk.strip(b"\0"):
            file.write(chunk)
        else:
            file.seek(len(chunk), os.SEEK_CUR)
    file.truncate()
    file.flush()


def mode_for_guest_file(existing: FileStat | None, guest_file: FileStat) -> int:
    """Return the mode for a guest's file that is written to a user's folder, in place of `existing`.

    The guest decides whether the file is executable. It cannot widen who else may read or write an existing file,
    nor let others write a new one.
    """
    mode = existing.mode if existing and existing.is_file else guest_file.mode & 0o644 | 0o600
    if guest_file.is_executable:
        return mode | (mode & 0o444) >> 2  # executable for all who may read it
    return mode & ~0o111


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], flags: int = os.O_RDONLY, folder: int | None = None) -> Iterator[int]:
    """Yield a descriptor of `path`, which may be relative to an open folder, and close it afterwards."""
    descriptor = os.open(path, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing_entry(folder: int, name: str) -> Iterator[str]:
    """Yield a temporary name to create, and then rename it to `name`. After a failure, remove it."""
    temporary = draft_name()
    try:
        yield temporary
        os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        _unlink_if_exists(folder, temporary)
        raise


def _unlink_if_exists(folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _set_metadata(file: BinaryIO, mode: int, modified: int) -> None:
    os.fchmod(file.fileno(), mode & 0o777)  # never setuid or setgid
    os.utime(file.fileno(), ns=(modified, modified))


def _chown_to_folder_owner(folder: int, name: str) -> None:
    """When running as root, give a new entry to the folder's owner, who also owns what guests write there."""
    if os.geteuid() == 0:
        owner = os.fstat(folder)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn an OSError in the block into a SandboxError. Connection errors and timeouts pass unchanged."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "Nothing has changed. Free some space, for example with `jupyter sandbox prune`, and try again."
            raise SandboxError("no_space", f"The disk is too full: {error.strerror}.", hint) from None
        message = printable(f"Saved files cannot be read or written: {error}.")
        raise SandboxError("store_failed", message, "Check that path and its permissions.") from None
