"""`jupyter sandbox gateway logs`, and the errors that quote the log."""

import os
import subprocess
import time

import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.client.gateway_log import LogReader
from tests.support.world import eventually


def record(second, sandbox, text, level="DEBUG"):
    return f"2030-01-31 09:00:{second:02},000 {level} [{sandbox}] sandbox_kernel.gateway: {text}\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.fixture
def runtime(world):
    paths = RuntimePaths.locate()
    paths.prepare()
    return paths.runtime


def test_logs_are_shown_oldest_first_with_no_gateway_running(world, runtime):
    assert world.cli("gateway", "logs").stderr == "The gateway has logged nothing.\n"
    (runtime / "b.log.1").write_text(record(1, "-", "one"))
    (runtime / "a.log").write_text(record(2, "-", "two") + "  more of two\n" + record(4, "-", "four") + "unfinished")
    (runtime / "b.log").write_text(record(3, "-", "three"))
    expected = [record(1, "-", "one"), record(2, "-", "two"), "  more of two\n", record(3, "-", "three")]
    assert world.cli("gateway", "logs").stdout == "".join([*expected, record(4, "-", "four"), "unfinished\n"])
    assert world.gateways() == []


def test_a_new_gateway_removes_only_the_old_logs_of_others(world, runtime):
    for name, days in (("old.log", 8), ("old.log.1", 9), ("recent.log", 6)):
        (runtime / name).touch()
        os.utime(runtime / name, (time.time() - days * 86400,) * 2)
    Sandbox.create().destroy()
    (socket,) = RuntimePaths.locate().gateway_sockets()
    assert {path.name for path in runtime.glob("*.log*")} == {"recent.log", f"{socket.stem}.log"}


def test_control_characters_and_bad_bytes_are_escaped(world, runtime):
    (runtime / "a.log").write_bytes(b"\x1b[2J\r\x07\xff\xc2\x9b\n")
    assert world.cli("gateway", "logs").stdout == r"\x1b[2J\r\x07\xff\x9b" + "\n"


def test_one_sandbox_is_chosen_by_id_or_name_with_its_continuation_lines(world, runtime):
    with Sandbox.create("demo") as sandbox:
        pass
    world.cli("gateway", "stop")
    own = record(2, sandbox.id, "failed", "ERROR") + '  File "x.py"\nValueError: no\n'
    (runtime / "a.log").write_text(record(1, "0000aaaa", "other") + own + record(3, "-", "general") + "  of that\n")
    by_id = world.cli("gateway", "logs", sandbox.id).stdout
    assert by_id.endswith(own)
    assert not any(word in by_id for word in ("0000aaaa", "[-]", "of that"))
    assert world.cli("gateway", "logs", "demo").stdout == by_id
    assert world.cli("gateway", "logs", "0000aaaa").stdout == record(1, "0000aaaa", "other")
    assert "There is no sandbox 'nobody'" in world.cli("gateway", "logs", "nobody", status=1).stderr


def test_follow_prints_new_lines_across_a_rotation(world, runtime):
    log = runtime / "a.log"
    log.write_text(record(1, "0000aaaa", "one"))
    output = world.root / "followed"
    with output.open("w") as file:
        process = subprocess.Popen(["jupyter-sandbox", "gateway", "logs", "0000aaaa", "--follow"], stdout=file)
    try:
        eventually(output.read_text)
        append(log, record(2, "0000aaaa", "two"))
        log.rename(runtime / "a.log.1")
        log.write_text(record(3, "0000bbbb", "other") + record(4, "0000aaaa", "four"))
        eventually(lambda: "four" in output.read_text())
    finally:
        process.terminate()
        process.wait()
    assert output.read_text() == "".join(
        record(n, "0000aaaa", text) for n, text in ((1, "one"), (2, "two"), (4, "four"))
    )


def test_the_reader_gives_each_line_once_and_whole(tmp_path):
    log = tmp_path / "a.log"
    reader = LogReader(tmp_path)

    def new_lines():
        return [line.text for line in reader.read()]

    assert new_lines() == []
    append(log, "one\ntw")
    assert new_lines() == ["one"]
    append(log, "o\n")
    for text in ("three\n", "four\n"):  # two rotations between reads
        log.rename(tmp_path / "a.log.1")
        append(log, text)
    assert new_lines() == ["two", "three", "four"]
    assert new_lines() == []
    log.write_text("5\n")
    assert new_lines() == ["5"]
    reader.close()


def test_a_failed_start_quotes_the_cause_and_not_debug_lines(world, monkeypatch):
    noise = record(1, "-", "noise") * 3
    (world.root / "hook").mkdir()
    (world.root / "hook/sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'sandbox_kernel.gateway' in sys.orig_argv:\n"
        f"    os.write(2, {(noise + 'OSError: the cause' + chr(10) + noise).encode()!r})\n"
        "    os._exit(1)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(world.root / "hook"))
    error = world.cli("create", status=1).stderr
    assert "The sandbox gateway could not start:\nOSError: the cause\n" in error
    assert "noise" not in error


def test_a_real_gateways_log_shows_one_sandboxs_runs_and_not_their_text(world):
    for name in ("one", "other"):
        world.cli("create", name)
    world.cli("exec", "one", "--", "echo", "private-words")
    ids = {sandbox.name: sandbox.id for sandbox in Sandbox.list()}
    world.cli("gateway", "stop")
    log = world.cli("gateway", "logs", "one").stdout
    assert f"DEBUG [{ids['one']}] sandbox_kernel.gateway.commands.history: Run 1 (exec) ended" in log
    assert f"[{ids['other']}]" not in log
    assert "private-words" not in log
    assert world.gateways() == []
