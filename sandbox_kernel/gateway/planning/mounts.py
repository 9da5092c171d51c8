"""Where the workspace and the other shared folders appear in the box, and which parts of them are read-only."""

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...engines import Mount
from ...errors import SandboxError
from ...hostfs.copies import Copy
from ...policy.folders import WORKSPACE, HostFolders, between, outermost, within
from ...text import printable
from . import shares
from .pins import Pin
from .protection import protect
from .shares import Extra
from .workspace import Workspace


@dataclass(frozen=True)
class Private:
    """What a workspace in `copy` or `review` mode needs."""

    home: Path
    room: int
    hidden: Sequence[str]


class Sharing:
    """The user's own files in one box."""

    def __init__(self, host: HostFolders, unprotect: Sequence[str], clones: Container[str]) -> None:
        self.mounts: list[Mount] = []
        self.pins: dict[str, Pin] = {}
        self.protected: list[str] = []
        self.exposed: dict[str, list[str]] = {}
        """What the guest writes directly, each with the hooks that were found in it."""
        self.written: list[str] = []
        """All that it writes, a private copy included."""
        self.notes: list[str] = []
        self.host, self._unprotect, self._clones = host, unprotect, clones

    def add(self, space: Workspace, extras: Sequence[Extra], private: Private | None, fixed: Sequence[Mount]) -> None:
        inner = [extra for extra in extras if within(extra.target, space.inside)]
        outer = [extra for extra in extras if extra not in inner]
        shares.check_apart(inner, [])
        shares.check_apart(outer, [mount.target for mount in fixed])
        places = [space.inside]
        for place in (space.alias, WORKSPACE):
            # A second place must not overlap another mount: its mount point would be made in the user's folder.
            taken = (*places, *(mount.target for mount in fixed), *(extra.target for extra in outer))
            if place and not any(within(place, other) or within(other, place) for other in taken):
                places.append(place)
        self._add_workspace(space, places, inner, private)
        for extra in outer:
            self._add_folder(extra.source, [extra.target], extra.writable)

    def close(self) -> None:
        for pin in self.pins.values():
            pin.close()

    def _add_workspace(
        self, space: Workspace, places: Sequence[str], inner: Sequence[Extra], private: Private | None
    ) -> None:
        self._pin(space.path)
        if not space.shared:
            self.written.append(space.path)
            self._mount(space.path, places, "", True)
            return
        shared = [extra.source for extra in inner]
        if private:
            self._add_copy(space.path, places, shared, private)
        else:
            self._add_folder(space.path, places, space.mode == "rw", shared)
        for extra in inner:
            below = extra.source.removeprefix(space.path)
            self._add_folder(extra.source, [place + below for place in places], extra.writable)

    def _add_folder(self, top: str, places: Sequence[str], writable: bool, shared: Sequence[str] = ()) -> None:
        """`shared` are inside it, and are mounted by themselves."""
        self._mount(top, places, "", writable)
        protection = protect(top, self.host, self._unprotect, writable, self._clones)
        self.notes += protection.notes
        if writable:
            self.exposed[top] = protection.hooks
            self.written.append(top)
            self._cover(top, top, places, protection.paths, shared)

    def _add_copy(self, real: str, places: Sequence[str], shared: Sequence[str], private: Private) -> None:
        """Protected folders are mounted from the real one, since they can be large. Protected files are copied."""
        protected = list(filter(os.path.isdir, protect(real, self.host, self._unprotect, writable=False).paths))
        mounted = outermost((*protected, *shared))
        with Copy.open(private.home, real) as copy:
            skipped = [*mounted, *(path for path in private.hidden if within(path, real))]
            copy.configure([os.path.relpath(path, real) for path in skipped], self._unprotect)
            if unreadable := copy.refresh(private.room):
                self.notes.append(f"{len(unreadable)} unreadable files or folders were not copied: {unreadable[0]}")
            for path in mounted:
                _make_mount_point(copy, os.path.relpath(path, real))
        top = str(private.home / "files")
        self.written.append(top)
        self._mount(top, places, "", True)
        self._cover(top, real, places, protected, shared)

    def _cover(
        self, top: str, real: str, places: Sequence[str], protected: Iterable[str], shared: Sequence[str]
    ) -> None:
        """A folder on the way to a mount becomes a mount of its own, so that it cannot be renamed."""
        protected = [path for path in protected if not any(within(path, other) for other in shared)]
        self.protected += protected
        ways = (way for path in outermost((*protected, *shared)) for way in between(real, path))
        for below in dict.fromkeys(way.removeprefix(real) for way in ways):
            self._mount(top + below, places, below, True)
        for path in protected:
            self._mount(path, places, path.removeprefix(real), False)

    def _mount(self, source: str, places: Sequence[str], below: str, writable: bool) -> None:
        self.mounts += [Mount(source, place + below, writable, True, self._pin(source).descriptor) for place in places]

    def _pin(self, path: str) -> Pin:
        if path not in self.pins:
            self.pins[path] = Pin(path)
        return self.pins[path]


def home_links(space: Workspace, extras: Sequence[Extra], home: str) -> Mapping[str, str]:
    """Paths from the user's home folder that are shared, each with where it is in the box."""
    shared = [(path, space.inside) for path in (space.alias, space.path) if path and space.shared]
    shared += [(extra.source, extra.target) for extra in extras]
    found = {
        os.path.relpath(path, base): target
        for path, target in shared
        for base in (home, os.path.realpath(home))
        if within(path, base) and base != "/"
    }
    return {path: found[path] for path in outermost(found)}


def _make_mount_point(copy: Copy, path: str) -> None:
    try:
        real, present = copy.real.stamp(path), copy.files.stamp(path)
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
