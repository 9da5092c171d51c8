"""Named sandboxes, through the SDK: lifetimes, limits on them, and workspaces of their own."""

import asyncio
import subprocess
import sys

import pytest

from sandbox_kernel import AsyncSandbox, Sandbox, SandboxError
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def names():
    return [status.name for status in Sandbox.list()]


def refusal(work, *arguments, **options):
    with pytest.raises(SandboxError) as caught:
        work(*arguments, **options)
    assert caught.value.hint
    return caught.value.reason


def test_what_it_was_created_with_holds_and_another_process_finds_it(world):
    box = Sandbox.create("one", title="A trial", memory="512M", cpus=1, allow_net=["a.test"], env={"A": "b"})
    status = box.status()
    assert (status.title, status.limits["memory"].text, status.limits["cpus"].value) == ("A trial", "512MiB", 1)
    assert (status.allow_net, round((status.expires - status.created) / 60)) == (["a.test"], 10)
    box.exec("echo $A > /tmp/mark")
    box.close()
    for reference in ("one", box.id):
        again = f"import sandbox_kernel as s; print(s.Sandbox.connect({reference!r}).exec('cat /tmp/mark').stdout)"
        assert world.run(sys.executable, "-c", again).stdout == "b\n\n"


def test_an_unnamed_one_ends_with_its_block_or_its_process(world):
    with Sandbox.create() as box:
        assert (box.status().expires, refusal(box.extend, "1m")) == (None, "bad_request")
    assert (names(), refusal(box.exec, "true")) == ([], "not_found")
    holder = "import sandbox_kernel as s; box = s.Sandbox.create(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(names()) == 1
        process.kill()
    eventually(lambda: not world.leftovers())
    assert list(world.state.glob("workspaces/*")) == []


def test_its_own_workspace_lasts_until_it_is_wiped(world):
    box = Sandbox.create("own")
    box.exec("touch a")
    box.reset()
    box.destroy()
    box = Sandbox.create("own")
    assert box.exec("ls").stdout == "a\n"
    box.reset(wipe=True)
    assert box.exec("ls; touch b").stdout == ""
    box.destroy(wipe=True)
    assert Sandbox.create("own").exec("ls").stdout == ""


def test_a_folder_of_yours_is_never_wiped(world):
    (world.workspace / "thesis").touch()
    box = Sandbox.create("shared", workspace=world.workspace)
    assert refusal(box.reset, wipe=True) == refusal(box.destroy, wipe=True) == "bad_request"
    assert box.exec("ls").stdout == "thesis\n"


def test_async_calls_overlap_and_cancelling_one_kills_its_command(world):
    async def work():
        async with await AsyncSandbox.create() as box:
            waiter = box.exec("until [ -e /tmp/go ]; do sleep 0.02; done; echo second")
            assert [r.stdout for r in await asyncio.gather(waiter, box.exec("touch /tmp/go"))] == ["second\n", ""]
            said = asyncio.Queue()
            task = asyncio.create_task(box.exec("echo $$; sleep 600", on_stdout=said.put_nowait))
            pid = int(await said.get())
            task.cancel()
            assert (await box.exec(f"while [ -e /proc/{pid} ]; do sleep 0.02; done")).exit_code == 0
            assert Sandbox.connect(box.id).exec("echo sync").stdout == "sync\n"  # inside a running loop, too

    asyncio.run(work())
    assert names() == []


def test_a_command_is_not_run_again_when_the_gateway_dies_under_it(world):
    box = Sandbox.create("frail", workspace=world.workspace)
    (gateway,) = world.gateways()
    command = "echo ran >> count; echo up; sleep 600"
    assert refusal(box.exec, command, on_stdout=lambda _: gateway.kill()) == "gateway_lost"
    assert refusal(box.exec, command) == "not_found"
    assert (world.workspace / "count").read_text() == "ran\n"


def test_the_default_sandbox_is_made_on_first_use_and_shared(world):
    Sandbox.connect().exec("touch mark")
    assert (world.cli("exec", "default", "ls").stdout, names()) == ("mark\n", ["default"])


def test_the_types_catch_a_mistake(world):
    (world.workspace / "use.py").write_text(
        "from sandbox_kernel import Sandbox\n"
        "with Sandbox.create(memory='1G') as box:\n"
        "    text: str = box.exec('ls', timeout=3).stdout\n"
        "    box.exec('ls', timout=3)\n"
    )
    root = world.run(sys.executable, "-c", "import sandbox_kernel as s; print(s.__path__[0] + '/..', end='')").stdout
    options = "--follow-imports=silent", f"--cache-dir={root}/.mypy_cache/use"
    said = world.run("mypy", *options, "use.py", status=1, env=world.env | {"MYPYPATH": root}).stdout
    assert [line.split(":")[1] for line in said.splitlines() if ": error:" in line] == ["4"]


def test_a_kept_workspace_can_be_wiped_after_its_sandbox_has_ended(world):
    with Sandbox.create("ended") as box:
        box.write("kept", "text")
    assert "no sandbox" in world.cli("destroy", "ended", status=1).stderr
    assert (world.state / "workspaces/ended/kept").exists()
    world.cli("destroy", "ended", "--wipe")
    assert not (world.state / "workspaces/ended").exists()
    assert "no sandbox" in world.cli("destroy", "..", "--wipe", status=1).stderr
