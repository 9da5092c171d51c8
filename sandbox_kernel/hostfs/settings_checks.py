"""Noticing settings that the user wrote and that are not read: a misplaced or misnamed file, or a misspelt profile."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..api.messages import Caller
from ..errors import SandboxError
from ..policy import ineffective
from ..policy.folders import within
from ..policy.schema import DEFAULT_PROFILE, SettingsFile
from ..text import printable

_NAME = "sandbox.toml"
_NEAR_NAME = re.compile(
    r"\.?(jupyter[-_.])?sandbox(es)?([-_.](kernel|config|settings))?(\.(toml?|tml|ya?ml|json|ini|cfg|conf|txt))+",
    re.IGNORECASE,
)


def check_profile_names(files: Sequence[SettingsFile], profile: str, caller: Caller) -> list[str]:
    """Refuse to start a profile while a misspelling of its name holds keys. Warn a profile that would inherit them.

    A name that some kernel uses is no misspelling.
    """
    warnings = []
    for file, name, likely in ineffective.lookalikes(files, profile):
        if name in _profiles_of_kernels(caller):
            continue
        message = printable(
            f"In {file.path}, [profiles.{name}] is not the profile '{likely}', so it has no effect here."
        )
        hint = f"Did you mean [profiles.{likely}]? If it is a separate profile, add `inherit = true` to it."
        if likely == profile == DEFAULT_PROFILE:
            raise SandboxError("bad_settings", message, hint)
        warnings.append(f"{message} {hint}")
    return warnings


def unread_files(files: Sequence[SettingsFile], caller: Caller, workspace: str | None) -> list[str]:
    """Warn about files that are not read, though their name or place says that they were meant as settings."""
    read = {os.path.realpath(path) for path in (*caller.settings, *(file.path for file in files))}
    place = caller.required_settings or os.path.join(_users_folder(caller), _NAME)
    warnings = [
        f"{path} is not read. Settings belong in {place}, where sandboxed code cannot change them."
        for path in _near(workspace, caller.home)
        if os.path.isfile(path)
        and os.path.realpath(path) not in read
        and os.path.dirname(path) != _users_folder(caller)
    ]
    for wanted in set(caller.settings) - {file.path for file in files}:
        folder = os.path.dirname(wanted)
        with contextlib.suppress(OSError):
            names = filter(_NEAR_NAME.fullmatch, os.listdir(folder))
            paths = (path for name in names if os.path.realpath(path := os.path.join(folder, name)) not in read)
            warnings += [f"{path} is not read. Settings are TOML, in a file named {wanted}." for path in paths]
    return sorted(map(printable, warnings))


def _users_folder(caller: Caller) -> str:
    """Return the user's own configuration folder of Jupyter: the one directly in the home folder, if there is one."""
    folders = [os.path.dirname(path) for path in caller.settings]
    usual = os.path.join(caller.home, ".jupyter")
    return usual if usual in folders or caller.required_settings or not folders else folders[-1]


def _near(workspace: str | None, home: str) -> set[str]:
    """List where people put a settings file: in the notebook's folder, in those above it, and in the home folder."""
    above = [str(folder) for folder in Path(workspace).parents if within(str(folder), home)] if workspace else []
    folders = (*filter(None, [workspace]), *above, home)
    paths = {os.path.join(folder, name) for folder in folders for name in (_NAME, f".{_NAME}", f".jupyter/{_NAME}")}
    return paths | {os.path.join(home, ".config", name) for name in (_NAME, f"jupyter/{_NAME}")}


def _profiles_of_kernels(caller: Caller) -> Iterator[object]:
    for folder in caller.jupyter_folders:
        for path in Path(folder).glob("kernels/*/kernel.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                yield json.loads(path.read_bytes())["metadata"]["kernel_provisioner"]["config"]["profile"]
