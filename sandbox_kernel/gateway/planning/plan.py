"""The plan for one box."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ... import engines
from ...api.messages import Caller, Create
from ...api.places import Places
from ...egress import presets, trust
from ...engines import Box, BoxSpec, Limits, Mount
from ...errors import SandboxError
from ...policy.folders import LAYER, within
from ...policy.network import NetworkPolicy
from ...policy.settings import HOST_IMAGE, Settings
from ..bundle import BOOTSTRAP
from . import environment, etc, interpreters, mounts, workspace
from .host import survey
from .host_image import host_image, masks, no_host_image
from .network import plan_network
from .protection import protected_paths
from .settings_files import load_settings
from .workspace import Marked, Pin, Workspace, marked_folder


@dataclass(frozen=True)
class Folders:
    """A sandbox's own places on the host."""

    places: Places
    layer: Path
    runtime: Path
    own_workspace: Path


@dataclass(frozen=True)
class BoxPlan:
    """All that is fixed when a box starts. A running box serves any plan for which this is equal."""

    engine: str
    spec: BoxSpec
    bind: Mapping[str, Any]
    inodes: Mapping[str, tuple[int, int]]
    """What each of the workspace's mounts must turn out to be, by its path in the box."""


@dataclass(frozen=True)
class Plan:
    profile_name: str
    settings: Settings
    box: BoxPlan
    folders: Folders
    workspace: Workspace
    nested: bool
    """Whether the workspace is inside a folder that another guest may be able to write."""
    pins: Mapping[str, Pin]
    protected: Sequence[str]
    network: NetworkPolicy
    env: Mapping[str, str]
    path: Sequence[str]
    kernel: environment.Kernel
    engine_variables: Mapping[str, str]
    notes: Sequence[str]

    def write_files(self) -> None:
        self.folders.layer.mkdir(parents=True, exist_ok=True)
        etc.write(self.folders.runtime / "etc", whole=self.box.spec.image is None)

    def bind_request(self, box: Box) -> dict[str, Any]:
        limit = self.box.spec.limits.processes if box.process_rlimit else None
        return {**self.box.bind, "identify": list(self.box.inodes), "process_limit": limit}

    def verify_mounts(self, box: Box, seen: Mapping[str, tuple[int, int]]) -> None:
        """Before any guest code runs: an engine that mounts by path may have been led elsewhere meanwhile."""
        for path, pin in self.pins.items():
            if Pin(path).inode != pin.inode:
                raise workspace.moved(path, "it changed while the sandbox started")
        if box.true_inodes and not box.pinned and seen != self.box.inodes:
            raise workspace.moved(self.workspace.path, "another folder was mounted")
        if not box.true_inodes and not box.pinned and self.nested:
            raise SandboxError(
                "bad_workspace",
                f"{self.workspace.path} is inside another sandbox's workspace, and on this runtime there is "
                "no way to check that it was not swapped while it was being mounted.",
                "Move the notebook out of that folder, or use the default runtime.",
            )

    def close(self) -> None:
        for pin in self.pins.values():
            pin.close()


def wanted_variables(caller: Caller, profile: str, marked: Marked) -> list[str]:
    """A trailing * stands for any ending."""
    settings, _ = load_settings(caller, profile, {}, marked)
    groups = engines.VARIABLES, interpreters.VARIABLES, presets.VARIABLES, trust.VARIABLES, environment.COPIED
    return [*(name for group in groups for name in group), *settings.profile.pass_env]


def make_plan(request: Create, caller: Caller, folders: Folders, marked: Marked, earlier: Plan | None) -> Plan:
    """With `earlier`, the workspace must still be the very same folder."""
    settings, _ = load_settings(caller, request.profile, request.overrides, marked)
    profile = settings.profile
    on_host = profile.image == HOST_IMAGE
    callers = interpreters.describe(caller.python, caller.home, caller.variables)
    python = callers
    if on_host:
        python = interpreters.describe(environment.python_of(request.program, caller), caller.home, caller.variables)
    host = survey(caller, (callers, python), folders.places, request.workspace)

    if earlier:
        space = earlier.workspace
        if space.shared and (why := host.unsafe_to_write(space.path)):
            raise workspace.moved(space.path, f"it now {why}")
    elif request.workspace:
        space = workspace.choose(request.workspace, host, marked)
    else:
        space = workspace.own(str(folders.own_workspace))
    protected = protected_paths(space, host, profile.unprotect)
    pins = mounts.pin_all(space, protected)
    if pins[space.path].inode != space.inode:
        raise workspace.moved(space.path, "another has taken its place")

    def trusted(path: str) -> bool:
        real = os.path.realpath(path)
        return not within(real, space.path) and marked_folder(real, marked) is None

    network = plan_network(settings, caller, python.prefix, trusted)
    image = no_host_image(python)
    if on_host:
        image = host_image(python, host, space.path, environment.files_of(request.program, caller), marked)
    fixed = [
        *image.mounts,
        *etc.mounts(folders.runtime / "etc", on_host),
        Mount(str(folders.layer), LAYER, True, True),
    ]
    shared = mounts.workspace_mounts(space, pins, protected, fixed)
    spec = BoxSpec(
        image=None if on_host else profile.image,
        runtime=profile.runtime,
        command=(python.executable if on_host else "python3", "-I", "-S", "-c", BOOTSTRAP),
        mounts=(*fixed, *shared),
        masks=tuple(masks(image.hidden, (*image.mounts, *shared))),
        links=tuple(image.links),
        limits=_limits(settings),
    )
    bind = {
        "keep_image_env": not on_host,
        "umask": caller.umask,
        "home": etc.HOME,
        "home_link": mounts.home_link(space, caller.home),
        "environment": environment.ENVIRONMENT,
        "site_folders": python.site_folders if on_host else None,
        "scripts": {environment.SCRIPTS: python.scripts if on_host else []},
        "files": {environment.CA_BUNDLE: network.certificates},
        "tunnels": network.tunnels,
    }
    path = [f"{environment.ENVIRONMENT}/bin", f"{etc.HOME}/.local/bin"]
    from_host = {}
    if on_host:
        path += [
            environment.SCRIPTS,
            f"{python.prefix}/bin",
            *filter(None, [python.user_programs]),
            *environment.SYSTEM_PATH,
        ]
        from_host = _from_host(caller, image.mounts)
    env = environment.variables(profile, caller, {**from_host, **network.env})
    programs = ":".join(filter(trusted, interpreters.search_path(caller.variables.get("PATH", os.defpath))))
    return Plan(
        profile_name=request.profile,
        settings=settings,
        box=BoxPlan(profile.engine, spec, bind, {mount.target: pins[mount.source].inode for mount in shared}),
        folders=folders,
        workspace=space,
        nested=marked_folder(space.path, marked) is not None,
        pins=pins,
        protected=protected,
        network=network.policy,
        env=env,
        path=list(dict.fromkeys(path)),
        kernel=environment.kernel(request.program, caller, env, on_host),
        engine_variables={**caller.variables, "PATH": programs},
        notes=[*filter(None, [space.notice]), *image.notes, *network.notes],
    )


def _from_host(caller: Caller, visible: Sequence[Mount]) -> dict[str, str]:
    env = {name: caller.variables[name] for name in environment.COPIED if caller.variables.get(name)}
    if os.path.exists("/bin/bash"):
        env["SHELL"] = "/bin/bash"  # what `!command` runs in
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = interpreters.search_path(caller.variables.get(name))
        if kept := [
            entry for entry in entries if name == "PYTHONPATH" or any(within(entry, m.target) for m in visible)
        ]:
            env[name] = ":".join(kept)
    return env


def _limits(settings: Settings) -> Limits:
    profile, ceilings = settings.profile, settings.limit_ceilings

    def capped(name: str, wanted: float) -> float:
        return min(wanted, ceilings.get(name, wanted))

    return Limits(
        memory=int(capped("memory", profile.memory or psutil.virtual_memory().total // 2)),
        cpus=capped("cpus", profile.cpus or os.cpu_count() or 1),
        processes=int(capped("processes", profile.processes)),
    )
