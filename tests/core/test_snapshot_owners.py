"""Whose a snapshot is, and how much may be stored."""

import asyncio
import os

from tests.support.fake_gateway import failure


async def refusal(work):
    error = await failure(work)
    assert error.hint
    return error


async def test_a_guest_has_its_own_workspaces_snapshots_and_no_others(rig):
    await rig.create("one")
    await rig.create("two", workspace=str(rig.world.home / "other"))
    one, two = rig.box_of("one"), rig.box_of("two")
    await rig.run("one", "touch private")
    private = await rig.ask("snapshot-save", "one", name="private")
    assert await two.call("snapshot-list") == {"snapshots": []}
    for verb, name in (("restore", "private"), ("restore", private.id), ("delete", private.id)):
        assert "There is no snapshot" in str(await failure(two.call(f"snapshot-{verb}", name=name)))
    own = await two.call("snapshot-save", name="private")
    assert private.id in (await refusal(rig.ask("snapshot-delete", name="private"))).hint
    assert "Only you" in str(await failure(one.call("snapshot-restore", name="private", workspace=True)))
    assert "Only you" in str(await failure(one.call("reset", image="other")))
    assert [found.id for found in (await rig.ask("snapshot-list", of="one")).snapshots] == [private.id]
    await rig.ask("snapshot-restore", "two", name=private.id)
    assert await rig.run("two", "ls") == ["private"]
    assert (await rig.box_of("two").call("snapshot-delete", name="private"))["id"] == own["id"] != private.id
    events = (await rig.ask("events", "two", kind=["snapshot-saved", "restored"])).events
    assert [(event.kind, event.by) for event in events] == [("snapshot-saved", "guest"), ("restored", "user")]


async def test_a_profile_boots_from_one_which_no_guest_can_then_replace(rig):
    await rig.create()
    await rig.run("one", "touch base")
    await rig.ask("snapshot-save", "one", name="base")
    rig.world.configure('[profiles.ready]\nsnapshot = "base"')
    assert "profile ready starts from" in str(await failure(rig.box_of("one").call("snapshot-delete", name="base")))
    await rig.call("destroy", "one")
    await rig.create("two", profile="ready", workspace=str(rig.world.home / "other"))
    assert await rig.run("two", "ls") == ["base"]
    await rig.call("destroy", "two")
    rig.world.configure()
    await rig.ask("snapshot-delete", name="base")


async def test_quotas_bound_the_store_and_deleting_frees_it(rig):
    def fill():
        box.path("~/data").write_bytes(os.urandom(9 << 20))

    def save(name):
        return rig.ask("snapshot-save", "one", name=name)

    rig.world.configure('[quota]\nstorage = "45M"', disk="12M")
    await rig.create()
    await asyncio.sleep(5)  # the disk meter's first walk takes what it finds as the baseline
    box = rig.box_of("one")
    fill()
    assert [(await box.call("snapshot-save", name=name))["name"] for name in ("a", "same")] == ["a", "same"]
    fill()
    assert "code in it may save 12MiB" in str(await failure(box.call("snapshot-save", name="b")))
    await save("b")
    fill()
    await save("c")
    fill()
    await asyncio.sleep(10)
    assert (await rig.call("stats", "one")).disk >= 9 << 20
    assert (await refusal(save("d"))).reason == "quota_exceeded"
    await rig.ask("snapshot-delete", name="a")
    assert (await refusal(save("d"))).reason == "quota_exceeded"
    await rig.ask("snapshot-delete", name="same")
    await save("d")
    await rig.call("destroy", "one")
    for name in "bcd":
        await rig.ask("snapshot-delete", name=name)
    assert (await rig.ask("prune")).held < 2 << 20


async def test_undo_without_checkpoints_says_how_to_have_them(rig):
    await rig.create()
    assert "checkpoints =" in (await refusal(rig.call("undo", "one"))).hint
