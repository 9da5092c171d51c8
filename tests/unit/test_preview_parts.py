"""A preview's names, and rewriting a reply that arrives in pieces."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.gateway.ports.preview import PreviewRoute
from sandbox_kernel.gateway.ports.proxy import UrlRewriter
from sandbox_kernel.policy import previews, schema
from sandbox_kernel.policy import settings as files

KEY = previews.new_key("0123abcd")


@settings(derandomize=True, max_examples=200, database=None)
@given(st.lists(st.sampled_from(["http://localhost:80", "ws://localhost:80", "0", "/", "h", "w", " "])), st.data())
def test_where_a_reply_is_cut_makes_no_difference(words, data):
    def rewritten(*pieces):
        rewriter = UrlRewriter(PreviewRoute(SimpleNamespace(port=80), b"", b"https", b"out.test", b"/p", b"/"))
        return b"".join(map(rewriter.feed, pieces)) + rewriter.flush()

    text = "".join(words).encode()
    cut = data.draw(st.integers(0, len(text)))
    assert rewritten(text[:cut], text[cut:]) == rewritten(text) == rewritten(*(bytes([byte]) for byte in text))
    assert rewritten(b"ws://localhost:80 http://localhost:800") == b"wss://out.test/p http://localhost:800"


@pytest.mark.parametrize("route", ["", "ann", "Ann.B@x-y.test/second", "%C3%A9%20%25"])
def test_a_label_holds_the_hubs_route(route):
    found = previews.read_host(f"{previews.label(KEY, route)}.previews.test:8443".upper())
    assert found == previews.PreviewHost(KEY, route, "previews.test")


@pytest.mark.parametrize("label", ["-2e-2e", "a-2f-2e-2e-2fb", "-2fa", "a-2", "a-zz"])
def test_a_label_cannot_lead_out_of_the_users_routes(label):
    assert previews.read_host(f"{KEY}-{label}.previews.test") is None


def test_domains_as_people_write_them():
    def read(written):
        file = schema.parse("sandbox.toml", f'[previews]\ndomain = "{written}"'.encode())
        return files.resolve([file], "default", {}).preview.domain

    assert {read(one) for one in ("P.test", "*.p.test", "https://*.p.test/", " p.test:443")} == {"p.test"}
    assert read("p.test:8443") == "p.test:8443"
    for wrong in ("http://p.test", "p.test/a", "localhost", "10.0.0.1", "p.test:99999", "a b.test", ""):
        with pytest.raises(SandboxError, match=r"previews\.domain"):
            read(wrong)
