"""Asking the Hub whose a token is. The service needs no rights of its own for that."""

import asyncio
import contextlib
import hashlib
import http.client
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec

from ..errors import SandboxError
from ..policy.shared_gateway import ServiceOptions, read_hub_api
from ..text import printable

ADMIN_SCOPES = ("admin:servers", "custom:sandbox:admin")
"""Either, with no filter. A server's own token has neither, even if its user is an administrator."""

_REMEMBERED = 20.0
_AFTER_REVOCATION = 600.0
_MAX_REMEMBERED = 20_000
_AT_ONCE = 4
_MAX_WAITING = 1000
_TIMEOUT = 20


class _Model(msgspec.Struct):
    name: str
    kind: str
    scopes: list[str]
    groups: list[str] = []


@dataclass(frozen=True)
class HubIdentity:
    name: str
    groups: frozenset[str]
    is_user: bool
    is_admin: bool


class _Lane:
    def __init__(self) -> None:
        self.asking, self.waiting = asyncio.Semaphore(_AT_ONCE), 0


class Hub:
    def __init__(self, service: ServiceOptions, variables: Mapping[str, str]) -> None:
        """The variables are those that a Hub gives a service which it starts."""
        try:
            self.api = read_hub_api(service.hub_api or variables.get("JUPYTERHUB_API_URL", ""))
        except ValueError:
            hint = 'Set `hub_api` under [service], as in "http://127.0.0.1:8081/hub/api", or let the Hub start this.'
            raise SandboxError("bad_settings", "The Hub's address is not known.", hint) from None
        self._name = service.name or variables.get("JUPYTERHUB_SERVICE_NAME") or "sandbox"
        try:
            authority = service.hub_ca_file or variables.get("JUPYTERHUB_SSL_CLIENT_CA") or None
            self._context = ssl.create_default_context(cafile=authority)
            if certificate := variables.get("JUPYTERHUB_SSL_CERTFILE"):
                self._context.load_cert_chain(certificate, variables.get("JUPYTERHUB_SSL_KEYFILE"))
        except OSError as error:
            message = f"The TLS files for reaching the Hub cannot be used: {error}."
            raise SandboxError("bad_settings", message, "Check `hub_ca_file` under [service].") from None
        self._known: dict[bytes, tuple[float, _Model]] = {}
        self._revoked: dict[bytes, tuple[float, _Model]] = {}
        # Apart, so that a flood of wrong tokens holds up nobody whose token has been good.
        self._for_known, self._for_new = _Lane(), _Lane()

    async def identify(self, token: str, may_be_revoked: bool = False) -> HubIdentity:
        """`may_be_revoked` takes one that the Hub has lately stopped knowing, too."""
        model = await self._model(token) if token else None
        if model is None and may_be_revoked:
            until, former = self._revoked.get(_key(token), (0, None))
            model = former if time.monotonic() < until else None
        if model is None:
            message = "The Hub does not know that token."
            raise SandboxError("not_logged_in", message, "Restart your server, or get a new token from the Hub.")
        needed = f"access:services!service={self._name}"
        if not {needed, "access:services"}.intersection(model.scopes):
            hint = f"An administrator must give {needed} to your role, and to the role `server`."
            raise SandboxError("forbidden", "Your token on the Hub is not for the shared gateway.", hint)
        is_admin = any(scope in model.scopes for scope in ADMIN_SCOPES)
        return HubIdentity(model.name, frozenset(model.groups), model.kind == "user", is_admin)

    async def _model(self, token: str) -> _Model | None:
        key = _key(token)
        if (known := self._known.get(key)) and known[0] > time.monotonic():
            return known[1]
        lane = self._for_known if known else self._for_new
        if lane.waiting >= _MAX_WAITING:
            raise SandboxError("too_many", "The shared gateway is waiting for the Hub.", "Try again in a moment.")
        lane.waiting += 1
        try:
            async with lane.asking:
                model = await asyncio.to_thread(self._ask, token)
        finally:
            lane.waiting -= 1
        self._known.pop(key, None)
        if model:
            _remember(self._known, key, model, _REMEMBERED)
        elif known:
            _remember(self._revoked, key, known[1], _AFTER_REVOCATION)
        return model

    def _ask(self, token: str) -> _Model | None:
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
                return msgspec.json.decode(response.read(), type=_Model)
        except (OSError, ValueError, http.client.HTTPException) as error:
            message = printable(f"The shared gateway cannot ask the Hub who you are: {error}.")
            hint = "Try again. If it lasts, an administrator should check `hub_api` under [service]."
            raise SandboxError("engine_unavailable", message, hint) from None


def _key(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _remember(table: dict[bytes, tuple[float, _Model]], key: bytes, model: _Model, seconds: float) -> None:
    if len(table) >= _MAX_REMEMBERED:
        del table[next(iter(table))]
    table[key] = time.monotonic() + seconds, model
