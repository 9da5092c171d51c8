"""The suite's options and shared fixtures, and which tests run on which engine.

A test that takes `engine_world` or `shared_world` runs on each engine. What a test needs and the machine
lacks is a skip, or in CI a failure.
"""

import contextlib
import os

import pytest

from tests.support import cluster, daemons, forks, logs
from tests.support.cluster_users import Tenant
from tests.support.internet import Internet
from tests.support.world import World

_IN_CI = bool(os.environ.get("CI"))

NEW_ENGINES = ()
"""Engines that the `engines` markers do not name yet. They get every test that runs on both bubblewrap and Docker."""
ENGINES = ("bubblewrap", "docker", "docker-image", "gvisor", "podman", "kubernetes", *NEW_ENGINES)
_ALWAYS_ON_DOCKER = ("test_commands", "test_confinement", "test_files")
"""A run without --all has these modules on Docker too, and all others on bubblewrap alone."""
_CORE = {
    "docker-image": "confinement install ports ssh",
    "gvisor": "confinement network ports",
    "podman": "confinement network",
}
"""The modules that --all runs on each of these engines. The others run there only with --exhaustive."""
_NOT_ON_DOCKER = (
    "children clients clones conformance git mcp_launch modes namespace_snapshots run_code server transfers"
)
"""The modules that run on Docker only with --exhaustive. Most of what they test does not depend on the engine."""
_LONGEST = (
    "test_hub",
    "test_rest_fuzzing",
    "test_load",
    "test_nested",
    "test_shared_gateway",
    "test_ordinary_user",
    "test_installs",
    "test_other_environments",
    "test_docker_desktop",
    "test_outputs_in_a_browser",
    "test_panel",
    "test_server",
    "test_grading",
    "test_untrusted_notebook",
)
"""The longest modules. They go first, so that no worker is left with one at the end."""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")
    parser.addoption("--exhaustive", action="store_true", help="with --all, run every test on every engine")
    parser.addoption("--no-forks", action="store_true", help="start every command, gateway and server as a new Python")
    parser.addoption("--docker-socket", help="a daemon that an outer test run started, for a user who cannot")


def pytest_configure(config):
    config.pluginmanager.register(logs)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=list(filter(_is_beyond_the_core, items)))
        items[:] = [item for item in items if not _is_beyond_the_core(item)]
    items.sort(key=lambda item: (not _uses_the_cluster(item.nodeid), item.path.stem not in _LONGEST))


def _is_beyond_the_core(item):
    engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
    module = item.path.stem.removeprefix("test_")
    if item.get_closest_marker("exhaustive") or (engine == "docker" and module in _NOT_ON_DOCKER.split()):
        return True
    return engine in _CORE and module not in _CORE[engine].split()


def _uses_the_cluster(nodeid):
    """Return True if a test's parameter or module names Kubernetes, unless it is a unit test."""
    module, _, name = nodeid.partition("::")
    return "/unit/" not in module and "kubernetes" in module + name.partition("[")[2]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Give one worker all the tests that need the cluster and no others, so that the cluster starts once.

    They mostly wait for the kubelet, so that worker is one more than the cores could otherwise bear.
    """
    from xdist.scheduler import LoadScopeScheduling

    class Scheduling(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return "kubernetes" if _uses_the_cluster(nodeid) else super()._split_scope(nodeid)

        def _assign_work_unit(self, node):
            if "kubernetes" in self.assigned_work.get(node, ()) and len(self.nodes) > 1:
                node.shutdown()
            else:
                super()._assign_work_unit(node)

    return Scheduling(config, log) if config.getvalue("dist") == "loadscope" else None


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("engines")
        quick = ("bubblewrap", "docker") if metafunc.definition.path.stem in _ALWAYS_ON_DOCKER else ("bubblewrap",)
        engines = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in ENGINES]
        never = [marker.args[0] for marker in metafunc.definition.iter_markers("not_on")]
        if only and metafunc.definition.path.parent.name == "engines" and {"bubblewrap", "docker"} <= {*only.args}:
            assert "kubernetes" in (*only.args, *never), "Run it on Kubernetes too, or say why not with `not_on`."
        wanted = set(only.args if only else ENGINES)
        if {"bubblewrap", "docker"} <= wanted:
            wanted.update(NEW_ENGINES)
        engines = [engine for engine in engines if engine.values[0] in wanted.difference(never)]
        metafunc.parametrize("engine", engines, scope="module")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skip_if_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skip_if_missing():
        return (yield)


@contextlib.contextmanager
def _skip_if_missing():
    try:
        yield
    except daemons.Missing as missing:
        if _IN_CI:
            raise
        pytest.skip(str(missing))


@pytest.fixture(scope="session", autouse=True)
def _fork_servers(request):
    with forks.ForkServers() as servers, forks.using(None if request.config.getoption("--no-forks") else servers):
        yield


@pytest.fixture
def no_forks():
    """Start each command, gateway and server as a new Python, as a user's are. Tests of their start need this."""
    with forks.using(None):
        yield


@pytest.fixture(scope="session")
def dockerd(request):
    if socket := request.config.getoption("--docker-socket"):
        yield daemons.Daemon(socket)
    else:
        with daemons.dockerd() as daemon:
            yield daemon


@pytest.fixture(scope="session")
def podman():
    with daemons.podman() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def kube():
    """The test cluster. A module that uses this fixture needs "kubernetes" in its name."""
    with cluster.start() as started:
        yield started


def _world_on(engine, request):
    if engine == "kubernetes":
        return Tenant(request.getfixturevalue("kube")).world()
    if engine in NEW_ENGINES:
        return World(engine=engine)
    if engine == "bubblewrap":
        daemons.need("bwrap")
        return World(engine="bubblewrap")
    daemon = request.getfixturevalue("podman" if engine == "podman" else "dockerd")
    if engine == "gvisor":
        daemons.need("runsc")
        return World(daemon, engine="docker", runtime="runsc")
    return World(daemon, engine="docker", **({"image": daemon.kernel_image()} if engine == "docker-image" else {}))


@pytest.fixture
def world():
    """A user with the default settings, and no Docker."""
    daemons.need("bwrap")
    with World() as world:
        yield world


@pytest.fixture
def engine_world(engine, request):
    with _world_on(engine, request) as world:
        yield world


@pytest.fixture(scope="module")
def shared_world(engine, request):
    """A world for a whole module. Such a module uses no other world, since each owns the environment."""
    with _world_on(engine, request) as world:
        yield world


@pytest.fixture
def internet(world):
    with Internet(world) as internet:
        yield internet
