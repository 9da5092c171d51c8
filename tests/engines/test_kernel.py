"""A notebook works as it does without the sandbox, on every engine."""

import itertools
import os
import time

import pytest

RECENT_IPYKERNEL = pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman")


@pytest.fixture(scope="module")
def kernel(shared_world):
    os.environ["JPY_PARENT_PID"] = str(os.getpid())
    kernel = shared_world.kernel()
    kernel.first_pid, kernel.began = kernel.value("os.getpid()", "import os; from_the_start = 1"), time.monotonic()
    return kernel


def test_input(kernel):
    result = kernel.run("print(input('name? '))", allow_stdin=True, stdin_hook=lambda _: kernel.client.input("Ada"))
    assert result.stdout == "Ada\n"


def test_the_garbage_collector_is_as_in_any_python_once_the_kernel_is_up(kernel):
    look = "import gc; print(gc.get_threshold(), gc.isenabled(), gc.callbacks)"
    assert kernel.ok(look).stdout.strip() == kernel.ok(f"!python -c '{look}'").stdout.strip()
    assert kernel.value("__import__('gc').get_freeze_count()") > 50_000


@pytest.mark.slow
def test_completion_and_inspection(kernel, engine):
    if engine == "gvisor":  # Jedi's first parse takes minutes on gVisor's ptrace platform
        kernel.ok("%config Completer.use_jedi = False")
    kernel.ok("a_long_name = 1")
    assert "a_long_name" in kernel.reply_to(kernel.client.complete("a_long_"))["matches"]
    assert kernel.reply_to(kernel.client.inspect("print"))["found"]


def test_interrupt_stops_the_cell_and_its_children_and_keeps_the_variables(kernel):
    request = kernel.begin(
        "import subprocess, time; child = subprocess.Popen(['sleep', '600'])\nprint('up', flush=True); time.sleep(600)"
    )
    kernel.until(lambda message: "up" in message["content"].get("text", ""), request)
    kernel.manager.interrupt_kernel()
    assert kernel.reply_to(request)["ename"] == "KeyboardInterrupt"
    assert kernel.value("child.wait(30)") == -2


def test_queued_cells_run_in_order(kernel):
    kernel.ok("order = []")
    requests = [kernel.client.execute(f"order.append({n})") for n in range(30)]
    assert [kernel.reply_to(request)["status"] for request in requests] == ["ok"] * 30
    assert kernel.value("order") == list(range(30))


@pytest.mark.parametrize(("stop_on_error", "status", "ran"), [(True, "aborted", False), (False, "ok", True)])
def test_an_error_aborts_the_queued_cells(kernel, stop_on_error, status, ran):
    kernel.ok("ran = False")
    failing = kernel.client.execute("import time; time.sleep(0.5); 1 / 0", stop_on_error=stop_on_error)
    queued = kernel.client.execute("ran = True")
    assert kernel.reply_to(failing)["status"] == "error"
    assert kernel.reply_to(queued)["status"] == status
    kernel.until(lambda message: message["content"].get("execution_state") == "idle", queued)
    assert kernel.value("ran") is ran


def test_a_message_with_the_wrong_key_or_a_repeated_one_is_ignored(kernel):
    from jupyter_client.session import Session

    kernel.ok("count = 0")
    content = {"code": "count += 1", "silent": False}
    socket = kernel.client.shell_channel.socket
    Session(key=b"wrong").send(socket, "execute_request", content)
    genuine = kernel.client.session.serialize(kernel.client.session.msg("execute_request", content))
    socket.send_multipart(genuine)
    socket.send_multipart(genuine)
    assert kernel.value("count") == 1


def test_comms_carry_binary_buffers_both_ways(kernel):
    kernel.ok(
        "def opened(comm, message): comm.send({'n': 1}, buffers=[bytes(message['buffers'][0])[::-1]])\n"
        "get_ipython().kernel.comm_manager.register_target('echo', opened)"
    )
    payload = bytes(range(256)) * 8000
    content = {"comm_id": "c1", "target_name": "echo", "data": {}}
    kernel.client.session.send(kernel.client.shell_channel.socket, "comm_open", content, buffers=[payload])
    answer = kernel.until(lambda message: message["msg_type"] == "comm_msg")
    assert (answer["content"]["data"], bytes(answer["buffers"][0])) == ({"n": 1}, payload[::-1])


def test_large_and_odd_output_arrives_whole(kernel):
    assert kernel.ok("print('é' * 5_000_000)").stdout == "é" * 5_000_000 + "\n"
    assert kernel.ok("for n in range(5000): print(n)").stdout == "".join(f"{n}\n" for n in range(5000))
    assert kernel.ok("print('a\\udcffb')").stdout[::2] == "ab"


def test_multiprocessing(kernel):
    result = kernel.ok(
        "import multiprocessing as mp\n"
        "with mp.get_context('spawn').Pool(2) as pool: print(pool.map(abs, [-1, -2]))\n"
        "child = mp.get_context('fork').Process(target=print, args=['from a child'], kwargs={'flush': True})\n"
        "child.start(); child.join(); import time; time.sleep(0.5)"
    )
    assert "[1, 2]" in result.stdout
    assert "from a child" in result.stdout


@RECENT_IPYKERNEL
@pytest.mark.not_on("kubernetes", "the image's ipykernel is too old")
def test_a_subshell_runs_while_the_main_shell_is_busy(kernel):
    subshell = kernel.control("create_subshell_request", {})["subshell_id"]
    kernel.ok("import threading; released = threading.Event()")
    waiting = kernel.begin("assert released.wait(60)")
    request = kernel.client.session.msg("execute_request", {"code": "released.set()", "silent": False})
    request["header"]["subshell_id"] = subshell
    kernel.client.shell_channel.send(request)
    assert kernel.reply_to(waiting)["status"] == "ok"
    assert kernel.control("delete_subshell_request", {"subshell_id": subshell})["status"] == "ok"


@RECENT_IPYKERNEL
@pytest.mark.not_on("kubernetes", "the image's ipykernel is too old")
def test_the_debugger_stops_at_a_breakpoint(kernel):
    numbers = itertools.count(1)

    def debug(command, **arguments):
        reply = kernel.control(
            "debug_request",
            {"type": "request", "seq": next(numbers), "command": command, "arguments": arguments},
        )
        assert reply["success"], reply
        return reply.get("body")

    debug("initialize", clientID="test", adapterID="python", pathFormat="path", linesStartAt1=True)
    debug("attach")
    code = "answer = 6 * 7\nanswer += 1"
    debug(
        "setBreakpoints",
        source={"path": debug("dumpCell", code=code)["sourcePath"]},
        breakpoints=[{"line": 2}],
    )
    debug("configurationDone")
    request = kernel.client.execute(code)
    thread = kernel.until(lambda message: message["content"].get("event") == "stopped")["content"]["body"]["threadId"]
    frame = debug("stackTrace", threadId=thread)["stackFrames"][0]["id"]
    assert debug("evaluate", expression="answer", frameId=frame)["result"] == "42"
    debug("continue", threadId=thread)
    assert kernel.reply_to(request)["status"] == "ok"
    debug("disconnect", restart=False, terminateDebuggee=False)


def test_the_exec_magic(kernel):
    result = kernel.ok("%sandbox exec echo out; echo err >&2; exit 3")
    assert (result.stdout, result.stream("stderr")) == ("out\n[exit status 3]\n", "err\n")
    assert kernel.value("_exit_code") == 3
    assert kernel.ok("%%sandbox exec\ncd /tmp\npwd").stdout == "/tmp\n"


def test_interrupting_the_exec_magic_kills_its_command(kernel):
    request = kernel.client.execute("%sandbox exec sleep 600 & echo $! > /tmp/pid; echo up; wait")
    kernel.until(lambda message: message["msg_type"] == "stream", request)
    kernel.manager.interrupt_kernel()
    assert kernel.reply_to(request)["ename"] == "KeyboardInterrupt"
    gone = "%sandbox exec for n in $(seq 200); do [ -e /proc/$(cat /tmp/pid) ] || exit 0; sleep 0.1; done; exit 1"
    assert kernel.ok(gone).stdout == ""


def test_the_status_and_help_magics(kernel, shared_world):
    status = kernel.ok("%sandbox status").stdout
    assert str(shared_world.workspace) in status
    assert shared_world.profile["engine"] in status
    assert "%sandbox exec COMMAND" in kernel.ok("%sandbox help").stdout
    mistake = kernel.run("%sandbox exce ls")
    assert "Did you mean 'exec'?" in mistake.stream("stderr")
    assert (mistake.reply["status"], mistake.of("error")) == ("error", [])


@pytest.mark.slow
def test_a_kernel_outlives_its_parent_poller(kernel):
    """It comes last, so that the other tests have done most of the waiting."""
    time.sleep(max(0, kernel.began + 5 - time.monotonic()))
    assert kernel.value("os.getpid(), from_the_start") == (kernel.first_pid, 1)
