"""Merging sandbox.toml files into the settings of one profile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import SandboxError, suggest
from ..text import quoted
from . import previews, quotas, regions, remote_policy
from .gpus import ALL, Gpus
from .hosts import Endpoint
from .mounts import MountSpec, VolumeSpec
from .network import Upstream
from .regions import HOST_IMAGE, KUBERNETES, Cluster, Region
from .remote_policy import REMOTE, RemotePolicy, SharedGateway
from .schema import DEFAULT_PROFILE, LIMITS, PROFILE, Entries, SettingsFile, read_table
from .secrets import SecretSetting
from .spawn import SpawnPolicy

REQUEST = "the request"
"""The origin of a caller's own values."""
_ALWAYS_INHERITED = (
    *("engine", "image", "runtime", "region", "workspace", "deny_net", "inspect_tls", "start_timeout"),
    *("kernel_lifetime", *LIMITS),
)
"""Even with `inherit = false`, since they give the code nothing."""
_STRICT = (("outputs", "strict"), ("keep", False))
"""Likewise these values, though not the other values of their keys."""


@dataclass(frozen=True)
class Profile:
    """A limit of None stands for the default, which depends on the machine."""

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
    """None keeps a notebook's layer where its workspace is writable."""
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
    profile: Profile
    origins: Mapping[str, str]
    """For each profile key that is not at its default, where it was set."""
    routes: Mapping[Endpoint, Endpoint]
    ca_file: str | None
    idle: float | None
    limit_ceilings: Mapping[str, float]
    net_ceilings: tuple[Entries, ...]
    require_enforced: frozenset[str]
    proxy: Upstream | str | None = None
    """Text names the variable that holds it."""
    no_proxy: Entries = ()
    max_lifetime: float = 24 * 3600
    max_sandboxes: int | None = None
    gpu_ceiling: int | None = None
    pool: int = 1
    max_warm: int = 8
    quota: tuple[quotas.Quota, ...] = ()
    """Those of every file."""
    regions: Mapping[str, Region] = field(default_factory=dict)
    snapshots: Mapping[str, str] = field(default_factory=dict)
    """Those that any profile boots from, each with such a profile."""
    preview: previews.PreviewSettings = field(default_factory=previews.PreviewSettings)
    shared: SharedGateway | None = None
    """Set if the profile runs there."""
    remote_policy: RemotePolicy | None = None
    """That gateway's, once the rest has been brought under them."""
    admin_presets: frozenset[str] = frozenset()
    """Those in a Hub administrator's ceiling. No file in the user's home folder has a say in them."""
    cluster: Cluster = field(default_factory=Cluster)
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """About settings that the user wrote and that have no effect on this sandbox."""

    @property
    def max_gpus(self) -> int:
        return ALL if self.gpu_ceiling is None else self.gpu_ceiling

    @property
    def region(self) -> Region:
        if self.shared:
            return Region(REMOTE, shared=self.shared)
        if self.profile.region:
            return self.regions[self.profile.region]
        return Region(KUBERNETES, cluster=self.cluster) if self.profile.engine == KUBERNETES else Region()


def resolve(files: Sequence[SettingsFile], profile: str, overrides: Mapping[str, object]) -> Settings:
    """Merge files, given weakest first, and then the caller's own values. No order lifts a ceiling."""
    known = {DEFAULT_PROFILE}.union(*(file.profiles for file in files))
    if profile not in known:
        raise SandboxError(
            "unknown_profile",
            f"There is no profile {quoted(profile)}.",
            f"{suggest(profile, known)} Profiles are defined under [profiles.NAME] in sandbox.toml.",
        )
    layers = [(file.path, file.profiles.get(name, {})) for name in (DEFAULT_PROFILE, profile) for file in files]
    layers.append((REQUEST, read_table(REQUEST, "", PROFILE, dict(overrides))))
    if not next((layer["inherit"] for _, layer in reversed(layers) if "inherit" in layer), True):
        own = len(files) * (2 if profile == DEFAULT_PROFILE else 1)
        kept = [(at, _restrictions(layer)) for at, layer in layers[:own]]
        layers = [("`inherit = false`", {"allow_net": ()}), *kept, *layers[own:]]
    keys: dict[str, Any] = {}
    origins = {}
    for origin, layer in layers:
        for key, value in layer.items():
            keys[key] = _merge(key, keys[key], value) if key in keys else value
            origins[key] = origin

    of_cluster = {key: value for file in files for key, value in file.sections.get("kubernetes", {}).items()}
    written = {name: own for file in files for name, own in file.sections.get("region_keys", {}).items()}
    places = {name: regions.build(own, of_cluster) for name, own in written.items()}
    if "region" in keys:
        for key, value in regions.profile_keys(regions.find(keys["region"], places), keys).items():
            if key not in overrides or key == "engine":
                keys[key], origins[key] = value, f"region {keys['region']}"

    def every(section: str, key: str) -> list[Any]:
        return [file.sections[section][key] for file in files if key in file.sections.get(section, {})]

    shared = SharedGateway(
        profile=profile, **{k: found[-1] for k in remote_policy.READERS if (found := every("remote", k))}
    )
    return Settings(
        profile=Profile(**keys),
        origins=origins,
        routes={source: target for routes in every("network", "routes") for source, target in routes.items()},
        ca_file=(every("network", "ca_file") or [None])[-1],
        idle=(every("gateway", "idle") or [None])[-1],
        pool=(every("gateway", "pool") or [Settings.pool])[-1],
        max_warm=(every("gateway", "spares") or [Settings.max_warm])[-1],
        limit_ceilings={key: min(found) for key in LIMITS if (found := every("ceiling", key))},
        net_ceilings=tuple(every("ceiling", "allow_net")),
        require_enforced=frozenset().union(*every("ceiling", "require_enforced")),
        proxy=next(filter(None, map(_proxy, reversed(files))), None),
        no_proxy=(every("network", "no_proxy") or [()])[-1],
        max_lifetime=min(every("ceiling", "lifetime"), default=Settings.max_lifetime),
        max_sandboxes=min(every("ceiling", "sandboxes"), default=None),
        gpu_ceiling=min(every("ceiling", "gpus"), default=None),
        quota=quotas.gather(file.sections.get("quota", {}) for file in files),
        regions=places,
        cluster=Cluster(**of_cluster),
        shared=shared if keys.get("engine") == REMOTE else None,
        preview=previews.PreviewSettings(**{k: found[-1] for k in previews.READERS if (found := every("previews", k))}),
        snapshots={
            own["snapshot"]: name for file in files for name, own in file.profiles.items() if own.get("snapshot")
        },
    )


def _proxy(file: SettingsFile) -> Any:
    network = file.sections.get("network", {})
    return network.get("proxy") or network.get("proxy_from_env")


def _restrictions(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key in _ALWAYS_INHERITED or (key, value) in _STRICT}


def _merge(key: str, earlier: Any, later: Any) -> Any:
    if key in ("env", "secrets"):
        return {**earlier, **later}
    if key == "deny_net":
        return tuple(dict.fromkeys((*earlier, *later)))
    return later
