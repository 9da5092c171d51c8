"""A sandbox's files through REST, and the other areas' operations."""

import hashlib
import os
from urllib.parse import quote, unquote

import psutil
import pytest
import requests

from tests.support.browser import chromium
from tests.support.rest import lines, refusal, serving
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

BOX = "sandboxes/box"
FILES = f"{BOX}/files"
LINES = {"Accept": "application/jsonl"}
MIB = 1 << 20


@pytest.fixture(scope="module")
def api():
    lax = "{'headers': {'Content-Security-Policy': 'frame-ancestors *', 'X-Content-Type-Options': ''}}"
    with serving("--ServerApp.max_body_size=1000000", f"--ServerApp.tornado_settings={lax}") as api:
        yield api


@pytest.mark.parametrize(
    "name", ["plain", "a/b/deep.txt", "sp ace+%41?#&;.é😀", 'x"\r\nSet-Cookie: a=b', "-rf", "back\\slash", ".hidden"]
)
def test_any_bytes_under_any_name(api, name):
    path, data = f"{FILES}/{quote(name)}", bytes(range(256)) * 5000
    assert api.ok("PUT", path, data=data)["size"] == len(data)
    assert (api.world.workspace / name).read_bytes() == data
    response = api("GET", path)
    assert (response.content, response.headers["Content-Length"]) == (data, str(len(data)))
    shown = response.headers["Content-Disposition"].removeprefix("attachment; filename*=utf-8''")
    assert unquote(shown) == os.path.basename(name) and "a" not in response.cookies
    api.ok("DELETE", path)
    assert not (api.world.workspace / name).exists()
    assert refusal(api("GET", path)) == refusal(api("DELETE", path)) == (404, "no_such_file")


def test_a_name_that_is_not_utf_8(api):
    api.ok("PUT", f"{FILES}/odd/%ff%fe", data=b"x")
    assert os.listdir(bytes(api.world.workspace / "odd")) == [b"\xff\xfe"]
    (entry,) = api.ok("GET", f"{BOX}/ls?path=odd")["entries"]
    for path in ("odd/%ff%fe", quote(entry["path"])):
        assert api("GET", f"{FILES}/{path}").content == b"x"


def test_an_empty_file_a_folder_and_a_path_that_is_not_the_sandboxs(api):
    api.ok("PUT", f"{FILES}/folder/empty", data=b"")
    response = api("GET", f"{FILES}/folder/empty")
    assert (response.content, response.headers["Content-Type"]) == (b"", "application/octet-stream")
    assert refusal(api("GET", f"{FILES}/folder"))[0] == refusal(api("DELETE", f"{FILES}/folder"))[0] < 500
    api.ok("DELETE", f"{FILES}/folder?recursive=true")
    (canary := api.world.home / "canary").write_text("secret")
    for path in ("..%2Fcanary", str(canary)):
        assert refusal(api("GET", f"{FILES}/{path}")) == (404, "no_such_file")
    api.run("echo own > /tmp/own")
    assert api("GET", f"{FILES}//tmp/own").content == b"own\n"


def test_a_file_is_never_a_page_or_a_script(api):
    api.ok("PUT", f"{FILES}/page.html", data=b"<script>1</script>")
    response = api("GET", f"{FILES}/page.html", headers={"Accept": "text/html"})
    headers = response.headers
    assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")
    assert headers["Content-Security-Policy"].startswith("sandbox;")
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
    cookie = {"logged_in": False, "cookies": response.cookies}
    assert refusal(api("GET", f"{FILES}/page.html", **cookie)) == (403, "forbidden")
    assert api("GET", f"{FILES}/page.html", headers={"Referer": f"{api.server.url}lab"}, **cookie).ok


def test_a_browser_saves_a_file_and_does_not_run_it(api):
    api.ok("PUT", f"{FILES}/run.js", data=b"window.ran = 1")
    api.ok("PUT", f"{FILES}/run.html", data=b"<script>document.title = 'ran'</script>")
    with chromium() as page:
        page.goto(f"{api.server.url}?token={api.server.token}")
        with page.expect_download() as saved:
            page.evaluate("url => { location.href = url }", f"{api.url}{FILES}/run.html")
        assert (saved.value.suggested_filename, page.title() == "ran") == ("run.html", False)
        load = """url => new Promise(done => document.head.append(
            Object.assign(document.createElement('script'), {src: url, onload: done, onerror: done})
        )).then(() => window.ran)"""
        assert page.evaluate(load, f"{api.url}{FILES}/run.js") is None
        assert page.evaluate(load, "data:text/javascript,window.ran = 2") == 2


@pytest.mark.parametrize(
    ("sandbox", "deny", "status"), [("box", None, b"403"), ("box", "write sandbox", b"403"), ("nobody", "-", b"404")]
)
def test_a_refusal_does_not_wait_for_the_body(api, sandbox, deny, status):
    headers = {"Content-Length": 1 << 40, **({**api.login, "Deny": deny} if deny else {})}
    with api.begin("PUT", f"sandboxes/{sandbox}/files/unwanted", headers) as connection:
        connection.sendall(b"x")
        assert connection.recv(12).endswith(status)
    assert not (api.world.workspace / "unwanted").exists()


@pytest.mark.parametrize("framing", [{"Content-Length": 9 * MIB}, {"Transfer-Encoding": "chunked"}])
def test_an_upload_that_is_cut_short_changes_nothing(api, framing):
    api.ok("PUT", f"{FILES}/cut/kept", data=b"old")
    folder = api.world.workspace / "cut"
    with api.begin("PUT", f"{FILES}/cut/kept", {**api.login, **framing}) as connection:
        connection.sendall(b"800000\r\n" + b"x" * 8 * MIB + b"\r\n")
    assert refusal(api("PUT", f"{FILES}/cut/kept", data=b"n", headers={"Content-Range": "bytes 0-0/3"}))[0] == 400
    assert api.run("sleep 0.3; cat cut/kept") == "old"
    eventually(lambda: os.listdir(folder) == ["kept"], 30)


def test_a_download_that_fails_on_the_way_cannot_pass_for_the_file(api):
    api.run("truncate -s 2G shrinking")
    with api("GET", f"{FILES}/shrinking", stream=True) as response:
        api.run("truncate -s 0 shrinking")
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            sum(map(len, response.iter_content(MIB)))


def test_a_large_file_moves_with_flat_memory_though_the_client_stalls(api):
    server, block, count = psutil.Process(api.server.process.pid), os.urandom(MIB), 256
    before, sent, received = server.memory_info().rss, hashlib.sha1(), hashlib.sha1()
    sizes = []

    def watched(pieces, digest):
        for piece in pieces:
            digest.update(piece)
            sizes.append(server.memory_info().rss)
            yield piece

    assert api.ok("PUT", f"{FILES}/large", data=watched([block] * count, sent))["size"] == count * MIB
    with api("GET", f"{FILES}/large", stream=True) as response:
        api.run("sleep 2")
        assert sum(map(len, watched(response.iter_content(MIB), received))) == count * MIB
    api.ok("DELETE", f"{FILES}/large")
    assert received.digest() == sent.digest()
    assert max(sizes) - before < 64 * MIB


def test_the_file_operations(api):
    api.ok("POST", "sandboxes", {"name": "own"})
    own, root = "sandboxes/own", api.world.workspace
    api.ok("POST", f"{own}/write", {"files": {"a": "1\n2\n3\n"}})
    api.ok("POST", f"{own}/mkdir", {"path": "d"})
    api.ok("POST", f"{own}/mv", {"source": "a", "target": "d"})
    assert api.ok("GET", f"{own}/read?path=d/a&offset=1&limit=1")["content"] == "2\n"
    api.ok("POST", f"{own}/download", {"source": "d", "target": "fetched"})
    assert (root / "fetched/a").read_text() == "1\n2\n3\n"
    *progress, last = lines(api("POST", f"{own}/upload", {"source": "fetched"}, headers=LINES))
    assert last["result"]["size"] == progress[-1]["total"] == 6
    api.ok("POST", f"{own}/sync/start", {"source": "fetched", "target": "live"})
    (root / "fetched/b").write_text("later")
    eventually(lambda: api("GET", f"{own}/files/live/b").content == b"later", 30)
    assert len(api.ok("GET", f"{own}/sync/list")["syncs"]) == 1
    api.ok("POST", f"{own}/sync/stop")
    assert api.ok("GET", f"{own}/sync/list")["syncs"] == []


def test_git_and_a_live_install(api):
    api.ok("POST", "sandboxes", {"name": "git"})
    api.run("git init -q -b main --bare origin", "git")
    api.ok("POST", "sandboxes/git/git/clone", {"url": "origin", "path": "work"})
    api.ok("PUT", "sandboxes/git/files/work/new", data=b"x")
    commit = api.ok("POST", "sandboxes/git/git/commit", {"path": "work", "message": "Add"})["commit"]
    api.ok("POST", "sandboxes/git/git/push", {"path": "work"})
    assert commit in api.run("git -C origin log --all", "git")
    body = {"manager": "pip", "packages": ["./absent.whl"]}
    *output, last = lines(api("POST", "sandboxes/git/install", body, headers=LINES))
    assert "absent.whl" in "".join(event.get("stderr", "") for event in output) and last["result"]["exit_code"] == 1


def test_insight_and_live_events(api):
    assert api.ok("GET", f"{BOX}/stats")["name"] == api.ok("GET", "usage?name=box")["sandboxes"][0]["name"] == "box"
    assert api.ok("GET", f"{BOX}/health")["ok"] and api.ok("GET", "info")["engines"]
    query = f"follow=true&kind=command-run&after={api.ok('GET', f'{BOX}/events')['cursor']}"
    with api("GET", f"{BOX}/events?{query}", headers={"Accept": "text/event-stream"}, stream=True) as response:
        api.run("echo watched")
        event = next(line["item"] for line in lines(response) if "item" in line)
    assert event["details"]["command"] == "echo watched"
