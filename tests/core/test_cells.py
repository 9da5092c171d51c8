"""A notebook's cells on their way through the relay, while its kernel and its box change."""

import asyncio
import itertools
import signal

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.gateway.box.connection import Process
from sandbox_kernel.gateway.monitor.monitor import BoxMonitor
from tests.support.fake_gateway import failure


async def open_notebook(rig):
    await rig.create(kernel_id="kernel")
    return await rig.notebook("one").start()


async def test_an_error_aborts_the_cells_that_wait_and_no_later_one(rig):
    notebook = await open_notebook(rig)
    cells = [notebook.send(code) for code in ("echo one", "sleep 1\nfail", "touch never")]
    await cells[-1].is_over.wait()
    assert [cell.status for cell in cells] == ["ok", "error", "aborted"]
    assert (await notebook.run("touch later\nls")).text == "later\n"


async def test_an_interrupt_ends_the_cell_and_keeps_the_kernel(rig):
    notebook = await open_notebook(rig)
    cell = notebook.send("sleep 100")
    await asyncio.sleep(1)
    await rig.call("signal-kernel", "one", signal=signal.SIGINT)
    await cell.is_over.wait()
    assert cell.error == "KeyboardInterrupt"
    assert (await notebook.run("echo on")).text == "on\n"


async def test_a_reset_fails_the_running_cell_and_keeps_the_kernel_for_jupyter(rig):
    notebook = await open_notebook(rig)
    cell = notebook.send("touch old\nsleep 100")
    await asyncio.sleep(1)
    await rig.call("reset", "one")
    await cell.is_over.wait()
    assert cell.error == "SandboxError The sandbox was reset while this cell ran."
    assert (await notebook.run("touch new\nls")).text == "new\n"
    assert not notebook.kernel_call.done()


async def test_a_cell_that_asks_for_a_reset_ends_first_and_the_next_runs_after_it(rig):
    notebook = await open_notebook(rig)
    asking = notebook.send("call reset\nsleep 10\ntouch old")
    following = await notebook.run("touch new\nls")
    assert (asking.status, following.text) == ("ok", "new\n")


async def test_a_reset_that_fails_is_the_error_of_the_cell_that_asked(rig):
    rig.world.set_pool("pool = 0")  # so that the fault meets this sandbox's box
    notebook = await open_notebook(rig)
    rig.engine.faults.append("kernel fails")
    asking = notebook.send("touch old\ncall reset")
    following = await notebook.run("touch never")
    assert "The sandbox stays as it was." in asking.error
    assert following.status == "aborted"
    assert (await notebook.run("ls")).text == "old\n"


@pytest.mark.parametrize(("what", "said"), [("kernel", "a segmentation fault"), ("box", "it crashed")])
async def test_a_death_is_explained_under_its_cell_and_under_the_next(rig, what, said):
    notebook = await open_notebook(rig)
    cell = notebook.send("sleep 2\ndie")
    await asyncio.sleep(1)
    if what == "box":
        rig.box_of("one").crash()
    await notebook.kernel_call
    assert said in cell.text
    await notebook.restart()
    text = (await notebook.run("echo on")).text
    assert "This kernel is new" in text and said in text
    assert (await notebook.run("echo on")).text == "on\n"


async def test_a_restart_on_request_needs_no_explanation(rig):
    notebook = await open_notebook(rig)
    await notebook.restart()
    assert (await notebook.run("echo on")).text == "on\n"


async def test_destroying_the_sandbox_fails_the_running_cell_with_the_reason(rig):
    notebook = await open_notebook(rig)
    cell = notebook.send("sleep 100")
    await asyncio.sleep(1)
    await rig.call("destroy", "one")
    with pytest.raises(SandboxError, match="was destroyed"):
        await notebook.kernel_call
    assert "was destroyed" in cell.error


async def test_a_kernel_whose_box_is_reset_as_it_starts_is_started_in_the_new_box(rig):
    rig.world.set_pool("pool = 0")  # so that the fault meets this sandbox's box
    rig.engine.faults.append("slow kernel")
    await rig.create(kernel_id="kernel")
    starting = asyncio.create_task(rig.notebook("one").start())
    await asyncio.sleep(1)
    assert not starting.done()
    await rig.call("reset", "one")
    notebook = await starting
    assert (await notebook.run("echo alive")).text == "alive\n"


async def test_cells_queued_behind_a_crash_do_not_run_in_the_next_kernel(rig):
    notebook = await open_notebook(rig)
    notebook.send("touch before\nsleep 1\ndie")
    notebook.send("touch queued")
    await notebook.kernel_call
    await notebook.restart()
    await notebook.run("touch after")
    assert (await notebook.run("ls")).text.split() == ["after", "before"]


async def test_a_cell_that_comes_before_the_clients_subscription_loses_no_output(rig):
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one", is_subscribed=False).start()
    cell = notebook.send("echo early")
    await asyncio.sleep(0.5)
    notebook.subscribe()
    await asyncio.sleep(0.1)
    assert (cell.status, cell.text) == ("ok", "early\n")


async def test_after_a_restart_a_cell_waits_for_more_than_the_first_subscriber(rig):
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one", is_subscribed=False).start(is_restart=True)
    with notebook.watch():
        await asyncio.sleep(0.01)
        cell = notebook.send("echo early")
        await asyncio.sleep(0.2)
        notebook.subscribe()
        await asyncio.sleep(0.2)
    assert (cell.status, cell.text) == ("ok", "early\n")


async def test_a_client_that_never_subscribes_waits_only_once(rig):
    await rig.create(kernel_id="kernel")
    notebook = await rig.notebook("one", is_subscribed=False).start()
    for seconds in (2.1, 0.1):
        cell = notebook.send("echo unheard")
        await asyncio.sleep(seconds)
        assert cell.status == "ok"


async def test_a_kernel_is_killed_if_its_caller_leaves_while_the_stream_is_congested(rig, monkeypatch):
    await rig.create(kernel_id="kernel")
    monkeypatch.setattr(Process, "feed", lambda process, data: asyncio.sleep(100))
    notebook = rig.notebook("one")
    starting = asyncio.create_task(notebook.start())
    await asyncio.sleep(1)
    assert len(rig.box_of("one").kernels) == 1
    starting.cancel()
    await asyncio.sleep(1)
    assert rig.box_of("one").kernels == []


async def test_a_kill_ends_the_kernel_at_any_point_of_a_reset(rig):
    await rig.create(kernel_id="kernel")
    notebook = rig.notebook("one")
    for turns in itertools.count():
        await notebook.start()
        reset = asyncio.create_task(rig.call("reset", "one"))
        await rig.loop.after_turns(turns)
        was_over = reset.done()
        await rig.call("signal-kernel", "one", signal=9)
        await reset
        await asyncio.sleep(10)
        assert notebook.kernel_call.result().exit_code == -9, turns
        if was_over:
            break
    assert turns > 20


async def test_a_kernel_that_has_moved_to_another_box_ends_as_any_other_does(rig):
    errors = []
    for name in ("stayed", "moved"):
        await rig.create(name, kernel_id=f"kernel-{name}", lifetime="60s")
        notebook = await rig.notebook(name).start()
        if name == "moved":
            await rig.call("reset", name)
        error = await failure(notebook.kernel_call)
        errors.append((error.reason, error.message, error.hint))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(("delay", "replied"), [(2, 2), (100, 5)])
async def test_replies_wait_a_while_for_the_cells_final_status(rig, delay, replied):
    notebook = await open_notebook(rig)
    rig.box_of("one").kernels[0].idle_delay = delay
    failing, aborted = notebook.send("fail"), notebook.send("echo never")
    await asyncio.sleep(replied - 0.5)
    assert (failing.status, aborted.status) == (None, None)
    await asyncio.sleep(1)
    assert (failing.status, aborted.status, failing.is_idle) == ("error", "aborted", delay == replied)


@pytest.mark.parametrize("operation", ["reset", "destroy"])
async def test_a_reply_that_waits_is_sent_when_its_kernel_goes(rig, operation):
    notebook = await open_notebook(rig)
    rig.box_of("one").kernels[0].idle_delay = 100
    cell = notebook.send("echo done")
    await asyncio.sleep(1)
    assert cell.status is None
    await rig.call(operation, "one")
    await asyncio.sleep(0.1)
    assert (cell.status, cell.is_idle) == ("ok", True)


@pytest.mark.parametrize("idle_delay", [-0.5, 0, 0.5])
async def test_a_reply_waits_for_the_checks_after_its_cell_however_long_they_take(rig, monkeypatch, idle_delay):
    async def check_slowly(monitor, cell):
        await asyncio.sleep(20)
        monitor._notices.show("Something was found.")

    notebook = await open_notebook(rig)
    rig.box_of("one").kernels[0].idle_delay = idle_delay
    monkeypatch.setattr(BoxMonitor, "after_cell", check_slowly)
    cell = notebook.send("echo done")
    await asyncio.sleep(19)
    assert cell.status is None
    await asyncio.sleep(2)
    assert (cell.status, cell.is_idle, cell.text) == ("ok", True, "done\n[sandbox] Something was found.\n")


@pytest.mark.parametrize("idle_delay", [-0.5, 0.5])
async def test_a_cell_ends_whole_if_a_background_job_asks_for_a_reset_as_it_ends(rig, idle_delay):
    notebook = await open_notebook(rig)
    box = rig.box_of("one")
    box.kernels[0].idle_delay = idle_delay
    cell = notebook.send("touch old\nsleep 1")
    await asyncio.sleep(1.25)
    await box.run_line("call reset")
    await asyncio.sleep(10)
    assert (cell.status, cell.is_idle) == ("ok", True)
    assert (await notebook.run("touch new\nls")).text == "new\n"


@pytest.mark.parametrize("idle_delay", [-0.5, 0, 0.5])
async def test_a_notice_about_a_reply_goes_under_its_own_cell(rig, idle_delay):
    notebook = await open_notebook(rig)
    kernel = rig.box_of("one").kernels[0]
    kernel.idle_delay = idle_delay
    kernel.payload = [{"source": "set_next_input", "text": "print(1)"}]
    assert "wrote the next cell" in (await notebook.run("echo on")).text
    kernel.payload = []
    assert (await notebook.run("echo on")).text == "on\n"


async def test_aborted_cells_end_after_the_cell_that_failed(rig):
    notebook = await open_notebook(rig)
    rig.box_of("one").kernels[0].idle_delay = 2
    failing, aborted = notebook.send("fail"), notebook.send("echo never")
    await asyncio.sleep(1)
    assert (failing.is_idle, aborted.is_idle) == (False, False)
    await asyncio.sleep(2)
    assert (failing.is_idle, aborted.is_idle) == (True, True)


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("cause", ["the cell's reset", "the user's reset", "a slow check"])
async def test_an_interrupt_stops_cells_that_the_kernel_has_not_been_given(rig, monkeypatch, cause, is_interrupted):
    rig.world.set_pool("pool = 0")  # so that the fault meets this sandbox's box
    notebook = await open_notebook(rig)
    rig.engine.faults.append("slow kernel")
    if cause == "the cell's reset":
        notebook.send("call reset")
    elif cause == "the user's reset":
        reset = asyncio.create_task(rig.call("reset", "one"))
        await asyncio.sleep(0.1)
        assert not reset.done()
    else:
        monkeypatch.setattr(BoxMonitor, "before_run", lambda monitor, box, cell: asyncio.sleep(5))
    first, second = notebook.send("touch first"), notebook.send("touch second")
    await asyncio.sleep(0.5)
    assert first.status is None
    if is_interrupted:
        await rig.call("signal-kernel", "one", signal=signal.SIGINT)
    await second.is_over.wait()
    files = (await notebook.run("ls")).text.split()
    if is_interrupted:
        assert ("interrupted before it began" in first.error, second.status, files) == (True, "aborted", [])
    else:
        assert files == ["first", "second"]


async def test_an_interrupt_with_no_cell_spares_the_next_one(rig):
    notebook = await open_notebook(rig)
    await rig.call("signal-kernel", "one", signal=signal.SIGINT)
    assert (await notebook.run("echo on")).text == "on\n"


async def test_the_interrupt_that_begins_a_dead_kernels_restart_spares_a_cell_that_waits(rig):
    notebook = await open_notebook(rig)
    notebook.send("die")
    await notebook.kernel_call
    cell = notebook.send("echo on")
    await asyncio.sleep(1)
    await rig.call("signal-kernel", "one", signal=signal.SIGINT)
    await notebook.restart()
    await cell.is_over.wait()
    assert cell.status == "ok"
