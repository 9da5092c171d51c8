"""Reading an untrusted notebook, and writing its executed copy, without following a guest's symlink."""

import contextlib
import json
import os
import re
import secrets
import stat
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from nbformat import NotebookNode, from_dict, v4

from ...errors import SandboxError
from ...hostfs.symlink_guard import absolute_path
from ...hostfs.symlinks import ResolvedPath
from ...store.write_history import GuestWriteHistory
from ...text import format_size, printable, quoted, wellformed

MAX_BYTES = 100 << 20
MAX_CELLS = 10_000
MAX_CODE = 8 << 20


class _Metadata(msgspec.Struct):
    tags: list[str] = []


class _Cell(msgspec.Struct):
    cell_type: Literal["code", "markdown", "raw"]
    source: str | list[str]
    id: Any = None
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    attachments: dict[str, dict[str, str | list[str]]] | None = None


class _Notebook(msgspec.Struct):
    nbformat: Literal[4]
    cells: list[_Cell]
    metadata: dict[str, Any] = {}

    def language(self) -> str:
        for section, key in (("kernelspec", "language"), ("language_info", "name")):
            if isinstance(about := self.metadata.get(section), dict) and isinstance(about.get(key), str):
                return str(about[key])
        return ""


def read(path: str, write_history: GuestWriteHistory, any_language: bool) -> NotebookNode:
    """Read a notebook's cells and their tags. Its outputs, and metadata that Jupyter would act on, are dropped."""
    parsed = _parse(path, _read_file(path, write_history))
    if not any_language and (language := parsed.language()) and "python" not in language.lower():
        hint = "Name a sandboxed kernel for it with --kernel. `jupyter sandbox kernelspec add --wrap` makes one."
        raise SandboxError("bad_request", f"{printable(path)} is in {quoted(language)}, not Python.", hint)
    if len(parsed.cells) > MAX_CELLS:
        raise _too_large(path, f"has more than {MAX_CELLS:,} cells")
    notebook: NotebookNode = v4.new_notebook()
    ids: set[str] = set()
    for cell in parsed.cells:
        source = wellformed("".join(cell.source))
        is_usable = isinstance(cell.id, str) and re.fullmatch(r"[\w-]{1,64}", cell.id, re.ASCII) and cell.id not in ids
        id = cell.id if is_usable else secrets.token_hex(8)
        ids.add(id)
        tags = list(dict.fromkeys(cell.metadata.tags))
        fields: dict[str, Any] = {"metadata": {"tags": tags} if tags else {}}
        if cell.cell_type == "code":
            if len(source) > MAX_CODE:
                raise _too_large(path, f"has a cell of more than {format_size(MAX_CODE)} of code")
            fields |= {"outputs": [], "execution_count": None}
        elif cell.attachments:
            fields["attachments"] = cell.attachments
        notebook.cells.append(from_dict({"cell_type": cell.cell_type, "id": id, "source": source, **fields}))
    return notebook


def _parse(path: str, data: bytes) -> _Notebook:
    hint = "Name a whole .ipynb file. A script runs with `jupyter sandbox exec`."
    try:
        document = json.loads(data)
        if isinstance(document, dict) and "worksheets" in document:
            hint = "It has an older format. Open it in JupyterLab with no kernel, and save it."
        return msgspec.convert(document, _Notebook)
    except (ValueError, RecursionError) as error:
        message = f"{printable(path)} is not a notebook of format 4: {printable(str(error), 200)}."
        raise SandboxError("bad_request", message, hint) from None


def _read_file(path: str, write_history: GuestWriteHistory) -> bytes:
    with (
        _as_sandbox_error(f"Cannot read {path}", "Name a notebook's file."),
        ResolvedPath(absolute_path(path), write_history) as resolved,
    ):
        descriptor = os.open(resolved.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=resolved.descriptor)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "It is not a regular file")
            if status.st_size > MAX_BYTES:
                raise _too_large(path, f"is larger than {format_size(MAX_BYTES)}")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(MAX_BYTES)
        finally:
            os.close(descriptor)


def _too_large(path: str, how: str) -> SandboxError:
    return SandboxError("too_large", f"{printable(path)} {how}.", "Clear its outputs, or split it.")


class Destination(contextlib.AbstractContextManager["Destination"]):
    """Where the executed copy goes. It is checked before any cell runs, and its folder is held open from then on."""

    def __init__(self, output: str | None, notebook: str, write_history: GuestWriteHistory) -> None:
        self._is_named = output is not None
        self._stem = os.path.basename(notebook).removesuffix(".ipynb")
        path = os.path.join(os.path.dirname(notebook), self._stem) if output is None else output
        self._failure = f"Cannot write the executed copy {'as' if output else 'beside'} {output or notebook}"
        with self._write_errors(), contextlib.ExitStack() as undo:
            if output is not None and (output == "-" or not os.path.basename(output)):
                raise OSError(0, "That is not a file's name")
            resolved = undo.enter_context(ResolvedPath(absolute_path(path), write_history, follow=False))
            self._resolved = resolved
            if not os.access(".", os.W_OK, dir_fd=resolved.descriptor):
                raise OSError(0, "That folder is not writable")
            if self._is_named and (present := self._lstat(resolved.name)):
                if not stat.S_ISREG(present.st_mode):
                    raise OSError(0, "That is a symlink, a folder or some other special file")
                if os.path.samestat(present, os.stat(notebook)):
                    raise OSError(0, "That is the notebook itself")
            self._choose_name()
            undo.pop_all()

    def __exit__(self, *_: object) -> None:
        self._resolved.close()

    def write(self, notebook: NotebookNode) -> str:
        """Write the notebook atomically, and return its path."""
        data = wellformed(v4.writes(notebook) + "\n").encode()
        folder = self._resolved.descriptor
        temporary = f".sandbox-run-{secrets.token_hex(8)}"
        with self._write_errors():
            try:
                with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb") as file:
                    file.write(data)
                name = self._choose_name()
                os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(temporary, dir_fd=folder)
        return os.path.join(os.path.dirname(self._resolved.path), name)

    def _choose_name(self) -> str:
        if self._is_named:
            return self._resolved.name
        name = f"{self._stem}.executed.ipynb"
        number = 1
        while self._lstat(name):
            number += 1
            name = f"{self._stem}.executed-{number}.ipynb"
        return name

    def _lstat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=self._resolved.descriptor)
        except FileNotFoundError:
            return None

    def _write_errors(self) -> contextlib.AbstractContextManager[None]:
        return _as_sandbox_error(self._failure, "Name another file with --output.")


@contextlib.contextmanager
def _as_sandbox_error(failure: str, hint: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError("bad_request", printable(f"{failure}: {error.strerror}."), hint) from None
