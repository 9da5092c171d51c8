"""Telling a browser from other clients, and a page from other greetings."""

import pytest

from sandbox_kernel.policy.visitors import MAX_HEAD, Visitor, could_be_a_page, judge

GET = b"GET / HTTP/1.1\r\nHost: localhost:9\r\n"


@pytest.mark.parametrize(
    ("opening", "verdict"),
    [
        (GET + b"User-Agent: Mozilla/5.0 (X11)\r\n\r\n", Visitor.BROWSER),
        (GET + b"user-agent: mine\r\nsec-fetch-site: none\r\n", Visitor.BROWSER),
        (b"OPTIONS /a HTTP/1.1\r\nSec-Fetch-Dest: empty\r\n\r\n", Visitor.BROWSER),
        (b"GET /" + b"a" * MAX_HEAD, Visitor.BROWSER),
        (GET + b"User-Agent: curl/8\r\nCookie: a=b\r\n\r\n", Visitor.OTHER),
        (GET + b"user-agent: node\r\nsec-fetch-mode: cors\r\n\r\n", Visitor.OTHER),
        (b"POST / HTTP/1.1\r\n\r\nUser-Agent: Mozilla/5.0\r\n" + b"a" * MAX_HEAD, Visitor.OTHER),
        (b"GET /a-key-of-redis\r\n", Visitor.OTHER),
        (b"PING", Visitor.OTHER),
        (b"\x16\x03\x01", Visitor.OTHER),
        (b"PO", Visitor.TOO_SHORT),
        (GET + b"Cookie: a=b\r\n", Visitor.UNFINISHED),
    ],
    ids=range(12),
)
def test_who_a_client_is(opening, verdict):
    assert judge(opening) is verdict


def test_which_greetings_could_be_pages():
    pages = [b"HTTP/1.1 200 OK", b"\r\nxxhttp", b"ICY 200 OK", b"\xef\xbb\xbf \n<script>"]
    others = [b"SSH-2.0-x\r\n", b"+OK <1@a>\r\n", b"220 mail.test is ready, see http://mail.test\r\n", b"J\0\0\0\n8.0"]
    assert [greeting for greeting in pages + others if could_be_a_page(greeting)] == pages
