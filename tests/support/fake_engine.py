"""An engine whose boxes live in the test's own event loop, and can be slow, never start or crash.

A box speaks the real protocols: the stream, the guest agent's services, and Jupyter's messages over ZMTP. It confines
nothing and starts no process. Commands and cells are lines of a small language:

    echo WORDS      print the words
    sleep SECONDS   wait
    touch NAME      create an empty file in the layer
    ls              print the names of those files
    burn SECONDS    count as using that much CPU time
    fail            end with an error
    die             end the process, as a segmentation fault would
    call OPERATION  call the gateway with the guest's rights, and print the reply; a word of JSON may give its fields

A test can also act as the guest, through a box's `path`, `call`, `fetch` and `send_raw`.
"""

import asyncio
import contextlib
import functools
import json
import os
import signal
import socket
from collections import deque
from pathlib import Path

import h11

from sandbox_kernel import SandboxError
from sandbox_kernel.aio import TaskSet
from sandbox_kernel.engines import Box, Engine, EngineUnavailable, Mount, Usage
from sandbox_kernel.gateway.relay.messages import Message, Signer
from sandbox_kernel.gateway.relay.zmtp import ZmtpSocket
from sandbox_kernel.planning.agent_bundle import READY
from sandbox_kernel.planning.etc import HOME
from sandbox_kernel.policy.folders import LAYER, with_home, within
from sandbox_kernel.wire import records
from sandbox_kernel.wire.aio import MuxConnection
from sandbox_kernel.wire.http import HttpPeer

EMPTY_BUNDLE = bytes(4)
SLOW_SECONDS = 5
FAULTS = ("slow", "refused", "never", "crash", "wrong mounts", "kernel fails", "slow kernel", "slow to stop")
"""What can go wrong with one box. "never" means that it never answers, and "crash" that it ends instead."""
_FILE_SUFFIX = ".fake"


class FakeEngine(Engine):
    name = "fake"
    is_automatic = True
    supports_hot_mount = True

    def __init__(self):
        self.faults = deque()
        """One of FAULTS, or None, for each of the next boxes."""
        self.boxes = []
        self.violations = []
        """The ways in which the gateway has broken the engine's contract."""

    @property
    def running(self):
        return [box for box in self.boxes if not box.is_stopped]

    async def start(self, spec, context, progress):
        fault = self.faults.popleft() if self.faults else None
        if fault == "refused":
            raise EngineUnavailable("The fake engine refuses.", "Try again.")
        if fault == "slow":
            progress("Pulling the image")
            await asyncio.sleep(SLOW_SECONDS)
        with contextlib.ExitStack() as undo:
            ours, theirs = map(undo.enter_context, socket.socketpair())
            reader, writer = await asyncio.open_connection(sock=ours)
            undo.pop_all()
        self.boxes.append(FakeBox(self, spec, context, fault, reader, writer, theirs))
        return self.boxes[-1]


class FakeBox(Box):
    engine = FakeEngine.name
    isolation = "none"
    enforced = frozenset({"memory", "cpus", "processes"})

    def __init__(self, engine, spec, context, fault, reader, writer, guest_socket):
        super().__init__(reader, writer)
        self.spec = spec
        self.sandbox = context.sandbox
        self.fault = fault
        self.is_stopped = False
        self.are_mounts_checked = False
        """Set by the rig once the gateway has verified the mounts that the box has now."""
        self.cpu_seconds = 0.0
        self.processes = {}
        self.violations = engine.violations
        self._mounts = {}
        self._layer = None
        self._guest_socket = guest_socket
        self._stream = None
        self._tasks = TaskSet(lambda error: self.violations.append(f"The fake failed: {error!r}"))
        self._mount(spec.mounts)
        self._tasks.spawn(self._run_agent())

    @property
    def kernels(self):
        return [process for process in self.processes.values() if isinstance(process, FakeKernel)]

    def crash(self):
        """End the box from inside, without a word."""
        with contextlib.suppress(OSError):
            self._guest_socket.shutdown(socket.SHUT_RDWR)

    def mount_of(self, path):
        """Return the innermost mount that shows a path of the guest's, or None."""
        targets = [target for target in self._mounts if within(str(path), target)]
        return self._mounts[max(targets, key=len)] if targets else None

    def path(self, path):
        """Return the host's path of what the guest sees at `path`, by the mounts that the gateway has asked for."""
        path = with_home(str(path), HOME)
        mount = self.mount_of(path)
        source = os.readlink(f"/proc/self/fd/{self._layer}") if mount.target == LAYER else mount.source
        return Path(source, os.path.relpath(path, mount.target))

    async def call(self, operation, **fields):
        """Call the gateway with the guest's rights. Return the reply as plain values, or raise its error."""
        reply = json.loads((await self._call_gateway(operation, json.dumps(fields, default=str))).splitlines()[-1])
        if error := reply.get("error"):
            raise SandboxError(error["reason"], error["message"], error["hint"])
        return reply["result"]

    async def fetch(self, host):
        """Ask the gateway's proxy for a host's page, and return the status of the answer."""
        with contextlib.closing(self._stream.open("proxy")) as channel:
            peer = HttpPeer(channel, server=False)
            head = h11.Request(method="GET", target=f"http://{host}/", headers=[("Host", host)])
            await peer.send(head, h11.EndOfMessage())
            return (await peer.receive()).status_code

    def send_raw(self, data):
        """Write to the stream past the guest agent, as a guest that has taken the agent over can."""
        self._guest_socket.sendall(data)

    def usage(self):
        return Usage(self.cpu_seconds, 1 << 20, 1 + len(self.processes))

    def prepare_hot_mount(self):
        return True

    def hot_mount(self, layout):
        self.are_mounts_checked = False
        self._mount(item for item in layout if isinstance(item, Mount))
        return True

    async def stop(self):
        if self.is_stopped:
            self.violations.append("A box was stopped twice.")
            return
        self.crash()
        await self._tasks.cancel()
        if self.fault == "slow to stop":
            await asyncio.sleep(SLOW_SECONDS)
        self.writer.close()
        self._guest_socket.close()
        os.close(self._layer)
        self.is_stopped = True

    async def run_line(self, line):
        """Run one line of the language, and return what it prints."""
        self.require_checked_mounts()
        verb, *words = line.split()
        match verb:
            case "echo":
                return " ".join(words) + "\n"
            case "sleep":
                await asyncio.sleep(float(words[0]))
            case "touch":
                os.close(os.open(words[0] + _FILE_SUFFIX, os.O_CREAT, 0o644, dir_fd=self._layer))
            case "ls":
                names = [name for name in os.listdir(self._layer) if name.endswith(_FILE_SUFFIX)]
                return "".join(f"{name.removesuffix(_FILE_SUFFIX)}\n" for name in sorted(names))
            case "burn":
                self.cpu_seconds += float(words[0])
            case "die":
                raise _Killed(signal.SIGSEGV)
            case "call":
                return await self._call_gateway(*words)
            case _:
                raise OSError(f"{verb} failed")
        return ""

    def require_checked_mounts(self):
        if not self.are_mounts_checked:
            self.violations.append("Code ran before the box's mounts were checked.")

    def _mount(self, mounts):
        for mount in mounts:
            self._mounts[mount.target] = mount
            if mount.target == LAYER:  # like a real mount, a descriptor follows the folder when that is renamed
                if self._layer is not None:
                    os.close(self._layer)
                self._layer = os.open(mount.source, os.O_RDONLY)

    async def _run_agent(self):
        reader, writer = await asyncio.open_connection(sock=self._guest_socket.dup())
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            await reader.readexactly(len(EMPTY_BUNDLE))
            if self.fault == "never":
                await reader.read()
            elif self.fault != "crash":
                writer.write(READY)
                self._stream = MuxConnection(reader, writer, is_caller=False)
                await self._stream.run(lambda channel, service: self._tasks.spawn(self._serve(channel, service)))
        self.crash()

    async def _serve(self, channel, service):
        with contextlib.closing(channel), contextlib.suppress(EOFError, OSError):
            _, size = records.HEADER.unpack(await channel.read_exactly(records.HEADER.size))
            request = json.loads(await channel.read_exactly(size))
            reply = {}
            match service:
                case "bind":
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(os.path.relpath(request["home"], LAYER), dir_fd=self._layer)
                    reply = {"python": "3.11.0", "inodes": {path: self._inode(path) for path in request["identify"]}}
                case "run":
                    reply = {"exit_code": await self._run(request, channel)}
                case "signal" if request["id"] in self.processes:
                    self.processes[request["id"]].signal(request["signal"])
                case "connect":
                    await self._connect(request["address"], channel)
                    return
                case "left-running":
                    reply = {"left_running": False}
                case "files":
                    reply = {"truncated": False} if request["action"] == "walk" else {}
            await channel.write(records.json_record(reply))

    def _inode(self, target):
        found = os.stat("/" if self.fault == "wrong mounts" else self._mounts[target].source)
        return found.st_dev, found.st_ino

    async def _run(self, request, channel):
        self.require_checked_mounts()
        argv = (request["preferred"] or [request["argv"]])[0]
        is_kernel = "ipykernel_launcher" in argv
        if is_kernel and self.fault == "kernel fails":
            return 1
        process = FakeKernel(self, request) if is_kernel else FakeCommand(self, " ".join(argv), channel)
        self.processes[request["id"]] = process
        try:
            if request["says_started"]:
                await channel.write(records.json_record({}))
            return await process.run_until(channel.closed())
        finally:
            del self.processes[request["id"]]

    async def _connect(self, address, channel):
        if self.fault == "slow kernel":
            await asyncio.sleep(SLOW_SECONDS)
        for kernel in self.kernels:
            if name := kernel.addresses.get(address):
                await channel.write(records.json_record({}))
                await kernel.serve_socket(name, channel)
                return
        await channel.write(records.json_record({"error": "nothing listens there"}))

    async def _call_gateway(self, operation, body="{}"):
        with contextlib.closing(self._stream.open("api")) as channel:
            peer = HttpPeer(channel, server=False)
            headers = [("Host", "gateway"), ("Content-Length", str(len(body)))]
            head = h11.Request(method="POST", target=f"/operations/{operation}", headers=headers)
            try:
                await peer.send(head, h11.Data(body.encode()), h11.EndOfMessage())
                await peer.receive()
                return (await peer.body(1 << 20)).decode()
            except h11.ProtocolError as error:
                raise OSError(error) from None


class _Killed(Exception):
    """Ends a fake process with the signal that is its argument."""


class FakeProcess:
    def __init__(self, box):
        self._box = box
        self._exit_code = asyncio.Future()

    def exit(self, code):
        if not self._exit_code.done():
            self._exit_code.set_result(code)

    def signal(self, number):
        self.exit(-number)

    async def run_until(self, closed):
        """Run the process and return its exit code. It is killed when `closed` finishes."""

        async def main():
            try:
                self.exit(await self.main())
            except _Killed as killed:
                self.exit(-killed.args[0])
            except OSError:
                self.exit(1)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(main()), group.create_task(closed)]
            tasks[1].add_done_callback(lambda _: self.exit(-signal.SIGKILL))
            code = await asyncio.shield(self._exit_code)
            for task in tasks:
                task.cancel()
        return code


class FakeCommand(FakeProcess):
    def __init__(self, box, line, channel):
        super().__init__(box)
        self._line = line
        self._channel = channel

    async def main(self):
        if printed := await self._box.run_line(self._line):
            await self._channel.write(records.record(records.STDOUT, printed.encode()))
        return 0


class FakeKernel(FakeProcess):
    def __init__(self, box, request):
        super().__init__(box)
        self.request = request
        """How the gateway has asked for it to be run."""
        (text,) = request["files"].values()
        info = json.loads(text)
        ports = {name: info[f"{name}_port"] for name in ("shell", "control", "stdin", "iopub")}
        is_ipc = info["transport"] == "ipc"
        self.addresses = {f"{info['ip']}-{port}" if is_ipc else port: name for name, port in ports.items()}
        self.cells = []
        """The code of the cells that it has begun, without the gateway's own."""
        self.idle_delay = 0
        """Seconds by which a request's final status trails its reply. If negative, the reply trails the status."""
        self.payload = []
        """What the reply to each successful cell carries."""
        self._signer = Signer(info["key"])
        self._sockets = {}
        self._requests = asyncio.Queue()
        self._running_cell = None

    def signal(self, number):
        if number != signal.SIGINT:
            super().signal(number)
        elif self._running_cell:
            self._running_cell.reschedule(0)

    async def serve_socket(self, name, channel):
        zmtp = self._sockets[name] = ZmtpSocket(channel)
        self._exit_code.add_done_callback(lambda _: channel.close())
        await zmtp.greet(b"PUB" if name == "iopub" else b"ROUTER")
        while frames := await zmtp.receive():
            if name != "iopub":
                self._requests.put_nowait((name, Message.parse(frames, self._signer)))

    async def main(self):
        while True:
            name, request = await self._requests.get()
            await self._publish(request, "status", execution_state="busy")
            content = await self._execute(request) if request.type == "execute_request" else {"status": "ok"}
            reply = Message.make(request.type.replace("_request", "_reply"), content, request.header, request.route)
            send_reply = functools.partial(self._sockets[name].send, reply.frames(self._signer))
            send_idle = functools.partial(self._publish, request, "status", execution_state="idle")
            first, second = (send_idle, send_reply) if self.idle_delay < 0 else (send_reply, send_idle)
            await first()
            if self.idle_delay:
                await asyncio.sleep(abs(self.idle_delay))
            await second()
            if request.type == "shutdown_request":
                return 0

    async def _execute(self, request):
        code = request.content["code"]
        self._box.require_checked_mounts()
        if code.startswith("__import__"):  # the gateway's own call into the kernel
            printed = json.dumps({"memory": 1 << 20, "failures": {}}) if ".prepare(" in code else ""
            await self._publish(request, "stream", name="stdout", text=printed)
            return {"status": "ok", "execution_count": 0}
        self.cells.append(code)
        count = {"execution_count": len(self.cells)}
        await self._publish(request, "execute_input", code=code, **count)
        try:
            async with asyncio.timeout(None) as self._running_cell:
                for line in code.splitlines():
                    if printed := await self._box.run_line(line):
                        await self._publish(request, "stream", name="stdout", text=printed)
        except OSError as failure:
            name = "KeyboardInterrupt" if isinstance(failure, TimeoutError) else "OSError"
            error = {"ename": name, "evalue": str(failure), "traceback": []}
            await self._publish(request, "error", **error)
            return {"status": "error", **count, **error}
        finally:
            self._running_cell = None
        return {"status": "ok", "payload": self.payload, **count}

    async def _publish(self, request, kind, **content):
        await self._sockets["iopub"].send(Message.make(kind, content, request.header).frames(self._signer))
