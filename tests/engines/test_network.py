"""The allowlist, with real clients against local servers, on every engine."""

import importlib.util
import os

import pytest

from tests.support.internet import Internet
from tests.support.web import Site


@pytest.fixture
def internet(engine_world):
    with Internet(engine_world) as internet:
        yield internet


def test_only_allowed_names_and_ports_are_reached_with_the_proxy_or_without(internet):
    secure = internet.api("a.test:443", "b.test:443")
    plain = internet.api("a.test:80", "a.test:22", "a.test:8123", "b.test:80")
    os.environ["KEY"] = "canary-value"
    internet.configure('secrets.KEY = { from_env = "KEY", hosts = ["a.test"] }', allow_net=["a.test", "a.test:8123"])
    kernel = internet.kernel()
    for direct in (False, True):
        for url, host in (
            ("https://b.test/", "b.test"),
            ("http://b.test/", "b.test"),
            ("http://a.test:22/", "a.test:22"),
        ):
            result = kernel.ok(f"print(fetch({url!r}, direct={direct}))")
            assert f"[sandbox] Blocked: {host}" in result.stdout
            assert "failed: " in result.stdout
    assert (secure.seen, plain.seen) == ([], [])
    for direct in (False, True):
        for top in ("https://a.test", "http://a.test", "http://a.test:8123"):
            big = f"fetch('{top}/bytes?n=5000000', {{'X-Api-Key': os.environ['KEY']}}, direct={direct})"
            assert kernel.value(f"len({big})") == 5_000_000
    assert secure.header("x-api-key") == ["canary-value"] * 2
    assert plain.header("x-api-key") == [kernel.value("os.environ['KEY']")] * 4 != ["canary-value"] * 4


@pytest.mark.engines("bubblewrap", "docker", "docker-image", "kubernetes")
@pytest.mark.slow
def test_pip_installs_from_the_users_mirror_and_leaves_the_host_alone(engine_world, internet):
    with Site(internet.authority.issue_cert("localhost")) as mirror:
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
    assert engine_world.kernel(cwd=engine_world.home / "other").error("import mirrored") == "ModuleNotFoundError"
