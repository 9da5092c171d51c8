"""Asking for hosts, granting them, and what one guest may do to the rules."""

import asyncio
import contextlib

import msgspec
import pytest

from sandbox_kernel.views import network
from tests.support.fake_gateway import failure


@contextlib.asynccontextmanager
async def site(rig, more="", **profile):
    """Serve a.test, b.test and c.test on loopback, from the test's own loop."""

    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with contextlib.closing(await asyncio.start_server(answer, "127.0.0.1")) as server:
        port = server.sockets[0].getsockname()[1]
        routes = [f'"{name}.test:80" = "127.0.0.1:{port}"' for name in "abc"]
        rig.world.configure("\n".join([more, "[network.routes]", *routes]), **profile)
        yield


async def reaches(notebook, *hosts):
    await notebook.said()
    return [{200: True, 403: False}[await notebook.box.fetch(host)] for host in hosts]


async def test_a_request_is_granted_once_or_for_the_sandbox_or_for_the_folder(rig):
    async def net(verb, **fields):
        return await rig.ask(f"net-{verb}", notebook.id, **fields)

    async with site(rig, '[ceiling]\nallow_net = ["*.test"]', allow_net=[]):
        notebook = await rig.kernel()
        assert "outside the ceiling" in str(await failure(notebook.box.call("net-request", rule="a.example")))
        assert (await failure(net("allow", rules=["*"]))).reason == "above_ceiling"
        for host in "abcd":
            await notebook.box.call("net-request", rule=f"{host}.test", reason="\x1b[2K why")
        assert await reaches(notebook, "a.test") == [False]
        listed = network.requests([msgspec.to_builtins(await net("status"))])
        assert ("d.test" in listed, "why" in listed, "\x1b" in listed) == (True, True, False)
        assert (await failure(net("grant", rule="*.test"))).reason == "no_request"
        for host, scope in (("a.test", "once"), ("b.test", "sandbox"), ("c.test", "folder")):
            await net("grant", rule=host, scope=scope)
        await net("reject", rule="d.test")
        assert (await failure(net("grant", rule="a.test"))).reason == "no_request"
        assert "turned down" in str(await failure(notebook.box.call("net-request", rule="d.test")))
        assert await reaches(notebook, *["a.test", "b.test", "c.test"] * 2) == [True, True, True, False, True, True]

        (other := rig.world.home / "other").mkdir()
        later, elsewhere = await rig.kernel(), await rig.kernel(other)
        assert await reaches(later, "b.test", "c.test") + await reaches(elsewhere, "c.test") == [False, True, False]
        await net("allow", rules=["b.test"], scope="folder")
        await net("deny", rules=["c.test"])
        assert await reaches(later, "b.test", "c.test") == [True, False]
        grants = (await rig.ask("net-grants", folder=rig.world.workspace)).grants
        assert msgspec.to_builtins(grants) == [{"profile": "default", "rule": "b.test"}]
        await rig.ask("net-grants", folder=rig.world.workspace, remove=["b.test"])
        assert await reaches(later, "b.test") == [False]


async def test_a_guest_reads_no_other_log_and_cannot_flood_the_user(rig):
    async with site(rig, allow_net=["a.test"]):
        other, notebook = await rig.kernel(), await rig.kernel()
        call = notebook.box.call
        assert await reaches(other, "a.test") == [True]
        assert await call("net-log", folder=rig.world.workspace) == {"entries": []}
        for operation in ("net-log", "net-lock"):
            assert (await failure(call(operation, sandbox=other.id))).reason == "forbidden"
        for number in range(20):
            await call("net-request", rule=f"h{number}.test")
        assert "20 requests are waiting" in str(await failure(call("net-request", rule="h20.test")))
        assert len((await rig.ask("net-status", notebook.id)).requests) == 20
        assert await reaches(other, "a.test") == [True]
        await call("net-revoke", rules=[f"first-{number}.test" for number in range(1000)])
        await failure(call("net-revoke", rules=[f"second-{number}.test" for number in range(1000)]))
        assert await reaches(notebook, "a.test") == [True]
        await rig.ask("net-deny", notebook.id, rules=["a.test"])
        assert await reaches(notebook, "a.test") == [False]


@pytest.mark.parametrize(
    ("rule", "says"), [("https://a.test/v1", "write 'a.test:443'"), ("@pipp", "'@pip'"), ("localhost", "routes")]
)
async def test_a_malformed_rule_is_refused_with_the_right_spelling(rig, rule, says):
    await rig.create()
    assert says in str(await failure(rig.ask("net-allow", "one", rules=["b.test", rule])))
    assert (await rig.call("net-status", "one")).granted == []
