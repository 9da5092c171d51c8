"""Why a command, a kernel, a box or a sandbox ended. Every client reports the cause that is decided here."""

import time
from dataclasses import dataclass

from ...api.messages import Cause
from ...errors import SandboxError
from ...text import format_duration, format_size

SIGNALS = {
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "ILL": 4,
    "TRAP": 5,
    "ABRT": 6,
    "BUS": 7,
    "FPE": 8,
    "KILL": 9,
    "USR1": 10,
    "SEGV": 11,
    "USR2": 12,
    "PIPE": 13,
    "ALRM": 14,
    "TERM": 15,
    "XCPU": 24,
    "XFSZ": 25,
    "SYS": 31,
}
"""Linux's signal numbers. The gateway may be on macOS, where some of these numbers mean other signals."""
_NAMES = {number: f"SIG{name}" for name, number in SIGNALS.items()}
_CRASHES = {
    "SIGSEGV": "a segmentation fault",
    "SIGABRT": "an abort",
    "SIGBUS": "a bus error",
    "SIGFPE": "an arithmetic fault",
    "SIGILL": "an illegal instruction",
    "SIGTRAP": "a trap",
    "SIGSYS": "a forbidden system call",
}
_KILLED = (-SIGNALS["KILL"], 128 + SIGNALS["KILL"])
"""The exit codes of a process that was killed, and of a shell whose last command was."""
_RECENT_SECONDS = 5.0
"""Seconds for which a kill by the memory limit can explain the death of a process."""
_BOX_IS_REPLACED = (
    "Its processes and /tmp have gone. Its workspace, home folder and installed packages are kept, "
    "and its next use starts it again."
)


@dataclass(frozen=True)
class ExitReason:
    """Why something ended: a cause, a sentence that says what happened, and a hint about what to do."""

    cause: Cause
    message: str
    hint: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()

    @property
    def was_asked_for(self) -> bool:
        return self.cause in ("requested", "destroyed")

    def as_error(self, reason: str) -> SandboxError:
        return SandboxError(reason, self.message, self.hint)


class MemoryKills:
    """Counts the processes that one box's memory limit has killed, and lets each kill explain one death at most.

    Linux gives only a count, and does not say which processes it killed. So a death is blamed on memory only if the
    count rose at about that time, and no other death has been blamed on that kill.
    """

    def __init__(self) -> None:
        self.count = 0
        self._explained = 0
        self._last_rise = 0.0

    def note(self, count: int | None) -> None:
        """Record a reading of the count, from any source."""
        if count and count > self.count:
            if time.monotonic() - self._last_rise > _RECENT_SECONDS:
                self._explained = self.count
            self.count = count
            self._last_rise = time.monotonic()

    def claim_one(self) -> bool:
        """Blame one death on a recent kill. Return False if no such kill is left."""
        is_left = self.count > self._explained and time.monotonic() - self._last_rise <= _RECENT_SECONDS
        if is_left:
            self._explained += 1
        return is_left

    def claim_all(self) -> bool:
        """Mark every kill as reported. Return True if any had not been."""
        is_left = self.count > self._explained
        self._explained = self.count
        return is_left


def could_be_memory(code: int) -> bool:
    """Return True if a process with this exit code (or minus a signal's number) may have been killed for memory."""
    return code in _KILLED


def of_process(subject: str, code: int) -> ExitReason:
    """Explain an exit code, or minus a signal's number. `subject` begins the message, for example "The job"."""
    if code >= 0:
        return ExitReason("exit", f"{subject} exited with status {code}.")
    name = _NAMES.get(-code, f"signal {-code}")
    if name in _CRASHES:
        hint = "That usually comes from a fault in compiled code, such as a library that it uses."
        return ExitReason("crash", f"{subject} crashed with {_CRASHES[name]} ({name}).", hint)
    return ExitReason("signal", f"{subject} was killed by {name}.")


def out_of_memory(subject: str, limit: int, is_ceiling: bool = False) -> ExitReason:
    """Explain a death by the memory limit. `is_ceiling` is whether the limit cannot be raised."""
    fix = "To raise it, set `memory` in sandbox.toml and restart the kernel, or create a sandbox with more `memory`."
    message = f"{subject} ran out of memory: the sandbox's limit is {format_size(limit)}, files in /tmp included."
    return ExitReason("memory", message, "That is all that the ceiling allows." if is_ceiling else fix)


def lost_a_process(limit: int) -> str:
    """Return the notice for a command that outlived a process which the memory limit killed."""
    return f"The sandbox ran out of memory and lost a process: its limit is {format_size(limit)}."


def timed_out(subject: str, seconds: float) -> ExitReason:
    return ExitReason("timeout", f"{subject} was stopped after its timeout of {format_duration(seconds)}.")


def on_request(subject: str) -> ExitReason:
    return ExitReason("requested", f"{subject} was stopped on request.")


def of_box(cause: Cause, because: str) -> ExitReason:
    """Explain the end of a box whose sandbox still exists."""
    return ExitReason(cause, f"The sandbox stopped because {because}.", _BOX_IS_REPLACED)


def box_out_of_memory(limit: int, what: str = "it") -> ExitReason:
    return of_box("memory", f"{what} ran out of memory (`memory` in sandbox.toml is {format_size(limit)})")


def box_crashed(process_limit: int | None) -> ExitReason:
    """Explain a box that ended for no known reason. Give `process_limit` if reaching that can end a box."""
    because = "it crashed, or was killed from outside"
    if process_limit:
        because += f", or perhaps because it ran out of processes (`processes` in sandbox.toml is {process_limit})"
    return of_box("crash", because)


def of_sandbox(cause: Cause, why: str, hint: str = "Create another.") -> ExitReason:
    """Explain the end of a whole sandbox."""
    return ExitReason(cause, f"The sandbox was ended: {why}.", hint)


DESTROYED = ExitReason("destroyed", "The sandbox was destroyed.", "Create another.")
BOX_REPLACED = ExitReason("requested", "The sandbox stopped because it was reset, restored or restarted.", "Try again.")
BOX_WIPED = ExitReason(
    "requested", "The sandbox was reset. Its home folder, packages and workspace were emptied.", "Try again."
)
