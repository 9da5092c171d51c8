"""The `clone` operation, which starts a new sandbox from a snapshot of another."""

import secrets

import msgspec

from ...aio import to_thread_uncancellable
from ...api import snapshots as s
from ...api.lifecycle import Status
from ...errors import SandboxError
from ...policy.folders import LAYER
from ...text import printable, quoted, some_of
from ..call import Call, pair
from ..lifecycle import create_ops
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from . import ops


async def clone(call: Call, request: s.Clone) -> Status:
    source = call.sandbox
    plan = source.require_plan()
    if call.principal.agent not in (None, source.identity.agent):
        raise SandboxError("forbidden", "An agent may clone only the sandboxes that it created.", "Ask the user to.")
    if request.same_folder and not plan.workspace.shared:
        raise SandboxError("bad_request", "This sandbox's workspace is its own.", "Leave `same_folder` out.")
    read_only = {volume.target: f"{volume.name}:ro" for volume in plan.volumes if not volume.writable}
    overrides = source.planner.request.overrides | {"keep": False, "snapshot": "", "volumes": read_only}
    if source.layer.image:
        overrides["image"] = source.layer.image
    create = msgspec.structs.replace(
        source.planner.request,
        caller=source.planner.caller,
        name=request.name,
        title=request.title,
        lifetime=request.lifetime,
        kernel_id=None,
        snapshot=None,
        image=None,
        workspace=plan.workspace.cwd if request.same_folder else None,
        overrides=overrides,
    )
    await create_ops.check(call, create)
    use = source.layers.use(f"clone {secrets.token_hex(4)}")

    def prepare(new: Sandbox) -> None:
        folder = new.planner.folders.own_workspace
        if not request.same_folder and any(folder.glob("*")):
            message = f"An earlier sandbox named {quoted(new.identity.name)} has left a workspace."
            raise SandboxError("name_taken", message, printable(f"Pick another name, or remove {folder}."))
        new.layers.clone_source = record
        network = new.feature(Network)
        original = source.feature(Network)
        network.rule_overrides = original.rule_overrides
        network.secret_overrides = dict(original.secret_overrides)
        network.env_overrides = dict(original.env_overrides)
        for volume in plan.volumes:
            if volume.writable and volume.target != LAYER:
                new.notices.show(
                    f"The volume {volume.name} takes one writer, so this clone does not have it.", keep=True
                )
        masked = [file.name for file in plan.mount_plan.masked.needed]
        if masked and not request.same_folder:
            new.notices.show(f"This clone does not have the files that hold credentials: {some_of(masked)}.", keep=True)
        for name, reason in record.about.unsaved.items():
            new.notices.show(f"The variable {name} was not copied: {reason}", keep=True)

    try:
        record = await ops.take_snapshot(call, None, use, request.variables, not request.same_folder)
        status = await create_ops.start(call, create, prepare)
    finally:
        await to_thread_uncancellable(call.gateway.snapshot_store.release, use.sandbox, use.purpose)
    call.record("sandbox-cloned", clone=status.id, name=status.name)
    return status


HANDLERS = [pair(s.CLONE, clone)]
