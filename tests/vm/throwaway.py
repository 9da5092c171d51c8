"""Running commands as root of an emulated machine. Anywhere else, a module that imports this is skipped."""

import subprocess
from pathlib import Path

import pytest

if Path(__file__).parent != Path("/opt/tests/vm") or not Path("/opt/arguments").exists():
    pytest.skip("this runs only inside an emulated machine", allow_module_level=True)


def shell(command, check=True):
    done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600)
    if check and done.returncode:
        pytest.fail(f"{command}\n{done.stdout}{done.stderr}")
    return done
