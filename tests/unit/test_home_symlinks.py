"""The symlinks in a home folder that several boxes use, one after another or at once."""

import os
import subprocess
import sys

import pytest

BOX = """
import json, sys
from sandbox_kernel.guest.agent import layer
layer.HOME_LINKS = sys.argv[1]
layer.link_home(sys.argv[2], dict(word.split("=") for word in sys.argv[3:]))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "layer/home").mkdir(parents=True)
    return folder


def box(home, *links):
    """Each box has a new tree of links, at the same path as every other's."""
    tree = home.parent.parent / "tree"
    if tree.exists():
        tree.chmod(0o755)
        tree.rename(tree.with_name(os.urandom(4).hex()))
    command = [sys.executable, "-c", BOX, tree, home, *links]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    return process


def test_stale_links_go_once_no_other_box_uses_them(home):
    (home / "mine").symlink_to("/nowhere")
    with box(home, "old/notebooks=/a", "data=/data"), box(home, "new/notebooks=/b"):
        assert sorted(os.listdir(home)) == ["data", "mine", "new", "old"]
    with box(home, "new/notebooks=/b"):
        assert sorted(os.listdir(home)) == ["mine", "new"]
        assert os.path.realpath(home / "new/notebooks") == "/b"


def test_a_layer_of_the_last_release_loses_its_holder_folders_and_no_file(home):
    for name in ("empty", "used"):
        (home / name / "deep").mkdir(parents=True)
        (home / name / "deep/notebooks").symlink_to(f"/{name}")
    (home / "used/r.csv").write_text("saved")
    with box(home, "empty/deep/notebooks=/empty", "used/deep/notebooks=/used"):
        assert [(home / path).is_symlink() for path in ("empty", "used", "used/deep")] == [True, False, True]
        assert (home / "used/r.csv").read_text() == "saved"
        assert os.path.realpath(home / "used/deep/notebooks") == "/used"
