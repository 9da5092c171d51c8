"""@cargo."""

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


class _Choice(msgspec.Struct):
    """Its `token` is not read: that one is for publishing."""

    default: str | None = None


class _Http(msgspec.Struct):
    cainfo: str = ""


class _Settings(msgspec.Struct):
    registries: dict[str, _Registry] = {}
    source: dict[str, _Source] = {}
    registry: _Choice = msgspec.field(default_factory=_Choice)
    http: _Http = msgspec.field(default_factory=_Http)


class _Downloads(msgspec.Struct):
    dl: str


def read(where: PresetContext) -> Preset:
    builder = PresetBuilder(ConfigFiles("cargo", where, "Correct them: see Configuration in the Cargo Book."))
    home = where.variables.get("CARGO_HOME") or f"{where.home}/.cargo"
    path, settings = _settings(builder.sources, f"{home}/config")
    _, stored = _settings(builder.sources, f"{home}/credentials")
    registries: dict[str, dict[str, str]] = {}
    for name, (index, origin) in _indexes(settings, path, where.variables).items():
        tokens = (known.registries[name].token for known in (stored, settings) if name in known.registries)
        token = where.variables.get(_variable(name, "TOKEN")) or next(filter(None, tokens), None)
        if url := _add(builder, home, index, origin, token):
            registries[name] = {"index": url, **({"token": STAND_IN_TOKEN} if token else {})}
    guest: dict[str, object] = {"registries": registries}
    last = _replacement(builder.sources, settings, path)
    if last == _MAIN:
        if default := _default_index(builder.sources, home):
            _add(builder, home, default, "cargo's defaults", None)
    elif last in registries:
        guest["source"] = {_MAIN: {"replace-with": last}}
    elif last in settings.source and (url := _add(builder, home, settings.source[last].registry or "", path, None)):
        guest["source"] = {_MAIN: {"replace-with": last}, last: {"registry": url}}
    chosen = where.variables.get("CARGO_REGISTRY_DEFAULT") or settings.registry.default
    guest["registry"] = {
        "global-credential-providers": ["cargo:token"],
        **({"default": chosen} if chosen in registries else {}),
    }
    cainfo = settings.http.cainfo and os.path.join(os.path.dirname(home), settings.http.cainfo)
    builder.trust(where.variables.get("CARGO_HTTP_CAINFO") or cainfo)
    builder.preset.env["CARGO_HOME"] = _GUEST_HOME
    builder.preset.files[f"{_GUEST_HOME}/config.toml"] = base.to_toml(guest)
    return builder.finish(
        "neither cargo nor a registry in its settings was found. Install cargo, name one in ~/.cargo/config.toml"
    )


def _settings(sources: ConfigFiles, stem: str) -> tuple[str, _Settings]:
    """cargo prefers the older name, which has no ending."""
    path = stem if sources.counts(stem) else f"{stem}.toml"
    return path, sources.document(path, msgspec.toml.decode, _Settings)


def _variable(registry: str, key: str) -> str:
    return f"CARGO_REGISTRIES_{registry.upper().replace('-', '_')}_{key}"


def _indexes(settings: _Settings, path: str, variables: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each named registry's index, and the file or variable that it is from."""
    found = {name: (registry.index, path) for name, registry in settings.registries.items() if registry.index}
    mentioned = (*settings.registries, *filter(None, (source.replace_with for source in settings.source.values())))
    spelling = {_variable(name, "INDEX"): name for name in mentioned}
    for variable, index in variables.items():
        if index and (match := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable)):
            found[spelling.get(variable, match[1].lower().replace("_", "-"))] = index, variable
    return found


def _replacement(sources: ConfigFiles, settings: _Settings, path: str) -> str:
    """The source that stands for the main registry in the end."""
    chain = [_MAIN]
    while following := settings.source.get(chain[-1], _Source()).replace_with:
        if following in chain:
            raise sources.malformed(path, "`replace-with` goes in a circle")
        chain.append(following)
    return chain[-1]


def _add(builder: PresetBuilder, home: str, index: str, origin: str, token: str | None) -> str | None:
    """Allow a registry, and return its index for the guest."""
    if not base.is_remote(url := index.removeprefix(_SPARSE)):
        return None
    mirror, kind = base.parse_mirror(url, origin), index.removesuffix(url)
    # The token goes as it is written, with a word such as Bearer only if it has one.
    login = mirror.login or (base.Login(token, token.rpartition(" ")[2]) if token else None)
    if login and not kind:
        builder.withheld(mirror, "git fetches an index with POST")
        mirror, login = dataclasses.replace(mirror, login=None), None
    builder.add(mirror, login, re.sub(r"(?<=/)index/$", "", mirror.folder))
    found = _downloads(builder.sources, home, mirror)
    for place in found:
        if place.endpoint.host == mirror.endpoint.host:
            builder.add(place, login if place.endpoint == mirror.endpoint else None)
        elif isinstance(place.endpoint.host, str) and not is_localhost(place.endpoint.host):
            # The registry named this host, not the user, so it opens no private address.
            builder.allow([rule_for(place.endpoint)])
    if not found:
        builder.note(
            f"{mirror.endpoint} may keep its crates on another host, which is not allowed yet. If so, fetch any crate "
            "from it with cargo outside the sandbox and restart the kernel, or add that host to allow_net."
        )
    return kind + mirror.url


def _downloads(sources: ConfigFiles, home: str, index: base.Mirror) -> list[base.Mirror]:
    """Only an index says where its crates are, and cargo keeps a copy of what it said."""
    found = []
    for folder in list_folder(f"{home}/registry/index"):
        if os.path.basename(folder).rpartition("-")[0] == str(index.endpoint.host):
            with contextlib.suppress(msgspec.DecodeError, SandboxError):
                template = msgspec.json.decode(sources.data(f"{folder}/config.json"), type=_Downloads).dl
                if base.is_remote(template):
                    found.append(base.parse_mirror(re.sub(r"[^/]*\{.*", "", template), folder))
    return found


def _default_index(sources: ConfigFiles, home: str) -> str | None:
    """No command prints it, so it is read from the program. rustup's `cargo` only leads to a toolchain's."""
    where = sources.where
    toolchains = list_folder(f"{where.variables.get('RUSTUP_HOME') or where.home + '/.rustup'}/toolchains")
    candidates = [
        base.find_program("cargo", where, [f"{home}/bin"]),
        *(f"{folder}/bin/cargo" for folder in toolchains),
    ]
    for program in filter(sources.counts, filter(None, candidates)):
        with contextlib.suppress(OSError, ValueError):
            if index := _index_in(program):
                return index
    return None


@base.cache_until_changed
def _index_in(program: str) -> str | None:
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = re.search(rb"sparse\+https://[a-z0-9-]+(\.[a-z0-9-]+)+/", content)
        return found[0].decode() if found else None
