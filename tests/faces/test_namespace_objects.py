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


CLOSED_FILES = """
import bz2, codecs, gzip, io, lzma, os, pathlib, tarfile, tempfile, zipfile
files = []
for opener in (open, gzip.open, bz2.open, lzma.open):
    for mode in ('wt', 'ab', 'rt', 'rb'):
        with opener('data', mode) as f:
            f.read() if 'r' in mode else f.write('a' if 't' in mode else b'a')
        files.append(f)
for f in (
    open('new', 'x', encoding='latin-1'), open('data', 'r+b'), open(pathlib.Path('data'), 'wb', buffering=0),
    codecs.open('data', 'w', 'utf-8'), tempfile.NamedTemporaryFile(), tempfile.TemporaryFile('w+'),
    tempfile.SpooledTemporaryFile(), io.StringIO(), io.BytesIO(),
):
    with f:
        f.flush()
    files.append(f)
with zipfile.ZipFile('a.zip', 'w', zipfile.ZIP_DEFLATED) as archive, archive.open('member', 'w') as written:
    written.write(b'a')
with zipfile.ZipFile('a.zip') as archive, archive.open('member') as member:
    files.append(member)
with tarfile.open('a.tgz', 'w:gz') as tar:
    tar.add('new')
os.remove('new'); pathlib.Path('data').write_text('later')
def describe_files():
    names = '__class__', 'closed', 'name', 'mode', 'encoding'
    return [[str(getattr(f, name, None)) for name in names] for f in files]
"""


def test_closed_files_come_back_closed_and_their_files_are_not_touched(world):
    kernel = world.kernel()
    kernel.ok(CLOSED_FILES)
    before = kernel.value("describe_files()")
    box = Sandbox.connect(kernel.manager.kernel_id)
    for name in ("first", "second"):
        assert box.snapshot_save(name, variables=True).unsaved == {}
        kernel.ok(f"%sandbox snapshot restore {name}")
        assert kernel.ok("pass").stdout == ""
        assert kernel.value("describe_files()") == before
    assert kernel.value("os.path.exists('new'), pathlib.Path('data').read_text()") == (False, "later")
    said = kernel.ok("try: files[0].write('a')\nexcept ValueError as error: print(error)").stdout
    assert "closed file" in said


TIED = """
import asyncio, comm, gzip, ipywidgets, IPython.display
class Mine(ipywidgets.Button): pass
slider, nested, on_click = ipywidgets.IntSlider(), {'a': [Mine()]}, Mine().on_click
shell = get_ipython(); kernel, history, events, ask = shell.kernel, shell.history_manager, shell.events, input
channel, loop = comm.create_comm(), asyncio.get_event_loop()
text, binary, packed = open('a', 'w'), open('a', 'rb'), gzip.open('b', 'wt')
html = IPython.display.HTML('a')
"""


def test_an_unsaved_variable_has_a_cause_that_a_user_understands(world):
    with Sandbox.create(workspace=world.workspace) as box:
        assert box.run_code(TIED).error is None
        unsaved = box.snapshot_save("tied", variables=True).unsaved
    assert {name: cause.partition("it is, or holds, ")[2] for name, cause in unsaved.items()} == {
        **dict.fromkeys(["slider", "nested", "on_click"], "a widget, which is tied to the running kernel"),
        **dict.fromkeys(["shell", "kernel", "history", "events", "ask"], "a part of the running kernel"),
        "channel": "a comm (a channel to the browser), which is tied to the running kernel",
        "loop": "an event loop, which is tied to the running kernel",
        **dict.fromkeys(["text", "binary", "packed"], "an open file"),
    }


SENTINELS = """
import configparser, dataclasses, inspect, math, pathlib, traitlets, numpy as np, pandas as pd
pathlib.Path('beside.py').write_text('NOTHING = object()')
import beside
def sentinels():
    return [
        np.nan, math.nan, pd.NA, pd.NaT, pd.api.extensions.no_default, np.ma.masked, np._NoValue, dataclasses.MISSING,
        inspect.Parameter.empty, configparser._UNSET, traitlets.Undefined, beside.NOTHING,
    ]
held, keyed, other_nan = tuple(sentinels()), {np.nan: 1}, float('nan')
late, column = [0.5] * 100_000 + [np.nan], pd.Series(['a', np.nan], dtype=object)
own = beside.added = object(); owns = [own, object()]
"""
UNLOADABLE = "class Bad:\n def __reduce__(self): return int, ('a',)\nbad = Bad()"


@pytest.mark.parametrize("extra", ["", UNLOADABLE], ids=["alone", "beside-a-lost-variable"])
def test_a_modules_sentinels_keep_their_identity(world, extra):
    kernel = world.kernel()
    kernel.ok(SENTINELS + extra)
    assert Sandbox.connect(kernel.manager.kernel_id).snapshot_save("s", variables=True).unsaved == {}
    kernel.ok("%sandbox snapshot restore s")
    assert kernel.value("[repr(now) for then, now in zip(held, sentinels()) if then is not now]") == []
    assert kernel.value("np.nan in late, keyed[np.nan], column[1] is np.nan") == (True, 1, True)
    assert kernel.value("other_nan in held[:2], [value is own for value in owns]") == (False, [True, False])
