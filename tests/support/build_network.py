"""Network access for the steps of an image build, on a daemon that has no network.

A daemon in the machine's own network namespace would change the machine's interfaces. So this is an HTTP proxy that
listens on the daemon's loopback, which a build's host network is, and connects from ours.
"""

import contextlib
import ctypes
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit


class _Forward(socketserver.StreamRequestHandler):
    def handle(self):
        first = self.rfile.readline()
        method, target, _ = first.decode().split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        with socket.create_connection((url.hostname, url.port or 80)) as far:
            if method == "CONNECT":
                while self.rfile.readline().strip():
                    pass
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:  # a server must take a request in the form that a proxy gets
                far.sendall(first)
            back = threading.Thread(target=_pump, args=(far.recv, self.connection), daemon=True)
            back.start()
            _pump(self.rfile.read1, far)
            back.join()


def _pump(read, sink):
    with contextlib.suppress(OSError):
        while data := read(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def in_network_of(pid, work):
    """Call a function in a thread that has joined a process's network namespace. Its sockets stay in that namespace."""

    def joined():
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(joined).result()


@contextlib.contextmanager
def build_network(daemon):
    """Start the proxy, and yield the options that make `docker build` use it."""
    with in_network_of(daemon.pid, lambda: socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forward)) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        try:
            yield ["--network=host", f"--build-arg=http_proxy={url}", f"--build-arg=https_proxy={url}"]
        finally:
            proxy.shutdown()
