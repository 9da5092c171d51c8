"""The allowlist, with real clients against local servers, on every engine."""

import importlib.util
import os

import pytest
import trustme

from tests.support.web import Site

FETCH = """
import urllib.request, urllib.error
def fetch(url):
    try:
        return urllib.request.urlopen(url, timeout=30).read().decode()
    except urllib.error.URLError as error:
        return str(error)
"""


@pytest.fixture
def authority(engine_world):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(engine_world.home / "ca.pem")
    return authority


def test_only_allowed_names_and_ports_are_reached(engine_world, authority):
    with Site(authority.issue_cert("a.test", "b.test")) as secure, Site() as plain:
        routes = {
            "a.test:443": secure,
            "b.test:443": secure,
            "a.test:80": plain,
            "a.test:81": plain,
            "b.test:80": plain,
        }
        lines = [f'"{name}" = "127.0.0.1:{site.port}"' for name, site in routes.items()]
        engine_world.configure(
            "\n".join(['[network]\nca_file = "~/ca.pem"\n[network.routes]', *lines]), allow_net=["a.test"]
        )
        kernel = engine_world.kernel()
        kernel.ok(FETCH)
        for url in ("https://b.test/", "http://b.test/", "http://a.test:81/"):
            assert "is not in allow_net" in kernel.value(f"fetch({url!r})")
        assert (secure.seen, plain.seen) == ([], [])
        assert [kernel.value(f"fetch({url!r})") for url in ("https://a.test/", "http://a.test/")] == ["hello"] * 2
        secure.pages["/big"] = plain.pages["/big"] = b"x" * 20_000_000
        assert kernel.value("len(fetch('https://a.test/big')), len(fetch('http://a.test/big'))") == (20_000_000,) * 2


def test_pip_installs_from_the_users_mirror_and_leaves_the_host_alone(engine_world, authority):
    with Site(authority.issue_cert("localhost")) as mirror:
        mirror.publish("mirrored")
        mirror.publish("idna", "99.0")
        os.environ.pop("PIP_INDEX_URL", None)
        os.environ.pop("PIP_CERT", None)
        (engine_world.home / ".pip").mkdir()
        (engine_world.home / ".pip/pip.conf").write_text(
            f"[global]\nindex-url = https://localhost:{mirror.port}/simple\ncert = {engine_world.home}/ca.pem\n"
            "retries = 0\ndisable-pip-version-check = true\n"
        )
        engine_world.configure(allow_net=[])
        kernel = engine_world.kernel()
        kernel.ok("%pip install mirrored")
        assert (kernel.error("import mirrored"), mirror.seen) == ("ModuleNotFoundError", [])

        engine_world.configure()
        kernel.restart()
        kernel.ok("%pip install mirrored idna==99.0")
    assert kernel.value("mirrored.VERSION", "import mirrored") == "1.0"
    assert (
        kernel.ok("%sandbox exec mirrored; python -c 'import idna; print(idna.VERSION)'").stdout
        == "mirrored ran\n99.0\n"
    )
    assert importlib.util.find_spec("mirrored") is None
    assert "99.0" not in engine_world.run("python", "-c", "import idna; print(idna.__version__)").stdout
    assert engine_world.kernel().error("import mirrored") == "ModuleNotFoundError"
