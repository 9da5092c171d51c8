"""The `env` operations: environment variables that last for a sandbox's life."""

from collections.abc import Mapping

from ...api import commands as c
from ...api import messages as m
from ...errors import SandboxError, suggest
from ...policy import values
from ...policy.values import argument
from ...text import quoted
from ..call import Call, pair
from .network import Network

MAX_BYTES = 120 * 1024
"""The limit on all the variables together. It is below Linux's limit on one variable."""


async def set_some(call: Call, request: c.SetVariables) -> c.Environment:
    network = await call.network()
    given = argument("variable", values.environment, request.variables)
    for name in given.keys() & network.gate.vault.secrets.keys():
        raise SandboxError("bad_request", f"{name} stands for a secret.", "Pick another name, or unset the secret.")
    return await _change(network, network.env_overrides | given)


async def unset(call: Call, request: c.UnsetVariables) -> c.Environment:
    network = await call.network()
    own = network.env_overrides
    for name in set(request.names) - own.keys():
        hint = suggest(name, own) if own else "Only what `env set` has set can be unset."
        raise SandboxError("no_variable", f"No variable {quoted(name)} has been set.", hint)
    return await _change(network, {name: value for name, value in own.items() if name not in request.names})


async def list_all(call: Call, request: m.Addressed) -> c.Environment:
    return c.Environment(dict(call.sandbox.feature(Network).env_overrides))


def check_size(variables: Mapping[str, str]) -> None:
    if sum(len(f"{name}={value} ".encode()) for name, value in variables.items()) > MAX_BYTES:
        raise SandboxError("too_large", "A sandbox's variables may have 120 KiB in all.", "Put large values in a file.")


async def _change(network: Network, variables: Mapping[str, str]) -> c.Environment:
    check_size(variables)
    network.env_overrides = dict(variables)
    await network.configure_box()
    return c.Environment(dict(variables))


HANDLERS = [pair(c.ENV_SET, set_some), pair(c.ENV_UNSET, unset), pair(c.ENV_LIST, list_all)]
