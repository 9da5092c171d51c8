"""Who may call which operation. A caller's identity comes from its connection, never from anything that it sends."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from ..errors import SandboxError

ONLY_ON_CHILDREN = frozenset({"destroy"})
"""The operations that a guest may call on its children, but not on itself."""
_NEVER_ON_CHILDREN = frozenset(
    {"snapshot-save", "snapshot-restore", "snapshot-delete", "snapshot-list", "undo", "clone", "reset", "promote"}
)
_FOLLOW_THE_PARENT = frozenset({"share", "unshare", "secrets-set"})


class Role(Enum):
    """The kind of caller: the user, code in a sandbox, or an MCP client."""

    USER = "user"
    GUEST = "guest"
    AGENT = "agent"


@dataclass(frozen=True)
class Principal:
    """The caller of an operation."""

    role: Role
    owner: str
    """The account that the connection acts for."""
    sandbox: str | None = None
    """For a guest, the id of its own sandbox."""
    agent: str | None = None
    """For an MCP client, its name."""

    @property
    def label(self) -> str:
        """The caller's name in events and histories."""
        return self.agent or self.role.value


@dataclass(frozen=True)
class Target:
    """The facts about a sandbox that decide who may address it."""

    owner: str
    sandbox: str
    agents: frozenset[str] = frozenset()
    """The names of the MCP clients that may use the sandbox. * means all."""
    parent: str | None = None


class Guarded(Protocol):
    """The part of an `api.operation.Operation` that `authorize` reads."""

    @property
    def name(self) -> str: ...

    @property
    def guest(self) -> bool: ...

    @property
    def agent(self) -> bool: ...

    @property
    def words(self) -> tuple[str, ...]: ...


def authorize(principal: Principal, operation: Guarded, target: Target | None) -> SandboxError | None:
    """Return the reason to refuse a call, or None if it may go ahead.

    The gateway asks this before every handler. `target` is the sandbox that the call addresses, if there is one.
    """
    if principal.role is Role.GUEST and (refusal := _refuse_guest(principal, operation, target)):
        return refusal
    if principal.role is Role.AGENT and (refusal := _refuse_mcp_client(principal, operation, target)):
        return refusal
    if target is not None and target.owner != principal.owner:
        return SandboxError("forbidden", "That sandbox belongs to another user.", "Use one of your own.")
    if target is not None and target.parent:
        if operation.name in _NEVER_ON_CHILDREN:
            return not_for_a_child(f"'{operation.name}'")
        if operation.name in _FOLLOW_THE_PARENT:
            hint = "Do that to its parent, and the child follows."
            return SandboxError("forbidden", f"'{operation.name}' is not for a child sandbox.", hint)
    return None


def _refuse_guest(guest: Principal, operation: Guarded, target: Target | None) -> SandboxError | None:
    is_child = bool(target and target.parent and target.parent == guest.sandbox)
    is_for_children = operation.name in ONLY_ON_CHILDREN
    if not (operation.guest or (is_child and is_for_children)):
        exception = ", except on its children" if is_for_children else ""
        hint = f"Run `jupyter sandbox {' '.join(operation.words)}` in a terminal outside the sandbox."
        if operation.name == "net-allow":
            hint += " From here, `%sandbox net request` asks for a host."
        return SandboxError("forbidden", f"Code in a sandbox may not call '{operation.name}'{exception}.", hint)
    if target is None or not (is_child or target.sandbox == guest.sandbox):
        return SandboxError(
            "forbidden",
            "Code in a sandbox may address only its own sandbox and its children.",
            "Leave the sandbox's name out, or give one that `%sandbox children` lists.",
        )
    return None


def _refuse_mcp_client(client: Principal, operation: Guarded, target: Target | None) -> SandboxError | None:
    if not (operation.agent or operation.guest):
        hint = f"Ask the user to run `jupyter sandbox {' '.join(operation.words)}` in a terminal."
        return SandboxError("forbidden", f"An agent may not call '{operation.name}'.", hint)
    if target is not None and not target.agents & {"*", client.agent}:
        hint = f"Ask the user to run `jupyter sandbox share {target.sandbox} {client.agent}` in a terminal."
        return SandboxError("forbidden", "That sandbox has not been shared with this agent.", hint)
    return None


def not_for_a_child(what: str) -> SandboxError:
    """Build the refusal of an action that would let a child sandbox keep something after it ends."""
    hint = "Nothing of a child is kept after it ends. Copy out the files that you need, or spawn another."
    return SandboxError("forbidden", f"{what} is not for a child sandbox.", hint)
