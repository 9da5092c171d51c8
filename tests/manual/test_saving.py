"""The blocks of the pages on snapshots and volumes."""

import pytest

from sandbox_kernel import Sandbox
from tests.support.sandboxes import sh
from tests.support.snippets import snippet

pytestmark = pytest.mark.slow


def test_a_notebooks_snapshot(reader):
    reader.index.publish("torch")
    notebook = reader.notebook()
    notebook.ok("weights = [1, 2]; open('/tmp/scratch', 'w').close()")
    notebook.ok(snippet("how-to/snapshots.md", "magics"))
    found = notebook.value("weights, torch.VERSION, os.path.exists('/tmp/scratch')", "import os, torch")
    assert (found, notebook.box.status().snapshot) == (([1, 2], "1.0", False), "ml")


def test_starting_from_a_snapshot_and_cloning(reader):
    box = Sandbox.create("demo")
    sh(box, "echo kept > ~/note; echo own > file")
    reader.shell(snippet("how-to/snapshots.md", "commands"))
    assert sh(Sandbox.connect("trial"), "cat ~/note; ls") == "kept\n"
    box.run_code("answer = 42")
    reader.shell(snippet("how-to/snapshots.md", "clone"))
    twin = Sandbox.connect("twin")
    assert (twin.run_code("answer").text, sh(twin, "cat ~/note file")) == ("42", "kept\nown\n")


def test_undo(reader):
    reader.settings(snippet("how-to/snapshots.md", "checkpoints"))
    notebook = reader.notebook()
    for number in range(7):
        notebook.ok(f"number = {number}")
    assert len(notebook.box.status().checkpoints) == 5
    notebook.ok("%sandbox undo 3")
    assert notebook.value("number") == 3


def test_keeping_a_folders_packages(reader):
    reader.settings(snippet("how-to/volumes.md", "keep"))
    with Sandbox.create(workspace=reader.folder) as box:
        sh(box, "echo yesterday > ~/note")
    with Sandbox.create(workspace=reader.folder) as box:
        assert sh(box, "cat ~/note") == "yesterday\n"
    assert any(volume.name.startswith("kept-") for volume in Sandbox.volume_list())


def test_volumes(reader):
    reader.shell(snippet("how-to/volumes.md", "commands"))
    assert {volume.name: volume.capacity for volume in Sandbox.volume_list()}["models"] == 50 << 30
    reader.settings(snippet("how-to/volumes.md", "settings"))
    for box in (Sandbox.connect("serve"), Sandbox.create("another")):
        assert box.read("/models/weights") == "1 2 3\n"
        assert "Read-only" in box.exec("touch /models/more").stderr


def test_a_volume_as_the_layer(reader):
    reader.index.publish("polars")
    reader.shell(snippet("how-to/volumes.md", "layer"))
    (started,) = (status for status in Sandbox.list() if status.name != "prepare")
    Sandbox.connect("prepare").destroy()
    for box in (Sandbox.connect(started.id), Sandbox.create(volumes={"/sandbox": "base"})):
        with box:
            assert sh(box, "polars") == "polars ran\n"
