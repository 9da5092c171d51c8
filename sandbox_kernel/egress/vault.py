"""One sandbox's secrets, the placeholders that its guest has for them, and replacing those in an HTTP request."""

import base64
import binascii
import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from ..policy.hosts import Endpoint
from ..policy.secrets import CREDENTIAL_HEADERS, PLACEHOLDER_PREFIX, SecretScope, is_below
from ..wire.http import Headers
from . import scrub
from .presets import Credential

MAX_BODY_BYTES = 1 << 20
MIRROR_CREDENTIALS = "mirror credentials"
_PLACEHOLDER = re.compile(PLACEHOLDER_PREFIX.encode() + rb"[0-9a-f]{32}")
_METHOD_HEADERS = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_MAX_PER_REQUEST = 64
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
        self.secrets: Mapping[str, Secret] = {}
        self._placeholders: dict[str, str] = {}
        self.file_keys: Mapping[str, tuple[str, Secret]] = {}
        """The keys from .env files, each with its name, by placeholder. They are not put in the guest's env."""
        self.by_placeholder: Mapping[str, tuple[str, Secret]] = {}
        """The named secrets and the file keys together, each with its name."""
        self._scrub_forms: deque[tuple[SecretScope, set[bytes]]] = deque(maxlen=1000)
        """The forms to scrub for each scope. Earlier values stay, since a server may still quote one."""

    def reserve(self, placeholders: Mapping[str, str]) -> None:
        """Adopt the placeholders that a box has already been given, by the secrets' names."""
        self._placeholders.update(placeholders)

    def hold(
        self, named_secrets: Mapping[str, Secret], file_keys: Mapping[str, tuple[str, Secret]] | None = None
    ) -> None:
        """Replace all secrets. A name keeps its placeholder, so a program that has read it uses the new value."""
        for name in named_secrets:
            self._placeholders.setdefault(name, new_placeholder())
        self.secrets = dict(named_secrets)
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
        return {name: self._placeholders[name] for name in self.secrets}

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


class Substitution:
    """The replacements in one request. A placeholder that may not be replaced is sent as it is, which is harmless."""

    def __init__(self, vault: Vault, endpoint: Endpoint, secure: bool, method: bytes, target: bytes, headers: Headers):
        self.used: set[str] = set()
        """The names of the secrets that were put in."""
        self.withheld: dict[str, str] = {}
        """For each secret whose placeholder was seen and not replaced, the reason."""
        self.basic_tokens: set[bytes] = set()
        """The Basic authorization tokens that were made. They must be scrubbed from the reply too."""
        self._vault = vault
        self._endpoint = endpoint
        self._secure = secure
        self._path, self._question_mark, self._query = target.partition(b"?")
        overrides = [value for name, value in headers if name.lower() in _METHOD_HEADERS]
        overrides += re.findall(rb"(?:^|&)_method=([^&]*)", self._query)
        self._methods = {word.decode("latin-1").upper() for word in (method, *overrides)}
        self._count = 0

    def target(self) -> bytes:
        """Return the path and the query. Nothing is ever replaced in the path."""
        query = self._replace(self._query, "the query", lambda scope: scope.query, lambda value: quote(value, ""))
        return self._path + self._question_mark + query

    def headers(self, headers: Headers) -> Headers:
        """Return the headers with secrets put in. A download that uses no secret gets its mirror's credentials."""
        found = [(name, self._header(name.decode().lower(), value)) for name, value in headers]
        credential = self._vault.credential(self._endpoint, self._path.decode("latin-1"))
        if credential and self._secure and not self.used and self._methods <= {"GET", "HEAD"}:
            self.used.add(MIRROR_CREDENTIALS)
            found = [header for header in found if header[0].lower() != b"authorization"]
            found.append((b"Authorization", credential.authorization.encode()))
        return found

    @property
    def wants_body(self) -> bool:
        """Whether any secret may be put into this request's body."""
        scopes = (secret.scope for _, secret in self._vault.by_placeholder.values())
        return any(scope.body and self._why_withheld(scope) is None for scope in scopes)

    def body(self, body: bytes, content_type: bytes) -> bytes:
        """Return the body with secrets put in, escaped to suit its content type."""

        def escape(value: str) -> str:
            if b"json" in content_type:
                return json.dumps(value)[1:-1]
            return quote(value, "") if b"urlencoded" in content_type else value

        return self._replace(body, "the body", lambda scope: scope.body, escape)

    def _header(self, name: str, value: bytes) -> bytes:
        def replace(text: bytes) -> bytes:
            place = f"the header {name}"
            return self._replace(text, place, lambda scope: name in (*CREDENTIAL_HEADERS, *scope.headers), str)

        if name == "authorization" and value[:6].lower() == b"basic ":
            try:
                pair = base64.b64decode(value[6:].strip(), validate=True)
            except binascii.Error:
                return replace(value) if _PLACEHOLDER.fullmatch(value[6:].strip()) else value
            if (replaced := replace(pair)) == pair:
                return value
            token = base64.b64encode(replaced)
            self.basic_tokens.add(token)
            return b"Basic " + token
        return replace(value)

    def _replace(
        self, text: bytes, place: str, fits: Callable[[SecretScope], bool], escape: Callable[[str], str]
    ) -> bytes:
        """Replace the placeholders whose scope `fits` this place. One pass, so no value is read as a placeholder."""

        def replace_one(match: re.Match[bytes]) -> bytes:
            entry = self._vault.by_placeholder.get(match[0].decode())
            if entry is None or self._count >= _MAX_PER_REQUEST:
                return match[0]
            name, secret = entry
            why = self._why_withheld(secret.scope)
            if not why and not fits(secret.scope):
                why = f"it is not meant for {place}"
            if why:
                self.withheld[name] = why
                return match[0]
            self._count += 1
            self.used.add(name)
            return escape(secret.value).encode()

        return _PLACEHOLDER.sub(replace_one, text) if self._vault.by_placeholder else text

    def _why_withheld(self, scope: SecretScope) -> str | None:
        """Return why a secret with this scope may not go into this request, or None if it may."""
        if not self._secure:
            return "the connection is not HTTPS"
        if not scope.hosts:
            return "it is bound to no host. Bind it under Keys in the panel, or with `jupyter sandbox secrets bind`"
        if not scope.is_for(self._endpoint):
            return "that is not one of its hosts"
        return None if scope.permits(self._methods, self._path.decode("latin-1")) else "its methods or paths differ"
