"""The official MCP client with a blocking interface, and a real `jupyter sandbox mcp` for it to call."""

import contextlib
import functools
import re
import subprocess

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.oauth import BearerAuth

from .waiting import eventually

KEY = "canary-bearer-key-0123456789"
ERAS = ("legacy", "auto")
"""The client's two modes: the protocol with a handshake and sessions, and the stateless one."""


class Agent(contextlib.ExitStack):
    """An MCP client. `heard` collects the notifications that arrive outside any call."""

    def __init__(self, server, mode="auto", key=None):
        super().__init__()
        self.heard = []

        async def hear(message):
            self.heard.append(message)

        with contextlib.ExitStack() as stack:
            self.portal = stack.enter_context(start_blocking_portal())
            client = Client(server, mode=mode, auth=key and BearerAuth(key), message_handler=hear, cache=None)
            self.client = stack.enter_context(self.portal.wrap_async_context_manager(client))
            self.push(stack.pop_all())

    @classmethod
    def launch(cls, world, *options, mode="auto", env=None):
        """Start a server, and connect to it over stdio."""
        command = {"command": "jupyter-sandbox", "args": ["mcp", *map(str, options)], "cwd": world.home}
        return cls(StdioServerParameters(**command, env=world.env | (env or {})), mode)

    def ask(self, method, *arguments, **options):
        return self.begin(method, *arguments, **options).result(200)

    def begin(self, method, *arguments, **options):
        """Start a call, and return a future that can cancel it."""
        return self.portal.start_task_soon(functools.partial(getattr(self.client, method), *arguments, **options))

    def call(self, operation, **arguments):
        return self.ask("call_tool", f"sandbox_{operation}", arguments)

    def ok(self, operation, **arguments):
        result = self.call(operation, **arguments)
        assert not result.is_error, text_of(result)
        return result.structured_content

    def refused(self, operation, **arguments):
        result = self.call(operation, **arguments)
        assert result.is_error, text_of(result)
        error = result.structured_content["error"]
        assert error["reason"] in text_of(result) and error["hint"]
        return error

    def sh(self, command, **arguments):
        done = self.ok("exec", command=command, **arguments)
        assert done["exit_code"] == 0, done
        return done["stdout"]

    def names(self):
        return [box["name"] for box in self.ok("list")["sandboxes"]]


class HttpServer(contextlib.ExitStack):
    def __init__(self, world, *options, key=KEY):
        super().__init__()
        self._log = world.root / f"mcp-{id(self)}.log"
        env = world.env | ({"JUPYTER_SANDBOX_MCP_KEY": key} if key else {})
        with self._log.open("w") as log:
            command = ["jupyter-sandbox", "mcp", "--http", "--port", "0", *map(str, options)]
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.callback(self._stop)
        eventually(lambda: "/mcp\n" in self.said or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.said
        self.url = re.search(r"http://\S+", self.said)[0]

    @property
    def said(self):
        return self._log.read_text()

    def agent(self, mode="auto", key=KEY):
        return Agent(self.url, mode, key)

    def _stop(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.said, self.said


def text_of(result):
    return result.content[0].text
