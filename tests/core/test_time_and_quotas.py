"""Lifetimes and quotas, at their real lengths."""

import asyncio

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.lifecycle import DEFAULT_LIFETIME
from sandbox_kernel.gateway.lifecycle.lifetime import IDLE_SECONDS


async def test_a_lifetime_ends_a_busy_sandbox_unless_it_is_extended(rig):
    await rig.create("ending", lifetime="60s")
    await rig.create("extended", lifetime="60s")
    await rig.call("extend", "extended", by="60s")
    with pytest.raises(SandboxError, match="reached the end of its lifetime of"):
        await rig.run("ending", "sleep 100")
    assert await rig.run("extended", "echo on") == ["on"]
    await asyncio.sleep(61)
    assert rig.gateway.sandboxes == {}


async def test_the_default_lifetime_ends_only_an_unused_sandbox(rig):
    for name in ("unused", "watched", "used", "with-job"):
        await rig.create(name, lifetime=DEFAULT_LIFETIME)
    await rig.call("bg", "with-job", command=["sleep", "10000"])
    await asyncio.sleep(IDLE_SECONDS - 10)
    await rig.run("used", "echo")
    await rig.call("status", "watched")
    await asyncio.sleep(20)
    assert [each.name for each in (await rig.call("list")).sandboxes] == ["used", "with-job"]


async def test_a_restart_does_not_renew_a_kernels_lifetime(rig):
    rig.world.configure(kernel_lifetime="100s")
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one").start()
    await asyncio.sleep(60)
    await notebook.restart()
    assert (await notebook.run("sleep 30")).status == "ok"
    assert "`kernel_lifetime` of 100 s" in (await notebook.run("sleep 30")).error


async def test_a_used_up_quota_stops_the_box_and_refuses_every_new_one(rig):
    rig.world.configure('[quota]\ncpu = "100s"')
    await rig.create()
    await rig.run("one", "burn 90")
    await rig.run("one", "sleep 10")
    await rig.run("one", "burn 20")
    with pytest.raises(SandboxError, match="cpu quota"):
        await rig.run("one", "sleep 10")
    for refused in (rig.run("one", "echo"), rig.call("reset", "one"), rig.create("two")):
        with pytest.raises(SandboxError) as caught:
            await refused
        assert caught.value.reason == "quota_exceeded"
    rig.world.configure('[quota]\ncpu = "200s"')
    assert await rig.run("one", "echo on") == ["on"]


async def test_a_lifetime_is_extended_only_within_the_ceiling(rig):
    rig.world.configure('[ceiling]\nlifetime = "1h"')
    before = (await rig.create("kept", lifetime="3s")).expires
    assert round((await rig.call("extend", "kept", by="30m")).expires - before) == 1800
    for refused in (rig.call("extend", "kept", by="45m"), rig.create("long", lifetime="2h")):
        with pytest.raises(SandboxError) as caught:
            await refused
        assert caught.value.reason == "bad_request"
        assert caught.value.hint
    await rig.create("brief", lifetime="3s")
    await asyncio.sleep(1800)
    assert [each.name for each in (await rig.call("list")).sandboxes] == ["kept"]
    await asyncio.sleep(10)
    assert rig.gateway.sandboxes == {}


async def test_only_so_many_run_at_once_even_when_they_race(rig):
    rig.world.configure("[ceiling]\nsandboxes = 2")
    rig.engine.faults.extend(["slow"] * 2)
    results = await asyncio.gather(*(rig.create(f"n{number}") for number in range(4)), return_exceptions=True)
    assert sorted(getattr(result, "reason", "made") for result in results) == ["made"] * 2 + ["too_many"] * 2
    await rig.call("destroy", (await rig.call("list")).sandboxes[0].name)
    await rig.create("next")
    assert await rig.run("next", "echo room") == ["room"]
