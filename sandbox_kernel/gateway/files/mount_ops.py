"""The `mount` operation, which saves, removes and lists the extra mounts of a folder's sandboxes."""

import asyncio
import os

from ... import planning
from ...api import messages as m
from ...api.files import MOUNT, ChangeMounts, Mounts
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.symlinks import resolve
from ...policy.folders import within
from ...policy.host_resources import MAX_MOUNTS, read_mount
from ...policy.values import argument
from ...store import saved_policy
from ...text import printable
from ..call import Call, pair


async def change(call: Call, request: ChangeMounts) -> Mounts:
    return await asyncio.to_thread(_change, call, request)


def _change(call: Call, request: ChangeMounts) -> Mounts:
    store = call.gateway.store
    folder = resolve(request.folder, call.gateway.write_history)
    if not os.path.isdir(folder):
        raise SandboxError("bad_request", printable(f"{folder} is not a folder."), "Name the notebook's folder.")
    if request.source and request.remove:
        if not saved_policy.forget_mounts(store, folder, (request.source, os.path.realpath(request.source))):
            hint = "`jupyter sandbox mount` lists them. Those in sandbox.toml are removed there."
            raise SandboxError("not_found", printable(f"{folder} has no mount of {request.source}."), hint)
    elif request.source:
        _add(call, folder, request)
    mounts = saved_policy.saved_mounts(store, [folder])
    return Mounts(folder, [m.MountInfo(mount.source, mount.target or mount.source, mount.mode) for mount in mounts])


def _add(call: Call, folder: str, request: ChangeMounts) -> None:
    gateway = call.gateway
    others = saved_policy.saved_mounts(gateway.store, [folder])
    if len(others) >= MAX_MOUNTS:
        raise SandboxError("too_large", f"A folder may have {MAX_MOUNTS} mounts.", "Remove some with --remove.")
    entry = {"source": request.source, "mode": request.mode}
    if request.target:
        entry["target"] = request.target
    mount = argument("mount", read_mount, entry)
    mount = planning.check_saved_mount(
        mount, folder, others, request.caller, gateway.runtime_paths, gateway.write_history
    )
    if within(mount.source, folder) and (waiting := reviews.first_change_within(gateway.runtime_paths, mount.source)):
        raise SandboxError(
            "bad_mount",
            printable(f"Sharing {mount.source} would hide changes that wait for review, such as {waiting}."),
            "Apply or discard them first, in the panel or with `jupyter sandbox diff`.",
        )
    saved_policy.save_mount(gateway.store, folder, mount)


HANDLERS = [pair(MOUNT, change)]
