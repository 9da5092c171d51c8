"""The @apk preset: the repositories of Alpine's package manager."""

import os
import platform
import re
from collections.abc import Iterator

from ...wire.records import RUN_FOLDER
from . import base
from .base import ConfigFiles, Preset, PresetBuilder, PresetContext, list_folder

VARIABLES = ("NETRC", "HTTP_AUTH")
_GUEST_FOLDER = f"{RUN_FOLDER}/apk"
_SET = re.compile(r"set\s+(-default\s+)?([A-Za-z]\w*)=(\S*)")
_REPOSITORY = re.compile(r"((?:(?:ndx|v2|v3)\s+)?(?:@\S+\s+)?)([^\s@]\S*)(.*)")


def read(context: PresetContext, root: str = "") -> Preset:
    """Read the preset. `root` is the folder that holds the system's /etc and /lib."""
    builder = PresetBuilder(ConfigFiles("apk", context, "Correct them: see `man apk-repositories`."))
    # Of two lists with one name, the one in /etc hides the other.
    lists = {
        os.path.basename(path): path
        for folder in ("lib", "etc")
        for path in list_folder(f"{root}/{folder}/apk/repositories.d", ".list")
        if builder.config.is_trusted(path)
    }
    arch = builder.config.read_bytes(f"{root}/etc/apk/arch").decode(errors="replace").split() or [platform.machine()]
    variables = {"APK_ARCH": arch[0]}
    paths = [f"{root}/etc/apk/repositories", *sorted(lists.values())]
    lines = [line for path in paths for line in _add_repositories(builder, path, variables)]
    certificates = f"{root}/etc/apk/ca.pem"
    if builder.config.is_trusted(certificates):
        builder.trust(certificates)
    builder.preset.env["APK_CONFIG"] = f"{_GUEST_FOLDER}/config"
    builder.preset.files[f"{_GUEST_FOLDER}/config"] = f"repositories-file {_GUEST_FOLDER}/repositories\n"
    builder.preset.files[f"{_GUEST_FOLDER}/repositories"] = "".join(lines)
    return builder.finish(f"apk has no http or https repository on this machine. List one in {paths[0]}")


def _add_repositories(builder: PresetBuilder, path: str, variables: dict[str, str]) -> Iterator[str]:
    """Allow each repository in a file, and yield its line for the guest. Its `set` lines update `variables`."""
    for number, line in enumerate(map(str.strip, builder.config.read_text(path).split("\n")), 1):
        line = re.sub(r"(^|\s)#.*", "", line)
        if not line:
            continue
        try:
            line = re.sub(r"\$\{(\w+)\}", lambda match: variables[match[1]], line)
        except KeyError:
            raise builder.config.malformed(path, f"line {number} uses a variable that is not set") from None
        if setting := _SET.fullmatch(line):
            is_default, name, value = setting.groups()
            if not (is_default and name in variables):
                variables[name] = value
            continue
        match = _REPOSITORY.fullmatch(line)
        if not match or "/" not in match[2]:
            raise builder.config.malformed(path, f"line {number} is not of the form `[@TAG] URL`")
        before, url, after = match.groups()
        if base.is_remote(url):
            mirror = base.parse_mirror(url, path)
            login = builder.netrc_login(mirror) or _login_from_env(builder.config.context)
            folder = re.sub(r"[^/]+\.(adb|tar\.gz)/$", "", mirror.folder)
            yield f"{before}{builder.add_mirror(mirror, login, folder)}{after}\n"


def _login_from_env(context: PresetContext) -> base.Login | None:
    match = re.fullmatch(r"basic:[^:]*:([^:]*):(.+)", context.variables.get("HTTP_AUTH", ""), re.IGNORECASE)
    return base.basic_login(match[1], match[2]) if match else None
