"""Channels for threads: the agent's end of the stream. Importing asyncio would slow every start."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator

from ...wire import records
from ...wire.mux import WINDOW, ChannelState, Mux

_SPARES = 6
_WARM = 3
"""More are kept for a moment after use, since starting one takes a tenth of a short command's time."""
_WARM_SECONDS = 2
_spares: list[_Worker] = []
_warm: list[_Worker] = []


class _Worker:
    def __init__(self, work: Callable[[], object] | None) -> None:
        """With no work, it is a spare."""
        self._work, self._given = work, threading.Lock()
        self._given.acquire()
        threading.Thread(target=self._serve if work else self._stand_by, daemon=True).start()

    def give(self, work: Callable[[], object]) -> None:
        self._work = work
        self._given.release()

    def _do(self) -> None:
        work, self._work = self._work, None
        assert work
        work()

    def _serve(self) -> None:
        self._do()
        while len(_warm) < _WARM:
            _warm.append(self)
            if not self._given.acquire(timeout=_WARM_SECONDS):
                try:
                    _warm.remove(self)
                    return
                except ValueError:  # it has just been taken
                    self._given.acquire()
            self._do()

    def _stand_by(self) -> None:
        while True:
            _spares.append(self)
            self._given.acquire()
            self._do()


def reserve_threads() -> None:
    for _ in range(_SPARES):
        _Worker(None)


def in_background(function: Callable[..., object], *arguments: object) -> None:
    """Raises RuntimeError if there is no thread to be had."""

    def work() -> None:
        function(*arguments)

    if not _give(_warm, work):
        try:
            _Worker(work)
        except RuntimeError:
            if not _give(_spares, work):
                raise


def _give(idle: list[_Worker], work: Callable[[], object]) -> bool:
    try:
        idle.pop().give(work)
    except IndexError:
        return False
    return True


TYPE_CHECKING = False  # importing `typing` would add a tenth to the agent's start
if TYPE_CHECKING:
    from typing import Any


class Channel:
    def __init__(self, mux: Mux, lock: threading.Lock, state: ChannelState) -> None:
        self._mux = mux
        self._state = state
        self._changed = threading.Condition(lock)
        self._writing = threading.Lock()
        self._held = b""
        state.wake = self._changed.notify_all

    def read(self) -> bytes:
        if self._held:
            held, self._held = self._held, b""
            return held
        with self._changed:
            while (data := self._mux.read(self._state)) is None:
                self._changed.wait()
            return data

    def read_record(self) -> tuple[int, bytes]:
        """Raises EOFError if the channel ends first."""
        kind, size = records.HEADER.unpack(self._read_exactly(records.HEADER.size))
        return kind, self._read_exactly(size)

    def read_json(self) -> Any:
        return json.loads(self.read_record()[1])

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._writing, self._changed:
            while rest:
                sent = self._mux.write(self._state, rest)
                rest = rest[sent:]
                if not sent:
                    self._changed.wait()

    def wait_closed(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._state.closed, timeout)

    def end(self) -> None:
        with self._changed:
            self._mux.end(self._state)

    def close(self) -> None:
        with self._changed:
            self._mux.close(self._state)

    def _read_exactly(self, size: int) -> bytes:
        whole = bytearray()
        while len(whole) < size:
            part = self.read()
            if not part:
                raise EOFError
            whole += part
        self._held = bytes(whole[size:]) + self._held
        return bytes(whole[:size])


class Stream:
    """Each thread writes its own frames. That cannot deadlock, since the gateway never stops reading."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming = incoming
        self._lock = threading.Lock()
        self._outgoing = outgoing
        self._mux = Mux(self._write, gateway=False)

    def open(self, label: str) -> Channel:
        with self._lock:
            return Channel(self._mux, self._lock, self._mux.open(label.encode()))

    def accept(self) -> Iterator[tuple[Channel, str]]:
        """Run the stream until it closes, yielding each channel that the gateway opens."""
        while data := os.read(self._incoming, WINDOW):
            with self._lock:
                opened = [
                    (Channel(self._mux, self._lock, state), label.decode()) for state, label in self._mux.receive(data)
                ]
            yield from opened

    def _write(self, frame: bytes) -> None:
        rest = memoryview(frame)
        try:
            while rest:
                rest = rest[os.write(self._outgoing, rest) :]
        except OSError:
            os._exit(0)


def splice(connection: socket.socket, channel: Channel) -> None:
    """Copy bytes both ways, passing on half-closes, until both sides are done."""

    def outward() -> None:
        try:
            while data := connection.recv(128 * 1024):
                channel.write(data)
            channel.end()
            if inward_done.is_set():
                channel.close()
        except OSError:
            channel.close()
        outward_done.set()

    inward_done, outward_done = threading.Event(), threading.Event()
    with connection:
        try:
            in_background(outward)
            with contextlib.suppress(OSError):
                while data := channel.read():
                    connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                inward_done.set()
                while not outward_done.is_set() and not channel.wait_closed(1):
                    pass
            # The channel is closed by now, or the connection is broken: wake the other thread.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            outward_done.wait()
        finally:
            channel.close()
