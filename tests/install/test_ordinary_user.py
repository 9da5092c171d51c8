"""Root's run of the tests repeats the shared engine suite as a user with no rights."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import daemons
from tests.support.cache import CACHE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

UID = 4242
# Those in which it matters who the user is. test_other_environments.py runs more as one, on an old bubblewrap.
AREAS = {
    "bubblewrap": "confinement protection",
    "docker": "confinement",
}
EXHAUSTIVE = {
    "bubblewrap": "dotenv files lifecycle limits modes network pool snapshots transfers",
    "docker": "files modes protection snapshots",
}
PACKAGES = (
    "matplotlib",
    "pandas",
    "pytest",
    "pytest-timeout",
    "trustme",
    "websocket-client",
)


@pytest.fixture(scope="module")
def folder(checkout, built_wheel):
    """Root's own Python may be under /root, so the user gets an environment made from the system's."""
    daemons.need("/usr/bin/python3", root=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        uv = {**os.environ, "UV_CACHE_DIR": str(CACHE / "uv"), "UV_LINK_MODE": "copy"}
        subprocess.run(["uv", "venv", "--python", "/usr/bin/python3", folder / "venv"], env=uv, check=True)
        install = [
            "uv",
            "pip",
            "install",
            "--compile-bytecode",
            "--python",
            folder / "venv",
            built_wheel,
            *PACKAGES,
        ]
        subprocess.run(install, env=uv, check=True)
        shutil.copytree(checkout / "tests", folder / "suite/tests")
        shutil.copy(checkout / "pyproject.toml", folder / "suite")
        yield folder


@pytest.mark.parametrize("name", AREAS)
def test_the_shared_suite(folder, name, request):
    areas = AREAS[name].split() + EXHAUSTIVE[name].split() * request.config.getoption("--exhaustive")
    with daemons.dockerd() as daemon:
        for path, mode in ((Path(daemon.socket).parent, 0o710), (daemon.socket, 0o660)):
            os.chown(path, 0, UID)
            os.chmod(path, mode)
        options = ["-q", "-p", "no:cacheprovider", "--all", f"--docker-socket={daemon.socket}"]
        options += ["-k", f"{name} and not docker-image and not pip_installs and not ten_kernels"]
        options += [f"tests/engines/test_{area}.py" for area in areas]
        done = subprocess.run(
            [folder / "venv/bin/python", "-m", "pytest", *options],
            cwd=folder / "suite",
            env={"PATH": "/usr/bin:/bin", "CI": "true", "HOME": "/nonexistent"},
            user=UID,
            group=UID,
            extra_groups=[],
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
