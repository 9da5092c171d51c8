"""The gateway as a process, and what a hostile guest can do to it."""

import os
import secrets
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

import sandbox_kernel
from sandbox_kernel import Sandbox
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.client.gateway_log import problems_in
from sandbox_kernel.hostfs.write_history import WriteWindow
from sandbox_kernel.policy.host_resources import MountSpec
from sandbox_kernel.policy.rules import Rule, RuleOverrides
from sandbox_kernel.store import saved_policy
from sandbox_kernel.store.saved_policy import saved_mounts
from sandbox_kernel.store.store import Store
from sandbox_kernel.store.write_history import GuestWriteHistory
from tests.support.sandboxes import sh
from tests.support.waiting import eventually
from tests.support.world import has_ended, processes_with

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_forks")]


def test_ten_racing_starters_get_one_gateway(world):
    racers = [subprocess.Popen(["jupyter-sandbox", "create", f"box{n}"], stdout=subprocess.DEVNULL) for n in range(10)]
    assert [racer.wait(120) for racer in racers] == [0] * 10
    assert (len(world.gateways()), len(world.sandboxes())) == (1, 10)


def test_it_stays_while_needed_and_exits_when_idle(world):
    world.configure('[gateway]\nidle = "1s"')
    world.cli("create", "box")
    (gateway,) = world.gateways()
    assert world.cli("exec", "box", "sleep 2; echo still").stdout == "still\n"
    world.cli("destroy", "box")
    eventually(lambda: has_ended(gateway))
    assert sorted(path.suffix or path.name for path in world.root.glob("sandbox-kernel-*/*/*")) == [".log", "lock"]


def test_it_inherits_nothing_from_its_starter(world):
    world.configure(pass_env=["WHO"])
    (world.workspace / "msgspec.py").write_text("open('imported', 'w')")
    world.cli("create", "first", env={**world.env, "WHO": "first", "UNNAMED": "CANARY"})
    world.cli("create", "second", env={**world.env, "WHO": "second"})
    assert [world.cli("exec", name, "echo $WHO").stdout for name in ("first", "second")] == [
        "first\n",
        "second\n",
    ]
    (gateway,) = world.gateways()
    assert not {"WHO", "UNNAMED", "HOME"} & set(gateway.environ())
    assert (gateway.cwd(), (world.workspace / "imported").exists()) == ("/", False)


def test_after_an_upgrade_the_old_gateway_drains(world):
    code = copy_of_the_product(world)
    world.cli("create", "old")
    (code / "__init__.py").touch()
    world.cli("create", "new")
    assert len(world.gateways()) == 2
    assert [world.cli("exec", name, "echo here").stdout for name in ("old", "new")] == ["here\n"] * 2
    assert "already" in world.cli("create", "old", status=1).stderr
    world.cli("gateway", "stop")
    assert (world.gateways(), world.leftovers()) == ([], [])


def test_a_runtime_folder_that_others_can_enter_is_refused(world):
    folder = world.root / f"sandbox-kernel-{os.getuid()}"
    folder.mkdir(0o755)
    assert "not a folder private to you" in world.cli("create", "box", status=1).stderr
    folder.chmod(0o700)
    world.cli("create", "box")


def test_a_store_from_a_newer_release_is_refused_and_left_alone(world):
    world.state.mkdir(parents=True)
    with sqlite3.connect(world.state / "store.sqlite") as store:
        store.execute("PRAGMA user_version = 999")
    before = (world.state / "store.sqlite").read_bytes()
    assert "newer sandbox-kernel" in world.cli("create", "box", status=1).stderr
    assert (world.state / "store.sqlite").read_bytes() == before


def test_a_store_of_format_1_opens(world):
    world.state.mkdir(parents=True)
    with sqlite3.connect(world.state / "store.sqlite") as store:
        store.executescript((Path(__file__).parents[1] / "formats/store-1.sql").read_text())
    world.cli("create", "box")
    opened = Store(RuntimePaths.locate())
    assert GuestWriteHistory(opened).windows("/home/example/project", (0, 0)) == [WriteWindow(1700000000, 1700000060)]
    assert (
        GuestWriteHistory(opened).protected_holding("/home/example/project/.git/config") == "/home/example/project/.git"
    )
    assert saved_mounts(opened, ["/home/example/project"]) == [MountSpec("/srv/data", "/data", "ro")]
    assert saved_policy.grants(opened, "/home/example/project", "default") == (Rule("a.test"),)
    assert saved_policy.restrictions(opened, "kernel-of-old") == RuleOverrides(revoked=(Rule("b.test"),), locked=True)
    with sqlite3.connect(world.state / "store.sqlite") as store:
        assert store.execute("SELECT name FROM sandboxes ORDER BY created").fetchall() == [
            ("elsewhere",),
            ("box",),
        ]


# Stands in for the agent's code, which a hostile guest could take over: it can write to the stream.
LEAKY_AGENT = """
    def leak():
        while True:
            with open("/tmp/stream", "rb") as fifo:
                os.write(outgoing, fifo.read())
    os.mkfifo("/tmp/stream")
    in_background(leak)
    threading.stack_size("""


def copy_of_the_product(world):
    """From here on, commands run this copy."""
    code = world.root / "code/sandbox_kernel"
    shutil.copytree(Path(sandbox_kernel.__file__).parent, code)
    # An editable install's import hook comes after the path, so the copy wins.
    os.environ["PYTHONPATH"] = str(code.parent)
    return code


@pytest.mark.engines("bubblewrap", "docker")
def test_a_bad_frame_ends_that_box_only(engine_world):
    agent = copy_of_the_product(engine_world) / "guest/agent/main.py"
    agent.write_text(agent.read_text().replace("\n    threading.stack_size(", LEAKY_AGENT))
    for name in ("hostile", "neighbour"):
        engine_world.cli("create", name)
    hostile, neighbour = Sandbox.connect("hostile"), Sandbox.connect("neighbour")
    sh(neighbour, "touch /tmp/kept")
    sh(hostile, "touch ~/kept /tmp/lost")
    attack = "import time; open('/tmp/stream', 'wb', 0).write(b'\\xff' * 64); time.sleep(20)"
    assert "unknown kind 255" in engine_world.cli("exec", "hostile", "--", "python", "-c", attack, status=125).stderr
    assert sh(neighbour, "test -e /tmp/kept && echo same box") == "same box\n"
    assert sh(hostile, "ls ~; test ! -e /tmp/lost") == "kept\n"


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_last_words_of_a_box_are_logged_as_text_if_it_ends_by_itself(world, is_killed):
    with Sandbox.create() as box:
        marker = f"600.{secrets.randbelow(10**9)}"
        box.exec(f"setsid sleep {marker} >/dev/null 2>&1 &")
        (orphan,) = eventually(lambda: [p for p in processes_with(f"sleep {marker}") if p.name() == "sleep"])
        agent = orphan.parent()
        Path(f"/proc/{agent.pid}/fd/2").write_text("File x\nValueError: \x1b[2J\n")
        assert box.exec("echo alive").stdout == "alive\n"
        if is_killed:
            agent.kill()
            eventually(lambda: box.status().state == "stopped")
        (log,) = world.root.glob("sandbox-kernel-*/*/*.log")
    said = [line.partition("It last said: ")[2] for line in problems_in(log.read_bytes()).splitlines()]
    assert said == [r"File x\nValueError: \x1b[2J"] * is_killed
