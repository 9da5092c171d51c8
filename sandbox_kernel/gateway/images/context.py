"""A build's files on the host. A guest may have written them, so no link is followed. All of it blocks."""

import contextlib
import os
import tarfile
from collections.abc import Iterator

from ...errors import SandboxError
from ...hostfs.safe_dir import SafeDir
from ...text import format_size, printable
from . import containerfile, tar_stream

_RECIPES = ("Containerfile", "Dockerfile")
_IGNORE_FILES = (".containerignore", ".dockerignore")


def read_recipe(folder: str, file: str | None, target: str | None) -> containerfile.Recipe:
    usual = [os.path.join(folder, name) for name in _RECIPES]
    path = file or next(filter(os.path.lexists, usual), usual[0])
    try:
        return containerfile.parse(_text(path), target)
    except ValueError as error:
        message = printable(f"{path} cannot be built: {error}" + "." * (str(error)[-1] not in ".?"))
        raise SandboxError("bad_containerfile", message, "Correct it and try again.") from None


class BuildContext:
    def __init__(self, folder: str, most: int) -> None:
        self._folder = folder
        found = [path for name in _IGNORE_FILES if os.path.lexists(path := os.path.join(folder, name))]
        lines = [line.strip() for line in _text(found[0]).splitlines()] if found else []
        patterns = [line for line in lines if line and not line.startswith("#")]
        is_ignored = tar_stream.matcher(patterns)
        # What an ignored folder holds may be let in again.
        has_exceptions = any(pattern.startswith("!") for pattern in patterns)
        with _reading(folder), SafeDir(folder) as tree:
            try:
                listed, unreadable = tree.listing(lambda path: not has_exceptions and is_ignored(path))
            except SandboxError as error:
                raise SandboxError(error.reason, error.message, "List large folders in .dockerignore.") from None
        for prefix in (prefix for prefix in unreadable if not is_ignored(prefix.rstrip("/"))):
            message = printable(f"{folder}/{prefix} cannot be read.")
            raise SandboxError("permission_denied", message, "Make it readable, or list it in .dockerignore.")
        self._files = {
            path: stamp for path, stamp in sorted(listed.items()) if path != ".dockerignore" and not is_ignored(path)
        }
        if (size := sum(stamp.size for stamp in self._files.values() if stamp.is_file)) > most:
            message = printable(f"{folder} holds {format_size(size)}, and `disk` is {format_size(most)}.")
            raise SandboxError("too_large", message, "List what the build does not need in .dockerignore.")

    def members(self) -> Iterator[bytes]:
        return tar_stream.gathered(self._pieces())

    def _pieces(self) -> Iterator[bytes]:
        with _reading(self._folder), SafeDir(self._folder) as tree:
            for path, stamp in self._files.items():
                with _reading(f"{self._folder}/{path}"):
                    if stamp.is_folder:
                        yield tar_stream.header(path, tarfile.DIRTYPE, stamp.mode, stamp.modified)
                    elif stamp.is_symlink:
                        yield tar_stream.header(
                            path, tarfile.SYMTYPE, 0o777, stamp.modified, link=tree.read_symlink(path)
                        )
                    elif stamp.is_file:
                        with tree.open(path) as file:
                            size = os.fstat(file.fileno()).st_size
                            yield tar_stream.header(path, tarfile.REGTYPE, stamp.mode, stamp.modified, size=size)
                            yield from tar_stream.content(file, size)


def _text(path: str) -> str:
    with _reading(path), SafeDir(os.path.dirname(path)) as tree, tree.open(os.path.basename(path)) as file:
        data = file.read(containerfile.MAX_BYTES + 1)
    if len(data) > containerfile.MAX_BYTES:
        message = printable(f"{path} is larger than {format_size(containerfile.MAX_BYTES)}.")
        raise SandboxError("too_large", message, "Move its long commands into scripts, or shorten it.")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise SandboxError("bad_containerfile", printable(f"{path} is not UTF-8 text."), "Save it as UTF-8.") from None


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "no_such_file" if isinstance(error, FileNotFoundError | NotADirectoryError) else "bad_request"
        why = "It is a link" if os.path.islink(path) else error.strerror
        hint = "Name the folder that has the Containerfile, or the file itself with `--file`."
        raise SandboxError(reason, printable(f"{path} cannot be read: {why}."), hint) from None
