"""Ports and previews, on each engine."""

from sandbox_kernel import Sandbox
from tests.support.previews import fetch, wait_for_port


def test_a_server_is_listed_and_previewed_and_the_kernels_own_ports_are_not(shared_world):
    (shared_world.workspace / "page.txt").write_text("served")
    with Sandbox.create(workspace=shared_world.workspace) as box:
        box.run_code("1")
        assert box.ports().listening == []
        box.bg("python -m http.server 8000 --bind 127.0.0.1")
        wait_for_port(box, 8000)
        [server] = box.ports().listening
        assert (server.address, "http.server 8000" in server.command) == ("127.0.0.1", True)
        assert fetch(box.preview(8000).url + "page.txt").data == b"served"
