"""What a handler is given."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...api.messages import Event
from ...errors import SandboxError
from ...policy.access import Principal
from ..gateway import Gateway
from ..network import Network
from ..sandbox import Sandbox


@dataclass(frozen=True)
class Call:
    """A call that has been authorised. It is cancelled if its caller hangs up."""

    gateway: Gateway
    principal: Principal
    tied: list[Sandbox]
    """The sandboxes that end with the caller's connection."""
    emit: Callable[[Event], Awaitable[None]]
    progress: Callable[[str], object]
    addressed: Sandbox | None

    @property
    def sandbox(self) -> Sandbox:
        assert self.addressed is not None
        return self.addressed

    async def network(self) -> Network:
        """The sandbox's, as the settings now stand. Its box need not be running."""
        if not self.sandbox.network.is_planned:
            raise SandboxError("sandbox_busy", "The sandbox is still starting.", "Try again in a moment.")
        await self.sandbox.network.catch_up()
        return self.sandbox.network
