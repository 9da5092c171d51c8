"""Requests that reach a real Jupyter server while it restarts the kernel."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


class Restart:
    """One that stays under way until `finish`, because a secret's command does."""

    def __init__(self, world, threads):
        self._hold, self._held, self._threads = world.root / "hold", world.root / "held", threads
        script = f"while [ -e {self._hold} ]; do touch {self._held}; sleep 0.05; done; echo value-of-the-key"
        command = json.dumps(["sh", "-c", script])
        world.configure(f'secrets.KEY = {{ from_command = {command}, hosts = ["api.test"] }}')
        self.server = world.server()

    def begin(self, kernel, cause):
        self._hold.touch()
        self._held.unlink(missing_ok=True)
        if cause == "crash":
            kernel.send("import os; os._exit(1)")
        else:
            self.ask("POST", f"{kernel.path}/restart")
        eventually(self._held.exists)

    def ask(self, method, path):
        return self._threads.submit(lambda: self.server.request(method, path).status_code)

    def finish(self):
        time.sleep(0.5)  # nothing shows that the server has what was last asked
        self._hold.unlink()


@pytest.fixture
def restart(world):
    with ThreadPoolExecutor() as threads:
        yield Restart(world, threads)


@pytest.mark.parametrize("cause", ["user", "crash"])
def test_another_restart_a_shutdown_and_the_servers_exit_each_take_effect(world, restart, cause):
    server = restart.server
    kernel, bystander = server.start_kernel(), server.start_kernel()

    restart.begin(kernel, cause)
    answer = restart.ask("POST", f"{kernel.path}/restart")
    assert server.request("POST", f"{bystander.path}/interrupt").status_code == 204
    restart.finish()
    assert answer.result() == 200
    told = "[sandbox] This kernel is new, so the earlier variables have gone. The kernel exited with status 1.\n"
    assert kernel.run("print('alive')") == (told if cause == "crash" else "") + "alive"

    restart.begin(kernel, cause)
    answers = [restart.ask("DELETE", kernel.path) for _ in range(2)]
    restart.finish()
    assert sorted(answer.result() for answer in answers) in ([204, 204], [204, 404])  # the second may come late
    assert [found["id"] for found in server.request("GET", "api/kernels").json()] == [bystander.id]
    assert [found["kernel_id"] for found in world.sandboxes()] == [bystander.id]

    restart.begin(bystander, cause)
    server.process.terminate()
    restart.finish()
    assert server.process.wait(60) == 0
    assert world.sandboxes() == []
