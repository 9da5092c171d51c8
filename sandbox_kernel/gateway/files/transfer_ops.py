"""The operations that copy between the host and a guest."""

import asyncio
import os
import posixpath

from ...api import files as f
from ...api.messages import Addressed
from ...errors import SandboxError
from ...hostfs.transaction import Backup
from ...policy.folders import within
from ...text import printable
from ..box.guest_files import GuestFiles, escape_path, printable_path, unescape_path
from ..call import Call, pair
from .host_access import AllowedPaths
from .mirror import FolderMirror, FolderMirrors
from .ops import guest_files, guest_path
from .transfer import Download, TransferProgress, upload

MAX_MIRRORS = 16


async def upload_files(call: Call, request: f.Upload) -> f.Transfer:
    tally = TransferProgress(call.emit)
    async with guest_files(call) as files:
        bounds = await _bounds(call, files, request.source)
        bounds.require_readable()
        target = escape_path(await upload(files, bounds, _target(request), tally))
    call.record("file-written", path=target, size=tally.size, files=tally.files)
    await tally.finish()
    return tally.describe(escape_path(bounds.top), target)


async def download_files(call: Call, request: f.Download) -> f.Transfer:
    tally, saved = TransferProgress(call.emit), Backup(call.gateway.places.state / "replaced")
    async with guest_files(call) as files:
        bounds = await _bounds(call, files, request.target)
        download = Download(files, guest_path(request.source), bounds, saved if request.overwrite else None, tally)
        await download.run(is_a_folder=request.target.endswith("/"))
    call.record("file-read", path=request.source, size=tally.size, files=tally.files)
    await tally.finish()
    transfer = tally.describe(request.source, escape_path(download.target))
    transfer.saved = escape_path(str(saved.folder)) if await asyncio.to_thread(saved.folder.exists) else None
    return transfer


async def start_sync(call: Call, request: f.StartSync) -> f.SyncStatus:
    syncs, tally = call.sandbox.feature(FolderMirrors).by_target, TransferProgress(call.emit)
    async with guest_files(call) as files:
        bounds, target = (
            await _bounds(call, files, request.source),
            posixpath.normpath(files.absolute(_target(request))),
        )
        bounds.require_readable()
        await _require_apart(files, bounds.top, target)
        if target in syncs:
            raise SandboxError(
                "name_taken", f"{printable_path(target)} follows a folder already.", "Stop that sync first."
            )
        if len(syncs) >= MAX_MIRRORS:
            raise SandboxError(
                "too_large", f"A sandbox may have {MAX_MIRRORS} syncs.", "Sync the folder that holds them."
            )
        sync = syncs[target] = FolderMirror(call.sandbox, bounds, target, call.principal.label)
        try:
            await sync.start(tally)
        except BaseException:
            await _stop(call, sync)
            raise
    await tally.finish()
    return sync.describe()


async def stop_sync(call: Call, request: f.StopSync) -> f.Syncs:
    chosen, plan = _visible(call), call.sandbox.plan
    if request.target and plan:
        target = posixpath.normpath(posixpath.join(plan.workspace.cwd, guest_path(request.target)))
        if not (chosen := [sync for sync in chosen if sync.target == target]):
            raise SandboxError(
                "no_such_sync", f"{printable_path(target)} follows no folder.", "`sync list` shows those that do."
            )
    await asyncio.gather(*(_stop(call, sync) for sync in chosen))
    return f.Syncs([sync.describe() for sync in chosen])


async def list_syncs(call: Call, request: Addressed) -> f.Syncs:
    return f.Syncs([sync.describe() for sync in _visible(call)])


def _visible(call: Call) -> list[FolderMirror]:
    """An agent sees and stops only its own."""
    return [
        sync
        for sync in call.sandbox.feature(FolderMirrors).by_target.values()
        if call.principal.agent in (None, sync.by)
    ]


async def _stop(call: Call, sync: FolderMirror) -> None:
    if call.sandbox.feature(FolderMirrors).by_target.get(sync.target) is sync:
        del call.sandbox.feature(FolderMirrors).by_target[sync.target]
    await sync.stop()


async def _bounds(call: Call, files: GuestFiles, path: str) -> AllowedPaths:
    top, roots = (
        await asyncio.to_thread(call.host_path, unescape_path(path)),
        call.client.grant and call.client.grant.roots,
    )
    return await asyncio.to_thread(AllowedPaths, top, roots or (), files.plan, call.gateway.write_history)


def _target(request: f.Upload | f.StartSync) -> str:
    return guest_path(request.target) if request.target else unescape_path(os.path.basename(request.source.rstrip("/")))


async def _require_apart(files: GuestFiles, source: str, target: str) -> None:
    """A target that is mounted from inside the source would be copied into itself for ever."""
    missing = ""
    while not (there := await files.find(target)) and target.strip("/"):
        target, missing = posixpath.dirname(target), f"/{posixpath.basename(target)}{missing}"
    really = (there.path.rstrip("/") if there else "") + missing
    mounts = [mount for mount in files.plan.mounts if within(really, mount.target)]
    mount = max(mounts, key=lambda mount: len(mount.target), default=None)
    if mount and mount.writable and within(mount.source + really.removeprefix(mount.target), source):
        raise SandboxError(
            "bad_request",
            printable(f"{escape_path(really)} is shared with the host, where it lies within {escape_path(source)}."),
            "The sandbox sees its workspace as it changes, with no sync. For a copy, choose a target such as ~/copy.",
        )


HANDLERS = [
    pair(f.UPLOAD, upload_files),
    pair(f.DOWNLOAD, download_files),
    pair(f.SYNC_START, start_sync),
    pair(f.SYNC_STOP, stop_sync),
    pair(f.SYNC_LIST, list_syncs),
]
