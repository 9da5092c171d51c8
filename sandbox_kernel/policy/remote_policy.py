"""Where a Hub's shared gateway is, and what it offers one user.

The shared gateway enforces all of it itself. The user's gateway follows it only so as to explain refusals in place.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..text import quoted
from . import values
from .secrets import SecretScope

TOKEN_VARIABLE = "JUPYTERHUB_API_TOKEN"
USER_VARIABLE = "JUPYTERHUB_USER"
REMOTE = "remote"


@dataclass(frozen=True)
class SharedGateway:
    """[remote], and the profile that is asked of it."""

    url: tuple[str, ...] = ()
    """With several, each user always goes to the same one."""
    ca_file: str | None = None
    profile: str = "default"


@dataclass(frozen=True)
class RemotePreset:
    """A preset as the shared gateway's machine has it, less its credentials."""

    rules: tuple[str, ...]
    env: Mapping[str, str]
    files: Mapping[str, str]
    certificates: str
    notes: tuple[str, ...]
    unverified: tuple[str, ...] = ()
    """Those of `rules` whose certificates are not checked."""


@dataclass(frozen=True)
class RemotePolicy:
    user: str
    group: str
    profile: str
    image: str
    runtime: str | None
    limits: Mapping[str, float]
    """Those of a sandbox that asks for none."""
    ceilings: Mapping[str, float]
    allow_net: tuple[str, ...]
    """For a sandbox that names no rules."""
    deny_net: tuple[str, ...]
    net_ceilings: tuple[tuple[str, ...], ...]
    presets: Mapping[str, RemotePreset]
    secrets: Mapping[str, tuple[Mapping[str, object], str]]
    """Each one's scope as it is written in settings, and a placeholder that is this user's alone."""
    certificates: str
    """The authority with which it opens this user's TLS, and those that it trusts besides the system's."""
    env: Mapping[str, str]
    sandboxes: int
    gpus: int = 0
    """How many a sandbox gets that does not say."""
    most_gpus: int = 0


def shard_of(user: str, shards: int) -> int:
    """From 1. One more shard takes its share from each of the others, and moves nobody else."""
    return max(range(1, shards + 1), key=lambda shard: hashlib.sha256(f"{shard} {user}".encode()).digest())


def scope_to_settings(scope: SecretScope) -> dict[str, object]:
    """What `read_scope` takes."""
    return {**vars(scope), "hosts": list(map(str, scope.hosts))}


def read_url(value: object) -> str:
    url = values.text(value).strip().removesuffix("/")
    parts = urlsplit(url)
    if parts.scheme != "https" or not parts.hostname or url != f"https://{parts.netloc}" or set("@ ") & set(url):
        shown = "the address" if "@" in url else quoted(url)  # it may hold a password
        raise ValueError(f"{shown} is not https://HOST:PORT. The Hub's token is sent there, so it takes TLS")
    if parts.port == 0:
        raise ValueError("its port is 0")
    return url


def _urls(value: object) -> tuple[str, ...]:
    return (read_url(value),) if isinstance(value, str) else values.many(read_url)(value)


READERS: Mapping[str, Callable[[object], object]] = {"url": _urls, "ca_file": values.full_path}
