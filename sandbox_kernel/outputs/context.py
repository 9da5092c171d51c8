"""What the filters know of the sandbox, and how they tell the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Context:
    level: str
    """The `outputs` setting."""
    sources: Sequence[str]
    """What a frame may load from, as sources of a content security policy."""
    notify: Callable[[str], None]

    @property
    def allows_frames(self) -> bool:
        return self.level == "framed"

    def held_back(self, what: str, needs: str = "trusted") -> None:
        self.notify(f'{what} was held back. To allow it, set outputs = "{needs}" in sandbox.toml and restart.')
