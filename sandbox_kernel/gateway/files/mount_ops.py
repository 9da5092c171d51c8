"""Remembering what else a folder's sandboxes get."""

import asyncio
import os

from ... import planning
from ...api import messages as m
from ...api.files import MOUNT, ChangeMounts, Mounts
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.symlinks import resolve
from ...policy.folders import within
from ...policy.mounts import MAX_MOUNTS, read_mount
from ...store import saved_policy
from ...text import printable
from ..call import Call, argument, pair


async def change(call: Call, request: ChangeMounts) -> Mounts:
    return await asyncio.to_thread(_change, call, request)


def _change(call: Call, request: ChangeMounts) -> Mounts:
    store, write_history = call.gateway.store, call.gateway.write_history
    folder = resolve(request.folder, write_history)
    if not os.path.isdir(folder):
        raise SandboxError("bad_request", printable(f"{folder} is not a folder."), "Name the notebook's folder.")
    if request.source and request.remove:
        if not saved_policy.forget_mounts(store, folder, (request.source, os.path.realpath(request.source))):
            hint = "`jupyter sandbox mount` lists them. Those in sandbox.toml are removed there."
            raise SandboxError("not_found", printable(f"{folder} has no mount of {request.source}."), hint)
    elif request.source:
        entry = {"source": request.source, "mode": request.mode} | (
            {"target": request.target} if request.target else {}
        )
        others = saved_policy.saved_mounts(store, [folder])
        if len(others) >= MAX_MOUNTS:
            raise SandboxError("too_large", f"A folder may have {MAX_MOUNTS} mounts.", "Remove some with --remove.")
        share = argument("mount", read_mount, entry)
        share = planning.check_saved_mount(share, folder, others, request.caller, call.gateway.places, write_history)
        if within(share.source, folder) and (waiting := reviews.first_change_within(call.gateway.places, share.source)):
            raise SandboxError(
                "bad_mount",
                printable(f"Sharing {share.source} would hide changes that wait for review, such as {waiting}."),
                "Apply or discard them first, in the panel or with `jupyter sandbox diff`.",
            )
        saved_policy.save_mount(store, folder, share)
    shares = saved_policy.saved_mounts(store, [folder])
    return Mounts(folder, [m.MountInfo(share.source, share.target or share.source, share.mode) for share in shares])


HANDLERS = [pair(MOUNT, change)]
