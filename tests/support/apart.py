"""Programs that the tests use, installed apart from the project's environment."""

import fcntl
import os
import subprocess
import sys

from .daemons import CACHE


def installed(*requirements):
    """A folder to import them from, ahead of this environment, which must have whatever else they need."""
    folder = CACHE / "-".join(("apart", sys.implementation.cache_tag, *requirements))
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / "apart-lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_name(f"{folder.name}.partial")
            command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
            env = {**os.environ, "UV_CACHE_DIR": str(CACHE / "uv"), "UV_LINK_MODE": "copy"}
            subprocess.run([*command, "--target", draft, *requirements], env=env, check=True)
            draft.rename(folder)
    return folder
