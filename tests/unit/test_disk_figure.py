"""Walks of a sandbox's disk that meet: no figure is older than its request, and no byte is held against it twice."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from sandbox_kernel.aio import TaskSet
from sandbox_kernel.gateway.monitor.disk import DiskMeter
from sandbox_kernel.gateway.monitor.monitor import BoxMonitor, _WatchedBox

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


class Watched:
    """A monitor of one folder, with a record of what it does to its box and tells the user."""

    def __init__(self, folder, box):
        self.notices = []
        self.ended = []
        self.errors = []
        self.measure_remote = lambda: asyncio.sleep(0)
        self.relay = SimpleNamespace(kernel=SimpleNamespace(signal=lambda number: asyncio.sleep(0)), is_busy=False)
        self.connection = SimpleNamespace(alive=True, tasks=TaskSet(self.errors.append), box=box, end=self.ended.append)
        notices = SimpleNamespace(show=lambda text, topic, keep: self.notices.append(text))
        sandbox = SimpleNamespace(record=lambda kind, **details: None, notices=notices, relay=self.relay)
        self.disk = DiskMeter()
        self.disk.include([str(folder)])
        self.monitor = BoxMonitor(sandbox, self.disk, lambda: self.measure_remote())  # noqa: PLW0108
        plan = SimpleNamespace(disk=100 * MIB, mount_plan=SimpleNamespace(protected=()))
        self.monitor._watched = _WatchedBox(self.connection, plan, None)

    async def measure(self):
        await self.monitor.measure_disk(PATIENCE)

    async def check(self, hurry):
        await self.monitor._check_disk(self.monitor._watched, hurry)


@contextlib.asynccontextmanager
async def watching(folder, box):
    watched = Watched(folder, box)
    try:
        yield watched
    finally:
        box.released.set()
        await watched.connection.tasks.cancel()
    assert watched.errors == []


def test_just_after_a_walk(tmp_path):
    async def main():
        (box := HeldBox()).released.set()
        async with watching(tmp_path, box) as watched:
            await watched.measure()
            assert watched.disk.used == 0
            (tmp_path / "new").write_bytes(b"x" * MIB)
            await watched.measure()
            assert watched.disk.used >= MIB

    asyncio.run(main())


def test_during_a_walk_and_those_who_wait_share_the_next(tmp_path):
    async def main():
        async with watching(tmp_path, box := HeldBox()) as watched:
            first = asyncio.create_task(watched.measure())
            await asyncio.to_thread(box.reached.wait, PATIENCE)
            (tmp_path / "new").write_bytes(b"x" * MIB)
            others = [asyncio.create_task(watched.measure()) for _ in range(20)]
            await asyncio.sleep(0)
            box.released.set()
            await asyncio.gather(first, *others)
            assert watched.disk.used >= MIB
            assert box.walks == 2

    asyncio.run(main())


def test_a_walk_that_is_not_allowed_in_time_is_left_for_later(tmp_path):
    async def main():
        (box := HeldBox()).released.set()
        async with watching(tmp_path, box) as watched:
            await watched.measure()
            (tmp_path / "new").write_bytes(b"x" * MIB)
            watched.disk.took = PATIENCE / 2
            await watched.measure()
            assert (watched.disk.used, box.walks) == (0, 1)

    asyncio.run(main())


@pytest.mark.parametrize("is_cell_running", [True, False])
def test_what_was_written_before_the_warning_took_effect_does_not_end_the_box(tmp_path, is_cell_running):
    """On a synced workspace, where the figure lags. The cell's end asks for a check while the warning is given."""

    async def main():
        (box := HeldBox()).released.set()
        async with watching(tmp_path, box) as watched:
            checks = []

            async def measure_remote():
                watched.disk.report_remote_use(150 * MIB)
                checks.append(asyncio.create_task(watched.check(hurry=True)))
                await asyncio.wait(checks, timeout=0.1)

            watched.relay.is_busy = is_cell_running
            watched.measure_remote = measure_remote
            watched.disk.report_remote_use(110 * MIB)
            await watched.check(hurry=False)
            await asyncio.gather(*checks)
            watched.disk.report_remote_use(150 * MIB)
            await watched.check(hurry=True)
            assert (len(watched.notices), watched.ended) == (1, [])
            watched.disk.report_remote_use(160 * MIB)
            await watched.check(hurry=True)
            assert "went on writing" in watched.ended[0]

    asyncio.run(main())


def test_a_walk_that_fails_is_reported_once_and_not_repeated(tmp_path):
    async def main():
        box = HeldBox()
        box.written_bytes = lambda: 1 / 0
        async with watching(tmp_path, box) as watched:
            await watched.monitor.measure_disk(2)
            assert [type(error) for error in watched.errors] == [ZeroDivisionError]
            watched.errors.clear()

    asyncio.run(main())
