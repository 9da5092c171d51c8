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
# A mirror serves every kind of file, and a short password, such as a word, would match in them by chance.
_MIN_MIRROR_PASSWORD = 16


@dataclass(frozen=True)
class Secret:
    scope: SecretScope
    value: str = field(repr=False)
    source: str = ""


def new_placeholder() -> str:
    return PLACEHOLDER_PREFIX + secrets.token_hex(16)


class Vault:
    """The secrets and mirror credentials of one sandbox. Their values never enter the guest."""

    def __init__(self) -> None:
        self.credentials: Sequence[Credential] = ()
        self._secrets: dict[str, Secret] = {}
        self._placeholders: dict[str, str] = {}
        self.file_keys: Mapping[str, tuple[str, Secret]] = {}
        """The keys from .env files, each with its name, by placeholder. They are not put in the guest's env."""
        self.by_placeholder: Mapping[str, tuple[str, Secret]] = {}
        """The named secrets and the file keys together, each with its name."""
        self._scrub_forms: deque[tuple[SecretScope, set[bytes]]] = deque(maxlen=1000)
        """The forms to scrub for each scope. Earlier values stay, since a server may still quote one."""

    @property
    def secrets(self) -> Mapping[str, Secret]:
        return self._secrets

    def reserve(self, placeholders: Mapping[str, str]) -> None:
        """Adopt the placeholders that a box has already been given, by the secrets' names."""
        self._placeholders.update(placeholders)

    def hold(
        self, named_secrets: Mapping[str, Secret], file_keys: Mapping[str, tuple[str, Secret]] | None = None
    ) -> None:
        """Replace all secrets. A name keeps its placeholder, so a program that has read it uses the new value."""
        for name in named_secrets:
            self._placeholders.setdefault(name, new_placeholder())
        self._secrets = dict(named_secrets)
        self.file_keys = file_keys or {}
        named = {self._placeholders[name]: (name, secret) for name, secret in named_secrets.items()}
        self.by_placeholder = {**self.file_keys, **named}
        for _, secret in self.by_placeholder.values():
            if secret.scope.hosts:  # a secret that is sent nowhere cannot be quoted
                known = (secret.scope, scrub.forms(secret.value))
                if known in self._scrub_forms:
                    self._scrub_forms.remove(known)
                self._scrub_forms.append(known)

    def placeholders(self) -> dict[str, str]:
        """Return the placeholder of each named secret."""
        return {name: self._placeholders[name] for name in self._secrets}

    def is_for(self, endpoint: Endpoint) -> bool:
        """Return whether any secret or mirror credential may be sent to this endpoint."""
        scopes = (secret.scope for _, secret in self.by_placeholder.values())
        return any(scope.is_for(endpoint) for scope in scopes) or any(c.endpoint == endpoint for c in self.credentials)

    def credential(self, endpoint: Endpoint, path: str) -> Credential | None:
        """Return the mirror credential with the longest path that holds this one, or else any for the endpoint.

        A mirror's files are often beside its index and not below it.
        """
        own = [credential for credential in self.credentials if credential.endpoint == endpoint]
        return max(own, key=lambda c: len(c.path) if is_below(path, c.path) else -1, default=None)

    def every_form(self) -> set[bytes]:
        """Return the forms to scrub of every secret that the vault holds or has held, for any host."""
        of_mirrors = (self.to_scrub(credential.endpoint) for credential in self.credentials)
        return set[bytes]().union(*(texts for _, texts in self._scrub_forms), *of_mirrors)

    def to_scrub(self, endpoint: Endpoint) -> set[bytes]:
        """Return the texts to scrub from this endpoint's replies."""
        found = {text for scope, texts in self._scrub_forms if scope.is_for(endpoint) for text in texts}
        for credential in self.credentials:
            if credential.endpoint != endpoint:
                continue
            token = credential.authorization.rpartition(" ")[2]
            if token != credential.password:
                found.add(token.encode())
            if len(credential.password) >= _MIN_MIRROR_PASSWORD:
                found |= scrub.forms(credential.password)
        return found
