"""Finding the ways around an administrator's policy that a deployment leaves open to one user.

Only a running server knows its own configuration, so its extension records that as `ProcessFacts`. Files are examined
when the list is asked for, with the permissions of whoever asks. Anything that cannot be checked is listed too, so an
empty list is never a guess.

All of these functions block; on an event loop, call them in a thread.
"""

from collections.abc import Iterable

from ..api.lifecycle import Bypass
from ..api.messages import Caller
from . import checks
from .facts import ProcessFacts, ServerFacts, forget, of_this_process, record, running_servers

__all__ = [
    "ProcessFacts",
    "ServerFacts",
    "bypasses_of",
    "find_bypasses",
    "forget",
    "has_policy",
    "of_this_process",
    "record",
]


def find_bypasses(caller: Caller, always: bool = False) -> list[Bypass] | None:
    """Return the bypasses of this user's servers on this machine, or of this process if none is running.

    Return None if there is no policy to get around, unless `always` is true.
    """
    servers = running_servers(caller)
    processes = servers or [of_this_process(caller)]
    if not (always or any(map(has_policy, processes))):
        return None
    return _merged(bypass for facts in processes for bypass in bypasses_of(facts))


def has_policy(facts: ProcessFacts) -> bool:
    """Return True if the process runs under a JupyterHub or an administrator's ceiling."""
    return facts.is_under_a_hub or checks.is_set_by_an_administrator(facts)


def bypasses_of(facts: ProcessFacts) -> list[Bypass]:
    """Run every check on one process."""
    files = checks.read_settings_files(facts)
    found = [*checks.check_server(facts, files), *checks.check_programs(facts), *checks.check_ceiling(facts, files)]
    found += checks.check_credentials(facts, files)
    for bypass in found:
        bypass.servers = [facts.base_url] if facts.base_url else []
    return found


def _merged(bypasses: Iterable[Bypass]) -> list[Bypass]:
    """Combine equal bypasses into one that lists all their servers."""
    merged: dict[tuple[str, str], Bypass] = {}
    for bypass in bypasses:
        first = merged.setdefault((bypass.name, bypass.message), bypass)
        first.servers = sorted({*first.servers, *bypass.servers})
    return list(merged.values())
