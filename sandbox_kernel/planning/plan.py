"""The plan for one box, its resource limits, and the checks that a started box matches it."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from ..api.paths import RuntimePaths
from ..egress.vault import Secret
from ..engines import Box, BoxSpec, Capabilities, Limits, Mount
from ..errors import SandboxError
from ..policy.folders import within_any
from ..policy.regions import Region
from ..policy.settings import Profile, Settings
from ..text import printable
from . import environment, etc, volumes
from .mounts import ExtraMount, MountPlan
from .network import NetworkPlan, NetworkSource, SettingsStamps
from .pins import PinnedPath, moved_error
from .protection import GitClones
from .workspace import Workspace

_LEAST_DISK = 16 << 20


@dataclass(frozen=True)
class SandboxFolders:
    """A sandbox's own folders on the host."""

    runtime_paths: RuntimePaths
    scratch: Path
    """The folder for a workspace that ends with the sandbox."""
    runtime: Path
    own_workspace: Path
    """The workspace to use if the user shares no folder."""

    @property
    def etc(self) -> Path:
        """The guest's /etc. It is outside the runtime folder, since a cleanup of /tmp would empty the mount."""
        return self.scratch.parent / "etc"


@dataclass(frozen=True)
class AttachedVolume:
    """A volume that a sandbox has claimed."""

    name: str
    target: str
    folder: Path
    writable: bool
    capacity: int | None


@dataclass(frozen=True)
class StorageClaim:
    """The storage that a sandbox has claimed for a box."""

    layer: Path
    volumes: Sequence[AttachedVolume]
    cache: Path | None


ClaimStorage = Callable[[Profile, Workspace, str, bool], StorageClaim]
"""Claims a sandbox's storage. The last two arguments are the host's site folders (empty for a named image), and
whether the engine can mount."""


@dataclass(frozen=True)
class BoxPlan:
    """Everything that is fixed when a box starts. A running box can serve any plan whose BoxPlan is equal."""

    engine: str
    spec: BoxSpec
    bind: Mapping[str, Any]
    """The guest agent's instructions for preparing the box."""
    inodes: Mapping[str, tuple[int, int]]
    """The inode that each mount of the user's files must have, by its path in the box."""
    require_enforced: frozenset[str]
    region: Region
    synced: tuple[volumes.SyncedVolume, ...]
    """The folders to sync. There are none if the engine mounts the workspace."""
    unprotect: Sequence[str]
    """The profile's `unprotect`. It is fixed, because a box cannot undo a mount that it has made over a file."""

    def without_host_paths(self) -> "BoxPlan":
        """Leave out where the user's files are on the host, so that plans can be compared across a folder's move."""
        mounts = tuple(
            replace(mount, source="") if mount.target in self.inodes else mount for mount in self.spec.mounts
        )
        synced = tuple(replace(each, source="") for each in self.synced)
        bind = {**self.bind, "home_links": None}
        return replace(self, spec=replace(self.spec, mounts=mounts), synced=synced, bind=bind)


@dataclass(frozen=True)
class Plan:
    """Everything that the gateway needs to start one box and run code in it."""

    profile_name: str
    settings: Settings
    box: BoxPlan
    folders: SandboxFolders
    layer: Path
    volumes: Sequence[AttachedVolume]
    """The attached volumes. One of them may be the layer."""
    hidden: Sequence[str]
    """The host's files that the guest must not see, wherever they lie."""
    workspace: Workspace
    extra_mounts: Sequence[ExtraMount]
    mount_plan: MountPlan
    clones: GitClones
    """The repositories that the sandbox has cloned. All of a sandbox's plans share this object."""
    nested: bool
    """True if a shared path is inside a folder that another guest may be able to write."""
    default_disk: Mapping[int, int]
    """What the sandbox may add to each disk, by device number, unless `disk` is set."""
    network_source: NetworkSource
    network_stamps: SettingsStamps
    """The stamps of the settings files from before they were read, so that no change is missed."""
    network: NetworkPlan
    secrets: Mapping[str, Secret]
    env: Mapping[str, str]
    path: Sequence[str]
    """The folders that go before the image's own PATH."""
    kernel: environment.KernelCommand
    engine_variables: Mapping[str, str]
    """The caller's variables for the engine. Its PATH has no folder that a guest could have written."""
    notices: Sequence[str]
    """Messages to show under the first cell."""
    notes: Sequence[str]
    """Messages to show only in the status, after the notices."""
    settings_error: str | None
    """Why the settings files could not be used, if `settings` are the last that worked."""

    @property
    def disk(self) -> int:
        """The most bytes that the sandbox may add in all."""
        return disk_limit(self.settings, self.default_disk)

    @property
    def limits_of_disks(self) -> Mapping[int, int]:
        """The limits that hold for single disks. With `disk` set, or with one disk, there is only the total."""
        return {} if self.settings.profile.disk or len(self.default_disk) == 1 else self.default_disk

    @property
    def mounts(self) -> Sequence[Mount]:
        """Where the host's files appear in the box, whether by a mount or by sync."""
        return self.mount_plan.mounts if self.box.synced else self.box.spec.mounts

    @property
    def exposed(self) -> list[str]:
        """The folders that the guest writes, and whose files the user may then open."""
        is_own = self.workspace.path == str(self.folders.own_workspace)
        outlasts_sandbox = is_own and self.folders.own_workspace.parent != self.folders.scratch
        return [*self.mount_plan.exposed, *([self.workspace.path] if outlasts_sandbox else [])]

    @property
    def off_limits(self) -> list[str]:
        """The paths in those folders that the guest must not reach by making the host follow a symlink."""
        read_only = [extra.source for extra in self.extra_mounts if not extra.writable]
        paths = (*self.mount_plan.protected, *read_only, *(mask.hidden for mask in self.box.spec.masks))
        paths += tuple(stand_in.real for stand_in in self.mount_plan.stand_in_mounts)
        return [path for path in paths if within_any(path, self.exposed)]

    def write_files(self) -> None:
        """Create the layer's folder and the guest's /etc. This blocks; call it in a thread."""
        self.layer.mkdir(parents=True, exist_ok=True)
        etc.write(self.folders.etc, whole=self.box.spec.image is None)

    def bind_request(self, box: Box) -> dict[str, Any]:
        """Build the request that tells the guest agent to prepare the box and to report its mounts."""
        limit = self.box.spec.limits.processes if box.process_rlimit else None
        return {**self.box.bind, "identify": list(self.box.inodes), "process_limit": limit}

    def verify(self, box: Box, seen: Mapping[str, tuple[int, int]]) -> None:
        """Raise SandboxError unless the box has the planned limits and mounts. Call this before any guest code runs.

        `seen` has the inodes that the guest agent reports. An engine that mounts by path may have followed a symlink
        that appeared after planning.
        """
        require_enforcement(self.settings, box)
        for path, pin in self.mount_plan.pins.items():
            if PinnedPath(path).inode != pin.inode:
                raise moved_error(path, "it changed while the sandbox started")
        # Another machine numbers its devices in its own way, so only the inode numbers are compared there.
        compared = slice(1, None) if self.box.spec.volumes else slice(None)
        expected = {path: inode[compared] for path, inode in self.box.inodes.items()}
        found = {path: inode[compared] for path, inode in seen.items()}
        if not box.has_pinned_mounts and (unseen := sorted(expected.keys() - found.keys())):
            raise SandboxError(
                "bad_workspace",
                printable(f"The mount at {unseen[0]} cannot be checked: a folder above it is closed to its owner."),
                "Run `chmod u+rx` on that folder.",
            )
        if box.has_host_inodes and not box.has_pinned_mounts and found != expected:
            raise moved_error(self.workspace.path, "another folder was mounted")
        if not box.has_host_inodes and not box.has_pinned_mounts and self.nested:
            raise SandboxError(
                "bad_workspace",
                f"{self.workspace.path}, or a mount, is inside another sandbox's workspace, and on this runtime "
                "there is no way to check that it was not swapped while it was being mounted.",
                "Move the notebook out of that folder, or use the default runtime.",
            )

    def close(self) -> None:
        self.mount_plan.close()


@contextlib.asynccontextmanager
async def start_timeout(plan: Plan, news: Sequence[str] = ()) -> AsyncIterator[None]:
    """Limit a start to the profile's `start_timeout`. `news` is the engine's progress, which the error may quote."""
    profile = plan.settings.profile
    try:
        async with asyncio.timeout(profile.start_timeout):
            yield
    except TimeoutError:
        pull = f"If it was being pulled, run `docker pull {profile.image}` first. " if plan.box.spec.image else ""
        if plan.box.spec.volumes:
            pull = "If it was being pulled, have that done beforehand where the sandbox runs. "
        last = f" The engine's last report was: {news[-1]}" if news and plan.box.spec.volumes else ""
        raise SandboxError(
            "start_timeout",
            f"The sandbox (image {profile.image}) did not start within {profile.start_timeout:g} s.{last}",
            f"{pull}To wait longer, raise `start_timeout` in sandbox.toml.",
        ) from None


def box_limits(settings: Settings, capabilities: Capabilities | None = None) -> Limits:
    """Return a box's limits. The defaults follow the size of the engine's machine, if `capabilities` gives it."""
    profile = settings.profile
    memory = (capabilities and capabilities.memory) or psutil.virtual_memory().total
    cores = (capabilities and capabilities.cpus) or os.cpu_count() or 1
    return Limits(
        memory=int(_capped(settings, "memory", profile.memory or memory // 2)),
        cpus=_capped(settings, "cpus", profile.cpus or cores),
        processes=int(_capped(settings, "processes", profile.processes)),
    )


def default_disk(folders: Iterable[str]) -> dict[int, int]:
    """Return what a sandbox may add to each disk that holds one of these folders, by device number."""
    return {os.stat(folder).st_dev: max(shutil.disk_usage(folder).free // 2, _LEAST_DISK) for folder in folders}


def disk_limit(settings: Settings, default: Mapping[int, int], folder: str | None = None) -> int:
    """Return what a sandbox may add in all, or to the disk that holds `folder`."""
    usual = sum(default.values()) if folder is None else default[os.stat(folder).st_dev]
    return int(_capped(settings, "disk", settings.profile.disk or usual))


def require_enforcement(settings: Settings, box: Box) -> None:
    """Raise SandboxError if the box does not enforce every limit in the ceiling's `require_enforced`."""
    if unenforced := sorted(settings.require_enforced - box.enforced):
        hint = 'Use engine = "docker", or have systemd delegate those cgroup controllers to this user.'
        if "disk" in unenforced:
            hint = "No engine enforces disk: take it out of require_enforced, and use a quota of the file system."
        names = " and ".join(unenforced)
        message = f"The ceiling requires {names} to be enforced, but on {box.engine} that is best effort here."
        raise SandboxError("limit_not_enforced", message, hint)


def _capped(settings: Settings, name: str, requested: float) -> float:
    return min(requested, settings.limit_ceilings.get(name, requested))
