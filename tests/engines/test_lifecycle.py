"""Restarts, crashes and shutdowns, on every engine."""

import asyncio
import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from jupyter_client import KernelManager

from sandbox_kernel import Sandbox, SandboxError
from sandbox_kernel.client import stop_gateways
from sandbox_kernel.wire import records
from tests.support.kernels import Kernel
from tests.support.waiting import eventually
from tests.support.web import wheel
from tests.support.world import has_ended, processes_with

MAIN_ENGINES = pytest.mark.engines("bubblewrap", "docker", "kubernetes")


@pytest.mark.engines("bubblewrap", "docker", "docker-image", "podman", "kubernetes")
def test_a_restart_keeps_the_sandbox_and_what_was_installed(engine_world):
    engine_world.configure(allow_net=[])
    name, data = wheel("localpkg")
    (engine_world.workspace / name).write_bytes(data)
    kernel = engine_world.kernel()
    kernel.ok(f"%pip install --no-index {name}")
    kernel.ok("import atexit, time; forgotten = 1; open('kept', 'w').close(); atexit.register(time.sleep, 600)")
    (before,) = engine_world.sandboxes()
    kernel.restart()
    assert kernel.error("forgotten") == "NameError"
    kernel.client.execute("import os; os._exit(3)")
    eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True)
    assert kernel.value("localpkg.VERSION, os.path.exists('kept')", "import os, localpkg") == ("1.0", True)
    assert [sandbox["id"] for sandbox in engine_world.sandboxes()] == [before["id"]]


def test_shutdown_ends_a_detached_child_and_leaves_nothing(engine_world, engine):
    marker = f"600.{secrets.randbelow(10**9)}"
    kernel = engine_world.kernel()
    kernel.ok(f"%sandbox exec setsid sleep {marker} & mkdir -p ~/locked/in; chmod 0 ~/locked")
    assert engine == "gvisor" or eventually(lambda: processes_with(f"sleep {marker}"))
    assert engine_world.leftovers()
    kernel.manager.shutdown_kernel()
    assert processes_with(f"sleep {marker}") == []
    assert (engine_world.leftovers(), engine_world.sandboxes()) == ([], [])


@pytest.mark.engines("docker")
def test_a_local_containers_stream_goes_around_its_daemon_and_cannot_be_joined_again(engine_world):
    daemon = psutil.Process(engine_world.daemon.pid) if engine_world.daemon.pid else pytest.skip("not our daemon")
    with Sandbox.create() as box:
        before = daemon.io_counters().read_chars
        box.write_bytes("big", bytes(32 << 20))
        assert daemon.io_counters().read_chars - before < 8 << 20
        join = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
        assert box.exec(["python", "-c", join, records.API_SOCKET]).exit_code == 0
        assert "ConnectionRefusedError" in box.exec(["python", "-c", join, records.STREAM_SOCKET]).stderr
        (container,) = engine_world.daemon.containers()
    asyncio.run(stop_gateways())
    assert engine_world.daemon.api.containers(all=True, filters={"id": container["Id"]}) == []


@pytest.mark.slow
@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman", "kubernetes")
def test_kill_9_of_the_gateway_leaves_nothing_and_the_kernel_can_start_again(engine_world):
    kernel = engine_world.kernel()
    (gateway,) = engine_world.gateways()
    family = gateway.children(recursive=True)
    gateway.kill()
    eventually(lambda: not engine_world.leftovers() and all(map(has_ended, family)))
    eventually(lambda: not list(engine_world.root.glob("sandbox-kernel-*/*/*.sock")))
    assert not kernel.manager.is_alive()
    kernel.restart()
    assert kernel.value("1 + 1") == 2


@MAIN_ENGINES
def test_the_next_gateway_sweeps_up_if_the_janitor_died_too(engine_world):
    engine_world.cli("create", "same-name")
    (layer,) = engine_world.layers()
    (gateway,) = engine_world.gateways()
    for process in (
        *(child for child in gateway.children() if child.name() in ("sh", "dash", "bash")),
        gateway,
    ):
        process.kill()
    eventually(lambda: has_ended(gateway))
    engine_world.cli("create", "same-name")
    assert not layer.exists()
    assert len(list(engine_world.root.glob("sandbox-kernel-*/*/g-*"))) == 1


@MAIN_ENGINES
def test_a_restart_applies_changed_settings(engine_world):
    kernel = engine_world.kernel()
    kernel.ok("import os; open(os.path.expanduser('~/kept'), 'w').close()")
    engine_world.configure(memory="1GiB", allow_net=["new.test"])
    kernel.restart()
    (sandbox,) = engine_world.sandboxes()
    assert (sandbox["limits"]["memory"]["value"], sandbox["allow_net"]) == (1 << 30, ["new.test"])
    assert kernel.value("os.path.exists(os.path.expanduser('~/kept'))")
    engine_world.configure(memory="1")
    kernel.restart()
    assert "needs a unit" in kernel.ok("pass").stdout
    assert engine_world.sandboxes()[0]["limits"]["memory"]["value"] == 1 << 30
    kernel.close()
    assert engine_world.leftovers() == []


@MAIN_ENGINES
def test_a_workspace_that_was_swapped_for_a_link_is_refused_at_restart(engine_world):
    elsewhere = engine_world.root / "elsewhere"
    elsewhere.mkdir()
    kernel = engine_world.kernel()
    engine_world.workspace.rename(engine_world.home / "moved")
    engine_world.workspace.symlink_to(elsewhere)
    with pytest.raises(SandboxError) as refusal:
        kernel.restart()
    assert refusal.value.reason == "workspace_moved"
    assert [box["workspace"] for box in engine_world.sandboxes()] != [str(elsewhere)]
    kernel.manager.shutdown_kernel(now=True)
    assert engine_world.leftovers() == []


@pytest.mark.slow
@MAIN_ENGINES
def test_ten_kernels_start_at_once_on_one_gateway(engine_world, engine):
    def start(_):
        manager = KernelManager(kernel_name="sandboxed-python")
        manager.start_kernel(cwd=str(engine_world.workspace))
        return manager

    with ThreadPoolExecutor(10) as pool:
        kernels = [Kernel(manager) for manager in pool.map(start, range(10))]
    try:
        assert [kernel.value(f"{n} * 2") for n, kernel in enumerate(kernels)] == list(range(0, 20, 2))
        assert len({os.path.realpath(os.path.dirname(kernel.manager.ip)) for kernel in kernels}) == 10
        (gateway,) = engine_world.gateways()
        found = gateway.net_connections("inet")
        assert [each for each in found if engine != "kubernetes" or not each.raddr] == []
    finally:
        for kernel in kernels:
            kernel.close()


@pytest.mark.slow
@MAIN_ENGINES
def test_a_kill_works_even_if_the_agent_is_stuck(engine_world):
    kernel = engine_world.kernel()
    marker = f"600.{secrets.randbelow(10**9)}"
    kernel.ok(f"import subprocess; child = subprocess.Popen(['sleep', '{marker}'])")
    (child,) = processes_with(f"sleep {marker}")
    agent = psutil.Process(child.parent().ppid())
    agent.send_signal(signal.SIGSTOP)
    kernel.manager.shutdown_kernel(now=True)
    eventually(lambda: has_ended(agent) and has_ended(child))
    assert engine_world.leftovers() == []
