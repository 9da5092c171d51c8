"""What the rest of the gateway tells this package."""

from typing import TYPE_CHECKING

from ...api.places import Places
from ..link import Link
from ..planning import Plan

if TYPE_CHECKING:
    from ..sandbox import Sandbox


class Insight:
    """One for each gateway."""

    def __init__(self, places: Places) -> None:
        self._places = places

    def record(self, sandbox: "Sandbox", kind: str, details: dict[str, object]) -> None:
        """Does not wait."""

    async def admit(self, sandbox: "Sandbox", plan: Plan) -> None:
        """Called before each box starts. Raises SandboxError if a quota is used up."""

    def watch(self, sandbox: "Sandbox", link: Link) -> None:
        """Called once each box has started."""

    async def finish(self, sandbox: "Sandbox") -> None:
        """Called once, when the sandbox's last box has gone and its last event is in."""
