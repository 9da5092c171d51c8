"""@pip: pip's indexes, and through `uv`, uv's."""

import configparser
import os
import sys
from collections.abc import Mapping

from . import urls, uv
from .base import Preset, Surroundings
from .builder import Builder
from .indexes import add_index, default_rules
from .sources import Sources

VARIABLES = ("PIP_*", "UV_*", "NETRC", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")
_COPIED = ("trusted-host", "timeout", "retries", "no-index", "disable-pip-version-check")


def read(where: Surroundings) -> Preset:
    builder = Builder(Sources("pip", where, "Correct them: see `pip config debug`."))
    options, origins = _options(builder.sources)
    builder.trust(options.get("cert", ""))
    guest = {key: options[key] for key in _COPIED if key in options}
    for key in ("index-url", "extra-index-url", "find-links"):
        mirrors = [urls.parse(url, origins[key]) for url in options.get(key, "").split() if urls.is_remote(url)]
        if mirrors:
            guest[key] = " ".join(add_index(builder, mirror) for mirror in mirrors)
    if "index-url" not in options:
        builder.allow(default_rules())
    builder.preset.env = {"PIP_" + key.upper().replace("-", "_"): value for key, value in guest.items()}
    return uv.extend(builder.finish(), where, guest)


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


def _options(sources: Sources) -> tuple[dict[str, str], dict[str, str]]:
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
