"""`exec`, on every engine."""

import asyncio
import json

import pytest

from sandbox_kernel import SandboxError, client
from sandbox_kernel.api import operations
from sandbox_kernel.api.messages import Exec
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def run(shared_world):
    shared_world.cli("create", "box", "--workspace", "not/there/yet")
    return lambda command, **fields: asyncio.run(
        client.call_sandbox(operations.EXEC, Exec(sandbox="box", command=command, **fields))
    )


def test_output_status_input_folder_and_variables(run, shared_world):
    result = run('cat; pwd; echo "$GREETING" >&2; exit 7', stdin="in\n", cwd="/tmp", env={"GREETING": "hi"})
    assert (result.stdout, result.stderr, result.exit_code) == ("in\n/tmp\n", "hi\n", 7)
    assert run("pwd").stdout == f"{shared_world.workspace}/not/there/yet\n"
    assert run("wc -c", stdin="x" * 3_000_000).stdout == "3000000\n"


def test_words_in_a_list_stay_data(run):
    assert run(["printf", "%s|", "--bind", "$(id)", "a b"]).stdout == "--bind|$(id)|a b|"
    assert run(["no-such-program"]).exit_code == 127
    assert run("kill -TERM $$").exit_code == 128 + 15


def test_a_timeout_kills_the_group_and_keeps_the_output(run):
    result = run("sleep 600 & echo $!; wait", timeout=2)
    assert (result.exit_code, result.timed_out) == (124, True)
    eventually(lambda: run(f"test -e /proc/{int(result.stdout)}").exit_code == 1)


def test_a_background_job_does_not_hold_the_command_and_goes_on(run):
    assert run("(while :; do echo tick; echo >> /tmp/ticks; sleep 0.05; done) & echo left").exit_code == 0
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
        ("true", {"timeout": "5"}, "needs a unit"),
        ("x" * 200_000, {}, "128 KiB"),
    ],
    ids=["folder", "empty", "nul", "variable", "timeout", "length"],
)
def test_bad_input_is_refused_and_the_sandbox_goes_on(run, command, fields, words):
    with pytest.raises(SandboxError, match=words):
        run(command, **fields)
    assert run("echo fine").stdout == "fine\n"


def test_doctor_starts_a_box(shared_world):
    diagnosis = json.loads(shared_world.cli("doctor", "--json").stdout)
    checks = {check["name"]: check["ok"] for check in diagnosis["checks"]}
    assert (diagnosis["ok"], checks[shared_world.profile["engine"]]) == (True, True)
