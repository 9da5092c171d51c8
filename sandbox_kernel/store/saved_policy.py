"""The changes to policy that outlast a sandbox: a folder's mounts and grants, and a kernel's restrictions."""

import json
import os
import time
from collections.abc import Iterable

from ..policy.host_resources import MountSpec
from ..policy.rules import RuleEntry, RuleOverrides, parse_entry
from .store import Store

_RESTRICTIONS_KEPT_DAYS = 30


def saved_mounts(store: Store, folders: Iterable[str]) -> list[MountSpec]:
    """Return the mounts that are saved for these folders."""
    return [
        MountSpec(os.fsdecode(source), os.fsdecode(target), mode)
        for folder in dict.fromkeys(folders)
        for source, target, mode in store.query(
            "SELECT source, target, mode FROM mounts WHERE folder = ? ORDER BY target", os.fsencode(folder)
        )
    ]


def save_mount(store: Store, folder: str, mount: MountSpec) -> None:
    """Save a mount for a folder's sandboxes. It replaces one with the same target."""
    row = *map(os.fsencode, (folder, mount.source, mount.target or mount.source)), mount.mode
    with store.transaction() as database:
        database.execute("INSERT OR REPLACE INTO mounts VALUES (?,?,?,?)", row)


def forget_mounts(store: Store, folder: str, paths: Iterable[str]) -> bool:
    """Forget the mounts that have one of `paths` as source or target. Return False if there was none."""
    rows = [(os.fsencode(folder), os.fsencode(path)) for path in paths]
    with store.transaction() as database:
        return database.executemany("DELETE FROM mounts WHERE folder = ? AND ? IN (source, target)", rows).rowcount > 0


def grants(store: Store, folder: str, profile: str) -> tuple[RuleEntry, ...]:
    """Return the network rules that the user has allowed for a folder and a profile."""
    statement = "SELECT rule FROM grants WHERE folder = ? AND profile = ? ORDER BY rule"
    return tuple(parse_entry(rule) for (rule,) in store.query(statement, os.fsencode(folder), profile))


def all_grants(store: Store, folder: str) -> list[tuple[str, str]]:
    """Return the profile and the rule of each of a folder's grants."""
    return store.query("SELECT profile, rule FROM grants WHERE folder = ? ORDER BY 1, 2", os.fsencode(folder))


def change_grants(store: Store, folder: str, profile: str, entries: Iterable[RuleEntry], keep: bool) -> None:
    """Save these grants, or without `keep`, forget them."""
    adding = "INSERT OR IGNORE INTO grants VALUES (?,?,?)"
    removing = "DELETE FROM grants WHERE folder = ? AND profile = ? AND rule = ?"
    with store.transaction() as database:
        database.executemany(adding if keep else removing, [(os.fsencode(folder), profile, str(e)) for e in entries])


def restrictions(store: Store, kernel: str) -> RuleOverrides:
    """Return the access that an earlier sandbox of this kernel gave up, so that a guest gains nothing by ending it."""
    for locked, revoked in store.query("SELECT locked, revoked FROM restrictions WHERE kernel = ?", kernel):
        return RuleOverrides(revoked=tuple(map(parse_entry, json.loads(revoked))), locked=bool(locked))
    return RuleOverrides()


def save_restrictions(store: Store, kernel: str, overrides: RuleOverrides) -> None:
    """Save a kernel's network lock and its revoked rules. Also delete the restrictions that have expired."""
    row = kernel, overrides.locked, json.dumps(list(map(str, overrides.revoked))), time.time()
    with store.transaction() as database:
        database.execute("DELETE FROM restrictions WHERE changed < ?", (time.time() - _RESTRICTIONS_KEPT_DAYS * 86400,))
        database.execute("INSERT OR REPLACE INTO restrictions VALUES (?,?,?,?)", row)
