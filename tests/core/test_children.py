"""A family's budget, its lifetimes and its names, and what a guest may call."""

import asyncio

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.api.operations import OPERATIONS
from tests.support.fake_gateway import failure


async def refusal(work):
    error = await failure(work)
    assert error.hint
    return error


async def as_guest(rig, caller, operation, /, **request):
    """Return the result of a call by that sandbox's code, or its error, as plain values."""
    try:
        return await rig.box_of(caller).call(operation, **request)
    except SandboxError as error:
        return error.to_json()


async def names(rig):
    return [status.name for status in (await rig.call("list")).sandboxes]


async def test_racing_spawns_stay_within_the_counts_and_the_sums(rig, monkeypatch):
    async def attempt():
        try:
            return int((await rig.call("spawn", "box")).limits["memory"].value) >> 20
        except SandboxError as error:
            return error.reason

    monkeypatch.setattr(rig.engine, "runs_images", True)
    policy = 'at_once = 3, in_all = 4, memory = "128MiB", total_memory = "320MiB", images = ["no/such"]'
    rig.world.configure(f"spawn = {{ {policy} }}")
    await rig.create("box")
    await asyncio.sleep(5)  # the pool is then full, and the faults meet the children's boxes
    assert (await refusal(rig.call("spawn", "box", image="other"))).reason == "forbidden"
    rig.engine.faults.append("refused")  # it cannot start, and so does not count
    assert (await refusal(rig.call("spawn", "box", image="no/such"))).reason == "engine_unavailable"
    rig.engine.faults.extend(["slow"] * 3)
    results = await asyncio.gather(*(attempt() for _ in range(8)))
    assert sorted(map(str, results)) == ["128", "128", "64", *["spawn_limit"] * 5]
    await rig.call("destroy", "box:1")
    await rig.call("spawn", "box", name="last", memory="64MiB")
    assert "`depth`" in (await refusal(rig.call("spawn", "box:last"))).hint
    await rig.call("destroy", "box:last")
    assert "`in_all`" in (await refusal(rig.call("spawn", "box"))).hint
    found = await rig.call("children", "box")
    assert (len(found.children), found.room.in_all) == (2, 0)
    assert [event.kind for event in (await rig.call("events", "box", kind=["spawned"])).events] == ["spawned"] * 4


async def test_a_child_ends_at_its_lifetime_with_its_own_children(rig):
    rig.world.configure('spawn = { depth = 2, lifetime = "1m" }')
    await rig.create("box")
    await rig.call("spawn", "box", name="child", lifetime="4s")
    await rig.call("spawn", "box:child", name="low")
    await rig.call("extend", "box:child", by="1s")
    assert (await refusal(rig.call("extend", "box:child", by="1m"))).reason == "spawn_limit"
    await asyncio.sleep(4.5)
    assert await names(rig) == ["box", "box:child", "box:child:low"]
    await asyncio.sleep(1)
    assert await names(rig) == ["box"]
    assert (await rig.call("children", "box")).room.at_once == 4
    assert {"box:child", "box:child:low"} <= {each.name for each in (await rig.call("usage")).sandboxes}


@pytest.mark.parametrize(("mode", "given"), [("ro", "ro"), ("review", "none")])
async def test_children_follow_the_parents_workspace_mode(rig, mode, given):
    rig.world.configure("spawn = {}")
    await rig.create("box", kernel_id="kernel")
    notebook = await rig.notebook("box").start()
    await as_guest(rig, "box", "spawn", name="apart")
    await as_guest(rig, "box", "spawn", name="writer", workspace="rw")
    assert await names(rig) == ["box", "box:apart", "box:writer"]
    rig.world.configure("spawn = {}", workspace=mode)
    await notebook.restart()
    await asyncio.sleep(1)
    assert await names(rig) == ["box", "box:apart"]
    child = await as_guest(rig, "box", "spawn", workspace="rw")
    assert f"Clamped: workspace is {given}" in " ".join(child["notes"])
    assert child["workspace_mode"] == given
    assert (await notebook.run("call reset")).status == "ok"
    assert '"children":[]' in (await notebook.run("call children")).text


async def test_a_guest_addresses_only_its_children_and_learns_no_other_name(rig):
    async def call(operation, **request):
        return await as_guest(rig, "box:a", operation, **request)

    rig.world.configure("spawn = { depth = 2 }")
    await rig.create("box")
    other = await rig.create("other")
    theirs = await rig.call("spawn", "other", name="a")
    sibling = await rig.call("spawn", "box", name="b")
    await rig.call("spawn", "box", name="a")
    references = ["nobody", "other", other.id, theirs.name, theirs.id, "box", "b", sibling.name]
    for operation in ("status", "destroy"):
        replies = [await call(operation, sandbox=reference) for reference in references]
        assert (replies[0]["reason"], replies) == ("forbidden", replies[:1] * len(references))
    made, again, bad = [await call("spawn", name=name) for name in ("other", "other", "../x")]
    assert (made["name"], again["reason"], bad["reason"]) == ("box:a:other", "name_taken", "bad_request")
    listed, found = await call("children"), await call("status", sandbox="other")
    assert [child["id"] for child in listed["children"]] == [found["id"]] == [made["id"]]
    await call("destroy", sandbox="other")
    assert await names(rig) == ["box", "other", "other:a", "box:b", "box:a"]


async def test_the_guest_may_call_only_its_own_operations_on_itself(rig):
    async def reason(operation, **request):
        return (await as_guest(rig, "one", operation, **request)).get("reason")

    await rig.create(kernel_id="kernel")
    await rig.create("neighbour", workspace=None)
    # With a field that none has, so that those which are let through stop short of doing anything.
    assert {name: await reason(name, unknown=1) for name in OPERATIONS} == {
        name: "bad_request" if operation.guest or name == "destroy" else "forbidden"
        for name, operation in OPERATIONS.items()
    }
    assert await reason("destroy") == await reason("destroy", sandbox="neighbour") == "forbidden"  # not its child
    assert await reason("exec", command=["touch", "own"]) is None
    assert await reason("exec", command=["touch", "intruded"], sandbox="neighbour") == "forbidden"
    assert await reason("status", sandbox="no-such-sandbox") == "forbidden"
    assert (await rig.run("one", "ls"), await rig.run("neighbour", "ls")) == (["own"], [])
