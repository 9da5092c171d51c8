"""The error type that the SDK, the CLI, the REST API, the MCP server and the magics all show."""

from __future__ import annotations

import sys
from collections.abc import Iterable


class SandboxError(Exception):
    """A refusal or fault, with a stable `reason`, a `message` naming the cause, and a `hint` at the fix."""

    def __init__(self, reason: str, message: str, hint: str = "") -> None:
        super().__init__(reason, message, hint)
        self.reason = reason
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without calling the constructor, since a subclass's constructor may take other arguments."""
        return _unpickled, (type(self), *self.args), vars(self)

    def to_json(self) -> dict[str, str]:
        return {"reason": self.reason, "message": self.message, "hint": self.hint}


def _unpickled(kind: type[SandboxError], *args: object) -> SandboxError:
    return kind.__new__(kind, *args)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a word that is not among the choices: the closest choice, or else all of them."""
    import difflib

    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."


def no_sandbox(shown: str) -> SandboxError:
    """Make the error for an unknown sandbox. `shown` is its name or id, already made safe to print."""
    hint = "`jupyter sandbox list` shows the running ones, and `jupyter sandbox usage` those that have ended."
    return SandboxError("not_found", f"There is no sandbox {shown}.", hint)


def sandbox_ended(shown: str, why: str, hint: str) -> SandboxError:
    """Make the error for a sandbox that is known to have ended. `why` is one or more sentences."""
    return SandboxError("not_found", f"There is no sandbox {shown} any more. {why}", hint or "Create another.")


def destroyed() -> SandboxError:
    return SandboxError("destroyed", "The sandbox was destroyed.", "Create another.")


def still_starting() -> SandboxError:
    return SandboxError("sandbox_busy", "The sandbox is still starting.", "Try again in a moment.")


def unsupported_system() -> SandboxError | None:
    """Return the error to show if this operating system cannot start sandboxes."""
    if sys.platform != "win32":
        return None
    return SandboxError(
        "engine_unavailable",
        "Sandboxes cannot be started from Windows itself.",
        "Install and run Jupyter in WSL 2, turn on Docker Desktop's integration for that distribution, "
        "and run `jupyter sandbox kernelspec add` there.",
    )
