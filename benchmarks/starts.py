"""The time from asking for a kernel to the reply to its first cell, beside a kernel with no sandbox."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.manager import KernelManager

from tests.support.daemons import IMAGE

from .contenders import PLAIN, bare_docker, connected, execute, first_cell, running, timed_start
from .measure import interleaved, report
from .rig import KERNEL, Rig, User, was_warm

# This script imports nothing else of ours, so the time includes the provisioner's imports.
_FIRST_START = """
import pathlib, sys
from benchmarks.contenders import managed, timed_start
print(timed_start(lambda: managed(sys.argv[1], pathlib.Path(sys.argv[2]))))
"""
_INSTALL = """
import pathlib, site
for package in range(100):
    (folder := pathlib.Path(site.getsitepackages()[0], f"package{package}")).mkdir()
    for module in range(100):
        (folder / f"module{module}.py").write_text("x = 1")
"""


def warm(rig: Rig, rounds: int) -> list[bool]:
    met = []
    for engine, user in rig.users(pool=1):
        with user:
            # Docker's mounts are fixed when a container starts, so its warm boxes serve only folders used before.
            start = partial(_start, user, is_warm=True, in_new_folder=not user.daemon)
            _start(user, KERNEL, is_warm=False)
            times = interleaved({name: user.settled(partial(start, name)) for name in (KERNEL, "python3")}, rounds)
        met.append(report(f"warm start, {engine}", times[KERNEL], PLAIN, times["python3"], 0.15))
    return met


def kept(rig: Rig, rounds: int) -> list[bool]:
    met = []
    for engine, user in rig.users(pool=1):
        with user:
            with running(KERNEL, user.workspace) as manager, connected(manager.client()) as client:
                first_cell(client, _INSTALL)
            start = partial(_start, user, is_warm=True)
            times = interleaved({name: user.settled(partial(start, name)) for name in (KERNEL, "python3")}, rounds)
        met.append(report(f"warm start with 10,000 kept files, {engine}", times[KERNEL], PLAIN, times["python3"], 0.15))
    return met


def restart(rig: Rig, rounds: int) -> list[bool]:
    met = []
    for engine, user in rig.users(pool=1):
        with (
            user,
            running(KERNEL, user.workspace) as ours,
            running("python3", user.workspace) as plain,
            connected(ours.client()) as our_client,
            connected(plain.client()) as plain_client,
        ):
            restarts = {
                "ours": partial(_restart, user, str(ours.kernel_id), ours, our_client),
                "plain": partial(_restart, user, str(ours.kernel_id), plain, plain_client),
            }
            times = interleaved(restarts, rounds)
        met.append(report(f"restart, {engine}", times["ours"], PLAIN, times["plain"], 0.25))
    return met


def cold(rig: Rig, rounds: int) -> list[bool]:
    with User(rig.docker, engine="bubblewrap") as user:
        starts = {name: partial(_start, user, name, is_warm=False) for name in (KERNEL, "python3")}
        if rig.docker:
            user.configure(f'[profiles.docker]\nengine = "docker"\nimage = "{IMAGE}"')
            user.cli("kernelspec", "add", "docker", "--profile", "docker")
            starts |= {
                "docker": partial(_start, user, "docker", is_warm=False),
                "bare": partial(timed_start, partial(bare_docker, IMAGE)),
            }
        times = interleaved({name: user.settled(start) for name, start in starts.items()}, rounds)
    met = [report("cold start, bubblewrap", times[KERNEL], PLAIN, times["python3"], 1.15)]
    if rig.docker:
        met.append(report("cold start, Docker", times["docker"], "bare docker run", times["bare"], 1.25))
    return met


def first(rig: Rig, rounds: int) -> list[bool]:
    times = interleaved({name: partial(_first_start, name) for name in (KERNEL, "python3")}, rounds)
    return [report("first start ever, bubblewrap", times[KERNEL], PLAIN, times["python3"], 2)]


def _start(user: User, name: str, *, is_warm: bool, in_new_folder: bool = False) -> float:
    folder = Path(tempfile.mkdtemp(dir=user.home)) if in_new_folder else user.workspace
    started_at = time.perf_counter()
    with running(name, folder) as manager, connected(manager.client()) as client:
        first_cell(client)
        took = time.perf_counter() - started_at
        assert name == "python3" or was_warm(str(manager.kernel_id)) == is_warm, (
            f"it was not {'warm' if is_warm else 'cold'}"
        )
    return took


def _first_start(name: str) -> float:
    """Time a start in a new process, for a user with an empty home folder, no state and no gateway."""
    with User(pool=1, engine="bubblewrap") as user:
        assert not user.state.exists()
        command = [sys.executable, "-c", _FIRST_START, name, str(user.workspace)]
        return float(subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout)


def _restart(user: User, sandbox: str, manager: KernelManager, client: BlockingKernelClient) -> float:
    execute(client, "left_over = 1")
    user.wait_for_warm_kernel(sandbox)
    user.settle()
    started_at = time.perf_counter()
    manager.restart_kernel()
    first_cell(client, "assert 'left_over' not in globals()")
    return time.perf_counter() - started_at
