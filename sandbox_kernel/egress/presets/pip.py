"""@pip: pip's indexes, and through `uv`, uv's."""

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


def add_index(builder: PresetBuilder, mirror: Mirror, login: Login | None = None) -> str:
    """Allow an index or a page of links, and return its URL for the guest."""
    # An index keeps its files beside its `simple` folder, and a page of links beside itself.
    folder = re.sub(r"(?<=/)(\+?simple|[^/]+\.html?)/$", "", mirror.folder)
    url = builder.add(mirror, login or builder.from_netrc(mirror), folder)
    if (default := default_rules())[0].target == mirror.endpoint.host:
        builder.allow(default)
    return url


def default_rules() -> list[Rule]:
    """For the index that both tools use unless told otherwise, and for the host of its files."""
    # Imported here because it is not public, and its absence should break nothing but this preset.
    from pip._internal.models.index import PyPI

    return [Rule(host, 443, mirror=True) for host in (PyPI.netloc, PyPI.file_storage_domain)]


_GUEST_FOLDER = f"{RUN_FOLDER}/xdg"
_UV_COPIED = ("UV_INDEX_STRATEGY", "UV_INSECURE_HOST", "UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES")
_INDEX_VARIABLES = {"UV_DEFAULT_INDEX": True, "UV_INDEX": False, "UV_EXTRA_INDEX_URL": False, "UV_INDEX_URL": True}
"""Strongest first, each with whether it replaces the default index."""
_TRUE = ("1", "true", "yes", "on", "y", "t")


class _Index(msgspec.Struct, omit_defaults=True):
    """Without `authenticate`, which would make the guest's uv insist on a password."""

    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False
    format: str | None = None


class _Table(msgspec.Struct, rename="kebab", omit_defaults=True):
    index: list[_Index] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    no_index: bool | None = None
    index_strategy: str | None = None
    allow_insecure_host: list[str] = []
    pip: "_Table | None" = None


def extend(preset: Preset, where: PresetContext, pip: Mapping[str, str]) -> Preset:
    """`pip` holds the options of the guest's pip, which stand in for those that uv lacks."""
    builder = PresetBuilder(ConfigFiles("uv", where, "Correct them: `uv cache dir` shows the fault."), preset)
    preset.env |= {name: where.variables[name] for name in _UV_COPIED if where.variables.get(name)}
    guest = _Table()
    _take_variables(builder, guest)
    for path, table in _tables(builder.sources):
        _take_table(builder, guest, table, path)
    _fall_back_on_pip(guest, pip)
    builder.skip_verification([*guest.allow_insecure_host, *where.variables.get("UV_INSECURE_HOST", "").split()])
    if settings := msgspec.to_builtins(guest):
        # As the system's settings, so that a project's own still come first.
        preset.env["XDG_CONFIG_DIRS"] = f"{_GUEST_FOLDER}:/etc/xdg"
        preset.files[f"{_GUEST_FOLDER}/uv/uv.toml"] = base.to_toml(settings)
    return builder.finish()


def _tables(sources: ConfigFiles) -> Iterator[tuple[str, _Table]]:
    """Strongest first."""
    variables = sources.where.variables
    if named := variables.get("UV_CONFIG_FILE"):
        files = [sources.where.expand_home(named)]
    elif variables.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    else:
        files = [f"{variables.get('XDG_CONFIG_HOME') or sources.where.home + '/.config'}/uv/uv.toml"]
        if variables.get("UV_NO_SYSTEM_CONFIG", "").lower() not in _TRUE:
            folders = (*(variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc")
            files += [path for folder in folders if sources.counts(path := f"{folder}/uv/uv.toml")][:1]
    tables = [(path, sources.document(path, msgspec.toml.decode, _Table)) for path in files]
    yield from ((path, table.pip) for path, table in tables if table.pip)
    yield from tables


def _take_variables(builder: PresetBuilder, guest: _Table) -> None:
    """They stay variables too, so that they still come before a project's settings."""
    variables, env = builder.sources.where.variables, builder.preset.env
    for variable, default in _INDEX_VARIABLES.items():
        written = (re.fullmatch(r"(?:([\w.-]+)=)?(.*)", word) for word in variables.get(variable, "").split())
        indexes = [_Index(match[2], match[1], default) for match in written if match]
        if taken := _take_indexes(builder, guest, indexes, variable):
            env[variable] = " ".join(f"{index.name}={index.url}" if index.name else index.url for index in taken)
    if links := _links(builder, variables.get("UV_FIND_LINKS", "").split(","), "UV_FIND_LINKS"):
        env["UV_FIND_LINKS"] = ",".join(links)


def _take_table(builder: PresetBuilder, guest: _Table, table: _Table, path: str) -> None:
    older = [*map(_Index, table.extra_index_url), *([_Index(table.index_url, default=True)] if table.index_url else [])]
    _take_indexes(builder, guest, [*table.index, *older], path)
    guest.find_links += _links(builder, table.find_links, path)
    guest.allow_insecure_host += table.allow_insecure_host
    guest.index_strategy = guest.index_strategy or table.index_strategy
    guest.no_index = table.no_index if guest.no_index is None else guest.no_index


def _take_indexes(builder: PresetBuilder, guest: _Table, indexes: Iterable[_Index], origin: str) -> list[_Index]:
    """Those that no stronger one replaces, as the guest gets them."""
    first = len(guest.index)
    for index in indexes:
        replaced = any((index.default and it.default) or (index.name and index.name == it.name) for it in guest.index)
        if base.is_remote(index.url) and not replaced:
            login = _named_login(index.name, builder.sources.where.variables) if index.name else None
            url = add_index(builder, base.parse_mirror(index.url, origin), login)
            guest.index.append(msgspec.structs.replace(index, url=url))
    return guest.index[first:]


def _links(builder: PresetBuilder, pages: Iterable[str], origin: str) -> list[str]:
    return [add_index(builder, base.parse_mirror(url, origin)) for url in map(str.strip, pages) if base.is_remote(url)]


def _named_login(name: str, variables: Mapping[str, str]) -> base.Login | None:
    start = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    user, password = variables.get(f"{start}_USERNAME", ""), variables.get(f"{start}_PASSWORD", "")
    return base.basic_login(user, password) if user or password else None


def _fall_back_on_pip(guest: _Table, pip: Mapping[str, str]) -> None:
    if not guest.index and not guest.find_links:
        guest.index = [*map(_Index, pip.get("extra-index-url", "").split())]
        guest.find_links = pip.get("find-links", "").split()
        if guest.no_index is None and pip.get("no-index", "").lower() in _TRUE:
            guest.no_index = True
    if "index-url" in pip and not any(index.default for index in guest.index):
        guest.index.append(_Index(pip["index-url"], default=True))
    guest.allow_insecure_host += pip.get("trusted-host", "").split()


VARIABLES = ("PIP_*", "UV_*", "NETRC", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")
_COPIED = ("trusted-host", "timeout", "retries", "no-index", "disable-pip-version-check")


def read(where: PresetContext) -> Preset:
    builder = PresetBuilder(ConfigFiles("pip", where, "Correct them: see `pip config debug`."))
    options, origins = _options(builder.sources)
    builder.trust(options.get("cert", ""))
    guest = {key: options[key] for key in _COPIED if key in options}
    for key in ("index-url", "extra-index-url", "find-links"):
        mirrors = [base.parse_mirror(url, origins[key]) for url in options.get(key, "").split() if base.is_remote(url)]
        if mirrors:
            guest[key] = " ".join(add_index(builder, mirror) for mirror in mirrors)
    if "index-url" not in options:
        builder.allow(default_rules())
    builder.preset.env = {"PIP_" + key.upper().replace("-", "_"): value for key, value in guest.items()}
    return extend(builder.finish(), where, guest)


def pip_files(home: str, prefix: str, variables: Mapping[str, str]) -> list[str]:
    """Where pip looks for its settings, weakest first."""
    named = variables.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    files = [f"{folder}/pip/pip.conf" for folder in (variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    on_a_mac = ["/Library/Application Support/pip/pip.conf"] * (sys.platform == "darwin")
    files += [*on_a_mac, "/etc/pip.conf"]
    if not (named and os.path.exists(named)):
        files += [
            f"{home}/.pip/pip.conf",
            *(home + path for path in on_a_mac),
            f"{variables.get('XDG_CONFIG_HOME') or home + '/.config'}/pip/pip.conf",
        ]
    return [path for path in (*files, f"{prefix}/pip.conf", named) if path and os.path.isabs(path)]


def _options(sources: ConfigFiles) -> tuple[dict[str, str], dict[str, str]]:
    """Each option's value, and the file or variable that it is from."""
    where = sources.where
    sections: dict[str, dict[str, tuple[str, str]]] = {"global": {}, "install": {}}
    for path in pip_files(where.home, where.prefix, where.variables):
        if not (text := sources.text(path)):
            continue
        parser = configparser.RawConfigParser()
        try:
            parser.read_string(text)
        except configparser.Error:
            raise sources.malformed(path, "the syntax is wrong") from None
        for name, found in sections.items():
            if parser.has_section(name):
                found.update((_key(key), (value, path)) for key, value in parser.items(name))
    from_env = {_key(name[4:]): (value, name) for name, value in where.variables.items() if name.startswith("PIP_")}
    merged = {key: pair for layer in (*sections.values(), from_env) for key, pair in layer.items() if pair[0]}
    return {key: pair[0] for key, pair in merged.items()}, {key: pair[1] for key, pair in merged.items()}


def _key(written: str) -> str:
    key = written.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(key, key)
