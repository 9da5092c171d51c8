"""Reading secrets' settings, putting values into requests, and taking them out of replies."""

import asyncio
import base64
import gzip
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel import SandboxError
from sandbox_kernel.egress import scrub
from sandbox_kernel.egress.presets import Credential
from sandbox_kernel.egress.proxy import serve_origin
from sandbox_kernel.egress.scrub import ScrubbedWebSocket
from sandbox_kernel.egress.vault import Secret, Substitution, Vault
from sandbox_kernel.policy import schema
from sandbox_kernel.policy.hosts import Endpoint
from sandbox_kernel.policy.secrets import read_scope, read_value
from tests.support.egress_rig import OK, Guest, Rig, status

VALUE = "canary/va+lue"
API = Endpoint("a.test", 443)


def vault(**scope):
    found = Vault()
    found.hold({"KEY": Secret(read_scope({"hosts": ["a.test"], **scope}), VALUE)})
    return found, found.placeholders()["KEY"].encode()


def sent(found, header, value, endpoint=API, method=b"GET", target=b"/", more=(), secure=True):
    headers = [*more, (header, value)]
    return Substitution(found, endpoint, secure, method, target, headers).headers(headers)[-1][1]


def basic(pair):
    return b"Basic " + base64.b64encode(pair)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{ from_env = "K" }', "needs the hosts"),
        ('{ from_env = "K", hosts = ["*"] }', "too broad"),
        ('{ from_env = "K", hosts = ["*.co.uk"] }', "too broad"),
        ('{ from_env = "K", hosts = ["http://a.test"] }', "only over HTTPS"),
        ('{ from_env = "K", host = ["a.test"] }', "Did you mean 'hosts'"),
        ('{ from_env = "K", from_file = "/k", hosts = ["a.test"] }', "exactly one"),
        ('{ from_env = "K", hosts = ["a.test"], headers = ["Host"] }', "not a header"),
        ('{ from_env = "K", hosts = ["a.test"], paths = ["v1"] }', "not a path"),
        ('{ value = "canary", hosts = ["a.test"] }', "does not go in the settings"),
        ('"canary"', "does not go in the settings"),
    ],
)
def test_a_bad_setting_is_explained(text, says):
    with pytest.raises(SandboxError, match=says) as caught:
        schema.parse("file", f"[profiles.default]\nsecrets.KEY = {text}".encode())
    assert "canary" not in str(caught.value)


@pytest.mark.parametrize("value", ["", "a\rb", "a\nb", "a\0b", "x" * 20_000])
def test_a_value_that_no_header_can_carry_is_refused(value):
    with pytest.raises(ValueError, match="it "):
        read_value(value)


def test_basic_auth_is_opened_and_closed_again():
    found, key = vault()
    for form in (b"user:%s", b"%s:", b"%s"):
        assert sent(found, b"Authorization", basic(form % key)) == basic(form % VALUE.encode())
    assert sent(found, b"Authorization", b"Basic !" + key) == b"Basic !" + key


def test_the_port_and_a_method_override_count():
    found, key = vault(methods=["GET"])
    assert sent(found, b"X-Api-Key", key) == VALUE.encode()
    assert sent(found, b"X-Api-Key", key, endpoint=Endpoint("a.test", 8443)) == key
    assert sent(found, b"X-Api-Key", key, more=[(b"X-HTTP-Method-Override", b"DELETE")]) == key
    assert sent(found, b"X-Api-Key", key, target=b"/?_method=delete") == key


def test_a_value_that_holds_a_placeholder_is_not_replaced_again():
    found, key = vault()
    found.hold({**found.secrets, "OTHER": Secret(found.secrets["KEY"].scope, key.decode())})
    assert sent(found, b"X-Api-Key", found.placeholders()["OTHER"].encode()) == key


def test_a_mirrors_credentials_go_only_with_reads_on_tls():
    found = Vault()
    found.credentials = [Credential(API, "/", "Bearer token", "token")]
    assert sent(found, b"Accept", b"*/*") == b"Bearer token"
    for other in ({"method": b"PUT"}, {"secure": False}, {"endpoint": Endpoint("b.test", 443)}):
        assert sent(found, b"Accept", b"*/*", **other) == b"*/*"


def test_an_echo_is_scrubbed_wherever_it_is_split():
    forms = VALUE, json.dumps(VALUE).replace("/", "\\/"), quote(VALUE, ""), basic(b"u:" + VALUE.encode()).decode()
    text = " ".join(forms).encode()
    whole = scrub.Scrubber(scrub.forms(VALUE)).scrub(text)
    assert (len(whole), whole.count(b" "), [word.count(b"*") > 10 for word in whole.split()]) == (
        len(text),
        4,
        [True, True, True, False, True],
    )
    for at in range(len(text)):
        scrubber = scrub.Scrubber(scrub.forms(VALUE))
        assert scrubber.feed(text[:at]) + scrubber.feed(text[at:]) + scrubber.flush() == whole


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.text("ab", min_size=2, max_size=5), min_size=1, max_size=3), st.lists(st.text("ab\n", max_size=6)))
def test_no_secret_survives_and_a_finished_line_is_not_held(secrets, pieces):
    scrubber, passed, given_so_far = scrub.Scrubber(secret.encode() for secret in secrets), b"", 0
    for piece in pieces:
        passed += scrubber.feed(piece.encode())
        given_so_far += len(piece)
        assert len(passed) == given_so_far or not piece.endswith("\n")
    passed += scrubber.flush()
    assert (len(passed), [secret for secret in secrets if secret.encode() in passed]) == (given_so_far, [])


def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one():
    held = {
        len(scrub.Scrubber(scrub.forms(VALUE)).feed(b"no such file: " + guess))
        for guess in (b"canar", b"canax", b"zzzzz")
    }
    assert held == {len(b"no such file: ")}


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_a_websocket_is_scrubbed_and_no_message_waits_for_the_next(step):
    texts = b"can", b"", VALUE.encode() + b"x" * 200
    stream = b"".join(
        (b"\x81%c" % len(text) if len(text) < 126 else b"\x81~" + len(text).to_bytes(2)) + text for text in texts
    )

    async def read(data):
        pieces = Guest([data[at : at + step] for at in range(0, len(data), step)], stall=True)
        source, seen = ScrubbedWebSocket(pieces, scrub.Scrubber(scrub.forms(VALUE))), b""
        while len(seen) < len(data):
            seen += await asyncio.wait_for(source.read(), 30)
        return seen

    assert asyncio.run(read(stream)) == stream.replace(VALUE.encode(), b"*" * len(VALUE))


def exchange(*requests, reply=OK):
    """With a secret's host, as once TLS has been set up both ways. The server answers every request."""
    rig, guest, seen = Rig("a.test b.test"), Guest(requests, stall=False), []
    rig.secrets = vault()[0].secrets
    replies = asyncio.Queue()

    class Server(Guest):
        read = replies.get

        async def write(self, data):
            if data:
                seen.append(data)
                replies.put_nowait(reply)

    async def use(gate):
        connection = await gate.open(API)
        await serve_origin(guest, Server([], False), connection, gate, secure=True)
        connection.close()

    rig.run(use)
    return guest.received, seen


def request(host="a.test", *headers, method="GET", target="/"):
    return "\r\n".join([f"{method} {target} HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode()


@pytest.mark.parametrize("first", [request(), request("a.test", "Connection: Upgrade", "Upgrade: websocket")])
@pytest.mark.parametrize(
    ("second", "passes"),
    [
        (request(), True),
        (request("b.test"), False),
        (request(target="https://b.test/"), False),
        (request(method="TRACE"), False),
    ],
)
def test_each_request_on_a_connection_is_checked(first, second, passes):
    received, seen = exchange(first, second)
    assert (received.count(OK), len(seen)) == (1 + passes, 1 + passes)


@pytest.mark.parametrize(("encoding", "code"), [("gzip", 200), ("deflate", 200), ("br", 502)])
def test_a_reply_is_unpacked_to_be_scrubbed_or_else_refused(encoding, code):
    body = gzip.compress(f"before {VALUE} after".encode())
    body = body[10:-8] if encoding == "deflate" else body
    head = f"HTTP/1.1 200 {VALUE}\r\nLocation: /{quote(VALUE, '')}\r\n"
    head += f"Content-Encoding: {encoding}\r\nContent-Length: {len(body)}\r\n\r\n"
    received, (seen,) = exchange(request("a.test", "Accept-Encoding: br"), reply=head.encode() + body)
    assert (status(received), b"canary" in received, b"Accept-Encoding: identity" in seen) == (code, False, True)
    assert (b"before ************* " in received) == (code == 200)


def test_a_reply_with_no_body_passes_whatever_its_encoding():
    reply = b"HTTP/1.1 200 OK\r\nContent-Encoding: br\r\nContent-Length: 9\r\n\r\n"
    assert exchange(request(method="HEAD"), reply=reply)[0] == reply
