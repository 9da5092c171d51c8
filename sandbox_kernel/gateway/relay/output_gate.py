"""The path of a kernel's message to Jupyter: the output budget, the output filter, and a new signature."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...outputs import budget
from ...outputs.budget import OutputBudget
from ...outputs.bundles import FilterContext, OutputTooLarge
from ...outputs.messages import OutputFilter
from ...outputs.outbox import Outbox
from ...outputs.redraws import RedrawTracker
from ...outputs.renderer import Renderer
from ...policy.browser import content_sources
from ...policy.network import NetworkPolicy
from .frontend import Frontend
from .messages import Message, Signer, TruncatedMessage

log = logging.getLogger(__name__)

_THREAD_BYTES = 256 * 1024
"""A message of at least this size is parsed and filtered in a thread."""
_COST_PER_BUFFER = 64
_TICK_SECONDS = 0.5
_NOT_OUTPUTS = ("status", "execute_input", "shutdown_reply", "debug_event")
_UNSIGNED = Signer("")


class OutputGate:
    """Limits and filters one sandbox's kernel messages, and sends them to Jupyter in order."""

    _frontend: Frontend

    def __init__(
        self, notify: Callable[[str], None], notify_of_cut: Callable[[str], None], on_shown: Callable[[Message], None]
    ) -> None:
        """`on_shown` is called with each output, and each `clear_output`, that was sent to a cell and not a widget."""
        self._on_shown = on_shown
        self._notify = notify
        self._notify_of_cut = notify_of_cut
        self._budget = OutputBudget(time.monotonic)
        self._redraws = RedrawTracker()
        self._outbox: Outbox[list[bytes]] = Outbox(self._budget, lambda: notify_of_cut(budget.NOTICE))
        self._sending = asyncio.Lock()
        """Keeps outputs in order while one of them is being filtered."""
        self._has_waiting = asyncio.Event()
        self._filter = OutputFilter()
        self._renderer = Renderer()
        self._known_frames: set[bytes] = set()
        # One thread for each channel. The pool is separate, so that slow outputs cannot starve other sandboxes.
        self._threads = ThreadPoolExecutor(4)
        self._level = "strict"
        self._sources: list[str] = []
        self._is_locked = False

    def connect(self, frontend: Frontend) -> None:
        """Set the frontend that messages go to. Call it before there is a kernel."""
        self._frontend = frontend

    def configure(self, level: str) -> None:
        """Reset the filter for a kernel that is about to start. `level` is the `outputs` setting."""
        self._level = level
        self._filter.forget_comms()
        self._renderer.close()
        self._renderer = Renderer()
        self._known_frames = set()
        log.debug("The output filter's level is %s", level)

    def use_policy(self, network: NetworkPolicy) -> None:
        """Let outputs load content only from the hosts that this policy allows."""
        sources = content_sources(network)
        if sources != self._sources or network.locked != self._is_locked:
            self._known_frames = set()  # or the guest could show an earlier iframe again, with the access that it had
        self._sources = sources
        self._is_locked = network.locked

    def close(self) -> None:
        self._renderer.close()
        self._threads.shutdown(wait=False)

    def note_request(self, message: Message) -> None:
        """Renew the budget for a request that goes to the kernel."""
        self._budget.renew(None if message.type == "comm_msg" else message.id)
        self._outbox.renew()
        self._filter.note_request(message.type, message.content)

    async def forward(self, channel: str, message: Message, is_behind: bool) -> bool:
        """Filter a kernel's message and send it to Jupyter. Return False if the budget or the filter dropped it.

        An output may wait in the outbox, and then counts as sent. `is_behind` is passed to `Outbox.take`.
        """
        size = _size(message)
        if channel == "iopub" and message.type not in _NOT_OUTPUTS:
            request = message.parent_id
            effect = self._redraws.read(message.type, request, message.content)
            # It waits unparsed, since parsed JSON can be many times larger.
            frames = message.frames(_UNSIGNED)
            self._outbox.add(frames, message.type, str(request)[:200], size, effect)
            await self._send_outputs(is_behind, (frames, message))
            return True
        if not self._budget.admits("status" if channel != "iopub" else message.type, size):
            self._notify_of_cut(budget.NOTICE)
            if not self._must_deliver(channel, message):
                return False
        safe = await self._sanitize(channel, message)
        growth = _growth(message, safe) if safe else 0
        if growth and not self._budget.admits("", growth):
            self._notify_of_cut(budget.NOTICE)
            safe = _bare_reply(message, self._frontend.signer)
        if safe:
            self._frontend.send(channel, safe)
        return bool(safe)

    async def flush_before(self, channel: str, message: Message) -> None:
        """Send the outputs that wait, if this message ends a request or asks for input."""
        is_ending = message.is_idle if channel == "iopub" else message.type in ("execute_reply", "input_request")
        if is_ending and (self._outbox or self._sending.locked()):
            await self.flush(message.is_idle and self._budget.owes(message.parent_id, "last output"))

    async def flush(self, is_last: bool = True) -> None:
        """Send the outputs that wait."""
        async with self._sending:
            self._outbox.flush(is_last)
        await self._send_outputs()

    async def send_waiting_outputs(self) -> None:
        """Send the outputs that wait while the kernel publishes no others. Runs until cancelled."""
        while True:
            await self._has_waiting.wait()
            await asyncio.sleep(_TICK_SECONDS)
            self._has_waiting.clear()
            self._outbox.tick()
            await self._send_outputs()

    async def _send_outputs(self, is_behind: bool = False, parsed: tuple[list[bytes], Message] | None = None) -> None:
        """Send what the outbox releases.

        `parsed` is the newest output's frames and message, to save parsing it again.
        """
        async with self._sending:
            while entry := self._outbox.take(is_behind):
                if parsed and parsed[0] is entry.item:
                    message = parsed[1]
                elif entry.size < _THREAD_BYTES:
                    await asyncio.sleep(0)
                    message = Message.parse(entry.item, _UNSIGNED)
                else:
                    message = await asyncio.wrap_future(self._threads.submit(Message.parse, entry.item, _UNSIGNED))
                if safe := await self._sanitize("iopub", message):
                    self._outbox.charge(entry, _growth(message, safe))
                    self._frontend.send("iopub", safe)
                    if entry.group.is_in_cell:
                        self._on_shown(message)
        if self._outbox:
            self._has_waiting.set()

    async def _sanitize(self, channel: str, message: Message) -> list[bytes] | None:
        """Return the frames to send in the message's place, or None to drop it.

        Slow work runs in a thread, since all sandboxes share the event loop.
        """
        notices: list[str] = []
        signer = self._frontend.signer
        context = FilterContext(
            self._level, self._sources, notices.append, self._renderer, self._known_frames, self._is_locked
        )
        is_quick = self._level == "trusted" or self._filter.is_quick(message.type, message.content)
        if is_quick and _size(message) < _THREAD_BYTES:
            frames = self._rewrite(channel, message, signer, context)
        else:
            frames = await asyncio.wrap_future(self._threads.submit(self._rewrite, channel, message, signer, context))
        for notice in dict.fromkeys(notices):
            if notice == budget.NOTICE:
                self._notify_of_cut(notice)
            else:
                self._notify(notice)
        return frames

    def _must_deliver(self, channel: str, message: Message) -> bool:
        """Return True for a message that ends a request, which is sent once even when the budget is used up."""
        if channel != "iopub":
            return self._budget.owes(message.parent_id, channel)
        return message.is_idle and self._budget.owes(message.parent_id, message.type)

    def _rewrite(self, channel: str, message: Message, signer: Signer, context: FilterContext) -> list[bytes] | None:
        if context.level == "trusted":
            return message.frames(signer)
        try:
            content = self._filter.apply(channel, message.type, message.content, context)
            return None if content is None else message.rewritten(content).frames(signer)
        except RecursionError:
            context.notify("An output was held back because it is nested too deeply.")
        except OutputTooLarge:
            context.notify(budget.NOTICE)
        return _bare_reply(message, signer)


def _size(message: Message) -> int:
    frames = (*message.route, *message.parts, *message.buffers)
    return sum(map(len, frames)) + _COST_PER_BUFFER * (len(message.route) + len(message.buffers))


def _growth(message: Message, safe: list[bytes]) -> int:
    """Return how many bytes filtering added to a message, or 0 if they are few.

    An iframe's escaping, and the libraries that are put into it, can make a message much larger.
    """
    growth = sum(map(len, safe)) - _size(message)
    return growth if growth > budget.COST_PER_MESSAGE else 0


def _bare_reply(message: Message, signer: Signer) -> list[bytes] | None:
    """Return a short form of a reply, since a client would wait for ever for one that is dropped."""
    if not message.type.endswith("_reply"):
        return None
    truncated = TruncatedMessage()
    truncated.add(message.parts[3])
    try:
        return message.rewritten(truncated.content(message.type)).frames(signer)
    except RecursionError:  # the headers are nested too deeply, which never happens in a real kernel's reply
        return None
