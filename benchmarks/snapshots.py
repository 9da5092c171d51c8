"""Booting from a 1 GiB snapshot, and saving it again, on bubblewrap."""

import shutil
import subprocess
from functools import partial
from itertools import count

from sandbox_kernel import Sandbox

from .contenders import managed, timed_start
from .measure import interleaved, report, timed
from .rig import KERNEL, Rig, User

# This resembles installed packages: many small files, and a few that hold most of the bytes.
_FILL = """
import os
for number in range(10_000):
    os.makedirs(folder := f"/sandbox/home/packages/{number // 20}", exist_ok=True)
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom(10_000 if number % 100 else 9_747_420))
"""


def run(rig: Rig, rounds: int) -> list[bool]:
    with User(engine="bubblewrap") as user, Sandbox.create() as sandbox:
        assert sandbox.exec(["python", "-c", _FILL], timeout=None).exit_code == 0
        (layer,) = user.state.glob("layers/*/*/files")
        copy = user.root / "copy"
        numbers = count()
        first = timed(partial(sandbox.snapshot_save, "big"))

        def save_again() -> float:
            sandbox.exec("date +%N >> ~/packages/0/1")
            return timed(partial(sandbox.snapshot_save, f"again-{next(numbers)}"))

        def copy_all() -> float:
            took = timed(partial(subprocess.run, ["cp", "-a", layer, copy], check=True))
            shutil.rmtree(copy)
            return took

        saves = interleaved({"save": save_again, "copy": copy_all}, max(3, rounds // 4))
        user.configure('[profiles.big]\nsnapshot = "big"')
        user.cli("kernelspec", "add", "big", "--profile", "big")
        starts = {name: partial(timed_start, partial(managed, name, user.workspace)) for name in (KERNEL, "big")}
        first_boot = starts["big"]()
        boots = interleaved(starts, rounds)
    met = [
        report("boot from a snapshot", boots["big"], "cold start", boots[KERNEL], 1.3),
        report("second save", saves["save"], "cp -a", saves["copy"], 0.2),
    ]
    print(f"The first save took {first:.1f} s, and the first boot {first_boot:.1f} s.")
    return met
