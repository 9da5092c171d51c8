"""Making the plan for one box."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from .. import engines
from ..api.kernels import BAD_SETTINGS
from ..api.lifecycle import CreateSandbox
from ..api.messages import Caller
from ..egress import presets
from ..engines import BoxSpec, Mount
from ..errors import SandboxError
from ..hostfs import reviews
from ..hostfs.settings_files import load_for_sandbox
from ..policy.folders import LAYER, HostFolders, within
from ..policy.regions import HOST_IMAGE
from ..policy.settings import Profile, Settings
from ..store import saved_policy
from ..store.key_records import key_records
from ..store.store import Store
from ..store.write_history import GuestWriteHistory
from ..text import printable
from ..wire import records
from . import caches, conda, environment, etc, extra_mounts, gpus, interpreters, limits, volumes, workspace
from . import host_image as stand_in
from . import network as secrets
from .agent_bundle import BOOTSTRAP
from .extra_mounts import ExtraMount
from .host import existing_real, find_host_folders
from .host_image import host_image, masks, no_host_image
from .lookups import place_of, real, remembering
from .masking import MaskedFiles
from .mounts import CopyOptions, MountPlan, blocked_links, home_links
from .network import NetworkSource, rule_warnings, settings_stamps
from .pins import moved_error
from .plan import AttachedVolume, BoxPlan, ClaimStorage, Plan, SandboxFolders
from .protection import GitClones
from .remote_settings import apply_remote_policy
from .workspace import Workspace


@dataclass(frozen=True)
class PreviousPlan:
    """What a sandbox's next plan takes from its last."""

    plan: Plan
    settings: Settings
    """The last reading of the settings that worked, which may be later than the plan's."""
    moved_to: str | None = None
    """Where the workspace now is, for a plan that is to serve the running box."""


@remembering()
def make_plan(
    request: CreateSandbox,
    caller: Caller,
    folders: SandboxFolders,
    store: Store,
    past: PreviousPlan | None,
    join_review: Callable[[str], None],
    provide: ClaimStorage,
    follow: Callable[[Workspace], None] = lambda space: None,
    with_secrets: bool = True,
) -> Plan:
    """`follow` is given the workspace before anything is read that is remembered for it."""
    draft = _PlanBuilder(request, caller, folders, store, past, follow)
    draft.claim(provide)
    draft.share(join_review)
    return draft.finish(with_secrets)


class _PlanBuilder:
    """Each step adds to what the earlier ones have found. The first claims nothing."""

    def __init__(
        self,
        request: CreateSandbox,
        caller: Caller,
        folders: SandboxFolders,
        store: Store,
        past: PreviousPlan | None,
        follow: Callable[[Workspace], None],
    ) -> None:
        self.request, self.caller, self.folders, self.store = request, caller, folders, store
        self.earlier = past.plan if past else None
        self.is_move = bool(past and past.moved_to)
        marks = self.marks = GuestWriteHistory(store)
        self.stamps = settings_stamps(caller)
        self.read_settings = functools.partial(_read_settings, request, caller, marks)
        settings, self.settings_error = _usable_settings(self.read_settings, past)
        self.settings = stand_in.with_fallback_image(settings, request.program, caller, folders.places)
        profile = self.profile = self.settings.profile
        self.on_host = profile.image == HOST_IMAGE
        callers = self.python = interpreters.describe(caller.python, caller.home, caller.variables)
        if self.on_host:
            path = environment.python_of(request.program, caller)
            self.python = interpreters.describe(path, caller.home, caller.variables)
        self.host = find_host_folders(caller, (callers, self.python), folders.places, request.workspace)
        self.space = _workspace(request, profile, folders, self.host, marks, past)
        follow(self.space)
        self.extra_mounts, self.notices = _extras(profile, self.space, caller, self.host, store)
        if past and past.moved_to:
            self.extra_mounts = _at_earlier_targets(self.extra_mounts, past.plan)
        self.region = self.settings.region.at_home(caller.home)
        self.can = engines.Capabilities()  # an engine that cannot mount refuses the host image itself
        self.image = no_host_image(self.python)
        if self.on_host:
            activation = conda.survey(self.python, request.program, profile, caller, marks)
            files = environment.files_of(request.program, caller)
            self.image = host_image(self.python, self.host, self.space.path, files, marks, activation)
        else:
            self.can = engines.capabilities(profile.engine, self.region, caller.variables, folders.runtime.parent)
        if not self.can.mount:
            unshared = [extra for extra in self.extra_mounts if not volumes.is_shared(extra.source, self.can)]
            volumes.refuse_extras([] if self.can.file_sharing else unshared, profile)
        self.gpu = gpus.plan(self.settings, caller.variables, self.can, self.on_host)

    def claim(self, provide: ClaimStorage) -> None:
        """The layer, volumes and caches, and with them every mount that is not of the user's own files."""
        tools = self.profile.caches if self.can.mount else ()
        packages = ",".join(self.python.site_folders) if self.on_host else ""
        claimed = self.claimed = provide(replace(self.profile, caches=tools), self.space, packages, self.can.mount)
        self.caches = caches.plan(tools, claimed.cache, self.space.path, self.caller, self.host, self.marks)
        if tools != self.profile.caches:
            self.caches.notes.append("`caches` is not used: this engine cannot see this machine's files.")
        self.fixed = [*self.image.mounts, *etc.mounts(self.folders.etc, self.on_host)]
        self.fixed += [Mount(str(claimed.layer), LAYER, True, True), *self.gpu.mounts, *self.caches.mounts]
        self.fixed += _volume_mounts(claimed.volumes, [self.space.guest_path, *(mount.target for mount in self.fixed)])

    def share(self, join_review: Callable[[str], None]) -> None:
        """The workspace and the other folders."""
        space, places, earlier = self.space, self.folders.places, self.earlier
        written = [str(places.state), *(extra.source for extra in self.extra_mounts if extra.writable)]
        written += [space.path] if space.mode == "rw" or not space.shared else []
        self.default_disk = {**limits.default_disk(written), **(earlier.default_disk if earlier else {})}
        room_for_copy = limits.disk_limit(self.settings, self.default_disk, str(places.state))
        if space.mode == "review":
            join_review(space.path)
        elif reviews.has_copy(places, space.path):
            self.notices += reviews.reminders(places, space.path)
        copies = {"copy": self.folders.scratch, "review": reviews.review_dir(places, space.path)}
        private = CopyOptions(copies[space.mode], room_for_copy, self.image.hidden) if space.mode in copies else None
        self.clones = earlier.clones if earlier else GitClones()
        stand_ins = self.folders.scratch.with_name("stand-ins")
        masked = earlier.mount_plan.masked if earlier else MaskedFiles(stand_ins, key_records(places.state))
        self.mount_plan = MountPlan(self.host, self.profile.unprotect, self.clones, masked)
        if not (earlier and self.is_move and self.mount_plan.follow_move(earlier.mount_plan, space, self.extra_mounts)):
            self.mount_plan.add(space, self.extra_mounts, private, self.fixed, self.request.profile)
        self.mount_plan.written += [str(self.claimed.cache)] if self.claimed.cache else []
        if self.mount_plan.pins[space.path].inode != space.inode:
            raise moved_error(space.path, "another has taken its place")

    def finish(self, with_secrets: bool) -> Plan:
        caller, profile, space, program = self.caller, self.profile, self.space, self.request.program
        trust = _Trust((space.path, *self.mount_plan.exposed), (*self.fixed, *self.mount_plan.mounts), self.marks)
        where = presets.PresetContext(caller.home, self.python.prefix, caller.variables, trust.is_sound)
        source = NetworkSource(self.read_settings, caller, where, self.store, space.path, self.request.profile)
        network = source.read(self.settings, ())
        logins = (path for preset in network.presets.values() if preset.credentials for path in preset.sources)
        hidden = (*self.image.hidden, *existing_real(logins), *self.caches.hidden, *self.mount_plan.sockets)
        for path in filterfalse(trust.is_private, self.can.key_files):
            message = printable(f"{path} gives control of the engine, and lies where sandboxed code can reach it.")
            raise SandboxError("bad_settings", message, "Move that file elsewhere, such as into ~/.docker or ~/.kube.")
        found_secrets = secrets.plan_secrets(profile, caller, trust.is_private) if with_secrets else {}
        from_host = environment.from_host(caller, self.image.mounts) if self.on_host else {}
        env = self.gpu.added_to(environment.variables(profile, caller, from_host | self.caches.env))
        programs = filter(trust.is_sound, interpreters.search_path(caller.variables.get("PATH", os.defpath)))
        box, remarks = self._box(hidden)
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
            nested=any(map(self.marks.folder_holding, (space.path, *(extra.source for extra in self.extra_mounts)))),
            default_disk=self.default_disk,
            network_source=source,
            network_stamps=self.stamps,
            network=network,
            secrets=found_secrets,
            env=env,
            path=[*environment.search_path(self.python if self.on_host else None), *filter(None, [self.gpu.folder])],
            kernel=environment.kernel(program, caller, env, self.on_host),
            engine_variables={**caller.variables, "PATH": ":".join(programs)},
            notices=[*filter(None, notices), *rule_warnings(profile.allow_net)],
            notes=[*remarks, *self.gpu.notes, *self.caches.notes],
            settings_error=self.settings_error,
        )

    def _box(self, hidden: Sequence[str]) -> tuple[BoxPlan, list[str]]:
        """And notes for the status."""
        profile, space, sharing, can, layer = self.profile, self.space, self.mount_plan, self.can, self.claimed.layer
        spec = BoxSpec(
            image=None if self.on_host else profile.image,
            runtime=profile.runtime,
            command=(self.python.executable if self.on_host else "python3", "-I", "-S", "-c", BOOTSTRAP),
            mounts=(*self.fixed, *sharing.mounts),
            masks=tuple(masks(hidden, (*self.image.mounts, *self.caches.mounts, *sharing.mounts))),
            symlinks=tuple(self.image.links),
            limits=limits.box_limits(self.settings, can),
            devices=self.gpu.devices,
            gpus=self.gpu.request,
        )
        ids = None if can.mount else volumes.ids_for_mounting(space, sharing, can)
        inodes = {mount.target: sharing.pins[mount.source].inode for mount in sharing.mounts if can.mount or ids}
        synced: tuple[volumes.SyncedVolume, ...] = ()
        notes = self.image.notes
        if ids:
            spec = volumes.with_shared_mounts(spec, sharing, ids, layer)
        elif not can.mount:
            volumes.refuse_extras([] if can.file_sharing else self.extra_mounts, profile)
            is_own = space.path == str(self.folders.own_workspace)
            spec, synced, notes = volumes.without_mounts(
                spec, space, sharing, hidden, profile.unprotect, is_own, can.place, layer
            )
            unshareable = (*hidden, *(spot.real for spot in sharing.stand_in_mounts))
            spec = replace(spec, mounts=volumes.file_sharing_mounts(self.extra_mounts, space, unshareable, self.marks))
        enforced = self.settings.require_enforced
        bind = self._bind(spec)
        return BoxPlan(profile.engine, spec, bind, inodes, enforced, self.region, synced, profile.unprotect), notes

    def _bind(self, spec: BoxSpec) -> dict[str, object]:
        return {
            "keep_image_env": not self.on_host,
            "umask": self.caller.umask,
            "holders": engines.writable_mount_parents(spec),
            "home": etc.HOME,
            "home_links": home_links(self.space, self.extra_mounts, self.caller.home),
            "environment": environment.ENVIRONMENT,
            "site_folders": self.python.site_folders if self.on_host else None,
            "scripts": {records.SCRIPTS: self.python.scripts if self.on_host else []},
            "activation": self.image.conda.activation,
        }


@dataclass(frozen=True)
class _Trust:
    """Which of the host's files this guest, and earlier ones, cannot reach."""

    written: Sequence[str]
    mounts: Sequence[Mount]
    marks: GuestWriteHistory

    def is_sound(self, path: str) -> bool:
        """Whether no guest could have written it. A link's own place counts too, since one could point it elsewhere."""
        forms = {real(path), place_of(path)}
        is_written = any(within(form, top) for form in forms for top in self.written)
        return not (is_written or self.marks.folder_holding(*forms))

    def is_private(self, path: str) -> bool:
        return self.is_sound(path) and not any(within(real(path), mount.source) for mount in self.mounts)


def _read_settings(request: CreateSandbox, caller: Caller, marks: GuestWriteHistory) -> Settings:
    return apply_remote_policy(load_for_sandbox(request, caller, marks), caller.variables)


def _usable_settings(read: Callable[[], Settings], past: PreviousPlan | None) -> tuple[Settings, str | None]:
    """Read the settings. If that fails for a sandbox that has run, return the last that worked, and the reason."""
    try:
        return read(), None
    except SandboxError as error:
        if past is None or error.reason not in BAD_SETTINGS:
            raise
        # A secret that has been added since the last plan has no value here.
        earlier, profile = past.plan.settings.profile.secrets, past.settings.profile
        secrets = {
            name: secret
            for name, secret in profile.secrets.items()
            if name in earlier and replace(secret, scope=earlier[name].scope) == earlier[name]
        }
        return replace(past.settings, profile=replace(profile, secrets=secrets)), f"{error.message} {error.hint}"


def _volume_mounts(attached: Sequence[AttachedVolume], taken: Sequence[str]) -> list[Mount]:
    apart = [
        ExtraMount(str(volume.folder), volume.target, volume.writable) for volume in attached if volume.target != LAYER
    ]
    extra_mounts.check_no_overlap(apart, taken)
    return [Mount(extra.source, extra.target, extra.writable, True) for extra in apart]


def _workspace(
    request: CreateSandbox,
    profile: Profile,
    folders: SandboxFolders,
    host: HostFolders,
    marks: GuestWriteHistory,
    past: PreviousPlan | None,
) -> Workspace:
    if not request.workspace:
        return workspace.own(str(folders.own_workspace), "none")
    if profile.workspace == "none":
        return workspace.own(str(folders.scratch / "empty"), "none")
    if not (past and (space := past.plan.workspace).shared):
        return workspace.choose(request.workspace, profile, host, marks)
    before = past.plan.settings.profile
    is_as_before = (before.workspace, before.workspace_root) == (profile.workspace, profile.workspace_root)
    location = past.plan.mount_plan.pins[space.path].location()
    if past.moved_to:
        space = replace(space, path=past.moved_to, seen_at=space.guest_path)
    elif not (is_as_before and request.workspace == space.wanted and location == space.guest_path):
        return workspace.choose(_where_now(request.workspace, space, location), profile, host, marks)
    if why := host.unsafe_to_write(space.path):
        raise moved_error(space.path, f"it now {why}")
    return space


def _where_now(wanted: str, space: Workspace, location: str | None) -> str:
    """Return the wanted path while it leads anywhere, and otherwise where the last workspace has been moved to."""
    if os.path.lexists(wanted):
        if wanted == space.wanted and real(wanted) not in (space.resolved, f"{location}{space.subfolder}"):
            raise moved_error(wanted, "a symlink now leads elsewhere")
        return wanted
    if location is None:
        raise SandboxError(
            "workspace_moved",
            printable(f"The folder {wanted} has been deleted, or its disk is not mounted."),
            "Bring it back, or save the notebook in another folder.",
        )
    return location + space.subfolder if os.path.isdir(location + space.subfolder) else location


def _at_earlier_targets(extras: Sequence[ExtraMount], earlier: Plan) -> list[ExtraMount]:
    """Keep each shared folder that has moved with the workspace where the running box shows it."""
    targets = {earlier.mount_plan.pins[extra.source].location(): extra.target for extra in earlier.extra_mounts}
    return [replace(extra, target=targets.get(extra.source, extra.target)) for extra in extras]


def _extras(
    profile: Profile, space: Workspace, caller: Caller, host: HostFolders, store: Store
) -> tuple[list[ExtraMount], list[str]]:
    """A remembered mount that no longer works is left out with a note: its disk may only be unplugged."""
    extras = [
        extra_mounts.check(share, space.path, caller.home, host, GuestWriteHistory(store)) for share in profile.mounts
    ]
    notes = []
    for share in saved_policy.saved_mounts(store, (space.path + space.subfolder, space.path)) if space.shared else ():
        share = share if profile.inherit else replace(share, mode="ro")
        try:
            extra = extra_mounts.check(share, space.path, caller.home, host, GuestWriteHistory(store))
        except SandboxError as error:
            notes.append(f"{error.message} `jupyter sandbox mount --remove` forgets it.")
        else:
            extras += [extra] if all(extra.target != other.target for other in extras) else []
    return extras, notes
