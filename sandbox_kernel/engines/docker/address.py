"""Finding a Docker daemon as the `docker` command would, and connecting to it."""

import asyncio
import hashlib
import json
import os
import socket
import ssl
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ...errors import suggest
from ...policy.regions import Region, needs_tls, read_host
from ...text import printable, quoted
from ..base import EngineUnavailable

_MAX_FILE_BYTES = 1 << 20
_CHOOSE = "`docker context ls` lists them, and `docker context use NAME` picks one."

START_HINT = (
    "Install and start Docker or Podman's socket, or name a running one in DOCKER_HOST. In WSL, start Docker Desktop "
    "and turn on its integration for this distribution."
    if sys.platform == "linux"
    else "Start Docker Desktop, or pick a running daemon with `docker context use`."
)
ENV_NAMES = (
    "DOCKER_HOST",
    "DOCKER_CERT_PATH",
    "DOCKER_TLS_VERIFY",
    "XDG_RUNTIME_DIR",
    "DOCKER_CONTEXT",
    "DOCKER_CONFIG",
    "HOME",
)
TLS_FILES = ("ca.pem", "cert.pem", "key.pem")

USUAL_SOCKETS = (
    *("/var/run/docker.sock", "{own}/docker.sock", "{own}/podman/podman.sock", "/run/podman/podman.sock"),
    # Docker Desktop on a Mac and on Linux, Colima, OrbStack and Rancher Desktop.
    *("{home}/.docker/run/docker.sock", "{home}/.docker/desktop/docker.sock", "{home}/.colima/default/docker.sock"),
    *("{home}/.config/colima/default/docker.sock", "{home}/.orbstack/run/docker.sock", "{home}/.rd/docker.sock"),
)

_CONNECT_TIMEOUT = 10
# Drop a connection whose peer has been silent for a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}


class DockerContext(NamedTuple):
    """A context, as `docker context` manages them."""

    name: str
    host: str
    cert_path: str | None
    files: tuple[str, ...]
    """The files that selected the context and describe it."""


def _home(env: Mapping[str, str]) -> str:
    return env.get("HOME") or os.path.expanduser("~")


def _current_context(env: Mapping[str, str]) -> DockerContext | None:
    """Return the selected context, or None for the default one.

    As for the `docker` command, DOCKER_HOST outranks DOCKER_CONTEXT, which outranks config.json.
    """
    if env.get("DOCKER_HOST"):
        return None
    folder = env.get("DOCKER_CONFIG") or f"{_home(env)}/.docker"
    if not os.path.isabs(folder):  # it would be relative to a notebook's folder
        raise EngineUnavailable(f"DOCKER_CONFIG is {quoted(folder)}, which is not a full path.", "Correct it.")
    config = f"{folder}/config.json"
    name = env.get("DOCKER_CONTEXT") or _read_string(config, "currentContext")
    if not name or name == "default":
        return None
    key = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    meta_file = f"{folder}/contexts/meta/{key}/meta.json"
    tls_folder = f"{folder}/contexts/tls/{key}/docker"
    if not (host := _read_string(meta_file, "Endpoints", "docker", "Host")):
        known = _context_names(f"{folder}/contexts/meta")
        raise EngineUnavailable(
            f"Docker has no context {quoted(name)}.", printable(f"{suggest(name, known)} {_CHOOSE}")
        )
    return DockerContext(name, host, tls_folder if os.path.isdir(tls_folder) else None, (config, meta_file))


def _context_names(folder: str) -> list[str]:
    keys = os.listdir(folder) if os.path.isdir(folder) else []
    return ["default", *filter(None, (_read_string(f"{folder}/{key}/meta.json", "Name") for key in keys))]


def _read_string(path: str, *keys: str) -> str | None:
    """Return the string under these nested keys of a JSON file, or None if the file or a key is missing.

    A broken file is an error, because ignoring it could select another daemon.
    """
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            found: Any = json.loads(file.read(_MAX_FILE_BYTES).strip() or b"{}")
        for key in keys:
            found = (found or {}).get(key)
        if not isinstance(found, str | None):
            raise ValueError
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not as Docker writes it, or is over 1 MiB"
        hint = "Correct it, or name the daemon in DOCKER_HOST."
        raise EngineUnavailable(printable(f"Docker's settings cannot be read from {path}: {cause}."), hint) from None
    return found


class DaemonAddress(NamedTuple):
    """Where a daemon listens. Notes for the sweep store it as a JSON list, so the order of its fields is fixed."""

    url: str
    cert_path: str | None = None

    def __str__(self) -> str:
        return self.path or self.url

    @property
    def path(self) -> str | None:
        """The path of the unix socket, or None for TCP."""
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    @property
    def tls_files(self) -> list[str]:
        return [f"{self.cert_path}/{name}" for name in TLS_FILES] if self.cert_path else []

    def check(self) -> tuple[int, ...]:
        """Raise EngineUnavailable if nothing listens here. This blocks.

        Return a value that changes when the unix socket is recreated, as it is when the daemon restarts.
        """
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
            hint = START_HINT if self.path else "Check the address, the network, and that the daemon is running."
            raise EngineUnavailable(f"Docker is not running at {self} ({error.strerror or error}).", hint) from None
        return found.st_ino, found.st_ctime_ns

    async def open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Open a raw connection to the daemon."""
        if self.path:
            return await asyncio.open_unix_connection(self.path)
        context = await asyncio.to_thread(self._ssl_context)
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
        self._ssl_context()
        socket.create_connection(self._endpoint(), _CONNECT_TIMEOUT).close()
        return ()

    def _ssl_context(self) -> ssl.SSLContext | None:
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


def find_address(region: Region, env: Mapping[str, str]) -> DaemonAddress:
    """Return the region's host, or else DOCKER_HOST, Docker's current context or the first usual socket."""
    if region.host:
        return DaemonAddress(region.host, region.cert_path)
    if docker_host := env.get("DOCKER_HOST"):
        return _from_docker_host(docker_host, env)
    if context := _current_context(env):
        return _from_context(context)
    runtime_folder = env.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    paths = [path.format(own=runtime_folder, home=_home(env)) for path in USUAL_SOCKETS]
    writable = [path for path in paths if os.access(path, os.W_OK)]
    # A socket that we may not use still gives a better error than none.
    candidates = writable or [path for path in paths if os.path.exists(path)]
    if not candidates:
        raise EngineUnavailable("Docker is not running.", START_HINT)
    return DaemonAddress(f"unix://{candidates[0]}")


def key_files(region: Region, env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the files whose reader could control the daemon, or whose writer could select another."""
    context = None if region.host else _current_context(env)
    return *find_address(region, env).tls_files, *(context.files if context else ())


def _from_context(context: DockerContext) -> DaemonAddress:
    which = f"Docker's context {quoted(context.name)}"
    hint = "Or pick another with `docker context use`."
    try:
        url = read_host(context.host)
    except ValueError as error:
        raise EngineUnavailable(f"{which} cannot be used: {error}.", f"Correct it. {hint}") from None
    if needs_tls(url) and not context.cert_path:
        raise EngineUnavailable(f"{which} is {url}, which needs TLS.", f"Give it `ca`, `cert` and `key`. {hint}")
    return DaemonAddress(url, context.cert_path if url.startswith("tcp://") else None)


def _from_docker_host(docker_host: str, env: Mapping[str, str]) -> DaemonAddress:
    try:
        url = read_host(docker_host)
    except ValueError as error:
        raise EngineUnavailable(f"DOCKER_HOST is wrong: {error}.", "Correct it, or unset it.") from None
    folder = env.get("DOCKER_CERT_PATH", "")
    if url.startswith("tcp://") and os.path.isabs(folder):
        return DaemonAddress(url, folder)
    if needs_tls(url) or (url.startswith("tcp://") and env.get("DOCKER_TLS_VERIFY")):
        raise EngineUnavailable(
            f"DOCKER_HOST is {url}, which needs TLS.",
            f"Set DOCKER_CERT_PATH to the full path of a folder with {', '.join(TLS_FILES)}.",
        )
    return DaemonAddress(url)
