"""The record of one sandbox's commands."""

import asyncio
import itertools
import time
from collections import deque
from typing import Any

from ...api.commands import Run, RunState
from ...api.messages import Cause
from ...errors import SandboxError, suggest
from ...text import quoted, wellformed
from ..box.connection import AgentConnection, Process
from ..box.exits import ExitReason

MAX_HISTORY = 100
MAX_JOBS = 64
"""Those that have ended make room."""
MAX_LOG = 1 << 20
_MAX_TEXT = 2000
_STATES: dict[Cause | None, RunState] = {None: "exited", "exit": "exited", "timeout": "timed out"}


class RunRecord:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.process: Process | None = None
        self.unwanted, self.ended = asyncio.Event(), asyncio.Event()
        self.signals_sent: set[int] = set()
        """Those that `kill` has sent it."""
        self.written = 0
        """All of a job's output, of which only the end is kept."""
        self.grown = asyncio.Event()
        self._log = bytearray()
        self._began = time.monotonic()

    def describe(self) -> Run:
        if not self.ended.is_set():
            self.run.duration = round(time.monotonic() - self._began, 4)
        return self.run

    @property
    def details(self) -> dict[str, object]:
        """How it ended, for an event."""
        return {"state": self.run.state, "exit_code": self.run.exit_code, "cause": self.run.cause}

    def end(self, ending: ExitReason | None, exit_code: int | None = None) -> None:
        """Record its end. With no exit code, it was lost with its box. Only the first call counts."""
        if self.ended.is_set():
            return
        run = self.describe()
        run.exit_code = exit_code
        if ending:
            run.cause = ending.cause
            run.message = ending.message
        run.state = "lost" if exit_code is None else _STATES.get(run.cause, "killed")
        self.ended.set()
        self.keep(b"")

    def keep(self, data: bytes) -> None:
        self._log += data
        del self._log[:-MAX_LOG]
        self.written += len(data)
        self.grown.set()
        self.grown = asyncio.Event()

    def since(self, position: int) -> bytes:
        missed = self.written - len(self._log) - position
        return f"[… {missed:,} bytes cut …]\n".encode() + self._log if missed > 0 else bytes(self._log[-missed:])


class RunHistory:
    def __init__(self) -> None:
        self.history: deque[RunRecord] = deque(maxlen=MAX_HISTORY)
        self._current: list[RunRecord] = []
        self._ids = itertools.count(1)
        self.link: AgentConnection | None = None
        """The box of the last command, until that box's end has been reported to a command's caller."""

    @property
    def current(self) -> list[RunRecord]:
        """The jobs, and whatever else has not ended."""
        self._current = [entry for entry in self._current if entry.run.kind == "job" or not entry.ended.is_set()]
        return self._current

    def begin(self, kind: Any, command: str, by: str, name: str | None = None) -> RunRecord:
        if kind == "job":
            self._make_room(name)
        text = wellformed(command[:_MAX_TEXT]) + "…" * (len(command) > _MAX_TEXT)
        entry = RunRecord(Run(id=next(self._ids), kind=kind, name=name, command=text, by=by, started=time.time()))
        self.history.append(entry)
        self.current.append(entry)
        return entry

    def job(self, reference: str) -> RunRecord:
        jobs = {key: entry for entry in self._jobs() for key in (str(entry.run.id), entry.run.name) if key}
        if reference not in jobs:
            hint = suggest(reference, jobs) if jobs else "Start one with `bg`."
            raise SandboxError("no_job", f"There is no job {quoted(reference)}.", hint)
        return jobs[reference]

    def _jobs(self) -> list[RunRecord]:
        return [entry for entry in self._current if entry.run.kind == "job"]

    def _make_room(self, name: str | None) -> None:
        running = [entry for entry in self._jobs() if not entry.ended.is_set()]
        if name and any(entry.run.name == name for entry in running):
            raise SandboxError(
                "name_taken", f"A job named {quoted(name)} is running.", "Kill it, or pick another name."
            )
        if len(running) >= MAX_JOBS:
            raise SandboxError("too_large", f"A sandbox may run {MAX_JOBS} jobs at once.", "Kill some.")
        if len(self._jobs()) >= MAX_JOBS:
            self._current.remove(next(entry for entry in self._jobs() if entry.ended.is_set()))
