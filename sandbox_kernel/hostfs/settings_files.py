"""Read a caller's sandbox.toml files, and warn about settings that the user wrote but that have no effect."""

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
from ..policy import schema
from ..policy.folders import within
from ..policy.schema import DEFAULT_PROFILE, SettingsFile
from ..policy.settings import Settings, check_routes_within_ceiling, resolve
from ..text import printable
from .write_history import WriteHistory

_FILE_NAME = "sandbox.toml"
_SIMILAR_NAME = re.compile(
    r"\.?(jupyter[-_.])?sandbox(es)?([-_.](kernel|config|settings))?(\.(toml?|tml|ya?ml|json|ini|cfg|conf|txt))+",
    re.IGNORECASE,
)


def lookalikes(files: Sequence[SettingsFile], profile: str) -> Iterator[tuple[SettingsFile, str, str]]:
    """Yield (file, name, likely name) for each profile whose name seems to misspell `profile` or "default".

    A profile that sets `inherit` is meant to be a separate one, since the default profile cannot set that.
    """
    for file in files:
        for name, keys in file.profiles.items():
            if name in (profile, DEFAULT_PROFILE) or not keys or "inherit" in keys:
                continue
            if _resembles_default(name.lower()):
                yield file, name, DEFAULT_PROFILE
            elif name.lower() == profile.lower():
                yield file, name, profile


def _resembles_default(name: str) -> bool:
    """Match "defaults" and "defualt", but not "default2" or "default-gpu"."""
    if not name.isalpha() or abs(len(name) - len(DEFAULT_PROFILE)) > 1:
        return False
    import difflib

    return difflib.SequenceMatcher(a=name, b=DEFAULT_PROFILE).ratio() > 0.85


def overridden(files: Sequence[SettingsFile], profile: str, settings: Settings) -> Iterator[str]:
    """Yield a warning for each restriction in these files that another setting undoes."""
    own = [file.profiles.get(profile, {}) for file in files]
    for key, merged in (("secrets", settings.profile.secrets), ("env", settings.profile.env)):
        if merged and any(keys.get(key) == {} for keys in own):
            yield printable(
                f"The empty `{key}` of the profile {profile} takes nothing away: tables are merged, so the sandbox "
                f"still has {', '.join(merged)}. To leave the default profile's out, set inherit = false."
            )
    inherited = [name for name in settings.profile.secrets if not any(name in keys.get("secrets", ()) for keys in own)]
    if inherited and not settings.profile.allow_net and any(keys.get("allow_net") == () for keys in own):
        yield printable(
            f"The profile {profile} has allow_net = [], but still reaches the hosts of the default profile's secrets "
            f"({', '.join(inherited)}). For no network at all, set inherit = false in it."
        )
    if settings.shared and settings.proxy:
        yield "network.proxy is not used: this sandbox's connections leave from the shared gateway."


def _check_profile_names(files: Sequence[SettingsFile], profile: str, caller: Caller) -> list[str]:
    """Return a warning for each profile whose name looks like a misspelling of one that `profile` takes settings from.

    If `profile` is the default and its own name is misspelled, raise SandboxError instead. A name that some kernel
    uses does not count as a misspelling.
    """
    warnings = []
    for file, name, likely in lookalikes(files, profile):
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


def _warn_about_unread_files(files: Sequence[SettingsFile], caller: Caller, workspace: str | None) -> list[str]:
    """Return a warning for each file that is not read, although its name or location suggests settings."""
    read = {os.path.realpath(path) for path in (*caller.settings, *(file.path for file in files))}
    right_path = caller.required_settings or os.path.join(_user_config_folder(caller), _FILE_NAME)
    warnings = [
        f"{path} is not read. Settings belong in {right_path}, where sandboxed code cannot change them."
        for path in _likely_wrong_paths(workspace, caller.home)
        if os.path.isfile(path)
        and os.path.realpath(path) not in read
        and os.path.dirname(path) != _user_config_folder(caller)
    ]
    for missing in set(caller.settings) - {file.path for file in files}:
        folder = os.path.dirname(missing)
        with contextlib.suppress(OSError):
            for name in filter(_SIMILAR_NAME.fullmatch, os.listdir(folder)):
                path = os.path.join(folder, name)
                if os.path.realpath(path) not in read:
                    warnings.append(f"{path} is not read. Settings are TOML, in a file named {missing}.")
    return sorted(map(printable, warnings))


def _user_config_folder(caller: Caller) -> str:
    """Return the user's own Jupyter configuration folder: ~/.jupyter, unless the caller uses another instead."""
    folders = [os.path.dirname(path) for path in caller.settings]
    usual = os.path.join(caller.home, ".jupyter")
    return usual if usual in folders or caller.required_settings or not folders else folders[-1]


def _likely_wrong_paths(workspace: str | None, home: str) -> set[str]:
    """Return where people put settings by mistake: in the notebook's folder, those above it, and the home folder."""
    folders = [home]
    if workspace:
        folders.append(workspace)
        folders += [str(folder) for folder in Path(workspace).parents if within(str(folder), home)]
    paths = {
        os.path.join(folder, name)
        for folder in folders
        for name in (_FILE_NAME, f".{_FILE_NAME}", f".jupyter/{_FILE_NAME}")
    }
    return paths | {os.path.join(home, ".config", name) for name in (_FILE_NAME, f"jupyter/{_FILE_NAME}")}


def _profiles_of_kernels(caller: Caller) -> Iterator[object]:
    """Yield the profile that each installed kernelspec names."""
    for folder in caller.jupyter_folders:
        for path in Path(folder).glob("kernels/*/kernel.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                yield json.loads(path.read_bytes())["metadata"]["kernel_provisioner"]["config"]["profile"]


def system_files() -> list[str]:
    """Return the paths of the system-wide settings files, weakest first."""
    return [os.path.join(folder, "sandbox.toml") for folder in reversed(SYSTEM_CONFIG_PATH)]


def in_order(paths: Sequence[str]) -> list[str]:
    """Return the system's files and then `paths`, weakest first. A repeated file keeps its strongest place."""
    return list(reversed(dict.fromkeys(reversed((*system_files(), *paths)))))


def load_settings(
    caller: Caller, profile: str, overrides: Mapping[str, object], history: WriteHistory
) -> tuple[Settings, list[str]]:
    """Return the settings, and the files that they came from."""
    files = _read_files(caller, history)
    return _resolve(files, caller, profile, overrides), [file.path for file in files]


def load_for_sandbox(request: CreateSandbox, caller: Caller, history: WriteHistory) -> Settings:
    """Load a sandbox's settings, with warnings about any that were meant for it but have no effect."""
    files = _read_files(caller, history)
    resolved = _resolve(files, caller, request.profile, request.overrides)
    warnings = (
        *_check_profile_names(files, request.profile, caller),
        *_warn_about_unread_files(files, caller, request.workspace),
        *overridden(files, request.profile, resolved),
    )
    return replace(resolved, warnings=warnings)


def _read_files(caller: Caller, history: WriteHistory) -> list[SettingsFile]:
    """Read the caller's files. The system's ceiling and quota apply even if the caller does not list their files."""
    files = []
    for path in in_order(caller.settings):
        data = _read(path, required=path == caller.required_settings)
        if data is not None:
            _refuse_if_guests_could_write(path, caller, history)
            file = schema.parse(path, data)
            if path not in caller.settings:
                limits = {section: file.sections.get(section, {}) for section in ("ceiling", "quota")}
                file = replace(file, profiles={}, sections=limits)
            files.append(file)
    return files


def _resolve(files: Sequence[SettingsFile], caller: Caller, profile: str, overrides: Mapping[str, object]) -> Settings:
    resolved = resolve(files, profile, overrides)
    if "JUPYTERHUB_API_URL" in caller.variables and not resolved.shared:
        user_files = [file for file in files if within(file.path, caller.home) or os.access(file.path, os.W_OK)]
        admin_files = [file for file in files if file not in user_files]
        check_routes_within_ceiling(user_files, admin_files)
        allowed = (entry for file in admin_files for entry in file.sections.get("ceiling", {}).get("allow_net", ()))
        resolved = replace(resolved, admin_presets=frozenset(entry for entry in allowed if isinstance(entry, str)))
    if resolved.shared and not any("pool" in file.sections.get("gateway", {}) for file in files):
        resolved = replace(resolved, pool=0)  # a warm box for each user would double what a class uses
    return resolved


def is_sandbox_only(caller: Caller) -> bool:
    """Return True if any settings file sets `sandbox_only` in its ceiling.

    An unreadable file counts as setting it. An invalid file counts only if its text seems to set it, so that an
    unrelated mistake does not lock the user out of Jupyter.
    """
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
    """Return a settings file's content, or None if an optional file does not exist."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                raise OSError(0, "It is a pipe")
            return file.read(schema.MAX_FILE_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not required and not os.path.islink(path):
            return None
        # To continue without the file could drop a ceiling or a deny rule.
        hint = "Create the file, or unset JUPYTER_SANDBOX_CONFIG." if required else "Make it readable, or remove it."
        raise SandboxError("bad_settings", f"Cannot read {path}: {error.strerror}.", hint) from None


def _refuse_if_guests_could_write(path: str, caller: Caller, history: WriteHistory) -> None:
    environment = os.path.realpath(os.path.dirname(os.path.dirname(caller.python)))
    for location in (
        os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)),
        os.path.realpath(path),
    ):
        # The caller's own environment is read-only even where it lies in a workspace.
        if (folder := history.folder_holding(location)) and not within(location, f"{environment}/etc"):
            raise SandboxError(
                "bad_settings",
                f"{path} is in {folder}, where sandboxed code has been able to write.",
                "Check the file, and move it to Jupyter's configuration folder (`jupyter --config-dir`).",
            )
