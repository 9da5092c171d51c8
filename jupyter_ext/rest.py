"""The gateway's operations as REST, behind Jupyter's login."""

import asyncio
import re
from collections.abc import Coroutine
from typing import Any

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from sandbox_kernel import client
from sandbox_kernel.api import commands, operations
from sandbox_kernel.api.operation import Operation
from sandbox_kernel.errors import SandboxError

_STATUS = {
    "bad_request": 400,
    "guest_error": 400,
    "forbidden": 403,
    "not_found": 404,
    "too_large": 413,
    "not_in_review": 409,
    **dict.fromkeys(("changed", "locked", "rejected", "denied", "revoked", "above_ceiling"), 409),
    **dict.fromkeys(("no_request", "no_secret"), 404),
}


class _Handler(APIHandler):
    auth_resource = "sandbox"
    _work: asyncio.Task[object] | None = None

    async def answer(self, work: Coroutine[Any, Any, object]) -> None:
        self._work = asyncio.create_task(work)
        await asyncio.wait([self._work])
        if self._work.cancelled():
            return
        try:
            reply = self._work.result()
        except SandboxError as error:
            self.set_status(_STATUS.get(error.reason, 503))
            reply = error.to_json()
        await self.finish(msgspec.json.encode(reply))

    async def call(self, operation: Operation[Any, Any], body: bytes, **fields: object) -> None:
        """`fields` come from the URL, and take the place of the body's."""

        async def work() -> object:
            given = msgspec.json.encode({**_object(operation, body), **fields})
            request = operation.decode(given)
            with client.Session() as session:
                return await session.call(operation, request)

        await self.answer(work())

    def on_connection_close(self) -> None:
        if self._work:
            self._work.cancel()


class _Reader(_Handler):
    # Looking is not activity, or a page that polls would keep the server from ever being culled.
    _track_activity = False


class SandboxesHandler(_Reader):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        async def work() -> object:
            with client.Session() as session:
                return (await session.invoke(operations.LIST, {})).sandboxes

        await self.answer(work())


class SandboxHandler(_Reader):
    @web.authenticated
    @authorized
    async def get(self, sandbox: str) -> None:
        await self.call(operations.STATUS, b"", sandbox=sandbox)


class ExecHandler(_Handler):
    @web.authenticated
    @authorized("execute")  # type: ignore[untyped-decorator]
    async def post(self, sandbox: str) -> None:
        await self.call(commands.EXEC, self.request.body, sandbox=sandbox, stream=False)


class DiffHandler(_Reader):
    @web.authenticated
    @authorized
    async def get(self, sandbox: str) -> None:
        await self.call(operations.DIFF, b"", sandbox=sandbox, paths=self.get_arguments("path"))


class SettleHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, sandbox: str, verb: str) -> None:
        await self.call(operations.OPERATIONS[verb], self.request.body, sandbox=sandbox, folder=None)


class NetReader(_Reader):
    @web.authenticated
    @authorized
    async def get(self, sandbox: str, verb: str | None) -> None:
        limit = self.get_argument("limit", "") if verb == "log" else ""
        fields = {"limit": int(limit) if re.fullmatch(r"[0-9]{1,9}", limit) else limit} if limit else {}
        await self.call(operations.OPERATIONS[f"net-{verb or 'status'}"], b"", sandbox=sandbox, **fields)


class NetHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, sandbox: str, verb: str) -> None:
        await self.call(operations.OPERATIONS[f"net-{verb}"], self.request.body, sandbox=sandbox)


class SecretsReader(_Reader):
    @web.authenticated
    @authorized
    async def get(self, sandbox: str) -> None:
        await self.call(operations.SECRETS_LIST, b"", sandbox=sandbox)


class SecretHandler(_Handler):
    @web.authenticated
    @authorized
    async def put(self, sandbox: str, name: str) -> None:
        await self.call(operations.SECRETS_SET, self.request.body, sandbox=sandbox, name=name)

    @web.authenticated
    @authorized
    async def delete(self, sandbox: str, name: str) -> None:
        await self.call(operations.SECRETS_UNSET, b"", sandbox=sandbox, name=name)


def _object(operation: Operation[Any, Any], body: bytes) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(body or b"{}", type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise operation.refusal(error) from None


_ONE = r"/api/sandbox/sandboxes/([^/]+)"
ROUTES = [
    (r"/api/sandbox/sandboxes/?", SandboxesHandler),
    (_ONE, SandboxHandler),
    (rf"{_ONE}/exec", ExecHandler),
    (rf"{_ONE}/diff", DiffHandler),
    (rf"{_ONE}/(apply|discard)", SettleHandler),
    (rf"{_ONE}/net(?:/(log|suggest))?", NetReader),
    (rf"{_ONE}/net/(allow|deny|revoke|lock|request|grant|reject)", NetHandler),
    (rf"{_ONE}/secrets", SecretsReader),
    (rf"{_ONE}/secrets/([^/]+)", SecretHandler),
]
