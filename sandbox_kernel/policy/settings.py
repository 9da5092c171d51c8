"""Merging sandbox.toml files into the settings of one profile, within what an administrator allows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import SandboxError, suggest
from ..text import quoted
from . import previews, quotas, regions
from .host_resources import ALL_GPUS, Gpus, MountSpec, VolumeSpec
from .hosts import Endpoint
from .network import Upstream
from .regions import HOST_IMAGE, KUBERNETES, Cluster, Region
from .remote_policy import REMOTE, RemotePolicy, SharedGateway
from .rules import Rule, parse_entry
from .schema import DEFAULT_PROFILE, LIMITS, PROFILE, Entries, SettingsFile, read_table
from .secrets import SecretSetting
from .spawn import SpawnPolicy

DEFAULT_IDLE = 60.0
"""The seconds that an idle gateway keeps running, if `Settings.idle` is None."""
REQUEST = "the request"
"""The origin of values that the caller gave, rather than a file."""
_ALWAYS_INHERITED = (
    *("engine", "image", "runtime", "region", "workspace", "deny_net", "inspect_tls", "start_timeout"),
    *("kernel_lifetime", *LIMITS),
)
"""The keys that are inherited even with `inherit = false`, since they give the code nothing."""
_STRICT = (("outputs", "strict"), ("keep", False))
"""The values that are inherited likewise, although other values of the same keys are not."""
_WORKSPACE_ACCESS = {"none": 0, "ro": 1, "copy": 1, "review": 2, "rw": 3}
_OUTPUT_FREEDOM = {"strict": 0, "framed": 1, "trusted": 2}


@dataclass(frozen=True)
class Profile:
    """One profile's values, after merging. `schema.PROFILE` describes each key.

    A limit of None means the default, which depends on the machine.
    """

    inherit: bool = True
    engine: str = "auto"
    image: str = HOST_IMAGE
    runtime: str | None = None
    region: str | None = None
    workspace: str = "rw"
    workspace_root: str = "folder"
    mounts: tuple[MountSpec, ...] = ()
    volumes: tuple[VolumeSpec, ...] = ()
    snapshot: str = ""
    keep: bool | None = None
    """None keeps the layer only for a notebook whose workspace is writable."""
    caches: tuple[str, ...] = ()
    cache_scope: str = "folder"
    checkpoints: int = 0
    unprotect: tuple[str, ...] = ()
    outputs: str = "framed"
    allow_net: Entries = ("@pip",)
    deny_net: Entries = ()
    on_deny: str = "block"
    ask_timeout: float = 60.0
    inspect_tls: bool = False
    secrets: Mapping[str, SecretSetting] = field(default_factory=dict)
    memory: int | None = None
    cpus: float | None = None
    processes: int = 1024
    disk: int | None = None
    gpus: Gpus = field(default_factory=Gpus)
    env: Mapping[str, str] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    start_timeout: float = 120.0
    kernel_lifetime: float | None = None
    spawn: SpawnPolicy | None = None


@dataclass(frozen=True)
class Settings:
    """Everything that applies to one sandbox: its profile, and the other sections of all settings files."""

    profile: Profile
    origins: Mapping[str, str]
    """Where each profile key that is not at its default was set."""
    routes: Mapping[Endpoint, Endpoint]
    ca_file: str | None
    idle: float | None
    limit_ceilings: Mapping[str, float]
    net_ceilings: tuple[Entries, ...]
    """Each file's `ceiling.allow_net`. A connection must match all of them."""
    require_enforced: frozenset[str]
    proxy: Upstream | str | None = None
    """The upstream proxy, or the name of the environment variable that holds its URL."""
    no_proxy: Entries = ()
    max_lifetime: float = 24 * 3600
    max_sandboxes: int | None = None
    gpu_ceiling: int | None = None
    pool: int = 1
    max_warm: int = 8
    quota: tuple[quotas.Quota, ...] = ()
    """The quotas of all files."""
    regions: Mapping[str, Region] = field(default_factory=dict)
    snapshots: Mapping[str, str] = field(default_factory=dict)
    """The snapshots that profiles start from, each with the name of one such profile."""
    preview: previews.PreviewSettings = field(default_factory=previews.PreviewSettings)
    shared: SharedGateway | None = None
    """The shared gateway, if the profile runs there."""
    remote_policy: RemotePolicy | None = None
    """The shared gateway's policy, once `under_remote_policy` has applied it."""
    admin_presets: frozenset[str] = frozenset()
    """The presets in a Hub administrator's ceiling. Files in the user's home folder do not affect them."""
    cluster: Cluster = field(default_factory=Cluster)
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """Warnings about settings that the user wrote and that have no effect on this sandbox."""

    @property
    def max_gpus(self) -> int:
        return ALL_GPUS if self.gpu_ceiling is None else self.gpu_ceiling

    @property
    def region(self) -> Region:
        """The place where the sandbox runs, whether or not the profile names a region."""
        if self.shared:
            return Region(REMOTE, shared=self.shared)
        if self.profile.region:
            return self.regions[self.profile.region]
        return Region(KUBERNETES, cluster=self.cluster) if self.profile.engine == KUBERNETES else Region()


def resolve(files: Sequence[SettingsFile], profile: str, overrides: Mapping[str, object]) -> Settings:
    """Merge the files, given weakest first, and then the caller's overrides. The strictest ceiling always wins."""

    def every(section: str, key: str) -> list[Any]:
        return [file.sections[section][key] for file in files if key in file.sections.get(section, {})]

    def merged(section: str) -> dict[str, Any]:
        return {key: value for file in files for key, value in file.sections.get(section, {}).items()}

    keys, origins = _merge_profile(files, profile, overrides)
    cluster_keys = merged("kubernetes")
    named_regions = {name: regions.build(own, cluster_keys) for name, own in merged("region_keys").items()}
    if "region" in keys:
        for key, value in regions.profile_keys(regions.find(keys["region"], named_regions), keys).items():
            if key not in overrides or key == "engine":
                keys[key] = value
                origins[key] = f"region {keys['region']}"

    network = merged("network")
    gateway = merged("gateway")
    profiles = [(name, own) for file in files for name, own in file.profiles.items()]
    return Settings(
        profile=Profile(**keys),
        origins=origins,
        routes={source: target for routes in every("network", "routes") for source, target in routes.items()},
        ca_file=network.get("ca_file"),
        idle=gateway.get("idle"),
        pool=gateway.get("pool", Settings.pool),
        max_warm=gateway.get("spares", Settings.max_warm),
        limit_ceilings={key: min(found) for key in LIMITS if (found := every("ceiling", key))},
        net_ceilings=tuple(every("ceiling", "allow_net")),
        require_enforced=frozenset().union(*every("ceiling", "require_enforced")),
        proxy=next(filter(None, map(_proxy, reversed(files))), None),
        no_proxy=network.get("no_proxy", ()),
        max_lifetime=min(every("ceiling", "lifetime"), default=Settings.max_lifetime),
        max_sandboxes=min(every("ceiling", "sandboxes"), default=None),
        gpu_ceiling=min(every("ceiling", "gpus"), default=None),
        quota=quotas.gather(file.sections.get("quota", {}) for file in files),
        regions=named_regions,
        cluster=Cluster(**cluster_keys),
        shared=SharedGateway(profile=profile, **merged("remote")) if keys.get("engine") == REMOTE else None,
        preview=previews.PreviewSettings(**merged("previews")),
        snapshots={own["snapshot"]: name for name, own in profiles if own.get("snapshot")},
    )


def _merge_profile(
    files: Sequence[SettingsFile], profile: str, overrides: Mapping[str, object]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Merge the default profile, the named one and the overrides. Return each key's value, and its origin."""
    known = {DEFAULT_PROFILE}.union(*(file.profiles for file in files))
    if profile not in known:
        raise SandboxError(
            "unknown_profile",
            f"There is no profile {quoted(profile)}.",
            f"{suggest(profile, known)} Profiles are defined under [profiles.NAME] in sandbox.toml.",
        )
    inherited = [(file.path, file.profiles.get(DEFAULT_PROFILE, {})) for file in files]
    own = [(file.path, file.profiles.get(profile, {})) for file in files if profile != DEFAULT_PROFILE]
    own.append((REQUEST, read_table(REQUEST, "", PROFILE, dict(overrides))))
    if not next((table["inherit"] for _, table in reversed(own) if "inherit" in table), True):
        restrictions = [(origin, _restrictions(table)) for origin, table in inherited]
        inherited = [("`inherit = false`", {"allow_net": ()}), *restrictions]
    keys: dict[str, Any] = {}
    origins = {}
    for origin, table in (*inherited, *own):
        for key, value in table.items():
            keys[key] = _merge(key, keys[key], value) if key in keys else value
            origins[key] = origin
    return keys, origins


def _proxy(file: SettingsFile) -> Any:
    network = file.sections.get("network", {})
    return network.get("proxy") or network.get("proxy_from_env")


def _restrictions(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the keys that a profile inherits even with `inherit = false`."""
    return {key: value for key, value in keys.items() if key in _ALWAYS_INHERITED or (key, value) in _STRICT}


def _merge(key: str, earlier: Any, later: Any) -> Any:
    if key in ("env", "secrets"):
        return {**earlier, **later}
    if key == "deny_net":
        return tuple(dict.fromkeys((*earlier, *later)))
    return later


def check_routes_within_ceiling(own: Sequence[SettingsFile], given: Sequence[SettingsFile]) -> None:
    """Refuse a user's route or proxy that would lead an allowed name outside an administrator's ceiling.

    `own` are the files that the user can write, and `given` are the others.
    """
    for admin_file in given:
        if (ceiling := admin_file.sections.get("ceiling", {}).get("allow_net")) is None:
            continue
        for file in own:
            for key, target in _redirections(file):
                if not (target and _lists_address(ceiling, target)):
                    raise SandboxError(
                        "bad_settings",
                        f"In {file.path}, network.{key} leads to {target or 'any host'}, which is not an address in "
                        f"the ceiling of {admin_file.path}.",
                        "Take it out, or ask the Hub's administrator to add it to that file.",
                    )


def _redirections(file: SettingsFile) -> Iterator[tuple[str, Endpoint | None]]:
    """Yield each key that sends connections elsewhere, with its target. None is a target that could be anything."""
    network = file.sections.get("network", {})
    yield from (("routes", target) for target in network.get("routes", {}).values())
    if "proxy" in network:
        yield "proxy", network["proxy"].endpoint
    if "proxy_from_env" in network:
        yield "proxy_from_env", None


def _lists_address(ceiling: Entries, target: Endpoint) -> bool:
    """Return True if a ceiling allows the target by address. Nothing checks where a route's or proxy's name leads."""
    return not isinstance(target.host, str) and any(isinstance(rule, Rule) and rule.allows(target) for rule in ceiling)


def under_remote_policy(settings: Settings, policy: RemotePolicy) -> Settings:
    """Apply a shared gateway's policy. It fills in what the user left unset, and the user can only narrow it."""
    own = settings.profile
    check_same("image", None if own.image == HOST_IMAGE else own.image, policy.image, policy.profile)
    check_same("runtime", own.runtime, policy.runtime, policy.profile)
    unset = {key: value for key, value in policy.limits.items() if key not in settings.origins}
    profile = replace(
        own,
        image=policy.image,
        runtime=policy.runtime,
        allow_net=own.allow_net if "allow_net" in settings.origins else tuple(map(parse_entry, policy.allow_net)),
        deny_net=(*own.deny_net, *map(parse_entry, policy.deny_net)),
        gpus=Gpus(own.gpus.count if "gpus" in settings.origins else policy.gpus),
        env={**policy.env, **own.env},
        **unset,  # type: ignore[arg-type]
    )
    ceilings = {key: min(most, settings.limit_ceilings.get(key, most)) for key, most in policy.ceilings.items()}
    return replace(
        settings,
        profile=profile,
        remote_policy=policy,
        limit_ceilings={**settings.limit_ceilings, **ceilings},
        net_ceilings=(*settings.net_ceilings, *(tuple(map(parse_entry, each)) for each in policy.net_ceilings)),
        max_sandboxes=min(settings.max_sandboxes or policy.sandboxes, policy.sandboxes),
        gpu_ceiling=min(settings.max_gpus, policy.most_gpus),
        routes={},
        proxy=None,
    )


def check_same(key: str, requested: str | None, offered: str | None, profile: str) -> None:
    """Refuse a requested image or runtime that differs from the one in the shared gateway's profile."""
    if requested not in (None, offered):
        actual = f"the {key} {offered}" if offered else f"no {key}"
        raise SandboxError(
            "above_ceiling",
            f"The shared gateway's profile {quoted(profile)} has {actual}, and not {quoted(str(requested))}.",
            f"Leave `{key}` out, or ask an administrator for a profile that has it.",
        )


def tightened(earlier: Settings, later: Settings) -> list[str]:
    """List the keys that are stricter in `later` and that a running sandbox cannot apply."""
    old = earlier.profile
    new = later.profile
    is_stricter = {
        **{key: getattr(old, key) != getattr(new, key) for key in ("engine", "runtime", "region")},
        "workspace": _WORKSPACE_ACCESS[new.workspace] < _WORKSPACE_ACCESS[old.workspace]
        or (old.workspace, new.workspace) == ("copy", "ro"),
        "workspace_root": (old.workspace_root, new.workspace_root) == ("project", "folder"),
        "outputs": _OUTPUT_FREEDOM[new.outputs] < _OUTPUT_FREEDOM[old.outputs],
        **{
            key: not set(getattr(old, key)) <= set(getattr(new, key))
            for key in ("mounts", "volumes", "caches", "unprotect", "pass_env", "env")
        },
        "keep": new.keep is False and old.keep is not False,
        **{key: _limit(later, key) < _limit(earlier, key) for key in LIMITS},
        "gpus": min(new.gpus.count, later.max_gpus) < min(old.gpus.count, earlier.max_gpus),
        "kernel_lifetime": (new.kernel_lifetime or math.inf) < (old.kernel_lifetime or math.inf),
        "require_enforced": not later.require_enforced <= earlier.require_enforced,
    }
    return [key for key, stricter in is_stricter.items() if stricter]


def _limit(settings: Settings, key: str) -> float:
    return min(getattr(settings.profile, key) or math.inf, settings.limit_ceilings.get(key, math.inf))
