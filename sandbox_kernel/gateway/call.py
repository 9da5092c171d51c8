"""What the handler of an operation is given: the call, its caller and its input."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..aio import wait_at_most
from ..api.lifecycle import AgentGrant
from ..api.messages import Event
from ..api.operation import MAX_REQUEST_BYTES, Operation, ReplyT, RequestT
from ..errors import SandboxError, still_starting
from ..hostfs.symlinks import resolve
from ..planning import Plan
from ..policy.access import Principal
from ..policy.folders import within
from ..text import printable
from ..wire import records
from ..wire.http import HttpPeer
from .gateway import Gateway
from .network.network import Network
from .sandbox.replacement import Replacement
from .sandbox.sandbox import Sandbox

_PROBE_INTERVAL = 1


class InputStream:
    """Reads a caller's connection while a call runs, to get its input and to notice a hang-up."""

    def __init__(self, peer: HttpPeer, emit: Callable[[Event], Awaitable[None]]) -> None:
        self.is_open = False
        """True once a handler has asked for input. The connection then serves no further call."""
        self._peer = peer
        self._emit = emit
        self._records: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue(4)

    async def records(self) -> AsyncIterator[tuple[int, bytes]]:
        """Ask the caller for input, and yield each record until it ends. A hang-up before that cancels the call."""
        self.is_open = True
        await self._emit(Event(ready=True))
        while (record := await self._records.get())[1]:
            yield record

    async def until_hang_up(self) -> None:
        """Read until the caller hangs up or sends too much. Bytes that are not input are kept for the next request."""
        held = bytearray()
        with contextlib.suppress(OSError):
            while data := await self._peer.duplex.read():
                if not self.is_open:
                    self._peer.state.receive_data(data)
                held += data
                while self.is_open and len(held) >= records.HEADER.size:
                    kind, size = records.HEADER.unpack_from(held)
                    end = records.HEADER.size + size
                    if len(held) < end:
                        break
                    await self._put((kind, bytes(held[records.HEADER.size : end])))
                    del held[:end]
                if len(held) > MAX_REQUEST_BYTES:
                    return

    async def _put(self, record: tuple[int, bytes]) -> None:
        """Queue one record, waiting for room.

        A hang-up cannot be read until all the input before it has been. So while the queue is full, send empty events,
        which fail once the caller has gone.
        """
        while not await wait_at_most(_PROBE_INTERVAL, self._records.put(record)):
            await self._emit(Event())


@dataclass
class Client:
    """The state of one connection to the gateway, which may make many calls."""

    principal: Principal
    grant: AgentGrant | None = None
    """The rights of an MCP client, or None for any other caller."""
    tied: list[Sandbox] = field(default_factory=list)
    """The sandboxes that are destroyed when this connection closes."""


@dataclass(frozen=True)
class Call:
    """A call that has been authorised. It is cancelled if its caller hangs up."""

    gateway: Gateway
    client: Client
    emit: Callable[[Event], Awaitable[None]]
    """Sends an event to the caller, and waits while the caller is slow to read."""
    progress: Callable[[str], object]
    """Sends a line of progress without waiting."""
    addressed: Sandbox | None
    """The sandbox that the request names, or else a guest's own. None if there is none, or it has ended."""
    input: InputStream

    @property
    def principal(self) -> Principal:
        return self.client.principal

    @property
    def sandbox(self) -> Sandbox:
        assert self.addressed is not None
        return self.addressed

    @property
    def is_from_inside(self) -> bool:
        """True if the addressed sandbox's own guest is calling."""
        return self.addressed is not None and self.principal.sandbox == self.addressed.identity.id

    def reading(self) -> asyncio.Lock:
        """Return the lock to hold during a long read. A call that names no sandbox gets a lock of its own."""
        return self.addressed.long_reads if self.addressed else asyncio.Lock()

    def record(self, kind: str, **details: object) -> None:
        """Record an event of the addressed sandbox, with the caller as its cause."""
        self.sandbox.record(kind, by=self.principal.label, **details)

    def host_path(self, path: str) -> str:
        """Resolve a path on the host that the caller has named. This blocks.

        Raise SandboxError if it leads through a guest's symlink, or out of an MCP client's roots.
        """
        if not os.path.isabs(path):
            raise SandboxError("bad_request", printable(f"{path} is not a full path."), "Begin it with /.")
        real = resolve(path, self.gateway.write_history)
        grant = self.client.grant
        if grant and not any(within(real, root) for root in grant.roots):
            hint = f"Its roots are: {', '.join(grant.roots) or 'none'}. The user names them with --root at launch."
            raise SandboxError("forbidden", printable(f"{path} is outside this agent's roots."), printable(hint))
        return real

    async def replace_box(self, replacement: Replacement) -> bool:
        """Replace the sandbox's box. Return True if that is still to happen, as it is when its own guest asks."""

        async def end_children(plan: Plan) -> None:
            await self.gateway.destroy_children(self.sandbox, f"was {replacement.done}")

        if not replacement.keeps_files:  # whatever spawned the children, and knew of them, has gone
            replacement = replace(replacement, afterwards=(end_children, *replacement.afterwards))
        if self.is_from_inside:
            self.sandbox.replace_after_cell(replacement)
            return True
        await self.sandbox.replace_now(replacement, self.progress)
        return False

    async def network(self) -> Network:
        """Return the sandbox's network, after applying any changed settings. The box need not be running."""
        network = self.sandbox.feature(Network)
        if not network.is_planned:
            raise still_starting()
        await network.reload_if_changed()
        return network


Pair = tuple[str, Callable[[Call, Any], Awaitable[object]]]


def pair(operation: Operation[RequestT, ReplyT], handler: Callable[[Call, RequestT], Awaitable[ReplyT]]) -> Pair:
    """Pair an operation with its handler, which the type checker holds to that operation's request and reply.

    A call that changes something counts as using its sandbox for as long as it lasts. One that the sandbox's removal
    cuts short fails with the cause of that removal.
    """

    async def handle(call: Call, request: RequestT) -> ReplyT:
        if (sandbox := call.addressed) is None:
            return await handler(call, request)
        try:
            with contextlib.nullcontext() if operation.reads else sandbox.activity.in_use():
                return await handler(call, request)
        except SandboxError as error:
            if sandbox.end_reason and error.reason in ("destroyed", "sandbox_lost"):
                raise sandbox.end_reason.as_error("destroyed") from None
            raise

    return operation.name, handle
