"""When a sandbox or its box is ended, and what the gateway says of that then and later."""

import asyncio
import struct
import time

import pytest

from sandbox_kernel.gateway.lifecycle import lifetime
from tests.support.fake_gateway import failure

IDLE = 20


@pytest.fixture
def hasty(monkeypatch):
    """Shorten the default lifetime. Even on the virtual clock, each second of a sandbox costs a round of checks."""
    monkeypatch.setattr(lifetime, "IDLE_SECONDS", IDLE)


async def names(rig):
    return {status.name for status in (await rig.call("list")).sandboxes}


async def test_a_lifetime_that_was_set_is_hard_and_says_what_went_then_and_later(rig):
    sandbox = (await rig.ask("create", lifetime="5s")).id
    await rig.ask("bg", sandbox, command=["sleep", "600"])
    rig.box_of(sandbox).path("/workspace/out").write_text("x")
    errors = await asyncio.gather(
        failure(rig.ask("run-code", sandbox, code="sleep 600")), failure(rig.run(sandbox, "sleep 600"))
    )
    told = (
        "The sandbox was ended: it reached the end of its lifetime of 5s. Its home folder and installed packages "
        "were deleted. Its workspace was deleted, with the files in it."
    )
    assert {(error.reason, error.message) for error in errors} == {("destroyed", told)}
    later = await failure(rig.run(sandbox, "echo"))
    assert (later.reason, later.message) == ("not_found", f"There is no sandbox '{sandbox}' any more. {told}")

    await rig.restart()
    assert told in (await failure(rig.ask("status", sandbox))).message
    assert "any more" not in (await failure(rig.ask("status", "never-was"))).message
    events = (await rig.ask("events", sandbox, kind=["job-ended", "deleted"])).events
    assert [event.details["cause"] for event in events] == ["lifetime", "lifetime"]


async def test_a_lifetime_is_warned_of_and_its_end_reaches_a_follower_and_no_other_sandbox(rig):
    assert (await rig.ask("create", name="brief", lifetime="3s")).state == "running"
    await rig.ask("create", name="lasting")
    assert "jupyter sandbox extend brief" in (await rig.ask("health", "brief")).warnings[0].hint
    (event,) = (await rig.ask("events", "brief", kind=["deleted"], follow=True, timeout=60)).events
    assert (event.details["cause"], await names(rig)) == ("lifetime", {"lasting"})


async def test_a_job_a_command_a_child_or_an_extension_keeps_a_sandbox_until_that_is_over(rig, hasty):
    rig.world.configure("spawn = true")
    for name in ("job", "command", "parent", "extended", "unused"):
        await rig.ask("create", name=name)
    seconds = 2 * IDLE
    await rig.ask("bg", "job", command=["sleep", str(seconds)])
    child = await rig.ask("spawn", "parent", name="child")
    await rig.ask("extend", "extended", by="1h")
    busy = await names(rig) - {"unused"}
    await rig.run("command", f"sleep {seconds}")
    stopped = time.time()
    assert (len(busy), await names(rig)) == (5, busy)

    await rig.ask("destroy", child.id)
    await asyncio.sleep(IDLE + 10)
    assert await names(rig) == {"extended"}
    ends = {each.name: each.ended for each in (await rig.ask("usage")).sandboxes}
    assert ends["command"] >= stopped + IDLE - 0.1
    assert f"it had not been used for {IDLE}s" in (await failure(rig.ask("exec", "job", command=["echo"]))).message


async def test_the_ceiling_ends_even_a_job_and_a_new_default_says_so(rig, hasty):
    rig.world.configure('[ceiling]\nlifetime = "50s"')
    await rig.ask("bg", "default", command=["sleep", "3600"])
    await asyncio.sleep(45)
    assert await names(rig) == {"default"}
    await asyncio.sleep(10)
    assert await names(rig) == set()
    events = []
    await rig.ask("exec", "default", events.append, command=["echo"])
    said = " ".join(event.progress or "" for event in events)
    assert "This default sandbox is new" in said
    assert "the longest lifetime that a sandbox may have, 50s" in said


async def test_a_kernels_lifetime_counts_from_its_start_and_only_the_user_can_add_to_it(rig):
    async def ends():
        return (await notebook.status()).expires

    rig.world.configure(kernel_lifetime="10m")
    await (await rig.kernel()).shut_down()
    await asyncio.sleep(10)
    began, notebook = time.time(), await rig.kernel()
    assert (await rig.ask("info")).pool.hits == 1
    assert began + 600 <= (first := await ends()) <= time.time() + 600

    await asyncio.sleep(5)  # so that a lifetime that began again would show
    assert (await failure(notebook.box.call("extend", by="1h"))).reason == "forbidden"
    box = notebook.box
    await notebook.run("call reset")
    await notebook.restart()
    assert (box.is_stopped, await ends()) == (True, first)

    await rig.ask("extend", notebook.id, by="1m")
    rig.world.configure(kernel_lifetime="20m")
    await notebook.restart()
    assert await ends() == pytest.approx(first + 660, abs=1)
    rig.world.configure()
    await notebook.restart()
    assert await ends() is None


async def test_only_its_parent_is_told_why_a_child_has_ended(rig):
    rig.world.configure("spawn = true")
    for name in ("parent", "other"):
        await rig.ask("create", name=name)
    child = await rig.ask("spawn", "parent", name="child")
    await rig.ask("reset", "parent")
    assert "its parent parent was reset" in (await failure(rig.ask("status", child.id))).message
    assert "its parent parent was reset" in str(await failure(rig.box_of("parent").call("status", sandbox="child")))
    assert "may address only" in str(await failure(rig.box_of("other").call("status", sandbox="child")))


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (struct.pack(">BII", 2, 1, 1 << 31), "2147483648 bytes"),
        (struct.pack(">BII", 1, 1000, 5) + b"shell", "unknown service 'shell'"),
    ],
    ids=["oversized", "service"],
)
async def test_a_bad_frame_ends_that_box_only(rig, frame, cause):
    for name in ("hostile", "neighbour"):
        await rig.ask("create", name=name)
    hostile, neighbour = rig.box_of("hostile"), rig.box_of("neighbour")
    await rig.run("hostile", "touch kept")
    sleeping = asyncio.create_task(rig.run("hostile", "sleep 20"))
    await asyncio.sleep(1)
    hostile.send_raw(frame)
    assert cause in (await failure(sleeping)).message
    assert (await rig.run("neighbour", "echo on"), rig.box_of("neighbour")) == (["on"], neighbour)
    assert (await rig.run("hostile", "ls"), hostile.is_stopped) == (["kept"], True)
    (warning,) = [line for line in rig.log if " WARNING " in line]
    assert cause in warning
    rig.log.remove(warning)  # the rig allows none
