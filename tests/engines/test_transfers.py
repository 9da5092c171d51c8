"""Upload, download and sync, with a sandbox whose workspace is its own."""

import os
import random
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from sandbox_kernel import Sandbox
from tests.support.files import ODD_NAMES, contents, fill, refused
from tests.support.waiting import eventually

# What differs by engine is the guest's side, which test_files.py covers.
pytestmark = pytest.mark.engines("bubblewrap")

LONG_AGO = 1_000_000_000_123_456_789


@pytest.fixture(scope="module")
def box(shared_world):
    shared_world.configure(disk="64MiB")
    with Sandbox.create() as box:
        yield box


@pytest.fixture
def inside(box):
    """The guest's folder `t`, as the host has it. It is not there at first."""
    yield Path(box.status().workspace, "t")
    box.sync_stop()
    box.rm("t", recursive=True, missing_ok=True)


@pytest.fixture
def host(shared_world):
    return Path(tempfile.mkdtemp(dir=shared_world.home))


def stamps(top):
    return {path.relative_to(top): (path.stat().st_mode, path.stat().st_mtime_ns) for path in (top, *top.rglob("*"))}


def becomes(top, wanted):
    def matches():
        try:
            return contents(top) == wanted
        except FileNotFoundError:  # it is changing
            return False

    eventually(matches, 25)  # less than the time between unprompted looks


@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_a_folder_goes_up_and_down_with_its_names_modes_and_times(box, inside, host, engine):
    files = {"big": random.Random(1).randbytes(3_000_001), "a/b/run": b"#!", "empty": b""}
    source = fill(host / "t", files | {os.fsdecode(b"a/" + name): name for name in ODD_NAMES})
    (source / "hollow").mkdir(0o700)
    (source / "a/b/run").chmod(0o750)
    for path in (source, *source.rglob("*")):
        os.utime(path, ns=(LONG_AGO, LONG_AGO))
    up, down = [], []
    sent = box.upload(source, on_progress=lambda *both: up.append(both))
    back = box.download("t", host / "new/back", on_progress=lambda *both: down.append(both))
    assert contents(source) == contents(inside) == contents(host / "new/back")
    assert stamps(source) == stamps(host / "new/back")
    if engine != "kubernetes":  # where `inside` is the sync's copy, whose folders have their own times
        assert stamps(source) == stamps(inside)
    assert (sent.target, sent.files, sent.skipped) == ("t", 3 + len(ODD_NAMES), [])
    assert (back.files, back.size) == (sent.files, sent.size)
    for steps in (up, down):
        assert steps == sorted(steps) and steps[0][0] < sent.size and steps[-1] == (sent.size, sent.size)


def test_a_file_gets_a_new_name_or_goes_into_a_folder(box, inside, host, monkeypatch):
    fill(host, {"a": b"a"})
    assert [box.upload(host / "a", target).target for target in ("t/b", "t", "t/new/")] == ["t/b", "t/a", "t/new/a"]
    assert contents(inside) == {"a": b"a", "b": b"a", "new": None, "new/a": b"a"}
    monkeypatch.chdir(fill(host / "d", {"other": b""}))
    assert [box.download(*given).target for given in (["t/b"], ["t/b", host])] == [f"{host}/d/b", f"{host}/b"]
    assert box.download("t/b", "new/").target == f"{host}/d/new/b"
    with refused("no_such_file", "on the host"):
        box.upload(host / "none")
    with refused("no_such_file", "in the sandbox"):
        box.download("t/none", host / "none")
    with refused("file_exists"):
        box.upload(host / "d", "t/a")


def test_an_upload_copies_links_as_links_and_opens_no_pipe(box, inside, host):
    source = fill(host, {"secret/key": b"mine", "t/a": b"a"}) / "t"
    (source / "folder").symlink_to(host / "secret")
    (source / "file").symlink_to("../secret/key")
    os.mkfifo(source / "pipe")
    assert [item.path for item in box.upload(source).skipped] == ["pipe"]
    assert contents(inside) == {"a": b"a", "folder": str(host / "secret"), "file": "../secret/key"}
    with refused("not_a_file"):
        box.upload(source / "pipe")
    box.upload(source / "file", "t/named")  # the user's own link, and named
    assert box.read("t/named") == "mine"


def test_a_download_makes_only_harmless_files_and_folders(box, inside, host):
    box.write_many(dict.fromkeys(("t/a", "t/.git/hooks/x", "t/d/.ENVRC", "t/env/pyvenv.cfg", "t/env/bin/python"), "x"))
    assert not box.exec("cd t && ln -s /etc link && mkfifo pipe && mkdir -m 0 locked").exit_code
    (inside / "a").chmod(0o4777)
    done = box.download("t", host / "out")
    assert contents(host / "out") == {"a": b"x", "d": None}
    assert {item.path for item in done.skipped} == {".git", "d/.ENVRC", "env", "link", "pipe", "locked"}
    assert stat.S_IMODE((host / "out/a").stat().st_mode) == 0o775
    with refused("not_a_file"):
        box.download("t/pipe", host / "pipe")


def test_a_download_is_refused_where_the_host_would_run_it(box, inside, host, shared_world):
    box.write_many(dict.fromkeys(("t/a", "t/.jupyter/sandbox.toml", "t/.npmrc", "t/old/lib/x.pth"), "x"))
    fill(host, {"old/pyvenv.cfg": b""})
    settings = shared_world.settings.read_text()
    for target in (host / ".bashrc", host / ".git/hooks/pre-commit", host / "old/lib/a", shared_world.settings):
        with refused("protected"):
            box.download("t/a", target, overwrite=True)
    assert [item.path for item in box.download("t", shared_world.home, overwrite=True).skipped] == [
        ".jupyter",
        ".npmrc",
    ]
    assert [item.path for item in box.download("t", host).skipped] == ["old"]
    assert shared_world.settings.read_text() == settings
    assert contents(host).keys() == {"a", "old", "old/pyvenv.cfg", ".jupyter", ".jupyter/sandbox.toml", ".npmrc"}


def test_a_download_replaces_only_on_request_and_keeps_what_it_replaced(box, inside, host):
    box.write_many({"t/a": "new", "t/z": "new"})
    fill(host, {"z": b"old", "other": b"old"})
    with refused("file_exists", "overwrite"):
        box.download("t", host)
    assert contents(host) == {"z": b"old", "other": b"old"}
    done = box.download("t", host, overwrite=True)
    assert contents(host) == {"a": b"new", "z": b"new", "other": b"old"}
    assert [path.read_text() for path in Path(done.saved).rglob("z")] == ["old"]


def test_a_download_follows_no_link_inside_its_target(box, inside, host):
    box.write_many({"t/file": "new", "t/folder/x": "new"})
    outside, out = fill(host / "outside", {"x": b"old"}), host / "out"
    out.mkdir()
    (out / "file").symlink_to(outside / "x")
    (out / "folder").symlink_to(outside)
    with refused("file_exists", "not a folder"):
        box.download("t", out, overwrite=True)
    (out / "folder").unlink()
    box.download("t", out, overwrite=True)
    assert contents(out) == {"file": b"new", "folder": None, "folder/x": b"new"} and contents(outside) == {"x": b"old"}


def test_what_is_too_large_or_too_deep_is_refused_before_it_begins(box, inside, host):
    box.exec(f"mkdir -p t/sparse t/deep{'/d' * 101} && truncate -s 40M t/sparse/a t/sparse/b")
    with refused("no_space", "80MiB"):
        box.download("t/sparse", host / "out")
    with refused("too_large", "100"):
        box.download("t/deep", host / "out")
    assert contents(host) == {}
    box.download("t/deep/d", host / "out")
    assert (host / f"out{'/d' * 100}").is_dir()
    os.truncate(fill(host, {"huge": b""}) / "huge", 65 << 20)
    with refused("no_space", "`disk`"):
        box.upload(host / "huge", "t")
    assert not (inside / "huge").exists()


def test_a_transfer_that_is_abandoned_leaves_no_part_of_a_file(box, inside, host):
    def give_up(done, total):
        raise ZeroDivisionError

    os.truncate(fill(host, {"big": b""}) / "big", 60 << 20)
    box.exec("mkdir t && truncate -s 60M t/sparse")
    for transfer, given in ((box.upload, (host / "big", "t")), (box.download, ("t/sparse", host))):
        with pytest.raises(ZeroDivisionError):
            transfer(*given, on_progress=give_up)
    # On a slow client the gateway may finish before it hears, and the file is then whole.
    for folder in (host, inside):
        eventually(lambda folder=folder: set(os.listdir(folder)) <= {"big", "sparse"})
        assert {path.stat().st_size for path in folder.iterdir()} == {60 << 20}


@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_sync_follows_changes_and_deletions_and_spares_the_guests_own(box, inside, host):
    skipped = (".git/x", "d/node_modules/x", "__pycache__/x", ".venv/x", "d/.DS_Store")
    fill(host, {"a": b"1", "d/b": b"1", "gone/c": b"1", "turns": b"file", **dict.fromkeys(skipped, b"")})
    sync = box.sync_start(host, "t")
    assert contents(inside).keys() == {"a", "d", "d/b", "gone", "gone/c", "turns"}
    assert (sync.files, sync.problems, box.sync_list()) == (4, [], [sync])
    box.write("t/d/own", "own")
    for folder in ("gone", "d"):
        shutil.rmtree(host / folder)
    (host / "turns").unlink()
    fill(host, {"a": b"2", "turns/x": b"folder", "new/deep/y": b"1", "new/node_modules/x": b""})
    wanted = {"a": b"2", "d/own": b"own", "turns/x": b"folder", "new/deep/y": b"1"}
    wanted |= dict.fromkeys(("d", "turns", "new", "new/deep"))
    becomes(inside, wanted)
    (host / "new/deep/y").rename(host / os.fsdecode(b"new/deep/caf\xe9"))
    wanted[os.fsdecode(b"new/deep/caf\xe9")] = wanted.pop("new/deep/y")
    becomes(inside, wanted)


def test_a_stopped_sync_copies_no_more(box, inside, host):
    box.sync_start(host, "t/stopped")
    box.sync_start(host, "t/going")
    with refused("name_taken"):
        box.sync_start(host, "./t/going/")
    with refused("no_such_sync"):
        box.sync_stop("t/other")
    assert [sync.target for sync in box.sync_stop("t/stopped")] == ["/workspace/t/stopped"]
    fill(host, {"a": b"1"})
    becomes(inside, {"stopped": None, "going": None, "going/a": b"1"})
    for source, reason in ((host / "a", "not_a_folder"), (host / "none", "no_such_file")):
        with refused(reason):
            box.sync_start(source, "t/wrong")
    assert len(box.sync_list()) == 1 and not (inside / "wrong").exists()


@pytest.mark.slow
def test_sync_removes_nothing_while_its_source_is_away(box, inside, host):
    source = fill(host / "source", {"a": b"1"})
    box.sync_start(source, "t")
    source.rename(host / "away")
    assert "on the host" in eventually(lambda: box.sync_list()[0].problems, 25)[0]
    assert contents(inside) == {"a": b"1"}
    fill(host / "away", {"b": b"2"}).rename(source)
    becomes(inside, {"a": b"1", "b": b"2"})


@pytest.mark.slow
def test_sync_outlives_a_reset_and_ends_with_the_sandbox(shared_world, host):
    def watches():
        [gateway] = shared_world.gateways()
        found = shared_world.run(
            "grep", "-rs", f"^inotify.* ino:{host.stat().st_ino:x} ", f"/proc/{gateway.pid}/fdinfo", status=None
        )
        return found.stdout

    fill(host, {"a": b"1"})
    with Sandbox.create() as box:
        box.sync_start(host, "t")
        box.reset(wipe=True)
        inside = Path(box.status().workspace, "t")
        becomes(inside, {"a": b"1"})
        fill(host, {"b": b"2"})
        becomes(inside, {"a": b"1", "b": b"2"})
        assert watches()
    eventually(lambda: not watches())
