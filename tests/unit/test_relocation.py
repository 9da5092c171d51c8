"""Filing records under a folder's new path, and merging what two notebooks keep."""

import contextlib
import os
import sqlite3
from pathlib import Path

import pytest

from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.gateway.snapshots.kept_layer import merge
from sandbox_kernel.hostfs import reviews
from sandbox_kernel.hostfs.file_info import birth_time
from sandbox_kernel.policy.host_resources import MountSpec
from sandbox_kernel.policy.rules import parse_entry
from sandbox_kernel.store import saved_policy
from sandbox_kernel.store.folder_move import FolderMove
from sandbox_kernel.store.relocation import KnownFolders
from sandbox_kernel.store.saved_policy import key_records
from sandbox_kernel.store.snapshots import manifest
from sandbox_kernel.store.store import Store


@pytest.fixture
def runtime_paths(tmp_path):
    (tmp_path / "state").mkdir()
    return RuntimePaths(tmp_path / "state", tmp_path / "runtime")


def grant(runtime_paths, folder, host):
    saved_policy.change_grants(Store(runtime_paths), str(folder), "default", [parse_entry(host)], keep=True)


def grants(runtime_paths, folder):
    KnownFolders(runtime_paths).follow(str(folder))
    return [rule for _, rule in saved_policy.all_grants(Store(runtime_paths), str(folder))]


@pytest.mark.parametrize(
    ("old", "new", "path", "expected"),
    [
        ("/a", "/b", "/a", "/b"),
        ("/a", "/b", "/a/x", "/b/x"),
        ("/a", "/b", "/ab", "/ab"),
        ("/a", "/a/old", "/a/x", "/a/old/x"),
        ("/a", "/a/old", "/a/old/x", "/a/old/x"),
    ],
)
def test_where_a_path_is_after_a_move(old, new, path, expected):
    assert FolderMove(old, new).apply(path) == expected


def test_format_1_opens(runtime_paths, tmp_path):
    (folder := tmp_path / "renamed").mkdir()
    with sqlite3.connect(runtime_paths.state / "folders.sqlite") as database:
        database.executescript((Path(__file__).parents[1] / "formats/folders-1.sql").read_text())
        database.execute("UPDATE folders SET inode = ?, born = ?", (folder.stat().st_ino, birth_time(None, folder)))
    grant(runtime_paths, "/home/example/project", "a.test")
    assert grants(runtime_paths, folder) == ["a.test"]


@pytest.mark.parametrize("first", range(4))
def test_a_chain_of_renames_in_any_order(runtime_paths, tmp_path, first):
    versions = [tmp_path / os.fsdecode(b"v\xff%d" % number) for number in range(4)]
    for number, folder in enumerate(versions[:3]):
        folder.mkdir()
        grant(runtime_paths, folder, f"v{number}.test")
        KnownFolders(runtime_paths).follow(str(folder))
    for number in (2, 1, 0):
        versions[number].rename(versions[number + 1])
    versions[0].mkdir()
    grants(runtime_paths, versions[first])
    assert [grants(runtime_paths, folder) for folder in versions] == [[], ["v0.test"], ["v1.test"], ["v2.test"]]


def test_a_folder_that_is_cloned_again_keeps_its_records(runtime_paths, tmp_path):
    (folder := tmp_path / "project").mkdir()
    grant(runtime_paths, folder, "a.test")
    assert grants(runtime_paths, folder) == ["a.test"]
    folder.rmdir(), folder.mkdir()
    assert grants(runtime_paths, folder) == ["a.test"]


@pytest.mark.parametrize(("is_known", "expected"), [(False, ["old.test"]), (True, [])])
def test_a_symlink_in_a_folders_place_hands_its_records_only_to_a_new_folder(
    runtime_paths, tmp_path, is_known, expected
):
    old, other = tmp_path / "old", tmp_path / "disk/other"
    old.mkdir(), other.mkdir(parents=True)
    grant(runtime_paths, old, "old.test")
    for folder in (old, other) if is_known else (old,):
        KnownFolders(runtime_paths).follow(str(folder))
    old.rmdir(), old.symlink_to(other)
    KnownFolders(runtime_paths).follow_symlink(str(old))
    assert grants(runtime_paths, other) == expected


def test_shares_and_keys_move_but_a_chosen_target_stays(runtime_paths, tmp_path):
    old, new, store = tmp_path / "old", tmp_path / "new", Store(runtime_paths)
    (old / "notes").mkdir(parents=True)
    saved_policy.save_mount(store, f"{old}/notes", MountSpec(f"{old}/data", f"{old}/data", "ro"))
    saved_policy.save_mount(store, f"{old}/notes", MountSpec("/mnt/models", f"{old}/models", "ro"))
    key_records(runtime_paths.state).choose(f"{old}/notes", "default", "PASSWORD", None)
    KnownFolders(runtime_paths).follow(f"{old}/notes")
    old.rename(new)
    KnownFolders(runtime_paths).follow(f"{new}/notes")
    shares = [(share.source, share.target) for share in saved_policy.saved_mounts(store, [f"{new}/notes"])]
    assert shares == [(f"{new}/data", f"{new}/data"), ("/mnt/models", f"{old}/models")]
    assert list(key_records(runtime_paths.state).choices(f"{new}/notes", "default")) == ["PASSWORD"]


def files(text):
    """`a/` is a folder, and `a/b=1` a file with that content."""
    found = {}
    for word in text.split():
        path, _, content = word.partition("=")
        kind = "folder" if path.endswith("/") else "file"
        found[path.rstrip("/")] = manifest.entry(kind, 0o755, 1, 0, content.zfill(64) if content else "")
    return found


@pytest.mark.parametrize(
    ("agreed", "ours", "theirs", "expected"),
    [
        ("", "a=1", "b=1", "a=1 b=1"),
        ("a=1 b=1", "a=2 b=1", "a=1 b=2", "a=2 b=2"),
        ("a=1 b=1", "b=1", "a=1", ""),
        ("d/ d/a=1", "", "d/ d/a=1 d/b=1", "d/ d/b=1"),
        ("d/ d/a=1", "d/ d/a=1 d/b=1", "", "d/ d/b=1"),
        ("d/", "d=1", "d/ d/b=1", "d=1"),
    ],
)
def test_two_notebooks_changes_to_a_carried_layer(agreed, ours, theirs, expected):
    merged = merge(files(agreed), files(ours), files(theirs))
    assert manifest.decode(manifest.encode(merged)) == files(expected)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_review_stays_filed_if_a_gateway_dies_while_joining_it(runtime_paths, monkeypatch, has_record):
    def die_after_opening(path, data):
        path.open("wb").close()
        raise SystemExit

    (reviews.review_dir(runtime_paths, "/project") / "files").mkdir(parents=True)
    if has_record:
        reviews.join_review(runtime_paths, "/project", ["first"]).close()
    with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
        patch.setattr(Path, "write_bytes", die_after_opening)
        reviews.join_review(runtime_paths, "/project", ["second"]).close()
    reviews.follow_move(runtime_paths, FolderMove("/other", "/moved").apply)
    assert reviews.has_copy(runtime_paths, "/project")
