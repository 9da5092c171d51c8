"""Where the workspace and the other shared folders appear in the box, and which parts of them are read-only."""

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..api.messages import Caller
from ..api.paths import RuntimePaths
from ..engines import Mount
from ..errors import SandboxError
from ..hostfs.symlinks import resolve
from ..hostfs.workspace_copy import WorkspaceCopy
from ..policy.autorun_files import is_in_autorun_file
from ..policy.folders import (
    SYSTEM,
    WORKSPACE,
    HostFolders,
    between,
    outermost,
    overlaps_any,
    with_home,
    within,
    within_any,
)
from ..policy.host_resources import MountSpec
from ..store.folder_move import FolderMove
from ..store.write_history import GuestWriteHistory
from ..text import printable
from . import interpreters
from .host import find_host_folders
from .masking import MaskedFiles, SharedFolder, StandInMount
from .pins import PinnedPath
from .protection import count_mounts, protect
from .workspace import Workspace

MAX_MASKED = 300
"""The most mounts for stand-ins. Each stand-in is a mount, and so is each folder on the way to it."""


@dataclass(frozen=True)
class ExtraMount:
    """A file or folder that the user shares besides the workspace. It has passed its checks."""

    source: str
    """The path on the host, with no symlink in it."""
    target: str
    writable: bool


def check_mount(
    spec: MountSpec, workspace: str, home: str, host: HostFolders, write_history: GuestWriteHistory
) -> ExtraMount:
    """Resolve a mount's source and target, or raise SandboxError if it is unsafe to share."""
    path_given = with_home(spec.source, home)
    source = resolve(path_given, write_history)
    writable = spec.mode == "rw"
    # A symlink in the workspace is mounted where the guest ends up by following it.
    target = spec.target or (_link_target(path_given) if within(path_given, workspace) else path_given)

    def refuse(why: str, hint: str) -> SandboxError:
        return SandboxError("bad_mount", printable(f"{path_given} cannot be mounted: {why}."), hint)

    if not (os.path.isdir(source) or os.path.isfile(source)):
        why = "it is not a file or a folder" if os.path.exists(source) else "it does not exist"
        raise refuse(why, "Correct its path, or take it out of `mounts`.")
    unsafe = host.unsafe_to_write(source) if writable else host.unsafe_to_mount(source)
    if unsafe:
        raise refuse(f"it {unsafe}", "Share a folder that holds only what the code needs.")
    if writable and (
        is_in_autorun_file(source) or (write_history.protected_holding(source) and within(source, workspace))
    ):
        raise refuse("the host runs what is in it", "Mount it read-only, or use `unprotect`.")
    if source == workspace or (writable and within(workspace, source)):
        raise refuse("it is, or holds, the workspace", "Use the settings `workspace` and `workspace_root` for that.")
    if target == "/tmp" or overlaps_any(target, SYSTEM):
        raise refuse(f"the sandbox has its own {target}", "Give it another target, such as /data.")
    if target != source and overlaps_any(target, (workspace, WORKSPACE)):
        raise refuse(
            f"{target} overlaps the workspace", "Give it another target, such as /data, and make a symlink to that."
        )
    return ExtraMount(source, target, writable)


def check_no_overlap(extras: Iterable[ExtraMount], taken: Iterable[str]) -> None:
    """Refuse mounts that overlap each other or a path in `taken`.

    A mount point inside another mount would be created in the user's folder. So nesting is allowed only inside a
    read-only mount, and only where the host's folders are nested in the same way.
    """
    others = [ExtraMount(path, path, False) for path in taken]
    for extra in extras:
        for other in others:
            inner, outer = sorted((extra, other), key=lambda item: -len(item.target))
            as_on_host = inner.source.removeprefix(outer.source) == inner.target.removeprefix(outer.target) != ""
            if within(inner.target, outer.target) and (outer.writable or not as_on_host):
                raise SandboxError(
                    "bad_mount",
                    printable(f"The mounts at {outer.target} and {inner.target} overlap."),
                    "Give one another target, or remove it. `jupyter sandbox mount` lists those of this folder.",
                )
        others.append(extra)


def check_saved_mount(
    spec: MountSpec,
    folder: str,
    others: Iterable[MountSpec],
    caller: Caller,
    paths: RuntimePaths,
    write_history: GuestWriteHistory,
) -> MountSpec:
    """Check a mount that is to be remembered.

    Return it with its real path, so that no symlink can redirect it later.
    """
    python = interpreters.describe(caller.python, caller.home, caller.variables)
    extra = check_mount(spec, folder, caller.home, find_host_folders(caller, [python], paths, folder), write_history)
    kept = [
        ExtraMount(other.source, other.target or other.source, other.mode == "rw")
        for other in others
        if other.target != extra.target
    ]
    check_no_overlap([*kept, extra], [])
    return MountSpec(extra.source, extra.target, spec.mode)


def _link_target(path: str) -> str:
    if os.path.islink(path):
        return os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return os.path.realpath(path)


def blocked_links(layer: Path, links: Mapping[str, str]) -> list[str]:
    """Return a notice for each symlink in the guest's home that cannot be made, because the code has files there."""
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


@dataclass(frozen=True)
class CopyOptions:
    """How to make the private copy of a workspace in `copy` or `review` mode."""

    home: Path
    """The folder that holds the copy and its records."""
    max_bytes: int
    hidden: Sequence[str]
    """The host paths that must not be copied."""


class MountPlan:
    """The mounts of the user's own files in one box. Fill it by `add` or `follow_move`, and `close` it after use.

    Every source is pinned from the moment it is checked, so that a guest cannot swap it before it is mounted.
    """

    def __init__(
        self, host: HostFolders, unprotect: Sequence[str], clones: Container[str], masked: MaskedFiles
    ) -> None:
        self.masked = masked
        self.folders: list[SharedFolder] = []
        self.relocate: Callable[[str], str] = lambda path: path
        """After `follow_move`, maps each path of the previous plan to where it is now."""
        self.stand_in_mounts: list[StandInMount] = []
        """The stand-ins that are among the mounts."""
        self.autorun_files: dict[str, list[str]] = {}
        """The autorun files in each shared folder."""
        self.mounts: list[Mount] = []
        self.pins: dict[str, PinnedPath] = {}
        self.protected: list[str] = []
        self.sockets: list[str] = []
        """The sockets of programs on the host, which must be hidden."""
        self.exposed: dict[str, list[str]] = {}
        """The real folders that the guest writes directly, each with its autorun files."""
        self.written: list[str] = []
        """Every folder that the guest writes, including a private copy."""
        self.notes: list[str] = []
        self.host = host
        self._unprotect = unprotect
        self._clones = clones

    def add(
        self,
        space: Workspace,
        extras: Sequence[ExtraMount],
        copy_options: CopyOptions | None,
        fixed: Sequence[Mount],
        profile: str,
    ) -> None:
        """Plan the workspace and the extra mounts. `fixed` are the box's other mounts, which they must not overlap."""
        inner = [extra for extra in extras if within(extra.target, space.guest_path)]
        outer = [extra for extra in extras if extra not in inner]
        check_no_overlap(inner, [])
        check_no_overlap(outer, [mount.target for mount in fixed])
        places = [space.guest_path]
        for place in (space.alias, WORKSPACE):
            # A second path must not overlap another mount, or its mount point would be made in the user's folder.
            taken = (*places, *(mount.target for mount in fixed), *(extra.target for extra in outer))
            if place and not overlaps_any(place, taken):
                places.append(place)
        self._pin(space.path)
        folders = [self._inspect(extra.source, [extra.target], extra.writable) for extra in outer]
        if space.shared:
            folders[:0] = self._inspect_workspace(space, places, inner, copy_options)
        else:
            self.written.append(space.path)
            self._mount(space.path, places, "", True)
        self.folders = folders
        self.masked.configure(folders, self._unprotect, space.path, profile)
        for folder in folders:
            if folder.copy and copy_options:
                self._add_copy(folder, copy_options)
            else:
                self._add_folder(folder)

    def follow_move(self, earlier: "MountPlan", space: Workspace, extras: Sequence[ExtraMount]) -> bool:
        """Take over a running box's mounts at the paths that the host has moved them to. Use this instead of `add`.

        Nothing is searched again, since the box stays as it is. Return False if other folders must be shared now.
        """
        tops = [folder.real for folder in earlier.folders]
        tops += [f"{folder.copy}/files" for folder in earlier.folders if folder.copy]
        moves = [FolderMove(top, earlier.pins[top].location() or top) for top in sorted(tops, key=len, reverse=True)]

        def relocate(path: str) -> str:
            move = next((move for move in moves if within(path, move.old)), None)
            return move.new + path.removeprefix(move.old) if move else path

        folders = [folder.moved(relocate) for folder in earlier.folders]
        requested = [(extra.source, extra.target, extra.writable) for extra in extras]
        present = [(folder.real, folder.places[0], folder.writable) for folder in folders[1:]]
        if folders[0].real != space.path or sorted(requested) != sorted(present):
            return False
        self.folders = folders
        self.relocate = relocate
        self.pins = {relocate(path): pin.duplicate() for path, pin in earlier.pins.items()}
        for mount in earlier.mounts:
            self._mount(relocate(mount.source), [mount.target], "", mount.writable)
        self.protected = list(map(relocate, earlier.protected))
        self.sockets = list(map(relocate, earlier.sockets))
        self.stand_in_mounts = [stand_in.moved(relocate) for stand_in in earlier.stand_in_mounts]
        self.autorun_files = {
            relocate(top): list(map(relocate, autorun_files)) for top, autorun_files in earlier.autorun_files.items()
        }
        self.exposed = {relocate(top): self.autorun_files[relocate(top)] for top in earlier.exposed}
        self.written = [relocate(path) for path in earlier.written if path in tops]
        self.notes = list(earlier.notes)
        self.masked.follow_move(relocate, space.path)
        return True

    def close(self) -> None:
        for pin in self.pins.values():
            pin.close()

    def _inspect_workspace(
        self, space: Workspace, places: Sequence[str], inner: Sequence[ExtraMount], copy_options: CopyOptions | None
    ) -> list[SharedFolder]:
        top = self._inspect(space.path, places, space.mode == "rw", copy_options)
        folders = [replace(top, mounted_apart=tuple(extra.source for extra in inner))]
        for extra in inner:
            below = extra.source.removeprefix(space.path)
            folders.append(self._inspect(extra.source, [place + below for place in places], extra.writable))
        return folders

    def _inspect(
        self, top: str, places: Sequence[str], writable: bool, copy_options: CopyOptions | None = None
    ) -> SharedFolder:
        """Pin a folder and find what to protect in it. In a copy only folders are protected, since files are copied."""
        self._pin(top)
        mode = "rw" if writable else "ro"
        if copy_options:
            mode = "copy"
        protection = protect(top, self.host, self._unprotect, mode, () if copy_options else self._clones)
        self.notes += protection.notes
        self.sockets += protection.sockets
        self.autorun_files[top] = protection.autorun_files
        protected = tuple(filter(os.path.isdir, protection.paths) if copy_options else protection.paths)
        return SharedFolder(
            top, tuple(places), writable, protected=protected, copy=copy_options.home if copy_options else None
        )

    def _add_folder(self, folder: SharedFolder) -> None:
        stand_ins = self._stand_ins_in(folder)
        if folder.real not in stand_ins:
            self._mount(folder.real, folder.places, "", folder.writable)
        if folder.writable:
            self.exposed[folder.real] = self.autorun_files[folder.real]
            self.written.append(folder.real)
            self._protect(
                folder.real, folder.real, folder.places, folder.protected, (*folder.mounted_apart, *stand_ins)
            )
        self._add_stand_ins(stand_ins.values())

    def _add_copy(self, folder: SharedFolder, copy_options: CopyOptions) -> None:
        """Refresh and mount a private copy. Credentials are never copied.

        Protected folders are mounted from the real folder, since they can be large.
        """
        real = folder.real
        mounted = outermost((*folder.protected, *folder.mounted_apart))
        withheld = {folder.name_of(file.path) for file in self.masked.needed if folder.holds(file.path)}
        with WorkspaceCopy.open(copy_options.home, real) as copy:
            skipped = [*mounted, *(path for path in copy_options.hidden if within(path, real))]
            copy.configure([os.path.relpath(path, real) for path in skipped], self._unprotect)
            if unreadable := copy.refresh(copy_options.max_bytes, withheld):
                self.notes.append(f"{len(unreadable)} unreadable files or folders were not copied: {unreadable[0]}")
            for path in mounted:
                _make_mount_point(copy, os.path.relpath(path, real))
        top = str(copy_options.home / "files")
        self.written.append(top)
        self._mount(top, folder.places, "", True)
        stand_ins = self._stand_ins_in(folder)
        self._protect(top, real, folder.places, folder.protected, (*folder.mounted_apart, *stand_ins))
        self._add_stand_ins(stand_ins.values())

    def _stand_ins_in(self, folder: SharedFolder) -> dict[str, StandInMount]:
        """List where a folder's stand-ins go, by the paths of the real files."""
        stand_ins = {stand_in.real: stand_in for stand_in in self.masked.stand_in_mounts(folder)}
        if count_mounts(folder.real, stand_ins) > MAX_MASKED:
            example = os.path.relpath(os.path.dirname(list(stand_ins)[len(stand_ins) // 2]), folder.real)
            raise SandboxError(
                "too_large",
                printable(f"{folder.real} has {len(stand_ins):,} files with credentials, too many to hide one by one."),
                printable(
                    f"Move them out of it, or if they are harmless, list a folder such as {example} in `unprotect`."
                ),
            )
        return stand_ins

    def _add_stand_ins(self, stand_ins: Iterable[StandInMount]) -> None:
        for mount in stand_ins:
            self.stand_in_mounts.append(mount)
            self._mount(mount.stand_in, mount.targets, "", False)

    def _protect(
        self, top: str, real: str, places: Sequence[str], protected: Iterable[str], mounted_elsewhere: Sequence[str]
    ) -> None:
        """Mount the protected paths read-only. `mounted_elsewhere` get their own mounts.

        Each folder on the way to a mount becomes a mount too, so that the guest cannot rename it.
        """
        protected = [path for path in protected if not within_any(path, mounted_elsewhere)]
        self.protected += protected
        parents = (parent for path in outermost((*protected, *mounted_elsewhere)) for parent in between(real, path))
        for below in dict.fromkeys(parent.removeprefix(real) for parent in parents):
            self._mount(top + below, places, below, True)
        for path in protected:
            self._mount(path, places, path.removeprefix(real), False)

    def _mount(self, source: str, places: Sequence[str], below: str, writable: bool) -> None:
        """Mount `source` at the path `below` in each of `places`."""
        self.mounts += [Mount(source, place + below, writable, True, self._pin(source).descriptor) for place in places]

    def _pin(self, path: str) -> PinnedPath:
        if path not in self.pins:
            self.pins[path] = PinnedPath(path)
        return self.pins[path]


def home_links(space: Workspace, extras: Sequence[ExtraMount], home: str) -> Mapping[str, str]:
    """Map each shared path below the user's home folder to its path in the box, for symlinks in the guest's home."""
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
    """Create the file or folder in a private copy that a real one is mounted on."""
    try:
        real = copy.real.stat(path)
        present = copy.files.stat(path)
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
