"""`kernel_lifetime`."""

import nbformat
import pytest

from tests.support.jupyter import Socket
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

DEAF = (
    "import signal, time\nfor s in (signal.SIGINT, signal.SIGTERM): signal.signal(s, signal.SIG_IGN)\ntime.sleep(100)"
)


def test_it_ends_a_batch_run_with_an_error_that_names_it(world):
    world.configure(kernel_lifetime="7s")
    cells = [nbformat.v4.new_code_cell(code) for code in ("print('in time')", DEAF, "print('too late')")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), world.workspace / "in.ipynb")
    done = world.run("papermill", "-k", "sandboxed-python", "-l", "python", "in.ipynb", "out.ipynb", status=None)
    assert done.returncode != 0
    assert "it reached its `kernel_lifetime` of 7 s" in done.stderr
    first, second, third = (c.outputs for c in nbformat.read(world.workspace / "out.ipynb", 4).cells if "outputs" in c)
    assert (first[0].text, "`kernel_lifetime`" in second[0].evalue, third) == ("in time\n", True, [])
    eventually(lambda: not world.leftovers())
    assert [event["details"] for event in world.json("events", ".", "--kind", "limit-exceeded")["events"]] == [
        {"limit": "kernel_lifetime", "value": 7}
    ]


def test_jupyter_goes_on_in_a_new_sandbox_and_says_why(world):
    world.configure(kernel_lifetime="7s")
    server = world.server()
    started = server.request("POST", "api/kernels", {"name": "sandboxed-python", "path": ""})
    assert started.ok, started.text
    socket = Socket(server, started.json()["id"])
    assert "It is kept" in socket.run("import os; open(os.path.expanduser('~/mark'), 'w').close()")
    world.configure()
    socket.until_state("restarting")
    eventually(lambda: [status for status in world.sandboxes() if status["expires"] is None and status["python"]], 60)
    said = socket.run("import os; print(os.path.exists(os.path.expanduser('~/mark')))")
    assert "[sandbox] The sandbox was ended: it reached its `kernel_lifetime` of 7 s." in said
    assert "Its home folder and installed packages are kept." in said
    assert said.endswith("True")
