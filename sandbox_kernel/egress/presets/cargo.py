"""The @cargo preset: the registries of Rust's package manager."""

import contextlib
import dataclasses
import mmap
import os
import re
from collections.abc import Mapping

import msgspec

from ...errors import SandboxError
from ...policy.folders import LAYER
from ...policy.hosts import is_localhost
from ...policy.rules import rule_for
from . import base
from .base import STAND_IN_TOKEN, ConfigFiles, Preset, PresetBuilder, PresetContext, list_folder

VARIABLES = ("PATH", "CARGO_HOME", "CARGO_REGISTRIES_*", "CARGO_REGISTRY_DEFAULT", "CARGO_HTTP_CAINFO", "RUSTUP_HOME")
# Not ~/.cargo, which in the guest may lead to a mount of the user's own.
_GUEST_HOME = f"{LAYER}/cargo"
_SPARSE = "sparse+"
_MAIN = "crates-io"


class _Registry(msgspec.Struct):
    index: str | None = None
    token: str | None = None


class _Source(msgspec.Struct, rename="kebab"):
    registry: str | None = None
    replace_with: str | None = None


class _RegistryTable(msgspec.Struct):
    """The `[registry]` table. Its `token` is not read, since that one is for publishing."""

    default: str | None = None


class _Http(msgspec.Struct):
    cainfo: str = ""


class _Settings(msgspec.Struct):
    registries: dict[str, _Registry] = {}
    source: dict[str, _Source] = {}
    registry: _RegistryTable = msgspec.field(default_factory=_RegistryTable)
    http: _Http = msgspec.field(default_factory=_Http)


class _IndexConfig(msgspec.Struct):
    dl: str


def read(context: PresetContext) -> Preset:
    builder = PresetBuilder(ConfigFiles("cargo", context, "Correct them: see Configuration in the Cargo Book."))
    home = context.variables.get("CARGO_HOME") or f"{context.home}/.cargo"
    path, settings = _read_settings(builder.config, f"{home}/config")
    _, stored = _read_settings(builder.config, f"{home}/credentials")
    registries: dict[str, dict[str, str]] = {}
    for name, (index, origin) in _indexes(settings, path, context.variables).items():
        tokens = (known.registries[name].token for known in (stored, settings) if name in known.registries)
        token = context.variables.get(_variable_name(name, "TOKEN")) or next(filter(None, tokens), None)
        if url := _add_registry(builder, home, index, origin, token):
            registries[name] = {"index": url}
            if token:
                registries[name]["token"] = STAND_IN_TOKEN
    guest: dict[str, object] = {"registries": registries}
    source = _final_source(builder.config, settings, path)
    if source == _MAIN:
        if default := _default_index(builder.config, home):
            _add_registry(builder, home, default, "cargo's defaults", None)
    elif source in registries:
        guest["source"] = {_MAIN: {"replace-with": source}}
    elif source in settings.source and (
        url := _add_registry(builder, home, settings.source[source].registry or "", path, None)
    ):
        guest["source"] = {_MAIN: {"replace-with": source}, source: {"registry": url}}
    chosen = context.variables.get("CARGO_REGISTRY_DEFAULT") or settings.registry.default
    registry: dict[str, object] = {"global-credential-providers": ["cargo:token"]}
    if chosen in registries:
        registry["default"] = chosen
    guest["registry"] = registry
    cainfo = settings.http.cainfo and os.path.join(os.path.dirname(home), settings.http.cainfo)
    builder.trust(context.variables.get("CARGO_HTTP_CAINFO") or cainfo)
    builder.preset.env["CARGO_HOME"] = _GUEST_HOME
    builder.preset.files[f"{_GUEST_HOME}/config.toml"] = base.to_toml(guest)
    return builder.finish(
        "neither cargo nor a registry in its settings was found. Install cargo, name one in ~/.cargo/config.toml"
    )


def _read_settings(config: ConfigFiles, stem: str) -> tuple[str, _Settings]:
    """Return a settings file's path and content. cargo prefers the older name, which has no `.toml`."""
    path = stem if config.is_trusted(stem) else f"{stem}.toml"
    return path, config.read_document(path, msgspec.toml.decode, _Settings)


def _variable_name(registry: str, key: str) -> str:
    return f"CARGO_REGISTRIES_{registry.upper().replace('-', '_')}_{key}"


def _indexes(settings: _Settings, path: str, variables: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Return each named registry's index, with the file or environment variable that it is from."""
    found = {name: (registry.index, path) for name, registry in settings.registries.items() if registry.index}
    mentioned = (*settings.registries, *filter(None, (source.replace_with for source in settings.source.values())))
    spelling = {_variable_name(name, "INDEX"): name for name in mentioned}
    for variable, index in variables.items():
        if index and (match := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable)):
            found[spelling.get(variable, match[1].lower().replace("_", "-"))] = index, variable
    return found


def _final_source(config: ConfigFiles, settings: _Settings, path: str) -> str:
    """Follow `replace-with` from the main registry, and return the name of the source at the end."""
    chain = [_MAIN]
    while following := settings.source.get(chain[-1], _Source()).replace_with:
        if following in chain:
            raise config.malformed(path, "`replace-with` goes in a circle")
        chain.append(following)
    return chain[-1]


def _add_registry(builder: PresetBuilder, home: str, index: str, origin: str, token: str | None) -> str | None:
    """Allow a registry, and return its index for the guest. Return None if the guest cannot reach it."""
    url = index.removeprefix(_SPARSE)
    if not base.is_remote(url):
        return None
    mirror = base.parse_mirror(url, origin)
    is_sparse = index.startswith(_SPARSE)
    # The token is sent as it is written. No word such as Bearer is added.
    login = mirror.login or (base.Login(token, token.rpartition(" ")[2]) if token else None)
    if login and not is_sparse:
        builder.note_withheld(mirror, "git fetches an index with POST")
        mirror = dataclasses.replace(mirror, login=None)
        login = None
    builder.add_mirror(mirror, login, re.sub(r"(?<=/)index/$", "", mirror.folder))
    found = _download_locations(builder.config, home, mirror)
    for location in found:
        if location.endpoint.host == mirror.endpoint.host:
            builder.add_mirror(location, login if location.endpoint == mirror.endpoint else None)
        elif isinstance(location.endpoint.host, str) and not is_localhost(location.endpoint.host):
            # The registry named this host, and the user did not, so its rule allows no private address.
            builder.allow([rule_for(location.endpoint)])
    if not found:
        builder.note(
            f"{mirror.endpoint} may keep its crates on another host, which is not allowed yet. If so, fetch any crate "
            "from it with cargo outside the sandbox and restart the kernel, or add that host to allow_net."
        )
    return _SPARSE + mirror.url if is_sparse else mirror.url


def _download_locations(config: ConfigFiles, home: str, index: base.Mirror) -> list[base.Mirror]:
    """Return where a registry keeps its crates. Only its index says so, and cargo keeps a copy of that file."""
    found = []
    for folder in list_folder(f"{home}/registry/index"):
        if os.path.basename(folder).rpartition("-")[0] == str(index.endpoint.host):
            with contextlib.suppress(msgspec.DecodeError, SandboxError):
                template = msgspec.json.decode(config.read_bytes(f"{folder}/config.json"), type=_IndexConfig).dl
                if base.is_remote(template):
                    found.append(base.parse_mirror(re.sub(r"[^/]*\{.*", "", template), folder))
    return found


def _default_index(config: ConfigFiles, home: str) -> str | None:
    """Return cargo's default index. No command prints it, so it is read from the program's binary.

    rustup's `cargo` only starts a toolchain's, so those are searched too.
    """
    context = config.context
    toolchains = list_folder(f"{context.variables.get('RUSTUP_HOME') or context.home + '/.rustup'}/toolchains")
    candidates = [
        base.find_program("cargo", context, [f"{home}/bin"]),
        *(f"{folder}/bin/cargo" for folder in toolchains),
    ]
    for program in filter(config.is_trusted, filter(None, candidates)):
        with contextlib.suppress(OSError, ValueError):
            if index := _index_in(program):
                return index
    return None


@base.cache_until_changed
def _index_in(program: str) -> str | None:
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = re.search(rb"sparse\+https://[a-z0-9-]+(\.[a-z0-9-]+)+/", content)
        return found[0].decode() if found else None
