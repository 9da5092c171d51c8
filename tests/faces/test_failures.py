"""A kernel that cannot start gives one error that names the cause and the fix, and leaves nothing."""

import json
import os
import subprocess
import sys

import pytest

from sandbox_kernel import SandboxError
from tests.support import daemons
from tests.support.waiting import eventually
from tests.support.world import World, processes_with

pytestmark = pytest.mark.slow


def refusal(world, **options):
    with pytest.raises(SandboxError) as caught:
        world.kernel(**options)
    assert (world.leftovers(), world.sandboxes()) == ([], [])
    return caught.value


def stub_bubblewrap(world, script):
    folder = world.root / "bin"
    folder.mkdir()
    (folder / "bwrap").write_text(f'#!/bin/sh\n[ "$1" = --help ] && exit\n{script}\n')
    (folder / "bwrap").chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"


@pytest.fixture
def docker_world(dockerd):
    with World(dockerd) as world:
        yield world


def test_a_misspelt_setting(world):
    world.configure(alow_net=[])
    error = refusal(world)
    assert str(world.settings) in error.message
    assert error.hint == "Did you mean 'allow_net'?"
    assert "Did you mean 'allow_net'?" in world.cli("doctor", status=1).stdout


def test_a_named_settings_file_that_is_missing(world):
    os.environ["JUPYTER_SANDBOX_CONFIG"] = str(world.root / "absent.toml")
    assert "JUPYTER_SANDBOX_CONFIG" in refusal(world).hint


def test_a_misspelt_key_in_the_kernelspec(world):
    world.cli("kernelspec", "add", "mine")
    path = world.state.parent / "kernels/mine/kernel.json"
    path.write_text(path.read_text().replace('"profile"', '"profil"'))
    assert "Did you mean 'profile'?" in refusal(world, name="mine").hint


def test_bubblewrap_blocked_by_apparmor(world):
    stub_bubblewrap(world, "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1")
    error = refusal(world)
    assert error.reason == "engine_unavailable"
    assert "RTM_NEWADDR" in error.message
    assert "Docker is not running" in error.message
    assert "AppArmor" in error.hint
    assert "AppArmor" in world.cli("doctor", status=1).stdout


def test_auto_goes_on_to_docker_where_bubblewrap_does_not_work(docker_world):
    docker_world.cli("create", "first")
    stub_bubblewrap(docker_world, "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    docker_world.cli("create", "second")
    assert [sandbox["engine"] for sandbox in docker_world.sandboxes()] == ["bubblewrap", "docker"]


def test_no_engine_at_all(world):
    os.environ["PATH"] = os.path.dirname(sys.executable)
    error = refusal(world)
    assert "bubblewrap is not installed" in error.message
    assert "apt install bubblewrap" in error.hint


def test_bubblewrap_is_never_given_an_image_or_a_runtime_to_ignore(world):
    for keys in ({"image": "team/image"}, {"runtime": "runsc"}):
        world.configure(engine="bubblewrap", **keys)
        assert 'engine = "docker"' in refusal(world).hint


def test_a_start_that_takes_too_long(world):
    stub_bubblewrap(world, f"exec /bin/sleep 600.{os.getpid()}")
    world.configure(start_timeout="1s")
    assert "start_timeout" in refusal(world).hint
    assert processes_with(f"sleep 600.{os.getpid()}") == []


def test_a_missing_image(docker_world):
    docker_world.configure(image="127.0.0.1:9/absent:1")
    error = refusal(docker_world)
    assert error.reason == "image_missing"
    assert "docker pull 127.0.0.1:9/absent:1" in error.hint


def test_a_runtime_that_docker_lacks(docker_world):
    docker_world.configure(runtime="runcc")
    assert "Did you mean 'runc'?" in refusal(docker_world).hint


def test_podman_is_never_given_a_runtime_to_ignore(podman):
    with World(podman, runtime="runsc") as world:
        assert "would ignore" in refusal(world).message


def test_an_image_without_python(docker_world, dockerd):
    dockerd.kernel_image()
    docker_world.configure(image=dockerd.derive("localhost/no-python:1", "rm /usr/bin/python3"))
    assert "Python 3.9 or newer" in refusal(docker_world).hint


def test_an_image_without_ipykernel_fails_the_session_once(docker_world, dockerd):
    dockerd.kernel_image()
    docker_world.configure(
        image=dockerd.derive("localhost/no-kernel:1", "rm -r /usr/lib/python3/dist-packages/ipykernel*")
    )
    server = docker_world.server()
    response = server.open_session()
    assert response.status_code == 500
    assert "No module named ipykernel" in response.json()["message"]
    assert "Install ipykernel in the image localhost/no-kernel:1" in response.json()["message"]
    assert (server.request("GET", "api/kernels").json(), docker_world.leftovers()) == ([], [])
    assert "Install ipykernel" in docker_world.cli("doctor", status=1).stdout


@pytest.mark.exhaustive
def test_a_pull_shows_progress(docker_world, dockerd, tmp_path):
    dockerd.kernel_image()
    name = dockerd.derive(f"{daemons.REGISTRY}/pulled:1", "head -c 30000000 /dev/urandom > /bulk")
    with dockerd.registry(tmp_path):
        assert "error" not in dockerd.api.push(name)
        dockerd.api.remove_image(name)
        said = docker_world.cli("create", "box", "--image", name).stderr
    assert f"Pulling {name}: " in said
    assert " of 28.6MiB" in said
    assert docker_world.cli("exec", "box", "--", "stat", "-c", "%s", "/bulk").stdout == "30000000\n"


def test_a_slow_pull_names_the_command_to_run_and_blocks_nothing(docker_world, dockerd):
    silent = "import socket, time; s = socket.create_server(('127.0.0.1', 5001)); print(flush=True); time.sleep(600)"
    command = ["nsenter", "--net", "--target", str(dockerd.pid), sys.executable, "-c", silent]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as registry:
        try:
            registry.stdout.readline()
            docker_world.configure(image="127.0.0.1:5001/slow:1", start_timeout="8s")
            create = ["jupyter-sandbox", "create", "slow", "--json"]
            with subprocess.Popen(create, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as creating:
                eventually(lambda: [sandbox["state"] for sandbox in docker_world.sandboxes()] == ["starting"])
                error = json.load(creating.stdout)["error"]
        finally:
            registry.kill()
    assert "127.0.0.1:5001/slow:1" in error["message"]
    assert "docker pull 127.0.0.1:5001/slow:1" in error["hint"]
    assert (docker_world.leftovers(), docker_world.sandboxes()) == ([], [])
