"""@apk."""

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


def read(where: PresetContext, root: str = "") -> Preset:
    """`root` is where the system's files are."""
    builder = PresetBuilder(ConfigFiles("apk", where, "Correct them: see `man apk-repositories`."))
    # Of two lists with one name, the one in /etc hides the other.
    lists = {
        os.path.basename(path): path
        for folder in ("lib", "etc")
        for path in list_folder(f"{root}/{folder}/apk/repositories.d", ".list")
        if builder.sources.counts(path)
    }
    arch = builder.sources.data(f"{root}/etc/apk/arch").decode(errors="replace").split() or [platform.machine()]
    variables = {"APK_ARCH": arch[0]}
    paths = [f"{root}/etc/apk/repositories", *sorted(lists.values())]
    lines = [line for path in paths for line in _repositories(builder, path, variables)]
    if builder.sources.counts(certificates := f"{root}/etc/apk/ca.pem"):
        builder.trust(certificates)
    builder.preset.env["APK_CONFIG"] = f"{_GUEST_FOLDER}/config"
    builder.preset.files[f"{_GUEST_FOLDER}/config"] = f"repositories-file {_GUEST_FOLDER}/repositories\n"
    builder.preset.files[f"{_GUEST_FOLDER}/repositories"] = "".join(lines)
    return builder.finish(f"apk has no http or https repository on this machine. List one in {paths[0]}")


def _repositories(builder: PresetBuilder, path: str, variables: dict[str, str]) -> Iterator[str]:
    """Allow each, and give its line for the guest. What the file sets is added to `variables`."""
    for number, line in enumerate(map(str.strip, builder.sources.text(path).split("\n")), 1):
        if not (line := re.sub(r"(^|\s)#.*", "", line)):
            continue
        try:
            line = re.sub(r"\$\{(\w+)\}", lambda match: variables[match[1]], line)
        except KeyError:
            raise builder.sources.malformed(path, f"line {number} uses a variable that is not set") from None
        if setting := _SET.fullmatch(line):
            if not (setting[1] and setting[2] in variables):
                variables[setting[2]] = setting[3]
        elif not (match := _REPOSITORY.fullmatch(line)) or "/" not in match[2]:
            raise builder.sources.malformed(path, f"line {number} is not of the form `[@TAG] URL`")
        elif base.is_remote(match[2]):
            mirror = base.parse_mirror(match[2], path)
            login = builder.from_netrc(mirror) or _from_variable(builder.sources.where)
            folder = re.sub(r"[^/]+\.(adb|tar\.gz)/$", "", mirror.folder)
            yield f"{match[1]}{builder.add(mirror, login, folder)}{match[3]}\n"


def _from_variable(where: PresetContext) -> base.Login | None:
    match = re.fullmatch(r"basic:[^:]*:([^:]*):(.+)", where.variables.get("HTTP_AUTH", ""), re.IGNORECASE)
    return base.basic_login(match[1], match[2]) if match else None
