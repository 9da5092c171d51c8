"""The disk limit never cuts an existing file short, and its default goes by the disk that is written to."""

import contextlib
import os
import subprocess

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.daemons import need
from tests.support.world import World

MIB = 1 << 20
SAVE = """
import os, time
def save(path, size, mode="wb"):
    with open(path, mode) as file:
        for _ in range(size):
            file.write(b"x" * (1 << 20))
            time.sleep(0.02)
"""


@pytest.mark.engines("bubblewrap", "docker", "gvisor")
@pytest.mark.not_on("kubernetes", "a workspace that is larger than `disk` is not sent")
def test_a_file_that_is_larger_than_the_limit_can_be_rewritten(engine_world):
    (data := engine_world.workspace / "data.csv").write_bytes(os.urandom(50 * MIB))
    engine_world.configure(disk="10MiB")
    kernel = engine_world.kernel()
    kernel.ok(SAVE)
    for code, size in (
        ("save('data.csv', 50)", 50),
        ("save('data.csv', 2, 'ab')", 52),
        ("save('draft', 52); os.replace('draft', 'data.csv')", 52),
    ):
        assert (kernel.ok(code).stdout, data.stat().st_size) == ("", size * MIB), code

    # It outgrows the limit. That is said once the file is whole, and it can then be written again.
    assert "ran out of disk" in kernel.ok("save('data.csv', 90)").stdout
    assert (kernel.ok("save('data.csv', 90)").stdout, data.stat().st_size) == ("", 90 * MIB)
    assert kernel.run("save('data.csv', 1000, 'ab')").reply["ename"] == "KeyboardInterrupt"


def test_a_stream_may_replace_a_large_file_but_not_add_one(world):
    (data := world.workspace / "data.csv").write_bytes(b"y" * 8 * MIB)
    world.configure(disk="2MiB")
    with Sandbox.create(workspace=world.workspace) as box:
        box.write_bytes("data.csv", b"x" * 9 * MIB)
        with pytest.raises(SandboxError, match="more than the 2MiB"):
            box.write_bytes("new.csv", b"x" * 3 * MIB)
    assert (os.listdir(world.workspace), data.read_bytes() == b"x" * 9 * MIB) == (["data.csv"], True)


@contextlib.contextmanager
def small_disk(folder, size):
    need("mkfs.ext4", "mount", root=True)
    folder.mkdir(parents=True)
    image = folder.with_name("disk")
    subprocess.run(["mkfs.ext4", "-q", "-m", "0", image, size], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.slow
def test_a_small_disk_for_the_state_limits_only_what_is_written_there(world):
    with small_disk(world.state.parent, "120M"):
        (data := world.workspace / "data.csv").write_bytes(b"y" * 180 * MIB)
        kernel = world.kernel()
        kernel.ok(SAVE)
        rewrite = "rows = open('data.csv', 'rb').read(); open('data.csv', 'wb').write(rows); save('new', 80)"
        assert (kernel.ok(rewrite).stdout, data.stat().st_size) == ("", 180 * MIB)

        result = kernel.run("save(os.path.expanduser('~/big'), 1000)")
        assert result.reply["ename"] == "KeyboardInterrupt"
        assert f"written to the disk that holds {world.state}" in result.stdout
        assert kernel.ok("save('more', 30)").stdout == ""
        kernel.close()


@pytest.mark.slow
def test_what_the_limit_kept_from_being_synced_outlasts_the_sandbox(dockerd):
    with World(dockerd, engine="docker", image=dockerd.kernel_image(), region="far", disk="10MiB") as world:
        world.configure("[regions.far]\nsync = true")
        world.guest("truncate -s 2M fits")
        assert dockerd.volumes() == []
        world.cli("create", "box", "--workspace", world.workspace)
        world.cli("exec", "box", "truncate -s 12M result")
        said = world.cli("destroy", "box")
        (volume,) = dockerd.volumes()
        try:
            assert volume in said.stdout + said.stderr
            assert os.path.getsize(f"{dockerd.api.inspect_volume(volume)['Mountpoint']}/result") == 12 * MIB
        finally:
            dockerd.api.remove_volume(volume)
