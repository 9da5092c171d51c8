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
from sandbox_kernel.store.net_log import NetLog
from sandbox_kernel.store.snapshots.store import SnapshotStore
from sandbox_kernel.store.store import Store, TrustedSymlinks
from sandbox_kernel.store.write_history import GuardStore, GuardWriteHistory, GuestWriteHistory
from tests.support.damage import DAMAGES, locked, zero_page_holding

FORMATS = Path(__file__).parents[1] / "formats"
TICK = 0.02
"""Files are stamped by a clock that lags a little."""


@pytest.fixture
def places(tmp_path):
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


def test_doctor_knows_every_database(places):
    for module in pkgutil.walk_packages(stores.__path__, f"{stores.__name__}."):
        importlib.import_module(module.name)
    assert {type(database) for database in repair.databases(places)} == set(Database.__subclasses__())


def test_the_backup_follows_racing_writers_and_no_failed_change(places):
    def write(number):
        store = Store(places)
        for turn in range(15):
            store.add_sandbox(f"{number}-{turn}", f"{number}-{turn}", "me", "gateway")
            store.remove_sandbox(f"{number}-{turn - 2}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    store = Store(places)
    with pytest.raises(ZeroDivisionError), store.transaction() as database:
        database.execute("DELETE FROM sandboxes")
        raise ZeroDivisionError
    store.remove_sandbox("0-14")
    assert len(store.sandboxes_here()) == 7
    assert dump(store.backup_path) == dump(store.path)


@pytest.mark.parametrize("how", ["garbage", "removed", "other pages zeroed"])
def test_a_damaged_backup_is_made_again(places, how):
    store = Store(places)
    store.add_sandbox("a", "a", "me", "gateway")
    damage(store.backup_path, how)
    store.add_sandbox("b", "b", "me", "gateway")
    repair.back_up_all(places)
    assert dump(store.backup_path) == dump(store.path)


def test_what_an_older_release_writes_reaches_the_backup(places):
    store = Store(places)
    store.add_sandbox("a", "a", "me", "gateway")
    time.sleep(TICK)
    with contextlib.closing(sqlite3.connect(store.path)) as older, older:
        older.execute("INSERT INTO protected VALUES (x'2f78')")
    store.remove_sandbox("a")
    assert dump(store.backup_path) == dump(store.path)


@pytest.mark.parametrize("how", DAMAGES)
def test_a_store_is_repaired_whole_and_a_running_process_goes_on(places, how):
    load_sample(places.state / "store.sqlite", "store-1.sql")
    store = Store(places)
    saved_policy.change_grants(store, "/home/example/project", "default", [Rule("a.test")], keep=False)
    before = dump(store.path)
    damage(store.path, how)
    damaged = [store.path.read_bytes()] if store.path.exists() else []
    with pytest.raises(SandboxError, match="doctor --fix"):
        store.add_sandbox("new", "new", "me", "gateway")
    checks, can_start = repair.check_all(places)
    assert (len(checks), can_start) == (1, False)

    assert "from its backup" in repair.repair_all(places)[0]
    assert dump(store.path) == dump(store.backup_path) == before
    assert [path.read_bytes() for path in places.state.glob("damaged/*/store.sqlite")] == damaged
    assert (repair.check_all(places), repair.repair_all(places)) == (([], True), [])
    assert store.add_sandbox("new", "new", "me", "gateway")


def test_with_no_backup_the_rows_on_both_sides_of_the_damage_are_kept(places):
    log = NetLog(places)
    with log.transaction() as database:
        rows = [(number, f"entry {number:05} " + "x" * 100) for number in range(3000)]
        database.executemany("INSERT INTO entries VALUES ('id', ?, 'name', NULL, x'2f', ?)", rows)
    zero_page_holding(log.path, b"entry 01500")
    assert "may be lost: entries" in repair.repair_all(places)[0]
    lost = set(rows) - set(log.query("SELECT number, entry FROM entries"))
    assert rows[1500] in lost
    assert len(lost) <= 4096 // 100


def test_with_no_backup_a_lost_first_page_costs_no_row(places):
    store = Store(places)
    saved_policy.change_grants(store, "/w", "default", [Rule("a.test")], keep=True)
    before = dump(store.path)
    shutil.rmtree(places.state / "backups")
    damage(store.path, "first page zeroed")
    assert "with all its rows" in repair.repair_all(places)[0]
    assert dump(store.path) == before


def test_a_store_that_is_too_new_or_locked_is_reported_and_left_alone(places, monkeypatch):
    monkeypatch.setattr(repair, "_LOCK_TIMEOUT", 0.05)
    store = Store(places)
    store.add_sandbox("a", "a", "me", "gateway")
    with locked(store.path):
        assert "Close the program" in repair.check_all(places)[0][0].hint
        assert repair.repair_all(places) == []
    with store.transaction() as database:
        database.execute("PRAGMA user_version = 99")
    before = store.path.read_bytes()
    assert "newer sandbox-kernel" in repair.check_all(places)[0][0].message
    assert (repair.repair_all(places), store.path.read_bytes()) == ([], before)


def test_a_read_only_store_is_made_writable(places):
    store = Store(places)
    store.add_sandbox("a", "a", "me", "gateway")
    store.path.chmod(0o400)
    assert Store(places).sandboxes_here() == {"a": "gateway"}
    assert repair.repair_all(places) == [f"Made {store.path} writable again."]
    assert store.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("has_backup", [True, False])
@pytest.mark.parametrize("how", DAMAGES)
def test_no_damage_or_repair_of_the_catalog_deletes_a_volume_or_a_snapshot(places, how, has_backup):
    shutil.copytree(FORMATS / "state-1", places.state, dirs_exist_ok=True)
    load_sample(places.state / "catalog.sqlite", "catalog-1.sql")
    depot = SnapshotStore(places.state)
    depot.create_volume(str(os.getuid()), "kept", None, "/a/folder", depot.catalog.snapshots()[0].about.layer)
    depot.collect_garbage(thoroughly=True)
    before = files_below(depot.volumes.top, depot.blobs.objects, depot.blobs.manifests)
    records = dump(depot.catalog.path)
    if not has_backup:
        shutil.rmtree(places.state / "backups")
    damage(depot.catalog.path, how)
    for user in (depot, SnapshotStore(places.state)):
        with pytest.raises(SandboxError, match="doctor --fix"):
            user.collect_garbage(thoroughly=True)

    repair.repair_all(places)
    assert depot.collect_garbage(thoroughly=True)
    assert files_below(depot.volumes.top, depot.blobs.objects, depot.blobs.manifests) == before
    assert {volume.place for volume in depot.catalog.volumes()} >= set(os.listdir(depot.volumes.top))
    assert not has_backup or dump(depot.catalog.path) == records


@pytest.fixture
def links(places, tmp_path):
    """The paths of a guest's link and of the user's, in a workspace, and of one in a folder that no guest had."""
    for folder in ("workspace", "unrelated", "outside"):
        (tmp_path / folder).mkdir()
    paths = [tmp_path / name for name in ("workspace/guests", "workspace/users", "unrelated/users")]
    for path in paths[1:]:
        path.symlink_to(tmp_path / "outside")
    time.sleep(TICK)
    with GuestWriteHistory(Store(places)).writing_for_a_guest(str(tmp_path / "workspace")):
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
def test_the_link_guard_judges_as_before_from_the_backup(places, links, how):
    running = GuardWriteHistory(GuardStore(places))
    assert followed(running, links) == [False, True, True]
    damage(places.state / "store.sqlite", how)
    for marks in (running, GuardWriteHistory(GuardStore(places))):
        assert followed(marks, links) == [False, True, True]


@pytest.mark.parametrize("how", ["garbage", "emptied", "removed", "zeroed", "other pages zeroed"])
def test_with_no_backup_no_old_link_is_followed_before_or_after_a_repair(places, links, how):
    (places.state / "layers").mkdir()  # which any sandbox leaves
    shutil.rmtree(places.state / "backups")
    damage(places.state / "store.sqlite", how)
    marks = GuardWriteHistory(GuardStore(places))
    assert followed(marks, links) == [False] * 3
    assert "trust-link" in repair.repair_all(places)[0]
    time.sleep(TICK)
    (new := links[0].with_name("new")).symlink_to(links[0].readlink())
    assert followed(GuestWriteHistory(Store(places)), [*links, new]) == [False, False, False, True]


def test_the_sample_of_own_links_opens(places):
    load_sample(places.state / "links.sqlite", "links-1.sql")
    assert TrustedSymlinks(places.state).all_in("/home/example/project", "") == {("data", "/mnt/data")}
