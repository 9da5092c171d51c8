"""What a handler is given."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ...api.messages import Event, Terms
from ...api.operation import Operation, ReplyT, RequestT
from ...errors import SandboxError, still_starting
from ...hostfs.links import resolve
from ...policy.access import Principal
from ...policy.folders import within
from ...text import printable
from .. import replacing
from ..gateway import Gateway
from ..inputs import Input
from ..network import Network
from ..planning import Plan
from ..sandbox import Sandbox


@dataclass
class Client:
    """One connection."""

    principal: Principal
    terms: Terms | None = None
    """An agent's."""
    tied: list[Sandbox] = field(default_factory=list)
    """The sandboxes that end with it."""


@dataclass(frozen=True)
class Call:
    """A call that has been authorised. It is cancelled if its caller hangs up."""

    gateway: Gateway
    client: Client
    emit: Callable[[Event], Awaitable[None]]
    progress: Callable[[str], object]
    addressed: Sandbox | None
    input: Input

    @property
    def principal(self) -> Principal:
        return self.client.principal

    @property
    def sandbox(self) -> Sandbox:
        assert self.addressed is not None
        return self.addressed

    @property
    def is_from_inside(self) -> bool:
        return self.addressed is not None and self.principal.sandbox == self.addressed.identity.id

    def reading(self) -> asyncio.Lock:
        """To hold during a long read. A call that names no sandbox waits for no other."""
        return self.addressed.reading if self.addressed else asyncio.Lock()

    def record(self, kind: str, **details: object) -> None:
        """An event of the addressed sandbox, with who caused it."""
        self.sandbox.record(kind, by=self.principal.label, **details)

    def host_path(self, path: str) -> str:
        """Blocks. With no link in it. Refuses one that leads through a guest's link, or out of an agent's roots."""
        if not os.path.isabs(path):
            raise SandboxError("bad_request", printable(f"{path} is not a full path."), "Begin it with /.")
        real, terms = resolve(path, self.gateway.marks), self.client.terms
        if terms and not any(within(real, root) for root in terms.roots):
            hint = f"Its roots are: {', '.join(terms.roots) or 'none'}. The user names them with --root at launch."
            raise SandboxError("forbidden", printable(f"{path} is outside this agent's roots."), printable(hint))
        return real

    async def replace_box(self, change: replacing.Change) -> bool:
        """Returns whether it is yet to happen, as it is for a guest that asks for its own."""
        then = change.then

        async def end_children(plan: Plan) -> None:
            await self.gateway.destroy_children(self.sandbox, f"was {change.done}")
            if then:
                await then(plan)

        if not change.same_files:  # what spawned them, and knew of them, has gone
            change.then = end_children
        if self.is_from_inside:
            replacing.after_cell(self.sandbox, change, self.gateway.tasks)
            return True
        await replacing.now(self.sandbox, change, self.progress, self.gateway.tasks)
        return False

    async def network(self) -> Network:
        """The sandbox's, as the settings now stand. Its box need not be running."""
        if not self.sandbox.network.is_planned:
            raise still_starting()
        await self.sandbox.network.catch_up()
        return self.sandbox.network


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
            if sandbox.ending and error.reason in ("destroyed", "sandbox_lost"):
                raise sandbox.ending.as_error("destroyed") from None
            raise

    return operation.name, handle
