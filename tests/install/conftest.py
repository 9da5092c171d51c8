import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A git repository with the files as they are now, committed or not."""
    copy = tmp_path_factory.mktemp("checkout")
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listed, cwd=CHECKOUT, text=True).split("\0")
    subprocess.run(["cp", "--parents", *(n for n in names if (CHECKOUT / n).is_file()), copy], cwd=CHECKOUT, check=True)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.test"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="session")
def built_wheel(checkout, tmp_path_factory):
    """Built from the source distribution, so that both are checked."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, checkout], check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel
