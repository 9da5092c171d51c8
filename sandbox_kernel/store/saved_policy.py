"""Changes to the network's rules that outlast a sandbox."""

import json
import os
import time
from collections.abc import Iterable

from ..policy.mounts import MountSpec
from ..policy.rules import RuleEntry, RuleOverrides, parse_entry
from .store import Store


def saved_mounts(store: Store, folders: Iterable[str]) -> list[MountSpec]:
    return [
        MountSpec(os.fsdecode(source), os.fsdecode(target), mode)
        for folder in dict.fromkeys(folders)
        for source, target, mode in store.query(
            "SELECT source, target, mode FROM mounts WHERE folder = ? ORDER BY target", os.fsencode(folder)
        )
    ]


def save_mount(store: Store, folder: str, share: MountSpec) -> None:
    row = *map(os.fsencode, (folder, share.source, share.target or share.source)), share.mode
    with store.transaction() as database:
        database.execute("INSERT OR REPLACE INTO mounts VALUES (?,?,?,?)", row)


def forget_mounts(store: Store, folder: str, paths: Iterable[str]) -> bool:
    """By source or by target. False if there was none."""
    rows = [(os.fsencode(folder), os.fsencode(path)) for path in paths]
    with store.transaction() as database:
        return database.executemany("DELETE FROM mounts WHERE folder = ? AND ? IN (source, target)", rows).rowcount > 0


_KEPT_DAYS = 30


def grants(store: Store, folder: str, profile: str) -> tuple[RuleEntry, ...]:
    statement = "SELECT rule FROM grants WHERE folder = ? AND profile = ? ORDER BY rule"
    return tuple(parse_entry(rule) for (rule,) in store.query(statement, os.fsencode(folder), profile))


def all_grants(store: Store, folder: str) -> list[tuple[str, str]]:
    """Each profile and rule."""
    return store.query("SELECT profile, rule FROM grants WHERE folder = ? ORDER BY 1, 2", os.fsencode(folder))


def change_grants(store: Store, folder: str, profile: str, entries: Iterable[RuleEntry], keep: bool) -> None:
    adding = "INSERT OR IGNORE INTO grants VALUES (?,?,?)"
    removing = "DELETE FROM grants WHERE folder = ? AND profile = ? AND rule = ?"
    with store.transaction() as database:
        database.executemany(adding if keep else removing, [(os.fsencode(folder), profile, str(e)) for e in entries])


def restrictions(store: Store, kernel: str) -> RuleOverrides:
    """What an earlier sandbox of this kernel gave up. Its guest must gain nothing by making that sandbox end."""
    for locked, revoked in store.query("SELECT locked, revoked FROM restrictions WHERE kernel = ?", kernel):
        return RuleOverrides(revoked=tuple(map(parse_entry, json.loads(revoked))), locked=bool(locked))
    return RuleOverrides()


def save_restrictions(store: Store, kernel: str, amendments: RuleOverrides) -> None:
    row = kernel, amendments.locked, json.dumps(list(map(str, amendments.revoked))), time.time()
    with store.transaction() as database:
        database.execute("DELETE FROM restrictions WHERE changed < ?", (time.time() - _KEPT_DAYS * 86400,))
        database.execute("INSERT OR REPLACE INTO restrictions VALUES (?,?,?,?)", row)
