"""The HTTP proxy that a guest's programs are pointed at."""

import asyncio
import contextlib
import re
import ssl

import h11

from ..policy import sni as hello
from ..policy.hosts import Endpoint, is_peer_link, parse_endpoint
from ..policy.network import entry_for
from ..wire.aio import Duplex, PrefixedStream, splice
from ..wire.http import HttpPeer
from . import http_server, tls
from .errors import Blocked, Unreachable
from .forwarding import Forwarder
from .gate import EgressConnection, Gate
from .http_server import mismatch, serve_failure, serve_origin

HELLO_TIMEOUT = 30
_HTTP = re.compile(rb"[A-Z]{3,20} \S+ HTTP/1\.")
_MAX_HELLO_READS = 1000


async def serve_tunnel(guest: Duplex, endpoint: Endpoint, gate: Gate) -> None:
    """The caller closes it."""
    with contextlib.suppress(OSError):
        try:
            connection = await gate.open(endpoint, for_http=endpoint.port == 80)
        except (Blocked, Unreachable) as failure:
            if endpoint.port == 80:
                await serve_failure(guest, failure)
            elif endpoint.port == 443 and isinstance(failure, Blocked):
                await guest.write(tls.ACCESS_DENIED)
            return
        with contextlib.closing(connection):
            await relay_tunnel(guest, connection, gate)


async def relay_tunnel(guest: Duplex, connection: EgressConnection, gate: Gate) -> None:
    endpoint = connection.endpoint
    if is_peer_link(endpoint.host):  # one sandbox is all that is there
        await splice(guest, connection)
        return
    if endpoint.port == 80:
        await serve_origin(guest, connection, connection, gate, secure=False)
        return
    with contextlib.suppress(Blocked), gate.reporting(endpoint):
        if not (first := await _first_words(guest, connection)):
            return
        is_named = isinstance(endpoint.host, str)
        if hello.is_tls(first):
            guest = PrefixedStream(guest, await _checked_hello(guest, first, endpoint))
            connection.is_opaque = not gate.inspects(endpoint, connection.once)
            await (splice(guest, connection) if connection.is_opaque else _inspect(guest, connection, gate))
        elif is_named and endpoint.port == 443 and not _is_allowed_ssh(first, endpoint, gate):
            raise mismatch(endpoint, "did not begin with TLS")
        elif _HTTP.match(first) and (is_named or gate.check_upload(connection)):
            await serve_origin(PrefixedStream(guest, first), connection, connection, gate, secure=False)
        elif denial := await gate.appeal_upload(connection, "data that is neither HTTP nor TLS"):
            raise Blocked(denial)
        else:
            await splice(PrefixedStream(guest, first), connection)


def _is_allowed_ssh(first: bytes, endpoint: Endpoint, gate: Gate) -> bool:
    """Code hosts offer it on port 443. It takes a rule that spells that port out."""
    return first.startswith(b"SSH-") and any(r.port and not r.mirror and r.allows(endpoint) for r in gate.policy.allow)


async def _first_words(guest: Duplex, server: EgressConnection) -> bytes:
    """In some protocols the server speaks first, and may do so until the client has."""
    if server.endpoint.port == 443:
        async with asyncio.timeout(HELLO_TIMEOUT):
            return await guest.read()
    speaking = asyncio.create_task(guest.read())
    try:
        while not speaking.done():
            greeting = asyncio.create_task(server.read())
            try:
                await asyncio.wait((speaking, greeting), return_when=asyncio.FIRST_COMPLETED)
            finally:
                greeting.cancel()
                await asyncio.wait([greeting])
            if not greeting.cancelled():
                if not (data := greeting.result()):
                    return b""
                await guest.write(data)
        if not speaking.result():  # a client that only listens
            server.end()
            while data := await server.read():
                await guest.write(data)
        return speaking.result()
    finally:
        speaking.cancel()


async def _checked_hello(guest: Duplex, data: bytes, endpoint: Endpoint) -> bytes:
    """With an address rule, all that is at that address is allowed."""
    how = "did not finish its TLS hello"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(HELLO_TIMEOUT):
            for _ in range(_MAX_HELLO_READS):
                try:
                    name = hello.server_name(data)
                except hello.Incomplete:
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
    raise mismatch(endpoint, how)


async def _inspect(guest: Duplex, connection: EgressConnection, gate: Gate) -> None:
    """The client gets its handshake even if the server's fails, so that it can be told why."""
    endpoint, authority = connection.endpoint, gate.authority
    assert authority is not None
    roots = gate.roots_for(endpoint)
    connection.is_unverified = roots is None
    async with gate.preparing_tls:  # or each of a package manager's first connections would load the roots
        if (ours := authority.known_context(endpoint.host)) is None:
            await asyncio.to_thread(tls.client_context, roots)
            ours = await asyncio.to_thread(authority.make_context, endpoint.host)
    client, server = (
        tls.TlsDuplex(guest, ours, None),
        tls.TlsDuplex(connection, tls.client_context(roots), endpoint.host),
    )
    async with asyncio.timeout(HELLO_TIMEOUT):
        by_server, by_client = await asyncio.gather(server.shake_hands(), client.shake_hands(), return_exceptions=True)
    if by_client:
        if isinstance(by_client, ssl.SSLError) and not isinstance(by_client, ssl.SSLEOFError):
            why = f"a program did not accept the sandbox's certificate for {endpoint}"
            gate.observer.failed(
                endpoint, f"{why}. Have it trust the file in $SSL_CERT_FILE{_or_name(connection, gate)}"
            )
        return
    if by_server:
        why = getattr(by_server, "verify_message", None) or getattr(by_server, "reason", None) or "it hung up"
        remedy = f"a company's CA goes in network.ca_file{_or_name(connection, gate)}"
        failure = Unreachable(f"{endpoint} did not prove who it is ({why}); {remedy}")
        gate.observer.failed(endpoint, str(failure))
        await serve_failure(client, failure)
    else:
        await serve_origin(client, server, connection, gate, secure=True)
    await client.say_goodbye()


def _or_name(connection: EgressConnection, gate: Gate) -> str:
    """Offer to name the host, if its TLS is opened only because a preset is all that allows it."""
    rule = entry_for(endpoint := connection.endpoint)
    if gate.policy.is_decided(rule) or gate.inspects(endpoint, rule):
        return ""
    return f", or run `{gate.policy.command('allow', rule)}`, which leaves its TLS unopened and allows uploads to it"


async def serve_proxy(guest: Duplex, gate: Gate) -> None:
    """Serve one connection until it ends. The caller closes it."""
    client = HttpPeer(guest, server=True)
    async with http_server.answering(client):
        while request := await http_server.next_request(client):
            await (_connect if request.method == b"CONNECT" else _fetch)(client, request, gate)
            if not client.next_cycle():
                break


async def _connect(client: HttpPeer, request: h11.Request, gate: Gate) -> None:
    endpoint = parse_endpoint(request.target.decode("latin-1"))
    async with asyncio.timeout(http_server.HEAD_TIMEOUT):
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise ValueError("CONNECT takes no body")
    with contextlib.closing(await gate.open(endpoint, for_http=endpoint.port == 80)) as connection:
        await client.send(h11.Response(status_code=200, headers=[], reason=b"Connected"))
        await relay_tunnel(PrefixedStream(client.duplex, client.state.trailing_data[0]), connection, gate)


async def _fetch(client: HttpPeer, request: h11.Request, gate: Gate) -> None:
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
