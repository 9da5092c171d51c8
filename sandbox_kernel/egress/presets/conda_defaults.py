"""Where an installed conda, mamba or micromamba looks for packages unless told otherwise."""

import contextlib
import glob
import os
import re
import subprocess

import msgspec

from . import programs
from .base import Surroundings
from .sources import Sources

_TIMEOUT = 10


class Defaults(msgspec.Struct, frozen=True):
    channel_alias: str = ""
    default_channels: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()


def conda_root(where: Surroundings) -> str | None:
    """The base environment of an installed conda."""
    above = re.sub(r"/envs/[^/]+$", "", where.prefix)
    program = programs.find("conda", where, [os.path.dirname(where.variables.get("CONDA_EXE", "")), f"{above}/bin"])
    return program and os.path.dirname(os.path.dirname(program))


def defaults(sources: Sources) -> Defaults:
    """Empty if none of the tools is installed."""
    where = sources.where
    if root := conda_root(where):
        for path in glob.glob(f"{glob.escape(root)}/lib/python3*/site-packages/conda/base/constants.py"):
            if found := _from_conda(sources.data(path).decode(errors="replace")):
                return found
    for name in ("micromamba", "mamba"):
        program = programs.find(name, where, [os.path.dirname(where.variables.get("MAMBA_EXE", ""))])
        if program and "mamba" in os.path.basename(program):
            with contextlib.suppress(OSError, subprocess.SubprocessError, msgspec.DecodeError):
                return _from_mamba(program)
    return Defaults()


def _from_conda(source: str) -> Defaults | None:
    """Read, since conda takes a second to start and runs its plugins when it does."""
    alias = re.search(r"""^DEFAULT_CHANNEL_ALIAS\b[^=\n]*=\s*["']([^"']+)""", source, re.MULTILINE)
    channels = re.search(r"^DEFAULT_CHANNELS_UNIX\b[^=\n]*=\s*\(([^)]*)", source, re.MULTILINE)
    if not alias:
        return None
    return Defaults(alias[1], tuple(re.findall(r"https://[^\"']+", channels[1] if channels else "")), ("defaults",))


@programs.until_changed
def _from_mamba(program: str) -> Defaults:
    done = subprocess.run(
        [program, "config", "list", "--no-rc", "--no-env", "--all", "--json"],
        cwd="/",
        env={"HOME": "/nonexistent", "PATH": os.defpath},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT,
        check=True,
    )
    return msgspec.json.decode(done.stdout, type=Defaults)
