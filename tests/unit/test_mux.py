"""The stream's state machine."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.wire import mux
from sandbox_kernel.wire.mux import CLOSE, CREDIT, DATA, END, HEADER, OPEN, WINDOW, Mux, ProtocolError

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


class Pair:
    def __init__(self):
        self.down, self.up = bytearray(), bytearray()
        self.gateway, self.agent = Mux(self.down.extend, gateway=True), Mux(self.up.extend, gateway=False)

    def pump(self):
        """Deliver what is in flight, and return the channels that the gateway opened."""
        opened = self.agent.receive(bytes(self.down))
        self.down.clear()
        self.gateway.receive(bytes(self.up))
        self.up.clear()
        return opened

    def channel(self):
        near = self.gateway.open(b"label")
        [(far, label)] = self.pump()
        assert (far.number, label) == (near.number, b"label")
        return near, far

    def send(self, channel, data):
        """Write until the window is full, and return how much went."""
        sent = 0
        while size := self.gateway.write(channel, memoryview(data)[sent:]):
            sent += size
        self.pump()
        return sent


def drain(end, channel):
    data = b""
    while part := end.read(channel):
        data += part
    return data


def frame(kind, number, payload=b""):
    return HEADER.pack(kind, number, len(payload)) + payload


def test_a_stalled_channel_stalls_no_other_and_resumes_when_read():
    pair, data = Pair(), bytes(range(251)) * (WINDOW // 50)
    (stalled, stalled_far), (live, live_far) = pair.channel(), pair.channel()
    assert pair.send(stalled, data) == WINDOW
    received = b""
    while pair.send(live, data[len(received) :]):
        received += drain(pair.agent, live_far)
        pair.pump()
    assert received == data
    assert pair.send(stalled, b"more") == 0
    woken = []
    stalled.wake = lambda: woken.append(True)
    assert drain(pair.agent, stalled_far) == data[:WINDOW]
    pair.pump()
    assert woken
    assert pair.send(stalled, data) == WINDOW


def test_end_closes_one_direction():
    pair = Pair()
    near, far = pair.channel()
    assert pair.agent.read(far) is None
    pair.send(near, b"question")
    pair.gateway.end(near)
    pair.pump()
    pair.agent.write(far, memoryview(b"answer"))
    pair.pump()
    assert [pair.agent.read(far), pair.agent.read(far)] == [b"question", b""]
    assert [pair.gateway.read(near), pair.gateway.read(near)] == [b"answer", None]


def test_a_write_after_our_own_end_fails_here_and_spares_the_stream():
    pair = Pair()
    near, far = pair.channel()
    assert pair.send(near, bytes(WINDOW + 1)) == WINDOW
    woken = []
    near.wake = lambda: woken.append(True)
    pair.gateway.end(near)
    assert woken
    pair.pump()
    with pytest.raises(BrokenPipeError):
        pair.gateway.write(near, memoryview(b"late"))
    assert pair.down == b""
    assert drain(pair.agent, far) == bytes(WINDOW)


@pytest.mark.parametrize("how", ["close", "abort"])
def test_a_shut_channel_keeps_what_arrived_and_takes_no_more(how):
    pair = Pair()
    near, far = pair.channel()
    pair.send(near, b"last")
    if how == "close":
        pair.agent.write(far, memoryview(b"in flight"))
        pair.gateway.close(near)
        pair.pump()
        assert pair.gateway.read(near) == b""
    else:
        pair.agent.abort()
    assert [pair.agent.read(far), pair.agent.read(far)] == [b"last", b""]
    with pytest.raises(BrokenPipeError):
        pair.agent.write(far, memoryview(b"late"))


FULL_WINDOW = frame(DATA, 1, bytes(mux.MAX_PAYLOAD)) * (WINDOW // mux.MAX_PAYLOAD)
# What is wrong: (valid bytes, a frame that may not follow them, the complaint).
MALFORMED = {
    "kind 0": (frame(END, 1), frame(0, 1), "unknown kind"),
    "kind 6": (frame(CLOSE, 1), frame(6, 1), "unknown kind"),
    "no label": (frame(OPEN, 2, b"x"), frame(OPEN, 4), "has 0 bytes"),
    "long label": (frame(OPEN, 2, bytes(mux.MAX_LABEL)), HEADER.pack(OPEN, 4, mux.MAX_LABEL + 1), "allowed"),
    "no data": (frame(DATA, 1, b"x"), frame(DATA, 1), "has 0 bytes"),
    "long data": (FULL_WINDOW, HEADER.pack(DATA, 1, mux.MAX_PAYLOAD + 1), "allowed"),
    "short credit": (frame(CREDIT, 1, b"\0\0\0\1"), frame(CREDIT, 1, b"\1"), "allowed"),
    "end with payload": (frame(END, 1), frame(END, 1, b"x"), "allowed"),
    "close with payload": (frame(CLOSE, 1), frame(CLOSE, 1, b"x"), "allowed"),
    "wrong side": (frame(OPEN, 2, b"x"), frame(OPEN, 3, b"x"), "out of turn"),
    "reopened": (frame(OPEN, 2, b"x") + frame(CLOSE, 2), frame(OPEN, 2, b"x"), "out of turn"),
    "falling": (frame(OPEN, 4, b"x"), frame(OPEN, 2, b"x"), "out of turn"),
    "channel 0": (frame(OPEN, 2, b"x"), frame(END, 0), "never opened"),
    "unopened by us": (frame(END, 1), frame(END, 3), "never opened"),
    "unopened by them": (frame(OPEN, 2, b"x"), frame(DATA, 4, b"x"), "never opened"),
    "too much credit": (frame(CREDIT, 1, b"\0\0\0\1"), frame(CREDIT, 1, b"\0\0\0\1"), "acknowledged"),
    "past the window": (FULL_WINDOW, frame(DATA, 1, b"x"), "window"),
    "past the end": (frame(END, 1), frame(DATA, 1, b"x"), "after a channel's end"),
}


@pytest.mark.parametrize(("valid", "malformed", "says"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_frame_is_a_protocol_error(valid, malformed, says):
    gateway = Pair().gateway
    gateway.write(gateway.open(b"x"), memoryview(b"1"))
    gateway.receive(valid)
    with pytest.raises(ProtocolError, match=says):
        gateway.receive(malformed)


def test_only_our_own_close_makes_room_under_the_channel_cap():
    pair, over = Pair(), 2 * mux.MAX_PEER_CHANNELS + 2
    opened = pair.gateway.receive(b"".join(frame(OPEN, number, b"x") for number in range(2, over + 1, 2)))
    assert len(opened) == mux.MAX_PEER_CHANNELS
    assert pair.gateway.receive(frame(DATA, over, b"x") + frame(CLOSE, 2) + frame(OPEN, over + 2, b"x")) == []
    assert pair.down == frame(CLOSE, over) + frame(CLOSE, over + 2)
    pair.gateway.close(opened[0][0])
    pair.gateway.close(opened[0][0])
    again = pair.gateway.receive(frame(OPEN, over + 4, b"x") + frame(OPEN, over + 6, b"x"))
    assert [channel.number for channel, _ in again] == [over + 4]


@seeded
@given(st.lists(st.tuples(st.integers(0, 2), st.binary(max_size=30))), st.sets(st.integers(0, 300)))
def test_any_split_of_the_bytes_gives_the_same_result(writes, cuts):
    pair = Pair()
    channels = [pair.gateway.open(b"%d" % n) for n in range(3)]
    for n, data in writes:
        pair.gateway.write(channels[n], memoryview(data))
    pair.gateway.end(channels[1])
    edges = sorted(cuts)
    pieces = [bytes(pair.down[a:b]) for a, b in zip([0, *edges], [*edges, None], strict=True)]
    opened = [item for piece in pieces for item in pair.agent.receive(piece)]
    assert [(label, drain(pair.agent, channel), channel.ended) for channel, label in opened] == [
        (b"%d" % n, b"".join(data for to, data in writes if to == n), n == 1) for n in range(3)
    ]


@seeded
@given(st.lists(st.builds(frame, st.integers(0, 6), st.integers(0, 4), st.binary(max_size=4)) | st.binary()))
def test_random_bytes_raise_only_protocol_errors_however_they_arrive(pieces):
    def outcome(chunks):
        gateway = Pair().gateway
        ours = gateway.open(b"x")
        try:
            labels = [label for chunk in chunks for _, label in gateway.receive(chunk)]
        except ProtocolError as error:
            return str(error)
        return labels, drain(gateway, ours), ours.ended, ours.closed

    assert outcome(pieces) == outcome([b"".join(pieces)])
