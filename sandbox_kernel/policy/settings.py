"""Reading sandbox.toml files and merging them into the settings of one profile."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import clusters, previews, quotas, regions, terms, values
from .caches import read_caches
from .clusters import KUBERNETES, Cluster
from .gpus import ALL, Gpus, read_count, read_gpus
from .hosts import Endpoint
from .mounts import Share, read_mounts
from .regions import ENGINES, HOST_IMAGE, Region
from .rules import Rule
from .secrets import SecretSetting, read_secrets
from .spawn import SpawnPolicy, read_spawn
from .terms import REMOTE, SharedGateway, Terms
from .units import parse_duration
from .upstream import Upstream, read_proxy
from .volumes import Wanted, read_volumes

MAX_FILE_BYTES = 1 << 20
DEFAULT_PROFILE = "default"

# The parser's time and memory grow with the square of a key's length, so 50 parts are refused first.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+){50}""")

Entries = tuple[Rule | str, ...]
Readers = Mapping[str, Callable[[object], object]]

_LIMITS: Readers = {
    "memory": values.size(least=64 << 20),
    "cpus": values.cpus,
    "processes": values.count(64, 4_000_000),
    "disk": values.size(least=1 << 20),
}
_PROFILE: Readers = {
    "inherit": values.flag,
    "engine": values.choice(*ENGINES),
    "image": values.image,
    "runtime": values.name,
    "region": values.name,
    "workspace": values.choice("rw", "ro", "review", "copy", "none"),
    "workspace_root": values.choice("folder", "project"),
    "mounts": read_mounts,
    "volumes": read_volumes,
    "snapshot": lambda value: values.text(value) and values.name(value),
    "keep": values.flag,
    "caches": read_caches,
    "cache_scope": values.choice("folder", "profile"),
    "checkpoints": values.count(0, 100),
    "unprotect": values.many(values.relative_path),
    "outputs": values.choice("strict", "framed", "trusted"),
    "allow_net": values.rules,
    "deny_net": values.rules,
    "on_deny": values.choice("block", "ask"),
    "ask_timeout": values.duration(most=3600),
    "inspect_tls": values.flag,
    "secrets": read_secrets,
    **_LIMITS,
    "gpus": read_gpus,
    "env": values.environment,
    "pass_env": values.many(values.passable_variable),
    "preload": values.many(values.module),
    "start_timeout": parse_duration,
    "kernel_lifetime": parse_duration,
    "spawn": read_spawn,
}
_ALWAYS_INHERITED = (
    *("engine", "image", "runtime", "region", "workspace", "deny_net", "inspect_tls", "start_timeout"),
    *("kernel_lifetime", *_LIMITS),
)
"""Even with `inherit = false`, since they give the code nothing."""
_STRICT = "outputs", "strict"
_SECTIONS: Mapping[str, Readers] = {
    "network": {
        "ca_file": values.text,
        "routes": values.routes,
        "proxy": read_proxy,
        "proxy_from_env": lambda value: values.variable(values.text(value)),
        "no_proxy": values.rules,
    },
    "gateway": {"idle": parse_duration, "pool": values.count(0, 100), "spares": values.count(0, 1000)},
    "kubernetes": clusters.READERS,
    "previews": previews.READERS,
    "quota": quotas.READERS,
    "remote": terms.READERS,
    "ceiling": {
        **_LIMITS,
        "gpus": read_count,
        "allow_net": values.rules,
        "sandbox_only": values.flag,
        "lifetime": parse_duration,
        "sandboxes": values.count(1, 100_000),
        "require_enforced": values.many(values.choice(*_LIMITS)),
    },
}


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
    mounts: tuple[Share, ...] = ()
    volumes: tuple[Wanted, ...] = ()
    snapshot: str = ""
    keep: bool = False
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
class SettingsFile:
    """One file, checked and with its values read."""

    path: str
    profiles: Mapping[str, Mapping[str, Any]]
    sections: Mapping[str, Mapping[str, Any]]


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
    longest_lifetime: float = 24 * 3600
    most_sandboxes: int | None = None
    gpu_ceiling: int | None = None
    pool: int = 1
    most_spares: int = 8
    quota: tuple[quotas.Quota, ...] = ()
    """Those of every file."""
    regions: Mapping[str, Region] = field(default_factory=dict)
    snapshots: Mapping[str, str] = field(default_factory=dict)
    """Those that any profile boots from, each with such a profile."""
    preview: previews.PreviewSettings = field(default_factory=previews.PreviewSettings)
    shared: SharedGateway | None = None
    """Set if the profile runs there."""
    terms: Terms | None = None
    """That gateway's, once the rest has been brought under them."""
    given_presets: frozenset[str] = frozenset()
    """Those in a Hub administrator's ceiling. No file in the user's home folder has a say in them."""
    cluster: Cluster = field(default_factory=Cluster)

    @property
    def most_gpus(self) -> int:
        return ALL if self.gpu_ceiling is None else self.gpu_ceiling

    @property
    def region(self) -> Region:
        if self.shared:
            return Region(REMOTE, shared=self.shared)
        if self.profile.region:
            return self.regions[self.profile.region]
        return Region(KUBERNETES, cluster=self.cluster) if self.profile.engine == KUBERNETES else Region()


def parse(path: str, data: bytes) -> SettingsFile:
    return read_document(path, read_toml(path, data))


def read_document(path: str, document: Mapping[str, Any]) -> SettingsFile:
    profiles = {}
    sections: dict[str, Mapping[str, Any]] = {}
    for section, body in document.items():
        if section == "profiles":
            for name, keys in _read(path, section, values.table, body).items():
                if name in _PROFILE and not isinstance(keys, dict):
                    raise _misplaced(path, f"profiles.{name}", name, {})
                _read(path, "profiles", values.name, name)
                profiles[name] = read_table(path, f"profiles.{name}", _PROFILE, keys)
                if name == DEFAULT_PROFILE and "inherit" in keys:
                    message = f"In {path}, the default profile sets `inherit`, and has nothing to inherit from."
                    raise SandboxError("bad_settings", message, "Put it in a profile with another name.")
        elif section == "regions":
            named = _read(path, section, values.table, body).items()
            written = sections["region_keys"] = {
                _read(path, section, values.name, name): _region(path, f"regions.{name}", keys) for name, keys in named
            }
            sections[section] = {name: regions.build(keys, {}) for name, keys in written.items()}
        elif section in _SECTIONS:
            sections[section] = read_table(path, section, _SECTIONS[section], body)
        else:
            raise _misplaced(path, section, section, ["profiles", "regions", *_SECTIONS])
    return SettingsFile(path, profiles, sections)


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
    layers.append(("the request", read_table("the request", "", _PROFILE, dict(overrides))))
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

    shared = SharedGateway(profile=profile, **{k: found[-1] for k in terms.READERS if (found := every("remote", k))})
    return Settings(
        profile=Profile(**keys),
        origins=origins,
        routes={source: target for routes in every("network", "routes") for source, target in routes.items()},
        ca_file=(every("network", "ca_file") or [None])[-1],
        idle=(every("gateway", "idle") or [None])[-1],
        pool=(every("gateway", "pool") or [Settings.pool])[-1],
        most_spares=(every("gateway", "spares") or [Settings.most_spares])[-1],
        limit_ceilings={key: min(found) for key in _LIMITS if (found := every("ceiling", key))},
        net_ceilings=tuple(every("ceiling", "allow_net")),
        require_enforced=frozenset().union(*every("ceiling", "require_enforced")),
        proxy=(every("network", "proxy") or every("network", "proxy_from_env") or [None])[-1],
        no_proxy=(every("network", "no_proxy") or [()])[-1],
        longest_lifetime=min(every("ceiling", "lifetime"), default=Settings.longest_lifetime),
        most_sandboxes=min(every("ceiling", "sandboxes"), default=None),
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


def _restrictions(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key in _ALWAYS_INHERITED or (key, value) == _STRICT}


def _region(path: str, where: str, body: object) -> dict[str, object]:
    keys = read_table(path, where, regions.READERS, body)
    _read(path, where, lambda _: regions.build(keys, {}), body)
    return keys


def _merge(key: str, earlier: Any, later: Any) -> Any:
    if key in ("env", "secrets"):
        return {**earlier, **later}
    if key == "deny_net":
        return tuple(dict.fromkeys((*earlier, *later)))
    return later


def read_toml(path: str, data: bytes) -> dict[str, Any]:
    if len(data) > MAX_FILE_BYTES:
        raise SandboxError("bad_settings", f"{path} is larger than 1 MiB.", "Shorten the file.")
    try:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise SandboxError("bad_settings", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else printable(str(error), 300)
        raise SandboxError(
            "bad_settings",
            f"{path} is not valid TOML: {cause}.",
            "The file has no-break spaces, as text copied from a page may: retype them."
            if "\u00a0".encode() in data
            else 'Correct that line. Text goes in straight quotes, as in memory = "4GiB".',
        ) from None


def read_table(path: str, where: str, readers: Readers, body: object) -> dict[str, object]:
    found = {}
    for key, value in _read(path, where, values.table, body).items():
        full = f"{where}.{key}" if where else key
        if key not in readers:
            raise _misplaced(path, full, key, readers)
        found[key] = _read(path, full, readers[key], value)
    return found


def _read(path: str, key: str, reader: Callable[[object], Any], value: object) -> Any:
    try:
        return reader(value)
    except ValueError as error:
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise SandboxError(
            "bad_settings", f"In {path}, {printable(key, 200)} is wrong: {cause}", "Correct it and try again."
        ) from None


def _misplaced(path: str, full: str, key: str, choices: Sequence[str] | Readers) -> SandboxError:
    homes = [name for name, readers in {"profiles.default": _PROFILE, **_SECTIONS}.items() if key in readers]
    hint = f"Put it under [{homes[0]}]." if homes else suggest(key, choices)
    return SandboxError("bad_settings", f"In {path}, {quoted(full)} is not a setting.", hint)
