"""A sandbox's network rules, with their presets read from this host."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ..api.messages import Caller
from ..egress import presets, trust
from ..egress.presets import Preset
from ..egress.vault import Secret
from ..engines.poller import file_stamp
from ..errors import SandboxError
from ..hostfs.settings_files import system_files
from ..policy.folders import with_home, within
from ..policy.ineffective import tightened
from ..policy.network import NetworkPolicy, Upstream, read_proxy, share_an_endpoint
from ..policy.remote_policy import RemotePreset
from ..policy.rules import PRESETS, Rule, RuleEntry, RuleOverrides, hub_rules, is_broad, parse_entry
from ..policy.schema import DEFAULT_PROFILE
from ..policy.secrets import MAX_VALUE_BYTES, SecretSetting, read_value
from ..policy.settings import REQUEST, Profile, Settings
from ..store import saved_policy
from ..store.store import Store
from ..text import printable
from ..wire.records import CA_BUNDLE, RUN_FOLDER


def secret_sources(profile: Profile) -> dict[str, str | list[str]]:
    """Those that the client fetches."""
    return {
        name: setting.from_env or list(setting.from_command or ())
        for name, setting in profile.secrets.items()
        if not setting.from_file
    }


def plan_secrets(profile: Profile, caller: Caller, is_private: Callable[[str], bool]) -> dict[str, Secret]:
    """`is_private` says whether a file is one that guests can neither read nor write."""
    readable = {name: caller.variables.get(name, "") for name in profile.pass_env} | dict(profile.env)
    found = {}
    for name, setting in profile.secrets.items():
        try:
            value = read_value(
                _file(setting.from_file, caller, is_private) if setting.from_file else caller.secrets.get(name, "")
            )
            for variable, text in readable.items():
                if variable in (name, setting.from_env) or text.strip() == value:
                    raise ValueError(f"{variable} is in `env` or `pass_env` too, where the code can read it")
        except ValueError as error:
            message = printable(f"The secret {name}, from {_source(setting)}, cannot be used: {error}.")
            raise SandboxError("bad_settings", message, "Correct that, or take it out of sandbox.toml.") from None
        found[name] = Secret(setting.scope, value, _source(setting))
    return found


def _source(setting: SecretSetting) -> str:
    return f"the variable {setting.from_env}" if setting.from_env else "a file" if setting.from_file else "a command"


def _file(written: str, caller: Caller, is_private: Callable[[str], bool]) -> str:
    path = with_home(written, caller.home)
    if not is_private(path):
        raise ValueError(f"sandboxed code can reach {path}, so move it elsewhere")
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig", errors="replace") as file:
            return file.read(2 * MAX_VALUE_BYTES)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from None


SettingsStamps = dict[str, tuple[int, int] | None]

_NO_MIRROR = RemotePreset((), {}, {}, "", ())
_WGETRC = f"{RUN_FOLDER}/wgetrc"
_WGET = Preset(env={"SYSTEM_WGETRC": _WGETRC}, files={_WGETRC: f"ca_certificate = {CA_BUNDLE}\n"})
"""Every sandbox has this. wget heeds none of the variables that name a file of certificates."""


@dataclass(frozen=True)
class NetworkPlan:
    settings: Settings
    for_folder: Sequence[RuleEntry]
    presets: Mapping[str, Preset]
    upstream: Upstream | None
    certificates: Mapping[str | None, str]
    """For the guest: its own, and what each preset adds."""
    roots: str
    """For the gateway, and so only those that no guest could have written."""
    mirror_roots: Mapping[Rule, str | None]
    """A package manager's CA vouches for its mirrors alone. None is for those that it is told not to check."""
    hub: Sequence[Rule] = ()

    def certificates_for(self, amendments: RuleOverrides) -> str:
        return "".join(
            self.certificates[name] for name in (None, *self.allowed(amendments)) if not isinstance(name, Rule)
        )

    def expand(self, entries: Iterable[RuleEntry]) -> tuple[Rule, ...]:
        return tuple(
            rule
            for entry in entries
            for rule in (
                [entry] if isinstance(entry, Rule) else (replace(r, preset=entry) for r in self.presets[entry].rules)
            )
        )

    def allowed(self, amendments: RuleOverrides) -> list[RuleEntry]:
        return list(dict.fromkeys((*self.settings.profile.allow_net, *self.for_folder, *amendments.granted)))

    def in_use(self, amendments: RuleOverrides) -> list[Preset]:
        return [_WGET, *(self.presets[entry] for entry in self.allowed(amendments) if isinstance(entry, str))]

    def beyond_ceiling(self, entries: Iterable[RuleEntry]) -> list[RuleEntry]:
        """Return the entries of which some ceiling allows no part."""
        ceilings = [self.expand(ceiling) for ceiling in self.settings.net_ceilings]

        def is_beyond(rules: Sequence[Rule], ceiling: Sequence[Rule]) -> bool:
            if not set(rules).isdisjoint(ceiling):
                return False
            return bool(rules) and not any(share_an_endpoint(rule, limit) for rule in rules for limit in ceiling)

        return [entry for entry in entries if any(is_beyond(self.expand([entry]), limits) for limits in ceilings)]

    def ineffective(self, running: Settings) -> list[str]:
        """Describe the settings that restrict less than they seem to, in a sandbox that was started with `running`."""
        settings, profile = self.settings, self.settings.profile
        notices = [*settings.warnings, *_missing_at_signs(profile.deny_net)]
        is_written = settings.origins.get("allow_net") not in (None, REQUEST)
        if is_written and not profile.allow_net and self.for_folder:
            notices.append(
                f"allow_net is empty, but this folder has been granted {', '.join(map(str, self.for_folder))}. "
                "`jupyter sandbox net grants --remove RULE` takes a grant away."
            )
        if keys := tightened(running, settings):
            notices.append(
                f"The settings have changed {', '.join(f'`{key}`' for key in keys)}, but this sandbox still runs as "
                "before. To apply that, restart the kernel or create the sandbox again."
            )
        return list(map(printable, notices))

    def policy(self, amendments: RuleOverrides, more: Iterable[Rule], sandbox: str) -> NetworkPolicy:
        return NetworkPolicy(
            allow=(*self.expand(self.allowed(amendments)), *more),
            deny=self.expand(self.settings.profile.deny_net),
            ceilings=tuple(map(self.expand, self.settings.net_ceilings)),
            routes=self.settings.routes,
            revoked=self.expand(amendments.revoked),
            locked=amendments.locked,
            upstream=self.upstream and replace(self.upstream, bypassed=self.expand(self.settings.no_proxy)),
            sandbox=sandbox,
            hub=self.hub,
            has_administrators=self.settings.remote_policy is not None,
            is_one_run=self.settings.origins.get("inherit") == REQUEST,
        )


@dataclass(frozen=True)
class NetworkSource:
    """All that it takes to read the rules again while the sandbox runs."""

    load_settings: Callable[[], Settings]
    caller: Caller
    where: presets.PresetContext
    store: Store
    folder: str
    profile: str

    def read(self, settings: Settings, more: Iterable[RuleEntry]) -> NetworkPlan:
        """Blocks. `more` may name presets that the settings do not."""
        profile, terms = settings.profile, settings.remote_policy
        is_bare = not profile.inherit and self.profile == DEFAULT_PROFILE
        for_folder = [] if is_bare else saved_policy.grants(self.store, self.folder, self.profile)
        named = chain(profile.allow_net, profile.deny_net, *settings.net_ceilings, settings.no_proxy, for_folder, more)
        found = {name: self._preset(name, settings) for name in dict.fromkeys(named) if isinstance(name, str)}
        named_files = (self.caller.variables.get(name, "") for name in trust.VARIABLES)
        own, roots = self._bundles([*trust.system_files(), *named_files, *self._ca_file(settings)])
        if terms:
            own, roots = own + terms.certificates, roots + terms.certificates
        certificates: dict[str | None, str] = {None: own}
        mirror_roots: dict[Rule, str | None] = {}
        for name, preset in found.items():
            certificates[name], sound = self._bundles(preset.ca_files)
            if terms:
                certificates[name] = sound = terms.presets.get(name, _NO_MIRROR).certificates
            mirror_roots |= dict.fromkeys(preset.rules if sound else (), roots + sound)
        mirror_roots |= dict.fromkeys(_unverified(found))
        upstream, hub = self._upstream(settings), hub_rules(self.caller.variables)
        return NetworkPlan(settings, for_folder, found, upstream, certificates, roots, mirror_roots, hub)

    def _preset(self, name: str, settings: Settings) -> Preset:
        """A shared gateway's connections leave from its machine, so its mirrors are the ones that count."""
        if settings.remote_policy is None:
            return presets.read(name, self._without_home() if name in settings.admin_presets else self.where)
        mirror = settings.remote_policy.presets.get(name, _NO_MIRROR)
        rules = [replace(rule, mirror=True) for rule in map(parse_entry, mirror.rules) if isinstance(rule, Rule)]
        unverified = [rule for rule in rules if str(rule) in mirror.unverified]
        return Preset(rules, dict(mirror.env), dict(mirror.files), unverified=unverified, notes=list(mirror.notes))

    def _without_home(self) -> presets.PresetContext:
        where = self.where
        return replace(where, trusted=lambda path: not within(path, where.home) and where.trusted(path))

    def _bundles(self, written: Iterable[str]) -> tuple[str, str]:
        """Of all these files, and of those that are trusted."""
        files = [with_home(path, self.caller.home) for path in dict.fromkeys(written) if path]
        whole, sound = trust.bundle(files), list(filter(self.where.trusted, files))
        return whole, whole if sound == files else trust.bundle(sound)

    def _ca_file(self, settings: Settings) -> list[str]:
        if not settings.ca_file:
            return []
        path = with_home(settings.ca_file, self.caller.home)
        if not os.path.isabs(path) or not trust.certificates(path):
            why, hint = "there is no certificate to read", "Give the full path of a PEM file."
        elif not self.where.trusted(path):
            why, hint = "sandboxed code can write", "Move it out of that folder."
        else:
            return [path]
        raise SandboxError("bad_settings", f"network.ca_file names {path}, where {why}.", hint)

    def _upstream(self, settings: Settings) -> Upstream | None:
        if not isinstance(settings.proxy, str):
            return settings.proxy
        try:
            return read_proxy(self.caller.variables.get(settings.proxy, ""))
        except ValueError as error:
            message = f"network.proxy_from_env names {settings.proxy}, which is unset or wrong: {error}."
            raise SandboxError("bad_settings", message, "Set it where Jupyter is started.") from None


def _unverified(found: Mapping[str, Preset]) -> list[Rule]:
    """List the mirrors whose certificates are not checked. One that is sent a login always is."""
    with_login = {login.endpoint for preset in found.values() for login in preset.credentials}
    rules = (rule for preset in found.values() for rule in preset.unverified)
    return [rule for rule in rules if not any(map(rule.allows, with_login))]


def settings_stamps(caller: Caller) -> SettingsStamps:
    """These change when a settings file does."""
    return {path: file_stamp(path) for path in (*system_files(), *caller.settings)}


def rule_warnings(entries: Iterable[RuleEntry]) -> list[str]:
    """Blocks the first time that there is a wildcard."""
    rules = [entry for entry in entries if isinstance(entry, Rule) and entry.target != "*"]
    return [
        *(f"Anybody can get a name under {r}, so that rule lets data out to anybody." for r in rules if is_broad(r)),
        *_missing_at_signs(rules),
    ]


def _missing_at_signs(entries: Iterable[RuleEntry]) -> list[str]:
    return [
        f"{entry} is taken as a host's name. The preset is @{entry}." for entry in entries if f"@{entry}" in PRESETS
    ]
