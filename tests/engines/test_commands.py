"""Commands, jobs and variables, on every engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def box(shared_world):
    with Sandbox.create(workspace=shared_world.workspace / "not/there/yet") as box:
        yield box


@pytest.fixture
def run(box):
    return box.exec


def is_gone(box, pid):
    return box.exec(f"test -e /proc/{int(pid)}").exit_code == 1


def test_output_status_input_folder_and_variables(run, shared_world):
    result = run('cat; pwd; echo "$GREETING" >&2; exit 7', stdin="in\n", cwd="/tmp", env={"GREETING": "hi"})
    assert (result.stdout, result.stderr, result.exit_code) == ("in\n/tmp\n", "hi\n", 7)
    assert run("pwd").stdout == f"{shared_world.workspace}/not/there/yet\n"
    assert run("wc -c", stdin="x" * 3_000_000).stdout == "3000000\n"


def test_words_in_a_list_stay_data(run):
    assert run(["printf", "%s|", "--bind", "$(id)", "a b"]).stdout == "--bind|$(id)|a b|"
    assert run(["no-such-program"]).exit_code == 127
    assert run("kill -TERM $$").exit_code == 128 + 15


def test_a_timeout_kills_the_group_and_keeps_the_output(run, box):
    result = run("sleep 600 & echo $!; wait", timeout=2)
    assert (result.exit_code, result.timed_out) == (124, True)
    eventually(lambda: is_gone(box, result.stdout))


def test_a_background_job_does_not_hold_the_command_and_goes_on(run):
    assert run("cd /tmp && for n in $(seq 400); do echo tick; echo >> ticks; sleep 0.05; done &").exit_code == 0
    eventually(lambda: int(run("cat /tmp/ticks | wc -l").stdout) > 10)


def test_long_output_keeps_both_ends(run):
    text = run("echo first; head -c 30000000 /dev/zero | tr '\\0' x; echo last").stdout
    assert (text[:6], text[-5:]) == ("first\n", "last\n")
    assert "bytes cut" in text
    assert len(text) < 1_100_000


@pytest.mark.parametrize(
    ("command", "fields", "words"),
    [
        ("true", {"cwd": "/nowhere"}, "/nowhere"),
        (" ", {}, "empty"),
        ("a\0b", {}, "NUL"),
        ("true", {"env": {"A=B": ""}}, "not the name of a variable"),
        ("true", {"timeout": "soon"}, "timeout is wrong"),
        ("x" * 200_000, {}, "128 KiB"),
    ],
    ids=["folder", "empty", "nul", "variable", "timeout", "length"],
)
def test_bad_input_is_refused_and_the_sandbox_goes_on(run, command, fields, words):
    with pytest.raises(SandboxError, match=words):
        run(command, **fields)
    assert run("echo fine").stdout == "fine\n"


def test_output_is_live(box):
    pieces, release = [], lambda text: threading.Thread(target=box.exec, args=["touch /tmp/seen"]).start()
    command = "printf 'caf\\303'; echo wait >&2; until [ -e /tmp/seen ]; do sleep 0.02; done; printf '\\251'"
    result = box.exec(command, on_stdout=pieces.append, on_stderr=release)
    assert (result.stdout, "".join(pieces), result.stderr, result.exit_code) == ("café", "café", "wait\n", 0)


def test_input_may_be_any_bytes_and_need_not_be_read(run):
    assert run("od -An -tx1", stdin=b"\xff\0").stdout.split() == ["ff", "00"]
    assert run("echo early", stdin=bytes(20_000_000)).stdout == "early\n"


def test_a_job_has_a_name_and_a_log_and_can_be_killed(box):
    job = box.bg("sleep 600 & echo $!; echo two >&2; wait", name="web")
    child = eventually(lambda: (lines := box.logs("web").output.split())[1:] and min(lines))
    assert len(box.logs(job.id, tail=1).output.split()) == 1
    assert [(run.name, run.state) for run in box.ps()] == [("web", "running")]
    with pytest.raises(SandboxError, match="is running"):
        box.bg("true", name="web")
    with pytest.raises(SandboxError, match=r"Did you mean 'web'\?"):
        box.kill("wbe")
    assert not is_gone(box, child)
    assert (box.kill("web").state, box.logs("web").job.exit_code) == ("killed", 128 + 15)
    eventually(lambda: is_gone(box, child))


def test_following_a_log_ends_with_the_job(box):
    box.bg("echo one; until [ -e /tmp/go ]; do sleep 0.02; done; echo two; exit 4", name="steps")
    assert box.logs("steps", follow=True, timeout=0.2).job.state == "running"
    with ThreadPoolExecutor() as threads:
        found = box.logs("steps", follow=True, on_output=lambda _: threads.submit(box.exec, "touch /tmp/go"))
    assert (found.output, found.job.state, found.job.exit_code) == ("one\ntwo\n", "exited", 4)


@pytest.mark.engines("bubblewrap")
def test_a_job_that_ignores_the_signal_is_killed_all_the_same(box):
    box.bg("trap '' TERM; echo $$; while :; do sleep 1; done", name="stubborn")
    pid = eventually(lambda: box.logs("stubborn").output)
    assert box.kill("stubborn").exit_code == 128 + 9
    eventually(lambda: is_gone(box, pid))


def test_terminate_stops_what_is_waited_for_and_spares_jobs(box):
    box.bg("sleep 600", name="spared")
    with ThreadPoolExecutor() as threads:
        began = threading.Event()
        waited = threads.submit(box.exec, "echo $$; sleep 600", timeout=None, on_stdout=lambda _: began.set())
        assert began.wait(60)
        assert [run.state for run in box.terminate()] == ["killed"]
    assert waited.result().exit_code == 128 + 9
    eventually(lambda: is_gone(box, waited.result().stdout))
    assert box.logs("spared").job.state == "running"
    box.kill("spared")


def test_variables_last_and_a_commands_own_are_stronger(box):
    assert box.env_set({"A": "$(id) 'x'", "B": "2"}) == box.env_list() == {"A": "$(id) 'x'", "B": "2"}
    assert box.exec('echo "$A$B"', env={"B": "3"}).stdout == "$(id) 'x'3\n"
    with pytest.raises(SandboxError, match="No variable 'C'"):
        box.env_unset("A", "C")
    assert box.env_unset("A") == {"B": "2"}
    assert box.exec('echo "${A-gone}$B"').stdout == "gone2\n"


def test_reset_ends_jobs_for_good_and_keeps_the_workspace_and_variables(box):
    box.env_set({"KEPT": "yes"})
    box.bg("touch ~/home $VIRTUAL_ENV/installed; echo ran >> count; sleep 600", name="once")
    eventually(lambda: box.exec("cat count").stdout)
    box.reset()
    assert box.exec("cat count; echo $KEPT; ls ~/home $VIRTUAL_ENV/installed").stdout == "ran\nyes\n"
    assert ((log := box.logs("once")).job.state, "ran out of" in str(log)) == ("lost", False), log


def test_doctor_starts_a_box(shared_world):
    diagnosis = json.loads(shared_world.cli("doctor", "--json").stdout)
    checks = {check["name"]: check["ok"] for check in diagnosis["checks"]}
    assert (diagnosis["ok"], checks[shared_world.profile["engine"]]) == (True, True)


def test_plain_words_mean_what_they_do_to_a_shell(box):
    box.exec("printf 'echo no first line' > script; chmod +x script; touch data; mkdir -p real; ln -sfn real link")
    for command in ("./script", "./data", "no-such-program", "exit 3", "A=1 printenv A", "pwd", "printenv PWD"):
        plain, quoted = (
            box.exec(text, cwd="link" if "w" in command.lower() else None) for text in (command, f"{command};")
        )
        assert (plain.exit_code, plain.stdout) == (quoted.exit_code, quoted.stdout), command


def test_a_job_that_cannot_start_is_an_error_and_a_tilde_is_the_home_folder(box):
    with pytest.raises(SandboxError, match=r"cannot enter the folder /\S+/nowhere: No such file"):
        box.bg("true", cwd="nowhere")
    assert [(run.state, run.exit_code) for run in box.history(limit=1)] == [("exited", 125)]
    assert box.exec("pwd", cwd="~/").stdout == "/sandbox/home\n"
