"""Booting from a 1 GiB snapshot, and saving it again, on bubblewrap."""

import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import count

from sandbox_kernel import Sandbox
from tests.support.world import World

from .contenders import cold_start, managed
from .measure import interleaved, report

# As installed packages are: many small files, and a few that hold most of the bytes.
_FILL = """
import os
for number in range(10_000):
    os.makedirs(folder := f"/sandbox/home/packages/{number // 20}", exist_ok=True)
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom(10_000 if number % 100 else 9_747_420))
"""


def run(rounds: int) -> list[bool]:
    with World(engine="bubblewrap") as world, Sandbox.create() as box:
        assert box.exec(["python", "-c", _FILL], timeout=None).exit_code == 0
        (layer,), copy, numbers = world.state.glob("layers/*/*/files"), world.root / "copy", count()
        first = _timed(partial(box.snapshot_save, "big"))

        def save_again() -> float:
            box.exec("date +%N >> ~/packages/0/1")
            return _timed(partial(box.snapshot_save, f"again-{next(numbers)}"))

        def copy_all() -> float:
            took = _timed(partial(subprocess.run, ["cp", "-a", layer, copy], check=True))
            shutil.rmtree(copy)
            return took

        saves = interleaved({"save": save_again, "copy": copy_all}, max(3, rounds // 4))
        world.configure('[profiles.big]\nsnapshot = "big"')
        world.cli("kernelspec", "add", "big", "--profile", "big")
        starts = {
            name: partial(cold_start, partial(managed, name, world.workspace)) for name in ("sandboxed-python", "big")
        }
        first_boot = starts["big"]()
        boots = interleaved(starts, rounds)
    met = [
        report("boot from a snapshot", boots["big"], "cold start", boots["sandboxed-python"], 1.3),
        report("second save", saves["save"], "cp -a", saves["copy"], 0.2),
    ]
    print(f"The first save took {first:.1f} s, and the first boot {first_boot:.1f} s.")
    return met


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
