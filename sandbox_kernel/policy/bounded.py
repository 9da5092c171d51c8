"""A user's settings, brought under a shared gateway's terms."""

from dataclasses import replace

from ..errors import SandboxError
from ..text import quoted
from .gpus import Gpus
from .regions import HOST_IMAGE
from .rules import parse_entry
from .settings import Settings
from .terms import Terms


def bounded(settings: Settings, terms: Terms) -> Settings:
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
        terms=terms,
        limit_ceilings={**settings.limit_ceilings, **least},
        net_ceilings=(*settings.net_ceilings, *(tuple(map(parse_entry, each)) for each in terms.net_ceilings)),
        most_sandboxes=min(settings.most_sandboxes or terms.sandboxes, terms.sandboxes),
        gpu_ceiling=min(settings.most_gpus, terms.most_gpus),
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
