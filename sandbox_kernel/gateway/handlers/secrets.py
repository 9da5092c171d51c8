"""Listing, setting and removing a running sandbox's secrets. No reply or error holds a value."""

import asyncio
from dataclasses import replace

import msgspec

from ...api import messages as m
from ...api import network as n
from ...api import operations as ops
from ...egress.vault import Secret
from ...errors import SandboxError, suggest
from ...policy import secrets, values
from ...text import quoted
from ..network import Network
from .arguments import argument
from .call import Call, pair

_SOURCE = "set while it ran"


async def list_all(call: Call, request: m.Addressed) -> n.Secrets:
    return _describe(await call.network())


async def set_one(call: Call, request: n.SetSecret) -> n.Secrets:
    name, value = argument("name", values.variable, request.name), argument("value", secrets.read_value, request.value)
    given = {key: getattr(request, key) for key in secrets.SCOPE_KEYS if getattr(request, key)}
    network = await call.network()
    held = network.gate.vault.secrets
    if name in held and not given:
        secret = replace(held[name], value=value, source=_SOURCE)
    elif not request.hosts:
        raise SandboxError(
            "bad_request",
            f"The secret {name} needs the hosts that it may go to.",
            "Name each with --host, or in `hosts`.",
        )
    else:
        secret = Secret(await asyncio.to_thread(argument, "secret", secrets.read_scope, given), value, _SOURCE)
        for rule in secret.scope.hosts:
            if denial := network.gate.policy.check_rule(rule):
                raise SandboxError(denial.reason, f"The secret could not be used: {denial.message}.", denial.hint)
    if name in network.plan.env or name in network.own_variables or name == "PATH":
        raise SandboxError(
            "bad_request", f"The sandbox has a variable {name} already.", "Give the secret another name."
        )
    if name not in held and len(held) >= secrets.MAX_SECRETS:
        raise SandboxError("too_large", f"A sandbox may have {secrets.MAX_SECRETS} secrets.", "Unset some.")
    return await _change(network, name, secret)


async def unset(call: Call, request: n.NameSecret) -> n.Secrets:
    network = await call.network()
    if request.name not in (held := network.gate.vault.secrets):
        hint = suggest(request.name, held) if held else "It has none."
        raise SandboxError("no_secret", f"The sandbox has no secret {quoted(request.name)}.", hint)
    return await _change(network, request.name, None)


async def _change(network: Network, name: str, secret: Secret | None) -> n.Secrets:
    network.own_secrets[name] = secret
    network.enforce()
    await network.deliver()
    return _describe(network)


def _describe(network: Network) -> n.Secrets:
    listed = [
        {**vars(secret.scope), "name": name, "source": secret.source, "hosts": list(map(str, secret.scope.hosts))}
        for name, secret in sorted(network.gate.vault.secrets.items())
    ]
    return msgspec.convert({"secrets": listed}, n.Secrets)


HANDLERS = [pair(ops.SECRETS_LIST, list_all), pair(ops.SECRETS_SET, set_one), pair(ops.SECRETS_UNSET, unset)]
