"""The box's processes: starting and reaping them, and reading their ports and counters from /proc and /sys.

The agent is process 1, so it must reap every orphan too.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import termios
import threading
from collections.abc import Iterator

from ...wire import records
from .stream import Channel, in_background

TYPE_CHECKING = False  # importing `typing` would slow the agent's start
if TYPE_CHECKING:
    from typing import IO, Any

_CHUNK = 65536
_END_OF_INPUT = b"\x04"
"""Ctrl-D, which ends the input of a terminal."""

_LISTEN_STATE = "0A"
_DEBUGGER = "debugpy/adapter"


class Terminal:
    """A pseudo-terminal for one command. Its ends are file objects, so none stays open if the start fails."""

    def __init__(self, rows: int, columns: int) -> None:
        master, slave = os.openpty()
        self.output = os.fdopen(master, "rb", 0)
        self.input = os.fdopen(os.dup(master), "wb", 0)
        self.slave = os.fdopen(slave, "rb", 0)
        self.resize(rows, columns)

    def wrap(self, argv: list[str]) -> list[str]:
        """Return a command that runs `argv` with this as its controlling terminal.

        A session's leader gets a controlling terminal by opening one, which the shell does here.
        """
        return ["/bin/sh", "-c", 'exec "$@" <>"$0"', os.ttyname(self.slave.fileno()), *argv]

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.output, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hang_up(self) -> None:
        self.slave.close()
        self.output.close()


class ChildProcess:
    """A process that the `run` service started. It leads a session and a process group of its own."""

    def __init__(self, process: subprocess.Popen[bytes], terminal: Terminal | None) -> None:
        self.process = process
        self.terminal = terminal
        reader, self._exit_writer = os.pipe()
        self.exit_descriptor = reader
        """A descriptor that becomes readable once the process has been reaped."""
        self.kernel_sockets: set[str] = set()
        """For a kernel, the inodes of the sockets that it had when it first answered."""

    def mark_reaped(self, status: int) -> None:
        self.process.returncode = os.waitstatus_to_exitcode(status)
        os.close(self._exit_writer)

    def signal(self, number: int) -> None:
        """Signal the whole process group, if it still exists."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def outputs(self) -> dict[IO[bytes], int]:
        """Return the pipes that the process writes to, each with its kind of record."""
        if self.terminal:
            return {self.terminal.output: records.STDOUT}
        assert self.process.stdout is not None and self.process.stderr is not None
        return {self.process.stdout: records.STDOUT, self.process.stderr: records.STDERR}


class Processes:
    """The table of running children, and the one thread that reaps them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._start_count = 0
        self._by_pid: dict[int, ChildProcess] = {}
        self._by_id: dict[int, ChildProcess] = {}
        """By the id that the gateway gave in its request."""
        in_background(self._reap_forever)

    def find(self, id: int) -> ChildProcess | None:
        return self._by_id.get(id)

    def kernel_sockets(self) -> set[str]:
        """Return the inodes of the running kernels' own sockets."""
        return {inode for child in list(self._by_id.values()) for inode in child.kernel_sockets}

    def has_background_process(self) -> bool:
        """Return True if a process is running that a command left behind, or that a kernel started."""
        known = {os.getpid(), *(child.process.pid for child in list(self._by_id.values()))}
        return any(parent in known and pid not in known for pid, parent in _live_processes())

    def run(self, channel: Channel, request: dict[str, Any], env: dict[str, str], warning: str) -> None:
        """Run a process until it exits, and reply with its exit code. `warning` is sent first, as standard error.

        The process's group is killed if the channel closes early.
        """
        for path, content in request["files"].items():
            with open(path, "w") as file:
                file.write(content)
        try:
            child = self._start_preferred(request, env)
        except OSError as error:
            action = "enter the folder" if error.filename == request["cwd"] else "run"
            message = f"cannot {action} {error.filename or request['argv'][0]}: {error.strerror}."
            channel.write_json({"error": message, "busy": error.errno == errno.EAGAIN})
            return
        self._by_id[request["id"]] = child
        finished = threading.Event()
        try:
            in_background(_forward_input, channel, child, finished)
            if request["says_started"]:
                channel.write(records.record(records.STDOUT, b""))
            if warning:
                channel.write(records.record(records.STDERR, os.fsencode(f"[sandbox] {warning}\n")))
            _forward_output(channel, child)
            keeps_orphans = request["keeps_orphans"] and child.process.returncode == 0
            if request["kill_group"] and not keeps_orphans:
                child.signal(signal.SIGKILL)
            finished.set()
            channel.write_json({"exit_code": child.process.returncode, "memory_kills": memory_kills()})
        finally:
            if not finished.is_set():
                child.signal(signal.SIGKILL)
            del self._by_id[request["id"]]
            os.close(child.exit_descriptor)
            if child.terminal:
                child.terminal.hang_up()
            else:
                in_background(_discard_output, child)

    def _start_preferred(self, request: dict[str, Any], env: dict[str, str]) -> ChildProcess:
        """Start the first of the `preferred` commands that can be started, or else `argv`."""
        # With a terminal, a shell starts the command, so a missing program would raise no error here.
        if not request["terminal"]:
            for argv in request["preferred"]:
                with contextlib.suppress(OSError):
                    return self._start(argv, request["cwd"], env, None)
        return self._start(request["argv"], request["cwd"], env, request["terminal"])

    def _start(self, argv: list[str], cwd: str, env: dict[str, str], terminal_size: list[int] | None) -> ChildProcess:
        terminal = Terminal(*terminal_size) if terminal_size else None
        pipe = terminal.slave.fileno() if terminal else subprocess.PIPE
        # The lock keeps the reaper from taking the child before it is in the table.
        with self._changed:
            process = subprocess.Popen(
                terminal.wrap(argv) if terminal else argv,
                cwd=cwd,
                env=env,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                bufsize=0,
                start_new_session=True,
            )
            child = self._by_pid[process.pid] = ChildProcess(process, terminal)
            self._start_count += 1
            self._changed.notify()
        return child

    def _reap_forever(self) -> None:
        while True:
            start_count = self._start_count
            try:
                exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:  # there is no child, so wait until one is started
                with self._changed:
                    while self._start_count == start_count:
                        self._changed.wait()
                continue
            assert exited is not None
            with self._changed, contextlib.suppress(ChildProcessError):
                _, status = os.waitpid(exited.si_pid, 0)
                if child := self._by_pid.pop(exited.si_pid, None):
                    child.mark_reaped(status)


def _forward_input(channel: Channel, child: ChildProcess, finished: threading.Event) -> None:
    """Pass on input and window sizes until an empty record ends them. Kill the child if the channel closes early."""
    terminal = child.terminal
    stdin = terminal.input if terminal else child.process.stdin
    assert stdin is not None
    with stdin, contextlib.suppress(EOFError, OSError, ValueError):
        if not terminal:  # a terminal's input shares its blocking mode with its output
            os.set_blocking(stdin.fileno(), False)
        while True:
            kind, body = channel.read_record()
            if not body:
                break
            if kind == records.STDIN:
                _write_input(channel, stdin, body, 256 if terminal else len(body))
            elif kind == records.RESIZE and terminal:
                terminal.resize(*records.WINDOW_SIZE.unpack(body))
        if terminal:
            stdin.write(_END_OF_INPUT)
    channel.wait_closed()
    if not finished.is_set():
        child.signal(signal.SIGKILL)


def _write_input(channel: Channel, stdin: IO[bytes], data: bytes, chunk_size: int) -> None:
    """Write all of `data`. Raise EOFError if the channel closes, so that a child that reads nothing can be killed."""
    writable = select.poll()
    writable.register(stdin, select.POLLOUT)
    rest = memoryview(data)
    while rest:
        if writable.poll(200):
            with contextlib.suppress(BlockingIOError):
                written = os.write(stdin.fileno(), rest[:chunk_size])
                rest = rest[written:]
        elif channel.wait_closed(0):
            raise EOFError


def _forward_output(channel: Channel, child: ChildProcess) -> None:
    """Pass on output until the child exits, even if a process that it left running still holds its pipes."""
    kinds = {pipe.fileno(): kind for pipe, kind in child.outputs().items()}
    poller = select.poll()
    for descriptor in (*kinds, child.exit_descriptor):
        poller.register(descriptor, select.POLLIN)
    while child.exit_descriptor not in (ready := dict(poller.poll())):
        for descriptor in ready:
            if data := os.read(descriptor, _CHUNK):
                channel.write(records.record(kinds[descriptor], data))
            else:
                poller.unregister(descriptor)
    for descriptor, kind in kinds.items():
        poller.poll(0)  # this makes a terminal pass on what it still holds
        (unread,) = struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
        while unread > 0 and (data := os.read(descriptor, min(unread, _CHUNK))):
            channel.write(records.record(kind, data))
            unread -= len(data)


def _discard_output(child: ChildProcess) -> None:
    """Read the pipes to their end, so that SIGPIPE does not kill a server that was left in the background."""
    pipes = {pipe.fileno(): pipe for pipe in child.outputs()}
    poller = select.poll()
    for descriptor in pipes:
        poller.register(descriptor, select.POLLIN)
    while pipes:
        for descriptor, _ in poller.poll():
            if not os.read(descriptor, _CHUNK):
                poller.unregister(descriptor)
                pipes.pop(descriptor).close()


def memory_kills() -> int | None:
    """Count the kills by the memory limit, if the box can see its cgroup. Podman reports them in no other way."""
    return _read_cgroup_counter("oom_kill", "memory.events", "memory/memory.oom_control")


def process_refusals() -> int | None:
    """Count the forks that the process limit refused, if the box can see its cgroup."""
    return _read_cgroup_counter("max", "pids.events", "pids/pids.events")


def thread_count() -> int:
    """Count the threads of all processes. The gateway asks when the host cannot see the box's processes."""
    count = 0
    for pid in _pids():
        with contextlib.suppress(OSError):
            count += len(os.listdir(f"/proc/{pid}/task"))
    return count


def _live_processes() -> Iterator[tuple[int, int]]:
    """Yield the id of each process that has not exited, with its parent's id."""
    for pid in _pids():
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                yield pid, int(parent)


def sockets_of(pid: int | str) -> set[str]:
    """Return the inodes of a process's sockets."""
    inodes = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                if target.startswith("socket:["):
                    inodes.add(target[len("socket:[") : -1])
    return inodes


def listening_ports(kernel_sockets: set[str]) -> list[dict[str, object]]:
    """Describe each listening TCP port, in order. Leave out the agent's, the debugger's and `kernel_sockets`."""
    listeners = sorted(_tcp_listeners())
    hidden = kernel_sockets | sockets_of("self")
    # A socket that several processes share is counted for the lowest pid, which is most likely the parent.
    owners = {inode: pid for pid in sorted(_pids(), reverse=True) for inode in sockets_of(pid)}
    ports: dict[int, dict[str, object]] = {}
    for port, address, inode in listeners:
        if inode in hidden or port in ports:
            continue
        pid = owners.get(inode)
        command = _command_line(pid)
        if _DEBUGGER not in command:
            ports[port] = {"port": port, "address": address, "pid": pid, "command": command[:300]}
    return list(ports.values())


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _read_cgroup_counter(key: str, *files: str) -> int | None:
    """Read a counter from the first file that has it. Versions 1 and 2 of cgroups use different files."""
    for file in files:
        with contextlib.suppress(OSError, KeyError), open(f"/sys/fs/cgroup/{file}") as lines:
            return int(dict(line.split() for line in lines)[key])
    return None


def _tcp_listeners() -> Iterator[tuple[int, str, str]]:
    """Yield the port, address and inode of each listening socket."""
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            for row in map(str.split, file):
                if row[3] == _LISTEN_STATE:
                    # The address is written as 32-bit words in hex, each in the machine's byte order.
                    address, _, port = row[1].partition(":")
                    words = (int(address[start : start + 8], 16) for start in range(0, len(address), 8))
                    packed = b"".join(socket.htonl(word).to_bytes(4, "big") for word in words)
                    yield int(port, 16), socket.inet_ntop(family, packed), row[9]


def _command_line(pid: int | None) -> str:
    """Return a process's command line without its program's folder, or "" if it cannot be read."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            program, *arguments = file.read(4096).decode(errors="replace").rstrip("\0").split("\0")
    except OSError:
        return ""
    return " ".join([os.path.basename(program), *arguments])
