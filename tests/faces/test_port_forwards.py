"""Port forwards: raw TCP from the host's loopback to a sandbox's."""

import os
import socket
import urllib.request

import psutil
import pytest

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.wire.records import PROXY_PORT
from tests.support import browser, ports
from tests.support.ports import ECHO, GREETER, LIAR, WEB
from tests.support.rest import Api, refusal
from tests.support.waiting import eventually

pytestmark = pytest.mark.engines("bubblewrap")


@pytest.fixture(scope="module")
def box(shared_world):
    with Sandbox.create("box", allow_net=[]) as box:
        ports.serve(box)
        yield box


def connect(exposed):
    return socket.create_connection(("127.0.0.1", exposed.host_port), timeout=30)


def rest_of(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def reason(call, *arguments, **options):
    with pytest.raises(SandboxError) as caught:
        call(*arguments, **options)
    return caught.value.reason


def test_connections_are_carried_counted_and_cut(box, shared_world):
    exposed, data = box.expose(ECHO), os.urandom(3 << 20)
    (gateway,) = shared_world.gateways()
    listening = {c.laddr for c in gateway.net_connections() if c.status == psutil.CONN_LISTEN}
    assert {address.ip for address in listening if address.port == exposed.host_port} == {"127.0.0.1"}
    with connect(exposed) as idle, connect(exposed) as bulk:
        bulk.sendall(data)
        bulk.shutdown(socket.SHUT_WR)
        assert rest_of(bulk) == data
        eventually(lambda: ((now := box.expose(ECHO)).open, now.total) == (1, 2))
        assert box.unexpose(ECHO).closed == 1
        assert idle.recv(1) == b""
    assert exposed.host_port not in {c.laddr.port for c in gateway.net_connections() if c.status == psutil.CONN_LISTEN}
    where = {"port": ECHO, "host_port": exposed.host_port}
    assert [event.details for event in box.events(kind=["exposed"])][-2:] == [
        {**where, "removed": False},
        {**where, "removed": True, "connections": 2},
    ]
    assert box.expose(ECHO, host_port=exposed.host_port).host_port == exposed.host_port


def test_a_server_may_speak_first(box):
    with connect(box.expose(GREETER)) as connection:
        assert connection.recv(99) == b"220 hello\r\n"
        connection.sendall(b"G")
        assert connection.recv(99) == b"G"


def test_a_browser_gets_nothing_in_or_out_and_another_client_does(box):
    for port in (WEB, LIAR):
        with connect(box.expose(port)) as connection:
            eventually(lambda port=port: box.expose(port).open)
            connection.sendall(b"GET /browser HTTP/1.1\r\nCookie: login=CANARY\r\n")
            box.exec("true")  # the rest comes in a piece of its own, after the liar has spoken
            connection.sendall(b"User-Agent: Mozilla/5.0\r\n\r\n")
            page = rest_of(connection)
        assert page.startswith(b"HTTP/1.1 403") and f"preview box {port}".encode() in page and b"planted" not in page
        with urllib.request.urlopen(f"http://127.0.0.1:{box.expose(port).host_port}/script") as reply:
            assert reply.headers["Set-Cookie"] == "planted=1"
    heard = box.exec("cat /tmp/heard").stdout
    assert "GET /script" in heard and "CANARY" not in heard


@pytest.mark.slow
def test_a_real_browser_keeps_its_cookies(box):
    with browser.chromium() as page:
        page.context.add_cookies([{"name": "login", "value": "CANARY", "url": "http://127.0.0.1:1"}])
        for port in (WEB, LIAR):
            assert page.goto(f"http://127.0.0.1:{box.expose(port).host_port}/").status == 403
            assert f"jupyter sandbox preview box {port}" in page.content()
        assert [cookie["name"] for cookie in page.context.cookies()] == ["login"]
    assert "CANARY" not in box.exec("cat /tmp/heard").stdout


def test_mistakes(box):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert reason(box.expose, 1234, host_port=taken.getsockname()[1]) == "in_use"
        box.expose(GREETER)
        assert reason(box.expose, GREETER, host_port=taken.getsockname()[1]) == "in_use"
    assert reason(box.unexpose, 1234) == "no_such_port"
    assert reason(box.expose, PROXY_PORT) == "bad_port"
    assert reason(box.expose, 65536) == "bad_request"
    assert rest_of(connect(box.expose(1234))) == b""
    assert box.expose(1234).total == 0


def test_it_outlasts_a_box_and_a_lock_but_not_the_sandbox(shared_world):
    with Sandbox.create(allow_net=[]) as box:
        exposed = box.expose(GREETER)
        box.reset()
        ports.serve(box)
        assert f"Port {GREETER} stays exposed" in box.net_lock().notes[-1]
        connection = connect(exposed)
        assert connection.recv(99) == b"220 hello\r\n"
        for port in range(1, 64):
            box.expose(port)
        assert reason(box.expose, 64) == "too_many"
    assert rest_of(connection) == b""
    (gateway,) = shared_world.gateways()
    assert exposed.host_port not in {c.laddr.port for c in gateway.net_connections() if c.status == psutil.CONN_LISTEN}


@pytest.mark.slow
def test_rest_and_the_command_line(box, shared_world):
    api = Api(shared_world)
    made = api("POST", "sandboxes/box/exposed", {"port": 4321})
    assert (made.status_code, made.json()["total"]) == (201, 0)
    assert f"127.0.0.1:{made.json()['host_port']} leads to port 4321" in shared_world.cli("expose", "box", 4321).stdout
    assert api.ok("DELETE", "sandboxes/box/exposed/4321") == {"port": 4321, "closed": 0}
    assert refusal(api("DELETE", "sandboxes/box/exposed/4321")) == (404, "no_such_port")
    assert refusal(api("DELETE", "sandboxes/box/exposed/web")) == (400, "bad_request")
