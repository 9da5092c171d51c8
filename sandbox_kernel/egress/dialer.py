"""Reaching an allowed endpoint: check the name, resolve it once, vet each answer, and dial that number."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import h11

from ..policy.hosts import Address, Endpoint, unmapped
from ..policy.network import NetworkPolicy, Upstream
from ..wire.aio import Duplex, PrefixedStream, SocketDuplex
from ..wire.http import HttpPeer
from ..workers import Workers
from .errors import Blocked, Unreachable


def upstream_headers(proxy: Upstream) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", proxy.authorization.encode())] if proxy.authorization else []


def upstream_refusal(endpoint: Endpoint, status: int) -> Unreachable:
    why = "did not accept the credentials in network.proxy" if status == 407 else f"refused it with status {status}"
    return Unreachable(f"{endpoint} could not be reached: the upstream proxy {why}")


async def _connect_through(duplex: Duplex, proxy: Upstream, endpoint: Endpoint) -> Duplex:
    peer, target = HttpPeer(duplex, server=False), str(endpoint).encode()
    await peer.send(
        h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *upstream_headers(proxy)]),
        h11.EndOfMessage(),
    )
    try:
        while not isinstance(response := await peer.receive(), h11.Response):
            pass
    except h11.RemoteProtocolError:
        raise Unreachable(f"{endpoint} could not be reached: the upstream proxy gave no HTTP reply") from None
    if not 200 <= response.status_code < 300:
        raise upstream_refusal(endpoint, response.status_code)
    return PrefixedStream(duplex, peer.state.trailing_data[0])


CONNECT_TIMEOUT = 30
_ATTEMPT_TIMEOUT = 5
_LOOKUPS_AT_ONCE = 8
# A pool of its own, so that a dead name server cannot take the threads that start boxes.
_lookups = Workers(64)


async def _resolve(name: str) -> Sequence[Address]:
    # A dotted name is made absolute, so that no search domain turns it into one that was not allowed.
    # /etc/hosts matches only the plain form.
    query = name if "." not in name or _in_hosts_file(name) else name + "."
    answers = await asyncio.get_running_loop().run_in_executor(
        _lookups, socket.getaddrinfo, query.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM
    )
    return [ipaddress.ip_address(str(answer[4][0]).partition("%")[0]) for answer in answers]


def _in_hosts_file(name: str) -> bool:
    try:
        with open("/etc/hosts", errors="replace") as lines:
            return any(name in line.partition("#")[0].lower().split() for line in lines if name in line.lower())
    except OSError:
        return False


async def _connect(address: Address, port: int) -> Duplex:
    return SocketDuplex(*await asyncio.open_connection(str(address), port, limit=256 * 1024))


def _own_addresses() -> Collection[Address]:
    import psutil

    return {
        ipaddress.ip_address(entry.address.partition("%")[0])
        for entry in chain.from_iterable(psutil.net_if_addrs().values())
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


@dataclass(frozen=True)
class DialerBackend:
    """All of the dialer's I/O."""

    resolve: Callable[[str], Awaitable[Sequence[Address]]] = _resolve
    connect: Callable[[Address, int], Awaitable[Duplex]] = _connect
    own_addresses: Callable[[], Collection[Address]] = _own_addresses


@dataclass(frozen=True)
class DialResult:
    duplex: Duplex
    actual: Endpoint | None
    """The address that was vetted. None where a proxy looks the name up."""
    proxy: Upstream | None = None
    """Set if this leads to a proxy that expects HTTP requests with whole URLs."""
    route: Endpoint | None = None
    own: Collection[Address] = ()
    """This machine's addresses at the time, for vetting it again."""


class Dialer:
    """One sandbox's."""

    def __init__(self, network: DialerBackend | None = None) -> None:
        self._network = network or DialerBackend()
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def dial(self, endpoint: Endpoint, policy: NetworkPolicy, for_http: bool = False) -> DialResult:
        if denial := policy.check_name(endpoint):
            raise Blocked(denial)
        proxy = policy.proxy_for(endpoint)
        subject = f"{endpoint}, through the upstream proxy," if proxy else str(endpoint)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                if proxy:
                    return await self._through(proxy, endpoint, policy, for_http)
                route = policy.routes.get(endpoint)
                own = () if route else self._network.own_addresses()
                addresses = _vet(endpoint, policy, await self._addresses(route or endpoint), own)
                return replace(await self._first_to_answer(addresses, (route or endpoint).port), route=route, own=own)
        except TimeoutError:
            raise Unreachable(f"{subject} did not answer in time") from None
        except OSError as error:
            raise Unreachable(f"{subject} could not be reached: {_cause(error)}") from None

    async def _through(self, proxy: Upstream, endpoint: Endpoint, policy: NetworkPolicy, for_http: bool) -> DialResult:
        """There is no falling back to a direct connection."""
        actual = None
        if not isinstance(endpoint.host, str):
            actual = Endpoint(_vet(endpoint, policy, [endpoint.host], self._network.own_addresses())[0], endpoint.port)
        duplex = (await self._first_to_answer(await self._addresses(proxy.endpoint), proxy.endpoint.port)).duplex
        if for_http:
            return DialResult(duplex, actual, proxy)
        try:
            return DialResult(await _connect_through(duplex, proxy, endpoint), actual)
        except BaseException:
            duplex.close()
            raise

    async def _addresses(self, endpoint: Endpoint) -> list[Address]:
        if not isinstance(endpoint.host, str):
            return [endpoint.host]
        async with self._lookups:
            found = dict.fromkeys(map(unmapped, await self._network.resolve(endpoint.host)))
        if not found:
            raise OSError("its name has no address")
        # Alternate the families, so that a broken one costs a single attempt.
        first = next(iter(found)).version
        pairs = zip_longest((a for a in found if a.version == first), (a for a in found if a.version != first))
        return [address for address in chain.from_iterable(pairs) if address is not None]

    async def _first_to_answer(self, addresses: Sequence[Address], port: int) -> DialResult:
        for address in addresses[:-1]:
            try:
                async with asyncio.timeout(_ATTEMPT_TIMEOUT):
                    return DialResult(await self._network.connect(address, port), Endpoint(address, port))
            except OSError:
                continue
        return DialResult(await self._network.connect(addresses[-1], port), Endpoint(addresses[-1], port))


def _vet(
    endpoint: Endpoint, policy: NetworkPolicy, addresses: Sequence[Address], own: Collection[Address]
) -> list[Address]:
    if route := policy.routes.get(endpoint):
        denials = {at: policy.check_routed(endpoint, Endpoint(at, route.port)) for at in addresses}
    else:
        denials = {at: policy.check_address(endpoint, at, own) for at in addresses}
    if vetted := [address for address, denial in denials.items() if denial is None]:
        return vetted
    raise Blocked(next(filter(None, denials.values())))


def _cause(error: OSError) -> str:
    """Without the address, which for a route is not the guest's business."""
    if isinstance(error, socket.gaierror):
        return "its name was not found"
    return os.strerror(error.errno) if error.errno else str(error)
