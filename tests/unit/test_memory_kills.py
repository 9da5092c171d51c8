"""Which deaths a count of the memory limit's kills can explain."""

from types import SimpleNamespace

import pytest

from sandbox_kernel.gateway.box import exits


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(exits, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_each_kill_explains_one_death(clock):
    kills = exits.MemoryKills()
    assert not kills.claim_one()
    for reading in (2, None, 1, 2):
        kills.note(reading)
    assert [kills.claim_one() for _ in range(3)] == [True, True, False]


def test_an_old_kill_explains_nothing_even_beside_a_new_one(clock):
    kills = exits.MemoryKills()
    kills.note(1)
    clock.now += 60
    assert not kills.claim_one()
    kills.note(2)
    assert [kills.claim_one() for _ in range(2)] == [True, False]


def test_a_kill_that_was_reported_explains_no_later_death(clock):
    kills = exits.MemoryKills()
    kills.note(1)
    assert (kills.claim_all(), kills.claim_all(), kills.claim_one()) == (True, False, False)
