"""Saying why a cell failed on a path, when the sandbox is the reason. Nothing here knows what the host has."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..text import printable
from ..views.shapes import command
from ..wire import records

_OWN = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/sandbox/env")
_IN_WORDS = re.compile(r"""['"]([^'"\n]*/[^'"\n]*)['"]|((?:~|\.{0,2}|[\w.-]+)/[^\s'",:;]*[\w/])""")
_ABOUT_A_PATH = re.compile(
    r"no such file|no files found|\b(file|path|folder|directory)\b.*(not found|does not exist)|non-?existent directory",
    re.IGNORECASE,
)


def explain(error: BaseException, status: Callable[[], dict[str, Any]]) -> str | None:
    for cause in _chain(error):
        is_read_only = isinstance(cause, OSError) and cause.errno == errno.EROFS
        is_missing = isinstance(cause, FileNotFoundError) or _ABOUT_A_PATH.search(str(cause)[:1000])
        if (is_read_only or is_missing) and (path := _path_of(cause)):
            found = status()
            hint = (_read_only(path, found) if is_read_only else None) or _outside(path, found)
            return hint and printable(hint)
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(5):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _path_of(error: BaseException) -> str | None:
    named = getattr(error, "filename", None) if isinstance(error, OSError) else None
    if not isinstance(named, (str, bytes, os.PathLike)):
        text = str(error)[:1000]
        found = None if "://" in text or isinstance(error, ImportError) else _IN_WORDS.search(text)
        named = found and (found[1] or found[2])
    return os.path.realpath(os.path.expanduser(os.fsdecode(named))) if named else None


def _read_only(path: str, status: dict[str, Any]) -> str | None:
    top = status["workspace"]
    if _within(path, "/workspace") and not _within(path, top):
        path = top + path[len("/workspace") :]
    for protected in status["protected"]:
        if _within(path, protected):
            entry = os.path.relpath(protected, top) if _within(protected, top) else os.path.basename(protected)
            return (
                f"{protected} is read-only here, because programs outside the sandbox run what is in it. "
                f'To allow writing, add "{entry}" to `unprotect` in sandbox.toml and restart the kernel.'
            )
    for mount in status["mounts"]:
        if _within(path, mount["target"]) and mount["mode"] == "ro":
            return f'{mount["target"]} is mounted read-only. To write there, mount it with --rw or mode = "rw".'
    if _within(path, top):
        return f'{top} is read-only, because sandbox.toml says workspace = "ro".'
    return None


def _outside(path: str, status: dict[str, Any]) -> str | None:
    top, home = status["workspace"], os.environ.get("HOME", "/sandbox/home")
    visible = (top, "/workspace", *_OWN, *(mount["target"] for mount in status["mounts"]))
    if status["workspace_mode"] == "none" or any(_within(path, folder) for folder in visible):
        return None
    parent = os.path.dirname(path)
    # A folder that is here, and does not merely lead to the workspace, is the sandbox's own.
    if os.path.isdir(parent) and (parent == "/tmp" or not (_within(top, parent) or parent == home)):
        return None
    users_home = os.environ.get(records.HOME_VARIABLE, "/")
    if _within(path, home):
        path, parent = (users_home + part[len(home) :] for part in (path, parent))
    is_a_file = bool(os.path.splitext(path)[1])
    source = parent if is_a_file and not (_within(top, parent) or _within(users_home, parent)) else path
    why = f"{path} is outside the sandbox, which sees only {top}."
    is_personal = source.startswith(f"{users_home}/.")
    if _within(top, source) or is_personal:
        return why
    share = command(["jupyter", "sandbox", "mount", source, "--for", status["cwd"]])
    return f"{why} If the code should read it, run `{share}` in a terminal and restart the kernel."


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
