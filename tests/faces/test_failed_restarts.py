"""What a restart loses: with bad settings, with no box that can start, and with a workspace that has changed."""

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.jupyter import Socket
from tests.support.pool import WAS_WARM, until_warm
from tests.support.waiting import eventually

NO_BOX = 'mounts = [{ source = "~/missing" }]'


def restart(server, notebook):
    assert server.request("POST", f"{notebook.path}/restart").status_code == 200


def test_with_no_box_each_cell_has_the_reason_and_the_next_restart_finds_everything(world):
    world.configure(keep=False)
    server = world.server()
    notebook = server.start_kernel()
    notebook.run("!touch ~/.mark /tmp/mark")
    sandbox = Sandbox.connect(notebook.id)
    sandbox.bg("sleep 600")
    for more, profile, reason in ((NO_BOX, {}, "missing cannot be mounted"), ("", {"image": "none"}, "ocker")):
        world.configure(more, keep=False, **profile)
        restart(server, notebook)
        for tab in (notebook, Socket(server, notebook.id)):
            request = tab.send("print('ran')")
            errors = [m["content"] for m in tab.until_state("idle", request) if m["msg_type"] in ("error", "stream")]
            assert reason in errors[-1]["evalue"]
    world.configure(keep=False)
    restart(server, notebook)
    assert notebook.run("!ls ~/.mark /tmp/mark | wc -l").endswith("2")
    assert [job.state for job in sandbox.ps()] == ["running"]


@pytest.mark.parametrize("then", ["restart", "shut down"])
def test_a_killed_gateway_with_bad_settings_does_not_hang(world, then):
    server = world.server()
    notebook = server.start_kernel()
    notebook.run("!touch ~/.mark")
    world.configure(memory="2 gigs")
    world.gateways()[0].kill()
    eventually(lambda: "did not restart" in server.log.read_text())
    assert Socket(server, notebook.id).run("1").startswith("SandboxError")
    if then == "restart":
        world.configure()
        restart(server, notebook)
        assert notebook.run("!ls ~/.mark").endswith("/sandbox/home/.mark")
    assert server.request("DELETE", notebook.path).status_code == 204
    eventually(lambda: not world.leftovers())


def test_a_restart_ends_no_job_for_a_new_file_and_says_what_a_new_box_costs(world):
    kernel = world.kernel()
    sandbox = Sandbox.connect(kernel.manager.kernel_id)
    kernel.ok("!touch /tmp/mark")
    (world.workspace / ".env").write_text("API_KEY=canary-value")
    kernel.restart()
    said = kernel.ok("!cat /tmp/mark .env").stdout
    assert "API_KEY=sandbox-secret-" in said and "No such file" not in said

    job = sandbox.bg("sleep 600")
    (world.workspace / ".vscode").mkdir()
    kernel.restart()
    assert ("can still change" in kernel.ok("pass").stdout, sandbox.ps()[0].state) == (True, "running")
    sandbox.kill(job.id)
    kernel.restart()
    assert "/tmp was emptied" in kernel.ok("pass").stdout
    assert kernel.error("open('.vscode/tasks.json', 'w')") == "OSError"

    sandbox.bg("sleep 600")
    world.configure(memory="2GiB")
    kernel.restart()
    assert "so its background processes were ended." in kernel.ok("pass").stdout


@pytest.mark.parametrize("name", ["python3", "sandboxed-python"])
def test_a_nohup_job_outlasts_a_restart(world, name):
    kernel = world.kernel(name)
    kernel.ok("import os; os.system(\"nohup timeout 60 sh -c 'until rm go; do sleep 0.1; done' >/dev/null 2>&1 &\")")
    kernel.restart()
    (world.workspace / "go").touch()
    eventually(lambda: not (world.workspace / "go").exists())


def test_no_output_is_lost_when_a_restart_moves_to_a_warm_box(world):
    kernel = world.kernel()
    for _ in range(3):
        until_warm()
        Sandbox.connect(kernel.manager.kernel_id).destroy()
        kernel.manager.restart_kernel()
        assert kernel.value(WAS_WARM)


def test_a_shutdown_request_from_before_a_restart_does_not_end_the_new_kernel(world):
    kernel = world.kernel()
    late = kernel.client.session.msg("shutdown_request", {"restart": True})
    kernel.restart()
    kernel.client.control_channel.send(late)
    assert kernel.control("kernel_info_request", {})["status"] == "ok"
    assert kernel.value("6 * 7") == 42
    assert kernel.control("shutdown_request", {"restart": False})["status"] == "ok"
    eventually(lambda: not kernel.manager.is_alive())


def test_a_cell_that_is_sent_while_the_server_restarts_into_a_new_sandbox_has_its_output(world):
    socket = world.server().start_kernel()
    for _ in range(3):
        until_warm()
        Sandbox.connect(socket.id).destroy()
        socket.until_state("restarting")
        assert socket.run("print('all there')").endswith("all there")


def test_a_cell_that_is_sent_while_the_server_fails_to_restart_has_the_reason(world):
    socket = world.server().start_kernel()
    world.configure(NO_BOX)
    Sandbox.connect(socket.id).destroy()
    socket.until_state("restarting")
    messages = socket.until_state("idle", socket.send("print('ran')"))
    (error,) = [message["content"] for message in messages if message["msg_type"] == "error"]
    assert "missing cannot be mounted" in error["evalue"]


def test_without_a_server_the_restart_raises_and_the_next_one_works(world):
    world.configure(keep=False)
    kernel = world.kernel()
    kernel.ok("!touch ~/.mark")
    world.configure(NO_BOX, keep=False)
    with pytest.raises(SandboxError, match="cannot be mounted"):
        kernel.manager.restart_kernel()
    world.configure(keep=False)
    kernel.restart()
    assert kernel.value("os.path.exists(os.path.expanduser('~/.mark'))")
