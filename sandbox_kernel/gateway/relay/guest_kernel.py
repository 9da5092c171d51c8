"""The relay's side that faces one kernel process in a box."""

import asyncio
import contextlib
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...aio import wait_at_most
from ...outputs import budget
from ...planning import Plan
from ...text import format_size
from ...wire import records
from ..box.connection import AgentConnection, Command, PrestartMode, Process
from ..box.exits import ExitReason
from . import zmtp
from .backlog import Backlog, Overflow
from .messages import MAX_VALUES, BadMessage, Message, Signer, Skipped, TooLarge, TruncatedMessage, salvage

log = logging.getLogger(__name__)

_CHANNELS = ("shell", "control", "stdin", "iopub", "hb")
_THREAD_BYTES = 256 * 1024
"""A message of at least this size is parsed in a thread."""
_MAX_ROUTES = 4096
REPLY_GRACE_SECONDS = 1.0
"""How long a cell's reply may trail its final status. A kernel gives no reply to a request that it cannot read."""


@dataclass
class _PendingReply:
    """Puts one cell's reply after its outputs and before its final status, though they come on two sockets."""

    may_be_delivered: asyncio.Event = field(default_factory=asyncio.Event)
    was_delivered: asyncio.Event = field(default_factory=asyncio.Event)


class GuestKernel:
    """A connection to one kernel in the guest, signed with a key that only this kernel shares.

    Set `on_message` and `on_notice`, then call `start` and `connect`.
    """

    on_message: Callable[[str, Message], Awaitable[None]]
    """Called with the channel's name and each message, once `ready` is set."""
    on_notice: Callable[[str], None]
    """Called with a notice when an output is cut or dropped."""
    on_outputs_ended: Callable[[], Awaitable[None]] | None = None
    """Called after the last message that the kernel published before it ended."""

    def __init__(self, connection: AgentConnection, transport: str, slot: int) -> None:
        """Kernels that share a box and use TCP each need a `slot` of their own."""
        first_port = records.PROXY_PORT + 1 + slot * len(_CHANNELS)
        self._ports = {name: port for port, name in enumerate(_CHANNELS, first_port)}
        self.connection = connection
        self.ready = asyncio.Event()
        self.gone = asyncio.Event()
        self.killed = False
        """Whether the kernel was killed or shut down on request, so that its exit needs no explanation."""
        self.exit_reason: ExitReason | None = None
        """Why the process ended. The code that started it sets this, before `gone`."""
        self.process: Process | None = None
        """Set by `start`, even if that is then cancelled. The code that started it closes it."""
        self._transport = transport
        self._prefix = f"{records.RUN_FOLDER}/kernel-{secrets.token_hex(4)}"
        self._key = secrets.token_hex(32)
        self._signer = Signer(self._key)
        self._sockets: dict[str, zmtp.ZmtpSocket] = {}
        self._backlog = Backlog()
        self._readers: list[asyncio.Task[None]] = []
        self._has_received = {"shell": asyncio.Event(), "iopub": asyncio.Event()}
        self._routes: dict[str, list[bytes]] = {}
        """The routes of recent requests, by id. Some kernels, such as Deno's, leave the route out of a reply."""
        self._pending_replies: dict[str, _PendingReply] = {}
        """The replies that the kernel still owes, by the cell's id."""

    @property
    def is_behind(self) -> bool:
        """Whether the kernel's outputs come much faster than they are passed on."""
        return self._backlog.is_long

    async def start(
        self,
        plan: Plan,
        arguments: Sequence[str],
        session_name: str | None,
        env: Mapping[str, str],
        prestart: PrestartMode,
    ) -> Process:
        """Start the kernel's process with a new connection file. `arguments` and `env` are added to the plan's."""
        file = f"{self._prefix}.json"
        info = {
            "transport": self._transport,
            "ip": self._prefix if self._transport == "ipc" else "127.0.0.1",
            "key": self._key,
            "signature_scheme": "hmac-sha256",
            **{f"{name}_port": port for name, port in self._ports.items()},
        }
        # The caller's arguments take the place of ours, since IPython refuses an option that is given twice.
        given = {word.partition("=")[0] for word in arguments if word.startswith("--")}
        defaults = (word for word in plan.kernel.argv if "=" not in word or word.partition("=")[0] not in given)
        argv = [*(word.replace("{connection_file}", file) for word in defaults), *arguments]
        env = {**plan.env, **plan.kernel.env, **env}
        if session_name:
            env["JPY_SESSION_NAME"] = session_name
        files = {file: json.dumps(info)}
        command = Command(
            argv, plan.workspace.cwd, env, plan.path, files, kill_group=True, keeps_orphans=True, prestart=prestart
        )
        self.process = await self.connection.run(command)
        await self.process.feed(b"")
        return self.process

    async def connect(self) -> None:
        """Connect to the kernel. Return once it has answered, and its iopub messages are known to arrive."""
        # The kernel binds iopub last, so only that one is waited for.
        await self._connect_channel("iopub")
        others = map(self._connect_channel, ("shell", "control", "stdin"))
        for error in await asyncio.gather(*others, return_exceptions=True):
            if error:
                raise error
        while not self._has_received["iopub"].is_set() or not self._has_received["shell"].is_set():
            self._has_received["shell"].clear()
            await self.send("shell", Message.make("kernel_info_request", {}, {}))
            await self._has_received["shell"].wait()
            await wait_at_most(0.1, self._has_received["iopub"].wait())
        if self.process:
            await self.process.mark_kernel_ready()
        log.debug("The kernel at %s is ready", self._prefix)
        self.ready.set()

    async def send(self, name: str, message: Message) -> None:
        """Send a message on a channel. If the kernel is dying the message is lost, as it would be without the relay."""
        self.killed |= message.type == "shutdown_request"
        self._routes[message.id] = message.route
        if len(self._routes) > _MAX_ROUTES:
            del self._routes[next(iter(self._routes))]
        if message.type == "execute_request" and message.route:
            self._pending_replies[message.id] = _PendingReply()
        with contextlib.suppress(OSError):
            await self._sockets[name].send(message.frames(self._signer))

    async def signal(self, number: int) -> None:
        if self.process:
            await self.process.signal(number)

    def call_when_caught_up(self, callback: Callable[[], object]) -> None:
        """Call a function once `on_message` has dealt with every iopub message that has arrived."""
        self._backlog.call_when_caught_up(callback)

    async def drain(self) -> None:
        """Wait briefly for the last messages of a kernel that has exited, such as its reply to a shutdown."""
        await asyncio.wait(self._readers, timeout=0.5)

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for socket in self._sockets.values():
            socket.channel.close()
        self.gone.set()

    async def _connect_channel(self, name: str) -> None:
        port = self._ports[name]
        channel = await self.connection.connect(f"{self._prefix}-{port}" if self._transport == "ipc" else port)
        self._sockets[name] = zmtp.ZmtpSocket(channel)
        await self._sockets[name].greet(b"SUB" if name == "iopub" else b"DEALER")
        self._readers.append(self.connection.tasks.spawn(self._read(name)))
        if name == "iopub":
            self._readers.append(self.connection.tasks.spawn(self._backlog.fill(self._sockets[name].receive)))

    async def _read(self, name: str) -> None:
        while True:
            try:
                message = await self._receive(name)
            except EOFError:
                if name == "iopub" and self.on_outputs_ended:
                    await self.on_outputs_ended()
                return
            except (BadMessage, RecursionError):
                message = None
            if message and name != "iopub":
                message.route = message.route or self._routes.get(str(message.parent_id), [])
            if message is None:
                pass
            elif not self.ready.is_set():
                if name in self._has_received:
                    self._has_received[name].set()
            # A reply with no route answers the gateway's own request. The relay sends its own iopub_welcome.
            elif message.type != "iopub_welcome" and (message.route or name == "iopub"):
                await self._deliver(name, message)
            await asyncio.sleep(0)

    async def _deliver(self, name: str, message: Message) -> None:
        """Pass a message to `on_message`, and keep the order of a cell's outputs, its reply and its final status.

        The reply lets the next cell begin, so the outputs go first. Filtering the reply may cause a notice, which
        belongs before the final status.
        """
        cell_id = str(message.parent_id)
        reply = self._pending_replies.get(cell_id)
        if reply and name == "shell" and message.type == "execute_reply":
            self._backlog.call_when_caught_up(reply.may_be_delivered.set)
            await reply.may_be_delivered.wait()
            await self.on_message(name, message)
            reply.was_delivered.set()
            self._pending_replies.pop(cell_id, None)
            return
        if reply and name == "iopub" and message.is_idle:
            reply.may_be_delivered.set()
            await wait_at_most(REPLY_GRACE_SECONDS, reply.was_delivered.wait())
            self._pending_replies.pop(cell_id, None)
        await self.on_message(name, message)

    async def _receive(self, name: str) -> Message | None:
        """Return the next message, a truncated form of one that is too large, or None if it was dropped."""
        try:
            frames = await (self._backlog if name == "iopub" else self._sockets[name]).receive()
            if sum(map(len, frames)) < _THREAD_BYTES:
                return Message.parse(frames, self._signer)
            return await asyncio.to_thread(Message.parse, frames, self._signer)
        except Overflow:
            self.on_notice(budget.NOTICE)
            return None
        except Skipped as skipped:
            message = await asyncio.to_thread(salvage, skipped.frames, skipped.truncated)
        except TooLarge:
            message = await asyncio.to_thread(salvage, frames, TruncatedMessage())
        # A cell's reply repeats its error and may come after its end, when a notice would go under the next cell.
        if not (message and message.type == "execute_reply" and message.content["status"] == "error"):
            limits = f"{format_size(zmtp.MAX_MESSAGE_BYTES)} or {MAX_VALUES:,} JSON values"
            action = "cut" if message else "dropped"
            self.on_notice(f"An output of more than {limits} was {action}. Write it to a file instead.")
        return message
