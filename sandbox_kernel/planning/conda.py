"""What a box needs to activate a conda environment and to install on top of it. Nothing is run here.

People keep API keys in `conda env config vars` and in env_vars.sh, so those files are never mounted. If the kernel's
entry asks for them, their content is sent instead, without whatever looks like a key.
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
from ..egress.presets import PresetContext
from ..egress.presets.base import find_program
from ..egress.presets.conda import conda_root
from ..policy.credential_files import first_key, looks_like_a_key
from ..policy.folders import within
from ..policy.settings import Profile
from ..store.write_history import GuestWriteHistory
from ..text import printable
from .interpreters import Interpreter

MAX_FILE = 64 * 1024
_USERS_SCRIPT = "env_vars.sh"
_AS_A_SECRET = (
    "To let the code use a key without reading it, make it one of the `secrets` in sandbox.toml. "
    "To let it read a variable, name that in `pass_env`."
)


@dataclass
class CondaPlan:
    """What a conda environment adds to a box. It is empty for any other Python."""

    activation: dict[str, Any] | None = None
    """The variables and scripts that the guest agent applies."""
    shown: list[str] = field(default_factory=list)
    """The files of conda or mamba itself, which must be mounted."""
    hidden: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class _State(msgspec.Struct):
    env_vars: dict[str, str] = {}


def plan(
    python: Interpreter, program: Program | None, profile: Profile, caller: Caller, write_history: GuestWriteHistory
) -> CondaPlan:
    """Read the activation of a conda environment, and find its package manager."""
    prefix = python.prefix
    result = CondaPlan()
    if not os.path.isdir(f"{prefix}/conda-meta"):
        return result
    context = PresetContext(caller.home, prefix, caller.variables, lambda path: not write_history.folder_holding(path))
    root = conda_root(context)
    with_users_own = bool(program and program.activate)
    variables = {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": _environment_name(prefix, root), "CONDA_SHLVL": "1"}
    for path in sorted(glob.glob(f"{glob.escape(prefix)}/etc/conda/env_vars.d/*")):
        variables |= _read_json(prefix, path, dict[str, str], result) or {}
    if with_users_own:
        variables |= _own_variables(prefix, profile, result)
    variables = {name: value for name, value in variables.items() if re.fullmatch(r"\w+", name) and "\0" not in value}
    variables |= _share_manager(root, context, result)
    result.activation = {"variables": variables, "scripts": _scripts(prefix, with_users_own, result, profile.pass_env)}
    result.notices = [printable(notice) for notice in result.notices]
    return result


def _environment_name(prefix: str, root: str | None) -> str:
    if os.path.realpath(prefix) == root:
        return "base"
    return os.path.basename(prefix) if "/envs/" in prefix else prefix


def _own_variables(prefix: str, profile: Profile, result: CondaPlan) -> dict[str, str]:
    """Return the variables from `conda env config vars`, except those that look like keys or that the profile sets."""
    state = _read_json(prefix, f"{prefix}/conda-meta/state", _State, result) or _State()
    given = {*profile.secrets, *profile.env}
    own = {name: value for name, value in state.env_vars.items() if name not in given and value != "***unset***"}
    keys = [name for name in own if name not in profile.pass_env and looks_like_a_key(name, own[name])]
    if keys:
        result.notices.append(
            f"Of the conda environment's variables, these look like keys and are left out: {', '.join(keys)}. "
            f"{_AS_A_SECRET}"
        )
    return {name: value for name, value in own.items() if name not in keys}


def _scripts(
    prefix: str, with_users_own: bool, result: CondaPlan, readable: Collection[str] = ()
) -> list[dict[str, Any]]:
    """List the activation scripts to run, and hide those that seem to hold a key.

    Each comes with its modification time, so that a box that started before a change does not count as current.
    """
    scripts = []
    for path in sorted(filter(os.path.isfile, glob.glob(f"{glob.escape(prefix)}/etc/conda/activate.d/*.sh"))):
        is_sent = os.path.basename(path) == _USERS_SCRIPT
        if is_sent and not with_users_own:
            continue
        if not _lies_in(prefix, path):  # the box runs it if it can see it
            scripts.append({"path": path, "changed": 0, "text": None})
            continue
        text = _read(path)
        changed = os.stat(path).st_mtime_ns
        key = first_key(text or "", readable)
        if (text is not None and not key) or (not is_sent and _belongs_to_a_package(prefix, path, changed)):
            scripts.append({"path": path, "changed": changed, "text": text if is_sent else None})
        else:
            why = f"it is not text of at most {MAX_FILE // 1024} KiB that can be read."
            if key:
                why = f"its {key} seems to hold a key. {_AS_A_SECRET}"
            result.hidden.append(path)
            result.notices.append(f"{path} is hidden and is not run, because {why}")
    return scripts


def _share_manager(root: str | None, context: PresetContext, result: CondaPlan) -> dict[str, str]:
    """Share conda, mamba or micromamba, and return the variables that name their programs.

    Of a base environment, only the folders that conda runs from are shared.
    """
    if root and os.path.isdir(f"{root}/conda-meta"):
        result.shown += [f"{root}/bin", f"{root}/lib"]
        result.hidden += [f"{root}/bin/activate", f"{root}/bin/postactivate"]
        named = {"CONDA_EXE": f"{root}/bin/conda", "MAMBA_EXE": f"{root}/bin/mamba"}
        return {name: path for name, path in named.items() if os.path.isfile(path)}
    usual = [os.path.dirname(context.variables.get("MAMBA_EXE", "")), f"{context.home}/.local/bin"]
    if program := find_program("micromamba", context, usual):
        result.shown.append(program)
        return {"MAMBA_EXE": program}
    return {}


@functools.lru_cache(maxsize=256)
def _belongs_to_a_package(prefix: str, path: str, _changed: int) -> bool:
    """Return True if a package installed this file. `_changed` is only part of the cache's key."""
    listed = msgspec.json.encode(os.path.relpath(path, prefix))
    records = filter(Path.is_file, Path(prefix, "conda-meta").glob("*.json"))
    return any(os.access(record, os.R_OK) and listed in record.read_bytes() for record in records)


def _lies_in(prefix: str, path: str) -> bool:
    """Return True if a path really is in the environment.

    A symlink out of it may pass through a workspace, where a guest would choose what is read.
    """
    return within(os.path.realpath(path), os.path.realpath(prefix))


def _read_json(prefix: str, path: str, kind: Any, result: CondaPlan) -> Any:
    """Decode one of the environment's JSON files. Return None if it is missing or unusable."""
    if not (os.path.isfile(path) and _lies_in(prefix, path)):
        return None
    try:
        return msgspec.json.decode(_read(path) or "", type=kind)
    except msgspec.DecodeError:
        result.notices.append(f"{path} is left out: it is not conda's JSON, or is over {MAX_FILE // 1024} KiB.")
        return None


def _read(path: str) -> str | None:
    """Read a small text file. Return None if it is too large, unreadable or not UTF-8."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE + 1)
        return data.decode() if len(data) <= MAX_FILE else None
    except (OSError, UnicodeDecodeError):
        return None
