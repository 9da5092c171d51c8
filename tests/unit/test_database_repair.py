"""Backups and repairs of the state folder's databases."""

import contextlib
import importlib
import os
import pkgutil
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox_kernel import store as stores
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.symlinks import GuestSymlinkError, resolve
from sandbox_kernel.policy.rules import Rule
from sandbox_kernel.store import repair, saved_policy
from sandbox_kernel.store.database import Database
from sandbox_kernel.store.history import NetLog
from sandbox_kernel.store.snapshots.store import SnapshotStore
from sandbox_kernel.store.store import Store, TrustedSymlinks
from sandbox_kernel.store.write_history import GuardStore, GuardWriteHistory, GuestWriteHistory
from tests.support.damage import DAMAGES, locked, zero_page_holding

FORMATS = Path(__file__).parents[1] / "formats"
TICK = 0.02
"""Files are stamped by a clock that lags a little."""


@pytest.fixture
def runtime_paths(tmp_path):
    (tmp_path / "state").mkdir()
    return RuntimePaths(tmp_path / "state", tmp_path / "runtime")


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def load_sample(path, name):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript((FORMATS / name).read_text())


def damage(path, how):
    time.sleep(TICK)
    DAMAGES[how](path)


def files_below(*folders):
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def test_doctor_knows_every_database(runtime_paths):
    for module in pkgutil.walk_packages(stores.__path__, f"{stores.__name__}."):
        importlib.import_module(module.name)
    assert {type(database) for database in repair.databases(runtime_paths)} == set(Database.__subclasses__())


def test_the_backup_follows_racing_writers_and_no_failed_change(runtime_paths):
    def write(number):
        store = Store(runtime_paths)
        for turn in range(15):
            store.add_sandbox(f"{number}-{turn}", f"{number}-{turn}", "me", "gateway")
            store.remove_sandbox(f"{number}-{turn - 2}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    store = Store(runtime_paths)
    with pytest.raises(ZeroDivisionError), store.transaction() as database:
        database.execute("DELETE FROM sandboxes")
        raise ZeroDivisionError
    store.remove_sandbox("0-14")
    assert len(store.sandboxes_here()) == 7
    assert dump(store.backup_path) == dump(store.path)


@pytest.mark.parametrize("how", ["garbage", "removed", "other pages zeroed"])
def test_a_damaged_backup_is_made_again(runtime_paths, how):
    store = Store(runtime_paths)
    store.add_sandbox("a", "a", "me", "gateway")
    damage(store.backup_path, how)
    store.add_sandbox("b", "b", "me", "gateway")
    repair.back_up_all(runtime_paths)
    assert dump(store.backup_path) == dump(store.path)


def test_what_an_older_release_writes_reaches_the_backup(runtime_paths):
    store = Store(runtime_paths)
    store.add_sandbox("a", "a", "me", "gateway")
    time.sleep(TICK)
    with contextlib.closing(sqlite3.connect(store.path)) as older, older:
        older.execute("INSERT INTO protected VALUES (x'2f78')")
    store.remove_sandbox("a")
    assert dump(store.backup_path) == dump(store.path)


@pytest.mark.parametrize("how", DAMAGES)
def test_a_store_is_repaired_whole_and_a_running_process_goes_on(runtime_paths, how):
    load_sample(runtime_paths.state / "store.sqlite", "store-1.sql")
    store = Store(runtime_paths)
    saved_policy.change_grants(store, "/home/example/project", "default", [Rule("a.test")], keep=False)
    before = dump(store.path)
    damage(store.path, how)
    damaged = [store.path.read_bytes()] if store.path.exists() else []
    with pytest.raises(SandboxError, match="doctor --fix"):
        store.add_sandbox("new", "new", "me", "gateway")
    checks, can_start = repair.check_all(runtime_paths)
    assert (len(checks), can_start) == (1, False)

    assert "from its backup" in repair.repair_all(runtime_paths)[0]
    assert dump(store.path) == dump(store.backup_path) == before
    assert [path.read_bytes() for path in runtime_paths.state.glob("damaged/*/store.sqlite")] == damaged
    assert (repair.check_all(runtime_paths), repair.repair_all(runtime_paths)) == (([], True), [])
    assert store.add_sandbox("new", "new", "me", "gateway")


def test_with_no_backup_the_rows_on_both_sides_of_the_damage_are_kept(runtime_paths):
    log = NetLog(runtime_paths)
    with log.transaction() as database:
        rows = [(number, f"entry {number:05} " + "x" * 100) for number in range(3000)]
        database.executemany("INSERT INTO entries VALUES ('id', ?, 'name', NULL, x'2f', ?)", rows)
    zero_page_holding(log.path, b"entry 01500")
    assert "may be lost: entries" in repair.repair_all(runtime_paths)[0]
    lost = set(rows) - set(log.query("SELECT number, entry FROM entries"))
    assert rows[1500] in lost
    assert len(lost) <= 4096 // 100


def test_with_no_backup_a_lost_first_page_costs_no_row(runtime_paths):
    store = Store(runtime_paths)
    saved_policy.change_grants(store, "/w", "default", [Rule("a.test")], keep=True)
    before = dump(store.path)
    shutil.rmtree(runtime_paths.state / "backups")
    damage(store.path, "first page zeroed")
    assert "with all its rows" in repair.repair_all(runtime_paths)[0]
    assert dump(store.path) == before


def test_a_store_that_is_too_new_or_locked_is_reported_and_left_alone(runtime_paths, monkeypatch):
    monkeypatch.setattr(repair, "_LOCK_TIMEOUT", 0.05)
    store = Store(runtime_paths)
    store.add_sandbox("a", "a", "me", "gateway")
    with locked(store.path):
        assert "Close the program" in repair.check_all(runtime_paths)[0][0].hint
        assert repair.repair_all(runtime_paths) == []
    with store.transaction() as database:
        database.execute("PRAGMA user_version = 99")
    before = store.path.read_bytes()
    assert "newer sandbox-kernel" in repair.check_all(runtime_paths)[0][0].message
    assert (repair.repair_all(runtime_paths), store.path.read_bytes()) == ([], before)


def test_a_read_only_store_is_made_writable(runtime_paths):
    store = Store(runtime_paths)
    store.add_sandbox("a", "a", "me", "gateway")
    store.path.chmod(0o400)
    assert Store(runtime_paths).sandboxes_here() == {"a": "gateway"}
    assert repair.repair_all(runtime_paths) == [f"Made {store.path} writable again."]
    assert store.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("has_backup", [True, False])
@pytest.mark.parametrize("how", DAMAGES)
def test_no_damage_or_repair_of_the_catalog_deletes_a_volume_or_a_snapshot(runtime_paths, how, has_backup):
    shutil.copytree(FORMATS / "state-1", runtime_paths.state, dirs_exist_ok=True)
    load_sample(runtime_paths.state / "catalog.sqlite", "catalog-1.sql")
    snapshot_store = SnapshotStore(runtime_paths.state)
    snapshot_store.create_volume(
        str(os.getuid()), "kept", None, "/a/folder", snapshot_store.catalog.snapshots()[0].about.layer
    )
    snapshot_store.collect_garbage(thoroughly=True)
    before = files_below(snapshot_store.volumes.top, snapshot_store.blobs.objects, snapshot_store.blobs.manifests)
    records = dump(snapshot_store.catalog.path)
    if not has_backup:
        shutil.rmtree(runtime_paths.state / "backups")
    damage(snapshot_store.catalog.path, how)
    for user in (snapshot_store, SnapshotStore(runtime_paths.state)):
        with pytest.raises(SandboxError, match="doctor --fix"):
            user.collect_garbage(thoroughly=True)

    repair.repair_all(runtime_paths)
    assert snapshot_store.collect_garbage(thoroughly=True)
    assert (
        files_below(snapshot_store.volumes.top, snapshot_store.blobs.objects, snapshot_store.blobs.manifests) == before
    )
    assert {volume.place for volume in snapshot_store.catalog.volumes()} >= set(os.listdir(snapshot_store.volumes.top))
    assert not has_backup or dump(snapshot_store.catalog.path) == records


@pytest.fixture
def links(runtime_paths, tmp_path):
    """The paths of a guest's link and of the user's, in a workspace, and of one in a folder that no guest had."""
    for folder in ("workspace", "unrelated", "outside"):
        (tmp_path / folder).mkdir()
    paths = [tmp_path / name for name in ("workspace/guests", "workspace/users", "unrelated/users")]
    for path in paths[1:]:
        path.symlink_to(tmp_path / "outside")
    time.sleep(TICK)
    with GuestWriteHistory(Store(runtime_paths)).writing_for_a_guest(str(tmp_path / "workspace")):
        paths[0].symlink_to(tmp_path / "outside")
    return paths


def followed(marks, paths):
    found = []
    for path in paths:
        try:
            found.append(bool(resolve(str(path), marks)))
        except GuestSymlinkError:
            found.append(False)
    return found


@pytest.mark.parametrize("how", DAMAGES)
def test_the_link_guard_judges_as_before_from_the_backup(runtime_paths, links, how):
    running = GuardWriteHistory(GuardStore(runtime_paths))
    assert followed(running, links) == [False, True, True]
    damage(runtime_paths.state / "store.sqlite", how)
    for marks in (running, GuardWriteHistory(GuardStore(runtime_paths))):
        assert followed(marks, links) == [False, True, True]


@pytest.mark.parametrize("how", ["garbage", "emptied", "removed", "zeroed", "other pages zeroed"])
def test_with_no_backup_no_old_link_is_followed_before_or_after_a_repair(runtime_paths, links, how):
    (runtime_paths.state / "layers").mkdir()  # which any sandbox leaves
    shutil.rmtree(runtime_paths.state / "backups")
    damage(runtime_paths.state / "store.sqlite", how)
    marks = GuardWriteHistory(GuardStore(runtime_paths))
    assert followed(marks, links) == [False] * 3
    assert "trust-link" in repair.repair_all(runtime_paths)[0]
    time.sleep(TICK)
    (new := links[0].with_name("new")).symlink_to(links[0].readlink())
    assert followed(GuestWriteHistory(Store(runtime_paths)), [*links, new]) == [False, False, False, True]


def test_the_sample_of_own_links_opens(runtime_paths):
    load_sample(runtime_paths.state / "links.sqlite", "links-1.sql")
    assert TrustedSymlinks(runtime_paths.state).all_in("/home/example/project", "") == {("data", "/mnt/data")}
