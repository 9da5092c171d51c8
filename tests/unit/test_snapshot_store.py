"""The store, its archive, and a sample of each format."""

import gzip
import hashlib
import io
import json
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.hostfs import transaction
from sandbox_kernel.hostfs.workspace_copy import WorkspaceCopy
from sandbox_kernel.store.snapshots import archive
from sandbox_kernel.store.snapshots.blobs import StorageAllowance
from sandbox_kernel.store.snapshots.folders import FolderCapture
from sandbox_kernel.store.snapshots.store import SnapshotStore
from sandbox_kernel.store.store import Store
from sandbox_kernel.store.write_history import GuestWriteHistory
from tests.support.sandboxes import files_in

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLE = (FORMATS / "snapshot-1.snapshot").read_bytes()
SAMPLED = {"home": None, "home/note": "saved\n", "home/link": "note"}
ROOM = StorageAllowance(1 << 30, SandboxError("no_space", "It is full."))
CONTENT = hashlib.sha256(b"text").hexdigest()
FILE, FOLDER = ["file", 0o644, 4, 0, CONTENT], ["folder", 0o755, 0, 0, ""]


@pytest.fixture
def snapshot_store(tmp_path):
    return SnapshotStore(tmp_path / "state")


def take_in(snapshot_store, data, room=ROOM):
    (path := snapshot_store.blobs.top.parents[1] / "file").write_bytes(data)
    with snapshot_store.batch(room) as batch, path.open("rb") as file:
        name, about = archive.ArchiveReader(file, "file", lambda *_: None).take(batch, lambda name: None)
        return snapshot_store.publish(batch, name, ("0", "", None), about)


def forged(listing, contents=b"text", **about):
    """With a right checksum."""
    stream = gzip.decompress(SAMPLE.partition(b"\n")[2][:-32])
    head = json.loads(stream[8 : 8 + int.from_bytes(stream[:8])])
    head["about"] |= {"workspace": None, **about}
    parts = (json.dumps(part).encode() for part in (head, listing))
    data = b"sandbox-kernel snapshot 1\n" + gzip.compress(b"".join(len(p).to_bytes(8) + p for p in parts) + contents)
    return data + hashlib.sha256(data).digest()


def is_empty(snapshot_store):
    return not snapshot_store.catalog.snapshots() and [
        p.name for p in snapshot_store.blobs.top.rglob("*") if p.is_file()
    ] == ["lock"]


def test_the_sample_archive_opens_and_is_written_alike(snapshot_store, tmp_path):
    record = take_in(snapshot_store, SAMPLE)
    snapshot_store.copy(record.about.layer, tmp_path / "layer")
    snapshot_store.copy(record.about.workspace, tmp_path / "work")
    assert (record.name, files_in(tmp_path / "layer"), files_in(tmp_path / "work")) == (
        "sample",
        SAMPLED,
        {"a": "work\n"},
    )
    archive.write(snapshot_store.blobs, record, (again := io.BytesIO()).write, lambda *_: None)
    assert take_in(SnapshotStore(tmp_path / "other"), again.getvalue()).about == record.about


def test_the_sample_store_opens(tmp_path):
    shutil.copytree(FORMATS / "state-1", state := tmp_path / "state")
    with sqlite3.connect(state / "catalog.sqlite") as database:
        database.executescript((FORMATS / "catalog-1.sql").read_text())
    snapshot_store = SnapshotStore(state)
    assert snapshot_store.collect_garbage(thoroughly=True)
    (record,) = snapshot_store.named("1000")
    assert (record.name, record.folder, files_in(snapshot_store.tree(record.about.layer))) == (
        "sample",
        "/home/example/project",
        SAMPLED,
    )
    volume = snapshot_store.volumes.find("1000", "models")
    assert (volume.capacity, files_in(snapshot_store.volumes.top / volume.place)) == (1 << 30, {"weights": "kept\n"})


def test_the_sample_journal_is_taken_back_but_for_what_was_edited_since(tmp_path):
    for name in ("folder/made", "saved", "state/journals"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("replaced", "made/added", "edited"):
        (tmp_path / "folder" / name).write_text("new")
        os.utime(tmp_path / "folder" / name, (1_700_000_000,) * 2)
    (tmp_path / "folder/edited").write_text("own")
    for name in ("replaced", "removed", "edited"):
        (tmp_path / "saved" / name).write_text("old")
    text = (FORMATS / "journal-1.jsonl").read_text().replace("/home/example", str(tmp_path))
    (tmp_path / "state/journals/one").write_text(text.replace("4242", str((tmp_path / "folder").stat().st_ino)))
    transaction.recover(
        tmp_path / "state", GuestWriteHistory(Store(RuntimePaths(tmp_path / "state", tmp_path))), lambda place: False
    )
    assert files_in(tmp_path / "folder") == {"replaced": "old", "removed": "old", "edited": "own"}
    assert os.listdir(tmp_path / "state/journals") == []


def test_any_changed_byte_or_cut_is_refused(snapshot_store):
    chance = random.Random(1)
    for at in (0, 24, len(SAMPLE) - 1, *chance.sample(range(len(SAMPLE)), 40)):
        for data in (SAMPLE[:at] + bytes([SAMPLE[at] ^ 2]) + SAMPLE[at + 1 :], SAMPLE[:at]):
            with pytest.raises(SandboxError) as caught:
                take_in(snapshot_store, data)
            assert (caught.value.reason, is_empty(snapshot_store)) == ("bad_archive", True)


@pytest.mark.parametrize(
    "data",
    [
        *(forged({path: FILE}) for path in ("../out", "/out", "", ".", "a\0b", "x" * 256, "no/folder", "\ud800")),
        forged({"..": FOLDER, "../out": FILE}),
        forged({"link": ["link", 0o777, 0, 0, ".."], "link/out": FILE}),
        forged({"a": ["device", 0o644, 0, 0, ""]}, b""),
        forged({"a": ["file", 0o4755, 4, 0, CONTENT]}),
        forged({"a": ["file", 0o644, 4, 0, "../../catalog.sqlite"]}),
        forged({"a": ["file", 0o644, 1 << 50, 0, CONTENT]}),
        forged({"a": FILE, "b": ["file", 0o644, 3, 0, CONTENT]}),
        forged({"a": FILE}, b"next"),
        forged({"a": FILE}, b"text and more"),
        forged({"a": FILE}, image="--privileged"),
        forged([[]] * 3),
    ],
    ids=range(19),
)
def test_a_forged_archive_is_refused(snapshot_store, tmp_path, data):
    with pytest.raises(SandboxError) as caught:
        take_in(snapshot_store, data)
    assert (caught.value.reason, is_empty(snapshot_store), sorted(os.listdir(tmp_path))) == (
        "bad_archive",
        True,
        ["file", "state"],
    )
    snapshot_store.copy(take_in(snapshot_store, forged({"a": FILE})).about.layer, tmp_path / "fine")
    assert files_in(tmp_path / "fine") == {"a": "text"}


def test_an_archive_that_unpacks_to_more_than_the_room_is_refused(snapshot_store):
    ones = b"1" * (5 << 20)
    data = forged({"a": ["file", 0o644, len(ones), 0, hashlib.sha256(ones).hexdigest()]}, ones)
    with pytest.raises(SandboxError, match="It is full"):
        take_in(snapshot_store, data, StorageAllowance(4 << 20, ROOM.refusal))
    assert is_empty(snapshot_store)
    assert take_in(snapshot_store, data).added > len(ones)


def test_a_damaged_store_is_not_exported(snapshot_store):
    record = take_in(snapshot_store, forged({"a": FILE}))
    Path(snapshot_store.blobs.object(CONTENT)).write_text("next")
    with pytest.raises(SandboxError, match="damaged"):
        archive.write(snapshot_store.blobs, record, io.BytesIO().write, lambda *_: None)


def test_a_change_that_keeps_size_and_time_is_saved_and_no_link_is_followed(snapshot_store, tmp_path, monkeypatch):
    monkeypatch.setattr("sandbox_kernel.store.snapshots.folders._TICK", -(10**12))
    (folder := tmp_path / "layer").mkdir()
    (tmp_path / "private").write_text("private")
    (folder / "link").symlink_to(tmp_path)
    (folder / "file").write_text("next")
    with snapshot_store.batch(ROOM) as batch:
        (first := FolderCapture(batch, {}, lambda _: False, "")).folder(str(folder))
        before = (folder / "file").stat()
        while (folder / "file").stat().st_ctime_ns == before.st_ctime_ns:
            (folder / "file").write_text("text")
            os.utime(folder / "file", ns=(before.st_atime_ns, before.st_mtime_ns))
        found = FolderCapture(batch, first.seen, lambda _: False, "").folder(str(folder))
    assert (len(first.seen), {path: entry.content for path, entry in found.items()}) == (
        1,
        {"file": CONTENT, "link": str(tmp_path)},
    )


def test_the_sample_review_shows_its_changes(tmp_path):
    sides = {
        "real": {"same": "old", "edited": "old", "contested": "own", "removed": "old"},
        "review/files": {"same": "old", "edited": "new", "contested": "new"},
    }
    for side, files in sides.items():
        (tmp_path / side).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / side / name).write_text(text)
    shutil.copy(FORMATS / "review-1.json", tmp_path / "review/base.json")
    with WorkspaceCopy.open(tmp_path / "review", str(tmp_path / "real")) as copy:
        found = [(change.path, change.kind, change.conflict) for change in copy.changes()]
    assert found == [("contested", "modified", True), ("edited", "modified", False), ("removed", "deleted", False)]


def test_equal_files_stay_separate_in_the_folder_for_an_overlay(snapshot_store):
    record = take_in(snapshot_store, forged({"a": FILE, "b": FILE}))
    tree = snapshot_store.tree(record.about.layer)
    assert files_in(tree) == {"a": "text", "b": "text"}
    assert not (tree / "a").samefile(tree / "b")
    assert (tree / "a").samefile(snapshot_store.blobs.object(CONTENT))
