"""One notebook's kernel is started, restarted and stopped, over and over, on one gateway."""

import contextlib
import os
import time
from typing import NamedTuple

import psutil

from sandbox_kernel import Sandbox
from sandbox_kernel.gateway import logs
from tests.support.jupyter import Server
from tests.support.world import World

from .harness import Checks, Options, note, serve, world_on
from .leaks import LeakTracker, unreaped

_WARM_UP_SHARE = 0.1
"""The share of the cycles that comes before the first count. Imports and caches are no leak."""
_PAUSE = 2.5
"""One cycle in ten pauses this long, so that its restart gets a warm kernel and the next start a warm box."""
_COLLECTION_SECONDS = 10
"""The gateway gives back the memory of the last few sandboxes some seconds after they end."""
_MEMORY_SLACK = 4 << 20
_THREAD_SLACK = 6
"""A thread pool keeps as many threads as it has ever needed at once."""
_RECORD_BYTES_PER_CYCLE = 4096
"""Each sandbox leaves its usage and events, until the record has reached its own limits."""
_RECORD_SLACK = 64 << 10
_LOG_BYTES_PER_CYCLE = 16 << 10
_MAX_LOG_BYTES = 2 * logs.MAX_BYTES
"""The log and the one before it."""
_CELL = """\
import IPython
open("result", "w").write("x" * 100_000)
print("seen" in dir(), end=""); seen = IPython.display.Markdown("*{}*")
"""


class Count(NamedTuple):
    descriptors: int
    threads: int
    memory: int
    files: int
    """The bytes of all files except the databases and the gateway's log."""
    log: int
    records: int
    """The bytes of the databases."""
    leaks: list[str]


def run(engine: str, options: Options, checks: Checks) -> None:
    with world_on(engine) as world:
        leaks = LeakTracker(world)
        server = serve(world)
        wrong: list[str] = []
        orphans = 0
        warm_up = max(2, round(options.cycles * _WARM_UP_SHARE))
        for number in range(warm_up + options.cycles):
            if number == warm_up:
                (gateway,) = world.gateways()
                first = _settled(world, gateway, leaks, options)
                orphans = 0
            wrong += _cycle(server, number, leaks)
            orphans += unreaped()
        last = _settled(world, gateway, leaks, options)
        checks.none(f"{options.cycles} kernels answer, and again with no variables after a restart", wrong)
        for name, slack in (
            ("descriptors", 0),
            ("threads", _THREAD_SLACK),
            ("memory", _MEMORY_SLACK),
            ("files", 0),
            ("log", min(_LOG_BYTES_PER_CYCLE * options.cycles, _MAX_LOG_BYTES)),
            ("records", _RECORD_SLACK + _RECORD_BYTES_PER_CYCLE * options.cycles),
        ):
            before = getattr(first, name)
            after = getattr(last, name)
            checks.that(f"{name}: from {before:,} to {after:,}", after <= before + slack, f"it may grow by {slack:,}")
        grown = last.leaks if len(last.leaks) > len(first.leaks) else []
        checks.none("no more processes, mounts, control groups or containers than at first", grown)
        checks.that("no process is left for another to wait for", not orphans, orphans)
        note(f"{Sandbox.info().pool.hits} of all {warm_up + options.cycles} starts took a warm box")
        server.stop()
        checks.none("nothing is left", leaks.after_stop())


def _cycle(server: Server, number: int, leaks: LeakTracker) -> list[str]:
    kernel = server.start_kernel("notebook.ipynb")
    code = _CELL.format(number)
    if number % 10 == 0:
        code += "seen"  # displaying Markdown starts the process that renders it
    output = [kernel.run(code)]
    if number % 10 == 9:
        time.sleep(_PAUSE)
    server.request("POST", f"{kernel.path}/restart").raise_for_status()
    output.append(kernel.run(_CELL.format(number)))
    leaks.remember_ids()
    server.request("DELETE", kernel.path).raise_for_status()
    kernel.socket.close()
    return [] if output == ["False"] * 2 else [f"cycle {number} printed {output}"]


def _settled(world: World, gateway: psutil.Process, leaks: LeakTracker, options: Options) -> Count:
    """Return the count once it has stayed the same for a while, since a warm box may be starting."""
    time.sleep(min(_COLLECTION_SECONDS, options.cycles / 10))
    counts = [_count(world, gateway, leaks)]
    while len(counts) < 120 and counts[-6:] != counts[-1:] * 6:
        time.sleep(0.3)
        counts.append(_count(world, gateway, leaks))
    return counts[-1]


def _count(world: World, gateway: psutil.Process, leaks: LeakTracker) -> Count:
    sizes = {"files": 0, "log": 0, "records": 0}
    for top in (world.state, *world.root.glob("sandbox-kernel-*")):
        for folder, folders, files in os.walk(top):
            for name in (*folders, *files):
                kind = "records" if ".sqlite" in name else "log" if name.endswith((".log", ".log.1")) else "files"
                with contextlib.suppress(FileNotFoundError):
                    sizes[kind] += os.lstat(f"{folder}/{name}").st_blocks * 512
    memory = gateway.memory_info().rss
    return Count(gateway.num_fds(), gateway.num_threads(), memory, **sizes, leaks=leaks.current())
