"""Prints each measure beside its baseline. Exits with 1 if a target is missed."""

import argparse
import os
import platform
import sys

from . import commands, files, kernels, network, snapshots
from .measure import heading

_AREAS = {
    "kernels": (kernels.run, 1),
    "commands": (commands.run, 10),
    "network": (network.run, 0.2),
    "files": (files.run, 0.05),
    "snapshots": (snapshots.run, 1),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of a kernel's start; the rest are in proportion")
    parser.add_argument("--only", choices=_AREAS)
    options = parser.parse_args()
    rounds = max(2, options.rounds)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, uid {os.getuid()}, {rounds} rounds")
    heading()
    met = []
    for name, (run, share) in _AREAS.items():
        if options.only in (None, name):
            met += run(max(2, round(rounds * share)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
