"""A build's files on the host. A guest may have written them, so no symlink is followed. Everything here blocks."""

import contextlib
import os
import tarfile
from collections.abc import Iterator

from ...errors import SandboxError
from ...hostfs.safe_dir import SafeDir
from ...text import format_size, printable
from . import containerfile, tar_stream

_RECIPE_NAMES = ("Containerfile", "Dockerfile")
_IGNORE_FILES = (".containerignore", ".dockerignore")


def read_recipe(folder: str, file: str | None, target: str | None) -> containerfile.Recipe:
    """Read and parse `file`, or else the folder's Containerfile or Dockerfile."""
    defaults = [os.path.join(folder, name) for name in _RECIPE_NAMES]
    path = file or next(filter(os.path.lexists, defaults), defaults[0])
    try:
        return containerfile.parse(_read_text(path), target)
    except ValueError as error:
        sentence = str(error) if str(error).endswith((".", "?")) else f"{error}."
        message = printable(f"{path} cannot be built: {sentence}")
        raise SandboxError("bad_containerfile", message, "Correct it and try again.") from None


class BuildContext:
    """The files of a folder that COPY and ADD may use."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = folder
        patterns = _ignore_patterns(folder)
        is_ignored = tar_stream.matcher(patterns)
        # An exception may include a file inside an ignored folder, so such folders must then be listed too.
        has_exceptions = any(pattern.startswith("!") for pattern in patterns)
        with _translate_errors(folder), SafeDir(folder) as directory:
            try:
                listed, unreadable = directory.listing(lambda path: not has_exceptions and is_ignored(path))
            except SandboxError as error:
                raise SandboxError(error.reason, error.message, "List large folders in .dockerignore.") from None
        for prefix in unreadable:
            if not is_ignored(prefix.rstrip("/")):
                message = printable(f"{folder}/{prefix} cannot be read.")
                raise SandboxError("permission_denied", message, "Make it readable, or list it in .dockerignore.")
        self._files = {
            path: status for path, status in sorted(listed.items()) if path != ".dockerignore" and not is_ignored(path)
        }
        size = sum(status.size for status in self._files.values() if status.is_file)
        if size > max_bytes:
            message = printable(f"{folder} holds {format_size(size)}, and `disk` is {format_size(max_bytes)}.")
            raise SandboxError("too_large", message, "List what the build does not need in .dockerignore.")

    def members(self) -> Iterator[bytes]:
        """Yield the files as the members of a tar archive."""
        return tar_stream.in_chunks(self._pieces())

    def _pieces(self) -> Iterator[bytes]:
        with _translate_errors(self._folder), SafeDir(self._folder) as directory:
            for path, status in self._files.items():
                with _translate_errors(f"{self._folder}/{path}"):
                    if status.is_folder:
                        yield tar_stream.header(path, tarfile.DIRTYPE, status.mode, status.modified)
                    elif status.is_symlink:
                        target = directory.read_symlink(path)
                        yield tar_stream.header(path, tarfile.SYMTYPE, 0o777, status.modified, link=target)
                    elif status.is_file:
                        with directory.open(path) as file:
                            size = os.fstat(file.fileno()).st_size
                            yield tar_stream.header(path, tarfile.REGTYPE, status.mode, status.modified, size=size)
                            yield from tar_stream.content(file, size)


def _ignore_patterns(folder: str) -> list[str]:
    for name in _IGNORE_FILES:
        path = os.path.join(folder, name)
        if os.path.lexists(path):
            lines = (line.strip() for line in _read_text(path).splitlines())
            return [line for line in lines if line and not line.startswith("#")]
    return []


def _read_text(path: str) -> str:
    with (
        _translate_errors(path),
        SafeDir(os.path.dirname(path)) as directory,
        directory.open(os.path.basename(path)) as file,
    ):
        data = file.read(containerfile.MAX_BYTES + 1)
    if len(data) > containerfile.MAX_BYTES:
        message = printable(f"{path} is larger than {format_size(containerfile.MAX_BYTES)}.")
        raise SandboxError("too_large", message, "Move its long commands into scripts, or shorten it.")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise SandboxError("bad_containerfile", printable(f"{path} is not UTF-8 text."), "Save it as UTF-8.") from None


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "no_such_file" if isinstance(error, FileNotFoundError | NotADirectoryError) else "bad_request"
        why = "It is a symlink" if os.path.islink(path) else error.strerror
        hint = "Name the folder that has the Containerfile, or the file itself with `--file`."
        raise SandboxError(reason, printable(f"{path} cannot be read: {why}."), hint) from None
