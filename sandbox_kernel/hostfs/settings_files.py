"""Reading a caller's sandbox.toml files."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from jupyter_core.paths import SYSTEM_CONFIG_PATH

from ..api.lifecycle import CreateSandbox
from ..api.messages import Caller
from ..errors import SandboxError
from ..policy import ineffective, schema, settings
from ..policy.ceilings import check_routes_within_ceiling
from ..policy.folders import within
from ..policy.schema import DEFAULT_PROFILE, SettingsFile
from ..text import printable
from .write_history import WriteHistory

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


def system_files() -> list[str]:
    return [os.path.join(folder, "sandbox.toml") for folder in reversed(SYSTEM_CONFIG_PATH)]


def in_order(paths: Sequence[str]) -> list[str]:
    """The system's files and these, weakest first. One that is listed twice counts at its stronger place."""
    return list(reversed(dict.fromkeys(reversed((*system_files(), *paths)))))


def load_settings(
    caller: Caller, profile: str, overrides: Mapping[str, object], marks: WriteHistory
) -> tuple[settings.Settings, list[str]]:
    """Return the settings, and the files that they came from."""
    files = _read_files(caller, marks)
    return _resolve(files, caller, profile, overrides), [file.path for file in files]


def load_for_sandbox(request: CreateSandbox, caller: Caller, marks: WriteHistory) -> settings.Settings:
    """Load a sandbox's settings, and look for any that were meant for it and would have no effect."""
    files = _read_files(caller, marks)
    found = _resolve(files, caller, request.profile, request.overrides)
    warnings = (
        *check_profile_names(files, request.profile, caller),
        *unread_files(files, caller, request.workspace),
        *ineffective.overridden(files, request.profile, found),
    )
    return replace(found, warnings=warnings)


def _read_files(caller: Caller, marks: WriteHistory) -> list[schema.SettingsFile]:
    """Read the caller's files. The system's ceiling counts whatever the caller lists."""
    files = []
    for path in in_order(caller.settings):
        data = _read(path, required=path == caller.required_settings)
        if data is not None:
            _refuse_if_guests_could_write(path, caller, marks)
            file = schema.parse(path, data)
            if path not in caller.settings:
                file = replace(file, profiles={}, sections={s: file.sections.get(s, {}) for s in ("ceiling", "quota")})
            files.append(file)
    return files


def _resolve(
    files: Sequence[schema.SettingsFile], caller: Caller, profile: str, overrides: Mapping[str, object]
) -> settings.Settings:
    found = settings.resolve(files, profile, overrides)
    if "JUPYTERHUB_API_URL" in caller.variables and not found.shared:
        own = [file for file in files if within(file.path, caller.home) or os.access(file.path, os.W_OK)]
        check_routes_within_ceiling(own, given := [file for file in files if file not in own])
        capping = (entry for file in given for entry in file.sections.get("ceiling", {}).get("allow_net", ()))
        found = replace(found, admin_presets=frozenset(entry for entry in capping if isinstance(entry, str)))
    if found.shared and not any("pool" in file.sections.get("gateway", {}) for file in files):
        found = replace(found, pool=0)  # a spare for each user would double what a class takes
    return found


def is_sandbox_only(caller: Caller) -> bool:
    """Each file counts by itself. A broken one counts if it may have said so: any other must not lock Jupyter up."""
    for path in (*system_files(), *caller.settings):
        data = None
        try:
            data = _read(path, required=path == caller.required_settings) or b""
            if schema.parse(path, data).sections.get("ceiling", {}).get("sandbox_only"):
                return True
        except SandboxError:
            if data is None or re.search(rb"(?im)^[^#\n]*sandbox.?only(?!\W*false)", data.replace(b"\0", b"")):
                return True
    return False


def _read(path: str, required: bool) -> bytes | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                raise OSError(0, "It is a pipe")
            return file.read(schema.MAX_FILE_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not required and not os.path.islink(path):
            return None
        # Going on without it could drop a ceiling or a deny rule.
        hint = "Create the file, or unset JUPYTER_SANDBOX_CONFIG." if required else "Make it readable, or remove it."
        raise SandboxError("bad_settings", f"Cannot read {path}: {error.strerror}.", hint) from None


def _refuse_if_guests_could_write(path: str, caller: Caller, marks: WriteHistory) -> None:
    environment = os.path.realpath(os.path.dirname(os.path.dirname(caller.python)))
    for form in (
        os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)),
        os.path.realpath(path),
    ):
        # The caller's own environment is read-only even where it lies in a workspace.
        if (folder := marks.folder_holding(form)) and not within(form, f"{environment}/etc"):
            raise SandboxError(
                "bad_settings",
                f"{path} is in {folder}, where sandboxed code has been able to write.",
                "Check the file, and move it to Jupyter's configuration folder (`jupyter --config-dir`).",
            )
