"""The end of a cell, held back while its box is replaced."""

import asyncio

from .messages import Message


class Ending:
    """The cell's client sees it as running meanwhile. So it sends no other, and hears of a failure in this one."""

    def __init__(self, cell: Message, is_held: bool) -> None:
        self.cell = cell
        self.reached = asyncio.Event()
        self.messages: dict[str, Message] = {}
        """Its reply and its last status, by their channels."""
        self._is_held = is_held

    def takes(self, channel: str, message: Message) -> bool:
        is_last = message.is_idle if channel == "iopub" else (channel, message.type) == ("shell", "execute_reply")
        if not (self._is_held and is_last and message.parent.get("msg_id") == self.cell.header["msg_id"]):
            return False
        self.messages[channel] = message
        if len(self.messages) == 2:
            self.reached.set()
        return True
