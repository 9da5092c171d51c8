"""Talking to a company's proxy. Nothing that it says about itself reaches the guest."""

import h11

from ..policy.hosts import Endpoint
from ..policy.upstream import Upstream
from ..wire.aio import Duplex, Primed
from ..wire.http import Peer
from .errors import Unreachable


def headers(proxy: Upstream) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", proxy.authorization.encode())] if proxy.authorization else []


def refusal(endpoint: Endpoint, status: int) -> Unreachable:
    why = "did not accept the credentials in network.proxy" if status == 407 else f"refused it with status {status}"
    return Unreachable(f"{endpoint} could not be reached: the upstream proxy {why}")


async def tunnel(duplex: Duplex, proxy: Upstream, endpoint: Endpoint) -> Duplex:
    peer, target = Peer(duplex, server=False), str(endpoint).encode()
    await peer.send(
        h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *headers(proxy)]), h11.EndOfMessage()
    )
    try:
        while not isinstance(response := await peer.receive(), h11.Response):
            pass
    except h11.RemoteProtocolError:
        raise Unreachable(f"{endpoint} could not be reached: the upstream proxy gave no HTTP reply") from None
    if not 200 <= response.status_code < 300:
        raise refusal(endpoint, response.status_code)
    return Primed(duplex, peer.state.trailing_data[0])
