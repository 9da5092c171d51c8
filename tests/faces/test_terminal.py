"""The command line on a terminal and in pipes: `shell`, input, JSON, exit statuses and completion."""

import json
import subprocess

import pexpect
import pytest

from sandbox_kernel.client import TerminalFilter
from tests.support.snippets import snippet

pytestmark = [pytest.mark.slow, pytest.mark.engines("bubblewrap", "docker")]


@pytest.fixture(scope="module")
def user(shared_world):
    shared_world.cli("create", "box")
    return shared_world


def test_the_shell_has_a_real_terminal(user):
    terminal = pexpect.spawn("jupyter-sandbox", ["shell", "box"], dimensions=(30, 100), timeout=60, encoding="utf-8")
    terminal.expect(r"[$#] $")
    terminal.sendline("stty size; tty; echo ready$((1))")
    terminal.expect(r"30 100\s+/dev/pts/\d+\s+ready1")
    terminal.setwinsize(40, 120)
    terminal.sendline("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo grown$((1))")
    terminal.expect("grown1")
    terminal.sendline("sh -c 'echo asleep$((1)); exec sleep 600'")
    terminal.expect("asleep1")
    terminal.sendintr()
    terminal.expect(r"[$#] $")
    terminal.sendline(r"printf '\033]52;c;eA==\007\033[1mbold%d' $?; exit 7")
    said = terminal.read()
    assert ("\x1b[1mbold130" in said, "\x1b]52" in said, terminal.wait()) == (True, False, 7)
    assert "needs a terminal" in user.cli("shell", "box", status=2, stdin=subprocess.DEVNULL).stderr


@pytest.mark.engines("bubblewrap")
def test_no_control_string_passes_however_it_is_split(engine):
    data = b"a\x1b]52;c;eA==\x07b\x1bPq\x1b\\c\xc2\x9d0;t\x07\x1b[2Jd\xc2\xa9"
    for cut in range(len(data)):
        screen = TerminalFilter()
        passed = screen.filter(data[:cut]) + screen.filter(data[cut:])
        assert passed.replace(b"\x18", b"") == b"abc\x1b[2Jd\xc2\xa9"


@pytest.mark.engines("bubblewrap")
def test_pipes_json_and_exit_statuses(user):
    assert user.cli("exec", "box", "-i", "tr a b", input="aa").stdout == "bb"
    assert user.cli("run-code", "box", "-", input="print(6 * 7)").stdout == "42\n"
    assert json.loads(user.cli("run-code", "box", "--json", "1 / 0", status=1).stdout)["error"]["name"] == (
        "ZeroDivisionError"
    )
    user.cli("run-code", "box", "--timeout", "1s", "while True: pass", status=124)
    job = user.json("bg", "box", "--", "sh", "-c", "echo logged; exit 3")
    assert user.cli("logs", "box", job["id"], "--follow").stdout == "logged\n"
    assert json.loads(user.cli("kill", "box", "none", "--json", status=1).stdout)["error"]["reason"] == "no_job"
    assert "Invalid value" in user.cli("history", "box", "--limit", "many", status=2).stderr


@pytest.mark.engines("bubblewrap")
def test_bash_completes_commands_options_and_sandboxes(user):
    script = """
        for line in "run-c" "exec b" "logs box --fo"; do
            COMP_WORDS=(jupyter-sandbox $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            $(complete -p jupyter-sandbox | sed 's/.*-F \\([^ ]*\\).*/\\1/') jupyter-sandbox; echo "${COMPREPLY[@]}"
        done
    """
    assert user.run("bash", "-c", snippet("how-to/command-line.md", "completion") + script).stdout.split() == [
        "run-code",
        "box",
        "--follow",
    ]
