"""Previews by HTTP, through a real Jupyter server under a base URL, and through the gateway's own listener."""

import contextlib
import hashlib
import json
import os
import re
import ssl
import subprocess
from urllib.parse import quote, urlsplit

import pytest
import trustme
import websocket

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.views.network import PREVIEW_TYPE
from tests.support.agents import Agent
from tests.support.previews import fetch, open_socket, seen, send, start_app
from tests.support.waiting import eventually
from tests.support.web import Site

pytestmark = pytest.mark.engines("bubblewrap")

BASE = "/some/base/"
PROFILES = """
[profiles.strict]
outputs = "strict"
"""


class Rig:
    def __init__(self, world):
        world.configure(PROFILES)
        self.world, self.server = world, world.server(f"--ServerApp.base_url={BASE}")
        self.box = Sandbox.create("box", workspace=world.workspace, allow_net=["cdn.example.test"], lifetime="1h")
        start_app(self.box)

    def preview(self, port=8000, sandbox="box", headers=(), **more):
        headers = {"Authorization": f"token {self.server.token}", **dict(headers)}
        path = f"api/sandbox/sandboxes/{sandbox}/previews"
        return self.server.request("POST", path, {"port": port, **more}, headers=headers).json()

    def seen(self):
        return seen(self.world.workspace)


@pytest.fixture(scope="module")
def rig(shared_world):
    return Rig(shared_world)


@pytest.fixture(params=["origin", "path", "no jupyter"])
def url(request, rig):
    if request.param == "no jupyter":
        return rig.box.preview(8000).url
    return rig.preview()["url" if request.param == "origin" else "path_url"]


def key_of(url):
    return re.search(r"sb[0-9a-z]{30}", url)[0]


def test_the_addresses(rig):
    made, port = rig.preview(), urlsplit(rig.server.url).port
    key = key_of(made["url"])
    assert made["url"] == f"http://{key}.localhost:{port}/"
    assert made["path_url"] == f"{rig.server.url}sandbox/preview/{key}/"
    assert fetch(made["path_url"][:-1] + "?a=1").headers["Location"] == f"{BASE}sandbox/preview/{key}/?a=1"
    proxied = rig.preview(headers={"X-Forwarded-Proto": "https"})
    assert proxied["url"] == made["path_url"].replace("http:", "https:")
    assert "no origin of its own" in proxied["notes"][0]
    assert fetch(
        f"{made['url']}{BASE[1:]}api/contents", headers={"Authorization": "token " + rig.server.token}
    ).data == (b"hello"), "a preview's host has none of Jupyter's routes"
    assert key not in rig.server.log.read_text()


@pytest.mark.parametrize(
    "target", ["a%2Fb/%C3%A9//c;v=1?x=%26&x=+&&token=own&y", "/host.test/x", "@host.test/", "../../x"]
)
def test_paths_and_queries_arrive_as_sent(rig, url, target):
    assert fetch(url + target).data == b"hello"
    assert (rig.seen()[-1]["target"], rig.seen()[-1]["headers"]["Host"]) == (f"/{target}", "localhost:8000")


def test_redirects_stay_in_the_preview(url):
    def lead(location):
        return fetch(url, status=302, header=f"Location: {location}").headers["Location"]

    assert lead("/to?a=%2F") == urlsplit(url).path + "to?a=%2F"
    assert lead("http://localhost:8000/to#end") == lead("//127.0.0.1:8000/to#end") == url + "to#end"
    for other in ("next/one", "https://other.test/", "//other.test/", "http://localhost:80001/"):
        assert lead(other) == other


def test_an_address_that_the_app_made_is_the_browsers_and_a_file_is_untouched(rig, url):
    text = "http://localhost:8000/a http://localhost:80009/ ws://localhost:8000"
    assert fetch(url, header="X-Own: 1").headers["X-Own"] == "1"
    assert fetch(f"{url}?body={quote(text)}").data.decode() == f"{url}a http://localhost:80009/ ws{url[4:-1]}"
    (rig.world.workspace / "page.html").write_text(text)
    assert fetch(url + "files/page.html").data.decode() == text
    part = fetch(url + "files/page.html", headers={"Range": "bytes=0-3"})
    assert (part.status, part.data, part.headers["Content-Length"]) == (206, b"http", "4")


def test_replies_and_requests_are_streamed(rig, url):
    folder = rig.world.workspace
    with send(url + "events") as events:
        assert events.readline() == b"data: first\n"
        fetch(url + "events", "POST", body=b"")
        assert events.read() == b"\ndata: second\n\n"
    for name in ("hung-up", "uploading"):
        (folder / name).unlink(missing_ok=True)
    send(url + "events").close()
    eventually((folder / "hung-up").exists)

    data = os.urandom(6 << 20)

    def pieces():
        yield data[:1000]
        eventually((folder / "uploading").exists)
        yield data[1000:]

    assert fetch(url + "upload", "POST", body=pieces()).data.decode() == hashlib.sha256(data).hexdigest()
    (folder / "large").write_bytes(data)
    assert fetch(url + "files/large").data == data


def test_websockets(url):
    origin = "null" if urlsplit(url).path != "/" else url[:-1]
    with contextlib.closing(open_socket(url + "ws", origin=origin, subprotocols=["one", "two"])) as socket:
        assert socket.subprotocol == "two"
        socket.send_binary(data := os.urandom(1 << 20))
        assert socket.recv() == data
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):  # the app's own check still works
        open_socket(url + "ws", origin="http://other.test")
    with pytest.raises(websocket.WebSocketBadStatusException, match="200"):
        open_socket(url, origin=origin)


@pytest.mark.parametrize("mode", ["url", "path_url"])
def test_the_app_is_sent_no_credential_and_not_its_address(rig, mode):
    url, token = rig.preview()[mode], rig.server.token
    names = "Authorization X-XSRFToken X-Forwarded-Access-Token X-Auth-Request-Email Remote-User Proxy-Authorization"
    headers = {**dict.fromkeys(names.split(), "canary"), "Cookie": "username-localhost=canary; _xsrf=canary"}
    headers |= {"Referer": f"{url}?canary", "Accept": "text/kept"}
    fetch(f"{url}?token={token}&next={quote(url, '')}x&key={key_of(url)}", headers=headers)
    origin = "null" if mode == "path_url" else url[:-1]
    protocols = ["own", f"v1.token.websocket.jupyter.org.{token}"]
    open_socket(f"{url}ws?token={token}", header=headers, origin=origin, subprotocols=protocols).close()
    plain, upgraded = rig.seen()[-2:]
    assert not re.search(f"canary|{token}|{key_of(url)}", json.dumps([plain, upgraded]))
    assert plain["target"] == "/?next=http%3A%2F%2Flocalhost%3A8000%2Fx&key=preview"
    assert plain["headers"]["Accept"] == upgraded["headers"]["Accept"] == "text/kept"


@pytest.mark.parametrize("status", [200, 302, 304, 404, 500])
def test_every_reply_has_our_policy_whatever_the_app_sends(rig, url, status):
    given = ["Content-Security-Policy: default-src *", 'Clear-Site-Data: "*"', "Service-Worker-Allowed: /"]
    given += ["Access-Control-Allow-Credentials: true", "X-Accel-Redirect: /private", "Refresh: 0;url=//other.test"]
    reply = fetch(url, status=status, header=[*given, "Content-Type: image/svg+xml"])
    assert reply.status == status
    assert not {line.partition(":")[0] for line in given[1:]} & set(reply.headers)
    [policy] = reply.headers.get_all("Content-Security-Policy")
    assert policy.startswith("sandbox allow-scripts") and "https://cdn.example.test:443" in policy and "*" not in policy
    assert ("allow-same-origin" in policy) == (urlsplit(url).path == "/")
    assert (reply.headers["X-Content-Type-Options"], reply.headers["Referrer-Policy"]) == ("nosniff", "no-referrer")


def test_cookies_are_the_apps_own_and_only_on_its_own_origin(rig):
    made, cookie = rig.preview(), "Set-Cookie: _xsrf=apps; Domain=localhost; Path=/; HttpOnly"
    assert "Set-Cookie" not in fetch(made["path_url"], header=cookie).headers
    assert fetch(made["url"], header=cookie).headers["Set-Cookie"] == "_xsrf=apps; Path=/; HttpOnly"
    fetch(made["url"], headers={"Cookie": "_xsrf=jupyters; _xsrf=apps", "X-XSRFToken": "apps"})
    assert (rig.seen()[-1]["headers"]["Cookie"], rig.seen()[-1]["headers"]["X-Xsrftoken"]) == ("_xsrf=apps", "apps")
    assert fetch(made["url"], headers={"Service-Worker": "script"}).status == 403


def test_an_address_is_for_one_port_of_one_sandbox_and_can_be_revoked(rig):
    with Sandbox.create("other", workspace=rig.world.home / "other") as other:
        start_app(other, says="the other")
        ours, theirs = rig.preview(), rig.preview(sandbox="other")
        assert [fetch(made["url"]).data for made in (ours, theirs)] == [b"hello", b"the other"]
        with send(theirs["url"] + "events") as events:
            assert rig.server.request("DELETE", "api/sandbox/sandboxes/other/previews/8000").json()["closed"] == 1
            with pytest.raises(Exception, match=r"IncompleteRead|reset"):
                events.read()
        brief = rig.preview(sandbox="other", lifetime="0.2s")
        eventually(lambda: not other.ports().previews)
        last = rig.preview(sandbox="other")
        assert fetch(last["url"]).status == 200
        assert [event.details["removed"] for event in other.events(kind="previewed")] == [False, True] * 2 + [False]
    before = rig.seen(), seen(rig.world.home / "other")
    key = key_of(ours["url"])
    guessed = {mode: ours[mode].replace(key, key[:10] + "a" * 22) for mode in ("url", "path_url")}
    wrong = [made[mode] for made in (theirs, brief, last, guessed) for mode in ("url", "path_url")]
    for url in (*wrong, ours["url"].replace(".localhost", ".other.test"), f"{rig.server.url}sandbox/preview/"):
        assert (fetch(url).status, b"no such preview" in fetch(url).data) == (404, True)
        with pytest.raises(websocket.WebSocketBadStatusException, match="404"):
            open_socket(url + "ws")
    assert (rig.seen(), seen(rig.world.home / "other")) == before


def test_an_empty_port_says_so_and_is_never_the_hosts(rig):
    with Site() as decoy:
        url = rig.preview(decoy.port)["url"]
        reply = fetch(url)
        assert reply.status == 502
        assert f"Nothing listens on port {decoy.port}".encode() in reply.data and b'"refresh"' in reply.data
        rig.box.bg(f"python -m http.server {decoy.port} --bind ::1", name="late")
        eventually(lambda: b"Directory listing" in fetch(url).data)
        assert decoy.seen == []
    rig.box.kill("late")
    rig.box.unpreview(decoy.port)
    assert rig.preview(29500)["reason"] == "bad_port"


def test_a_guest_gets_an_id_that_only_a_logged_in_user_can_exchange(rig):
    kernel = rig.world.kernel()
    assert "Nothing listens" in kernel.ok("%sandbox ports").stdout
    kernel.ok("import socket; server = socket.create_server(('', 7000))")
    assert re.search(r"7000 +0.0.0.0 +\d+ +python", kernel.ok("%sandbox ports").stdout)
    shown = kernel.ok("made = %sandbox preview 7000\nlisted = %sandbox ports\nprint(made, listed)")
    id = next(m["content"]["data"][PREVIEW_TYPE]["id"] for m in shown.messages if m["msg_type"] == "display_data")
    page = rig.server.request("GET", f"sandbox/open/{id}")
    url = re.search(r'src="(.*?)"', page.text)[1]
    assert f"frame-src {url}" in page.headers["Content-Security-Policy"]
    assert key_of(url) not in str(shown.messages)
    anonymous = rig.server.request("GET", f"sandbox/open/{id}", headers={}, allow_redirects=False)
    assert (anonymous.status_code, key_of(url) in anonymous.text) == (302, False)
    assert "Only the user" in kernel.run("%sandbox preview 7000 --public").stream("stderr")

    kernel.ok("%sandbox net lock")
    assert (fetch(url).status, rig.server.request("GET", f"sandbox/open/{id}").status_code) == (404, 404)
    assert "its network is locked" in kernel.run("%sandbox preview 7000").stream("stderr")
    again = rig.preview(7000, kernel.manager.kernel_id)
    forged = kernel.ok(f"display({{{PREVIEW_TYPE!r}: {{'id': {again['id']!r}, 'port': 7000}}}}, raw=True)")
    assert PREVIEW_TYPE not in str(forged.of("display_data")) and "A preview was held back" in str(forged.messages)


def as_guest(box):
    return box.run_code("made = %sandbox preview -q 8000\nprint(made.id)")


def test_under_strict_only_the_user_opens_one(rig):
    with Sandbox.create(profile="strict") as box:
        assert 'outputs = "strict"' in as_guest(box).stderr
        assert box.ports().previews == []
        assert fetch(box.preview(8000).url).status == 502


def test_the_policy_follows_the_allowlist_and_narrowing_parts_an_open_page_from_its_server(rig):
    with Sandbox.create(allow_net=["one.test"]) as box:
        as_guest(box)
        [first], users = box.ports().previews, box.preview(8001)
        box.net_allow("two.test")
        assert "https://one.test:443 https://two.test:443" in fetch(first.url).headers["Content-Security-Policy"]
        box.net_revoke("one.test")
        second = box.ports().previews[0]
        assert (fetch(first.url).status, fetch(users.url).status, second.id) == (404, 502, first.id)
        assert "one.test" not in fetch(second.url).headers["Content-Security-Policy"]


@pytest.mark.slow
def test_an_agent_gets_a_private_address_and_no_public_link(rig):
    rig.box.share()
    with Agent.launch(rig.world, "--toolset", "ports") as agent:
        assert fetch(agent.ok("preview", sandbox="box", port=8000)["url"]).data == b"hello"
        assert agent.refused("preview", sandbox="box", port=8000, public=True)["reason"] == "forbidden"


@contextlib.contextmanager
def https_front(world, *options):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("*.private.test", "*.public.test").private_key_and_cert_chain_pem.write_to_path(
        world.home / "c"
    )
    command = ["jupyter-sandbox", "serve-previews", "--cert", world.home / "c", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as front:
        try:
            port = re.search(r"port (\d+)", front.stdout.readline())[1]
            domains = f'[previews]\ndomain = "private.test:{port}"\npublic_domain = "*.public.test:{port}"'
            world.configure(PROFILES + domains)
            yield tls
        finally:
            front.terminate()
            world.configure(PROFILES)


def test_a_public_link_is_https_on_the_public_domain(rig):
    with pytest.raises(SandboxError, match="public_domain"):
        rig.box.preview(8000, public=True)
    with https_front(rig.world) as tls:
        public, private = rig.box.preview(8000, public=True).url, rig.preview(headers={"X-Scheme": "https"})["url"]
        assert re.fullmatch(r"https://\w+\.public\.test:\d+/ https://\w+\.private\.test:\d+/", f"{public} {private}")
        assert fetch(public, tls=tls).data == fetch(private, tls=tls).data == b"hello"
        with contextlib.closing(open_socket(public + "ws", tls, origin=public[:-1])) as socket:
            socket.send("there")
            assert socket.recv() == "there"
        assert fetch(private.replace("private.test", "public.test"), tls=tls).status == 404
        local = rig.preview()
        in_jupyter = [local[mode].replace(key_of(private), key_of(public)) for mode in ("url", "path_url")]
        for url in (*in_jupyter, in_jupyter[0].replace("localhost", "public.test")):
            assert fetch(url).status == 404
        rig.box.unpreview(8000)
        assert fetch(public, tls=tls).status == 404


@pytest.mark.slow
def test_a_domain_on_jupyters_own_site_is_not_used(rig):
    server = rig.world.server("--ServerApp.allow_remote_access=True")
    rig.world.configure(PROFILES + '[previews]\ndomain = "p.example.test"\npublic_domain = "q.example.test"')

    def ask(host, **more):
        headers = {"Authorization": f"token {server.token}", "Host": host}
        return server.request(
            "POST", "api/sandbox/sandboxes/box/previews", {"port": 8000, **more}, headers=headers
        ).json()

    assert ask("lab.other.test")["url"].endswith(".p.example.test/")
    assert ask("lab.example.test")["url"].startswith("http://lab.example.test/sandbox/preview/")
    assert "Jupyter's own site" in ask("lab.example.test", public=True)["message"]
    rig.world.configure(PROFILES)


@pytest.mark.slow
def test_behind_a_hubs_prefix_the_host_names_the_user(rig, monkeypatch):
    """The user's server stands where the Hub's proxy would, which passes paths and hosts on as they are."""
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", base := "/hub-base/user/ann.b@x/second/")
    server = rig.world.server(f"--ServerApp.base_url={base}")
    with https_front(rig.world, "--hub", server.url.partition("user/")[0]) as tls:
        url = server.request("POST", "api/sandbox/sandboxes/box/previews", {"port": 8000}).json()["url"]
        assert url.startswith(f"https://{key_of(url)}-ann-2eb-40x-2fsecond.private.test:")
        assert rig.box.preview(8000).url == url
        assert (fetch(url + "a/b?c", tls=tls).data, rig.seen()[-1]["target"]) == (b"hello", "/a/b?c")
        open_socket(url + "ws", tls, origin=url[:-1]).close()
        assert fetch(url.replace("-ann-2eb-40x-2fsecond", ""), tls=tls).status == 404
