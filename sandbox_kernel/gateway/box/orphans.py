"""Removing what dead gateways have left behind. Nothing that belongs to a live gateway is touched."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from pathlib import Path

from ...api.paths import RuntimePaths, is_listening, is_locked
from ...engines import EngineRegistry
from ...errors import SandboxError
from ...hostfs import transaction
from ...hostfs.folders import remove_tree
from ...store.database import reserve_space
from ...store.history import History
from ...store.repair import back_up_all
from ...store.snapshots.store import SnapshotStore
from ...store.store import Store
from ...store.write_history import GuestWriteHistory

log = logging.getLogger(__name__)

_LOG_SECONDS = 7 * 86400
_RETRY_SECONDS = 3
_RETRIES_PER_SWEEP = 20


async def sweep(paths: RuntimePaths, engines: EngineRegistry) -> None:
    """Remove everything that dead gateways have left. The janitor runs this once its gateway has gone."""
    if paths.runtime.is_dir():
        await sweep_sockets(paths)
        await sweep_sandboxes(paths, Store(paths), engines)


async def sweep_sockets(paths: RuntimePaths) -> None:
    """Remove dead gateways' sockets and locks, and their logs once those are old.

    This is quick. A gateway does it before serving, since a kernel may want its old socket names back.
    """
    async with paths.locked():
        for path in paths.gateway_sockets():
            if not is_listening(path):
                path.unlink(missing_ok=True)
        for symlink in paths.runtime.glob("k-*"):
            with contextlib.suppress(FileNotFoundError):
                if not paths.is_alive(_gateway_of(symlink.readlink().parent)):
                    symlink.unlink()
        for lock in paths.gateway_locks():
            with contextlib.suppress(OSError):
                if not is_locked(lock):
                    lock.unlink()
        # Each version of the code has a log of its own, so these would pile up.
        live = {path.stem for path in paths.gateway_sockets()}
        for file in paths.runtime.glob("*.log*"):
            with contextlib.suppress(OSError):
                if file.name.partition(".")[0] not in live and time.time() - file.stat().st_mtime > _LOG_SECONDS:
                    file.unlink()


async def sweep_sandboxes(paths: RuntimePaths, store: Store, engines: EngineRegistry) -> None:
    """Remove dead gateways' boxes, files and records, and recover the restores that they left unfinished."""
    async with paths.locked():
        dead = [folder for folder in paths.runtime.glob("g-*") if not paths.is_alive(_gateway_of(folder))]
    for folder in dead:
        # The gateway's janitor and its successor both come here, and each removes what the other reads.
        async with paths.locked("sweep-lock"):
            if folder.exists():
                log.debug("Removing the boxes of the dead gateway %s", _gateway_of(folder))
                if await asyncio.to_thread(engines.sweep, _gateway_of(folder), folder):
                    await asyncio.to_thread(remove_tree, folder)
    # A store that cannot be used is reported to whoever next asks for a sandbox.
    snapshot_store = SnapshotStore(paths.state)
    with contextlib.suppress(SandboxError):
        volumes_at = functools.partial(snapshot_store.catalog.volumes, "place = ?")
        await asyncio.to_thread(transaction.recover, paths.state, GuestWriteHistory(store), volumes_at)
    with contextlib.suppress(SandboxError):
        for sandbox, gateway in (await asyncio.to_thread(store.sandboxes_here)).items():
            if not paths.is_alive(gateway):
                await asyncio.to_thread(_forget_orphan, paths, store, snapshot_store, sandbox)
        await asyncio.to_thread(_sweep_other_sites, paths, store, snapshot_store)
        await asyncio.to_thread(snapshot_store.collect_garbage)


async def maintain_stores(paths: RuntimePaths, store: Store, snapshot_store: SnapshotStore) -> None:
    """Back the databases up. Then, until cancelled, finish the removals that could not be done at once."""
    await asyncio.to_thread(reserve_space, paths.state)
    await asyncio.to_thread(back_up_all, paths)
    for attempt in itertools.count(1):
        await asyncio.sleep(_RETRY_SECONDS)
        if attempt % _RETRIES_PER_SWEEP == 0:
            with contextlib.suppress(SandboxError, OSError):
                await asyncio.to_thread(_sweep_other_sites, paths, store, snapshot_store)
        for sandbox in list(store.unremoved):
            with contextlib.suppress(SandboxError):
                await asyncio.to_thread(delete_sandbox_state, paths, store, snapshot_store, sandbox)


def _sweep_other_sites(paths: RuntimePaths, store: Store, snapshot_store: SnapshotStore) -> None:
    """Forget the sandboxes of dead gateways that used this state folder from another machine or runtime folder."""
    for lock in paths.abandoned_locks():
        for sandbox in store.sandboxes_of(lock.name.partition("-")[2]):
            _forget_orphan(paths, store, snapshot_store, sandbox)
        lock.unlink(missing_ok=True)


def _forget_orphan(paths: RuntimePaths, store: Store, snapshot_store: SnapshotStore, sandbox: str) -> None:
    """Forget a sandbox whose gateway has died."""
    with contextlib.suppress(SandboxError):  # its name must be freed even so
        History(paths).close_orphan(sandbox)
    delete_sandbox_state(paths, store, snapshot_store, sandbox)


def _gateway_of(folder: Path) -> str:
    return folder.name.removeprefix("g-")


def own_folder(paths: RuntimePaths, sandbox: str) -> Path:
    """Return the folder for a sandbox's private layers, and for a workspace that ends with the sandbox."""
    return paths.state / "layers" / sandbox


def delete_sandbox_state(paths: RuntimePaths, store: Store, snapshot_store: SnapshotStore, sandbox: str) -> None:
    """Remove an ended sandbox's files and records. Blocks.

    If this raises SandboxError, `maintain_stores` tries again later.
    """
    remove_tree(own_folder(paths, sandbox))
    try:
        snapshot_store.release(sandbox)
        store.remove_sandbox(sandbox)  # last, since a sweep finds a dead gateway's sandboxes by this record
    except SandboxError:
        store.unremoved.add(sandbox)
        raise
    store.unremoved.discard(sandbox)
