"""@conda, for conda, mamba and micromamba."""

import contextlib
import dataclasses
import glob
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ...wire.records import CA_BUNDLE, RUN_FOLDER
from . import base
from .base import ConfigFiles, Preset, PresetBuilder, PresetContext, list_folder

_TIMEOUT = 10


class Defaults(msgspec.Struct, frozen=True):
    channel_alias: str = ""
    default_channels: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()


def conda_root(where: PresetContext) -> str | None:
    """The base environment of an installed conda."""
    above = re.sub(r"/envs/[^/]+$", "", where.prefix)
    program = base.find_program("conda", where, [os.path.dirname(where.variables.get("CONDA_EXE", "")), f"{above}/bin"])
    return program and os.path.dirname(os.path.dirname(program))


def defaults(sources: ConfigFiles) -> Defaults:
    """Empty if none of the tools is installed."""
    where = sources.where
    if root := conda_root(where):
        for path in glob.glob(f"{glob.escape(root)}/lib/python3*/site-packages/conda/base/constants.py"):
            if found := _from_conda(sources.data(path).decode(errors="replace")):
                return found
    for name in ("micromamba", "mamba"):
        program = base.find_program(name, where, [os.path.dirname(where.variables.get("MAMBA_EXE", ""))])
        if program and "mamba" in os.path.basename(program):
            with contextlib.suppress(OSError, subprocess.SubprocessError, msgspec.DecodeError):
                return _from_mamba(program)
    return Defaults()


def _from_conda(source: str) -> Defaults | None:
    """Read, since conda takes a second to start and runs its plugins when it does."""
    alias = re.search(r"""^DEFAULT_CHANNEL_ALIAS\b[^=\n]*=\s*["']([^"']+)""", source, re.MULTILINE)
    channels = re.search(r"^DEFAULT_CHANNELS_UNIX\b[^=\n]*=\s*\(([^)]*)", source, re.MULTILINE)
    if not alias:
        return None
    return Defaults(alias[1], tuple(re.findall(r"https://[^\"']+", channels[1] if channels else "")), ("defaults",))


@base.cache_until_changed
def _from_mamba(program: str) -> Defaults:
    done = subprocess.run(
        [program, "config", "list", "--no-rc", "--no-env", "--all", "--json"],
        cwd="/",
        env={"HOME": "/nonexistent", "PATH": os.defpath},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT,
        check=True,
    )
    return msgspec.json.decode(done.stdout, type=Defaults)


VARIABLES = ("PATH", "CONDA_*", "MAMBA_*", "CONDARC", "MAMBARC", "NETRC", "XDG_CONFIG_HOME")
_GUEST_FILE = f"{RUN_FOLDER}/condarc.yaml"
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_TOKEN = re.compile(r"^(/conda)?/t/[^/]+")


class _Settings(msgspec.Struct):
    channels: list[str] | None = None
    default_channels: list[str] | None = None
    channel_alias: str | None = None
    custom_channels: dict[str, str] | None = None
    custom_multichannels: dict[str, list[str]] | None = None
    mirrored_channels: dict[str, list[str]] | None = None
    channel_priority: str | bool | None = None
    ssl_verify: str | bool | None = None


_PLAIN = ("channel_priority", "ssl_verify")
_GROUPS = ("custom_channels", "custom_multichannels", "mirrored_channels")


def read(where: PresetContext) -> Preset:
    builder = _builder(where)
    merged: dict[str, Any] = {}
    layers = [(path, builder.sources.document(path, msgspec.yaml.decode, _Settings)) for path in _files(where)]
    for origin, settings in (*layers, *_from_variables(where)):
        _merge(builder, merged, settings, origin)
    guest = _each(merged, lambda it: builder.add(it, builder.from_netrc(it)) if isinstance(it, base.Mirror) else it)
    for url in _defaults_in_use(guest, defaults(builder.sources)):
        mirror = base.parse_mirror(url, "conda's defaults")
        builder.add(mirror, builder.from_netrc(mirror))
    verify = str(guest.get("ssl_verify", ""))
    if "/" in verify:
        builder.trust(verify)
    guest["ssl_verify"] = False if verify.lower() in ("false", "no", "off", "0") else CA_BUNDLE
    if guest["ssl_verify"] is False:
        builder.skip_verification(["*"])
    builder.preset.env["CONDARC"] = _GUEST_FILE
    builder.preset.files[_GUEST_FILE] = json.dumps(guest, indent=2, ensure_ascii=False) + "\n"
    return builder.finish(
        "neither conda nor a channel's URL in its settings was found. "
        "Install conda or micromamba, set `channel_alias` in ~/.condarc"
    )


def mentioned_variables(where: PresetContext) -> list[str]:
    sources = _builder(where).sources
    return [braced or bare for path in _files(where) for braced, bare in _VARIABLE.findall(sources.text(path))]


def _builder(where: PresetContext) -> PresetBuilder:
    return PresetBuilder(ConfigFiles("conda", where, "Correct them: see `conda config --validate`."))


def _files(where: PresetContext) -> list[str]:
    """Weakest first."""
    variables, home = where.variables, where.home

    def inside(*folders: str | None) -> Iterable[str]:
        for folder in filter(None, folders):
            yield from (f"{folder}/.condarc", f"{folder}/condarc", *list_folder(f"{folder}/condarc.d", ".yml", ".yaml"))
            yield from (f"{folder}/.mambarc", f"{folder}/mambarc")

    config = variables.get("XDG_CONFIG_HOME") or f"{home}/.config"
    files = [
        *inside("/etc/conda", "/var/lib/conda", conda_root(where), variables.get("MAMBA_ROOT_PREFIX")),
        *inside(f"{config}/conda", f"{home}/.config/conda", f"{home}/.conda"),
        f"{home}/.condarc",
        *inside(f"{config}/mamba", f"{home}/.mamba"),
        f"{home}/.mambarc",
        *inside(variables.get("CONDA_PREFIX") or where.prefix),
        *(where.expand_home(variables.get(name, "")) for name in ("CONDARC", "MAMBARC")),
    ]
    return list(dict.fromkeys(files))


def _from_variables(where: PresetContext) -> Iterable[tuple[str, _Settings]]:
    for start in ("CONDA_", "MAMBA_"):
        for key in ("channels", "default_channels", "channel_alias", *_PLAIN):
            if value := where.variables.get(name := start + key.upper()):
                parsed = [word.strip() for word in value.split(",")] if key.endswith("channels") else value
                yield name, msgspec.convert({key: parsed}, _Settings)


def _merge(builder: PresetBuilder, merged: dict[str, Any], stronger: _Settings, origin: str) -> None:
    """As conda does: lists are joined, tables are merged, and anything else is replaced."""
    for key, value in msgspec.structs.asdict(stronger).items():
        if value is not None and key not in _PLAIN:
            value = _each(value, lambda text: _channel(builder, text, origin))
        if isinstance(value, list):
            merged[key] = list(dict.fromkeys((*value, *merged.get(key, ()))))
        elif isinstance(value, dict):
            merged[key] = merged.get(key, {}) | value
        elif value is not None:
            merged[key] = value


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same lists and tables with each item changed. One that becomes None is left out."""
    if isinstance(value, list):
        return [new for item in value if (new := _each(item, change)) is not None]
    if isinstance(value, dict):
        return {key: new for key, item in value.items() if (new := _each(item, change)) is not None}
    return change(value)


def _channel(builder: PresetBuilder, text: str, origin: str) -> base.Mirror | str | None:
    """A mirror or a channel's name. None for one that the guest could not reach."""
    variables = builder.sources.where.variables
    for braced, bare in _VARIABLE.findall(text):
        if braced and braced not in variables:
            builder.unset(origin, braced)
            return None
        if bare and bare not in variables:
            # Its name is not given, since it may be the rest of a password with a $ in it.
            builder.note(f"A channel in {origin} holds a $ that names no variable, and is taken as it is written.")
    text = _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)
    if not base.is_remote(text):
        return text if re.fullmatch(r"\w[\w./-]*", text) else None
    mirror = base.parse_mirror(text, origin)
    path, tokens = _TOKEN.subn(r"\1", mirror.path)
    return dataclasses.replace(mirror, path=path, had_token=mirror.had_token or bool(tokens))


def _defaults_in_use(guest: dict[str, Any], known: Defaults) -> list[str]:
    """With only mirrors among its channels, a tool gets none of its default hosts."""
    channels = guest.get("channels") or known.channels
    members = [name for group in guest.get("custom_multichannels", {}).values() for name in group]
    names = {name for name in (*channels, *members, *guest.get("default_channels", ())) if not base.is_remote(name)}
    placed = {name for group in _GROUPS for name in guest.get(group, ())}
    names = {name for name in names if not {name, name.partition("/")[0]} & placed} - {"nodefaults"}
    used = list(known.default_channels) if "defaults" in names and "default_channels" not in guest else []
    if (used or names - {"defaults"}) and "channel_alias" not in guest:
        used.append(known.channel_alias)
    return [url for url in used if base.is_remote(url)]
