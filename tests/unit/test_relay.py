"""Jupyter's messages, and the order in which cells reach the kernel."""

import asyncio
from types import SimpleNamespace

import pytest
from jupyter_client.session import Session

from sandbox_kernel.gateway.relay import zmtp
from sandbox_kernel.gateway.relay.cells import CellQueue
from sandbox_kernel.gateway.relay.messages import MAX_VALUES, BadMessage, Message, Signer, TooLarge
from sandbox_kernel.wire.aio import Channel

SIGNER = Signer("key")
HEADER = b'{"msg_id": "1", "msg_type": "status"}'


def signed(header=HEADER, parent=b"{}", content=b"{}"):
    parts = [header, parent, b"{}", content]
    return [b"<IDS|MSG>", SIGNER.sign(parts), *parts]


def cell(**content):
    return Message.make("execute_request", content, {})


def queue(*requests):
    cells = CellQueue()
    for request in requests:
        cells.add(request)
    return cells


@pytest.mark.parametrize(("key", "scheme"), [("key", "hmac-sha256"), ("key", "hmac-sha512"), ("", "hmac-sha256")])
def test_messages_pass_to_and_from_jupyter_client(key, scheme):
    session, signer = Session(key=key.encode(), signature_scheme=scheme), Signer(key, scheme)
    frames = [*session.serialize(session.msg("comm_msg", {"a": "é"}), ident=b"who"), b"buffer"]
    request = Message.parse(frames, signer)
    assert (request.type, request.content, request.buffers) == ("comm_msg", {"a": "é"}, [b"buffer"])
    assert request.frames(signer) == frames
    route, rest = session.feed_identities(Message.make("x", {"b": 1}, request.header, request.route).frames(signer))
    reply = session.deserialize(rest)
    assert (route, reply["msg_type"], reply["content"]) == ([b"who"], "x", {"b": 1})
    assert reply["parent_header"]["msg_id"] == request.header["msg_id"]


@pytest.mark.parametrize("position", range(1, 6))
def test_the_signature_covers_every_part(position):
    frames = signed()
    assert Message.parse(frames, SIGNER).type == "status"
    frames[position] += b" "
    with pytest.raises(BadMessage, match="signature"):
        Message.parse(frames, SIGNER)


@pytest.mark.parametrize("signer", [SIGNER, Signer("")], ids=["signed", "unsigned"])
@pytest.mark.parametrize(
    "frames",
    [
        signed()[1:],
        *(signed()[:count] for count in (0, 1, 2, 5)),
        *(signed(header=bad) for bad in (b"{}", b"null", b'{"msg_id": 1, "msg_type": "x"}', b'{"msg_id": "1"}')),
        *(signed(content=bad) for bad in (b"", b"{", b"[]", b"1", b'{"a":' * 100_000 + b"1" + b"}" * 100_000)),
    ],
)
def test_a_malformed_message_is_refused(frames, signer):
    with pytest.raises(BadMessage):
        Message.parse(frames, signer)


@pytest.mark.parametrize(
    ("value", "read"),
    [(b"Infinity", float("inf")), (rb'"\ud800"', "\ud800"), (b'"\xff"', "\ufffd")],
    ids=ascii,
)
def test_what_jupyter_tolerates_is_relayed_unchanged_and_can_be_answered(value, read):
    frames = signed(HEADER[:-1] + b', "username": %s}' % value, b"null", b'{"a": %s}' % value)
    message = Message.parse(frames, SIGNER)
    assert (message.parent, message.content, message.frames(SIGNER)) == ({}, {"a": read}, frames)
    answer = Message.make("status", {}, message.header)
    assert Message.parse(answer.frames(SIGNER), SIGNER).parent["msg_id"] == "1"


def test_one_cell_runs_at_a_time_and_nothing_overtakes():
    first, second = cell(), cell()
    early, late = (Message.make("complete_request", {}, {}) for _ in range(2))
    cells = queue(first, early, second, late)
    assert (list(iter(cells.take, None)), len(cells)) == ([first, early], 2)
    assert [cells.is_running(header) for header in (first.header, early.header, {})] == [True, False, False]
    assert cells.finish(failed=False) == []
    assert list(iter(cells.take, None)) == [second, late]


@pytest.mark.parametrize(
    ("content", "failed", "aborts"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"stop_on_error": False}, True, False),
        ({"silent": True}, True, False),
    ],
)
def test_a_failure_aborts_waiting_cells_but_not_other_requests(content, failed, aborts):
    waiting, other = cell(), Message.make("kernel_info_request", {}, {})
    cells = queue(cell(**content), waiting, other)
    cells.take()
    outcome = cells.finish(failed), list(iter(cells.take, None))
    assert outcome == (([waiting], [other]) if aborts else ([], [waiting, other]))


def test_nothing_meant_for_a_dead_kernel_reaches_the_next():
    cells, fresh = queue(cell(), cell()), cell()
    cells.take()
    cells.clear()
    cells.add(fresh)
    assert (cells.finish(failed=True), list(iter(cells.take, None))) == ([], [fresh])


@pytest.mark.parametrize("piece", [1, 7, 300, 100_000])
def test_a_kernels_messages_come_whole_however_their_bytes_are_cut(piece):
    sent = [[b"a", b"", b"b" * 300], [b"c" * 20_000, b"d"], [b"e"] * 40, [b""], [b"f" * 255, b"g" * 256]]
    ping = b"\x04\x02hi"
    data = b"".join(
        ping * (number % 2) + b"".join(zmtp._head(at < len(frames), len(f)) + f for at, f in enumerate(frames, 1))
        for number, frames in enumerate(sent)
    )

    async def receive():
        pieces = [data[at : at + piece] for at in range(0, len(data), piece)]
        mux = SimpleNamespace(read=lambda _: pieces.pop(0) if pieces else b"")
        socket = zmtp.ZmtpSocket(Channel(mux, SimpleNamespace(), None))
        assert [await socket.receive() for _ in sent] == sent
        with pytest.raises(EOFError):
            await socket.receive()

    asyncio.run(receive())


@pytest.mark.parametrize("mark", [b"0,", b"[],"])
def test_values_are_counted_all_through_a_large_message_but_not_in_its_strings(mark):
    many = mark * MAX_VALUES
    assert Message.parse(signed(content=b'{"a": "%s"}' % many), SIGNER).content == {"a": many.decode()}
    with pytest.raises(TooLarge):
        Message.parse(signed(content=b'{"a": "%s", "b": [%s0]}' % (b"x" * 600_000, many)), SIGNER)
