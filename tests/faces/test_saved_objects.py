"""Variables that are counted as saved come back and behave as before. The others are named."""

from pathlib import Path

import pytest

from sandbox_kernel import Sandbox

pytestmark = pytest.mark.slow

EVERYDAY = (Path(__file__).parents[1] / "support/everyday_variables.txt").read_text()
ALL_PASS = ({}, EVERYDAY.count("\ndef check_"))
PEAK = "int(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1]) >> 10"


def test_everyday_objects_behave_as_before_after_two_restores(world):
    kernel = world.kernel()
    kernel.ok(EVERYDAY)
    box = Sandbox.connect(kernel.manager.kernel_id)
    assert box.snapshot_save("first", variables=True).unsaved == {}
    assert kernel.value("failed_checks()") == ALL_PASS
    kernel.ok("%sandbox snapshot restore first")
    kernel.ok("%sandbox snapshot save second --variables\n%sandbox snapshot restore second")
    assert kernel.ok("pass").stdout == ""
    assert kernel.value("failed_checks()") == ALL_PASS


@pytest.mark.engines("bubblewrap", "docker")
def test_everyday_objects_behave_as_before_after_an_undo(engine_world):
    engine_world.configure(checkpoints=1)
    kernel = engine_world.kernel()
    kernel.ok(EVERYDAY)
    assert kernel.value("failed_checks()") == ALL_PASS
    kernel.ok("%sandbox undo")
    assert kernel.value("failed_checks()") == ALL_PASS


def test_views_take_no_extra_space_or_memory(world):
    kernel = world.kernel()
    kernel.ok(
        "import numpy as np\n"
        "whole = np.arange(200 << 17, dtype='f8'); most, gaps = whole[1:], whole[::2]\n"
        "windows = np.lib.stride_tricks.sliding_window_view(np.ones(10 << 17), 100)\n"
        "few, sparse = np.zeros(100 << 17)[:3], np.zeros(100 << 17)[:: 1 << 17]"
    )
    before = kernel.value(PEAK)
    saved = Sandbox.connect(kernel.manager.kernel_id).snapshot_save("views", variables=True)
    assert (saved.size >> 20, saved.unsaved) == (210, {})
    assert kernel.value(PEAK) < before + 20
    kernel.ok("%sandbox snapshot restore views")
    kernel.ok("gaps[-1] = -1")
    assert kernel.value("most[-2].item(), windows[-1].sum().item(), windows.strides") == (-1, 100, (8, 8))
    assert kernel.value("few.tolist(), sparse.shape") == ([0, 0, 0], (100,))
    assert kernel.value(PEAK) < before + 20


UNSAVABLE = """
import concurrent.futures, logging, mmap, socket, sqlite3, subprocess, sys, tempfile, threading, ipywidgets, numpy as np
from pathlib import Path
Path('/tmp/passing.py').write_text('def f(): pass'); Path('lasting.py').write_text('def f(): pass')
sys.path.append('/tmp')
import lasting
from lasting import f as kept
fine = np.memmap('kept.bin', mode='w+', shape=1)
import passing
from passing import f as gone
scratch, private = np.memmap('/tmp/m', mode='w+', shape=1)[:1], np.memmap('kept.bin', mode='c')
raw = np.frombuffer(mmap.mmap(-1, 8))
process, thread, folder = subprocess.Popen(['sleep', '99']), threading.Thread(), tempfile.TemporaryDirectory()
pool, database, slider = concurrent.futures.ThreadPoolExecutor(), sqlite3.connect(':memory:'), ipywidgets.IntSlider()
logging.getLogger('mine').addHandler(logging.StreamHandler(open('log', 'w')))
"""


def test_what_would_not_come_back_is_named_and_not_counted_as_saved(world):
    with Sandbox.create(workspace=world.workspace) as box:
        assert box.run_code(UNSAVABLE).error is None
        saved = box.snapshot_save("some", variables=True)
        expected = "passing gone scratch private raw process thread folder pool database slider"
        assert list(saved.unsaved) == [*expected.split(), "logging.getLogger('mine')"]
        assert not set(saved.unsaved) & set(saved.variables)
        box.snapshot_restore("some")
        assert (
            box.run_code(f"[name for name in {saved.variables} if name not in globals()], kept()").text == "([], None)"
        )


def test_an_object_that_is_only_half_loaded_is_named_and_left_out(world):
    kernel = world.kernel()
    kernel.ok(
        "class Half:\n def __reduce__(self): return Half, (), 1, None, None, lambda *_: 1 / 0\n"
        "half = Half(); whole = 1\n%sandbox snapshot save s --variables\n%sandbox snapshot restore s"
    )
    said = kernel.ok("print('half' in globals(), whole)").stdout
    assert said == "[sandbox] The variable half did not come back: ZeroDivisionError: division by zero\nFalse 1\n"
