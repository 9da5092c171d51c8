"""The relay's side that faces one kernel process in a box."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Awaitable, Callable, Sequence

from ...outputs import budget
from ...planning import Plan
from ...text import format_size
from ...wire import records
from ..box.connection import AgentConnection, Command, PrestartMode, Process
from ..box.exits import ExitReason
from . import zmtp
from .backlog import Backlog, Overflow
from .messages import MAX_VALUES, BadMessage, Message, Signer, Skipped, TooLarge, TruncatedMessage, salvage

_CHANNELS = ("shell", "control", "stdin", "iopub", "hb")
_LARGE = 256 * 1024
_MAX_ROUTES = 4096


class GuestKernel:
    on_message: Callable[[str, Message], Awaitable[None]]
    on_notice: Callable[[str], None]
    on_outputs_ended: Callable[[], Awaitable[None]] | None = None
    """Called after the last message that the kernel published before it ended."""

    def __init__(self, link: AgentConnection, transport: str, slot: int = 0) -> None:
        """Kernels that share a box and use TCP each need a `slot` of their own."""
        self._ports = {name: records.PROXY_PORT + n for n, name in enumerate(_CHANNELS, 1 + slot * len(_CHANNELS))}
        self.link = link
        self.ready = asyncio.Event()
        self.gone = asyncio.Event()
        self.killed = False
        """Whether it was killed or shut down on request, so that its death needs no explaining."""
        self.ending: ExitReason | None = None
        """Why its process ended. Whoever started it sets this, before `gone`."""
        self._transport = transport
        self._prefix = f"{records.RUN_FOLDER}/kernel-{secrets.token_hex(4)}"
        self._key = secrets.token_hex(32)
        self._signer = Signer(self._key)
        self._sockets: dict[str, zmtp.ZmtpSocket] = {}
        self._backlog = Backlog()
        self._readers: list[asyncio.Task[None]] = []
        self._heard = {"shell": asyncio.Event(), "iopub": asyncio.Event()}
        self._process: Process | None = None
        self._routes: dict[str, list[bytes]] = {}
        """Of the latest requests, by their ids. Some kernels, such as Deno's, leave the route out of a reply."""

    @property
    def is_behind(self) -> bool:
        """Whether its outputs come much faster than they are passed on."""
        return self._backlog.is_long

    async def start(
        self, plan: Plan, arguments: Sequence[str] = (), session_name: str | None = None, spare: PrestartMode = None
    ) -> Process:
        file = f"{self._prefix}.json"
        connection = {
            "transport": self._transport,
            "ip": self._prefix if self._transport == "ipc" else "127.0.0.1",
            "key": self._key,
            "signature_scheme": "hmac-sha256",
            **{f"{name}_port": port for name, port in self._ports.items()},
        }
        # The caller's arguments take the place of ours, since IPython refuses an option that is given twice.
        given = {word.partition("=")[0] for word in arguments if word.startswith("--")}
        ours = (word for word in plan.kernel.argv if "=" not in word or word.partition("=")[0] not in given)
        argv = [*(word.replace("{connection_file}", file) for word in ours), *arguments]
        env = {**plan.env, **plan.kernel.env}
        if session_name:
            env["JPY_SESSION_NAME"] = session_name
        files = {file: json.dumps(connection)}
        command = Command(
            argv, plan.workspace.cwd, env, plan.path, files, kill_group=True, spares_orphans=True, spare=spare
        )
        self._process = await self.link.run(command)
        await self._process.feed(b"")
        return self._process

    async def connect(self) -> None:
        """Returns once the kernel has answered, and is known to publish to us."""
        # The kernel binds iopub last, so only that one is waited for.
        await self._join("iopub")
        for joined in await asyncio.gather(*map(self._join, ("shell", "control", "stdin")), return_exceptions=True):
            if joined:
                raise joined
        while not self._heard["iopub"].is_set() or not self._heard["shell"].is_set():
            self._heard["shell"].clear()
            await self.send("shell", Message.make("kernel_info_request", {}, {}))
            await self._heard["shell"].wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._heard["iopub"].wait(), 0.1)
        if self._process:
            await self._process.note_sockets()
        self.ready.set()

    async def send(self, name: str, message: Message) -> None:
        """What a dying kernel does not take is lost, as it would be without the relay."""
        self.killed |= message.type == "shutdown_request"
        self._routes[message.header["msg_id"]] = message.route
        if len(self._routes) > _MAX_ROUTES:
            del self._routes[next(iter(self._routes))]
        with contextlib.suppress(OSError):
            await self._sockets[name].send(message.frames(self._signer))

    async def signal(self, number: int) -> None:
        if self._process:
            await self._process.signal(number)

    async def drain(self) -> None:
        """After its exit: let through what it sent last, such as its reply to a shutdown."""
        await asyncio.wait(self._readers, timeout=0.5)

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for socket in self._sockets.values():
            socket.channel.close()
        self.gone.set()

    async def _join(self, name: str) -> None:
        port = self._ports[name]
        channel = await self.link.connect(f"{self._prefix}-{port}" if self._transport == "ipc" else port)
        self._sockets[name] = zmtp.ZmtpSocket(channel)
        await self._sockets[name].greet(b"SUB" if name == "iopub" else b"DEALER")
        self._readers.append(self.link.tasks.spawn(self._read(name)))
        if name == "iopub":
            self._readers.append(self.link.tasks.spawn(self._backlog.fill(self._sockets[name].receive)))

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
                message.route = message.route or self._routes.get(str(message.parent.get("msg_id")), [])
            if message is None:
                pass
            elif not self.ready.is_set():
                if name in self._heard:
                    self._heard[name].set()
            # A reply with no route is to our own request, and the welcome is the relay's to give.
            elif message.type != "iopub_welcome" and (message.route or name == "iopub"):
                # Clients wait only a few seconds for the outputs that trail a cell's reply.
                if name == "shell" and message.type == "execute_reply":
                    await self._backlog.catch_up()
                await self.on_message(name, message)
            await asyncio.sleep(0)

    async def _receive(self, name: str) -> Message | None:
        try:
            frames = await (self._backlog if name == "iopub" else self._sockets[name]).receive()
            if sum(map(len, frames)) < _LARGE:
                return Message.parse(frames, self._signer)
            return await asyncio.to_thread(Message.parse, frames, self._signer)
        except Overflow:
            self.on_notice(budget.NOTICE)
            return None
        except Skipped as skipped:
            message = await asyncio.to_thread(salvage, skipped.frames, skipped.remains)
        except TooLarge:
            message = await asyncio.to_thread(salvage, frames, TruncatedMessage())
        # A cell's reply repeats its error and may come after its end, when a notice would go under the next cell.
        if not (message and message.type == "execute_reply" and message.content["status"] == "error"):
            limits = f"{format_size(zmtp.MAX_MESSAGE_BYTES)} or {MAX_VALUES:,} JSON values"
            fate = "cut" if message else "dropped"
            self.on_notice(f"An output of more than {limits} was {fate}. Write it to a file instead.")
        return message
