"""What is asked for inside a connection must be the host that it was allowed for."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.egress import proxy, tls
from sandbox_kernel.guest.agent.dns_stub import DnsQuestion
from sandbox_kernel.policy import sni as hello
from sandbox_kernel.policy.hosts import parse_host
from tests.support.egress_rig import OK, PUBLIC, Rig, client_hello, status

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
HELLO = client_hello("a.test")


def in_records(data, size):
    body = data[5:]
    pieces = (body[at : at + size] for at in range(0, len(body), size))
    return [data[:3] + len(piece).to_bytes(2) + piece for piece in pieces]


def request(host, *headers):
    return "\r\n".join(["GET / HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode()


@pytest.mark.parametrize("size", [7, 1 << 14])
@pytest.mark.parametrize("port", [443, 8443])
@pytest.mark.parametrize("name", ["a.test", "A.TEST", "b.test", None])
def test_the_tls_name_must_be_the_allowed_one(name, port, size):
    rig, pieces = Rig(f"a.test:{port} b.test:{port}"), in_records(client_hello(name), size)
    rig.until = b"".join(pieces)
    received = rig.tunnel(f"a.test:{port}", *pieces)
    if name and name.lower() == "a.test":
        assert (received, rig.upstream, rig.refusals) == (OK, [rig.until], [])
    else:
        assert (received, rig.upstream, rig.refusals) == (tls.ACCESS_DENIED, [b""], ["name_mismatch"])


def test_an_address_rule_allows_any_name_there():
    rig = Rig(PUBLIC)
    rig.until = HELLO
    assert rig.tunnel(f"{PUBLIC}:443", HELLO) == OK


@pytest.mark.parametrize(
    ("allow", "first", "passes"),
    [("a.test", b"SSH-2.0", False), ("a.test:443", b"SSH-2.0", True), ("a.test:443", b"other", False)],
)
def test_port_443_carries_tls_or_ssh_by_a_rule_of_its_own(allow, first, passes):
    rig = Rig(allow)
    rig.tunnel("a.test:443", first)
    assert rig.upstream == [first * passes]


def test_a_hello_that_stalls_or_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(proxy, "HELLO_TIMEOUT", 0.05)
    endless = in_records(b"\x16\x03\x01\0\0\x01\xff\xff\xff" + bytes(1 << 20), 1 << 14)
    for pieces in ([HELLO[:20]], endless):
        rig = Rig()
        assert (rig.tunnel("a.test:443", *pieces, stall=True), rig.upstream) == (tls.ACCESS_DENIED, [b""])


@pytest.mark.parametrize("port", [80, 8000])
@pytest.mark.parametrize(("headers", "code"), [(["a.test"], 200), (["b.test"], 403), (["a.test", "Host: b.test"], 400)])
def test_the_host_header_must_be_the_allowed_one(port, headers, code):
    rig = Rig(f"a.test:{port} b.test:{port}")
    assert status(rig.tunnel(f"a.test:{port}", request(*headers), stall=True)) == code
    assert bool(rig.upstream[0]) == (code == 200)


@seeded
@given(st.from_regex(r"[a-z][a-z0-9-]{0,20}(\.[a-w]{1,9}){0,3}", fullmatch=True), st.integers(1, 600), st.data())
def test_a_hello_reads_the_same_however_it_is_split(name, size, data):
    whole = b"".join(in_records(client_hello(name), size))
    assert hello.server_name(whole) == name
    with pytest.raises(hello.Incomplete):
        hello.server_name(whole[: data.draw(st.integers(0, len(whole) - 1))])


@seeded
@given(st.lists(st.tuples(st.integers(0, len(HELLO) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_hello_is_refused_or_yields_a_name_that_is_in_it(damage):
    data = bytearray(HELLO)
    for at, byte in damage:
        data[at] = byte
    with contextlib.suppress(ValueError, hello.Incomplete):
        name = hello.server_name(bytes(data))
        assert name is None or (name == parse_host(name) and name.encode() in data.lower())


@seeded
@given(st.binary(max_size=40))
def test_a_dns_question_is_refused_or_answered_under_its_own_id(tail):
    head = b"id\x01\0\0\x01" + bytes(6)
    assert DnsQuestion(head + b"\x01A\x04test\0\0\x01\0\x01" + tail).name == "a.test"
    with contextlib.suppress(ValueError):
        assert DnsQuestion(head + tail).answer("127.64.0.1").startswith(b"id")
