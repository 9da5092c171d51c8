"""A real Jupyter server: its kernels, and the extension's routes."""

import psutil
import pytest
import websocket

from tests.support.pool import until_warm
from tests.support.waiting import eventually
from tests.support.world import has_ended

MAIN_ENGINES = pytest.mark.engines("bubblewrap", "docker")
ROUTE = "api/sandbox/sandboxes"


def test_list_status_and_exec_under_a_base_url(world):
    server = world.server("--ServerApp.base_url=/user/a@b/")
    assert server.request("GET", ROUTE).json() == []
    kernel = server.start_kernel()
    (listed,) = server.request("GET", ROUTE).json()
    assert (listed["kernel_id"], listed["workspace"]) == (kernel.id, str(world.workspace))
    for reference in (listed["id"], listed["name"], kernel.id):
        assert server.request("GET", f"{ROUTE}/{reference}").json()["id"] == listed["id"]
    kernel.run("open('/tmp/shared', 'w').write('same box')")
    result = server.request("POST", f"{ROUTE}/{kernel.id}/exec", {"command": "cat /tmp/shared; exit 2"}).json()
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("same box", "", 2)
    assert result["duration"] > 0
    assert server.token not in kernel.run("!env; cat /proc/1/environ")


@pytest.mark.slow
def test_the_routes_keep_few_connections_and_let_an_idle_gateway_leave(world):
    world.set_pool('pool = 0\nidle = "2s"')  # with a pool, the server would start a gateway and keep it up
    server = world.server()
    assert server.request("GET", ROUTE).json() == [] and not world.gateways()
    assert server.request("POST", ROUTE, {"name": "box"}).status_code == 201
    (gateway,) = world.gateways()
    for _ in range(20):
        assert server.request("GET", f"{ROUTE}/box").ok
    assert len(psutil.Process(server.process.pid).net_connections("unix")) < 10
    assert server.request("DELETE", f"{ROUTE}/box").ok
    eventually(lambda: has_ended(gateway), 60)


@pytest.mark.slow
@MAIN_ENGINES
def test_one_websocket_lasts_through_a_restart_and_a_crash(engine_world):
    server = engine_world.server()
    kernel = server.start_kernel()

    def state():
        return server.request("GET", kernel.path).json()["execution_state"]

    def check_it_works(notice=""):
        assert kernel.run("print('before' in dir()); before = 1") == f"{notice}False"
        request = kernel.send("import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nos.remove('go')")
        eventually(lambda: state() == "busy")
        (engine_world.workspace / "go").touch()
        kernel.until_state("idle", request)
        eventually(lambda: state() == "idle")

    check_it_works()
    assert server.request("POST", f"{kernel.path}/restart").status_code == 200
    check_it_works()
    kernel.send("import os; os._exit(1)")
    kernel.until_state("restarting")
    check_it_works(
        "[sandbox] This kernel is new, so the earlier variables have gone. The kernel exited with status 1.\n"
    )


@pytest.mark.slow
@MAIN_ENGINES
def test_interrupting_and_deleting_in_any_state_spares_the_rest(engine_world):
    server = engine_world.server("--MultiKernelManager.use_pending_kernels=True", poll=600)
    bystander = server.start_kernel()
    bystander.run("kept = 1")

    def interrupt_and_delete(path):
        server.request("POST", f"{path}/interrupt")
        assert server.request("DELETE", path).status_code == 204

    interrupt_and_delete(f"api/kernels/{server.open_session('starting.ipynb').json()['kernel']['id']}")
    running = server.start_kernel()
    running.until_state("busy", running.send("while True: pass"))
    interrupt_and_delete(running.path)
    dead = server.start_kernel()
    pid = dead.run("import os; print(os.getpid())")
    server.request("POST", f"{ROUTE}/{dead.id}/exec", {"command": f"kill -9 {pid}"})
    interrupt_and_delete(dead.path)
    assert bystander.run("print(kept)") == "1"
    eventually(lambda: [sandbox["kernel_id"] for sandbox in engine_world.sandboxes()] == [bystander.id])


@pytest.mark.slow
@MAIN_ENGINES
def test_kill_9_of_jupyter_ends_its_sandboxes_and_no_others(engine_world):
    first, second = engine_world.server(), engine_world.server()
    first.start_kernel()
    survivor = second.start_kernel()
    first.process.kill()
    eventually(lambda: [sandbox["kernel_id"] for sandbox in engine_world.sandboxes()] == [survivor.id])
    assert survivor.run("print('alive')") == "alive"

    (gateway,) = engine_world.gateways()
    family = [gateway, *gateway.children(recursive=True)]
    second.process.kill()
    eventually(lambda: all(map(has_ended, family)))
    assert engine_world.leftovers() == []
    assert [path for path in engine_world.root.rglob("*") if path.is_socket()] == []
    assert engine_world.kernel().value("1 + 1") == 2


@pytest.mark.slow
@MAIN_ENGINES
def test_the_websocket_recovers_from_kill_9_of_the_gateway(engine_world):
    kernel = engine_world.server().start_kernel()
    assert kernel.run("print(1)") == "1"
    engine_world.gateways()[0].kill()
    kernel.until_state("restarting")
    eventually(lambda: kernel_answers(kernel), 60)
    assert kernel.run("print(2)") == "2"


def kernel_answers(kernel):
    """As a frontend does after a restart, ask again until the new kernel's sockets are all joined."""
    kernel.socket.settimeout(2)
    try:
        return kernel.run("print('up')") == "up"
    except websocket.WebSocketTimeoutException:
        return False
    finally:
        kernel.socket.settimeout(60)


@pytest.mark.engines("docker")
def test_a_container_removed_behind_the_servers_back(engine_world):
    server = engine_world.server()
    kernel = server.start_kernel()
    kernel.run("import os; open(os.path.expanduser('~/kept'), 'w').close()")
    engine_world.daemon.api.remove_container(engine_world.daemon.containers()[0], force=True)
    kernel.until_state("restarting")
    said = kernel.run("import os; print(os.path.exists(os.path.expanduser('~/kept')))")
    assert "The sandbox stopped because it crashed, or was killed from outside." in said
    assert said.endswith("installed packages are kept, and its next use starts it again.\nTrue")
    assert server.request("DELETE", kernel.path).status_code == 204
    assert engine_world.leftovers() == []


@pytest.mark.slow
def test_a_crash_loop_that_jupyter_gives_up_on_leaves_nothing(world):
    server = world.server("--KernelRestarter.restart_limit=0")
    kernel = server.start_kernel()
    kernel.send("import os; os._exit(1)")
    kernel.until_state("dead")
    eventually(lambda: not world.leftovers())


@pytest.mark.slow
@MAIN_ENGINES
@pytest.mark.exhaustive
def test_twenty_cycles_leak_no_descriptor_or_thread(engine_world):
    server = engine_world.server()

    def cycle():
        path = f"api/kernels/{server.request('POST', 'api/kernels', {'name': 'sandboxed-python'}).json()['id']}"
        assert server.request("POST", f"{path}/restart").status_code == 200
        assert server.request("DELETE", path).status_code == 204

    cycle()
    cycle()
    until_warm()  # a warm box has descriptors too
    jupyter, (gateway,) = psutil.Process(server.process.pid), engine_world.gateways()
    baseline = jupyter.num_fds(), jupyter.num_threads(), gateway.num_fds()
    for _ in range(20):
        cycle()
    # The server opens the store once, when it first needs it.
    eventually(lambda: jupyter.num_fds() <= baseline[0] + 1 and jupyter.num_threads() <= baseline[1])
    eventually(lambda: gateway.num_fds() <= baseline[2])
    assert engine_world.leftovers() == []
