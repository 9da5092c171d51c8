"""The secrets that a profile names, with their values."""

import os
from collections.abc import Callable

from ..api.messages import Caller
from ..egress.vault import Secret
from ..errors import SandboxError
from ..policy.folders import with_home
from ..policy.secrets import MAX_VALUE_BYTES, SecretSetting, read_value
from ..policy.settings import Profile
from ..text import printable


def sources(profile: Profile) -> dict[str, str | list[str]]:
    """Those that the client fetches."""
    return {
        name: setting.from_env or list(setting.from_command or ())
        for name, setting in profile.secrets.items()
        if not setting.from_file
    }


def plan_secrets(profile: Profile, caller: Caller, is_private: Callable[[str], bool]) -> dict[str, Secret]:
    """`is_private` says whether a file is one that guests can neither read nor write."""
    readable = {name: caller.variables.get(name, "") for name in profile.pass_env} | dict(profile.env)
    found = {}
    for name, setting in profile.secrets.items():
        try:
            value = read_value(
                _file(setting.from_file, caller, is_private) if setting.from_file else caller.secrets.get(name, "")
            )
            for variable, text in readable.items():
                if variable in (name, setting.from_env) or text.strip() == value:
                    raise ValueError(f"{variable} is in `env` or `pass_env` too, where the code can read it")
        except ValueError as error:
            message = printable(f"The secret {name}, from {_source(setting)}, cannot be used: {error}.")
            raise SandboxError("bad_settings", message, "Correct that, or take it out of sandbox.toml.") from None
        found[name] = Secret(setting.scope, value, _source(setting))
    return found


def _source(setting: SecretSetting) -> str:
    return f"the variable {setting.from_env}" if setting.from_env else "a file" if setting.from_file else "a command"


def _file(written: str, caller: Caller, is_private: Callable[[str], bool]) -> str:
    path = with_home(written, caller.home)
    if not is_private(path):
        raise ValueError(f"sandboxed code can reach {path}, so move it elsewhere")
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8-sig", errors="replace") as file:
            return file.read(2 * MAX_VALUE_BYTES)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from None
