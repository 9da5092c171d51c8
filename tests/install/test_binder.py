"""The tour's repo2docker configuration, on a host that allows sandboxes and on one that does not."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from traitlets.config import Config

from tests.support import extra_packages, nested
from tests.support.snippets import snippet

BINDER = nested.CHECKOUT / "binder"
CELLS = ["".join(cell["source"]) for cell in json.loads((BINDER / "tour.ipynb").read_text())["cells"]]
REPO2DOCKER = ("jupyter-repo2docker==2026.4.0", "entrypoints", "escapism", "iso8601", "ruamel.yaml", "semver", "toml")


def test_it_installs_what_scripts_start_does():
    project = tomllib.loads((nested.CHECKOUT / "pyproject.toml").read_text())
    wanted = [line for line in (BINDER / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert wanted == [".[lab]", *project["dependency-groups"]["tour"]]
    version = (BINDER / "runtime.txt").read_text().strip().removeprefix("python-")
    assert version in SpecifierSet(project["project"]["requires-python"])


@pytest.mark.slow
def test_repo2docker_renders_each_step():
    program, *arguments = nested.words(snippet("admin/containers.md", "repo2docker"))
    env = {**os.environ, "PYTHONPATH": str(extra_packages.installed(*REPO2DOCKER))}
    command = [sys.executable, "-m", program, "--no-build", *arguments]
    done = subprocess.run(command, cwd=nested.CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = [
        "environment.py-3.12-",
        "--no-install-recommends bubblewrap libseccomp2 ",
        "src/ ${REPO_DIR}/\n",  # pip needs the repository
        'pip install --no-cache-dir -r "binder/requirements.txt"',
        "RUN ./binder/postBuild",
    ]
    places = [done.stdout.replace("-2e", ".").replace("-2d", "-").index(step) for step in steps]
    assert places == sorted(places)
    assert "R2D_ENTRYPOINT" not in done.stdout, "the tour's sandbox could rewrite a start script"


@pytest.mark.slow
def test_in_a_default_container_the_first_cell_says_why_and_nothing_runs(dockerd):
    seen = nested.visit(dockerd, [("--user", "1000")], "tour", None)
    notice, *rest = seen["cells"]
    assert notice.startswith("# This host allows no sandbox, so the tour cannot run here")
    assert "run `scripts/start`" in notice
    assert rest == CELLS
    for text in (notice, seen["error"]):
        assert "seccomp=deploy/nested/seccomp.json" in text
        assert "systempaths=unconfined" in text
    assert seen["opens"] == "/lab/tree/binder/tour.ipynb"
    assert (seen["kernels"], seen["terminals"]) == (["sandboxed-python"], False)
    assert (seen["plain kernel"], seen["running"]) == (False, [])


@pytest.mark.slow
def test_with_the_options_the_tour_has_no_notice_and_runs_sandboxed(dockerd):
    seen = nested.visit(dockerd, nested.options(), "tour", "A notice from a start with other options")
    assert seen["cells"] == CELLS
    assert seen["printed"] == "True False"
    assert seen["opens"] == "/lab/tree/binder/tour.ipynb"
    assert ("python3" in seen["kernels"], seen["terminals"]) == (True, True)


@pytest.mark.parametrize("is_link", [False, True])
def test_the_notice_is_not_written_through_a_link(tmp_path, monkeypatch, capsys, is_link):
    failed = {"ok": False, "checks": [{"name": "bubblewrap", "ok": False, "message": "Refused."}]}
    (tmp_path / "jupyter-sandbox").write_text(f"#!/bin/sh\necho '{json.dumps(failed)}'")
    (tmp_path / "jupyter-sandbox").chmod(0o755)
    (tmp_path / "binder").mkdir()
    (private := tmp_path / "private.ipynb").write_text('{"cells": []}')
    tour = tmp_path / "binder/tour.ipynb"
    tour.symlink_to(private) if is_link else tour.write_text('{"cells": []}')
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("REPO_DIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "")
    runpy.run_path(str(BINDER / "server_config.py"), {"get_config": Config})
    assert private.read_text() == '{"cells": []}'
    assert ("Refused." in tour.read_text()) != is_link
    assert ("could not be told" in capsys.readouterr().err) == is_link
    assert Path(os.environ["JUPYTER_CONFIG_PATH"]).name == "no-engine"
