"""A client of the REST routes, on a server under a base URL whose authorizer refuses what a `Deny` header names."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

from . import daemons
from .world import World

_CONFIG = """
from jupyter_server.auth import Authorizer
class ByHeader(Authorizer):
    async def is_authorized(self, handler, user, action, resource):
        return f"{action} {resource}" not in handler.request.headers.get("Deny", "")
c.ServerApp.authorizer_class = ByHeader
c.ServerApp.base_url = "/user/a@b/"
"""


class Api:
    def __init__(self, world, *arguments, **options):
        (world.settings.parent / "jupyter_server_config.py").write_text(_CONFIG)
        self.world, self.server = world, world.server(*arguments, **options)
        self.url = f"{self.server.url}api/sandbox/"
        self.login = {"Authorization": f"token {self.server.token}"}

    def __call__(self, method, path, body=None, headers=None, logged_in=True, **options):
        headers = {**(self.login if logged_in else {}), **(headers or {})}
        return self.server.request(method, f"api/sandbox/{path}", body, headers=headers, **options)

    def ok(self, method, path, body=None, **options):
        response = self(method, path, body, **options)
        assert response.ok, response.text
        return response.json()

    def run(self, command, sandbox="box"):
        return self.ok("POST", f"sandboxes/{sandbox}/exec", {"command": command})["stdout"]

    def names(self):
        return [sandbox["name"] for sandbox in self.ok("GET", "sandboxes")]

    def begin(self, method, path, headers):
        """Send only a request's head, and return the connection."""
        url = urlsplit(self.url)
        lines = [f"{method} {url.path}{path} HTTP/1.1", f"Host: {url.netloc}", *map("%s: %s".__mod__, headers.items())]
        connection = socket.create_connection((url.hostname, url.port), timeout=60)
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection


@contextlib.contextmanager
def serving(*arguments, settings="", **options):
    """Yield an `Api`, with a sandbox `box` that has the server's root as its workspace and no network."""
    daemons.need("bwrap")
    with World(allow_net=[]) as world:
        world.configure(settings)
        api = Api(world, *arguments, **options)
        api.ok("POST", "sandboxes", {"name": "box", "workspace": ".", "lifetime": "1h"})
        yield api
        assert "Traceback" not in (log := api.server.log.read_text()), log


def refusal(response):
    """Check that a reply has the form of an error, and return its status and reason."""
    error = response.json()
    assert response.headers["Content-Type"] == "application/json"
    assert list(error) == ["reason", "message", "hint"] and all(error.values()), error
    return response.status_code, error["reason"]


def lines(response):
    """Yield a streamed reply's objects, except the empty ones that keep it open."""
    found = (json.loads(line.removeprefix(b"data: ")) for line in response.iter_lines(None) if line)
    return filter(None, found)
