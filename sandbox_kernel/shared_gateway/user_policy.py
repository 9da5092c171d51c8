"""One reading of the settings, with the secrets' values and this machine's mirrors. Making one blocks."""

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
from ..policy.gpus import ALL, Gpus
from ..policy.network import NetworkPolicy
from ..policy.remote_policy import RemotePolicy, RemotePreset, scope_to_settings
from ..policy.rules import PRESETS, RuleEntry, RuleOverrides
from ..policy.secrets import SecretSetting
from ..policy.settings import Profile, Settings
from ..policy.shared_gateway import ProfileChoice, ServiceSettings
from ..store.store import Store

_SANDBOXES = 8
"""For each user, where no ceiling says."""
_LIMITS = {"memory": 1 << 30, "cpus": 1.0}


@dataclass(frozen=True)
class UserPolicy:
    """What one user may have under one profile."""

    choice: ProfileChoice
    rules: NetworkPlan
    secrets: Mapping[str, Secret]
    ceilings: tuple[tuple[RuleEntry, ...], ...]
    """With what administrators have granted this user."""

    @property
    def settings(self) -> Settings:
        return self.rules.settings

    @property
    def limits(self) -> dict[str, float]:
        """For a sandbox that asks for none."""
        profile, most = self.settings.profile, self.settings.limit_ceilings
        named = {key: getattr(profile, key) or _LIMITS.get(key) for key in ("memory", "cpus", "processes", "disk")}
        return {key: min(value, most.get(key, value)) for key, value in named.items() if value}

    @property
    def limit_ceilings(self) -> dict[str, float]:
        return {**self.limits, **self.settings.limit_ceilings}

    @property
    def sandboxes(self) -> int:
        return self.settings.max_sandboxes or _SANDBOXES

    @property
    def mounts(self) -> tuple[Mount, ...]:
        shares = self.settings.profile.mounts
        return tuple(Mount(share.source, share.target or share.source, share.mode == "rw") for share in shares)

    @property
    def presets(self) -> list[str]:
        """Only these come with their mirrors' settings and credentials."""
        return [name for name in PRESETS if name in chain(self.settings.profile.allow_net, *self.ceilings)]

    @property
    def credentials(self) -> list[Credential]:
        return [login for name in self.presets for login in self.rules.presets[name].credentials]

    def capped(self, wanted: Limits) -> Limits:
        most = self.limit_ceilings
        memory, cpus, processes = (min(value, most[key]) for key, value in vars(wanted).items())
        return Limits(int(memory), cpus, int(processes))

    def gpus(self, wanted: int) -> Gpus:
        """No more than the profile's, unless a ceiling allows more. Those that it names are the only ones."""
        own, most = self.settings.profile.gpus, self.settings.gpu_ceiling
        return (own if own.numbers or most is None else Gpus(ALL)).at_most(min(wanted, self.settings.max_gpus))

    def policy(self) -> NetworkPolicy:
        """All that is within the ceiling. The user's own gateway narrows that to what the sandbox is allowed."""
        ceilings = tuple(map(self.rules.expand, self.ceilings))
        policy = self.rules.policy(RuleOverrides(), (), "SANDBOX")
        return replace(policy, allow=tuple(chain(*ceilings)), ceilings=ceilings, has_administrators=True)

    def terms(self, user: str, authority: str, placeholders: Mapping[str, str], trusted: str) -> RemotePolicy:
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
            most_gpus=self.gpus(ALL).count,
        )


class LoadedSettings:
    def __init__(self, path: str) -> None:
        self.stamps = {path: file_stamp(path)}
        self.settings = read_settings(path)
        own = self.settings.service
        every = {choice: self.settings.resolve(choice) for choice in self.settings.every_choice()}
        named = [(name, each) for found in every.values() for name, each in found.profile.secrets.items()]
        base = settings.resolve([self.settings.file], schema.DEFAULT_PROFILE, {})
        files = (base.ca_file, *(each.from_file for _, each in named))
        self.stamps |= {file: file_stamp(file) for file in files if file}
        caller = base_caller()
        of_hub = {"JUPYTERHUB_API_URL": own.hub_api, "JUPYTERHUB_PUBLIC_HUB_URL": own.hub_url}
        caller.variables = {**os.environ, **{name: url for name, url in of_hub.items() if url}}
        self._secrets: dict[tuple[str, SecretSetting], Secret] = {}
        for name, setting in dict.fromkeys(named):
            only = Profile(secrets={name: setting})
            for source in secret_sources(only).values():
                caller.secrets[name] = asyncio.run(fetch_secret(name, source, os.environ))
            self._secrets[name, setting] = plan_secrets(only, caller, lambda _: True)[name]
        for found in every.values():
            _check_mounts(path, found.profile, [*self.stamps, own.key_file, own.state])
        where = presets.PresetContext(caller.home, sys.prefix, caller.variables, lambda _: True)
        store = Store(RuntimePaths(Path(own.state), Path()))  # it is never created, so no folder has grants
        self._rules = NetworkSource(lambda: base, caller, where, store, "", "").read(base, PRESETS)
        self.trusted = trust.bundle([os.path.expanduser(base.ca_file)] if base.ca_file else [])
        self._resolved: dict[ProfileChoice, Settings] = {}

    def warnings(self) -> list[str]:
        offers = (self.offer(choice, ()) for choice in self.settings.every_choice())
        return [
            f"The group {offer.choice.group} cannot use the secret {name}: {denial.message}."
            for offer in offers
            for name, secret in offer.secrets.items()
            if all(denials := list(map(offer.policy().check_rule, secret.scope.hosts))) and (denial := denials[0])
        ]

    def offer(self, choice: ProfileChoice, granted: Sequence[RuleEntry]) -> UserPolicy:
        if choice not in self._resolved:
            self._resolved[choice] = self.settings.resolve(choice)
        found = self._resolved[choice]
        return UserPolicy(
            choice,
            replace(self._rules, settings=found),
            {name: self._secrets[name, setting] for name, setting in found.profile.secrets.items()},
            tuple((*ceiling, *granted) for ceiling in service.net_ceilings(found)),
        )


def read_settings(path: str) -> ServiceSettings:
    try:
        with open(path, "rb") as file:
            return service.parse(path, file.read(schema.MAX_FILE_BYTES + 1))
    except OSError as error:
        raise SandboxError("bad_settings", f"Cannot read {path}: {error.strerror}.", "Check its path.") from None


def _check_mounts(path: str, profile: Profile, private: Sequence[str]) -> None:
    for source in (os.path.realpath(mount.source) for mount in profile.mounts):
        if not os.path.isdir(source):
            raise SandboxError("bad_mount", f"In {path}, the mount {source} is not a folder.", "Create it first.")
        for file in map(os.path.realpath, private):
            if within(file, source) or within(source, file):
                message = f"In {path}, the mount {source} would show users {file}."
                raise SandboxError("bad_mount", message, "Keep the shared files in a folder of their own.")
