"""A sandbox's network rules, certificates and secrets, as read from this host."""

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
from ..policy.network import NetworkPolicy, Upstream, read_proxy, share_an_endpoint
from ..policy.remote_policy import RemotePreset
from ..policy.rules import PRESETS, Rule, RuleEntry, RuleOverrides, hub_rules, is_broad, parse_entry
from ..policy.schema import DEFAULT_PROFILE
from ..policy.secrets import MAX_VALUE_BYTES, SecretSetting, read_value
from ..policy.settings import REQUEST, Profile, Settings, tightened
from ..store import saved_policy
from ..store.store import Store
from ..text import printable
from ..wire.records import CA_BUNDLE, RUN_FOLDER

SettingsStamps = dict[str, tuple[int, int] | None]

_EMPTY_PRESET = RemotePreset((), {}, {}, "", ())
_WGETRC = f"{RUN_FOLDER}/wgetrc"
_WGET = Preset(env={"SYSTEM_WGETRC": _WGETRC}, files={_WGETRC: f"ca_certificate = {CA_BUNDLE}\n"})
"""A preset that every sandbox has, because wget ignores the variables that name a file of certificates."""


def secret_sources(profile: Profile) -> dict[str, str | list[str]]:
    """Return the variable or the command of each secret that the client must fetch. The gateway reads files itself."""
    return {
        name: setting.from_env or list(setting.from_command or ())
        for name, setting in profile.secrets.items()
        if not setting.from_file
    }


def plan_secrets(profile: Profile, caller: Caller, is_private: Callable[[str], bool]) -> dict[str, Secret]:
    """Return a profile's secrets with their values. Raise SandboxError for one that is unusable or not secret.

    `is_private` must return True only for a file that guests can neither read nor write.
    """
    readable = {name: caller.variables.get(name, "") for name in profile.pass_env} | dict(profile.env)
    secrets = {}
    for name, setting in profile.secrets.items():
        try:
            if setting.from_file:
                value = read_value(_read_secret_file(setting.from_file, caller, is_private))
            else:
                value = read_value(caller.secrets.get(name, ""))
            for variable, text in readable.items():
                if variable in (name, setting.from_env) or text.strip() == value:
                    raise ValueError(f"{variable} is in `env` or `pass_env` too, where the code can read it")
        except ValueError as error:
            message = printable(f"The secret {name}, from {_describe_source(setting)}, cannot be used: {error}.")
            raise SandboxError("bad_settings", message, "Correct that, or take it out of sandbox.toml.") from None
        secrets[name] = Secret(setting.scope, value, _describe_source(setting))
    return secrets


def _describe_source(setting: SecretSetting) -> str:
    if setting.from_env:
        return f"the variable {setting.from_env}"
    return "a file" if setting.from_file else "a command"


def _read_secret_file(written: str, caller: Caller, is_private: Callable[[str], bool]) -> str:
    path = with_home(written, caller.home)
    if not is_private(path):
        raise ValueError(f"sandboxed code can reach {path}, so move it elsewhere")
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig", errors="replace") as file:
            return file.read(2 * MAX_VALUE_BYTES)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from None


@dataclass(frozen=True)
class NetworkPlan:
    """A sandbox's network settings, with the presets that they name read from this host.

    The methods take the `RuleOverrides` of the running sandbox, and do no I/O.
    """

    settings: Settings
    for_folder: Sequence[RuleEntry]
    """The rules that the user has granted to this folder and profile."""
    presets: Mapping[str, Preset]
    upstream: Upstream | None
    certificates: Mapping[str | None, str]
    """The CAs that the guest trusts: its basic bundle under None, and what each preset adds."""
    roots: str
    """The CAs that the gateway trusts. They come only from files that no guest could have written."""
    mirror_roots: Mapping[Rule, str | None]
    """The CAs for each package mirror, since a manager's own CA counts only for its mirrors. None means no check."""
    hub: Sequence[Rule] = ()

    def certificates_for(self, overrides: RuleOverrides) -> str:
        """Return the guest's CA bundle, with the CAs of the presets that are allowed."""
        return "".join(
            self.certificates[name] for name in (None, *self.allowed(overrides)) if not isinstance(name, Rule)
        )

    def expand(self, entries: Iterable[RuleEntry]) -> tuple[Rule, ...]:
        """Replace each preset's name by its rules."""
        rules = []
        for entry in entries:
            if isinstance(entry, Rule):
                rules.append(entry)
            else:
                rules += [replace(rule, preset=entry) for rule in self.presets[entry].rules]
        return tuple(rules)

    def allowed(self, overrides: RuleOverrides) -> list[RuleEntry]:
        """List the allow rules and presets from the settings, the folder's grants and the running sandbox's grants."""
        return list(dict.fromkeys((*self.settings.profile.allow_net, *self.for_folder, *overrides.granted)))

    def in_use(self, overrides: RuleOverrides) -> list[Preset]:
        """List the presets whose variables and files the guest gets."""
        return [_WGET, *(self.presets[entry] for entry in self.allowed(overrides) if isinstance(entry, str))]

    def beyond_ceiling(self, entries: Iterable[RuleEntry]) -> list[RuleEntry]:
        """Return the entries that lie wholly outside some ceiling."""
        ceilings = [self.expand(ceiling) for ceiling in self.settings.net_ceilings]

        def is_beyond(rules: Sequence[Rule], ceiling: Sequence[Rule]) -> bool:
            if not set(rules).isdisjoint(ceiling):
                return False
            return bool(rules) and not any(share_an_endpoint(rule, limit) for rule in rules for limit in ceiling)

        return [entry for entry in entries if any(is_beyond(self.expand([entry]), limits) for limits in ceilings)]

    def ineffective(self, running: Settings) -> list[str]:
        """Describe the settings that restrict less than they seem to, in a sandbox that was started with `running`."""
        settings = self.settings
        profile = settings.profile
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

    def policy(self, overrides: RuleOverrides, more: Iterable[Rule], sandbox: str) -> NetworkPolicy:
        """Build the policy that decides on connections. `more` are further allow rules, such as secrets' hosts."""
        return NetworkPolicy(
            allow=(*self.expand(self.allowed(overrides)), *more),
            deny=self.expand(self.settings.profile.deny_net),
            ceilings=tuple(map(self.expand, self.settings.net_ceilings)),
            routes=self.settings.routes,
            revoked=self.expand(overrides.revoked),
            locked=overrides.locked,
            upstream=self.upstream and replace(self.upstream, bypassed=self.expand(self.settings.no_proxy)),
            sandbox=sandbox,
            hub=self.hub,
            has_administrators=self.settings.remote_policy is not None,
            is_one_run=self.settings.origins.get("inherit") == REQUEST,
        )


@dataclass(frozen=True)
class NetworkSource:
    """Everything that is needed to read a sandbox's network rules again while it runs."""

    load_settings: Callable[[], Settings]
    caller: Caller
    context: presets.PresetContext
    store: Store
    folder: str
    profile: str

    def read(self, settings: Settings, more: Iterable[RuleEntry]) -> NetworkPlan:
        """Read the presets and certificates. `more` may name further presets. This blocks; call it in a thread."""
        profile = settings.profile
        remote = settings.remote_policy
        ignores_grants = not profile.inherit and self.profile == DEFAULT_PROFILE
        for_folder = [] if ignores_grants else saved_policy.grants(self.store, self.folder, self.profile)
        named = chain(profile.allow_net, profile.deny_net, *settings.net_ceilings, settings.no_proxy, for_folder, more)
        found = {name: self._preset(name, settings) for name in dict.fromkeys(named) if isinstance(name, str)}
        named_files = (self.caller.variables.get(name, "") for name in trust.VARIABLES)
        for_guest, roots = self._bundles([*trust.system_files(), *named_files, *self._ca_file(settings)])
        if remote:
            for_guest += remote.certificates
            roots += remote.certificates
        certificates: dict[str | None, str] = {None: for_guest}
        mirror_roots: dict[Rule, str | None] = {}
        for name, preset in found.items():
            certificates[name], trusted = self._bundles(preset.ca_files)
            if remote:
                trusted = remote.presets.get(name, _EMPTY_PRESET).certificates
                certificates[name] = trusted
            mirror_roots |= dict.fromkeys(preset.rules if trusted else (), roots + trusted)
        mirror_roots |= dict.fromkeys(_unverified_mirrors(found))
        upstream = self._upstream(settings)
        hub = hub_rules(self.caller.variables)
        return NetworkPlan(settings, for_folder, found, upstream, certificates, roots, mirror_roots, hub)

    def _preset(self, name: str, settings: Settings) -> Preset:
        """Read a preset. On a shared gateway, connections leave from its machine, so its mirrors are used."""
        if settings.remote_policy is None:
            return presets.read(name, self._without_home() if name in settings.admin_presets else self.context)
        preset = settings.remote_policy.presets.get(name, _EMPTY_PRESET)
        rules = [replace(rule, mirror=True) for rule in map(parse_entry, preset.rules) if isinstance(rule, Rule)]
        unverified = [rule for rule in rules if str(rule) in preset.unverified]
        return Preset(rules, dict(preset.env), dict(preset.files), unverified=unverified, notes=list(preset.notes))

    def _without_home(self) -> presets.PresetContext:
        """Return a context that ignores the user's own configuration files."""
        context = self.context
        return replace(context, trusted=lambda path: not within(path, context.home) and context.trusted(path))

    def _bundles(self, written: Iterable[str]) -> tuple[str, str]:
        """Return two CA bundles: one of all these files, and one of those that no guest could have written."""
        files = [with_home(path, self.caller.home) for path in dict.fromkeys(written) if path]
        whole = trust.bundle(files)
        trusted = list(filter(self.context.trusted, files))
        return whole, whole if trusted == files else trust.bundle(trusted)

    def _ca_file(self, settings: Settings) -> list[str]:
        if not settings.ca_file:
            return []
        path = with_home(settings.ca_file, self.caller.home)
        if not os.path.isabs(path) or not trust.certificates(path):
            why = "there is no certificate to read"
            hint = "Give the full path of a PEM file."
        elif not self.context.trusted(path):
            why = "sandboxed code can write"
            hint = "Move it out of that folder."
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


def _unverified_mirrors(found: Mapping[str, Preset]) -> list[Rule]:
    """List the mirrors whose certificates are not checked. A mirror that is sent a login is always checked."""
    with_login = {login.endpoint for preset in found.values() for login in preset.credentials}
    rules = (rule for preset in found.values() for rule in preset.unverified)
    return [rule for rule in rules if not any(map(rule.allows, with_login))]


def settings_stamps(caller: Caller) -> SettingsStamps:
    """Return a stamp for each settings file, which changes when the file does."""
    return {path: file_stamp(path) for path in (*system_files(), *caller.settings)}


def rule_warnings(entries: Iterable[RuleEntry]) -> list[str]:
    """Return a warning for each rule that is dangerously broad, or that lacks a preset's @.

    The first call with a wildcard blocks while the Public Suffix List is loaded.
    """
    rules = [entry for entry in entries if isinstance(entry, Rule) and entry.target != "*"]
    return [
        *(f"Anybody can get a name under {r}, so that rule lets data out to anybody." for r in rules if is_broad(r)),
        *_missing_at_signs(rules),
    ]


def _missing_at_signs(entries: Iterable[RuleEntry]) -> list[str]:
    return [
        f"{entry} is taken as a host's name. The preset is @{entry}." for entry in entries if f"@{entry}" in PRESETS
    ]
