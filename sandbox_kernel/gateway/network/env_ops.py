"""The operations on a sandbox's environment: its variables, its secrets, and the keys of its .env files.

A variable lasts for the sandbox's life. No reply or error holds the value of a secret or a key.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import msgspec

from ...aio import to_thread_uncancellable
from ...api import commands as c
from ...api import messages as m
from ...api import network as n
from ...api.network import SECRETS_BIND, SECRETS_FORGET, SECRETS_LIST, SECRETS_REVEAL, SECRETS_SET, SECRETS_UNSET
from ...egress.vault import Secret
from ...errors import SandboxError, suggest
from ...planning.masking import MaskedFile
from ...policy import secrets, values
from ...policy.dotenv import Key
from ...policy.values import argument
from ...store.saved_policy import CredentialChoice
from ...text import printable, quoted
from ..call import Call, pair
from ..sandbox.sandbox import Sandbox
from . import file_keys
from .network import Network

log = logging.getLogger(__name__)

MAX_BYTES = 120 * 1024
"""The limit on all the variables together. It is below Linux's limit on one variable."""
_SOURCE = "set while it ran"


async def set_variables(call: Call, request: c.SetVariables) -> c.Environment:
    network = await call.network()
    given = argument("variable", values.environment, request.variables)
    for name in given.keys() & network.gate.vault.secrets.keys():
        raise SandboxError("bad_request", f"{name} stands for a secret.", "Pick another name, or unset the secret.")
    return await _change_variables(network, network.env_overrides | given)


async def unset_variables(call: Call, request: c.UnsetVariables) -> c.Environment:
    network = await call.network()
    own = network.env_overrides
    for name in set(request.names) - own.keys():
        hint = suggest(name, own) if own else "Only what `env set` has set can be unset."
        raise SandboxError("no_variable", f"No variable {quoted(name)} has been set.", hint)
    return await _change_variables(network, {name: value for name, value in own.items() if name not in request.names})


async def list_variables(call: Call, request: m.Addressed) -> c.Environment:
    return c.Environment(dict(call.sandbox.feature(Network).env_overrides))


def check_size(variables: Mapping[str, str]) -> None:
    if sum(len(f"{name}={value} ".encode()) for name, value in variables.items()) > MAX_BYTES:
        raise SandboxError("too_large", "A sandbox's variables may have 120 KiB in all.", "Put large values in a file.")


async def _change_variables(network: Network, variables: Mapping[str, str]) -> c.Environment:
    check_size(variables)
    network.env_overrides = dict(variables)
    await network.configure_box()
    return c.Environment(dict(variables))


async def list_secrets(call: Call, request: m.Addressed) -> n.Secrets:
    return _describe(await _with_current_keys(call))


async def set_secret(call: Call, request: n.SetSecret) -> n.Secrets:
    """Add or replace a secret. If no scope is given, an existing secret keeps its scope."""
    name = argument("name", values.variable, request.name)
    value = argument("value", secrets.read_value, request.value)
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
        secret = Secret(await _checked_scope(network, given), value, _SOURCE)
    if name in network.plan.env or name in network.env_overrides or name == "PATH":
        raise SandboxError(
            "bad_request", f"The sandbox has a variable {name} already.", "Give the secret another name."
        )
    if name not in held and len(held) >= secrets.MAX_SECRETS:
        raise SandboxError("too_large", f"A sandbox may have {secrets.MAX_SECRETS} secrets.", "Unset some.")
    return await _change_secret(network, name, secret)


async def unset_secret(call: Call, request: n.SecretRequest) -> n.Secrets:
    network = await call.network()
    held = network.gate.vault.secrets
    if request.name not in held:
        hint = suggest(request.name, held) if held else "It has none."
        raise SandboxError("no_secret", f"The sandbox has no secret {quoted(request.name)}.", hint)
    return await _change_secret(network, request.name, None)


async def _change_secret(network: Network, name: str, secret: Secret | None) -> n.Secrets:
    log.debug("%s the secret %r", "Setting" if secret else "Unsetting", name)
    network.secret_overrides[name] = secret
    network.enforce()
    await network.configure_box()
    return _describe(network)


async def bind(call: Call, request: n.BindKey) -> n.Secrets:
    """Set the hosts that a key from a .env file may be sent to."""
    network = await _with_current_keys(call)
    if not all(map(file_keys.can_be_sent, _keys_named(network, request.name))):
        raise SandboxError(
            "bad_request",
            f"{request.name} cannot be put into a request: it is not one line of printable ASCII, up to 16 KiB.",
            "If the code needs it, reveal it.",
        )
    given = {key: value for key in secrets.SCOPE_KEYS if (value := getattr(request, key, None))}
    await _checked_scope(network, given)
    await _save_choice(call, network, request.name, given)
    return _describe(network)


async def reveal(call: Call, request: n.SecretRequest) -> n.Secrets:
    """Let the code read a key's real value in its .env file."""
    network = await _with_current_keys(call)
    _keys_named(network, request.name)
    await _save_choice(call, network, request.name, None)
    note = "Code that has loaded the file already gets the value from `load_dotenv(override=True)`, or after a restart."
    return _describe(network, note)


async def forget(call: Call, request: n.SecretRequest) -> n.Secrets:
    """Undo `bind` or `reveal` for a key."""
    network = await _with_current_keys(call)
    plan = network.plan
    masked = plan.mount_plan.masked
    was_revealed = masked.choices.get(request.name) == CredentialChoice(None)
    if not await to_thread_uncancellable(masked.records.forget, plan.workspace.path, plan.profile_name, request.name):
        hint = (
            suggest(request.name, masked.choices)
            if masked.choices
            else "No key in this folder has been bound or revealed."
        )
        raise SandboxError("no_secret", f"{quoted(request.name)} is neither bound nor revealed.", hint)
    await _apply_choices(call, plan.workspace.path)
    notes = ["Code that has read the value still has it."] if was_revealed else []
    return _describe(network, *notes)


async def _checked_scope(network: Network, given: Mapping[str, object]) -> secrets.SecretScope:
    """Parse a secret's scope. Raise SandboxError if the rules forbid one of its hosts."""
    scope = await asyncio.to_thread(argument, "secret", secrets.read_scope, given)
    for rule in scope.hosts:
        if denial := network.gate.policy.check_rule(rule):
            raise SandboxError(denial.reason, f"The secret could not be used: {denial.message}.", denial.hint)
    return scope


async def _with_current_keys(call: Call) -> Network:
    """Return the sandbox's network, once it has the keys that the files hold now."""
    network = await call.network()
    await _refresh_keys(call.sandbox)
    return network


async def _refresh_keys(sandbox: Sandbox) -> None:
    if not (masked := sandbox.require_plan().mount_plan.masked).is_current():
        await to_thread_uncancellable(masked.refresh)


def _keys_named(network: Network, name: str) -> list[Key]:
    keys = [key for file in network.plan.mount_plan.masked.needed for key in file.keys]
    if named := [key for key in keys if key.name == name]:
        return named
    hint = suggest(name, {key.name for key in keys}) if keys else "To give it a key of your own, use `secrets set`."
    raise SandboxError("no_secret", f"No .env file of the sandbox has a key {quoted(name)}.", hint)


async def _save_choice(call: Call, network: Network, name: str, scope: Mapping[str, object] | None) -> None:
    plan = network.plan
    await to_thread_uncancellable(
        plan.mount_plan.masked.records.choose, plan.workspace.path, plan.profile_name, name, scope
    )
    await _apply_choices(call, plan.workspace.path)


async def _apply_choices(call: Call, folder: str) -> None:
    """Apply a folder's choices at once to every sandbox in that folder."""
    for sandbox in list(call.gateway.sandboxes.values()):
        if sandbox.plan and sandbox.plan.workspace.path == folder:
            await _refresh_keys(sandbox)


def _describe(network: Network, *notes: str) -> n.Secrets:
    listed = [
        {**vars(secret.scope), "name": name, "source": secret.source, "hosts": list(map(str, secret.scope.hosts))}
        for name, secret in sorted(network.gate.vault.secrets.items())
    ]
    files = sorted(network.plan.mount_plan.masked.needed, key=lambda file: (file.name.count("/"), file.name))
    keys = {(file.name, key.name): _describe_key(network, file, key) for file in files for key in file.keys}
    hidden = [printable(file.name) for file in files if not file.keys]
    return n.Secrets(msgspec.convert(listed, list[n.SecretStatus]), list(keys.values()), hidden, list(notes))


def _describe_key(network: Network, file: MaskedFile, key: Key) -> n.KeyStatus:
    masked = network.plan.mount_plan.masked
    scope = file_keys.scope_of(key, masked)
    hosts = scope.hosts if scope else ()
    policy = network.gate.policy
    state: Literal["revealed", "masked", "bound", "known"]
    if not scope:
        state = "revealed"
    elif not hosts:
        state = "masked"
    else:
        state = "bound" if key.name in masked.choices else "known"
    return n.KeyStatus(
        name=printable(key.name),
        file=printable(file.name),
        state=state,
        hosts=list(map(str, hosts)),
        blocked=[str(rule) for rule in hosts if policy.check_rule(rule) or not policy.includes(rule)],
        can_bind=file_keys.can_be_sent(key),
    )


HANDLERS = [
    pair(c.ENV_SET, set_variables),
    pair(c.ENV_UNSET, unset_variables),
    pair(c.ENV_LIST, list_variables),
    pair(SECRETS_LIST, list_secrets),
    pair(SECRETS_SET, set_secret),
    pair(SECRETS_UNSET, unset_secret),
    pair(SECRETS_BIND, bind),
    pair(SECRETS_REVEAL, reveal),
    pair(SECRETS_FORGET, forget),
]
