"""A limit is called enforced only once it has been read back from the box's control groups."""

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support import daemons
from tests.support.world import World

LIMITS = {"memory": "300MiB", "cpus": 0.5, "processes": 200}
HOG = "python -c \"import time; hog = b'x' * {}_000_000; time.sleep(3)\""


def enforced(box):
    return {name for name, limit in box.status().limits.items() if limit.enforced}


@pytest.mark.engines("docker", "gvisor", "podman", "kubernetes")
def test_limits_that_the_engine_has_set_are_enforced(engine_world, engine):
    engine_world.configure(**LIMITS)
    with Sandbox.create() as box:
        assert enforced(box) == LIMITS.keys() - ({"processes"} if engine in ("gvisor", "kubernetes") else set())


@pytest.mark.slow
def test_they_are_read_from_inside_where_the_daemon_is_out_of_sight(dockerd):
    with World(dockerd, engine="docker", image=dockerd.kernel_image(), region="far", **LIMITS) as world:
        world.configure("[regions.far]\nsync = true")
        with Sandbox.create() as box:
            assert enforced(box) == LIMITS.keys()


@pytest.mark.slow
def test_a_daemon_that_drops_the_limits_is_not_believed(tmp_path):
    """As rootless Podman does on cgroups v1. Here its runtime is a script that takes them out."""
    daemons.need("runc")
    (runtime := tmp_path / "runc").write_text(
        "#!/usr/bin/python3\n"
        "import json, os, sys\n"
        "if '--bundle' in sys.argv:\n"
        "    path = sys.argv[sys.argv.index('--bundle') + 1] + '/config.json'\n"
        "    config = json.load(open(path))\n"
        "    config['linux']['resources'] = {'devices': config['linux']['resources']['devices']}\n"
        "    config['linux']['cgroupsPath'] = '/libpod_parent/sandbox-test-' + os.urandom(6).hex()\n"
        "    json.dump(config, open(path, 'w'))\n"
        "os.execvp('runc', ['runc', *sys.argv[1:]])\n"
    )
    runtime.chmod(0o755)
    with daemons.podman(runtime=runtime) as podman, World(podman, engine="docker", **LIMITS) as world:
        with Sandbox.create() as box:
            assert enforced(box) == set()
            assert (box.exec(HOG.format(50)).exit_code, box.exec(HOG.format(600)).exit_code) == (0, 137)
        world.configure('[ceiling]\nrequire_enforced = ["memory"]')
        with pytest.raises(SandboxError, match="requires memory to be enforced"):
            Sandbox.create()
