"""Connections to allowed endpoints, made directly or through an upstream proxy.

- The name is checked first, and resolved once. Each address is checked, and only a checked address is dialled.
- If an upstream proxy is set, a failure never falls back to a direct connection.
- Nothing that the upstream proxy says about itself reaches the guest.
"""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import h11

from ..policy.hosts import Address, Endpoint, unmapped
from ..policy.network import Denial, NetworkPolicy, Upstream
from ..wire.aio import Duplex, SocketDuplex
from ..wire.http import HttpPeer
from ..workers import Workers

CONNECT_TIMEOUT = 30
_ATTEMPT_TIMEOUT = 5
_LOOKUPS_AT_ONCE = 8
# Lookups have their own threads, so that a dead name server cannot take the threads that start boxes.
_lookup_threads = Workers(64)


class Blocked(Exception):
    """The policy refuses the connection or the request."""

    def __init__(self, denial: Denial) -> None:
        self.denial = denial


class Unreachable(Exception):
    """The endpoint is allowed, but could not be reached. The message says why."""


def upstream_headers(proxy: Upstream) -> list[tuple[bytes, bytes]]:
    """Return the headers that log in to the upstream proxy."""
    return [(b"Proxy-Authorization", proxy.authorization.encode())] if proxy.authorization else []


def upstream_refusal(endpoint: Endpoint, status: int) -> Unreachable:
    """Make the error for a request that the upstream proxy refused with this status."""
    why = "did not accept the credentials in network.proxy" if status == 407 else f"refused it with status {status}"
    return Unreachable(f"{endpoint} could not be reached: the upstream proxy {why}")


async def _connect_through(duplex: Duplex, proxy: Upstream, endpoint: Endpoint) -> Duplex:
    """Ask the upstream proxy for a tunnel to the endpoint, and return the tunnel."""
    peer = HttpPeer(duplex, server=False)
    target = str(endpoint).encode()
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
    return peer.detach()


async def _resolve(name: str) -> Sequence[Address]:
    # A dotted name is made absolute, so that no search domain turns it into one that was not allowed.
    # /etc/hosts matches only the plain form.
    query = name if "." not in name or _in_hosts_file(name) else name + "."
    answers = await asyncio.get_running_loop().run_in_executor(
        _lookup_threads, socket.getaddrinfo, query.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM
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
    """All of the dialer's I/O, so that tests can replace it."""

    resolve: Callable[[str], Awaitable[Sequence[Address]]] = _resolve
    connect: Callable[[Address, int], Awaitable[Duplex]] = _connect
    own_addresses: Callable[[], Collection[Address]] = _own_addresses


@dataclass(frozen=True)
class DialResult:
    duplex: Duplex
    actual: Endpoint | None
    """The address that was checked and dialled. None where a proxy resolves the name, and for a peer link."""
    proxy: Upstream | None = None
    """The upstream proxy, if the connection ends there and so needs HTTP requests with absolute URLs."""
    route: Endpoint | None = None
    """The endpoint that the policy's routes put in place of the requested one, if any."""
    own: Collection[Address] = ()
    """This machine's addresses when it was dialled, for checking the connection again."""


class Dialer:
    """Makes the connections of one sandbox."""

    def __init__(self, backend: DialerBackend | None = None) -> None:
        self._backend = backend or DialerBackend()
        self._lookup_slots = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def dial(self, endpoint: Endpoint, policy: NetworkPolicy, for_http: bool = False) -> DialResult:
        """Connect to the endpoint. Raise Blocked if the policy refuses it, and Unreachable if connecting fails.

        `for_http` says that only plain HTTP will be sent, which an upstream proxy takes without a tunnel.
        """
        if denial := policy.check_name(endpoint):
            raise Blocked(denial)
        proxy = policy.proxy_for(endpoint)
        subject = f"{endpoint}, through the upstream proxy," if proxy else str(endpoint)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                if proxy:
                    return await self._dial_through_proxy(proxy, endpoint, policy, for_http)
                route = policy.routes.get(endpoint)
                own = () if route else self._backend.own_addresses()
                addresses = _allowed_addresses(endpoint, policy, await self._addresses(route or endpoint), own)
                result = await self._connect_to_any(addresses, (route or endpoint).port)
                return replace(result, route=route, own=own)
        except TimeoutError:
            raise Unreachable(f"{subject} did not answer in time") from None
        except OSError as error:
            raise Unreachable(f"{subject} could not be reached: {_describe_error(error)}") from None

    async def _dial_through_proxy(
        self, proxy: Upstream, endpoint: Endpoint, policy: NetworkPolicy, for_http: bool
    ) -> DialResult:
        """Connect through an upstream proxy. It resolves names itself, so only a literal address is checked here."""
        actual = None
        if not isinstance(endpoint.host, str):
            allowed = _allowed_addresses(endpoint, policy, [endpoint.host], self._backend.own_addresses())
            actual = Endpoint(allowed[0], endpoint.port)
        addresses = await self._addresses(proxy.endpoint)
        duplex = (await self._connect_to_any(addresses, proxy.endpoint.port)).duplex
        if for_http:
            return DialResult(duplex, actual, proxy)
        try:
            return DialResult(await _connect_through(duplex, proxy, endpoint), actual)
        except BaseException:
            duplex.close()
            raise

    async def _addresses(self, endpoint: Endpoint) -> list[Address]:
        """Return the endpoint's addresses, in the order in which to try them."""
        if not isinstance(endpoint.host, str):
            return [endpoint.host]
        async with self._lookup_slots:
            found = dict.fromkeys(map(unmapped, await self._backend.resolve(endpoint.host)))
        if not found:
            raise OSError("its name has no address")
        # Alternate the families, so that a broken one costs a single attempt.
        first = next(iter(found)).version
        pairs = zip_longest((a for a in found if a.version == first), (a for a in found if a.version != first))
        return [address for address in chain.from_iterable(pairs) if address is not None]

    async def _connect_to_any(self, addresses: Sequence[Address], port: int) -> DialResult:
        """Try each address in turn. Only the last one may take longer than _ATTEMPT_TIMEOUT."""
        for address in addresses[:-1]:
            try:
                async with asyncio.timeout(_ATTEMPT_TIMEOUT):
                    return DialResult(await self._backend.connect(address, port), Endpoint(address, port))
            except OSError:
                continue
        return DialResult(await self._backend.connect(addresses[-1], port), Endpoint(addresses[-1], port))


def _allowed_addresses(
    endpoint: Endpoint, policy: NetworkPolicy, addresses: Sequence[Address], own: Collection[Address]
) -> list[Address]:
    """Return the addresses that the policy allows for this endpoint. Raise Blocked if there are none."""
    if route := policy.routes.get(endpoint):
        denials = {address: policy.check_routed(endpoint, Endpoint(address, route.port)) for address in addresses}
    else:
        denials = {address: policy.check_address(endpoint, address, own) for address in addresses}
    if allowed := [address for address, denial in denials.items() if denial is None]:
        return allowed
    raise Blocked(next(filter(None, denials.values())))


def _describe_error(error: OSError) -> str:
    """Describe an error without its address, since the guest must not learn where a route leads."""
    if isinstance(error, socket.gaierror):
        return "its name was not found"
    return os.strerror(error.errno) if error.errno else str(error)
