"""The mounts that `jupyter sandbox mount` has remembered for folders."""

import os
from collections.abc import Iterable

from ..policy.mounts import Share
from .store import Store


def mounts_of(store: Store, folders: Iterable[str]) -> list[Share]:
    return [
        Share(os.fsdecode(source), os.fsdecode(target), mode)
        for folder in dict.fromkeys(folders)
        for source, target, mode in store.query(
            "SELECT source, target, mode FROM mounts WHERE folder = ? ORDER BY target", os.fsencode(folder)
        )
    ]


def remember(store: Store, folder: str, share: Share) -> None:
    row = *map(os.fsencode, (folder, share.source, share.target or share.source)), share.mode
    with store.changing() as database:
        database.execute("INSERT OR REPLACE INTO mounts VALUES (?,?,?,?)", row)


def forget(store: Store, folder: str, paths: Iterable[str]) -> bool:
    """By source or by target. False if there was none."""
    rows = [(os.fsencode(folder), os.fsencode(path)) for path in paths]
    with store.changing() as database:
        return database.executemany("DELETE FROM mounts WHERE folder = ? AND ? IN (source, target)", rows).rowcount > 0
