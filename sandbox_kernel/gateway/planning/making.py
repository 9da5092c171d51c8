"""Making the plan for one box."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

from ... import engines
from ...api.messages import Caller, Create, Variables
from ...egress import presets, trust
from ...engines import BoxSpec, Mount, remote
from ...errors import SandboxError
from ...hostfs import remembered, reviews
from ...hostfs.marks import Marks
from ...hostfs.settings_files import load_settings
from ...hostfs.store import Store
from ...policy import hub
from ...policy.folders import LAYER, HostFolders, within
from ...policy.regions import HOST_IMAGE, Region
from ...policy.settings import Profile, Settings
from ...text import printable
from ..bundle import BOOTSTRAP
from . import caches, conda, environment, etc, gpus, interpreters, limits, secrets, shares, stand_in, volumes, workspace
from .clones import Clones
from .host import existing_real, survey
from .host_image import host_image, masks, no_host_image
from .lookups import place_of, real, remembering
from .mounts import Private, Sharing, home_links
from .network import NetworkSource, stamps, warnings
from .pins import moved
from .plan import Attached, BoxPlan, Folders, Plan, Provide
from .shares import Extra
from .workspace import Workspace


def wanted_variables(
    caller: Caller, profile: str, marks: Marks, overrides: Mapping[str, object] | None = None
) -> Variables:
    """A trailing * stands for any ending."""
    settings, _ = load_settings(caller, profile, overrides or {}, marks)
    groups = engines.VARIABLES, interpreters.VARIABLES, presets.VARIABLES, trust.VARIABLES, environment.COPIED
    proxy = [settings.proxy] if isinstance(settings.proxy, str) else []
    prefix = os.path.dirname(os.path.dirname(caller.python))
    where = presets.Surroundings(caller.home, prefix, {}, lambda path: not marks.folder_holding(path))
    mentioned = presets.mentioned_variables(settings.profile.allow_net, where)
    of_hub = (*hub.VARIABLES, *(remote.VARIABLES if settings.shared else ()))
    of_profile = (*settings.profile.pass_env, *gpus.VARIABLES, *(caches.VARIABLES if settings.profile.caches else ()))
    names = [name for group in (*groups, of_profile, proxy, mentioned, of_hub) for name in group]
    return Variables(names, secrets.sources(settings.profile))


@remembering()
def make_plan(
    request: Create,
    caller: Caller,
    folders: Folders,
    store: Store,
    earlier: Plan | None,
    join_review: Callable[[str], None],
    provide: Provide,
    with_secrets: bool = True,
) -> Plan:
    def read_settings() -> Settings:
        return remote.under_terms(load_settings(caller, request.profile, request.overrides, marks)[0], caller.variables)

    marks, before = Marks(store), stamps(caller)
    settings = stand_in.applied(read_settings(), request.program, caller, folders.places)
    profile = settings.profile
    on_host = profile.image == HOST_IMAGE
    python = callers = interpreters.describe(caller.python, caller.home, caller.variables)
    if on_host:
        python = interpreters.describe(environment.python_of(request.program, caller), caller.home, caller.variables)
    host = survey(caller, (callers, python), folders.places, request.workspace)
    space = _workspace(request, profile, folders, host, marks, earlier)
    extras, notes = _extras(profile, space, caller, host, store)
    region = _region(settings.region, caller.home)
    can = engines.Capabilities()  # an engine that cannot mount refuses the host image itself
    if not on_host:
        can = engines.capabilities(profile.engine, region, caller.variables, folders.runtime.parent)
    if not can.mount:
        volumes.refuse_extras([extra for extra in extras if not volumes.is_shared(extra.source, can)], profile)
    image = no_host_image(python)
    if on_host:
        activation = conda.survey(python, request.program, profile, caller, marks)
        image = host_image(python, host, space.path, environment.files_of(request.program, caller), marks, activation)
    gpu = gpus.plan(settings, caller.variables, can, on_host)
    tools = profile.caches if can.mount else ()
    claimed = provide(replace(profile, caches=tools), space, ",".join(python.site_folders) if on_host else "")
    layer, attached = claimed.layer, claimed.volumes
    cached = caches.plan(tools, claimed.cache, space.path, caller, host, marks)
    if tools != profile.caches:
        cached.notes.append("`caches` is not used: this engine cannot see this machine's files.")
    fixed = [*image.mounts, *etc.mounts(folders.runtime / "etc", on_host), Mount(str(layer), LAYER, True, True)]
    fixed += [*gpu.mounts, *cached.mounts]
    fixed += _volume_mounts(attached, [space.inside, *(mount.target for mount in fixed)])
    default_disk = earlier.default_disk if earlier else limits.default_disk((str(folders.places.state), space.path))
    disk = limits.disk_limit(settings, default_disk)
    copies = {"copy": folders.scratch, "review": reviews.home_of(folders.places, space.path)}
    if space.mode == "review":
        join_review(space.path)
    elif reviews.has_copy(folders.places, space.path):
        notes += reviews.reminders(folders.places, space.path)
    clones = earlier.clones if earlier else Clones()
    sharing = Sharing(host, profile.unprotect, clones)
    sharing.add(space, extras, Private(copies[space.mode], disk, image.hidden) if space.mode in copies else None, fixed)
    sharing.written += [str(claimed.cache)] if claimed.cache else []
    if sharing.pins[space.path].inode != space.inode:
        raise moved(space.path, "another has taken its place")

    def trusted(path: str) -> bool:
        # A link's own place counts too, since a guest could point it elsewhere.
        forms = {real(path), place_of(path)}
        tops = space.path, *sharing.exposed
        return not (any(within(form, top) for form in forms for top in tops) or marks.folder_holding(*forms))

    def is_private(path: str) -> bool:
        return trusted(path) and not any(within(real(path), mount.source) for mount in spec.mounts)

    where = presets.Surroundings(caller.home, python.prefix, caller.variables, trusted)
    source = NetworkSource(read_settings, caller, where, store, space.path, request.profile)
    network = source.read(settings, ())
    logins = existing_real(path for preset in network.presets.values() if preset.credentials for path in preset.sources)
    hidden = (*image.hidden, *logins, *cached.hidden)
    spec = BoxSpec(
        image=None if on_host else profile.image,
        runtime=profile.runtime,
        command=(python.executable if on_host else "python3", "-I", "-S", "-c", BOOTSTRAP),
        mounts=(*fixed, *sharing.mounts),
        masks=tuple(masks(hidden, (*image.mounts, *cached.mounts, *sharing.mounts))),
        links=tuple(image.links),
        limits=limits.box_limits(settings, can),
        devices=gpu.devices,
        gpus=gpu.request,
    )
    for path in filterfalse(is_private, can.key_files):
        message = printable(f"{path} gives control of the engine, and lies where sandboxed code can reach it.")
        raise SandboxError("bad_settings", message, "Move that file elsewhere, such as into ~/.docker or ~/.kube.")
    ids = None if can.mount else volumes.ids_for_mounting(space, sharing, can)
    inodes = {mount.target: sharing.pins[mount.source].inode for mount in sharing.mounts if can.mount or ids}
    synced: tuple[volumes.Synced, ...] = ()
    remarks = image.notes
    bind = {
        "keep_image_env": not on_host,
        "umask": caller.umask,
        "file_size_limit": max([disk, *(volume.capacity or 0 for volume in attached if volume.writable)]),
        "home": etc.HOME,
        "home_links": home_links(space, extras, caller.home),
        "environment": environment.ENVIRONMENT,
        "site_folders": python.site_folders if on_host else None,
        "scripts": {environment.SCRIPTS: python.scripts if on_host else []},
        "activation": image.conda.activation,
    }
    from_host = environment.from_host(caller, image.mounts) if on_host else {}
    env = gpu.added_to(environment.variables(profile, caller, from_host | cached.env))
    programs = ":".join(filter(trusted, interpreters.search_path(caller.variables.get("PATH", os.defpath))))
    found_secrets = secrets.plan_secrets(profile, caller, is_private) if with_secrets else {}
    is_own = space.path == str(folders.own_workspace)
    if ids:
        spec = volumes.with_shared_mounts(spec, sharing, ids, layer)
    elif not can.mount:
        volumes.refuse_extras(extras, profile)
        spec, synced, remarks = volumes.without_mounts(
            spec, space, sharing, hidden, profile.unprotect, is_own, can.place, layer
        )
    return Plan(
        profile_name=request.profile,
        settings=settings,
        box=BoxPlan(profile.engine, spec, bind, inodes, settings.require_enforced, region, synced),
        folders=folders,
        layer=layer,
        volumes=attached,
        hidden=hidden,
        workspace=space,
        extras=extras,
        sharing=sharing,
        clones=clones,
        nested=any(map(marks.folder_holding, (space.path, *(extra.source for extra in extras)))),
        default_disk=default_disk,
        network_source=source,
        network_stamps=before,
        network=network,
        secrets=found_secrets,
        env=env,
        path=[*environment.search_path(python if on_host else None), *filter(None, [gpu.folder])],
        kernel=environment.kernel(request.program, caller, env, on_host),
        engine_variables={**caller.variables, "PATH": programs},
        notices=[
            *filter(None, [space.notice]),
            *notes,
            *sharing.notes,
            *image.conda.notices,
            *warnings(profile.allow_net),
        ],
        notes=[*remarks, *gpu.notes, *cached.notes],
    )


def _volume_mounts(attached: Sequence[Attached], taken: Sequence[str]) -> list[Mount]:
    apart = [Extra(str(volume.folder), volume.target, volume.writable) for volume in attached if volume.target != LAYER]
    shares.check_apart(apart, taken)
    return [Mount(extra.source, extra.target, extra.writable, True) for extra in apart]


def _region(region: Region, home: str) -> Region:
    folder = region.cert_path
    return replace(region, cert_path=home + folder[1:]) if folder and folder.startswith("~/") else region


def _workspace(
    request: Create, profile: Profile, folders: Folders, host: HostFolders, marks: Marks, earlier: Plan | None
) -> Workspace:
    """Unless its settings have changed, it must stay the very same folder."""
    before = earlier and earlier.settings.profile
    if earlier and before and (before.workspace, before.workspace_root) == (profile.workspace, profile.workspace_root):
        space = earlier.workspace
        if space.shared and (why := host.unsafe_to_write(space.path)):
            raise moved(space.path, f"it now {why}")
        return space
    if not request.workspace:
        return workspace.own(str(folders.own_workspace), "none")
    if profile.workspace == "none":
        return workspace.own(str(folders.scratch / "empty"), "none")
    return workspace.choose(request.workspace, profile, host, marks)


def _extras(
    profile: Profile, space: Workspace, caller: Caller, host: HostFolders, store: Store
) -> tuple[list[Extra], list[str]]:
    """A remembered mount that no longer works is left out with a note: its disk may only be unplugged."""
    extras = [shares.check(share, space.path, caller.home, host, Marks(store)) for share in profile.mounts]
    notes = []
    for share in remembered.mounts_of(store, (space.cwd, space.path)) if space.shared else ():
        share = share if profile.inherit else replace(share, mode="ro")
        try:
            extra = shares.check(share, space.path, caller.home, host, Marks(store))
        except SandboxError as error:
            notes.append(f"{error.message} `jupyter sandbox mount --remove` forgets it.")
        else:
            extras += [extra] if all(extra.target != other.target for other in extras) else []
    return extras, notes
