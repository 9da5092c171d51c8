"""Every face reports why a sandbox, its box or a notebook's kernel ended."""

import secrets

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.agents import Agent
from tests.support.waiting import eventually
from tests.support.world import processes_with

pytestmark = pytest.mark.slow

SEGFAULT = "import ctypes; ctypes.string_at(0)"


def refusal(work, *arguments, **options):
    with pytest.raises(SandboxError) as caught:
        work(*arguments, **options)
    return caught.value


def kill_the_agent(box):
    marker = f"600.{secrets.randbelow(10**9)}"
    box.exec(f"setsid sleep {marker} >/dev/null 2>&1 &")
    (orphan,) = eventually(lambda: [p for p in processes_with(f"sleep {marker}") if p.name() == "sleep"])
    orphan.parent().kill()


def test_an_agent_is_told_of_ends_but_not_of_those_of_others(world):
    Sandbox.create("private").destroy()
    with Agent.launch(world) as agent:
        assert "The command crashed" in agent.call("exec", command=["python", "-c", SEGFAULT]).content[0].text
        assert agent.ok("run_code", code="exit()")["cause"] == "exit"
        agent.ok("create", name="brief", lifetime="1s")
        assert "lifetime of 1s" in agent.refused("exec", sandbox="brief", command="sleep 600")["message"]
        assert "lifetime of 1s" in agent.refused("ls", sandbox="brief")["message"]
        assert agent.refused("ls", sandbox="private")["message"] == "There is no sandbox 'private'."


def test_a_crashed_box_is_reported_by_status_ps_events_and_the_next_command(world):
    box = Sandbox.create("frail")
    box.bg("sleep 600", name="work")
    kill_the_agent(box)
    eventually(lambda: box.events(kind="stopped"))
    assert box.status().cause == box.ps()[0].cause == box.events(kind="stopped")[0].details["cause"] == "crash"
    assert "it crashed" in world.cli("status", "frail").stdout
    assert "lost (crash)" in world.cli("ps", "frail").stdout
    assert "[sandbox] The sandbox stopped because it crashed" in world.cli("logs", "frail", "work").stdout
    assert "It has been started again" in world.cli("exec", "frail", "true").stderr
    assert (box.exec("true").notices, box.status().cause) == ([], None)


def test_a_notebook_is_told_why_its_kernel_ended_under_the_next_cell(world):
    kernel = world.kernel()
    box = Sandbox.connect(kernel.manager.kernel_id)
    for end, cause, words in [
        (lambda: kernel.client.execute(SEGFAULT), "crash", "crashed with a segmentation fault"),
        (lambda: kernel.client.execute("import os; os._exit(3)"), "exit", "exited with status 3"),
        (lambda: kernel.client.execute("import os; os.kill(os.getpid(), 9)"), "signal", "killed by SIGKILL"),
        (lambda: box.run_code("exit()"), "exit", "exited with status 0"),
        (lambda: (kernel.begin("import time; time.sleep(600)"), kill_the_agent(box)), "crash", "because it crashed"),
    ]:
        result = end()
        assert getattr(result, "cause", cause) == cause
        eventually(lambda: not kernel.manager.is_alive(), 30)
        kernel.restart(now=True)
        said = kernel.ok("pass").stdout
        assert (words in said, "variables have gone" in said, "memory" in said) == (True, True, False), said
        assert box.events(kind="kernel-ended")[-1].details["cause"] == cause

    for now in (False, True):
        kernel.restart(now=now)
        assert kernel.ok("pass").stdout == ""
    assert len(box.events(kind="kernel-ended")) == 5
    assert "The command crashed" in kernel.ok(f"%sandbox exec python -c '{SEGFAULT}'").stdout

    box.destroy()
    eventually(lambda: not kernel.manager.is_alive(), 30)
    kernel.restart(now=True)
    assert "The sandbox was destroyed." in kernel.ok("pass").stdout
