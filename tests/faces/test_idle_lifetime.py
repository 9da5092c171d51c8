"""The default lifetime, on a copy of the product whose ten minutes are a few seconds."""

import json
import socket
import time

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.faces.test_gateway import copy_of_the_product
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

IDLE = 4
SERVER = """
import socket, threading
listener = socket.create_server(("127.0.0.1", 8123))
threading.Thread(target=lambda: listener.accept()[0].recv(1), daemon=True).start()
"""
SPINNER = """
import os, threading
def spin():
    while not os.path.exists("stop"):
        pass
threading.Thread(target=spin).start()
"""
UNTIL_STOP = "until [ -e stop ]; do sleep 0.2; done"


@pytest.fixture
def hasty(world):
    lifetime = copy_of_the_product(world) / "gateway/lifecycle/lifetime.py"
    text = lifetime.read_text()
    assert "IDLE_SECONDS = 600.0" in text
    lifetime.write_text(text.replace("IDLE_SECONDS = 600.0", f"IDLE_SECONDS = {IDLE}"))
    return world


def create(world, name):
    """The command runs the copy, and this process does not."""
    return Sandbox.connect(json.loads(world.cli("create", name, "--json").stdout)["id"])


def names():
    return {status.name for status in Sandbox.list()}


def test_work_that_no_call_waits_for_keeps_a_sandbox_and_it_ends_once_that_is_over(hasty):
    create(hasty, "left").exec(f"nohup sh -c '{UNTIL_STOP}' >/dev/null 2>&1 &")
    create(hasty, "thread").run_code(SPINNER)
    visited = create(hasty, "visited")
    visited.run_code(SERVER)
    with socket.create_connection(("127.0.0.1", visited.expose(8123).host_port)):
        create(hasty, "unused").run_code("a_kernel = 'is not work'")
        eventually(lambda: "unused" not in names(), 60)
        assert names() == {"left", "thread", "visited"}
        for folder in hasty.state.glob("workspaces/*"):
            (folder / "stop").touch()
    eventually(lambda: not names(), 60)
    assert f"it had not been used for {IDLE}s" in hasty.cli("exec", "left", "true", status=125).stderr


def test_only_the_default_counts_idle_time(world):
    default, fixed = Sandbox.create("default-life"), Sandbox.create("fixed", lifetime="10m")
    before = default.status(), fixed.status()
    assert [status.idle_timeout for status in before] == [600, None]
    assert default.status().expires == before[0].expires  # looking is not using
    for box in (default, fixed):
        box.exec("true")
    assert (default.status().expires > before[0].expires, fixed.status().expires) == (True, before[1].expires)
    assert "if unused" in world.cli("status", "default-life").stdout
    assert "if unused" not in world.cli("status", "fixed").stdout

    assert default.extend("1h").expires == pytest.approx(time.time() + 4200, abs=30)
    with pytest.raises(SandboxError, match="24h at most"):
        default.extend("23h")
    assert world.json("extend", "fixed", "1m")["expires"] == pytest.approx(before[1].expires + 60, abs=1)
