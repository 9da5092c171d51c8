"""Child sandboxes and peer links, with real boxes. Servers are local, or in the sandboxes themselves."""

import contextlib
import json
import os
import sys

import psutil
import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.wire.records import API_SOCKET, PROXY_PORT
from tests.support.agents import Agent
from tests.support.internet import FETCH, Internet
from tests.support.sandboxes import refusal
from tests.support.waiting import eventually

slow = pytest.mark.slow
on_one = pytest.mark.engines("bubblewrap")
on_both = pytest.mark.engines("bubblewrap", "docker", "kubernetes")

SERVER = """
import socket, sys, threading
def serve(client):
    with client:
        while data := client.recv(1 << 16):
            if data.startswith(b"GET"):
                return client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + sys.argv[1].encode())
            client.sendall(data)
listeners = [socket.create_server((sys.argv[2], port)) for port in (8000, 8001)]
def accept(listener):
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],)).start()
threading.Thread(target=accept, args=(listeners[1],)).start()
print("up", flush=True)
accept(listeners[0])
"""
HOLD = """
import socket, sys
held = socket.create_connection((sys.argv[1], int(sys.argv[2])))
if sys.argv[2] == "8000":
    held.sendall(b"ping")
    assert held.recv(4) == b"ping"
print("up", flush=True)
held.recv(1)
"""
CALL = """
import http.client, json, socket, sys
connection = http.client.HTTPConnection("gateway")
connection.sock = socket.socket(socket.AF_UNIX)
connection.sock.connect(sys.argv[1])
for operation, request in json.loads(sys.argv[2]):
    connection.request("POST", "/operations/" + operation, json.dumps(request))
    print(connection.getresponse().read().decode().splitlines()[-1])
"""


@pytest.fixture
def net(shared_world):
    """`net.spawning(...)` writes the settings, with that spawn policy. What a test leaves is destroyed."""
    with Internet(shared_world) as net:

        def spawning(policy="", more="", **profile):
            net.configure(f"spawn = {{ {policy} }}\n{more}", **{"allow_net": [], **profile})

        net.spawning = spawning
        yield net
    for status in Sandbox.list():
        if not status.parent:
            Sandbox.connect(status.id).destroy(wipe=status.workspace_mode == "none")


def names():
    return [status.name for status in Sandbox.list()]


def fetch(box, *urls, direct=False):
    """Each body, or None."""
    headers = "{'X-Api-Key': os.environ.get('KEY', 'none')}"
    code = f"{FETCH}\nfor url in {urls!r}: print(fetch(url, {headers}, direct={direct}).replace(chr(10), ' '))"
    lines = box.exec(["python", "-c", code]).stdout.splitlines()
    return [None if line.startswith("failed") else line for line in lines]


def started(box, code, *arguments):
    job = box.bg(["python", "-c", code, *arguments])
    eventually(lambda: "up" in box.logs(str(job.id)).output, 30)
    return lambda: box.logs(str(job.id)).job.state != "running"


def serve(box, address="127.0.0.1"):
    started(box, SERVER, box.name, address)


def as_guest(box, *calls):
    """Each reply, or its error."""
    printed = box.exec(["python", "-c", CALL, API_SOCKET, json.dumps(calls)], timeout=120).stdout
    return [reply.get("result") or reply["error"] for reply in map(json.loads, printed.splitlines())]


@pytest.mark.engines("bubblewrap", "docker", "docker-image", "kubernetes")
def test_a_notebook_spawns_uses_and_destroys_children(net, shared_world):
    net.configure(allow_net=[])
    kernel = shared_world.kernel()
    assert "has no spawn policy" in kernel.run("%sandbox spawn w").stream("stderr")
    (parent,) = names()

    net.spawning('memory = "256MiB", cpus = 0.5, lifetime = "5m"')
    said = kernel.ok("w = %sandbox spawn w --memory 8GiB --env WHO=child").stdout
    assert "Clamped: memory is 256MiB and not 8GiB" in said
    assert kernel.value("w.parent, w.limits['memory']['value'], w.limits['cpus']['value']") == (parent, 256 << 20, 0.5)
    assert kernel.ok("%sandbox exec --sandbox w echo $WHO > ~/made; cat ~/made").stdout == "child\n"
    assert kernel.value("os.path.exists(os.path.expanduser('~/made'))") is False
    assert "[sandbox] Blocked" in kernel.ok("%sandbox exec --sandbox {w.name} getent hosts a.test").stdout
    assert f"{parent}:w  running" in kernel.ok("%sandbox children").stdout
    assert [(status.name, status.parent) for status in Sandbox.list()] == [(parent, None), (f"{parent}:w", parent)]

    assert "except on its children" in kernel.run("%sandbox destroy").stream("stderr")
    kernel.ok("%sandbox destroy w")
    assert names() == [parent]
    kernel.ok("%sandbox spawn")
    kernel.close()
    eventually(lambda: not names() and not shared_world.leftovers(), 30)


@on_one
def test_a_parents_changes_reach_every_descendant_at_once(net):
    api = net.api("api.test:443")
    net.api("a.test:80", "a.test:81", "b.test:80", "c.test:80", "d.test:80")
    hosts = [f"http://{name}.test/" for name in "abcd"]
    net.spawning("depth = 2", allow_net=["a.test", "a.test:81", "b.test", "c.test"])
    box = Sandbox.create("box", secrets={"KEY": {"value": "canary-one", "hosts": ["api.test"]}})
    middle = box.spawn("middle")
    low = middle.spawn("low")
    assert fetch(low, *hosts, "https://api.test/") == ["hello", "hello", "hello", None, "hello"]
    assert len({each.exec("echo $KEY").stdout for each in (box, middle, low)} - {"canary-one\n", "\n"}) == 3

    assert [refusal(low.net_allow, "d.test").reason, refusal(low.net_request, "d.test").reason] == ["above_parent"] * 2
    assert refusal(low.secrets_set, "MORE", "value", ["a.test"]).reason == "forbidden"
    box.net_allow("d.test")
    box.secrets_set("KEY", "canary-two")
    has_ended = started(low, HOLD, "a.test", "81")
    eventually(lambda: low.net_status().open)
    assert box.net_revoke("a.test").closed == 1
    eventually(has_ended)
    assert refusal(low.net_allow, "a.test").reason == "revoked"
    net.spawning("depth = 2", allow_net=["a.test", "c.test"])
    assert fetch(low, *hosts, "https://api.test/") == [None, None, "hello", "hello", "hello"]

    box.net_allow("api.test")
    placeholder = low.exec("echo $KEY").stdout.strip()
    box.secrets_unset("KEY")
    low.env_set({"OLD": placeholder})
    low.exec(["python", "-c", FETCH + "fetch('https://api.test/', {'X-Api-Key': os.environ['OLD']})"])
    assert (api.header("x-api-key"), low.secrets_list()) == (["canary-one", "canary-two", placeholder], [])

    box.net_lock()
    assert (fetch(low, hosts[2]), low.status().locked, box.spawn().status().locked) == ([None], True, True)
    box.destroy(wipe=True)
    assert names() == []


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "kubernetes")
def test_a_link_opens_one_port_one_way_with_the_proxy_or_without(net):
    net.configure(allow_net=[])
    app, db = Sandbox.create("app"), Sandbox.create("db")
    serve(db)
    urls = "http://db.sandbox.internal:8000/", "http://db.sandbox.internal:8001/"
    assert fetch(app, urls[0]) == [None]
    app.net_link(db, 8000)
    assert fetch(app, *urls) == fetch(app, *urls, direct=True) == ["db", None]
    (link,) = app.net_status().links
    assert (link.source, link.target, link.host, link.port) == ("app", "db", db.status().host, 8000)
    assert db.net_status().links == [link]

    has_ended = started(app, HOLD, link.host, "8000")
    assert app.net_unlink("db").closed == 1
    eventually(has_ended)
    assert (fetch(app, urls[0]), refusal(app.net_unlink, "db").reason) == ([None], "no_such_link")
    assert [event.details["removed"] for event in db.events(kind=["linked"])] == [False, True]


@slow
@on_one
def test_a_link_outlasts_boxes_but_not_a_lock_or_its_target(net):
    net.configure(allow_net=[])
    app, db, url = Sandbox.create("app"), Sandbox.create("db"), "http://db.sandbox.internal:8000/"
    app.net_link(db, 8000)
    assert refusal(app.net_link, db, PROXY_PORT).reason == refusal(app.net_link, app, 80).reason == "bad_request"
    assert refusal(app.net_link, "nobody", 80).reason == "not_found"
    app.reset()
    db.reset()
    serve(db, "0.0.0.0")
    assert fetch(app, url) == fetch(app, url, direct=True) == ["db"]
    assert fetch(db, "http://app.sandbox.internal:8000/") == [None]
    (seen, refused) = as_guest(db, ("net-status", {}), ("net-link", {"target": "app", "port": 80}))
    assert (seen["links"][0]["source"], refused["reason"]) == (None, "forbidden")

    db.destroy()
    db = Sandbox.create("db")
    serve(db)
    assert (fetch(app, url), app.net_status().links) == ([None], [])
    app.net_link(db, 8000)
    app.reset()
    serve(app, "0.0.0.0")
    assert (fetch(app, url), fetch(app, url, direct=True)) == (["db"], [None])  # and never its own server

    other = Sandbox.create("other")
    other.net_link(db, 8000)
    has_ended = started(other, HOLD, "db.sandbox.internal", "8000")
    app.net_lock()
    assert (fetch(app, url), fetch(other, url)) == ([None], ["db"])
    assert db.net_lock().closed == 1
    eventually(has_ended)
    assert (fetch(other, url), other.net_status().links[0].blocked) == ([None], True)
    assert refusal(other.net_link, db, 8001).reason == "locked"


@slow
@on_one
def test_a_link_and_children_outlast_a_lost_box(net, shared_world):
    net.spawning()
    db = Sandbox.create("db")
    app = Sandbox.create("app")
    app.net_link(db, 8000)
    (gateway,) = shared_world.gateways()
    boxes = [process for process in gateway.children(recursive=True) if "-S" in process.cmdline()]
    child = app.spawn()
    for process in boxes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: app.status().state == db.status().state == "stopped")
    assert child.exec("echo here").stdout == "here\n"
    assert fetch(app, "http://db.sandbox.internal:8000/") == [None]
    serve(db)
    assert fetch(app, "http://db.sandbox.internal:8000/", direct=True) == ["db"]


@slow
@on_both
def test_a_policy_links_a_family_and_a_child_has_no_link_that_its_parent_lacks(net):
    net.spawning("ports = [8000]")
    box, db = Sandbox.create("box"), Sandbox.create("db")
    one, two = box.spawn("one"), box.spawn("two")
    for each in (box, db, one):
        serve(each)
    urls = [f"http://{host}.sandbox.internal:8000/" for host in ("box", "one.box", "db")]
    assert fetch(two, *urls) == fetch(two, *urls, direct=True) == ["box", "box:one", None]
    assert fetch(box, urls[1], urls[1].replace("8000", "8001")) + fetch(db, urls[1]) == ["box:one", None, None]

    assert refusal(two.net_link, db, 8000).reason == refusal(db.net_link, one, 8000).reason == "above_parent"
    box.net_link(db, 8000)
    two.net_link(db, 8000)
    assert fetch(two, urls[2]) == ["db"]
    box.net_unlink(db, 8000)
    one.net_lock()
    assert fetch(two, *urls) + fetch(one, urls[0]) == ["box", None, None, None]
    net.spawning()
    assert (fetch(two, urls[0]), box.net_status().links) == ([None], [])


@slow
@on_one
def test_a_child_may_be_given_less_than_its_parent_has(net):
    api = net.api("api.test:443")
    net.api("a.test:80", "b.test:80", "c.test:80")
    os.environ["KEY"] = "canary-value"
    net.spawning(more='secrets.KEY = { from_env = "KEY", hosts = ["api.test"] }', allow_net=["a.test", "b.test"])
    box, urls = Sandbox.create("box"), ["http://a.test/", "http://b.test/", "http://c.test/", "https://api.test/"]
    less = box.spawn(allow_net=["a.test", "c.test", "@npm"], secrets=["", "OTHER"])
    assert [note.split(",")[0] for note in less.status().notes if note.startswith("Clamped")] == [
        "Clamped: allow_net is without c.test",
        "Clamped: secrets is without OTHER",
    ]
    assert (fetch(less, *urls), less.exec("echo $KEY").stdout) == (["hello", None, None, None], "\n")
    less.net_allow("b.test")
    assert fetch(less, urls[1]) == ["hello"]
    assert fetch(box.spawn(allow_net=[], secrets=["KEY"]), *urls) == [None, None, None, "hello"]
    assert api.header("x-api-key") == ["canary-value"]


@slow
@on_both
@pytest.mark.not_on("kubernetes", "it has no volumes")
def test_a_child_keeps_nothing_and_has_no_more_files_than_its_parent(net, shared_world):
    world = shared_world
    (world.workspace / "given").write_text("1")
    (data := world.home / "data").mkdir()
    for name in ("written", "read"):
        Sandbox.volume_create(name)
    more = 'volumes = { "/w" = "written", "/r" = "read:ro" }\n'
    more += 'mounts = [{ source = "~/data", target = "/data", mode = "rw" }]'
    net.spawning(more=more, keep=True, checkpoints=2)
    box = Sandbox.create("box", workspace=world.workspace)
    assert box.exec("touch ~/kept /w/a /data/a").exit_code == 0
    apart, reader, writer = (box.spawn(workspace=mode) for mode in ("none", "ro", "rw"))
    probe = "for p in given ~/kept /w /r /data/a; do test -e $p && echo $p; done; touch new /data/b /r/b"
    assert apart.exec(probe).stdout.split() == ["/r", "/data/a"]
    assert reader.exec(probe).stdout.split() == ["given", "/r", "/data/a"]
    assert not (world.workspace / "new").exists()
    writer.exec(probe)
    assert ((world.workspace / "new").exists(), os.listdir(data)) == (True, ["a"])

    box.snapshot_save("base")
    for method, *arguments in [("snapshot_save", "x"), ("snapshot_restore", "base"), ("undo",), ("clone",), ("reset",)]:
        assert "not for a child" in refusal(getattr(writer, method), *arguments).message
    calls = (
        ("snapshot-list", {}),
        ("snapshot-delete", {"name": "base"}),
        ("install", {"manager": "apt", "packages": ["a"]}),
    )
    assert ["not for a child" in reply["message"] for reply in as_guest(writer, *calls)] == [True] * 3
    box.snapshot_restore("base")
    assert names() == ["box"]


@slow
@on_one
def test_agents_the_command_line_and_rest(net, shared_world):
    world = shared_world
    net.spawning()
    box = Sandbox.create("box")
    box.share("ada")
    with Agent.launch(world, "--name", "ada", "--toolset", "family") as agent:
        own = agent.ok("spawn", name="w")["name"]
        assert agent.ok("exec", sandbox=own, command="echo hi")["stdout"] == "hi\n"
        for name in "ab":
            agent.ok("spawn", sandbox="box", name=name, lifetime="5m")
        agent.ok("destroy", sandbox="box:b")
        assert [child["name"] for child in agent.ok("children", sandbox="box")["children"]] == ["box:a"]
        box.unshare()
        assert agent.refused("exec", sandbox="box:a", command="true")["reason"] == "forbidden"
    eventually(lambda: names() == ["box", "box:a"])

    assert "Clamped: cpus is 1 and not 9" in world.cli("spawn", "box", "c", "--cpus", "9").stdout
    assert "box:c  box " in world.cli("list").stdout
    assert "box:a -> box:c at c.box.sandbox.internal:80" in world.cli("net", "link", "box:a", "box:c", "80").stdout
    server, top = world.server(), "api/sandbox/sandboxes"
    assert server.request("POST", f"{top}/box:a/net/unlink", {"target": "box:c"}).json()["status"]["links"] == []
    assert server.request("POST", f"{top}/box/spawn", {"name": "d"}).json()["parent"] == "box"
    assert len(server.request("GET", f"{top}/box/children").json()["children"]) == 3


@pytest.mark.engines("docker-image")
def test_a_child_runs_on_its_parents_image_or_a_listed_one(net, shared_world):
    net.spawning('images = ["host"]')
    box = Sandbox.create("box")
    same, other = box.spawn(), box.spawn(image="host")
    assert [each.status().image for each in (same, other)] == [shared_world.profile["image"], "host"]
    assert [each.exec(["test", "-d", sys.prefix]).exit_code for each in (same, other)] == [1, 0]
    assert refusal(box.spawn, image="unlisted").reason == "forbidden"
