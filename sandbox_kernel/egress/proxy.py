"""The HTTP proxy that a guest's programs are pointed at.

Requests are parsed and written anew, never passed on as they came. Redirects are not followed: the
client's next request gets its own decision.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterable

import h11

from ..policy.hosts import Endpoint, format_host, parse_endpoint
from ..text import printable
from ..wire.aio import Duplex
from ..wire.http import Peer
from .dialer import Blocked, Dialer, Unreachable

HEAD_TIMEOUT = 60
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_FRAMING = {b"content-length", b"transfer-encoding"}


async def serve_proxy(guest: Duplex, dialer: Dialer) -> None:
    """Serve one connection until it ends. The caller closes it."""
    client = Peer(guest, server=True)
    with contextlib.suppress(OSError, h11.LocalProtocolError):
        try:
            while await _serve_request(client, dialer):
                pass
        except Blocked as blocked:
            denial = blocked.denial
            await _refuse(client, 403, f"Blocked by the sandbox: {denial.message}. {denial.hint}")
        except Unreachable as error:
            await _refuse(client, 502, f"From the sandbox's proxy: {error}.")
        except ValueError as error:
            await _refuse(client, 400, f"The sandbox's proxy cannot use this request: {error}.")
        except h11.RemoteProtocolError as error:
            await _refuse(client, error.error_status_hint, "The sandbox's proxy got malformed HTTP.")


async def serve_tunnel(guest: Duplex, endpoint: Endpoint, dialer: Dialer) -> None:
    """Join a connection to an endpoint, if the policy allows it. The caller closes it."""
    with (
        contextlib.suppress(Blocked, Unreachable),
        contextlib.closing(await dialer.dial(endpoint)) as upstream,
    ):
        await _splice(guest, upstream)


async def _serve_request(client: Peer, dialer: Dialer) -> bool:
    async with asyncio.timeout(HEAD_TIMEOUT):
        request = await client.receive()
    if not isinstance(request, h11.Request):
        return False
    target = request.target.decode("latin-1")
    if request.method == b"CONNECT":
        with contextlib.closing(await dialer.dial(parse_endpoint(target))) as upstream:
            async with asyncio.timeout(HEAD_TIMEOUT):
                if not isinstance(await client.receive(), h11.EndOfMessage):
                    raise ValueError("CONNECT takes no body")
            await client.send(h11.Response(status_code=200, headers=[], reason=b"Connected"))
            await upstream.write(client.state.trailing_data[0])
            await _splice(client.duplex, upstream)
        return False
    url = re.fullmatch(r"http://([^/?#]*)([^#]*)", target, re.IGNORECASE)
    if not url:
        raise ValueError("it needs an http:// URL, or CONNECT for anything else")
    if {name for name, _ in request.headers} >= _FRAMING:
        raise ValueError("it has both Content-Length and Transfer-Encoding")
    endpoint = parse_endpoint(url[1], default_port=80)
    # Host comes from the URL that was checked, whatever the guest put in the header.
    host = format_host(endpoint.host) if endpoint.port == 80 else str(endpoint)
    headers = [(b"Host", host.encode()), *_end_to_end(request, b"host"), (b"Connection", b"close")]
    path = url[2] if url[2].startswith("/") else "/" + url[2]
    with contextlib.closing(await dialer.dial(endpoint)) as upstream:
        server = Peer(upstream, server=False)
        await server.send(h11.Request(method=request.method, target=path.encode("latin-1"), headers=headers))
        await _exchange(client, server, endpoint)
    return client.next_cycle()


async def _exchange(client: Peer, server: Peer, endpoint: Endpoint) -> None:
    """Both ways at once, since a server may answer before it has read the whole request."""

    async def upload() -> None:
        with contextlib.suppress(OSError):
            while isinstance(event := await client.receive(), h11.Data):
                await server.send(event)
            await server.send(h11.EndOfMessage())

    async def download() -> None:
        try:
            while not isinstance(event := await server.receive(), h11.EndOfMessage):
                if isinstance(event, h11.Response | h11.InformationalResponse):
                    event = type(event)(status_code=event.status_code, headers=_end_to_end(event), reason=event.reason)
                await client.send(event)
        except (h11.RemoteProtocolError, ConnectionResetError):
            raise Unreachable(f"{endpoint} did not give a complete HTTP reply") from None
        await client.send(h11.EndOfMessage())

    uploading, downloading = asyncio.create_task(upload()), asyncio.create_task(download())
    try:
        for task in asyncio.as_completed((uploading, downloading)):
            await task
            if downloading.done():
                downloading.result()
                break
    finally:
        uploading.cancel()
        downloading.cancel()


def _end_to_end(
    message: h11.Request | h11.Response | h11.InformationalResponse, *more: bytes
) -> list[tuple[bytes, bytes]]:
    listed: Iterable[bytes] = (
        word.strip().lower() for name, value in message.headers if name == b"connection" for word in value.split(b",")
    )
    dropped = {*_HOP_BY_HOP, *more, *listed} - _FRAMING
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


async def _splice(one: Duplex, other: Duplex) -> None:
    async def copy(source: Duplex, sink: Duplex) -> None:
        while data := await source.read():
            await sink.write(data)
        sink.end()

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(copy(one, other))
            group.create_task(copy(other, one))
    except* OSError:
        pass


async def _refuse(client: Peer, status: int, text: str) -> None:
    """The text is also the reason phrase, which is all that most clients show of a refused CONNECT."""
    line = printable(text, 900).encode("ascii", "backslashreplace")
    headers = [
        ("Content-Type", "text/plain"),
        ("Content-Length", str(len(line) + 1)),
        ("Connection", "close"),
    ]
    await client.send(h11.Response(status_code=status, headers=headers, reason=line))
    await client.send(h11.Data(line + b"\n"), h11.EndOfMessage())
