"""Saving, restoring and cloning named sandboxes, on every engine."""

import pytest

from sandbox_kernel import Sandbox
from tests.support.sandboxes import refusal, sh

pytestmark = pytest.mark.engines("bubblewrap", "docker", "kubernetes")

FILL = r"""
cd ~; mkdir -p a/b gone/inner empty; echo one > a/b/file; echo x > gone/inner/x; echo y > swapped
ln -s /etc/passwd link
printf '#!/bin/sh\necho ran' > tool; chmod 750 tool; touch -d 2001-01-01 tool; echo odd > "$(printf 'odd\377 \n')"
mkfifo pipe; truncate -s 30M sparse
echo 'VALUE = 1' > $(python -c 'import site; print(site.getsitepackages()[0])')/added.py
"""
CHANGE = (
    "cd ~; rm -r gone tool swapped a; mkdir swapped a; echo new > swapped/new; echo two > a/other; echo 2 > empty/2"
)
LOOK = r"cd ~; find . -type f -printf '%p %m %s %Ts\n' -o -type l -printf '%p %l\n' -o -type d -print | sort"


@pytest.fixture(scope="module")
def first(shared_world):
    """What the snapshot `first` holds."""
    with Sandbox.create() as box:
        sh(box, FILL)
        box.snapshot_save("first")
        return sh(box, LOOK)


def test_many_boot_from_one_and_none_changes_it(first):
    with Sandbox.create(snapshot="first") as one, Sandbox.create(snapshot="first") as two:
        assert sh(one, LOOK) == first
        assert (
            sh(one, "python -c 'import added; print(added.VALUE)'; ~/tool; readlink ~/link") == "1\nran\n/etc/passwd\n"
        )
        sh(one, "echo more >> ~/a/b/file; chmod 600 ~/tool")
        assert sh(two, f"{LOOK}; cat a/b/file") == f"{first}one\n"
        assert (one.status().snapshot, refusal(Sandbox.snapshot_delete, "first").reason) == ("first", "in_use")
        one.reset()
        assert sh(one, f"{LOOK}; cat a/b/file") == f"{first}one\n"


def test_deletions_are_saved_and_the_workspace_is_left_alone(first):
    with Sandbox.create(snapshot="first") as box:
        changed = sh(box, f"echo before > work; {CHANGE}; {LOOK}")
        saved = box.snapshot_save("second")
        assert (saved.size > 30 << 20, saved.added < 1 << 20) == (True, True)
        sh(box, "echo after > work")
        for name, expected in (("first", first), ("second", changed)):
            box.bg("sleep 600")
            assert box.snapshot_restore(name).pending is False
            assert sh(box, f"cat work; {LOOK}") == f"after\n{expected}"
            assert {job.state for job in box.ps()} == {"lost"}
        assert refusal(box.snapshot_save, "second").reason == "name_taken"
    Sandbox.snapshot_delete("second")
    assert refusal(Sandbox.create, snapshot="second").reason == "no_snapshot"


def test_a_clone_has_the_files_variables_and_lock_and_then_diverges(first, engine):
    with Sandbox.create(snapshot="first", allow_net=["a.test"], memory="900M") as box:
        box.run_code("import socket; rows = [1]; alias = rows; line = socket.socket()")
        box.env_set({"KEPT": "yes"})
        link = "cp" if engine == "kubernetes" else "ln -s"  # a sync brings back no link
        sh(box, f"echo own > ~/own; echo work > work; {link} work link")
        box.net_lock()
        with box.clone(variables=True) as twin:
            status = twin.status()
            assert (status.locked, status.limits["memory"].value) == (True, 900 << 20)
            assert any("line was not copied" in note for note in status.notes)
            assert twin.run_code("alias.append(2); rows").text == "[1, 2]"
            assert sh(twin, "cat ~/own link ~/a/b/file; echo $KEPT; rm work ~/own") == "own\nwork\none\nyes\n"
            assert (box.run_code("rows").text, sh(box, "cat ~/own work")) == ("[1]", "own\nwork\n")


def test_a_notebook_goes_on_through_a_restore_and_a_reset(shared_world, engine):
    kernel = shared_world.kernel()
    kernel.ok("!echo saved > ~/mark\ndef twice(): return 2 * base\nbase = 1")
    kernel.ok("%sandbox snapshot save mine --variables")
    kernel.ok("!echo later > ~/mark\nlater = 1")
    cells = [
        "%sandbox snapshot restore mine\nprint('finished', later)",
        "base = 4; print(twice(), 'later' in dir(), open('/sandbox/home/mark').read())",
        "%sandbox reset",
        "import os; print('base' in dir(), os.path.exists('/sandbox/home/mark'))",
    ]
    replies, printed = kernel.run_all(cells)
    assert [(reply["status"], reply["execution_count"]) for reply in replies] == [("ok", n) for n in range(4, 8)]
    lines = printed[0].splitlines()
    if engine != "kubernetes":  # a home folder in a pod is not backed up
        assert lines.pop().startswith("[sandbox] The restore removed or replaced ~/mark."), printed[0]
    assert [lines[-1], printed[1], printed[3]] == ["finished 1", "8 False saved\n\n", "False False\n"]
    assert kernel.manager.is_alive()
    layers = [*shared_world.layers("*/*/files"), *shared_world.state.glob("volumes/*")]
    assert len([layer for layer in layers if "volumes" not in layer.parts or any(layer.iterdir())]) == 1
    kernel.close()


@pytest.mark.not_on("kubernetes", "it has no volumes")
def test_a_volume_has_one_writer_or_many_readers_and_outlasts_them(shared_world):
    Sandbox.volume_create("models")
    with Sandbox.create("writer", volumes={"/models": "models"}) as writer:
        sh(writer, "echo weights > /models/file")
        for wanted in ("models", "models:ro"):
            assert "writer is writing" in refusal(Sandbox.create, volumes={"/models": wanted}).message
        assert refusal(Sandbox.volume_delete, "models").reason == "in_use"
        writer.reset()
        assert sh(writer, "cat /models/file") == "weights\n"
    with Sandbox.create(volumes={"/a": "models:ro"}) as one, Sandbox.create(volumes={"/b": "models:ro"}) as two:
        assert "Read-only" in one.exec("rm /a/file").stderr
        assert sh(two, "cat /b/file") == "weights\n"
        assert refusal(Sandbox.create, volumes={"/models": "models"}).reason == "in_use"
        assert [(v.readers, v.writers) for v in Sandbox.volume_list()] == [(sorted([one.name, two.name]), [])]
    Sandbox.volume_delete("models")
    assert (Sandbox.volume_list(), list(shared_world.state.glob("volumes/*"))) == ([], [])


@pytest.mark.not_on("kubernetes", "it has no volumes")
def test_prepare_in_a_volume_snapshot_it_and_boot_many(first):
    Sandbox.volume_create("prepared", snapshot="first")
    with Sandbox.create(volumes={"/sandbox": "prepared"}) as box:
        assert sh(box, LOOK) == first
        changed = sh(box, f"{CHANGE}; {LOOK}")
    with Sandbox.create(volumes={"/sandbox": "prepared"}) as box:
        box.snapshot_save("prepared")
        box.snapshot_restore("prepared")
        sh(box, "touch ~/after")
    with Sandbox.create(snapshot="prepared") as booted, Sandbox.create(volumes={"/sandbox": "prepared"}) as box:
        assert (sh(booted, LOOK), sh(box, "ls ~/after")) == (changed, "/sandbox/home/after\n")
