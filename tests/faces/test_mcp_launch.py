"""`jupyter sandbox mcp` from its options to its end, and a whole task on each engine."""

import concurrent.futures
import json
import os
import signal
import sys

import psutil
import pytest
from mcp import StdioServerParameters

from tests.support.agents import Agent, HttpServer, text_of
from tests.support.git import TOKEN, GitHost
from tests.support.internet import Internet
from tests.support.waiting import eventually
from tests.support.web import Site

pytestmark = pytest.mark.slow

TEST = "import helper, app\nassert app.add(2, 3) == 5, 'add is wrong'\nprint('passed with', helper.VERSION)\n"


@pytest.mark.engines("bubblewrap", "docker")
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_whole_task_with_a_token_that_is_never_seen(engine_world, transport):
    world = engine_world
    with Internet(world) as internet:
        host, index = GitHost(internet), internet.enter_context(Site())
        url = host.create("app", {"app.py": "def add(a, b):\n    return a - b\n", "test_app.py": TEST})
        index.publish("helper")
        internet.configure()
        os.environ.update(GIT_TOKEN=TOKEN, PIP_INDEX_URL=f"http://localhost:{index.port}/simple")
        options = ["--secret", f"GIT_TOKEN@{host.name}"]
        if transport == "http":
            server = internet.enter_context(HttpServer(world, *options))
        agent = internet.enter_context(server.agent() if transport == "http" else Agent.launch(world, *options))

        blocked = agent.refused("git_clone", url="https://elsewhere.example.test/app.git")
        assert "`jupyter sandbox net allow sandbox-" in blocked["message"] + blocked["hint"]
        path = agent.ok("git_clone", url=url)["path"]
        assert agent.ok("install", manager="pip", packages=["helper"])["exit_code"] == 0
        assert "add is wrong" in agent.ok("exec", command="python -B test_app.py", cwd=path)["stderr"]
        source = agent.ok("read", path=f"{path}/app.py")["content"]
        agent.ok("write", path=f"{path}/app.py", content=source.replace("-", "+"))
        assert agent.sh("python -B test_app.py", cwd=path) == "passed with 1.0\n"
        commit = agent.ok("git_commit", path=path, message="Add, and do not subtract")["commit"]
        agent.ok("git_push", path=path)

        assert host.git("app", "rev-parse", "main") == commit
        assert "a + b" in host.git("app", "show", "main:app.py")
        assert {login.partition(":")[2] for login in host.logins} == {TOKEN}
        seen = agent.sh("env; cat .git/config; grep -rsa canary . ~ /run/sandbox /proc/[0-9]*/environ; true", cwd=path)
        assert "GIT_TOKEN=" in seen and TOKEN not in seen

        if transport == "http":
            server.process.kill()
        else:
            agent.close()
        eventually(lambda: not world.leftovers() and not list(world.state.glob("workspaces/*")), 60)


def test_the_printed_configuration_starts_a_server_that_leaves_nothing_when_killed(world):
    options = ["--root", ".", "--toolset", "network", "--secret", "TOKEN@api.example.test", "--allow-net", "a.test"]
    printed = world.run("jupyter", "sandbox", "mcp", *options, "--print-config", env=world.env | {"TOKEN": "canary"})
    config = json.loads(printed.stdout)["mcpServers"]["sandbox"]
    assert "canary" not in printed.stdout and os.path.isabs(config["command"])
    unfilled = world.run(config["command"], *config["args"], env=world.env | config["env"], status=1)
    assert "TOKEN, which --secret names, has no value" in unfilled.stderr

    config["env"]["TOKEN"] = "canary"
    with Agent(StdioServerParameters(**config, cwd="/"), "legacy") as agent, Agent.launch(world) as other:
        status = agent.ok("net_status")
        assert (status["granted"], status["for_secrets"]) == (["a.test"], ["api.example.test:443"])
        assert agent.ok("create", workspace=".")["workspace"] == str(world.workspace)
        assert 14 <= len(other.ask("list_tools").tools) <= 16
        assert "--toolset network" in other.refused("net_status")["hint"]
        assert other.refused("create", workspace=str(world.workspace))["reason"] == "forbidden"
        assert other.refused("exec", sandbox=status["sandbox"], command="true")["reason"] == "forbidden"
        assert other.names() == [] and world.leftovers()
        (server,) = (child for child in psutil.Process().children() if "TOKEN@api.example.test" in child.cmdline())
        server.send_signal(signal.SIGKILL)
        eventually(lambda: not world.leftovers(), 60)
    assert world.sandboxes() == []


def test_the_printed_configuration_leads_to_the_same_daemon_and_cluster(world):
    chosen = {
        "DOCKER_HOST": "tcp://docker.example.test:2376",
        "DOCKER_TLS_VERIFY": "1",
        "DOCKER_CERT_PATH": f"{world.home}/keys",
        "DOCKER_CONTEXT": "lab",
        "XDG_RUNTIME_DIR": f"{world.home}/run",
        "DOCKER_CONFIG": f"{world.home}/docker",
        "KUBECONFIG": f"{world.home}/one:{world.home}/two",
    }
    printed = world.run("jupyter", "sandbox", "mcp", "--print-config", env=world.env | chosen | {"OTHER": "canary"})
    assert chosen.items() <= json.loads(printed.stdout)["mcpServers"]["sandbox"]["env"].items()
    assert "canary" not in printed.stdout


def test_a_folder_that_stands_in_for_an_unsafe_one_is_never_the_agents(world):
    """A folder on PATH is no workspace, and one in the home folder would take its place."""
    env = {"PATH": f"{os.environ['PATH']}:{world.workspace}/bin"}
    (world.workspace / "bin").mkdir()
    with Agent.launch(world, "--root", world.workspace, env=env) as agent:
        creating = agent.begin("call_tool", "sandbox_create", {"name": "box", "workspace": "bin"})
        early = []
        while not creating.done():
            early.append(agent.begin("call_tool", "sandbox_exec", {"sandbox": "box", "command": "touch early"}))
            concurrent.futures.wait(early[-1:], timeout=0.05)
        assert creating.result().structured_content["error"]["reason"] == "forbidden"
        reasons = {call.result(100).structured_content["error"]["reason"] for call in early}
        assert reasons <= {"not_found", "sandbox_busy"}
        agent.ok("create", name="box", workspace="src")
        agent.sh("touch early", sandbox="box")
    assert list(world.home.rglob("early")) == [world.workspace / "src/early"]


def test_a_profile_that_does_not_exist_is_refused_at_launch(world):
    world.configure("[profiles.agents]")
    assert "agents" in world.cli("mcp", "--profile", "agnets", status=1, input="").stderr
    assert world.cli("mcp", "--profile", "agents", input="").stdout == ""


def test_only_this_command_needs_the_extra(world):
    without = (
        "import sys; sys.modules['mcp'] = sys.modules['mcp_types'] = None; import sandbox_kernel.cli as c; c.main()"
    )
    assert "pip install 'sandbox-kernel[mcp]'" in world.run(sys.executable, "-c", without, "mcp", status=1).stderr
    assert "No sandboxes" in world.run(sys.executable, "-c", without, "list").stdout


def printed_config(world, *options):
    return json.loads(world.cli("mcp", *options, "--print-config").stdout)["mcpServers"]["sandbox"]


def test_the_printed_configuration_keeps_any_name(world):
    assert printed_config(world, "--name", "default")["args"] == ["mcp", "--name", "default"]
    assert printed_config(world, "--profile", "default")["args"] == ["mcp"]


def test_the_printed_configuration_finds_the_same_settings(world):
    (world.root / "etc/sandbox.toml").write_text("[profiles.site]\n")
    config = printed_config(world, "--profile", "site")
    few = {name: world.env[name] for name in ("HOME", "PATH")}
    assert "no profile" in world.run(config["command"], *config["args"], env=few, input="", status=1).stderr
    world.run(config["command"], *config["args"], env=few | config["env"], input="")


@pytest.mark.parametrize("ended_by", ["the agent", "the user", "the gateway's stop"])
def test_an_agent_is_told_of_a_default_sandbox_that_it_did_not_destroy(world, ended_by):
    with Agent.launch(world) as agent:
        agent.sh("touch results.txt")
        if ended_by == "the agent":
            agent.ok("destroy")
        elif ended_by == "the user":
            world.cli("destroy", *agent.names())
        else:
            world.cli("gateway", "stop")
        text = text_of(agent.call("exec", command="ls"))
        assert ("results.txt" in text, "This default sandbox is new" in text) == (False, ended_by != "the agent")
        assert "is new" not in text_of(agent.call("exec", command="ls"))
