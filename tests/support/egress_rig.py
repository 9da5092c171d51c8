"""The gate and its proxy, with an injected resolver and connector.

Addresses here are data: the connector notes what it was asked for and joins the test's own loopback server.
"""

import asyncio
import contextlib
import socket
import ssl
from ipaddress import ip_address

from sandbox_kernel.egress.dialer import Blocked, Dialer, DialerBackend, Unreachable
from sandbox_kernel.egress.gate import Gate, TrafficCount
from sandbox_kernel.egress.proxy import serve_proxy, serve_tunnel
from sandbox_kernel.policy.hosts import parse_endpoint
from sandbox_kernel.policy.network import NetworkPolicy
from sandbox_kernel.policy.rules import Rule, parse_entry
from sandbox_kernel.wire.aio import SocketDuplex

PUBLIC, OTHER, OWN, PRIVATE, METADATA = "11.0.0.1", "11.0.0.2", "11.0.0.9", "10.0.0.5", "169.254.169.254"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
CONNECTED = b"HTTP/1.1 200 Connected\r\n\r\n"


def rules(text):
    """Parse rules that are separated by spaces. A leading ~ marks a package mirror."""
    parsed = [(parse_entry(word.removeprefix("~")), word.startswith("~")) for word in text.split()]
    return [Rule(rule.target, rule.port, mirror) for rule, mirror in parsed]


def head(target, *headers, method="GET"):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: other.test", *headers, "", ""]).encode("latin-1")


def status(reply):
    return int(reply.split()[1])


class Guest:
    """A client that sends its chunks, and then either ends or stalls."""

    def __init__(self, chunks, stall):
        self.chunks, self.stall, self.received = list(chunks), stall, b""

    async def read(self):
        if self.stall and not self.chunks:
            await asyncio.Event().wait()
        return self.chunks.pop(0) if self.chunks else b""

    async def write(self, data):
        self.received += data

    def end(self):
        pass

    close = abort = end


class Rig:
    """A gate with a fake network. Each lookup takes the next of `answers`. The server sends `reply` after `until`."""

    def __init__(self, allow="a.test", deny="", ceilings=(), routes=None, answers=(PUBLIC,), down=()):
        routes = {parse_endpoint(name): parse_endpoint(place) for name, place in (routes or {}).items()}
        self.policy = NetworkPolicy(rules(allow), rules(deny), [rules(text) for text in ceilings], routes)
        self.answers, self.down = answers, down
        self.reply, self.until = OK, b"\r\n\r\n"
        self.lookups, self.dialled, self.upstream, self.refusals = [], [], [], []
        self.secrets = {}

    async def appeal(self, endpoint):
        return False

    def refused(self, endpoint, why):
        self.refusals.append(why.reason)

    def traffic_count(self, endpoint):
        return TrafficCount()

    def opened(self, *_):
        pass

    failed = withheld = opened

    async def _resolve(self, name):
        answer = self.answers[min(len(self.lookups), len(self.answers) - 1)]
        self.lookups.append(name)
        if answer is None:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [ip_address(text) for text in answer.split()]

    async def _serve(self, connection):
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            seen = await reader.readuntil(self.until)
            writer.write(self.reply)
            writer.write_eof()
            seen += await reader.read()
        except asyncio.IncompleteReadError as error:
            seen = error.partial
        self.upstream.append(seen)
        writer.close()

    def run(self, use):
        """Serve a guest, and return once every upstream connection has been closed."""

        async def main():
            async def connect(address, port):
                self.dialled.append((str(address), port))
                if str(address) in self.down:
                    raise ConnectionRefusedError(111, f"no answer from {address}")
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    near = socket.create_connection(listener.getsockname())
                    servers.create_task(self._serve(listener.accept()[0]))
                return SocketDuplex(*await asyncio.open_connection(sock=near))

            async with asyncio.timeout(30), asyncio.TaskGroup() as servers:
                gate = Gate(Dialer(DialerBackend(self._resolve, connect, lambda: {ip_address(OWN)})), self)
                gate.policy = self.policy
                gate.vault.hold(self.secrets)
                return await use(gate)

        return asyncio.run(main())

    def dial(self, target):
        async def use(gate):
            try:
                (await gate.open(parse_endpoint(target))).close()
            except Blocked as blocked:
                return blocked.denial.reason
            except Unreachable as error:
                return str(error)
            return "connected"

        return self.run(use)

    def proxy(self, *chunks, stall=False):
        guest = Guest(chunks, stall)
        self.run(lambda gate: serve_proxy(guest, gate))
        return guest.received

    def tunnel(self, target, *chunks, stall=False):
        guest = Guest(chunks, stall)
        self.run(lambda gate: serve_tunnel(guest, parse_endpoint(target), gate))
        return guest.received


def client_hello(name):
    """Return a ClientHello as OpenSSL writes it."""
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()
