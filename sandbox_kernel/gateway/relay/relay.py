"""The routing of messages between Jupyter and whichever kernel a sandbox has."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...aio import TaskSet, wait_any
from ...api.kernels import ConnectionInfo
from ...errors import SandboxError
from ...text import printable
from .cells import CellNotices, CellQueue, CellSummary, Execution, HeldReply
from .frontend import Frontend
from .guest_kernel import REPLY_GRACE_SECONDS, GuestKernel
from .messages import Message
from .output_gate import OutputGate

log = logging.getLogger(__name__)

_MAX_WAITING = 10_000


@dataclass(frozen=True)
class CellHooks:
    """How the relay lets its sandbox take part in each cell."""

    is_box_current: Callable[[], bool]
    """Asked between requests. If it returns False, a replacement of the box has begun, under `Relay.holding`."""
    before_cell: Callable[[], Awaitable[None]]
    """A SandboxError from this becomes the cell's error."""
    after_cell: Callable[[CellSummary], Awaitable[None]]
    """The end of the cell waits for this, so that its notices go under that cell."""
    on_executed: Callable[..., None]
    """Gets the details of each of the notebook's cells once it is over, but never its code."""
    on_output_cut: Callable[[], None]
    """Called once for each cell whose output went past a limit."""


class Relay:
    """Relays one sandbox's kernel messages. It outlives kernels and boxes, and queues shell requests between them.

    Call `listen` to bind Jupyter's sockets, and then serve each kernel in a `serving` block.
    """

    def __init__(self, folder: Path, hooks: CellHooks) -> None:
        self._hooks = hooks
        self.kernel: GuestKernel | None = None
        self.expecting = asyncio.Lock()
        """Held while Jupyter has been told that a kernel is ready, but the relay does not serve it yet."""
        self.last_used = 0.0
        """When the last cell began or ended."""
        self._folder = folder
        self._frontend: Frontend | None = None
        self._tasks = TaskSet()
        self._cells = CellQueue()
        self._changed = asyncio.Event()
        self._notices = CellNotices(self._publish)
        self.output_gate = OutputGate(self.notify, self._notify_of_cut, self._notices.track_clears)
        self._listeners: dict[str, Callable[[Message], None]] = {}
        self.last_execution_count = 0
        self._holds = 0
        self._last_cut_cell: CellSummary | None = None
        self._held_reply: HeldReply | None = None
        self._subshells: set[object] | None = None
        """The subshells that this kernel made, if it has replaced another kernel without the frontend knowing."""

    @property
    def is_busy(self) -> bool:
        return self._cells.running is not None

    @property
    def execution(self) -> Execution | None:
        """The cell that is running, if any."""
        return self._cells.execution

    async def listen(self, info: ConnectionInfo, runtime: Path, is_restart: bool) -> None:
        """Bind Jupyter's sockets, unless they are bound. Raise SandboxError if the sandbox has another kernel."""
        if self.kernel or (self._frontend and self._frontend.info != info):
            raise SandboxError("kernel_running", "This sandbox has a kernel already.", "Create another sandbox.")
        if self._frontend is None:
            frontend = Frontend(info, self._folder, runtime)
            try:
                await frontend.listeners.bind()
            except BaseException:
                frontend.listeners.close()
                raise
            self._frontend = frontend
            self.output_gate.connect(frontend)
            for work in (
                *map(self._from_jupyter, ("shell", "control", "stdin")),
                self._send_queued(),
                frontend.answer_heartbeats(lambda: self.kernel),
                frontend.welcome_subscribers(),
                self.output_gate.send_waiting_outputs(),
            ):
                self._tasks.spawn(work)
        if is_restart:
            self._frontend.note_restart()
        self._frontend.listeners.create_symlinks()

    async def stop_listening(self) -> None:
        """Give up Jupyter's sockets while there is no kernel, so that another process can answer there."""
        if self._frontend and not self.kernel:
            await self._tasks.cancel()
            self._frontend.listeners.close()
            self._frontend = None
            self._cells.clear()

    def restore_sockets(self) -> None:
        """Let Jupyter connect again after the sockets' files have been removed."""
        if self._frontend:
            self._frontend.listeners.restore()

    async def expected_kernel(self) -> GuestKernel | None:
        """Return the kernel, after waiting for one that Jupyter has already been told is ready."""
        async with self.expecting:
            return self.kernel

    @contextlib.contextmanager
    def serving(self, kernel: GuestKernel) -> Iterator[None]:
        """Relay to this kernel, or to those that replace it, during the block. Waiting cells are dropped at its end."""
        self._use_kernel(kernel)
        self._subshells = None
        self.last_execution_count = 0
        try:
            yield
        finally:
            (self.kernel or kernel).close()
            self.kernel = None
            self._report_execution("lost")
            self._cells.clear()
            self._notices.cell = None
            self._drop_held_reply()
            if self._frontend:
                self._frontend.end_delayed_cells()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Send no queued request to the kernel during the block. A cell that is running continues."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._changed.set()

    def hold_reply(self) -> HeldReply | None:
        """Hold back the reply of the running cell, if there is one. Pass the result to `release_reply`."""
        if self._cells.running and (execution := self.execution):
            is_held = not (execution.is_external or execution.is_ending)
            self._held_reply = HeldReply(self._cells.running, is_held)
        return self._held_reply

    async def release_reply(self, held: HeldReply | None, failure: SandboxError | None) -> None:
        """Send a held reply.

        A failure becomes the cell's own error, so that the next cells do not run in a box that they were not meant for.
        """
        is_current = held is not None and held is self._held_reply
        self._held_reply = None
        if held and is_current and held.messages:
            if failure:
                await self._fail(held.cell, str(failure))
            else:
                for channel in ("iopub", "shell"):
                    await self._from_kernel(channel, held.messages[channel])
        elif failure:
            self.notify(f"{failure.message} {failure.hint}")

    async def switch_kernel(self, kernel: GuestKernel, why: str) -> None:
        """Send the waiting cells to another kernel. A running cell fails with the message `why`."""
        assert self.kernel and self._frontend
        self.kernel.close()
        self._use_kernel(kernel)
        self._subshells = set()
        log.debug("The relay has switched to a new kernel, with %d requests waiting", len(self._cells))
        cell = self._cells.running
        if cell and not (self._held_reply and self._held_reply.reached.is_set()):
            self._drop_held_reply()
            await self._fail(cell, why)
        self._frontend.end_delayed_cells()

    def fail_running_cell(self, why: str) -> None:
        """Fail the running cell, if there is one, when the kernel has gone for good."""
        if self._frontend and (cell := self._cells.running):
            for channel, message in self._failure_messages(cell, why):
                self._frontend.send(channel, message.frames(self._frontend.signer))

    def _use_kernel(self, kernel: GuestKernel) -> None:
        kernel.on_message = self._from_kernel
        kernel.on_notice = self._notify_of_cut
        kernel.on_outputs_ended = self.output_gate.flush
        self.kernel = kernel
        self._changed.set()

    def _drop_held_reply(self) -> None:
        if self._held_reply:
            self._held_reply.reached.set()
        self._held_reply = None

    async def _fail(self, cell: Message, why: str) -> None:
        log.debug("Failing the running cell: %r", why)
        for channel, message in self._failure_messages(cell, why):
            await self._from_kernel(channel, message)

    def _failure_messages(self, cell: Message, why: str) -> Iterator[tuple[str, Message]]:
        why = printable(why, keep="\n")
        error = {"ename": "SandboxError", "evalue": why, "traceback": [f"SandboxError: {why}"]}
        reply = {**error, "status": "error", "execution_count": self.last_execution_count}
        for channel, type, content, route in (
            ("iopub", "error", error, [b"error"]),
            ("iopub", "status", {"execution_state": "idle"}, [b"status"]),
            ("shell", "execute_reply", reply, cell.route),
        ):
            yield channel, Message.make(type, dict(content), cell.header, route)

    @contextlib.contextmanager
    def running_external(self, request: Message, listener: Callable[[Message], None]) -> Iterator[None]:
        """Queue a cell that is not the notebook's. Its outputs and its reply go to the listener alone."""
        self._cells.add(request)
        self._changed.set()
        try:
            with self.listening(request, listener):
                yield
        finally:
            self._cells.withdraw(request)

    @contextlib.contextmanager
    def listening(self, request: Message, listener: Callable[[Message], None]) -> Iterator[None]:
        """Pass the kernel's messages about a request to the listener during the block."""
        self._listeners[request.id] = listener
        try:
            yield
        finally:
            del self._listeners[request.id]

    def note_interrupt(self) -> None:
        """Let an interrupt stop a cell that still waits in the relay, such as one behind a restore or a start."""
        # Jupyter interrupts even a dead kernel before it restarts it. Cells that wait then are for the next kernel.
        if self.kernel:
            self._cells.interrupt()

    def is_running(self, request: Message) -> bool:
        return self._cells.is_running(request.header)

    def notify(self, text: str) -> None:
        """Show a notice once under the running cell, or else under the next.

        Features use `Sandbox.notices` for this.
        """
        self._notices.add(text)

    def withdraw(self, text: str) -> None:
        """Take back a notice that waits for the next cell."""
        self._notices.withdraw(text)

    async def close(self) -> None:
        if self.kernel:
            await self.kernel.gone.wait()
        await self._tasks.close()
        self.output_gate.close()
        if self._frontend:
            self._frontend.listeners.close()

    async def _from_jupyter(self, channel: str) -> None:
        """Queue shell requests, and send every other message to the kernel at once. Runs until cancelled."""
        assert self._frontend
        while True:
            message = await self._frontend.receive(channel)
            if message.type == "interrupt_request":
                self.note_interrupt()
            if self._subshells is not None and message.header.get("subshell_id") not in (None, *self._subshells):
                message = replace(message, header={**message.header, "subshell_id": None}).rewritten(message.content)
            if channel == "shell" and not message.header.get("subshell_id"):
                self._cells.add(message)
                self._changed.set()
                while len(self._cells) > _MAX_WAITING:
                    await asyncio.sleep(0.05)
            # With no kernel, other messages are dropped, since a late shutdown request would end the next kernel.
            elif (kernel := await self.expected_kernel()) and await _wait_until_ready(kernel):
                self.output_gate.note_request(message)
                await kernel.send(channel, message)

    async def _send_queued(self) -> None:
        """Send the queued shell requests to the kernel whenever it may take them. Runs until cancelled."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            while (
                (kernel := self.kernel)
                and await _wait_until_ready(kernel)
                and not self._holds
                and (self.is_busy or self._hooks.is_box_current())
                and (request := self._cells.take())
            ):
                if request is self._cells.running:
                    if not await self._begin_cell(request):
                        continue
                    # The relay does the aborting. A kernel that did it too could take the next cell for a queued one.
                    request = request.rewritten({**request.content, "stop_on_error": False})
                self.output_gate.note_request(request)
                await kernel.send("shell", request)

    async def _begin_cell(self, request: Message) -> bool:
        """Get ready for a cell. Return False if it has failed or gone meanwhile, and must not be sent."""
        execution = self.execution
        assert execution
        self.last_used = time.time()
        execution.is_external = request.id in self._listeners
        failure = None
        if request is not self._cells.interrupted:
            try:
                await self._hooks.before_cell()
            except SandboxError as error:
                failure = str(error)
        if not failure and request is self._cells.interrupted:
            failure = "This cell was interrupted before it began, and did not run."
        if failure and self._cells.running is request:
            self.output_gate.note_request(request)
            await self._fail(request, failure)
        execution.is_sent = self._cells.running is request
        return execution.is_sent

    async def _from_kernel(self, channel: str, message: Message) -> None:
        """Give a kernel's message to its listener or to Jupyter, and follow the running cell's progress."""
        assert self._frontend
        await self.output_gate.flush_before(channel, message)
        execution = self.execution if self._cells.is_running(message.parent) else None
        if execution and (message.is_idle or message.type == "execute_reply"):
            execution.is_ending = True
        if self._held_reply and self._held_reply.capture(channel, message):
            return
        if self._subshells is not None and message.type == "create_subshell_reply" and len(self._subshells) < 1000:
            self._subshells.add(str(message.content.get("subshell_id"))[:100])
        if self._listeners and (listener := self._listeners.get(str(message.parent_id))):
            listener(message)
            if message.type == "execute_reply":
                self._finish(message.parent, failed=False)
            if message.type != "status" and not message.type.startswith("comm_"):
                return
        cell = self._notices.cell
        if channel == "iopub" and cell and cell.header.get("msg_id") == message.parent_id:
            cell.add(message)
            if message.is_idle:
                self._notices.repeat_cleared()
                await self._hooks.after_cell(cell)
                self._notices.cell = None
        if message.type == "execute_reply" and execution and not execution.is_idle:
            self._delay_reply()
        was_sent = await self.output_gate.forward(
            channel, message, is_behind=bool(self.kernel and self.kernel.is_behind)
        )
        if message.is_idle:
            self._frontend.resume_replies(str(message.parent_id))
        # A dropped execute_input begins no cell, or each message in a flood of them would get a notice.
        if was_sent and message.type == "execute_input":
            count = message.content.get("execution_count")
            if execution and type(count) is int and 0 <= count < 1 << 31:
                execution.number = count
                if not execution.is_external:
                    self.last_execution_count = count
            self._notices.begin_cell(CellSummary(message.parent))
        elif message.type == "execute_reply":
            self._finish(message.parent, failed=message.content.get("status") == "error")
        elif message.is_idle and execution:
            execution.is_idle = True
            # The queue must move on even if no reply comes.
            asyncio.get_running_loop().call_later(REPLY_GRACE_SECONDS, self._finish, message.parent, False)

    def _delay_reply(self) -> None:
        """Keep the running cell's reply behind its final status.

        The wait for the kernel to send that status is limited. The wait for the gateway's own work on it is not.
        """
        if self._frontend and self.kernel and (cell := self._cells.running):
            resume = functools.partial(self._frontend.resume_replies, cell.id)
            self._frontend.delay_replies(cell, functools.partial(self.kernel.call_when_caught_up, resume))

    def _finish(self, header: dict[str, Any], failed: bool) -> None:
        if self._frontend and self._cells.is_running(header):
            self._report_execution("error" if failed else "ok")
            self.last_used = time.time()
            self._drop_held_reply()
            for request in self._cells.finish(failed):
                reply = Message.make("execute_reply", {"status": "aborted"}, request.header, request.route)
                if listener := self._listeners.get(request.id):
                    listener(reply)
                self._frontend.answer(request, reply)
            self._changed.set()

    def _report_execution(self, status: str) -> None:
        execution = self.execution
        if execution and not execution.is_external and not execution.is_silent:
            duration = round(time.monotonic() - execution.began, 4)
            self._hooks.on_executed(cell=execution.number, cell_id=execution.cell_id, status=status, duration=duration)

    def _notify_of_cut(self, text: str) -> None:
        self.notify(text)
        cell = self._notices.cell
        if cell and cell is not self._last_cut_cell:
            log.debug("A cell's output was cut")
            self._last_cut_cell = cell
            self._hooks.on_output_cut()

    def _publish(self, type: str, content: dict[str, Any], parent: dict[str, Any]) -> None:
        assert self._frontend
        self._frontend.publish(type, content, parent)


async def _wait_until_ready(kernel: GuestKernel) -> bool:
    """Wait until the kernel is ready or has gone. Return False if it has gone."""
    if not kernel.ready.is_set():
        await wait_any(kernel.ready, kernel.gone)
    return not kernel.gone.is_set()
