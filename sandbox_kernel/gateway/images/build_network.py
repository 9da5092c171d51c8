"""What a build step or a builder box needs in order to use a sandbox's network. None of it stays in the image.

A step may run as root, so it gets no placeholders and none of the variables that a guest has set.
"""

import contextlib
import platform
import posixpath
import shlex
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from ...egress import trust
from ...engines import text_member
from ...policy.folders import within
from ...wire import records
from ..network.guest_config import GuestNetworkConfig
from ..network.network import Network
from . import tar_stream

_SCRIPT = f"{records.RUN_FOLDER}/step.sh"
_APT_SETTINGS = f"{records.RUN_FOLDER}/step-apt.conf"
_MANAGER_VARIABLES = ("APT_CONFIG", "APK_CONFIG")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_RELEASE = '"$(. /etc/os-release 2>/dev/null && echo "$ID $VERSION_ID")"'


def step_config(network: Network, own: Mapping[str, str], image_env: Mapping[str, str]) -> GuestNetworkConfig:
    """Build a step's network configuration. `own` holds extra variables.

    A preset does not override those, nor the ones in `image_env`.
    """
    assert network.gate.authority
    usual = GuestNetworkConfig.of(network.rules, network.rule_overrides, image_env, network.gate.authority, {})
    env = dict(usual.variables)
    files = {path: text for path, text in usual.files.items() if within(path, records.RUN_FOLDER)}
    files[_APT_SETTINGS] = f'Acquire::https::CaInfo "{records.CA_BUNDLE}";\n'
    managers = {name: env.pop(name) for name in _MANAGER_VARIABLES if name in env}
    env |= {**own, **{name: value for name, value in network.plan.env.items() if name.lower() in _PROXY_VARIABLES}}
    env |= dict.fromkeys(trust.GUEST_VARIABLES, records.CA_BUNDLE)
    if "APT_CONFIG" not in image_env:
        env["APT_CONFIG"] = _APT_SETTINGS
    lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    if managers and (release := _host_release()):
        lines += [f"if [ {_RELEASE} = {shlex.quote(release)} ]; then", *_use_host_mirrors(managers, files), "fi"]
    files[_SCRIPT] = "\n".join([*lines, 'exec "$@"', ""])
    return GuestNetworkConfig({}, files, usual.mirrors)


def command(argv: Sequence[str]) -> list[str]:
    """Wrap a command in the script that sets the network's variables."""
    return ["/bin/sh", _SCRIPT, *argv]


def members(config: GuestNetworkConfig) -> Iterator[bytes]:
    """Yield the configuration's files as the members of a tar archive."""
    files = {posixpath.relpath(path, records.RUN_FOLDER): text for path, text in config.files.items()}
    for folder in sorted({str(folder) for path in files for folder in PurePosixPath(path).parents} - {"."}):
        yield tar_stream.header(folder, tarfile.DIRTYPE, 0o777)
    for path, text in files.items():
        yield text_member(path, text)


def _use_host_mirrors(managers: Mapping[str, str], files: dict[str, str]) -> Iterator[str]:
    """Yield the script's lines that replace the distribution's sources with the host's mirrors, and add their files.

    They run only in an image of the host's own release. The image's other sources stay.
    """
    if "APT_CONFIG" in managers:
        etc = posixpath.dirname(managers["APT_CONFIG"])
        places = {"sourcelist": "sources.list", "sourceparts": "sources.list.d", "trustedparts": "trusted.gpg.d"}
        settings = "".join(f'Dir::Etc::{key} "{etc}/{name}";\n' for key, name in places.items())
        files[f"{etc}/step.conf"] = files[_APT_SETTINGS] + settings
        files[f"{etc}/trusted.gpg.d/.keep"] = ""
        yield f"export APT_CONFIG={etc}/step.conf"
        yield "for file in /etc/apt/sources.list.d/* /etc/apt/trusted.gpg.d/*; do"
        yield "  case $file in */debian.sources | */ubuntu.sources | *'*') continue; esac"
        yield f'  ln -s "$file" "{etc}/${{file#/etc/apt/}}" 2>/dev/null'
        yield "done"
    if "APK_CONFIG" in managers:
        yield f"export APK_CONFIG={managers['APK_CONFIG']}"


def _host_release() -> str | None:
    with contextlib.suppress(OSError):
        found = platform.freedesktop_os_release()
        return f"{found['ID']} {found.get('VERSION_ID', '')}"
    return None
