"""The guest agent's services. The agent is process 1 of the box, and the box ends when the stream closes.

The gateway opens one channel for each request, and the agent serves each channel in a thread. `wire/records.py`
lists the services. A module that only some boxes need is imported on first use, to keep it out of every start.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import sys
import threading
import time

from ...wire import records
from . import layer, processes, setuid
from .stream import Channel, Stream, in_background, reserve_threads, splice

TYPE_CHECKING = False  # importing `typing` would slow the agent's start
if TYPE_CHECKING:
    from typing import Any

    from .activation import CondaActivation
    from .dns_stub import StubResolver


class GuestAgent:
    """The state of one box: its processes, its image's env and its listeners."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._processes = processes.Processes()
        self._image_env: dict[str, str] = {}
        self._site_folders: list[str] = []
        self._resolver: StubResolver | None = None
        self._conda: dict[str, Any] | None = None
        """The variables and scripts that activate the image's conda environment, if it has one."""
        self._activation: CondaActivation | None = None

    def serve(self) -> None:
        """Serve the gateway's channels until the stream closes."""
        for channel, service in self._stream.accept():
            try:
                in_background(self._handle, channel, service)
            except RuntimeError:  # the box has reached its process limit, which counts threads too
                channel.close()

    def _handle(self, channel: Channel, service: str) -> None:
        """Run one service, and close its channel. An OSError or a RuntimeError becomes an `error` reply."""
        services = {
            "bind": self._bind,
            "finish-bind": self._finish_bind,
            "build": self._prepare_builder,
            "run": self._run,
            "signal": self._signal,
            "connect": _connect,
            "counters": _counters,
            "left-running": self._left_running,
            "write": _write,
            "files": _files,
            "listen": self._start_resolver,
            "sync": _sync,
            "ports": self._ports,
            "kernel-ready": self._kernel_ready,
        }
        try:
            services[service](channel, channel.read_json())
        except EOFError:
            pass
        except (OSError, RuntimeError) as error:
            with contextlib.suppress(OSError):
                channel.write_json({"error": str(error)})
        finally:
            channel.close()

    def _bind(self, channel: Channel, request: dict[str, Any]) -> None:
        """Prepare the box, and report the inodes by which the gateway checks its mounts.

        This must run no code from the layer or the workspace, because those mounts are not checked yet.
        """
        inodes = {}
        for path in request["identify"]:
            with contextlib.suppress(PermissionError):  # the gateway decides whether it can do without this one
                status = os.stat(path)
                inodes[path] = [status.st_dev, status.st_ino]
        if request["keep_image_env"]:
            self._image_env = _own_env()
        if limit := request["process_limit"]:
            with contextlib.suppress(ValueError):  # the current limit is lower already
                resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
        setuid.forbid()
        os.makedirs(request["home"], exist_ok=True)
        if not request.get("is_spare"):
            _link_mounts(request)
        self._site_folders = layer.prepare(request["environment"], request["site_folders"])
        for folder, scripts in request["scripts"].items():
            layer.redirect_scripts(folder, scripts, request["environment"])
        self._conda = request.get("activation")
        if self._conda and {"CONDA_EXE", "MAMBA_EXE"} & self._conda["variables"].keys():
            layer.redirect_conda(request["environment"])
        self._listen(socket.AF_UNIX, records.API_SOCKET, "api")
        self._listen(socket.AF_INET, ("127.0.0.1", records.PROXY_PORT), "proxy")
        os.umask(request["umask"])
        channel.write_json({"inodes": inodes, "python": ".".join(map(str, sys.version_info[:3]))})
        reserve_threads()

    def _finish_bind(self, channel: Channel, request: dict[str, Any]) -> None:
        """Do the rest of `bind` for a warm box that a sandbox has taken. It may have a kept layer by now."""
        for relative in request["home_links"]:
            path = os.path.join(request["home"], relative)
            if os.path.exists(path) and not os.path.islink(path):
                raise RuntimeError(f"its kernel has made ~/{relative}, where a symlink belongs")
        os.makedirs(request["home"], exist_ok=True)
        layer.prepare(request["environment"], self._site_folders)
        _link_mounts(request)
        channel.write_json({})

    def _prepare_builder(self, channel: Channel, request: dict[str, Any]) -> None:
        """Prepare a box that builds an image. It has no layer, and cannot call the gateway's API."""
        self._image_env = _own_env()
        self._listen(socket.AF_INET, ("127.0.0.1", records.PROXY_PORT), "proxy")
        os.umask(0o022)
        channel.write_json({})

    def _run(self, channel: Channel, request: dict[str, Any]) -> None:
        """Run a command or a kernel, and stream its input and output until it exits."""
        env = {**self._image_env, **request["env"]}
        if "PATH" not in request["env"]:
            env["PATH"] = ":".join(filter(None, (*request["path"], self._image_env.get("PATH"))))
        env, warning = self._activate_conda(env)
        if request["prestart"]:
            self._prepare_warm_kernel(request, env)
        self._processes.run(channel, request, env, warning)

    def _prepare_warm_kernel(self, request: dict[str, Any], env: dict[str, str]) -> None:
        """Have a warm kernel start in an empty folder. Raise RuntimeError if it must not start early."""
        from . import warm_checks

        obstacle = warm_checks.early_start_obstacle(env)
        if not obstacle and request["prestart"] == "alone":
            obstacle = warm_checks.writable_imports(env, self._site_folders)
        if obstacle:
            raise RuntimeError(obstacle)
        request["cwd"] = records.WARM_KERNEL_FOLDER
        os.makedirs(records.WARM_KERNEL_FOLDER, exist_ok=True)
        os.utime(records.WARM_KERNEL_FOLDER)  # the kernel reads its start time from this folder

    def _activate_conda(self, env: dict[str, str]) -> tuple[dict[str, str], str]:
        """Return `env` with conda activated, and a warning for the user if that failed."""
        if not (self._conda or os.path.isdir(records.CONDA_SCRIPTS)):
            return env, ""
        if self._activation is None:
            from .activation import CondaActivation

            conda: dict[str, Any] = self._conda or {"variables": {}, "scripts": []}
            self._activation = CondaActivation(conda["variables"], conda["scripts"])
        env, warning = self._activation.apply(env)
        if warning:
            env[records.ACTIVATION_VARIABLE] = warning
        return env, warning

    def _signal(self, channel: Channel, request: dict[str, Any]) -> None:
        if child := self._processes.find(request["id"]):
            child.signal(request["signal"])

    def _left_running(self, channel: Channel, request: dict[str, Any]) -> None:
        channel.write_json({"left_running": self._processes.has_background_process()})

    def _kernel_ready(self, channel: Channel, request: dict[str, Any]) -> None:
        """Record the sockets that a kernel has before any cell runs, so that `ports` can leave them out."""
        if child := self._processes.find(request["id"]):
            child.kernel_sockets = processes.sockets_of(child.process.pid)
        channel.write_json({})

    def _ports(self, channel: Channel, request: dict[str, Any]) -> None:
        ports = processes.listening_ports(self._processes.kernel_sockets())
        channel.write_json({"listening": ports[: request["most"]]})

    def _start_resolver(self, channel: Channel, request: dict[str, Any]) -> None:
        """Start the DNS stub if it is not running, and listen on each tunnel's port."""
        from .dns_stub import StubResolver

        self._resolver = self._resolver or StubResolver(self._stream)
        for port, endpoint in request["tunnels"]:
            self._resolver.add_tunnel(port, endpoint)
        channel.write_json({})

    def _listen(self, family: int, address: str | tuple[str, int], label: str) -> None:
        """Forward each connection to `address` to the gateway, on a channel with this label."""
        listener = socket.socket(family)
        listener.bind(address)
        listener.listen(256)
        in_background(self._accept_forever, listener, label)

    def _accept_forever(self, listener: socket.socket, label: str) -> None:
        while True:
            try:
                in_background(self._stream.forward, listener.accept()[0], label)
            except (OSError, RuntimeError):  # the box is out of descriptors or threads, for now
                time.sleep(0.05)


def _own_env() -> dict[str, str]:
    """Return the env that the image gave to the agent, without the empty variables."""
    return {name: value for name, value in os.environ.items() if value}


def _link_mounts(request: dict[str, Any]) -> None:
    """Make symlinks to the mounts in the home folder. Make the folders that only lead to a mount read-only."""
    layer.link_home(request["home"], request["home_links"])
    for folder in request["holders"]:
        with contextlib.suppress(OSError):  # it is read-only already, or belongs to root
            os.chmod(folder, 0o555)


def _write(channel: Channel, request: dict[str, Any]) -> None:
    """Write small text files. Each is replaced atomically, since a program may be reading it."""
    for path, content in request["files"].items():
        with contextlib.suppress(OSError):  # the guest's code put something in the way; the box must still start
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(f"{path}.new", "w", encoding="utf-8") as file:
                file.write(content)
            os.replace(f"{path}.new", path)
    channel.write_json({})


def _files(channel: Channel, request: dict[str, Any]) -> None:
    from ..files.service import serve

    serve(channel, request)


def _sync(channel: Channel, request: dict[str, Any]) -> None:
    from ..files.sync import serve

    serve(channel, request)


def _counters(channel: Channel, request: dict[str, Any]) -> None:
    reply = {"memory_kills": processes.memory_kills(), "process_refusals": processes.process_refusals()}
    if request.get("threads"):
        reply["threads"] = processes.thread_count()
    channel.write_json(reply)


def _connect(channel: Channel, request: dict[str, Any]) -> None:
    """Join the channel to a socket in the box. With `waits`, keep trying for as long as the channel is open."""
    while True:
        try:
            connection = _dial(request["address"])
            break
        except (FileNotFoundError, ConnectionRefusedError):
            if not request["waits"]:
                raise
            if channel.wait_closed(0.005):
                return
    channel.write_json({})
    splice(connection, channel)


def _dial(address: str | int) -> socket.socket:
    """Connect to a Unix socket's path, or to a port on the loopback interface."""
    if isinstance(address, str):
        return _open_socket(socket.AF_UNIX, address)
    try:
        connection = _open_socket(socket.AF_INET, ("127.0.0.1", address))
    except ConnectionRefusedError as refused:
        try:  # a server that was told to listen on `localhost` may have picked IPv6
            connection = _open_socket(socket.AF_INET6, ("::1", address))
        except OSError:
            raise refused from None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _open_socket(family: int, address: str | tuple[str, int]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def main(ready: bytes) -> None:
    """Write `ready` to standard output, and serve the gateway. Exit the process when the stream closes.

    The stream is standard input and output, unless the engine listens on a socket for it.
    """
    # The stream gets descriptors of its own, so that a stray print cannot corrupt it.
    incoming = os.dup(0)
    outgoing = os.dup(1)
    with contextlib.suppress(OSError):
        incoming = outgoing = _open_socket(socket.AF_UNIX, records.STREAM_SOCKET).detach()
    os.write(1, ready)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # `pkill python` must not end the agent. A child would inherit an ignored signal, but it inherits no handler.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.stack_size(512 * 1024)
    with contextlib.suppress(ConnectionError):
        GuestAgent(Stream(incoming, outgoing)).serve()
    os._exit(0)
