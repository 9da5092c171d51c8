"""Walks of a sandbox's disk that meet: no figure is older than its request, and no byte is held against it twice."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from sandbox_kernel.aio import TaskSet
from sandbox_kernel.gateway.monitor.disk import DiskMeter
from sandbox_kernel.gateway.monitor.monitor import BoxMonitor, _Watched
from sandbox_kernel.gateway.sandbox.notices import Notices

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
    relay = SimpleNamespace(notify=lambda text: None)
    sandbox = SimpleNamespace(relay=relay, notices=Notices(relay), record=lambda *_, **__: None)
    patrol = BoxMonitor(sandbox, DiskMeter(), None)
    connection = SimpleNamespace(alive=True, tasks=TaskSet(), box=box)
    patrol.disk.include([str(folder)])
    patrol._watched = _Watched(
        connection, SimpleNamespace(disk=100 * MIB, mount_plan=SimpleNamespace(protected=())), None
    )
    try:
        yield patrol
    finally:
        box.released.set()
        await connection.tasks.cancel()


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


@pytest.mark.parametrize("is_cell_running", [True, False])
def test_what_was_written_before_the_warning_took_effect_does_not_end_the_box(tmp_path, is_cell_running):
    """On a synced workspace, where the figure lags. The cell's end asks for a check while the warning is given."""

    async def main():
        (box := HeldBox()).released.set()
        async with patrolling(tmp_path, box) as patrol:
            watched, ended, checks = patrol._watched, [], []

            async def catch_up():
                patrol.disk.report_remote_use(150 * MIB)
                checks.append(asyncio.create_task(patrol._check_disk(watched, hurry=True)))
                await asyncio.wait(checks, timeout=0.1)

            kernel = SimpleNamespace(signal=lambda number: asyncio.sleep(0))
            patrol._relay = SimpleNamespace(kernel=kernel, is_busy=is_cell_running)
            patrol._measure_remote, watched.connection.end = catch_up, ended.append
            patrol.disk.report_remote_use(110 * MIB)
            await patrol._check_disk(watched, hurry=False)
            await asyncio.gather(*checks)
            patrol.disk.report_remote_use(150 * MIB)
            await patrol._check_disk(watched, hurry=True)
            assert (len(patrol._notices.kept), ended) == (1, [])
            patrol.disk.report_remote_use(160 * MIB)
            await patrol._check_disk(watched, hurry=True)
            assert "went on writing" in ended[0]

    asyncio.run(main())
