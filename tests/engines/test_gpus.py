"""GPUs, with stand-ins for the devices and the driver: zero devices, and a system library under CUDA's name."""

import ctypes.util
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support import daemons

LOOK = """
import ctypes, glob, os, shutil
def reads(path):
    return open(path, 'r+b', 0).read(1) == bytes(1)
try:
    library = hasattr(ctypes.CDLL('libcuda.so.1'), 'zlibVersion')
except OSError:
    library = False
print([os.path.basename(p) for p in sorted(glob.glob('/dev/nvidia*')) if reads(p)], library)
"""
CONTROLS = ["nvidia-uvm", "nvidiactl"]


@pytest.fixture
def driver():
    """Where root's guest, which has another uid, can reach it."""
    daemons.need(root=True)
    with tempfile.TemporaryDirectory(prefix="driver-") as name:
        (root := Path(name)).chmod(0o755)
        for folder in ("dev", "usr/bin", "usr/lib64"):
            (root / folder).mkdir(parents=True)
        for device in (*CONTROLS, "nvidia0", "nvidia1", "nvidia2"):
            os.mknod(root / "dev" / device, stat.S_IFCHR, os.stat("/dev/zero").st_rdev)
            (root / "dev" / device).chmod(0o666)
        ctypes.CDLL(ctypes.util.find_library("z"))
        zlib = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libz.so" in line)
        shutil.copy(zlib, root / "usr/lib64/libcuda.so.999.1")
        (root / "usr/lib64/libcuda.so.1").symlink_to("libcuda.so.999.1")
        (root / "usr/bin/nvidia-smi").write_text("#!/bin/sh\necho stand-in\n")
        (root / "usr/bin/nvidia-smi").chmod(0o755)
        yield root


def look(**options):
    with Sandbox.create(**options) as box:
        seen = box.exec(["python", "-c", LOOK]).stdout.strip()
        return seen, box.exec("nvidia-smi").stdout.strip(), " ".join(box.status().notes)


@pytest.mark.engines("bubblewrap", "docker", "docker-image", "podman")
@pytest.mark.not_on("kubernetes", "the cluster hands them out, as test_kubernetes_starts.py sees it asked to")
def test_a_gpu_is_there_only_if_asked_for(engine_world, driver):
    os.environ["NVIDIA_DRIVER_ROOT"] = str(driver)
    seen, said, notes = look()
    assert (seen, said != "stand-in", "has an NVIDIA GPU, which is not shared" in notes) == ("[] False", True, True)
    engine_world.configure(gpus=[2])
    seen, said, notes = look()
    assert (seen, said) == (f"{sorted([*CONTROLS, 'nvidia2'])} True", "stand-in")
    assert "GPU 2 of this machine's 3: shared" in notes


def test_the_ceiling_caps_them(world, driver):
    os.environ["NVIDIA_DRIVER_ROOT"] = str(driver)
    for ceiling, numbers in (('"all"', "012"), (1, "0"), (0, "")):
        world.configure(f"[ceiling]\ngpus = {ceiling}", gpus="all")
        seen, _, notes = look()
        devices = sorted([*CONTROLS * bool(numbers), *(f"nvidia{number}" for number in numbers)])
        assert (seen, "ceiling allows none" in notes) == (f"{devices} {bool(numbers)}", not numbers)


def test_what_cannot_be_had_stops_the_start(world, driver):
    def refusal(gpus):
        world.configure(gpus=gpus)
        with pytest.raises(SandboxError) as caught:
            Sandbox.create()
        assert caught.value.reason == "no_gpu"
        return str(caught.value)

    os.environ["NVIDIA_DRIVER_ROOT"] = str(driver)
    assert "4 GPUs, and this machine has [0, 1, 2]" in refusal(4)
    (driver / "dev/nvidia7").symlink_to("/dev/zero")
    assert "the GPUs [7]" in refusal([7])
    (driver / "usr/lib64/libcuda.so.1").unlink()
    assert "libcuda.so.1 was not found" in refusal(1)
    (driver / "dev/nvidia-uvm").unlink()
    assert "nvidia-modprobe" in refusal(1)
    shutil.rmtree(driver / "dev")
    assert "has no NVIDIA GPU" in refusal("all")
    world.configure()
    assert look()[2] == ""


@pytest.mark.engines("docker-image")
def test_a_daemon_with_no_gpu_is_asked_and_refuses(engine_world, tmp_path):
    os.environ["NVIDIA_DRIVER_ROOT"] = str(tmp_path)
    engine_world.configure(gpus=1)
    with pytest.raises(SandboxError, match="container toolkit"):
        Sandbox.create()
    assert engine_world.leftovers() == []


@pytest.mark.not_on("kubernetes", "a node sizes it, as test_kubernetes_starts.py sees it asked to")
def test_shared_memory_is_as_large_as_memory(engine_world):
    for megabytes in (300, 900):
        with Sandbox.create(memory=f"{megabytes}MiB") as box:
            code = "import os; found = os.statvfs('/dev/shm'); print(found.f_blocks * found.f_frsize >> 20)"
            assert int(box.exec(["python", "-c", code]).stdout) == megabytes
            assert box.exec("head -c 100M /dev/zero > /dev/shm/batch").exit_code == 0
