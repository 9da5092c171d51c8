"""Choosing the folder that a guest works in."""

import os
import stat
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from ..errors import SandboxError
from ..hostfs.file_info import path_on_disk
from ..hostfs.symlinks import resolve
from ..policy.folders import WORKSPACE, HostFolders
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from .pins import PinnedPath

DEDICATED = "sandbox-workspace"


@dataclass(frozen=True)
class Workspace:
    path: str
    """On the host, with no link in it."""
    inode: tuple[int, int]
    shared: bool
    """A folder of the user's, rather than the sandbox's own."""
    mode: str = "rw"
    subfolder: str = ""
    """The way from there to the working directory: nothing, or a path that begins with a slash."""
    alias: str | None = None
    """The path that the user gave, if it leads here through a link."""
    notice: str | None = None
    wanted: str = ""
    resolved: str = ""
    """The folder that it was chosen for, and where that path then led."""
    seen_at: str | None = None
    """Where a running box still shows it, after it has been moved on the host."""

    @property
    def guest_path(self) -> str:
        return (self.seen_at or self.path) if self.shared else WORKSPACE

    @property
    def cwd(self) -> str:
        return self.guest_path + self.subfolder


def own(path: str, mode: str) -> Workspace:
    os.makedirs(path, exist_ok=True)
    path = os.path.realpath(path)
    return Workspace(path, PinnedPath(path).inode, False, mode)


def choose(wanted: str, profile: Profile, host: HostFolders, marks: GuestWriteHistory) -> Workspace:
    """The wanted folder, created if need be, or its project; or, where that is unsafe, a dedicated folder."""
    if not os.path.isabs(wanted):
        raise SandboxError("bad_workspace", f"The workspace {wanted!a} is not an absolute path.", "Give its full path.")
    tidied = "/" + os.path.normpath(wanted).lstrip("/")
    resolved = resolve(tidied, marks)
    return replace(_choose(tidied, path_on_disk(resolved), profile, host), wanted=wanted, resolved=resolved)


def _choose(wanted: str, folder: str, profile: Profile, host: HostFolders) -> Workspace:
    if why := host.unsafe_to_write(folder):
        return _dedicated(folder, why, profile.workspace, host)
    _create(folder)
    space = Workspace(
        folder, PinnedPath(folder).inode, True, profile.workspace, alias=wanted if wanted != folder else None
    )
    return _project(space, host) if profile.workspace_root == "project" else space


def _project(space: Workspace, host: HostFolders) -> Workspace:
    folders = map(str, (space.path, *PurePosixPath(space.path).parents))
    top = next((f for f in folders if any(os.path.lexists(f"{f}/{name}") for name in (".git", ".hg"))), None)
    if top == space.path:
        return space
    if top is None:
        return replace(space, notice=f"{space.path} is not in a repository, so only that folder is shared.")
    if why := host.unsafe_to_write(top):
        return replace(space, notice=f"The repository {top} {why}, so only {space.path} is shared.")
    return Workspace(top, PinnedPath(top).inode, True, space.mode, subfolder=space.path.removeprefix(top))


def _dedicated(folder: str, why: str, mode: str, host: HostFolders) -> Workspace:
    for parent in dict.fromkeys((*([folder] if folder != "/" else []), *host.homes[:1])):
        dedicated = os.path.join(parent, DEDICATED)
        if host.unsafe_to_write(dedicated) is None and _claim(dedicated):
            notice = (
                f"{folder} {why}, so it is not shared with the sandbox. The kernel works in {dedicated} "
                "instead. Put your files there, or move the notebook to a folder of its own."
            )
            return Workspace(dedicated, PinnedPath(dedicated).inode, True, mode, notice=notice)
    raise SandboxError(
        "bad_workspace",
        f"{folder} {why}, so it cannot be a workspace, and no {DEDICATED} folder could be made in its place.",
        "Move the notebook to a folder of its own.",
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
