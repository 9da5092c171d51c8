"""Hints about paths, and what `jupyter sandbox mount` shares and refuses."""

import re
import shlex

import pytest


def follow_the_hint(world, kernel, code):
    result = kernel.run(code)
    assert (result.reply["status"], result.stream("stderr")) == ("error", "")
    (command,) = re.findall("`(.*)`", result.stdout)
    world.run(*shlex.split(command), cwd="/")
    kernel.restart()
    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        "~/my data/f.csv",
        *(
            pytest.param(path, marks=pytest.mark.exhaustive)
            for path in ("../my data/f.csv", "{home}/my data/f.csv", "linked/f.csv")
        ),
    ],
)
def test_the_hints_command_shares_the_folder_from_then_on(world, path):
    data = world.home / "my data"
    data.mkdir()
    (data / "f.csv").write_text("x\n7\n")
    (world.workspace / "linked").symlink_to(data)
    code = f"import pandas; print(pandas.read_csv({path.format(home=world.home)!r}).x[0])"
    command = follow_the_hint(world, world.kernel(), code)
    assert command == f"jupyter sandbox mount '{data}' --for {world.workspace}"
    later = world.kernel()
    assert later.ok(code).stdout == "7\n"
    assert "mounted read-only" in later.run(f"open('{data}/new', 'w')").stdout
    assert world.guest(f"test -e '{data}' || echo unseen", world.home / "other") == "unseen\n"
    world.cli("mount", "--remove", data)
    later.restart()
    assert later.run(code).reply["ename"] == "FileNotFoundError"


@pytest.mark.slow
def test_hints_come_only_where_the_sandbox_is_the_cause(world):
    (world.workspace / ".git").mkdir()
    kernel = world.kernel()
    for code in ("open('missing.csv')", "open('/tmp/missing')", "1 / 0", "import missing", "open('/usr/missing/f')"):
        assert kernel.run(code).stdout == ""
    assert 'add ".git" to `unprotect`' in kernel.run("open('.git/config', 'w')").stdout
    assert "`unprotect`" in kernel.ok("!touch .git/config").stdout
    assert kernel.run("raise ValueError('route /api/users not found')").stdout == ""
    secret = kernel.run("import os; open(os.path.expanduser('~/.ssh/id_rsa'))").stdout
    assert ("outside the sandbox" in secret, "mount" in secret) == (True, False)
    assert f"mount {world.home}/settings.yaml " in kernel.run("open('../settings.yaml')").stdout
    assert f"mount {world.home}/out " in kernel.run("import pandas; pandas.DataFrame().to_csv('../out/f.csv')").stdout


@pytest.mark.slow
def test_a_link_in_the_workspace_can_be_named_only_if_it_is_the_users(world):
    for name in ("data", "private"):
        (world.home / name).mkdir()
        (world.home / name / "f").write_text(name)
    (world.workspace / "data").symlink_to("../data")
    world.guest("ln -s ../private guests")
    assert "may have made" in world.cli("mount", "guests", status=1).stderr
    world.cli("mount", "data")
    assert world.guest("cat data/f guests/f || true") == "data"


@pytest.mark.slow
def test_what_cannot_be_mounted(world):
    for name in ("data/inner", "project/.git", ".ssh"):
        (world.home / name).mkdir(parents=True)
    world.cli("mount", "~/data", "--rw")
    for arguments, words in {
        "~": "is your home folder",
        "~/.ssh": "keys and settings",
        "~/.jupyter/sandbox.toml": "settings",
        "/proc": "belongs to the system",
        "/usr/lib --rw --target /libs": "belongs to the system",
        "~/missing": "does not exist",
        ".git --rw": "the host runs",
        ". --target /again": "the workspace",
        "~/data --target /etc/x": "has its own",
        "~/data --target /workspace/x": "overlaps the workspace",
        "~/data --target relative": "must be a full path",
        "~/data/inner": "overlap",
        "~/other --remove": "has no mount",
    }.items():
        assert words in world.cli("mount", *arguments.split(), status=1).stderr
    assert [mount["source"] for mount in world.json("mount")["mounts"]] == [str(world.home / "data")]
