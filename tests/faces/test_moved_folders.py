"""Folders that are renamed, moved or replaced on the host."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from sandbox_kernel import Sandbox
from tests.support.waiting import eventually


def furnish(world, folder):
    """Give a folder a kept file, a snapshot, a share and a grant, all marked with its name."""
    data = folder.parent / f"data-{folder.name}"
    data.mkdir(parents=True)
    folder.mkdir()
    (data / "table").write_text(folder.name)
    world.cli("mount", data, "--for", folder)
    kernel = world.kernel(cwd=folder)
    kernel.ok(f"!echo {folder.name} > ~/.mark")
    box = Sandbox.connect(kernel.manager.kernel_id)
    box.snapshot_save("s", variables=False)
    box.net_allow(f"{folder.name}.example.org", scope="folder")
    return kernel


def assert_furnished(kernel, name):
    assert kernel.ok(f"!cat ~/.mark ../data-{name}/table").stdout.split()[-2:] == [name, name]
    box = Sandbox.connect(kernel.manager.kernel_id)
    status = box.status()
    assert [rule for rule in status.allow_net if rule != "@pip"] == [f"{name}.example.org"]
    [snapshot] = [each for each in box.snapshot_list() if each.folder == status.workspace]
    box.exec("rm ~/.mark")
    box.snapshot_restore(snapshot.name)
    assert box.exec("cat ~/.mark").stdout == f"{name}\n"


@pytest.mark.parametrize(("old", "new", "folder"), [("p/a", "p/b", "p/b"), ("p", "q", "q/a")])
def test_a_folder_renamed_under_a_kernel_keeps_its_packages_snapshots_shares_and_grants(world, old, new, folder):
    kernel = furnish(world, world.home / "p/a")
    kernel.ok("unsaveable = (n for n in range(3))")
    (world.home / old).rename(world.home / new)
    said = kernel.ok("open('out', 'w').close(); print(next(unsaveable))").stdout
    assert f"is now {world.home / folder}" in said and said.endswith("0\n")
    assert (world.home / folder / "out").exists()
    assert world.sandboxes()[0]["workspace"] == str(world.home / folder)
    kernel.restart()
    assert kernel.value("os.getcwd()") == str(world.home / folder)
    assert_furnished(kernel, "a")
    assert not (world.home / old).exists()


def test_pending_changes_follow_a_folder_that_is_renamed_under_a_kernel(world):
    world.configure(workspace="review")
    kernel = world.kernel()
    kernel.ok("!echo result > r.csv")
    renamed = world.workspace.rename(world.home / "renamed")
    kernel.ok("!echo more >> r.csv")
    kernel.restart()
    assert kernel.value("open('r.csv').read()") == "result\nmore\n"
    world.cli("apply", cwd=renamed)
    assert (renamed / "r.csv").read_text().startswith("result\n")


def test_a_protected_file_stays_protected_in_a_renamed_folder(world):
    (world.workspace / ".envrc").write_text("mine")
    kernel = world.kernel()
    renamed = world.workspace.rename(world.home / "renamed")
    eventually(lambda: Sandbox.connect(kernel.manager.kernel_id).status().workspace == str(renamed))
    (renamed / "draft").write_text("mine, edited")
    (renamed / "draft").rename(renamed / ".envrc")
    assert (kernel.error("open('.envrc', 'w')"), kernel.error("open('other', 'w')")) == ("OSError", None)
    assert (renamed / ".envrc").read_text() == "mine, edited"


@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
@pytest.mark.parametrize("how", ["moved aside", "moved aside a while ago", "deleted"])
def test_a_replaced_folder_is_the_one_that_the_next_cell_sees(engine_world, how):
    world, folder = engine_world, engine_world.workspace
    (folder / "file").write_text("old")
    kernel = world.kernel()
    kernel.ok("answer = 42\n!touch ~/.mark")
    if how == "deleted":
        shutil.rmtree(folder)
    else:
        folder.rename(world.home / "project.old")
    if how.endswith("ago"):
        assert "is now" in kernel.ok("pass").stdout
    folder.mkdir()
    (folder / "file").write_text("new")
    said = kernel.ok(f"print(answer, open('{folder}/file').read()); open('{folder}/out', 'w').close()").stdout
    assert "was replaced on the host" in said and said.endswith("42 new\n")
    assert sorted(os.listdir(folder)) == ["file", "out"]
    kernel.manager.shutdown_kernel()
    assert world.kernel().value("os.path.exists(os.path.expanduser('~/.mark'))")


def test_a_command_sees_a_replaced_folder(world):
    with Sandbox.create(workspace=world.workspace) as box:
        box.run_code("answer = 42")
        world.workspace.rename(world.home / "old")
        world.workspace.mkdir()
        box.exec("touch out")
        assert (os.listdir(world.workspace), box.run_code("answer").text) == (["out"], "42")


def test_a_mounted_file_that_is_saved_as_editors_do_has_its_new_content(world):
    file = world.home / "config.yaml"
    file.write_text("0")
    world.cli("mount", file)
    kernel = world.kernel()
    kernel.ok("numbers = (n for n in range(1, 9))")
    for version in "123":
        (world.home / "draft").write_text(version)
        (world.home / "draft").rename(file)
        assert kernel.ok(f"print(open('{file}').read(), next(numbers))").stdout == f"{version} {version}\n"
    assert kernel.error(f"open('{file}', 'w')") == "OSError"


def test_jupyters_renames_and_moves_are_followed(world):
    for name in ("a", "other"):
        (world.workspace / name).mkdir()
        (world.workspace / name / "beside").write_text(name)
    server = world.server()
    notebook = server.start_kernel("a/notebook.ipynb")
    [session] = server.request("GET", "api/sessions").json()
    notebook.run("!touch ~/.mark")
    look = "!cat beside; echo; pwd; ls -A ~ | grep -c mark"

    assert server.request("PATCH", "api/contents/a", {"path": "b"}).ok
    assert server.request("PATCH", f"api/sessions/{session['id']}", {"path": "b/notebook.ipynb"}).ok
    (world.workspace / "a").mkdir()
    assert notebook.run(look).split()[-3:] == ["a", str(world.workspace / "b"), "1"]

    assert server.request("PATCH", f"api/sessions/{session['id']}", {"path": "other/notebook.ipynb"}).ok
    assert "Restart the kernel to work beside the notebook" in notebook.run("pass")
    assert server.request("POST", f"{notebook.path}/restart").ok
    said = notebook.run(look)
    assert said.split()[-3:] == ["other", str(world.workspace / "other"), "0"] and "stay with" in said
    assert server.start_kernel("b/second.ipynb").run(look).split()[-1] == "1"


def test_a_notebooks_move_is_answered_only_once_its_sandbox_knows(world):
    (world.workspace / "a").mkdir()
    server = world.server()
    notebook = server.start_kernel("a/notebook.ipynb")
    [session] = server.request("GET", "api/sessions").json()
    [gateway] = world.gateways()
    with ThreadPoolExecutor() as threads:
        gateway.suspend()
        try:
            assert server.request("PATCH", "api/contents/a", {"path": "b"}).ok
            move = threads.submit(
                server.request, "PATCH", f"api/sessions/{session['id']}", {"path": "b/notebook.ipynb"}
            )
            assert not wait([move], timeout=0.5).done
        finally:
            gateway.resume()
        assert move.result().ok
    (world.workspace / "a").mkdir()
    assert notebook.run("!pwd").split()[-1] == str(world.workspace / "b")
