"""What a box needs in order to activate a conda environment, and to install over it. Nothing is run here.

People keep API keys in `conda env config vars` and in env_vars.sh, so those files are never shown. For an entry that
asks for them, what does not look like a key is sent instead.
"""

import functools
import glob
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ..api.messages import Caller, Program
from ..egress.presets import PresetContext, host_files
from ..egress.presets.conda import conda_root
from ..policy.credential_files import first_key, looks_like_a_key
from ..policy.folders import within
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from ..text import printable
from .interpreters import Interpreter

MAX_FILE = 64 * 1024
_OWN_SCRIPT = "env_vars.sh"
_AS_A_SECRET = (
    "To let the code use a key without reading it, make it one of the `secrets` in sandbox.toml. "
    "To let it read a variable, name that in `pass_env`."
)


@dataclass
class Conda:
    activation: dict[str, Any] | None = None
    """For `guest/agent/activation.py`."""
    shown: list[str] = field(default_factory=list)
    """The manager's files."""
    hidden: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class _State(msgspec.Struct):
    env_vars: dict[str, str] = {}


def survey(
    python: Interpreter, program: Program | None, profile: Profile, caller: Caller, marks: GuestWriteHistory
) -> Conda:
    prefix, found = python.prefix, Conda()
    if not os.path.isdir(f"{prefix}/conda-meta"):
        return found
    where = PresetContext(caller.home, prefix, caller.variables, lambda path: not marks.folder_holding(path))
    root, with_own = conda_root(where), bool(program and program.activate)
    name = "base" if os.path.realpath(prefix) == root else os.path.basename(prefix) if "/envs/" in prefix else prefix
    variables = {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": name, "CONDA_SHLVL": "1"}
    for path in sorted(glob.glob(f"{glob.escape(prefix)}/etc/conda/env_vars.d/*")):
        variables |= _decoded(prefix, path, dict[str, str], found) or {}
    if with_own:
        variables |= _own_variables(prefix, profile, found)
    variables = {name: value for name, value in variables.items() if re.fullmatch(r"\w+", name) and "\0" not in value}
    variables |= _managers(root, where, found)
    found.activation = {"variables": variables, "scripts": _scripts(prefix, with_own, found, profile.pass_env)}
    found.notices = [printable(notice) for notice in found.notices]
    return found


def _own_variables(prefix: str, profile: Profile, found: Conda) -> dict[str, str]:
    state = _decoded(prefix, f"{prefix}/conda-meta/state", _State, found) or _State()
    given = {*profile.secrets, *profile.env}
    own = {name: value for name, value in state.env_vars.items() if name not in given and value != "***unset***"}
    keys = [name for name in own if name not in profile.pass_env and looks_like_a_key(name, own[name])]
    if keys:
        found.notices.append(
            f"Of the conda environment's variables, these look like keys and are left out: {', '.join(keys)}. "
            f"{_AS_A_SECRET}"
        )
    return {name: value for name, value in own.items() if name not in keys}


def _scripts(prefix: str, with_own: bool, found: Conda, readable: Collection[str] = ()) -> list[dict[str, Any]]:
    """Each with when it changed, so that no box that started before then is taken for current."""
    scripts = []
    for path in sorted(filter(os.path.isfile, glob.glob(f"{glob.escape(prefix)}/etc/conda/activate.d/*.sh"))):
        is_sent = os.path.basename(path) == _OWN_SCRIPT
        if is_sent and not with_own:
            continue
        if not _lies_in(prefix, path):  # the box runs it if it can see it
            scripts.append({"path": path, "changed": 0, "text": None})
            continue
        text, changed = _read(path), os.stat(path).st_mtime_ns
        key = first_key(text or "", readable)
        if (text is not None and not key) or (not is_sent and _is_a_packages(prefix, path, changed)):
            scripts.append({"path": path, "changed": changed, "text": text if is_sent else None})
        else:
            why = f"it is not text of at most {MAX_FILE // 1024} KiB that can be read."
            why = f"its {key} seems to hold a key. {_AS_A_SECRET}" if key else why
            found.hidden.append(path)
            found.notices.append(f"{path} is hidden and is not run, because {why}")
    return scripts


def _managers(root: str | None, where: PresetContext, found: Conda) -> dict[str, str]:
    """Of a base environment, only what conda runs from. Returns the variables that name the programs."""
    if root and os.path.isdir(f"{root}/conda-meta"):
        found.shown += [f"{root}/bin", f"{root}/lib"]
        found.hidden += [f"{root}/bin/activate", f"{root}/bin/postactivate"]
        named = {"CONDA_EXE": f"{root}/bin/conda", "MAMBA_EXE": f"{root}/bin/mamba"}
        return {name: path for name, path in named.items() if os.path.isfile(path)}
    usual = [os.path.dirname(where.variables.get("MAMBA_EXE", "")), f"{where.home}/.local/bin"]
    if program := host_files.find_program("micromamba", where, usual):
        found.shown.append(program)
        return {"MAMBA_EXE": program}
    return {}


@functools.lru_cache(maxsize=256)
def _is_a_packages(prefix: str, path: str, _changed: int) -> bool:
    listed = msgspec.json.encode(os.path.relpath(path, prefix))
    records = filter(Path.is_file, Path(prefix, "conda-meta").glob("*.json"))
    return any(os.access(record, os.R_OK) and listed in record.read_bytes() for record in records)


def _lies_in(prefix: str, path: str) -> bool:
    """A link out of the environment may pass through a workspace, where a guest would choose what is read."""
    return within(os.path.realpath(path), os.path.realpath(prefix))


def _decoded(prefix: str, path: str, kind: Any, found: Conda) -> Any:
    if not (os.path.isfile(path) and _lies_in(prefix, path)):
        return None
    try:
        return msgspec.json.decode(_read(path) or "", type=kind)
    except msgspec.DecodeError:
        found.notices.append(f"{path} is left out: it is not conda's JSON, or is over {MAX_FILE // 1024} KiB.")
        return None


def _read(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE + 1)
        return data.decode() if len(data) <= MAX_FILE else None
    except (OSError, UnicodeDecodeError):
        return None
