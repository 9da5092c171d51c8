"""Starting, watching and reaping processes. The agent is process 1, so every orphan is its to reap."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import threading

from ...wire import records
from . import procfs
from .stream import Channel, in_background


class Terminal:
    def __init__(self, rows: int, columns: int) -> None:
        outer, inner = os.openpty()
        self.screen, self.keyboard = os.fdopen(outer, "rb", 0), os.fdopen(os.dup(outer), "wb", 0)
        self.inner = os.fdopen(inner, "rb", 0)
        self.resize(rows, columns)

    def controlling(self, argv: list[str]) -> list[str]:
        """A session's leader gets a controlling terminal by opening one."""
        return ["/bin/sh", "-c", 'exec "$@" <>"$0"', os.ttyname(self.inner.fileno()), *argv]

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hang_up(self) -> None:
        self.inner.close()
        self.screen.close()


TYPE_CHECKING = False  # importing `typing` would add a tenth to the agent's start
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO, Any


class ChildProcess:
    def __init__(self, process: subprocess.Popen[bytes], terminal: Terminal | None) -> None:
        self.process, self.terminal = process, terminal
        self.exited, self._on_exit = os.pipe()
        """Becomes readable once the process has been reaped."""
        self.own_sockets: set[str] = set()
        """Those that a kernel had when it first answered."""

    def reaped(self, status: int) -> None:
        self.process.returncode = os.waitstatus_to_exitcode(status)
        os.close(self._on_exit)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


class Processes:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._starts = 0
        self._by_pid: dict[int, ChildProcess] = {}
        self._by_id: dict[int, ChildProcess] = {}
        in_background(self._reap)

    def find(self, id: int) -> ChildProcess | None:
        return self._by_id.get(id)

    def own_sockets(self) -> set[str]:
        return {inode for child in list(self._by_id.values()) for inode in child.own_sockets}

    def tell_if_left_running(self, channel: Channel, request: dict[str, Any]) -> None:
        """Say whether a process runs that a command has left behind, or that a kernel has started."""
        ours = {os.getpid(), *(child.process.pid for child in list(self._by_id.values()))}
        found = any(parent in ours and pid not in ours for pid, parent in _living())
        channel.write(records.json_record({"left_running": found}))

    def signal(self, request: dict[str, Any]) -> None:
        if child := self.find(request["id"]):
            child.signal(request["signal"])

    def run(self, channel: Channel, request: dict[str, Any], env: dict[str, str], warning: str) -> None:
        for path, content in request["files"].items():
            with open(path, "w") as file:
                file.write(content)
        try:
            child = self._start_either(request, env)
        except OSError as error:
            channel.write(records.json_record({"error": str(error), "busy": error.errno == errno.EAGAIN}))
            return
        self._by_id[request["id"]] = child
        finished = threading.Event()
        try:
            in_background(_feed, channel, child, finished)
            if request["says_started"]:
                channel.write(records.record(records.STDOUT, b""))
            if warning:
                channel.write(records.record(records.STDERR, os.fsencode(f"[sandbox] {warning}\n")))
            _report_output(channel, child)
            if request["kill_group"] and not (request["spares_orphans"] and child.process.returncode == 0):
                child.signal(signal.SIGKILL)
            finished.set()
            reply = {"exit_code": child.process.returncode, "memory_kills": procfs.memory_kills()}
            channel.write(records.json_record(reply))
        finally:
            if not finished.is_set():
                child.signal(signal.SIGKILL)
            del self._by_id[request["id"]]
            os.close(child.exited)
            child.terminal.hang_up() if child.terminal else in_background(_discard_output, child)

    def _start_either(self, request: dict[str, Any], env: dict[str, str]) -> ChildProcess:
        for argv in () if request["terminal"] else request["preferred"]:  # a terminal's helper would start even so
            with contextlib.suppress(OSError):
                return self._start(argv, request["cwd"], env, None)
        return self._start(request["argv"], request["cwd"], env, request["terminal"])

    def _start(self, argv: list[str], cwd: str, env: dict[str, str], size: list[int] | None) -> ChildProcess:
        terminal = Terminal(*size) if size else None
        pipe = terminal.inner.fileno() if terminal else subprocess.PIPE
        # The lock keeps the reaper from taking the child before it is on record.
        with self._changed:
            process = subprocess.Popen(
                terminal.controlling(argv) if terminal else argv,
                cwd=cwd,
                env=env,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                bufsize=0,
                start_new_session=True,
            )
            child = self._by_pid[process.pid] = ChildProcess(process, terminal)
            self._starts += 1
            self._changed.notify()
        return child

    def _reap(self) -> None:
        while True:
            starts = self._starts
            try:
                info = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                with self._changed:
                    while self._starts == starts:
                        self._changed.wait()
                continue
            assert info is not None
            with self._changed, contextlib.suppress(ChildProcessError):
                _, status = os.waitpid(info.si_pid, 0)
                if child := self._by_pid.pop(info.si_pid, None):
                    child.reaped(status)


def _living() -> Iterator[tuple[int, int]]:
    """Yield the id of each process that has not exited, with its parent's."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                yield int(pid), int(parent)


def _feed(channel: Channel, child: ChildProcess, finished: threading.Event) -> None:
    stdin = child.terminal.keyboard if child.terminal else child.process.stdin
    assert stdin is not None
    with stdin, contextlib.suppress(EOFError, OSError, ValueError):
        if not child.terminal:  # a terminal's two directions share their mode
            os.set_blocking(stdin.fileno(), False)
        room = select.poll()
        room.register(stdin, select.POLLOUT)
        while (record := channel.read_record())[1]:
            if record[0] == records.RESIZE and child.terminal:
                child.terminal.resize(*records.WINDOW_SIZE.unpack(record[1]))
            rest = memoryview(record[1] if record[0] == records.STDIN else b"")
            while rest:
                if room.poll(200):
                    with contextlib.suppress(BlockingIOError):
                        rest = rest[os.write(stdin.fileno(), rest[:256] if child.terminal else rest) :]
                elif channel.wait_closed(0):  # one that reads nothing must still be killed
                    raise EOFError
        if child.terminal:
            stdin.write(b"\x04")
    channel.wait_closed()
    if not finished.is_set():
        child.signal(signal.SIGKILL)


def _outputs(child: ChildProcess) -> dict[IO[bytes], int]:
    if child.terminal:
        return {child.terminal.screen: records.STDOUT}
    stdout, stderr = child.process.stdout, child.process.stderr
    assert stdout is not None and stderr is not None
    return {stdout: records.STDOUT, stderr: records.STDERR}


def _report_output(channel: Channel, child: ChildProcess) -> None:
    """Returns when the process exits, even if something that it left running still holds its pipes."""
    kinds = {pipe.fileno(): kind for pipe, kind in _outputs(child).items()}
    poller = select.poll()
    for descriptor in (*kinds, child.exited):
        poller.register(descriptor, select.POLLIN)
    while child.exited not in (ready := dict(poller.poll())):
        for descriptor in ready:
            if data := os.read(descriptor, 65536):
                channel.write(records.record(kinds[descriptor], data))
            else:
                poller.unregister(descriptor)
    for descriptor, kind in kinds.items():
        poller.poll(0)  # makes a terminal pass on what it still holds
        waiting = memoryview(fcntl.ioctl(descriptor, termios.FIONREAD, b"\0" * 4)).cast("i")[0]
        while waiting > 0 and (data := os.read(descriptor, min(waiting, 65536))):
            channel.write(records.record(kind, data))
            waiting -= len(data)


def _discard_output(child: ChildProcess) -> None:
    """Keep reading, so that a server left in the background is not killed by SIGPIPE."""
    pipes = {pipe.fileno(): pipe for pipe in _outputs(child)}
    poller = select.poll()
    for descriptor in pipes:
        poller.register(descriptor, select.POLLIN)
    while pipes:
        for descriptor, _ in poller.poll():
            if not os.read(descriptor, 65536):
                poller.unregister(descriptor)
                pipes.pop(descriptor).close()
