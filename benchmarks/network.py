"""The proxy beside a direct connection. The same code runs in a plain kernel and in a sandboxed one."""

import contextlib
import multiprocessing
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from functools import partial

import psutil
from jupyter_client.blocking.client import BlockingKernelClient

from tests.support.internet import Internet

from .contenders import execute, managed, trivial_cell
from .measure import MIB, Samples, interleaved, report, timed
from .rig import KERNEL, Rig, User

GIB = 1 << 30
_CLIENT = f"""
import os, ssl, urllib.request, requests
opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
headers = {{'Authorization': os.environ['KEY']}}
def download(url):
    buffer, size = bytearray(1 << 20), 0
    with opener.open(url + '/big') as reply:
        while count := reply.readinto(buffer):
            size += count
    assert size == {GIB}
def with_requests(url):
    assert all(requests.get(url, headers=headers).text == 'ok' for _ in range(200))
def with_one_context(url):
    assert all(opener.open(urllib.request.Request(url, headers=headers)).read() == b'ok' for _ in range(200))
"""


def run(rig: Rig, rounds: int) -> list[bool]:
    with contextlib.ExitStack() as stack:
        user = stack.enter_context(User(engine="bubblewrap"))
        internet = stack.enter_context(Internet(user))
        port = stack.enter_context(_server(internet.context("localhost", "open.test", "secret.test")))
        internet.routes = {"open.test:443": port, "secret.test:443": port}
        internet.configure('secrets.KEY = { from_env = "KEY", hosts = ["secret.test"] }', allow_net=["open.test"])
        os.environ["KEY"] = "benchmark-key"
        sandboxed = stack.enter_context(managed(KERNEL, user.workspace))
        neighbour = stack.enter_context(managed(KERNEL, user.workspace))
        # Loading the root certificates is much of a request's time, so both sides get the same ones.
        _timed(sandboxed, "import os, shutil; shutil.copy(os.environ['SSL_CERT_FILE'], 'roots.pem')")
        os.environ.update(dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), str(user.workspace / "roots.pem")))
        plain = stack.enter_context(managed("python3", user.workspace))
        for client in (plain, sandboxed):
            _timed(client, _CLIENT)
        ways = {
            "direct": (plain, f"localhost:{port}"),
            "open": (sandboxed, "open.test"),
            "secret": (sandboxed, "secret.test"),
        }

        def measure(function: str, *names: str) -> dict[str, Samples]:
            return interleaved(
                {n: partial(_timed, ways[n][0], f"{function}('https://{ways[n][1]}')") for n in names}, rounds
            )

        usual = measure("with_requests", *ways)
        lean = measure("with_one_context", *ways)
        quiet = interleaved({"cell": partial(trivial_cell, neighbour)}, 200)["cell"]
        with _memory_growth(user.gateways()[0]) as growth:
            big = measure("download", "direct", "open")
        downloading = threading.Thread(
            target=_timed, args=(sandboxed, "for _ in range(3): download('https://open.test')")
        )
        downloading.start()
        meanwhile = []
        while downloading.is_alive():
            meanwhile.append(trivial_cell(neighbour))
    met = [
        report("1 GiB download", big["open"], "direct", big["direct"], 2.5),
        report("neighbour's trivial cell", meanwhile, "with no download", quiet, 3),
        report("200 requests.get", usual["open"], "direct", usual["direct"], 1.5),
        report("  with a secret", usual["secret"], "direct", usual["direct"], 2.5),
        report("200 bare TLS requests", lean["open"], "direct", lean["direct"], 1.5),
        report("  with a secret", lean["secret"], "direct", lean["direct"], 2.5),
    ]
    print(f"Over {rounds + 1} downloads the gateway's memory grew by at most {max(growth) / MIB:.1f} MiB.")
    return met


def _timed(client: BlockingKernelClient, code: str) -> float:
    return timed(partial(execute, client, code))


@contextlib.contextmanager
def _memory_growth(process: psutil.Process) -> Iterator[list[int]]:
    before = process.memory_info().rss
    samples = [0]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            samples.append(process.memory_info().rss - before)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


@contextlib.contextmanager
def _server(context: ssl.SSLContext) -> Iterator[int]:
    """Run a minimal TLS server in its own process, so that its cost hides no difference. Yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, context), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


def _serve(listener: socket.socket, context: ssl.SSLContext) -> None:
    piece = bytes(1 << 20)
    while True:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), context.wrap_socket(connection, server_side=True) as secure:
            is_big = secure.recv(65536).startswith(b"GET /big")
            head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {GIB if is_big else 2}\r\n\r\n"
            if is_big:
                secure.sendall(head.encode())
                for _ in range(GIB // len(piece)):
                    secure.sendall(piece)
            else:
                secure.sendall(head.encode() + b"ok")
