"""Planning for an engine that cannot mount this machine's files: each mount becomes a volume that is synced."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..api.paths import digest
from ..engines import GUEST_ID, BoxSpec, Capabilities, Mount, Volume
from ..errors import SandboxError
from ..policy.folders import LAYER, within, within_any
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from ..text import printable
from . import etc
from .host import is_environment
from .mounts import ExtraMount, MountPlan
from .workspace import Workspace

_SYNC_ROOT = "/run/sandbox-sync"


def file_sharing_mounts(
    extras: Collection[ExtraMount], space: Workspace, hidden: Collection[str], write_history: GuestWriteHistory
) -> tuple[Mount, ...]:
    """Plan the extra mounts that go through a virtual machine's file sharing, beside a synced workspace.

    Such a mount cannot be checked, and no part of it can be protected or hidden. A mount that needs that is refused.
    """
    for extra in extras:
        if extra.writable:
            raise _file_sharing_error(extra, "only read-only mounts are safe there", 'Give it mode = "ro".')
        if within(extra.source, space.path) or write_history.folder_holding(extra.source):
            raise _file_sharing_error(extra, "it is inside a sandbox's workspace", "Move it out of that.")
        if secret := next((path for path in hidden if within(path, extra.source)), None):
            raise _file_sharing_error(extra, f"{secret} could not be hidden", "Share a folder that does not hold that.")
    return tuple(Mount(extra.source, extra.target) for extra in extras)


def _file_sharing_error(extra: ExtraMount, why: str, hint: str) -> SandboxError:
    return SandboxError(
        "bad_mount",
        printable(f"{extra.source} cannot be mounted in Docker's virtual machine: {why}."),
        f"{hint} Or take it out of `mounts`, or forget it with `jupyter sandbox mount --remove`.",
    )


@dataclass(frozen=True)
class SyncedVolume:
    """A folder on the host, and the volume that is kept in sync with it."""

    source: str
    volume: str
    writable: bool
    """True if the guest's changes are synced back."""
    inode: tuple[int, int] | None = None
    """The inode that the source must keep."""
    skipped: tuple[str, ...] = ()
    """The paths inside that are synced in neither direction."""
    is_user_folder: bool = False
    """True for the user's real folder, whose autorun files are never written."""
    protected: tuple[str, ...] = ()
    unprotect: tuple[str, ...] = ()
    is_lasting: bool = False
    """True if what the guest writes there outlasts the sandbox."""
    keeps_replaced: bool = False
    """True if the host's files that a sync replaces are backed up."""

    @property
    def agent_path(self) -> str:
        """The path in the box where the guest agent can write the volume, even if the workspace is read-only."""
        return f"{_SYNC_ROOT}/{self.volume}"


def layer_volume(layer: Path) -> str:
    """Return the name of the volume that holds a layer."""
    return f"layer-{digest(layer)}"


def refuse_extras(extras: Sequence[ExtraMount], profile: Profile) -> None:
    """Raise SandboxError if there are volumes or extra mounts, which such an engine cannot provide."""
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


def is_shared(path: str, capabilities: Capabilities) -> bool:
    """Return True if the engine can mount this path after all, as through a claim that both machines have."""
    return within_any(path, capabilities.shared)


def ids_for_mounting(space: Workspace, mount_plan: MountPlan, capabilities: Capabilities) -> tuple[int, int] | None:
    """Return the guest's user and group ids if the engine can mount all of the user's files after all, or else None.

    They are the gateway's own ids, or the workspace's if the gateway is root. A guest is never root.
    """
    if not all(is_shared(mount.source, capabilities) for mount in mount_plan.mounts):
        return None
    owner = os.stat(space.path)
    ids = (os.geteuid(), os.getegid()) if os.geteuid() else (owner.st_uid, owner.st_gid)
    return ids if ids[0] else None


def with_shared_mounts(spec: BoxSpec, mount_plan: MountPlan, ids: tuple[int, int], layer: Path) -> BoxSpec:
    """Change a spec so that the user's files are mounted, and only the layer is a volume."""
    volumes = (Volume(layer_volume(layer), LAYER),)
    return replace(spec, mounts=tuple(mount_plan.mounts), volumes=volumes, etc=_etc(ids), ids=ids)


def without_mounts(
    spec: BoxSpec,
    space: Workspace,
    mount_plan: MountPlan,
    hidden: Iterable[str],
    unprotect: tuple[str, ...],
    is_own: bool,
    engine_place: str,
    layer: Path,
) -> tuple[BoxSpec, tuple[SyncedVolume, ...], list[str]]:
    """Replace all mounts by volumes. Return the new spec, the folders to sync, and notes for the status.

    The workspace is the first folder to sync. Each protected folder is a read-only volume of its own.
    """
    top = mount_plan.mounts[0]
    places = [mount.target for mount in mount_plan.mounts if mount.source == top.source]

    def relative(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(os.path.relpath(path, space.path) for path in paths if within(path, space.path))

    autorun_files = mount_plan.autorun_files.get(space.path, [])
    environments = relative(filter(is_environment, autorun_files))
    unsent = (*relative(hidden), *environments)
    folders = relative(filter(os.path.isdir, mount_plan.protected))
    folders = tuple(path for path in folders if not within_any(path, unsent))
    is_user_folder = space.shared and top.source == space.path
    workspace = SyncedVolume(
        top.source,
        _volume_name(engine_place, space.guest_path if is_user_folder else top.source, top.writable),
        top.writable,
        inode=mount_plan.pins[top.source].inode,
        skipped=(*unsent, *folders),
        is_user_folder=is_user_folder,
        protected=relative(mount_plan.protected),
        unprotect=unprotect,
        is_lasting=is_own or space.mode in ("rw", "review"),
        keeps_replaced=is_own or is_user_folder,
    )
    synced = [workspace]
    volumes = [Volume(layer_volume(layer), LAYER), *(Volume(workspace.volume, place, top.writable) for place in places)]
    for path in folders:
        source = f"{space.path}/{path}"
        inner = tuple(os.path.relpath(other, path) for other in unsent if within(other, path))
        synced.append(
            SyncedVolume(source, _volume_name(engine_place, f"{space.guest_path}/{path}", False), False, skipped=inner)
        )
        volumes += [Volume(synced[-1].volume, f"{place}/{path}", False) for place in places]
    volumes += [Volume(each.volume, each.agent_path) for each in synced]
    files = _etc((GUEST_ID, GUEST_ID))
    notes = ["This engine cannot mount the workspace, so its files are synced."]
    notes += [f"The Python environment {path} is not synced." for path in environments]
    return replace(spec, mounts=(), masks=(), volumes=tuple(volumes), etc=files), tuple(synced), notes


def _etc(ids: tuple[int, int]) -> dict[str, str]:
    return {name: text for name, text in etc.generated(ids).items() if name != "nsswitch.conf"}


def _volume_name(engine_place: str, source: str, writable: bool) -> str:
    return f"files-{digest(engine_place, source, writable, length=12)}"
