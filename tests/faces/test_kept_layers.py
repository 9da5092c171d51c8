"""A notebook's packages and home folder, which are kept for its folder by default."""

import shutil

import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.store.snapshots import kept
from tests.support.jupyter import Socket
from tests.support.pool import WAS_WARM, pool, until_warm
from tests.support.waiting import eventually

SITE = "import os, pathlib, site; home = pathlib.Path.home(); packages = pathlib.Path(site.getsitepackages()[0])\n"


def leave(kernel, name):
    kernel.ok(f"{SITE}(packages / '{name}.py').write_text('x = 1'); (home / '.{name}').write_text('kept')")


def left(kernel):
    """The names that `leave` was given, which must be in both places."""
    modules = kernel.value("sorted(p.stem for p in packages.glob('*.py'))", SITE)
    assert modules == kernel.value("sorted(p.name[1:] for p in home.glob('.*') if p.is_file())", SITE)
    return modules


def shut_down(kernel):
    kernel.manager.shutdown_kernel()


ON_THREE = pytest.mark.engines("bubblewrap", "docker", "kubernetes")


@ON_THREE
def test_they_outlast_a_shutdown_until_a_reset_and_stay_with_their_folder(engine_world):
    world = engine_world
    first = world.kernel()
    leave(first, "one")
    assert world.sandboxes()[0]["kept"]
    shut_down(first)
    second, elsewhere = world.kernel(), world.kernel(cwd=world.home / "other")
    assert (left(second), second.value("__import__('one').x"), left(elsewhere)) == (["one"], 1, [])
    shut_down(elsewhere)
    second.ok("%sandbox reset")
    assert left(second) == []
    shut_down(second)
    eventually(lambda: not Sandbox.volume_list())
    assert not list(world.state.glob("volumes/*")), "a layer with nothing in it takes no space"
    assert left(world.kernel()) == []


@ON_THREE
def test_two_notebooks_at_once_both_keep_their_work(engine_world):
    world = engine_world
    one, two = world.kernel(), world.kernel()
    leave(one, "one"), leave(two, "two")
    assert [world.json("destroy", kernel.manager.kernel_id)["notes"] for kernel in (one, two)] == [[], []]
    assert left(world.kernel()) == ["one", "two"]


@ON_THREE
def test_a_kept_start_is_warm_unless_the_layer_changes_what_a_kernel_imports(engine_world, engine):
    world = engine_world

    def warm_kernel():
        until_warm()
        hits, kernel = pool().hits, world.kernel()
        assert pool().hits == hits + 1
        return kernel

    shut_down(world.kernel())
    for expected in ([], ["one"]):
        kernel = warm_kernel()
        assert (left(kernel), kernel.value(WAS_WARM)) == (expected, True)
        leave(kernel, "one")
        shut_down(kernel)
    kernel = warm_kernel()
    if engine == "bubblewrap":
        beside = warm_kernel()
        leave(kernel, "two")
        assert (left(beside), beside.value(WAS_WARM)) == (["one", "two"], True)
        shut_down(beside)
    kernel.ok(f"{SITE}(packages / 'hook.pth').write_text('import sys; sys.is_hooked = True')")
    shut_down(kernel)
    assert warm_kernel().value("sys.is_hooked")


def test_they_outlast_a_killed_gateway_and_the_next_cell_says_so(world):
    server = world.server()
    notebook = server.start_kernel()
    notebook.run("open(__import__('os').path.expanduser('~/.mark'), 'w').write('kept')")
    world.gateways()[0].kill()
    eventually(lambda: [box for box in world.sandboxes() if box["state"] == "running"])
    said = Socket(server, notebook.id).run("!cat ~/.mark")
    assert "sandbox gateway" in said and "home folder were kept" in said and said.endswith("kept")


@pytest.mark.engines("kubernetes")
def test_a_carried_layer_is_saved_between_cells_and_so_outlasts_a_killed_gateway(engine_world):
    world = engine_world
    leave(kernel := world.kernel(), "one")
    eventually(lambda: Sandbox.volume_list()[0].used > 0)
    world.gateways()[0].kill()
    kernel.manager.shutdown_kernel(now=True)
    assert left(world.kernel()) == ["one"]


def test_they_outlast_a_reboot(world):
    leave(kernel := world.kernel(), "one")
    for process in world.gateways()[0].children(recursive=True) + world.gateways():
        process.kill()
    eventually(lambda: not world.gateways())
    kernel.manager.shutdown_kernel(now=True)
    shutil.rmtree(next(world.root.glob("sandbox-kernel-*")))
    again = world.kernel()
    assert left(again) == ["one"]
    eventually(lambda: len(Sandbox.volume_list()[0].writers) == 1)
    again.ok("%sandbox reset")
    shut_down(again)
    assert left(world.kernel()) == []


def test_code_in_review_neither_sees_nor_changes_what_is_kept(world):
    leave(writable := world.kernel(), "kept")
    shut_down(writable)
    world.configure(workspace="review")
    suspect = world.kernel()
    assert left(suspect) == []
    leave(suspect, "passing")
    shut_down(suspect)
    world.configure()
    assert left(world.kernel()) == ["kept"]


def test_a_script_and_a_grader_keep_nothing(world, monkeypatch):
    with Sandbox.create(workspace=world.workspace) as box:
        box.exec("touch ~/.mark")
    monkeypatch.setenv("NBGRADER_EXECUTION", "autograde")
    leave(graded := world.kernel(), "submission")
    shut_down(graded)
    assert Sandbox.volume_list() == []


@pytest.mark.parametrize(
    "damage", ["(packages / 'traitlets.py').write_text('raise ImportError')", "!rm -r ~/../env; touch ~/../env"]
)
def test_a_layer_that_keeps_the_kernel_from_starting_is_named_with_the_way_out(world, damage):
    kernel = world.kernel()
    kernel.ok(SITE + damage)
    shut_down(kernel)
    with pytest.raises(Exception, match=r"jupyter sandbox volume delete kept-") as failure:
        world.kernel()
    world.cli("volume", "delete", str(failure.value).partition("volume delete ")[2].partition("`")[0])
    assert left(world.kernel()) == []


def test_a_move_into_a_spare_that_is_cut_short_loses_nothing(tmp_path):
    volume, successor = tmp_path / "place", tmp_path / "place.next"
    for path, text in ((volume / "home/a", "kept"), (successor / "env/b", "kept"), (successor / "home/c", "spare's")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    kept.finish_move(volume)
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*/*")) == ["place/env/b", "place/home/a"]
