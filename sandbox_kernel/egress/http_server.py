"""The HTTP server that a guest's programs talk to, on a proxy connection or on an inspected one."""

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
async def error_replies(client: HttpPeer) -> AsyncIterator[None]:
    """Turn each failure in the block into an HTTP error reply, unless a reply has already been started."""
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
    """Read the next request's head. Return None if the client has closed the connection."""
    async with asyncio.timeout(HEAD_TIMEOUT):
        request = await client.receive()
    if not isinstance(request, h11.Request):
        return None
    if {name for name, _ in request.headers} >= FRAMING_HEADERS:
        raise ValueError("it has both Content-Length and Transfer-Encoding")
    return request


async def serve_origin(guest: Duplex, upstream: Duplex, connection: EgressConnection, gate: Gate, secure: bool) -> None:
    """Forward the requests of a client that thinks we are the endpoint. Every request must name that endpoint."""
    client = HttpPeer(guest, server=True)
    server = HttpPeer(upstream, server=False)
    async with error_replies(client):
        request = await next_request(client)
        while request:
            with gate.reporting(connection.endpoint):
                _check_host(request, connection.endpoint, 443 if secure else 80)
                await Forwarder(gate, client, server, connection, secure, True).forward(request, request.target)
            if not (client.next_cycle() and server.next_cycle()):
                break
            request = await _next_request_unless_closed(client, server)


async def serve_failure(guest: Duplex, failure: Blocked | Unreachable) -> None:
    """Answer the first request with an error reply that says why the endpoint cannot be reached."""
    client = HttpPeer(guest, server=True)
    async with error_replies(client):
        if await next_request(client):
            raise failure


def name_mismatch(endpoint: Endpoint, how: str) -> Blocked:
    """Make the error for a connection that asks for another host. `how` completes "A connection to HOST ..."."""
    hint = "A connection may ask only for the host that it was allowed for."
    return Blocked(Denial("name_mismatch", f"a connection to {endpoint} {printable(how, 400)}", hint))


def _check_host(request: h11.Request, endpoint: Endpoint, default_port: int) -> None:
    if request.method == b"CONNECT" or not re.match(rb"/|\*\Z", request.target):
        raise name_mismatch(endpoint, "asked to be passed on to another")
    if named := header(request, b"host").decode("latin-1"):
        asked = parse_endpoint(named, default_port)
        # Some clients leave the port out.
        if asked.host != endpoint.host or asked.port not in (endpoint.port, default_port):
            raise name_mismatch(endpoint, f"asked for {asked}")


async def _next_request_unless_closed(client: HttpPeer, server: HttpPeer) -> h11.Request | None:
    """Wait for the next request. Return None if the server closes first: the client then connects again."""
    reading = asyncio.create_task(next_request(client))
    closing = asyncio.create_task(server.duplex.read())
    try:
        await asyncio.wait((reading, closing), return_when=asyncio.FIRST_COMPLETED)
        is_closed = closing.done()
    finally:
        for task in (reading, closing):
            task.cancel()
        await asyncio.gather(reading, closing, return_exceptions=True)
    return None if is_closed else reading.result()


async def _refuse(client: HttpPeer, status: int, text: str) -> None:
    """Send an error reply. The text is also its reason phrase, which is all that most clients show for CONNECT."""
    line = printable(text, 900).encode("ascii", "backslashreplace")
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(line) + 1)), ("Connection", "close")]
    await client.send(h11.Response(status_code=status, headers=headers, reason=line))
    await client.send(h11.Data(line + b"\n"), h11.EndOfMessage())
