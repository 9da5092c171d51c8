"""The operations that bring the host's files to a guest, or back: upload, download, `sync` and `mount`."""

import asyncio
import os
import posixpath

from ... import planning
from ...api import files as f
from ...api.messages import Addressed, MountInfo
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.symlinks import resolve
from ...hostfs.transaction import Backup
from ...policy.folders import within
from ...policy.host_resources import MAX_MOUNTS, read_mount
from ...policy.values import argument
from ...store import saved_policy
from ...text import printable
from ..box.guest_files import GuestFiles, escape_path, printable_path, unescape_path
from ..call import Call, pair
from .host_access import AllowedPaths, mount_holding
from .mirror import FolderMirror, FolderMirrors
from .ops import guest_files, guest_path
from .transfer import Download, TransferProgress, upload

MAX_MIRRORS = 16


async def upload_files(call: Call, request: f.Upload) -> f.Transfer:
    progress = TransferProgress(call.emit)
    async with guest_files(call) as files:
        allowed = await _allowed_paths(call, files, request.source)
        allowed.require_readable()
        target = escape_path(await upload(files, allowed, _target(request), progress))
    call.record("file-written", path=target, size=progress.size, files=progress.files)
    await progress.finish()
    return progress.describe(escape_path(allowed.top), target)


async def download_files(call: Call, request: f.Download) -> f.Transfer:
    progress = TransferProgress(call.emit)
    backup = Backup(call.gateway.runtime_paths.state / "replaced")
    async with guest_files(call) as files:
        allowed = await _allowed_paths(call, files, request.target)
        download = Download(files, guest_path(request.source), allowed, backup if request.overwrite else None, progress)
        await download.run(is_a_folder=request.target.endswith("/"))
    call.record("file-read", path=request.source, size=progress.size, files=progress.files)
    await progress.finish()
    transfer = progress.describe(request.source, escape_path(download.target))
    if await asyncio.to_thread(backup.folder.exists):
        transfer.saved = escape_path(str(backup.folder))
    return transfer


async def start_sync(call: Call, request: f.StartSync) -> f.SyncStatus:
    mirrors = _mirrors(call)
    progress = TransferProgress(call.emit)
    async with guest_files(call) as files:
        allowed = await _allowed_paths(call, files, request.source)
        target = posixpath.normpath(files.absolute(_target(request)))
        allowed.require_readable()
        await _require_apart(files, allowed.top, target)
        if target in mirrors:
            raise SandboxError(
                "name_taken", f"{printable_path(target)} follows a folder already.", "Stop that sync first."
            )
        if len(mirrors) >= MAX_MIRRORS:
            raise SandboxError(
                "too_large", f"A sandbox may have {MAX_MIRRORS} syncs.", "Sync the folder that holds them."
            )
        mirror = FolderMirror(call.sandbox, allowed, target, call.principal.label)
        mirrors[target] = mirror
        try:
            await mirror.start(progress)
        except BaseException:
            await _stop(call, mirror)
            raise
    await progress.finish()
    return mirror.describe()


async def stop_sync(call: Call, request: f.StopSync) -> f.Syncs:
    chosen = _visible_mirrors(call)
    plan = call.sandbox.plan
    if request.target and plan:
        target = posixpath.normpath(posixpath.join(plan.workspace.cwd, guest_path(request.target)))
        chosen = [mirror for mirror in chosen if mirror.target == target]
        if not chosen:
            raise SandboxError(
                "no_such_sync", f"{printable_path(target)} follows no folder.", "`sync list` shows those that do."
            )
    await asyncio.gather(*(_stop(call, mirror) for mirror in chosen))
    return f.Syncs([mirror.describe() for mirror in chosen])


async def list_syncs(call: Call, request: Addressed) -> f.Syncs:
    return f.Syncs([mirror.describe() for mirror in _visible_mirrors(call)])


def _mirrors(call: Call) -> dict[str, FolderMirror]:
    return call.sandbox.feature(FolderMirrors).by_target


def _visible_mirrors(call: Call) -> list[FolderMirror]:
    """Return the mirrors that the caller may see and stop. An MCP client gets only those that it started."""
    return [mirror for mirror in _mirrors(call).values() if call.principal.agent in (None, mirror.by)]


async def _stop(call: Call, mirror: FolderMirror) -> None:
    if _mirrors(call).get(mirror.target) is mirror:
        del _mirrors(call)[mirror.target]
    await mirror.stop()


async def _allowed_paths(call: Call, files: GuestFiles, path: str) -> AllowedPaths:
    top = await asyncio.to_thread(call.host_path, unescape_path(path))
    grant = call.client.grant
    roots = grant.roots if grant else ()
    return await asyncio.to_thread(AllowedPaths, top, roots, files.plan, call.gateway.write_history)


def _target(request: f.Upload | f.StartSync) -> str:
    return guest_path(request.target) if request.target else unescape_path(os.path.basename(request.source.rstrip("/")))


async def _require_apart(files: GuestFiles, source: str, target: str) -> None:
    """Refuse a target that is mounted from inside the source, which would be copied into itself for ever."""
    missing = ""
    while not (existing := await files.find(target)) and target.strip("/"):
        target, name = posixpath.split(target)
        missing = f"/{name}{missing}"
    real_target = (existing.path.rstrip("/") if existing else "") + missing
    mount = mount_holding(real_target, files.plan.mounts)
    if mount and mount.writable and within(mount.source + real_target.removeprefix(mount.target), source):
        raise SandboxError(
            "bad_request",
            printable(
                f"{escape_path(real_target)} is shared with the host, where it lies within {escape_path(source)}."
            ),
            "The sandbox sees its workspace as it changes, with no sync. For a copy, choose a target such as ~/copy.",
        )


async def change_mounts(call: Call, request: f.ChangeMounts) -> f.Mounts:
    """Save, remove or list the extra mounts of a folder's sandboxes."""
    return await asyncio.to_thread(_change_mounts, call, request)


def _change_mounts(call: Call, request: f.ChangeMounts) -> f.Mounts:
    store = call.gateway.store
    folder = resolve(request.folder, call.gateway.write_history)
    if not os.path.isdir(folder):
        raise SandboxError("bad_request", printable(f"{folder} is not a folder."), "Name the notebook's folder.")
    if request.source and request.remove:
        if not saved_policy.forget_mounts(store, folder, (request.source, os.path.realpath(request.source))):
            hint = "`jupyter sandbox mount` lists them. Those in sandbox.toml are removed there."
            raise SandboxError("not_found", printable(f"{folder} has no mount of {request.source}."), hint)
    elif request.source:
        _add_mount(call, folder, request)
    mounts = saved_policy.saved_mounts(store, [folder])
    return f.Mounts(folder, [MountInfo(mount.source, mount.target or mount.source, mount.mode) for mount in mounts])


def _add_mount(call: Call, folder: str, request: f.ChangeMounts) -> None:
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


HANDLERS = [
    pair(f.UPLOAD, upload_files),
    pair(f.DOWNLOAD, download_files),
    pair(f.SYNC_START, start_sync),
    pair(f.SYNC_STOP, stop_sync),
    pair(f.SYNC_LIST, list_syncs),
    pair(f.MOUNT, change_mounts),
]
