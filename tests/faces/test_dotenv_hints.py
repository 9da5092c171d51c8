"""What a notebook is told when the mounts over masked and protected files get in its way."""


def test_a_refused_rename_says_why_and_what_works(world):
    top = world.workspace
    for folder in ("old", "repo/.git", "plain"):
        (top / folder).mkdir(parents=True)
    (top / "old/.env").write_text("TOKEN=canary\n")
    kernel = world.kernel()
    kernel.ok("import os, pathlib, shutil; pathlib.Path('t.tmp').touch()")
    for code in (
        "os.rename('old', 'old2')",
        "pathlib.Path('t.tmp').rename('old/t.csv')",
        "shutil.move('old', 'archive')",
        "!mv old old2",
    ):
        said = kernel.run(code).stdout
        assert f"to hide the keys in {top}/old/.env" in said and "only placeholders" in said, code
    assert f"to keep {top}/repo/.git read-only" in kernel.run("os.rename('repo', 'repo2')").stdout
    assert "mount of its own" not in kernel.run("os.rename('t.tmp', '/tmp/t')").stdout

    kernel.ok("shutil.move('t.tmp', 'old/t.csv'); os.rename('plain', 'plain2')")
    assert (top / "old/t.csv").exists() and (top / "old/.env").read_text() == "TOKEN=canary\n"


def test_an_install_for_the_user_or_into_a_protected_environment_gets_a_hint(world):
    pip = world.workspace / ".venv/bin/pip"
    pip.parent.mkdir(parents=True)
    pip.write_text("#!/bin/sh\ntouch .venv/installed\n")
    pip.chmod(0o755)
    (world.workspace / ".venv/pyvenv.cfg").touch()
    kernel = world.kernel()
    said = kernel.run("!.venv/bin/pip install x").stdout
    assert 'add ".venv" to `unprotect`' in said and "`%pip install NAME`" in said
    assert "Leave out --user" in kernel.run("!pip install --no-index --user x").stdout
    assert "[sandbox]" not in kernel.run("!pip install --no-index x").stdout
