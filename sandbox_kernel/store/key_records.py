"""The records about each folder's credentials, in keys.sqlite. No secret value is ever stored there."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..policy.credential_files import CredentialKind
from ..policy.secrets import SecretScope, read_scope
from .database import Database

_MIGRATIONS = (
    (
        """CREATE TABLE choices (
            folder BLOB NOT NULL, profile TEXT NOT NULL, name TEXT NOT NULL, scope TEXT,
            PRIMARY KEY (folder, profile, name))""",
        "CREATE TABLE files (folder BLOB NOT NULL, path BLOB NOT NULL, kind TEXT NOT NULL, PRIMARY KEY (folder, path))",
    ),
)


@dataclass(frozen=True)
class CredentialChoice:
    """What the user has decided about one key."""

    scope: SecretScope | None
    """The hosts that the key is bound to. None means that the guest sees its real value."""


class KeyRecords(Database):
    """The user's choices about each folder's keys, and the credential files that were found there."""

    def __init__(self, state: Path) -> None:
        super().__init__(state / "keys.sqlite", _MIGRATIONS)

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
