"""The policy that outlasts a sandbox: a folder's mounts, grants and choices about keys, and a kernel's restrictions."""

import functools
import json
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..policy.credential_files import CredentialKind
from ..policy.host_resources import MountSpec
from ..policy.rules import RuleEntry, RuleOverrides, parse_entry
from ..policy.secrets import SecretScope, read_scope
from .database import Database
from .store import Store

_RESTRICTIONS_KEPT_DAYS = 30

_KEY_MIGRATIONS = (
    (
        """CREATE TABLE choices (
            folder BLOB NOT NULL, profile TEXT NOT NULL, name TEXT NOT NULL, scope TEXT,
            PRIMARY KEY (folder, profile, name))""",
        "CREATE TABLE files (folder BLOB NOT NULL, path BLOB NOT NULL, kind TEXT NOT NULL, PRIMARY KEY (folder, path))",
    ),
)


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


@dataclass(frozen=True)
class CredentialChoice:
    """What the user has decided about one key."""

    scope: SecretScope | None
    """The hosts that the key is bound to. None means that the guest sees its real value."""


class KeyRecords(Database):
    """The user's choices about each folder's keys, and the credential files that were found there.

    They are in the file keys.sqlite. No secret value is ever stored there.
    """

    def __init__(self, state: Path) -> None:
        super().__init__(state / "keys.sqlite", _KEY_MIGRATIONS)

    def choices(self, folder: str, profile: str) -> dict[str, CredentialChoice]:
        """Return the user's choices, by the names of the keys."""
        statement = "SELECT name, scope FROM choices WHERE folder = ? AND profile = ?"
        rows = self.query(statement, os.fsencode(folder), profile)
        return {name: CredentialChoice(read_scope(json.loads(scope)) if scope else None) for name, scope in rows}

    def choose(self, folder: str, profile: str, name: str, scope: Mapping[str, object] | None) -> None:
        """Bind a key to a scope, written as in the settings. With None, reveal it."""
        row = os.fsencode(folder), profile, name, json.dumps(scope) if scope else None
        with self.transaction() as database:
            database.execute("INSERT OR REPLACE INTO choices VALUES (?,?,?,?)", row)

    def forget(self, folder: str, profile: str, name: str) -> bool:
        """Forget the choice about a key. Return False if there was none."""
        statement = "DELETE FROM choices WHERE folder = ? AND profile = ? AND name = ?"
        with self.transaction() as database:
            return database.execute(statement, (os.fsencode(folder), profile, name)).rowcount > 0

    def files(self, folder: str) -> dict[str, CredentialKind]:
        """Return the credential files that were found in a folder before, by their paths in it.

        They are remembered because a guest can hide a file from a search, for example by making its folder look like a
        Python environment.
        """
        rows = self.query("SELECT path, kind FROM files WHERE folder = ?", os.fsencode(folder))
        return {os.fsdecode(path): CredentialKind(kind) for path, kind in rows}

    def update_files(self, folder: str, added: Mapping[str, CredentialKind], gone: Iterable[str]) -> None:
        key = os.fsencode(folder)
        with self.transaction() as database:
            rows = [(key, os.fsencode(path), kind.value) for path, kind in added.items()]
            database.executemany("INSERT OR REPLACE INTO files VALUES (?,?,?)", rows)
            removed = [(key, os.fsencode(path)) for path in gone]
            database.executemany("DELETE FROM files WHERE folder = ? AND path = ?", removed)


@functools.lru_cache(8)
def key_records(state: Path) -> KeyRecords:
    """Return the records of a state folder, over one connection for the whole process."""
    return KeyRecords(state)
