"""Exporting a snapshot as a file, and importing one."""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...aio import to_thread_cancellable, to_thread_uncancellable
from ...api import messages as m
from ...api import snapshots as s
from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...hostfs.safe_dir import SafeDir
from ...policy import values
from ...store.snapshots import archive
from ...store.snapshots.blobs import BatchCancelled, BlobBatch
from ...store.snapshots.catalog import SnapshotRecord, find_snapshot
from ...text import printable, wellformed
from ..box import storage_limits
from ..call import Call, argument, pair
from . import ops, save, volume_ops

T = TypeVar("T")

_INTERVAL = 0.2


async def export(call: Call, request: s.ExportSnapshot) -> s.ExportResult:
    blobs, abandoned = call.gateway.snapshot_store.blobs, threading.Event()
    progress = _bar(call, abandoned)

    def work() -> s.ExportResult:
        folder, name = os.path.split(path := call.host_path(request.path))
        with translate_os_errors(), blobs.shared_lock(), _opened(SafeDir, folder) as tree:
            record, there = find_snapshot(ops.visible(call), request.name, None), tree.stat(name or ".")
            if there and not (request.overwrite and there.is_file):
                hint = "Pass `overwrite`, or name another." if there.is_file else "Name a file."
                raise SandboxError("file_exists", printable(f"{path} is there already."), hint)
            draft = tree.atomic_file(name, 0o600, time.time_ns())
            try:
                archive.write(blobs, record, draft.write, progress)
                return s.ExportResult(wellformed(path), draft.commit(there).size)
            finally:
                draft.close()

    return await to_thread_cancellable(abandoned.set, work)


async def import_(call: Call, request: s.ImportSnapshot) -> s.Snapshot:
    snapshot_store, owner = call.gateway.snapshot_store, call.principal.owner
    name = request.name and argument("snapshot's name", values.name, request.name)
    path = await asyncio.to_thread(call.host_path, request.path)
    folder = await asyncio.to_thread(call.host_path, request.folder) if request.folder else ""
    if folder and not os.path.isdir(folder):
        raise SandboxError("not_a_folder", printable(f"{folder} is not a folder."), "Name a workspace.")
    await to_thread_uncancellable(storage_limits.check_count, snapshot_store, owner, None)

    def work(batch: BlobBatch, progress: archive.OnProgress) -> SnapshotRecord:
        with _opened(SafeDir, os.path.dirname(path)) as tree, _opened(tree.open, os.path.basename(path), path) as file:
            reader = archive.ArchiveReader(file, path, progress)
            own, about = reader.take(batch, lambda own: snapshot_store.catalog.check_name(owner, folder, name or own))
        return snapshot_store.publish(batch, name or own, (owner, folder, None), about)

    async with save.adding(snapshot_store, await volume_ops.room_for(call, request.caller)) as batch:
        return ops.describe(
            await to_thread_cancellable(batch.cancelled.set, work, batch, _bar(call, batch.cancelled)), []
        )


def _opened(how: Callable[[str], T], path: str, shown: str | None = None) -> T:
    try:
        return how(path)
    except OSError as error:
        reasons = {errno.ENOENT: "no_such_file", errno.EACCES: "permission_denied", errno.ENOTDIR: "not_a_folder"}
        message = printable(f"{shown or path} cannot be used: {error.strerror}.")
        raise SandboxError(reasons.get(error.errno or 0, "not_a_file"), message, "Check the path.") from None


def _bar(call: Call, abandoned: threading.Event) -> archive.OnProgress:
    """For another thread."""
    loop, due = asyncio.get_running_loop(), time.monotonic() + _INTERVAL

    async def emit(event: m.Event) -> None:
        with contextlib.suppress(OSError):
            await call.emit(event)

    def report(done: int, total: int) -> None:
        nonlocal due
        if abandoned.is_set():
            raise BatchCancelled
        if time.monotonic() > due:
            due = time.monotonic() + _INTERVAL
            sending = asyncio.run_coroutine_threadsafe(emit(m.Event(done=done, total=total)), loop)
            while not concurrent.futures.wait([sending], _INTERVAL).done:
                if abandoned.is_set():
                    sending.cancel()
                    raise BatchCancelled

    return report


HANDLERS = [pair(s.SNAPSHOT_EXPORT, export), pair(s.SNAPSHOT_IMPORT, import_)]
