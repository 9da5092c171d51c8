"""The shared poller, and the watches that wake an idle box's monitor."""

import asyncio
import contextlib
import os
import threading
import time

import pytest

from sandbox_kernel.engines import poller
from sandbox_kernel.engines.linux import memory_watchdog
from sandbox_kernel.engines.poller import POLLER, Watch
from sandbox_kernel.gateway.box import connection
from sandbox_kernel.gateway.monitor import disk
from sandbox_kernel.gateway.monitor.disk import DiskMeter

MIB = 1 << 20


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(poller, "INTERVAL", 0.005)
    monkeypatch.setattr(poller, "_SLOW_ROUND", 60)


async def rounds(count=3):
    """Wait until the poller has run this many rounds."""
    numbers = iter(range(1000))
    await POLLER.wait([Watch((lambda _: next(numbers), ""), lambda number: number >= count)])


async def is_woken(waiting):
    await rounds()
    return waiting.done()


def test_a_reading_is_taken_once_for_all_and_wakes_only_whom_it_concerns():
    level, readings = [0], []

    def read(_):
        readings.append(level[0])
        return level[0]

    async def main():
        waits = [asyncio.create_task(POLLER.wait([Watch((read, ""), n.__le__)])) for n in range(1, 101)]
        await rounds()
        assert (len(readings) < 10, any(wait.done() for wait in waits)) == (True, False)
        level[0] = 40
        await rounds()
        assert [wait.done() for wait in waits] == [True] * 40 + [False] * 60
        late = asyncio.create_task(POLLER.wait([Watch((read, ""), (40).__le__)]))
        assert await is_woken(late)

    asyncio.run(main())


def test_a_reading_that_hangs_has_everybody_look_for_themselves(monkeypatch):
    monkeypatch.setattr(poller, "_SLOW_ROUND", 0.01)
    over = threading.Event()

    async def main():
        hanging = Watch((lambda _: over.wait(), ""), lambda _: False)
        try:
            await asyncio.wait_for(asyncio.gather(POLLER.wait([hanging]), POLLER.wait([Watch((str, ""), bool)])), 20)
            assert not over.is_set()
        finally:
            over.set()

    asyncio.run(main())


def test_a_quiet_box_rests_until_it_has_run(monkeypatch):
    monkeypatch.setattr(connection, "_WAKE_DELAY", 0)

    async def main():
        own = connection.BoxActivity()
        resting = asyncio.create_task(own.wait_for_activity(time.monotonic() + 0.001, "test", 600))
        own.note_cpu(0.0005)
        assert not await is_woken(resting)
        own.note_cpu(0.5)
        assert await is_woken(resting)
        assert await is_woken(asyncio.create_task(own.wait_for_activity(time.monotonic(), "test", 600)))

    asyncio.run(main())


def test_those_who_take_turns_share_one_rate():
    with POLLER.stagger("test", 2) as first, POLLER.stagger("test", 2) as second:
        assert (first, second) == (2, 4)
    with POLLER.stagger("test", 2) as alone:
        assert alone == 2


def test_the_disks_alarm_rings_when_enough_space_has_gone_to_be_over(tmp_path):
    (tmp_path / "held").write_bytes(os.urandom(4 * MIB))
    meter = DiskMeter(counts_all=True)
    meter.include([str(tmp_path)])
    assert not meter.is_over(10 * MIB, (), None, False)
    ((reading, triggered),), (free,) = meter.alarms(10 * MIB), meter._free.values()
    assert (triggered(free - 5 * MIB), triggered(free - 6 * MIB)) == (False, True)
    assert (reading[0], os.stat(reading[1]).st_dev) == (disk._free_at, tmp_path.stat().st_dev)


def test_the_memorys_alarm_is_not_put_off_by_what_others_have_freed():
    (read, path), triggered = memory_watchdog._growth_watch(1000 * MIB, headroom=200 * MIB)
    assert [triggered(used * MIB) for used in (1050, 300, 350, 400)] == [False, False, False, True]
    assert read(path) > 0


def test_a_file_on_a_local_disk_is_looked_at_only_when_its_folder_changes(tmp_path, monkeypatch):
    for name in ("calm", "above/busy"):
        (tmp_path / name).mkdir(parents=True)
    calm, busy, nowhere = paths = [str(tmp_path / name / ".envrc") for name in ("calm", "above/busy", "absent")]
    monkeypatch.setattr(poller, "_TRUSTED_FOR", 600)
    with contextlib.closing(poller.PathWatcher()) as watched:
        assert watched.changed({*paths}) == {*paths}
        if calm in (still := watched.changed({*paths})):
            pytest.skip("the temporary folder is on no disk that is known to be local")
        assert still == {nowhere}
        for turn in range(2):  # the second time, in a folder that is new
            open(busy, "w").close()
            assert [watched.changed({*paths}) for _ in range(2)] == [{busy, nowhere}, {nowhere}]
            (tmp_path / "above").rename(tmp_path / f"away{turn}")
            (tmp_path / "above/busy").mkdir(parents=True)
            assert busy in watched.changed({*paths})
        for number in range(1500):
            open(f"{busy}{number}", "w").close()
        assert calm in watched.changed({*paths})

    monkeypatch.setattr(poller, "_LOCAL_FILESYSTEMS", set())
    with contextlib.closing(poller.PathWatcher()) as watched:
        assert [watched.changed({calm}) for _ in range(2)] == [{calm}] * 2


def test_a_stopped_watchdog_keeps_its_folders_open_until_its_check_is_over(monkeypatch):
    began, stopped, seen = threading.Event(), threading.Event(), []

    def check(self):
        began.set()
        stopped.wait(5)
        seen.append(os.path.exists(f"/proc/self/fd/{self._proc}"))
        return 0

    async def stop_in_a_check():
        dog = memory_watchdog.MemoryWatchdog(os.getpid(), 1 << 60, ())
        await asyncio.to_thread(began.wait, 5)
        dog.stop()
        await asyncio.sleep(0.05)
        stopped.set()
        await asyncio.wait([dog._task])

    monkeypatch.setattr(memory_watchdog.MemoryWatchdog, "_check", check)
    asyncio.run(stop_in_a_check())
    assert seen == [True]
