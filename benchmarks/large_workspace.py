"""Starts and trivial commands in a workspace of 200,000 files, beside an empty one."""

import functools
import subprocess
from pathlib import Path

from sandbox_kernel import Sandbox
from sandbox_kernel.hostfs.search import FolderSearch

from .measure import interleaved, report, timed
from .rig import Rig, User

FILES = 200_000
PER_FOLDER = 50
HOOK = "z/y/repo/.git/hooks"


def run(rig: Rig, rounds: int) -> list[bool]:
    with User(engine="bubblewrap") as user:
        large = user.home / "large"
        small = user.workspace
        _fill(large)
        for top in (large, small):
            (top / HOOK).mkdir(parents=True)
            (top / "z/y/.env").write_text("TOKEN=the-real-value\n")
        find = ["find", str(large), "-name", ".git"]
        first = {
            "ours": lambda: timed(FolderSearch(str(large)).run),
            "find": lambda: timed(lambda: subprocess.run(find, capture_output=True, check=True)),
        }
        searches = interleaved(first, min(rounds, 5))
        starts = interleaved({top.name: functools.partial(_start, top) for top in (large, small)}, rounds)
        with Sandbox.create(workspace=large) as in_large, Sandbox.create(workspace=small) as in_small:
            is_protected = in_large.exec(f"! touch {HOOK}/new && ! grep real z/y/.env").exit_code == 0
            trivial = {
                "large": lambda: timed(lambda: in_large.exec("true")),
                "small": lambda: timed(lambda: in_small.exec("true")),
            }
            commands = interleaved(trivial, 10 * rounds)
    print(f"The hook and the key were {'' if is_protected else 'not '}protected.")
    return [
        is_protected,
        report("first search, 200,000 files", searches["ours"], "find", searches["find"], 5),
        report("later start, 200,000 files", starts[large.name], "empty folder", starts[small.name], 1.3),
        report("command, 200,000 files", commands["large"], "empty folder", commands["small"], 1.2),
    ]


def _fill(top: Path) -> None:
    for number in range(FILES // PER_FOLDER):
        folder = top / f"set-{number // 100}" / f"part-{number}"
        folder.mkdir(parents=True)
        for name in range(PER_FOLDER):
            (folder / f"sample-{name}.csv").touch()


def _start(workspace: Path) -> float:
    sandboxes: list[Sandbox] = []
    took = timed(lambda: sandboxes.append(Sandbox.create(workspace=workspace)))
    sandboxes[0].destroy()
    return took
