"""A user's settings, brought under a shared gateway's terms."""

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
    """`own` are the files that the user can write, and `given` the rest."""
    for capping in given:
        if (ceiling := capping.sections.get("ceiling", {}).get("allow_net")) is None:
            continue
        for file in own:
            for key, target in _detours(file):
                if not (target and _lists(ceiling, target)):
                    raise SandboxError(
                        "bad_settings",
                        f"In {file.path}, network.{key} leads to {target or 'any host'}, which is not an address in "
                        f"the ceiling of {capping.path}.",
                        "Take it out, or ask the Hub's administrator to add it to that file.",
                    )


def _detours(file: SettingsFile) -> Iterator[tuple[str, Endpoint | None]]:
    network = file.sections.get("network", {})
    yield from (("routes", target) for target in network.get("routes", {}).values())
    if "proxy" in network:
        yield "proxy", network["proxy"].endpoint
    if "proxy_from_env" in network:
        yield "proxy_from_env", None


def _lists(ceiling: Entries, target: Endpoint) -> bool:
    """A name would not do: nothing checks where a route's or a proxy's own name leads."""
    return not isinstance(target.host, str) and any(isinstance(rule, Rule) and rule.allows(target) for rule in ceiling)


def under_remote_policy(settings: Settings, terms: RemotePolicy) -> Settings:
    """What the user leaves unset is the administrator's. What the user sets can only narrow."""
    own = settings.profile
    check_same("image", None if own.image == HOST_IMAGE else own.image, terms.image, terms.profile)
    check_same("runtime", own.runtime, terms.runtime, terms.profile)
    unset = {key: value for key, value in terms.limits.items() if key not in settings.origins}
    profile = replace(
        own,
        image=terms.image,
        runtime=terms.runtime,
        allow_net=own.allow_net if "allow_net" in settings.origins else tuple(map(parse_entry, terms.allow_net)),
        deny_net=(*own.deny_net, *map(parse_entry, terms.deny_net)),
        gpus=Gpus(own.gpus.count if "gpus" in settings.origins else terms.gpus),
        env={**terms.env, **own.env},
        **unset,  # type: ignore[arg-type]
    )
    least = {key: min(most, settings.limit_ceilings.get(key, most)) for key, most in terms.ceilings.items()}
    return replace(
        settings,
        profile=profile,
        remote_policy=terms,
        limit_ceilings={**settings.limit_ceilings, **least},
        net_ceilings=(*settings.net_ceilings, *(tuple(map(parse_entry, each)) for each in terms.net_ceilings)),
        max_sandboxes=min(settings.max_sandboxes or terms.sandboxes, terms.sandboxes),
        gpu_ceiling=min(settings.max_gpus, terms.most_gpus),
        routes={},
        proxy=None,
    )


def check_same(key: str, wanted: str | None, given: str | None, profile: str) -> None:
    if wanted not in (None, given):
        raise SandboxError(
            "above_ceiling",
            f"The shared gateway's profile {quoted(profile)} has {f'the {key} {given}' if given else f'no {key}'}, "
            f"and not {quoted(str(wanted))}.",
            f"Leave `{key}` out, or ask an administrator for a profile that has it.",
        )
