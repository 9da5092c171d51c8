"""The disk figure that is asked for is no older than the request, whatever walk came just before."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

from sandbox_kernel.gateway.patrol import Patrol
from sandbox_kernel.gateway.patrol.patrol import _Watched
from sandbox_kernel.gateway.tasks import Tasks

MIB = 1 << 20
PATIENCE = 120


class HeldBox:
    """A walk asks it for `written_bytes` last, so it can hold up one that has seen all the files."""

    def __init__(self):
        self.walks = 0
        self.reached, self.released = threading.Event(), threading.Event()

    def deleted_bytes(self, devices):
        return 0

    def written_bytes(self):
        self.walks += 1
        self.reached.set()
        self.released.wait(PATIENCE)
        time.sleep(0.02)


@contextlib.asynccontextmanager
async def patrolling(folder, box):
    patrol, link = Patrol(None, None), SimpleNamespace(alive=True, tasks=Tasks(), box=box)
    patrol.disk.include([str(folder)])
    patrol._watched = _Watched(link, SimpleNamespace(disk=100 * MIB, sharing=SimpleNamespace(protected=())), None)
    try:
        yield patrol
    finally:
        box.released.set()
        await link.tasks.cancel()


def test_just_after_a_walk(tmp_path):
    async def main():
        (box := HeldBox()).released.set()
        async with patrolling(tmp_path, box) as patrol:
            await patrol.measure_disk(PATIENCE)
            assert patrol.disk.used == 0
            (tmp_path / "new").write_bytes(b"x" * MIB)
            await patrol.measure_disk(PATIENCE)
            assert patrol.disk.used >= MIB

    asyncio.run(main())


def test_during_a_walk_and_those_who_wait_share_the_next(tmp_path):
    async def main():
        async with patrolling(tmp_path, box := HeldBox()) as patrol:
            first = asyncio.create_task(patrol.measure_disk(PATIENCE))
            await asyncio.to_thread(box.reached.wait, PATIENCE)
            (tmp_path / "new").write_bytes(b"x" * MIB)
            others = [asyncio.create_task(patrol.measure_disk(PATIENCE)) for _ in range(20)]
            await asyncio.sleep(0)
            box.released.set()
            await asyncio.gather(first, *others)
            assert patrol.disk.used >= MIB
            assert box.walks == 2

    asyncio.run(main())


def test_a_walk_that_is_not_allowed_in_time_is_left_for_later(tmp_path):
    async def main():
        (box := HeldBox()).released.set()
        async with patrolling(tmp_path, box) as patrol:
            await patrol.measure_disk(PATIENCE)
            (tmp_path / "new").write_bytes(b"x" * MIB)
            patrol.disk.took = PATIENCE / 2
            await patrol.measure_disk(PATIENCE)
            assert (patrol.disk.used, box.walks) == (0, 1)

    asyncio.run(main())
