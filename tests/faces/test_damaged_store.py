"""Jupyter with a store that is damaged, locked, too new or on a full disk: files can be saved, and guards hold."""

import contextlib
import json
import shutil
import sqlite3
import time

import nbformat
import pytest

from tests.support.damage import DAMAGES, fill, locked, remount, small_disk
from tests.support.jupyter import Socket
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PLAIN = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}


@pytest.fixture
def home(world):
    """A notebook in a folder that no guest has had, and one that a guest planted beside a link that it made."""
    (world.home / "unrelated").mkdir()
    (world.home / "secret").write_text("CANARY")
    for path in ("unrelated/plain.ipynb", "project/template.ipynb"):
        nbformat.write(nbformat.v4.new_notebook(metadata=PLAIN), world.home / path)
    return lambda: world.guest(f"cp template.ipynb planted.ipynb; ln -s {world.home}/secret link")


def contents(server, method, path, body=None):
    response = server.request(method, f"api/contents/{path}", body)
    assert response.ok, response.text
    return response.json() if response.text else None


def opens_on(server, path):
    return contents(server, "GET", path)["content"]["metadata"]["kernelspec"]["name"]


def check_daily_work(world, server):
    """Save, list, open, save as, duplicate, rename and delete, in both folders."""
    for folder in ("unrelated", "project"):
        notebook = nbformat.v4.new_notebook(metadata={**PLAIN, "saved": time.time()})
        for name in ("plain", "saved-as"):
            contents(server, "PUT", f"{folder}/{name}.ipynb", {"type": "notebook", "content": notebook})
            assert nbformat.read(world.home / folder / f"{name}.ipynb", 4) == notebook
            assert opens_on(server, f"{folder}/{name}.ipynb") == "python3"
        contents(server, "POST", f"{folder}/plain.ipynb/checkpoints")
        copy = contents(server, "POST", folder, {"copy_from": f"{folder}/saved-as.ipynb"})["path"]
        contents(server, "PATCH", copy, {"path": f"{folder}/renamed.ipynb"})
        assert "renamed.ipynb" in [entry["name"] for entry in contents(server, "GET", folder)["content"]]
        for name in ("saved-as", "renamed"):
            contents(server, "DELETE", f"{folder}/{name}.ipynb")


def check_guards(server):
    assert server.request("GET", "files/project/link").status_code == 403
    assert server.open_session("project/planted.ipynb", "python3").status_code >= 400
    assert "python3" not in [kernel["name"] for kernel in server.request("GET", "api/kernels").json()]


def test_work_goes_on_with_a_damaged_or_locked_store_and_doctor_repairs_it(world, home):
    home()
    server = world.server(root=world.home)
    kernel = server.start_kernel("project/running.ipynb")
    kernel.run("import os; x = 5; open(os.path.expanduser('~/kept'), 'w').close()")
    world.cli("create", "ending", "--workspace", world.workspace)
    store = world.state / "store.sqlite"
    with locked(store):
        check_daily_work(world, server)
        check_guards(server)

    for name in ("store", "catalog", "links", "history", "network", "metrics"):
        (world.state / f"{name}.sqlite").write_bytes(b"damaged" * 1000)
    check_daily_work(world, server)
    check_guards(server)
    assert opens_on(server, "project/planted.ipynb") == "sandboxed-python"
    assert kernel.run("print(x)").endswith("5")
    assert "doctor --fix" in server.open_session("project/second.ipynb").json()["message"]
    world.cli("destroy", "ending")
    assert world.cli("doctor", status=1).stdout.count("FAIL  store") == 6

    assert world.cli("doctor", "--fix").stderr.count("The damaged file is kept as") == 6
    check_guards(server)
    assert kernel.run("print(x, os.path.exists(os.path.expanduser('~/kept')))").endswith("5 True")
    assert server.start_kernel("project/second.ipynb").run("print(1)") == "1"
    eventually(lambda: world.cli("create", "ending", status=None).returncode == 0)
    assert server.open_session("unrelated/plain.ipynb", "python3").status_code == 201


def test_kept_packages_outlast_a_damaged_catalog_a_restart_and_a_prune(world):
    server = world.server()
    kernel = server.start_kernel()
    kernel.run("!touch ~/kept")
    catalog = world.state / "catalog.sqlite"
    DAMAGES["emptied"](catalog)
    server.request("POST", f"{kernel.path}/restart")
    assert "doctor --fix" in world.cli("prune", status=1).stderr
    server.request("DELETE", kernel.path)
    world.cli("doctor", "--fix")
    world.cli("prune")
    kernel = server.start_kernel()
    assert kernel.run("!test -e ~/kept && echo there").endswith("there")

    shutil.rmtree(world.state / "backups")
    DAMAGES["removed"](catalog)
    assert "recovered-ID" in world.cli("doctor", "--fix").stderr
    world.cli("prune")
    (volume,) = [
        volume["name"]
        for volume in json.loads(world.cli("volume", "list", "--json").stdout)["volumes"]
        if volume["used"]
    ]
    assert "in use" in world.cli("volume", "delete", volume, status=1).stderr
    assert kernel.run("!test -e ~/kept && echo there").endswith("there")


def make_too_new(store):
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 99")


def test_with_no_record_to_read_files_are_saved_and_everything_is_suspect(world, home):
    home()
    world.cli("gateway", "stop")
    store = world.state / "store.sqlite"
    sound = store.read_bytes()
    make_too_new(store)
    server = world.server(root=world.home)
    check_daily_work(world, server)
    check_guards(server)
    assert "newer sandbox-kernel" in server.request("GET", "api/contents/project/link").json()["message"]

    shutil.rmtree(world.state / "backups")
    DAMAGES["zeroed"](store)
    check_daily_work(world, server)
    check_guards(server)
    assert "doctor --fix" in server.open_session("unrelated/plain.ipynb", "python3").json()["message"]
    planted = contents(server, "GET", "project/planted.ipynb")
    contents(server, "PUT", "project/planted.ipynb", planted)

    store.write_bytes(sound)
    eventually(lambda: opens_on(server, "project/planted.ipynb") == "sandboxed-python")
    assert opens_on(server, "unrelated/plain.ipynb") == "python3"


def test_a_repair_with_no_backup_leaves_the_guards_closed_also_to_a_running_guest(world, home):
    home()
    server = world.server(root=world.home)
    kernel = server.start_kernel("project/running.ipynb")
    shutil.rmtree(world.state / "backups")
    DAMAGES["zeroed"](world.state / "store.sqlite")
    assert "may be lost" in world.cli("doctor", "--fix").stderr
    kernel.run(f"!ln -s {world.home}/secret later")
    check_guards(server)
    assert server.request("GET", "files/project/later").status_code == 403
    (settings := world.workspace / "sandbox.toml").touch()
    refusal = world.cli("create", "box", env={**world.env, "JUPYTER_SANDBOX_CONFIG": str(settings)}, status=1)
    assert "has been able to write" in refusal.stderr

    server.request("DELETE", kernel.path)
    time.sleep(0.05)  # files are stamped by a clock that lags a little
    (world.workspace / "mine").symlink_to(world.home / "secret")
    assert server.request("GET", "files/project/mine").text == "CANARY"


def test_a_running_kernel_outlasts_a_full_state_disk(world):
    with small_disk(world.state):
        server = world.server()
        kernel = server.start_kernel()
        kernel.run("import os; x = 5; open(os.path.expanduser('~/kept'), 'w').close()")
        filler = fill(world.state)
        for _ in range(3):
            assert kernel.run("import time; time.sleep(0.5); open('result', 'w').close(); print(x)").endswith("5")
        filler.unlink()
        assert server.request("POST", f"{kernel.path}/restart").ok
        assert Socket(server, kernel.id).run("!test -e ~/kept && echo there").endswith("there")
        server.stop()
        world.cli("gateway", "stop")


def test_work_goes_on_with_a_read_only_or_full_disk_and_a_volume_can_be_deleted(world, home):
    with small_disk(world.state):
        home()
        world.cli("volume", "create", "big")
        world.cli("gateway", "stop")
        remount(world.state, "ro")
        server = world.server(root=world.home)
        check_daily_work(world, server)
        check_guards(server)
        assert "FAIL  store" in world.cli("doctor", status=1).stdout
        world.cli("gateway", "stop")
        server.stop()

        remount(world.state, "rw")
        (world.state / "reserve").rename(reserve := world.state / "set-aside")
        filler = fill(world.state)
        server = world.server(root=world.home)
        check_daily_work(world, server)
        check_guards(server)
        contents(server, "PATCH", "project/planted.ipynb", {"path": "project/moved.ipynb"})
        assert opens_on(server, "project/moved.ipynb") == "sandboxed-python"
        assert "disk is full" in world.cli("create", "box", status=1).stderr
        assert "disk is full" in world.cli("doctor", status=1).stdout

        reserve.rename(world.state / "reserve")
        eventually(lambda: world.cli("volume", "delete", "big", status=None).returncode == 0)
        filler.unlink()
        assert server.start_kernel("project/n.ipynb").run("print(1)") == "1"
        world.cli("doctor")
        server.stop()
        restarted = world.server(root=world.home)
        assert opens_on(restarted, "project/moved.ipynb") == "sandboxed-python"
        restarted.stop()
        world.cli("gateway", "stop")
