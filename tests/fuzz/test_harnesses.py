"""The fuzz harnesses still work. This needs no atheris."""

import importlib
import random

import pytest

from . import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_the_parser_accepts_every_seed(target):
    harness = importlib.import_module(f"tests.fuzz.{target}")
    assert {harness.check(seed) for seed in harness.seeds()} == {True}


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_seeds_break_no_property_and_some_are_refused(target):
    harness = importlib.import_module(f"tests.fuzz.{target}")
    seeds = harness.seeds()
    rng = random.Random(0)
    accepted = set()
    for _ in range(200):
        data = bytearray(rng.choice(seeds))
        data[rng.randrange(len(data))] = rng.randrange(256)
        if rng.random() < 0.2:
            del data[rng.randrange(len(data)) :]
        accepted.add(harness.check(bytes(data)))
    assert accepted == {True, False}
