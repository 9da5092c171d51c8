"""Output that was cleared or replaced does not count against the flood limit, and a cell's last output arrives."""

import nbformat
import psutil
import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.outputs import budget
from tests.support.waiting import eventually
from tests.support.world import World

pytestmark = pytest.mark.slow

SETUP = """
import base64, os, sys, time, ipywidgets
from IPython.display import clear_output, display
def frame(number, size=150_000):
    return {'image/png': base64.b64encode(bytes(size)).decode(), 'text/plain': f'frame {number}'}
def flood():
    for _ in range(170): print('x' * (1 << 20), flush=True)
"""
ANIMATION = """
for number in range({count}):
    clear_output(wait=True)
    display(frame(number, {size}), raw=True)
print('result')
"""


@pytest.fixture(scope="module")
def shared():
    with World() as world:
        yield world


@pytest.fixture(scope="module")
def kernel(shared):
    kernel = shared.kernel()
    kernel.ok(SETUP)
    return kernel


def texts(result, kind="display_data"):
    return [content["data"]["text/plain"] for content in result.of(kind)]


def visible(text):
    return [line.rpartition("\r")[2] for line in text.split("\n")]


def test_an_animation_ends_with_its_last_frame_and_its_result(kernel):
    result = kernel.ok(ANIMATION.format(count=900, size=150_000))
    assert (texts(result)[-1], result.stdout) == ("frame 899", "result\n")


def test_an_endless_animation_skips_frames_and_what_follows_it_is_whole(kernel):
    code = ANIMATION.format(count=300, size=1 << 20) + "for _ in range(20): print('x' * (1 << 20), flush=True)"
    result = kernel.ok(code)
    assert texts(result)[-1] == "frame 299"
    assert len(texts(result)) * (4 << 20) // 3 < budget.REDRAW_BURST * 1.05
    assert len(result.stdout) == len("result\n") + 20 * ((1 << 20) + 1)


def test_updated_displays_and_widgets_end_in_their_last_state(kernel):
    result = kernel.ok(
        "handle = display(frame(0), raw=True, display_id=True)\n"
        "image, out = ipywidgets.Image(), ipywidgets.Output()\n"
        "for number in range(140):\n"
        "    handle.update(frame(number, 800_000), raw=True)\n"
        "    image.value = bytes([number]) * (1 << 20)\n"
        "    with out:\n"
        "        clear_output(wait=True)\n"
        "        display(frame(number, 800_000), raw=True)\n"
        "    print(number, flush=True)"
    )
    assert result.stdout.split() == [str(number) for number in range(140)]
    assert (texts(result)[-1], texts(result, "update_display_data")[-1]) == ("frame 139", "frame 139")
    assert [message["buffers"] for message in result.messages if message["buffers"]][-1][0][0] == 139


def test_a_progress_bar_leaves_room_for_the_lines_around_it(kernel):
    result = kernel.ok(
        "for number in range(150):\n"
        "    print('\\r' + 'x' * (1 << 20), end='', flush=True)\n"
        "    if number % 50 == 49: print('\\nepoch', number, flush=True)"
    )
    assert [line for line in result.stdout.split("\n") if "x" not in line] == ["epoch 49", "epoch 99", "epoch 149", ""]


def test_a_real_flood_keeps_its_last_print_and_a_large_result_in_order(kernel):
    result = kernel.ok("flood(); print('last words'); 'y' * (9 << 20)")
    assert result.stdout.count("[sandbox] Output was cut") == 1
    assert len(result.stdout) < 155 << 20
    assert result.stdout.endswith("last words\n")
    assert result.messages[-2]["msg_type"] == "execute_result"
    assert len(texts(result, "execute_result")[0]) == (9 << 20) + 2


def test_output_after_a_flood_shows_while_the_cell_runs(shared, kernel):
    request = kernel.client.execute(
        "flood(); print('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )
    # ipykernel may send a print's newline in a message of its own.
    kernel.until(lambda message: "waiting" in message["content"].get("text", ""), request)
    (shared.workspace / "go").touch()
    assert kernel.reply_to(request)["status"] == "ok"


def test_a_notice_that_the_cell_cleared_is_shown_again_at_its_end(kernel):
    held_back = "display({'application/x-unknown': 1}, raw=True)\n"
    assert kernel.ok(held_back + "print('a')").stdout.count("was held back") == 1
    assert kernel.ok(held_back + "with out: clear_output()").stdout.count("was held back") == 1
    lines = kernel.ok(held_back + "clear_output(wait=True); print('a')").stdout.splitlines()
    assert lines == [lines[0], "a", lines[0]]


def test_run_code_returns_what_a_notebook_would_show(shared):
    with Sandbox.create() as box:

        def shown(code):
            result = box.run_code(code, timeout=120)
            return [output["text/plain"] for output in result.outputs], result.stdout, len(result.notices)

        box.run_code(SETUP)
        assert shown(ANIMATION.format(count=900, size=150_000)) == (["frame 899"], "result\n", 0)
        assert shown("display(1, display_id=True).update(2); clear_output(wait=True)") == (["2"], "", 0)
        assert shown("display(1)\nwith ipywidgets.Output(): display(2); clear_output()") == (["1"], "", 0)
        outputs, _, notices = shown("for number in range(300): display(number)\n'result'")
        assert (outputs[0], outputs[-2:], len(outputs), notices) == ("0", ["299", "'result'"], 100, 1)
        bars = "for epoch in 'abc':\n for _ in range(900): print('\\r' + '#' * 999, end='', flush=True)\n print(epoch)"
        assert visible(shown(bars)[1]) == ["#" * 999 + epoch for epoch in "abc"] + [""]


def test_a_run_keeps_the_last_frame_and_the_last_output_of_each_cell(shared):
    bar = "for number in range(120): print('\\r' + 'x' * (1 << 20), number, end='', flush=True)"
    flood = "for _ in range(110): print('x' * (1 << 20), flush=True)\nprint('last words')"
    cells = [SETUP, ANIMATION.format(count=900, size=150_000), bar, flood, "6 * 7"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, shared.workspace / "n.ipynb")
    report = shared.json("run", "n.ipynb")
    assert [bool(cell["limits"]) for cell in report["cells"]] == [False, False, False, True, False]
    copy = nbformat.read(report["output"], 4).cells
    animated, drawn, flooded, after = (cell.outputs for cell in copy[-4:])
    assert (animated[0].data["text/plain"], animated[1].text, len(animated)) == ("frame 899", "result\n", 2)
    assert "".join(output.text for output in drawn) == "\r" + "x" * (1 << 20) + " 119"
    assert flooded[-1].text.endswith("last words\n")
    assert after[0].data["text/plain"] == "42"


def test_an_endless_animation_with_no_browser_does_not_fill_jupyter_or_the_gateway(world):
    server = world.server()
    browser = server.start_kernel()
    browser.run(SETUP)
    (gateway,) = world.gateways()
    processes = psutil.Process(server.process.pid), gateway
    before = [process.memory_info().rss for process in processes]
    wait = "while not os.path.exists('go'): time.sleep(0.05)\n"
    request = browser.send(wait + ANIMATION.format(count=800, size=1 << 20))
    browser.until_state("busy", request)
    browser.socket.close()
    eventually(lambda: server.request("GET", browser.path).json()["connections"] == 0)
    (world.workspace / "go").touch()
    eventually(lambda: server.request("GET", browser.path).json()["execution_state"] == "idle", 150)
    grown = [(process.memory_info().rss - rss) >> 20 for process, rss in zip(processes, before, strict=True)]
    assert 100 < grown[0] < 600, "MiB, of the 1,067 that the kernel sent"
    assert grown[1] < 400


def test_the_last_words_of_a_flood_reach_a_browser(world):
    browser = world.server().start_kernel()
    browser.run(SETUP)
    assert browser.run("flood(); print('last words')").endswith("last words")
