"""The keys that a sandbox.toml may hold, and the reading of one file.

To add a setting, add its `Key` to a table here, and a field with its default to the class in `settings.py` that holds
the value. The settings reference is generated from `REFERENCE`.
"""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import SandboxError, suggest
from ..text import printable, quoted
from . import previews, quotas, regions, remote_policy, secrets, spawn, values
from .host_resources import read_caches, read_gpu_count, read_gpus, read_mounts, read_volumes
from .network import read_proxy
from .regions import ENGINES
from .rules import Rule
from .secrets import read_secrets
from .spawn import read_spawn
from .values import Key, Keys

MAX_FILE_BYTES = 1 << 20
DEFAULT_PROFILE = "default"

# tomllib's time and memory grow with the square of a key's length, so a key of over 50 parts is refused first.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.){0,200}+"|'[^'\n]{0,200}+')[ \t]*+){50}""")

Entries = tuple[Rule | str, ...]
Readers = Mapping[str, Callable[[object], object]]

LIMITS: Keys = {
    "memory": Key.size(64 << 20, "half of the machine's memory", "The most memory that the sandbox may use."),
    "cpus": Key.cpus("all cores", "The most cores that the sandbox may use. It may be a fraction."),
    "processes": Key.count(64, 4_000_000, "`1024`", "The most processes and threads that the sandbox may have."),
    "disk": Key.size(1 << 20, "half of each disk's free space", "How much the sandbox may add to the disk."),
}
PROFILE: Keys = {
    "inherit": Key.flag(
        "`true`",
        "With `false`, the profile has no network, and takes from the default profile only what gives the code "
        "nothing: `engine`, `image`, `runtime`, `region`, `workspace`, `deny_net`, `inspect_tls`, a strict `outputs`, "
        "`keep = false`, the limits and the timeouts. Remembered mounts are then read-only.",
    ),
    "engine": Key.choice(ENGINES, '`"auto"`', "The engine that runs the sandbox."),
    "image": Key(
        values.image, "text", '`"host"`', 'The name of a container image, or `"host"` for your own Python and programs.'
    ),
    "runtime": Key(
        values.name, "name", "none", 'An OCI runtime of the Docker daemon, such as `"runsc"`, or a RuntimeClass.'
    ),
    "region": Key(values.name, "name", "none", "The region to run in, as defined under `[regions.NAME]`."),
    "workspace": Key.choice(
        ("rw", "ro", "review", "copy", "none"),
        '`"rw"`',
        "How the notebook's folder is shared: writable, read-only, as a copy whose changes you review, as a copy "
        "that is thrown away, or not at all.",
    ),
    "workspace_root": Key.choice(
        ("folder", "project"), '`"folder"`', "Whether to share the notebook's folder, or the repository that holds it."
    ),
    "mounts": Key(
        read_mounts,
        "list of tables",
        "`[]`",
        "More files and folders to share. Each has a `source`, and may have a `target` and a `mode`.",
    ),
    "volumes": Key(read_volumes, "table", "`{}`", "The volumes to attach, by their paths in the sandbox."),
    "snapshot": Key(
        lambda value: values.text(value) and values.name(value),
        "name",
        '`""`',
        'The snapshot that a new sandbox starts from. `""` means none.',
    ),
    "keep": Key.flag(
        'on for a notebook whose `workspace` is `"rw"`',
        "Keep a folder's installed packages and home folder for its next sandbox. `true` keeps them in every "
        "workspace mode, and for `create` too.",
    ),
    "caches": Key(
        read_caches,
        "list of tools, or true or false",
        "`[]`",
        "The tools whose caches of models and packages on this machine the sandbox may read. `true` means all.",
    ),
    "cache_scope": Key.choice(("folder", "profile"), '`"folder"`', "Which sandboxes share what they download."),
    "checkpoints": Key.count(0, 100, "`0`", "How many cells `undo` can go back."),
    "unprotect": Key(
        values.many(values.relative_path),
        "list of paths",
        "`[]`",
        "The protected files that the code may write, and the credential files that it may read.",
    ),
    "outputs": Key.choice(
        ("strict", "framed", "trusted"),
        '`"framed"`',
        "What happens to an output with active content: that content is removed, runs in an isolated frame, or is "
        "passed on unchanged.",
    ),
    "allow_net": Key(values.rules, "list of rules", '`["@pip"]`', "What the sandbox may reach. `[]` means no network."),
    "deny_net": Key(
        values.denials, "list of rules", "`[]`", "What the sandbox may not reach. It wins over `allow_net`."
    ),
    "on_deny": Key.choice(
        ("block", "ask"),
        '`"block"`',
        "Whether a connection that no rule allows is refused, or is held for your answer.",
    ),
    "ask_timeout": Key(
        values.duration(most=3600), "time, at most 1h", '`"1m"`', "How long a connection is held for your answer."
    ),
    "inspect_tls": Key.flag("`false`", "Decrypt all TLS connections, to check the host of each request."),
    "secrets": Key(read_secrets, "table", "`{}`", "Keys that the code can use but not read, by variable name."),
    **LIMITS,
    "gpus": Key(
        read_gpus, '`"all"`, a count, or a list of numbers', "`0`", "The NVIDIA GPUs to share with the sandbox."
    ),
    "env": Key(values.environment, "table of texts", "`{}`", "Environment variables to set."),
    "pass_env": Key(
        values.many(values.passable_variable),
        "list of names",
        "`[]`",
        "Environment variables to copy from the program that starts the kernel. The code can read them. Jupyter's "
        "and the Hub's tokens are refused.",
    ),
    "preload": Key(
        values.many(values.module), "list of modules", "`[]`", "The modules that a warm kernel imports while it waits."
    ),
    "start_timeout": Key.time(
        '`"2m"`', "How long the box may take to start, including any image pull. The kernel then gets as long again."
    ),
    "kernel_lifetime": Key.time("none", "A notebook's sandbox ends this long after its kernel starts."),
    "spawn": Key(
        read_spawn,
        "table, or true or false",
        "`false`",
        "Lets the code start child sandboxes, within these limits. `true` means the default limits.",
    ),
}
_NETWORK: Keys = {
    "ca_file": Key(
        values.text, "path", "none", "A PEM file that sandboxes and the gateway trust, besides the system's roots."
    ),
    "routes": Key(
        values.routes,
        "table",
        "`{}`",
        'Where a name really is, as in `"app.test:80" = "127.0.0.1:8000"`. A route may lead to a private address.',
    ),
    "proxy": Key(
        read_proxy,
        "URL",
        "none",
        "A company's HTTP proxy, through which the gateway connects. The URL may hold `user:password@`.",
    ),
    "proxy_from_env": Key(
        lambda value: values.variable(values.text(value)),
        "name",
        "none",
        "The environment variable that holds the proxy's URL, such as `HTTPS_PROXY`.",
    ),
    "no_proxy": Key(values.rules, "list of rules", "`[]`", "The hosts that are reached directly, without the proxy."),
}
_GATEWAY: Keys = {
    "idle": Key.time('`"1m"`', "How long the gateway keeps running after its last sandbox and client have gone."),
    "pool": Key.count(0, 100, "`1`", "How many warm boxes to keep for each kind of sandbox."),
    "spares": Key.count(0, 1000, "`8`", "The most warm boxes and warm kernels together."),
}
_CEILING: Keys = {
    **{
        name: replace(key, default="none", description=f"A profile that asks for a higher `{name}` gets this much.")
        for name, key in LIMITS.items()
    },
    "gpus": Key(read_gpu_count, '`"all"` or a count', "none", "A profile that asks for more GPUs gets this many."),
    "allow_net": Key(
        values.rules,
        "list of rules",
        "none",
        "A connection must match this list as well as the profile's. A preset here allows only downloads. `create` "
        "and `run` refuse an `--allow-net` that is wholly outside it.",
    ),
    "sandbox_only": Key.flag(
        "`false`",
        "The Jupyter server starts nothing outside a sandbox. A running server follows a change within 5 s, but "
        "keeps its terminals and running kernels until it restarts.",
    ),
    "lifetime": Key.time('`"24h"`', "The longest that a sandbox with a lifetime may live."),
    "sandboxes": Key.count(
        1, 100_000, "64, not counting kernels' sandboxes", "How many sandboxes may run at once on one gateway."
    ),
    "require_enforced": Key(
        values.many(values.choice(*LIMITS)),
        "list of limits",
        "`[]`",
        "The limits that the engine must enforce. A sandbox does not start if one of them would be best effort.",
    ),
}
SECTIONS: Mapping[str, Keys] = {
    "network": _NETWORK,
    "gateway": _GATEWAY,
    "kubernetes": regions.CLUSTER_KEYS,
    "previews": previews.KEYS,
    "quota": quotas.KEYS,
    "remote": remote_policy.KEYS,
    "ceiling": _CEILING,
}
REFERENCE: Mapping[str, Keys] = {
    "profiles.NAME": PROFILE,
    "profiles.NAME.secrets.NAME": secrets.KEYS,
    "profiles.NAME.spawn": spawn.KEYS,
    **SECTIONS,
    "regions.NAME": regions.REGION_KEYS,
}
"""Every key of sandbox.toml, by the heading of its table. A region also takes the keys of [kubernetes]."""


@dataclass(frozen=True)
class SettingsFile:
    """One settings file, with every value checked and converted."""

    path: str
    profiles: Mapping[str, Mapping[str, Any]]
    sections: Mapping[str, Mapping[str, Any]]


def parse(path: str, data: bytes) -> SettingsFile:
    """Read the content of a sandbox.toml. Raise SandboxError, naming the file and the key, if anything is wrong."""
    return read_document(path, read_toml(path, data))


def read_document(path: str, document: Mapping[str, Any]) -> SettingsFile:
    """Check and convert the sections of a parsed TOML document."""
    profiles = {}
    sections: dict[str, Mapping[str, Any]] = {}
    for section, body in document.items():
        if section == "profiles":
            for name, keys in read_key(path, section, values.table, body).items():
                profiles[name] = _read_profile(path, name, keys)
        elif section == "regions":
            # The keys are kept as well, since another file's [kubernetes] may have to go under them.
            region_keys = {}
            for name, keys in read_key(path, section, values.table, body).items():
                read_key(path, section, values.name, name)
                region_keys[name] = _read_region(path, f"regions.{name}", keys)
            sections["region_keys"] = region_keys
            sections[section] = {name: regions.build(keys, {}) for name, keys in region_keys.items()}
        elif section in SECTIONS:
            sections[section] = read_table(path, section, SECTIONS[section], body)
        else:
            raise _unknown_key(path, section, section, ["profiles", "regions", *SECTIONS])
    return SettingsFile(path, profiles, sections)


def _read_profile(path: str, name: str, body: object) -> dict[str, object]:
    if name in PROFILE and not isinstance(body, dict):  # a profile's key, written directly under [profiles]
        raise _unknown_key(path, f"profiles.{name}", name, {})
    read_key(path, "profiles", values.name, name)
    keys = read_table(path, f"profiles.{name}", PROFILE, body)
    if name == DEFAULT_PROFILE and "inherit" in keys:
        message = f"In {path}, the default profile sets `inherit`, and has nothing to inherit from."
        raise SandboxError("bad_settings", message, "Put it in a profile with another name.")
    return keys


def _read_region(path: str, table_name: str, body: object) -> dict[str, object]:
    keys = read_table(path, table_name, {**regions.REGION_KEYS, **regions.CLUSTER_KEYS}, body)
    read_key(path, table_name, lambda _: regions.build(keys, {}), body)
    return keys


def read_toml(path: str, data: bytes) -> dict[str, Any]:
    """Decode and parse TOML, accepting the encodings and line endings that editors write."""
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
        hint = 'Correct that line. Text goes in straight quotes, as in memory = "4GiB".'
        if "\u00a0".encode() in data:
            hint = "The file has no-break spaces, as text copied from a web page often does. Retype them."
        raise SandboxError("bad_settings", f"{path} is not valid TOML: {cause}.", hint) from None


def read_table(path: str, table_name: str, readers: Readers, body: object) -> dict[str, object]:
    """Read each key of a table with its reader, and refuse an unknown key."""
    keys = {}
    for key, value in read_key(path, table_name, values.table, body).items():
        full_key = f"{table_name}.{key}" if table_name else key
        if key not in readers:
            raise _unknown_key(path, full_key, key, readers)
        keys[key] = read_key(path, full_key, readers[key], value)
    return keys


def read_key(path: str, key: str, reader: Callable[[object], Any], value: object) -> Any:
    """Read one key's value. Turn a ValueError into a SandboxError that names the file and the key."""
    try:
        return reader(value)
    except ValueError as error:
        cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise SandboxError(
            "bad_settings", f"In {path}, {printable(key, 200)} is wrong: {cause}", "Correct it and try again."
        ) from None


def _unknown_key(path: str, full_key: str, key: str, choices: Sequence[str] | Readers) -> SandboxError:
    """Build the error for an unknown key. The hint names the table where it belongs, or a likely spelling."""
    tables = [name for name, readers in {"profiles.default": PROFILE, **SECTIONS}.items() if key in readers]
    hint = f"Put it under [{tables[0]}]." if tables else suggest(key, choices)
    return SandboxError("bad_settings", f"In {path}, {quoted(full_key)} is not a setting.", hint)
