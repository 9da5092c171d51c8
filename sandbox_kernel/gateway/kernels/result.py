"""The result of running one piece of code in a kernel. It all comes from the guest, so it is checked and capped."""

import asyncio
import re

from ...api.kernels import CodeError
from ...outputs.bundles import as_dict, as_list, as_text
from ...outputs.collector import MAX_TEXT, OutputCollector
from ...text import HeadTailBuffer
from ..box.exits import ExitReason
from ..relay import Message

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class ExecutionResult:
    """Collects the kernel's messages for one request. `is_over` is set once the reply and all outputs have come."""

    def __init__(self) -> None:
        self.collector = OutputCollector()
        self.streams = self.collector.streams
        self.text: str | None = None
        self.error: CodeError | None = None
        self.exit_reason: ExitReason | None = None
        """Why the kernel ended, if it did while the code ran."""
        self.is_exiting = False
        """Whether the code told its kernel to exit, which happens just after the reply."""
        self.notices: list[str] = []
        self.is_over = asyncio.Event()
        self._awaited = {"execute_reply", "idle"}

    def add(self, message: Message) -> None:
        content = message.content
        self.collector.add(message.type, message.parent_id, content, len(message.parts[3]))
        if message.type == "execute_result" and "text/plain" in (data := as_dict(content.get("data"))):
            self.text = _truncate(data["text/plain"], MAX_TEXT)
        elif message.type == "error" or (content.get("status") == "error" and not self.error):
            lines = (as_text(line) or "" for line in as_list(content.get("traceback")))
            name = _truncate(content.get("ename"), 200)
            value = _truncate(content.get("evalue"), 20_000)
            self.error = CodeError(name, value, _truncate("\n".join(lines), 100_000))
        elif content.get("status") == "aborted":
            self.fail("Aborted", "The code did not run, because a notebook cell before it failed.")
        if message.type == "execute_reply":
            payloads = map(as_dict, as_list(content.get("payload")))
            self.is_exiting = any(each.get("source") == "ask_exit" and not each.get("keepkernel") for each in payloads)
        self._mark_arrived("idle" if message.is_idle else message.type)

    def end_outputs(self) -> None:
        """Record that no more outputs will come, for a kernel whose idle status cannot be trusted."""
        self._mark_arrived("idle")

    def _mark_arrived(self, what: str) -> None:
        self._awaited.discard(what)
        if not self._awaited:
            self.is_over.set()

    def fail(self, name: str, why: str) -> None:
        """End the run with an error that the gateway reports, and not the kernel."""
        self.error = CodeError(name, why, "")
        self.is_over.set()


def _truncate(value: object, limit: int) -> str:
    kept = HeadTailBuffer(limit)
    kept.add((as_text(value) or "").encode())
    return _COLOUR.sub("", kept.text())


def execute_request(code: str, silent: bool = False) -> Message:
    """Make a request that stays out of the kernel's history, cannot ask for input, and aborts no other request."""
    content = {"code": code, "silent": silent, "store_history": False, "user_expressions": {}}
    return Message.make("execute_request", content | {"allow_stdin": False, "stop_on_error": False}, {}, [b"run-code"])
