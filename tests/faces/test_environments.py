"""`kernelspec add --python` and `--conda`: finding the environment, and what is wrong with it."""

import os
import shutil
import site
import sys
import venv

import pytest

from sandbox_kernel import SandboxError
from sandbox_kernel.cli import environments
from tests.support.snippets import snippet, unused


def make(prefix, with_ipykernel=True, is_condas=False):
    """A real virtual environment, which has the tests' packages or none."""
    venv.create(prefix, symlinks=True)
    if with_ipykernel:
        next(prefix.glob("lib/*/site-packages")).joinpath("tests.pth").write_text(site.getsitepackages()[0])
    if is_condas:
        (prefix / "conda-meta").mkdir()
    return prefix


def refusal(python=None, conda=None):
    with pytest.raises(SandboxError) as caught:
        environments.find(python and str(python), conda)
    return str(caught.value)


def test_a_folder_its_python_or_a_link_all_name_the_same_one(world, monkeypatch):
    prefix = make(world.home / "My Été/.venv")
    (world.root / "shim").write_text(f'#!/bin/sh\nexec "{prefix}/bin/python3" "$@"\n')
    (world.root / "shim").chmod(0o755)
    (world.workspace / "json.py").write_text("raise SystemExit('the folder was imported from')")
    os.environ["PATH"] += f":{world.root}"
    monkeypatch.chdir(world.workspace)
    for given in (prefix, prefix.parent, prefix / "bin/python3", "~/My Été/.venv/", "../My Été/.venv", "shim"):
        found = environments.find(str(given), None)
        assert (found.name, found.python) == ("my-t", f"{prefix}/bin/python")


def test_what_is_no_usable_python_is_refused_with_its_fix(world):
    bare = make(world.home / "bare", with_ipykernel=False)
    assert f"`uv pip install --compile-bytecode --python {bare}/bin/python ipykernel`" in refusal(bare)
    (bare / "conda-meta").mkdir()
    assert f" install --prefix {bare} ipykernel`" in refusal(bare)
    assert "use --conda" in refusal("work")
    assert "no Python at ''" in refusal("")
    assert "has no bin/python" in refusal(world.workspace)
    assert "does not run as a Python" in refusal("/bin/true")
    assert "Permission denied" in refusal(bare / "pyvenv.cfg")
    assert "\x1b" not in refusal("/\x1b[2J")


def test_conda_environments_are_found_with_no_conda_on_the_path(world):
    os.environ["PATH"] = "/nowhere"
    places = {"a": "miniconda3/envs", "b": ".conda/envs", "c": "chosen", "d": "elsewhere/envs", "e": "named"}
    prefixes = {name: make(world.home / place / name, is_condas=True) for name, place in places.items()}
    (world.home / ".condarc").write_text("envs_dirs: [~/chosen]\n")
    (world.home / ".conda/environments.txt").write_text(f"{prefixes['d']}\n{prefixes['a']}\n/gone/envs/f\n")
    os.environ["CONDA_ENVS_PATH"] = str(world.home / "named")
    for name, prefix in prefixes.items():
        assert environments.find(None, name).python == f"{prefix}/bin/python"
    assert "Choose from: a, b, c, d, e." in refusal(conda="f")
    twin = make(world.home / "chosen/a", is_condas=True)
    assert f"{prefixes['a']}, {twin}" in refusal(conda="a")
    assert environments.find(None, str(twin)).python == f"{twin}/bin/python"
    (make(world.home / "miniconda3", is_condas=True) / "condabin").mkdir()
    assert environments.find(None, "base").python == f"{world.home}/miniconda3/bin/python"


@pytest.mark.slow
def test_an_environment_that_was_removed_is_reported_and_is_not_a_guests_to_make_again(world):
    prefix = make(world.workspace / ".venv")
    world.cli("kernelspec", "add", "--python", ".venv")
    kernel = world.kernel("sandboxed-python-project")
    assert kernel.value(f"any(path.startswith({str(prefix)!r}) for path in sys.path)")
    kernel.close()
    shutil.rmtree(prefix)
    world.guest("for top in .venv other; do mkdir -p $top/bin && touch $top/bin/python || true; done")
    assert [path.parts[-3] for path in world.workspace.glob("*/bin/python")] == ["other"]
    with pytest.raises(SandboxError, match="is no longer there") as caught:
        world.kernel("sandboxed-python-project")
    assert "kernelspec remove" in caught.value.hint
    assert "jupyter kernelspec remove sandboxed-python-project" in world.cli("doctor").stdout


@pytest.mark.slow
def test_the_manuals_entries(world):
    world.configure("[profiles.offline]\nallow_net = []")
    world.run(sys.executable, "-m", "bash_kernel.install", "--user")
    said = world.run("sh", "-ec", snippet("how-to/kernels.md", "entries")).stdout
    assert ("'Sandboxed Python (offline)'" in said, "'Sandboxed Bash'" in said) == (True, True)
    assert world.json("status", world.kernel("sandboxed-python-offline").manager.kernel_id)["allow_net"] == []
    assert unused("how-to/kernels.md") == []
