"""The agent: process 1 of the box. It serves the gateway's channels, and ends the box when the stream closes."""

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
from . import home_links, layer, procfs, setuid
from .processes import Processes
from .stream import Channel, Stream, in_background, reserve_threads, splice

TYPE_CHECKING = False  # importing `typing` would add a tenth to the agent's start
if TYPE_CHECKING:
    from typing import Any

    from .activation import CondaActivation
    from .dns_stub import StubResolver


class GuestAgent:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._processes = Processes()
        self._image_env: dict[str, str] = {}
        self._site_folders: list[str] = []
        self._names: StubResolver | None = None
        self._conda: dict[str, Any] | None = None
        self._activation: CondaActivation | None = None

    def serve(self) -> None:
        for channel, service in self._stream.accept():
            try:
                in_background(self._handle, channel, service)
            except RuntimeError:  # the box has run out of processes, which threads count against
                channel.close()

    def _handle(self, channel: Channel, service: str) -> None:
        services = {
            "bind": self._bind,
            "finish-bind": self._settle,
            "build": self._build,
            "run": self._run,
            "signal": self._signal,
            "connect": _connect,
            "counters": _count,
            "left-running": self._processes.tell_if_left_running,
            "write": _write,
            "files": _files,
            "listen": self._listen_for_names,
            "sync": _sync,
            "ports": self._ports,
            "kernel-ready": self._note_kernel,
        }
        try:
            services[service](channel, channel.read_json())
        except EOFError:
            pass
        except (OSError, RuntimeError) as error:
            with contextlib.suppress(OSError):
                channel.write(records.json_record({"error": str(error)}))
        finally:
            channel.close()

    def _bind(self, channel: Channel, request: dict[str, Any]) -> None:
        """Nothing in here may run code from the layer or the workspace, which are not yet checked."""
        inodes = {}
        for path in request["identify"]:
            with contextlib.suppress(PermissionError):  # the gateway decides whether it can do without
                inodes[path] = os.stat(path)
        if request["keep_image_env"]:
            self._image_env = {name: value for name, value in os.environ.items() if value}
        if request["process_limit"]:
            with contextlib.suppress(ValueError):  # the limit in force is lower already
                resource.setrlimit(resource.RLIMIT_NPROC, (request["process_limit"],) * 2)
        setuid.forbid()
        os.makedirs(request["home"], exist_ok=True)
        if not request.get("is_spare"):
            _lead_to_mounts(request)
        self._site_folders = layer.prepare(request["environment"], request["site_folders"])
        for folder, scripts in request["scripts"].items():
            layer.redirect_scripts(folder, scripts, request["environment"])
        self._conda = request.get("activation")
        if self._conda and {"CONDA_EXE", "MAMBA_EXE"} & self._conda["variables"].keys():
            layer.redirect_conda(request["environment"])
        self._listen(socket.AF_UNIX, records.API_SOCKET, "api")
        self._listen(socket.AF_INET, ("127.0.0.1", records.PROXY_PORT), "proxy")
        os.umask(request["umask"])
        reply = {
            "inodes": {path: [found.st_dev, found.st_ino] for path, found in inodes.items()},
            "python": ".".join(map(str, sys.version_info[:3])),
        }
        channel.write(records.json_record(reply))
        reserve_threads()

    def _settle(self, channel: Channel, request: dict[str, Any]) -> None:
        """Do the rest of `bind`, for a box that was a spare. It may have been given a kept layer meanwhile."""
        for relative in request["home_links"]:
            path = os.path.join(request["home"], relative)
            if os.path.exists(path) and not os.path.islink(path):
                raise RuntimeError(f"its kernel has made ~/{relative}, where a link belongs")
        os.makedirs(request["home"], exist_ok=True)
        layer.prepare(request["environment"], self._site_folders)
        _lead_to_mounts(request)
        channel.write(records.json_record({}))

    def _build(self, channel: Channel, request: dict[str, Any]) -> None:
        """A builder has no layer, and no way to call the gateway."""
        self._image_env = {name: value for name, value in os.environ.items() if value}
        self._listen(socket.AF_INET, ("127.0.0.1", records.PROXY_PORT), "proxy")
        os.umask(0o022)
        channel.write(records.json_record({}))

    def _run(self, channel: Channel, request: dict[str, Any]) -> None:
        env = {**self._image_env, **request["env"]}
        env["PATH"] = ":".join(filter(None, (*request["path"], self._image_env.get("PATH"))))
        env["PATH"] = request["env"].get("PATH", env["PATH"])
        env, problem = self._activated(env)
        if request["spare"]:
            from .warm_checks import obstacle, writable_imports

            if why := obstacle(env) or (request["spare"] == "alone" and writable_imports(env, self._site_folders)):
                raise RuntimeError(why)
            request["cwd"] = records.WARM_KERNEL_FOLDER
            os.makedirs(records.WARM_KERNEL_FOLDER, exist_ok=True)
            os.utime(records.WARM_KERNEL_FOLDER)  # which tells the kernel when it began
        self._processes.run(channel, request, env, problem)

    def _activated(self, env: dict[str, str]) -> tuple[dict[str, str], str]:
        if not (self._conda or os.path.isdir(records.CONDA_SCRIPTS)):
            return env, ""
        from .activation import CondaActivation  # not before it is needed

        self._activation = self._activation or CondaActivation(**self._conda or {"variables": {}, "scripts": []})
        env, problem = self._activation.apply(env)
        return {**env, records.ACTIVATION_VARIABLE: problem} if problem else env, problem

    def _signal(self, channel: Channel, request: dict[str, Any]) -> None:
        self._processes.signal(request)

    def _note_kernel(self, channel: Channel, request: dict[str, Any]) -> None:
        if child := self._processes.find(request["id"]):
            child.own_sockets = procfs.sockets_of(child.process.pid)
        channel.write(records.json_record({}))

    def _ports(self, channel: Channel, request: dict[str, Any]) -> None:
        found = procfs.listening(self._processes.own_sockets(), request["most"])
        channel.write(records.json_record({"listening": found}))

    def _listen_for_names(self, channel: Channel, request: dict[str, Any]) -> None:
        from .dns_stub import StubResolver  # not before the kernel has been started

        self._names = self._names or StubResolver(self._stream)
        for port, endpoint in request["tunnels"]:
            self._names.tunnel(port, endpoint)
        channel.write(records.json_record({}))

    def _listen(self, family: int, address: str | tuple[str, int], label: str) -> None:
        listener = socket.socket(family)
        listener.bind(address)
        listener.listen(256)
        in_background(self._forward, listener, label)

    def _forward(self, listener: socket.socket, label: str) -> None:
        while True:
            try:
                connection, _ = listener.accept()
                if connection.family == socket.AF_INET:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_background(lambda accepted: splice(accepted, self._stream.open(label)), connection)
                del connection
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(0.05)


def _lead_to_mounts(request: dict[str, Any]) -> None:
    """Link the mounts from the home folder, and make the folders that only hold them read-only."""
    home_links.create(request["home"], request["home_links"])
    for folder in request["holders"]:
        with contextlib.suppress(OSError):  # the engine has made it read-only, or root's
            os.chmod(folder, 0o555)


def _write(channel: Channel, request: dict[str, Any]) -> None:
    """Each whole or not at all, since programs may be reading them."""
    for path, content in request["files"].items():
        with contextlib.suppress(OSError):  # the guest's own doing, which must not keep it from starting
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(f"{path}.new", "w", encoding="utf-8") as file:
                file.write(content)
            os.replace(f"{path}.new", path)
    channel.write(records.json_record({}))


def _files(channel: Channel, request: dict[str, Any]) -> None:
    from ..files import service as file_service  # not before it is needed

    file_service.serve(channel, request)


def _sync(channel: Channel, request: dict[str, Any]) -> None:
    from ..files.sync import serve

    serve(channel, request)


def _count(channel: Channel, request: dict[str, Any]) -> None:
    reply = {"memory_kills": procfs.memory_kills(), "process_refusals": procfs.process_refusals()}
    if request.get("threads"):
        reply["threads"] = procfs.thread_count()
    channel.write(records.json_record(reply))


def _connect(channel: Channel, request: dict[str, Any]) -> None:
    """It waits for a listener to appear, if asked to, for as long as the gateway keeps the channel open."""
    while True:
        try:
            connection = _dial(request["address"])
            break
        except (FileNotFoundError, ConnectionRefusedError):
            if not request["waits"]:
                raise
            if channel.wait_closed(0.005):
                return
    channel.write(records.json_record({}))
    splice(connection, channel)


def _dial(address: str | int) -> socket.socket:
    if isinstance(address, str):
        return _connected(socket.AF_UNIX, address)
    try:
        connection = _connected(socket.AF_INET, ("127.0.0.1", address))
    except ConnectionRefusedError as refused:
        try:  # where a server that was told `localhost` may be
            connection = _connected(socket.AF_INET6, ("::1", address))
        except OSError:
            raise refused from None
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _connected(family: int, address: str | tuple[str, int]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def main(ready: bytes) -> None:
    # Move the stream out of the way of anything that prints.
    incoming, outgoing = os.dup(0), os.dup(1)
    with contextlib.suppress(OSError):
        incoming = outgoing = _connected(socket.AF_UNIX, records.STREAM_SOCKET).detach()
    os.write(1, ready)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # So that `pkill python` spares the agent. Unlike ignoring a signal, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.stack_size(512 * 1024)
    with contextlib.suppress(ConnectionError):
        GuestAgent(Stream(incoming, outgoing)).serve()
    os._exit(0)
