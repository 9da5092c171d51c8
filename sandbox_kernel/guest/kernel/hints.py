"""Hints that say why a cell failed on a path, when the sandbox is the reason.

This code cannot see the host's files, so a hint never says that a file exists there.
"""

from __future__ import annotations

import errno
import linecache
import os
import re
import site
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ...text import printable
from ...views.formatting import shell_command
from ...wire import records

_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/sandbox/env")
_PATH_IN_TEXT = re.compile(r"""['"]([^'"\n]*/[^'"\n]*)['"]|((?:~|\.{0,2}|[\w.-]+)/[^\s'",:;]*[\w/])""")
_QUOTED = re.compile(r"""['"]([^'"\n]+)['"]""")
_WORD = re.compile(r"""[^\s'"<>|&;=()]+""")
_REDIRECTION = re.compile(r"""(?:>|\btee(?: -a)? )\s*['"]?([^\s'"<>|&;]+)""")
_PIP_INSTALL = re.compile(r"(\S*(?:pip|python)[\d.]*) (?:-m pip )?(?:-\S+ )*install\b(.*)")
_NO_DATABASE = "unable to open database file"
_ABOUT_A_PATH = re.compile(
    r"no such file|no files found|\b(file|path|folder|directory)\b.*(not found|does not exist)|non-?existent directory",
    re.IGNORECASE,
)

GetStatus = Callable[[], dict[str, Any]]
"""Asks the gateway for the sandbox's status. It is called only when a hint looks likely."""


def explain(error: BaseException, get_status: GetStatus) -> str | None:
    """Return the hint for a cell's exception, if the sandbox is its cause."""
    if hint := _explain_rename(error, get_status):
        return hint
    for cause in _chain(error):
        number = cause.errno if isinstance(cause, OSError) else None
        text = str(cause)[:1000]
        if _NO_DATABASE in text:
            return explain_paths(_paths_at_fault(cause), get_status)
        is_missing = isinstance(cause, FileNotFoundError) or _ABOUT_A_PATH.search(text)
        is_read_only = number == errno.EROFS or "Read-only file system" in text
        is_refused = is_read_only or number == errno.EACCES or "Permission denied" in text
        if number == errno.EBUSY:  # a rename over a mount, or its removal
            return _explain_masked(reversed(_named_paths(cause)), get_status)
        if (is_refused or is_missing) and (path := _path_of(cause)):
            if is_refused and (hint := _explain_masked([path], get_status)):
                return hint
            status = get_status()
            hint = _explain_read_only(path, status) if is_read_only else None
            if not hint and is_refused:
                hint = _explain_parent_folder(path, status)
            if not hint and (is_read_only or is_missing):
                hint = _explain_outside(path, status)
            return printable(hint) if hint else None
    return None


def explain_commands(cell: str, get_status: GetStatus) -> str | None:
    """Return the hint for a cell whose last `!` command failed, if the sandbox is the likely cause."""
    commands = [line.strip()[1:] for line in cell.splitlines() if line.lstrip().startswith(("!", "%pip "))]
    if not commands:
        return None
    command = commands[-1]
    words = _WORD.findall(command)
    hint = None
    if install := _PIP_INSTALL.search(command):
        hint = _explain_pip(install, get_status)
    if not hint and (written := _REDIRECTION.findall(command)):
        hint = _explain_masked(written, get_status)
    if not hint and words[:1] == ["mv"]:
        hint = _explain_mounted_folder(words[1:-1], get_status)
    return hint or explain_paths((word for word in words if word.startswith(("/", "../", "~/"))), get_status)


def explain_paths(paths: Iterable[str], get_status: GetStatus) -> str | None:
    """Return the hint for the first of these paths that is missing from a folder that only leads to a mount."""
    missing = [path for path in map(_resolved, paths) if not os.path.lexists(path)]
    status = get_status() if missing else {}
    for path in missing:
        if hint := _explain_parent_folder(path, status):
            return printable(hint)
    return None


def _explain_pip(install: re.Match[str], get_status: GetStatus) -> str | None:
    """Explain an install with --user, or into a protected environment."""
    program, arguments = install.groups()
    instead = "`%pip install NAME` installs a package for this notebook."
    if "/" in program:
        status = get_status()
        folder = _in_workspace(os.path.dirname(program), status)
        is_protected = any(_within(folder, protected) for protected in status["protected"])
        return printable(f"{_explain_read_only(folder, status)} {instead}") if is_protected else None
    if "--user" in arguments.split() and not site.ENABLE_USER_SITE:
        return f"Leave out --user: the sandbox has a Python environment of its own. {instead}"
    return None


def _explain_rename(error: BaseException, get_status: GetStatus) -> str | None:
    """Explain a rename that failed because a folder on the way to a masked or protected file is a mount."""
    if isinstance(error, OSError) and error.errno == errno.EXDEV:
        paths = _named_paths(error)
        folders = [str(folder) for path in paths for folder in (Path(_resolved(path)), *Path(_resolved(path)).parents)]
        return _explain_mounted_folder(folders, get_status)
    # After a refused rename, shutil.move copies the folder, and then fails to delete it.
    busy = (cause for cause in _chain(error) if isinstance(cause, OSError) and cause.errno == errno.EBUSY)
    return _explain_mounted_folder([path for cause in busy for path in _named_paths(cause)], get_status)


def _explain_mounted_folder(paths: list[str], get_status: GetStatus) -> str | None:
    """Return the hint for the first of these paths that is a folder on the way to a masked or protected file."""
    if not paths:
        return None
    status = get_status()
    for folder in (_in_workspace(path, status) for path in paths):
        if not any(_within(os.path.dirname(folder), root) for root in _shared_folders(status)):
            continue
        masked = [path for path in status["masked"] if _within(os.path.dirname(path), folder)]
        protected = [path for path in status["protected"] if _within(os.path.dirname(path), folder)]
        if not (masked or protected):
            continue
        why = f"hide the keys in {masked[0]}" if masked else f"keep {protected[0]} read-only"
        hint = (
            f"{folder} is a mount of its own here, to {why}. So the code cannot rename, move or delete that folder: "
            "do that in the file browser or a terminal. To move other files into it or out of it, use shutil.move, "
            "not rename or replace."
        )
        if masked:
            hint += (
                " A copy made in the sandbox, as by a failed shutil.move, has only placeholders for the keys, "
                f"so keep {masked[0]}."
            )
        return printable(hint)
    return None


def _shared_folders(status: dict[str, Any]) -> list[str]:
    """List the workspace and the targets of the mounts."""
    return [status["workspace"], *(mount["target"] for mount in status["mounts"])]


def _named_paths(error: BaseException) -> list[str]:
    """List the paths that an OSError names, the source first."""
    named = (getattr(error, "filename", None), getattr(error, "filename2", None))
    return [os.fsdecode(path) for path in named if isinstance(path, (str, bytes, os.PathLike))]


def _in_workspace(path: str, status: dict[str, Any]) -> str:
    """Resolve a path, and spell one under /workspace with the workspace's own path."""
    path = _resolved(path)
    workspace: str = status["workspace"]
    return (
        workspace + path[len("/workspace") :] if _within(path, "/workspace") and not _within(path, workspace) else path
    )


def _paths_at_fault(error: BaseException) -> Iterator[str]:
    """Yield the paths in the lines that raised the error, written out or in variables. SQLite's errors name none."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        line = linecache.getline(frame.f_code.co_filename, number)
        yield from _QUOTED.findall(line.replace("sqlite:///", ""))
        for name in re.findall(r"\w+", line):
            value = frame.f_locals.get(name, frame.f_globals.get(name))
            for item in value[:1] if isinstance(value, (list, tuple)) else [value]:
                if isinstance(item, (str, os.PathLike)) and "\0" not in os.fspath(item):
                    yield os.fspath(item)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its first few causes."""
    for _ in range(5):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _path_of(error: BaseException) -> str | None:
    """Return the path that an error is about, from its `filename` or else from its message."""
    path = getattr(error, "filename", None) if isinstance(error, OSError) else None
    if not isinstance(path, (str, bytes, os.PathLike)):
        text = str(error)[:1000]
        match = _PATH_IN_TEXT.search(text)
        if not match or "://" in text or isinstance(error, ImportError):
            return None
        path = match[1] or match[2]
    return _resolved(os.fsdecode(path)) if path else None


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _on_host(path: str) -> str:
    """Return what a path under the sandbox's ~ means on the host. Any other stays as it is."""
    for home in (records.HOME_LINKS, os.environ.get("HOME", "/sandbox/home")):
        if _within(path, home):
            return os.environ.get(records.HOME_VARIABLE, "/") + path[len(home) :]
    return path


def _explain_parent_folder(path: str, status: dict[str, Any]) -> str | None:
    """Explain a path whose folder exists only to lead to the workspace or to a mount."""
    workspace = status["workspace"]
    parent = os.path.dirname(path)
    shared = _shared_folders(status)
    only_leads_to_mount = _within(parent, records.HOME_LINKS) or any(_within(folder, parent) for folder in shared)
    if not only_leads_to_mount or parent == "/tmp" or any(_within(path, folder) for folder in (*shared, "/workspace")):
        return None
    if status["workspace_mode"] == "none":
        return None
    share = shell_command(["jupyter", "sandbox", "mount", "FOLDER", "--rw", "--for", status["cwd"]])
    return (
        f"{_on_host(path)} is outside the sandbox, which sees only {workspace}, so it cannot be opened or saved there. "
        f"Use a path in the notebook's folder. Or put it in a folder of its own, run `{share}` in a terminal "
        "and restart the kernel."
    )


def _explain_masked(paths: Iterable[str], get_status: GetStatus) -> str | None:
    """Explain a refused write, if one of these paths is a file that the code sees without its credentials."""
    status = get_status()
    for path in (_in_workspace(each, status) for each in paths):
        if path in status["masked"]:
            return printable(
                f"{path} is read-only here, because it holds keys that the code sees only as placeholders. Edit it "
                f'outside the sandbox. Or add "{os.path.basename(path)}" to `unprotect` in sandbox.toml and restart '
                "the kernel, which lets the code read the keys."
            )
    return None


def _explain_read_only(path: str, status: dict[str, Any]) -> str | None:
    """Explain a refused write to a protected file, a read-only mount or a read-only workspace."""
    workspace = status["workspace"]
    path = _in_workspace(path, status)
    for protected in status["protected"]:
        if _within(path, protected):
            entry = (
                os.path.relpath(protected, workspace) if _within(protected, workspace) else os.path.basename(protected)
            )
            return (
                f"{protected} is read-only here, because programs outside the sandbox run what is in it. "
                f'To allow writing, add "{entry}" to `unprotect` in sandbox.toml and restart the kernel.'
            )
    for mount in status["mounts"]:
        if _within(path, mount["target"]) and mount["mode"] == "ro":
            return f'{mount["target"]} is mounted read-only. To write there, mount it with --rw or mode = "rw".'
    if _within(path, workspace):
        return f'{workspace} is read-only, because sandbox.toml says workspace = "ro".'
    return None


def _explain_outside(path: str, status: dict[str, Any]) -> str | None:
    """Explain a path that is outside everything that the sandbox sees."""
    workspace = status["workspace"]
    home = os.environ.get("HOME", "/sandbox/home")
    visible = (*_shared_folders(status), "/workspace", *_SYSTEM_FOLDERS)
    if _within(path, records.HOME_LINKS):
        path = _on_host(path)
    if status["workspace_mode"] == "none" or any(_within(path, folder) for folder in visible):
        return None
    parent = os.path.dirname(path)
    # A folder that is here, and does not merely lead to the workspace, is the sandbox's own.
    if os.path.isdir(parent) and (parent == "/tmp" or not (_within(workspace, parent) or parent == home)):
        return None
    users_home = os.environ.get(records.HOME_VARIABLE, "/")
    path = _on_host(path)
    parent = os.path.dirname(path)
    is_a_file = bool(os.path.splitext(path)[1])
    source = parent if is_a_file and not (_within(workspace, parent) or _within(users_home, parent)) else path
    why = f"{path} is outside the sandbox, which sees only {workspace}."
    is_personal = source.startswith(f"{users_home}/.")
    if _within(workspace, source) or is_personal:
        return why
    share = shell_command(["jupyter", "sandbox", "mount", source, "--for", status["cwd"]])
    return f"{why} If the code should read it, run `{share}` in a terminal and restart the kernel."


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
