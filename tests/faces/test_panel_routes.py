"""What the panel needs from the server: a terminal, a notebook's record, and events to update from."""

import contextlib
import json
from urllib.parse import urlsplit

import pytest
import websocket

from tests.support.rest import serving
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def api():
    with serving() as api:
        yield api


def terminal(api, headers, sandbox=None, **options):
    url = f"ws{api.server.url.removeprefix('http')}sandbox/panel/terminal/"
    url += sandbox or api.ok("GET", "sandboxes/box")["id"]
    return contextlib.closing(websocket.create_connection(url, header=headers, timeout=60, **options))


def until_the_end(socket):
    *drawn, last = map(json.loads, iter(socket.recv, ""))
    return "".join(text for _, text in drawn), last


def shells(api):
    return [run for run in api.ok("GET", "sandboxes/box/ps")["runs"] if run["kind"] == "shell"]


def test_a_terminal_runs_in_the_sandbox_at_its_size_and_passes_no_control_strings(api):
    with terminal(api, api.login) as socket:
        socket.send(json.dumps(["set_size", 31, 97, 600, 800]))
        socket.send(json.dumps(["stdin", r"echo é$(hostname) $(stty size); printf '\033]0;x\007'; exit 7" + "\n"]))
        drawn, last = until_the_end(socket)
    assert ("ésandbox 31 97" in drawn, "\x1b]" in drawn, last) == (True, False, ["exit", 7])
    with terminal(api, api.login, "0" * 8) as socket:
        assert "no sandbox '00000000'" in until_the_end(socket)[1][1]


@pytest.mark.parametrize("last", [None, "[", '["set_size", 0, 99999]'])
def test_a_shell_ends_with_its_socket_or_a_bad_message(api, last):
    with terminal(api, api.login) as socket:
        eventually(lambda: shells(api))
        socket.send(last) if last else socket.close()
        eventually(lambda: not shells(api))


def test_a_terminal_needs_a_login_the_right_to_execute_and_jupyters_origin(api):
    cookie = {"Cookie": "; ".join(f"{c.name}={c.value}" for c in api("GET", "sandboxes").cookies)}
    own = urlsplit(api.url)
    before = api.ok("GET", "sandboxes/box/history")
    for headers, origin in (
        ({}, f"http://{own.netloc}"),
        ({**api.login, "Deny": "execute sandbox"}, f"http://{own.netloc}"),
        (cookie, f"http://preview.localhost:{own.port}"),
        (cookie, "null"),
    ):
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            terminal(api, headers, origin=origin)
    assert api.ok("GET", "sandboxes/box/history") == before
    with terminal(api, cookie, origin=f"http://{own.netloc}") as socket:
        socket.send(json.dumps(["stdin", "exit\n"]))
        assert until_the_end(socket)[1] == ["exit", 0]


def test_a_notebooks_record_is_told_only_to_a_reader(api):
    def ask(path, headers=api.login):
        return api.server.request("GET", "sandbox/panel/notebook", params={"path": path}, headers=headers)

    api.run("echo {} > written.ipynb")
    for name, kernel in (("written.ipynb", "sandboxed-python"), ("missing.ipynb", None)):
        file = str(api.world.workspace / name)
        assert ask(name).json() == {"kernel": kernel, "has_run_sandboxed": False, "file": file}
    refused = ask("written.ipynb", {}), ask("written.ipynb", {**api.login, "Deny": "read sandbox"}), ask("../n.ipynb")
    assert [reply.status_code for reply in refused] == [403, 403, 400]


def test_blocked_hosts_are_listed_until_answered_and_each_answer_is_an_event(api):
    def net(verb, **body):
        return api.ok("POST", f"sandboxes/box/net/{verb}", body)["status"]["blocked"]

    api.run("for name in a b c; do getent hosts $name.test; done")
    assert api.ok("GET", "sandboxes/box/net")["blocked"] == ["a.test", "b.test", "c.test"]
    assert net("request", rule="a.test", reason="why") == net("request", rule="a.test") == ["b.test", "c.test"]
    assert net("reject", rule="a.test") == ["b.test", "c.test"]
    assert net("deny", rules=["b.test"]) == ["c.test"]
    assert net("allow", rules=["*.test"]) == []
    events = api.ok("GET", "sandboxes/box/events?kind=requested&kind=rules-changed")["events"]
    assert [event["details"] for event in events] == [
        {"rule": "a.test", "reason": "why"},
        {"change": "rejected", "rules": ["a.test"]},
        {"change": "revoked", "rules": ["b.test"]},
        {"change": "allowed", "rules": ["*.test"]},
    ]
