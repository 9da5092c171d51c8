"""One run, from the sandbox's start to the report. Nothing in the notebook has a say in what it is given."""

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
from ...client.kernel import BUILT_IN, PROVISIONER
from ...errors import SandboxError, suggest
from ...hostfs.reviews import REMINDER
from ...hostfs.symlink_guard import absolute_path
from ...store.store import Store
from ...store.write_history import GuestWriteHistory
from ...text import printable, quoted, wellformed
from . import document
from .cells import MAX_OUTPUT, CellRunner
from .effects import EffectTracker
from .report import Cell, Effects, Limit, Report, Status

_WIDTH = 30


class Progress:
    def __init__(self, total: int) -> None:
        self._total, self._began = total, time.monotonic()
        self._is_bar, self._last = sys.stderr.isatty(), ""

    def show(self, done: int) -> None:
        """Call it now and then, so that the time moves."""
        line = f"Cell {min(done + 1, self._total)} of {self._total}"
        if self._is_bar and self._total:
            minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
            bar = "#" * (_WIDTH * done // self._total)
            line = f"[{bar:{_WIDTH}}] {100 * done // self._total:3}%  {line}  {minutes}:{seconds:02}"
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


_ALWAYS = {"inherit": False, "workspace": "review", "outputs": "strict"}
_BUILT_IN = {"name": BUILT_IN, "display_name": "Sandboxed Python", "language": "python"}
_KERNEL_ENDED = "The kernel ended."
_TICK = 0.1
_GRACE = 3.0
"""For a cell to end once it has been interrupted."""


@dataclass(frozen=True)
class RunOptions:
    kernel: str | None
    profile: str | None
    allow_net: Sequence[str]
    timeout: float | None
    allow_errors: bool


async def execute(path: str, output: str | None, terms: RunOptions) -> Report:
    marks = GuestWriteHistory(Store(RuntimePaths.locate()))
    notebook = document.read(path, marks, any_language=terms.kernel is not None)
    config, notebook.metadata.kernelspec = _kernel(terms.kernel)
    config.profile = terms.profile or config.profile
    with contextlib.ExitStack() as held:
        destination = held.enter_context(document.Destination(output, path, marks))
        report = await _Run(notebook, config, terms).in_folder(os.path.dirname(absolute_path(path)), held)
        report.notebook, report.output = wellformed(path), wellformed(destination.write(notebook))
    return report


def _kernel(name: str | None) -> tuple[client.KernelConfig, dict[str, str]]:
    """And how the executed copy names it, so that opening that does not start an unsandboxed one."""
    if name is None:
        return client.KernelConfig(), _BUILT_IN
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
    stanza = spec.metadata.get("kernel_provisioner", {})
    if stanza.get("provisioner_name") != PROVISIONER:
        hint = "Make one from it with `jupyter sandbox kernelspec add --wrap`."
        raise SandboxError("bad_kernelspec", f"The kernel {quoted(name)} is not sandboxed.", hint)
    config = client.read_config(stanza.get("config", {}), os.path.join(spec.resource_dir, "kernel.json"))
    return config, {"name": name, "display_name": spec.display_name, "language": spec.language}


class _Run:
    def __init__(self, notebook: NotebookNode, config: client.KernelConfig, terms: RunOptions) -> None:
        self._notebook, self._terms = notebook, terms
        runnable = (
            index
            for index, cell in enumerate(notebook.cells)
            if cell.cell_type == "code" and cell.source.strip() and not self._has_tag(index, "skip-execution")
        )
        self._cells = [Cell(cell=number, index=index) for number, index in enumerate(runnable, 1)]
        self._progress, self._is_interrupted = Progress(len(self._cells)), False
        self._notes: list[str] = []
        overrides = _ALWAYS | ({"allow_net": list(terms.allow_net)} if terms.allow_net else {})
        self._kernel = client.SandboxedKernel(
            config, str(uuid.uuid4()), self._progress.say, self._notes.append, overrides
        )
        self._sockets = provisioner.new_sockets()
        self._runner = CellRunner(notebook, self._sockets)

    async def in_folder(self, folder: str, held: contextlib.ExitStack) -> Report:
        outside, watch = Effects(), EffectTracker(held.enter_context(client.Session()), self._notes)
        # Before a module in the folder can run with the kernel's start.
        await watch.begin(os.path.realpath(folder), held, self._progress.say)
        try:
            await self._kernel.start(self._sockets, folder, os.environ)
            box = self._kernel.status
            assert box
            self._notes += box.notes
            watch.sandbox = box.id
            if box.workspace != watch.folder:
                await watch.begin(box.workspace, held, self._progress.say)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
            await watch.note_company()
            pending_before = len(watch.pending)
            await watch.look(outside)
            status, cut_short = await self._run_cells(watch)
        finally:
            self._progress.end()
            self._runner.close()
            await self._kernel.close()
        await watch.look(cut_short or outside)
        if cut_short and cut_short.error == _KERNEL_ENDED:
            cut_short.error = watch.kernel_end or _KERNEL_ENDED
        await watch.note_company()
        errors = " ".join(cell.error or "" for cell in self._cells)
        notes = dict.fromkeys(note.replace("\n", " ") for note in self._notes)
        await watch.add_hosts({None: outside, **{self._notebook.cells[cell.index].id: cell for cell in self._cells}})
        return Report(
            notebook="",
            output="",
            status=status,
            sandbox=box.name,
            folder=box.workspace,
            allow_net=box.allow_net,
            secrets=box.secrets,
            mounts=box.mounts,
            cells=self._cells,
            outside_cells=outside,
            is_whole=watch.is_whole,
            pending=len(watch.pending),
            pending_before=pending_before,
            notes=[note for note in notes if REMINDER not in note and note not in errors],
        )

    async def _run_cells(self, watch: EffectTracker) -> tuple[Status, Cell | None]:
        """Also returns the cell that was still running, if any. What else happens before the end is its doing."""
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
            await watch.look(cell)
            is_expected = cell.status == "failed" and self._has_tag(cell.index, "raises-exception")
            if cell.status == "interrupted" or not (cell.status == "ok" or is_expected or self._terms.allow_errors):
                return _status_of(cell), None
        self._progress.show(len(self._cells))
        return "ok", None

    async def _run_cell(self, cell: Cell, done: int) -> bool:
        """Returns whether the kernel could take another."""
        began, timeout = time.monotonic(), self._terms.timeout
        task = asyncio.create_task(self._runner.run_cell(cell.index, cell.cell))
        ending = await self._wait(task, timeout, done)
        if ending in ("timed_out", "interrupted"):
            await self._kernel.signal(signal.SIGINT)
        await asyncio.wait([task], timeout=_TICK if ending == "died" else _GRACE)
        if is_over := task.done():
            cell.error = task.result()
        else:
            cell.error = _KERNEL_ENDED if ending == "died" else "It did not stop when it was interrupted."
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError, RuntimeError):  # nbclient takes that for a dead kernel
                await task
        cell.status, cell.seconds = ending or ("failed" if cell.error else "ok"), round(time.monotonic() - began, 3)
        cell.limits += [Limit("timeout", timeout)] * (ending == "timed_out")
        cell.limits += [Limit("output", MAX_OUTPUT)] * self._runner.was_cut
        return is_over and self._kernel.poll() is None

    async def _wait(self, task: asyncio.Task[Any], timeout: float | None, done: int) -> Status | None:
        """Returns why it gave up, if it did."""
        began = time.monotonic()
        while True:
            self._progress.show(done)
            await asyncio.wait([task], timeout=_TICK)
            if self._kernel.poll() is not None:
                return "died"
            if task.done():
                return None
            if self._is_interrupted:
                return "interrupted"
            if timeout and time.monotonic() - began > timeout:
                return "timed_out"

    def _interrupt(self) -> None:
        self._is_interrupted = True

    def _has_tag(self, index: int, tag: str) -> bool:
        return tag in self._notebook.cells[index].metadata.get("tags", ())


def _status_of(cell: Cell) -> Status:
    """Of a run that ends with this cell."""
    return "died" if cell.status in ("ok", "not_run") else cell.status
