"""For an engine that cannot mount: a volume in the place of each mount, and what to sync it with."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..api.paths import digest
from ..engines import GUEST_ID, BoxSpec, Capabilities, Mount, Volume
from ..errors import SandboxError
from ..policy.folders import LAYER, within
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from ..text import printable
from . import etc
from .extra_mounts import ExtraMount
from .host import is_environment
from .mounts import MountPlan
from .workspace import Workspace


def file_sharing_mounts(
    extras: Collection[ExtraMount], space: Workspace, hidden: Collection[str], marks: GuestWriteHistory
) -> tuple[Mount, ...]:
    for extra in extras:
        if extra.writable:
            raise _refused(extra, "only read-only mounts are safe there", 'Give it mode = "ro".')
        if within(extra.source, space.path) or marks.folder_holding(extra.source):
            raise _refused(extra, "it is inside a sandbox's workspace", "Move it out of that.")
        if secret := next((path for path in hidden if within(path, extra.source)), None):
            raise _refused(extra, f"{secret} could not be hidden", "Share a folder that does not hold that.")
    return tuple(Mount(extra.source, extra.target) for extra in extras)


def _refused(extra: ExtraMount, why: str, hint: str) -> SandboxError:
    return SandboxError(
        "bad_mount",
        printable(f"{extra.source} cannot be mounted in Docker's virtual machine: {why}."),
        f"{hint} Or take it out of `mounts`, or forget it with `jupyter sandbox mount --remove`.",
    )


_DOORS = "/run/sandbox-sync"


@dataclass(frozen=True)
class SyncedVolume:
    """A folder of the host, and the volume that stands in for it."""

    source: str
    volume: str
    writable: bool
    """Whether the guest's changes come back."""
    inode: tuple[int, int] | None = None
    """What the source must stay."""
    skipped: tuple[str, ...] = ()
    """Paths in it that go neither way."""
    is_user_folder: bool = False
    """Whether it is the user's folder itself, whose hooks are therefore never written."""
    protected: tuple[str, ...] = ()
    unprotect: tuple[str, ...] = ()
    is_lasting: bool = False
    """Whether what the guest writes there outlasts the sandbox."""
    keeps_replaced: bool = False

    @property
    def agent_path(self) -> str:
        """Where the agent writes it, even if the workspace is read-only."""
        return f"{_DOORS}/{self.volume}"


def layer_volume(layer: Path) -> str:
    return f"layer-{digest(layer)}"


def refuse_extras(extras: Sequence[ExtraMount], profile: Profile) -> None:
    if profile.volumes:
        raise SandboxError(
            "bad_mount",
            "Volumes are on this machine, and this engine cannot see this machine's files.",
            "Leave out `volumes`. A snapshot can bring the files there.",
        )
    if extras:
        raise SandboxError(
            "bad_mount",
            printable(f"{extras[0].source} cannot be mounted: this engine cannot see this machine's files."),
            "Take it out of `mounts`, or forget it with `jupyter sandbox mount --remove`. "
            "Then put the files in the workspace, or use `jupyter sandbox upload`.",
        )


def is_shared(path: str, can: Capabilities) -> bool:
    return any(within(path, folder) for folder in can.shared)


def ids_for_mounting(space: Workspace, sharing: MountPlan, can: Capabilities) -> tuple[int, int] | None:
    """The guest's, if the engine can mount all of the user's files after all: ours, or for root the folder's."""
    if not all(is_shared(mount.source, can) for mount in sharing.mounts):
        return None
    owner = os.stat(space.path)
    ids = (os.geteuid(), os.getegid()) if os.geteuid() else (owner.st_uid, owner.st_gid)
    return ids if ids[0] else None


def with_shared_mounts(spec: BoxSpec, sharing: MountPlan, ids: tuple[int, int], layer: Path) -> BoxSpec:
    """Only the layer is then a volume."""
    volumes = (Volume(layer_volume(layer), LAYER),)
    return replace(spec, mounts=tuple(sharing.mounts), volumes=volumes, etc=_etc(ids), ids=ids)


def without_mounts(
    spec: BoxSpec,
    space: Workspace,
    sharing: MountPlan,
    hidden: Iterable[str],
    unprotect: tuple[str, ...],
    is_own: bool,
    where: str,
    layer: Path,
) -> tuple[BoxSpec, tuple[SyncedVolume, ...], list[str]]:
    """The workspace comes first. A protected folder is a read-only volume of its own. Last come notes."""
    top = sharing.mounts[0]
    places = [mount.target for mount in sharing.mounts if mount.source == top.source]

    def below(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(os.path.relpath(path, space.path) for path in paths if within(path, space.path))

    found = sharing.autorun_files.get(space.path, [])
    environments = below(filter(is_environment, found))
    unsent = (*below(hidden), *environments)
    folders = below(filter(os.path.isdir, sharing.protected))
    folders = tuple(path for path in folders if not any(within(path, other) for other in unsent))
    is_user_folder = space.shared and top.source == space.path
    workspace = SyncedVolume(
        top.source,
        _name(where, space.guest_path if is_user_folder else top.source, top.writable),
        top.writable,
        inode=sharing.pins[top.source].inode,
        skipped=(*unsent, *folders),
        is_user_folder=is_user_folder,
        protected=below(sharing.protected),
        unprotect=unprotect,
        is_lasting=is_own or space.mode in ("rw", "review"),
        keeps_replaced=is_own or is_user_folder,
    )
    synced = [workspace]
    volumes = [Volume(layer_volume(layer), LAYER), *(Volume(workspace.volume, place, top.writable) for place in places)]
    for path in folders:
        source = f"{space.path}/{path}"
        inner = tuple(os.path.relpath(other, path) for other in unsent if within(other, path))
        synced.append(SyncedVolume(source, _name(where, f"{space.guest_path}/{path}", False), False, skipped=inner))
        volumes += [Volume(synced[-1].volume, f"{place}/{path}", False) for place in places]
    volumes += [Volume(each.volume, each.agent_path) for each in synced]
    files = _etc((GUEST_ID, GUEST_ID))
    notes = ["This engine cannot mount the workspace, so its files are synced."]
    notes += [f"The Python environment {path} is not synced." for path in environments]
    return replace(spec, mounts=(), masks=(), volumes=tuple(volumes), etc=files), tuple(synced), notes


def _etc(ids: tuple[int, int]) -> dict[str, str]:
    return {name: text for name, text in etc.generated(ids).items() if name != "nsswitch.conf"}


def _name(where: str, source: str, writable: bool) -> str:
    return f"files-{digest(where, source, writable, length=12)}"
