"""Choosing the folder that a guest works in."""

import logging
import os
import stat
from dataclasses import dataclass, replace

from ..errors import SandboxError
from ..hostfs.file_info import path_on_disk
from ..hostfs.symlinks import resolve
from ..policy.folders import WORKSPACE, HostFolders, path_and_parents
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from .pins import PinnedPath

log = logging.getLogger(__name__)

DEDICATED = "sandbox-workspace"


@dataclass(frozen=True)
class Workspace:
    """The folder that a guest works in."""

    path: str
    """The path on the host, with no symlink in it."""
    inode: tuple[int, int]
    shared: bool
    """True for a folder of the user's, and False for the sandbox's own."""
    mode: str = "rw"
    subfolder: str = ""
    """The working directory below `path`. It is empty, or begins with a slash."""
    alias: str | None = None
    """The path that the user gave, if it leads here through a symlink."""
    notice: str | None = None
    wanted: str = ""
    """The path that the caller asked for."""
    resolved: str = ""
    """Where that path led when the workspace was chosen."""
    seen_at: str | None = None
    """The path at which a running box still shows the folder, after it has been moved on the host."""

    @property
    def guest_path(self) -> str:
        """The workspace's path in the box."""
        return (self.seen_at or self.path) if self.shared else WORKSPACE

    @property
    def cwd(self) -> str:
        return self.guest_path + self.subfolder


def own(path: str, mode: str) -> Workspace:
    """Create a workspace that belongs to the sandbox."""
    os.makedirs(path, exist_ok=True)
    path = os.path.realpath(path)
    return Workspace(path, PinnedPath(path).inode, False, mode)


def choose(requested: str, profile: Profile, host: HostFolders, write_history: GuestWriteHistory) -> Workspace:
    """Choose the requested folder or its repository, creating it if needed. If it is unsafe, use a dedicated folder."""
    if not os.path.isabs(requested):
        raise SandboxError(
            "bad_workspace", f"The workspace {requested!a} is not an absolute path.", "Give its full path."
        )
    tidied = "/" + os.path.normpath(requested).lstrip("/")
    resolved = resolve(tidied, write_history)
    folder = path_on_disk(resolved)
    if why := host.unsafe_to_write(folder):
        space = _dedicated(folder, why, profile.workspace, host)
    else:
        _create(folder)
        alias = tidied if tidied != folder else None
        space = Workspace(folder, PinnedPath(folder).inode, True, profile.workspace, alias=alias)
        if profile.workspace_root == "project":
            space = _project(space, host)
    return replace(space, wanted=requested, resolved=resolved)


def _project(space: Workspace, host: HostFolders) -> Workspace:
    """Widen a workspace to the repository that holds it, if there is one that is safe to share."""
    folders = path_and_parents(space.path)
    top = next(
        (folder for folder in folders if any(os.path.lexists(f"{folder}/{name}") for name in (".git", ".hg"))), None
    )
    if top == space.path:
        return space
    if top is None:
        return replace(space, notice=f"{space.path} is not in a repository, so only that folder is shared.")
    if why := host.unsafe_to_write(top):
        return replace(space, notice=f"The repository {top} {why}, so only {space.path} is shared.")
    return Workspace(top, PinnedPath(top).inode, True, space.mode, subfolder=space.path.removeprefix(top))


def _dedicated(folder: str, why: str, mode: str, host: HostFolders) -> Workspace:
    """Make a dedicated workspace inside the unsafe folder, or else in the home folder."""
    for parent in dict.fromkeys((*([folder] if folder != "/" else []), *host.homes[:1])):
        dedicated = os.path.join(parent, DEDICATED)
        if host.unsafe_to_write(dedicated) is None and _claim(dedicated):
            notice = (
                f"{folder} {why}, so it is not shared with the sandbox. The kernel works in {dedicated} "
                "instead. Put your files there, or move the notebook to a folder of its own."
            )
            log.debug("Using %r as the workspace, because %r %s", dedicated, folder, why)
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
    """Create a folder, and check that it is ours. In a shared place such as /tmp, somebody else may own the name."""
    try:
        os.makedirs(folder, exist_ok=True)
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
