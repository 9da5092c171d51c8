"""Being the HTTP server that a guest's program talks to."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

import h11

from ..policy.hosts import Endpoint, parse_endpoint
from ..policy.network import Denial
from ..text import printable
from ..wire.aio import Duplex
from ..wire.http import FRAMING_HEADERS, HttpPeer, header
from .errors import Blocked, Unreachable
from .forwarding import Forwarder
from .gate import EgressConnection, Gate

HEAD_TIMEOUT = 60


@contextlib.asynccontextmanager
async def answering(client: HttpPeer) -> AsyncIterator[None]:
    """Turns each way to fail into a reply, if none has been begun."""
    with contextlib.suppress(OSError, h11.LocalProtocolError):
        try:
            yield
        except Blocked as blocked:
            await _refuse(client, 403, f"Blocked by the sandbox: {blocked.denial.message}. {blocked.denial.hint}")
        except Unreachable as error:
            await _refuse(client, 502, f"From the sandbox's proxy: {error}.")
        except TimeoutError:
            if client.state.trailing_data[0] or client.state.their_state is not h11.IDLE:
                await _refuse(client, 408, "The sandbox's proxy waited too long for the rest of the request.")
        except OSError:
            raise
        except ValueError as error:
            await _refuse(client, 400, f"The sandbox's proxy cannot use this request: {error}.")
        except h11.RemoteProtocolError as error:
            await _refuse(client, error.error_status_hint, "The sandbox's proxy got malformed HTTP.")


async def next_request(client: HttpPeer) -> h11.Request | None:
    async with asyncio.timeout(HEAD_TIMEOUT):
        request = await client.receive()
    if not isinstance(request, h11.Request):
        return None
    if {name for name, _ in request.headers} >= FRAMING_HEADERS:
        raise ValueError("it has both Content-Length and Transfer-Encoding")
    return request


async def serve_origin(guest: Duplex, upstream: Duplex, connection: EgressConnection, gate: Gate, secure: bool) -> None:
    """For a client that takes us for the endpoint itself. Every request must name that endpoint."""
    client, server = HttpPeer(guest, server=True), HttpPeer(upstream, server=False)
    async with answering(client):
        request = await next_request(client)
        while request:
            with gate.reporting(connection.endpoint):
                _check_host(request, connection.endpoint, 443 if secure else 80)
                await Forwarder(gate, client, server, connection, secure, True).forward(request, request.target)
            request = await _next_on_both(client, server) if client.next_cycle() and server.next_cycle() else None


async def serve_failure(guest: Duplex, failure: Blocked | Unreachable) -> None:
    """Tell a client that takes us for the endpoint why it cannot be reached."""
    client = HttpPeer(guest, server=True)
    async with answering(client):
        if await next_request(client):
            raise failure


def mismatch(endpoint: Endpoint, how: str) -> Blocked:
    hint = "A connection may ask only for the host that it was allowed for."
    return Blocked(Denial("name_mismatch", f"a connection to {endpoint} {printable(how, 400)}", hint))


def _check_host(request: h11.Request, endpoint: Endpoint, default_port: int) -> None:
    if request.method == b"CONNECT" or not re.match(rb"/|\*\Z", request.target):
        raise mismatch(endpoint, "asked to be passed on to another")
    if named := header(request, b"host").decode("latin-1"):
        asked = parse_endpoint(named, default_port)
        # Some clients leave the port out.
        if asked.host != endpoint.host or asked.port not in (endpoint.port, default_port):
            raise mismatch(endpoint, f"asked for {asked}")


async def _next_on_both(client: HttpPeer, server: HttpPeer) -> h11.Request | None:
    """When the server closes an idle connection, so do we, and the client opens another as it would have."""
    asking, closing = asyncio.create_task(next_request(client)), asyncio.create_task(server.duplex.read())
    try:
        await asyncio.wait((asking, closing), return_when=asyncio.FIRST_COMPLETED)
        is_closed = closing.done()
    finally:
        for task in (asking, closing):
            task.cancel()
        await asyncio.gather(asking, closing, return_exceptions=True)
    return None if is_closed else asking.result()


async def _refuse(client: HttpPeer, status: int, text: str) -> None:
    """The text is also the reason phrase, which is all that most clients show of a refused CONNECT."""
    line = printable(text, 900).encode("ascii", "backslashreplace")
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(line) + 1)), ("Connection", "close")]
    await client.send(h11.Response(status_code=status, headers=headers, reason=line))
    await client.send(h11.Data(line + b"\n"), h11.EndOfMessage())
