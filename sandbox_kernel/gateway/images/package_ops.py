"""`install` with apt or apk. The sandbox continues with the same files, on a new image."""

import asyncio
import contextlib
import logging
import shlex
from collections.abc import Sequence
from weakref import WeakSet

from ...aio import to_thread_uncancellable
from ...api import commands as c
from ...engines import limit_writes
from ...errors import SandboxError
from ...planning import Plan, environment
from ...policy import packages
from ...policy.regions import HOST_IMAGE
from ...wire import records
from ..box.connection import Command, probe
from ..call import Call
from ..commands import ops
from ..gateway import Gateway
from ..kernels import namespace
from ..kernels.notebook import Kernels
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from . import build_network
from .image_store import ImageStore
from .system_packages import DerivedImageBuild

log = logging.getLogger(__name__)

_AFTER_CELL = "The sandbox moves to an image with them when this cell or command ends. All that runs then ends too."

_awaiting_release: WeakSet[Sandbox] = WeakSet()
"""The sandboxes for which a task already waits, to remove their derived images once they are destroyed."""


def check(call: Call, manager: str) -> None:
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


async def install(call: Call, request: c.Install, names: Sequence[str]) -> c.ExecResult:
    """Install packages in a builder box, and replace the sandbox's box with one on the new image."""
    sandbox = call.sandbox
    box = await sandbox.ensure_running(call.progress)
    plan = box.plan
    check(call, request.manager)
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
