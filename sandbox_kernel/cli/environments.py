"""Finding the Python environment that `kernelspec add --python` or `--conda` names."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from ..errors import SandboxError, suggest
from ..text import TailBuffer, printable, quoted

_PROBE_SECONDS = 60
_MIN_PYTHON = (3, 9)
_USUAL_CONDA_BASES = ("miniforge3", "mambaforge", "miniconda3", "anaconda3", "micromamba", ".local/share/mamba")
_GENERIC_NAMES = ("venv", ".venv", "env", ".env", ".conda", "default", "envs", ".pixi")
# This must run on any Python version, and must import nothing from the working folder.
_PROBE = """\
import sys
sys.path[:] = filter(None, sys.path)
import json
def has(name):
    return sys.version_info > (3, 4) and bool(__import__("importlib.util").util.find_spec(name))
print("\\n" + json.dumps([sys.executable, sys.prefix, sys.version_info[:2], has("ipykernel"), has("pip")]))
"""


@dataclass(frozen=True)
class Environment:
    name: str
    """A part of the kernelspec's name: lower-case letters, digits, dots, hyphens and underscores."""
    python: str
    program: dict[str, Any]
    """The value of `kernel` in the provisioner's config."""


class _PythonInfo(msgspec.Struct, array_like=True):
    executable: str
    prefix: str
    version: tuple[int, int]
    has_ipykernel: bool
    has_pip: bool


class _Condarc(msgspec.Struct):
    envs_dirs: list[str] | None = None
    envs_path: list[str] | None = None


def find(python: str | None, conda: str | None) -> Environment | None:
    """Find and check the environment that one of the options names. Return None if neither is given."""
    if python is None and conda is None:
        return None
    given = _python_at(python) if python is not None else _python_at(_conda_prefix(conda or ""))
    info = _probe(given)
    if info.version < _MIN_PYTHON:
        raise _bad_python("{} is Python {}.{}.".format(given, *info.version), "A kernel needs Python 3.9 or newer.")
    program = _python_in_prefix(info)
    if not info.has_ipykernel:
        raise _bad_python(
            f"{program} has no ipykernel.", f"Run `{shlex.join(_ipykernel_command(info, program))}`, and try again."
        )
    if any(Path(info.prefix, name).exists() for name in ("conda-meta/state", "etc/conda/activate.d/env_vars.sh")):
        click.echo("Sandboxed code can read the variables that this environment sets, unless they look like keys.")
    argv = [program, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    name = conda if conda and "/" not in conda else _name_of(info)
    plain = re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("-.")[:50]
    return Environment(plain or "env", program, {"argv": argv, "activate": True})


def _python_at(given: str) -> str:
    """Return the Python for a path or a command name. Symlinks are kept, since a virtual environment's is one."""
    path = os.path.expanduser(given)
    if given and "/" not in given and not os.path.exists(path):
        path = shutil.which(given) or path
    if not given or not os.path.exists(path):
        hint = "Give an environment's folder, or its bin/python. For a conda environment's name, use --conda."
        raise _bad_python(f"There is no Python at {quoted(given)}.", hint)
    path = os.path.abspath(path)
    if not os.path.isdir(path):
        return path
    for inside in ("bin/python", "bin/python3", ".venv/bin/python"):
        if os.path.exists(f"{path}/{inside}"):
            return f"{path}/{inside}"
    if os.path.isdir(f"{path}/conda-meta"):
        raise _bad_python(f"{path} has no Python.", f"Run `conda install --prefix {shlex.quote(path)} ipykernel`.")
    raise _bad_python(f"{path} has no bin/python that works.", "Give an environment's folder, or its Python.")


def _probe(python: str) -> _PythonInfo:
    stderr = TailBuffer()
    try:
        process = subprocess.run(
            [python, "-E", "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
        stderr.add(process.stderr)
        return msgspec.json.decode(process.stdout.rstrip().rpartition(b"\n")[2], type=_PythonInfo)
    except OSError as error:
        cause = error.strerror
    except subprocess.TimeoutExpired:
        cause = f"it did not answer in {_PROBE_SECONDS} s"
    except msgspec.DecodeError:
        cause = stderr.text(lines=2).replace("\n", " ") or "it gave no answer"
    raise _bad_python(f"{python} does not run as a Python: {cause}", "Give an environment's folder, or its bin/python.")


def _python_in_prefix(info: _PythonInfo) -> str:
    """Return the environment's own bin/python. A shim or an outside symlink may later point elsewhere."""
    for name in ("python", "python3", "python{}.{}".format(*info.version)):
        with contextlib.suppress(OSError):
            if os.path.samefile(path := f"{info.prefix}/bin/{name}", info.executable):
                return path
    raise _bad_python(
        f"{info.prefix}/bin has no `python` that is {info.executable}.", "Make a virtual environment from it."
    )


def _ipykernel_command(info: _PythonInfo, python: str) -> list[str]:
    if os.path.isdir(f"{info.prefix}/conda-meta"):
        tool = next(filter(shutil.which, ("conda", "mamba", "micromamba")), "conda")
        return [tool, "install", "--prefix", info.prefix, "ipykernel"]
    if info.has_pip:
        return [python, "-m", "pip", "install", "ipykernel"]
    return ["uv", "pip", "install", "--compile-bytecode", "--python", python, "ipykernel"]


def _name_of(info: _PythonInfo) -> str:
    """Choose a name for an environment. One with a generic name, such as .venv, takes its project's."""
    if info.prefix in ("/usr", "/usr/local"):
        return "{}.{}".format(*info.version)
    return next((part for part in reversed(Path(info.prefix).parts) if part not in _GENERIC_NAMES), "")


def _conda_prefix(name: str) -> str:
    """Return the folder of the one conda environment with this name."""
    if "/" in name:  # as `conda activate` takes it
        return name
    known: dict[str, dict[str, str]] = {}
    for env_name, prefix in _conda_environments():
        if os.path.isdir(f"{prefix}/conda-meta"):
            known.setdefault(env_name, {}).setdefault(os.path.realpath(prefix), prefix)
    prefixes = list(known.get(name, {}).values())
    if not prefixes:
        hint = f"{suggest(name, known) if known else ''} For one that is elsewhere, give its folder with --python."
        raise _bad_python(f"No conda environment is called {quoted(name)}.", hint.strip())
    if len(prefixes) > 1:
        message = f"Several conda environments are called {quoted(name)}: {', '.join(prefixes)}."
        raise _bad_python(message, "Give the folder of the one that you mean with --python.")
    return prefixes[0]


def _conda_environments() -> Iterator[tuple[str, str]]:
    """Yield the name and folder of each conda environment. Some of the folders may not exist.

    This reads conda's files, because `conda` is often only a function in the user's shell.
    """
    home = Path.home()
    listed = []
    with contextlib.suppress(OSError):
        listed = list(map(Path, (home / ".conda/environments.txt").read_text(errors="replace").splitlines()))
    programs = [*map(os.environ.get, ("CONDA_EXE", "MAMBA_EXE")), *map(shutil.which, ("conda", "mamba"))]
    known_prefixes = [*listed, *(Path(path) for path in (sys.base_prefix, os.environ.get("CONDA_PREFIX")) if path)]
    bases = [
        *(Path(os.path.realpath(program)).parent.parent for program in programs if program),
        *(path.parent.parent if path.parent.name == "envs" else path for path in known_prefixes),
        *map(Path, filter(None, [os.environ.get("MAMBA_ROOT_PREFIX")])),
        *(home / name for name in _USUAL_CONDA_BASES),
    ]
    yield from (("base", str(base)) for base in bases if (base / "condabin").is_dir())
    for folder in (*(base / "envs" for base in bases), home / ".conda/envs", *_configured_env_folders(home, bases)):
        with contextlib.suppress(OSError):
            yield from [(path.name, os.path.abspath(path)) for path in folder.iterdir()]


def _configured_env_folders(home: Path, bases: list[Path]) -> Iterator[Path]:
    """Yield the folders of environments that conda's variables and .condarc files name."""
    named = [os.environ.get(f"CONDA_ENVS_{word}", "") for word in ("DIRS", "PATH")]
    folders = re.split("[:,]", ":".join(named))
    files = [folder / ".condarc" for folder in (home, home / ".conda", home / ".config/conda", *bases)]
    for file in (*files, home / ".mambarc", Path(os.environ.get("CONDARC", ""))):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            settings = msgspec.yaml.decode(file.read_bytes(), type=_Condarc)
            folders += [*(settings.envs_dirs or ()), *(settings.envs_path or ())]
    return (Path(os.path.expanduser(os.path.expandvars(folder))) for folder in folders if folder)


def _bad_python(message: str, hint: str) -> SandboxError:
    return SandboxError("bad_python", printable(message), printable(hint))
