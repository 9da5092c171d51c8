"""`run-code`, in kernels of its own and in a notebook's."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.waiting import eventually

pytestmark = pytest.mark.engines("bubblewrap", "docker", "kubernetes")


@pytest.fixture(scope="module")
def box(shared_world):
    with Sandbox.create(allow_net=[]) as box:
        yield box


def test_state_lasts_and_results_are_rich(box):
    first = box.run_code("import sys; x = 6; print('out'); print('err', file=sys.stderr); x * 7")
    assert (first.stdout, first.stderr, first.text, first.error) == ("out\n", "err\n", "42", None)
    image = box.run_code("from IPython.display import Image; display(Image(b'\\x89PNG\\r\\n\\x1a\\n' + bytes([x])))")
    assert base64.b64decode(image.outputs[0]["image/png"]) == b"\x89PNG\r\n\x1a\n\x06"
    error = box.run_code("def f(): return x / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback
    assert "\x1b" not in error.traceback
    assert box.run_code("input()").error.name == "StdinNotImplementedError"


def test_a_timeout_interrupts_and_keeps_the_variables(box):
    box.run_code("kept = 1")
    result = box.run_code("import time; print('so far', flush=True); time.sleep(600)", timeout=1.5)
    assert (result.timed_out, result.stdout, result.error.name) == (True, "so far\n", "KeyboardInterrupt")
    assert box.run_code("kept").text == "1"


def test_it_sees_the_variables_and_says_what_was_blocked(box):
    box.env_set({"LATER": "set"})
    assert box.run_code("import os; os.environ['LATER']").text == "'set'"
    result = box.run_code("import urllib.request; urllib.request.urlopen('http://blocked.test')")
    assert any("net allow" in notice and "blocked.test" in notice for notice in result.notices), result


def test_many_outputs_are_bounded(box):
    result = box.run_code("for n in range(120): display(n)")
    assert (len(result.outputs), result.notices[0][:10]) == (100, "20 outputs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "error"),
    [("os._exit(1)", "KernelDied"), ("signal.signal(2, signal.SIG_IGN); time.sleep(600)", "KernelKilled")],
)
def test_a_kernel_that_is_lost_is_replaced_and_nothing_is_run_again(box, code, error):
    box.run_code("import os, signal, time; kept = 1")
    assert box.run_code(f"print(1, file=open({error!r}, 'a'), flush=True); {code}", timeout=2).error.name == error
    assert box.run_code("kept").error.name == "NameError"
    assert box.exec(["cat", error]).stdout == "1\n"


@pytest.mark.not_on("kubernetes", "the image has no Deno")
def test_javascript_has_a_kernel_of_its_own(box):
    def run(code, language="javascript", **options):
        return box.run_code(code, language=language, **options)

    assert run("let n = 6; console.log('hi')").stdout == "hi\n"
    assert run("const m: number = n * 7; m", "typescript").text == "42"
    long = run("for (let i = 0; i < 1000; i++) console.log(i); 'end'")
    assert (long.stdout.split(), long.text) == (list(map(str, range(1000))), '"end"')
    assert run("await Deno.jupyter.display({'text/html': '<b>'}, {raw: true})").outputs == [{"text/html": "<b>"}]
    error = run("throw new RangeError('far')").error
    assert (error.name, error.value) == ("RangeError", "far")
    assert box.run_code("n = 'python'").error is None
    assert run("while (true) {}", timeout=1).timed_out
    assert run("1 + 1").text == "2"


def test_it_joins_a_notebook_in_turn_and_leaves_its_outputs_alone(shared_world, box):
    kernel = shared_world.kernel()
    kernel.ok("answer = 41")
    joined = Sandbox.connect(kernel.manager.kernel_id)
    request = kernel.begin("import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.02)\nanswer += 1")
    assert joined.run_code("answer = 0", timeout=0.3).timed_out  # it never had its turn, and the cell goes on
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(joined.run_code, "print('aside'); mine = answer; answer")
        eventually(joined.ps)
        joined.exec("touch /tmp/go")
    assert (waiting.result().text, waiting.result().stdout) == ("42", "aside\n")
    assert kernel.reply_to(request)["status"] == "ok"
    assert kernel.ok("print(mine)").stdout == "42\n"
    assert joined.run_code("answer", kernel="own").error.name == "NameError"
    with pytest.raises(SandboxError, match="no notebook"):
        box.run_code("1", kernel="notebook")


def test_terminate_interrupts_code(box):
    box.run_code("import time")
    threading.Thread(target=lambda: (eventually(lambda: box.exec("ls /tmp/up").stdout), box.terminate())).start()
    assert box.run_code("open('/tmp/up', 'w'); time.sleep(600)", timeout=None).error.name == "KeyboardInterrupt"
