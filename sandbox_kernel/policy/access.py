"""Who may do what. A principal comes from its connection, never from anything that it sends."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from ..errors import SandboxError


class Role(Enum):
    USER = "user"
    GUEST = "guest"


@dataclass(frozen=True)
class Principal:
    role: Role
    owner: str
    """The account that the connection acts for."""
    sandbox: str | None = None
    """A guest's own sandbox."""


@dataclass(frozen=True)
class Target:
    owner: str
    sandbox: str


class Guarded(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def guest(self) -> bool: ...


def authorize(principal: Principal, operation: Guarded, target: Target | None) -> SandboxError | None:
    """The refusal, or None if the call may go ahead. `target` is the sandbox addressed, if there is one."""
    if principal.role is Role.GUEST:
        if not operation.guest:
            return SandboxError(
                "forbidden",
                f"Code in a sandbox may not call '{operation.name}'.",
                f"Run `jupyter sandbox {operation.name.replace('-', ' ')}` in a terminal outside the sandbox."
                + " From here, `%sandbox net request` asks for a host." * (operation.name == "net-allow"),
            )
        if target is None or target.sandbox != principal.sandbox:
            return SandboxError(
                "forbidden",
                "Code in a sandbox may address only its own sandbox.",
                "Leave the sandbox's name out.",
            )
    if target is not None and target.owner != principal.owner:
        return SandboxError("forbidden", "That sandbox belongs to another user.", "Use one of your own.")
    return None
