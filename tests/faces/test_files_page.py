"""The blocks of docs/how-to/files.md, as a reader would copy them."""

import os

import pytest

from tests.support.snippets import snippet

pytestmark = pytest.mark.slow


def test_review(world):
    world.configure(workspace="review")
    (world.workspace / "notes").write_text("mine")
    world.guest("mkdir src; echo code | tee a.py src/b.py notes later")
    assert "+code" in world.run("bash", "-ec", snippet("how-to/files.md", "review")).stdout
    assert sorted(os.listdir(world.workspace)) == ["a.py", "notes", "src"]
    assert [(world.workspace / name).read_text() for name in ("src/b.py", "notes")] == ["code\n", "mine"]
    assert [change["path"] for change in world.json("diff")["changes"]] == ["later"]


def test_mounts(world):
    (data := world.home / "data").mkdir()
    (data / "f").write_text("seen\n")
    world.settings.write_text(snippet("how-to/files.md", "mounts"))
    assert str(data) in world.run("bash", "-ec", snippet("how-to/files.md", "mount")).stdout
    look = f"for place in /data {data}; do cat $place/f; touch $place/new || echo refused; done"
    assert world.guest(look).split() == ["seen", "refused"] * 2


def test_sandbox_only(world):
    world.settings.write_text(snippet("reference/protected-files.md", "sandbox-only"))
    server = world.server()
    plain, ours = (server.request("POST", "api/kernels", {"name": name}) for name in ("python3", "sandboxed-python"))
    assert (plain.ok, "sandbox_only" in plain.json()["message"], ours.ok) == (False, True, True)
