"""The report of a failing test shows the logs of its gateway and its servers."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support import logs

TESTS = """
import pytest
from tests.support.world import World

def write_logs(world, word):
    folder = world.root / "sandbox-kernel-0/state"
    folder.mkdir(parents=True)
    (folder / "gateway.log.1").write_text(f"rotated {word}\\n")
    (folder / "gateway.log").write_text(f"gateway {word}\\n")
    (world.root / "server-1.log").write_text(f"server {word}\\n")

@pytest.fixture
def broken():
    with World() as world:
        write_logs(world, "setup")
        raise RuntimeError

@pytest.fixture
def broken_later():
    with World() as world:
        write_logs(world, "teardown")
        yield
        raise RuntimeError

@pytest.fixture(scope="module")
def shared():
    with World() as world:
        write_logs(world, "shared")
        yield

def test_passing():
    with World() as world:
        write_logs(world, "passing")

def test_setup(broken): pass
def test_teardown(broken_later): pass

def test_own():
    with World() as world:
        write_logs(world, "own")
        assert False

def test_first_to_share(shared): pass
def test_shared(shared): assert False
"""


def test_each_failure_shows_its_own_logs_and_no_others(tmp_path):
    (tmp_path / "test_inner.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", logs.__name__, "--tb=short", "--rootdir", tmp_path, tmp_path]
    env = {"PATH": "/usr/bin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True).stdout
    _, *parts = re.split(r"^_+ .*test_(\w+) _+$", printed, flags=re.MULTILINE)
    reports = dict(zip(parts[::2], parts[1::2], strict=True))
    assert reports.keys() == {"setup", "teardown", "own", "shared"}, printed
    for name, report in reports.items():
        shown = re.findall(r"^(?:rotated|gateway|server) \w+$", report, flags=re.MULTILINE)
        assert shown == [f"rotated {name}", f"gateway {name}", f"server {name}"], report


def test_the_plugin_is_in_use(pytestconfig):
    assert pytestconfig.pluginmanager.is_registered(logs)
