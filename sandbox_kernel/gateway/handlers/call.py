"""What a handler is given."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...api.messages import Event
from ...policy.access import Principal
from ..gateway import Gateway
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
