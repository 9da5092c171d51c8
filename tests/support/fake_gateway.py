"""A real gateway in the test's own process, on the fake engine and the virtual clock.

Calls go through the real client and server, and cells through the real relay. Stores, plans and layers are real too.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
from dataclasses import dataclass, field
from unittest import mock

import pytest
import zmq

from sandbox_kernel import SandboxError
from sandbox_kernel.aio import TaskSet
from sandbox_kernel.api.kernels import ConnectionInfo
from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.client import SandboxedKernel, Session, read_config
from sandbox_kernel.client.caller import base_caller
from sandbox_kernel.client.connection import Connection
from sandbox_kernel.client.gateways import own_socket
from sandbox_kernel.engines import EngineRegistry
from sandbox_kernel.gateway import logs
from sandbox_kernel.gateway.gateway import Gateway
from sandbox_kernel.gateway.relay.messages import Message, Signer
from sandbox_kernel.gateway.server import serve_connection
from sandbox_kernel.planning import Plan
from sandbox_kernel.policy.access import Principal, Role
from sandbox_kernel.store.database import DatabaseFile
from sandbox_kernel.store.store import Store
from sandbox_kernel.wire.aio import SocketDuplex

from .clock import VirtualClockLoop
from .fake_engine import EMPTY_BUNDLE, FakeEngine
from .world import World

_numbers = itertools.count(1)


@contextlib.contextmanager
def fake_gateway(pool=None, **profile):
    """Yield a FakeGateway in a new World. At the end, stop it and assert that it has left nothing behind."""
    with contextlib.ExitStack() as stack:
        world = stack.enter_context(World(pool=pool, **profile))
        loop = stack.enter_context(contextlib.closing(VirtualClockLoop()))
        stack.enter_context(_noting_checked_mounts())
        stack.enter_context(_in_process_sockets())
        stack.enter_context(_without_waiting_for_the_disk())
        stack.enter_context(mock.patch("gc.collect"))  # it would go through all of pytest's objects
        rig = FakeGateway(world, loop)
        stack.enter_context(_logging_to(rig.log))
        stack.callback(lambda: loop.run(_cancel_other_tasks()))
        loop.run(rig.start())
        try:
            yield rig
        finally:
            loop.run(rig.stop())
        rig.assert_no_faults()
        rig.assert_nothing_left()


async def failure(work):
    """Return the SandboxError that `work` must raise."""
    with pytest.raises(SandboxError) as caught:
        await work
    return caught.value


class FakeGateway:
    def __init__(self, world, loop):
        self.world = world
        self.loop = loop
        self.engine = FakeEngine()
        self.log = []
        """The gateway's records, as its log file would have them."""
        self.gateway = None
        self._connections = TaskSet()
        self._notebooks = []
        self._left_tasks = []
        self._listener = None
        self._session = Session()

    async def start(self):
        runtime_paths = RuntimePaths.locate()
        runtime_paths.prepare()
        (folder := runtime_paths.runtime / "g-fake").mkdir(exist_ok=True)
        engines = EngineRegistry([self.engine])
        self.gateway = Gateway(
            "fake", runtime_paths, folder, Store(runtime_paths), engines, serve_connection, EMPTY_BUNDLE
        )
        self.gateway.swept.set_result(None)
        self._in_use = contextlib.ExitStack()
        self._in_use.enter_context(self.gateway.in_use())

    async def stop(self):
        async with asyncio.timeout(1000):
            await self.gateway.destroy_all()
        self._in_use.close()
        for notebook in self._notebooks:
            await notebook.close()
        self._notebooks = []
        self._session.close()
        if self._listener:
            self._listener.close()
            self._listener = None
        await asyncio.sleep(5)  # for the rounds that end by themselves once there is no sandbox
        self._left_tasks = [task.get_coro() for task in asyncio.all_tasks() - {asyncio.current_task()}]

    async def restart(self):
        """Stop the gateway, and start another that knows only what the first has stored."""
        await self.stop()
        assert self._left_tasks == []
        await self.start()

    async def listen(self):
        """Listen where clients look for their gateway, so that they find this one and start none."""

        def accept(reader, writer):
            self._connections.spawn(self._serve_streams(reader, writer))

        self._listener = self._listener or await asyncio.start_unix_server(accept, own_socket(RuntimePaths.locate()))

    def assert_no_faults(self):
        assert self.engine.violations == []
        assert [line for line in self.log if line.split()[2] not in ("DEBUG", "INFO")] == []

    def assert_nothing_left(self):
        assert self.engine.running == []
        assert list(self.world.state.glob("layers/*")) == []
        assert list(self.gateway.folder.iterdir()) == []
        assert self.gateway.store.sandboxes_here() == {}
        assert self._left_tasks == []
        assert [each for each in zmq.Context.instance()._sockets if not each.closed] == []

    async def call(self, operation, sandbox=None, on_event=None, **fields):
        """Make one call on a connection of its own. Cancelling this hangs up, as it does for any client."""
        declared = OPERATIONS[operation]
        if sandbox:
            fields["sandbox"] = sandbox
        if "caller" in declared.request.__struct_fields__:
            fields["caller"] = base_caller()
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._connections.spawn(self._serve(theirs))
        with Connection(None, ours) as connection:
            return await connection.call(declared, declared.request(**fields), on_event)

    async def ask(self, operation, sandbox=None, on_event=None, **fields):
        """Make a call as the faces do. Unlike `call`, this takes paths, and brings the caller's variables."""
        await self.listen()
        fields |= {"sandbox": sandbox} if sandbox else {}
        return await self._session.invoke(OPERATIONS[operation], fields, on_event)

    async def kernel(self, folder=None):
        """Start a kernel in a sandbox of its own, for a notebook in that folder or in the world's workspace."""
        await self.listen()
        self._notebooks.append(notebook := ProvisionedNotebook(self, folder or self.world.workspace))
        notebook.subscribe()
        return await notebook.start()

    async def create(self, name="one", **fields):
        """Create a sandbox in the world's workspace, with an hour to live unless told otherwise."""
        return await self.call(
            "create", name=name, **{"workspace": str(self.world.workspace), "lifetime": "1h"} | fields
        )

    async def run(self, sandbox, line):
        """Run a line of the fake's language as a command, and return the words that it prints."""
        result = await self.call("exec", sandbox, command=line.split(), timeout=None)
        assert result.exit_code == 0
        return result.stdout.split()

    def box_of(self, sandbox):
        """Return the fake box that a sandbox has, or had last."""
        return self.gateway.find(sandbox).box.connection.box

    def notebook(self, sandbox, is_subscribed=True):
        self._notebooks.append(Notebook(self, sandbox))
        if is_subscribed:
            self._notebooks[-1].subscribe()
        return self._notebooks[-1]

    async def _serve(self, connected):
        await self._serve_streams(*await asyncio.open_connection(sock=connected))

    async def _serve_streams(self, reader, writer):
        with contextlib.closing(SocketDuplex(reader, writer)) as duplex:
            await serve_connection(self.gateway, duplex, Principal(Role.USER, self.gateway.owner))


@dataclass
class Cell:
    """What a notebook has received for one cell. It is over when it has both a status and `is_idle`."""

    status: str | None = None
    is_idle: bool = False
    text: str = ""
    error: str = ""
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Notebook:
    """Plays the provisioner and a frontend for one sandbox."""

    def __init__(self, rig, sandbox):
        self.kernel_call = None
        """The task of the latest `run-kernel` call, which lasts as long as the kernel."""
        self._rig = rig
        self._sandbox = sandbox
        ports = dict(
            zip(("shell_port", "iopub_port", "stdin_port", "control_port", "hb_port"), range(1, 6), strict=True)
        )
        self._info = ConnectionInfo(ip=f"notebook-{next(_numbers)}", key="key", **ports)
        self._signer = Signer("key")
        self._cells = {}
        self._shell = self._connect(zmq.DEALER, self._info.shell_port)
        self._iopub = self._connect(zmq.SUB, self._info.iopub_port)

    def subscribe(self):
        self._iopub.subscribe(b"")
        self._receive(self._iopub)

    async def start(self, is_restart=False):
        """Start a kernel, and return once it is ready."""
        ready = asyncio.Future()

        def on_event(event):
            if event.ready:
                ready.set_result(None)

        call = self.kernel_call = asyncio.create_task(
            self._rig.call("run-kernel", self._sandbox, on_event, sockets=self._info, is_restart=is_restart)
        )
        call.add_done_callback(lambda _: call.cancelled() or call.exception())
        try:
            await asyncio.wait([ready, call], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            call.cancel()
            raise
        if not ready.done():
            call.result()
        return self

    async def restart(self):
        """Do what the provisioner does for Jupyter's restart."""
        if self.kernel_call:
            await self._rig.call("signal-kernel", self._sandbox, signal=9)
            await asyncio.wait([self.kernel_call])
        await self._rig.call("reconfigure", self._sandbox)
        await self.start(is_restart=True)

    def watch(self):
        """Return a second subscriber, like the one with which a server follows a kernel's activity."""
        watcher = zmq.Context.instance().socket(zmq.SUB)
        watcher.connect(f"inproc://{self._info.ip}:{self._info.iopub_port}")
        watcher.subscribe(b"")
        return watcher

    def send(self, code):
        """Send a cell without waiting for it."""
        request = Message.make("execute_request", {"code": code, "silent": False}, {})
        cell = self._cells[request.header["msg_id"]] = Cell()
        self._shell.send_multipart(request.frames(self._signer), zmq.NOBLOCK)
        self._receive(self._shell)
        return cell

    async def run(self, code):
        cell = self.send(code)
        async with asyncio.timeout(1000):
            await cell.is_over.wait()
        return cell

    async def close(self):
        if self.kernel_call:
            await asyncio.wait([self.kernel_call], timeout=10)
        for each in (self._shell, self._iopub):
            self._rig.loop.remove_reader(each.fileno())
            each.close(linger=0)

    def _connect(self, kind, port):
        connected = zmq.Context.instance().socket(kind)
        connected.connect(f"inproc://{self._info.ip}:{port}")
        self._rig.loop.add_reader(connected.fileno(), self._receive, connected)
        return connected

    def _receive(self, source):
        while source.get(zmq.EVENTS) & zmq.POLLIN:
            message = Message.parse(source.recv_multipart(), self._signer)
            if cell := self._cells.get(message.parent.get("msg_id")):
                cell.is_idle |= message.is_idle
                cell.text += message.content.get("text", "")
                if message.type == "execute_reply":
                    cell.status = message.content["status"]
                    cell.error = f"{message.content.get('ename', '')} {message.content.get('evalue', '')}".strip()
                if cell.status and cell.is_idle:
                    cell.is_over.set()


class ProvisionedNotebook(Notebook):
    """A notebook whose sandbox is made, restarted and ended by the client that the provisioner uses."""

    def __init__(self, rig, folder):
        self.id = f"kernel-{next(_numbers)}"
        super().__init__(rig, self.id)
        self._folder = str(folder)
        self._client = SandboxedKernel(read_config({}, "kernel.json"), self.id, lambda _: None, lambda _: None)

    @property
    def box(self):
        return self._rig.box_of(self.id)

    async def status(self):
        return await self._rig.call("status", self.id)

    async def said(self):
        """Run a cell that prints nothing, and return the notices under it."""
        cell = await self.run("sleep 0")
        assert cell.status == "ok"
        return cell.text

    async def process(self):
        """Return the fake kernel that runs this notebook's cells."""
        await self.said()
        (kernel,) = [kernel for kernel in self.box.kernels if kernel.cells]
        return kernel

    async def start(self):
        await self._client.start(self._info, self._folder, os.environ)
        return self

    async def restart(self):
        await self._client.signal(9)
        assert await self._client.wait(10) is not None
        await self.start()

    async def shut_down(self):
        await self._client.close()

    async def close(self):
        self._client.disconnect()
        await super().close()


def _noting_checked_mounts():
    verify = Plan.verify

    def noting(plan, box, inodes):
        verify(plan, box, inodes)
        box.are_mounts_checked = True

    return mock.patch.object(Plan, "verify", noting)


@contextlib.contextmanager
def _in_process_sockets():
    """Have the relay listen on ZeroMQ's inproc transport, which needs no thread that the clock could overtake.

    Each rig has a context of its own, since only ending that frees a socket whose address was never bound.
    """
    bind = zmq.Socket.bind
    context = zmq.Context()
    with (
        mock.patch.object(zmq.Context, "instance", lambda: context),
        mock.patch.object(zmq.Socket, "bind", lambda self, address: bind(self, address.replace("tcp:", "inproc:"))),
    ):
        try:
            yield
        finally:
            context.destroy(linger=0)


def _without_waiting_for_the_disk():
    """Let SQLite commit without flushing, which would take most of the time and matters only after a power cut."""
    connect = DatabaseFile.open

    def unflushed(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    return mock.patch.object(DatabaseFile, "open", unflushed)


@contextlib.contextmanager
def _logging_to(lines):
    """Collect the product's and asyncio's records. pytest shows them too when a test fails."""
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(logs.SandboxFormatter().format(record))
    product = logging.getLogger("sandbox_kernel")
    level = product.level
    product.setLevel(logging.DEBUG)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        product.setLevel(level)


async def _cancel_other_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
