"""Which message goes where, and when, between Jupyter and whichever kernel a sandbox has."""

import asyncio
import contextlib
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
from .guest_kernel import GuestKernel
from .messages import Message
from .output_gate import OutputGate

_MAX_WAITING = 10_000
_REPLY_GRACE = 1.0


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
    """One for each sandbox. It outlives kernels and boxes, and holds shell requests while there is none."""

    def __init__(self, folder: Path, hooks: CellHooks) -> None:
        self._hooks = hooks
        self.kernel: GuestKernel | None = None
        self.expecting = asyncio.Lock()
        """Held while Jupyter has been told of a kernel that is not yet being served."""
        self.last_used = 0.0
        self.output_gate = OutputGate(self.notify, self._tell_of_cut)
        self._folder = folder
        self._frontend: Frontend | None = None
        self._tasks = TaskSet()
        self._cells = CellQueue()
        self._changed = asyncio.Event()
        self._notices = CellNotices(self._publish)
        self.output_gate.on_shown = self._notices.track_clears
        self._listeners: dict[str, Callable[[Message], None]] = {}
        self.last_execution_count = 0
        self._holds = 0
        self._last_cut: CellSummary | None = None
        self._ending: HeldReply | None = None
        self._subshells: set[object] | None = None
        """Those that this kernel made, if it has taken another's place unknown to the frontend."""

    @property
    def is_busy(self) -> bool:
        return self._cells.running is not None

    @property
    def execution(self) -> Execution | None:
        return self._cells.execution

    async def listen(self, wanted: ConnectionInfo, runtime: Path) -> None:
        if self.kernel or (self._frontend and self._frontend.info != wanted):
            raise SandboxError("kernel_running", "This sandbox has a kernel already.", "Create another sandbox.")
        if self._frontend is None:
            frontend = Frontend(wanted, self._folder, runtime)
            try:
                await frontend.listeners.bind()
            except BaseException:
                frontend.listeners.close()
                raise
            self._frontend = frontend
            self.output_gate.connect(frontend)
            for work in (
                *map(self._from_jupyter, ("shell", "control", "stdin")),
                self._feed(),
                frontend.answer_heartbeats(lambda: self.kernel),
                frontend.welcome_subscribers(),
                self.output_gate.send_waiting_outputs(),
            ):
                self._tasks.spawn(work)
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
        async with self.expecting:
            return self.kernel

    @contextlib.contextmanager
    def serving(self, kernel: GuestKernel) -> Iterator[None]:
        self._serve(kernel)
        self._subshells, self.last_execution_count = None, 0
        try:
            yield
        finally:
            (self.kernel or kernel).close()
            self.kernel = None
            self._tell_of_cell("lost")
            self._cells.clear()
            self._notices.cell = None
            self._let_ending_go()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """No request goes to the kernel meanwhile. One that is running goes on."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._changed.set()

    def hold_reply(self) -> HeldReply | None:
        """Of the cell that is running, if any. Pass it to `release_reply`."""
        if self._cells.running and self.execution:
            self._ending = HeldReply(self._cells.running, is_held=not self.execution.is_external)
        return self._ending

    async def release_reply(self, ending: HeldReply | None, failure: SandboxError | None) -> None:
        """A failure becomes the cell's own, so that the cells after it do not run where they were not meant to."""
        is_open = ending is not None and ending is self._ending
        self._ending = None
        if ending and is_open and ending.messages:
            if failure:
                await self._fail(ending.cell, str(failure))
            else:
                for channel in ("iopub", "shell"):
                    await self._from_kernel(channel, ending.messages[channel])
        elif failure:
            self.notify(f"{failure.message} {failure.hint}")

    async def switch_kernel(self, kernel: GuestKernel, why: str) -> None:
        """Put another kernel behind the cells that have not begun."""
        assert self.kernel
        self.kernel.close()
        self._serve(kernel)
        self._subshells = set()
        if (cell := self._cells.running) and not (self._ending and self._ending.reached.is_set()):
            self._let_ending_go()
            await self._fail(cell, why)

    def fail_running_cell(self, why: str) -> None:
        """The kernel has gone for good. Its client hears why as the error of the running cell, if there is one."""
        if self._frontend and (cell := self._cells.running):
            for channel, message in self._failure(cell, why):
                self._frontend.send(channel, message.frames(self._frontend.signer))

    def _serve(self, kernel: GuestKernel) -> None:
        kernel.on_message, kernel.on_notice = self._from_kernel, self._tell_of_cut
        kernel.on_outputs_ended = self.output_gate.flush
        self.kernel = kernel
        self._changed.set()

    def _let_ending_go(self) -> None:
        if self._ending:
            self._ending.reached.set()
        self._ending = None

    async def _fail(self, cell: Message, why: str) -> None:
        for channel, message in self._failure(cell, why):
            await self._from_kernel(channel, message)

    def _failure(self, cell: Message, why: str) -> Iterator[tuple[str, Message]]:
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
        self._listeners[request.header["msg_id"]] = listener
        try:
            yield
        finally:
            del self._listeners[request.header["msg_id"]]

    def is_running(self, request: Message) -> bool:
        return self._cells.is_running(request.header)

    def notify(self, text: str) -> None:
        """Show a line once under the running cell, or else under the next."""
        self._notices.add(text)

    def withdraw(self, text: str) -> None:
        """Take back a line that waits for the next cell."""
        self._notices.withdraw(text)

    async def close(self) -> None:
        if self.kernel:
            await self.kernel.gone.wait()
        await self._tasks.cancel()
        self.output_gate.close()
        if self._frontend:
            self._frontend.listeners.close()

    async def _from_jupyter(self, name: str) -> None:
        assert self._frontend
        while True:
            message = await self._frontend.receive(name)
            if self._subshells is not None and message.header.get("subshell_id") not in (None, *self._subshells):
                message = replace(message, header={**message.header, "subshell_id": None}).rewritten(message.content)
            if name == "shell" and not message.header.get("subshell_id"):
                self._cells.add(message)
                self._changed.set()
                while len(self._cells) > _MAX_WAITING:
                    await asyncio.sleep(0.05)
            # With no kernel the rest are dropped: a late shutdown request would end the next one.
            elif (kernel := await self.expected_kernel()) and await _comes_up(kernel):
                self.output_gate.note_request(message)
                await kernel.send(name, message)

    async def _feed(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            while (
                (kernel := self.kernel)
                and await _comes_up(kernel)
                and not self._holds
                and (self.is_busy or self._hooks.is_box_current())
                and (request := self._cells.take())
            ):
                if request is self._cells.running:
                    self.last_used = time.time()
                    if self.execution:
                        self.execution.is_external = request.header["msg_id"] in self._listeners
                    try:
                        await self._hooks.before_cell()
                    except SandboxError as error:
                        if self._cells.running is request:
                            self.output_gate.note_request(request)
                            await self._fail(request, str(error))
                    if self._cells.running is not request:
                        continue
                    # Aborting is ours to do. A kernel that did it too could take the next cell for a queued one.
                    request = request.rewritten({**request.content, "stop_on_error": False})
                self.output_gate.note_request(request)
                await kernel.send("shell", request)

    async def _from_kernel(self, name: str, message: Message) -> None:
        assert self._frontend
        await self.output_gate.flush_before(name, message)
        if self._ending and self._ending.capture(name, message):
            return
        if self._subshells is not None and message.type == "create_subshell_reply" and len(self._subshells) < 1000:
            self._subshells.add(str(message.content.get("subshell_id"))[:100])
        if self._listeners and (listener := self._listeners.get(str(message.parent.get("msg_id")))):
            listener(message)
            if message.type == "execute_reply":
                self._finish(message.parent, failed=False)
            if message.type != "status" and not message.type.startswith("comm_"):
                return
        cell = self._notices.cell
        if name == "iopub" and cell and cell.header.get("msg_id") == message.parent.get("msg_id"):
            cell.add(message)
            if message.is_idle:
                self._notices.repeat_cleared()
                await self._hooks.after_cell(cell)
                self._notices.cell = None
        was_sent = await self.output_gate.forward(name, message, is_behind=bool(self.kernel and self.kernel.is_behind))
        # One that was cut opens no cell, or each of a flood of them would be answered with a notice.
        if was_sent and message.type == "execute_input":
            count = message.content.get("execution_count")
            if (
                self.execution
                and self._cells.is_running(message.parent)
                and type(count) is int
                and 0 <= count < 1 << 31
            ):
                self.execution.number = count
                self.last_execution_count = self.last_execution_count if self.execution.is_external else count
            self._notices.begin_cell(CellSummary(message.parent))
        elif message.type == "execute_reply":
            self._finish(message.parent, failed=message.content.get("status") == "error")
        elif message.is_idle and self._cells.is_running(message.parent):
            # A kernel gives no reply to a request that it cannot read. The queue must move on even so.
            asyncio.get_running_loop().call_later(_REPLY_GRACE, self._finish, message.parent, False)

    def _finish(self, header: dict[str, Any], failed: bool) -> None:
        if self._frontend and self._cells.is_running(header):
            self._tell_of_cell("error" if failed else "ok")
            self.last_used = time.time()
            self._let_ending_go()
            for request in self._cells.finish(failed):
                reply = Message.make("execute_reply", {"status": "aborted"}, request.header, request.route)
                if listener := self._listeners.get(request.header["msg_id"]):
                    listener(reply)
                self._frontend.answer(request, reply)
            self._changed.set()

    def _tell_of_cell(self, status: str) -> None:
        if (turn := self.execution) and not turn.is_external and not turn.is_silent:
            duration = round(time.monotonic() - turn.began, 4)
            self._hooks.on_executed(cell=turn.number, cell_id=turn.cell_id, status=status, duration=duration)

    def _tell_of_cut(self, text: str) -> None:
        self.notify(text)
        if (cell := self._notices.cell) and cell is not self._last_cut:
            self._last_cut = cell
            self._hooks.on_output_cut()

    def _publish(self, type: str, content: dict[str, Any], parent: dict[str, Any]) -> None:
        assert self._frontend
        self._frontend.publish(type, content, parent)


async def _comes_up(kernel: GuestKernel) -> bool:
    if not kernel.ready.is_set():
        await wait_any(kernel.ready, kernel.gone)
    return not kernel.gone.is_set()
