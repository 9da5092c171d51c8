"""Asking the Hub who owns a token. The service needs no rights of its own for that."""

import asyncio
import contextlib
import hashlib
import http.client
import logging
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec

from ..errors import SandboxError
from ..policy.shared_gateway import ServiceOptions, read_hub_api
from ..text import printable

log = logging.getLogger(__name__)

ADMIN_SCOPES = ("admin:servers", "custom:sandbox:admin")
"""Either scope, unfiltered, makes an administrator. A server's token has neither, even if its user is one."""

_CACHE_SECONDS = 20.0
_REVOKED_SECONDS = 600.0
_MAX_CACHED = 20_000
_MAX_CONCURRENT = 4
_MAX_WAITING = 1000
_TIMEOUT = 20


class _TokenOwner(msgspec.Struct):
    """The part of the Hub's reply that we use."""

    name: str
    kind: str
    scopes: list[str]
    groups: list[str] = []


@dataclass(frozen=True)
class HubIdentity:
    """A caller, as the Hub describes them. `is_user` is False for another service."""

    name: str
    groups: frozenset[str]
    is_user: bool
    is_admin: bool


class _LookupQueue:
    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(_MAX_CONCURRENT)
        self.waiting = 0


class Hub:
    """The Hub's API, with a short cache of its answers."""

    def __init__(self, service: ServiceOptions, env: Mapping[str, str]) -> None:
        """`env` holds the variables that a Hub sets for a service that it starts."""
        try:
            self.api = read_hub_api(service.hub_api or env.get("JUPYTERHUB_API_URL", ""))
        except ValueError:
            hint = 'Set `hub_api` under [service], as in "http://127.0.0.1:8081/hub/api", or let the Hub start this.'
            raise SandboxError("bad_settings", "The Hub's address is not known.", hint) from None
        self._name = service.name or env.get("JUPYTERHUB_SERVICE_NAME") or "sandbox"
        try:
            authority = service.hub_ca_file or env.get("JUPYTERHUB_SSL_CLIENT_CA") or None
            self._context = ssl.create_default_context(cafile=authority)
            if certificate := env.get("JUPYTERHUB_SSL_CERTFILE"):
                self._context.load_cert_chain(certificate, env.get("JUPYTERHUB_SSL_KEYFILE"))
        except OSError as error:
            message = f"The TLS files for reaching the Hub cannot be used: {error}."
            raise SandboxError("bad_settings", message, "Check `hub_ca_file` under [service].") from None
        self._cache: dict[bytes, tuple[float, _TokenOwner]] = {}
        self._revoked: dict[bytes, tuple[float, _TokenOwner]] = {}
        # Two queues, so that a flood of wrong tokens does not delay users whose tokens were valid before.
        self._known_token_queue = _LookupQueue()
        self._new_token_queue = _LookupQueue()

    async def identify(self, token: str, may_be_revoked: bool = False) -> HubIdentity:
        """Return the token's owner, or raise SandboxError if the token is unknown or not for this service.

        With `may_be_revoked`, also accept a token that the Hub has recently revoked.
        """
        owner = await self._find_owner(token) if token else None
        if owner is None and may_be_revoked:
            until, former = self._revoked.get(_token_hash(token), (0, None))
            owner = former if time.monotonic() < until else None
        if owner is None:
            message = "The Hub does not know that token."
            raise SandboxError("not_logged_in", message, "Restart your server, or get a new token from the Hub.")
        needed = f"access:services!service={self._name}"
        if not {needed, "access:services"}.intersection(owner.scopes):
            hint = f"An administrator must give {needed} to your role, and to the role `server`."
            raise SandboxError("forbidden", "Your token on the Hub is not for the shared gateway.", hint)
        is_admin = any(scope in owner.scopes for scope in ADMIN_SCOPES)
        return HubIdentity(owner.name, frozenset(owner.groups), owner.kind == "user", is_admin)

    async def _find_owner(self, token: str) -> _TokenOwner | None:
        key = _token_hash(token)
        if (cached := self._cache.get(key)) and cached[0] > time.monotonic():
            return cached[1]
        queue = self._known_token_queue if cached else self._new_token_queue
        if queue.waiting >= _MAX_WAITING:
            raise SandboxError("too_many", "The shared gateway is waiting for the Hub.", "Try again in a moment.")
        queue.waiting += 1
        try:
            async with queue.slots:
                owner = await asyncio.to_thread(self._request_owner, token)
        finally:
            queue.waiting -= 1
        self._cache.pop(key, None)
        if owner:
            _remember(self._cache, key, owner, _CACHE_SECONDS)
        elif cached:
            log.debug("The Hub has revoked a token of %r", cached[1].name)
            _remember(self._revoked, key, cached[1], _REVOKED_SECONDS)
        return owner

    def _request_owner(self, token: str) -> _TokenOwner | None:
        url = urlsplit(self.api)
        connection = (
            http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT, context=self._context)
            if url.scheme == "https"
            else http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT)
        )
        try:
            with contextlib.closing(connection):
                connection.request("GET", f"{url.path}/user", headers={"Authorization": f"token {token}"})
                response = connection.getresponse()
                if response.status in (401, 403):
                    return None
                if response.status != 200:
                    raise OSError(f"it answered with status {response.status}")
                return msgspec.json.decode(response.read(), type=_TokenOwner)
        except (OSError, ValueError, http.client.HTTPException) as error:
            message = printable(f"The shared gateway cannot ask the Hub who you are: {error}.")
            hint = "Try again. If it lasts, an administrator should check `hub_api` under [service]."
            raise SandboxError("engine_unavailable", message, hint) from None


def _token_hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _remember(table: dict[bytes, tuple[float, _TokenOwner]], key: bytes, owner: _TokenOwner, seconds: float) -> None:
    if len(table) >= _MAX_CACHED:
        del table[next(iter(table))]
    table[key] = time.monotonic() + seconds, owner
