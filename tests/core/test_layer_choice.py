"""Which layer a notebook gets, and when what it leaves there is kept for its folder."""

import hashlib
import shutil
import sqlite3
import sys

import pytest

from tests.support.fake_gateway import failure


def leave(notebook, name):
    for folder in (notebook.box.path("/sandbox/env/packages"), notebook.box.path("~")):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.left").write_text("kept")


def left(notebook):
    """Return the names that `leave` was given, which must be in both places."""
    packages, home = (
        sorted(path.stem for path in notebook.box.path(folder).glob("*.left"))
        for folder in ("/sandbox/env/packages", "~")
    )
    assert packages == home
    return home


async def leave_and_end(rig, name, folder=None):
    leave(notebook := await rig.kernel(folder), name)
    await notebook.shut_down()


@pytest.mark.parametrize(
    "profile", [*({"workspace": mode} for mode in ("ro", "review", "copy", "none")), {"keep": False}], ids=str
)
async def test_other_modes_neither_keep_anything_nor_see_what_is_kept(rig, profile):
    await leave_and_end(rig, "kept")
    rig.world.configure(**profile)
    other = await rig.kernel()
    assert (left(other), (await other.status()).kept) == ([], False)
    leave(other, "passing")
    await other.shut_down()
    rig.world.configure()
    assert left(await rig.kernel()) == ["kept"]


async def test_a_restore_backs_up_the_files_that_it_takes_out_of_the_home_folder(rig):
    notebook = await rig.kernel()
    for name in ("same", "edited"):
        notebook.box.path(f"~/{name}").write_text("same")
    await notebook.box.call("snapshot-save", name="s")
    for name in ("later", "edited", ".hidden"):
        notebook.box.path(f"~/{name}").write_text("later")
    said = (await notebook.run('call snapshot-restore {"name":"s"}')).text + await notebook.said()
    backup = rig.world.state / "replaced" / said.partition("/replaced/")[2].partition(".")[0]
    assert {file.name: file.read_text() for file in backup.glob("home/*")} == {"later": "later", "edited": "later"}
    assert "~/later" in said


async def test_a_restart_into_review_has_the_packages_but_no_longer_changes_what_is_kept(rig):
    leave(notebook := await rig.kernel(), "kept")
    rig.world.configure(workspace="review")
    await notebook.restart()
    assert "ends with it" in await notebook.said()
    leave(notebook, "suspect")
    assert left(notebook) == ["kept", "suspect"]
    await notebook.shut_down()
    rig.world.configure()
    assert left(await rig.kernel()) == ["kept"]


async def test_prune_removes_the_layer_of_a_deleted_folder_and_not_of_a_moved_one(rig):
    home, archived = rig.world.home, rig.world.workspace / "archived"
    for name in ("deleted", "moved"):
        await leave_and_end(rig, name, home / name)
    shutil.rmtree(home / "deleted")
    (home / "moved").rename(archived)
    assert len((await rig.ask("prune")).volumes) == 1
    assert [volume.kept_for for volume in (await rig.ask("volume-list")).volumes] == [str(archived)]
    assert left(await rig.kernel(archived)) == ["moved"]


async def test_a_layer_under_its_name_in_format_1_is_found(rig):
    await leave_and_end(rig, "old")
    site_folders = [path for path in sys.path if path.endswith("site-packages")]
    parts = str(rig.world.workspace), "default", "host", ",".join(site_folders), None
    name = f"kept-{hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]}"
    with sqlite3.connect(rig.world.state / "catalog.sqlite") as catalog:
        assert catalog.execute("UPDATE volumes SET name = ?", (name,)).rowcount == 1
    assert left(await rig.kernel()) == ["old"]


async def test_a_snapshot_is_restored_into_a_volume_only_if_it_fits(rig):
    await rig.create("source")
    rig.box_of("source").path("~/weights").write_bytes(bytes(2 << 20))
    await rig.call("snapshot-save", "source", name="heavy")
    for name, capacity in (("small", "1MiB"), ("large", "8MiB")):
        await rig.call("volume-create", name=name, capacity=capacity)
        await rig.create(name, overrides={"volumes": {"/sandbox": name}})
        await rig.run(name, "touch before")
    error = await failure(rig.call("snapshot-restore", "small", name="heavy"))
    assert (error.message, error.hint) == (
        "The snapshot has 2MiB, and the volume's capacity is 1MiB.",
        "Use a volume with a larger `capacity`.",
    )
    assert await rig.run("small", "ls") == ["before"]
    await rig.call("snapshot-restore", "large", name="heavy")
    assert rig.box_of("large").path("~/weights").stat().st_size == 2 << 20
