"""Telling a browser from other clients, and a page from other greetings."""

import pytest

from sandbox_kernel.policy.browser import MAX_HEAD, ClientKind, classify_client, could_be_a_page

GET = b"GET / HTTP/1.1\r\nHost: localhost:9\r\n"


@pytest.mark.parametrize(
    ("opening", "verdict"),
    [
        (GET + b"User-Agent: Mozilla/5.0 (X11)\r\n\r\n", ClientKind.BROWSER),
        (GET + b"user-agent: mine\r\nsec-fetch-site: none\r\n", ClientKind.BROWSER),
        (b"OPTIONS /a HTTP/1.1\r\nSec-Fetch-Dest: empty\r\n\r\n", ClientKind.BROWSER),
        (b"GET /" + b"a" * MAX_HEAD, ClientKind.BROWSER),
        (GET + b"User-Agent: curl/8\r\nCookie: a=b\r\n\r\n", ClientKind.OTHER),
        (GET + b"user-agent: node\r\nsec-fetch-mode: cors\r\n\r\n", ClientKind.OTHER),
        (b"POST / HTTP/1.1\r\n\r\nUser-Agent: Mozilla/5.0\r\n" + b"a" * MAX_HEAD, ClientKind.OTHER),
        (b"GET /a-key-of-redis\r\n", ClientKind.OTHER),
        (b"PING", ClientKind.OTHER),
        (b"\x16\x03\x01", ClientKind.OTHER),
        (b"PO", ClientKind.TOO_SHORT),
        (GET + b"Cookie: a=b\r\n", ClientKind.UNFINISHED),
    ],
    ids=range(12),
)
def test_who_a_client_is(opening, verdict):
    assert classify_client(opening) is verdict


def test_which_greetings_could_be_pages():
    pages = [b"HTTP/1.1 200 OK", b"\r\nxxhttp", b"ICY 200 OK", b"\xef\xbb\xbf \n<script>"]
    others = [b"SSH-2.0-x\r\n", b"+OK <1@a>\r\n", b"220 mail.test is ready, see http://mail.test\r\n", b"J\0\0\0\n8.0"]
    assert [greeting for greeting in pages + others if could_be_a_page(greeting)] == pages
