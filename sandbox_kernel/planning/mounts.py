"""Where the workspace and the other shared folders appear in the box, and which parts of them are read-only."""

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..engines import Mount
from ..errors import SandboxError
from ..hostfs.workspace_copy import WorkspaceCopy
from ..policy.folders import WORKSPACE, HostFolders, between, outermost, within
from ..store.folder_move import FolderMove
from ..text import printable
from . import extra_mounts
from .extra_mounts import ExtraMount
from .masking import MaskedFiles, SharedFolder, StandInMount
from .pins import PinnedPath
from .protection import count_mounts, protect
from .workspace import Workspace


def blocked_links(layer: Path, links: Mapping[str, str]) -> list[str]:
    """Return a notice for each link that the agent cannot make, because the code has saved files under that name."""
    home = os.path.join(os.path.realpath(layer), "home")
    return [
        printable(
            f"~/{relative} is the sandbox's own, and not your shared one, which is at {target}. "
            f"To have ~/{relative} lead there, rename the sandbox's own, shut the kernel down and start it again."
        )
        for relative, target in links.items()
        if _holds_files(os.path.join(home, relative))
    ]


def _holds_files(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.realpath(path) == path:
            return os.path.isfile(path) or bool(os.listdir(path))
    return False


MAX_MASKED = 300
"""Each stand-in is a mount, as is each folder on the way to it."""


@dataclass(frozen=True)
class CopyOptions:
    """What a workspace in `copy` or `review` mode needs."""

    home: Path
    room: int
    hidden: Sequence[str]


class MountPlan:
    """The user's own files in one box."""

    def __init__(
        self, host: HostFolders, unprotect: Sequence[str], clones: Container[str], masked: MaskedFiles
    ) -> None:
        self.masked = masked
        self.folders: list[SharedFolder] = []
        self.relocate: Callable[[str], str] = lambda path: path
        """For a sharing that has followed a move: where each of the earlier one's paths is now."""
        self.stand_in_mounts: list[StandInMount] = []
        """The stand-ins that are among the mounts."""
        self.autorun_files: dict[str, list[str]] = {}
        """What the host runs, for each shared folder."""
        self.mounts: list[Mount] = []
        self.pins: dict[str, PinnedPath] = {}
        self.protected: list[str] = []
        self.sockets: list[str] = []
        """Those of the host's programs, which are to be hidden."""
        self.exposed: dict[str, list[str]] = {}
        """What the guest writes directly, each with the hooks that were found in it."""
        self.written: list[str] = []
        """All that it writes, a private copy included."""
        self.notes: list[str] = []
        self.host, self._unprotect, self._clones = host, unprotect, clones

    def add(
        self,
        space: Workspace,
        extras: Sequence[ExtraMount],
        private: CopyOptions | None,
        fixed: Sequence[Mount],
        profile: str,
    ) -> None:
        inner = [extra for extra in extras if within(extra.target, space.guest_path)]
        outer = [extra for extra in extras if extra not in inner]
        extra_mounts.check_no_overlap(inner, [])
        extra_mounts.check_no_overlap(outer, [mount.target for mount in fixed])
        places = [space.guest_path]
        for place in (space.alias, WORKSPACE):
            # A second place must not overlap another mount: its mount point would be made in the user's folder.
            taken = (*places, *(mount.target for mount in fixed), *(extra.target for extra in outer))
            if place and not any(within(place, other) or within(other, place) for other in taken):
                places.append(place)
        self._pin(space.path)
        folders = [self._survey(extra.source, [extra.target], extra.writable) for extra in outer]
        if space.shared:
            folders[:0] = self._survey_workspace(space, places, inner, private)
        else:
            self.written.append(space.path)
            self._mount(space.path, places, "", True)
        self.folders = folders
        self.masked.configure(folders, self._unprotect, space.path, profile)
        for folder in folders:
            if folder.copy and private:
                self._add_copy(folder, private)
            else:
                self._add_folder(folder)

    def follow_move(self, earlier: "MountPlan", space: Workspace, extras: Sequence[ExtraMount]) -> bool:
        """Instead of `add`, take over what a running box has mounted, at the paths to which the host has moved it.

        Nothing is searched again, since the box is to stay as it is. Return False if it is to share other folders now.
        """
        tops = [folder.real for folder in earlier.folders]
        tops += [f"{folder.copy}/files" for folder in earlier.folders if folder.copy]
        moves = [FolderMove(top, earlier.pins[top].location() or top) for top in sorted(tops, key=len, reverse=True)]

        def where(path: str) -> str:
            move = next((move for move in moves if within(path, move.old)), None)
            return move.new + path.removeprefix(move.old) if move else path

        folders = [folder.moved(where) for folder in earlier.folders]
        wanted = [(extra.source, extra.target, extra.writable) for extra in extras]
        present = [(folder.real, folder.places[0], folder.writable) for folder in folders[1:]]
        if folders[0].real != space.path or sorted(wanted) != sorted(present):
            return False
        self.folders = folders
        self.relocate = where
        self.pins = {where(path): pin.duplicate() for path, pin in earlier.pins.items()}
        for mount in earlier.mounts:
            self._mount(where(mount.source), [mount.target], "", mount.writable)
        self.protected = list(map(where, earlier.protected))
        self.sockets = list(map(where, earlier.sockets))
        self.stand_in_mounts = [spot.moved(where) for spot in earlier.stand_in_mounts]
        self.autorun_files = {where(top): list(map(where, hooks)) for top, hooks in earlier.autorun_files.items()}
        self.exposed = {where(top): self.autorun_files[where(top)] for top in earlier.exposed}
        self.written = [where(path) for path in earlier.written if path in tops]
        self.notes = list(earlier.notes)
        self.masked.follow_move(where, space.path)
        return True

    def close(self) -> None:
        for pin in self.pins.values():
            pin.close()

    def _survey_workspace(
        self, space: Workspace, places: Sequence[str], inner: Sequence[ExtraMount], private: CopyOptions | None
    ) -> list[SharedFolder]:
        top = self._survey(space.path, places, space.mode == "rw", private)
        folders = [replace(top, mounted_apart=tuple(extra.source for extra in inner))]
        for extra in inner:
            below = extra.source.removeprefix(space.path)
            folders.append(self._survey(extra.source, [place + below for place in places], extra.writable))
        return folders

    def _survey(
        self, top: str, places: Sequence[str], writable: bool, private: CopyOptions | None = None
    ) -> SharedFolder:
        """Find what a folder has to be protected. In a copy only folders are, since protected files are copied."""
        self._pin(top)
        mode = "copy" if private else "rw" if writable else "ro"
        protection = protect(top, self.host, self._unprotect, mode, () if private else self._clones)
        self.notes += protection.notes
        self.sockets += protection.sockets
        self.autorun_files[top] = protection.autorun_files
        protected = tuple(filter(os.path.isdir, protection.paths) if private else protection.paths)
        return SharedFolder(top, tuple(places), writable, protected=protected, copy=private.home if private else None)

    def _add_folder(self, folder: SharedFolder) -> None:
        spots = self._spots(folder)
        if folder.real not in spots:
            self._mount(folder.real, folder.places, "", folder.writable)
        if folder.writable:
            self.exposed[folder.real] = self.autorun_files[folder.real]
            self.written.append(folder.real)
            self._cover(folder.real, folder.real, folder.places, folder.protected, (*folder.mounted_apart, *spots))
        self._add_stand_ins(spots.values())

    def _add_copy(self, folder: SharedFolder, private: CopyOptions) -> None:
        """Protected folders are mounted from the real one, since they can be large. Credentials are never copied."""
        real = folder.real
        mounted = outermost((*folder.protected, *folder.mounted_apart))
        withheld = {folder.name_of(file.path) for file in self.masked.needed if folder.holds(file.path)}
        with WorkspaceCopy.open(private.home, real) as copy:
            skipped = [*mounted, *(path for path in private.hidden if within(path, real))]
            copy.configure([os.path.relpath(path, real) for path in skipped], self._unprotect)
            if unreadable := copy.refresh(private.room, withheld):
                self.notes.append(f"{len(unreadable)} unreadable files or folders were not copied: {unreadable[0]}")
            for path in mounted:
                _make_mount_point(copy, os.path.relpath(path, real))
        top = str(private.home / "files")
        self.written.append(top)
        self._mount(top, folder.places, "", True)
        spots = self._spots(folder)
        self._cover(top, real, folder.places, folder.protected, (*folder.mounted_apart, *spots))
        self._add_stand_ins(spots.values())

    def _spots(self, folder: SharedFolder) -> dict[str, StandInMount]:
        """List where a folder's stand-ins go, by the paths of the real files."""
        spots = {spot.real: spot for spot in self.masked.stand_in_mounts(folder)}
        if count_mounts(folder.real, spots) > MAX_MASKED:
            example = os.path.relpath(os.path.dirname(list(spots)[len(spots) // 2]), folder.real)
            raise SandboxError(
                "too_large",
                printable(f"{folder.real} has {len(spots):,} files with credentials, too many to hide one by one."),
                printable(
                    f"Move them out of it, or if they are harmless, list a folder such as {example} in `unprotect`."
                ),
            )
        return spots

    def _add_stand_ins(self, spots: Iterable[StandInMount]) -> None:
        for spot in spots:
            self.stand_in_mounts.append(spot)
            self._mount(spot.stand_in, spot.targets, "", False)

    def _cover(
        self, top: str, real: str, places: Sequence[str], protected: Iterable[str], shared: Sequence[str]
    ) -> None:
        """A folder on the way to a mount becomes a mount of its own, so that it cannot be renamed.

        `shared` are the paths that get a mount elsewhere.
        """
        protected = [path for path in protected if not any(within(path, other) for other in shared)]
        self.protected += protected
        ways = (way for path in outermost((*protected, *shared)) for way in between(real, path))
        for below in dict.fromkeys(way.removeprefix(real) for way in ways):
            self._mount(top + below, places, below, True)
        for path in protected:
            self._mount(path, places, path.removeprefix(real), False)

    def _mount(self, source: str, places: Sequence[str], below: str, writable: bool) -> None:
        self.mounts += [Mount(source, place + below, writable, True, self._pin(source).descriptor) for place in places]

    def _pin(self, path: str) -> PinnedPath:
        if path not in self.pins:
            self.pins[path] = PinnedPath(path)
        return self.pins[path]


def home_links(space: Workspace, extras: Sequence[ExtraMount], home: str) -> Mapping[str, str]:
    """Paths from the user's home folder that are shared, each with where it is in the box."""
    shared = [(path, space.guest_path) for path in (space.alias, space.path) if path and space.shared]
    shared += [(extra.source, extra.target) for extra in extras]
    found = {
        os.path.relpath(path, base): target
        for path, target in shared
        for base in (home, os.path.realpath(home))
        if within(path, base) and base != "/"
    }
    return {path: found[path] for path in outermost(found)}


def _make_mount_point(copy: WorkspaceCopy, path: str) -> None:
    try:
        real, present = copy.real.stat(path), copy.files.stat(path)
        if real and real.is_folder:
            copy.files.make_folder(path)
        elif real and not present:
            copy.make_placeholder(path)
        elif not (present and present.is_file):
            raise FileExistsError
    except (FileExistsError, NotADirectoryError):
        raise SandboxError(
            "bad_workspace",
            printable(f"The copy has something else in the place of {copy.real.path}/{path}."),
            printable(f"Move it out of {copy.files.path}."),
        ) from None
