"""The guest agent's end of the stream, and the threads that serve it.

The agent uses threads because importing asyncio would double the CPU time of its start.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator

from ...wire import records
from ...wire.mux import WINDOW, ChannelState, Mux

TYPE_CHECKING = False  # importing `typing` would add a tenth to the agent's start
if TYPE_CHECKING:
    from typing import Any

_RESERVED_THREADS = 6
"""Threads count against the process limit. These are used only at that limit, so that an interrupt still works."""
_IDLE_THREADS = 3
"""Threads that wait for more work after use. Reusing them saves about 30% of the agent's CPU time for a command."""
_IDLE_SECONDS = 2

_reserved: list[_Worker] = []
_idle: list[_Worker] = []


class _Worker:
    """A thread that can be given more work."""

    def __init__(self, work: Callable[[], object] | None) -> None:
        """Start the thread. With no work, it joins the reserve and never ends."""
        self._work = work
        self._has_work = threading.Lock()
        self._has_work.acquire()
        threading.Thread(target=self._serve if work else self._serve_in_reserve, daemon=True).start()

    def give(self, work: Callable[[], object]) -> None:
        self._work = work
        self._has_work.release()

    def _run_work(self) -> None:
        """Run the work and drop it, so that a waiting thread keeps no socket open."""
        work = self._work
        self._work = None
        assert work
        work()

    def _serve(self) -> None:
        self._run_work()
        while len(_idle) < _IDLE_THREADS:
            _idle.append(self)
            if not self._has_work.acquire(timeout=_IDLE_SECONDS):
                try:
                    _idle.remove(self)
                    return
                except ValueError:  # another thread has just taken this worker
                    self._has_work.acquire()
            self._run_work()

    def _serve_in_reserve(self) -> None:
        while True:
            _reserved.append(self)
            self._has_work.acquire()
            self._run_work()


def reserve_threads() -> None:
    """Start the threads that `in_background` falls back on at the process limit."""
    for _ in range(_RESERVED_THREADS):
        _Worker(None)


def in_background(function: Callable[..., object], *arguments: object) -> None:
    """Call a function in another thread. Raise RuntimeError if no thread is free and none can be started."""
    work = functools.partial(function, *arguments)
    if not _give_to_one(_idle, work):
        try:
            _Worker(work)
        except RuntimeError:
            if not _give_to_one(_reserved, work):
                raise


def _give_to_one(workers: list[_Worker], work: Callable[[], object]) -> bool:
    try:
        workers.pop().give(work)
    except IndexError:
        return False
    return True


class Channel:
    """One channel of the stream, with blocking methods. One thread may read it while others write."""

    def __init__(self, mux: Mux, lock: threading.Lock, state: ChannelState) -> None:
        self._mux = mux
        self._state = state
        self._changed = threading.Condition(lock)
        self._write_lock = threading.Lock()
        self._unread = b""
        state.wake = self._changed.notify_all

    def read(self) -> bytes:
        """Wait for the next bytes. Return b"" at the end."""
        if unread := self._unread:
            self._unread = b""
            return unread
        with self._changed:
            while (data := self._mux.read(self._state)) is None:
                self._changed.wait()
            return data

    def read_record(self) -> tuple[int, bytes]:
        """Return the kind and the body of the next record. Raise EOFError if the channel ends first."""
        kind, size = records.HEADER.unpack(self._read_exactly(records.HEADER.size))
        return kind, self._read_exactly(size)

    def read_json(self) -> Any:
        return json.loads(self.read_record()[1])

    def write(self, data: bytes) -> None:
        """Send all of `data` in one piece, waiting for room. Raise OSError if the channel has closed."""
        rest = memoryview(data)
        with self._write_lock, self._changed:
            while rest:
                sent = self._mux.write(self._state, rest)
                rest = rest[sent:]
                if not sent:
                    self._changed.wait()

    def write_json(self, value: object) -> None:
        self.write(records.json_record(value))

    def wait_closed(self, timeout: float | None = None) -> bool:
        """Wait until either side closes the channel. Return False on a timeout."""
        with self._changed:
            return self._changed.wait_for(lambda: self._state.closed, timeout)

    def end(self) -> None:
        """Tell the gateway that no more will be written. Reading goes on."""
        with self._changed:
            self._mux.end(self._state)

    def close(self) -> None:
        with self._changed:
            self._mux.close(self._state)

    def _read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            part = self.read()
            if not part:
                raise EOFError
            data += part
        self._unread = bytes(data[size:]) + self._unread
        return bytes(data[:size])


class Stream:
    """The connection to the gateway.

    Each thread writes its own frames. That cannot deadlock, since the gateway never stops reading. If a write fails,
    the gateway has gone, and the process exits.
    """

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lock = threading.Lock()
        self._mux = Mux(self._write, gateway=False)

    def open(self, label: str) -> Channel:
        with self._lock:
            return Channel(self._mux, self._lock, self._mux.open(label.encode()))

    def accept(self) -> Iterator[tuple[Channel, str]]:
        """Read the stream until it closes. Yield each channel that the gateway opens, with its label."""
        while data := os.read(self._incoming, WINDOW):
            with self._lock:
                opened = [
                    (Channel(self._mux, self._lock, state), label.decode()) for state, label in self._mux.receive(data)
                ]
            yield from opened

    def forward(self, connection: socket.socket, label: str) -> None:
        """Join an accepted connection to a new channel with this label, until both are done."""
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        splice(connection, self.open(label))

    def _write(self, frame: bytes) -> None:
        rest = memoryview(frame)
        try:
            while rest:
                rest = rest[os.write(self._outgoing, rest) :]
        except OSError:
            os._exit(0)


def splice(connection: socket.socket, channel: Channel) -> None:
    """Copy bytes both ways, and pass on half-closes, until both sides are done. Then close both."""
    inward_done = threading.Event()
    outward_done = threading.Event()

    def copy_outward() -> None:
        try:
            while data := connection.recv(128 * 1024):
                channel.write(data)
            channel.end()
            if inward_done.is_set():
                channel.close()
        except OSError:
            channel.close()
        outward_done.set()

    with connection, contextlib.closing(channel):
        in_background(copy_outward)
        with contextlib.suppress(OSError):
            while data := channel.read():
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            inward_done.set()
            while not outward_done.is_set() and not channel.wait_closed(1):
                pass
        # The channel is closed by now, or the connection is broken. Wake the other thread.
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        outward_done.wait()
