"""Python packages that some tests use, installed outside the project's environment."""

import hashlib
import os
import subprocess
import sys

from .cache import CACHE, once


def installed(*requirements):
    """Install packages once, and return their folder. This environment must provide their dependencies."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    env = {**os.environ, "UV_CACHE_DIR": str(CACHE / "uv"), "UV_LINK_MODE": "copy"}
    # Its scripts name this Python in their first line, so another checkout that shares the cache cannot use them.
    key = hashlib.sha256(repr((sys.executable, sys.version, requirements)).encode()).hexdigest()[:12]
    name = f"packages-{key}"  # short, since repo2docker cuts its files' paths to fit in a name
    return once(name, lambda folder: subprocess.run([*command, "--target", folder, *requirements], env=env, check=True))
