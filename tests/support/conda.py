"""Real conda environments, from conda-forge."""

import os
import subprocess

from . import daemons
from .cache import CACHE


def create(prefix, *packages):
    daemons.need("micromamba")
    cache = CACHE / "conda"
    env = {**os.environ, "MAMBA_ROOT_PREFIX": str(cache), "CONDA_PKGS_DIRS": str(cache / "pkgs"), "HOME": str(cache)}
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", *options, "--prefix", prefix, *packages], env=env, check=True)
    return prefix


def pip_install(python, *packages):
    env = {**os.environ, "UV_CACHE_DIR": str(CACHE / "uv")}
    command = ["uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *packages]
    subprocess.run(command, env=env, check=True)
