"""Review mode: what is pending, what may be applied, and what a mount may not hide."""

import contextlib
import os
import shutil

import pytest

from tests.support.fake_gateway import failure
from tests.support.sandboxes import files_in


@pytest.fixture
def folder(rig):
    rig.world.configure(workspace="review")
    for name in ("kept", "edited", "removed", "folder/inner"):
        (rig.world.workspace / name).parent.mkdir(exist_ok=True)
        (rig.world.workspace / name).write_text(name)
    return rig.world.workspace


@contextlib.asynccontextmanager
async def visit(rig, folder):
    """Have a sandbox in the folder for the block. Yield a function that finds what its guest sees under a name."""
    await rig.create("visitor", workspace=str(folder))
    yield lambda name: rig.box_of("visitor").path(folder / name)
    await rig.call("destroy", "visitor")


async def pending(rig, folder):
    return {change.path: change.kind for change in (await rig.ask("diff", folder=folder)).changes}


async def test_the_users_changes_reach_the_copy_without_undoing_the_guests(rig, folder):
    async with visit(rig, folder) as seen:
        seen("edited").write_text("guest")
        shutil.rmtree(seen("folder"))
    (folder / "kept").write_text("user")
    (folder / "removed").unlink()
    (folder / "empty").mkdir()
    async with visit(rig, folder) as seen:
        assert files_in(seen(".")) == {"edited": "guest", "empty": None, "kept": "user"}
    assert await pending(rig, folder) == {"edited": "modified", "folder/inner": "deleted"}


async def test_force_overwrites_only_the_real_files_that_the_diff_showed(rig, folder):
    before = files_in(folder)
    async with visit(rig, folder) as seen:
        for name in ("edited", "kept"):
            seen(name).write_text("guest")
        (folder / "edited").write_text("mine")
        token = (await rig.ask("diff", "visitor")).token
        (folder / "kept").write_text("mine too")
        error = await failure(rig.ask("apply", "visitor", force=True, as_shown=token))
        assert (error.reason, bool(error.hint)) == ("changed", True)
        assert files_in(folder) == before | {"edited": "mine", "kept": "mine too"}
        done = await rig.ask("apply", "visitor", force=True, as_shown=(await rig.ask("diff", "visitor")).token)
        assert files_in(folder) == before | {"edited": "guest", "kept": "guest"}
        assert files_in(rig.world.state / done.saved) == {"edited": "mine", "kept": "mine too"}


async def test_a_guest_cannot_ask_about_another_folder(rig, folder):
    (other := rig.world.home / "other").mkdir()
    async with visit(rig, other) as seen:
        seen("f").write_text("CANARY")
    box = (await rig.kernel()).box
    box.path(folder / "own").touch()
    assert [change["path"] for change in (await box.call("diff", folder=other))["changes"]] == ["own"]
    assert (await failure(box.call("diff", sandbox="visitor"))).reason == "forbidden"


async def test_a_folder_too_large_to_copy_is_refused_until_its_data_is_mounted(rig, folder):
    (folder / "folder/big").write_bytes(os.urandom(3 << 20))
    rig.world.configure(workspace="review", disk="2MiB")
    assert "the limit is 2MiB" in (await failure(rig.create())).message
    await rig.ask("mount", folder=folder, source=folder / "folder")
    async with visit(rig, folder) as seen:
        assert seen("folder/big").stat().st_size == 3 << 20


async def test_a_mount_cannot_hide_changes_and_leaves_nothing_behind(rig, folder):
    async with visit(rig, folder) as seen:
        seen("folder/inner").write_text("guest")
    assert "would hide changes" in (await failure(rig.ask("mount", folder=folder, source=folder / "folder"))).message
    rig.world.configure(f'mounts = [{{ source = "{folder}/folder" }}]', workspace="review")
    assert "would hide changes" in (await failure(rig.create())).message
    assert await pending(rig, folder) == {"folder/inner": "modified"}
    await rig.ask("apply", folder=folder)
    (folder / "late").write_text("late")
    await rig.ask("mount", folder=folder, source=folder / "late")
    async with visit(rig, folder) as seen:
        assert [seen(name).read_text() for name in ("folder/inner", "late")] == ["guest", "late"]
        seen("waiting").touch()
    await rig.ask("mount", folder=folder, source=folder / "late", remove=True)
    async with visit(rig, folder) as seen:
        assert seen("late").read_text() == "late"
    assert await pending(rig, folder) == {"waiting": "added"}


async def test_a_share_that_would_hide_a_running_notebooks_changes_is_refused(rig, folder):
    for name in ("out", "data"):
        (folder / name).mkdir()
    notebook = await rig.kernel()
    notebook.box.path(folder / "out/r.csv").write_text("result")
    assert "out/r.csv" in str(await failure(rig.ask("mount", folder=folder, source=folder / "out")))
    await rig.ask("mount", folder=folder, source=folder / "data")
    await notebook.restart()
    assert notebook.box.path(folder / "out/r.csv").read_text() == "result"
