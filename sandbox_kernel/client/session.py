"""Calling any operation, as every face does.

New sandboxes go to this environment's gateway. An existing sandbox may be on any gateway of the same state folder.
"""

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
_DEFAULT_PROFILE = "default"
_MAX_IDLE = 4


class Session:
    """A client of the gateways, with a pool of connections.

    Calls may overlap, and may come from any thread or event loop. A call that may have run is never sent again.
    """

    def __init__(
        self, grant: AgentGrant | None = None, default: Mapping[str, Any] | None = None, reading_creates: bool = True
    ) -> None:
        """Create a session. It connects on first use.

        With `grant`, it has only an MCP client's rights. `default` holds the `create` fields of a private default
        sandbox, to use instead of the user's. If `reading_creates` is false, an operation that only reads does not
        create the default sandbox.
        """
        self._reading_creates = reading_creates
        self._grant = grant
        self._default = dict(default or {"name": DEFAULT})
        self._default_id: str | None = self._default.get("name")
        self._idle: defaultdict[Path, deque[Connection]] = defaultdict(deque)
        self._gateway_of: dict[str, Path] = {}
        """The socket of the gateway that has each known sandbox, by id and by name."""
        self._owner_connections: dict[tuple[str, str], Connection] = {}
        """The connections that keep sandboxes alive, by each sandbox's id and name."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close all connections that are not in a call. This ends the sandboxes whose lifetime is `connection`."""
        while self._owner_connections:
            self._owner_connections.popitem()[1].close()
        for connections in list(self._idle.values()):
            while connections:
                connections.pop().close()

    __del__ = close

    @property
    def owned_sandboxes(self) -> list[str]:
        """The ids of the sandboxes that end when this session closes."""
        return [id for id, _ in self._owner_connections]

    async def invoke(
        self,
        operation: Operation[Any, ReplyT],
        given: Mapping[str, Any],
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
    ) -> ReplyT:
        """Call an operation with plain values as its fields, and return its reply.

        This checks the fields as the gateway does, makes host paths absolute, and fills in `caller`.
        """
        values = _normalised_fields(operation, given)
        own_gateway = None
        if "caller" in operation.request.__struct_fields__:
            values["caller"], own_gateway = await self._caller(operation, values.get("profile"))
        if "front" in operation.request.__struct_fields__ and (route := hub_route()):
            values.setdefault("front", PublicOrigin(route=route, is_direct=False))
        try:
            body = msgspec.json.encode(values, enc_hook=os.fspath)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise operation.refusal(error) from None
        return await self.call(operation, operation.decode(body), on_event, feed, own_gateway)

    async def call(
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
        own_gateway: Path | None = None,
    ) -> ReplyT:
        """Send a request to the gateway that has its sandbox, or else to this environment's.

        `own_gateway` is the socket of this environment's gateway, if the caller has just found it.
        """
        if operation.name == LIST.name:
            return cast(ReplyT, await self._list())
        if isinstance(request, Diagnose):
            return cast(ReplyT, await self._diagnose(request, on_event, own_gateway))
        is_by_folder = isinstance(request, m.HistoricalRequest) and request.folder and not request.sandbox
        if is_by_folder or not isinstance(request, m.Addressed):
            return await self._call_on(await self._connect_own(own_gateway), operation, request, on_event, feed)
        if request.sandbox in (None, DEFAULT):
            creates = operation.name != DESTROY.name and (self._reading_creates or not operation.reads)
            request = msgspec.structs.replace(request, sandbox=await self._default_sandbox(on_event, creates))
        reference = cast(m.Addressed, request).sandbox or DEFAULT
        connection = await self._connect_to_sandbox(reference)
        if connection is None and not operations.accepts_ended_sandbox(operation.name, request):
            raise await self._not_found(reference)
        try:
            return await self._call_on(connection or await self._connect_own(), operation, request, on_event, feed)
        except SandboxError as error:
            if error.args == no_sandbox(quoted(reference)).args:  # that gateway does not know what became of it
                raise await self._not_found(reference) from None
            raise

    async def _not_found(self, reference: str) -> SandboxError:
        """Make the error for a sandbox that no gateway has. It says why the sandbox ended, if that is recorded."""
        if ending := await self._recorded_end(reference):
            return sandbox_ended(quoted(reference), ending["message"], ending.get("hint", ""))
        return no_sandbox(quoted(reference))

    async def _recorded_end(self, reference: str) -> dict[str, str] | None:
        from ..store.history import History

        agent = self._grant.agent if self._grant else None
        with contextlib.suppress(SandboxError), contextlib.closing(History(RuntimePaths.locate())) as history:
            ending = await asyncio.to_thread(history.exit_details, str(os.getuid()), agent, reference)
            if ending and "message" in ending:
                return ending
        return None

    async def _call_on(
        self,
        connection: Connection,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
    ) -> ReplyT:
        """Make a call on a connection. Then keep the connection as a new sandbox's owner, or release it."""
        is_owner = False
        try:
            reply = await connection.call(operation, request, on_event, feed)
            if isinstance(request, CreateSandbox | Clone | Spawn) and isinstance(reply, Status):
                self._gateway_of[reply.id] = connection.path
                self._gateway_of[reply.name] = connection.path
                is_owner = request.lifetime == UNTIL_DISCONNECT
                if is_owner:
                    self._owner_connections[reply.id, reply.name] = connection
            elif isinstance(request, DestroySandbox) and operation.name == DESTROY.name:
                for names in list(self._owner_connections):
                    if request.sandbox in names and (owner_connection := self._owner_connections.pop(names, None)):
                        owner_connection.close()
            return reply
        except SandboxError as error:
            if error.reason == "not_found":
                self._gateway_of.pop(getattr(request, "sandbox", None) or "", None)
            raise
        finally:
            if not is_owner:
                self._release(connection)

    def _release(self, connection: Connection) -> None:
        idle = self._idle[connection.path]
        if len(idle) < _MAX_IDLE:
            idle.append(connection)
        else:
            connection.close()

    async def _connect_to_sandbox(self, reference: str) -> Connection | None:
        """Return a connection to the gateway that has a sandbox, or None if none has it.

        If only one gateway runs, it is not asked first.
        """
        if reference in self._gateway_of:
            with contextlib.suppress(GatewayLost):
                return await self._connect_to(self._gateway_of[reference])
        paths = RuntimePaths.locate().gateway_sockets()
        for path in paths:
            try:
                if len(paths) > 1:
                    await self._call_on(await self._connect_to(path), STATUS, m.Addressed(sandbox=reference))
                    self._gateway_of[reference] = path
                return await self._connect_to(path)
            except SandboxError as error:
                if error.reason not in ("not_found", "gateway_lost"):
                    raise
        return None

    async def _default_sandbox(self, on_event: OnEvent | None, create: bool) -> str | None:
        """Return the default sandbox's id or name, and create the sandbox if `create` is true.

        Two callers may race to create it, and then share it.
        """
        if self._default_id and (connection := await self._connect_to_sandbox(self._default_id)):
            try:
                return (await self._call_on(connection, STATUS, m.Addressed(sandbox=self._default_id))).id
            except SandboxError as error:
                if error.reason != "not_found":
                    raise
        if create:
            loss = await self._loss_of_default()
            try:
                status = await self.invoke(CREATE, self._default, on_event)
            except SandboxError as error:
                if error.reason != "name_taken":
                    raise
            else:
                self._default_id = self._default.get("name", status.id)
                notes = list(status.notes)
                if loss:
                    notes.append(f"This default sandbox is new. The last one is gone: {loss}")
                for note in notes:
                    if on_event and (waiting := on_event(m.Event(progress=f"[sandbox] {note}"))):
                        await waiting
        return self._default_id

    async def _loss_of_default(self) -> str | None:
        """Return why the last default sandbox is gone, or None if there is nothing to explain.

        A private one needs no explanation if this session destroyed it, and the user's needs none if anyone did.
        """
        ending = await self._recorded_end(self._default_id) if self._default_id else None
        if self._default_id in self.owned_sandboxes:  # it was private, and this session did not destroy it
            return ending["message"] if ending else "Its gateway was lost."
        return ending["message"] if ending and ending["cause"] != "destroyed" else None

    async def _list(self) -> Sandboxes:
        sandboxes = []
        for path in RuntimePaths.locate().gateway_sockets():
            with contextlib.suppress(GatewayLost):
                sandboxes += (await self._call_on(await self._connect_to(path), LIST, m.Request())).sandboxes
        return Sandboxes(sorted(sandboxes, key=lambda status: status.created))

    async def _diagnose(self, request: Diagnose, on_event: OnEvent | None, own_gateway: Path | None) -> Diagnosis:
        from .. import doctor

        diagnosis = await self._call_on(await self._connect_own(own_gateway), DOCTOR, request, on_event)
        diagnosis.bypasses = await asyncio.to_thread(doctor.find_bypasses, base_caller(), request.bypasses)
        return diagnosis

    async def _caller(self, operation: Operation[Any, Any], profile: object) -> tuple[m.Caller, Path]:
        """Return the `caller` field for a request, and the socket of this environment's gateway."""
        if self._grant:
            profile = self._grant.profile
        name = profile if isinstance(profile, str) else _DEFAULT_PROFILE
        starts_a_box = operation.name in (CREATE.name, DOCTOR.name)
        with await connect() as connection:
            return await describe_caller(connection, name, with_secrets=starts_a_box), connection.path

    async def _connect_own(self, known: Path | None = None) -> Connection:
        if known:
            with contextlib.suppress(GatewayLost):
                return await self._drop_privileges(await ping(known))
        return await self._drop_privileges(await connect())

    async def _connect_to(self, path: Path) -> Connection:
        """Return an idle connection to a gateway, or a new one."""
        with contextlib.suppress(IndexError):
            while not (connection := self._idle[path].pop()).is_usable:
                connection.close()
            return connection
        return await self._drop_privileges(await ping(path))

    async def _drop_privileges(self, connection: Connection) -> Connection:
        """Limit a new connection to the session's grant, if it has one."""
        if self._grant:
            try:
                await connection.call(NARROW, self._grant)
            except SandboxError:
                connection.close()
                raise
        return connection


def _normalised_fields(operation: Operation[Any, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields as JSON values, with host paths made absolute and file names escaped."""
    values = {name: _plain_value(value) for name, value in given.items()}
    for field in fields(operation.request):
        path = values.get(field.name, field.default)
        if field.is_host_path and isinstance(path, str) and path:
            values[field.name] = path if "\0" in path else os.path.abspath(os.path.expanduser(path))
        path = values.get(field.name)
        if field.is_spelled and isinstance(path, str):
            # A trailing slash means a folder, so put back one that `abspath` removed.
            lost_slash = str(given.get(field.name)).endswith("/") and not path.endswith("/")
            slash = "/" if lost_slash else ""
            with contextlib.suppress(UnicodeEncodeError):  # the operation refuses such a name
                values[field.name] = escape_filename(unescape_filename(path)) + slash
    return values


def _plain_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) is float and value.is_integer() and abs(value) <= 1 << 53:
        return int(value)  # JSON Schema counts 3.0 as an integer
    return value
