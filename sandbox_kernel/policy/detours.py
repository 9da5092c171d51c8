"""Keeping a user's routes and proxy from leading an allowed name to a place outside an administrator's ceiling."""

from collections.abc import Iterator, Sequence

from ..errors import SandboxError
from .hosts import Endpoint
from .rules import Rule
from .schema import Entries, SettingsFile


def refuse_detours(own: Sequence[SettingsFile], given: Sequence[SettingsFile]) -> None:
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
