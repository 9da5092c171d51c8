"""A client that reaches previews as a browser would, without looking up their names."""

import http.client
import json
import shutil
import socket
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import websocket

from .waiting import eventually


def start_app(box, port=8000, says="hello"):
    shutil.copy(Path(__file__).with_name("guest_app.py"), box.status().workspace)
    box.bg(["python", "guest_app.py", str(port), says])
    wait_for_port(box, port)


def wait_for_port(box, port):
    eventually(lambda: port in [one.port for one in box.ports().listening], 90)


def seen(folder):
    """Return the requests that the app has received."""
    file = Path(folder, "seen.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def dial(url, tls=None):
    parts = urlsplit(url)
    plain = socket.create_connection(("127.0.0.1", parts.port), 60)
    return tls.wrap_socket(plain, server_hostname=parts.hostname) if tls else plain


def send(url, method="GET", headers=(), body=None, tls=None, **query):
    """Send a request, and return the reply with its body unread."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.sock = dial(url, tls)
    target = url.partition(parts.netloc)[2] + ("?" + urlencode(query, doseq=True)) * bool(query)
    connection.request(method, target, body, dict(headers))
    return connection.getresponse()


def fetch(url, *arguments, **options):
    with send(url, *arguments, **options) as reply:
        reply.data = reply.read()
    return reply


def open_socket(url, tls=None, **options):
    return websocket.create_connection("ws" + url[url.index(":") :], 60, socket=dial(url, tls), **options)
