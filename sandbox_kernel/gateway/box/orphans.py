"""Removing what dead gateways left, and nothing of a live one's."""

import asyncio
import contextlib
import functools
import itertools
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

_RETRY_SECONDS = 3
_TURNS_PER_SWEEP = 20


async def sweep(places: RuntimePaths, engines: EngineRegistry) -> None:
    """What the janitor runs once its gateway has gone."""
    if places.runtime.is_dir():
        await sweep_sockets(places)
        await sweep_sandboxes(places, Store(places), engines)


async def sweep_sockets(places: RuntimePaths) -> None:
    """The quick part. A gateway finishes it before serving, since a kernel may want its old socket names back."""
    async with places.locked():
        for path in places.gateway_sockets():
            if not is_listening(path):
                path.unlink(missing_ok=True)
        for alias in places.runtime.glob("k-*"):
            with contextlib.suppress(FileNotFoundError):
                if not places.is_alive(_gateway_of(alias.readlink().parent)):
                    alias.unlink()
        for lock in places.gateway_locks():
            with contextlib.suppress(OSError):
                if not is_locked(lock):
                    lock.unlink()


async def sweep_sandboxes(places: RuntimePaths, store: Store, engines: EngineRegistry) -> None:
    async with places.locked():
        dead = [folder for folder in places.runtime.glob("g-*") if not places.is_alive(_gateway_of(folder))]
    for folder in dead:
        if await asyncio.to_thread(engines.sweep, _gateway_of(folder), folder):
            await asyncio.to_thread(remove_tree, folder)
    # A store that cannot be used is reported to whoever next asks for a sandbox.
    snapshot_store = SnapshotStore(places.state)
    with contextlib.suppress(SandboxError):
        at_place = functools.partial(snapshot_store.catalog.volumes, "place = ?")
        await asyncio.to_thread(transaction.recover, places.state, GuestWriteHistory(store), at_place)
    with contextlib.suppress(SandboxError):
        for sandbox, gateway in (await asyncio.to_thread(store.sandboxes_here)).items():
            if not places.is_alive(gateway):
                await asyncio.to_thread(_forget_orphan, places, store, snapshot_store, sandbox)
        await asyncio.to_thread(_sweep_other_sites, places, store, snapshot_store)
        await asyncio.to_thread(snapshot_store.collect_garbage)


async def maintain_stores(places: RuntimePaths, store: Store, snapshot_store: SnapshotStore) -> None:
    """Back the databases up. Then, until cancelled, finish the removals that could not be done at once."""
    await asyncio.to_thread(reserve_space, places.state)
    await asyncio.to_thread(back_up_all, places)
    for turn in itertools.count(1):
        await asyncio.sleep(_RETRY_SECONDS)
        if turn % _TURNS_PER_SWEEP == 0:
            with contextlib.suppress(SandboxError, OSError):
                await asyncio.to_thread(_sweep_other_sites, places, store, snapshot_store)
        for sandbox in list(store.unremoved):
            with contextlib.suppress(SandboxError):
                await asyncio.to_thread(delete_sandbox_state, places, store, snapshot_store, sandbox)


def _sweep_other_sites(places: RuntimePaths, store: Store, snapshot_store: SnapshotStore) -> None:
    for lock in places.abandoned_locks():
        for sandbox in store.sandboxes_of(lock.name.partition("-")[2]):
            _forget_orphan(places, store, snapshot_store, sandbox)
        lock.unlink(missing_ok=True)


def _forget_orphan(places: RuntimePaths, store: Store, snapshot_store: SnapshotStore, sandbox: str) -> None:
    """Forget a sandbox whose gateway has died."""
    with contextlib.suppress(SandboxError):  # its name must be freed even so
        History(places).close_orphan(sandbox)
    delete_sandbox_state(places, store, snapshot_store, sandbox)


def _gateway_of(folder: Path) -> str:
    return folder.name.removeprefix("g-")


def own_folder(places: RuntimePaths, sandbox: str) -> Path:
    """For its layers, and a workspace that ends with it."""
    return places.state / "layers" / sandbox


def delete_sandbox_state(places: RuntimePaths, store: Store, snapshot_store: SnapshotStore, sandbox: str) -> None:
    """Remove an ended sandbox's files and records. Blocks.

    If this raises SandboxError, `maintain_stores` tries again later.
    """
    remove_tree(own_folder(places, sandbox))
    try:
        snapshot_store.release(sandbox)
        store.remove_sandbox(sandbox)  # last, since a sweep finds a dead gateway's sandboxes by this record
    except SandboxError:
        store.unremoved.add(sandbox)
        raise
    store.unremoved.discard(sandbox)
