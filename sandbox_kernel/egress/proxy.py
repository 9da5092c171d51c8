"""The two entry points for a guest's connections: the HTTP proxy, and tunnels to one endpoint.

A tunnel comes from a CONNECT request, or from a connection to a name's stand-in address. Its rules are:

- One address may serve many sites, so the name in the TLS hello or the Host header must be the allowed one.
- Port 80 carries HTTP, and port 443 carries TLS. A port with a rule of its own may carry anything, and is checked in
  the same way if it turns out to carry HTTP or TLS.
- A host that only a preset allows gets nothing but HTTP and TLS, and its TLS is inspected.
"""

import asyncio
import contextlib
import re
import ssl
from collections.abc import AsyncIterator

import h11

from ..policy import sni
from ..policy.hosts import Endpoint, is_peer_link, parse_endpoint
from ..policy.network import Denial, entry_for
from ..text import printable
from ..wire.aio import Duplex, PrefixedStream, splice
from ..wire.http import FRAMING_HEADERS, HttpPeer, header
from . import tls
from .dialer import Blocked, Unreachable
from .forwarding import Forwarder
from .gate import EgressConnection, Gate

HELLO_TIMEOUT = 30
HEAD_TIMEOUT = 60
_REQUEST_LINE = re.compile(rb"[A-Z]{3,20} \S+ HTTP/1\.")
_MAX_HELLO_READS = 1000


async def serve_tunnel(guest: Duplex, endpoint: Endpoint, gate: Gate) -> None:
    """Connect a guest's stream to the endpoint, if that is allowed, until it ends. The caller closes `guest`."""
    with contextlib.suppress(OSError):
        try:
            connection = await gate.open(endpoint, for_http=endpoint.port == 80)
        except (Blocked, Unreachable) as failure:
            if endpoint.port == 80:
                await _serve_failure(guest, failure)
            elif endpoint.port == 443 and isinstance(failure, Blocked):
                await guest.write(tls.ACCESS_DENIED)
            return
        with contextlib.closing(connection):
            await relay_tunnel(guest, connection, gate)


async def relay_tunnel(guest: Duplex, connection: EgressConnection, gate: Gate) -> None:
    """Carry a tunnel until it ends, with the checks that its protocol needs. The caller closes both ends."""
    endpoint = connection.endpoint
    if is_peer_link(endpoint.host):  # it leads to one sandbox, so there is no other site to ask for
        await splice(guest, connection)
        return
    if endpoint.port == 80:
        await serve_origin(guest, connection, connection, gate, secure=False)
        return
    with contextlib.suppress(Blocked), gate.reporting(endpoint):
        if not (first := await _read_first_bytes(guest, connection)):
            return
        is_named = isinstance(endpoint.host, str)
        if sni.is_tls(first):
            guest = PrefixedStream(guest, await _read_and_check_hello(guest, first, endpoint))
            connection.is_opaque = not gate.inspects(endpoint, connection.once)
            if connection.is_opaque:
                await splice(guest, connection)
            else:
                await _inspect(guest, connection, gate)
        elif is_named and endpoint.port == 443 and not _is_allowed_ssh(first, endpoint, gate):
            raise _name_mismatch(endpoint, "did not begin with TLS")
        elif _REQUEST_LINE.match(first) and (is_named or gate.check_upload(connection)):
            await serve_origin(PrefixedStream(guest, first), connection, connection, gate, secure=False)
        elif denial := await gate.ask_for_upload(connection, "data that is neither HTTP nor TLS"):
            raise Blocked(denial)
        else:
            await splice(PrefixedStream(guest, first), connection)


def _is_allowed_ssh(first: bytes, endpoint: Endpoint, gate: Gate) -> bool:
    """Return whether this is SSH, to a port that a rule names explicitly. Code hosts offer SSH on port 443."""
    is_explicit = any(rule.port and not rule.mirror and rule.allows(endpoint) for rule in gate.policy.allow)
    return is_explicit and first.startswith(b"SSH-")


async def _read_first_bytes(guest: Duplex, server: EgressConnection) -> bytes:
    """Return the first bytes that the client sends, or b"" if either side ends first.

    In some protocols the server speaks first, so its bytes are passed on meanwhile.
    """
    if server.endpoint.port == 443:
        async with asyncio.timeout(HELLO_TIMEOUT):
            return await guest.read()
    client_read = asyncio.create_task(guest.read())
    try:
        while not client_read.done():
            server_read = asyncio.create_task(server.read())
            try:
                await asyncio.wait((client_read, server_read), return_when=asyncio.FIRST_COMPLETED)
            finally:
                server_read.cancel()
                await asyncio.wait([server_read])
            if not server_read.cancelled():
                if not (data := server_read.result()):
                    return b""
                await guest.write(data)
        if not client_read.result():  # a client that only listens
            server.end()
            while data := await server.read():
                await guest.write(data)
        return client_read.result()
    finally:
        client_read.cancel()


async def _read_and_check_hello(guest: Duplex, data: bytes, endpoint: Endpoint) -> bytes:
    """Read the rest of the TLS hello, and return all that was read. Raise Blocked unless it names the endpoint.

    If the endpoint is an address, any name is accepted: its rule allows every site at that address.
    """
    how = "did not finish its TLS hello"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(HELLO_TIMEOUT):
            for _ in range(_MAX_HELLO_READS):
                try:
                    name = sni.server_name(data)
                except sni.Incomplete:
                    if not (more := await guest.read()):
                        break
                    data += more
                    continue
                except ValueError as error:
                    how = f"sent a TLS hello that cannot be checked: {error}"
                    break
                if name == endpoint.host or not isinstance(endpoint.host, str):
                    return data
                how = f"asked for {name} in its TLS hello" if name else "named no host in its TLS hello"
                break
    await guest.write(tls.ACCESS_DENIED)
    raise _name_mismatch(endpoint, how)


async def _inspect(guest: Duplex, connection: EgressConnection, gate: Gate) -> None:
    """Decrypt the connection, and forward the HTTP requests in it.

    The client's handshake is finished even if the server's fails, so that the client can be told why.
    """
    endpoint = connection.endpoint
    authority = gate.authority
    assert authority is not None
    roots = gate.roots_for(endpoint)
    connection.is_unverified = roots is None
    async with gate.tls_setup_lock:  # so that many connections at once load the roots only once
        guest_context = authority.cached_context(endpoint.host)
        if guest_context is None:
            await asyncio.to_thread(tls.client_context, roots)
            guest_context = await asyncio.to_thread(authority.make_context, endpoint.host)
    client = tls.TlsDuplex(guest, guest_context, None)
    server = tls.TlsDuplex(connection, tls.client_context(roots), endpoint.host)
    handshake: asyncio.Future[None] = asyncio.Future()
    gate.handshakes.add(handshake)
    try:
        async with asyncio.timeout(HELLO_TIMEOUT):
            server_error, client_error = await asyncio.gather(
                server.handshake(), client.handshake(), return_exceptions=True
            )
    finally:
        gate.handshakes.remove(handshake)
        handshake.set_result(None)  # those who wait wake only at this task's next await, which follows the report
    if client_error:
        if isinstance(client_error, ssl.SSLError) and not isinstance(client_error, ssl.SSLEOFError):
            why = f"a program did not accept the sandbox's certificate for {endpoint}"
            remedy = f"Have it trust the file in $SSL_CERT_FILE{_allow_by_name_hint(connection, gate)}"
            gate.observer.failed(endpoint, f"{why}. {remedy}")
        return
    if server_error:
        why = getattr(server_error, "verify_message", None) or getattr(server_error, "reason", None) or "it hung up"
        remedy = f"a company's CA goes in network.ca_file{_allow_by_name_hint(connection, gate)}"
        failure = Unreachable(f"{endpoint} did not prove who it is ({why}); {remedy}")
        gate.observer.failed(endpoint, str(failure))
        await _serve_failure(client, failure)
    else:
        await serve_origin(client, server, connection, gate, secure=True)
    await client.send_close_notify()


def _allow_by_name_hint(connection: EgressConnection, gate: Gate) -> str:
    """Return advice to allow the host by name, if it is inspected only because just a preset allows it."""
    endpoint = connection.endpoint
    rule = entry_for(endpoint)
    if gate.policy.is_decided(rule) or gate.inspects(endpoint, rule):
        return ""
    return f", or run `{gate.policy.command('allow', rule)}`, which leaves its TLS unopened and allows uploads to it"


async def serve_proxy(guest: Duplex, gate: Gate) -> None:
    """Serve one connection to the HTTP proxy until it ends. The caller closes `guest`."""
    client = HttpPeer(guest, server=True)
    async with _error_replies(client):
        while request := await _next_request(client):
            if request.method == b"CONNECT":
                await _serve_connect(client, request, gate)
            else:
                await _serve_plain_http(client, request, gate)
            if not client.next_cycle():
                break


async def _serve_connect(client: HttpPeer, request: h11.Request, gate: Gate) -> None:
    endpoint = parse_endpoint(request.target.decode("latin-1"))
    async with asyncio.timeout(HEAD_TIMEOUT):
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise ValueError("CONNECT takes no body")
    with contextlib.closing(await gate.open(endpoint, for_http=endpoint.port == 80)) as connection:
        await client.send(h11.Response(status_code=200, headers=[], reason=b"Connected"))
        await relay_tunnel(client.detach(), connection, gate)


async def _serve_plain_http(client: HttpPeer, request: h11.Request, gate: Gate) -> None:
    url = re.fullmatch(rb"http://([^/?#]*)([^#]*)", request.target, re.IGNORECASE)
    if not url:
        raise ValueError("it needs an http:// URL, or CONNECT for anything else")
    endpoint = parse_endpoint(url[1].decode("latin-1"), default_port=80)
    path = url[2] if url[2].startswith(b"/") else b"/" + url[2]
    with contextlib.closing(await gate.open(endpoint, for_http=True)) as connection, gate.reporting(endpoint):
        forwarder = Forwarder(
            gate, client, HttpPeer(connection, server=False), connection, secure=False, is_origin=False
        )
        await forwarder.forward(request, path)


@contextlib.asynccontextmanager
async def _error_replies(client: HttpPeer) -> AsyncIterator[None]:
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


async def _next_request(client: HttpPeer) -> h11.Request | None:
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
    async with _error_replies(client):
        request = await _next_request(client)
        while request:
            with gate.reporting(connection.endpoint):
                _check_host(request, connection.endpoint, 443 if secure else 80)
                await Forwarder(gate, client, server, connection, secure, True).forward(request, request.target)
            if not (client.next_cycle() and server.next_cycle()):
                break
            request = await _next_request_unless_closed(client, server)


async def _serve_failure(guest: Duplex, failure: Blocked | Unreachable) -> None:
    """Answer the first request with an error reply that says why the endpoint cannot be reached."""
    client = HttpPeer(guest, server=True)
    async with _error_replies(client):
        if await _next_request(client):
            raise failure


def _name_mismatch(endpoint: Endpoint, how: str) -> Blocked:
    """Make the error for a connection that asks for another host. `how` completes "A connection to HOST ..."."""
    hint = "A connection may ask only for the host that it was allowed for."
    return Blocked(Denial("name_mismatch", f"a connection to {endpoint} {printable(how, 400)}", hint))


def _check_host(request: h11.Request, endpoint: Endpoint, default_port: int) -> None:
    if request.method == b"CONNECT" or not re.match(rb"/|\*\Z", request.target):
        raise _name_mismatch(endpoint, "asked to be passed on to another")
    if named := header(request, b"host").decode("latin-1"):
        asked = parse_endpoint(named, default_port)
        # Some clients leave the port out.
        if asked.host != endpoint.host or asked.port not in (endpoint.port, default_port):
            raise _name_mismatch(endpoint, f"asked for {asked}")


async def _next_request_unless_closed(client: HttpPeer, server: HttpPeer) -> h11.Request | None:
    """Wait for the next request. Return None if the server closes first: the client then connects again."""
    reading = asyncio.create_task(_next_request(client))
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
