"""Kernels outlast a cleaning of the runtime folder."""

import os
import shutil
import signal
import time

import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.store.store import Store
from tests.support import daemons
from tests.support.jupyter import Socket
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PREPARE = "import os, pwd, socket; x = 5; open(os.path.expanduser('~/kept'), 'w').close()"
LOOK = "print(x, os.listdir(os.path.expanduser('~')).count('kept'), pwd.getpwuid(os.getuid()).pw_name)"


def age(world, folder):
    """Run systemd-tmpfiles with one rule of our own, which removes whatever is below the folder."""
    daemons.need("systemd-tmpfiles")
    rules = world.root / "tmpfiles.conf"
    rules.write_text(f"e {folder} - - - 0\n")
    world.run("systemd-tmpfiles", "--clean", rules)


def remove(folder):
    """At once, as the gateway would otherwise begin to make it again while `rmtree` is at work."""
    shutil.rmtree(folder.rename(folder.with_name("removed")))


def test_systemd_tmpfiles_leaves_a_running_gateways_files_alone(world):
    world.kernel()
    runtime = RuntimePaths.locate().runtime
    (unlocked := runtime.parent / "another/file").parent.mkdir()
    unlocked.touch()
    (gateway,) = world.gateways()
    gateway.suspend()  # so that nothing is made again
    try:
        before = set(runtime.rglob("*"))
        age(world, runtime.parent)
        assert (set(runtime.rglob("*")), unlocked.exists()) == (before, False)
    finally:
        gateway.resume()


@pytest.mark.engines("bubblewrap", "docker")
def test_a_kernel_stays_reachable_and_whole_when_the_folder_is_removed(engine_world):
    world = engine_world
    server = world.server()
    kernel = server.start_kernel()
    kernel.run(PREPARE)
    runtime = RuntimePaths.locate().runtime
    for clean in (lambda: remove(runtime.parent), lambda: age(world, runtime)):
        clean()
        world.cli("create", "next")
        world.cli("destroy", "next")
        assert len(world.gateways()) == 1
        assert kernel.run(LOOK).endswith("5 1 sandbox")
        assert Socket(server, kernel.id).run(LOOK) == "5 1 sandbox"

    request = kernel.send("import time; print(flush=True); time.sleep(100)")
    kernel.until(lambda message: message["msg_type"] == "stream" and message["parent_header"]["msg_id"] == request)
    server.request("POST", f"{kernel.path}/interrupt")
    kernel.until(lambda message: message["content"].get("ename") == "KeyboardInterrupt")
    assert server.request("POST", f"{kernel.path}/restart").ok
    assert Socket(server, kernel.id).run("!test -e ~/kept && echo there").endswith("there")
    server.request("DELETE", kernel.path)
    eventually(lambda: world.leftovers() == [])


def test_a_preview_is_reachable_again(world):
    server = world.server()
    kernel = server.start_kernel()
    kernel.run("import subprocess; subprocess.Popen(['python', '-m', 'http.server', '8000'])")
    url = server.request("POST", f"api/sandbox/sandboxes/{kernel.id}/previews", {"port": 8000}).json()["path_url"]
    path = url.removeprefix(server.url).lstrip("/")
    eventually(lambda: "Directory listing" in server.request("GET", path).text)
    remove(RuntimePaths.locate().runtime.parent)
    eventually(lambda: "Directory listing" in server.request("GET", path).text)


def test_a_gateway_that_cannot_answer_yet_is_not_taken_for_dead(world):
    with Sandbox.create() as box:
        box.exec("touch ~/kept")
        (gateway,) = world.gateways()
        gateway.send_signal(signal.SIGSTOP)
        try:
            remove(RuntimePaths.locate().runtime.parent)
            world.cli("create", "next")
            assert len(world.gateways()) == 2
        finally:
            gateway.send_signal(signal.SIGCONT)
        eventually(lambda: len(world.sandboxes()) == 2)
        assert box.exec("ls ~/kept").exit_code == 0


def test_a_dead_gateway_of_another_host_name_is_swept_and_one_that_may_live_is_not(world):
    runtime_paths = RuntimePaths.locate()
    store = Store(RuntimePaths(runtime_paths.state, runtime_paths.runtime / "elsewhere"))
    for gateway, age_seconds in (("dead", 3600), ("recent", 0)):
        store.add_sandbox(f"of-{gateway}", gateway, "0", gateway)
        (runtime_paths.state / "layers" / f"of-{gateway}").mkdir(parents=True)
        (lock := runtime_paths.state / "gateways" / f"elsewhere-{gateway}").parent.mkdir(exist_ok=True)
        lock.touch()
        os.utime(lock, (time.time() - age_seconds,) * 2)
    Sandbox.create().destroy()
    eventually(lambda: store.sandboxes_here() == {"of-recent": "recent"})
    assert os.listdir(runtime_paths.state / "layers") == ["of-recent"]
