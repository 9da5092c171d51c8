"""What the disk limit makes of files that are caught halfway through a rewrite."""

import math
import time
from types import SimpleNamespace

import pytest

from sandbox_kernel.gateway.monitor import disk
from sandbox_kernel.gateway.monitor.disk import DiskMeter

MIB = 1 << 20
LIMIT = 4 * MIB
UNSEEN = SimpleNamespace(deleted_bytes=lambda devices: 0, written_bytes=lambda: None)
"""A box whose processes the host cannot see, as on gVisor."""


class Folder:
    def __init__(self, path, monkeypatch):
        self.path = path
        self.meter = DiskMeter()
        monkeypatch.setattr(disk, "_free_at", lambda _: (1 << 30) - sum(f.stat().st_size for f in path.iterdir()))

    def write(self, **sizes):
        for name, size in sizes.items():
            (self.path / name).write_bytes(b"x" * size * MIB)

    def start(self):
        self.meter.include([str(self.path)])
        time.sleep(0.02)  # the clock that stamps files is coarse

    def is_over(self, hurry=False):
        self.meter._next_walk_due = 0
        return self.meter.is_over(LIMIT, (), UNSEEN, hurry)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    return Folder(tmp_path, monkeypatch)


def test_a_rewrite_that_began_before_the_first_walk_adds_nothing(folder):
    folder.write(data=20)
    folder.start()
    folder.write(data=2)
    assert not folder.is_over()
    folder.write(data=20)
    assert (folder.is_over(hurry=True), folder.meter.used // MIB) == (False, 0)


def test_a_loop_that_makes_each_file_larger_is_not_stopped_inside_one(folder, monkeypatch):
    folder.write(a=5, b=5, c=5)
    folder.start()
    assert not folder.is_over()
    monkeypatch.setattr(disk, "QUIET", 0.5)
    folder.write(a=9, b=9)
    time.sleep(0.6)
    folder.write(c=4)
    assert not folder.is_over()
    folder.write(c=9)
    time.sleep(0.6)
    assert folder.is_over()


def test_new_files_get_no_more_than_the_largest_old_one_and_only_one_of_them(folder):
    folder.write(data=8)
    folder.start()
    folder.write(draft=11)
    assert not folder.is_over()
    folder.write(draft=13)
    assert folder.is_over()


def test_a_writer_that_ignores_the_warning_gets_no_allowance_from_its_own_file(folder):
    folder.start()
    folder.write(log=12)
    assert folder.is_over()
    assert not folder.is_over(hurry=True)
    folder.write(log=17)
    assert folder.is_over()


def test_writes_that_others_hide_by_freeing_space_are_found_within_two_seconds(folder, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0, time=time.time)
    monkeypatch.setattr(disk, "time", clock)
    monkeypatch.setattr(DiskMeter, "_free_space", lambda _: {folder.path.stat().st_dev: 1 << 30})
    folder.start()
    assert not folder.meter.is_over(LIMIT, (), UNSEEN, hurry=False)
    folder.write(data=5)
    assert not folder.meter.is_over(LIMIT, (), UNSEEN, hurry=False)
    clock.monotonic = lambda: 102.0
    assert folder.meter.is_over(LIMIT, (), UNSEEN, hurry=False)


@pytest.mark.parametrize(
    ("took", "is_rewrite", "is_walked"), [(0.001, False, True), (0.2, True, True), (0.2, False, False)]
)
def test_a_cells_end_finds_writes_that_others_hide_unless_that_is_slow(
    folder, monkeypatch, took, is_rewrite, is_walked
):
    monkeypatch.setattr(DiskMeter, "_free_space", lambda meter: {folder.path.stat().st_dev: 1 << 30})
    folder.write(data=5 if is_rewrite else 0)
    folder.start()
    assert not folder.is_over(hurry=True)
    folder.write(data=2)
    assert not folder.is_over()
    folder.write(data=20)
    folder.meter.took = took
    folder.meter.walked -= 10 * took
    folder.meter._next_walk_due = math.inf
    assert not folder.meter.is_over(LIMIT, (), UNSEEN, hurry=False)
    assert folder.meter.is_over(LIMIT, (), UNSEEN, hurry=True) == is_walked
