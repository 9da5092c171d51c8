"""Following a path as the system would, except through a link that a guest made to lead out of its folder."""

import contextlib
import errno
import os
import shlex
import stat
from dataclasses import dataclass
from typing import Self

from ..errors import SandboxError
from ..policy.autorun_files import is_in_autorun_file
from ..policy.folders import within
from ..text import printable
from .file_info import birth_time
from .write_history import WriteHistory, WriteWindow, inode_key, inode_of

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_LINKS = 40
_open = os.open
"""From before any link guard wraps it."""


class GuestSymlinkError(SandboxError):
    def __init__(self, link: str, destination: str, why_assumed: str = "") -> None:
        hint = f"Delete it. Or, if you made it, run `jupyter sandbox trust-link {shlex.quote(link)}` in a terminal."
        super().__init__(
            "guest_link",
            printable(f"{link} is a link that sandboxed code may have made, and it leads to {destination}."),
            printable(" ".join([*why_assumed.splitlines(), hint])),
        )


@dataclass(frozen=True)
class _Suspect:
    link: str
    folder: str
    """The workspace of a guest that may have made it."""
    assumed_because: str
    """Why that folder is only assumed to be a workspace, if it is."""


class ResolvedPath:
    """The folder that holds what `path` names, held open, so that nothing on the way can be swapped later.

    Use `name` relative to `descriptor`, and without following links. If a folder on the way is missing,
    `path` is still known, and `descriptor` raises the error.
    """

    def __init__(self, path: str, marks: WriteHistory, follow: bool = True) -> None:
        """`path` is absolute. `follow` says whether a link at its very end is followed."""
        self.name = "."
        self.entered: set[str] = set()
        """Every folder on the way, those that a link then led out of included."""
        self._marks = marks
        self._folders = [("/", _open("/", _FOLDER))]
        self._missing: OSError | None = None
        try:
            suspects = self._walk(path, follow)
            self.path = os.path.normpath(os.path.join(self._folders[-1][0], self.name))
            """With no link in it."""
            for suspect in suspects:
                if not self._is_harmless(suspect):
                    raise GuestSymlinkError(suspect.link, self.path, suspect.assumed_because)
        except BaseException:
            self.close()
            raise

    @property
    def descriptor(self) -> int:
        if self._missing:
            raise self._missing
        return self._folders[-1][1]

    def workspaces(self) -> dict[str, list[WriteWindow]]:
        """The folders on the way that a guest could ever write."""
        found = ((path, self._marks.windows(path, inode_of(os.fstat(folder)))) for path, folder in self._folders)
        return {path: visits for path, visits in found if visits}

    def read_symlink(self) -> tuple[str, list[str]]:
        """Return the text of the link that the walk ended at, and the workspaces whose guests may have made it."""
        return self.inspect_symlink(self.descriptor, self.path)

    def inspect_symlink(
        self, folder: int, path: str, workspaces: dict[str, list[WriteWindow]] | None = None
    ) -> tuple[str, list[str]]:
        """Do the same for the link at `path`, which is in or below the last folder. `folder` is the one that holds it.

        Pass `workspaces()` to save looking them up for each of many links.
        """
        workspaces = self.workspaces() if workspaces is None else workspaces
        text, makers = _read_link(folder, path, workspaces)
        return text, [maker for maker in makers if not self._is_recorded(maker, path, text)]

    def record_as_users(self, text: str) -> None:
        """Record that the user made the link that the walk ended at, with this text."""
        for workspace in self.workspaces():
            name = os.path.relpath(self.path, workspace)
            self._marks.own_links.change(workspace, self.inode_key(workspace), {name: text})

    def inode_key(self, folder: str) -> str:
        """Return how the records name the inode of a folder on the way."""
        return inode_key(inode_of(os.fstat(dict(self._folders)[folder])))

    def close(self) -> None:
        self._go_up(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _walk(self, path: str, follow: bool) -> list[_Suspect]:
        suspects: list[_Suspect] = []
        pending, links = _names(path), 0
        while pending:
            name = pending.pop()
            here, folder = self._folders[-1]
            if name == "..":
                self._go_up(max(1, len(self._folders) - 1))
                continue
            if pending:
                try:
                    self._folders.append((os.path.join(here, name), _open(name, _FOLDER, dir_fd=folder)))
                    self.entered.add(self._folders[-1][0])
                    continue
                except OSError as error:
                    self._missing = OSError(error.errno, error.strerror, path)
            if not (pending or follow) or not _is_link(folder, name):
                self.name = "/".join((name, *reversed(pending)))
                break
            self._missing, links = None, links + 1
            if links > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            link = os.path.join(here, name)
            workspaces = self.workspaces()
            target, makers = self.inspect_symlink(folder, link, workspaces)
            for maker in makers:
                assumed_because = max(visit.assumed_because for visit in workspaces[maker])
                suspects.append(_Suspect(link, maker, assumed_because))
            pending += _names(target)
            if target.startswith("/"):
                self._go_up(1)
        return suspects

    def _go_up(self, depth: int) -> None:
        while len(self._folders) > depth:
            os.close(self._folders.pop()[1])

    def _is_recorded(self, workspace: str, path: str, text: str) -> bool:
        with contextlib.suppress(SandboxError):  # without the records, the link stays a suspect
            name = os.path.relpath(path, workspace)
            return self._marks.own_links.has(workspace, self.inode_key(workspace), name, text)
        return False

    def _is_harmless(self, suspect: _Suspect) -> bool:
        """Whether the guest could have read and written the destination itself."""
        if suspect.assumed_because or not within(self.path, suspect.folder):
            return False
        shared = os.path.commonpath((suspect.link, self.path))
        protected = self._marks.protected_holding(self.path)
        return not is_in_autorun_file(self.path.removeprefix(shared)) and (
            protected is None or within(suspect.link, protected)
        )


def _read_link(folder: int, path: str, workspaces: dict[str, list[WriteWindow]]) -> tuple[str, list[str]]:
    """Return a link's text, and those of the workspaces around it whose guests may have made it, by its times."""
    parent, name = os.path.split(path)
    before = os.lstat(name, dir_fd=folder)
    target = os.readlink(name, dir_fd=folder)
    if not workspaces:
        return target, []
    born = birth_time(folder, name)
    after = os.lstat(name, dir_fd=folder)
    swapped = (before.st_ino, before.st_ctime_ns) != (after.st_ino, after.st_ctime_ns)
    # Moving a folder leaves the times of the links in it alone, and so a guest can choose where this one leads.
    # It cannot move the workspace itself.
    movable = not target.startswith("/") and _names(target)[:1] == [".."]

    def is_during(visit: WriteWindow) -> bool:
        if born is None:  # a later chown or rename would hide when it was made
            return visit.covers(min(after.st_ctime, visit.ended))
        return visit.covers(born) or visit.covers(after.st_ctime)

    return target, [
        workspace
        for workspace, visits in workspaces.items()
        if swapped or (movable and workspace != parent) or any(map(is_during, visits))
    ]


def resolve(path: str, marks: WriteHistory) -> str:
    """Like `os.path.realpath`, but raises GuestLink."""
    try:
        with ResolvedPath(path, marks) as walk:
            return walk.path
    except OSError as error:
        raise SandboxError(
            "bad_workspace", f"{path} cannot be followed: {error.strerror}.", "Check its links."
        ) from None


def _names(path: str) -> list[str]:
    """Last first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _is_link(folder: int, name: str) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode)
    except OSError:
        return False
