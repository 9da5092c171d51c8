"""Installing packages. Once the manager has started, whatever it does is a result, as for `exec`."""

import asyncio
import posixpath
import shlex
from dataclasses import replace
from weakref import WeakKeyDictionary

from ...api import commands as c
from ...api import commands as s
from ...errors import SandboxError
from ...policy import packages
from ...policy.rules import parse_entry
from ..box.connection import AgentConnection, Command
from ..box.probes import probe
from ..call import Call, argument, pair
from ..images import package_ops
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import ops
from .history import RunHistory

_ANY_OF = 'for tool; do command -v "$tool" && exit; done'

_turns: WeakKeyDictionary[Sandbox, asyncio.Lock] = WeakKeyDictionary()
"""Two runs of npm on one folder drop each other's packages, and two of pip may mix versions."""


async def install(call: Call, request: s.Install) -> c.ExecResult:
    manager, limit = request.manager, ops.seconds(request.timeout)
    if is_system := manager in packages.SYSTEM_MANAGERS:
        package_ops.check(call, manager)
    read = packages.system_package if is_system else packages.package
    names = [argument("list of packages", read, name) for name in request.packages]
    turn = _turns.setdefault(call.sandbox, asyncio.Lock())
    if turn.locked():
        call.progress("Waiting for another install to end.")
    async with turn:
        if is_system:
            await call.sandbox.ensure_running(call.progress)
            await _check_system_sources(await call.network(), f"@{manager}")
            return await package_ops.install(call, request, names)
        run = c.Exec(command=packages.install(manager, names), stream=request.stream)
        connection, command = await ops.prepare(call, run)
        network = await call.network()
        command = replace(command, path=[*command.path, *_mounted_programs(network)])
        await _check_tool(connection, command, manager)
        own = (*network.own_variables, *network.plan.settings.profile.env)
        if not packages.may_do_without_preset(manager, names, own):
            await _check_preset(network, f"@{manager}")
        entry = call.sandbox.feature(RunHistory).begin(
            "exec", shlex.join(["install", manager, *names]), call.principal.label
        )
        result = await ops.run_to_end(call, connection, command, run, entry, limit)
    if result.exit_code == 0:
        call.record("packages-installed", manager=manager, packages=names)
    return result


def _mounted_programs(network: Network) -> list[str]:
    """So that one `mount` is all it takes to share a manager."""
    targets = [extra.target for extra in network.plan.extra_mounts if ":" not in extra.target]
    alone = [posixpath.dirname(path) for path in targets if posixpath.basename(path) in packages.TOOLS]
    return [*(f"{path}/bin" for path in targets), *alone]


async def _check_tool(connection: AgentConnection, command: Command, name: str) -> None:
    manager = packages.MANAGERS[name]
    if (await probe(connection, command.of(["/bin/sh", "-c", _ANY_OF, "sh", *manager.tools]))).exit_code:
        raise SandboxError("no_tool", f"The sandbox has no {' or '.join(manager.tools)}.", manager.how_to_get)


async def _check_system_sources(network: Network, name: str) -> None:
    """The image's own sources may be among the hosts that rules name, which only trying shows."""
    if network.gate.policy.locked or all(rule.preset for rule in network.gate.policy.allow):
        await _check_preset(network, name)


async def _check_preset(network: Network, name: str) -> None:
    """Rules that name its hosts serve too."""
    if name not in network.rules.presets:
        await network.read_again([name])
    policy, preset = network.gate.policy, network.rules.presets[name]
    is_named = name in network.rules.allowed(network.rule_overrides)
    rules = network.rules.expand([name] if preset.rules else [parse_entry("*")])
    denials = [policy.check_rule(rule) for rule in rules]
    if any(policy.includes(rule) and not denial for rule, denial in zip(rules, denials, strict=True)):
        return
    if is_named and not preset.rules:
        raise SandboxError("not_allowed", f"{name} allows nothing on this machine.", " ".join(preset.notes))
    if preset.rules and all(denials) and (denial := denials[0]):
        raise SandboxError(denial.reason, f"{name} cannot be used: {denial.message}.", denial.hint)
    allow = policy.command("allow", name)
    hint = f'To allow it, run `{allow}` in a terminal, or add "{name}" to allow_net in sandbox.toml.'
    raise SandboxError("not_allowed", f"The sandbox cannot fetch those packages: {name} is not in allow_net.", hint)


HANDLERS = [pair(s.INSTALL, install)]
