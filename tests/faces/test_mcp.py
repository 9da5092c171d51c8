"""An agent at work, over stdio: its tools, their results, and what it may not do."""

import base64
import json
import os
import re
import shlex
import uuid

import psutil
import pytest
from mcp import MCPError

from sandbox_kernel.api.operations import OPERATIONS, offered
from sandbox_kernel.mcp.toolsets import tool_name
from tests.support.agents import Agent, text_of
from tests.support.internet import Internet
from tests.support.waiting import eventually
from tests.support.world import processes_with

pytestmark = pytest.mark.engines("bubblewrap")
slow = pytest.mark.slow
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def sites(shared_world):
    with Internet(shared_world) as internet:
        found = {name: internet.api(f"{name}.example.test:443") for name in ("open", "shut", "job", "keyed")}
        internet.configure('[profiles.wide]\nallow_net = ["*"]', memory="1GiB", allow_net=[])
        yield found


@pytest.fixture(scope="module")
def agent(shared_world, sites):
    options = ["--name", "ada", "--toolset", "all", "--root", shared_world.workspace]
    options += ["--allow-net", "open.example.test", "--secret", "TOKEN@keyed.example.test"]
    with Agent.launch(shared_world, *options, env={"TOKEN": "canary-token"}) as agent:
        yield agent


def sleeper():
    """A command that can be told from any other on the machine."""
    return f"sleep 1000.{uuid.uuid4().int % 10**12}"


def test_the_first_calls_share_one_default_sandbox_and_a_wrong_one_creates_none(agent):
    assert agent.refused("exec", command=7)["reason"] == "bad_request"
    assert agent.names() == []
    calls = [agent.begin("call_tool", "sandbox_exec", {"command": f"touch {name}"}) for name in "abc"]
    assert not any(call.result(200).is_error for call in calls)
    assert len(agent.names()) == 1
    assert agent.sh("ls") == "a\nb\nc\n"


def test_every_operation_that_an_agent_may_call_is_a_tool(agent):
    assert {tool.name for tool in agent.ask("list_tools").tools} == set(map(tool_name, offered("mcp")))
    assert "$TOKEN" in agent.client.instructions and "canary" not in agent.client.instructions


def test_a_failing_command_is_a_result_and_its_text_is_escaped(agent):
    result = agent.call("exec", command=r"printf 'a\033]0;b\007'; cat >&2; exit 3", stdin="in")
    assert not result.is_error
    assert text_of(result) == "a\\x1b]0;b\\x07\nin\n[exit status 3]"
    assert result.structured_content["stdout"] == "a\x1b]0;b\x07"


def test_an_error_is_the_command_lines(agent, shared_world):
    for arguments, words in [
        ({"sandbox": "nowhere", "command": "true"}, ["nowhere", "true"]),
        ({"timeout": "soon", "command": "true"}, [agent.ok("status")["name"], "--timeout", "soon", "true"]),
    ]:
        assert agent.refused("exec", **arguments) == shared_world.json("exec", *words, status=None)["error"]
    assert agent.refused("exec", command="touch streamed", stream=True)["reason"] == "bad_request"
    assert agent.refused("exce")["hint"] == "Did you mean 'sandbox_exec'?"
    assert "streamed" not in agent.sh("ls")


def test_a_timeout_and_a_cancelled_call_both_stop_their_commands(agent):
    timed, cancelled = sleeper(), sleeper()
    done = agent.ok("exec", command=f"echo early; {timed}", timeout=1)
    assert (done["exit_code"], done["stdout"]) == (124, "early\n")
    call = agent.begin("call_tool", "sandbox_exec", {"command": f"echo other; {cancelled}", "timeout": "10m"})
    eventually(lambda: processes_with(cancelled), 60)
    call.cancel()
    eventually(lambda: not processes_with(timed) + processes_with(cancelled), 60)
    assert agent.sh("echo own") == "own\n"


@pytest.mark.parametrize("size", [100_000, pytest.param(200_000_000, marks=slow)])
def test_long_output_keeps_both_ends_and_says_how_much_was_cut(agent, size):
    (server,) = (child for child in psutil.Process().children() if "mcp" in child.cmdline())
    before = server.memory_info().rss
    result = agent.call("exec", command=f"printf start; head -c {size} /dev/zero | tr '\\0' x; printf end", timeout=170)
    for text in (text_of(result), result.structured_content["stdout"]):
        start, cut, end = re.match(r"start(x+)\n\[… ([\d,]+) bytes cut …\]\n(x+)end", text).groups()
        assert len(start) + int(cut.replace(",", "")) + len(end) == size
        assert len(text) < 31_000
    assert server.memory_info().rss - before < 50 << 20


def test_code_keeps_its_variables_and_its_images_are_images(agent):
    agent.ok("run_code", code=f"from IPython.display import display\npng = {PNG!r}")
    result = agent.call("run_code", code="display({'image/png': png}, {'image/png': 'AAAA'}, raw=True)\n6 * 7")
    _, image = result.content
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", base64.b64decode(PNG))
    assert result.structured_content["text"] == "42"
    assert "not valid image/png" in text_of(result) and PNG not in json.dumps(result.structured_content)
    assert agent.ok("run_code", code="1 / 0")["error"]["name"] == "ZeroDivisionError"


def grant(world, result):
    """Run the command that the result gives, as the user would."""
    world.run(*shlex.split(re.search(r"`(jupyter sandbox net allow [^`]+)`", text_of(result))[1]))


def test_a_denial_carries_the_command_that_grants_it_and_only_the_user_can_run_that(agent, shared_world, sites):
    assert agent.sh("curl -sS https://open.example.test") == "hello"
    result = agent.call("exec", command="curl -sS https://shut.example.test; yes | head -c 100000")
    assert "shut.example.test" in result.structured_content["notices"][0]
    agent.ok("net_request", rule="shut.example.test", reason="for a test")
    assert agent.refused("net_grant", rule="shut.example.test")["reason"] == "forbidden"
    assert agent.ok("exec", command="curl -sS https://shut.example.test")["exit_code"]
    assert sites["shut"].seen == []
    grant(shared_world, result)
    assert agent.sh("curl -sS https://shut.example.test") == "hello"


@slow
def test_a_jobs_log_carries_its_denials(agent, shared_world, sites):
    agent.ok("bg", name="fetch", command="curl -sS https://job.example.test")
    result = agent.call("logs", job="fetch", follow=True)
    assert sites["job"].seen == [] and "[Job fetch: exited with" in text_of(result)
    grant(shared_world, result)
    assert agent.sh("curl -sS https://job.example.test") == "hello"


def test_a_secret_is_used_and_not_read(agent, sites):
    echoed = agent.sh('env; curl -sS -H "Authorization: Bearer $TOKEN" https://keyed.example.test/echo')
    assert sites["keyed"].header("authorization") == ["Bearer canary-token"]
    assert "canary" not in echoed + json.dumps([agent.ok("status"), agent.ok("secrets_list")])


def test_the_users_own_operations_are_refused(agent):
    for operation in OPERATIONS.values():
        if operation.faces and not (operation.agent or operation.guest):
            assert agent.refused(tool_name(operation).removeprefix("sandbox_"))["reason"] == "forbidden"


@pytest.mark.parametrize(
    ("wish", "reason"),
    [
        ({"profile": "wide"}, "forbidden"),
        ({"allow_net": ["*"]}, "forbidden"),
        ({"image": "other"}, "forbidden"),
        ({"region": ""}, "forbidden"),
        ({"memory": "2GiB"}, "forbidden"),
        ({"secrets": {"A": {"value": "b", "hosts": ["shut.example.test"]}}}, "forbidden"),
        ({"overrides": {"allow_net": ["*"]}}, "bad_request"),
        ({"name": "default"}, "name_taken"),
    ],
)
def test_it_cannot_widen_its_profile(agent, wish, reason):
    before = agent.names()
    assert agent.refused("create", **wish)["reason"] == reason
    assert agent.names() == before


def test_it_can_narrow_its_profile_and_work_in_a_root_but_nowhere_else(agent, shared_world):
    outside = shared_world.home / "project2"
    outside.mkdir()
    (shared_world.workspace / "way-out").symlink_to(outside)
    for folder in (outside, outside / "new", "../project2", "way-out", "~"):
        assert agent.refused("create", workspace=str(folder))["reason"] == "forbidden"
    made = agent.ok("create", name="small", workspace="sub", memory="512M")
    assert (made["expires"], made["limits"]["memory"]["value"] < 600e6) == (None, True)
    agent.sh("echo hi > note", sandbox="small")
    agent.ok("destroy", sandbox="small")
    assert (shared_world.workspace / "sub/note").read_text() == "hi\n"
    assert os.listdir(outside) == [] and "small" not in agent.names()


@slow
def test_it_copies_files_only_within_its_roots(agent, shared_world):
    inside, outside = shared_world.workspace / "data.txt", shared_world.home / "private.txt"
    inside.write_text("data")
    outside.write_text("private")
    (shared_world.workspace / "pointer").symlink_to(outside)
    for path in (str(outside), "pointer"):
        assert agent.refused("upload", source=path, target="got")["reason"] == "forbidden"
    assert agent.refused("sync_start", source=str(shared_world.settings.parent))["reason"] == "forbidden"
    assert agent.refused("read", path="got")["reason"] == "no_such_file"
    agent.ok("upload", source="data.txt", target="got")
    assert agent.refused("download", source="got", target=str(outside), overwrite=True)["reason"] == "forbidden"
    agent.ok("download", source="got", target="back.txt")
    assert (outside.read_text(), (shared_world.workspace / "back.txt").read_text()) == ("private", "data")


@slow
def test_it_joins_a_notebook_only_while_that_is_shared(agent, shared_world):
    kernel = shared_world.kernel()
    kernel.ok("x = 1")
    id = kernel.manager.kernel_id
    (name,) = (box["name"] for box in shared_world.sandboxes() if box["kernel_id"] == id)
    shared_world.cli("share", name, "somebody-else")
    refusal = agent.refused("run_code", sandbox=id, code="x += 10")
    with pytest.raises(MCPError, match="not been shared"):
        agent.ask("read_resource", f"sandbox://sandboxes/{name}/events")
    assert name not in agent.names()
    shared_world.run(*shlex.split(refusal["hint"].split("`")[1]))
    agent.ok("run_code", sandbox=id, code="x += 1")
    assert agent.refused("destroy", sandbox=name)["reason"] == "forbidden"
    assert name in agent.names()
    shared_world.cli("unshare", name, "ada")
    assert agent.refused("run_code", sandbox=id, code="x += 100")["reason"] == "forbidden"
    assert kernel.value("x") == 2


def test_resources_show_its_sandboxes_and_their_events(agent):
    def read(uri):
        return json.loads(agent.ask("read_resource", uri).contents[0].text)

    name = agent.ok("status")["name"]
    for resource in agent.ask("list_resources").resources:
        assert read(resource.uri)
    assert read(f"sandbox://sandboxes/{name}")["agent"] == "ada"
    cursor = read("sandbox://events")["cursor"]
    agent.sh("echo marked")
    for uri in ("sandbox://events", f"sandbox://sandboxes/{name}/events", "sandbox://sandboxes/default/events"):
        (event,) = read(f"{uri}?after={cursor}")["events"]
        assert (event["kind"], event["by"], event["details"]["command"]) == ("command-run", "ada", "echo marked")
    for uri in ("sandbox://sandboxes/nowhere", "sandbox://other", "file:///etc/hosts"):
        with pytest.raises(MCPError) as raised:
            read(uri)
        assert raised.value.error.data["reason"] == "not_found"
