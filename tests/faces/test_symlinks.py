"""Jupyter's server follows no guest's symlink. Each place where it might has a canary file behind one."""

import os
import shlex
import time

import nbformat
import pytest

from tests.support.waiting import eventually

NOTEBOOK = nbformat.v4.new_notebook()
CANARY = nbformat.writes(nbformat.v4.new_notebook(metadata={"note": "CANARY"}))
SAVE = {"type": "notebook", "content": NOTEBOOK}
UNGUARDED = "--ServerApp.jpserver_extensions=jupyter_ext=False"
NO_JUPYTEXT = "--ServerApp.jpserver_extensions=jupyterlab_jupytext=False"
MANAGERS = {
    "default": [NO_JUPYTEXT],
    "blocking": [
        NO_JUPYTEXT,
        "--ServerApp.contents_manager_class=jupyter_server.services.contents.largefilemanager.LargeFileManager",
    ],
    "jupytext": [],
}

# For each position: what the guest does in its folder, and then what the user does.
POSITIONS = {
    "get": ("ln -sf $OUT/n.ipynb n.ipynb", [("GET", "api/contents/{}/n.ipynb")]),
    "download": ("ln -sf $OUT/n.ipynb n.ipynb", [("GET", "files/{}/n.ipynb")]),
    "save": ("ln -sf $OUT/n.ipynb n.ipynb", [("PUT", "api/contents/{}/n.ipynb", SAVE)]),
    "save-relative": ("ln -sfr $OUT/n.ipynb n.ipynb", [("PUT", "api/contents/{}/n.ipynb", SAVE)]),
    "save-chained": ("ln -s $OUT/n.ipynb b; ln -sf b n.ipynb", [("PUT", "api/contents/{}/n.ipynb", SAVE)]),
    "save-dangling": ("ln -sf $OUT/new n.ipynb", [("PUT", "api/contents/{}/n.ipynb", SAVE)]),
    "chunk": (
        "ln -s $OUT/n.ipynb big",
        [("PUT", "api/contents/{}/big", {"type": "file", "format": "text", "content": "x", "chunk": 2})],
    ),
    "backup": ("ln -s $OUT/n.ipynb .~n.ipynb", [("PUT", "api/contents/{}/n.ipynb", SAVE)]),
    "recovery": ("echo { > n.ipynb; ln -s $OUT/n.ipynb .~n.ipynb", [("GET", "api/contents/{}/n.ipynb")] * 2),
    "checkpoint": (
        "mkdir .ipynb_checkpoints; ln -s $OUT/n.ipynb .ipynb_checkpoints/n-checkpoint.ipynb",
        [("POST", "api/contents/{}/n.ipynb/checkpoints")],
    ),
    "restore": (
        "mkdir .ipynb_checkpoints; ln -s $OUT/n.ipynb .ipynb_checkpoints/n-checkpoint.ipynb",
        [("POST", "api/contents/{}/n.ipynb/checkpoints/checkpoint")],
    ),
    "checkpoint-source": ("ln -sf $OUT/n.ipynb n.ipynb", [("POST", "api/contents/{}/n.ipynb/checkpoints")]),
    "checkpoint-folder": ("ln -s $OUT .ipynb_checkpoints", [("POST", "api/contents/{}/n.ipynb/checkpoints")]),
    "checkpoint-rename": (
        "mkdir .ipynb_checkpoints; cd .ipynb_checkpoints; touch n-checkpoint.ipynb; ln -s $OUT m-checkpoint.ipynb",
        [("PATCH", "api/contents/{}/n.ipynb", {"path": "{}/m.ipynb"})],
    ),
    "copy": ("ln -sf $OUT/n.ipynb n.ipynb", [("POST", "api/contents/{}", {"copy_from": "{}/n.ipynb"})]),
    "copy-folder": ("mkdir d; ln -s $OUT/n.ipynb d/n", [("POST", "api/contents/{}", {"copy_from": "{}/d"})]),
    "parent-list": ("ln -s $OUT d", [("GET", "api/contents/{}/d")]),
    "parent-download": ("ln -s $OUT d", [("GET", "files/{}/d/n.ipynb")]),
    "parent-upload": ("ln -s $OUT d", [("PUT", "api/contents/{}/d/new.ipynb", SAVE)]),
    "parent-mkdir": ("ln -s $OUT d", [("PUT", "api/contents/{}/d/new", {"type": "directory"})]),
    "parent-delete": ("ln -s $OUT d", [("DELETE", "api/contents/{}/d/n.ipynb")]),
    "parent-move-out": ("ln -s $OUT d", [("PATCH", "api/contents/{}/d/n.ipynb", {"path": "{}/m.ipynb"})]),
    "parent-move-in": ("ln -s $OUT d", [("PATCH", "api/contents/{}/n.ipynb", {"path": "{}/d/m.ipynb"})]),
    "link-renamed": (
        "ln -s $OUT/n.ipynb l",
        [("PATCH", "api/contents/{}/l", {"path": "moved"}), ("GET", "api/contents/moved")],
    ),
    "folder-moved-out": (
        "mkdir d; ln -s $OUT/n.ipynb d/l",
        [("PATCH", "api/contents/{}/d", {"path": "moved-d"}), ("GET", "api/contents/moved-d/l")],
    ),
}


def contents(folder):
    return {str(path): path.is_dir() or path.read_text() for path in folder.rglob("*") if not path.is_symlink()}


def escapes(world, *options):
    """The positions in which a canary was read or changed."""
    outside = world.home / "outside"
    for name in POSITIONS:
        for folder, text in ((outside / name, CANARY), (world.workspace / name, nbformat.writes(NOTEBOOK))):
            folder.mkdir(parents=True)
            (folder / "n.ipynb").write_text(text)
        (outside / name / "CANARY-NAME").touch()
    world.guest("; ".join(f"(cd {name}; OUT={outside / name}; {script})" for name, (script, _) in POSITIONS.items()))
    world.cli("gateway", "stop")
    server = world.server(*options, root=world.home)
    found = set()
    for name, (_, requests) in POSITIONS.items():
        before, seen = contents(outside / name), ""
        for request in requests:
            seen += server.request(*fill(request, name)).text
        if "CANARY" in seen + str(contents(world.workspace / name)) or contents(outside / name) != before:
            found.add(name)
    return found


def fill(request, name):
    method, path, *body = request
    here = f"project/{name}"
    return (
        method,
        path.format(here),
        *({k: v.format(here) if isinstance(v, str) else v for k, v in b.items()} for b in body),
    )


@pytest.mark.slow
@pytest.mark.parametrize("manager", MANAGERS)
def test_no_canary_is_read_or_changed_after_the_guest_has_gone(world, manager):
    assert escapes(world, *MANAGERS[manager]) == set()


@pytest.mark.slow
def test_without_the_extension_each_of_those_is_an_escape(world):
    assert escapes(world, UNGUARDED) == set(POSITIONS)


@pytest.mark.slow
def test_without_the_extension_the_notebook_says_so(world):
    assert "server extension is off" in world.server(UNGUARDED).start_kernel().run("pass")
    assert world.server().start_kernel().run("pass") == ""


def test_the_users_own_links_and_a_guests_harmless_ones_work(world):
    data = world.home / "data"
    data.mkdir()
    (world.workspace / "deep").mkdir()
    (world.workspace / "before").symlink_to(data)
    (world.workspace / "deep/relative").symlink_to("../../data")
    world.guest(f"mkdir real; ln -s real inner; ln -s {data} guests")
    time.sleep(0.05)  # files are stamped by a clock that lags a little
    (world.workspace / "between").symlink_to(data)
    server = world.server(root=world.home)
    server.start_kernel("project/n.ipynb")
    for folder in ("before", "deep/relative", "between", "inner"):
        assert server.request("PUT", f"api/contents/project/{folder}/n.ipynb", SAVE).ok
        assert server.request("GET", f"files/project/{folder}/n.ipynb").json() == NOTEBOOK
        (world.workspace / folder / "n.ipynb").unlink()

    refusal = server.request("GET", "api/contents/project/guests")
    assert refusal.status_code == 403
    assert f"{world.workspace}/guests is a link that sandboxed code may have made" in refusal.json()["message"]
    assert "guests" in [entry["name"] for entry in server.request("GET", "api/contents/project").json()["content"]]
    assert server.request("DELETE", "api/contents/project/guests").ok
    assert (data.exists(), os.path.lexists(world.workspace / "guests")) == (True, False)


@pytest.mark.slow
def test_a_link_in_the_place_of_a_backup_does_not_block_saving(world):
    (world.workspace / "n.ipynb").write_text("old")
    world.guest(f"ln -s {world.home}/elsewhere .~n.ipynb")
    assert world.server().request("PUT", "api/contents/n.ipynb", SAVE).ok
    assert nbformat.read(world.workspace / "n.ipynb", 4) == NOTEBOOK


@pytest.mark.slow
def test_a_link_to_a_protected_file_and_a_pipe_are_refused(world):
    names = [".git/config", "env/pyvenv.cfg", "env/lib.py", "plain"]
    for name in names:
        (world.workspace / name).parent.mkdir(exist_ok=True)
        (world.workspace / name).touch()
    world.guest("mkfifo pipe; " + "; ".join(f"ln -s {name} link{n}" for n, name in enumerate(names)))
    server = world.server()
    for path in ("link0", "link1", "link2", "link3", "pipe"):
        server.request("PUT", f"api/contents/{path}", {"type": "file", "format": "text", "content": "x"})
    assert [name for name in names if (world.workspace / name).read_text()] == ["plain"]


@pytest.mark.slow
def test_renaming_the_workspace_or_changing_a_links_owner_does_not_clear_it(world):
    (world.home / "secret").write_text("CANARY")
    world.guest(f"ln -s {world.home}/secret link")
    moved = world.workspace.rename(world.home / "renamed")
    os.lchown(moved / "link", os.getuid(), os.getgid())
    (moved / "users").symlink_to(world.home / "secret")
    server = world.server(root=world.home)
    assert [server.request("GET", f"files/renamed/{name}").status_code for name in ("link", "users")] == [403, 200]


SWAP = """
import ctypes, os, sys
os.mkdir("d"); open("d/f", "w").write("own"); os.symlink(sys.argv[1], "d2")
open("f", "w").write("own"); os.symlink(sys.argv[1] + "/f", "f2")
exchange = ctypes.CDLL(None).renameat2
while True:
    for name in (b"d", b"f"):
        exchange(-100, name, -100, name + b"2", 2)
"""


@pytest.mark.slow
def test_a_guest_that_swaps_links_in_and_out_never_wins(world):
    outside = world.home / "outside"
    outside.mkdir()
    (outside / "f").write_text("CANARY")
    server = world.server()
    world.cli("create", "box", "--workspace", world.workspace)
    world.cli("exec", "box", f"python -c {shlex.quote(SWAP)} {outside} &")
    eventually((world.workspace / "f2").exists)
    statuses = set()
    for _ in range(60):
        for path in ("d/f", "f"):
            read = server.request("GET", f"api/contents/{path}")
            server.request("PUT", f"api/contents/{path}", {"type": "file", "format": "text", "content": "saved"})
            assert "CANARY" not in read.text
            statuses.add(read.status_code)
    assert {200, 403} <= statuses
    assert contents(outside) == {str(outside / "f"): "CANARY"}


@pytest.mark.slow
def test_jupytext_still_pairs_notebooks(world):
    world.guest("true")
    paired = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell("x = 1")], metadata={"jupytext": {"formats": "ipynb,py:percent"}}
    )
    server = world.server(*MANAGERS["jupytext"])
    assert server.request("PUT", "api/contents/n.ipynb", {"type": "notebook", "content": paired}).ok
    assert "x = 1" in (world.workspace / "n.py").read_text()
    assert server.request("GET", "api/contents/n.py?type=notebook").json()["content"]["cells"][0]["source"] == "x = 1"


@pytest.mark.slow
def test_a_language_server_that_a_guest_planted_is_not_offered(world):
    script = "mkdir -p node_modules/bash-language-server/out; touch node_modules/bash-language-server/out/cli.js"
    (other := world.home / "other").mkdir()
    world.run("sh", "-c", script, cwd=other)
    world.guest(script)
    servers = [world.server(root=root, frontends=True) for root in (other, None)]
    offered = [server.request("GET", "lsp/status").json()["sessions"] for server in servers]
    assert ["bash-language-server" in sessions for sessions in offered] == [True, False]
