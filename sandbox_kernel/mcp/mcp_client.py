"""One connected MCP client. The gateway decides what it may do; this module holds what ends when it disconnects."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from ..api import messages as m
from ..api.commands import PS
from ..api.lifecycle import DESTROY, STATUS, UNTIL_DISCONNECT, AgentGrant, Status
from ..api.operation import Operation, ReplyT, fields
from ..api.telemetry import INFO
from ..client import OnEvent, Session
from ..client.session import DEFAULT
from ..errors import SandboxError
from ..text import quoted

MAX_CALLS = 64
FOLLOW_SECONDS = 30
"""The default timeout of `follow`. A tool's result comes only at the end, so it must not follow for ever."""


class McpClient:
    """The gateway session and the default sandbox of one MCP client."""

    def __init__(self, grant: AgentGrant) -> None:
        self.grant = grant
        self.session = Session(grant, {"title": "default", "lifetime": UNTIL_DISCONNECT})
        self.default_id: str | None = None
        self._default_lock = asyncio.Lock()
        self._calls = 0

    async def invoke(
        self, operation: Operation[Any, ReplyT], given: Mapping[str, Any], on_event: OnEvent | None = None
    ) -> ReplyT:
        """Call an operation with the client's rights. Without a `sandbox`, use its default sandbox."""
        values = self._with_defaults(operation, given)
        if self._calls >= MAX_CALLS:
            raise SandboxError("too_many", f"{MAX_CALLS} calls are under way already.", "Wait for some to end.")
        self._calls += 1
        try:
            is_for_default = issubclass(operation.request, m.Addressed) and values.get("sandbox") in (None, DEFAULT)
            if is_for_default and operation is not DESTROY:
                values["sandbox"] = await self._default_sandbox(operation, values, on_event)
            return await self.session.invoke(operation, values, on_event)
        finally:
            self._calls -= 1

    async def had_a_job_since(self, moment: float) -> bool:
        """Return True if a sandbox that ends with this client has run a job since `moment`.

        A sandbox that is older than the ceiling's lifetime does not count.
        """
        for sandbox in self.session.owned_sandboxes:
            with contextlib.suppress(SandboxError):
                runs = (await self.session.invoke(PS, {"sandbox": sandbox})).runs
                if not any(run.started + run.duration > moment for run in runs):
                    continue
                status = await self.session.invoke(STATUS, {"sandbox": sandbox})
                info = await self.session.invoke(INFO, {})
                if time.time() - status.created < (info.limits["lifetime"] or 0):
                    return True
        return False

    async def _default_sandbox(
        self, operation: Operation[Any, Any], values: dict[str, Any], on_event: OnEvent | None
    ) -> str:
        """Return the default sandbox's id, and create it on first use.

        Models make calls in parallel, so without the lock the first few would each create one.
        """
        async with self._default_lock:
            operation.decode(msgspec.json.encode(values))  # an invalid call must create nothing
            self.default_id = (await self.session.invoke(STATUS, {}, on_event)).id
            return self.default_id

    def _with_defaults(self, operation: Operation[Any, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        if private := given.keys() & m.PRIVATE_FIELDS:
            raise operation.unknown_field(min(private))
        values = dict(given)
        if "lifetime" in operation.request.__struct_fields__ and operation.reply is Status:
            values.setdefault("lifetime", UNTIL_DISCONNECT)
        if values.get("follow") and "timeout" in operation.request.__struct_fields__:
            values.setdefault("timeout", FOLLOW_SECONDS)
        for field in fields(operation.request):
            path = values.get(field.name, field.default)
            if field.is_host_path and isinstance(path, str) and path:
                values[field.name] = self._from_first_root(path)
        return values

    def _from_first_root(self, path: str) -> str:
        """Resolve a relative path against the first root. A desktop client's working folder is arbitrary."""
        if path.startswith(("/", "~")):
            return path
        if not self.grant.roots:
            hint = "Its roots are: none. The user names them with --root at launch."
            raise SandboxError("forbidden", f"{quoted(path)} is outside this agent's roots.", hint)
        return os.path.join(self.grant.roots[0], path)
