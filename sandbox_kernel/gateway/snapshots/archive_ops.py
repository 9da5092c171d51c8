"""The operations that export a snapshot to a file, and import one."""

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
from ...hostfs.safe_dir import SafeDir, translate_os_errors
from ...policy import values
from ...policy.values import argument
from ...store.snapshots import archive
from ...store.snapshots.blobs import BatchCancelled, BlobBatch
from ...store.snapshots.catalog import SnapshotRecord, find_snapshot
from ...text import printable, wellformed
from ..box import storage_limits
from ..call import Call, pair
from . import ops, save, volume_ops

T = TypeVar("T")

_REPORT_INTERVAL = 0.2


async def export(call: Call, request: s.ExportSnapshot) -> s.ExportResult:
    blobs = call.gateway.snapshot_store.blobs
    cancelled = threading.Event()
    progress = _progress_reporter(call, cancelled)

    def work() -> s.ExportResult:
        path = call.host_path(request.path)
        folder, name = os.path.split(path)
        with translate_os_errors(), blobs.shared_lock(), _open_or_explain(SafeDir, folder) as directory:
            record = find_snapshot(ops.visible(call), request.name, None)
            existing = directory.stat(name or ".")
            if existing and not (request.overwrite and existing.is_file):
                hint = "Pass `overwrite`, or name another." if existing.is_file else "Name a file."
                raise SandboxError("file_exists", printable(f"{path} is there already."), hint)
            with directory.atomic_file(name, 0o600, time.time_ns()) as file:
                archive.write(blobs, record, file.write, progress)
                return s.ExportResult(wellformed(path), file.commit(existing).size)

    return await to_thread_cancellable(cancelled.set, work)


async def import_(call: Call, request: s.ImportSnapshot) -> s.Snapshot:
    snapshot_store = call.gateway.snapshot_store
    owner = call.principal.owner
    name = request.name and argument("snapshot's name", values.name, request.name)
    path = await asyncio.to_thread(call.host_path, request.path)
    folder = await asyncio.to_thread(call.host_path, request.folder) if request.folder else ""
    if folder and not os.path.isdir(folder):
        raise SandboxError("not_a_folder", printable(f"{folder} is not a folder."), "Name a workspace.")
    await to_thread_uncancellable(storage_limits.check_count, snapshot_store, owner, None)

    def check_name(stored_name: str) -> None:
        snapshot_store.catalog.check_name(owner, folder, name or stored_name)

    def work(batch: BlobBatch, progress: archive.OnProgress) -> SnapshotRecord:
        with (
            _open_or_explain(SafeDir, os.path.dirname(path)) as directory,
            _open_or_explain(directory.open, os.path.basename(path), path) as file,
        ):
            stored_name, about = archive.ArchiveReader(file, path, progress).take(batch, check_name)
        return snapshot_store.publish(batch, name or stored_name, (owner, folder, None), about)

    async with save.open_batch(snapshot_store, await volume_ops.storage_allowance(call, request.caller)) as batch:
        progress = _progress_reporter(call, batch.cancelled)
        return ops.describe(await to_thread_cancellable(batch.cancelled.set, work, batch, progress), [])


def _open_or_explain(open_path: Callable[[str], T], path: str, shown: str | None = None) -> T:
    try:
        return open_path(path)
    except OSError as error:
        reasons = {errno.ENOENT: "no_such_file", errno.EACCES: "permission_denied", errno.ENOTDIR: "not_a_folder"}
        message = printable(f"{shown or path} cannot be used: {error.strerror}.")
        raise SandboxError(reasons.get(error.errno or 0, "not_a_file"), message, "Check the path.") from None


def _progress_reporter(call: Call, cancelled: threading.Event) -> archive.OnProgress:
    """Return a callback for a worker thread. It sends progress events, and raises once `cancelled` is set."""
    loop = asyncio.get_running_loop()
    due = time.monotonic() + _REPORT_INTERVAL

    async def emit(event: m.Event) -> None:
        with contextlib.suppress(OSError):
            await call.emit(event)

    def report(done: int, total: int) -> None:
        nonlocal due
        if cancelled.is_set():
            raise BatchCancelled
        if time.monotonic() > due:
            due = time.monotonic() + _REPORT_INTERVAL
            sending = asyncio.run_coroutine_threadsafe(emit(m.Event(done=done, total=total)), loop)
            while not concurrent.futures.wait([sending], _REPORT_INTERVAL).done:
                if cancelled.is_set():
                    sending.cancel()
                    raise BatchCancelled

    return report


HANDLERS = [pair(s.SNAPSHOT_EXPORT, export), pair(s.SNAPSHOT_IMPORT, import_)]
