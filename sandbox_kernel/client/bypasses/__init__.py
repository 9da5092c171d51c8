"""The ways around an administrator's policy that a deployment leaves open to one user.

Only a running server knows its own configuration, so its extension records that. Files are looked at when the list is
asked for, with the rights of whoever asks. What cannot be judged is listed, so an empty list is never a guess.
"""

from collections.abc import Iterable

from ...api.lifecycle import Bypass
from . import ceiling, credentials, programs, server
from .facts import Facts, Server, of_this_process
from .records import forget, record, running_servers

__all__ = ["Facts", "Server", "find", "forget", "has_policy", "judge", "of_this_process", "record"]


def find(always: bool = False) -> list[Bypass] | None:
    """Blocks. Of this user's servers on this machine. None where there is no policy to get around, unless `always`."""
    servers = running_servers()
    everything = servers or [of_this_process()]
    if not (always or any(map(has_policy, everything))):
        return None
    return _merged(bypass for facts in everything for bypass in judge(facts))


def has_policy(facts: Facts) -> bool:
    """Blocks."""
    return facts.is_under_a_hub or ceiling.is_set_by_an_administrator(facts)


def judge(facts: Facts) -> list[Bypass]:
    """Blocks."""
    files = ceiling.read_files(facts)
    found = [*server.check(facts, files), *programs.check(facts), *ceiling.check(facts, files)]
    found += credentials.check(facts, files)
    for bypass in found:
        bypass.servers = [facts.base_url] if facts.base_url else []
    return found


def _merged(bypasses: Iterable[Bypass]) -> list[Bypass]:
    found: dict[tuple[str, str], Bypass] = {}
    for bypass in bypasses:
        if (first := found.setdefault((bypass.name, bypass.message), bypass)) is not bypass:
            first.servers = sorted({*first.servers, *bypass.servers})
    return list(found.values())
