"""Calling any operation, as every face does. New sandboxes go to this environment's gateway; others may be on any."""

import asyncio
import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, cast

import msgspec

from ..api import messages as m
from ..api import operations
from ..api.children import Spawn
from ..api.lifecycle import (
    CREATE,
    DESTROY,
    DOCTOR,
    LIST,
    NARROW,
    STATUS,
    UNTIL_DISCONNECT,
    AgentGrant,
    CreateSandbox,
    DestroySandbox,
    Diagnose,
    Diagnosis,
    Sandboxes,
    Status,
)
from ..api.operation import Operation, ReplyT, RequestT, fields
from ..api.paths import RuntimePaths
from ..api.ports import PublicOrigin
from ..api.snapshots import Clone
from ..errors import SandboxError, no_sandbox, sandbox_ended
from ..text import quoted
from ..wire.filenames import escape_filename, unescape_filename
from .caller import base_caller, describe_caller
from .connection import Connection, Feed, GatewayLost, OnEvent
from .gateways import connect, ping
from .previews import hub_route

DEFAULT = "default"
_MAX_IDLE = 4


class Session:
    """Calls may overlap, and come from any thread or event loop. None is ever sent again once it may have run."""

    def __init__(
        self, terms: AgentGrant | None = None, default: Mapping[str, Any] | None = None, reading_creates: bool = True
    ) -> None:
        """With `terms` it is an agent's. `default` describes a default sandbox of its own, in place of the user's.

        `reading_creates` is whether an operation that only reads counts as that sandbox's first use.
        """
        self._reading_creates = reading_creates
        self._terms, self._default = terms, dict(default or {"name": DEFAULT})
        self._default_id: str | None = self._default.get("name")
        self._idle: defaultdict[Path, deque[Connection]] = defaultdict(deque)
        self._homes: dict[str, Path] = {}
        self._lifelines: dict[tuple[str, str], Connection] = {}
        """By the id and the name of the sandbox that each keeps alive."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the sandboxes whose lifetime is `connection`."""
        while self._lifelines:
            self._lifelines.popitem()[1].close()
        for connections in list(self._idle.values()):
            while connections:
                connections.pop().close()

    __del__ = close

    @property
    def tied(self) -> list[str]:
        """The ids of the sandboxes that end when this closes."""
        return [id for id, _ in self._lifelines]

    async def invoke(
        self,
        operation: Operation[Any, ReplyT],
        given: Mapping[str, Any],
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
    ) -> ReplyT:
        """Checks the fields as the gateway does, makes host paths absolute, and fills in `caller`."""
        values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
        # To JSON Schema, 3.0 is an integer.
        values |= {
            name: int(v) for name, v in values.items() if type(v) is float and v.is_integer() and abs(v) <= 1 << 53
        }
        for field in fields(operation.request):
            if field.is_host_path and isinstance(path := values.get(field.name, field.default), str) and path:
                values[field.name] = os.path.abspath(os.path.expanduser(path)) if "\0" not in path else path
            if field.is_spelled and isinstance(path := values.get(field.name), str):
                slash = "/" * (str(given.get(field.name)).endswith("/") and not path.endswith("/"))  # it means a folder
                with contextlib.suppress(UnicodeEncodeError):  # refused below
                    values[field.name] = escape_filename(unescape_filename(path)) + slash
        own = None
        if "caller" in operation.request.__struct_fields__:
            values["caller"], own = await self._caller(operation, values.get("profile"))
        if "front" in operation.request.__struct_fields__ and (route := hub_route()):
            values.setdefault("front", PublicOrigin(route=route, is_direct=False))
        try:
            body = msgspec.json.encode(values, enc_hook=os.fspath)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise operation.refusal(error) from None
        return await self.call(operation, operation.decode(body), on_event, feed, own)

    async def call(
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
        own: Path | None = None,
    ) -> ReplyT:
        """`own` is this environment's gateway, if that has just been found."""
        if operation.name == LIST.name:
            return cast(ReplyT, await self._list())
        if isinstance(request, Diagnose):
            return cast(ReplyT, await self._diagnose(request, on_event, own))
        if not isinstance(request, m.Addressed) or (
            isinstance(request, m.HistoricalRequest) and request.folder and not request.sandbox
        ):
            return await self._on(await self._own(own), operation, request, on_event, feed)
        if request.sandbox in (None, DEFAULT):
            creates = operation.name != DESTROY.name and (self._reading_creates or not operation.reads)
            request = msgspec.structs.replace(request, sandbox=await self._default_sandbox(on_event, creates))
        reference = cast(m.Addressed, request).sandbox or DEFAULT
        if (home := await self._home_of(reference)) is None and not operations.accepts_ended_sandbox(
            operation.name, request
        ):
            raise await self._not_found(reference)
        try:
            return await self._on(home or await self._own(), operation, request, on_event, feed)
        except SandboxError as error:
            if error.args == no_sandbox(quoted(reference)).args:  # that gateway does not know what became of it
                raise await self._not_found(reference) from None
            raise

    async def _not_found(self, reference: str) -> SandboxError:
        """Make the error for a sandbox that no gateway has. It says why that ended, if it is on record."""
        if ending := await self._recorded_end(reference):
            return sandbox_ended(quoted(reference), ending["message"], ending.get("hint", ""))
        return no_sandbox(quoted(reference))

    async def _recorded_end(self, reference: str) -> dict[str, str] | None:
        from ..store import history_queries
        from ..store.history import History

        agent = self._terms.agent if self._terms else None
        with contextlib.suppress(SandboxError), contextlib.closing(History(RuntimePaths.locate())) as history:
            ending = await asyncio.to_thread(history_queries.exit_details, history, str(os.getuid()), agent, reference)
            if ending and "message" in ending:
                return ending
        return None

    async def _on(
        self,
        connection: Connection,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
    ) -> ReplyT:
        is_lifeline = False
        try:
            reply = await connection.call(operation, request, on_event, feed)
            if isinstance(request, CreateSandbox | Clone | Spawn) and isinstance(reply, Status):
                self._homes[reply.id] = self._homes[reply.name] = connection.path
                if is_lifeline := request.lifetime == UNTIL_DISCONNECT:
                    self._lifelines[reply.id, reply.name] = connection
            elif isinstance(request, DestroySandbox) and operation.name == DESTROY.name:
                for names in list(self._lifelines):
                    if request.sandbox in names and (lifeline := self._lifelines.pop(names, None)):
                        lifeline.close()
            return reply
        except SandboxError as error:
            if error.reason == "not_found":
                self._homes.pop(getattr(request, "sandbox", None) or "", None)
            raise
        finally:
            if not is_lifeline:
                self._release(connection)

    def _release(self, connection: Connection) -> None:
        if len(idle := self._idle[connection.path]) < _MAX_IDLE:
            idle.append(connection)
        else:
            connection.close()

    async def _home_of(self, reference: str) -> Connection | None:
        """A connection to the gateway that has that sandbox."""
        if reference in self._homes:
            with contextlib.suppress(GatewayLost):
                return await self._to(self._homes[reference])
        paths = RuntimePaths.locate().gateway_sockets()
        for path in paths:
            try:
                if paths[1:]:
                    await self._on(await self._to(path), STATUS, m.Addressed(sandbox=reference))
                    self._homes[reference] = path
                return await self._to(path)
            except SandboxError as error:
                if error.reason not in ("not_found", "gateway_lost"):
                    raise
        return None

    async def _default_sandbox(self, on_event: OnEvent | None, create: bool) -> str | None:
        """Created on first use. Two callers may race for that, and then share it."""
        if self._default_id and (home := await self._home_of(self._default_id)):
            try:
                return (await self._on(home, STATUS, m.Addressed(sandbox=self._default_id))).id
            except SandboxError as error:
                if error.reason != "not_found":
                    raise
        if create:
            earlier = await self._recorded_end(self._default_id) if self._default_id else None
            try:
                status = await self.invoke(CREATE, self._default, on_event)
            except SandboxError as error:
                if error.reason != "name_taken":
                    raise
            else:
                self._default_id = self._default.get("name", status.id)
                notes = list(status.notes)
                if earlier and earlier["cause"] != "destroyed":
                    notes.append(f"This default sandbox is new. The last one is gone: {earlier['message']}")
                for note in notes:
                    if on_event and (waiting := on_event(m.Event(progress=f"[sandbox] {note}"))):
                        await waiting
        return self._default_id

    async def _list(self) -> Sandboxes:
        found = []
        for path in RuntimePaths.locate().gateway_sockets():
            with contextlib.suppress(GatewayLost):
                found += (await self._on(await self._to(path), LIST, m.Request())).sandboxes
        return Sandboxes(sorted(found, key=lambda status: status.created))

    async def _diagnose(self, request: Diagnose, on_event: OnEvent | None, own: Path | None) -> Diagnosis:
        from .. import doctor

        diagnosis = await self._on(await self._own(own), DOCTOR, request, on_event)
        diagnosis.bypasses = await asyncio.to_thread(doctor.find_bypasses, base_caller(), request.bypasses)
        return diagnosis

    async def _caller(self, operation: Operation[Any, Any], profile: object) -> tuple[m.Caller, Path]:
        name = self._terms.profile if self._terms else profile if isinstance(profile, str) else DEFAULT
        starts_a_box = operation.name in (CREATE.name, DOCTOR.name)
        with await connect() as connection:
            return await describe_caller(connection, name, with_secrets=starts_a_box), connection.path

    async def _own(self, known: Path | None = None) -> Connection:
        if known:
            with contextlib.suppress(GatewayLost):
                return await self._narrowed(await ping(known))
        return await self._narrowed(await connect())

    async def _to(self, path: Path) -> Connection:
        with contextlib.suppress(IndexError):
            while not (connection := self._idle[path].pop()).is_usable:
                connection.close()
            return connection
        return await self._narrowed(await ping(path))

    async def _narrowed(self, connection: Connection) -> Connection:
        if self._terms:
            try:
                await connection.call(NARROW, self._terms)
            except SandboxError:
                connection.close()
                raise
        return connection
