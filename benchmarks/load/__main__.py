"""Puts a private gateway under load, and kills processes that it started itself. Exits with 1 if a check fails."""

import argparse
import os
import platform
import signal
import sys
import traceback
from collections.abc import Callable

from tests.support.daemons import Missing

from . import crowd, cycles, faults, hub, upgrade
from .harness import ENGINES, Checks, Options, note
from .leaks import adopt_orphans

_PARTS = {"crowd": crowd.run, "cycles": cycles.run, "faults": faults.run, "upgrade": upgrade.run, "hub": hub.run}
_ONLY_ON = {"hub": ["docker"]}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)}; all by default")
    parser.add_argument("--kernels", type=_between(2, 500), default=100, help="how many run at once, in crowd")
    parser.add_argument("--users", type=_between(1, 60), default=20, help="how many, with three kernels each, in hub")
    parser.add_argument("--idle", type=_between(1, 600), default=30, help="seconds to watch the idle gateway for")
    parser.add_argument("--cycles", type=_between(4, 10_000), default=500, help="how many starts, restarts and stops")
    parser.add_argument("--kills", type=_between(1, 1000), default=10, help="how often to kill each victim, in faults")
    parser.add_argument("--seed", type=int, default=0, help="decides the order and the times of the kills")
    parser.add_argument("--engine", action="append", dest="engines", choices=ENGINES, help="by default, all available")
    parser.add_argument("--no-costs", action="store_false", dest="costs", help="skip the checks that are timed")
    given = vars(parser.parse_args())
    parts = given.pop("parts") or list(_PARTS)
    if unknown := [part for part in parts if part not in _PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(_PARTS)}")
    options = Options(**given)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, uid {os.getuid()}, seed {options.seed}")
    adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM cleans up, as Ctrl-C does
    checks = Checks()
    has_run = False
    for part in parts:
        for engine in (each for each in options.engines or ENGINES if each in _ONLY_ON.get(part, ENGINES)):
            print(f"\n{part}, on {engine}", flush=True)
            try:
                _PARTS[part](engine, options, checks)
                has_run = True
            except Missing as missing:
                if options.engines:
                    checks.that("the engine is there", False, missing)
                else:
                    note(f"left out: {missing}")
            except Exception:
                checks.that("it runs to its end", False, traceback.format_exc()[:4000])
    print(f"\n{len(checks.failed)} checks failed" if has_run or checks.failed else "\nNo engine runs here")
    return 0 if has_run and not checks.failed else 1


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}")
        return int(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
