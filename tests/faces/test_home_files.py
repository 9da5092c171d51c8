"""The first ordinary file saved under `~` gets one line that says where it is and how to fetch it."""

import re
import shlex
import tempfile

import pytest

from sandbox_kernel import Sandbox

pytestmark = pytest.mark.slow

NOT_ORDINARY = """
!mkdir -p ~/.config/tool ~/out/deep ~/__pycache__ ~/nltk_data ~/build
!touch ~/.history ~/.config/tool/settings ~/__pycache__/a.pyc ~/nltk_data/words ~/build/CACHEDIR.TAG ~/build/a.o
!touch ~/project/in-the-workspace.csv; ln -s ~/project/in-the-workspace.csv ~/link.csv
"""


def fetch(world, line):
    command = shlex.split(re.search("`(.*)`", line)[1])
    world.run(*command, cwd=world.home)


@pytest.mark.engines("bubblewrap", "docker")
def test_the_first_file_gets_a_line_whose_command_fetches_it(engine_world):
    kernel = engine_world.kernel()
    assert kernel.ok(NOT_ORDINARY).stdout == ""
    (line,) = kernel.ok("!echo 42 > ~/out/deep/'my r.csv'").stdout.splitlines()
    assert line.startswith("[sandbox] ~/out/deep/my r.csv is in the sandbox's home folder, not in yours.")
    fetch(engine_world, line)
    assert (engine_world.home / "my r.csv").read_text() == "42\n"
    assert kernel.ok("!echo 43 > ~/second.csv").stdout == ""


@pytest.mark.parametrize("keep", [True, False])
def test_the_line_says_truly_whether_the_file_lasts(world, keep):
    world.configure(keep=keep)
    write = "import os, sqlite3; sqlite3.connect(os.path.expanduser('~/r.db')).execute('create table {}(a)');"
    kernel = world.kernel()
    said = kernel.ok(write.format("first")).stdout
    assert ("It is kept" in said, "It is deleted" in said) == (keep, not keep)
    kernel.close()
    kernel = world.kernel()
    assert kernel.ok("import os; print(os.path.exists('/sandbox/home/r.db'))").stdout == f"{keep}\n"
    assert kernel.run(write.format("second") + "1 / 0").stdout == said.replace(name(said), name_of(kernel))


def name(line):
    return shlex.split(re.search("`(.*)`", line)[1])[3]


def name_of(kernel):
    return Sandbox.connect(kernel.manager.kernel_id).status().name


def test_run_code_prints_only_what_the_code_does(world):
    with Sandbox.create() as box:
        assert box.run_code("print(open('/sandbox/home/r.csv', 'w').write('a'))").stdout == "1\n"


def test_a_file_beside_a_workspace_in_tmp_gets_a_line_too(world):
    with tempfile.TemporaryDirectory(dir="/tmp") as workspace:
        kernel = world.kernel(cwd=workspace)
        assert kernel.ok("!mktemp > /dev/null; touch here.csv").stdout == ""
        (line,) = kernel.ok("!echo 42 > ../r.csv").stdout.splitlines()
        assert line.startswith("[sandbox] /tmp/r.csv is in the sandbox's own /tmp, not in yours. It is deleted")
        fetch(world, line)
        kernel.close()
    assert (world.home / "r.csv").read_text() == "42\n"
