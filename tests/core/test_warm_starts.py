"""The pool's decisions: when a warm box is made, used and given up."""

import asyncio
import itertools

import pytest

from sandbox_kernel.gateway.pool.pool import Pool
from sandbox_kernel.gateway.pool.warm_start import WarmBudget


def warm_boxes(rig):
    return [box for box in rig.engine.running if box.sandbox not in rig.gateway.sandboxes]


async def warm_up(rig):
    await rig.create("first")
    await rig.call("destroy", "first")
    await asyncio.sleep(5)
    (box,) = warm_boxes(rig)
    return box


async def test_a_start_takes_the_warm_box_and_its_kernel_and_another_is_made(rig):
    box = await warm_up(rig)
    (kernel,) = box.kernels
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one").start()
    await notebook.run("echo warm")
    assert (rig.box_of("one"), kernel.cells) == (box, ["echo warm"])
    await asyncio.sleep(5)
    assert len(warm_boxes(rig)) == 1


async def test_a_restart_takes_a_kernel_that_was_started_during_a_pause(rig):
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one").start()
    await asyncio.sleep(5)
    _, waiting = rig.box_of("one").kernels
    await notebook.restart()
    await notebook.run("echo warm")
    assert waiting.cells == ["echo warm"]


@pytest.mark.parametrize("change", ["settings", "crash"])
async def test_a_warm_box_that_no_longer_fits_is_not_used(rig, change):
    box = await warm_up(rig)
    if change == "crash":
        box.crash()
    else:
        rig.world.configure(memory="1GiB")
    await rig.create()
    assert await rig.run("one", "echo cold") == ["cold"]
    assert rig.box_of("one") is not box
    await asyncio.sleep(5)
    assert box.is_stopped


async def test_a_warm_box_is_given_up_after_half_an_hour_without_a_start(rig):
    box = await warm_up(rig)
    await asyncio.sleep(1700)
    assert warm_boxes(rig) == [box]
    await asyncio.sleep(200)
    assert warm_boxes(rig) == []


@pytest.mark.parametrize("fault", ["refused", "crash", "never"])
async def test_a_warm_box_that_fails_is_not_tried_again_and_again(rig, fault):
    await rig.create()
    rig.engine.faults.extend([fault] * 10)
    await asyncio.sleep(600)
    assert len(rig.engine.faults) >= 8
    assert warm_boxes(rig) == []


async def test_starts_that_never_pause_do_not_starve_the_pool(rig):
    for number in range(20):
        await rig.create(f"s{number}")
        await asyncio.sleep(0.2)
    assert rig.gateway.pool.hits


async def test_warm_boxes_and_kernels_are_capped_across_the_gateway(rig):
    async def counts():
        await asyncio.sleep(10)
        pool = (await rig.call("info")).pool
        return pool.warm, pool.kernels

    rig.world.set_pool("pool = 2\nspares = 3")
    rig.world.configure("[profiles.other]\ncpus = 1")
    notebooks = []
    for name in ("one", "two"):
        await rig.create(name, kernel_id=f"kernel-of-{name}")
        notebooks.append(await rig.notebook(name).start())
    assert await counts() == (2, 1)
    older = set(warm_boxes(rig))
    await rig.create("other", profile="other")
    await rig.call("destroy", "other")
    assert await counts() == (2, 0)
    newer = set(warm_boxes(rig))
    assert (len(older), len(newer), older & newer) == (2, 2, set())
    await rig.create("again", profile="other")
    assert rig.box_of("again") in newer
    assert [(await notebook.run("echo on")).text for notebook in notebooks] == ["on\n"] * 2


async def test_the_pool_closes_at_any_point_of_a_refill(rig):
    gateway = rig.gateway
    await rig.create()
    request = gateway.find("one").planner.request
    await gateway.pool.close()
    for turns in itertools.count():
        pool = Pool(gateway.pool._factory, WarmBudget())
        with pool.holding(request):
            await rig.loop.after_turns(turns)
        was_full = (await pool.describe()).warm
        async with asyncio.timeout(100):
            await pool.close()
        assert warm_boxes(rig) == []
        if was_full:
            break
    assert turns > 20
