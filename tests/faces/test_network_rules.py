"""Changing the rules of a running sandbox, asking for more, and the record."""

import json
import os
import socket
import tomllib

import pytest

from tests.support.internet import FETCH
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEEP_OPEN = """
import http.client
def open_to(host):
    connection = http.client.HTTPSConnection(host, timeout=60)
    assert works(connection)
    return connection
def works(connection):
    try:
        connection.request('GET', '/')
        return connection.getresponse().read() == b'hello'
    except (OSError, http.client.HTTPException):
        return False
"""


def net(world, *arguments, **options):
    return json.loads(world.cli("net", *arguments, "--json", **options).stdout)


def reaches(kernel, *hosts):
    return [kernel.value(f"fetch('https://{host}/')") == "hello" for host in hosts]


@pytest.fixture
def site(internet):
    site = internet.api("a.test:443", "b.test:443", "c.test:443")
    internet.configure(allow_net=["a.test"])
    return site


def test_a_denial_is_explained_once_and_its_command_allows_the_host(world, internet, site):
    kernel = internet.kernel()
    result = kernel.ok("for _ in range(10): fetch('https://b.test/')")
    (notice,) = result.stdout.splitlines()
    assert notice.startswith("[sandbox] Blocked: b.test:443 is not in allow_net.")
    assert (result.stream("stderr"), site.seen) == ("", [])
    assert "may not call 'net-allow'" in kernel.run("%sandbox net allow b.test").stream("stderr")
    many = kernel.ok("for n in range(30): fetch(f'https://h{n}.test/')").stdout.splitlines()
    assert (len(many), "net log" in many[-1]) == (6, True)
    command = world.cli("exec", kernel.id, "--", "python", "-c", f"{FETCH}fetch('https://c.test/')")
    assert "Blocked: c.test:443" in command.stderr
    assert kernel.ok("pass").stdout == ""
    world.run("sh", "-c", notice.split("`")[1])
    assert reaches(kernel, "b.test", "c.test") == [True, False]


def test_an_edit_of_the_settings_holds_at_once_unless_it_is_broken(world, internet, site):
    kernel = internet.kernel()
    kernel.ok(KEEP_OPEN + "first = open_to('a.test')")
    internet.configure(allow_net=["b.test"])
    assert reaches(kernel, "a.test", "b.test") == [False, True]
    assert not kernel.value("works(first)")
    internet.configure(allow_net=["*c.test"])
    assert "rules stay as they were" in kernel.ok("pass").stdout
    assert reaches(kernel, "b.test", "c.test") == [True, False]


def test_revoking_closes_connections_and_only_the_user_undoes_it(world, internet, site):
    internet.configure(allow_net=["*.test"])
    kernel = internet.kernel()
    kernel.ok(KEEP_OPEN + "a, b = open_to('a.test'), open_to('b.test')")
    assert "Connections closed: 1" in kernel.ok("%sandbox net revoke A.test.").stdout
    assert kernel.value("works(a), works(b)") == (False, True)
    assert "was revoked" in kernel.run("%sandbox net request a.test").stream("stderr")
    kernel.restart()
    kernel.ok(FETCH)
    assert reaches(kernel, "a.test", "b.test") == [False, True]
    net(world, "allow", kernel.id, "a.test")
    assert reaches(kernel, "a.test") == [True]


def test_a_lock_outlasts_restarts_and_even_the_gateway(world, internet, site):
    kernel = internet.kernel()
    script = "from IPython.display import HTML; HTML('<script>1</script>')"
    assert "<iframe" in kernel.ok(script).of("execute_result")[0]["data"]["text/html"]
    kernel.ok(KEEP_OPEN + "a = open_to('a.test')\n%sandbox net lock")
    assert not kernel.value("works(a)")
    assert "because the network is locked" in kernel.ok(script).stdout
    assert net(world, "allow", kernel.id, "b.test", status=1)["error"]["reason"] == "locked"
    for lose_the_sandbox in (False, True):
        if lose_the_sandbox:
            world.cli("gateway", "stop")
        kernel.restart()
        kernel.ok(FETCH)
        assert reaches(kernel, "a.test") == [False]
    assert len(site.seen) == 1
    assert reaches(internet.kernel(), "a.test") == [True]


@pytest.mark.parametrize("direct", [False, True])
def test_a_held_connection_goes_on_when_granted(world, internet, site, direct):
    internet.configure(allow_net=[], on_deny="ask")
    kernel = internet.kernel()
    for host, answer in (("a.test", ["grant", "--for=once"]), ("a.test", ["grant"]), ("b.test", ["reject"])):
        before = len(site.seen)
        request = kernel.begin(f"got = fetch('https://{host}/', direct={direct})")
        kernel.until(lambda message: "waits up to 60 s for you" in message["content"].get("text", ""), request)
        assert ([waiting["held"] for waiting in net(world, "requests")], len(site.seen)) == ([1], before)
        net(world, *answer, kernel.id, host)
        assert (kernel.value("got") == "hello") == ("grant" in answer)
    internet.configure(allow_net=[], on_deny="ask", ask_timeout="0.2s")
    assert reaches(kernel, "b.test", "c.test") == [False, False]
    assert [waiting["rule"] for waiting in net(world, "requests")] == ["c.test"]


def test_the_log_is_by_cell_outlasts_the_gateway_and_drafts_a_profile(world, internet, site):
    os.environ["KEY"] = "canary-value"
    internet.configure('secrets.KEY = { from_env = "KEY", hosts = ["c.test"] }', allow_net=["a.test"])
    kernel = internet.kernel()
    cells = [
        "for _ in range(2): fetch('https://a.test/bytes?n=50000')",
        "fetch('https://b.test/'); fetch('https://c.test/private-path', {'X-Api-Key': os.environ['KEY']})",
    ]
    first, second = (kernel.ok(cell).reply["execution_count"] for cell in cells)
    assert "KEY" in kernel.ok("%sandbox net log").table
    name = world.sandboxes()[0]["name"]
    kernel.close()
    world.cli("gateway", "stop")

    exported = world.cli("net", "log", name, "--jsonl").stdout
    entries = [entry for entry in map(json.loads, exported.splitlines()) if entry["count"]]
    assert [(e["cell"], e["host"], e["decision"], e["count"], e["secrets"]) for e in entries] == [
        (first, "a.test", "allowed", 2, []),
        (second, "b.test", "blocked", 1, []),
        (second, "c.test", "allowed", 1, ["KEY"]),
    ]
    assert 0 < entries[0]["sent"] < 10_000 < 100_000 < entries[0]["received"] < 120_000
    assert ("private-path" in exported, world.cli("net", "log", "--jsonl").stdout == exported) == (False, True)
    assert net(world, "log", "unknown", status=1)["error"]["reason"] == "not_found"

    draft = world.cli("net", "suggest").stdout
    assert tomllib.loads(draft)["profiles"]["suggested"]["allow_net"] == ["a.test", "c.test"]
    assert '# "b.test",' in draft
    internet.configure(draft, allow_net=[])
    assert world.json("create", "box", "--profile", "suggested")["secrets"] == ["KEY"]


def test_abandoned_connections_make_room_and_idle_ones_leave_the_magics_some(world, internet, site):
    with socket.create_server(("127.0.0.1", 0), backlog=500) as silent:
        internet.routes["a.test:80"] = silent.getsockname()[1]
        internet.configure(allow_net=["a.test"])
        kernel = internet.kernel()
        kernel.ok(
            "import time\nproxy = '127.0.0.1', int(os.environ['http_proxy'].rpartition(':')[2])\n"
            "for _ in range(230):\n  with socket.create_connection(proxy) as s:\n"
            "    s.sendall(b'GET http://a.test/ HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n'); time.sleep(0.003)"
        )
        assert reaches(kernel, "a.test") == [True]
    flood = kernel.ok(
        "idle = [(socket.create_connection(proxy), time.sleep(0.003)) for _ in range(300)]\n%sandbox net lock"
    )
    assert ("200 connections" in flood.stdout, "is locked" in flood.stdout) == (True, True)


def test_a_single_grant_is_not_spent_on_a_client_that_has_gone(world, internet, site):
    internet.configure(allow_net=[], on_deny="ask")
    kernel = internet.kernel()
    request = kernel.begin("fetch('https://a.test/')")
    kernel.until(lambda message: "waits up to" in message["content"].get("text", ""), request)
    kernel.manager.interrupt_kernel()
    kernel.reply_to(request)
    eventually(lambda: net(world, "requests")[0]["held"] == 0)
    net(world, "grant", kernel.id, "a.test", "--for", "once")
    assert kernel.ok("print(fetch('https://a.test/'))").stdout == "hello\n"


def test_the_command_line(world):
    world.cli("create", "box", "--workspace", world.workspace)
    assert "'*.a.test'" in world.cli("net", "allow", "box", "b.test", "*a.test", status=1).stderr
    assert net(world, "status", "box")["granted"] == []
    net(world, "request", "box", "c.test")
    assert "c.test" in world.cli("net", "requests").stdout
    assert net(world, "deny", "box", "c.test")["status"]["revoked"] == ["c.test"]
    net(world, "allow", "box", "b.test", "--for", "folder")
    assert net(world, "grants")["grants"] == [{"profile": "default", "rule": "b.test"}]
    assert net(world, "grants", "--remove", "b.test")["grants"] == []


def test_rest(world, internet, site):
    server = world.server()
    kernel = server.start_kernel()
    route = f"api/sandbox/sandboxes/{kernel.id}"
    kernel.run(f"{FETCH}\n%sandbox net request b.test")
    assert server.request("GET", f"{route}/net").json()["requests"][0]["rule"] == "b.test"
    assert server.request("POST", f"{route}/net/grant", {"rule": "b.test"}, headers={}).status_code == 403
    assert server.request("GET", f"{route}/net/lock").status_code in (404, 405)
    assert "failed" in kernel.run("print(fetch('https://b.test/'))")
    assert [server.request("POST", f"{route}/net/grant", {"rule": "b.test"}).status_code for _ in "12"] == [200, 404]
    assert server.request("POST", f"{route}/net/allow", ["b.test"]).status_code == 400

    assert server.request("PUT", f"{route}/secrets/KEY", {"value": "canary-value", "hosts": ["b.test"]}).ok
    assert kernel.run("print(fetch('https://b.test/', {'X-Api-Key': os.environ['KEY']}))") == "hello"
    assert site.header("x-api-key") == ["canary-value"]
    replies = [server.request("GET", route + path) for path in ("", "/net", "/net/log", "/net/suggest", "/secrets")]
    assert [(reply.ok, "canary" in reply.text) for reply in replies] == [(True, False)] * 5
    assert len(server.request("GET", f"{route}/net/log?limit=1").json()["entries"]) == 1
    assert server.request("GET", f"{route}/net/log?limit=x").status_code == 400
    assert server.request("DELETE", f"{route}/secrets/KEY").json()["secrets"] == []
    assert server.request("POST", f"{route}/net/lock", {}).ok
    assert server.request("POST", f"{route}/net/allow", {"rules": ["a.test"]}).status_code == 409
    assert "canary" not in server.log.read_text()
