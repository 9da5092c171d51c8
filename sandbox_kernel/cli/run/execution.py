"""One run of a notebook, from the sandbox's start to the report.

Nothing in the notebook affects what the sandbox is given.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from nbformat import NotebookNode

from ... import client, provisioner
from ...api.paths import RuntimePaths
from ...client.kernel import BUILT_IN, config_of, is_sandboxed
from ...errors import SandboxError, suggest
from ...hostfs.reviews import REMINDER
from ...hostfs.symlink_guard import absolute_path
from ...store.store import Store
from ...store.write_history import GuestWriteHistory
from ...text import printable, quoted, wellformed
from . import document
from .cells import MAX_OUTPUT, CellRunner
from .report import Cell, Effects, EffectTracker, Limit, Report, Status

_BAR_WIDTH = 30

_FIXED_SETTINGS = {"inherit": False, "workspace": "review", "outputs": "strict"}
_BUILT_IN_SPEC = {"name": BUILT_IN, "display_name": "Sandboxed Python", "language": "python"}
_KERNEL_ENDED = "The kernel ended."
_POLL_SECONDS = 0.1
_INTERRUPT_SECONDS = 3.0
"""How long a cell may take to end after an interrupt."""


class Progress:
    """A progress bar on a terminal, or else one line for each cell. Both go to standard error."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._started = time.monotonic()
        self._is_bar = sys.stderr.isatty()
        self._last = ""

    def show(self, done: int) -> None:
        """Show that `done` cells have run. Call it regularly, so that the elapsed time advances."""
        line = f"Cell {min(done + 1, self._total)} of {self._total}"
        if self._is_bar and self._total:
            minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
            bar = "#" * (_BAR_WIDTH * done // self._total)
            line = f"[{bar:{_BAR_WIDTH}}] {100 * done // self._total:3}%  {line}  {minutes}:{seconds:02}"
            line = f"\r{line[1 - shutil.get_terminal_size().columns :]}"
        if line != self._last and self._total:
            click.echo(line, nl=not self._is_bar, err=True)
        self._last = line

    def say(self, text: str) -> None:
        self.end()
        click.echo(printable(text), err=True)

    def end(self) -> None:
        if self._is_bar and self._last and self._total:
            click.echo(err=True)
            self._last = ""


@dataclass(frozen=True)
class RunOptions:
    kernel: str | None
    profile: str | None
    allow_net: Sequence[str]
    timeout: float | None
    allow_errors: bool


async def execute(path: str, output: str | None, options: RunOptions) -> Report:
    """Run the notebook at `path`, write its executed copy, and return the report."""
    write_history = GuestWriteHistory(Store(RuntimePaths.locate()))
    notebook = document.read(path, write_history, any_language=options.kernel is not None)
    config, notebook.metadata.kernelspec = _choose_kernel(options.kernel)
    config.profile = options.profile or config.profile
    with contextlib.ExitStack() as stack:
        destination = stack.enter_context(document.Destination(output, path, write_history))
        report = await _Run(notebook, config, options).in_folder(os.path.dirname(absolute_path(path)), stack)
        report.notebook = wellformed(path)
        report.output = wellformed(destination.write(notebook))
    return report


def _choose_kernel(name: str | None) -> tuple[client.KernelConfig, dict[str, str]]:
    """Return the kernel's config, and the kernelspec metadata for the executed copy.

    The copy names a sandboxed kernel, so that opening it does not start an unsandboxed one.
    """
    if name is None:
        return client.KernelConfig(), _BUILT_IN_SPEC
    specs = KernelSpecManager()
    try:
        spec = specs.get_kernel_spec(name)
    except NoSuchKernel:
        hint = suggest(name, specs.find_kernel_specs())
        raise SandboxError("bad_kernelspec", f"There is no kernel {quoted(name)}.", hint) from None
    except ValueError as error:
        message = f"The kernel.json of {quoted(name)} cannot be read: {printable(str(error), 200)}."
        hint = "Make the entry again with `jupyter sandbox kernelspec add --replace`."
        raise SandboxError("bad_kernelspec", message, hint) from None
    if not is_sandboxed(spec):
        hint = "Make one from it with `jupyter sandbox kernelspec add --wrap`."
        raise SandboxError("bad_kernelspec", f"The kernel {quoted(name)} is not sandboxed.", hint)
    return config_of(spec), {"name": name, "display_name": spec.display_name, "language": spec.language}


class _Run:
    def __init__(self, notebook: NotebookNode, config: client.KernelConfig, options: RunOptions) -> None:
        self._notebook = notebook
        self._options = options
        runnable = (
            index
            for index, cell in enumerate(notebook.cells)
            if cell.cell_type == "code" and cell.source.strip() and not self._has_tag(index, "skip-execution")
        )
        self._cells = [Cell(cell=number, index=index) for number, index in enumerate(runnable, 1)]
        self._progress = Progress(len(self._cells))
        self._is_interrupted = False
        self._notes: list[str] = []
        overrides = dict(_FIXED_SETTINGS)
        if options.allow_net:
            overrides["allow_net"] = list(options.allow_net)
        self._kernel = client.SandboxedKernel(
            config, str(uuid.uuid4()), self._progress.say, self._notes.append, overrides
        )
        self._sockets = provisioner.new_sockets()
        self._runner = CellRunner(notebook, self._sockets)

    async def in_folder(self, folder: str, stack: contextlib.ExitStack) -> Report:
        """Run the notebook in a copy of `folder`. Other runs in that folder wait until `stack` closes."""
        outside = Effects()
        tracker = EffectTracker(stack.enter_context(client.Session()), self._notes)
        # Begin before the kernel starts, because starting it can run a module in the folder.
        await tracker.begin(os.path.realpath(folder), stack, self._progress.say)
        try:
            await self._kernel.start(self._sockets, folder, os.environ)
            sandbox = self._kernel.status
            assert sandbox
            self._notes += sandbox.notes
            tracker.sandbox = sandbox.id
            if sandbox.workspace != tracker.folder:
                await tracker.begin(sandbox.workspace, stack, self._progress.say)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
            await tracker.note_other_sandboxes()
            pending_before = len(tracker.pending)
            await tracker.collect(outside)
            status, cut_short = await self._run_cells(tracker)
        finally:
            self._progress.end()
            self._runner.close()
            await self._kernel.close()
        await tracker.collect(cut_short or outside)
        if cut_short and cut_short.error == _KERNEL_ENDED:
            cut_short.error = tracker.kernel_end or _KERNEL_ENDED
        await tracker.note_other_sandboxes()
        errors = " ".join(cell.error or "" for cell in self._cells)
        notes = dict.fromkeys(note.replace("\n", " ") for note in self._notes)
        await tracker.add_hosts({None: outside, **{self._notebook.cells[cell.index].id: cell for cell in self._cells}})
        return Report(
            notebook="",
            output="",
            status=status,
            sandbox=sandbox.name,
            folder=sandbox.workspace,
            allow_net=sandbox.allow_net,
            secrets=sandbox.secrets,
            mounts=sandbox.mounts,
            cells=self._cells,
            outside_cells=outside,
            is_whole=tracker.is_whole,
            pending=len(tracker.pending),
            pending_before=pending_before,
            notes=[note for note in notes if REMINDER not in note and note not in errors],
        )

    async def _run_cells(self, tracker: EffectTracker) -> tuple[Status, Cell | None]:
        """Run the cells in order. Return the run's status, and the cell that was still running, if any.

        Whatever happens until the sandbox ends is counted as that cell's effects.
        """
        connecting = asyncio.create_task(self._runner.connect())
        if ending := await self._wait(connecting, None, 0):
            connecting.cancel()
            return ending, None
        connecting.result()
        for done, cell in enumerate(self._cells):
            if self._is_interrupted:
                return "interrupted", None
            if not await self._run_cell(cell, done):
                return _status_of(cell), cell
            await tracker.collect(cell)
            is_expected = cell.status == "failed" and self._has_tag(cell.index, "raises-exception")
            if cell.status == "interrupted" or not (cell.status == "ok" or is_expected or self._options.allow_errors):
                return _status_of(cell), None
        self._progress.show(len(self._cells))
        return "ok", None

    async def _run_cell(self, cell: Cell, done: int) -> bool:
        """Run one cell and record its result. Return True if the kernel can run another."""
        started = time.monotonic()
        timeout = self._options.timeout
        task = asyncio.create_task(self._runner.run_cell(cell.index, cell.cell))
        ending = await self._wait(task, timeout, done)
        if ending in ("timed_out", "interrupted"):
            await self._kernel.signal(signal.SIGINT)
        await asyncio.wait([task], timeout=_POLL_SECONDS if ending == "died" else _INTERRUPT_SECONDS)
        is_over = task.done()
        if is_over:
            cell.error = task.result()
        else:
            cell.error = _KERNEL_ENDED if ending == "died" else "It did not stop when it was interrupted."
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError, RuntimeError):  # nbclient reports a dead kernel
                await task
        cell.status = ending or ("failed" if cell.error else "ok")
        cell.seconds = round(time.monotonic() - started, 3)
        if ending == "timed_out":
            cell.limits.append(Limit("timeout", timeout))
        if self._runner.was_cut:
            cell.limits.append(Limit("output", MAX_OUTPUT))
        return is_over and self._kernel.poll() is None

    async def _wait(self, task: asyncio.Task[Any], timeout: float | None, done: int) -> Status | None:
        """Wait for a task. Return None once it is done, or the reason for giving up."""
        started = time.monotonic()
        while True:
            self._progress.show(done)
            await asyncio.wait([task], timeout=_POLL_SECONDS)
            if self._kernel.poll() is not None:
                return "died"
            if task.done():
                return None
            if self._is_interrupted:
                return "interrupted"
            if timeout and time.monotonic() - started > timeout:
                return "timed_out"

    def _interrupt(self) -> None:
        self._is_interrupted = True

    def _has_tag(self, index: int, tag: str) -> bool:
        return tag in self._notebook.cells[index].metadata.get("tags", ())


def _status_of(cell: Cell) -> Status:
    """Return the status of a run that ends with this cell."""
    return "died" if cell.status in ("ok", "not_run") else cell.status
