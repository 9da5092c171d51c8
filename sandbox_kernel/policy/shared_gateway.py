"""Reading the shared gateway's settings, and deciding what each user is offered.

The file is a sandbox.toml with two more sections: [service], and [groups.NAME] for the Hub's groups.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import schema, settings, values
from .regions import HOST_IMAGE
from .remote_policy import REMOTE
from .rules import Rule
from .schema import DEFAULT_PROFILE, SettingsFile
from .secrets import SecretSetting, read_secrets
from .settings import Settings
from .values import parse_duration

EVERYONE = "*"
MAX_GROUPS = 1000

_PROFILE_KEYS = (
    *("engine", "image", "runtime", "region", "mounts", "allow_net", "deny_net", "inspect_tls", "secrets"),
    *("memory", "cpus", "processes", "disk", "gpus", "env", "start_timeout"),
)
_SECTIONS = ("service", "groups", "profiles", "ceiling", "quota", "network", "regions", "kubernetes")
_USERS_OWN = ("gateway", "previews", "remote", "ceiling.sandbox_only", "ceiling.lifetime")


@dataclass(frozen=True)
class ServiceOptions:
    """[service]. It is read once, as the service starts."""

    cert_file: str
    key_file: str
    listen: tuple[str, int] = ("0.0.0.0", 8443)
    state: str = "/var/lib/sandbox-kernel"
    name: str | None = None
    hub_api: str | None = None
    hub_url: str | None = None
    hub_ca_file: str | None = None
    shard: int = 1
    shards: int = 1
    sandboxes: int = 400
    keep_volumes: float = 2 * 3600
    keep_audit: float = 90 * 24 * 3600


@dataclass(frozen=True)
class Group:
    profiles: tuple[str, ...] = (DEFAULT_PROFILE,)
    secrets: Mapping[str, SecretSetting] = field(default_factory=dict)
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class ProfileChoice:
    group: str
    profile: str
    groups: tuple[str, ...]
    """All of the user's that the file names. Each lends its secrets."""


@dataclass(frozen=True)
class ServiceSettings:
    service: ServiceOptions
    file: SettingsFile
    groups: Mapping[str, Group]
    """In the file's order."""

    def choose(self, member_of: Collection[str], profile: str) -> ProfileChoice:
        """A name that is not one of the file's, such as that of a user's own profile, means the user's first."""
        own = tuple(name for name in self.groups if name == EVERYONE or name in member_of)
        offered = [(name, each) for name in own for each in self.groups[name].profiles]
        if not offered:
            message = "The shared gateway has no profile for any of your groups on the Hub."
            raise SandboxError("forbidden", message, "Ask an administrator to add you to a group that has one.")
        is_named = profile != DEFAULT_PROFILE and profile in self.file.profiles
        if found := next((pair for pair in offered if pair[1] == profile or not is_named), None):
            return ProfileChoice(*found, own)
        yours = ", ".join(dict.fromkeys(each for _, each in offered))
        hint = f"Yours are: {yours}. An administrator can add you to a group that has it."
        raise SandboxError("forbidden", f"The profile {quoted(profile)} is not for any of your groups.", hint)

    def resolve(self, choice: ProfileChoice) -> Settings:
        """Of two secrets with one name, the earlier group's counts, and a group's before the profile's."""
        secrets = {name: s for group in reversed(choice.groups) for name, s in self.groups[group].secrets.items()}
        own = SettingsFile(self.file.path, {choice.profile: {"secrets": secrets}}, self.groups[choice.group].sections)
        return settings.resolve([self.file, own], choice.profile, {})

    def every_choice(self) -> list[ProfileChoice]:
        return [ProfileChoice(name, each, (name,)) for name, group in self.groups.items() for each in group.profiles]


def parse(path: str, data: bytes) -> ServiceSettings:
    document = schema.read_toml(path, data)
    for section in document.keys() - {*_SECTIONS, *_USERS_OWN}:
        raise _wrong(path, f"{quoted(section)} is not a section", suggest(section, _SECTIONS))
    keys: dict[str, Any] = schema.read_table(path, "service", _SERVICE, document.pop("service", {}))
    for key in {"cert_file", "key_file"} - keys.keys():
        raise _wrong(path, f"service.{key} is not set", "Users' tokens are sent here, so it needs a TLS certificate.")
    service = ServiceOptions(**keys)
    if service.shard > service.shards:
        raise _wrong(path, "service.shard is more than service.shards", "Number the shards from 1.")
    written = schema.read_table(path, "", {"groups": _named}, {"groups": document.pop("groups", {EVERYONE: {}})})
    file = schema.read_document(path, document)
    _check_sections(path, "", file.sections)
    for name, own in file.profiles.items():
        for key in own.keys() - set(_PROFILE_KEYS):
            raise _users_own(path, f"profiles.{name}.{key}")
    groups = {name: _group(file, name, body) for name, body in values.table(written["groups"]).items()}
    found = ServiceSettings(service, file, groups)
    for choice in found.every_choice():
        _check_profile(path, choice.profile, found.resolve(choice))
    return found


def net_ceilings(resolved: Settings) -> tuple[schema.Entries, ...]:
    """Where no ceiling is set, the profile itself is the most that a user can have."""
    profile = resolved.profile
    hosts: list[Rule] = [rule for secret in profile.secrets.values() for rule in secret.scope.hosts]
    return resolved.net_ceilings or ((*profile.allow_net, *hosts),)


def _group(file: SettingsFile, name: str, body: object) -> Group:
    path, where = file.path, f"groups.{printable(name, 100)}"
    readers: schema.Readers = {
        "profiles": values.many(values.name),
        "secrets": read_secrets,
        **dict.fromkeys(("ceiling", "quota"), values.table),
    }
    for key in body.keys() & set(_PROFILE_KEYS) - readers.keys() if isinstance(body, dict) else ():
        hint = f"Put it in a profile that the group has, or as a limit under [{where}.ceiling]."
        raise _wrong(path, f"{key} is not a key of the group {quoted(name)}", hint)
    keys: dict[str, Any] = schema.read_table(path, where, readers, body)
    own = schema.read_document(f"[{where}] of {path}", {k: keys.pop(k) for k in ("ceiling", "quota") if k in keys})
    _check_sections(path, f"{where}.", own.sections)
    known = {DEFAULT_PROFILE, *file.profiles}
    for profile in set(keys.get("profiles", ())) - known:
        raise _wrong(path, f"{where} names the profile {quoted(profile)}, and there is none", suggest(profile, known))
    return replace(Group(**keys), sections=own.sections)


def _check_sections(path: str, where: str, sections: Mapping[str, Mapping[str, Any]]) -> None:
    for section, keys in sections.items():
        for name in {section, *(f"{section}.{key}" for key in keys)}.intersection(_USERS_OWN):
            raise _users_own(path, where + name)
    if "storage" in sections.get("quota", {}):
        hint = "Snapshots are kept in users' home folders: set it in their sandbox.toml, or give the disk a quota."
        raise _wrong(path, f"{where}quota.storage cannot be measured by the shared gateway", hint)


def _check_profile(path: str, name: str, resolved: Settings) -> None:
    profile = resolved.profile
    if profile.engine in ("bubblewrap", REMOTE):
        raise _wrong(path, f"the profile {name} has the engine {profile.engine}", 'Use "docker" or "kubernetes".')
    if profile.image == HOST_IMAGE:
        hint = "Set `image` to one with Python 3.9 and ipykernel. Users are not shown this machine's files."
        raise _wrong(path, f"the profile {name} names no image", hint)
    if profile.mounts and profile.engine not in ("auto", "docker"):
        raise _wrong(path, f"the profile {name} has mounts, which only Docker takes", "Put those files in the image.")
    if any(not mount.source.startswith("/") for mount in profile.mounts):
        raise _wrong(path, f"the profile {name} has a mount whose source begins with ~", "Give the full path.")


def _users_own(path: str, key: str) -> SandboxError:
    return _wrong(path, f"{key} has no meaning for the shared gateway", "Put it in the users' sandbox.toml.")


def _wrong(path: str, what: str, hint: str) -> SandboxError:
    return SandboxError("bad_settings", f"In {path}, {what}.", hint)


def _named(value: object) -> object:
    if len(values.table(value)) > MAX_GROUPS:
        raise ValueError(f"it has more than {MAX_GROUPS} groups")
    return value


def _address(value: object) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{values.text(value).strip()}")
        if parts.hostname and parts.port is not None and not (parts.path or parts.username):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError('it must be an address and a port, as in "0.0.0.0:8443"')


def read_hub_api(value: object) -> str:
    parts = urlsplit(url := values.text(value).strip().rstrip("/"))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or "@" in parts.netloc:
        raise ValueError('it must be a URL such as "http://127.0.0.1:8081/hub/api"')
    return url


_SERVICE: Mapping[str, Callable[[object], object]] = {
    "listen": _address,
    **dict.fromkeys(("cert_file", "key_file", "state", "hub_ca_file"), values.full_path),
    "name": values.name,
    **dict.fromkeys(("hub_api", "hub_url"), read_hub_api),
    **dict.fromkeys(("shard", "shards"), values.count(1, 1000)),
    "sandboxes": values.count(1, 100_000),
    **dict.fromkeys(("keep_volumes", "keep_audit"), parse_duration),
}
