"""Removing what dead gateways left, and nothing of a live one's."""

import asyncio
import contextlib
import functools
from pathlib import Path

from .. import engines
from ..api.places import Places, is_alive, is_listening
from ..errors import SandboxError
from ..hostfs import transaction
from ..hostfs.history import History
from ..hostfs.marks import Marks
from ..hostfs.removal import remove_tree
from ..hostfs.snapshots import Depot
from ..hostfs.store import Store


async def sweep(places: Places) -> None:
    """What the janitor runs once its gateway has gone."""
    if places.runtime.is_dir():
        await sweep_sockets(places)
        await sweep_sandboxes(places, Store(places))


async def sweep_sockets(places: Places) -> None:
    """The quick part. A gateway finishes it before serving, since a kernel may want its old socket names back."""
    async with places.locked():
        for path in places.gateway_sockets():
            if not is_listening(path):
                path.unlink(missing_ok=True)
        for alias in places.runtime.glob("k-*"):
            with contextlib.suppress(FileNotFoundError):
                if not is_alive(alias.readlink().parent):
                    alias.unlink()


async def sweep_sandboxes(places: Places, store: Store) -> None:
    async with places.locked():
        dead = [folder for folder in places.runtime.glob("g-*") if not is_alive(folder)]
    for folder in dead:
        if await asyncio.to_thread(engines.sweep, folder.name.removeprefix("g-"), folder):
            await asyncio.to_thread(remove_tree, folder)
    # A store that cannot be used is reported to whoever next asks for a sandbox.
    depot = Depot(places.state)
    with contextlib.suppress(SandboxError):
        at_place = functools.partial(depot.catalog.volumes, "place = ?")
        await asyncio.to_thread(transaction.recover, places.state, Marks(store), at_place)
    with contextlib.suppress(SandboxError):
        for sandbox, gateway in (await asyncio.to_thread(store.sandboxes_here)).items():
            if not is_alive(places.runtime / f"g-{gateway}"):
                with contextlib.suppress(SandboxError):  # its name must be freed even so
                    await asyncio.to_thread(History(places).close_orphan, sandbox)
                await asyncio.to_thread(forget, places, store, depot, sandbox)
        await asyncio.to_thread(depot.tidy)


def own_folder(places: Places, sandbox: str) -> Path:
    """For its layers, and a workspace that ends with it."""
    return places.state / "layers" / sandbox


def forget(places: Places, store: Store, depot: Depot, sandbox: str) -> None:
    """Blocks."""
    remove_tree(own_folder(places, sandbox))
    had_uses = depot.catalog.release(sandbox)
    store.remove_sandbox(sandbox)
    if had_uses:
        depot.tidy()
