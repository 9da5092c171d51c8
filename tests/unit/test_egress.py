"""Network decisions, the dialer and the proxy."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.egress import forwarding, gate, proxy
from sandbox_kernel.egress.dialer import Blocked
from sandbox_kernel.policy.hosts import Endpoint, parse_endpoint
from sandbox_kernel.policy.network import NetworkPolicy, read_proxy
from sandbox_kernel.policy.rules import Rule, parse_entry
from sandbox_kernel.wire.http import MAX_HEAD_BYTES
from tests.support.egress_rig import (
    CONNECTED,
    METADATA,
    OK,
    OTHER,
    OWN,
    PRIVATE,
    PUBLIC,
    Rig,
    client_hello,
    head,
    rules,
    status,
)


@pytest.mark.parametrize(
    ("target", "reason", "policy", "twin"),
    [
        ("a.test:443", "not_allowed", {"allow": ""}, {"allow": "a.test"}),
        ("a.test:22", "not_allowed", {"allow": "a.test *"}, {"allow": "a.test:22"}),
        ("a.test:443", "not_allowed", {"allow": "*.a.test"}, {"allow": "*.test"}),
        ("a.test:443", "not_allowed", {"allow": PUBLIC}, {"allow": "*"}),
        (f"{PUBLIC}:443", "not_allowed", {"allow": "*"}, {"allow": PUBLIC}),
        ("A.TEST.:443", "denied", {"deny": "a.test"}, {"deny": "a.test:80"}),
        ("a.test:22", "denied", {"allow": "~a.test:22", "deny": "*.test"}, {"deny": "*.a.test"}),
        (f"[::ffff:{PUBLIC}]:80", "denied", {"allow": PUBLIC, "deny": "11.0.0.0/8"}, {"deny": OTHER}),
        ("a.test:443", "above_ceiling", {"ceilings": [""]}, {"ceilings": ["*"]}),
        ("a.test:443", "above_ceiling", {"ceilings": ["*", "b.test"]}, {"ceilings": ["*", "*.test"]}),
        ("a.test:443", "not_allowed", {"allow": "", "ceilings": ["*"]}, {"allow": "a.test"}),
        ("b.test:80", "not_allowed", {"routes": {"b.test:80": f"{PUBLIC}:80"}}, {"allow": "b.test"}),
    ],
)
def test_a_refused_name_is_neither_looked_up_nor_dialled(target, reason, policy, twin):
    refused, allowed = Rig(**policy), Rig(**policy | twin)
    assert (refused.dial(target), refused.lookups, refused.dialled) == (reason, [], [])
    assert (allowed.dial(target), allowed.dialled) == ("connected", [(PUBLIC, parse_endpoint(target).port)])


def test_localhost_is_the_sandbox_unless_a_mirror_is_there():
    endpoint = Endpoint("localhost", 80)
    assert NetworkPolicy([Rule("*")]).check_name(endpoint).reason == "localhost"
    assert NetworkPolicy([Rule("localhost", 80, mirror=True)]).check_name(endpoint) is None


@pytest.mark.parametrize("target", ["a.test:443", "a.test:22", "10.0.0.5:80", "[fd00::1]:5432"])
def test_the_rule_in_a_hint_allows_what_was_refused(target):
    endpoint = parse_endpoint(target)
    entry = NetworkPolicy().check_name(endpoint).hint.split('"')[1]
    assert NetworkPolicy([parse_entry(entry)]).check_name(endpoint) is None


@pytest.mark.parametrize(
    ("answer", "reason", "policy", "twin"),
    [
        (PRIVATE, "private_address", {"allow": "*"}, {"allow": "* 10.0.0.0/8"}),
        (PRIVATE, "private_address", {"allow": f"a.test {PRIVATE}:22"}, {"allow": f"a.test {PRIVATE}:443"}),
        (PRIVATE, "private_address", {"allow": "a.test ~b.test"}, {"allow": "~a.test"}),
        (PRIVATE, "private_address", {"allow": "~a.test", "ceilings": ["*"]}, {"ceilings": ["~a.test"]}),
        (PRIVATE, "denied", {"allow": "~a.test", "deny": "10.0.0.0/8"}, {"deny": ""}),
        ("::1", "private_address", {}, {"allow": "~a.test"}),
        (OWN, "private_address", {}, {"allow": "~a.test"}),
        (f"::ffff:{OWN}", "private_address", {}, {"answers": [f"::ffff:{PUBLIC}"]}),
        (METADATA, "private_address", {"allow": "~a.test"}, {"answers": [PRIVATE]}),
        (PUBLIC, "denied", {"deny": "11.0.0.0/8"}, {"deny": "12.0.0.0/8"}),
    ],
)
def test_a_refused_address_is_not_dialled(answer, reason, policy, twin):
    policy = {"answers": [answer], **policy}
    refused, allowed = Rig(**policy), Rig(**policy | twin)
    assert (refused.dial("a.test:443"), refused.lookups, refused.dialled) == (reason, ["a.test"], [])
    assert allowed.dial("a.test:443") == "connected"
    assert allowed.dialled == [(allowed.answers[0].removeprefix("::ffff:"), 443)]


def test_each_connection_has_one_lookup_and_its_own_vetting():
    rig = Rig(answers=[PUBLIC, PRIVATE])
    assert [rig.dial("a.test:80"), rig.dial("a.test:80")] == ["connected", "private_address"]
    assert (rig.lookups, rig.dialled) == (["a.test"] * 2, [(PUBLIC, 80)])


@pytest.mark.parametrize("last_is_down", [False, True])
def test_fallback_alternates_families_and_skips_private_answers(last_is_down):
    order = [PUBLIC, "2003::1", OTHER]
    rig = Rig(answers=[f"{PUBLIC} {OTHER} {PRIVATE} {PUBLIC} 2003::1"], down=order[: 2 + last_is_down])
    failure = "a.test:80 could not be reached: Connection refused"
    assert rig.dial("a.test:80") == (failure if last_is_down else "connected")
    assert rig.dialled == [(address, 80) for address in order]


def test_a_route_serves_its_own_port_only():
    rig = Rig(routes={"a.test:443": f"{PRIVATE}:8443"}, answers=[PRIVATE])
    assert (rig.dial("a.test:443"), rig.lookups) == ("connected", [])
    assert (rig.dial("a.test:80"), rig.dialled) == ("private_address", [(PRIVATE, 8443)])


def test_a_request_is_written_anew_with_the_checked_host():
    rig = Rig("a.test:8080")
    rig.reply = b"HTTP/1.1 200 OK\r\nConnection: X-Hop\r\nX-Hop: 1\r\nContent-Length: 2\r\n\r\nhi"
    hops = ("Proxy-Authorization: x", "Connection: X-Hop", "X-Hop: 1", "Upgrade: h2c", "X-Kept: 1")
    assert rig.proxy(head("HTTP://A.Test.:8080?q=1", *hops)) == OK
    assert rig.upstream == [b"GET /?q=1 HTTP/1.1\r\nHost: a.test:8080\r\nX-Kept: 1\r\nConnection: close\r\n\r\n"]


@pytest.mark.parametrize(
    ("header", "body"),
    [("Content-Length: 4", b"body"), ("Transfer-Encoding: chunked", b"1\r\nb\r\n0\r\n\r\n")],
)
def test_a_body_keeps_its_framing_even_when_listed_as_hop_by_hop(header, body):
    rig = Rig()
    rig.until = body
    listed = "Connection: Content-Length, Transfer-Encoding"
    assert rig.proxy(head("http://a.test/", listed, header, method="POST"), body) == OK
    expected = f"POST / HTTP/1.1\r\nHost: a.test\r\n{header}\r\nConnection: close\r\n\r\n"
    assert rig.upstream == [expected.encode() + body]


def test_a_redirect_is_passed_on_and_the_next_request_gets_its_own_decision():
    rig = Rig()
    rig.reply = b"HTTP/1.1 302 Found\r\nLocation: http://b.test/\r\nContent-Length: 0\r\n\r\n"
    received = rig.proxy(head("http://a.test/") * 2 + head("http://b.test/"))
    assert received.startswith(rig.reply * 2 + b"HTTP/1.1 403 Blocked by the sandbox: b.test:80 is not in")
    assert (rig.lookups, len(rig.upstream)) == (["a.test"] * 2, 2)


@pytest.mark.parametrize("allowed", [True, False])
def test_connect_and_plain_tunnels_carry_bytes_only_when_allowed(allowed):
    rig = Rig("a.test:22" if allowed else "a.test")
    rig.until, rig.reply = b"late", b"\0answer"
    received = rig.proxy(head("a.test:22", method="CONNECT") + b"early ", b"late")
    direct = rig.tunnel("a.test:22", b"early late")
    if allowed:
        assert (received, direct) == (CONNECTED + rig.reply, rig.reply)
        assert rig.upstream == [b"early late"] * 2
    else:
        assert (status(received), direct, rig.lookups, rig.dialled) == (403, b"", [], [])


@pytest.mark.parametrize(
    "request_bytes",
    [
        *(head(f"http://{host}/") for host in ("2130706433", "0177.0.0.1", "0x7f.1", "127.1", "[a.test]", "")),
        *(head(f"http://a.test{c}b.test/") for c in ("\0", "%00", "@", ":80@", "\\", "..", "\xfc", " ")),
        *(head(target, method="CONNECT") for target in ("a.test", "a.test:+443", "a.test:443/", "127.1:80")),
        *(head(target) for target in ("/", "https://a.test/", "a.test:80", "http://a.test#.b.test/")),
        head("http://a.test/", "Content-Length: 5", "Transfer-Encoding: chunked") + b"0\r\n\r\n",
        head("http://a.test/", "Content-Length: 1", "Content-Length: 2"),
        head("http://a.test/", "Content-Length: -1"),
        head("http://a.test/", "Content-Length : 0"),
        head("http://a.test/", "Host: a.test"),
        b"\x16\x03\x01\x02\x00\x01",
    ],
)
def test_a_malformed_request_ends_the_connection_with_400(request_bytes):
    rig, valid = Rig("*"), head("http://a.test/")
    assert (status(rig.proxy(request_bytes + valid)), rig.lookups, rig.dialled) == (400, [], [])
    assert rig.proxy(valid) == OK


@pytest.mark.parametrize(
    "request_bytes",
    [
        head("http://a.test/", "Transfer-Encoding: chunked", method="POST") + b"1\r\nxXX0\r\n\r\n",
        head("http://a.test/", "Transfer-Encoding: chunked", method="POST") + b"zz\r\n",
        head("a.test:80", "Content-Length: 1", method="CONNECT") + b"x",
    ],
)
def test_a_malformed_body_smuggles_no_second_request(request_bytes):
    rig = Rig()
    rig.until = b"second"
    assert status(rig.proxy(request_bytes + head("http://a.test/second"))) == 400
    assert [seen for seen in rig.upstream if b"second" in seen] == []
    assert rig.proxy(head("http://a.test/second")) == OK


@pytest.mark.parametrize(("size", "code", "dials"), [(MAX_HEAD_BYTES // 2, 200, 1), (MAX_HEAD_BYTES * 2, 431, 0)])
def test_the_head_is_bounded(size, code, dials):
    rig, data = Rig(), head("http://a.test/", "X: " + "x" * size)
    assert status(rig.proxy(*(data[n : n + 4096] for n in range(0, len(data), 4096)))) == code
    assert len(rig.dialled) == dials


def test_a_stalled_client_is_dropped(monkeypatch):
    monkeypatch.setattr(proxy, "HEAD_TIMEOUT", 0.01)
    monkeypatch.setattr(forwarding, "BODY_TIMEOUT", 0.01)
    rig, request = Rig(), head("http://a.test/")
    assert (status(rig.proxy(request[:-1], stall=True)), rig.dialled) == (408, [])
    assert rig.proxy(request, stall=True) == OK
    rig.until = b"whole"
    assert status(rig.proxy(head("http://a.test/", "Content-Length: 5", method="POST"), b"wh", stall=True)) == 408


@pytest.mark.parametrize(
    ("answer", "reply", "says"),
    [
        (None, OK, b"its name was not found"),
        ("", OK, b"its name has no address"),
        (PUBLIC, b"", b"did not give a complete HTTP reply"),
        (PUBLIC, b"SSH-2.0\r\n\r\n", b"did not give a complete HTTP reply"),
    ],
)
def test_an_upstream_failure_is_a_502_with_its_cause(answer, reply, says):
    rig = Rig(answers=[answer])
    rig.reply = reply
    received = rig.proxy(head("http://a.test/"))
    assert status(received) == 502
    assert received.endswith(says + b".\n")


def test_a_truncated_reply_is_not_made_to_look_complete():
    rig = Rig()
    rig.reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"
    assert rig.proxy(head("http://a.test/")) == rig.reply


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.sampled_from(["", "x", "X-1", "_y.z"]) | st.text("xX1.\0\t%@\\[]:\xfc", max_size=4),
    st.sampled_from([".a.test", ".A.Test.", "a.test", ".a.test.b.test", ".a.test..", ".a.test%00"]),
)
def test_the_resolver_gets_exactly_the_name_that_matched(prefix, suffix):
    rig, name = Rig("*.a.test"), (prefix + suffix).lower().removesuffix(".")
    labels = name.split(".")
    well_formed = all(label and set(label) <= set("abestxyz1-_") for label in labels)
    matches = well_formed and len(labels) > 2 and labels[-2:] == ["a", "test"]
    received = rig.proxy(head(f"{prefix}{suffix}:443", method="CONNECT"))
    assert (received == CONNECTED, rig.lookups) == (matches, [name] if matches else [])


def test_one_connection_more_than_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(gate, "MAX_CONNECTIONS", 2)

    async def use(opener):
        opened = [await opener.open(Endpoint("a.test", 443)) for _ in range(2)]
        with pytest.raises(Blocked):
            await opener.open(Endpoint("a.test", 443))
        opened.pop().close()
        for connection in (*opened, await opener.open(Endpoint("a.test", 443))):
            connection.close()

    rig = Rig()
    rig.run(use)
    assert (rig.refusals, len(rig.dialled)) == (["too_many"], 3)


def test_a_new_deny_rule_for_an_address_cuts_the_name_that_led_there():
    async def use(opener):
        one, other = [await opener.open(Endpoint("a.test", 443)) for _ in range(2)]
        opener.policy = replace(opener.policy, revoked=rules(PUBLIC))
        assert opener.enforce() == 1
        with pytest.raises(ConnectionAbortedError):
            await one.write(b"cut")
        await other.write(b"kept")
        other.close()

    rig = Rig(answers=[PUBLIC, OTHER])
    rig.run(use)
    assert sorted(rig.upstream) == [b"", b"kept"]


def behind_a_proxy(**options):
    rig = Rig(**options)
    proxy = replace(read_proxy("http://me:p%40ss@proxy.test:3128"), bypassed=rules("inside.test"))
    rig.policy = replace(rig.policy, upstream=proxy)
    return rig


def test_an_upstream_proxy_gets_only_allowed_hosts_and_only_our_credentials():
    rig, hello = behind_a_proxy(allow="a.test inside.test"), client_hello("a.test")
    assert (status(rig.proxy(head("b.test:443", method="CONNECT"))), rig.dialled) == (403, [])
    assert rig.proxy(head("http://a.test/", "Proxy-Authorization: guests")) == OK
    rig.reply = b"HTTP/1.1 200 OK\r\nVia: private\r\n\r\n"
    assert rig.proxy(head("a.test:443", method="CONNECT"), hello) == CONNECTED
    login = b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    assert rig.upstream == [
        b"GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n" + login,
        b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n" + login + hello,
    ]
    assert rig.dial("inside.test:443") == "connected"
    assert (rig.lookups, [port for _, port in rig.dialled]) == (["proxy.test"] * 2 + ["inside.test"], [3128, 3128, 443])


@pytest.mark.parametrize("request_bytes", [head("a.test:443", method="CONNECT"), head("http://a.test/")])
def test_an_upstream_proxys_refusal_stays_outside_and_nothing_goes_around_it(request_bytes):
    rig = behind_a_proxy()
    rig.reply = b"HTTP/1.1 407 No\r\nProxy-Authenticate: Basic realm=private\r\nContent-Length: 7\r\n\r\nprivate"
    received = rig.proxy(request_bytes)
    assert (status(received), b"private" in received, b"network.proxy" in received) == (502, False, True)
    down = behind_a_proxy(down=[PUBLIC])
    assert (status(down.proxy(request_bytes)), down.dialled) == (502, [(PUBLIC, 3128)])


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ({"routes": {"a.test:443": f"{PRIVATE}:443"}}, {"routes": {}}),
        ({"allow": f"a.test {PRIVATE}"}, {"allow": rules("a.test")}),
    ],
)
def test_taking_away_the_way_to_a_private_address_cuts_its_connections(before, change):
    async def use(opener):
        await opener.open(Endpoint("a.test", 443))
        kept = opener.enforce()
        opener.policy = replace(opener.policy, **change)
        return kept, opener.enforce()

    assert Rig(answers=[PRIVATE], **before).run(use) == (0, 1)
