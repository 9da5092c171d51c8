"""Choosing the folder that a guest may write, and holding on to it so that it cannot be swapped."""

import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from ...errors import SandboxError
from ...policy.folders import WORKSPACE, HostFolders, within

DEDICATED = "sandbox-workspace"

Marked = Mapping[str, float]
"""Each folder that a guest could ever write, and since when."""


@dataclass(frozen=True)
class Workspace:
    path: str
    """On the host, with no link in it."""
    inode: tuple[int, int]
    shared: bool
    """A folder of the user's, rather than the sandbox's own."""
    alias: str | None = None
    """The path that the user gave, if it leads here through a link."""
    notice: str | None = None

    @property
    def inside(self) -> str:
        return self.path if self.shared else WORKSPACE


class Pin:
    """An open file or folder that was reached without following any link."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open("/", os.O_PATH if hasattr(os, "O_PATH") else os.O_RDONLY)
        try:
            for name in PurePosixPath(path).parts[1:]:
                step = os.open(name, getattr(os, "O_PATH", 0) | os.O_NOFOLLOW, dir_fd=self.descriptor)
                os.close(self.descriptor)
                self.descriptor = step
                if stat.S_ISLNK(os.fstat(step).st_mode):
                    raise OSError(0, "a link has taken its place")
        except OSError as error:
            self.close()
            raise moved(path, error.strerror or "") from None
        found = os.fstat(self.descriptor)
        self.inode = found.st_dev, found.st_ino

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    __del__ = close


def moved(path: str, how: str) -> SandboxError:
    return SandboxError(
        "workspace_moved",
        f"{path} is no longer the folder that the sandbox was given ({how}).",
        "Check what replaced it. Then shut the kernel down and start a new one.",
    )


def marked_folder(path: str, marked: Marked) -> str | None:
    """The outermost marked folder that `path` lies in."""
    return next((str(parent) for parent in reversed(PurePosixPath(path).parents) if str(parent) in marked), None)


def own(path: str) -> Workspace:
    os.makedirs(path, exist_ok=True)
    path = os.path.realpath(path)
    return Workspace(path, Pin(path).inode, shared=False)


def choose(wanted: str, host: HostFolders, marked: Marked) -> Workspace:
    """The wanted folder, created if need be; or, where that is unsafe, a dedicated one."""
    if not os.path.isabs(wanted):
        raise SandboxError("bad_workspace", f"The workspace {wanted!a} is not an absolute path.", "Give its full path.")
    wanted = "/" + os.path.normpath(wanted).lstrip("/")
    folder = resolve(wanted, marked)
    why = host.unsafe_to_write(folder)
    if why is None:
        _create(folder)
        return Workspace(folder, Pin(folder).inode, True, alias=wanted if wanted != folder else None)
    for parent in dict.fromkeys((*([folder] if folder != "/" else []), *host.homes[:1])):
        dedicated = os.path.join(parent, DEDICATED)
        if host.unsafe_to_write(dedicated) is None and _claim(dedicated):
            notice = (
                f"{folder} {why}, so it is not shared with the sandbox. The kernel works in {dedicated} "
                "instead. Put your files there, or move the notebook to a folder of its own."
            )
            return Workspace(dedicated, Pin(dedicated).inode, True, notice=notice)
    raise SandboxError(
        "bad_workspace",
        f"{folder} {why}, so it cannot be a workspace, and no {DEDICATED} folder could be made in its place.",
        "Move the notebook to a folder of its own.",
    )


def resolve(path: str, marked: Marked) -> str:
    """Like `os.path.realpath`, but refuses a link that a guest could have made to lead out of its folder."""
    current = "/"
    pending = list(reversed(PurePosixPath(path).parts[1:]))
    links = 0
    while pending:
        current = os.path.normpath(os.path.join(current, pending.pop()))
        if not os.path.islink(current):
            continue
        links += 1
        if links > 40:
            raise SandboxError("bad_workspace", f"{path} is a loop of links.", "Remove the link.")
        target = os.readlink(current)
        _check_link(current, target, marked)
        pending += reversed([part for part in target.split("/") if part])
        current = "/" if target.startswith("/") else os.path.dirname(current)
    return current


def _check_link(link: str, target: str, marked: Marked) -> None:
    changed, destination = os.lstat(link).st_ctime, os.path.realpath(link)
    for folder in map(str, PurePosixPath(link).parents):
        if folder not in marked or within(destination, folder):
            continue
        # Moving a folder changes where a relative link in it leads, and leaves the link's own time alone.
        fixed = target.startswith("/") or os.path.dirname(link) == folder
        if not (fixed and changed < marked[folder]):
            raise SandboxError(
                "bad_workspace",
                f"{link} is a link that sandboxed code may have made, and it leads out to {destination}.",
                "If the link is yours, open the notebook by its real path.",
            )


def _create(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SandboxError("bad_workspace", f"{folder} cannot be the workspace: {cause}.", "Name a folder.") from None


def _claim(folder: str) -> bool:
    """In a shared place such as /tmp, the name may belong to somebody else."""
    try:
        os.makedirs(folder, exist_ok=True)
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
