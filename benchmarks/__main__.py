"""Prints each measure beside its baseline. Exits with 1 if a target is missed."""

import argparse
import os
import platform
import sys

from . import kernels, network
from .measure import heading


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="the network's measures take a fifth as many")
    parser.add_argument("--only", choices=("kernels", "network"))
    options = parser.parse_args()
    rounds = max(2, options.rounds)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, uid {os.getuid()}, {rounds} rounds")
    heading()
    met = kernels.run(rounds) if options.only != "network" else []
    met += network.run(max(2, rounds // 5)) if options.only != "kernels" else []
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
