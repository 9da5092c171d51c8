"""Through a real upstream proxy, which wants a password and alone knows where the names are."""

import socket
import subprocess

import pytest

from tests.support import daemons
from tests.support.waiting import eventually


@pytest.mark.slow
def test_allowed_hosts_are_reached_through_it_and_never_around_it(world, internet):
    daemons.need("tinyproxy", "unshare", root=True)
    api = internet.api("a.test:443", "b.test:443")
    internet.routes.clear()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hosts, settings, log = (world.root / name for name in ("hosts", "proxy.conf", "proxy.log"))
    hosts.write_text("127.0.0.1 a.test b.test\n")
    settings.write_text(f"Listen 127.0.0.1\nPort {port}\nBasicAuth me canary\nLogLevel Info\n")
    script = 'mount --bind "$0" /etc/hosts && exec tinyproxy -d -c "$1"'

    def use(password):
        internet.configure(network=f'proxy = "http://me:{password}@127.0.0.1:{port}"', allow_net=[f"a.test:{api.port}"])

    with (
        log.open("w") as out,
        subprocess.Popen(["unshare", "--mount", "sh", "-c", script, hosts, settings], stdout=out) as proxy,
    ):
        try:
            eventually(lambda: "Accepting connections" in log.read_text())
            use("canary")
            kernel = internet.kernel()
            allowed, other = (kernel.value(f"fetch('https://{name}.test:{api.port}/')") for name in "ab")
            assert (allowed, other[:6], "canary" in str(kernel.value("dict(os.environ)"))) == ("hello", "failed", False)
            assert ("CONNECT a.test" in log.read_text(), "b.test" in log.read_text()) == (True, False)
            use("wrong-one")
            assert kernel.value(f"fetch('https://a.test:{api.port}/')").startswith("failed")
            assert len(api.seen) == 1
        finally:
            proxy.kill()
