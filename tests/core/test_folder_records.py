"""What is recorded for a folder follows it when it is renamed or moved between two notebooks."""

import shutil

import pytest


async def furnish(rig, folder):
    """Give a folder a kept file, a snapshot, a share and a grant, all marked with its name."""
    data = folder.parent / f"data-{folder.name}"
    data.mkdir(parents=True)
    folder.mkdir()
    (data / "table").write_text(folder.name)
    await rig.ask("mount", source=data, folder=folder)
    notebook = await rig.kernel(folder)
    notebook.box.path("~/.mark").write_text(folder.name)
    await rig.ask("snapshot-save", notebook.id, name="s")
    await rig.ask("net-allow", notebook.id, rules=[f"{folder.name}.example.org"], scope="folder")
    await notebook.shut_down()


def marks(notebook, data):
    return [notebook.box.path(path).read_text() for path in ("~/.mark", data / "table")]


async def assert_furnished(rig, folder, name):
    notebook = await rig.kernel(folder)
    status = await notebook.status()
    assert status.cwd == status.workspace == str(folder)
    assert marks(notebook, folder.parent / f"data-{name}") == [name, name]
    assert [rule for rule in status.allow_net if rule != "@pip"] == [f"{name}.example.org"]
    [snapshot] = [each for each in (await rig.ask("snapshot-list")).snapshots if each.folder == status.workspace]
    notebook.box.path("~/.mark").unlink()
    await rig.ask("snapshot-restore", notebook.id, name=snapshot.name)
    assert notebook.box.path("~/.mark").read_text() == name


@pytest.mark.parametrize(("old", "new", "folder"), [("p/a", "p/b", "p/b"), ("p", "q", "q/a")])
async def test_a_renamed_folder_keeps_its_packages_snapshots_shares_and_grants(rig, old, new, folder):
    home = rig.world.home
    await furnish(rig, home / "p/a")
    (home / old).rename(home / new)
    await assert_furnished(rig, home / folder, "a")
    assert not (home / old).exists()


async def test_folders_that_swap_names_each_keep_their_own(rig):
    a, b, aside = (rig.world.home / name for name in ("p/a", "p/b", "aside"))
    for folder in (a, b):
        await furnish(rig, folder)
    a.rename(aside), b.rename(a), aside.rename(b)
    await assert_furnished(rig, a, "b")
    await assert_furnished(rig, b, "a")


async def test_a_folder_that_moves_to_another_disk_and_leaves_a_symlink_keeps_its_own(rig):
    home = rig.world.home
    await furnish(rig, home / "p/a")
    shutil.copytree(home / "p", home / "disk/p")
    shutil.rmtree(home / "p")
    (home / "p").symlink_to(home / "disk/p")
    assert marks(await rig.kernel(home / "p/a"), home / "disk/p/data-a") == ["a", "a"]


async def test_a_copy_and_a_new_folder_under_the_old_name_get_nothing(rig):
    old, copy, new = (rig.world.home / "p" / name for name in ("a", "copy", "b"))
    await furnish(rig, old)
    shutil.copytree(old, copy)
    old.rename(new)
    old.mkdir()
    for folder in (old, copy):
        notebook = await rig.kernel(folder)
        status = await notebook.status()
        assert (notebook.box.path("~/.mark").exists(), status.allow_net, status.mounts) == (False, ["@pip"], [])
    await assert_furnished(rig, new, "a")


async def test_pending_changes_follow_their_folder(rig):
    rig.world.configure(workspace="review")
    notebook = await rig.kernel()
    notebook.box.path("/workspace/r.csv").write_text("result")
    await notebook.shut_down()
    renamed = rig.world.workspace.rename(rig.world.home / "renamed")
    assert not (renamed / "r.csv").exists()
    await rig.ask("apply", folder=renamed)
    assert (renamed / "r.csv").read_text() == "result"


async def test_a_deleted_workspace_is_explained_once_and_stays_a_warning(rig):
    (folder := rig.world.home / "doomed").mkdir()
    notebook = await rig.kernel(folder)
    assert ((await notebook.run("echo on")).text, (await notebook.box.call("health"))["warnings"]) == ("on\n", [])
    folder.rmdir()
    assert f"{folder} is no longer on the host" in (await notebook.run("echo on")).text
    assert (await notebook.run("echo on")).text == "on\n"
    assert [warning["reason"] for warning in (await notebook.box.call("health"))["warnings"]] == ["missing_path"]
