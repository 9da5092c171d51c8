"""The history of one sandbox's commands, and the output of its jobs."""

import asyncio
import itertools
import logging
import time
from collections import deque
from typing import Any

from ...api.commands import Run, RunState
from ...api.messages import Cause
from ...errors import SandboxError, suggest
from ...text import quoted, wellformed
from ..box.connection import AgentConnection, Process
from ..box.exits import ExitReason
from ..sandbox.feature import Feature

log = logging.getLogger(__name__)

MAX_HISTORY = 100
MAX_JOBS = 64
"""The most jobs that a sandbox remembers. The oldest one that has ended is forgotten first."""
MAX_LOG = 1 << 20
_MAX_TEXT = 2000
_STATES: dict[Cause | None, RunState] = {None: "exited", "exit": "exited", "timeout": "timed out"}


class RunRecord:
    """One command, job or piece of code, while it runs and afterwards."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.process: Process | None = None
        self.stop_requested = asyncio.Event()
        """Set to stop the run."""
        self.ended = asyncio.Event()
        self.signals_sent: set[int] = set()
        """The signals that `kill` has sent to the process."""
        self.written = 0
        """The number of bytes that a job has written. Only the last MAX_LOG of them are kept."""
        self.changed = asyncio.Event()
        """Set, and then replaced, when there is more output or the run ends."""
        self._log = bytearray()
        self._started_at = time.monotonic()

    def describe(self) -> Run:
        if not self.ended.is_set():
            self.run.duration = round(time.monotonic() - self._started_at, 4)
        return self.run

    @property
    def details(self) -> dict[str, object]:
        """How the run ended, as an event's details."""
        return {"state": self.run.state, "exit_code": self.run.exit_code, "cause": self.run.cause}

    def end(self, exit_reason: ExitReason | None, exit_code: int | None = None) -> None:
        """Record the end of the run. With no exit code, it was lost with its box. Only the first call counts."""
        if self.ended.is_set():
            return
        run = self.describe()
        run.exit_code = exit_code
        if exit_reason:
            run.cause = exit_reason.cause
            run.message = exit_reason.message
        run.state = "lost" if exit_code is None else _STATES.get(run.cause, "killed")
        log.debug("Run %d (%s) ended: %s", run.id, run.kind, self.details)
        self.ended.set()
        self.add_output(b"")

    def add_output(self, data: bytes) -> None:
        """Add to the job's output, and wake its readers."""
        self._log += data
        del self._log[:-MAX_LOG]
        self.written += len(data)
        self.changed.set()
        self.changed = asyncio.Event()

    def output_since(self, position: int) -> bytes:
        """Return the job's output after a byte position, with a marker for any part that is no longer kept."""
        start = position - (self.written - len(self._log))
        if start < 0:
            return f"[… {-start:,} bytes cut …]\n".encode() + self._log
        return bytes(self._log[start:])


class RunHistory(Feature):
    """One sandbox's recent runs and its jobs."""

    def __init__(self) -> None:
        self.history: deque[RunRecord] = deque(maxlen=MAX_HISTORY)
        self._current: list[RunRecord] = []
        self._ids = itertools.count(1)
        self.connection: AgentConnection | None = None
        """The connection that the last command used, until the end of its box has been reported to a caller."""

    @property
    def current(self) -> list[RunRecord]:
        """Every job, and every other run that has not ended."""
        self._current = [record for record in self._current if record.run.kind == "job" or not record.ended.is_set()]
        return self._current

    def begin(self, kind: Any, command: str, by: str, name: str | None = None) -> RunRecord:
        """Record the start of a run. Raise SandboxError if a job's name is taken or too many jobs are running."""
        if kind == "job":
            self._make_room(name)
        text = wellformed(command[:_MAX_TEXT])
        if len(command) > _MAX_TEXT:
            text += "…"
        record = RunRecord(Run(id=next(self._ids), kind=kind, name=name, command=text, by=by, started=time.time()))
        self.history.append(record)
        self.current.append(record)
        log.debug("Run %d (%s) started, for %r", record.run.id, kind, by)
        return record

    def job(self, reference: str) -> RunRecord:
        """Find a job by its id or name."""
        jobs = {key: record for record in self._jobs() for key in (str(record.run.id), record.run.name) if key}
        if reference not in jobs:
            hint = suggest(reference, jobs) if jobs else "Start one with `bg`."
            raise SandboxError("no_job", f"There is no job {quoted(reference)}.", hint)
        return jobs[reference]

    def _jobs(self) -> list[RunRecord]:
        return [record for record in self._current if record.run.kind == "job"]

    def _make_room(self, name: str | None) -> None:
        running = [record for record in self._jobs() if not record.ended.is_set()]
        if name and any(record.run.name == name for record in running):
            raise SandboxError(
                "name_taken", f"A job named {quoted(name)} is running.", "Kill it, or pick another name."
            )
        if len(running) >= MAX_JOBS:
            raise SandboxError("too_large", f"A sandbox may run {MAX_JOBS} jobs at once.", "Kill some.")
        if len(self._jobs()) >= MAX_JOBS:
            self._current.remove(next(record for record in self._jobs() if record.ended.is_set()))
