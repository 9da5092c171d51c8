"""Presets only download: the decisions, and the proxy that carries them out."""

import gzip
import json
from dataclasses import replace

import pytest

from sandbox_kernel.policy.browser import content_sources
from sandbox_kernel.policy.downloads import MAX_QUERY_BYTES
from sandbox_kernel.policy.hosts import parse_endpoint
from sandbox_kernel.policy.network import NetworkPolicy
from sandbox_kernel.policy.rules import Rule, parse_entry
from tests.support.egress_rig import OK, Rig, status

INDEX = parse_endpoint("a.test:80")
NAMED = Rule("a.test")
GIT = "Content-Type: application/x-git-upload-pack-request"
LFS = "Content-Type: application/vnd.git-lfs+json; charset=utf-8"
JSON = "Content-Type: application/json"
FORM = "Content-Type: application/x-www-form-urlencoded"
FETCH = b"0012command=fetch\n00010032want " + b"a" * 40 + b"\n0009done\n0000"
AUDIT = "/-/npm/v1/security/advisories/bulk"
PATHS = "/api/models/me/model/paths-info/main"


def preset(name="@pip", host="a.test", port=80):
    return Rule(host, port, mirror=True, preset=name)


def rig_with(*rules, **policy):
    rig = Rig()
    rig.policy = NetworkPolicy(rules, **policy)
    return rig


def request(method, path, *headers, body=b"", host="a.test"):
    lines = [f"{method} http://{host}{path} HTTP/1.1", f"Host: {host}", *headers]
    lines += [f"Content-Length: {len(body)}"] if body else []
    return "\r\n".join([*lines, "", ""]).encode() + body


def reply(body, *headers):
    return "\r\n".join(["HTTP/1.1 200 OK", f"Content-Length: {len(body)}", *headers, "", ""]).encode() + body


UPLOADS = {
    "post": ("@pip", request("POST", "/legacy/", body=b"KEY=1")),
    "put": ("@npm", request("PUT", "/name", JSON, body=b"{}")),
    "delete": ("@pip", request("DELETE", "/name")),
    "get with a body": ("@pip", request("GET", "/simple/", body=b"KEY=1")),
    "chunked get": ("@pip", request("GET", "/simple/", "Transfer-Encoding: chunked") + b"1\r\nx\r\n0\r\n\r\n"),
    "method in the query": ("@pip", request("GET", "/x?a=1&%5Fmethod=PUT")),
    "websocket": ("@pip", request("GET", "/", "Connection: Upgrade", "Upgrade: WebSocket")),
    "push advertisement": ("@github", request("GET", "/r.git/info/refs?service=git%2Dreceive-pack")),
    "push": ("@github", request("POST", "/r.git/git-receive-pack", GIT, body=b"0000")),
    "no fetch in the body": ("@pip", request("POST", "/git-upload-pack", GIT, body=b"0009KEY=1")),
    "fetch cut short": ("@pip", request("POST", "/git-upload-pack", GIT, body=b"00ffwant 1")),
    "fetch of another type": ("@pip", request("POST", "/git-upload-pack", FORM, body=FETCH)),
    "fetch of two types": ("@pip", request("POST", "/git-upload-pack", f"{GIT};", FORM, body=FETCH)),
    "fetch in the query": ("@pip", request("POST", "/legacy/?/git-upload-pack", GIT, body=FETCH)),
    "fetch after a parameter": ("@pip", request("POST", "/legacy;/git-upload-pack", GIT, body=FETCH)),
    "more after the gzip": (
        "@pip",
        request("POST", "/git-upload-pack", GIT, "Content-Encoding: gzip", body=gzip.compress(FETCH) + b"KEY=1"),
    ),
    "lfs upload": ("@github", request("POST", "/info/lfs/objects/batch", LFS, body=b'{"operation": "upload"}')),
    "lfs both ways": (
        "@github",
        request("POST", "/objects/batch", LFS, body=b'{"operation": "upload", "operation": "download"}'),
    ),
    "audit of another preset": ("@pip", request("POST", AUDIT, JSON, body=b"{}")),
    "audit that is no json": ("@npm", request("POST", AUDIT, JSON, body=b"KEY=1")),
    "audit nested deeply": ("@npm", request("POST", AUDIT, JSON, body=b'{"a":' + b"[" * 100_000)),
    "audit that unpacks too far": (
        "@npm",
        request("POST", AUDIT, JSON, "Content-Encoding: gzip", body=gzip.compress(b"{%s}" % (b" " * MAX_QUERY_BYTES))),
    ),
    "commit": ("@huggingface", request("POST", "/api/models/me/model/commit/main", JSON, body=b"{}")),
    "paths-info with more": ("@huggingface", request("POST", PATHS, FORM, body=b"paths=a&_method=PUT")),
}
READS = {
    "get": ("@pip", request("GET", "/simple/x/?a=1", "Range: bytes=0-9")),
    "fetch advertisement": ("@github", request("GET", "/r.git/info/refs?service=git-upload-pack")),
    "fetch": ("@cargo", request("POST", "/r.git/git-upload-pack", GIT, body=FETCH)),
    "packed fetch": (
        "@github",
        request("POST", "/r.git/git-upload-pack", GIT, "Content-Encoding: gzip", body=gzip.compress(FETCH)),
    ),
    "lfs download": ("@github", request("POST", "/info/lfs/objects/batch", LFS, body=b'{"operation":"download"}')),
    "audit": ("@npm", request("POST", f"/npm{AUDIT}", JSON, body=b'{"left-pad": ["1.0.0"]}')),
    "paths-info": ("@huggingface", request("POST", PATHS, FORM, body=b"paths=a&paths=b&expand=True")),
}


@pytest.mark.parametrize("case", UPLOADS)
def test_an_upload_reaches_a_presets_host_only_once_that_is_named(case):
    name, sent = UPLOADS[case]
    rig = rig_with(preset(name))
    answer = rig.proxy(sent)
    assert (status(answer), rig.upstream, rig.refusals) == (403, [b""], ["download_only"])
    assert f"because {name} allows only downloads. To allow it, run `jupyter sandbox net allow SANDBOX a.test`" in (
        answer.decode()
    )
    named = rig_with(preset(name), NAMED)
    assert status(named.proxy(sent)) == 200
    assert named.upstream[0].startswith(sent.split()[0]) and not named.refusals


@pytest.mark.parametrize("case", READS)
def test_a_read_passes_whole(case):
    name, sent = READS[case]
    rig = rig_with(preset(name))
    assert status(rig.proxy(sent)) == 200
    head, _, body = sent.replace(b"http://a.test", b"").partition(b"\r\n\r\n")
    assert set(head.split(b"\r\n")) <= set(rig.upstream[0].split(b"\r\n"))
    assert rig.upstream[0].endswith(b"\r\n\r\n" + body) and not rig.refusals


def test_a_chunked_fetch_passes_and_one_past_the_limit_does_not():
    head = request("POST", "/r.git/git-upload-pack", GIT, "Transfer-Encoding: chunked")
    rig = rig_with(preset())
    assert status(rig.proxy(head, b"%x\r\n%s\r\n0\r\n\r\n" % (len(FETCH), FETCH))) == 200
    assert rig.upstream[0].endswith(FETCH) and b"chunked" not in rig.upstream[0]
    answer = rig.proxy(request("POST", "/r.git/git-upload-pack", GIT, body=b"0000" * (MAX_QUERY_BYTES // 4 + 1)))
    assert b"a POST request of more than 4 MiB was not sent" in answer and rig.upstream[1] == b""


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("Authorization: Bearer mine", True),
        ("Cookie: session=mine", True),
        ("Private-Token: mine", True),
        ("X-JFrog-Art-Api: mine", True),
        ("X-HTTP-Method-Override: mine", False),
        ("X-Forwarded-Host: mine", False),
    ],
)
def test_a_read_goes_on_without_the_guests_own_login(line, told):
    rig = rig_with(preset())
    assert status(rig.proxy(request("GET", "/", line))) == 200
    assert b"mine" not in rig.upstream[0] and rig.refusals == ["download_only"] * told
    named = rig_with(preset(), NAMED)
    named.proxy(request("GET", "/", line))
    assert line.encode() in named.upstream[0]


def lfs_grant(action):
    return json.dumps({"objects": [{"actions": {action: {"header": {"Authorization": "Bearer given"}}}}]}).encode()


BATCH = request("POST", "/objects/batch", LFS, body=b'{"operation":"download"}')
XET = b'{"accessToken": "given"}'


@pytest.mark.parametrize(
    ("asking", "answer", "passes"),
    [
        (BATCH, reply(lfs_grant("download")), True),
        (BATCH, reply(gzip.compress(lfs_grant("download")), "Content-Encoding: gzip"), True),
        (BATCH, reply(lfs_grant("upload")), False),
        (request("GET", "/api/models/me/model/xet-read-token/main"), reply(XET), True),
        (request("GET", "/me/model/resolve/main/x"), reply(b"", "X-Xet-Access-Token: given"), True),
        (request("GET", "/me/model/resolve/main/api/models/a/b/xet-read-token/main"), reply(XET), False),
        (request("GET", "/me/model/raw/main/objects/batch"), reply(lfs_grant("download")), False),
    ],
)
def test_a_token_that_the_service_hands_out_is_good_for_its_presets_hosts(asking, answer, passes):
    rig = rig_with(preset("@huggingface"), preset("@huggingface", "storage.test"), preset("@pip", "other.test"))
    rig.reply = answer
    rig.proxy(
        asking, *(request("GET", "/", "Authorization: Bearer given", host=h) for h in ("storage.test", "other.test"))
    )
    assert sorted(b"given" in seen for seen in rig.upstream) == [False, False, passes]
    assert not any(b"other.test" in seen and b"given" in seen for seen in rig.upstream)


def test_a_hub_that_is_named_may_have_handed_out_any_token():
    hub = preset("@huggingface", port=443), preset("@huggingface", "storage.test")
    rig = rig_with(*hub, NAMED)
    rig.proxy(request("GET", "/", "Authorization: Bearer unseen", host="storage.test"))
    assert b"unseen" in rig.upstream[0]
    assert status(rig.proxy(request("PUT", "/", host="storage.test"))) == 403


def test_only_the_hosts_own_cookies_go_back():
    rig = rig_with(preset())
    rig.reply = reply(b"", "Set-Cookie: balancer=7; Path=/")
    rig.proxy(request("GET", "/first"), request("GET", "/second", "Cookie: session=mine; balancer=7"))
    (second,) = (seen for seen in rig.upstream if b"/second" in seen)
    assert b"Cookie: balancer=7\r\n" in second and b"mine" not in second


@pytest.mark.parametrize("target", ["a.test:8080", "11.0.0.1:8080"])
def test_a_tunnel_to_a_mirror_carries_only_downloads_for_that_host(target):
    rule = parse_entry(target)
    mirror = replace(rule, mirror=True, preset="@pip")
    get, post = (f"{method} / HTTP/1.1\r\nHost: {target}\r\n\r\n".encode() for method in ("GET", "POST"))
    for sent in (b"KEY=1\r\n\r\n", post, b"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"):
        rig = rig_with(mirror)
        rig.tunnel(target, sent)
        assert rig.upstream == [b""] and len(rig.refusals) == 1
    assert rig_with(mirror).tunnel(target, get) == OK
    assert rig_with(mirror, rule).tunnel(target, b"KEY=1\r\n\r\n") == OK


def test_a_ceiling_or_a_parent_with_only_the_preset_holds_a_named_host_to_downloads():
    both = (preset(), NAMED)
    for limit, reason in (("ceilings", "above_ceiling"), ("parent", "above_parent")):
        for rules, expected in (((preset(),), reason), (both, None)):
            policy = NetworkPolicy([NAMED], **{limit: [rules] if limit == "ceilings" else NetworkPolicy(rules)})
            assert policy.check_name(INDEX) is None
            assert getattr(policy.check_upload(INDEX), "reason", None) == expected
    assert NetworkPolicy([preset()], parent=NetworkPolicy(both)).check_upload(INDEX).reason == "download_only"


def test_naming_a_presets_host_is_a_change_unless_the_ceiling_makes_it_useless():
    rule = Rule("a.test", 80)
    assert not NetworkPolicy([preset()]).is_decided(rule)
    assert NetworkPolicy([preset(), NAMED]).is_decided(rule)
    assert NetworkPolicy([preset()], ceilings=[[preset()]]).check_widening(rule).reason == "above_ceiling"
    assert NetworkPolicy([], ceilings=[[preset()]]).check_widening(rule) is None


def test_a_connection_that_could_upload_is_cut_when_only_the_preset_is_left():
    async def use(gate):
        connection = await gate.open(INDEX)
        gate.enforce()
        stayed = connection in gate.connections
        gate.policy = NetworkPolicy([preset()])
        gate.enforce()
        connection_is_left = connection in gate.connections
        connection.close()
        return stayed, connection_is_left

    assert rig_with(preset(), NAMED).run(use) == (True, False)
    assert rig_with(preset()).run(use) == (True, True)


def test_a_browser_gets_no_host_that_is_only_for_downloads():
    of_preset = Rule("a.test", 443, preset="@cargo")
    assert content_sources(NetworkPolicy([of_preset])) == []
    assert content_sources(NetworkPolicy([NAMED], ceilings=[[of_preset]])) == []
    assert content_sources(NetworkPolicy([NAMED], ceilings=[[NAMED]])) == ["https://a.test:443"]
