"""What the gateway makes of the settings and of the workspace, when it starts a box or restarts a kernel."""

import os
from pathlib import Path

import pytest

from sandbox_kernel import SandboxError
from tests.support.fake_engine import FakeBox


async def test_a_restart_with_a_mistake_in_the_settings_says_so_and_keeps_the_old_ones(rig):
    rig.world.configure(memory="1GiB")
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one").start()
    rig.world.configure(memory="1")
    await notebook.restart()
    assert "needs a unit" in (await notebook.run("echo")).text
    assert (await rig.call("status", "one")).limits["memory"].value == 1 << 30


@pytest.mark.parametrize("loose", ["memory", "cpus", "processes"])
async def test_the_ceiling_can_require_each_limit_to_be_enforced(rig, monkeypatch, loose):
    monkeypatch.setattr(FakeBox, "enforced", FakeBox.enforced - {loose})
    for name in ("memory", "cpus", "processes", "disk"):
        rig.world.configure(f'[ceiling]\nrequire_enforced = ["{name}"]')
        if name in (loose, "disk"):
            with pytest.raises(SandboxError, match=f"requires {name} to be enforced"):
                await rig.create(name, kernel_id="kernel")
        else:
            await rig.create(name)
            assert await rig.run(name, "echo on") == ["on"]


async def test_a_pipe_in_the_workspace_is_pointed_out(rig):
    os.mkfifo(rig.world.workspace / "pipe")
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one").start()
    assert "pipe is a named pipe" in (await notebook.run("echo")).text


async def test_a_caches_layer_is_for_one_folder_unless_the_profile_shares_it(rig):
    async def cache_of(name, folder):
        await rig.create(name, workspace=str(rig.world.home / folder))
        (mount,) = (mount for mount in rig.box_of(name).spec.mounts if mount.target == "/cache")
        assert mount.writable
        return Path(mount.source)

    async def passes(first, second, **changes):
        rig.world.configure(**keys)
        (await cache_of("first", first) / "left").write_text(first)
        rig.world.configure(**keys | changes)
        found = [path.read_text() for path in (await cache_of("second", second)).glob("left")]
        for name in ("first", "second"):
            await rig.call("destroy", name)
        return found == [first]

    keys = {"caches": ["pip"]}
    assert await passes("a", "a")
    assert not await passes("a", "b")
    assert not await passes("a", "a", workspace="review")
    keys["cache_scope"] = "profile"
    assert await passes("c", "d")
    volumes = (await rig.call("volume-list")).volumes
    assert [volume.name[:6] for volume in volumes] == ["cache-"] * 4
    for volume in volumes:
        await rig.call("volume-delete", name=volume.name)
    assert os.listdir(await cache_of("later", "c")) == []
