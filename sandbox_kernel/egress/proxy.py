"""The HTTP proxy that a guest's programs are pointed at."""

import asyncio
import contextlib
import re

import h11

from ..policy.hosts import parse_endpoint
from ..wire.aio import Duplex, Primed
from ..wire.http import Peer
from . import serving
from .forwarding import Forwarder
from .gate import Gate
from .tunnels import carry


async def serve_proxy(guest: Duplex, gate: Gate) -> None:
    """Serve one connection until it ends. The caller closes it."""
    client = Peer(guest, server=True)
    async with serving.answering(client):
        while request := await serving.next_request(client):
            await (_connect if request.method == b"CONNECT" else _fetch)(client, request, gate)
            if not client.next_cycle():
                break


async def _connect(client: Peer, request: h11.Request, gate: Gate) -> None:
    endpoint = parse_endpoint(request.target.decode("latin-1"))
    async with asyncio.timeout(serving.HEAD_TIMEOUT):
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise ValueError("CONNECT takes no body")
    with contextlib.closing(await gate.open(endpoint, for_http=endpoint.port == 80)) as connection:
        await client.send(h11.Response(status_code=200, headers=[], reason=b"Connected"))
        await carry(Primed(client.duplex, client.state.trailing_data[0]), connection, gate)


async def _fetch(client: Peer, request: h11.Request, gate: Gate) -> None:
    url = re.fullmatch(rb"http://([^/?#]*)([^#]*)", request.target, re.IGNORECASE)
    if not url:
        raise ValueError("it needs an http:// URL, or CONNECT for anything else")
    endpoint = parse_endpoint(url[1].decode("latin-1"), default_port=80)
    path = url[2] if url[2].startswith(b"/") else b"/" + url[2]
    with contextlib.closing(await gate.open(endpoint, for_http=True)) as connection, gate.reporting(endpoint):
        forwarder = Forwarder(gate, client, Peer(connection, server=False), connection, secure=False, is_origin=False)
        await forwarder.forward(request, path)
