"""Git in the user's own folder: what the sandbox cloned stays writable, and nothing else does."""

import shutil

import pytest

from sandbox_kernel import Sandbox, SandboxError
from tests.support.git import git

pytestmark = pytest.mark.engines("bubblewrap")


def make_repository(folder, *names):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "--initial-branch=main")
    for name in ("a", *names):
        (folder / name).write_text("1")
    git(folder, "add", ".")
    git(folder, "commit", "--message=First")


def commit_in(box, path):
    """The error, if there is one."""
    box.exec("echo more >> a", cwd=path)
    try:
        box.git_commit("More", path=path)
    except SandboxError as error:
        return error
    return None


@pytest.mark.engines("bubblewrap", "docker")
@pytest.mark.not_on("kubernetes", "a sync brings back no .git, as the next test sees")
def test_a_clone_is_writable_after_a_restart_and_the_users_own_is_not(engine_world):
    world = engine_world
    make_repository(world.workspace / "mine")
    kernel = world.kernel()
    said = kernel.ok("%sandbox git clone mine theirs").stdout
    assert f"can write {world.workspace}/theirs/.git until it ends" in said
    assert f"New while the sandbox ran: {world.workspace}/theirs/.git" in said
    kernel.ok("!git clone -q mine by-hand")
    kernel.restart()
    kernel.ok("!echo 2 > theirs/a\nmade = %sandbox git commit --path theirs Change a")
    assert kernel.value("made.commit") == git(world.workspace / "theirs", "rev-parse", "HEAD")
    with Sandbox.connect(kernel.manager.kernel_id) as box:
        for name in ("mine", "by-hand"):
            error = commit_in(box, name)
            assert (error.reason, f'unprotect = ["{name}/.git"]' in error.hint) == ("protected", True)
            assert git(world.workspace / name, "rev-list", "--count", "HEAD") == "1"


@pytest.mark.engines("kubernetes")
def test_in_a_synced_workspace_a_clones_history_stays_in_the_sandbox(engine_world):
    world = engine_world
    make_repository(world.workspace / "mine")
    with Sandbox.create(workspace=world.workspace) as box:
        box.git_clone("mine", "theirs")
        assert (commit_in(box, "theirs"), commit_in(box, "mine").reason) == (None, "protected")
    assert {path.name: path.read_text() for path in (world.workspace / "theirs").iterdir()} == {"a": "1more\n"}
    assert git(world.workspace / "mine", "rev-list", "--count", "HEAD") == "1"


@pytest.mark.slow
def test_a_clone_is_protected_from_a_later_sandbox_until_the_user_says_otherwise(engine_world):
    world = engine_world
    make_repository(world.workspace / "mine")
    with Sandbox.create("box", workspace=world.workspace) as box:
        box.git_clone("mine", "/workspace/theirs")
        box.reset()
        assert commit_in(box, "/workspace/theirs") is None
    with Sandbox.create("box", workspace=world.workspace) as box:
        assert 'unprotect = ["theirs/.git"]' in commit_in(box, "/workspace/theirs").hint
        world.configure(unprotect=["theirs/.git"])
        box.reset()
        assert commit_in(box, "theirs") is None
    assert git(world.workspace / "theirs", "rev-list", "--count", "HEAD") == "3"


def test_a_repository_of_the_users_does_not_become_a_clone(engine_world):
    """Neither by taking a clone's place, nor by the word of a `git` that reports success."""
    world = engine_world
    make_repository(world.workspace / "mine")
    with Sandbox.create(workspace=world.workspace) as box:
        box.git_clone("mine", "replaced")
        shutil.rmtree(world.workspace / "replaced")
        for name in ("replaced", "later"):
            make_repository(world.workspace / name)
        script = f'#!/bin/sh\n[ "$1" = clone ] || exec {shutil.which("git")} "$@"\n'
        box.exec("cat > /sandbox/env/bin/git; chmod +x /sandbox/env/bin/git", stdin=script)
        assert [box.git_clone("mine", name).notices for name in ("mine", "later")] == [[], []]
        box.reset()
        assert [commit_in(box, name).reason for name in ("mine", "later", "replaced")] == ["protected"] * 3


@pytest.mark.slow
def test_the_other_hooks_in_a_clone_are_protected_as_usual(engine_world):
    world = engine_world
    make_repository(mine := world.workspace / "mine", ".envrc")
    with Sandbox.create(workspace=world.workspace) as box:
        box.git_clone("mine", "theirs")
        box.reset()
        assert commit_in(box, "theirs") is None
        (mine / ".envrc").write_text("2")
        git(mine, "commit", "--all", "--message=Second")
        with pytest.raises(SandboxError, match="unprotect"):
            box.git_pull(path="theirs")
    assert (world.workspace / "theirs/.envrc").read_text() == "1"


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "reason"), [("review", "protected"), ("ro", "read_only")])
def test_a_folder_that_is_not_written_directly_stays_as_it_is(engine_world, mode, reason):
    world = engine_world
    make_repository(world.workspace)
    world.configure(workspace=mode)
    kernel = world.kernel()
    with Sandbox.connect(kernel.manager.kernel_id) as box:
        cloned = box.git_clone(str(world.workspace), "copy" if mode == "review" else "/sandbox/home/copy")
        kernel.restart()
        assert (cloned.notices, commit_in(box, cloned.path), commit_in(box, ".").reason) == ([], None, reason)
    assert git(world.workspace, "status", "--short") == ""
