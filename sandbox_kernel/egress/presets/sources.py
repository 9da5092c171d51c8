"""Reading a tool's settings files, of which only those count that no guest could have written."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ...errors import SandboxError
from .base import Surroundings

T = TypeVar("T")


class Sources:
    """No error quotes a file's content, which may hold a password."""

    def __init__(self, tool: str, where: Surroundings, fix: str) -> None:
        self.tool = tool
        self.where = where
        self.fix = fix
        self.read: list[str] = []
        self.unreadable: list[str] = []

    def counts(self, path: str) -> bool:
        return os.path.isabs(path) and os.path.isfile(path) and self.where.trusted(path)

    def data(self, path: str) -> bytes:
        """Empty for a file that does not count."""
        if not self.counts(path):
            return b""
        try:
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            self.unreadable.append(path)
            return b""

    def text(self, path: str) -> str:
        """Of a file of settings. Bytes that are not UTF-8, as in an old comment, are replaced."""
        if data := self.data(path):
            self.read.append(path)
        return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")

    def document(self, path: str, decode: Callable[[str], Any], shape: type[T]) -> T:
        """`decode` is one of msgspec's."""
        text = self.text(path)
        try:
            return msgspec.convert((decode(text) if text else None) or {}, shape, strict=False)
        except msgspec.ValidationError as error:
            raise self.malformed(path, str(error)) from None  # names types and keys, not values
        except (msgspec.DecodeError, ValueError):
            raise self.malformed(path, "the syntax is wrong") from None

    def malformed(self, path: str, why: str) -> SandboxError:
        return SandboxError("bad_settings", f"{self.tool}'s settings in {path} cannot be read: {why}.", self.fix)


def listed(folder: str, *endings: str) -> list[str]:
    """The paths in a folder such as `sources.list.d`, in order."""
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(endings or "")]
    except OSError:
        return []
