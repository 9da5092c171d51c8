"""A sandbox that comes from the pool cannot be told from one that starts cold, on any engine."""

import os
import subprocess

import pytest

from sandbox_kernel import Sandbox
from tests.support import warm_boxes
from tests.support.pool import WAS_WARM, pool, until_warm, until_warm_kernels, warm_box_ids
from tests.support.waiting import eventually

PROBE = """
import multiprocessing.process, os, resource, socket, sys
def probe():
    shell, writable = get_ipython(), lambda path: os.access(path, os.W_OK)
    with open("/proc/self/status") as status:
        confinement = [line for line in status if line.startswith(("Cap", "Seccomp", "NoNewPrivs", "Uid", "Umask"))]
    with open("/proc/self/mountinfo") as table:
        flags = {fields[4]: set(fields[5].split(",")) & {"ro", "nosuid", "nodev"} for fields in map(str.split, table)}
    return {
        "cwd": [os.getcwd(), shell.starting_dir, *map(str, _dh), multiprocessing.process.ORIGINAL_DIR],
        "path": sys.path,
        "env": {**os.environ, "KEY": os.environ["KEY"][:15], "HOSTNAME": None},
        "names": sorted(name for name in shell.user_ns if not name.startswith("_i")),
        "session": globals().get("__session__"),
        "count": [shell.execution_count, len(In)],
        "files": [sorted({*os.listdir(folder)} - {"__pycache__"}) for folder in ("/", ".", os.environ["HOME"])],
        "writable": [writable(path) for path in ("/", ".", "..", ".git", ".git/config", ".envrc", "/data", "/etc")],
        "mounts": {path: sorted(found) for path, found in flags.items()},
        "file size": resource.getrlimit(resource.RLIMIT_FSIZE),
        "confinement": confinement,
    }
"""
STILL_WAITING = """[
    f"{name}.{key}" for name, module in list(sys.modules.items()) if not name.startswith("_sandbox_guest")
    for key, value in list(getattr(module, "__dict__", {}).items())
    if type(value) in (str, type(__import__("pathlib").Path())) and str(value).startswith("/run/sandbox/wait" "ing")
]"""
MARK, FIND = "echo x | tee ~/mine /tmp/mine mine", "cat ~/mine /tmp/mine mine"


@pytest.fixture
def world(engine_world):
    return engine_world


def test_a_warm_kernel_and_a_restarted_one_are_just_like_a_cold_one(world, engine):
    subprocess.run(["git", "init", "-q", world.workspace], check=True)
    (world.workspace / ".envrc").write_text("true")
    (world.workspace / "helper.py").write_text("answer = 42")
    (world.home / "data").mkdir()
    os.environ.update(MY_KEY="the-real-value-of-the-key", JPY_SESSION_NAME="analysis.ipynb")
    is_synced = engine == "kubernetes"
    mounts = "" if is_synced else 'mounts = [{source = "~/data", target = "/data"}]'
    more = f'{mounts}\n[profiles.default.secrets.KEY]\nfrom_env = "MY_KEY"'
    world.configure(f'{more}\nhosts = ["api.example.test"]', disk="1GiB", memory="2GiB")

    def look(kernel):
        seen = kernel.value("probe()", PROBE)
        assert kernel.value("__import__('helper').answer") == 42
        assert kernel.value(STILL_WAITING) == []
        return seen, kernel.value(WAS_WARM), kernel.value("__import__('random').random(), os.environ['KEY']")

    cold = world.kernel()
    expected, was_warm, first = look(cold)
    assert not was_warm
    assert expected["env"]["JPY_SESSION_NAME"] == "analysis.ipynb"
    cold.close()

    until_warm()
    warm = world.kernel()
    seen, was_warm, second = look(warm)
    assert seen == expected
    assert was_warm
    assert (pool().hits, pool().misses) == (1, 1)
    assert first[0] != second[0]
    assert first[1] != second[1]
    warm.ok("open('made.txt', 'w').write('warm'); kept = 1")
    assert (world.workspace / "made.txt").stat().st_uid == os.getuid()
    assert warm.error("open('.envrc', 'w')") == (None if is_synced else "OSError")
    assert (world.workspace / ".envrc").read_text() == "true"
    (world.workspace / "made.txt").unlink()

    until_warm_kernels()
    warm.restart()
    seen, was_warm, third = look(warm)
    assert seen == expected
    assert was_warm
    assert third[0] != second[0]
    assert third[1] == second[1]


def test_a_box_serves_one_sandbox_and_none_is_left_behind(world):
    with Sandbox.create() as first:
        first.exec(MARK)
    until_warm()
    (ready,) = warm_box_ids(world)
    with Sandbox.create() as second:
        assert second.status().id == ready
        assert second.run_code(f"import os, sys; os.getcwd(), {WAS_WARM}").text == "('/workspace', True)"
        assert second.exec(FIND).stdout == ""
        second.exec(MARK)
    until_warm()
    with Sandbox.create() as third:
        assert third.status().id != ready
        assert third.exec(FIND).stdout == ""
        assert third.exec(f"{MARK}; {FIND}").stdout == "x\nx\nx\nx\n"
    assert pool().hits == 2
    until_warm()
    assert (warm_boxes.ids(), world.leftovers()) == (warm_box_ids(world), [])
    assert not world.is_clean()
    world.cli("gateway", "stop")
    eventually(world.is_clean)
