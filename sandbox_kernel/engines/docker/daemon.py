"""Blocking calls to a daemon that speaks Docker's API, with its errors put in our terms."""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from ...api.images import FALLBACK_IMAGE_PREFIX
from ...errors import SandboxError
from ...text import format_size, printable
from ..base import BoxContext, EngineUnavailable, Mount, Progress
from ..containers import GATEWAY_LABEL
from ..images import OWN_IMAGE_PREFIX
from ..linux.cgroups import CONTROLLERS, LIMIT_FILES
from .address import START, DaemonAddress
from .config import DRAFT_LABEL, DaemonInfo, empty_root_archive, unstarted_container

_MOST = 8
_threads = ThreadPoolExecutor(_MOST)
_going: set[Future[None]] = set()


def remove_in_background(remove: Callable[[], None]) -> None:
    """Blocks only if there are many already."""
    if len(_going) >= _MOST:
        remove()
    else:
        _going.add(removal := _threads.submit(remove))
        removal.add_done_callback(_forget)


def wait_for_removals() -> None:
    """Blocks until those that were left going are over."""
    wait(_going.copy())


def _forget(removal: Future[None]) -> None:
    _going.discard(removal)
    removal.result()  # so that a failure is logged


NOTE = "docker-"
"""How the names of notes begin that say on which daemon a gateway has containers or drafts."""

_TIMEOUT = 60
_ATTACH_HEADER = struct.Struct(">B3xI")
_NO_IMAGE = "localhost/sandbox-kernel-no-such-image:0"
_DESKTOPS = ("Docker Desktop", "Rancher Desktop")
_READ_LIMITS = """
import json, os, sys
paths = {name: f"/sys/fs/cgroup/{folder}/{name}" for name in sys.argv[1:] for folder in (name.split(".")[0], "")
         if os.path.exists(f"/sys/fs/cgroup/{folder}/{name}")}
os.write(1, json.dumps({name: open(path).read() for name, path in paths.items()}).encode())
"""


def connect(address: DaemonAddress) -> "Daemon":
    return _known(address, *address.check())


def as_name(image: str) -> str:
    """Docker would take a short name such as "db" for the start of any image's id."""
    return f"{image}:latest" if re.fullmatch("[0-9a-f]{1,11}", image) else image


def noted(note: Path) -> DaemonAddress | None:
    """The daemon that a note in a gateway's folder names, unless another sweep has just removed the note."""
    try:
        return DaemonAddress(*json.loads(note.read_text()))
    except (FileNotFoundError, ValueError):
        return None


async def frame(attached: asyncio.StreamReader) -> tuple[int, bytes] | None:
    """The next piece of a container's output, after its descriptor's number. None at the end."""
    try:
        source, size = _ATTACH_HEADER.unpack(await attached.readexactly(_ATTACH_HEADER.size))
        return source, await attached.readexactly(size)
    except (asyncio.IncompleteReadError, OSError):
        return None


@functools.lru_cache(maxsize=16)
def _known(address: DaemonAddress, *_same_socket: int) -> "Daemon":
    return Daemon(address)


class Daemon:
    def __init__(self, address: DaemonAddress) -> None:
        import docker

        self.address = address
        self.errors = docker.errors
        self._importing = threading.Lock()
        self._sees: dict[Path, bool] = {}
        try:
            files = address.tls_files
            tls = docker.tls.TLSConfig((files[1], files[2]), files[0], verify=True) if files else False
            client = functools.partial(docker.APIClient, address.url, timeout=_TIMEOUT, tls=tls)
            with client(version="auto") as api:
                info = api.info()
                podman = any("Podman" in part["Name"] for part in api.version().get("Components") or [])
                offered = _limits_of_podman(api) if podman else _limits_of_docker(info)
                # A client for each use: one that lasts keeps a connection open for each URL it has seen.
                self.client: Callable[..., Any] = functools.partial(client, version=api.api_version)
        except (docker.errors.DockerException, OSError) as error:
            hint = START if address.path else "Check the address, and that the TLS files are that daemon's."
            raise EngineUnavailable(f"Docker did not answer at {address} ({cause_of(error)}).", hint) from error
        self._ahead = _skew(info.get("SystemTime") or "")
        security = " ".join(info.get("SecurityOptions") or [])
        self.memory: int | None = info.get("MemTotal") or None
        self.is_in_a_vm = sys.platform != "linux" or any(name in str(info.get("OperatingSystem")) for name in _DESKTOPS)
        """Then it has this machine's files only by file sharing, if at all."""
        self.traits = DaemonInfo(
            podman=podman,
            rootless="rootless" in security,
            remaps_users="name=userns" in security,
            cores=info["NCPU"],
            offered=offered,
            runtimes=sorted(info.get("Runtimes") or ()),
            default_runtime=info.get("DefaultRuntime") or "runc",
            # Docker Desktop's machine may run the same kernel, as on WSL, and yet share no socket with us.
            has_our_kernel=info.get("KernelVersion") == os.uname().release and not self.is_in_a_vm,
        )

    def sees(self, folder: Path) -> bool:
        """Whether it has this machine's very files. `folder` is a gateway's, whose random name no other machine has.

        File sharing does not count. Its inode numbers are its own, so no mount could be checked, and on a disk that
        ignores letter case `.GIT` would lead past the read-only mount on `.git`.
        """
        return not self.is_in_a_vm and self._finds(folder)

    def has_file_sharing(self, folder: Path) -> bool:
        return self.is_in_a_vm and not self.traits.podman and self._finds(folder)

    def _finds(self, folder: Path) -> bool:
        """A socket may be forwarded from anywhere, so it is asked for a container with that mount.

        Docker checks mounts before the image, so there one that it lacks makes this one request that creates nothing.
        """
        if self.address.path and folder not in self._sees:
            image = self.empty_image(()) if self.traits.podman else _NO_IMAGE
            name, site = (
                f"sandbox-kernel-{secrets.token_hex(8)}",
                BoxContext(folder.name.removeprefix("g-"), "", folder, {}),
            )
            with self._calling("check a mount") as api:
                try:
                    api.create_container_from_config(
                        unstarted_container(image, [Mount(str(folder), "/seen")], site), name
                    )
                except self.errors.APIError as error:
                    self._sees[folder] = str(folder) not in str(error.explanation)
                else:
                    self._sees[folder] = self._shows_new_file(api, name, folder)
        return self._sees.get(folder, False)

    def _shows_new_file(self, api: Any, container: str, folder: Path) -> bool:
        """Podman makes a mount's source if it is missing. This removes the container."""
        try:
            with tempfile.NamedTemporaryFile(dir=folder) as marker:
                list(api.get_archive(container, f"/seen/{Path(marker.name).name}")[0])
        except self.errors.NotFound:
            return False
        finally:
            self.remove(container)
        return True

    def image_id(self, image: str) -> str:
        with self._calling("look up the image") as api:
            return str(api.inspect_image(image)["Id"])

    def has_image(self, image: str) -> bool:
        with self._calling("look up the image") as api:
            try:
                api.inspect_image(image)
            except self.errors.NotFound:
                return False
        return True

    def empty_image(self, links: Sequence[tuple[str, str]]) -> str:
        archive = empty_root_archive(links)
        name = f"localhost/sandbox-kernel-host:{hashlib.sha256(archive).hexdigest()[:12]}"
        with self._importing, self._calling("import the host image") as api:
            if not self.has_image(name):
                api.import_image_from_data(archive, repository=name)  # Podman ignores a separate tag
        return name

    async def provide(self, image: str, progress: Progress) -> None:
        if await asyncio.to_thread(self.has_image, image):
            return
        if image.startswith(FALLBACK_IMAGE_PREFIX):
            raise SandboxError(
                "image_missing",
                f"Sandboxes here run on an image of your Python environment, and Docker at {self.address} has none.",
                f"Run `jupyter sandbox kernelspec add{' --build-image' * (sys.platform == 'linux')}` to build it. "
                "For a kernel on another environment, give its --python or --conda again.",
            )
        if image.startswith(OWN_IMAGE_PREFIX):
            message = f"The image {image}, which an install of system packages made, is not at {self.address}."
            raise SandboxError("image_missing", message, "Start from the image that it was made of, and install again.")
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()

        def report(text: str) -> None:
            loop.call_soon_threadsafe(lambda: abandoned.is_set() or progress(text))

        try:
            await asyncio.to_thread(self._pull, image, report, abandoned)
        finally:
            abandoned.set()

    def _pull(self, image: str, progress: Progress, abandoned: threading.Event) -> None:
        progress(f"Pulling {image}")
        layers: dict[str, tuple[int, int]] = {}
        last_report = 0.0
        try:
            with self.client() as api, contextlib.closing(self._begin_pull(api, image)) as events:
                for event in events:
                    if abandoned.is_set():
                        return
                    if "error" in event:
                        raise self.errors.DockerException(event["error"])
                    detail = event.get("progressDetail") or {}
                    if event.get("status") == "Downloading" and detail.get("total", 0) > 0:
                        layers[event["id"]] = detail.get("current", 0), detail["total"]
                        if time.monotonic() - last_report > 0.5:
                            last_report = time.monotonic()
                            done, total = (format_size(sum(column)) for column in zip(*layers.values(), strict=True))
                            progress(f"Pulling {image}: {done} of {total}")
        except (self.errors.DockerException, OSError) as error:
            raise SandboxError(
                "image_missing",
                f"The image {image} is not at {self.address}, and pulling it failed: {cause_of(error)}",
                f"Check `image` in sandbox.toml. For a private image, run `docker pull {image}` first.",
            ) from error
        progress(f"Pulled {image}")

    def _begin_pull(self, api: Any, image: str) -> Any:
        """Docker Desktop names a helper for logins, which may not be on our PATH. A public image needs none."""
        try:
            return api.pull(image, stream=True, decode=True)
        except self.errors.APIError:
            raise
        except self.errors.DockerException:
            return api.pull(image, stream=True, decode=True, auth_config={})

    def create(self, config: dict[str, Any], name: str) -> None:
        with self._calling("create the container") as api:
            api.create_container_from_config(config, name)

    async def attach(self, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Not by the SDK, whose TLS socket no event loop can take over."""
        head = f"POST /containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1 HTTP/1.1\r\n"
        head += "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n"
        with contextlib.ExitStack() as unless_attached:
            try:
                reader, writer = await self.address.open()
                unless_attached.callback(writer.transport.abort)
                writer.write(head.encode())
                status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode("latin-1")
                if status.split()[1:2] not in (["101"], ["200"]):
                    raise ConnectionError(status)
            except (OSError, EOFError, asyncio.LimitOverrunError) as error:
                raise _failure("attach to the container", error) from error
            unless_attached.pop_all()
        return reader, writer

    def unpack(self, name: str, archive: bytes) -> None:
        with self._calling("prepare the sandbox's volumes") as api:
            api.put_archive(name, "/", archive)

    def create_volume(self, name: str, labels: Mapping[str, str]) -> None:
        with self._calling("create a volume") as api:
            api.create_volume(name, labels=dict(labels))

    def volumes(self, labels: Mapping[str, str]) -> list[str]:
        with self._tidying("list volumes") as api:
            found = api.volumes({"label": [f"{key}={value}" for key, value in labels.items()]})["Volumes"] or []
        return [volume["Name"] for volume in found if labels.items() <= (volume["Labels"] or {}).items()]

    def remove_volumes(self, names: Iterable[str]) -> None:
        for name in names:
            with self._tidying("remove a volume") as api, contextlib.suppress(self.errors.NotFound):
                # A container that its gateway could not remove may still hold it.
                for container in api.containers(all=True, filters={"volume": name}):
                    self.remove(container["Id"])
                api.remove_volume(name)

    def start(self, name: str) -> None:
        with self._calling("start the container") as api:
            try:
                api.start(name)
            except self.errors.APIError as error:
                if "could not select device driver" not in cause_of(error):
                    raise
                raise SandboxError(
                    "no_gpu",
                    f"Docker at {self.address} has no way to share a GPU.",
                    "Install NVIDIA's container toolkit on its machine, or set gpus = 0. "
                    "Docker Desktop on a Mac has no GPU.",
                ) from None

    def remove(self, name: str) -> None:
        """Returns once the container is gone, or the daemon is."""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            try:
                with self.client() as api:
                    with contextlib.suppress(self.errors.APIError):
                        api.kill(name)  # Podman's forced removal would first wait for a polite stop
                    api.remove_container(name, force=True, v=True)
                return
            except self.errors.NotFound:
                return
            except self.errors.APIError:  # it is being removed already
                time.sleep(0.05)
            except OSError:
                return

    def remove_all(self, gateway: str) -> None:
        with self._tidying("list containers") as api:
            containers = api.containers(all=True, filters={"label": f"{GATEWAY_LABEL}={gateway}"})
        for container in containers:
            self.remove(container["Id"])

    def remove_drafts(self, mark: str) -> None:
        """Those whose mark begins so. Removing one lays bare the one that it rested on."""
        deadline, is_waiting = time.monotonic() + 5, True
        while is_waiting:
            with self._tidying("remove a build's images") as api:
                found = api.images(filters={"label": DRAFT_LABEL, "dangling": True})
                drafts = [image["Id"] for image in found if image["Labels"][DRAFT_LABEL].startswith(mark)]
                is_waiting = bool(drafts) and time.monotonic() < deadline
                for id in drafts:
                    try:
                        api.remove_image(id)
                    except self.errors.APIError:  # the daemon's builder has yet to let go of it
                        time.sleep(0.1)

    def first_process(self, name: str) -> tuple[str, int]:
        """The container's id and its process, or nothing if it has gone."""
        try:
            with self.client() as api:
                found = api.inspect_container(name)
        except (self.errors.DockerException, OSError):
            return "", 0
        return found["Id"], found["State"]["Pid"]

    def limit_files(self, name: str, python: str) -> dict[str, str]:
        """Read the files of a container's control groups from inside it. Empty if that fails."""
        try:
            with self.client() as api:
                command = api.exec_create(name, [python, "-I", "-S", "-c", _READ_LIMITS, *LIMIT_FILES], stderr=False)
                with contextlib.closing(api.exec_start(command, stream=True)) as output:
                    return msgspec.json.decode(next(output, b""), type=dict[str, str])
        except (self.errors.DockerException, OSError, msgspec.DecodeError):
            return {}

    def has_newer_image(self, name: str) -> bool:
        """Than the container's, under the same name. True also if there is no telling."""
        try:
            with self.client() as api:
                found = api.inspect_container(name)
                now = api.inspect_image(found["Config"]["Image"])["Id"]
        except (self.errors.DockerException, OSError):
            return True
        return bool(now.removeprefix("sha256:") != found["Image"].removeprefix("sha256:"))

    def stats(self, name: str) -> dict[str, Any]:
        """May take a second or two. Empty if the container has gone."""
        try:
            with self.client() as api:
                is_recent = tuple(map(int, api.api_version.split("."))) >= (1, 41)
                return dict(api.stats(name, stream=False, one_shot=is_recent or None))
        except (self.errors.DockerException, OSError):
            return {}

    def memory_kills(self, name: str, since: float) -> int:
        filters = {"container": name, "event": "oom"}
        window = f"{since + self._ahead:.3f}", f"{time.time() + self._ahead + 0.1:.3f}"
        try:
            with self.client() as api, contextlib.closing(api.events(*window, filters=filters, decode=True)) as events:
                return sum(1 for _ in events)
        except (self.errors.DockerException, OSError):
            return 0

    @contextlib.contextmanager
    def _calling(self, action: str) -> Iterator[Any]:
        try:
            with self.client() as api:
                yield api
        except (self.errors.DockerException, OSError) as error:
            raise _failure(action, error) from error

    @contextlib.contextmanager
    def _tidying(self, action: str) -> Iterator[Any]:
        try:
            with self._calling(f"{action} at {self.address}") as api:
                yield api
        except SandboxError as error:
            raise EngineUnavailable(error.message, error.hint) from error


def _limits_of_docker(info: Mapping[str, Any]) -> frozenset[str]:
    keys = {"memory": "MemoryLimit", "processes": "PidsLimit", "cpus": "CpuCfsQuota"}
    return frozenset(limit for limit, key in keys.items() if info.get(key))


def _limits_of_podman(api: Any) -> frozenset[str]:
    """Ask Podman's own API which controllers it may use.

    Its imitation of Docker's offers `memory` to a rootless user of cgroups v1, who has none, and never `cpus` on v2.
    """
    reply = api.get(f"{api.base_url}/v4.0.0/libpod/info", timeout=_TIMEOUT)
    reply.raise_for_status()
    available = reply.json()["host"].get("cgroupControllers") or ()
    return frozenset(limit for limit, controller in CONTROLLERS.items() if controller in available)


def _skew(its_time: str) -> float:
    """A daemon that is asked for events up to a time waits until its own clock gets there."""
    with contextlib.suppress(ValueError):
        if abs(ahead := datetime.fromisoformat(its_time).timestamp() - time.time()) > 2:
            return ahead + 1
    return 0.0


def _failure(action: str, error: Exception) -> SandboxError:
    cause = cause_of(error)
    no_python = "executable file" in cause and "not found" in cause
    return SandboxError(
        "start_failed",
        f"Docker could not {action}: {cause}",
        "The image needs Python 3.9 or newer, as `python3`, with ipykernel."
        if no_python
        else "`jupyter sandbox doctor` checks the engine.",
    )


def cause_of(error: Exception) -> str:
    return printable(str(getattr(error, "explanation", None) or error), 600)
