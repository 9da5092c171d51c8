"""Files from the command line, from a notebook, and for an agent."""

import asyncio
import json
import os
import subprocess

import pexpect
import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.api import files as f
from sandbox_kernel.api.lifecycle import AgentGrant
from sandbox_kernel.client import Session
from tests.support.files import contents, fill, refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.engines("bubblewrap")


@pytest.fixture(scope="module")
def box(shared_world):
    fill(shared_world.workspace, {".git/config": b"kept"})
    with Sandbox.create("box", workspace=shared_world.workspace) as box:
        box.share()
        yield box


@pytest.fixture
def agent(shared_world, box):
    """Its one root is the workspace, which its guest can write."""
    with Session(AgentGrant(agent="helper", roots=[str(shared_world.workspace)])) as session:
        yield lambda operation, **fields: asyncio.run(session.invoke(operation, {"sandbox": "box", **fields}))


def piped(*arguments, given=b""):
    return subprocess.run(["jupyter-sandbox", *arguments], input=given, capture_output=True, check=True).stdout


def on_a_terminal(line, folder):
    shown, status = pexpect.run(f"sh -c '{line}'", cwd=folder, withexitstatus=True, timeout=120)
    assert status == 0, shown
    return shown


@pytest.mark.slow
def test_the_command_line_pipes_any_bytes_under_any_name(shared_world, box):
    data, name = bytes(range(256)) * 9000, b"-caf\xe9"
    piped("write", "box", "--", name, given=data)
    assert (shared_world.workspace / os.fsdecode(name)).read_bytes() == piped("read", "box", "--", name) == data
    piped("rm", "box", "--", name)
    piped("write", "box", "lines", "1\n2\n3\n")
    assert piped("read", "box", "lines", "--offset", "1", "--limit", "1") == b"2\n"
    failed = shared_world.cli("read", "--json", "box", "--", os.fsdecode(name), status=1)
    assert json.loads(failed.stdout)["error"]["reason"] == "no_such_file"


@pytest.mark.slow
def test_a_terminal_gets_bars_and_no_escape_sequences(shared_world, box):
    folder = fill(shared_world.home / "bars", {"a": bytes(3 << 20)})
    for line in ("upload box a", "download box a b", "write box c < b", "read box c > d", "download box c"):
        assert on_a_terminal(f"jupyter-sandbox {line}", folder).count(b"#] 100%\r\n") == 1, line
    assert contents(folder) == dict.fromkeys("abcd", bytes(3 << 20))
    box.write("odd/\x1b[2J", "\x1b]0;title\x07")
    shown = on_a_terminal("jupyter-sandbox ls box odd && jupyter-sandbox read box odd/\x1b[2J", folder)
    assert b"\x1b" not in shown and rb"\x1b[2J" in shown and rb"\x1b]0;title" in shown


@pytest.mark.slow
def test_a_notebook_writes_a_cell_and_reads_it_but_cannot_reach_the_host(shared_world):
    kernel = shared_world.kernel()
    assert "Wrote 16 bytes to made/a.py" in kernel.run("%%sandbox write made/a.py\nif x:\n    {y} 1\n").stdout
    assert (shared_world.workspace / "made/a.py").read_text() == "if x:\n    {y} 1\n"
    code = "found = %sandbox read -q made/a.py --limit 1\nlisted = %sandbox ls -q made\n"
    assert kernel.run(code + "print(found.content, listed.entries[0]['path'])").stdout == "if x:\n made/a.py\n"
    fill(shared_world.workspace, {"long": bytes(2 << 20)})
    assert "more than 1 MiB" in kernel.run("%sandbox read long").stream("stderr")
    assert "may not call 'download'" in kernel.run(f"%sandbox download made {shared_world.home}/out").stream("stderr")
    assert not (shared_world.home / "out").exists()


def test_an_agent_stays_within_its_roots_whatever_links_its_guest_makes(shared_world, box, agent):
    top, outside = shared_world.workspace, fill(shared_world.home / "outside", {"key": b"mine"})
    box.exec(f"mkdir up && echo a > up/a && ln -s {outside} up/out && ln -s {outside}/key up/key")
    for path, reason in ((outside, "forbidden"), (top / "../outside", "forbidden"), (top / "up/out", "guest_link")):
        for operation, fields in (
            (f.UPLOAD, {"source": path, "target": "~/refused"}),
            (f.SYNC_START, {"source": path, "target": "~/refused"}),
            (f.DOWNLOAD, {"source": "up/a", "target": path}),
        ):
            with refused(reason):
                agent(operation, **fields)
    agent(f.UPLOAD, source=top / "up", target="~/uploaded")
    agent(f.SYNC_START, source=top / "up", target="~/synced")
    agent(f.DOWNLOAD, source="~/uploaded/a", target=top / "down")
    box.exec(f"ln -s {outside} up/later && echo z > up/z")
    eventually(lambda: box.exec("cat ~/synced/z && test -L ~/synced/later").exit_code == 0, 25)
    assert box.exec("cd; grep -rl mine uploaded synced; ls -d refused").stdout == ""
    box.exec(f"mv up was-up && ln -s {outside} up")
    eventually(lambda: agent(f.SYNC_LIST).syncs[0].problems, 25)
    assert [entry.path for entry in box.ls("~/synced") if entry.kind == "file"] == ["~/synced/a", "~/synced/z"]
    assert (top / "down").read_text() == "a\n" and contents(outside) == {"key": b"mine"}
    assert len(agent(f.SYNC_STOP).syncs) == 1


def test_an_agent_neither_sees_nor_stops_the_users_syncs(shared_world, box, agent):
    box.sync_start(fill(shared_world.home / "mine", {"a": b""}), "~/mine")
    assert agent(f.SYNC_LIST).syncs == agent(f.SYNC_STOP).syncs == []
    assert [sync.by for sync in box.sync_stop()] == ["user"]


@pytest.mark.slow
def test_keys_and_settings_within_a_root_are_not_uploaded(shared_world, box):
    keys = fill(shared_world.home / ".ssh", {"id": b"made up"})
    with Session(AgentGrant(agent="wide", roots=[str(shared_world.home)])) as session, refused("forbidden", "keys"):
        asyncio.run(session.invoke(f.UPLOAD, {"sandbox": "box", "source": keys / "id", "target": "~/id"}))
    with Sandbox.create() as other:
        assert {".ssh", ".jupyter"} <= {item.path for item in other.upload(shared_world.home, "all").skipped}
        assert other.exec("ls -d all/project all/.ssh").stdout == "all/project\n"
        other.upload(keys / "id")
        assert other.read("id") == "made up"


@pytest.mark.slow
def test_an_agent_cannot_upload_the_file_that_a_secret_comes_from(shared_world, box):
    root = fill(shared_world.home / "root", {"key": b"a-made-up-value", "notes": b"fine"})
    shared_world.configure(f'[profiles.keyed.secrets.KEY]\nfrom_file = "{root}/key"\nhosts = ["api.example.test"]')
    with Sandbox.create(profile="keyed") as keyed, Session(AgentGrant(agent="any", roots=[str(root)])) as session:
        keyed.share()
        with refused("forbidden", "secrets"):
            asyncio.run(session.invoke(f.UPLOAD, {"sandbox": keyed.id, "source": root / "key"}))
        asyncio.run(session.invoke(f.UPLOAD, {"sandbox": keyed.id, "source": root}))
        assert [entry.path for entry in keyed.ls("root")] == ["root/notes"]


def test_a_shared_workspace_is_not_synced_into_itself_nor_its_protected_files_uploaded_over(shared_world, box):
    for target in (".", "copy", "/workspace/copy/deeper"):
        with refused("bad_request", "no sync"):
            box.sync_start(shared_world.workspace, target)
    project = fill(shared_world.home / "other", {".git/config": b"new", "first": b""})
    with refused("protected", "`unprotect`"):
        box.upload(project, ".")
    assert not {"first", "copy"} & set(os.listdir(shared_world.workspace))
    assert box.upload(project).files == 2


def test_reads_and_writes_are_events(shared_world, box):
    box.write("told", "123")
    box.read("told")
    box.download("told", shared_world.home / "told")
    box.upload(shared_world.home / "told")
    told = [(event.kind, event.details["size"]) for event in box.events() if event.details.get("path") == "told"]
    assert told == [("file-written", 3), ("file-read", 3), ("file-read", 3), ("file-written", 3)]
