"""One sandbox's secrets, and the placeholders that its guest has for them."""

import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..policy import secrets as policy_secrets
from ..policy.hosts import Endpoint
from ..policy.secrets import SecretScope, is_below
from . import scrub
from .presets import Credential

PLACEHOLDER_PREFIX = policy_secrets.PLACEHOLDER_PREFIX
# A mirror serves every kind of file, and a password that is a word would be found in them.
_MIN_MIRROR_PASSWORD = 16


@dataclass(frozen=True)
class Secret:
    scope: SecretScope
    value: str = field(repr=False)
    source: str = ""


def new_placeholder() -> str:
    return PLACEHOLDER_PREFIX + secrets.token_hex(16)


class Vault:
    def __init__(self) -> None:
        self.credentials: Sequence[Credential] = ()
        self._secrets: dict[str, Secret] = {}
        self._placeholders: dict[str, str] = {}
        self.file_keys: Mapping[str, tuple[str, Secret]] = {}
        """The keys of .env files, by placeholder, each with its name. They have no variables of their own."""
        self.by_placeholder: Mapping[str, tuple[str, Secret]] = {}
        """Both kinds."""
        self._known: deque[tuple[SecretScope, set[bytes]]] = deque(maxlen=1000)
        """Earlier values too, since a server may still quote one."""

    @property
    def secrets(self) -> Mapping[str, Secret]:
        return self._secrets

    def reserve(self, placeholders: Mapping[str, str]) -> None:
        """Those that a box has been given already."""
        self._placeholders.update(placeholders)

    def hold(self, wanted: Mapping[str, Secret], file_keys: Mapping[str, tuple[str, Secret]] | None = None) -> None:
        """A name keeps its placeholder, so a program that has read it gets the new value."""
        for name in wanted:
            self._placeholders.setdefault(name, new_placeholder())
        self._secrets = dict(wanted)
        self.file_keys = file_keys or {}
        named = {self._placeholders[name]: (name, secret) for name, secret in wanted.items()}
        self.by_placeholder = {**self.file_keys, **named}
        for _, secret in self.by_placeholder.values():
            if secret.scope.hosts:  # one that goes nowhere cannot be quoted
                if (known := (secret.scope, scrub.forms(secret.value))) in self._known:
                    self._known.remove(known)
                self._known.append(known)

    def placeholders(self) -> dict[str, str]:
        return {name: self._placeholders[name] for name in self._secrets}

    def is_for(self, endpoint: Endpoint) -> bool:
        scopes = (secret.scope for _, secret in self.by_placeholder.values())
        return any(scope.is_for(endpoint) for scope in scopes) or any(c.endpoint == endpoint for c in self.credentials)

    def credential(self, endpoint: Endpoint, path: str) -> Credential | None:
        """A mirror's files are often beside its index rather than below it, so any of its host's may serve."""
        own = [credential for credential in self.credentials if credential.endpoint == endpoint]
        return max(own, key=lambda c: len(c.path) if is_below(path, c.path) else -1, default=None)

    def every_form(self) -> set[bytes]:
        """Of all that it holds or has held, whatever the host."""
        of_mirrors = (self.to_scrub(credential.endpoint) for credential in self.credentials)
        return set[bytes]().union(*(texts for _, texts in self._known), *of_mirrors)

    def to_scrub(self, endpoint: Endpoint) -> set[bytes]:
        found = {text for scope, texts in self._known if scope.is_for(endpoint) for text in texts}
        for credential in (credential for credential in self.credentials if credential.endpoint == endpoint):
            found |= {credential.authorization.rpartition(" ")[2].encode()} - {credential.password.encode()}
            found |= scrub.forms(credential.password) if len(credential.password) >= _MIN_MIRROR_PASSWORD else set()
        return found
