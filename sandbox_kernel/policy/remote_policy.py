"""The address of a Hub's shared gateway, and the policy that it gives one user.

The shared gateway enforces the whole policy itself. The user's gateway applies it too, only so that it can explain a
refusal in the notebook. `RemotePolicy` is sent between the two, so its field names must not change.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..text import quoted
from . import values
from .secrets import SecretScope
from .values import Key, Keys

TOKEN_VARIABLE = "JUPYTERHUB_API_TOKEN"
USER_VARIABLE = "JUPYTERHUB_USER"
REMOTE = "remote"


@dataclass(frozen=True)
class SharedGateway:
    """The values of [remote], and the profile to ask that gateway for."""

    url: tuple[str, ...] = ()
    """The URL of each shard. A user always goes to the same shard."""
    ca_file: str | None = None
    profile: str = "default"


@dataclass(frozen=True)
class RemotePreset:
    """A preset as it is set up on the shared gateway's machine, without its credentials."""

    rules: tuple[str, ...]
    env: Mapping[str, str]
    files: Mapping[str, str]
    certificates: str
    notes: tuple[str, ...]
    unverified: tuple[str, ...] = ()
    """The `rules` whose certificates are not checked."""


@dataclass(frozen=True)
class RemotePolicy:
    """What the shared gateway allows one user, for one profile."""

    user: str
    group: str
    profile: str
    image: str
    runtime: str | None
    limits: Mapping[str, float]
    """The limits of a sandbox that sets none."""
    ceilings: Mapping[str, float]
    allow_net: tuple[str, ...]
    """The rules of a sandbox that sets none."""
    deny_net: tuple[str, ...]
    net_ceilings: tuple[tuple[str, ...], ...]
    presets: Mapping[str, RemotePreset]
    secrets: Mapping[str, tuple[Mapping[str, object], str]]
    """Each secret's scope as it is written in settings, and a placeholder that only this user has."""
    certificates: str
    """The CA with which the shared gateway decrypts this user's TLS, and the CAs that it trusts besides the
    system's."""
    env: Mapping[str, str]
    sandboxes: int
    gpus: int = 0
    """How many GPUs a sandbox gets if it does not set `gpus`."""
    most_gpus: int = 0


def shard_of(user: str, shards: int) -> int:
    """Return a user's shard, counting from 1.

    This is rendezvous hashing: a new shard takes its share of users from each of the others, and nobody else moves.
    """
    return max(range(1, shards + 1), key=lambda shard: hashlib.sha256(f"{shard} {user}".encode()).digest())


def scope_to_settings(scope: SecretScope) -> dict[str, object]:
    """Return a secret's scope in the form that `read_scope` takes."""
    return {**vars(scope), "hosts": list(map(str, scope.hosts))}


def read_url(value: object) -> str:
    """Read the URL of one shard."""
    url = values.text(value).strip().removesuffix("/")
    parts = urlsplit(url)
    if parts.scheme != "https" or not parts.hostname or url != f"https://{parts.netloc}" or set("@ ") & set(url):
        shown = "the address" if "@" in url else quoted(url)  # it may hold a password
        raise ValueError(f"{shown} is not https://HOST:PORT. The Hub's token is sent there, so it needs TLS")
    if parts.port == 0:
        raise ValueError("its port is 0")
    return url


def _urls(value: object) -> tuple[str, ...]:
    return (read_url(value),) if isinstance(value, str) else values.many(read_url)(value)


KEYS: Keys = {
    "url": Key(
        _urls, "URL, or list of URLs", "none", "The `https://` address of a Hub's shared gateway, or of each shard."
    ),
    "ca_file": Key(
        values.full_path, "path", "none", "A PEM file with the CA that signed the shared gateway's certificate."
    ),
}
