"""The two-way sync, with the agent's real service on a second folder in the place of a volume."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import socket
import threading
from dataclasses import replace

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.gateway.workspace_sync import synced_folder
from sandbox_kernel.gateway.workspace_sync.client import GuestSyncClient
from sandbox_kernel.gateway.workspace_sync.reconcile import conflict_name
from sandbox_kernel.gateway.workspace_sync.sync_pass import CONFLICT, OVER_LIMIT, SyncBudget, SyncReport
from sandbox_kernel.guest.files import sync
from sandbox_kernel.hostfs.safe_dir import CASE_COLLISION
from sandbox_kernel.hostfs.write_history import inode_of
from sandbox_kernel.planning import SyncedVolume
from sandbox_kernel.planning.masking import MaskedFiles, SharedFolder
from sandbox_kernel.store.saved_policy import KeyRecords
from sandbox_kernel.wire import records
from sandbox_kernel.wire.aio import SocketDuplex
from sandbox_kernel.wire.mux import ProtocolError
from tests.support.caseless import ignore_case


class GuestEnd:
    """`meddle` sees each record that the agent sends, and returns what is to go in its place."""

    def __init__(self, connection, rig):
        self._connection, self._file, self._rig = connection, connection.makefile("rb"), rig

    def read_record(self):
        if not (head := self._file.read(records.HEADER.size)):
            raise EOFError
        kind, size = records.HEADER.unpack(head)
        return kind, self._file.read(size)

    def read_json(self):
        request = json.loads(self.read_record()[1])
        self._rig.on_request(request.get("action"))
        return request

    def write(self, data):
        self._connection.sendall(self._rig.meddle(data))

    def serve(self):
        with self._connection, self._file, contextlib.suppress(EOFError, OSError):
            sync.serve(self, self.read_json())


class Rig:
    def __init__(self, folder, loop, monkeypatch):
        self.here, self.there, self.replaced = folder / "here", folder / "there", folder / "replaced"
        self.here.mkdir()
        self.there.mkdir()
        monkeypatch.setattr(SyncedVolume, "agent_path", str(self.there))
        self.synced = SyncedVolume(
            str(self.here), "v", True, inode_of(self.here.stat()), is_user_folder=True, keeps_replaced=True
        )
        self.account, self.pair, self.far = SyncBudget(self.replaced, 1 << 20), synced_folder.SyncedFolder(), None
        self.meddle, self.on_request, self._loop = lambda data: data, lambda action: None, loop
        self.masked = None

    async def open(self, service, request):
        ours, theirs = socket.socketpair()
        threading.Thread(target=GuestEnd(theirs, self).serve, daemon=True).start()
        channel = SocketDuplex(*await asyncio.open_connection(sock=ours))
        await channel.write(records.json_record(request))
        return channel

    def new_box(self):
        if self.far:
            self._loop.call_soon_threadsafe(self.far.close)
        self.pair.close()
        self.far = None

    def sync(self):
        """What the user would be told."""
        self.far = self.far or asyncio.run_coroutine_threadsafe(GuestSyncClient.open(self), self._loop).result()
        report = SyncReport()
        self.pair.sync(self.synced, self.far, self.account, report, [], self.masked)
        return {what: paths for what, paths in report.events.items() if paths}

    def begin(self, files):
        for name, text in files.items():
            put(self.here / name, text)
        assert self.sync() == {}

    def agreed(self):
        assert contents(self.here) == contents(self.there)
        return contents(self.here)


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def contents(top):
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


@pytest.fixture
def rig(tmp_path, monkeypatch):
    loop = asyncio.new_event_loop()
    rig = Rig(tmp_path.resolve(), loop, monkeypatch)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield rig
    rig.new_box()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_changes_and_deletions_cross_both_ways_and_what_is_replaced_is_kept(rig):
    odd = os.fsdecode(b"new/\xff \n\xc3\xa9")
    rig.begin({"a": "1", "b": "2", "c": "3", "d/e": "4", "run": "5"})
    put(rig.here / "a", "host")
    (rig.here / "b").unlink()
    put(rig.there / "c", "guest")
    put(rig.there / odd, "x" * 300_000)
    shutil.rmtree(rig.there / "d")
    (rig.there / "run").chmod(0o6777)
    assert rig.sync() == {}
    assert rig.agreed() == {"a": "host", "c": "guest", odd: "x" * 300_000, "run": "5"}
    assert (not (rig.here / "d").exists(), (rig.here / "run").stat().st_mode & 0o7777) == (True, 0o755)
    put(rig.there / "c", "guest again")
    rig.sync()
    assert sorted(contents(rig.replaced).values()) == ["3", "4", "5"]


def test_on_a_disk_that_ignores_case_no_other_spelling_leads_into_what_is_the_users(rig, monkeypatch):
    ignore_case(rig.here, monkeypatch)
    mine = {"caf\u00e9/venv/pyvenv.cfg": "", "caf\u00e9/venv/lib/a.py": "", "notes": "mine", "data/a": "a"}
    rig.begin(mine)
    refused = ["caf\u00e9/VENV/lib/evil.pth", "cafe\u0301/venv/lib/evil.pth", "NOTES"]
    for name in (*refused, "data/B"):
        put(rig.there / name, "guest")
    assert set(refused) <= set(rig.sync()[f"Could not be synced ({CASE_COLLISION})"])
    assert contents(rig.here) == mine | {"data/B": "guest"}
    assert {contents(rig.there)[name] for name in refused} == {"guest"}
    (rig.there / "data").rename(rig.there / "Data")
    rig.sync()
    assert {"Data/a", "Data/B"} <= contents(rig.here).keys()


def test_a_conflict_keeps_both_and_a_change_outranks_a_deletion(rig):
    rig.begin(dict.fromkeys(("both.txt", "same", "touched", "host-deleted", "guest-deleted"), "old"))
    for side, text in ((rig.here, "host"), (rig.there, "guest")):
        put(side / "both.txt", text)
        put(side / "same", "new")
        put(side / ("guest-deleted" if side == rig.here else "host-deleted"), text)
        (side / f"{text}-deleted").unlink()
    os.utime(rig.here / "touched", (1, 1))
    put(rig.there / "touched", "guest")
    said = rig.sync()
    (copy,) = said.pop(CONFLICT)
    assert (copy[:14], copy[-4:], said) == (
        "both.conflict-",
        ".txt",
        {synced_folder.REVIVED: ["guest-deleted", "host-deleted"]},
    )
    others = {"same": "new", "touched": "guest", "host-deleted": "guest", "guest-deleted": "host"}
    assert rig.agreed() == {"both.txt": "host", copy: "guest", **others}
    assert len(os.fsencode(conflict_name("\N{SNOWMAN}" * 85, "20250101-000000-abcd"))) < 256


@pytest.mark.parametrize("action", ["get", "change"])
def test_a_write_while_a_file_is_on_its_way_is_not_overwritten(rig, action):
    rig.begin({"f": "old"})
    first, second = (rig.there, rig.here) if action == "get" else (rig.here, rig.there)
    put(first / "f", "first")
    pending = [action]
    rig.on_request = lambda now: now in pending and put(second / "f", f"during {pending.pop()}")
    rig.sync()
    rig.sync()
    assert sorted(rig.agreed().values()) == [f"during {action}", "first"]


def test_jupyter_saving_a_notebook_is_no_conflict(rig):
    rig.begin({"n.ipynb": "one"})
    put(rig.here / ".~n.ipynb", "one")
    put(rig.here / "n.ipynb", "")
    assert rig.sync() == {}
    put(rig.here / "n.ipynb", "two")
    put(rig.here / ".ipynb_checkpoints/n-checkpoint.ipynb", "two")
    assert (rig.sync(), contents(rig.there)) == ({}, {"n.ipynb": "two"})


def test_an_empty_new_box_is_filled_again(rig):
    rig.begin({"a": "1", "d/b": "2"})
    rig.new_box()
    shutil.rmtree(rig.there)
    rig.there.mkdir()
    assert (rig.sync(), rig.agreed()) == ({}, {"a": "1", "d/b": "2"})
    (rig.there / "a").unlink()
    assert (rig.sync(), rig.agreed()) == ({}, {"d/b": "2"})


def test_a_folder_that_cannot_be_read_is_not_an_empty_one(rig, monkeypatch):
    refused = []

    def scandir(path, real=os.scandir):
        if path == os.fsencode(rig.there / "d"):
            refused.append(path)
            raise PermissionError
        return real(path)

    rig.begin({"d/a": "1"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        rig.sync()
    assert refused and contents(rig.here) == {"d/a": "1"}
    assert (rig.sync(), rig.agreed()) == ({}, {"d/a": "1"})


def test_what_the_host_runs_is_never_written_back_unless_it_is_unprotected(rig):
    rig.synced = replace(rig.synced, protected=("tools",), unprotect=(".vscode",))
    rig.begin({".envrc": "mine", ".profile": "mine", "tools/x": "mine"})
    for name in (".envrc", "tools/x", "sub/.GIT/hooks/x", "env/pyvenv.cfg", "env/bin/python", ".vscode/tasks.json"):
        put(rig.there / name, "theirs")
    (rig.there / ".profile").unlink()
    assert rig.sync() == {
        synced_folder.HELD: ["env", "sub/.GIT"],
        synced_folder.UNDONE: [".envrc", ".profile", "tools/x"],
    }
    mine = dict.fromkeys((".envrc", ".profile", "tools/x"), "mine")
    assert contents(rig.here) == {**mine, ".vscode/tasks.json": "theirs"}
    assert mine.items() < contents(rig.there).items()
    assert rig.sync() == {}


def test_only_regular_files_come_back_and_no_link_is_followed(rig):
    put(outside := rig.here.with_name("outside") / "canary", "safe")
    (rig.here / "out").symlink_to(outside.parent)
    rig.begin({})
    assert os.readlink(rig.there / "out") == str(outside.parent)
    (rig.there / "link").symlink_to(outside)
    os.mkfifo(rig.there / "pipe")
    (rig.there / "out").unlink()
    put(rig.there / "out/canary", "theirs")
    assert rig.sync() == {synced_folder.ONLY_FILES: ["link", "pipe"]}
    assert (contents(rig.here), outside.read_text()) == ({"out/canary": "theirs"}, "safe")


def test_a_read_only_workspace_takes_nothing_back(rig):
    rig.synced = replace(rig.synced, writable=False)
    rig.begin({"a": "1", "b": "2"})
    put(rig.there / "a", "theirs")
    put(rig.there / "new", "theirs")
    (rig.there / "b").unlink()
    rig.sync()
    assert rig.agreed() == {"a": "1", "b": "2"}


def test_the_disk_limit_holds_both_ways(rig):
    rig.begin({})
    for name in "ab":
        put(rig.there / name, "x" * 600_000)
    assert (rig.sync(), list(contents(rig.here))) == ({OVER_LIMIT: ["b"]}, ["a"])
    (rig.there / "a").unlink()
    assert (rig.sync(), list(rig.agreed())) == ({}, ["b"])
    put(rig.here / "big", "x" * 2_000_000)
    put(rig.there / "small", "still comes back")
    with pytest.raises(SandboxError, match="the limit is 1MiB"):
        rig.sync()
    assert ((rig.here / "small").exists(), (rig.there / "big").exists()) == (True, False)


def test_a_workspace_that_is_renamed_is_followed_and_its_successor_is_left_alone(rig):
    rig.begin({"a": "1"})
    renamed = rig.here.rename(rig.here.with_name("renamed"))
    rig.here.mkdir()
    put(rig.there / "b", "2")
    rig.sync()
    assert (contents(renamed), contents(rig.here)) == ({"a": "1", "b": "2"}, {})
    rig.new_box()
    with pytest.raises(SandboxError, match="no longer the folder"):
        rig.sync()


FILE = [0o100644, 1, 1, 1]


@pytest.mark.parametrize(
    "reply",
    [
        *({"entries": {path: FILE}, "done": True} for path in ("../x", "/x", "a//b", "a\0", "a/" * 200 + "b", "Ā")),
        {"entries": {"x": [0o100644, 1, 1 << 70, 1]}, "done": True},
        {"entries": {}},
        [],
    ],
    ids=lambda reply: ascii(reply)[:30],
)
def test_a_malformed_listing_changes_nothing(rig, reply):
    rig.begin({"a": "1"})
    rig.meddle = lambda _: records.json_record(reply)
    with pytest.raises(ProtocolError):
        rig.sync()
    assert contents(rig.here.parent) == {"here/a": "1", "there/a": "1"}


def test_a_file_that_is_larger_than_listed_stops_at_the_limit(rig):
    rig.begin({})
    put(rig.there / "f", "x")
    rig.meddle = lambda data: records.record(data[0], bytes(100_000)) * 11 if data[0] == records.STDOUT else data
    with pytest.raises(ProtocolError):
        rig.sync()
    assert os.listdir(rig.here) == []


@pytest.mark.parametrize("seed", range(4))
def test_random_work_on_both_sides_ends_alike_and_none_is_lost(rig, seed):
    chance = random.Random(seed)
    for turn in range(25):
        before = {side: contents(side) for side in (rig.here, rig.there)}
        for step in range(chance.randrange(1, 6)):
            path = chance.choice([rig.here, rig.there]).joinpath(*chance.choices("ab", k=chance.randrange(1, 4)))
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            with contextlib.suppress(OSError):
                chance.choice([put, put, lambda *_: None, lambda path, _: path.mkdir()])(path, f"{turn}.{step}")
        new = {text for side, old in before.items() for text in {*contents(side).values()} - {*old.values()}}
        assert set(rig.sync()) <= {CONFLICT, synced_folder.REVIVED}
        assert new <= set(rig.agreed().values())


@pytest.mark.parametrize("change", ["renamed", "left"])
def test_no_key_is_sent_from_a_folder_that_was_renamed_or_that_the_next_plan_leaves(rig, tmp_path, change):
    rig.masked = MaskedFiles(tmp_path / "stand-ins", KeyRecords(tmp_path))
    rig.masked.configure([SharedFolder(str(rig.here), ("/workspace",), True)], (), str(rig.here), "default")
    rig.begin({".env": "TOKEN=canary"})
    assert contents(rig.there)[".env"].startswith("TOKEN=sandbox-secret-")
    if change == "renamed":
        rig.here = rig.here.rename(tmp_path / "renamed")
    else:
        rig.masked.configure([], (), "/elsewhere", "default")
    rig.begin({"new.env": "TOKEN=canary", "plain.env": "N=1"})
    assert contents(rig.there).keys() == {".env", "plain.env"} and "canary" not in str(contents(rig.there))
    assert contents(rig.here) == {".env": "TOKEN=canary", "new.env": "TOKEN=canary", "plain.env": "N=1"}


def test_a_notice_is_repeated_only_for_a_new_path():
    def report(*paths):
        return SyncReport(events={OVER_LIMIT: list(paths)})

    assert report("a", "b").notices(SyncReport()) == [f"{OVER_LIMIT}: a, b."]
    assert report("a", "b").notices(report("a", "b")) == []
    assert report("b").notices(report("a", "b")) == []
    assert report().notices(report("a")) == []
    assert report("b", "c").notices(report("a", "b")) == [f"{OVER_LIMIT}: b, c."]
