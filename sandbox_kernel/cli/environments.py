"""The Python environment that `kernelspec add --python` or `--conda` names."""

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

_PATIENCE = 60
_OLDEST = (3, 9)
_USUAL_BASES = ("miniforge3", "mambaforge", "miniconda3", "anaconda3", "micromamba", ".local/share/mamba")
_PLAIN_NAMES = ("venv", ".venv", "env", ".env", ".conda", "default", "envs", ".pixi")
# Plain enough for any Python. Nothing is imported from the working folder.
_ASK = """\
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
    """For the entry's name: lower-case letters, digits, dots, hyphens and underscores."""
    python: str
    program: dict[str, Any]
    """The provisioner's `kernel`."""


class _Answer(msgspec.Struct, array_like=True):
    executable: str
    prefix: str
    version: tuple[int, int]
    has_ipykernel: bool
    has_pip: bool


class _Condarc(msgspec.Struct):
    envs_dirs: list[str] | None = None
    envs_path: list[str] | None = None


def find(python: str | None, conda: str | None) -> Environment | None:
    """None if neither is given."""
    if python is None and conda is None:
        return None
    given = _program_at(python) if python is not None else _program_at(_conda_prefix(conda or ""))
    found = _ask(given)
    if found.version < _OLDEST:
        raise _bad("{} is Python {}.{}.".format(given, *found.version), "A kernel needs Python 3.9 or newer.")
    program = _in_its_prefix(found)
    if not found.has_ipykernel:
        raise _bad(f"{program} has no ipykernel.", f"Run `{shlex.join(_installing(found, program))}`, and try again.")
    if any(Path(found.prefix, name).exists() for name in ("conda-meta/state", "etc/conda/activate.d/env_vars.sh")):
        click.echo("Sandboxed code can read the variables that this environment sets, unless they look like keys.")
    argv = [program, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    name = conda if conda and "/" not in conda else _name_of(found)
    plain = re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("-.")[:50]
    return Environment(plain or "env", program, {"argv": argv, "activate": True})


def _program_at(given: str) -> str:
    """Links are not followed: a virtual environment's Python is one."""
    path = os.path.expanduser(given)
    if given and "/" not in given and not os.path.exists(path):
        path = shutil.which(given) or path
    if not given or not os.path.exists(path):
        hint = "Give an environment's folder, or its bin/python. For a conda environment's name, use --conda."
        raise _bad(f"There is no Python at {quoted(given)}.", hint)
    path = os.path.abspath(path)
    if not os.path.isdir(path):
        return path
    for inside in ("bin/python", "bin/python3", ".venv/bin/python"):
        if os.path.exists(f"{path}/{inside}"):
            return f"{path}/{inside}"
    if os.path.isdir(f"{path}/conda-meta"):
        raise _bad(f"{path} has no Python.", f"Run `conda install --prefix {shlex.quote(path)} ipykernel`.")
    raise _bad(f"{path} has no bin/python that works.", "Give an environment's folder, or its Python.")


def _ask(python: str) -> _Answer:
    said = TailBuffer()
    try:
        done = subprocess.run(
            [python, "-E", "-c", _ASK], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
        )
        said.add(done.stderr)
        return msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=_Answer)
    except OSError as error:
        why = error.strerror
    except subprocess.TimeoutExpired:
        why = f"it did not answer in {_PATIENCE} s"
    except msgspec.DecodeError:
        why = said.text(lines=2).replace("\n", " ") or "it gave no answer"
    raise _bad(f"{python} does not run as a Python: {why}", "Give an environment's folder, or its bin/python.")


def _in_its_prefix(found: _Answer) -> str:
    """Rather than a shim or a link, which may lead elsewhere tomorrow."""
    for name in ("python", "python3", "python{}.{}".format(*found.version)):
        with contextlib.suppress(OSError):
            if os.path.samefile(path := f"{found.prefix}/bin/{name}", found.executable):
                return path
    raise _bad(f"{found.prefix}/bin has no `python` that is {found.executable}.", "Make a virtual environment from it.")


def _installing(found: _Answer, python: str) -> list[str]:
    if os.path.isdir(f"{found.prefix}/conda-meta"):
        tool = next(filter(shutil.which, ("conda", "mamba", "micromamba")), "conda")
        return [tool, "install", "--prefix", found.prefix, "ipykernel"]
    if found.has_pip:
        return [python, "-m", "pip", "install", "ipykernel"]
    return ["uv", "pip", "install", "--compile-bytecode", "--python", python, "ipykernel"]


def _name_of(found: _Answer) -> str:
    """A .venv goes by its project."""
    if found.prefix in ("/usr", "/usr/local"):
        return "{}.{}".format(*found.version)
    return next((part for part in reversed(Path(found.prefix).parts) if part not in _PLAIN_NAMES), "")


def _conda_prefix(name: str) -> str:
    if "/" in name:  # as `conda activate` takes it
        return name
    known: dict[str, dict[str, str]] = {}
    for each, prefix in _conda_environments():
        if os.path.isdir(f"{prefix}/conda-meta"):
            known.setdefault(each, {}).setdefault(os.path.realpath(prefix), prefix)
    prefixes = list(known.get(name, {}).values())
    if not prefixes:
        hint = f"{suggest(name, known) if known else ''} For one that is elsewhere, give its folder with --python."
        raise _bad(f"No conda environment is called {quoted(name)}.", hint.strip())
    if len(prefixes) > 1:
        message = f"Several conda environments are called {quoted(name)}: {', '.join(prefixes)}."
        raise _bad(message, "Give the folder of the one that you mean with --python.")
    return prefixes[0]


def _conda_environments() -> Iterator[tuple[str, str]]:
    """From conda's files, since it is often only a function of the user's shell. Some may have gone."""
    home, listed = Path.home(), []
    with contextlib.suppress(OSError):
        listed = list(map(Path, (home / ".conda/environments.txt").read_text(errors="replace").splitlines()))
    programs = [*map(os.environ.get, ("CONDA_EXE", "MAMBA_EXE")), *map(shutil.which, ("conda", "mamba"))]
    near = [*listed, *(Path(path) for path in (sys.base_prefix, os.environ.get("CONDA_PREFIX")) if path)]
    bases = [
        *(Path(os.path.realpath(program)).parent.parent for program in programs if program),
        *(path.parent.parent if path.parent.name == "envs" else path for path in near),
        *map(Path, filter(None, [os.environ.get("MAMBA_ROOT_PREFIX")])),
        *(home / name for name in _USUAL_BASES),
    ]
    yield from (("base", str(base)) for base in bases if (base / "condabin").is_dir())
    for folder in (*(base / "envs" for base in bases), home / ".conda/envs", *_chosen_folders(home, bases)):
        with contextlib.suppress(OSError):
            yield from [(path.name, os.path.abspath(path)) for path in folder.iterdir()]


def _chosen_folders(home: Path, bases: list[Path]) -> Iterator[Path]:
    named = [os.environ.get(f"CONDA_ENVS_{word}", "") for word in ("DIRS", "PATH")]
    folders = re.split("[:,]", ":".join(named))
    files = [folder / ".condarc" for folder in (home, home / ".conda", home / ".config/conda", *bases)]
    for file in (*files, home / ".mambarc", Path(os.environ.get("CONDARC", ""))):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            settings = msgspec.yaml.decode(file.read_bytes(), type=_Condarc)
            folders += [*(settings.envs_dirs or ()), *(settings.envs_path or ())]
    return (Path(os.path.expanduser(os.path.expandvars(folder))) for folder in folders if folder)


def _bad(message: str, hint: str) -> SandboxError:
    return SandboxError("bad_python", printable(message), printable(hint))
