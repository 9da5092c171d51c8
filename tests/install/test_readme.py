"""The README's and the quickstart's commands, typed into a clean clone by a user with no rights."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import daemons
from tests.support.snippets import snippet

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.timeout(1200)]

UID = 4242


@pytest.fixture
def shell(checkout):
    daemons.need("/usr/bin/python3", "bwrap", root=True)
    with tempfile.TemporaryDirectory() as home:
        subprocess.run(["git", "clone", "--quiet", checkout, f"{home}/clone"], check=True)
        subprocess.run(["chown", "-R", f"{UID}:{UID}", home], check=True)
        env = {name: os.environ[name] for name in ("PIP_CERT", "PIP_INDEX_URL", "SSL_CERT_FILE") if name in os.environ}
        env |= {"PATH": f"{home}/venv/bin:/usr/bin:/bin", "HOME": home, "JUPYTER_SANDBOX_RUNTIME_DIR": home}
        env |= {"DOCKER_HOST": f"unix://{home}/no-docker.sock"}

        def run(text):
            ids = {"user": UID, "group": UID, "extra_groups": []}
            done = subprocess.run(
                ["bash", "-ec", text], cwd=Path(home, "clone"), env=env, input="", capture_output=True, text=True, **ids
            )
            assert done.returncode == 0, done.stdout[-6000:] + done.stderr
            return done.stdout

        yield run
        run("! command -v jupyter-sandbox || jupyter-sandbox gateway stop")


def test_installing_into_ones_own_environment(shell):
    shell("python3 -m venv ~/venv")
    assert shell(snippet("../README.md", "install")).endswith("will start.\n")
    assert shell(f"python - <<'END'\n{snippet('../README.md', 'sdk')}END").strip() == "42"
    install, configure = snippet("how-to/mcp.md", "install").splitlines()
    shell(install)
    assert "mcp" in next(iter(json.loads(shell(configure))["mcpServers"].values()))["args"]


def test_installing_as_the_quickstart_says(shell):
    shell("python3 -m venv ~/venv")
    assert shell(snippet("quickstart.md", "install")).endswith("will start.\n")
    assert "sandbox-kernel-panel" in shell("jupyter labextension list 2>&1")


def test_the_test_command_sets_everything_up(shell):
    command = snippet("../README.md", "start").splitlines()[1].partition("#")[0]
    assert " passed" in shell(f"{command} tests/engines/test_confinement.py")
