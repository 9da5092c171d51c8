"""Running cells with nbclient, on a kernel that may send any message, and any amount of output."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from jupyter_client.asynchronous.client import AsyncKernelClient
from nbclient import NotebookClient
from nbclient.exceptions import CellControlSignal
from nbformat import NotebookNode

from ...api.kernels import ConnectionInfo
from ...outputs.budget import COST_PER_MESSAGE, fills_tail
from ...outputs.redraws import OutputGroup, RedrawTracker
from ...text import printable

MAX_OUTPUT = 100 << 20
"""The most output for the whole notebook, which is held in memory. The gateway's own limit is for each cell."""
_MEASURE_EVERY = MAX_OUTPUT // 20
_ALWAYS_KEPT_BYTES = 16 << 10


class CellRunner(NotebookClient):
    """An nbclient that connects to a running kernel, bounds its output and ignores malformed messages."""

    def __init__(self, notebook: NotebookNode, sockets: ConnectionInfo) -> None:
        quiet = logging.Logger(__name__, logging.CRITICAL)  # nbclient's log would print the guest's text
        super().__init__(notebook, allow_errors=True, record_timing=False, timeout=None, iopub_timeout=60, log=quiet)
        self.was_cut = False
        """True if some output of the latest cell was dropped."""
        self._free_bytes = MAX_OUTPUT
        self._unmeasured = 0
        self._queue: deque[tuple[dict[str, Any], int]] = deque()
        """The messages that do not fit yet, with their sizes."""
        self._queued_bytes = 0
        self._redraws = RedrawTracker()
        self._latest_group: OutputGroup | None = None
        self._latest_group_start = 0
        self._reply: dict[str, Any] = {}
        self.on_cell_executed = lambda execute_reply, **_: self._reply.update(execute_reply["content"])
        self._client = AsyncKernelClient()
        self.kc = self._client
        connection_info: Any = {
            key: value for key, value in msgspec.structs.asdict(sockets).items() if value is not None
        }
        self._client.load_connection_info(connection_info)

    async def connect(self) -> None:
        self._client.allow_stdin = False
        self._client.start_channels(stdin=False, hb=False, control=False)
        await self._client.wait_for_ready()

    def close(self) -> None:
        self._client.stop_channels()
        with contextlib.suppress(Exception):  # a widget's state is whatever the guest sent
            self.set_widgets_metadata()

    async def run_cell(self, index: int, number: int) -> str | None:
        """Run the cell at `index`, and give it the execution count `number`. Return its error, if any."""
        cell = self.nb.cells[index]
        self.was_cut = False
        self._reply = {}
        self._client.session.metadata["cellId"] = cell.id  # the gateway logs connections under this id
        try:
            await self.async_execute_cell(cell, index)
        except (LookupError, TypeError, AttributeError, ValueError):
            return "The kernel's reply could not be read."
        finally:
            self._add_last_outputs(cell, index)
            cell.execution_count = number
        if self._reply.get("status") == "ok":
            return None
        error = f"{self._reply.get('ename')}: {self._reply.get('evalue')}".removesuffix(": ")
        return printable(error.replace("\n", " "), 500)

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> NotebookNode | None:
        """Add a message to the notebook. While the notebook is full, queue only the newest messages."""
        with _ignoring_bad_messages():
            if msg["msg_type"] in ("status", "execute_input"):
                return super().process_message(msg, cell, cell_index)
            size = _size(msg["content"]) + sum(map(len, msg["buffers"]))
            self._queue.append((msg, size))
            self._queued_bytes += size
            self._unmeasured += size
            if self._queued_bytes > self._free_bytes and self._unmeasured >= _MEASURE_EVERY:
                self._measure()
            while self._queue and self._queue[0][1] <= self._free_bytes:
                self._add_oldest(cell, cell_index)
            while self._queue and fills_tail(len(self._queue) - 1, self._queued_bytes - self._queue[0][1]):
                self._queued_bytes -= self._queue.popleft()[1]
                self.was_cut = True
        return None

    def _add_last_outputs(self, cell: NotebookNode, cell_index: int) -> None:
        """Add the queued messages at the end of a cell, so that its last output is not lost.

        They may exceed the limit by MAX_OUTPUT in all. Beyond that, only a short ending is added.
        """
        while self._queue:
            if self._queued_bytes <= max(self._free_bytes + MAX_OUTPUT, _ALWAYS_KEPT_BYTES):
                self._add_oldest(cell, cell_index)
            else:
                self._queued_bytes -= self._queue.popleft()[1]
                self.was_cut = True

    def _add_oldest(self, cell: NotebookNode, cell_index: int) -> None:
        message, size = self._queue.popleft()
        self._queued_bytes -= size
        self._free_bytes -= size
        with _ignoring_bad_messages():
            effect = self._redraws.read(message["msg_type"], message["parent_header"].get("msg_id"), message["content"])
            # nbclient would keep each state of a progress bar as an output of its own.
            if effect.group is self._latest_group and effect.group in effect.replaces:
                del cell.outputs[self._latest_group_start :]
            if effect.group.is_in_cell and effect.group is not self._latest_group:
                self._latest_group = effect.group
                self._latest_group_start = 0 if effect.replaces else len(cell.outputs)
            super().process_message(message, cell, cell_index)

    def _measure(self) -> None:
        """Recompute the free space from what is stored, so that cleared and replaced outputs do not count."""
        self._unmeasured = 0
        self._free_bytes = MAX_OUTPUT
        for part in self._stored_outputs():
            self._free_bytes -= _size(part)
            if self._free_bytes < -MAX_OUTPUT:
                return

    def _stored_outputs(self) -> Iterator[object]:
        for cell in self.nb.cells:
            yield from cell.get("outputs", ())
        yield from self.widget_state.items()
        for id, buffers in self.widget_buffers.items():
            yield id, list(buffers.values())
        for id, widget in self.comm_objects.items():
            is_counted = widget.outputs is self.widget_state.get(id, {}).get("outputs")
            yield id, widget.state, [] if is_counted else widget.outputs
        yield list(self._display_id_map), list(self.output_hook_stack)


def _size(value: object) -> int:
    return COST_PER_MESSAGE + len(msgspec.json.encode(value))


@contextlib.contextmanager
def _ignoring_bad_messages() -> Iterator[None]:
    try:
        yield
    except CellControlSignal:
        raise
    except Exception:  # a message that breaks the protocol is dropped
        return
