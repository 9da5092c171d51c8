"""Streamable HTTP: who is let in, and how long their sandboxes live."""

import json
import re
import uuid

import httpx
import psutil
import pytest

from tests.support.agents import ERAS, KEY, HttpServer
from tests.support.waiting import eventually
from tests.support.world import processes_with

pytestmark = [pytest.mark.engines("bubblewrap"), pytest.mark.slow]
each_era = pytest.mark.parametrize("era", ERAS)
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
KEYED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(shared_world):
    with HttpServer(shared_world, "--allow-host", "mcp.example.test", "--toolset", "lifecycle") as server:
        yield server


def post(server, method, params=None, headers=(), **options):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}})
    usual = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    options.setdefault("content", body)
    return httpx.post(server.url, headers=usual | dict(headers), timeout=120, trust_env=False, **options)


def open_session(server):
    return KEYED | {"Mcp-Session-Id": post(server, "initialize", HELLO, KEYED).headers["Mcp-Session-Id"]}


def run(command):
    return {"name": "sandbox_exec", "arguments": {"command": command}}


def test_it_listens_on_the_loopback_and_shows_its_key_nowhere(server):
    process = psutil.Process(server.process.pid)
    assert [open.laddr.ip for open in process.net_connections() if open.status == "LISTEN"] == ["127.0.0.1"]
    assert KEY not in server.said + " ".join(process.cmdline())


@each_era
def test_info_needs_no_key_and_names_nothing_of_the_users(server, shared_world, era):
    with server.agent(era, key=None) as stranger:
        assert [tool.name for tool in stranger.ask("list_tools").tools] == ["sandbox_info"]
        info = stranger.ok("info")
    assert "bubblewrap" in [engine["name"] for engine in info["engines"] if engine["found"]]
    assert str(shared_world.root) not in json.dumps(info)


def test_all_else_needs_the_key_and_a_fitting_host_and_origin(server):
    session, origin = open_session(server), server.url.removesuffix("/mcp")
    keyless = {"Mcp-Session-Id": session["Mcp-Session-Id"]}
    for headers, status in [
        (keyless, 401),
        (session | {"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        (session | {"Authorization": f"Basic {KEY}"}, 401),
        (session | {"Authorization": "Bearer"}, 401),
        (session | {"Host": "other.example.test"}, 421),
        (session | {"Origin": "https://other.example.test"}, 403),
        (session | {"Origin": "http://127.0.0.1:1"}, 403),
        (session | {"Origin": "null"}, 403),
    ]:
        assert post(server, "tools/call", run("touch refused"), headers).status_code == status, headers
    for method, params in [("resources/list", {}), ("resources/read", {"uri": "sandbox://sandboxes"})]:
        assert post(server, method, params, keyless).json()["error"]["reason"] == "unauthorized"
    for content in ("[" * 50_000, "[]", b"\xff", json.dumps({"method": "ping", "pad": "x" * 100_000})):
        assert post(server, "", content=content).status_code == 401
    assert httpx.delete(server.url, headers=keyless, trust_env=False).status_code == 401
    allowed = post(server, "tools/call", run("touch ran; ls"), session | {"Host": "mcp.example.test", "Origin": origin})
    assert '"stdout":"ran\\n"' in allowed.text
    assert httpx.delete(server.url, headers=session, trust_env=False).status_code == 200


def test_a_large_request_is_refused(server):
    with server.agent() as agent:
        assert agent.ok("exec", command="wc -c", stdin="x" * 7_000_000)["stdout"] == "7000000\n"
        assert agent.refused("exec", command="wc -c", stdin="x" * (9 << 20))["reason"] == "too_large"
    assert post(server, "", headers=KEYED, content=b" " * (17 << 20)).status_code == 413


@each_era
def test_cancelling_stops_the_command(server, era):
    command = f"sleep 1000.{uuid.uuid4().int % 10**12}"
    with server.agent(era) as agent:
        call = agent.begin("call_tool", "sandbox_exec", {"command": command, "timeout": "10m"})
        eventually(lambda: processes_with(command), 60)
        call.cancel()
        eventually(lambda: not processes_with(command), 60)
        assert agent.sh("echo own") == "own\n"


def test_the_largest_result_fits_in_one_event(server):
    code = (
        "import base64; from IPython.display import display\n"
        "png = base64.b64encode(b'\\x89PNG\\r\\n\\x1a\\n' + bytes(599_000)).decode()\n"
        "display({'image/png': png}, {'image/png': png}, raw=True); print('\\0' * 500_000)"
    )
    with server.agent("legacy") as agent:
        result = agent.call("run_code", code=code, timeout=120)
    assert [part.type for part in result.content] == ["text", "image"]
    assert "An image was left out" in result.content[0].text


def test_each_session_has_a_default_sandbox_that_ends_with_it(server):
    with server.agent("legacy") as staying:
        staying.sh("touch mine")
        with server.agent("legacy") as leaving:
            assert leaving.sh("ls") == ""
            leaving.ok("create", name="timed", lifetime="1h")
            tied = {leaving.ok("status")["name"], leaving.ok("create")["name"]}
            assert tied < set(staying.names())
        eventually(lambda: not tied & set(staying.names()), 60)
        assert staying.sh("ls") == "mine\n"
        staying.ok("destroy", sandbox="timed")


@each_era
def test_a_subscriber_hears_of_its_own_sandboxes(server, era):
    uris = {"sandbox://events", "sandbox://sandboxes", f"sandbox://sandboxes/{era}/events"}
    with server.agent(era) as agent:
        if era == "legacy":
            for uri in uris:
                with pytest.warns(Warning, match="2026"):
                    agent.ask("subscribe_resource", uri)
            heard = lambda: {getattr(message.params, "uri", "list") for message in agent.heard}  # noqa: E731
        else:
            stream = agent.client.listen(resources_list_changed=True, resource_subscriptions=list(uris))
            subscription, seen = agent.enter_context(agent.portal.wrap_async_context_manager(stream)), set()

            async def gather():
                async for change in subscription:
                    seen.add(getattr(change, "uri", "list"))

            agent.callback(agent.portal.start_task_soon(gather).cancel)
            heard = seen.copy
        agent.ok("create", name=era)
        eventually(lambda: heard() == uris | {"list"}, 60)


def test_vanished_clients_are_cleaned_up_and_connected_ones_are_not(shared_world):
    def own():
        return {box["name"] for box in shared_world.sandboxes() if box["agent"] == "brief"}

    with HttpServer(shared_world, "--name", "brief", "--idle", "2s", key=None) as server:
        (key,) = re.findall(r"only now: (\S+)", server.said)
        keyed = {"Authorization": f"Bearer {key}"}
        with server.agent("legacy", key) as connected:
            connected.ok("create", name="connected")
            with server.agent("auto", key) as stateless:
                assert stateless.sh("sleep 2.5; echo outlasted") == "outlasted\n"
                stateless.ok("create", name="working")
                stateless.ok("bg", sandbox="working", command="sleep 5; touch finished")
            session = keyed | {"Mcp-Session-Id": post(server, "initialize", HELLO, keyed).headers["Mcp-Session-Id"]}
            assert '"exit_code":0' in post(server, "tools/call", run("true"), session).text
            eventually(lambda: own() == {"connected"}, 60)
            assert (shared_world.state / "workspaces/working@brief/finished").exists()
            assert post(server, "tools/call", run("true"), session).status_code == 404
            connected.sh("true", sandbox="connected")
