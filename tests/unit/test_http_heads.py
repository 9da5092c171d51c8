"""Single HTTP heads, written and read by h11."""

import h11
import pytest

from sandbox_kernel.wire.http import encode_request, encode_response, header, parse_response


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/1.0"])
def test_a_request_keeps_its_version_and_its_bytes(version):
    head = encode_request("POST", "/a?b", [("Host", "here"), ("Via", "é HTTP/1.1")], version)
    assert head == f"POST /a?b {version}\r\nHost: here\r\nVia: é HTTP/1.1\r\n\r\n".encode("latin-1")


@pytest.mark.parametrize(("target", "value"), [("/a b", "x"), ("/", "x\r\nOther: y")])
def test_no_value_can_add_to_a_request(target, value):
    with pytest.raises(h11.LocalProtocolError):
        encode_request("GET", target, [("Host", value)])


def test_a_response_gets_its_length():
    expected = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno"
    assert encode_response(403, [("Connection", "close")], b"no") == expected


def test_an_upgrade_is_written_and_read():
    head = encode_response(101, [("Upgrade", "tcp")])
    assert head == b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: tcp\r\n\r\n"
    response = parse_response(head)
    assert (response.status_code, header(response, b"upgrade")) == (101, b"tcp")


@pytest.mark.parametrize("head", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nbad\r\n\r\n"])
def test_a_reply_that_is_not_http_is_a_connection_error(head):
    with pytest.raises(ConnectionError, match="not HTTP"):
        parse_response(head)
