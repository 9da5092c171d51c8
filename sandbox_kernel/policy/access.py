"""Who may do what. A principal comes from its connection, never from anything that it sends."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from ..errors import SandboxError

ONLY_ON_CHILDREN = frozenset({"destroy"})
"""What a guest may do to its children, and not to itself."""
_NEVER_ON_CHILDREN = frozenset(
    {"snapshot-save", "snapshot-restore", "snapshot-delete", "snapshot-list", "undo", "clone", "reset", "promote"}
)
_FROM_THE_PARENT = frozenset({"share", "unshare", "secrets-set"})


class Role(Enum):
    USER = "user"
    GUEST = "guest"
    AGENT = "agent"


@dataclass(frozen=True)
class Principal:
    role: Role
    owner: str
    """The account that the connection acts for."""
    sandbox: str | None = None
    """A guest's own sandbox."""
    agent: str | None = None
    """An agent's name."""

    @property
    def label(self) -> str:
        return self.agent or self.role.value


@dataclass(frozen=True)
class Target:
    owner: str
    sandbox: str
    agents: frozenset[str] = frozenset()
    """Those that may use it. * stands for all."""
    parent: str | None = None


class Guarded(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def guest(self) -> bool: ...

    @property
    def agent(self) -> bool: ...

    @property
    def words(self) -> tuple[str, ...]: ...


def authorize(principal: Principal, operation: Guarded, target: Target | None) -> SandboxError | None:
    """The refusal, or None if the call may go ahead. `target` is the sandbox addressed, if there is one."""
    if principal.role is Role.GUEST:
        is_child = bool(target and target.parent and target.parent == principal.sandbox)
        is_for_children = operation.name in ONLY_ON_CHILDREN
        if not (operation.guest or (is_child and is_for_children)):
            return SandboxError(
                "forbidden",
                f"Code in a sandbox may not call '{operation.name}'{', except on its children' * is_for_children}.",
                f"Run `jupyter sandbox {' '.join(operation.words)}` in a terminal outside the sandbox."
                + " From here, `%sandbox net request` asks for a host." * (operation.name == "net-allow"),
            )
        if target is None or not (is_child or target.sandbox == principal.sandbox):
            return SandboxError(
                "forbidden",
                "Code in a sandbox may address only its own sandbox and its children.",
                "Leave the sandbox's name out, or give one that `%sandbox children` lists.",
            )
    if principal.role is Role.AGENT:
        if not (operation.agent or operation.guest):
            hint = f"Ask the user to run `jupyter sandbox {' '.join(operation.words)}` in a terminal."
            return SandboxError("forbidden", f"An agent may not call '{operation.name}'.", hint)
        if target is not None and not target.agents & {"*", principal.agent}:
            hint = f"Ask the user to run `jupyter sandbox share {target.sandbox} {principal.agent}` in a terminal."
            return SandboxError("forbidden", "That sandbox has not been shared with this agent.", hint)
    if target is not None and target.owner != principal.owner:
        return SandboxError("forbidden", "That sandbox belongs to another user.", "Use one of your own.")
    if target is not None and target.parent:
        if operation.name in _NEVER_ON_CHILDREN:
            return not_for_a_child(f"'{operation.name}'")
        if operation.name in _FROM_THE_PARENT:
            hint = "Do that to its parent, and the child follows."
            return SandboxError("forbidden", f"'{operation.name}' is not for a child sandbox.", hint)
    return None


def not_for_a_child(what: str) -> SandboxError:
    hint = "A child leaves nothing that lasts. Copy out the files that you need, or spawn another."
    return SandboxError("forbidden", f"{what} is not for a child sandbox.", hint)
