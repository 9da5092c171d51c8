"""What a user is told about settings that are broken, misplaced or not yet in force."""

import os

import pytest

from tests.support.fake_gateway import failure


async def notes(rig, folder):
    status = await rig.ask("create", workspace=folder)
    await rig.ask("destroy", status.id)
    return " ".join(status.notes)


async def test_a_bad_file_restarts_on_the_last_good_settings_and_says_so(rig):
    async def word_and_mark():
        return (await notebook.process()).request["env"]["WORD"], notebook.box.path("~/.mark").exists()

    rig.world.configure('env.WORD = "first"', keep=False)
    notebook = await rig.kernel()
    notebook.box.path("~/.mark").touch()
    rig.world.configure('env.WORD = "first"', keep=False, deny_net=["example.org"])
    await notebook.said()
    rig.world.configure('env.WORD = "second"', keep=False, memory="2 gigs")
    for _ in range(2):
        await notebook.restart()
        said = await notebook.said()
        assert "last settings that worked" in said and said.count("2 gigs") == 1
        assert await word_and_mark() == ("first", True)
    status = await notebook.status()
    assert ("2 gigs" in status.settings_error, status.deny_net) == (True, ["example.org"])
    rig.world.configure('env.WORD = "second"', keep=False, memory="2GiB")
    await notebook.restart()
    assert (await notebook.said(), await word_and_mark()) == ("", ("second", True))
    assert (await notebook.status()).settings_error is None


async def test_a_settings_file_beside_the_notebook_is_told_of_once_and_not_read(rig):
    world = rig.world
    assert await (await rig.kernel()).said() == ""
    (world.workspace / "sandbox.toml").write_text('[profiles.default]\nworkspace = "ro"\n')
    notebook = await rig.kernel()
    assert f"{world.workspace}/sandbox.toml is not read. Settings belong in {world.settings}," in await notebook.said()
    assert notebook.box.mount_of(world.workspace).writable
    assert await notebook.said() == ""


async def test_misplaced_and_misnamed_files_are_told_of_and_backups_are_not(rig):
    world = rig.world
    (below := world.workspace / "notebooks").mkdir()
    for name in ("sandbox.toml.txt", "sandbox.toml.bak", "sandbox-strict.toml"):
        (world.settings.parent / name).write_text("")
    assert "not read" not in await notes(rig, below)
    world.settings.unlink()
    for path in (world.home / "sandbox.toml", world.workspace / "sandbox.toml"):
        path.write_text("")
    said = await notes(rig, below)
    assert said.count("is not read") == 3
    assert f"{world.settings}.txt is not read. Settings are TOML, in a file named {world.settings}." in said


async def test_a_stricter_key_that_waits_for_a_restart_is_told_of(rig):
    async def notices():
        return (await rig.call("exec", "one", command=["echo"])).notices

    notebook = await rig.kernel()
    await rig.ask("create", name="one")
    rig.world.configure(checkpoints=1, processes=2048)
    assert await notebook.said() == ""
    rig.world.configure(workspace="ro", memory="1GiB")
    told = "The settings have changed `workspace`, `memory`, but this sandbox still runs as before."
    assert told in await notebook.said() and await notebook.said() == ""
    assert told in (await notices())[0] and await notices() == []
    assert told in " ".join((await rig.call("status", "one")).notes)
    await notebook.restart()
    assert "still runs" not in await notebook.said()
    assert not notebook.box.mount_of(rig.world.workspace).writable


async def test_a_folders_grant_is_told_of_when_allow_net_is_empty(rig):
    await rig.create()
    await rig.call("net-allow", "one", rules=["a.test"], scope="folder")
    await rig.call("destroy", "one")
    assert "granted" not in await notes(rig, rig.world.workspace)
    rig.world.configure(allow_net=[], deny_net=["github"])
    said = await notes(rig, rig.world.workspace)
    assert "this folder has been granted a.test" in said and "The preset is @github" in said


async def test_a_rule_beyond_the_ceiling_is_refused_at_creation(rig):
    rig.world.configure('[ceiling]\nallow_net = ["a.test", "*.b.test"]')
    error = await failure(rig.create(allow_net=["a.test", "other.test"]))
    assert "other.test cannot be allowed: it is outside the ceiling's allow_net, [a.test, *.b" in error.message
    assert (await rig.call("list")).sandboxes == []
    assert "@github cannot be allowed" in (await failure(rig.create(allow_net=["@github"]))).message
    await rig.create(allow_net=["a.test:443", "x.b.test", "*"])
    assert (await rig.call("net-status", "one")).allowed == ["a.test:443", "x.b.test", "*"]


@pytest.mark.parametrize(
    ("source", "profile", "says"),
    [
        ('from_env = "UNSET"', {}, "UNSET, which is not set"),
        ('from_env = "SOURCE"', {"pass_env": ["SOURCE"]}, "where the code can read it"),
        ('from_file = "~/project/key"', {}, "sandboxed code can reach"),
        ('from_file = "~/two-lines"', {}, "line break"),
    ],
)
async def test_a_secret_that_cannot_be_kept_or_fetched_stops_the_start(rig, source, profile, says):
    canary = os.environ["SOURCE"] = "canary-5b1f0c9e7a"
    (rig.world.workspace / "key").write_text(canary)
    (rig.world.home / "two-lines").write_text(f"{canary}\nX-Other: 1")
    rig.world.configure(f'[profiles.default.secrets.KEY]\nhosts = ["api.test"]\n{source}', **profile)
    said = str(await failure(rig.kernel()))
    assert (says in said, canary in said) == (True, False)
    assert (rig.engine.running, rig.world.layers(), list(rig.gateway.folder.iterdir())) == ([], [], [])
