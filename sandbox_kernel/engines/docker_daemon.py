"""Blocking calls to a daemon that speaks Docker's API, with its errors put in our terms."""

import contextlib
import functools
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import SandboxError
from ..policy.units import format_size
from ..text import printable
from .base import EngineUnavailable, Progress
from .docker_config import GATEWAY_LABEL, Traits, empty_root

_START = "Install and start Docker or Podman's socket, or name a running one in DOCKER_HOST."
_TIMEOUT = 60


def find_socket(variables: Mapping[str, str]) -> str:
    if named := variables.get("DOCKER_HOST"):
        if not named.startswith("unix://"):
            raise EngineUnavailable(
                "DOCKER_HOST names a daemon that is not on a unix socket, and so cannot mount the workspace.",
                "Set DOCKER_HOST to a unix:// address, or unset it.",
            )
        return named.removeprefix("unix://")
    own = variables.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    usual = [
        "/var/run/docker.sock",
        f"{own}/docker.sock",
        f"{own}/podman/podman.sock",
        "/run/podman/podman.sock",
    ]
    usable = [path for path in usual if os.access(path, os.W_OK)] or [p for p in usual if os.path.exists(p)]
    if not usable:
        raise EngineUnavailable("Docker is not running.", _START)
    return usable[0]


def reach(path: str) -> "Daemon":
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(path)
        found = os.stat(path)
    except PermissionError:
        raise EngineUnavailable(
            f"You may not use Docker's socket {path}.",
            "Use rootless Podman, or join the group that owns the socket.",
        ) from None
    except OSError as error:
        raise EngineUnavailable(f"Docker is not running at {path} ({error.strerror}).", _START) from None
    return _known(path, found.st_ino, found.st_ctime_ns)


@functools.lru_cache(maxsize=16)
def _known(path: str, *_same_socket: int) -> "Daemon":
    return Daemon(path)


class Daemon:
    def __init__(self, path: str) -> None:
        import docker

        self.path = path
        self._errors = docker.errors
        self._importing = threading.Lock()
        try:
            with docker.APIClient(f"unix://{path}", version="auto", timeout=_TIMEOUT) as api:
                info = api.info()
                components = api.version().get("Components") or []
                # A client for each use: one that lasts keeps a connection open for each URL it has seen.
                self._client: Callable[[], Any] = functools.partial(
                    docker.APIClient, f"unix://{path}", version=api.api_version, timeout=_TIMEOUT
                )
        except (docker.errors.DockerException, OSError) as error:
            raise EngineUnavailable(f"Docker did not answer at {path} ({error}).", _START) from error
        security = " ".join(info.get("SecurityOptions") or [])
        podman = any("Podman" in component["Name"] for component in components)
        supports = {"memory": "MemoryLimit", "processes": "PidsLimit", "cpus": "CpuCfsQuota"}
        self.traits = Traits(
            podman=podman,
            rootless="rootless" in security,
            remaps_users="name=userns" in security,
            cores=info["NCPU"],
            enforced=frozenset(limit for limit, key in supports.items() if info.get(key)),
            runtimes=sorted(info.get("Runtimes") or ()),
            default_runtime=info.get("DefaultRuntime") or "runc",
        )

    def has_image(self, image: str) -> bool:
        with self._calling("look up the image") as api:
            try:
                api.inspect_image(image)
            except self._errors.NotFound:
                return False
        return True

    def empty_image(self, links: Sequence[tuple[str, str]]) -> str:
        archive = empty_root(links)
        name = f"localhost/sandbox-kernel-host:{hashlib.sha256(archive).hexdigest()[:12]}"
        with self._importing, self._calling("import the host image") as api:
            if not self.has_image(name):
                api.import_image_from_data(archive, repository=name)  # Podman ignores a separate tag
        return name

    def pull(self, image: str, progress: Progress, abandoned: threading.Event) -> None:
        progress(f"Pulling {image}")
        layers: dict[str, tuple[int, int]] = {}
        last_report = 0.0
        try:
            with self._client() as api, contextlib.closing(api.pull(image, stream=True, decode=True)) as events:
                for event in events:
                    if abandoned.is_set():
                        return
                    if "error" in event:
                        raise self._errors.DockerException(event["error"])
                    detail = event.get("progressDetail") or {}
                    if event.get("status") == "Downloading" and detail.get("total", 0) > 0:
                        layers[event["id"]] = detail.get("current", 0), detail["total"]
                        if time.monotonic() - last_report > 0.5:
                            last_report = time.monotonic()
                            done, total = (format_size(sum(column)) for column in zip(*layers.values(), strict=True))
                            progress(f"Pulling {image}: {done} of {total}")
        except (self._errors.DockerException, OSError) as error:
            raise SandboxError(
                "image_missing",
                f"The image {image} is not on this machine, and pulling it failed: {_cause(error)}",
                f"Check `image` in sandbox.toml. For a private image, run `docker pull {image}` first.",
            ) from error
        progress(f"Pulled {image}")

    def create(self, config: dict[str, Any], name: str) -> None:
        with self._calling("create the container") as api:
            api.create_container_from_config(config, name)

    def attach(self, name: str) -> socket.socket:
        with self._calling("attach to the container") as api:
            wanted = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
            stream = api.attach_socket(name, params=wanted)
            # The SDK wraps the connection in a response, which would close it when collected.
            with contextlib.closing(stream._response):
                return socket.socket(fileno=os.dup(stream.fileno()))

    def start(self, name: str) -> None:
        with self._calling("start the container") as api:
            api.start(name)

    def remove(self, name: str) -> None:
        """Returns once the container is gone, or the daemon is."""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            try:
                with self._client() as api:
                    with contextlib.suppress(self._errors.APIError):
                        api.kill(name)  # Podman's forced removal would first wait for a polite stop
                    api.remove_container(name, force=True, v=True)
                return
            except self._errors.NotFound:
                return
            except self._errors.APIError:  # it is being removed already
                time.sleep(0.05)
            except OSError:
                return

    def remove_all(self, gateway: str) -> None:
        with self._client() as api:
            containers = api.containers(all=True, filters={"label": f"{GATEWAY_LABEL}={gateway}"})
        for container in containers:
            self.remove(container["Id"])

    def first_process(self, name: str) -> tuple[str, int]:
        """The container's id and its process, or nothing if it has gone."""
        try:
            with self._client() as api:
                found = api.inspect_container(name)
        except (self._errors.DockerException, OSError):
            return "", 0
        return found["Id"], found["State"]["Pid"]

    def stats(self, name: str) -> dict[str, Any]:
        """May take a second or two. Empty if the container has gone."""
        try:
            with self._client() as api:
                is_recent = tuple(map(int, api.api_version.split("."))) >= (1, 41)
                return dict(api.stats(name, stream=False, one_shot=is_recent or None))
        except (self._errors.DockerException, OSError):
            return {}

    def memory_kills(self, name: str, since: float) -> int:
        filters = {"container": name, "event": "oom"}
        window = f"{since:.3f}", f"{time.time() + 0.1:.3f}"
        try:
            with self._client() as api, contextlib.closing(api.events(*window, filters=filters, decode=True)) as events:
                return sum(1 for _ in events)
        except (self._errors.DockerException, OSError):
            return 0

    @contextlib.contextmanager
    def _calling(self, action: str) -> Iterator[Any]:
        try:
            with self._client() as api:
                yield api
        except (self._errors.DockerException, OSError) as error:
            cause = _cause(error)
            no_python = "executable file" in cause and "not found" in cause
            raise SandboxError(
                "start_failed",
                f"Docker could not {action}: {cause}",
                "The image needs Python 3.9 or newer, as `python3`, with ipykernel."
                if no_python
                else "`jupyter sandbox doctor` checks the engine.",
            ) from error


def _cause(error: Exception) -> str:
    return printable(str(getattr(error, "explanation", None) or error), 600)
