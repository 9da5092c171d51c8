"""Starting, losing, changing and ending a sandbox's boxes."""

import asyncio
import itertools
import re
import time

import pytest

from sandbox_kernel.gateway.sandbox.owner import State
from tests.support.fake_engine import SLOW_SECONDS
from tests.support.fake_gateway import failure

FAILED_STARTS = {
    "refused": "engine_unavailable",
    "never": "start_timeout",
    "crash": "start_failed",
    "wrong mounts": "workspace_moved",
}


async def test_a_slow_start_reports_progress_and_counts_as_starting(rig):
    rig.engine.faults.append("slow")
    events = []
    began = time.monotonic()
    creating = asyncio.create_task(rig.create(on_event=events.append))
    await asyncio.sleep(1)
    assert (await rig.call("status", "one")).state == "starting"
    assert (await creating).state == "running"
    assert [event.progress for event in events] == ["Pulling the image"]
    assert SLOW_SECONDS <= time.monotonic() - began < SLOW_SECONDS + 1


@pytest.mark.parametrize("fault", FAILED_STARTS)
async def test_a_failed_start_leaves_nothing_and_frees_the_name(rig, fault):
    rig.engine.faults.append(fault)
    assert (await failure(rig.create())).reason == FAILED_STARTS[fault]
    assert (rig.engine.running, rig.world.layers()) == ([], [])
    await rig.create()
    assert await rig.run("one", "echo hello") == ["hello"]


async def test_a_lost_box_says_why_and_is_started_again_on_its_layer(rig):
    await rig.create()
    await rig.run("one", "touch kept")
    sleeping = asyncio.create_task(rig.run("one", "sleep 100"))
    await asyncio.sleep(1)
    rig.box_of("one").crash()
    error = await failure(sleeping)
    status = await rig.call("status", "one")
    assert (error.reason, status.state, status.cause) == ("sandbox_lost", "stopped", "crash")
    assert status.message.startswith(error.message)
    await asyncio.sleep(1)
    assert rig.gateway.find("one").state is State.STOPPED
    assert await rig.run("one", "ls") == ["kept"]


async def test_calls_that_find_no_box_share_one_start(rig):
    rig.world.set_pool("pool = 0")  # so that every box is this sandbox's
    await rig.create()
    rig.box_of("one").crash()
    await asyncio.sleep(1)
    rig.engine.faults.append("slow")
    assert await asyncio.gather(*(rig.run("one", f"echo {n}") for n in range(5))) == [[str(n)] for n in range(5)]
    assert len(rig.engine.boxes) == 2


async def test_a_caller_who_leaves_ends_only_its_own_start(rig):
    rig.world.set_pool("pool = 0")  # so that the fault meets this sandbox's box
    await rig.create()
    rig.box_of("one").crash()
    await asyncio.sleep(1)
    rig.engine.faults.append("never")
    leaving = asyncio.create_task(rig.run("one", "echo first"))
    await asyncio.sleep(1)
    staying = asyncio.create_task(rig.run("one", "echo second"))
    await asyncio.sleep(1)
    leaving.cancel()
    async with asyncio.timeout(1):
        assert await staying == ["second"]


async def test_destroying_does_not_wait_for_a_box_that_never_starts(rig):
    rig.engine.faults.append("never")
    creating = asyncio.create_task(rig.create())
    await asyncio.sleep(1)
    async with asyncio.timeout(1):
        await rig.call("destroy", "one")
        assert (await failure(creating)).reason == "destroyed"
    assert rig.engine.running == []


async def test_new_settings_get_a_new_box_only_if_they_need_one(rig):
    await rig.create()
    first = rig.box_of("one")
    rig.world.configure(allow_net=["example.org"])
    assert (await rig.call("reconfigure", "one")).allow_net == ["example.org"]
    assert rig.box_of("one") is first
    rig.world.configure(memory="1GiB")
    await rig.call("reconfigure", "one")
    assert (first.is_stopped, rig.box_of("one").spec.limits.memory) == (True, 1 << 30)


@pytest.mark.parametrize("fault", FAILED_STARTS)
@pytest.mark.parametrize("operation", ["reconfigure", "reset", "snapshot-restore"])
async def test_a_change_that_fails_leaves_the_old_box_and_its_work(rig, operation, fault):
    rig.world.set_pool("pool = 0")  # so that the fault meets this sandbox's box
    await rig.create()
    await rig.call("snapshot-save", "one", name="empty")
    await rig.run("one", "touch kept")
    box = rig.box_of("one")
    sleeping = asyncio.create_task(rig.run("one", "sleep 1000"))
    await asyncio.sleep(1)
    rig.world.configure(memory="1GiB")
    fields = {"name": "empty"} if operation == "snapshot-restore" else {}
    rig.engine.faults.append(fault)
    assert (await failure(rig.call(operation, "one", **fields))).reason == FAILED_STARTS[fault]
    assert (rig.engine.running, sleeping.done(), await rig.run("one", "ls")) == ([box], False, ["kept"])

    await rig.call(operation, "one", **fields)
    assert (await failure(sleeping)).reason == "sandbox_lost"
    assert await rig.run("one", "ls") == (["kept"] if operation == "reconfigure" else [])


async def test_a_reset_goes_on_when_its_caller_leaves(rig):
    rig.world.set_pool("pool = 0")  # so that the fault meets this sandbox's box
    await rig.create()
    await rig.run("one", "touch old")
    rig.engine.faults.append("slow")
    resetting = asyncio.create_task(rig.call("reset", "one"))
    await asyncio.sleep(1)
    resetting.cancel()
    assert await rig.run("one", "ls") == []


async def test_the_log_has_each_change_of_state_under_the_sandboxs_id(rig):
    first = await rig.create()
    second = await rig.create("two")
    await rig.call("reset", "one")
    await rig.call("destroy", "one")

    def states(sandbox):
        return re.findall(rf"\[{sandbox.id}\] \S+ State \w+ -> (\w+)", "\n".join(rig.log))

    assert states(first) == ["STARTING", "RUNNING", "REPLACING", "RUNNING", "DESTROYING", "DESTROYED"]
    assert states(second) == ["STARTING", "RUNNING"]


async def test_a_reset_that_fails_as_the_sandbox_is_destroyed_is_no_fault_of_the_gateway(rig):
    rig.world.set_pool("pool = 0")  # a warm box would take the fault
    for turns in itertools.count():
        rig.engine.faults.clear()
        await rig.create()
        rig.engine.faults.append("wrong mounts")
        reset = asyncio.create_task(failure(rig.call("reset", "one")))
        await rig.loop.after_turns(turns)
        was_over = reset.done()
        await rig.call("destroy", "one")
        assert (await reset).reason != "internal"
        rig.assert_no_faults()
        if was_over:
            break
    assert turns > 10
