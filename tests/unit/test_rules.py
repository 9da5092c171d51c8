"""Units, hosts, address ranges and the rules written with them."""

import re
from ipaddress import ip_address, ip_network

import pytest

from sandbox_kernel.policy.hosts import AddressClass, Endpoint, classify, parse_endpoint, parse_host
from sandbox_kernel.policy.rules import Rule, parse_entry
from sandbox_kernel.policy.values import parse_duration, parse_size
from sandbox_kernel.text import format_size

LONGEST_NAME = ".".join(["a" * 63] * 3 + ["b" * 61])


def test_sizes_and_times_read_as_people_type_them():
    sizes = {
        "512M": 512 << 20,
        "4 GB": 4 * 10**9,
        " 4GiB ": 4 << 30,
        "1.5gi": 3 << 29,
        "7b": 7,
        "1T": 1 << 40,
    }
    times = {"20m": 1200, "1h30m": 5400, "1 Hour 5 secs": 3605, "250ms": 0.25, "1.5d": 129600}
    shown = {0: "0B", 1023: "1023B", 1024: "1KiB", 3 << 29: "1.5GiB", 1 << 40: "1TiB"}
    assert {text: parse_size(text) for text in sizes} == sizes
    assert {text: parse_duration(text) for text in times} == times
    assert {size: format_size(size) for size in shown} == shown


@pytest.mark.parametrize(
    ("parse", "value", "says"),
    [
        (parse_size, 4, 'needs a unit, as in "4GiB"'),
        (parse_duration, "30", 'needs a unit, as in "30s"'),
        (parse_duration, "0s", "more than zero"),
        *((parse_size, bad, "not a size") for bad in ("", "-1G", "1e3M", "4X", "1_0G", "9" * 16 + "G", True)),
        *((parse_duration, bad, "not a time") for bad in ("", "-5s", "5 weeks", "1h30", "1s" * 50)),
    ],
)
def test_bad_sizes_and_times_say_what_is_wrong(parse, value, says):
    with pytest.raises(ValueError, match=says):
        parse(value)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("A.Test.:1", "a.test", 1),
        ("_x-1.9.test:65535", "_x-1.9.test", 65535),
        (f"{LONGEST_NAME}:80", LONGEST_NAME, 80),
        ("10.0.0.1:80", ip_address("10.0.0.1"), 80),
        ("[2001:DB8::1]:443", ip_address("2001:db8::1"), 443),
        ("[::ffff:10.0.0.1]:80", ip_address("10.0.0.1"), 80),
    ],
)
def test_an_endpoint_has_one_form(text, host, port):
    assert parse_endpoint(text) == parse_endpoint(str(Endpoint(host, port))) == Endpoint(host, port)


@pytest.mark.parametrize(
    "text",
    [
        *(f"a{character}b.test" for character in "\0\r\n\t %@\\/*:ü\N{KELVIN SIGN}"),
        *("", ".", "a.test\n", "a..test", ".a.test", "a.test..", "a" * 64 + ".test", LONGEST_NAME + "b"),
        *("[a.test]", "[10.0.0.1]", "[fe80::1%eth0]", "::1", "[::1"),
        *("2130706433", "0177.0.0.1", "0x7f.0.0.1", "0X7F000001", "127.1", "a.test.1", "a.0x", "1.2.3.256"),
    ],
)
def test_an_ambiguous_host_is_refused_in_printable_words(text):
    with pytest.raises(ValueError, match=r"is (not|neither)") as caught:
        parse_host(text)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("port", ["", ":", ":+443", ":4_43", ":0", ":65536", ": 80", ":80\n", ":٤٤٣"])
def test_a_port_is_plain_digits_in_range(port):
    with pytest.raises(ValueError, match="a port"):
        parse_endpoint(f"a.test{port}")


RANGES = {
    AddressClass.PRIVATE: """10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 172.16.0.0/12 192.168.0.0/16 192.0.2.0/24
        198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 ::1/128 fc00::/7 2001:db8::/32 3fff::/20
        ::ffff:10.0.0.0/104""",
    AddressClass.SPECIAL: """0.0.0.0/8 169.254.0.0/16 192.0.0.0/24 192.88.99.0/24 224.0.0.0/4 240.0.0.0/4
        100.100.100.200/32 168.63.129.16/32 ::/96 ::ffff:169.254.0.0/112 64:ff9b::/96 64:ff9b:1::/48 1000::/4
        2001::/23 2002::/16 4000::/2 fd00:ec2::/32 fe80::/10 fec0::/10 ff00::/8""",
    # The neighbours of the ranges above.
    AddressClass.PUBLIC: """1.0.0.0/8 9.0.0.0/8 11.0.0.0/8 100.63.0.0/16 100.128.0.0/16 126.0.0.0/8 128.0.0.0/8
        169.253.0.0/16 169.255.0.0/16 172.15.0.0/16 172.32.0.0/16 192.0.1.0/24 192.0.3.0/24 192.167.0.0/16
        192.169.0.0/16 198.17.0.0/16 198.20.0.0/16 223.0.0.0/8 2000::/16 2001:200::/23 2001:db9::/32
        2003::/16 3fff:f000::/20 ::ffff:11.0.0.0/104""",
}


@pytest.mark.parametrize(("block", "reach"), [(b, r) for r, blocks in RANGES.items() for b in blocks.split()])
def test_both_ends_of_each_range(block, reach):
    assert (classify(ip_network(block)[0]), classify(ip_network(block)[-1])) == (reach, reach)


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        (" A.Test. ", Rule("a.test")),
        ("a.test:22", Rule("a.test", 22)),
        ("*.a.test:8443", Rule("*.a.test", 8443)),
        ("*", Rule("*")),
        ("*:22", Rule("*", 22)),
        ("*.Bücher.test:81", Rule("*.xn--bcher-kva.test", 81)),
        ("10.0.0.5", Rule(ip_network("10.0.0.5/32"))),
        ("10.1.0.0/16:5432", Rule(ip_network("10.1.0.0/16"), 5432)),
        ("[fd00::1]:22", Rule(ip_network("fd00::1/128"), 22)),
        ("[fd00::]/8", Rule(ip_network("fd00::/8"))),
        ("HTTPS://a.test/", Rule("a.test", 443)),
        ("http://a.test:8080", Rule("a.test", 8080)),
        ("ssh://a.test", Rule("a.test", 22)),
        (" @PIP", "@pip"),
    ],
)
def test_each_form_of_rule_reads_and_prints_back(text, entry):
    assert parse_entry(text) == parse_entry(str(entry)) == entry


@pytest.mark.parametrize(
    ("text", "says"),
    [
        *((text, "the one wildcard form is '*.a.test'") for text in ("*a.test", ".a.test", "x.*.a.test")),
        ("https://a.test/simple", "write 'a.test:443'"),
        ("https://a.test?x=1", "write 'a.test:443'"),
        ("a.test/simple", "write 'a.test'"),
        ("ftp://a.test", "write 'a.test:PORT'"),
        ("fd00::/8", "write '[fd00::]/8'"),
        ("10.1.2.3/16", "write '10.1.0.0/16'"),
        ("10.0.0.0/33", "from 0 to 32"),
        ("*.10.0.0.1", "a range of addresses"),
        ("@pipp", "Did you mean '@pip'?"),
        ("https://me:pw@a.test", "write the host alone"),
        *((text, "[network.routes]") for text in ("localhost:80", "app.localhost", "http://LOCALHOST.")),
        *((text, "not a host name") for text in ("", "a.test b.test", "a|b.test", "\N{SNOWMAN}.test")),
        pytest.param("a" * 2001, "too long", id="long"),
    ],
)
def test_a_bad_rule_gets_its_correction(text, says):
    with pytest.raises(ValueError, match=re.escape(says)):
        parse_entry(text)


@pytest.mark.parametrize(
    ("rule", "covered", "denied_only", "outside"),
    [
        ("a.test", "a.test:80 a.test:443", "a.test:22", "x.a.test:80 xa.test:80"),
        ("a.test:22", "a.test:22", "", "a.test:443"),
        ("*.a.test", "x.a.test:80 x.y.a.test:80", "", "a.test:80 xa.test:80 a.test.b.test:80"),
        ("*", "a.test:443", "a.test:25 11.0.0.1:443 [2003::1]:443", ""),
        ("10.0.0.0/8", "10.0.0.0:80 [::ffff:10.9.9.9]:80", "10.0.0.1:22", "11.0.0.0:80 [::1]:80 a.test:80"),
    ],
)
def test_what_a_rule_allows_and_what_it_denies(rule, covered, denied_only, outside):
    groups = {(True, True): covered, (False, True): denied_only, (False, False): outside}
    expected = {parse_endpoint(text): verdict for verdict, texts in groups.items() for text in texts.split()}
    rule = parse_entry(rule)
    assert {endpoint: (rule.allows(endpoint), rule.denies(endpoint)) for endpoint in expected} == expected
