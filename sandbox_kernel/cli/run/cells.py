"""nbclient, for a kernel that may send anything, and as much of it as it likes."""

import contextlib
import logging
from typing import Any

import msgspec
from jupyter_client.asynchronous.client import AsyncKernelClient
from nbclient import NotebookClient
from nbclient.exceptions import CellControlSignal
from nbformat import NotebookNode

from ...api.messages import Sockets
from ...text import printable

MAX_OUTPUT = 100 << 20
"""For the whole notebook, since all of it is held here. The gateway's own limit is for each cell."""
_OVERHEAD = 1024


class CellRunner(NotebookClient):
    def __init__(self, notebook: NotebookNode, sockets: Sockets) -> None:
        quiet = logging.Logger(__name__, logging.CRITICAL)  # it would quote the guest on the terminal
        super().__init__(notebook, allow_errors=True, record_timing=False, timeout=None, iopub_timeout=60, log=quiet)
        self.was_cut = False
        """In the latest cell."""
        self._room = MAX_OUTPUT
        self._reply: dict[str, Any] = {}
        self.on_cell_executed = lambda execute_reply, **_: self._reply.update(execute_reply["content"])
        self.kc = self._client = AsyncKernelClient()
        known: Any = {key: value for key, value in msgspec.structs.asdict(sockets).items() if value is not None}
        self._client.load_connection_info(known)

    async def connect(self) -> None:
        self._client.allow_stdin = False
        self._client.start_channels(stdin=False, hb=False, control=False)
        await self._client.wait_for_ready()

    def close(self) -> None:
        self._client.stop_channels()
        with contextlib.suppress(Exception):  # a widget's state is whatever the guest sent
            self.set_widgets_metadata()

    async def run_cell(self, index: int, number: int) -> str | None:
        """Returns its error, if it had one."""
        cell, self.was_cut, self._reply = self.nb.cells[index], False, {}
        self._client.session.metadata["cellId"] = cell.id  # the gateway's records go by this
        try:
            await self.async_execute_cell(cell, index)
        except (LookupError, TypeError, AttributeError, ValueError):
            return "The kernel's reply could not be read."
        finally:
            cell.execution_count = number
        if self._reply.get("status") == "ok":
            return None
        error = f"{self._reply.get('ename')}: {self._reply.get('evalue')}".removesuffix(": ")
        return printable(error.replace("\n", " "), 500)

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> NotebookNode | None:
        try:
            if msg["msg_type"] not in ("status", "execute_input") and not self._has_room(msg):
                return None
            return super().process_message(msg, cell, cell_index)
        except CellControlSignal:
            raise
        except Exception:  # one that does not keep to the protocol is left out
            return None

    def _has_room(self, message: dict[str, Any]) -> bool:
        size = _OVERHEAD + len(msgspec.json.encode(message["content"])) + sum(map(len, message["buffers"]))
        self.was_cut |= size > self._room
        self._room -= 0 if self.was_cut else size
        return not self.was_cut
