"""The @conda preset: the channels of conda, mamba and micromamba."""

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

VARIABLES = ("PATH", "CONDA_*", "MAMBA_*", "CONDARC", "MAMBARC", "NETRC", "XDG_CONFIG_HOME")
_GUEST_FILE = f"{RUN_FOLDER}/condarc.yaml"
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_TOKEN = re.compile(r"^(/conda)?/t/[^/]+")
_KEYS_WITHOUT_URLS = ("channel_priority", "ssl_verify")
_CHANNEL_TABLES = ("custom_channels", "custom_multichannels", "mirrored_channels")
_TIMEOUT = 10


class _Defaults(msgspec.Struct, frozen=True):
    """The channels that a tool uses when its settings name none."""

    channel_alias: str = ""
    default_channels: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()


def conda_root(context: PresetContext) -> str | None:
    """Return the base environment of an installed conda, or None."""
    above = re.sub(r"/envs/[^/]+$", "", context.prefix)
    program = base.find_program(
        "conda", context, [os.path.dirname(context.variables.get("CONDA_EXE", "")), f"{above}/bin"]
    )
    return program and os.path.dirname(os.path.dirname(program))


def _read_defaults(config: ConfigFiles) -> _Defaults:
    """Return the defaults of whichever tool is installed. They are empty if none is."""
    context = config.context
    if root := conda_root(context):
        for path in glob.glob(f"{glob.escape(root)}/lib/python3*/site-packages/conda/base/constants.py"):
            if found := _conda_defaults(config.read_bytes(path).decode(errors="replace")):
                return found
    for name in ("micromamba", "mamba"):
        program = base.find_program(name, context, [os.path.dirname(context.variables.get("MAMBA_EXE", ""))])
        if program and "mamba" in os.path.basename(program):
            with contextlib.suppress(OSError, subprocess.SubprocessError, msgspec.DecodeError):
                return _mamba_defaults(program)
    return _Defaults()


def _conda_defaults(source: str) -> _Defaults | None:
    """Find the defaults in conda's source. conda is not run, since it takes a second and runs its plugins."""
    alias = re.search(r"""^DEFAULT_CHANNEL_ALIAS\b[^=\n]*=\s*["']([^"']+)""", source, re.MULTILINE)
    channels = re.search(r"^DEFAULT_CHANNELS_UNIX\b[^=\n]*=\s*\(([^)]*)", source, re.MULTILINE)
    if not alias:
        return None
    return _Defaults(alias[1], tuple(re.findall(r"https://[^\"']+", channels[1] if channels else "")), ("defaults",))


@base.cache_until_changed
def _mamba_defaults(program: str) -> _Defaults:
    done = subprocess.run(
        [program, "config", "list", "--no-rc", "--no-env", "--all", "--json"],
        cwd="/",
        env={"HOME": "/nonexistent", "PATH": os.defpath},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT,
        check=True,
    )
    return msgspec.json.decode(done.stdout, type=_Defaults)


class _Settings(msgspec.Struct):
    channels: list[str] | None = None
    default_channels: list[str] | None = None
    channel_alias: str | None = None
    custom_channels: dict[str, str] | None = None
    custom_multichannels: dict[str, list[str]] | None = None
    mirrored_channels: dict[str, list[str]] | None = None
    channel_priority: str | bool | None = None
    ssl_verify: str | bool | None = None


def read(context: PresetContext) -> Preset:
    builder = _builder(context)
    merged: dict[str, Any] = {}
    layers = [
        (path, builder.config.read_document(path, msgspec.yaml.decode, _Settings)) for path in _settings_files(context)
    ]
    for origin, settings in (*layers, *_settings_from_env(context)):
        _merge(builder, merged, settings, origin)

    def allow(item: object) -> object:
        return builder.add_mirror(item, builder.netrc_login(item)) if isinstance(item, base.Mirror) else item

    guest = _map_items(merged, allow)
    for url in _defaults_in_use(guest, _read_defaults(builder.config)):
        allow(base.parse_mirror(url, "conda's defaults"))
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


def mentioned_variables(context: PresetContext) -> list[str]:
    config = _builder(context).config
    return [
        braced or bare
        for path in _settings_files(context)
        for braced, bare in _VARIABLE.findall(config.read_text(path))
    ]


def _builder(context: PresetContext) -> PresetBuilder:
    return PresetBuilder(ConfigFiles("conda", context, "Correct them: see `conda config --validate`."))


def _settings_files(context: PresetContext) -> list[str]:
    """Return the paths where settings may be, from the lowest precedence to the highest."""
    variables = context.variables
    home = context.home

    def inside(*folders: str | None) -> Iterable[str]:
        for folder in filter(None, folders):
            yield from (f"{folder}/.condarc", f"{folder}/condarc", *list_folder(f"{folder}/condarc.d", ".yml", ".yaml"))
            yield from (f"{folder}/.mambarc", f"{folder}/mambarc")

    config = variables.get("XDG_CONFIG_HOME") or f"{home}/.config"
    files = [
        *inside("/etc/conda", "/var/lib/conda", conda_root(context), variables.get("MAMBA_ROOT_PREFIX")),
        *inside(f"{config}/conda", f"{home}/.config/conda", f"{home}/.conda"),
        f"{home}/.condarc",
        *inside(f"{config}/mamba", f"{home}/.mamba"),
        f"{home}/.mambarc",
        *inside(variables.get("CONDA_PREFIX") or context.prefix),
        *(context.expand_home(variables.get(name, "")) for name in ("CONDARC", "MAMBARC")),
    ]
    return list(dict.fromkeys(files))


def _settings_from_env(context: PresetContext) -> Iterable[tuple[str, _Settings]]:
    for start in ("CONDA_", "MAMBA_"):
        for key in ("channels", "default_channels", "channel_alias", *_KEYS_WITHOUT_URLS):
            name = start + key.upper()
            if value := context.variables.get(name):
                parsed = [word.strip() for word in value.split(",")] if key.endswith("channels") else value
                yield name, msgspec.convert({key: parsed}, _Settings)


def _merge(builder: PresetBuilder, merged: dict[str, Any], settings: _Settings, origin: str) -> None:
    """Merge settings of higher precedence as conda does: join lists, merge tables, and replace anything else."""
    for key, value in msgspec.structs.asdict(settings).items():
        if value is not None and key not in _KEYS_WITHOUT_URLS:
            value = _map_items(value, lambda text: _parse_channel(builder, text, origin))
        if isinstance(value, list):
            merged[key] = list(dict.fromkeys((*value, *merged.get(key, ()))))
        elif isinstance(value, dict):
            merged[key] = merged.get(key, {}) | value
        elif value is not None:
            merged[key] = value


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each item in nested lists and tables. An item that becomes None is removed."""
    if isinstance(value, list):
        return [new for item in value if (new := _map_items(item, change)) is not None]
    if isinstance(value, dict):
        return {key: new for key, item in value.items() if (new := _map_items(item, change)) is not None}
    return change(value)


def _parse_channel(builder: PresetBuilder, text: str, origin: str) -> base.Mirror | str | None:
    """Return a mirror, or a channel's name. Return None for a channel that the guest cannot reach."""
    variables = builder.config.context.variables
    for braced, bare in _VARIABLE.findall(text):
        if braced and braced not in variables:
            builder.note_unset_variable(origin, braced)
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


def _defaults_in_use(guest: dict[str, Any], known: _Defaults) -> list[str]:
    """Return the default URLs that these settings still use. With only mirrors as channels, there are none."""
    channels = guest.get("channels") or known.channels
    members = [name for group in guest.get("custom_multichannels", {}).values() for name in group]
    names = {name for name in (*channels, *members, *guest.get("default_channels", ())) if not base.is_remote(name)}
    placed = {name for group in _CHANNEL_TABLES for name in guest.get(group, ())}
    names = {name for name in names if not {name, name.partition("/")[0]} & placed} - {"nodefaults"}
    used = list(known.default_channels) if "defaults" in names and "default_channels" not in guest else []
    if (used or names - {"defaults"}) and "channel_alias" not in guest:
        used.append(known.channel_alias)
    return [url for url in used if base.is_remote(url)]
