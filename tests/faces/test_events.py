"""Events, usage and info, as users, guests, agents and Jupyter's clients get them."""

import asyncio
import json
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import websocket

import sandbox_kernel
from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.api import telemetry
from sandbox_kernel.client import Session
from tests.faces.test_gateway import copy_of_the_product
from tests.support.internet import FETCH
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SECRET = "sk-0123456789abcdef"


def call(session, operation, **fields):
    return asyncio.run(session.invoke(operation, fields))


def kinds(events):
    return [event.kind for event in events]


def test_a_sandboxs_life_is_recorded_and_outlasts_its_gateway(world, internet):
    internet.api("a.test:80")
    internet.configure(allow_net=["a.test"])
    with Sandbox.create("box", secrets={"KEY": {"value": SECRET, "hosts": ["api.test"]}}) as box:
        fetches = "print(len(fetch('http://a.test/bytes?n=50000'))); fetch('http://b.test/')"
        assert box.exec(["python", "-"], stdin=FETCH + fetches).stdout == "50000\n"
        box.exec(f"echo {SECRET}; head -c 1M /dev/zero > file; exit 3")
        box.kill(box.bg("sleep 600").id)
        first, blocked, _, failed, *_ = box.events()
        assert (blocked.by, blocked.details) == ("guest", {"reason": "not_allowed", "host": "b.test", "port": 80})
        assert (failed.details["exit_code"], failed.details["command"][:9]) == (3, "echo ****")
        assert box.events(after=first.id, limit=1) == box.events(kind="permission-violated") == [blocked]
        assert kinds(box.events(limit=1, since="1h")) == ["job-ended"]
        assert box.events(since="2999-01-01") == []
        assert 50_000 < box.stats().received < 51_000
        for wrong in ({"since": "5"}, {"kind": "deletd"}, {"limit": 1001}, {"after": -1}, {"timeout": "soon"}):
            with pytest.raises(SandboxError) as refusal:
                box.events(**wrong)
            assert refusal.value.reason == "bad_request"
        box.reset()
    world.cli("gateway", "stop")
    assert SECRET.encode() not in (world.state / "history.sqlite").read_bytes()
    assert [event["kind"] for event in world.json("events", "box")["events"]] == [
        *("created", "permission-violated", "command-run", "command-run", "command-run"),
        *("terminated", "job-ended", "reset", "deleted"),
    ]
    (used,) = Sandbox.usage("box").sandboxes
    assert used.ended > used.created
    assert min(used.cpu_seconds, used.memory_hours, used.sent) > 0
    assert 50_000 < used.received < 51_000
    with Session() as session:
        for operation, field in ((telemetry.EVENTS, "sandbox"), (telemetry.USAGE, "name")):
            with pytest.raises(SandboxError, match="no record of a sandbox 'bax'"):
                call(session, operation, **{field: "bax"})


def test_a_notebooks_cells_and_refusals_are_events_that_it_can_read(world):
    with Sandbox.create("neighbour") as neighbour:
        kernel = world.kernel()
        kernel.ok("private_code = 1")
        kernel.run("1 / 0")
        kernel.run("silent = 1", silent=True)
        assert kernel.run("%sandbox usage").reply["status"] == "error"
        own = Sandbox.connect(kernel.manager.kernel_id)
        assert own.run_code("private_code + 1").text == "2"
        found = kernel.value("found.events", "found = %sandbox events -q")
        assert {event["kernel_id"] for event in found} == {kernel.manager.kernel_id}
        assert [(e["kind"], e["by"], e["details"].get("cell"), e["details"].get("status")) for e in found] == [
            ("created", "user", None, None),
            ("executed", "user", 1, "ok"),
            ("executed", "user", 2, "error"),
            ("permission-violated", "guest", None, None),
            ("executed", "user", 3, "error"),
            ("executed", "user", None, None),
        ]
        assert "private_code = 1" not in json.dumps(found)
        shown = kernel.ok("%sandbox stats\n%sandbox health\n%sandbox events --follow --timeout 0.1 --kind created")
        assert "<table>" in shown.of("display_data")[0]["data"]["text/html"]
        assert shown.stdout.startswith("Healthy.")
        assert "created  user" in shown.stdout
        assert kinds(neighbour.events()) == ["created"]


def test_followers_get_each_event_once_from_any_gateway(world):
    copy_of_the_product(world)  # as after an upgrade, the command has one gateway and this process another
    world.cli("create", "older")
    del os.environ["PYTHONPATH"]
    older = Sandbox.connect("older")
    command = ["jupyter-sandbox", "events", "older", "--follow", "--json"]
    with (
        Session() as session,
        ThreadPoolExecutor() as threads,
        subprocess.Popen(command, stdout=subprocess.PIPE) as cli,
    ):
        try:
            items = []

            def listen(event):
                items.append(event.item)
                if event.item and event.item["kind"] == "deleted":
                    raise EOFError

            assert json.loads(cli.stdout.readline())["kind"] == "created"
            following = threads.submit(asyncio.run, session.invoke(telemetry.ALL_EVENTS, {"timeout": 60}, listen))
            waiting = threads.submit(older.events, kind="command-run", follow=True, timeout=60)
            eventually(lambda: items, 60)
            assert len(world.gateways()) == 2
            older.exec("true")
            assert kinds(waiting.result()) == ["command-run"]
        finally:
            older.destroy()
        assert isinstance(following.exception(), EOFError)
        assert [item["kind"] for item in items[1:]] == ["command-run", "deleted"]
        assert [json.loads(cli.stdout.readline())["kind"] for _ in range(2)] == ["command-run", "deleted"]
        assert (json.load(cli.stdout)["events"], cli.wait()) == ([], 0)


def test_an_end_with_the_gateway_says_why(world):
    orphan = Sandbox.create("orphan")
    orphan.events()
    world.gateways()[0].kill()
    eventually(lambda: all(used.ended for used in Sandbox.usage().sandboxes), 30)
    assert world.json("events", "orphan")["events"][-1]["details"]["cause"] == "gateway lost"
    assert "its gateway crashed or was killed" in world.cli("status", "orphan", status=1).stderr


def test_info_holds_nothing_private_and_starts_no_box(world):
    world.configure(
        '[regions.lab]\nengine = "docker"\nhost = "unix:///private/place.sock"\n[ceiling]\nmemory = "1GiB"', cpus=1
    )
    found = world.json("info")
    assert (found["version"], found["regions"]) == (sandbox_kernel.__version__, ["lab"])
    assert {engine["name"]: engine["found"] for engine in found["engines"]} == {"bubblewrap": True, "docker": False}
    assert (found["limits"]["memory"], found["limits"]["cpus"]) == (1 << 30, 1)
    assert found["pool"] == {"available": True, "warm": 0, "kernels": 0, "memory": 0, "hits": 0, "misses": 0}
    assert "/" not in json.dumps(found)
    assert (world.leftovers(), Sandbox.usage().sandboxes) == ([], [])


def test_jupyter_passes_events_on_and_needs_no_gateway(world):
    world.set_pool('pool = 0\nidle = "200ms"')  # with a pool, the server would start a gateway and keep it up
    with Sandbox.create("earlier"):
        pass
    eventually(lambda: not world.gateways(), 30)
    server = world.server()
    url = f"ws{server.url.removeprefix('http')}api/events/subscribe"
    socket = websocket.create_connection(url, header=[f"Authorization: token {server.token}"], timeout=60)
    assert not world.gateways()
    for name in ("first", "second"):
        with Sandbox.create(name) as box:
            box.exec("true")
        found = [json.loads(socket.recv()) for _ in range(3)]
        assert [event["kind"] for event in found] == ["created", "command-run", "deleted"]
        assert {(e["schema_id"], e["name"], e["sandbox"]) for e in found} == {
            ("urn:sandbox-kernel:event:v1", name, box.id)
        }
        eventually(lambda: not world.gateways(), 30)
    socket.close()
    assert "Traceback" not in server.log.read_text()


def test_a_guests_flood_is_bounded_and_costs_no_other_event(world):
    flood = "import socket\nfor n in range(2500):\n  try: socket.gethostbyname(f'h{n}.test')\n  except OSError: pass"
    with Sandbox.create() as quiet, Sandbox.create() as loud:
        quiet.write("note", "text")
        quiet.read("note")
        loud.exec(["python", "-c", flood], timeout=200)
    with Session() as session:
        assert kinds(call(session, telemetry.EVENTS, sandbox=quiet.id).events) == [
            *("created", "file-written", "file-read", "deleted")
        ]
        events, cursor = [], 0
        while (page := call(session, telemetry.EVENTS, sandbox=loud.id, after=cursor, limit=1000)).events:
            events, cursor = events + page.events, page.cursor
    counts = Counter(kinds(events))
    assert (counts["created"], counts["command-run"], counts["deleted"]) == (1, 1, 1)
    assert 1000 <= counts["permission-violated"] <= 2000
