"""A notebook's variables in snapshots, and `undo`."""

import sys
from pathlib import Path

import nbformat
import pytest

from sandbox_kernel import Sandbox
from tests.support.sandboxes import files_in, refusal
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MADE = """
import collections, dataclasses, enum, sys, threading, xml.dom.minidom
import numpy as np
from math import tau
sys.path.append('/tmp/more')
Colour = enum.Enum('Colour', 'red green')
@dataclasses.dataclass
class Point:
    x: int
    def scaled(self): return self.x * factor
def counter():
    count = [0]
    return lambda: count.append(1) or len(count)
def guarded():
    with lock: return factor
class Fussy:
    def __reduce__(self): return Fussy, (1, 2)
factor, point, colour, tick = 2, Point(3), Colour.red, counter()
rows = [point, np.arange(3)]
table = {'rows': rows, 'groups': collections.defaultdict(lambda: factor)}
rows.append(table)
lock, lines, log = threading.Lock(), (n for n in 'ab'), open('/etc/hosts')
lock.acquire()
fussy = Fussy(); holder = {'inner': [fussy]}; last = ['after', point]
tick()
"""


def test_variables_come_back_shared_and_what_cannot_is_named(world):
    kernel = world.kernel()
    kernel.ok(MADE)
    said = kernel.ok("saved = %sandbox snapshot save all --variables").stdout
    assert [line.split()[2] for line in said.splitlines()[1:]] == ["lock", "lines", "log"]
    kernel.ok("factor = 100; extra = 1\n%sandbox snapshot restore all")

    said = kernel.ok("factor += 1; lock = threading.Lock()").stdout
    assert [line.split()[3] for line in said.splitlines()] == ["lock", "lines", "log", "fussy", "holder"]
    assert "TypeError" in said.splitlines()[-1]
    assert kernel.value("table['rows'] is rows, rows[2] is table, rows[0] is point is last[1]") == (True,) * 3
    assert kernel.value("point.scaled(), guarded(), table['groups'][0], tick(), rows[1].tolist()") == (
        9,
        3,
        3,
        3,
        [0, 1, 2],
    )
    assert kernel.value("isinstance(point, Point), colour is Colour.red, tau > 6") == (True,) * 3
    assert kernel.value("xml.dom.minidom.parseString('<a/>').firstChild.tagName, sys.path[-1]") == ("a", "/tmp/more")
    assert kernel.value("[name for name in ('extra', 'fussy', 'holder') if name in globals()]") == []
    assert kernel.value("sorted(os.listdir('/sandbox'))") == ["conda", "env", "home"]

    kernel.ok("!mkdir sub; echo 'x = 1' > sub/near.py\n%cd sub\n%env OWN=set\nimport near")
    kernel.ok("%sandbox snapshot save again --variables\n%sandbox snapshot restore again")
    assert kernel.value("point.scaled(), near.x, os.environ['OWN'], os.getcwd()[-4:]") == (9, 1, "set", "/sub")

    kernel.ok("%sandbox snapshot restore all --no-variables")
    assert kernel.error("point") == "NameError"


def test_variables_are_only_ever_unpickled_in_a_guest(world):
    """Loading this one writes a file wherever that happens: at a path that the host has too."""
    mark = world.root / "unpickled"
    with Sandbox.create() as box:
        box.run_code(f"import os\nclass A:\n def __reduce__(self): return os.makedirs, ({str(mark)!r},)\na = A()")
        box.snapshot_save("trap", variables=True)
    Sandbox.snapshot_export("trap", world.root / "file")
    imported = Sandbox.snapshot_import(world.root / "file", "again")
    with Sandbox.create(snapshot=imported.id) as box:
        assert box.run_code(f"os.path.exists({str(mark)!r})").text == "True"
    assert not mark.exists()


def test_a_restore_that_fails_keeps_the_old_box_and_stops_run_all(world):
    world.configure(keep=False)
    kernel = world.kernel()
    kernel.ok("import os\nclass Fatal:\n def __reduce__(self): return os._exit, (3,)\nfatal = Fatal()")
    kernel.ok("%sandbox snapshot save fatal --variables\n!touch ~/mark /tmp/mark\nkept = 1")
    replies, _ = kernel.run_all(["%sandbox snapshot restore fatal", "kept = 2"])
    assert [reply["status"] for reply in replies] == ["error", "aborted"]
    assert "--no-variables" in replies[0]["evalue"]
    assert kernel.value("kept, os.path.exists('/sandbox/home/mark'), os.path.exists('/tmp/mark')") == (1, True, True)
    assert len(world.layers("*/*/files")) == 1
    kernel.ok("%sandbox snapshot delete fatal")


def test_the_user_can_reset_under_a_cell_that_never_ends(world):
    kernel = world.kernel()
    stuck = kernel.begin("%sandbox reset\nopen('asked', 'w').close()\nwhile True: pass")
    box = Sandbox.connect(kernel.manager.kernel_id)
    box.exec("until [ -e asked ]; do sleep 0.05; done")
    box.reset()
    assert "was reset while this cell ran" in kernel.reply_to(stuck)["evalue"]
    kernel.begin("x = 5; import time; time.sleep(2); 1 / 0")
    assert box.snapshot_save("outside", variables=True).variables == ["x", "time"]
    assert kernel.value("x") == 5


def test_a_subshell_of_the_old_kernel_is_still_answered(world):
    kernel = world.kernel()
    subshell = kernel.control("create_subshell_request", {})["subshell_id"]
    kernel.ok("%sandbox reset")
    request = kernel.client.session.msg("execute_request", {"code": "x = 1", "silent": False})
    request["header"]["subshell_id"] = subshell
    kernel.client.shell_channel.send(request)
    assert (kernel.reply_to(request["msg_id"])["status"], kernel.value("x")) == ("ok", 1)


def test_nbclient_runs_through_a_restore(world):
    cells = ["x = 1", "%sandbox snapshot save s --variables", "x = 2", "%sandbox snapshot restore s", "x"]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), world.workspace / "n.ipynb"
    )
    world.run("jupyter", "execute", "--kernel_name=sandboxed-python", "--inplace", "n.ipynb")
    assert nbformat.read(world.workspace / "n.ipynb", 4).cells[-1].outputs[0].data["text/plain"] == "1"


@pytest.mark.engines("bubblewrap", "docker")
def test_undo_goes_back_cell_by_cell_with_what_was_installed(engine_world):
    engine_world.configure(checkpoints=3)
    kernel = engine_world.kernel()
    box = Sandbox.connect(kernel.manager.kernel_id)

    def state():
        """From outside, which is no cell."""
        return box.run_code("rows, __import__('os').listdir('/sandbox/home/added')").text

    kernel.ok("!mkdir ~/added\nrows = []")
    for number in (2, 3, 4):
        kernel.ok(f"rows.append({number})\n!rm -f ~/added/*; touch ~/added/{number} work{number}")
    assert (box.status().checkpoints, refusal(box.undo, cell=1).reason) == ([2, 3, 4], "no_checkpoint")
    assert "before cell 4" in kernel.ok("%sandbox undo").stdout
    assert state() == "([2, 3], ['3'])"
    kernel.ok("other = 1")
    kernel.ok("other = 2")
    assert kernel.run("%sandbox undo 9").reply["status"] == "error"
    kernel.ok("%sandbox undo")
    assert (box.run_code("other").text, state()) == ("1", "([2, 3], ['3'])")
    kernel.ok("%sandbox undo --cell 2")
    assert (state(), (engine_world.workspace / "work4").exists()) == ("([], [])", True)
    assert "no checkpoint" in kernel.run("%sandbox undo").stream("stderr")
    kernel.close()
    assert list(engine_world.state.glob("snapshots/objects/*/*")) == []


def test_undo_in_review_takes_back_the_files_and_not_what_the_user_saved(world):
    world.configure(checkpoints=2, workspace="review")
    for name in ("edited", "removed", "later", "notebook"):
        (world.workspace / name).write_text("real")
    kernel = world.kernel()
    kernel.ok("!echo -n first > edited; rm removed; mkdir d; echo -n first > d/added")
    kernel.ok("!echo -n second | tee edited removed new > later; rm -r d")
    (world.workspace / "notebook").write_text("saved")
    assert "Undone in the workspace: edited, later, new, removed." in kernel.ok("%sandbox undo").stdout
    world.cli("apply", ".")
    expected = {"edited": "first", "later": "real", "notebook": "saved", "d": None, "d/added": "first"}
    assert files_in(world.workspace) == expected

    kernel.ok("!echo -n guest > contested")
    kernel.ok("x = 1")
    world.cli("discard", ".")
    (world.workspace / "contested").write_text("user")
    assert "real files have changed: contested" in kernel.ok("%sandbox undo").stdout
    world.cli("apply", ".")
    assert (world.workspace / "contested").read_text() == "user"


def test_undo_spares_what_another_notebook_kept_and_old_checkpoints_make_room(world):
    world.configure(checkpoints=5, keep=True, disk="30M")
    kernel = world.kernel()
    for _ in range(6):
        assert "cannot be undone" not in kernel.ok("import os; data = os.urandom(8 << 20)").stdout
    world.guest("touch ~/other")
    assert "they stay as they are" in kernel.ok("%sandbox undo").stdout
    assert world.guest("echo ~/o*") == "/sandbox/home/other\n"
    world.configure(checkpoints=5, keep=False)
    kernel.restart()
    assert kernel.ok("1").stdout == "", "it has left the kept layer already"
    world.configure(checkpoints=5, keep=True)
    kernel.restart()
    assert "Shut the kernel down" in kernel.ok("1").stdout


@pytest.mark.parametrize("format", [1, 2])
def test_the_sample_of_saved_variables_loads(world, format):
    sample = Path(__file__).parents[1] / f"formats/variables-{format}.bin"
    with Sandbox.create() as box:
        box.write_bytes("/sandbox/.variables", sample.read_bytes())
        lost = box.run_code(
            "from _sandbox_guest.guest.namespace import load; [notice.split()[2] for notice in load()]"
        ).text
        assert (lost, box.run_code("rows, alias is rows, math.floor(1.5)").text) == ("['lock']", "([1, 2], True, 1)")
        if format > 1:
            assert box.run_code("view[:] = 1; whole.tolist(), frame.n.tolist()").text == "([1, 1, 2, 3], [1, 2])"
        if sys.version_info[:2] == (3, 11):  # a function is bytecode, which is why a snapshot keeps to its Python
            assert box.run_code("rows.append(3); Counter().count()").text == "3"


def test_an_interrupt_during_a_checkpoint_keeps_the_cell_from_running(world):
    world.configure(checkpoints=1)
    kernel = world.kernel()
    kernel.ok(
        "import os, time\nclass Slow:\n def __reduce__(self):\n"
        "  if not os.path.exists('saving'): open('saving', 'w').close(); time.sleep(600)\n"
        "  return int, ()\nslow = Slow()"
    )
    request = kernel.client.execute("ran = True")
    eventually((world.workspace / "saving").exists, 60)
    kernel.manager.interrupt_kernel()
    assert "interrupted" in kernel.reply_to(request)["evalue"]
    assert kernel.value("'ran' in dir(), 'slow' in dir()") == (False, True)


@pytest.mark.parametrize("place", ["/tmp/job", "~/job", "job"])
def test_an_undo_says_what_became_of_the_working_directory(world, place):
    world.configure(checkpoints=1)
    kernel = world.kernel()
    kernel.ok(f"import os; job = os.path.abspath(os.path.expanduser({place!r})); os.mkdir(job); os.chdir(job)")
    kernel.ok("os.chdir('/'); os.rmdir(job)")
    assert "/tmp will be empty" in kernel.ok("%sandbox undo").stdout
    said = kernel.ok("print(os.getcwd() == job)").stdout
    assert ("is empty now" in said, "is not there any more" in said) == (place == "/tmp/job", place == "job")
    assert said.endswith(f"{place != 'job'}\n")


def test_a_reset_says_whether_it_is_still_to_come(world):
    kernel = world.kernel()
    assert "Resetting when this cell ends" in kernel.ok("%sandbox reset").stdout
    assert "its processes were stopped" in world.cli("reset", kernel.manager.kernel_id).stdout
