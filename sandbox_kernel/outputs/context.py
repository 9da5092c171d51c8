"""What the filters know of the sandbox, and how they tell the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .budget import BURST
from .renderer import Renderer


class OutputTooLarge(Exception):
    """One message has grown past all that a cell may show."""


@dataclass
class FilterContext:
    """One for each message."""

    level: str
    """The `outputs` setting."""
    sources: Sequence[str]
    """What a frame may load from, as sources of a content security policy."""
    notify: Callable[[str], None]
    renderer: Renderer
    made: set[bytes] = field(default_factory=set)
    """Digests of the HTML that was made safe for this kernel, and so under this level and these sources."""
    is_locked: bool = False
    """A frame has ways out that no policy covers, so there are none once the network has been given up."""
    room: int = BURST

    @property
    def allows_frames(self) -> bool:
        return self.level == "framed" and not self.is_locked

    def spend(self, size: int) -> None:
        """Called before making something larger than its source. A message can hold any number of outputs."""
        self.room -= size
        if self.room < 0:
            raise OutputTooLarge

    def held_back(self, what: str, needs: str = "trusted") -> None:
        if self.is_locked and needs == self.level:
            self.notify(f"{what} was held back, because the network is locked.")
        else:
            self.notify(f'{what} was held back. To allow it, set outputs = "{needs}" in sandbox.toml and restart.')
