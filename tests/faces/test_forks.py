"""The forks that stand in for new Pythons in these tests look like new Pythons, and are really used."""

import os
import site

import psutil
import pytest

from tests.support import forks


@pytest.fixture(autouse=True)
def _skip_without_forks(request):
    if site.ENABLE_USER_SITE or request.config.getoption("--no-forks"):
        pytest.skip("this run uses no forks")


def test_a_forked_gateway_shows_the_same_command_line_environment_and_folder(world):
    def start_and_look():
        world.cli("snapshot", "list")
        (gateway,) = world.gateways()
        is_fork = gateway.cmdline()[-1] == ""  # what is left of the fork server's longer command line
        seen = list(filter(None, gateway.cmdline())), gateway.environ(), gateway.cwd()
        world.cli("gateway", "stop")
        return is_fork, seen

    is_fork, forked = start_and_look()
    with forks.using(None):
        assert start_and_look() == (False, forked)
    assert is_fork


def test_a_server_is_forked_unless_a_variable_changes_how_python_starts(world):
    server = world.server()
    assert isinstance(server.process, forks.ForkedProcess)
    assert psutil.Process(server.process.pid).environ()["HOME"] == str(world.home)
    os.environ["PYTHONPATH"] = str(world.home)
    assert not isinstance(world.server().process, forks.ForkedProcess)
