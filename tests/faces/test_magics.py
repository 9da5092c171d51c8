"""`%sandbox`, in a sandboxed kernel and in an ordinary one."""

import pytest

from tests.support.waiting import eventually

pytestmark = pytest.mark.engines("bubblewrap")


@pytest.fixture(scope="module")
def inside(shared_world):
    return shared_world.kernel()


@pytest.fixture(scope="module")
def outside(shared_world):
    kernel = shared_world.kernel("python3")
    kernel.ok("%load_ext jupyter_ext")
    return kernel


@pytest.fixture(params=["inside", "outside"])
def kernel(request, shared_world):
    return request.getfixturevalue(request.param)


def test_a_line_expands_variables_and_a_cell_is_taken_as_it_is(kernel):
    assert kernel.ok("word = 'hi'\n%sandbox exec --cwd /tmp echo {word} $word; pwd").stdout == "hi hi\n/tmp\n"
    assert kernel.ok("%%sandbox exec --env word=shell\necho {word}\necho $word").stdout == "{word}\nshell\n"


def test_a_result_can_be_assigned_and_is_shown_once(kernel):
    assert kernel.ok("found = %sandbox exec -q echo hi; exit 3").stdout == ""
    assert kernel.value("found.stdout, found['exit_code'], _exit_code") == ("hi\n", 3, 3)
    shown = kernel.ok("%sandbox exec echo once")
    assert (shown.stdout, shown.of("execute_result"), shown.of("display_data")) == ("once\n", [], [])
    assert "'exit_code': 3" in kernel.ok("found").of("display_data")[0]["data"]["text/plain"]


def test_a_table_is_html_and_text_and_escapes_both(kernel):
    kernel.ok(r"""text = "<img src=x onerror=alert(1)>\x1b[2J"; from shlex import quote""")
    (shown,) = kernel.ok("%sandbox env set ODD={quote(text)}").of("display_data")
    assert r"<img src=x onerror=alert(1)>\x1b[2J" in shown["data"]["text/plain"]
    assert "<table>" in shown["data"]["text/html"]
    assert "&lt;img" in shown["data"]["text/html"]
    assert "<img" not in shown["data"]["text/html"]


def test_jobs(kernel):
    kernel.ok("%sandbox bg --name talk echo said; sleep 600")
    eventually(lambda: kernel.ok("%sandbox logs talk --tail 1").stdout == "said\n")
    assert kernel.ok("%sandbox kill talk").stdout == "Job talk: killed\n"


def test_code_runs_in_another_kernel(kernel):
    assert kernel.ok("%%sandbox run-code\nelsewhere = 6\nelsewhere * 7").stdout == "42\n"
    assert kernel.error("elsewhere") == "NameError"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("%sandbox ex", "exec"),
        ("%%sandbox run", "run-code"),
        ("x = %sandbox net l", "log"),
        ("%sandbox install pi", "pip"),
        ("%sandbox exec --ti", "--timeout"),
        ("%sandbox run-code --language j", "javascript"),
    ],
)
@pytest.mark.slow
def test_completion(kernel, typed, offered):
    reply = kernel.reply_to(kernel.client.complete(typed))
    assert f"{typed.rpartition(' ')[0]} {offered}" in [typed[: reply["cursor_start"]] + m for m in reply["matches"]]


def test_help_lists_what_this_kernel_may_do(inside, outside):
    assert ["%sandbox create" in kernel.ok("%sandbox help").stdout for kernel in (inside, outside)] == [False, True]
    assert "--timeout" in inside.ok("%sandbox exec --help").stdout
    assert "%sandbox help" in inside.ok("%sandbox?").reply["payload"][0]["data"]["text/plain"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("exec --timout 3 ls", "Did you mean '--timeout'?"),
        ("exec", "it needs COMMAND"),
        ("history --limit many", "`limit` must be a whole number, not text"),
        ("env set A", "NAME=VALUE"),
        ("logs 'open", "open quote"),
        ("status extra", "one argument too many"),
    ],
)
def test_a_mistake_gets_advice_and_no_traceback(kernel, line, words):
    result = kernel.run(f"%sandbox {line}")
    assert (result.reply["status"], result.of("error")) == ("error", [])
    assert words in result.stream("stderr")


def test_only_an_ordinary_kernel_has_the_users_rights(inside, outside, shared_world):
    assert "may not call 'create'" in inside.run("%sandbox create other").stream("stderr")
    assert "other" not in [sandbox["name"] for sandbox in shared_world.sandboxes()]
    outside.ok("%sandbox create other --title 'Made here'")
    assert outside.ok("%sandbox exec --sandbox other pwd").stdout == "/workspace\n"
    assert "Made here" in outside.ok("%sandbox list").of("display_data")[0]["data"]["text/plain"]


def test_a_guests_reset_lets_its_cell_finish_and_cannot_wipe(inside, shared_world):
    inside.ok("!touch work ~/home")
    assert "Only you can wipe" in inside.run("%sandbox reset --wipe").stream("stderr")
    assert inside.ok("%sandbox reset\nprint('finished')").stdout.endswith("finished\n")
    assert inside.value("os.path.exists('work'), os.path.exists(os.path.expanduser('~/home'))") == (True, False)
