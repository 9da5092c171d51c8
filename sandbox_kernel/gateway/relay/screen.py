"""What stands between a kernel's message and Jupyter: the budget, the output filter, and a new signature."""

import asyncio
import time
from collections.abc import Callable

from ...outputs import Budget, Context, OutputFilter, budget
from ...policy.browser import content_sources
from ...policy.network import NetworkPolicy
from .messages import Message, Signer

_LARGE = 256 * 1024


class Screen:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._budget = Budget(time.monotonic)
        self._filter = OutputFilter()
        self._level = "strict"
        self._sources: list[str] = []

    def configure(self, level: str, network: NetworkPolicy) -> None:
        """For a kernel that is about to start."""
        self._level, self._sources = level, content_sources(network)
        self._filter.forget_comms()

    def note_request(self, message: Message) -> None:
        self._budget.renew()
        self._filter.note_request(message.type, message.content)

    async def frames(self, channel: str, message: Message, signer: Signer) -> list[bytes] | None:
        """What to send in the message's place, or None. Slow work stays off the loop that all sandboxes share."""
        size = sum(map(len, (*message.route, *message.parts, *message.buffers)))
        if not self._budget.admits("status" if channel != "iopub" else message.type, size):
            self._notify(budget.NOTICE)
            return None
        notices: list[str] = []
        context = Context(self._level, self._sources, notices.append)
        if size < _LARGE and (self._level == "trusted" or self._filter.is_quick(message.type, message.content)):
            frames = self._rewrite(channel, message, signer, context)
        else:
            frames = await asyncio.to_thread(self._rewrite, channel, message, signer, context)
        # A frame's escaping, and the libraries put into it, can make a message much larger.
        if frames and (growth := sum(map(len, frames)) - size) > _LARGE and not self._budget.admits("", growth):
            frames, notices = None, [budget.NOTICE]
        for notice in dict.fromkeys(notices):
            self._notify(notice)
        return frames

    def _rewrite(self, channel: str, message: Message, signer: Signer, context: Context) -> list[bytes] | None:
        if context.level == "trusted":
            return message.frames(signer)
        try:
            content = self._filter.apply(channel, message.type, message.content, context)
            return None if content is None else message.rewritten(content).frames(signer)
        except RecursionError:
            context.notify("An output was held back because it is nested too deeply.")
            return None
