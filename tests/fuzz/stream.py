"""The stream from a guest: its frames (`wire.mux`), and the records on each channel (`wire.aio`).

An input is one byte that chooses the chunk sizes, and then what the guest sends. The limits are made small, so that a
short input can reach them.
"""

import contextlib
from unittest import mock

from sandbox_kernel.wire import mux, records
from sandbox_kernel.wire.aio import Channel
from sandbox_kernel.wire.mux import ChannelState, Mux, ProtocolError

from .support import finish, split

WINDOW = 256
MAX_PEER_CHANNELS = 4
MAX_RECORD = 100


def seeds() -> list[bytes]:
    found = []
    for size in (0, 5, 60):
        frames: list[bytes] = []
        guest = Mux(frames.append, gateway=False)
        requests: list[bytes] = []
        _open_channels(Mux(requests.append, gateway=True))
        channels = [channel for channel, _ in guest.receive(b"".join(requests))]
        channels += [guest.open(label) for label in (b"proxy", b"tunnel example.test:443", b"api")]
        for channel in channels:
            guest.write(channel, memoryview(records.record(records.STDOUT, bytes(size))))
            guest.write(channel, memoryview(records.json_record({"exit_code": 0})))
        frames.append(mux.HEADER.pack(mux.CREDIT, 1, 4) + size.to_bytes(4))
        guest.end(channels[0])
        guest.close(channels[-1])
        found.append(bytes([size]) + b"".join(frames))
    return found


def check(data: bytes) -> bool:
    if not data:
        return False
    stream = data[1:]
    chunks = split(stream, data[0])
    with (
        mock.patch.multiple(mux, WINDOW=WINDOW, MAX_PEER_CHANNELS=MAX_PEER_CHANNELS),
        mock.patch.object(records, "MAX_FROM_GUEST", MAX_RECORD),
    ):
        whole = _receive([stream])
        assert _receive(chunks) == whole, "the result depends on the chunk sizes"
        _serve(chunks)
    return not isinstance(whole, str)


def _open_channels(gateway: Mux) -> list[ChannelState]:
    channels = [gateway.open(b"run"), gateway.open(b"files")]
    gateway.write(channels[0], memoryview(bytes(100)))
    return channels


def _receive(chunks: list[bytes]) -> object:
    """Receive everything before reading any of it. Return the error's text, or all that the gateway sees and sends."""
    sent: list[bytes] = []
    gateway = Mux(sent.append, gateway=True)
    own = _open_channels(gateway)
    opened = []
    try:
        for chunk in chunks:
            opened += gateway.receive(chunk)
    except ProtocolError as error:
        return str(error)
    assert len(opened) <= MAX_PEER_CHANNELS
    assert all(channel.number % 2 == 0 and 0 < len(label) <= mux.MAX_LABEL for channel, label in opened)
    channels = [*own, *(channel for channel, _ in opened)]
    states = [(channel.number, channel.ended, channel.closed, b"".join(channel.inbox)) for channel in channels]
    gateway.abort()
    for channel in channels:
        _check_records(gateway, channel)
    return states, [label for _, label in opened], sent


def _check_records(gateway: Mux, state: ChannelState) -> None:
    """Check that the records, written out again, are exactly the bytes that the channel carried."""
    rest = b"".join(state.inbox)
    assert len(rest) <= WINDOW
    channel = Channel(gateway, state, _no_drain)
    try:
        while True:
            kind, body = finish(channel.read_record())
            assert len(body) <= MAX_RECORD
            written = records.record(kind, body)
            assert rest.startswith(written)
            rest = rest.removeprefix(written)
    except EOFError:
        assert len(rest) < records.HEADER.size + int.from_bytes(rest[1:5]), "a whole record was lost"
    except ProtocolError:
        assert int.from_bytes(rest[1:5]) > MAX_RECORD, "a record within the limit was refused"


def _serve(chunks: list[bytes]) -> None:
    """Read, echo and close channels while the guest is still sending. The gateway must keep the rules itself."""
    sent: list[bytes] = []
    gateway = Mux(sent.append, gateway=True)
    channels = _open_channels(gateway)
    with contextlib.suppress(ProtocolError):
        for chunk in chunks:
            channels += [channel for channel, _ in gateway.receive(chunk)]
            assert sum(channel.number % 2 == 0 for channel in channels) <= MAX_PEER_CHANNELS
            for channel in list(channels):
                assert sum(map(len, channel.inbox)) <= WINDOW
                assert 0 <= channel.may_send <= WINDOW
                data = gateway.read(channel)
                if data == b"":
                    gateway.close(channel)
                    channels.remove(channel)
                elif data and not channel.closed:
                    gateway.write(channel, memoryview(data))
    for frame in sent:
        kind, _, size = mux.HEADER.unpack_from(frame)
        assert len(frame) == mux.HEADER.size + size
        assert kind != mux.DATA or 0 < size <= WINDOW


async def _no_drain() -> None:
    pass
