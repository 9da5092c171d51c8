"""`jupyter sandbox run`, as docs/how-to/untrusted-notebook.md has it, and on notebooks that mean harm."""

import json
import os
import signal
import subprocess

import nbformat
import pexpect
import pytest
from nbformat.sign import NotebookNotary
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from sandbox_kernel import Sandbox
from sandbox_kernel.cli.run import document
from tests.support.internet import FETCH
from tests.support.snippets import snippet
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def write(world, *cells, name="n.ipynb", **metadata):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(new_notebook(cells=cells, metadata=metadata), world.workspace / name)


def executed(path):
    nbformat.validate(notebook := nbformat.read(path, 4))
    return notebook


def printed(path):
    cells = executed(path).cells
    return ["".join(output.get("text", "") for output in cell.get("outputs", ())) for cell in cells]


def files(cell):
    return [(change["kind"], change["path"]) for change in cell["files"]]


def test_the_recipe(world, internet):
    host = "data.example.test"
    internet.api(f"{host}:443")
    internet.configure(memory="512MiB", allow_net=[host])
    (data := world.workspace / "data.csv").write_text("mine")
    change = "open('data.csv', 'w').write('theirs'); open('result.txt', 'w').write('42')"
    write(world, f"{FETCH}print(fetch('https://{host}'))", change, "b'x' * (1 << 30)", name="analysis.ipynb")
    original = (world.workspace / "analysis.ipynb").read_bytes()
    theirs = {"data.example.org": host}

    done = world.run("bash", "-c", snippet("how-to/untrusted-notebook.md", "run"), status=1)
    report = snippet("how-to/untrusted-notebook.md", "report", {**theirs, "/home/you/inbox": world.workspace})
    assert (done.stdout, done.stderr) == (report, "Cell 1 of 3\nCell 2 of 3\nCell 3 of 3\n")
    assert sorted(os.listdir(world.workspace)) == ["analysis.executed.ipynb", "analysis.ipynb", "data.csv"]
    told = printed(world.workspace / "analysis.executed.ipynb")[0]
    assert ("\nfailed: " in told, f"again with `--allow-net {host}`" in told, "net allow" in told) == (
        True,
        True,
        False,
    )

    done = world.run("bash", "-ec", snippet("how-to/untrusted-notebook.md", "again", theirs), status=1)
    assert "+theirs" in done.stdout
    assert f"host  allowed {host}:443, sent" in done.stdout
    assert printed(world.workspace / "second.ipynb")[0] == "hello\n"
    assert (data.read_text(), (world.workspace / "result.txt").read_text()) == ("mine", "42")
    assert (world.workspace / "analysis.ipynb").read_bytes() == original
    assert world.leftovers() == []


def test_it_has_nothing_of_yours_unless_it_is_given(world, monkeypatch):
    (shared := world.home / "shared").mkdir()
    (remembered := world.home / "remembered").mkdir()
    monkeypatch.setenv("PRIVATE", "private")
    monkeypatch.setenv("KEY", "key-of-the-test")
    gifts = (
        'pass_env = ["PRIVATE"]\nmounts = [{ source = "~/shared", mode = "rw" }]\nworkspace = "rw"\n'
        'outputs = "trusted"\nallow_net = ["a.example.test"]\n'
        'secrets.KEY = { from_env = "KEY", hosts = ["b.example.test"] }'
    )
    unset = 'secrets.OTHER = { from_env = "UNSET", hosts = ["c.example.test"] }'
    world.configure(f"{gifts}\n{unset}\n[profiles.generous]\n{gifts}")
    world.cli("mount", remembered, "--rw")
    look = (
        f"import os; open('new', 'w').close(); print('KEY' in os.environ, 'PRIVATE' in os.environ, "
        f"os.access('{shared}', os.W_OK), os.access('{remembered}', os.W_OK), os.uname().nodename)"
    )
    script = "from IPython.display import HTML; HTML('<b>bold</b><script>alert(1)</script>')"
    stale = new_code_cell("1", outputs=[new_output("display_data", {"text/html": "<script>alert(2)</script>"})])
    stale.metadata.update(trusted=True, tags=["skip-execution"])
    provisioner = {"provisioner_name": "local-provisioner", "config": {"profile": "generous"}}
    named = {"kernelspec": {"name": "python3", "display_name": "Python 3"}, "kernel_provisioner": provisioner}
    write(world, look, script, stale, new_markdown_cell("# Title"), **named)

    plain = world.json("run", "n.ipynb")
    assert (plain["allow_net"], plain["secrets"]) == ([], [])
    assert printed(plain["output"])[0] == "False False False False sandbox\n"
    world.cli("kernelspec", "add", "generous", "--profile", "generous")
    given = world.json("run", "n.ipynb", "--kernel", "generous")
    assert (given["allow_net"], given["secrets"]) == (["a.example.test"], ["KEY"])
    assert printed(given["output"])[0] == "True True True False sandbox\n"
    assert (plain["pending_before"], given["pending_before"]) == (0, 1)
    assert sorted(os.listdir(world.workspace)) == ["n.executed-2.ipynb", "n.executed.ipynb", "n.ipynb"]
    for report, kernel in ((plain, "sandboxed-python"), (given, "generous")):
        copy = executed(report["output"])
        assert (list(copy.metadata), copy.metadata.kernelspec.name) == (["kernelspec"], kernel)
        shown = json.dumps([cell.get("outputs") for cell in copy.cells])
        assert ("<b>bold</b>" in shown, "alert" in shown, copy.cells[3].source) == (True, False, "# Title")
        assert not NotebookNotary().check_signature(copy)


@pytest.mark.engines("bubblewrap", "docker")
def test_each_cell_is_charged_with_its_own_hosts_files_and_limits(engine_world):
    world = engine_world
    world.configure(disk="8MiB")
    (world.workspace / "old").write_text("old")
    write(
        world,
        new_markdown_cell("Not a number of its own"),
        f"{FETCH}import os; open('a', 'w').write('1'); open('b', 'w').close(); get_ipython().execution_count = 1",
        "fetch('http://evil.example.test'); open('a', 'w').write('22'); os.remove('b'); os.remove('old')",
        "open('old', 'w').write('old'); os.symlink('/etc/passwd', 'n.executed.ipynb')",
        "import time\nwith open('/sandbox/home/big', 'wb') as big:\n  while big.write(bytes(2**19)): time.sleep(0.02)",
        "os.remove('/sandbox/home/big')\nwhile True: pass",
        "k = get_ipython().kernel\n"
        "for kind in 'stream', 'error', 'display_data': k.send_response(k.iopub_socket, kind, {})",
        "print('last')",
    )
    report = world.json("run", "n.ipynb", "--allow-errors", "--timeout", "5s")
    first, second, third, disk, loop, *rest = report["cells"]
    assert [cell["status"] for cell in report["cells"]] == ["ok", "ok", "ok", "failed", "timed_out", "ok", "ok"]
    assert (first["index"], files(first), first["hosts"]) == (1, [("added", "a"), ("added", "b")], [])
    assert files(second) == [("modified", "a"), ("deleted", "b"), ("deleted", "old")]
    assert [(h["host"], h["port"], h["decision"]) for h in second["hosts"]] == [("evil.example.test", 80, "blocked")]
    assert files(third) == [("added", "n.executed.ipynb"), ("added", "old")]
    assert disk["limits"] == [{"limit": "disk", "value": 8 << 20}]
    assert {"limit": "timeout", "value": 5} in loop["limits"]
    assert [(cell["files"], cell["limits"]) for cell in rest] == [([], [])] * 2
    assert printed(report["output"])[-1] == "last\n"
    assert [cell.execution_count for cell in executed(report["output"]).cells[1:]] == [1, 2, 3, 4, 5, 6, 7]


def test_a_failure_stops_it_and_the_guests_words_stay_text(world):
    escape = "\x1b]52;c;AAAA\x07\nCell 9"
    write(world, f"open({escape!r}, 'w').close(); raise ValueError({escape!r})", "print('too far')")
    done = world.cli("run", "n.ipynb", status=1)
    shown, on_one_line = r"\x1b]52;c;AAAA\x07\nCell 9", r"\x1b]52;c;AAAA\x07 Cell 9"
    assert f"Cell 1: failed\n  file   added {shown}\n  error  ValueError: {on_one_line}\n" in done.stdout
    assert "Ran 1 of 2 cells" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert printed(world.workspace / "n.executed.ipynb") == ["", ""]


def test_runs_in_one_folder_take_turns_and_a_notebook_in_review_is_named(world):
    wait = "import os, time; open('a', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.05)"
    write(world, wait, name="a.ipynb")
    write(world, "open('b', 'w').close()", name="b.ipynb")
    options = {"cwd": world.workspace, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["jupyter-sandbox", "run", "--json", "a.ipynb"], **options) as first:
        try:
            eventually(lambda: list(world.state.glob("reviews/*/files/a")), 60)
            second = subprocess.Popen(["jupyter-sandbox", "run", "--json", "b.ipynb"], **options)
            assert second.stderr.readline() == f"Waiting for another run in {world.workspace}\n"
            world.configure(workspace="review")
            with Sandbox.create(name="neighbour", workspace=world.workspace) as box:
                box.exec("touch go")
                one = json.loads(first.communicate()[0])
                other = json.loads(second.communicate()[0])
        finally:
            first.terminate()
    assert (files(one["cells"][0]), files(other["cells"][0])) == ([("added", "a"), ("added", "go")], [("added", "b")])
    assert one["notes"] == ["neighbour had the same copy, and may have changed some of these files."]


def test_from_the_home_folder_and_with_a_host_that_no_option_allows(world):
    world.configure(deny_net=["denied.example.test"])
    write(world, f"{FETCH}fetch('http://denied.example.test'); open('made', 'w').close()")
    (world.workspace / "n.ipynb").rename(world.home / "n.ipynb")
    said = world.cli("run", "n.ipynb", "--allow-net", "*.example.test", cwd=world.home).stdout
    assert ("blocked denied.example.test:80 (denied)" in said, "--allow-net" in said) == (True, False)
    assert "made" in world.cli("diff", cwd=world.home).stdout


def test_ctrl_c_under_the_bar_keeps_what_ran_though_the_cell_ignores_it(world):
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); open('b', 'w').close(); print('begun', flush=True)"
    write(world, "print('first')", f"{deaf}; time.sleep(100)", "print('too far')")
    terminal = pexpect.spawn("jupyter-sandbox", ["run", "n.ipynb"], cwd=world.workspace, timeout=60, encoding="utf-8")
    terminal.expect(r"\[#{10} {20}\]  33%  Cell 2 of 3")
    eventually(lambda: list(world.state.glob("reviews/*/files/b")), 30)
    terminal.sendintr()
    terminal.expect("Cell 2: interrupted\r\n  file   added b")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 128 + signal.SIGINT
    assert printed(world.workspace / "n.executed.ipynb") == ["first\n", "begun\n", ""]
    assert world.leftovers() == []


def test_a_copy_that_cannot_be_listed_does_not_pass_for_a_clean_one_and_can_be_discarded(world):
    (world.workspace / "mine").write_text("mine")
    write(world, "import os; os.remove('mine'); open('theirs', 'w').close(); os.makedirs('d/' * 120)")
    said = world.cli("run", "n.ipynb").stdout
    assert ("The list of files is incomplete" in said, "No cell tried" in said) == (True, False)
    assert "jupyter sandbox discard" in world.cli("discard", ".", "theirs", status=1).stderr
    assert os.path.exists(world.json("discard")["saved"] + "/files/theirs")
    assert world.json("diff")["changes"] == []
    write(world, "print(open('mine').read())")
    assert printed((report := world.json("run", "n.ipynb"))["output"]) == ["mine\n"]
    assert (report["is_whole"], report["pending"]) == (True, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "options", "code", "status", "limit"),
    [
        ({}, ["--timeout=2s"], "import time; time.sleep(100)", 124, "timeout"),
        ({"kernel_lifetime": "10s"}, [], "import time; time.sleep(100)", 1, "kernel_lifetime"),
        ({}, [], "for _ in range(110): print('x' * (1 << 20), flush=True)", 0, "output"),
        ({}, [], "print('x' * (65 << 20))", 0, "output"),
        (
            {"processes": 64},
            [],
            "import subprocess\nfor _ in range(99): subprocess.Popen(['sleep', '9'])",
            1,
            "processes",
        ),
    ],
    ids=["timeout", "lifetime", "flood", "one-output", "processes"],
)
def test_the_other_limits(world, settings, options, code, status, limit):
    world.configure(**settings)
    write(world, "1", code)
    first, second = world.json("run", "n.ipynb", *options, status=status)["cells"]
    assert (first["limits"], [hit["limit"] for hit in second["limits"]]) == ([], [limit])


def test_bad_input_is_refused_before_anything_starts(world):
    def refused(*words):
        error = world.json("run", *words, status=125)["error"]
        assert error["hint"]
        return f"{error['message']} {error['hint']}"

    write(world, "1")
    folder, canary = world.workspace, world.home / "canary"
    canary.write_text("CANARY")
    (folder / "link").symlink_to(canary)
    os.link(folder / "n.ipynb", folder / "same")
    os.mkfifo(folder / "pipe")
    (folder / "cut").write_text('{"cells": [')
    (folder / "deep").write_text("[" * 100_000)
    (folder / "odd").write_text('{"nbformat": 4, "cells": [{"cell_type": "code", "source": 1}]}')
    (folder / "old").write_text('{"nbformat": 3, "worksheets": []}')
    write(world, "x <- 1", name="r", language_info={"name": "R"})
    with (folder / "huge").open("w") as huge:
        huge.truncate(document.MAX_BYTES + 1)
    for words, cause in {
        "missing": "No such file",
        "pipe": "not a regular file",
        "cut": "not a notebook",
        "deep": "not a notebook",
        "odd": "$.cells[0].source",
        "old": "save it",
        "r": "is in 'R', not Python",
        "n.ipynb -o new/": "not a file's name",
        "huge": "larger than 100MiB",
        "n.ipynb -o same": "the notebook itself",
        "n.ipynb -o link": "is a symlink",
        "n.ipynb -o no/where": "No such file",
        "n.ipynb --kernel python3": "is not sandboxed",
    }.items():
        assert cause in refused(*words.split())
    for option, value, cause in (("--profile", "default", "of its own"), ("--allow-net", "@hugginface", "huggingface")):
        said = world.cli("run", "n.ipynb", option, value, status=2).stderr
        assert (option in said, cause in said) == (True, True)
    assert (world.gateways(), canary.read_text()) == ([], "CANARY")

    world.configure(engine="docker")
    assert "Docker" in refused("n.ipynb")
    assert not list(folder.glob("*executed*"))


def test_a_kernelspec_that_cannot_be_read_is_not_a_failed_cell(world):
    (folder := world.home / ".local/share/jupyter/kernels/broken").mkdir(parents=True)
    (folder / "kernel.json").write_text("{")
    nbformat.write(new_notebook(), world.workspace / "a.ipynb")
    assert world.json("run", "a.ipynb", "--kernel", "broken", status=125)["error"]["reason"] == "bad_kernelspec"
