"""Where a Docker daemon is, and connecting to it."""

import asyncio
import os
import socket
import ssl
import sys
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from ..policy.regions import Region, needs_tls, read_host
from ..text import quoted
from . import docker_context
from .base import EngineUnavailable

START = (
    "Install and start Docker or Podman's socket, or name a running one in DOCKER_HOST. In WSL, start Docker Desktop "
    "and turn on its integration for this distribution."
    if sys.platform == "linux"
    else "Start Docker Desktop, or pick a running daemon with `docker context use`."
)
VARIABLES = ("DOCKER_HOST", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY", "XDG_RUNTIME_DIR", *docker_context.VARIABLES)
TLS_FILES = ("ca.pem", "cert.pem", "key.pem")

USUAL = (
    *("/var/run/docker.sock", "{own}/docker.sock", "{own}/podman/podman.sock", "/run/podman/podman.sock"),
    # Docker Desktop on a Mac and on Linux, Colima, OrbStack and Rancher Desktop.
    *("{home}/.docker/run/docker.sock", "{home}/.docker/desktop/docker.sock", "{home}/.colima/default/docker.sock"),
    *("{home}/.config/colima/default/docker.sock", "{home}/.orbstack/run/docker.sock", "{home}/.rd/docker.sock"),
)

_CONNECT_TIMEOUT = 10
# A peer that has been silent for a minute has gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}


class Address(NamedTuple):
    url: str
    cert_path: str | None = None

    def __str__(self) -> str:
        return self.path or self.url

    @property
    def path(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    @property
    def tls_files(self) -> list[str]:
        return [f"{self.cert_path}/{name}" for name in TLS_FILES] if self.cert_path else []

    def check(self) -> tuple[int, ...]:
        """Blocks. Refuses if nothing listens there. What it returns changes when the socket is made anew."""
        try:
            if self.path is None:
                return self._check_tcp()
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(self.path)
            found = os.stat(self.path)
        except PermissionError:
            hint = "Use rootless Podman, or join the group that owns the socket."
            raise EngineUnavailable(f"You may not use Docker's socket {self}.", hint) from None
        except OSError as error:
            hint = START if self.path else "Check the address, the network, and that the daemon is running."
            raise EngineUnavailable(f"Docker is not running at {self} ({error.strerror or error}).", hint) from None
        return found.st_ino, found.st_ctime_ns

    async def open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self.path:
            return await asyncio.open_unix_connection(self.path)
        context = await asyncio.to_thread(self._context)
        reader, writer = await asyncio.open_connection(*self._endpoint(), ssl=context)
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return reader, writer

    def _endpoint(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 0

    def _check_tcp(self) -> tuple[int, ...]:
        self._context()
        socket.create_connection(self._endpoint(), _CONNECT_TIMEOUT).close()
        return ()

    def _context(self) -> ssl.SSLContext | None:
        if not self.cert_path:
            return None
        authority, certificate, key = self.tls_files
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(authority)
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise EngineUnavailable(
                f"The TLS files for {self} cannot be read from {self.cert_path} ({error.strerror}).",
                f"That folder needs {', '.join(TLS_FILES)}, and the key must have no password.",
            ) from None
        return context


def find(region: Region, variables: Mapping[str, str]) -> Address:
    if region.host:
        return Address(region.host, region.cert_path)
    if named := variables.get("DOCKER_HOST"):
        return _from_variables(named, variables)
    if context := docker_context.current(variables):
        return _from_context(context)
    own = variables.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    usual = [path.format(own=own, home=docker_context.home(variables)) for path in USUAL]
    usable = [path for path in usual if os.access(path, os.W_OK)] or [p for p in usual if os.path.exists(p)]
    if not usable:
        raise EngineUnavailable("Docker is not running.", START)
    return Address(f"unix://{usable[0]}")


def key_files(region: Region, variables: Mapping[str, str]) -> tuple[str, ...]:
    """Whoever reads or writes one of these has the daemon, or chooses another."""
    context = None if region.host else docker_context.current(variables)
    return *find(region, variables).tls_files, *(context.files if context else ())


def _from_context(context: docker_context.Context) -> Address:
    which, hint = f"Docker's context {quoted(context.name)}", "Or pick another with `docker context use`."
    try:
        url = read_host(context.host)
    except ValueError as error:
        raise EngineUnavailable(f"{which} cannot be used: {error}.", f"Correct it. {hint}") from None
    if needs_tls(url) and not context.cert_path:
        raise EngineUnavailable(f"{which} is {url}, which needs TLS.", f"Give it `ca`, `cert` and `key`. {hint}")
    return Address(url, context.cert_path if url.startswith("tcp://") else None)


def _from_variables(named: str, variables: Mapping[str, str]) -> Address:
    try:
        url = read_host(named)
    except ValueError as error:
        raise EngineUnavailable(f"DOCKER_HOST is wrong: {error}.", "Correct it, or unset it.") from None
    folder = variables.get("DOCKER_CERT_PATH", "")
    if url.startswith("tcp://") and os.path.isabs(folder):
        return Address(url, folder)
    if needs_tls(url) or (url.startswith("tcp://") and variables.get("DOCKER_TLS_VERIFY")):
        raise EngineUnavailable(
            f"DOCKER_HOST is {url}, which needs TLS.",
            f"Set DOCKER_CERT_PATH to the full path of a folder with {', '.join(TLS_FILES)}.",
        )
    return Address(url)
