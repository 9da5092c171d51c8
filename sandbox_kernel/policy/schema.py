"""What a sandbox.toml may hold, and reading one."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import previews, quotas, regions, remote_policy, values
from .caches import read_caches
from .gpus import read_count, read_gpus
from .mounts import read_mounts, read_volumes
from .network import read_proxy
from .regions import ENGINES
from .rules import Rule
from .secrets import read_secrets
from .spawn import read_spawn
from .values import parse_duration

MAX_FILE_BYTES = 1 << 20
DEFAULT_PROFILE = "default"

# The parser's time and memory grow with the square of a key's length, so 50 parts are refused first.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+){50}""")

Entries = tuple[Rule | str, ...]
Readers = Mapping[str, Callable[[object], object]]

LIMITS: Readers = {
    "memory": values.size(least=64 << 20),
    "cpus": values.cpus,
    "processes": values.count(64, 4_000_000),
    "disk": values.size(least=1 << 20),
}
PROFILE: Readers = {
    "inherit": values.flag,
    "engine": values.choice(*ENGINES),
    "image": values.image,
    "runtime": values.name,
    "region": values.name,
    "workspace": values.choice("rw", "ro", "review", "copy", "none"),
    "workspace_root": values.choice("folder", "project"),
    "mounts": read_mounts,
    "volumes": read_volumes,
    "snapshot": lambda value: values.text(value) and values.name(value),
    "keep": values.flag,
    "caches": read_caches,
    "cache_scope": values.choice("folder", "profile"),
    "checkpoints": values.count(0, 100),
    "unprotect": values.many(values.relative_path),
    "outputs": values.choice("strict", "framed", "trusted"),
    "allow_net": values.rules,
    "deny_net": values.denials,
    "on_deny": values.choice("block", "ask"),
    "ask_timeout": values.duration(most=3600),
    "inspect_tls": values.flag,
    "secrets": read_secrets,
    **LIMITS,
    "gpus": read_gpus,
    "env": values.environment,
    "pass_env": values.many(values.passable_variable),
    "preload": values.many(values.module),
    "start_timeout": parse_duration,
    "kernel_lifetime": parse_duration,
    "spawn": read_spawn,
}
SECTIONS: Mapping[str, Readers] = {
    "network": {
        "ca_file": values.text,
        "routes": values.routes,
        "proxy": read_proxy,
        "proxy_from_env": lambda value: values.variable(values.text(value)),
        "no_proxy": values.rules,
    },
    "gateway": {"idle": parse_duration, "pool": values.count(0, 100), "spares": values.count(0, 1000)},
    "kubernetes": regions.CLUSTER_KEYS,
    "previews": previews.READERS,
    "quota": quotas.READERS,
    "remote": remote_policy.READERS,
    "ceiling": {
        **LIMITS,
        "gpus": read_count,
        "allow_net": values.rules,
        "sandbox_only": values.flag,
        "lifetime": parse_duration,
        "sandboxes": values.count(1, 100_000),
        "require_enforced": values.many(values.choice(*LIMITS)),
    },
}


@dataclass(frozen=True)
class SettingsFile:
    """One file, checked and with its values read."""

    path: str
    profiles: Mapping[str, Mapping[str, Any]]
    sections: Mapping[str, Mapping[str, Any]]


def parse(path: str, data: bytes) -> SettingsFile:
    return read_document(path, read_toml(path, data))


def read_document(path: str, document: Mapping[str, Any]) -> SettingsFile:
    profiles = {}
    sections: dict[str, Mapping[str, Any]] = {}
    for section, body in document.items():
        if section == "profiles":
            for name, keys in _read(path, section, values.table, body).items():
                if name in PROFILE and not isinstance(keys, dict):
                    raise _misplaced(path, f"profiles.{name}", name, {})
                _read(path, "profiles", values.name, name)
                profiles[name] = read_table(path, f"profiles.{name}", PROFILE, keys)
                if name == DEFAULT_PROFILE and "inherit" in keys:
                    message = f"In {path}, the default profile sets `inherit`, and has nothing to inherit from."
                    raise SandboxError("bad_settings", message, "Put it in a profile with another name.")
        elif section == "regions":
            named = _read(path, section, values.table, body).items()
            written = sections["region_keys"] = {
                _read(path, section, values.name, name): _region(path, f"regions.{name}", keys) for name, keys in named
            }
            sections[section] = {name: regions.build(keys, {}) for name, keys in written.items()}
        elif section in SECTIONS:
            sections[section] = read_table(path, section, SECTIONS[section], body)
        else:
            raise _misplaced(path, section, section, ["profiles", "regions", *SECTIONS])
    return SettingsFile(path, profiles, sections)


def _region(path: str, where: str, body: object) -> dict[str, object]:
    keys = read_table(path, where, regions.READERS, body)
    _read(path, where, lambda _: regions.build(keys, {}), body)
    return keys


def read_toml(path: str, data: bytes) -> dict[str, Any]:
    if len(data) > MAX_FILE_BYTES:
        raise SandboxError("bad_settings", f"{path} is larger than 1 MiB.", "Shorten the file.")
    try:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise SandboxError("bad_settings", f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else printable(str(error), 300)
        raise SandboxError(
            "bad_settings",
            f"{path} is not valid TOML: {cause}.",
            "The file has no-break spaces, as text copied from a page may: retype them."
            if "\u00a0".encode() in data
            else 'Correct that line. Text goes in straight quotes, as in memory = "4GiB".',
        ) from None


def read_table(path: str, where: str, readers: Readers, body: object) -> dict[str, object]:
    found = {}
    for key, value in _read(path, where, values.table, body).items():
        full = f"{where}.{key}" if where else key
        if key not in readers:
            raise _misplaced(path, full, key, readers)
        found[key] = _read(path, full, readers[key], value)
    return found


def _read(path: str, key: str, reader: Callable[[object], Any], value: object) -> Any:
    try:
        return reader(value)
    except ValueError as error:
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise SandboxError(
            "bad_settings", f"In {path}, {printable(key, 200)} is wrong: {cause}", "Correct it and try again."
        ) from None


def _misplaced(path: str, full: str, key: str, choices: Sequence[str] | Readers) -> SandboxError:
    homes = [name for name, readers in {"profiles.default": PROFILE, **SECTIONS}.items() if key in readers]
    hint = f"Put it under [{homes[0]}]." if homes else suggest(key, choices)
    return SandboxError("bad_settings", f"In {path}, {quoted(full)} is not a setting.", hint)
