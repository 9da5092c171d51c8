"""The ways around an administrator's policy that a deployment leaves open to one user.

Only a running server knows its own configuration, so its extension records that. Files are looked at when the list is
asked for, with the rights of whoever asks. What cannot be judged is listed, so an empty list is never a guess.
"""

from collections.abc import Iterable

from ..api.lifecycle import Bypass
from ..api.messages import Caller
from . import checks
from .facts import ProcessFacts, ServerFacts, forget, of_this_process, record, running_servers

__all__ = ["ProcessFacts", "ServerFacts", "find", "forget", "has_policy", "judge", "of_this_process", "record"]


def find(caller: Caller, always: bool = False) -> list[Bypass] | None:
    """Blocks. Of this user's servers on this machine. None where there is no policy to get around, unless `always`."""
    servers = running_servers(caller)
    everything = servers or [of_this_process(caller)]
    if not (always or any(map(has_policy, everything))):
        return None
    return _merged(bypass for facts in everything for bypass in judge(facts))


def has_policy(facts: ProcessFacts) -> bool:
    """Blocks."""
    return facts.is_under_a_hub or checks.is_set_by_an_administrator(facts)


def judge(facts: ProcessFacts) -> list[Bypass]:
    """Blocks."""
    files = checks.read_settings_files(facts)
    found = [*checks.check_server(facts, files), *checks.check_programs(facts), *checks.check_ceiling(facts, files)]
    found += checks.check_credentials(facts, files)
    for bypass in found:
        bypass.servers = [facts.base_url] if facts.base_url else []
    return found


def _merged(bypasses: Iterable[Bypass]) -> list[Bypass]:
    found: dict[tuple[str, str], Bypass] = {}
    for bypass in bypasses:
        if (first := found.setdefault((bypass.name, bypass.message), bypass)) is not bypass:
            first.servers = sorted({*first.servers, *bypass.servers})
    return list(found.values())
