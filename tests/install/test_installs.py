"""Installing the product, into each kind of Python, and running a notebook there."""

import json
import os
import shutil
import signal
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support import daemons
from tests.support.browser import OFFLINE, chromium, wait_for_kernel
from tests.support.cache import CACHE
from tests.support.snippets import snippet
from tests.support.waiting import eventually
from tests.support.web import wheel
from tests.support.world import World

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.fixture
def user(dockerd):
    with World(dockerd) as world:
        os.environ.update(UV_CACHE_DIR=str(CACHE / "uv"), UV_LINK_MODE="copy", UV_PYTHON_DOWNLOADS="never")
        yield world


def run_notebook(world, jupyter_bin, code):
    """What the cell prints. It must be the same on both engines, and come from a sandbox."""
    name, data = wheel("added")
    (world.workspace / name).write_bytes(data)
    cells = [
        f"%pip install -q --no-index {name}",
        "import added, socket; assert socket.gethostname() == 'sandbox'",
        code,
    ]
    kernelspec = {"name": "sandboxed-python", "display_name": "Sandboxed Python"}
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, cells)), metadata={"kernelspec": kernelspec}
    )
    nbformat.write(notebook, world.workspace / "in.ipynb")
    printed = set()
    for engine in ("bubblewrap", "docker"):
        world.configure(engine=engine)
        world.run(jupyter_bin / "jupyter-execute", "--output=out.ipynb", "in.ipynb")
        outputs = nbformat.read(world.workspace / "out.ipynb", 4).cells[-1].outputs
        printed.add("".join(output.text for output in outputs).strip())
    (only,) = printed
    return only


def make_project(folder, name, backend, layout=""):
    (folder / layout / name).mkdir(parents=True)
    (folder / layout / name / "__init__.py").write_text(f"NAME = {name!r}")
    (folder / ".env").write_text("KEY=CANARY")
    module = {"setuptools": "setuptools.build_meta", "hatchling": "hatchling.build"}[backend]
    (folder / "pyproject.toml").write_text(
        f'[build-system]\nrequires = ["{backend}"]\nbuild-backend = "{module}"\n'
        f'[project]\nname = "{name}"\nversion = "1"\n'
    )
    return folder


@pytest.mark.exhaustive
def test_a_git_url_into_a_clean_venv(user, checkout):
    venv = user.home / "venv"
    user.run(sys.executable, "-m", "venv", venv)
    user.run(venv / "bin/pip", "install", "--no-compile", f"git+file://{checkout}", "nbclient")
    (venv / "pip.conf").write_text("[global]\nextra-index-url = https://user:CANARY@mirror.test/simple\n")
    code = (
        f"import os, ipykernel; print(ipykernel.__file__.startswith({str(venv)!r}), os.path.exists('{venv}/pip.conf'))"
    )
    assert run_notebook(user, venv / "bin", code) == "True False"
    assert not list(venv.rglob("added*"))
    assert json.loads((venv / "etc/jupyter/jupyter_server_config.d/sandbox-kernel.json").read_text())
    panel = venv / "share/jupyter/labextensions/sandbox-kernel-panel"
    assert (panel / json.loads((panel / "package.json").read_text())["jupyterlab"]["_build"]["load"]).is_file()


@pytest.mark.exhaustive
def test_the_wheel_into_a_uv_project_with_editable_installs(user, built_wheel):
    """The environment and one source folder lie inside the workspace, as they do for `uv init`."""
    venv = user.workspace / ".venv"
    editable = [
        make_project(user.workspace, "inside", "hatchling", "src"),
        make_project(user.home / "hooked", "hooked", "setuptools"),
        make_project(user.home / "flat", "flat", "hatchling"),
    ]
    user.run("uv", "venv", "--python", sys.executable, venv)
    user.run(
        "uv",
        "pip",
        "install",
        "--python",
        venv,
        built_wheel,
        "nbclient",
        *(f"--editable={e}" for e in editable),
    )
    (venv / "pip.conf").write_text("[global]\nindex-url = https://user:CANARY@mirror.test/simple\n")
    code = f"""
import inside, hooked, flat, os, subprocess
leaked = subprocess.run("cat .venv/pip.conf /workspace/.venv/pip.conf {user.home}/hooked/.env {user.home}/flat/.env",
                        shell=True, capture_output=True).stdout
print(inside.NAME, hooked.NAME, flat.NAME, leaked, [os.access(p, os.W_OK) for p in (".", ".venv/bin", "src")])
"""
    assert run_notebook(user, venv / "bin", code) == "inside hooked flat b'' [True, False, False]"


@pytest.mark.exhaustive
def test_the_system_python_with_user_site_packages(user, built_wheel):
    daemons.need(SYSTEM_PYTHON)
    name, data = wheel("usertool", source="    import added\n")
    (user.root / name).write_bytes(data)
    install = [
        "install",
        "--user",
        "--break-system-packages",
        "--no-compile",
        built_wheel,
        user.root / name,
        "nbclient",
    ]
    user.run(sys.executable, "-m", "pip", "--python", SYSTEM_PYTHON, *install)
    code = f"""
import os, subprocess, sys, usertool
print(sys.base_prefix, subprocess.getoutput("usertool"), os.path.exists("{user.home}/.local/share/jupyter"))
"""
    assert run_notebook(user, user.home / ".local/bin", code) == "/usr usertool ran False"


@pytest.mark.exhaustive
def test_a_conda_environment(user, built_wheel, conda):
    prefix = user.home / "miniforge/envs/work"
    os.environ.update(MAMBA_ROOT_PREFIX=str(CACHE / "conda"), CONDA_PKGS_DIRS=str(CACHE / "conda/pkgs"))
    user.run(
        conda,
        "create",
        "--yes",
        "--quiet",
        "--prefix",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
        "python=3.13",
    )
    user.run("uv", "pip", "install", "--python", prefix, built_wheel, "nbclient")
    (prefix / ".condarc").write_text("channels: [https://user:CANARY@mirror.test]")
    code = f"""
import sqlite3, ssl, subprocess, sys
print(sys.base_prefix, sys.version_info[:2], "CANARY" in subprocess.getoutput("cat {prefix}/.condarc"))
"""
    assert run_notebook(user, prefix / "bin", code) == f"{prefix} (3, 13) False"


@pytest.fixture
def conda():
    for name in ("micromamba", "mamba", "conda"):
        if shutil.which(name):
            return name
    pytest.skip("no package of the system provides conda or micromamba, and neither is installed")


@pytest.mark.exhaustive
def test_a_python_installed_under_the_home_folder_as_pyenv_does(user, built_wheel):
    prefix = user.home / ".pyenv/versions/own"
    version = user.run(SYSTEM_PYTHON, "-c", "import sys; print('%d.%d' % sys.version_info[:2])").stdout.strip()
    shutil.copytree(
        f"/usr/lib/python{version}",
        prefix / f"lib/python{version}",
        ignore=shutil.ignore_patterns("EXTERNALLY-*", "sitecustomize.py", "config-*"),
    )
    (prefix / "bin").mkdir()
    shutil.copy(SYSTEM_PYTHON, prefix / "bin/python")
    user.run("uv", "pip", "install", "--python", prefix / "bin/python", built_wheel, "nbclient")
    (scripts,) = {path.parent for path in prefix.rglob("jupyter-execute")}
    os.environ["JUPYTER_PATH"] = str(scripts.parent / "share/jupyter")
    assert run_notebook(user, scripts, "import os; print(os.__file__)") == f"{prefix}/lib/python{version}/os.py"


def test_scripts_start_opens_the_tour_and_the_tour_runs(user, checkout):
    clone = user.home / "sandbox-kernel"
    user.run("git", "clone", checkout, clone)
    os.environ.update(PYTHON=sys.executable, JUPYTER_TOKEN="tour", PIP_NO_COMPILE="0")
    arguments = ["--no-browser", "--port=0", "--ip=127.0.0.1", "--expose-app-in-browser", *OFFLINE]
    log = user.root / "log"
    with (
        open(log, "w") as output,
        subprocess.Popen([clone / snippet("../README.md", "start").split()[0], *arguments], stderr=output) as started,
    ):
        try:
            eventually(lambda: "is running at" in log.read_text() or started.poll() is not None, 600)
            assert started.poll() is None, log.read_text()
            info = user.state.parent / f"runtime/jpserver-{started.pid}.json"
            url = json.loads(eventually(lambda: info.exists() and info.read_text(), 60))["url"]
            with chromium() as page:
                page.set_viewport_size({"width": 1200, "height": 5000})
                page.goto(f"{url}?token=tour")
                wait_for_kernel(page)
                page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
                notebook = page.locator(".jp-Notebook")
                expect(notebook).to_contain_text("4.0 GB from /sandbox/env/")
                for text in ("../README.md   not there", "example.org:443 is not in allow_net", "bubblewrap"):
                    expect(notebook).to_contain_text(text)
                expect(notebook.locator(".jp-OutputArea img")).to_have_count(1)
                expect(notebook).to_contain_text("humanize installed: True | waves defined: True")
                preview = notebook.frame_locator(".sk-Preview iframe").frame_locator("iframe")
                expect(preview.get_by_role("heading")).to_have_text("Hello from the sandbox")
                eventually((clone / "binder/notes.txt").exists)
                page.locator(".sk-Badge").click()
                waiting = page.get_by_role("region", name="Blocked and requested").locator("strong")
                expect(waiting).to_have_text(["data.example.org", "example.org"])
        finally:
            started.send_signal(signal.SIGTERM)
    assert not list((clone / ".venv").glob("lib/*/site-packages/humanize*"))
