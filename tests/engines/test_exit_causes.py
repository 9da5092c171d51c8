"""Each end of a command, a job, a kernel or a box has one true cause, on every engine."""

import pytest

from sandbox_kernel import Sandbox, SandboxError

pytestmark = pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman", "kubernetes")
ON_ONE = pytest.mark.engines("bubblewrap")

HOG = "import time; hog = b'x' * 700_000_000; time.sleep(5)"
SEGFAULT = "import ctypes; ctypes.string_at(0)"
KILL = "import os; os.kill(os.getpid(), 9)"


@pytest.fixture(scope="module")
def box(shared_world):
    with Sandbox.create(memory="300M") as box:
        yield box


def python(code):
    return ["python", "-c", code]


def last_event(box, kind):
    return box.events(kind=kind)[-1].details


def job_end(box, command):
    return box.logs(box.bg(command).id, follow=True, timeout=60)


@pytest.mark.parametrize(
    ("command", "cause", "status", "notice"),
    [
        ("exit 3", "exit", 3, ""),
        ("exit 137", "exit", 137, ""),
        (python(SEGFAULT), "crash", 139, "crashed with a segmentation fault (SIGSEGV)"),
        (python(KILL), "signal", 137, "was killed by SIGKILL"),
    ],
    ids=["exit", "exit-137", "segfault", "kill"],
)
def test_a_command_and_a_job_say_how_they_ended(box, command, cause, status, notice):
    result = box.exec(command)
    assert (result.cause, result.exit_code, len(result.notices)) == (cause, status, bool(notice))
    assert notice in " ".join(result.notices)
    assert box.history(1)[0].cause == last_event(box, "command-run")["cause"] == cause

    log = job_end(box, command)
    assert (log.job.cause, log.job.exit_code, "[sandbox]" in log.output) == (cause, status, bool(notice))
    assert notice in log.output
    assert last_event(box, "job-ended")["cause"] == cause


@pytest.mark.not_on("gvisor", "the whole box dies, which the next test covers")
def test_memory_is_blamed_for_the_kills_that_it_made_and_no_others(box):
    for command in (python(HOG), f'true | python -c "{HOG}"'):
        result = box.exec(command)
        assert (result.cause, result.exit_code) == ("memory", 137)
        assert ["ran out of memory: the sandbox's limit is 300MiB" in notice for notice in result.notices] == [True]
        assert box.exec(python(KILL)).cause == "signal"

    survivor = box.exec(f'python -c "{HOG}"; echo went on')
    assert (survivor.cause, survivor.exit_code, survivor.stdout) == ("exit", 0, "went on\n")
    assert survivor.notices == ["The sandbox ran out of memory and lost a process: its limit is 300MiB."]
    assert box.exec("exit 137").cause == "exit"

    log = job_end(box, python(HOG))
    assert (log.job.state, log.job.cause, "ran out of memory" in log.output) == ("killed", "memory", True)

    result = box.run_code(HOG)
    assert (result.cause, result.error.name, "ran out of memory" in result.error.value) == (
        "memory",
        "KernelDied",
        True,
    )


@pytest.mark.engines("gvisor")
def test_a_box_that_is_killed_whole_for_memory_says_so(box):
    with pytest.raises(SandboxError, match="stopped because it ran out of memory"):
        box.exec(python(HOG))
    assert box.status().cause == box.history(1)[0].cause == "memory"
    assert box.exec("echo again").stdout == "again\n"


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        (SEGFAULT, "crash", "segmentation fault"),
        pytest.param(KILL, "signal", "killed by SIGKILL", marks=pytest.mark.slow),
        pytest.param("import os; os._exit(7)", "exit", "exited with status 7", marks=pytest.mark.slow),
        ("exit()", "exit", "exited, as the code told it to"),
    ],
    ids=["segfault", "kill", "os-exit", "exit"],
)
def test_code_that_ends_its_kernel_is_told_why_and_that_the_variables_have_gone(box, code, cause, words):
    box.run_code("kept = 1")
    result = box.run_code(code)
    assert (result.cause, result.error.name) == (cause, "KernelDied")
    assert (words in result.error.value, "variables have gone" in result.error.value) == (True, True)
    assert "memory" not in result.error.value
    assert box.history(1)[0].cause == last_event(box, "kernel-ended")["cause"] == cause
    after = box.run_code("kept")
    assert (after.error.name, after.cause, after.notices) == ("NameError", None, [])


@ON_ONE
@pytest.mark.parametrize("code", ["exit(keep_kernel=True)", "import sys; sys.exit(1)"])
def test_an_exit_that_spares_the_kernel_is_no_end(box, code):
    box.run_code("kept = 1")
    assert box.run_code(code).cause is None
    assert box.run_code("kept").text == "1"
