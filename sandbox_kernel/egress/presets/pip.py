"""@pip."""

import configparser
import os
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import urlsplit

from ...errors import SandboxError
from ...policy.hosts import Endpoint, parse_host, split_port
from ...policy.rules import Rule, rule_for, to_ascii
from .base import Preset, Surroundings

VARIABLES = ("PIP_*", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")
_COPIED = ("trusted-host", "timeout", "retries", "no-index", "disable-pip-version-check")


def read(where: Surroundings) -> Preset:
    return pip(pip_files(where.home, where.prefix, where.variables), where.variables, where.trusted)


def pip_files(home: str, prefix: str, variables: Mapping[str, str]) -> list[str]:
    """Where pip looks for its settings, weakest first."""
    named = variables.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    files = [f"{folder}/pip/pip.conf" for folder in (variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files.append("/etc/pip.conf")
    if not (named and os.path.exists(named)):
        files += [
            f"{home}/.pip/pip.conf",
            f"{variables.get('XDG_CONFIG_HOME') or home + '/.config'}/pip/pip.conf",
        ]
    return [path for path in (*files, f"{prefix}/pip.conf", named) if path and os.path.isabs(path)]


def pip(files: Sequence[str], variables: Mapping[str, str], trusted: Callable[[str], bool]) -> Preset:
    """`trusted` says whether a file is one that no guest could have written."""
    options = _pip_options([path for path in files if trusted(path)], variables)
    preset = Preset(ca_files=[options["cert"]] if options.get("cert") else [])
    preset.env = {_variable(key): options[key] for key in _COPIED if key in options}
    for key in ("index-url", "extra-index-url", "find-links"):
        # A local folder of wheels is left out: the guest does not see it.
        remote = [url for url in options.get(key, "").split() if url.lower().startswith(("http://", "https://"))]
        if urls := [_add_mirror(preset, url, key) for url in remote]:
            preset.env[_variable(key)] = " ".join(urls)
    # Imported here because it is not public, and its absence should break nothing but this preset.
    from pip._internal.models.index import PyPI

    index = preset.env.get("PIP_INDEX_URL", "" if options.get("index-url") else PyPI.simple_url)
    indexes = f"{index} {preset.env.get('PIP_EXTRA_INDEX_URL', '')}".split()
    if any(urlsplit(url).hostname == PyPI.netloc for url in indexes):
        preset.rules += [Rule(host, 443, mirror=True) for host in (PyPI.netloc, PyPI.file_storage_domain)]
    return preset


def _add_mirror(preset: Preset, url: str, key: str) -> str:
    """Allow the URL's host, and return the URL without its credentials or its query."""
    try:
        parts = urlsplit(url)
        authority = parts.netloc.rpartition("@")[2]
        host, port = split_port(authority)
        endpoint = Endpoint(parse_host(to_ascii(host)), port or (443 if parts.scheme == "https" else 80))
    except ValueError:
        # Neither the URL nor a part of it is quoted: it may hold a password.
        raise SandboxError(
            "bad_settings",
            f"pip's {key} holds a URL with no usable host.",
            "Correct it: see `pip config debug`.",
        ) from None
    preset.rules.append(rule_for(endpoint, mirror=True))
    if authority != parts.netloc or parts.query:
        preset.notes.append(f"pip's credentials for {endpoint} stay on the host, so it may refuse the sandbox.")
    return f"{parts.scheme}://{authority}{parts.path}"


def _pip_options(files: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in files:
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            raise SandboxError(
                "bad_settings",
                f"pip's settings in {path} cannot be read.",
                "Correct them: see `pip config debug`.",
            ) from None
        for name, found in sections.items():
            if parser.has_section(name):
                found.update((_key(key), value) for key, value in parser.items(name))
    from_env = {_key(name[4:]): value for name, value in variables.items() if name.startswith("PIP_") and value}
    return {key: value for layer in (*sections.values(), from_env) for key, value in layer.items() if value}


def _key(written: str) -> str:
    key = written.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(key, key)


def _variable(key: str) -> str:
    return "PIP_" + key.upper().replace("-", "_")
