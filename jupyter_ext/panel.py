"""The routes that the JupyterLab panel needs besides REST. They are private to the panel."""

import asyncio
import codecs
import contextlib
import json
import os
import secrets
import weakref
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado import web
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from sandbox_kernel import client
from sandbox_kernel.api.commands import SHELL
from sandbox_kernel.api.messages import Event
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.provisioner import SandboxProvisioner
from sandbox_kernel.text import printable

from .kernel_guard import KernelChoices
from .root_dir import root_of

_MAX_PATH = 4096

AttemptIds = weakref.WeakKeyDictionary[SandboxError, str]
"""An id for each failed attempt, so that a page can show each one once."""

_MAX_BYTES_PER_SECOND = 2 << 20
"""A browser buffers all that it is sent, so a guest that prints faster than it draws would fill its memory."""
_UNSUPPORTED_DATA = 1003


class NotebookHandler(APIHandler):
    """Reports where a notebook's file is, and whether it must run on a sandboxed kernel.

    The answer comes from a record that a guest cannot write.
    """

    auth_resource = "sandbox"
    _track_activity = False

    def initialize(self, choices: KernelChoices) -> None:
        self._choices = choices

    @web.authenticated
    @authorized
    async def get(self) -> None:
        path = self.get_query_argument("path", strip=False)
        if ".." in path.split("/") or "\0" in path or len(path) > _MAX_PATH:
            raise web.HTTPError(400, "Give the notebook's path from the server's root, with no .. in it.")
        kernel = await asyncio.to_thread(self._choices.required, path)
        has_run = bool(kernel) and await asyncio.to_thread(self._choices.has_run_sandboxed, path)
        root = root_of(self.settings["serverapp"], self.contents_manager)
        folder, name = os.path.split(os.path.join(root, path.strip("/")))
        file = os.path.join(await asyncio.to_thread(os.path.realpath, folder), name)
        self.set_header("Cache-Control", "no-store")
        self.finish({"kernel": kernel, "has_run_sandboxed": has_run, "file": file})


class FailuresHandler(APIHandler):
    """Reports why the last restart of each kernel could not start a sandbox."""

    auth_resource = "sandbox"
    _track_activity = False

    def initialize(self, attempts: AttemptIds) -> None:
        self._attempts = attempts

    @web.authenticated
    @authorized
    def get(self) -> None:
        """List the failures, by kernel id."""
        failures = {}
        for kernel_id in self.kernel_manager.list_kernel_ids():
            provisioner = self.kernel_manager.get_kernel(kernel_id).provisioner
            if isinstance(provisioner, SandboxProvisioner) and (error := provisioner.failure):
                attempt = self._attempts.setdefault(error, secrets.token_hex(8))
                failures[kernel_id] = {**error.to_json(), "attempt": attempt}
        self.set_header("Cache-Control", "no-store")
        self.finish(failures)


class TerminalHandler(WebSocketMixin, WebSocketHandler, JupyterHandler):
    """A shell in a sandbox, for as long as the websocket is open.

    Messages are JSON lists, as in Jupyter's own terminals. The browser sends ["stdin", TEXT] and ["set_size", ROWS,
    COLUMNS]. It receives ["stdout", TEXT], and finally ["exit", STATUS] or ["error", TEXT].
    """

    auth_resource = "sandbox"
    _task: asyncio.Task[None] | None = None

    def initialize(self) -> None:
        self._input: asyncio.Queue[bytes | tuple[int, int]] = asyncio.Queue(64)
        self._terminal_filter = client.TerminalFilter()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @ws_authenticated
    async def get(self, sandbox: str) -> None:
        if not await ensure_async(
            self.authorizer.is_authorized(self, self.current_user, "execute", self.auth_resource)
        ):
            raise web.HTTPError(403, "A terminal needs the permission 'execute' on the resource 'sandbox'.")
        await super().get(sandbox)

    def open(self, *arguments: Any, **options: Any) -> None:
        super().open(*arguments, **options)
        self._task = asyncio.create_task(self._serve(arguments[0]))

    async def on_message(self, message: str | bytes) -> None:
        if (item := _parse_message(message)) is None:
            self.close(_UNSUPPORTED_DATA, 'Send ["stdin", TEXT] or ["set_size", ROWS, COLUMNS].')
        elif self._task and not self._task.done():
            if isinstance(item, bytes):  # Jupyter counts each setting whose name ends in _last_activity
                self.settings["sandbox_terminal_last_activity"] = datetime.now(UTC)
            await self._input.put(item)

    def on_close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _serve(self, sandbox: str) -> None:
        try:
            with contextlib.suppress(WebSocketClosedError), client.Session() as session:
                try:
                    result = await session.invoke(SHELL, {"sandbox": sandbox}, self._draw, self._feed())
                except SandboxError as error:
                    await self._send("error", printable(f"{error.message} {error.hint}"))
                else:
                    await self._send("exit", result.exit_code)
        finally:
            self.close()
            while not self._input.empty():  # a message may be waiting for room
                self._input.get_nowait()

    async def _feed(self) -> AsyncIterator[bytes | tuple[int, int]]:
        while True:
            yield await self._input.get()

    async def _draw(self, event: Event) -> None:
        data = self._terminal_filter.show(event)
        if text := self._decoder.decode(data):
            await self._send("stdout", text)
            await asyncio.sleep(len(data) / _MAX_BYTES_PER_SECOND)

    async def _send(self, kind: str, value: str | int) -> None:
        await self.write_message(json.dumps([kind, value]))


def _parse_message(message: str | bytes) -> bytes | tuple[int, int] | None:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(message):
            case ["stdin", str(text)]:
                return text.encode(errors="replace")
            case ["set_size", int(rows), int(columns), *_] if 0 < rows <= 10_000 and 0 < columns <= 10_000:
                return rows, columns
    return None


def rules(choices: KernelChoices) -> list[tuple[Any, ...]]:
    """Return the panel's entries for an extension's `handlers`."""
    return [
        (r"/sandbox/panel/notebook", NotebookHandler, {"choices": choices}),
        (r"/sandbox/panel/failures", FailuresHandler, {"attempts": AttemptIds()}),
        (r"/sandbox/panel/terminal/([0-9a-f]{8})", TerminalHandler),
    ]
