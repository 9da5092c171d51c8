"""Which folder a sandbox gets, and what becomes of it."""

import os

from tests.support.fake_gateway import failure


async def test_unsafe_folders_are_never_shared(rig):
    home, root = rig.world.home, rig.world.root
    (root / "alias").symlink_to(home)
    for name in ("served/runtime", "tools/bin", "imported", "project2"):
        (home / name).mkdir(parents=True)
    os.environ.update(JUPYTER_RUNTIME_DIR=f"{home}/served/runtime", PYTHONPATH=f"{home}/imported")
    os.environ["PATH"] += f":{home}/tools/bin"
    expected = {
        "/": home / "sandbox-workspace",
        "/etc": home / "sandbox-workspace",
        root: root / "sandbox-workspace",
        root / "alias": home / "sandbox-workspace",
        home / ".jupyter": home / "sandbox-workspace",
        home / ".ssh": home / "sandbox-workspace",
        home / "served": home / "served/sandbox-workspace",
        home / "tools/bin": home / "sandbox-workspace",
        home / "imported": home / "imported/sandbox-workspace",
        home / "project2": home / "project2",
        home / "served2": home / "served2",
    }
    given = {
        folder: (await rig.ask("create", name=f"box{number}", workspace=folder)).workspace
        for number, folder in enumerate(expected)
    }
    assert given == {folder: str(path) for folder, path in expected.items()}


async def test_a_repository_that_is_the_home_folder_is_not_the_project(rig):
    (rig.world.home / ".git").mkdir()
    rig.world.configure(workspace_root="project")
    status = await rig.create()
    assert status.workspace == str(rig.world.workspace)
    assert "is your home folder" in status.notes[0]


async def test_a_missing_source_is_an_error_in_the_settings_and_a_notice_if_remembered(rig):
    (rig.world.home / "disk").mkdir()
    await rig.ask("mount", folder=rig.world.workspace, source="~/disk")
    (rig.world.home / "disk").rmdir()
    assert "disk cannot be mounted: it does not exist" in await (await rig.kernel()).said()
    rig.world.configure('mounts = ["~/disk"]')
    assert (await failure(rig.create(workspace=None))).reason == "bad_mount"


async def test_the_status_says_whether_the_workspaces_files_outlast_the_sandbox(rig):
    async def is_kept(mode, **fields):
        rig.world.configure(workspace=mode)
        status = await rig.ask("create", **fields)
        rig.box_of(status.id).path(f"/workspace/{mode}-mark").touch()
        await rig.ask("destroy", status.id)
        assert any(rig.world.root.rglob(f"{mode}-mark")) == status.workspace_kept
        return status.workspace_kept

    modes = ("copy", "none", "review", "rw")
    assert [await is_kept(mode, workspace=rig.world.home / mode) for mode in modes] == [False, False, True, True]
    assert [await is_kept("copy"), await is_kept("copy", name="named")] == [False, True]


async def test_what_is_said_to_be_kept_is(rig):
    world = rig.world
    world.configure("[profiles.copied]\nworkspace = 'copy'")

    async def last_words(wipe=False, **fields):
        sandbox = (await rig.ask("create", **fields)).id
        rig.box_of(sandbox).path("/workspace/out").write_text("x")
        await rig.ask("destroy", sandbox, wipe=wipe)
        return (await failure(rig.ask("status", sandbox))).message

    kept = world.state / "workspaces/named"
    assert f"Its workspace is kept, in {kept}." in await last_words(name="named")
    assert (kept / "out").exists()
    assert "Its workspace was deleted" in await last_words(name="named", wipe=True)
    assert not kept.exists()
    said = await last_words(workspace=world.workspace, profile="copied")
    assert f"Its private copy of {world.workspace} was deleted" in said
    assert not (world.workspace / "out").exists()
