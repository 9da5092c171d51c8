"""Building the plan for one box, step by step."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..api.kernels import BAD_SETTINGS
from ..api.lifecycle import CreateSandbox
from ..api.messages import Caller
from ..egress import presets
from ..engines import BoxSpec, Capabilities, EngineRegistry, Mount, writable_mount_parents
from ..errors import SandboxError
from ..hostfs import reviews
from ..hostfs.settings_files import load_for_sandbox
from ..policy.folders import LAYER, HostFolders, within, within_any
from ..policy.regions import HOST_IMAGE
from ..policy.settings import Profile, Settings
from ..store import saved_policy
from ..store.saved_policy import key_records
from ..store.store import Store
from ..store.write_history import GuestWriteHistory
from ..text import printable
from ..wire import records
from . import caches, conda, environment, etc, gpus, interpreters, volumes, workspace
from .agent_bundle import BOOTSTRAP
from .host import existing_real, find_host_folders, path_cache, place_of, real
from .host_image import host_image, masks, no_host_image, with_fallback_image
from .masking import MaskedFiles
from .mounts import CopyOptions, ExtraMount, MountPlan, blocked_links, check_mount, check_no_overlap, home_links
from .network import NetworkSource, plan_secrets, rule_warnings, settings_stamps
from .pins import moved_error
from .plan import AttachedVolume, BoxPlan, ClaimStorage, Plan, SandboxFolders, box_limits, default_disk, disk_limit
from .protection import GitClones
from .remote_settings import apply_remote_policy
from .workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreviousPlan:
    """What a sandbox's next plan takes over from its previous one."""

    plan: Plan
    settings: Settings
    """The last settings that could be read. They may be newer than those in the plan."""
    moved_to: str | None = None
    """The workspace's new path, if it has been moved and the new plan must fit the running box."""


@path_cache()
def make_plan(
    request: CreateSandbox,
    caller: Caller,
    folders: SandboxFolders,
    store: Store,
    engines: EngineRegistry,
    past: PreviousPlan | None,
    join_review: Callable[[str], None],
    provide: ClaimStorage,
    follow: Callable[[Workspace], None] = lambda space: None,
    with_secrets: bool = True,
) -> Plan:
    """Plan a box, or raise SandboxError if it cannot be started safely. This blocks; call it in a thread.

    The gateway calls this before each start, restart and move of the workspace. `past` is None for a sandbox's first
    box. The plan holds files open, so the caller must close it. Three callbacks run in this order:

    1. `follow` gets the chosen workspace, before anything that is remembered for that folder is read.
    2. `provide` claims the layer, the volumes and the cache.
    3. `join_review` gets the workspace's path in review mode, before the private copy is touched.

    The caller releases whatever the callbacks claimed, also if planning then fails.
    """
    builder = _PlanBuilder(request, caller, folders, store, engines, past, follow)
    builder.claim_storage(provide)
    builder.share_folders(join_review)
    plan = builder.finish(with_secrets)
    log.debug(
        "Planned a box: engine %s, image %r, %d mounts, %d protected paths, %d masked files, %d synced folders",
        plan.box.engine,
        plan.settings.profile.image,
        len(plan.box.spec.mounts),
        len(plan.mount_plan.protected),
        len(plan.mount_plan.stand_in_mounts),
        len(plan.box.synced),
    )
    return plan


class _PlanBuilder:
    """A plan under construction. Each step adds to what the earlier steps found.

    The constructor reads the settings and chooses the workspace, the image and the GPUs. It claims no storage.
    """

    def __init__(
        self,
        request: CreateSandbox,
        caller: Caller,
        folders: SandboxFolders,
        store: Store,
        engines: EngineRegistry,
        past: PreviousPlan | None,
        follow: Callable[[Workspace], None],
    ) -> None:
        self.request = request
        self.caller = caller
        self.folders = folders
        self.store = store
        self.previous = past.plan if past else None
        self.is_move = bool(past and past.moved_to)
        write_history = GuestWriteHistory(store)
        self.write_history = write_history
        self.stamps = settings_stamps(caller)
        self.read_settings = functools.partial(_read_settings, request, caller, write_history)
        settings, self.settings_error = _usable_settings(self.read_settings, past)
        self.settings = with_fallback_image(settings, request.program, caller, folders.runtime_paths, engines)
        profile = self.settings.profile
        self.profile = profile
        self.on_host = profile.image == HOST_IMAGE
        callers_python = interpreters.describe(caller.python, caller.home, caller.variables)
        self.python = callers_python
        if self.on_host:
            path = environment.python_of(request.program, caller)
            self.python = interpreters.describe(path, caller.home, caller.variables)
        self.host = find_host_folders(caller, (callers_python, self.python), folders.runtime_paths, request.workspace)
        self.workspace = _choose_workspace(request, profile, folders, self.host, write_history, past)
        log.debug("Chose the workspace %r in mode %s", self.workspace.path, self.workspace.mode)
        follow(self.workspace)
        self.extra_mounts, self.notices = _plan_extra_mounts(profile, self.workspace, caller, self.host, store)
        if past and past.moved_to:
            self.extra_mounts = _keep_previous_targets(self.extra_mounts, past.plan)
        self.region = self.settings.region.at_home(caller.home)
        self.capabilities = Capabilities()  # an engine that cannot mount refuses the host image itself
        self.image = no_host_image(self.python)
        if self.on_host:
            activation = conda.plan(self.python, request.program, profile, caller, write_history)
            files = environment.files_of(request.program, caller)
            self.image = host_image(self.python, self.host, self.workspace.path, files, write_history, activation)
        else:
            self.capabilities = engines.capabilities(
                profile.engine, self.region, caller.variables, folders.runtime.parent
            )
        if not self.capabilities.mount:
            unshared = [extra for extra in self.extra_mounts if not volumes.is_shared(extra.source, self.capabilities)]
            volumes.refuse_extras([] if self.capabilities.file_sharing else unshared, profile)
        self.gpu = gpus.plan(self.settings, caller.variables, self.capabilities, self.on_host)

    def claim_storage(self, provide: ClaimStorage) -> None:
        """Claim the layer, the volumes and the caches, and list every mount that is not of the user's own files."""
        tools = self.profile.caches if self.capabilities.mount else ()
        packages = ",".join(self.python.site_folders) if self.on_host else ""
        claimed = provide(replace(self.profile, caches=tools), self.workspace, packages, self.capabilities.mount)
        self.claimed = claimed
        self.caches = caches.plan(tools, claimed.cache, self.workspace.path, self.caller, self.host, self.write_history)
        if tools != self.profile.caches:
            self.caches.notes.append("`caches` is not used: this engine cannot see this machine's files.")
        self.system_mounts = [*self.image.mounts, *etc.mounts(self.folders.etc, self.on_host)]
        self.system_mounts += [Mount(str(claimed.layer), LAYER, True, True), *self.gpu.mounts, *self.caches.mounts]
        self.system_mounts += _volume_mounts(
            claimed.volumes, [self.workspace.guest_path, *(mount.target for mount in self.system_mounts)]
        )

    def share_folders(self, join_review: Callable[[str], None]) -> None:
        """Plan the mounts of the workspace and the other shared folders, with what is protected or masked in them."""
        space = self.workspace
        previous = self.previous
        self.default_disk = self._default_disk()
        copy = self._prepare_copy(join_review)
        if previous:
            self.clones = previous.clones
            masked = previous.mount_plan.masked
        else:
            self.clones = GitClones()
            masked = MaskedFiles(
                self.folders.scratch.with_name("stand-ins"), key_records(self.folders.runtime_paths.state)
            )
        self.mount_plan = MountPlan(self.host, self.profile.unprotect, self.clones, masked)
        if previous and self.is_move and self.mount_plan.follow_move(previous.mount_plan, space, self.extra_mounts):
            log.debug("The running box's mounts follow the workspace to %r", space.path)
        else:
            self.mount_plan.add(space, self.extra_mounts, copy, self.system_mounts, self.request.profile)
        if self.claimed.cache:
            self.mount_plan.written.append(str(self.claimed.cache))
        if self.mount_plan.pins[space.path].inode != space.inode:
            raise moved_error(space.path, "another has taken its place")

    def _default_disk(self) -> dict[int, int]:
        """Work out the default limit for each disk that the guest writes. A disk keeps its first plan's limit."""
        written = [
            str(self.folders.runtime_paths.state),
            *(extra.source for extra in self.extra_mounts if extra.writable),
        ]
        if self.workspace.mode == "rw" or not self.workspace.shared:
            written.append(self.workspace.path)
        return {**default_disk(written), **(self.previous.default_disk if self.previous else {})}

    def _prepare_copy(self, join_review: Callable[[str], None]) -> CopyOptions | None:
        """Decide where the workspace's private copy goes. Return None in a mode that has no copy."""
        space = self.workspace
        paths = self.folders.runtime_paths
        max_bytes = disk_limit(self.settings, self.default_disk, str(paths.state))
        if space.mode == "review":
            join_review(space.path)
            return CopyOptions(reviews.review_dir(paths, space.path), max_bytes, self.image.hidden)
        if reviews.has_copy(paths, space.path):
            self.notices += reviews.reminders(paths, space.path)
        return CopyOptions(self.folders.scratch, max_bytes, self.image.hidden) if space.mode == "copy" else None

    def finish(self, with_secrets: bool) -> Plan:
        """Read the network rules, the secrets and the environment, and assemble the plan.

        This comes last, because only now is it known which of the host's files the guest can reach.
        """
        caller = self.caller
        profile = self.profile
        space = self.workspace
        reach = _GuestReach(
            (space.path, *self.mount_plan.exposed), (*self.system_mounts, *self.mount_plan.mounts), self.write_history
        )
        context = presets.PresetContext(caller.home, self.python.prefix, caller.variables, reach.is_unwritable)
        source = NetworkSource(self.read_settings, caller, context, self.store, space.path, self.request.profile)
        network = source.read(self.settings, ())
        logins = (path for preset in network.presets.values() if preset.credentials for path in preset.sources)
        hidden = (*self.image.hidden, *existing_real(logins), *self.caches.hidden, *self.mount_plan.sockets)
        if reachable := [path for path in self.capabilities.key_files if not reach.is_unreachable(path)]:
            message = printable(
                f"{reachable[0]} gives control of the engine, and lies where sandboxed code can reach it."
            )
            raise SandboxError("bad_settings", message, "Move that file elsewhere, such as into ~/.docker or ~/.kube.")
        found_secrets = plan_secrets(profile, caller, reach.is_unreachable) if with_secrets else {}
        from_host = environment.from_host(caller, self.image.mounts) if self.on_host else {}
        env = self.gpu.added_to(environment.variables(profile, caller, from_host | self.caches.env))
        safe_path = filter(reach.is_unwritable, interpreters.search_path(caller.variables.get("PATH", os.defpath)))
        box, box_notes = self._box(hidden)
        self.notices += blocked_links(self.claimed.layer, box.bind["home_links"])
        notices = (space.notice, *self.notices, *self.mount_plan.notes, *self.image.conda.notices)
        return Plan(
            profile_name=self.request.profile,
            settings=self.settings,
            box=box,
            folders=self.folders,
            layer=self.claimed.layer,
            volumes=self.claimed.volumes,
            hidden=hidden,
            workspace=space,
            extra_mounts=self.extra_mounts,
            mount_plan=self.mount_plan,
            clones=self.clones,
            nested=any(
                map(self.write_history.folder_holding, (space.path, *(extra.source for extra in self.extra_mounts)))
            ),
            default_disk=self.default_disk,
            network_source=source,
            network_stamps=self.stamps,
            network=network,
            secrets=found_secrets,
            env=env,
            path=[*environment.search_path(self.python if self.on_host else None), *filter(None, [self.gpu.folder])],
            kernel=environment.kernel(self.request.program, caller, env, self.on_host),
            engine_variables={**caller.variables, "PATH": ":".join(safe_path)},
            notices=[*filter(None, notices), *rule_warnings(profile.allow_net)],
            notes=[*box_notes, *self.gpu.notes, *self.caches.notes],
            settings_error=self.settings_error,
        )

    def _box(self, hidden: Sequence[str]) -> tuple[BoxPlan, list[str]]:
        """Describe the box for the engine. Return that description, and notes for the sandbox's status."""
        profile = self.profile
        space = self.workspace
        mount_plan = self.mount_plan
        capabilities = self.capabilities
        layer = self.claimed.layer
        spec = BoxSpec(
            image=None if self.on_host else profile.image,
            runtime=profile.runtime,
            command=(self.python.executable if self.on_host else "python3", "-I", "-S", "-c", BOOTSTRAP),
            mounts=(*self.system_mounts, *mount_plan.mounts),
            masks=tuple(masks(hidden, (*self.image.mounts, *self.caches.mounts, *mount_plan.mounts))),
            symlinks=tuple(self.image.links),
            limits=box_limits(self.settings, capabilities),
            devices=self.gpu.devices,
            gpus=self.gpu.request,
        )
        ids = None if capabilities.mount else volumes.ids_for_mounting(space, mount_plan, capabilities)
        inodes = {
            mount.target: mount_plan.pins[mount.source].inode
            for mount in mount_plan.mounts
            if capabilities.mount or ids
        }
        synced: tuple[volumes.SyncedVolume, ...] = ()
        notes = self.image.notes
        if ids:
            spec = volumes.with_shared_mounts(spec, mount_plan, ids, layer)
        elif not capabilities.mount:
            volumes.refuse_extras([] if capabilities.file_sharing else self.extra_mounts, profile)
            is_own = space.path == str(self.folders.own_workspace)
            spec, synced, notes = volumes.without_mounts(
                spec, space, mount_plan, hidden, profile.unprotect, is_own, capabilities.place, layer
            )
            unshareable = (*hidden, *(stand_in.real for stand_in in mount_plan.stand_in_mounts))
            spec = replace(
                spec, mounts=volumes.file_sharing_mounts(self.extra_mounts, space, unshareable, self.write_history)
            )
        enforced = self.settings.require_enforced
        bind = self._bind(spec)
        return BoxPlan(profile.engine, spec, bind, inodes, enforced, self.region, synced, profile.unprotect), notes

    def _bind(self, spec: BoxSpec) -> dict[str, object]:
        """Build the guest agent's instructions for preparing the box, which it gets before any guest code runs."""
        return {
            "keep_image_env": not self.on_host,
            "umask": self.caller.umask,
            "holders": writable_mount_parents(spec),
            "home": etc.HOME,
            "home_links": home_links(self.workspace, self.extra_mounts, self.caller.home),
            "environment": environment.ENVIRONMENT,
            "site_folders": self.python.site_folders if self.on_host else None,
            "scripts": {records.SCRIPTS: self.python.scripts if self.on_host else []},
            "activation": self.image.conda.activation,
        }


@dataclass(frozen=True)
class _GuestReach:
    """The host's files that this guest, or an earlier one, can reach."""

    written: Sequence[str]
    mounts: Sequence[Mount]
    write_history: GuestWriteHistory

    def is_unwritable(self, path: str) -> bool:
        """Return True if no guest could have written a path.

        A symlink's own location counts too, since a guest could point it elsewhere.
        """
        locations = {real(path), place_of(path)}
        is_written = any(within_any(location, self.written) for location in locations)
        return not (is_written or self.write_history.folder_holding(*locations))

    def is_unreachable(self, path: str) -> bool:
        """Return True if no guest could have written a path, and this guest cannot read it either."""
        return self.is_unwritable(path) and not any(within(real(path), mount.source) for mount in self.mounts)


def _read_settings(request: CreateSandbox, caller: Caller, write_history: GuestWriteHistory) -> Settings:
    return apply_remote_policy(load_for_sandbox(request, caller, write_history), caller.variables)


def _usable_settings(read: Callable[[], Settings], past: PreviousPlan | None) -> tuple[Settings, str | None]:
    """Read the settings. If that fails for a sandbox that has run, return the last that worked, and the reason."""
    try:
        return read(), None
    except SandboxError as error:
        if past is None or error.reason not in BAD_SETTINGS:
            raise
        log.debug("Keeping the last good settings, because reading them failed with %s", error.reason)
        # The client has sent no value for a secret that was added since the previous plan.
        earlier = past.plan.settings.profile.secrets
        profile = past.settings.profile
        secrets = {
            name: secret
            for name, secret in profile.secrets.items()
            if name in earlier and replace(secret, scope=earlier[name].scope) == earlier[name]
        }
        return replace(past.settings, profile=replace(profile, secrets=secrets)), f"{error.message} {error.hint}"


def _volume_mounts(attached: Sequence[AttachedVolume], taken: Sequence[str]) -> list[Mount]:
    """Return the mounts for the attached volumes, except the layer. None may overlap a path in `taken`."""
    mounts = [
        ExtraMount(str(volume.folder), volume.target, volume.writable) for volume in attached if volume.target != LAYER
    ]
    check_no_overlap(mounts, taken)
    return [Mount(extra.source, extra.target, extra.writable, True) for extra in mounts]


def _choose_workspace(
    request: CreateSandbox,
    profile: Profile,
    folders: SandboxFolders,
    host: HostFolders,
    write_history: GuestWriteHistory,
    past: PreviousPlan | None,
) -> Workspace:
    """Choose the workspace. A sandbox that has run keeps its folder, unless the settings or the path have changed."""
    if not request.workspace:
        return workspace.own(str(folders.own_workspace), "none")
    if profile.workspace == "none":
        return workspace.own(str(folders.scratch / "empty"), "none")
    if not (past and (space := past.plan.workspace).shared):
        return workspace.choose(request.workspace, profile, host, write_history)
    before = past.plan.settings.profile
    has_same_settings = (space.mode, before.workspace_root) == (profile.workspace, profile.workspace_root)
    location = past.plan.mount_plan.pins[space.path].location()
    if past.moved_to:
        space = replace(space, path=past.moved_to, seen_at=space.guest_path)
    elif not (has_same_settings and request.workspace == space.wanted and location == space.guest_path):
        return workspace.choose(_current_path(request.workspace, space, location), profile, host, write_history)
    if why := host.unsafe_to_write(space.path):
        raise moved_error(space.path, f"it now {why}")
    return space


def _current_path(requested: str, space: Workspace, location: str | None) -> str:
    """Return the requested path if it still exists, and otherwise where the previous workspace has been moved to."""
    if os.path.lexists(requested):
        if requested == space.wanted and real(requested) not in (space.resolved, f"{location}{space.subfolder}"):
            raise moved_error(requested, "a symlink now leads elsewhere")
        return requested
    if location is None:
        raise SandboxError(
            "workspace_moved",
            printable(f"The folder {requested} has been deleted, or its disk is not mounted."),
            "Bring it back, or save the notebook in another folder.",
        )
    return location + space.subfolder if os.path.isdir(location + space.subfolder) else location


def _keep_previous_targets(extras: Sequence[ExtraMount], earlier: Plan) -> list[ExtraMount]:
    """Keep each shared folder that has moved with the workspace where the running box shows it."""
    targets = {earlier.mount_plan.pins[extra.source].location(): extra.target for extra in earlier.extra_mounts}
    return [replace(extra, target=targets.get(extra.source, extra.target)) for extra in extras]


def _plan_extra_mounts(
    profile: Profile, space: Workspace, caller: Caller, host: HostFolders, store: Store
) -> tuple[list[ExtraMount], list[str]]:
    """Check the profile's mounts and those remembered for the folder. Return them, with notices.

    A remembered mount that fails its check is only left out, since its disk may just be unplugged.
    """
    write_history = GuestWriteHistory(store)
    extras = [check_mount(spec, space.path, caller.home, host, write_history) for spec in profile.mounts]
    if not space.shared:
        return extras, []
    notes = []
    for spec in saved_policy.saved_mounts(store, (space.path + space.subfolder, space.path)):
        spec = spec if profile.inherit else replace(spec, mode="ro")
        try:
            extra = check_mount(spec, space.path, caller.home, host, write_history)
        except SandboxError as error:
            log.debug("Leaving out the remembered mount %r: %s", spec.source, error.reason)
            notes.append(f"{error.message} `jupyter sandbox mount --remove` forgets it.")
        else:
            if all(extra.target != other.target for other in extras):
                extras.append(extra)
    return extras, notes
