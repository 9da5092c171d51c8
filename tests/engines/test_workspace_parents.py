"""A write to a parent folder of the workspace is refused, with a hint. It must not succeed and then vanish."""

import os

import pytest

from tests.support.pool import WAS_WARM, until_warm

HOME_DATA = "~/data"
WRITES = {
    "open(os.path.expanduser('~/proj/r.csv'), 'w')": "r.csv",
    "open('../r.csv', 'w')": "r.csv",
    "os.makedirs('../results/today')": "results",
    "sqlite3.connect('../app.db')": "app.db",
    "place = pathlib.Path.home() / 'proj/app.db'\nsqlite3.connect(place)": "app.db",
}


def check_writes(world, kernel):
    kernel.ok("import os, pathlib, sqlite3")
    for code, name in WRITES.items():
        result = kernel.run(code)
        assert result.reply["status"] == "error", code
        assert f"{world.home}/proj/{name} is outside the sandbox" in result.stdout, code
    assert "--rw" in kernel.ok("!echo x > ../r.csv").stdout
    assert kernel.ok("1").stdout == ""
    assert kernel.error("open('../../../r.csv', 'w')") in ("OSError", "PermissionError")
    assert kernel.value("os.listdir('..'), os.listdir(os.path.expanduser('~/proj'))") == (["notebooks"],) * 2
    kernel.ok("open(os.path.expanduser('~/proj/notebooks/r.csv'), 'w').close(); open('/tmp/scratch', 'w').close()")
    assert os.listdir(world.home / "proj/notebooks") == ["r.csv"]


def test_writes_beside_the_workspace_are_refused(engine_world):
    (folder := engine_world.home / "proj/notebooks").mkdir(parents=True)
    check_writes(engine_world, engine_world.kernel(cwd=folder))


@pytest.mark.slow
def test_so_they_are_in_a_warm_box(world):
    (folder := world.home / "proj/notebooks").mkdir(parents=True)
    world.kernel()
    until_warm()
    kernel = world.kernel(cwd=folder)
    assert kernel.value(WAS_WARM)
    check_writes(world, kernel)


def test_only_the_scratch_folders_take_a_file_that_will_not_last(engine_world, engine):
    (engine_world.home / "data").mkdir()
    targets = [] if engine == "kubernetes" else ["/srv/sets/one", "/run/media/alice/stick", "/var/tmp/sets/one"]
    engine_world.configure(f"mounts = [{', '.join(f'{{source = {HOME_DATA!r}, target = {t!r}}}' for t in targets)}]")
    folders = ["/", "/run", "/var", "/var/tmp", "/dev", "/tmp", "/dev/shm", *map(os.path.dirname, targets)]
    script = f"for folder in {' '.join(folders)}; do touch $folder/r.csv 2>/dev/null && echo $folder; done; true"
    assert engine_world.guest(script).split() == ["/tmp", "/dev/shm"]


@pytest.mark.slow
def test_a_kept_home_does_not_silently_stand_in_for_a_folder_that_is_shared_later(world):
    kernel = world.kernel()
    kernel.ok("!mkdir ~/empty ~/used; echo old > ~/used/r.csv")
    kernel.close()
    for name in ("empty", "used"):
        (world.home / name).mkdir()
        (world.home / name / "r.csv").write_text("shared\n")
        world.cli("mount", world.home / name)
    kernel = world.kernel()
    said = kernel.ok("1").stdout
    assert ("~/used is the sandbox's own" in said, "~/empty" in said) == (True, False)
    assert kernel.ok("!cat ~/empty/r.csv ~/used/r.csv; mv ~/used ~/before").stdout.split() == ["shared", "old"]
    kernel.close()
    assert world.kernel().ok("!cat ~/used/r.csv").stdout.split() == ["shared"]
