"""Reading a tool's settings files, of which only those count that no guest could have written."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from ...errors import SandboxError
from .base import Login, PresetContext, basic_login

_MACRO = re.compile(r"^[ \t]*macdef\s.*?(?:\n\s*\n|\Z)", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_WORD = re.compile(r'"((?:[^"\\\n]|\\.)*)"|(\S+)')


def parse_netrc(text: str) -> list[tuple[str, Login]]:
    """Each machine with its login, in order. The `default` entry is left out: it was not meant for any one mirror."""
    found = _WORD.findall(_COMMENT.sub("", _MACRO.sub("", text)))
    words = (bare or re.sub(r"\\(.)", r"\1", quoted) for quoted, bare in found)
    entries: list[dict[str, str]] = [{}]
    for word in words:
        if word in ("machine", "default"):
            entries.append({})
        if word in ("machine", "login", "password", "account"):
            entries[-1][word] = next(words, "")
    return [
        (entry["machine"], basic_login(entry.get("login", ""), entry.get("password", "")))
        for entry in entries
        if entry.get("machine") and (entry.get("login") or entry.get("password"))
    ]


T = TypeVar("T")


def find_program(name: str, where: PresetContext, also: Iterable[str] = ()) -> str | None:
    """The real path of a program on the caller's PATH, or else in one of `also`, that no guest could have written."""
    for folder in (*where.variables.get("PATH", os.defpath).split(":"), *also):
        path = os.path.join(folder, name)
        runs = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK)
        # The folder too, or a guest's link could choose among the host's programs.
        if runs and where.trusted(folder) and where.trusted(path):
            return os.path.realpath(path)
    return None


def cache_until_changed(learn: Callable[[str], T]) -> Callable[[str], T]:
    """Keep what is learnt from a file for as long as the file stays the same. A failure is not kept."""

    @functools.lru_cache(maxsize=16)
    def kept(path: str, version: tuple[int, ...]) -> T:
        return learn(path)

    def current(path: str) -> T:
        found = os.stat(path)
        return kept(path, (found.st_mtime_ns, found.st_size, found.st_ino))

    return current


class ConfigFiles:
    """No error quotes a file's content, which may hold a password."""

    def __init__(self, tool: str, where: PresetContext, fix: str) -> None:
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


def list_folder(folder: str, *endings: str) -> list[str]:
    """The paths in a folder such as `sources.list.d`, in order."""
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(endings or "")]
    except OSError:
        return []
