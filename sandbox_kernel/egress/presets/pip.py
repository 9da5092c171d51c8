"""The @pip preset: the indexes of pip and of uv."""

import configparser
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from ...policy.rules import Rule
from ...wire.records import RUN_FOLDER
from . import base
from .base import ConfigFiles, Login, Mirror, Preset, PresetBuilder, PresetContext

VARIABLES = ("PIP_*", "UV_*", "NETRC", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")
_PIP_COPIED = ("trusted-host", "timeout", "retries", "no-index", "disable-pip-version-check")
_GUEST_FOLDER = f"{RUN_FOLDER}/xdg"
_UV_COPIED = ("UV_INDEX_STRATEGY", "UV_INSECURE_HOST", "UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES")
_UV_INDEX_VARIABLES = {"UV_DEFAULT_INDEX": True, "UV_INDEX": False, "UV_EXTRA_INDEX_URL": False, "UV_INDEX_URL": True}
"""From the highest precedence to the lowest, each with whether it replaces the default index."""
_TRUE = ("1", "true", "yes", "on", "y", "t")


def _add_index(builder: PresetBuilder, mirror: Mirror, login: Login | None = None) -> str:
    """Allow an index or a page of links, and return its URL for the guest."""
    # An index keeps its files beside its `simple` folder, and a page of links beside itself.
    folder = re.sub(r"(?<=/)(\+?simple|[^/]+\.html?)/$", "", mirror.folder)
    url = builder.add_mirror(mirror, login or builder.netrc_login(mirror), folder)
    default = _default_rules()
    if default[0].target == mirror.endpoint.host:
        builder.allow(default)
    return url


def _default_rules() -> list[Rule]:
    """Return the rules for the default index of both tools, and for the host of its files."""
    # Imported here because it is not public, and its absence should break nothing but this preset.
    from pip._internal.models.index import PyPI

    return [Rule(host, 443, mirror=True) for host in (PyPI.netloc, PyPI.file_storage_domain)]


class _UvIndex(msgspec.Struct, omit_defaults=True):
    """An index in uv.toml. `authenticate` is left out, since it would make the guest's uv insist on a password."""

    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False
    format: str | None = None


class _UvSettings(msgspec.Struct, rename="kebab", omit_defaults=True):
    index: list[_UvIndex] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    no_index: bool | None = None
    index_strategy: str | None = None
    allow_insecure_host: list[str] = []
    pip: "_UvSettings | None" = None


def _add_uv(preset: Preset, context: PresetContext, pip: Mapping[str, str]) -> Preset:
    """Add uv's settings to pip's preset. `pip` holds the options of the guest's pip, for any that uv lacks."""
    builder = PresetBuilder(ConfigFiles("uv", context, "Correct them: `uv cache dir` shows the fault."), preset)
    preset.env |= {name: context.variables[name] for name in _UV_COPIED if context.variables.get(name)}
    guest = _UvSettings()
    _merge_uv_env(builder, guest)
    for path, table in _read_uv_settings(builder.config):
        _merge_uv_settings(builder, guest, table, path)
    _fall_back_on_pip(guest, pip)
    builder.skip_verification([*guest.allow_insecure_host, *context.variables.get("UV_INSECURE_HOST", "").split()])
    if settings := msgspec.to_builtins(guest):
        # Given as the system's settings, so that a project's own still override them.
        preset.env["XDG_CONFIG_DIRS"] = f"{_GUEST_FOLDER}:/etc/xdg"
        preset.files[f"{_GUEST_FOLDER}/uv/uv.toml"] = base.to_toml(settings)
    return builder.finish()


def _read_uv_settings(config: ConfigFiles) -> Iterator[tuple[str, _UvSettings]]:
    """Yield each table of uv's settings with its file, from the highest precedence to the lowest."""
    variables = config.context.variables
    if named := variables.get("UV_CONFIG_FILE"):
        files = [config.context.expand_home(named)]
    elif variables.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    else:
        files = [f"{variables.get('XDG_CONFIG_HOME') or config.context.home + '/.config'}/uv/uv.toml"]
        if variables.get("UV_NO_SYSTEM_CONFIG", "").lower() not in _TRUE:
            folders = (*(variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc")
            candidates = (f"{folder}/uv/uv.toml" for folder in folders)
            files += [path for path in candidates if config.is_trusted(path)][:1]
    tables = [(path, config.read_document(path, msgspec.toml.decode, _UvSettings)) for path in files]
    yield from ((path, table.pip) for path, table in tables if table.pip)
    yield from tables


def _merge_uv_env(builder: PresetBuilder, guest: _UvSettings) -> None:
    """Add the indexes in uv's env. The guest gets them as env too, so that they override a project's settings."""
    variables = builder.config.context.variables
    env = builder.preset.env
    for variable, default in _UV_INDEX_VARIABLES.items():
        written = (re.fullmatch(r"(?:([\w.-]+)=)?(.*)", word) for word in variables.get(variable, "").split())
        indexes = [_UvIndex(match[2], match[1], default) for match in written if match]
        if taken := _merge_uv_indexes(builder, guest, indexes, variable):
            env[variable] = " ".join(f"{index.name}={index.url}" if index.name else index.url for index in taken)
    if links := _add_link_pages(builder, variables.get("UV_FIND_LINKS", "").split(","), "UV_FIND_LINKS"):
        env["UV_FIND_LINKS"] = ",".join(links)


def _merge_uv_settings(builder: PresetBuilder, guest: _UvSettings, table: _UvSettings, path: str) -> None:
    indexes = [*table.index, *map(_UvIndex, table.extra_index_url)]
    if table.index_url:
        indexes.append(_UvIndex(table.index_url, default=True))
    _merge_uv_indexes(builder, guest, indexes, path)
    guest.find_links += _add_link_pages(builder, table.find_links, path)
    guest.allow_insecure_host += table.allow_insecure_host
    guest.index_strategy = guest.index_strategy or table.index_strategy
    guest.no_index = table.no_index if guest.no_index is None else guest.no_index


def _merge_uv_indexes(
    builder: PresetBuilder, guest: _UvSettings, indexes: Iterable[_UvIndex], origin: str
) -> list[_UvIndex]:
    """Add the indexes that no earlier one overrides, and return them as the guest gets them."""
    first = len(guest.index)
    for index in indexes:
        replaced = any((index.default and it.default) or (index.name and index.name == it.name) for it in guest.index)
        if base.is_remote(index.url) and not replaced:
            login = _named_login(index.name, builder.config.context.variables) if index.name else None
            url = _add_index(builder, base.parse_mirror(index.url, origin), login)
            guest.index.append(msgspec.structs.replace(index, url=url))
    return guest.index[first:]


def _add_link_pages(builder: PresetBuilder, pages: Iterable[str], origin: str) -> list[str]:
    return [_add_index(builder, base.parse_mirror(url, origin)) for url in map(str.strip, pages) if base.is_remote(url)]


def _named_login(name: str, variables: Mapping[str, str]) -> base.Login | None:
    prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    user = variables.get(f"{prefix}_USERNAME", "")
    password = variables.get(f"{prefix}_PASSWORD", "")
    return base.basic_login(user, password) if user or password else None


def _fall_back_on_pip(guest: _UvSettings, pip: Mapping[str, str]) -> None:
    if not guest.index and not guest.find_links:
        guest.index = [*map(_UvIndex, pip.get("extra-index-url", "").split())]
        guest.find_links = pip.get("find-links", "").split()
        if guest.no_index is None and pip.get("no-index", "").lower() in _TRUE:
            guest.no_index = True
    if "index-url" in pip and not any(index.default for index in guest.index):
        guest.index.append(_UvIndex(pip["index-url"], default=True))
    guest.allow_insecure_host += pip.get("trusted-host", "").split()


def read(context: PresetContext) -> Preset:
    builder = PresetBuilder(ConfigFiles("pip", context, "Correct them: see `pip config debug`."))
    options, origins = _read_pip_options(builder.config)
    builder.trust(options.get("cert", ""))
    guest = {key: options[key] for key in _PIP_COPIED if key in options}
    for key in ("index-url", "extra-index-url", "find-links"):
        mirrors = [base.parse_mirror(url, origins[key]) for url in options.get(key, "").split() if base.is_remote(url)]
        if mirrors:
            guest[key] = " ".join(_add_index(builder, mirror) for mirror in mirrors)
    if "index-url" not in options:
        builder.allow(_default_rules())
    builder.preset.env = {"PIP_" + key.upper().replace("-", "_"): value for key, value in guest.items()}
    return _add_uv(builder.finish(), context, guest)


def pip_files(home: str, prefix: str, variables: Mapping[str, str]) -> list[str]:
    """Return the paths where pip looks for its settings, from the lowest precedence to the highest."""
    named = variables.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    files = [f"{folder}/pip/pip.conf" for folder in (variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    on_a_mac = ["/Library/Application Support/pip/pip.conf"] if sys.platform == "darwin" else []
    files += [*on_a_mac, "/etc/pip.conf"]
    if not (named and os.path.exists(named)):
        files += [
            f"{home}/.pip/pip.conf",
            *(home + path for path in on_a_mac),
            f"{variables.get('XDG_CONFIG_HOME') or home + '/.config'}/pip/pip.conf",
        ]
    return [path for path in (*files, f"{prefix}/pip.conf", named) if path and os.path.isabs(path)]


def _read_pip_options(config: ConfigFiles) -> tuple[dict[str, str], dict[str, str]]:
    """Return each option's value, and the file or environment variable that each is from."""
    context = config.context
    sections: dict[str, dict[str, tuple[str, str]]] = {"global": {}, "install": {}}
    for path in pip_files(context.home, context.prefix, context.variables):
        if not (text := config.read_text(path)):
            continue
        parser = configparser.RawConfigParser()
        try:
            parser.read_string(text)
        except configparser.Error:
            raise config.malformed(path, "the syntax is wrong") from None
        for name, found in sections.items():
            if parser.has_section(name):
                found.update((_normal_key(key), (value, path)) for key, value in parser.items(name))
    from_env = {
        _normal_key(name[4:]): (value, name) for name, value in context.variables.items() if name.startswith("PIP_")
    }
    merged = {key: pair for layer in (*sections.values(), from_env) for key, pair in layer.items() if pair[0]}
    return {key: pair[0] for key, pair in merged.items()}, {key: pair[1] for key, pair in merged.items()}


def _normal_key(written: str) -> str:
    key = written.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(key, key)
