"""Local servers under made-up host names, and the settings that route a world's sandboxes to them."""

import contextlib
import gzip
import http.server
import json
import ssl
import threading
from urllib.parse import parse_qsl, urlsplit

import trustme

FETCH = """
import os, socket, urllib.request, urllib.error
def fetch(url, headers={}, data=None, direct=False):
    opener = urllib.request.build_opener(*[urllib.request.ProxyHandler({})] * direct)
    try:
        return opener.open(urllib.request.Request(url, data, headers), timeout=60).read().decode()
    except OSError as error:
        return f'failed: {error}'
"""


class Internet(contextlib.ExitStack):
    def __init__(self, world):
        super().__init__()
        self.world, self.routes = world, {}
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(world.home / "ca.pem")

    def context(self, *names):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.authority.issue_cert(*names).configure_cert(context)
        return context

    def api(self, *endpoints, context=None, handler=None):
        """Start one server for all these names. It uses TLS if the first is on port 443."""
        if endpoints[0].endswith(":443"):
            context = context or self.context(*(endpoint.partition(":")[0] for endpoint in endpoints))
        server = self.enter_context(Api(context, handler or Handler))
        self.routes |= dict.fromkeys(endpoints, server.port)
        return server

    def configure(self, more="", network="", **profile):
        routes = [f'"{name}" = "127.0.0.1:{port}"' for name, port in self.routes.items()]
        lines = [more, "[network]", 'ca_file = "~/ca.pem"', network, "[network.routes]", *routes]
        self.world.configure("\n".join(lines), **profile)

    def kernel(self, **options):
        kernel = self.world.kernel(**options)
        kernel.ok(FETCH)
        kernel.id = kernel.manager.kernel_id
        return kernel


class Api(http.server.ThreadingHTTPServer):
    """An HTTP server that records each request in `seen`. A stream's second event waits for `go_on`."""

    request_queue_size = 128

    def __init__(self, context, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port, self.seen, self.go_on = self.server_address[1], [], threading.Event()
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def header(self, name):
        return [request["headers"].get(name) for request in self.seen]

    def handle_error(self, *_):
        pass

    def __exit__(self, *error):
        self.go_on.set()
        self.shutdown()
        super().__exit__(*error)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(
            {"method": self.command, "path": self.path, "headers": headers, "body": body.decode("latin-1")}
        )
        self.answer(body)

    do_POST = do_DELETE = do_GET

    def answer(self, body):
        url, echo = urlsplit(self.path), json.dumps(self.server.seen[-1]).encode()
        if url.path == "/echo":
            self.reply(echo, {"X-Echo": self.headers.get("Authorization", "")})
        elif url.path == "/gzip":
            self.reply(gzip.compress(echo), {"Content-Encoding": "gzip"})
        elif url.path == "/bytes":
            self.reply(b"x" * int(dict(parse_qsl(url.query))["n"]))
        elif url.path == "/v1/chat/completions":
            self.stream()
        else:
            self.reply(b"hello")

    def reply(self, body, headers=(), status=200):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        for word in ("first", self.headers.get("Authorization", "")):
            event = {"choices": [{"index": 0, "delta": {"content": word}}]}
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.server.go_on.wait(60)
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *arguments):
        pass
