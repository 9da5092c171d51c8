"""What stands between a kernel's message and Jupyter: the budget, the output filter, and a new signature."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...outputs import Budget, Context, OutputFilter, Renderer, TooMuch, budget
from ...policy.browser import content_sources
from ...policy.network import NetworkPolicy
from .messages import Message, Signer
from .remains import Remains

_LARGE = 256 * 1024


class Screen:
    def __init__(self, notify: Callable[[str], None], notify_of_cut: Callable[[str], None]) -> None:
        self._notify, self._notify_of_cut = notify, notify_of_cut
        self._budget = Budget(time.monotonic)
        self._filter = OutputFilter()
        self._renderer = Renderer()
        self._made: set[bytes] = set()
        # Its own, so that slow outputs cannot take the threads that other sandboxes need. One for each channel.
        self._threads = ThreadPoolExecutor(4)
        self._level = "strict"
        self._sources: list[str] = []
        self._is_locked = False

    def configure(self, level: str) -> None:
        """For a kernel that is about to start."""
        self._level = level
        self._filter.forget_comms()
        self._renderer.close()
        self._renderer, self._made = Renderer(), set()

    def follow(self, network: NetworkPolicy) -> None:
        reach = content_sources(network), network.locked
        if reach != (self._sources, self._is_locked):
            self._made = set()  # or the guest could show a frame again, with the reach that it had
        self._sources, self._is_locked = reach

    def close(self) -> None:
        self._renderer.close()
        self._threads.shutdown(wait=False)

    def note_request(self, message: Message) -> None:
        self._budget.renew(None if message.type == "comm_msg" else message.header["msg_id"])
        self._filter.note_request(message.type, message.content)

    async def frames(self, channel: str, message: Message, signer: Signer) -> list[bytes] | None:
        """What to send in the message's place, or None. Slow work stays off the loop that all sandboxes share."""
        size = sum(map(len, (*message.route, *message.parts, *message.buffers)))
        if not self._budget.admits("status" if channel != "iopub" else message.type, size):
            self._notify_of_cut(budget.NOTICE)
            if not self._is_owed(channel, message):
                return None
        notices: list[str] = []
        context = Context(self._level, self._sources, notices.append, self._renderer, self._made, self._is_locked)
        if size < _LARGE and (self._level == "trusted" or self._filter.is_quick(message.type, message.content)):
            frames = self._rewrite(channel, message, signer, context)
        else:
            frames = await asyncio.wrap_future(self._threads.submit(self._rewrite, channel, message, signer, context))
        # A frame's escaping, and the libraries put into it, can make a message much larger.
        if frames and (growth := sum(map(len, frames)) - size) > _LARGE and not self._budget.admits("", growth):
            frames, notices = _bare_reply(message, signer), [budget.NOTICE]
        for notice in dict.fromkeys(notices):
            (self._notify_of_cut if notice == budget.NOTICE else self._notify)(notice)
        return frames

    def _is_owed(self, channel: str, message: Message) -> bool:
        request = message.parent.get("msg_id")
        if channel != "iopub":
            return self._budget.owes(request, channel)
        return (message.is_idle or message.type == "error") and self._budget.owes(request, message.type)

    def _rewrite(self, channel: str, message: Message, signer: Signer, context: Context) -> list[bytes] | None:
        if context.level == "trusted":
            return message.frames(signer)
        try:
            content = self._filter.apply(channel, message.type, message.content, context)
            return None if content is None else message.rewritten(content).frames(signer)
        except RecursionError:
            context.notify("An output was held back because it is nested too deeply.")
        except TooMuch:
            context.notify(budget.NOTICE)
        return _bare_reply(message, signer)


def _bare_reply(message: Message, signer: Signer) -> list[bytes] | None:
    """A client waits for ever for a reply that is dropped."""
    if not message.type.endswith("_reply"):
        return None
    remains = Remains()
    remains.add(message.parts[3])
    try:
        return message.rewritten(remains.content(message.type)).frames(signer)
    except RecursionError:  # in its headers, which no kernel's own reply has
        return None
