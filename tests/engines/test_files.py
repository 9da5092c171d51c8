"""The operations on a guest's files. Effects are checked on the host, which shares the workspace."""

import asyncio
import base64
import io
import os
import random
import stat

import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.api import files as f
from sandbox_kernel.client import Session
from tests.support.files import ODD_NAMES, contents, fill, refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.engines("bubblewrap", "docker", "gvisor", "kubernetes")

PROTECTED = {".git/config": b"kept", "inner/.envrc": b"kept"}
BIG = random.Random(1).randbytes(3_000_001)


@pytest.fixture(scope="module")
def box(shared_world):
    fill(shared_world.workspace, PROTECTED)
    with Sandbox.create(workspace=shared_world.workspace) as box:
        yield box


@pytest.fixture
def here(shared_world, box):
    """The workspace's folder `t`, which begins empty."""
    folder = shared_world.workspace / "t"
    box.mkdir("t")
    yield folder
    box.rm("t", recursive=True)
    assert not folder.exists()


def invoke(box, operation, **fields):
    with Session() as session:
        return asyncio.run(session.invoke(operation, {"sandbox": box.id, **fields}))


def test_any_bytes_go_in_and_come_out(box, here):
    for data in (b"", b"\0\xff\r\n", BIG):
        assert box.write("t/new/a", data).size == len(data)
        assert (here / "new/a").read_bytes() == box.read_bytes("t/new/a") == data
    sent, received = [], []
    box.write_bytes("t/b", io.BytesIO(BIG), on_progress=sent.append)
    box.write_bytes("t/c", box.iter_bytes("t/b", on_progress=lambda *both: received.append(both)))
    assert (here / "c").read_bytes() == BIG
    assert (sent[-1], received[0], received[-1]) == (len(BIG), (0, len(BIG)), (len(BIG), len(BIG)))
    assert BIG.startswith(next(box.iter_bytes("t/c")))


def test_any_name_is_listed_as_the_other_operations_take_it(box, here):
    for name in ODD_NAMES:
        box.write(b"t/" + name, name)
    assert sorted(os.listdir(bytes(here))) == sorted(ODD_NAMES)
    paths = [entry.path for entry in box.ls("t")]
    assert {r"t/caf\xe9", r"t/not\x5cxe9"} < set(paths)
    assert sorted(map(box.read_bytes, paths)) == sorted(ODD_NAMES)
    assert box.read_bytes(os.fsdecode(b"t/caf\xe9")) == b"caf\xe9"
    for path in paths:
        box.rm(path)
    assert os.listdir(here) == []


def test_a_tilde_is_home_and_a_file_of_that_name_is_listed_apart(box, shared_world):
    box.write("~/note", "at home")
    box.write("./~", "in the workspace")
    assert box.exec("cat ~/note ./~").stdout == "at homein the workspace"
    assert "./~" in [entry.path for entry in box.ls()]
    box.rm("./~")


def test_ls_goes_as_deep_as_asked_and_says_when_it_stops_short(box, here, engine):
    box.exec(
        "cd t && mkdir -p a/b && printf 123 > a/b/c && touch z && ln -s a link && ln -s nowhere broken && mkfifo p"
    )
    top = [(e.path, e.kind, e.target) for e in box.ls("t")]
    assert top == [
        ("t/a", "folder", None),
        ("t/broken", "link", "nowhere"),
        ("t/link", "link", "a"),
        ("t/p", "other", None),
        ("t/z", "file", None),
    ]
    whole, part = box.ls("t", depth=9, limit=7), box.ls("t", depth=9, limit=6)
    assert [e.path for e in whole][:4] == ["t/a", "t/a/b", "t/a/b/c", "t/broken"] and not whole.truncated
    assert {e.path for e in whole} - {e.path for e in part} == {"t/a/b/c"} and part.truncated
    [file] = box.ls("t/a/b/c")
    # A synced file is a copy, with a time of its own.
    modified = (
        float(box.exec("stat -c %.6Y t/a/b/c").stdout) if engine == "kubernetes" else (here / "a/b/c").stat().st_mtime
    )
    assert (file.size, file.modified) == (3, pytest.approx(modified, abs=0.001))
    assert [e.path for e in box.ls("t/link")] == ["t/link/b"]
    assert [e.kind for e in box.ls("t/broken")] == ["link"]


def test_read_takes_lines(box, here):
    lines = [f"{number} é\r\n" for number in range(40_000)]
    (here / "a").write_bytes("".join(lines).encode() + b"last")
    assert box.read("t/a") == "".join(lines) + "last"
    part = invoke(box, f.READ, path="t/a", offset=15_000, limit=20_000)
    assert (part.content, part.next_offset) == ("".join(lines[15_000:35_000]), 35_000)
    assert part.size == (here / "a").stat().st_size
    assert invoke(box, f.READ, path="t/a", offset=39_999, limit=1).next_offset == 40_000
    last = invoke(box, f.READ, path="t/a", offset=40_000, limit=1)
    assert (last.content, last.next_offset) == ("last", None)
    assert box.read("t/a", offset=50_000) == ""
    assert box.read_bytes("/proc/self/status").startswith(b"Name:")


def test_read_refuses_what_is_not_text_or_is_too_long(box, here):
    fill(here, {"a": b"fine\nbad \xff\n", "long": b"first\n" + bytes(f.MAX_READ_BYTES)})
    with refused("not_text", "line 2", "0xff", "base64"):
        box.read("t/a")
    assert base64.b64decode(invoke(box, f.READ, path="t/a", encoding="base64").content) == b"fine\nbad \xff\n"
    with refused("too_large", "8 MiB", "limit"):
        box.read("t/long")
    assert (box.read("t/long", limit=1), len(box.read("t/long", offset=1))) == ("first\n", f.MAX_READ_BYTES)


def test_pipes_devices_and_circles_are_refused_and_left_alone(box, here):
    box.exec("cd t && mkfifo p && ln -s loop loop")
    for path, reason in {
        "t/p": "not_a_file",
        "/dev/zero": "not_a_file",
        "t": "not_a_file",
        "t/loop": "bad_request",
    }.items():
        for action in (box.read, box.read_bytes, lambda path: box.write(path, "x")):
            with refused(reason):
                action(path)
    assert box.exec("cd t && test -p p && test -L loop && ls -A").stdout == "loop\np\n"


def test_it_has_the_guests_view_and_rights(box, here, shared_world):
    canary = fill(shared_world.home, {"canary": b"mine"}) / "canary"
    (here / "link").symlink_to(canary)
    for path in (canary, "t/link", "../canary"):
        with refused("no_such_file"):
            box.read(path)
    with refused("read_only"):
        box.write("/usr/new", "x")
    box.write("/tmp/only-inside", "x")
    assert box.exec("cat /tmp/only-inside").stdout == "x" and not os.path.exists("/tmp/only-inside")
    box.exec("cd t && mkdir locked && chmod 0 locked && echo kept > fixed && chmod 444 fixed")
    with refused("permission_denied"):
        box.write("t/fixed", "x")
    assert [e.path for e in box.ls("t", depth=2) if e.unreadable] == ["t/locked"]
    assert (here / "fixed").read_text() == "kept\n" and canary.read_bytes() == b"mine"


@pytest.mark.not_on("kubernetes", "a sync brings back no link")
def test_a_write_keeps_the_mode_and_a_link_and_does_not_disturb_a_reader(box, here):
    box.exec("cd t && echo old > a && chmod 750 a && ln -s a link")
    with open(here / "a") as reader:
        box.write("t/link", "new")
        assert reader.read() == "old\n"
    assert contents(here) == {"a": b"new", "link": "a"} and stat.S_IMODE((here / "a").stat().st_mode) == 0o750


def test_a_stream_that_breaks_off_leaves_nothing(box, here):
    def failing():
        yield BIG
        raise ZeroDivisionError

    box.write("t/a", "old")
    for path in ("t/a", "t/new/b"):
        with pytest.raises(ZeroDivisionError):
            box.write_bytes(path, failing())
    with refused("bad_request", "bytes"):
        box.write_bytes("t/a", io.StringIO("text"))
    eventually(lambda: contents(here) == {"a": b"old"})


def test_many_files_are_written_all_or_none(box, here):
    box.write_many({"t/a": "text", "t/d/b": b"\xff"})
    before = contents(here)
    assert before == {"a": b"text", "d": None, "d/b": b"\xff"}
    # The second is found only once others are in place: a file and a folder of one name.
    for bad, reason in (
        ({"t/d": "x"}, "not_a_file"),
        ({"t/e": "x", "t/e/f": "x"}, "not_a_file"),
        ({".git/x": ""}, "protected"),
    ):
        with refused(reason):
            box.write_many({"t/a": "changed", "t/new/c": "x", **bad})
        assert contents(here) == before


@pytest.mark.not_on("kubernetes", "a sync brings back no link")
def test_mv_renames_moves_into_folders_and_replaces_only_on_request(box, here):
    fill(here, {"a": b"a", "b": b"b", "d/x": b"x"})
    with refused("file_exists", "overwrite"):
        box.mv("t/a", "t/b")
    with refused("bad_request", "inside"):
        box.mv("t/d", "t/d/e/f")
    assert (box.mv("t/a", "t/b", overwrite=True), box.mv("t/b", "t/d")) == ("t/b", "t/d/b")
    (here / "d/link").symlink_to("x")
    box.mv("t/d", "~/elsewhere")  # another disk
    assert contents(here) == {}
    box.mv("~/elsewhere", "t/back/")
    assert contents(here / "back/elsewhere") == {"b": b"a", "x": b"x", "link": "x"}


def test_rm_takes_a_link_itself_and_a_full_folder_only_on_request(box, here):
    fill(here, {"d/x": b"x"})
    (here / "link").symlink_to("d")
    box.rm("t/link/", recursive=True)
    with refused("file_exists", "recursive"):
        box.rm("t/d")
    with refused("no_such_file"):
        box.rm("t/none")
    box.rm("t/none", missing_ok=True)
    for path, reason in {
        ".": "bad_request",
        "t/d/..": "bad_request",
        "/": "bad_request",
        "/workspace": "read_only",
    }.items():
        with refused(reason):
            box.rm(path, recursive=True)
    assert contents(here) == {"d": None, "d/x": b"x"}


@pytest.mark.not_on("kubernetes", "a sync puts a protected file back, and does not refuse the write")
def test_a_protected_path_names_unprotect_and_nothing_is_half_done(box, here, shared_world):
    top = fill(shared_world.workspace, {"inner/other": b"kept"})
    box.write("t/a", "x")
    before = contents(top)
    for entry, action in (
        (".git", lambda: box.write(".git/hooks/pre-commit", "x")),
        (".git", lambda: box.write("/workspace/.git/config", "x")),
        (".git", lambda: box.mkdir(".git/hooks")),
        (".git", lambda: box.rm(".git/config")),
        (".git", lambda: box.mv(".git/config", "t/b")),
        (".git", lambda: box.mv("t/a", ".git")),
        ("inner/.envrc", lambda: box.write("inner/.envrc", "x")),
        ("inner/.envrc", lambda: box.rm("inner", recursive=True)),
        ("inner/.envrc", lambda: box.mv("inner", "t")),
    ):
        with refused("protected", f'add "{entry}" to `unprotect`'):
            action()
    assert contents(top) == before
    box.write("inner/other", "changed")
    assert (top / "inner/other").read_text() == "changed"


@pytest.mark.engines("bubblewrap")
@pytest.mark.parametrize(
    "fields",
    [
        {"path": "t/a"},
        {"content": "x"},
        {"path": "t/a", "content": "x", "files": {"t/b": "x"}},
        {"path": "", "content": "x"},
        {"path": "t/a\0", "content": "x"},
        {"path": "t/new/" + "x" * 256, "content": "x"},
        {"path": "t/a", "content": "x", "encoding": "latin-1"},
        {"files": {"t/a": "eA==", "t/b": "é!"}, "encoding": "base64"},
        {"files": {f"t/{number}": "" for number in range(1001)}},
    ],
)
def test_a_wrong_write_changes_nothing(box, here, fields):
    with refused("bad_request"):
        invoke(box, f.WRITE, **fields)
    assert contents(here) == {}
