"""The script of load and faults, at its smallest. It takes no times here."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import daemons

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("words", "claim"),
    [
        ("crowd --kernels 3 --engine bubblewrap", "one more is refused"),
        ("cycles --cycles 4 --engine bubblewrap", "descriptors"),
        ("faults --kills 1 --engine docker", "snapshots restore"),
        ("upgrade --engine bubblewrap", "has loaded new code"),
    ],
    ids=["crowd", "cycles", "faults", "upgrade"],
)
def test_every_check_holds(words, claim):
    daemons.need("dockerd", root=True) if "docker" in words else daemons.need("bwrap")
    command = [sys.executable, "-m", "benchmarks.load", "--no-costs", *words.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert any(line.startswith("ok") and claim in line for line in done.stdout.splitlines()), done.stdout
