"""The REST routes on a real server: who may call them, their errors, live replies and the host's paths."""

import asyncio
import json
import re

import pytest

from jupyter_ext.rest.routes import routes
from sandbox_kernel.api.messages import PRIVATE_FIELDS
from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.client import Session
from sandbox_kernel.errors import SandboxError
from tests.support.rest import lines, refusal, serving
from tests.support.waiting import eventually

BOX = "sandboxes/box"
LINES = {"Accept": "application/jsonl"}
ACTIONS = {"read", "write", "execute"}
# The unknown argument stops each call just past the checks, and shows that it got that far.
EVERY = [(route.method, re.sub(r"{\w+}", "box", route.path) + "?probe=1", route.action) for route in routes()]
EVERY.append(("GET", "openapi.json", "read"))


@pytest.fixture(scope="module")
def api():
    # Jupyter's default, under which it leaves the login to each handler.
    with serving(lax=True) as api:
        yield api


@pytest.fixture(scope="module")
def browser(api):
    """The options of a request that has only a login cookie, and the header that proves its page."""
    cookies = api.server.request("GET", "login").cookies
    cookies.update(api("GET", "sandboxes").cookies)
    return {"logged_in": False, "cookies": cookies}, {"X-XSRFToken": cookies["_xsrf"]}


def got_through(response):
    return "unknown field `probe`" in response.text or "openapi" in response.json()


def test_every_route_needs_a_login(api):
    for method, path, _ in EVERY:
        for headers in ({}, {"Authorization": "token wrong"}, {"Cookie": "_xsrf=a1", "X-XSRFToken": "a1"}):
            assert refusal(api(method, path, headers=headers, logged_in=False)) == (403, "not_logged_in"), path
        assert got_through(api(method, path)), path
    assert refusal(api("GET", "nothing", logged_in=False)) == (403, "not_logged_in")


def test_every_route_needs_its_own_permission_and_no_other(api):
    for method, path, action in EVERY:
        response = api(method, path, headers={"Deny": f"{action} sandbox"})
        assert refusal(response) == (403, "forbidden") and f"'{action}'" in response.text, path
        others = ", ".join(f"{other} sandbox" for other in ACTIONS - {action})
        assert got_through(api(method, path, headers={"Deny": others})), path


def test_every_route_refuses_a_cookie_that_another_site_sends(api, browser):
    cookie, proof = browser
    foreign = [{"Origin": "http://a.test"}, {"Referer": "http://a.test/"}, {"Sec-Fetch-Site": "same-site"}]
    for method, path, _ in EVERY:
        for headers in foreign if method == "GET" else ({}, {"X-XSRFToken": "00"}, {**proof, **foreign[0]}):
            assert refusal(api(method, path, headers=headers, **cookie)) == (403, "forbidden"), (path, headers)
        assert got_through(api(method, path, headers=proof, **cookie)), path
    for headers in ({}, {"Referer": f"{api.server.url}lab"}):
        assert api("GET", "sandboxes", headers=headers, **cookie).ok


def test_a_refused_call_has_no_effect(api, browser):
    cookie, proof = browser
    for options in ({"logged_in": False}, cookie, {"headers": {"Deny": "execute sandbox, write sandbox"}}):
        assert api("POST", f"{BOX}/exec", {"command": "touch ran"}, **options).status_code == 403
        assert api("POST", "sandboxes", {"name": "uninvited"}, **options).status_code == 403
        assert api("DELETE", BOX, **options).status_code == 403
    assert api.names() == ["box"] and not (api.world.workspace / "ran").exists()
    assert api("POST", f"{BOX}/exec", {"command": "touch ran"}, headers=proof, **cookie).ok
    assert (api.world.workspace / "ran").exists()


def test_no_private_field_is_accepted(api):
    for route in routes():
        path = re.sub(r"{\w+}", "box", route.path)
        for name in PRIVATE_FIELDS & set(route.operation.request.__struct_fields__):
            given = {"body": {name: True}} if route.takes_json else {"params": {name: "true"}}
            response = api(route.method, path, **given)
            assert refusal(response) == (400, "bad_request") and f"unknown field `{name}`" in response.text


def test_no_get_creates_the_default_sandbox(api):
    for route in routes():
        if route.method == "GET" and "id" in route.in_path:
            needed = {name: "x" for name, field in route.argument_fields.items() if field.required}
            response = api("GET", re.sub(r"{\w+}", "default", route.path), params=needed)
            assert refusal(response) == (404, "not_found"), route.path
    assert api.names() == ["box"]
    assert api.run("echo made", "default") == "made\n"
    assert api.ok("GET", "sandboxes/default")["name"] == "default"
    api.ok("DELETE", "sandboxes/default")


def test_a_sandboxs_life(api):
    created = api("POST", "sandboxes", {"name": "brief", "title": "Ünï", "env": {"A": "1"}})
    assert (created.status_code, created.json()["title"]) == (201, "Ünï")
    one = f"sandboxes/{created.json()['id']}"
    assert api.ok("POST", f"{one}/extend", {"by": "1h"})["expires"] > created.json()["expires"] + 3000
    api.ok("POST", f"{one}/env/set", {"variables": {"B": "2"}})
    api.ok("PUT", f"{one}/files/kept", data=b"\xff")
    assert api.run("echo $A$B | tee -a kept", "brief") == "12\n"
    assert api("GET", f"{one}/files/kept").content == b"\xff12\n"
    assert [run["kind"] for run in api.ok("GET", f"{one}/history?limit=1&1700000000000")["runs"]] == ["exec"]
    own = api.world.state / "workspaces/brief"
    assert (own / "kept").exists()
    api.ok("DELETE", f"{one}?wipe=true")
    assert api.names() == ["box"] and not own.exists()


@pytest.mark.parametrize(
    ("method", "path", "options", "expected"),
    [
        ("GET", "", {}, (404, "unknown_route")),
        ("GET", f"{BOX}/nothing/%0a%1b", {}, (404, "unknown_route")),
        ("POST", f"{BOX}/shell", {}, (404, "unknown_route")),
        ("POST", "stop", {}, (404, "unknown_route")),
        ("GET", f"{BOX}/exec", {}, (405, "wrong_method")),
        ("TRACE", f"{BOX}/exec", {}, (405, "wrong_method")),
        ("GET", "sandboxes/%ff", {}, (400, "bad_request")),
        ("GET", "sandboxes/%00", {}, (400, "bad_request")),
        ("GET", "sandboxes/box%2Fnet?no_track_activity=%ff", {}, (404, "not_found")),
        ("GET", f"{BOX}/logs?job=%ff", {}, (400, "bad_request")),
        ("GET", f"{BOX}/logs?job=77", {}, (404, "no_job")),
        ("GET", f"{BOX}/history?limit=1&limit=2", {}, (400, "bad_request")),
        ("GET", f"{BOX}/history?limit={'9' * 5000}", {}, (400, "bad_request")),
        ("POST", f"{BOX}/reset?wipe=true", {}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"data": b"{"}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"data": b'{"command": "\xff"}'}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"data": rb'{"command": "\ud800"}'}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"data": b'{"env": ' + b"[" * 100_000}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"body": ["true"]}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"body": {"command": "true", "sandbox": "other"}}, (400, "bad_request")),
        ("POST", f"{BOX}/exec", {"data": b"{}", "headers": {"Content-Encoding": "gzip"}}, (415, "bad_encoding")),
        ("POST", f"{BOX}/exec", {"data": b" " * 30_000_000}, (413, "too_large")),
        ("POST", "sandboxes/nobody/exec", {"body": {"command": "true"}, "headers": LINES}, (404, "not_found")),
        ("POST", "sandboxes", {"body": {"name": "box"}}, (409, "name_taken")),
        ("POST", "sandboxes", {"body": {"profile": "nope"}}, (400, "unknown_profile")),
        ("POST", "sandboxes", {"body": {"lifetime": "connection"}}, (400, "bad_request")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors(api, method, path, options, expected):
    response = api(method, path, **options)
    assert refusal(response) == expected
    assert response.headers.get("Allow") == ("POST" if expected[0] == 405 else None)
    assert api.names() == ["box"]


@pytest.mark.parametrize(
    ("sandbox", "body"),
    [
        ("nobody", {"command": "true"}),
        ("box", {"comand": "x"}),
        ("box", {}),
        ("box", {"command": "x", "timeout": "5x"}),
    ],
)
def test_an_error_reads_as_on_the_other_faces(api, sandbox, body):
    with Session() as session, pytest.raises(SandboxError) as raised:
        asyncio.run(session.invoke(OPERATIONS["exec"], {"sandbox": sandbox, **body}))
    assert api("POST", f"sandboxes/{sandbox}/exec", body).json() == raised.value.to_json()


@pytest.mark.parametrize("form", ["application/jsonl", "application/x-ndjson", "text/event-stream"])
def test_output_comes_live_and_whole(api, form):
    gate = api.world.workspace / form.replace("/", "-")
    script = rf"printf 'a\342\202'; until [ -e {gate.name} ]; do sleep .02; done; printf '\254\303'; echo e >&2; exit 3"
    with api("POST", f"{BOX}/exec", {"command": script}, headers={"Accept": form}, stream=True) as response:
        assert response.headers["Content-Type"] == form
        events = lines(response)
        assert next(events) == {"stdout": "a"}
        gate.touch()
        *output, last = events
    assert ["".join(event.get(name, "") for event in output) for name in ("stdout", "stderr")] == ["€\ufffd", "e\n"]
    assert (last["result"]["exit_code"], last["result"]["stdout"]) == (3, "")


def test_a_guests_text_cannot_forge_a_line_or_drive_a_terminal(api):
    text = '\n\ndata: {"result": 1}\n\n\x1b[2J\x9b2J\u2028'
    body = {"command": ["cat"], "stdin": text}
    for accept in ("text/event-stream", "application/json, text/event-stream;q=0.5"):
        response = api("POST", f"{BOX}/exec", body, headers={"Accept": accept})
        assert response.content.replace(b"\n", b"").decode("ascii").isprintable()
        assert next(lines(response))["stdout"] == text


def test_a_jobs_log_is_followed(api):
    api.ok("POST", f"{BOX}/bg", {"command": "echo up; sleep 600", "name": "job"})
    with api("GET", f"{BOX}/logs?job=job&follow=true", headers=LINES, stream=True) as response:
        events = lines(response)
        assert next(events) == {"stdout": "up\n"}
        api.ok("POST", f"{BOX}/kill", {"job": "job"})
        assert next(events)["result"]["job"]["state"] == "killed"


def test_an_error_on_the_way_is_the_last_line(api):
    api.ok("POST", "sandboxes", {"name": "doomed"})
    with api(
        "POST", "sandboxes/doomed/exec", {"command": "echo up; sleep 600"}, headers=LINES, stream=True
    ) as response:
        events = lines(response)
        assert next(events) == {"stdout": "up\n"}
        api.ok("DELETE", "sandboxes/doomed")
        assert [list(event["error"]) for event in events] == [["reason", "message", "hint"]]


@pytest.mark.parametrize("accept", ["application/json", "application/jsonl"])
def test_hanging_up_ends_the_command(api, accept):
    def is_running():
        return "sleep 612" in api.run("cat /proc/[0-9]*/cmdline | tr '\\0' ' '")

    body = json.dumps({"command": "sleep $((600 + 12))", "timeout": None}).encode()
    headers = {**api.login, "Accept": accept, "Content-Length": len(body)}
    with api.begin("POST", f"{BOX}/exec", headers) as connection:
        connection.sendall(body)
        eventually(is_running, 60)
    eventually(lambda: not is_running(), 60)


def test_host_paths_stay_within_the_root(api):
    root, outside = api.world.workspace, api.world.home / "outside"
    for folder in (outside, root / "inner", root.with_name("project2")):
        folder.mkdir()
    (root / "out").symlink_to(outside)
    (root / "in").symlink_to("inner")
    api.run(f"ln -s {outside} planted")
    fields = [
        (route, name) for route in routes() for name, field in route.argument_fields.items() if field.is_host_path
    ]
    assert {"create", "mount", "upload", "download", "sync-start", "diff"} <= {r.operation.name for r, _ in fields}
    for route, name in fields:
        for path in ("../outside/new", str(outside), "../project2", "out/new", "planted/new", ".ssh/new"):
            given = {"body" if route.takes_json else "params": {name: path}}
            assert refusal(api(route.method, route.path.replace("{id}", "box"), **given))[0] == 403, (route.path, path)
    assert list(outside.iterdir()) == [] and not (root / ".ssh").exists()
    for path in ("", "x/" * 2048, "x\0"):
        assert refusal(api("POST", "mount", {"folder": path})) == (400, "bad_request")
    assert api.ok("POST", "mount")["folder"] == str(root)
    for path in ("inner", "in", "inner/../in/", str(root / "inner")):
        assert api.ok("POST", "net/grants", {"folder": path})["folder"] == str(root / "inner")


def test_looking_is_not_activity(api):
    def last_activity():
        return api.server.request("GET", "api/status").json()["last_activity"]

    before = last_activity()
    api.ok("GET", BOX)
    assert last_activity() == before
    api.run("true")
    assert last_activity() > before


def test_the_description_names_this_server(api):
    description = api.ok("GET", "openapi.json")
    assert api.url.endswith(description["servers"][0]["url"] + "/") and "/user/a@b/" in api.url
