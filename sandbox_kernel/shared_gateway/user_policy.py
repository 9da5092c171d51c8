"""The service's settings, and what they allow each user."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ..api.paths import RuntimePaths
from ..client.caller import base_caller, fetch_secret
from ..egress import presets, trust
from ..egress.presets import Credential
from ..egress.vault import Secret
from ..engines import Limits, Mount
from ..engines.poller import file_stamp
from ..errors import SandboxError
from ..planning import NetworkPlan
from ..planning.network import NetworkSource, plan_secrets, secret_sources
from ..policy import schema, settings
from ..policy import shared_gateway as service
from ..policy.folders import within
from ..policy.host_resources import ALL_GPUS, Gpus
from ..policy.network import NetworkPolicy
from ..policy.remote_policy import RemotePolicy, RemotePreset, scope_to_settings
from ..policy.rules import PRESETS, RuleEntry, RuleOverrides
from ..policy.secrets import SecretSetting
from ..policy.settings import Profile, Settings
from ..policy.shared_gateway import ProfileChoice, ServiceSettings
from ..store.store import Store

_DEFAULT_MAX_SANDBOXES = 8
"""For each user, if no ceiling sets it."""
_DEFAULT_LIMITS = {"memory": 1 << 30, "cpus": 1.0}


@dataclass(frozen=True)
class UserPolicy:
    """What one user may have under one profile."""

    choice: ProfileChoice
    rules: NetworkPlan
    secrets: Mapping[str, Secret]
    ceilings: tuple[tuple[RuleEntry, ...], ...]
    """The network ceilings, each extended by the rules that administrators have granted this user."""

    @property
    def settings(self) -> Settings:
        return self.rules.settings

    @property
    def limits(self) -> dict[str, float]:
        """The limits of a sandbox that asks for none."""
        profile = self.settings.profile
        ceiling = self.settings.limit_ceilings
        configured = {
            key: getattr(profile, key) or _DEFAULT_LIMITS.get(key) for key in ("memory", "cpus", "processes", "disk")
        }
        return {key: min(value, ceiling.get(key, value)) for key, value in configured.items() if value}

    @property
    def limit_ceilings(self) -> dict[str, float]:
        return {**self.limits, **self.settings.limit_ceilings}

    @property
    def sandboxes(self) -> int:
        return self.settings.max_sandboxes or _DEFAULT_MAX_SANDBOXES

    @property
    def mounts(self) -> tuple[Mount, ...]:
        shares = self.settings.profile.mounts
        return tuple(Mount(share.source, share.target or share.source, share.mode == "rw") for share in shares)

    @property
    def presets(self) -> list[str]:
        """The presets that the user may use. Only these come with their mirrors' settings and credentials."""
        return [name for name in PRESETS if name in chain(self.settings.profile.allow_net, *self.ceilings)]

    @property
    def credentials(self) -> list[Credential]:
        return [login for name in self.presets for login in self.rules.presets[name].credentials]

    def capped(self, requested: Limits) -> Limits:
        """Lower the requested limits to the ceilings."""
        ceiling = self.limit_ceilings
        memory, cpus, processes = (min(value, ceiling[key]) for key, value in vars(requested).items())
        return Limits(int(memory), cpus, int(processes))

    def gpus(self, requested: int) -> Gpus:
        """Return the GPUs for a request: at most the profile's, unless a ceiling allows more.

        If the profile lists GPUs by number, no others are given.
        """
        available = self.settings.profile.gpus
        if not available.numbers and self.settings.gpu_ceiling is not None:
            available = Gpus(ALL_GPUS)
        return available.at_most(min(requested, self.settings.max_gpus))

    def network_policy(self) -> NetworkPolicy:
        """Return a policy that allows all that is within the ceilings. The user's own gateway narrows it further."""
        ceilings = tuple(map(self.rules.expand, self.ceilings))
        policy = self.rules.policy(RuleOverrides(), (), "SANDBOX")
        return replace(policy, allow=tuple(chain(*ceilings)), ceilings=ceilings, has_administrators=True)

    def terms(self, user: str, authority: str, placeholders: Mapping[str, str], trusted: str) -> RemotePolicy:
        """Return what the user's own gateway is told. It has placeholders, and never a secret's value."""

        def texts(entries: Sequence[RuleEntry]) -> tuple[str, ...]:
            return tuple(map(str, entries))

        def mirror(name: str) -> RemotePreset:
            preset = self.rules.presets[name]
            if name not in self.presets:
                return RemotePreset(texts(preset.rules), {}, {}, "", ())
            certificates = self.rules.certificates[name]
            return RemotePreset(
                texts(preset.rules), preset.env, preset.files, certificates, (), texts(preset.unverified)
            )

        profile = self.settings.profile
        return RemotePolicy(
            user=user,
            group=self.choice.group,
            profile=self.choice.profile,
            image=profile.image,
            runtime=profile.runtime,
            limits=self.limits,
            ceilings=self.limit_ceilings,
            allow_net=texts(profile.allow_net),
            deny_net=texts(profile.deny_net),
            net_ceilings=tuple(map(texts, self.ceilings)),
            presets={name: mirror(name) for name in PRESETS},
            secrets={
                name: (scope_to_settings(secret.scope), placeholders[name]) for name, secret in self.secrets.items()
            },
            certificates=authority + trusted,
            env=profile.env,
            sandboxes=self.sandboxes,
            gpus=self.gpus(profile.gpus.count).count,
            most_gpus=self.gpus(ALL_GPUS).count,
        )


class LoadedSettings:
    """One reading of the settings file, with the secrets' values and this machine's mirrors.

    Creating one blocks, and must not happen on an event loop.
    """

    def __init__(self, path: str) -> None:
        self.stamps = {path: file_stamp(path)}
        """The files that were read. The settings are loaded again when one changes."""
        self.settings = read_settings(path)
        options = self.settings.service
        resolved_by_choice = {choice: self.settings.resolve(choice) for choice in self.settings.every_choice()}
        configured = [
            (name, setting)
            for resolved in resolved_by_choice.values()
            for name, setting in resolved.profile.secrets.items()
        ]
        base = settings.resolve([self.settings.file], schema.DEFAULT_PROFILE, {})
        files = (base.ca_file, *(setting.from_file for _, setting in configured))
        self.stamps |= {file: file_stamp(file) for file in files if file}
        caller = base_caller()
        hub_env = {"JUPYTERHUB_API_URL": options.hub_api, "JUPYTERHUB_PUBLIC_HUB_URL": options.hub_url}
        caller.variables = {**os.environ, **{name: url for name, url in hub_env.items() if url}}
        self._secrets: dict[tuple[str, SecretSetting], Secret] = {}
        for name, setting in dict.fromkeys(configured):
            only = Profile(secrets={name: setting})
            for source in secret_sources(only).values():
                caller.secrets[name] = asyncio.run(fetch_secret(name, source, os.environ))
            self._secrets[name, setting] = plan_secrets(only, caller, lambda _: True)[name]
        for resolved in resolved_by_choice.values():
            _check_mounts(path, resolved.profile, [*self.stamps, options.key_file, options.state])
        preset_context = presets.PresetContext(caller.home, sys.prefix, caller.variables, lambda _: True)
        store = Store(RuntimePaths(Path(options.state), Path()))  # it is never created, so no folder has grants
        self._rules = NetworkSource(lambda: base, caller, preset_context, store, "", "").read(base, PRESETS)
        self.trusted = trust.bundle([os.path.expanduser(base.ca_file)] if base.ca_file else [])
        self._resolved: dict[ProfileChoice, Settings] = {}

    def warnings(self) -> list[str]:
        """Return a warning for each secret whose hosts are all outside the ceiling of a group that has it."""
        warnings = []
        for choice in self.settings.every_choice():
            user_policy = self.user_policy(choice, ())
            network_policy = user_policy.network_policy()
            for name, secret in user_policy.secrets.items():
                denials = [network_policy.check_rule(host) for host in secret.scope.hosts]
                if all(denials) and denials[0]:
                    warnings.append(f"The group {choice.group} cannot use the secret {name}: {denials[0].message}.")
        return warnings

    def user_policy(self, choice: ProfileChoice, granted: Sequence[RuleEntry]) -> UserPolicy:
        """Return the policy for a group and profile, with the rules granted to one user."""
        if choice not in self._resolved:
            self._resolved[choice] = self.settings.resolve(choice)
        resolved = self._resolved[choice]
        return UserPolicy(
            choice,
            replace(self._rules, settings=resolved),
            {name: self._secrets[name, setting] for name, setting in resolved.profile.secrets.items()},
            tuple((*ceiling, *granted) for ceiling in service.net_ceilings(resolved)),
        )


def read_settings(path: str) -> ServiceSettings:
    try:
        with open(path, "rb") as file:
            return service.parse(path, file.read(schema.MAX_FILE_BYTES + 1))
    except OSError as error:
        raise SandboxError("bad_settings", f"Cannot read {path}: {error.strerror}.", "Check its path.") from None


def _check_mounts(path: str, profile: Profile, private: Sequence[str]) -> None:
    """Refuse a mount that is not a folder, or that would show users one of the `private` paths."""
    for source in (os.path.realpath(mount.source) for mount in profile.mounts):
        if not os.path.isdir(source):
            raise SandboxError("bad_mount", f"In {path}, the mount {source} is not a folder.", "Create it first.")
        for file in map(os.path.realpath, private):
            if within(file, source) or within(source, file):
                message = f"In {path}, the mount {source} would show users {file}."
                raise SandboxError("bad_mount", message, "Keep the shared files in a folder of their own.")
