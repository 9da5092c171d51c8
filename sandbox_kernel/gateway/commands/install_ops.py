"""The `install` operation.

Once the package manager has started, a failure is a result and not an error, as for `exec`. After an install with apt
or apk, the sandbox continues with the same files, on a new image.
"""

import asyncio
import contextlib
import logging
import posixpath
import shlex
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

from ...aio import to_thread_uncancellable
from ...api import commands as c
from ...engines import limit_writes
from ...errors import SandboxError
from ...planning import Plan, environment
from ...policy import packages
from ...policy.regions import HOST_IMAGE
from ...policy.rules import parse_entry
from ...policy.values import argument
from ...wire import records
from ..box.connection import AgentConnection, Command, probe
from ..call import Call, pair
from ..gateway import Gateway
from ..images import build_network
from ..images.image_store import ImageStore
from ..images.system_packages import DerivedImageBuild
from ..kernels import namespace
from ..kernels.notebook import Kernels
from ..network.network import Network
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from . import ops

log = logging.getLogger(__name__)

_FIND_ANY_TOOL = 'for tool; do command -v "$tool" && exit; done'
_AFTER_CELL = "The sandbox moves to an image with them when this cell or command ends. All that runs then ends too."

_install_locks: WeakKeyDictionary[Sandbox, asyncio.Lock] = WeakKeyDictionary()
"""Installs run one at a time: two runs of npm drop each other's packages, and two of pip may mix versions."""
_awaiting_release: WeakSet[Sandbox] = WeakSet()
"""The sandboxes for which a task already waits, to remove their derived images once they are destroyed."""


async def install(call: Call, request: c.Install) -> c.ExecResult:
    manager = request.manager
    limit = ops.seconds(request.timeout)
    is_system = manager in packages.SYSTEM_MANAGERS
    if is_system:
        _check_system_install(call, manager)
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
            return await _install_system_packages(call, request, names)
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


def _check_system_install(call: Call, manager: str) -> None:
    """Raise SandboxError if this sandbox cannot install system packages now."""
    if call.sandbox.target.parent:  # a builder would take more memory and CPUs than the tree's budget allows
        hint = "Install them in the parent. A child that is spawned after that has them too."
        raise SandboxError("forbidden", f"'install {manager}' is not for a child sandbox.", hint)
    if call.sandbox.require_plan().settings.profile.image == HOST_IMAGE:
        raise SandboxError(
            "needs_image",
            f'{manager} may not change image = "host", which is your own system: system packages need an image.',
            f"Set `image` in sandbox.toml, or run `jupyter sandbox reset {call.sandbox.identity.name} --image IMAGE`. "
            "Or look for them with pip, npm, cargo or conda. What you install on this machine shows here too.",
        )
    call.gateway.engines.require_images(call.sandbox.require_plan().box.region)
    if call.sandbox.is_replacement_pending:
        hint = "Name all the packages in one install, or ask in the next cell."
        raise SandboxError("sandbox_busy", "The sandbox is about to be replaced already.", hint)


async def _install_system_packages(call: Call, request: c.Install, names: Sequence[str]) -> c.ExecResult:
    """Install packages in a builder box, and replace the sandbox's box with one on the new image."""
    sandbox = call.sandbox
    box = await sandbox.ensure_running(call.progress)
    plan = box.plan
    _check_system_install(call, request.manager)
    layer = sandbox.layer
    store = await to_thread_uncancellable(call.gateway.open_image_store, plan.box.region, plan.engine_variables)
    build = await to_thread_uncancellable(DerivedImageBuild, store, sandbox, box.connection, plan)
    is_pending = False
    held = await to_thread_uncancellable(store.hold, sandbox, build.name)
    try:
        result = await sandbox.unless_destroyed(_install_in_builder(call, request, names, build))
        if result.exit_code:
            return result
        has_variables = await _save_variables(call)
        if sandbox.layer is not layer:
            raise SandboxError("sandbox_busy", "The sandbox was reset or restored meanwhile.", "Install them again.")

        async def record_install(plan: Plan) -> None:
            call.record("packages-installed", manager=request.manager, packages=names, image=build.name)

        image = build.name, build.base
        change = Replacement(
            done="given new system packages",
            image=image,
            keeps_files=True,
            loads_namespace=has_variables,
            afterwards=(record_install,),
        )
        log.debug("System packages are installed. Moving to the image %s", build.name)
        is_pending = await call.replace_box(change)
        if is_pending:
            result.notices.append(_AFTER_CELL)
            call.progress(f"[sandbox] {_AFTER_CELL}")
        if sandbox not in _awaiting_release:
            _awaiting_release.add(sandbox)
            call.gateway.tasks.spawn(_release_at_end(call.gateway, sandbox, store))
        return result
    finally:
        releasing = call.gateway.tasks.spawn(_release_images(call.gateway, sandbox, store, held))
        if not is_pending:
            await asyncio.wait([releasing])


async def _install_in_builder(
    call: Call, request: c.Install, names: Sequence[str], build: DerivedImageBuild
) -> c.ExecResult:
    manager = packages.SYSTEM_MANAGERS[request.manager]
    images = build.store.images
    async with build.builder(call.gateway.box_host, call.progress) as builder:
        argv = build_network.command(packages.install_in_builder(request.manager, names))
        command = Command(argv, "/", {"HOME": "/root", "LANG": "C.UTF-8"}, environment.SYSTEM_PATH, kill_group=True)
        if (await probe(builder, command.with_argv(["/bin/sh", "-c", 'command -v "$0"', *manager.tools]))).exit_code:
            raise SandboxError("no_tool", f"The image has no {manager.tools[0]}.", manager.how_to_get)
        record = ops.begin(call, "exec", shlex.join(["install", request.manager, *names]))
        run = c.Exec(command=argv, stream=request.stream)
        limit = ops.seconds(request.timeout)
        work = ops.run_to_end(call, builder, command, run, record, limit)
        result = await limit_writes(build.free_bytes, lambda: images.written_bytes(builder.box), work)
        if not result.exit_code:
            await to_thread_uncancellable(build.save, builder)
    return result


async def _save_variables(call: Call) -> bool:
    """Save the kernel's variables. Return True if the next kernel should look for them.

    A kernel that asked for the install saves its own, when its cell ends.
    """
    sandbox = call.sandbox
    box = await sandbox.ensure_running(call.progress)
    notebook = sandbox.relay.kernel if box.plan.kernel.is_ipython else None
    if call.principal.sandbox:
        if not sandbox.layer.has_namespace:
            await box.files.remove(records.SAVED_VARIABLES, missing_ok=True)
        return True
    run = sandbox.feature(Kernels).runner(box, notebook, call.progress)
    try:
        await namespace.leave_for_next_kernel(run, box.files)
    except SandboxError as error:
        if error.reason == "kernel_failed" and not notebook:  # an image with no ipykernel has no variables to lose
            return False
        raise SandboxError(error.reason, f"Nothing was installed. {error.message}", error.hint) from None
    return True


async def _release_images(gateway: Gateway, sandbox: Sandbox, store: ImageStore, held: Sequence[str]) -> None:
    """Wait until it is known whether the sandbox moved to the new image, and then release the unused images."""
    with gateway.in_use(), contextlib.suppress(SandboxError):
        await sandbox.wait_for_replacements()
        await to_thread_uncancellable(store.release_unused, sandbox, held)


async def _release_at_end(gateway: Gateway, sandbox: Sandbox, store: ImageStore) -> None:
    """Remove the sandbox's derived images once it has been destroyed."""
    with contextlib.suppress(SandboxError):
        await sandbox.unless_destroyed(asyncio.Event().wait())
    with gateway.in_use(), contextlib.suppress(SandboxError):
        await gateway.destroy(sandbox)
        await to_thread_uncancellable(store.reclaim)


HANDLERS = [pair(c.INSTALL, install)]
