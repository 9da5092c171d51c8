"""A real Jupyter server in a process of its own."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import uuid
from urllib.parse import urlsplit

import requests
import websocket

from . import forks
from .waiting import eventually

_FRONTENDS = ("jupyterlab", "notebook", "jupyter_lsp")


def send(method, url, headers=(), **options):
    """Send a request. Names under `localhost` lead to the loopback, as they do in a browser."""
    parts, headers = urlsplit(url), dict(headers or ())
    if parts.hostname.endswith(".localhost"):
        url, headers = url.replace(parts.hostname, "127.0.0.1", 1), {"Host": parts.netloc, **headers}
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, headers=headers, timeout=120, **options)


class Client:
    """A client of the Jupyter server at `url`."""

    def __init__(self, url, token):
        self.url, self.token = url, token

    def request(self, method, path, body=None, **options):
        options.setdefault("headers", {"Authorization": f"token {self.token}"})
        return send(method, self.url + path, json=body, **options)

    def open_session(self, path="notebook.ipynb", kernel="sandboxed-python"):
        body = {"path": path, "name": path.rpartition("/")[2], "type": "notebook", "kernel": {"name": kernel}}
        return self.request("POST", "api/sessions", body)

    def start_kernel(self, path=None, kernel="sandboxed-python"):
        response = self.open_session(path or f"{uuid.uuid4()}.ipynb", kernel)
        assert response.status_code == 201, response.text
        return Socket(self, response.json()["kernel"]["id"])

    def open_socket(self, path):
        line = socket.create_connection(("127.0.0.1", urlsplit(self.url).port), 60)
        url = f"ws{self.url.removeprefix('http')}{path}"
        return websocket.create_connection(url, 60, header=[f"Authorization: token {self.token}"], socket=line)


class Server(Client):
    """A server of the world's user.

    A bare `jupyter_server` loads no frontend unless `frontends` is True, since they double the time of its start.
    """

    def __init__(
        self,
        world,
        *arguments,
        app="jupyter_server",
        frontends=False,
        root=None,
        poll=0.5,
        lax=False,
        python=sys.executable,
    ):
        self.token = secrets.token_hex(16)
        self.log = world.root / f"server-{self.token[:6]}.log"
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
        options += [f"--ServerApp.allow_unauthenticated_access={lax}", f"--KernelRestarter.time_to_dead={poll}"]
        if app == "jupyter_server" and not frontends:
            options += [f"--ServerApp.jpserver_extensions={name}=False" for name in _FRONTENDS]
        with open(os.devnull) as nothing, open(self.log, "w") as log:
            self.process = forks.popen(
                [python, "-P", "-m", app, *options, *arguments],
                cwd=root or world.workspace,
                env={**world.env, "JUPYTER_TOKEN": self.token, **forks.SERVER_VARIABLES},
                stdin=nothing,
                stdout=log,
                stderr=log,
            )
        info = world.home / f".local/share/jupyter/runtime/jpserver-{self.process.pid}.json"
        eventually(lambda: "is running at" in self.log.read_text() or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log.read_text()
        eventually(lambda: self._answers(info))  # it says that it is running before it listens

    def _answers(self, info):
        with contextlib.suppress(requests.ConnectionError, FileNotFoundError, json.JSONDecodeError):
            self.url = json.loads(info.read_text())["url"]
            return self.request("GET", "api").ok

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGABRT)  # it then logs where each thread is
            self.process.wait()
            if _is_held_by_anyio(self.log.read_text()):
                return
            raise AssertionError(f"the server did not stop:\n{self.log.read_text()}") from None
        finally:
            self.process.kill()
            self.process.wait()


def _is_held_by_anyio(log):
    """Recognise a hang of Jupyter's own: its loop stops during a file request, and anyio's thread waits for ever."""
    *others, main = log.partition("Fatal Python error")[2].split("(most recent call first):")[1:] or [""]
    return "in _shutdown" in main and bool(others) and all("/anyio/" in thread for thread in others)


class Socket:
    """A browser's websocket to one kernel."""

    def __init__(self, server, kernel_id):
        self.id = kernel_id
        self.path = f"api/kernels/{kernel_id}"
        self.socket = server.open_socket(f"{self.path}/channels?session_id={uuid.uuid4()}")

    def send(self, code):
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": "execute_request",
            "session": "test",
            "version": "5.3",
        }
        content = {"code": code, "silent": False}
        message = {
            "header": header,
            "parent_header": {},
            "metadata": {},
            "content": content,
            "channel": "shell",
        }
        self.socket.send(json.dumps(message))
        return header["msg_id"]

    def until(self, wanted):
        """Return the messages up to and including the first wanted one."""
        seen = [json.loads(self.socket.recv())]
        while not wanted(seen[-1]):
            seen.append(json.loads(self.socket.recv()))
        return seen

    def until_state(self, state, request=None):
        return self.until(
            lambda m: (
                m["content"].get("execution_state") == state and request in (None, m["parent_header"].get("msg_id"))
            )
        )

    def run(self, code):
        """Run a cell. Return what it prints, followed by the name of its error if it has one."""
        request = self.send(code)
        own = [m for m in self.until_state("idle", request) if m["parent_header"].get("msg_id") == request]
        return "".join(m["content"].get("text") or m["content"].get("ename", "") for m in own).strip()
