"""Prints each measure beside its baseline. Exits with 1 if a target is missed, or could not be measured."""

import argparse
import os
import platform
import sys
import time

from . import cells, commands, files, grading, large_workspace, memory, network, peers, snapshots, starts, wheels
from .measure import heading
from .rig import Rig

_AREAS = {
    "warm": (starts.warm, 1),
    "kept": (starts.kept, 1),
    "restart": (starts.restart, 1),
    "cold": (starts.cold, 1),
    "first": (starts.first, 1),
    "cells": (cells.cells, 1),
    "notebook": (cells.notebook, 0.5),
    "memory": (memory.run, 0.25),
    "peers": (peers.run, 1),
    "commands": (commands.run, 10),
}
"""Each area's function, and its number of rounds as a multiple of --rounds."""
_SLOW_AREAS = {
    "network": (network.run, 0.2),
    "wheels": (wheels.run, 0.3),
    "files": (files.run, 0.05),
    "large": (large_workspace.run, 1),
    "snapshots": (snapshots.run, 1),
    "grading": (grading.run, 200 / 15),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="rounds of a kernel's start; other areas scale")
    areas = _AREAS | _SLOW_AREAS
    names = f"by default {', '.join(_AREAS)}; on request also {', '.join(_SLOW_AREAS)}"
    parser.add_argument("--only", choices=areas, nargs="+", default=_AREAS, metavar="AREA", help=names)
    parser.add_argument("--no-docker", action="store_true", help="leave out the rows that need Docker")
    options = parser.parse_args()
    rounds = max(2, options.rounds)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, uid {os.getuid()}, {rounds} rounds")
    heading()
    met = []
    took = []
    with Rig(with_docker=not options.no_docker) as rig:
        for name in options.only:
            run, share = areas[name]
            started_at = time.monotonic()
            met += run(rig, max(2, round(rounds * share)))
            took.append(f"{name} {time.monotonic() - started_at:.0f}")
    print(f"Seconds taken: {', '.join(took)}. The load was {os.getloadavg()[1]:.1f}.")
    return 0 if all(met) and rig.is_complete else 1


if __name__ == "__main__":
    sys.exit(main())
