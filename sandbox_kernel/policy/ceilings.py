"""Keeping a user's settings within an administrator's: a Hub's ceiling, or a shared gateway's policy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import SandboxError
from ..text import quoted
from .gpus import Gpus
from .hosts import Endpoint
from .regions import HOST_IMAGE
from .remote_policy import RemotePolicy
from .rules import Rule, parse_entry
from .schema import Entries, SettingsFile
from .settings import Settings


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
