"""The `install` operation.

Once the package manager has started, a failure is a result and not an error, as for `exec`.
"""

import asyncio
import logging
import posixpath
import shlex
from dataclasses import replace
from weakref import WeakKeyDictionary

from ...api import commands as c
from ...errors import SandboxError
from ...policy import packages
from ...policy.rules import parse_entry
from ...policy.values import argument
from ..box.connection import AgentConnection, Command, probe
from ..call import Call, pair
from ..images import package_ops
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import ops

log = logging.getLogger(__name__)

_FIND_ANY_TOOL = 'for tool; do command -v "$tool" && exit; done'

_install_locks: WeakKeyDictionary[Sandbox, asyncio.Lock] = WeakKeyDictionary()
"""Installs run one at a time: two runs of npm drop each other's packages, and two of pip may mix versions."""


async def install(call: Call, request: c.Install) -> c.ExecResult:
    manager = request.manager
    limit = ops.seconds(request.timeout)
    is_system = manager in packages.SYSTEM_MANAGERS
    if is_system:
        package_ops.check(call, manager)
    read = packages.system_package if is_system else packages.package
    names = [argument("list of packages", read, name) for name in request.packages]
    lock = _install_locks.setdefault(call.sandbox, asyncio.Lock())
    if lock.locked():
        log.debug("An install with %s waits for another install", manager)
        call.progress("Waiting for another install to end.")
    async with lock:
        if is_system:
            await call.sandbox.ensure_running(call.progress)
            await _check_system_sources(await call.network(), f"@{manager}")
            return await package_ops.install(call, request, names)
        run = c.Exec(command=packages.install(manager, names), stream=request.stream)
        connection, command = await ops.prepare(call, run)
        network = await call.network()
        command = replace(command, path=[*command.path, *_mounted_programs(network)])
        await _check_tool(connection, command, manager)
        variables = (*network.env_overrides, *network.plan.settings.profile.env)
        if not packages.may_do_without_preset(manager, names, variables):
            await _check_preset(network, f"@{manager}")
        record = ops.begin(call, "exec", shlex.join(["install", manager, *names]))
        result = await ops.run_to_end(call, connection, command, run, record, limit)
    if result.exit_code == 0:
        call.record("packages-installed", manager=manager, packages=names)
    return result


def _mounted_programs(network: Network) -> list[str]:
    """List the mounted folders to add to PATH, so that one `mount` is enough to share a package manager."""
    targets = [extra.target for extra in network.plan.extra_mounts if ":" not in extra.target]
    tool_folders = [posixpath.dirname(path) for path in targets if posixpath.basename(path) in packages.TOOLS]
    return [*(f"{path}/bin" for path in targets), *tool_folders]


async def _check_tool(connection: AgentConnection, command: Command, name: str) -> None:
    manager = packages.MANAGERS[name]
    if (await probe(connection, command.with_argv(["/bin/sh", "-c", _FIND_ANY_TOOL, "sh", *manager.tools]))).exit_code:
        raise SandboxError("no_tool", f"The sandbox has no {' or '.join(manager.tools)}.", manager.how_to_get)


async def _check_system_sources(network: Network, name: str) -> None:
    """Check the preset only if no rule names a host. A named host may be one of the image's own sources."""
    if network.gate.policy.locked or all(rule.preset for rule in network.gate.policy.allow):
        await _check_preset(network, name)


async def _check_preset(network: Network, name: str) -> None:
    """Raise SandboxError unless the rules allow one of a preset's hosts, through the preset or by name."""
    if name not in network.rules.presets:
        await network.reload([name])
    policy = network.gate.policy
    preset = network.rules.presets[name]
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


HANDLERS = [pair(c.INSTALL, install)]
