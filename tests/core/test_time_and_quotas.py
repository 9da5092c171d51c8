"""Lifetimes and quotas, at their real lengths."""

import asyncio

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.lifecycle import DEFAULT_LIFETIME
from sandbox_kernel.gateway.lifecycle.lifetime import IDLE_SECONDS
from tests.support.fake_gateway import failure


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


async def assert_refused(rig, quota):
    error = await failure(rig.create("refused"))
    assert (error.reason, f"the {quota} quota is used up" in error.message) == ("quota_exceeded", True)
    assert f"raise `{quota}` under [quota]" in error.hint


async def warnings(rig, sandbox):
    return (await rig.call("health", sandbox)).warnings


async def test_used_up_memory_hours_stop_a_box_and_hold_for_the_next_gateway(rig):
    rig.world.configure("[quota]\nmemory_hours = 0.00001")  # about 40 s of a fake box's 1 MiB
    await rig.create()
    assert await rig.run("one", "echo fine") == ["fine"]
    assert "stopped because the memory_hours quota is used up" in (await failure(rig.run("one", "sleep 60"))).message
    assert "cannot start" in (await failure(rig.run("one", "echo"))).message
    assert [warning.reason for warning in await warnings(rig, "one")] == ["sandbox_lost", "quota_exceeded"]
    assert (await rig.call("events", "one", kind=["limit-exceeded"])).events[0].details["quota"] == "memory_hours"
    await rig.restart()
    await assert_refused(rig, "memory_hours")
    assert (rig.engine.running, rig.world.layers()) == ([], [])
    rig.world.configure()
    await rig.create()
    await rig.run("one", "echo")


async def test_storage_stops_the_writer_and_counts_what_ended_sandboxes_left(rig):
    rig.world.configure('[quota]\nstorage = "20MiB"')
    await rig.create("keeper", workspace=None)
    rig.box_of("keeper").path("/workspace/kept").write_bytes(bytes(19 << 20))
    await rig.call("destroy", "keeper")
    for name in ("keeper", "writer"):
        await rig.create(name, workspace=None)
    assert [warning.reason for warning in await warnings(rig, "keeper")] == ["near_quota"]
    writing = asyncio.create_task(rig.run("writer", "sleep 60"))
    await asyncio.sleep(5)  # the disk meter's first walk takes what it finds as the baseline
    rig.box_of("writer").path("~/more").write_bytes(bytes(10 << 20))
    assert "the storage quota is used up" in (await failure(writing)).message
    assert (await rig.call("stats", "keeper")).state == "running"
    await assert_refused(rig, "storage")
    for name, path in (("writer", "~/more"), ("keeper", "/workspace/kept")):
        await rig.run(name, "echo")
        rig.box_of(name).path(path).unlink()
    await asyncio.sleep(10)
    assert (await rig.call("usage")).quotas[0].used < 1 << 20
    await rig.create("another", workspace=None)
    assert await warnings(rig, "another") == []


async def test_a_damaged_record_refuses_boxes_only_under_a_quota(rig):
    await rig.stop()
    (record := rig.world.state / "history.sqlite").write_text("damaged" * 100)
    await rig.start()
    await rig.create()
    await asyncio.sleep(10)
    assert "doctor --fix" in (await warnings(rig, "one"))[0].hint
    await rig.run("one", "echo")
    rig.world.configure('[quota]\ncpu = "1h"')
    assert "cannot be used" in (await failure(rig.create("two"))).message
    await asyncio.sleep(10)
    assert "quotas cannot be checked" in (await warnings(rig, "one"))[:-1][0].message
    record.unlink()
    await rig.run("one", "echo")
