"""Workspace modes and mounts, on every engine."""

import os
import shlex

import pytest

WRITE = "cat old; echo changed > old; echo new > /workspace/new; touch ~/f /tmp/f && pwd"


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman", "kubernetes")
@pytest.mark.parametrize(
    ("mode", "reads", "writes", "reaches_the_host"),
    [
        ("rw", True, True, True),
        ("ro", True, False, False),
        ("none", False, True, False),
        ("copy", True, True, False),
        ("review", True, True, False),
    ],
)
def test_modes(engine_world, mode, reads, writes, reaches_the_host):
    world = engine_world
    world.configure(workspace=mode)
    (world.workspace / "old").write_text("original\n")
    assert world.json("create", "box", "--workspace", world.workspace)["workspace_mode"] == mode
    printed = world.cli("exec", "box", WRITE).stdout
    assert printed == (f"original\n{world.workspace}\n" if reads else "/workspace\n")
    assert (world.cli("exec", "box", "cat new old", status=None).stdout == "new\nchanged\n") == writes
    world.cli("destroy", "box")
    on_host = {path.name: path.read_text() for path in world.workspace.iterdir()}
    assert on_host == ({"old": "changed\n", "new": "new\n"} if reaches_the_host else {"old": "original\n"})
    assert world.leftovers() == []


@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_review_from_a_notebook_through_a_crash(engine_world):
    world = engine_world
    world.configure(workspace="review")
    (world.workspace / ".git").mkdir()
    (world.workspace / ".git/HEAD").write_text("head")
    (world.workspace / "a.txt").write_text("one\n")
    kernel = world.kernel()
    kernel.ok("!echo two >> a.txt; echo b > b.txt; echo x > .git/HEAD")
    assert kernel.value("open('.git/HEAD').read()") == "head"
    assert " one\n+two\n" in kernel.ok("%sandbox diff").stdout
    for verb in ("apply", "discard"):
        assert f"jupyter sandbox {verb}" in kernel.run(f"%sandbox {verb}").stream("stderr")
    assert (world.workspace / "a.txt").read_text() == "one\n"

    (gateway,) = world.gateways()
    gateway.kill()
    assert [change["path"] for change in world.json("diff", kernel.manager.kernel_id)["changes"]] == ["a.txt", "b.txt"]
    kernel.restart()
    assert kernel.value("open('b.txt').read()") == "b\n"
    world.run(*shlex.split(kernel.ok("%sandbox diff a.txt").stdout.rpartition("terminal: ")[2]))
    world.cli("discard")
    assert sorted(os.listdir(world.workspace)) == sorted(kernel.value("os.listdir()")) == [".git", "a.txt"]
    assert (world.workspace / "a.txt").read_text() == "one\ntwo\n"


@pytest.mark.engines("bubblewrap", "docker", "gvisor", "podman")
@pytest.mark.not_on("kubernetes", "it mounts only claims, as in test_kubernetes.py")
def test_mounts(engine_world):
    world = engine_world
    for name in ("data", "results/.git", "private"):
        (world.home / name).mkdir(parents=True)
        (world.home / name / "f").write_text(name)
    world.configure('mounts = [{ source = "~/data", target = "/data" }, { source = "~/results", mode = "rw" }]')
    world.cli("create", "box", "--workspace", world.workspace)
    script = "cat /data/f ~/data/f ../private/f; touch /data/new ../results/new ../results/.git/new"
    assert world.cli("exec", "box", script, status=1).stdout == "datadata"
    assert [path.parent.name for path in world.home.glob("**/new")] == ["results"]


@pytest.mark.engines("bubblewrap", "docker")
@pytest.mark.parametrize("mode", ["ro", "review"])
@pytest.mark.not_on("kubernetes", "it mounts only claims, as in test_kubernetes.py")
def test_a_mount_inside_the_workspace_is_the_real_folder(engine_world, mode):
    world = engine_world
    (world.workspace / "a/out").mkdir(parents=True)
    world.configure(workspace=mode)
    world.cli("mount", "a/out", "--rw")
    world.guest("touch a/out/new /workspace/a/out/newer; touch a/other || true")
    assert sorted(path.name for path in world.workspace.glob("a/**/*")) == ["new", "newer", "out"]


@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_the_project_as_the_root(engine_world):
    world = engine_world
    for name in (".git", "data", "notebooks"):
        (world.workspace / name).mkdir()
    (world.workspace / "data/f").write_text("rows")
    kernel = world.kernel(cwd=world.workspace / "notebooks")
    assert kernel.error("open('../data/f')") == "FileNotFoundError"
    world.configure(workspace_root="project")
    kernel.restart()
    assert kernel.value("os.getcwd(), open('../data/f').read()") == (f"{world.workspace}/notebooks", "rows")
    assert kernel.error("open('../.git/config', 'w')") == "OSError"


@pytest.mark.engines("bubblewrap")
def test_a_restart_applies_a_changed_mode(engine_world):
    engine_world.configure(keep=False)  # so that nothing but the mode calls for another box
    kernel = engine_world.kernel()
    for number, (mode, arrives) in enumerate([("ro", False), ("rw", True), ("review", False), ("rw", True)]):
        engine_world.configure(keep=False, workspace=mode)
        kernel.restart()
        kernel.run(f"open('file{number}', 'w').close()")
        assert (engine_world.workspace / f"file{number}").exists() == arrives, mode


@pytest.mark.engines("bubblewrap")
def test_a_restart_applies_a_changed_unprotect(engine_world):
    (engine_world.workspace / ".envrc").touch()
    kernel = engine_world.kernel()
    for unprotect, error in (([".envrc"], None), ([], "OSError")):
        engine_world.configure(unprotect=unprotect)
        kernel.restart()
        assert kernel.error("open('.envrc', 'w')") == error
