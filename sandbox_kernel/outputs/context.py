"""What the filters know of the sandbox, and how they tell the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .budget import BURST
from .renderer import Renderer


class TooMuch(Exception):
    """One message has grown past all that a cell may show."""


@dataclass
class Context:
    """One for each message."""

    level: str
    """The `outputs` setting."""
    sources: Sequence[str]
    """What a frame may load from, as sources of a content security policy."""
    notify: Callable[[str], None]
    renderer: Renderer
    room: int = BURST

    @property
    def allows_frames(self) -> bool:
        return self.level == "framed"

    def spend(self, size: int) -> None:
        """Called before making something larger than its source. A message can hold any number of outputs."""
        self.room -= size
        if self.room < 0:
            raise TooMuch

    def held_back(self, what: str, needs: str = "trusted") -> None:
        self.notify(f'{what} was held back. To allow it, set outputs = "{needs}" in sandbox.toml and restart.')
