"""The shared gateway's settings file, and the choice of each user's profile.

The file is a sandbox.toml with two more sections: [service], and [groups.NAME] for the Hub's groups.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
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
from .values import Key, Keys

EVERYONE = "*"
MAX_GROUPS = 1000

_PROFILE_KEYS = (
    *("engine", "image", "runtime", "region", "mounts", "allow_net", "deny_net", "inspect_tls", "secrets"),
    *("memory", "cpus", "processes", "disk", "gpus", "env", "start_timeout"),
)
_SECTIONS = ("service", "groups", "profiles", "ceiling", "quota", "network", "regions", "kubernetes")
_USER_ONLY = ("gateway", "previews", "remote", "ceiling.sandbox_only", "ceiling.lifetime")


@dataclass(frozen=True)
class ServiceOptions:
    """The values of [service]. They are read once, when the shared gateway starts."""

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
    """The values of one [groups.NAME]."""

    profiles: tuple[str, ...] = (DEFAULT_PROFILE,)
    secrets: Mapping[str, SecretSetting] = field(default_factory=dict)
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The group's own `ceiling` and `quota`."""


@dataclass(frozen=True)
class ProfileChoice:
    """The profile that a user gets, and the group that grants it."""

    group: str
    profile: str
    groups: tuple[str, ...]
    """All of the user's groups that the file names. The user gets the secrets of each."""


@dataclass(frozen=True)
class ServiceSettings:
    """The shared gateway's whole settings file."""

    service: ServiceOptions
    file: SettingsFile
    groups: Mapping[str, Group]
    """The groups, in the file's order."""

    def choose(self, member_of: Collection[str], profile: str) -> ProfileChoice:
        """Choose a user's profile, or raise SandboxError if their groups do not have it.

        "default", and any name that the file does not define, mean the first profile of the user's first group.
        """
        groups = tuple(name for name in self.groups if name == EVERYONE or name in member_of)
        offered = [ProfileChoice(group, name, groups) for group in groups for name in self.groups[group].profiles]
        if not offered:
            message = "The shared gateway has no profile for any of your groups on the Hub."
            raise SandboxError("forbidden", message, "Ask an administrator to add you to a group that has one.")
        if profile == DEFAULT_PROFILE or profile not in self.file.profiles:
            return offered[0]
        for choice in offered:
            if choice.profile == profile:
                return choice
        names = ", ".join(dict.fromkeys(choice.profile for choice in offered))
        hint = f"Yours are: {names}. An administrator can add you to a group that has it."
        raise SandboxError("forbidden", f"The profile {quoted(profile)} is not for any of your groups.", hint)

    def resolve(self, choice: ProfileChoice) -> Settings:
        """Merge the settings for a choice.

        If several secrets have the same name, an earlier group's wins over a later group's, and over the profile's.
        """
        secrets = {name: s for group in reversed(choice.groups) for name, s in self.groups[group].secrets.items()}
        own = SettingsFile(self.file.path, {choice.profile: {"secrets": secrets}}, self.groups[choice.group].sections)
        return settings.resolve([self.file, own], choice.profile, {})

    def every_choice(self) -> list[ProfileChoice]:
        """List each pair of a group and one of its profiles."""
        return [ProfileChoice(name, each, (name,)) for name, group in self.groups.items() for each in group.profiles]


def parse(path: str, data: bytes) -> ServiceSettings:
    """Read the shared gateway's settings file, and check every profile that a group can get."""
    document = schema.read_toml(path, data)
    for section in document:
        if section not in (*_SECTIONS, *_USER_ONLY):
            raise _settings_error(path, f"{quoted(section)} is not a section", suggest(section, _SECTIONS))
    keys: dict[str, Any] = schema.read_table(path, "service", _SERVICE_KEYS, document.pop("service", {}))
    for key in ("cert_file", "key_file"):
        if key not in keys:
            hint = "Users' tokens are sent here, so it needs a TLS certificate."
            raise _settings_error(path, f"service.{key} is not set", hint)
    service = ServiceOptions(**keys)
    if service.shard > service.shards:
        raise _settings_error(path, "service.shard is more than service.shards", "Number the shards from 1.")
    group_tables = schema.read_key(path, "groups", _group_table, document.pop("groups", {EVERYONE: {}}))
    file = schema.read_document(path, document)
    _check_sections(path, "", file.sections)
    for name, own in file.profiles.items():
        if unusable := own.keys() - set(_PROFILE_KEYS):
            raise _user_only_error(path, f"profiles.{name}.{min(unusable)}")
    groups = {name: _group(file, name, body) for name, body in group_tables.items()}
    parsed = ServiceSettings(service, file, groups)
    for choice in parsed.every_choice():
        _check_profile(path, choice.profile, parsed.resolve(choice))
    return parsed


def net_ceilings(resolved: Settings) -> tuple[schema.Entries, ...]:
    """Return a profile's network ceilings. If none is set, the profile's own rules are the most that a user gets."""
    profile = resolved.profile
    hosts: list[Rule] = [rule for secret in profile.secrets.values() for rule in secret.scope.hosts]
    return resolved.net_ceilings or ((*profile.allow_net, *hosts),)


def _group(file: SettingsFile, name: str, body: object) -> Group:
    path = file.path
    table_name = f"groups.{printable(name, 100)}"
    written = body.keys() if isinstance(body, dict) else ()
    if misplaced := set(written).intersection(_PROFILE_KEYS) - _GROUP_KEYS.keys():
        hint = f"Put it in a profile that the group has, or as a limit under [{table_name}.ceiling]."
        raise _settings_error(path, f"{min(misplaced)} is not a key of the group {quoted(name)}", hint)
    keys: dict[str, Any] = schema.read_table(path, table_name, _GROUP_KEYS, body)
    own = schema.read_document(f"[{table_name}] of {path}", {k: keys.pop(k) for k in ("ceiling", "quota") if k in keys})
    _check_sections(path, f"{table_name}.", own.sections)
    known = {DEFAULT_PROFILE, *file.profiles}
    for profile in keys.get("profiles", ()):
        if profile not in known:
            problem = f"{table_name} names the profile {quoted(profile)}, and there is none"
            raise _settings_error(path, problem, suggest(profile, known))
    return Group(**keys, sections=own.sections)


def _check_sections(path: str, prefix: str, sections: Mapping[str, Mapping[str, Any]]) -> None:
    for section, keys in sections.items():
        for name in (section, *(f"{section}.{key}" for key in keys)):
            if name in _USER_ONLY:
                raise _user_only_error(path, prefix + name)
    if "storage" in sections.get("quota", {}):
        hint = "Snapshots are kept in users' home folders: set it in their sandbox.toml, or give the disk a quota."
        raise _settings_error(path, f"{prefix}quota.storage cannot be measured by the shared gateway", hint)


def _check_profile(path: str, name: str, resolved: Settings) -> None:
    profile = resolved.profile
    if profile.engine in ("bubblewrap", REMOTE):
        raise _settings_error(
            path, f"the profile {name} has the engine {profile.engine}", 'Use "docker" or "kubernetes".'
        )
    if profile.image == HOST_IMAGE:
        hint = "Set `image` to one with Python 3.9 and ipykernel. Users must not see this machine's files."
        raise _settings_error(path, f"the profile {name} names no image", hint)
    if profile.mounts and profile.engine not in ("auto", "docker"):
        raise _settings_error(
            path, f"the profile {name} has mounts, which only Docker takes", "Put those files in the image."
        )
    if any(not mount.source.startswith("/") for mount in profile.mounts):
        raise _settings_error(path, f"the profile {name} has a mount whose source begins with ~", "Give the full path.")


def _user_only_error(path: str, key: str) -> SandboxError:
    return _settings_error(path, f"{key} has no meaning for the shared gateway", "Put it in the users' sandbox.toml.")


def _settings_error(path: str, what: str, hint: str) -> SandboxError:
    return SandboxError("bad_settings", f"In {path}, {what}.", hint)


def _group_table(value: object) -> object:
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


_SERVICE_KEYS: Keys = {
    "cert_file": Key(
        values.full_path, "path", "required", "The TLS certificate, as a PEM file. TLS cannot be turned off."
    ),
    "key_file": Key(values.full_path, "path", "required", "The certificate's private key, as a PEM file."),
    "listen": Key(
        _address,
        "address and port",
        '`"0.0.0.0:8443"`',
        "Where the shared gateway listens. Users reach it directly, and not through the Hub's proxy.",
    ),
    "state": Key(
        values.full_path, "path", '`"/var/lib/sandbox-kernel"`', "The folder for the shared gateway's records."
    ),
    "name": Key(
        values.name,
        "name",
        'from the Hub\'s variables, or else `"sandbox"`',
        "The service's name on the Hub, if the Hub does not start it.",
    ),
    "hub_api": Key(
        read_hub_api,
        "URL",
        "from the Hub's variables",
        "The Hub's API, if the Hub does not start the service. The service needs no token of its own.",
    ),
    "hub_ca_file": Key(
        values.full_path, "path", "from the Hub's variables", "The CA that signed the Hub's certificate."
    ),
    "hub_url": Key(
        read_hub_api,
        "URL",
        "the Hub's `public_url`, if the Hub starts the service",
        "The Hub's public address, which no sandbox may then reach. Put users' own domains in `deny_net`.",
    ),
    "shard": Key.count(1, 1000, "`1`", "The number of this shard."),
    "shards": Key.count(1, 1000, "`1`", "How many shards there are."),
    "sandboxes": Key.count(1, 100_000, "`400`", "The most sandboxes for all users together."),
    "keep_volumes": Key.time('`"2h"`', "How long the volumes of a sandbox with no box are kept."),
    "keep_audit": Key.time('`"90d"`', "How long audit entries are kept. Usage is kept permanently."),
}
_GROUP_KEYS: Keys = {
    "profiles": Key(
        values.many(values.name),
        "list of names",
        '`["default"]`',
        "The profiles that the group may use. A user's default is the first profile of their first group. That is also "
        "what they get for a name that this file lacks, such as that of their own, narrower profile.",
    ),
    "secrets": Key(
        read_secrets, "table", "`{}`", "More secrets. A user gets those of all their groups, and the profile's."
    ),
    "ceiling": Key(
        values.table,
        "table",
        "`{}`",
        "A ceiling in addition to the file's `[ceiling]`. That of the user's first group with the profile applies.",
    ),
    "quota": Key(values.table, "table", "`{}`", "Quotas in addition to the file's `[quota]`, chosen like `ceiling`."),
}
REFERENCE: Mapping[str, Keys] = {"service": _SERVICE_KEYS, "groups.NAME": _GROUP_KEYS}
"""The keys that this file has besides those of a sandbox.toml, by the heading of their table."""
