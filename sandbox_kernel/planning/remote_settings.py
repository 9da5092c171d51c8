"""What a Hub's shared gateway allows a profile that runs there. These functions block; call them in a thread."""

import random
import time
from collections.abc import Mapping

from ..api import shared_gateway as s
from ..api.shared_gateway import SharedClient
from ..errors import SandboxError
from ..policy.remote_policy import TOKEN_VARIABLE, USER_VARIABLE, RemotePolicy
from ..policy.settings import Settings, under_remote_policy

HUB_VARIABLES = (TOKEN_VARIABLE, USER_VARIABLE)
"""Environment variables that a client is asked for only if its profile runs at a shared gateway."""

_RESTART_TIMEOUT = 45
"""Seconds to wait for a shared gateway that has answered before.

Jupyter restarts a kernel at once, and gives up its sandbox if that fails.
"""
_have_answered: set[SharedClient] = set()


def apply_remote_policy(settings: Settings, env: Mapping[str, str]) -> Settings:
    """Narrow the settings to what the shared gateway allows. A profile that runs elsewhere is returned unchanged."""
    if not (shared := settings.shared):
        return settings
    client = SharedClient.own(shared, env)
    deadline = time.monotonic() + (_RESTART_TIMEOUT if client in _have_answered else 0)
    while True:
        try:
            terms = client.call("terms", s.ProfileRequest(profile=shared.profile), RemotePolicy)
            _have_answered.add(client)
            return under_remote_policy(settings, terms)
        except SandboxError as error:
            if error.reason != "engine_unavailable" or time.monotonic() >= deadline:
                _have_answered.discard(client)
                raise
        time.sleep(random.uniform(0.2, 1.5))  # with jitter, since all the Hub's users retry at once


def request_rule(settings: Settings, env: Mapping[str, str], rule: str, reason: str) -> bool:
    """Ask the administrators to allow a network rule. Return False if their ceiling is not what forbids it."""
    if not (shared := settings.shared):
        return False
    request = s.SubmitAccessRequest(profile=shared.profile, rule=rule, reason=reason)
    return SharedClient.own(shared, env).call("ask", request, s.AccessRequestResult).is_filed
