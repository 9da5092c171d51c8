"""The gateway's operations as REST, behind Jupyter's login."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from sandbox_kernel import client
from sandbox_kernel.api import operations
from sandbox_kernel.api.messages import Addressed, Pending
from sandbox_kernel.errors import SandboxError

_STATUS = {
    "bad_request": 400,
    "guest_error": 400,
    "forbidden": 403,
    "not_found": 404,
    "too_large": 413,
    "not_in_review": 409,
    "changed": 409,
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
        await self.answer(client.list_sandboxes())


class SandboxHandler(_Reader):
    @web.authenticated
    @authorized
    async def get(self, sandbox: str) -> None:
        await self.answer(client.call_sandbox(operations.STATUS, Addressed(sandbox=sandbox)))


class ExecHandler(_Handler):
    @web.authenticated
    @authorized("execute")  # type: ignore[untyped-decorator]
    async def post(self, sandbox: str) -> None:
        async def execute() -> object:
            request = operations.EXEC.decode(self.request.body)
            request.sandbox, request.stream = sandbox, False
            return await client.call_sandbox(operations.EXEC, request)

        await self.answer(execute())


class DiffHandler(_Reader):
    @web.authenticated
    @authorized
    async def get(self, sandbox: str) -> None:
        await self.answer(
            client.call_gateway(operations.DIFF, Pending(sandbox=sandbox, paths=self.get_arguments("path")))
        )


class SettleHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self, sandbox: str, verb: str) -> None:
        async def settle() -> object:
            operation = operations.OPERATIONS[verb]
            request = operation.decode(self.request.body)
            request.sandbox, request.folder = sandbox, None
            return await client.call_gateway(operation, request)

        await self.answer(settle())


ROUTES = [
    (r"/api/sandbox/sandboxes/?", SandboxesHandler),
    (r"/api/sandbox/sandboxes/([^/]+)", SandboxHandler),
    (r"/api/sandbox/sandboxes/([^/]+)/exec", ExecHandler),
    (r"/api/sandbox/sandboxes/([^/]+)/diff", DiffHandler),
    (r"/api/sandbox/sandboxes/([^/]+)/(apply|discard)", SettleHandler),
]
