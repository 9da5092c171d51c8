"""What a guest takes from the host's pip settings and certificate files."""

import os

import pytest
import trustme
from pip._internal.models.index import PyPI

from sandbox_kernel.egress import trust
from sandbox_kernel.egress.presets import Preset
from sandbox_kernel.egress.presets import pip as presets
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.policy.rules import Rule


def mirrors(*hosts, port=443):
    return [Rule(host, port, mirror=True) for host in hosts]


def index(host, section="global"):
    return f"[{section}]\nindex-url = https://{host}/simple\n"


DEFAULT = mirrors(PyPI.netloc, PyPI.file_storage_domain)


@pytest.fixture
def pip(tmp_path):
    def read(*texts, trusted=True, **variables):
        paths = [tmp_path / f"{n}.conf" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8")
        return presets.pip([*map(str, paths), str(tmp_path / "absent")], variables, lambda path: trusted)

    return read


def test_files_are_listed_in_the_order_that_pip_reads_them(tmp_path):
    named = tmp_path / "named.conf"
    system = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf"]
    usual = [*system, "/h/.pip/pip.conf", "/h/.config/pip/pip.conf", "/env/pip.conf"]

    def files(**variables):
        return presets.pip_files("/h", "/env", variables)

    assert files() == usual
    assert files(PIP_CONFIG_FILE=str(named)) == [*usual, str(named)]
    named.touch()
    assert files(PIP_CONFIG_FILE=str(named)) == [*system, "/env/pip.conf", str(named)]
    assert files(PIP_CONFIG_FILE=os.devnull) == []
    assert files(XDG_CONFIG_DIRS="/etc/xdg:relative", XDG_CONFIG_HOME="relative") == [*usual[:3], usual[4]]


@pytest.mark.parametrize(
    ("texts", "variables", "winner"),
    [
        ([index("a.test"), index("b.test")], {}, "b.test"),
        ([index("a.test", "install"), index("b.test")], {}, "a.test"),
        ([index("a.test"), index("b.test", "download")], {}, "a.test"),
        ([index("a.test", "install")], {"PIP_INDEX_URL": "https://c.test/simple"}, "c.test"),
        ([index("a.test")], {"PIP_INDEX_URL": ""}, "a.test"),
        (["\ufeff[global]\r\nIndex_URL = https://a.test/simple\r\n"], {}, "a.test"),
    ],
)
def test_the_index_that_pip_would_use_is_the_only_one_allowed(pip, texts, variables, winner):
    assert pip(*texts, **variables) == Preset(mirrors(winner), {"PIP_INDEX_URL": f"https://{winner}/simple"})


def test_an_empty_value_in_a_later_file_clears_an_earlier_one(pip):
    extra = "[global]\nextra-index-url = "
    assert pip(extra + "https://a.test").rules == mirrors("a.test") + DEFAULT
    assert pip(extra + "https://a.test", extra) == Preset(DEFAULT)


def test_the_default_index_is_allowed_only_while_pip_uses_it(pip):
    assert pip() == Preset(DEFAULT)
    assert set(pip(index("a.test"), PIP_EXTRA_INDEX_URL=PyPI.simple_url).rules) == {
        *mirrors("a.test"),
        *DEFAULT,
    }
    assert pip(PIP_INDEX_URL="file:///wheels") == Preset()


def test_a_file_that_a_guest_could_have_written_is_ignored(pip):
    text = index("a.test") + "cert = /ca.pem"
    assert pip(text, trusted=False) == Preset(DEFAULT)
    assert pip(text) == Preset(mirrors("a.test"), {"PIP_INDEX_URL": "https://a.test/simple"}, ca_files=["/ca.pem"])


@pytest.mark.parametrize("port", [None, 8443])
def test_a_mirror_may_have_an_international_name(pip, port):
    preset = pip(index(f"bücher.test:{port}" if port else "bücher.test"))
    assert preset.rules == mirrors("xn--bcher-kva.test", port=port or 443)


def test_passwords_and_queries_stay_on_the_host(pip):
    preset = pip(
        "[global]\nindex-url = https://me:can@ary@a.test/simple\nproxy = http://me:canary@p.test\n"
        "client-cert = /canary.pem\ndefault-timeout = 9\n"
        "find-links =\n  /wheels\n  http://b.test:81/links?token=canary#canary\n",
        PIP_EXTRA_INDEX_URL="https://canary@c.test",
    )
    assert preset == Preset(
        rules=mirrors("a.test", "c.test") + mirrors("b.test", port=81),
        env={
            "PIP_INDEX_URL": "https://a.test/simple",
            "PIP_EXTRA_INDEX_URL": "https://c.test",
            "PIP_FIND_LINKS": "http://b.test:81/links",
            "PIP_TIMEOUT": "9",
        },
        notes=[
            f"pip's credentials for {place} stay on the host, so it may refuse the sandbox."
            for place in ("a.test:443", "c.test:443", "b.test:81")
        ],
    )


@pytest.mark.parametrize(
    "text",
    [index("me:canary@"), index("me:canary/x@a.test"), index("me:canary@[a"), "https://me:canary@a.test"],
)
def test_an_error_quotes_no_password(pip, text):
    with pytest.raises(SandboxError, match="pip config debug") as caught:
        pip(text)
    assert "canary" not in str(caught.value)


def test_a_bundle_gains_each_certificate_once_and_no_private_key(tmp_path):
    authority, both, pipe = trustme.CA(), tmp_path / "both.pem", tmp_path / "pipe"
    certificate, key = authority.cert_pem.bytes(), authority.private_key_pem.bytes()
    both.write_bytes(b"# caf\xe9\n" + key + certificate + key + certificate)
    os.mkfifo(pipe)
    files = [str(path) for path in (tmp_path / "absent", tmp_path, pipe, both)]
    assert trust.bundle(files) == trust.bundle([]) + certificate.decode()
