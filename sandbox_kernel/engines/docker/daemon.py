"""Calls to a daemon that speaks Docker's API, with its errors translated to ours. Plain functions block."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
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
from ...wire.http import encode_request, parse_response
from ..base import GATEWAY_LABEL, BoxContext, EngineUnavailable, Mount, Progress
from ..images import OWN_IMAGE_PREFIX
from ..linux.cgroups import CONTROLLERS, LIMIT_FILES
from .address import START_HINT, DaemonAddress
from .config import DRAFT_LABEL, DaemonInfo, empty_root_archive, unstarted_container

log = logging.getLogger(__name__)

_MAX_BACKGROUND_REMOVALS = 8
_removal_threads = ThreadPoolExecutor(_MAX_BACKGROUND_REMOVALS)
_removals: set[Future[None]] = set()

NOTE_PREFIX = "docker-"
"""Starts the name of a note that holds the address of a daemon on which a gateway has containers or drafts."""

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


def remove_in_background(remove: Callable[[], None]) -> None:
    """Remove a container whose processes have ended, which takes Docker far longer than ending them.

    If many removals are already running, this one runs at once and blocks.
    """
    if len(_removals) >= _MAX_BACKGROUND_REMOVALS:
        remove()
    else:
        removal = _removal_threads.submit(remove)
        _removals.add(removal)
        removal.add_done_callback(_on_removal_done)


def wait_for_removals() -> None:
    """Wait for the removals that run in the background."""
    wait(_removals.copy())


def _on_removal_done(removal: Future[None]) -> None:
    _removals.discard(removal)
    removal.result()  # so that a failure is logged


def connect(address: DaemonAddress) -> "Daemon":
    """Return the daemon at this address. It is inspected once, and again after it has restarted."""
    return _cached_daemon(address, *address.check())


def unambiguous_name(image: str) -> str:
    """Add a tag to a short name such as "db", which Docker would take for the start of an image's id."""
    return f"{image}:latest" if re.fullmatch("[0-9a-f]{1,11}", image) else image


def read_note(note: Path) -> DaemonAddress | None:
    """Return the address in a note, or None if the note is unreadable or another sweep has just removed it."""
    try:
        return DaemonAddress(*json.loads(note.read_text()))
    except (FileNotFoundError, ValueError):
        return None


async def read_frame(reader: asyncio.StreamReader) -> tuple[int, bytes] | None:
    """Read one frame of a container's output as (descriptor number, data). Return None at the end."""
    try:
        source, size = _ATTACH_HEADER.unpack(await reader.readexactly(_ATTACH_HEADER.size))
        return source, await reader.readexactly(size)
    except (asyncio.IncompleteReadError, OSError):
        return None


@functools.lru_cache(maxsize=16)
def _cached_daemon(address: DaemonAddress, *_socket_identity: int) -> "Daemon":
    return Daemon(address)


class Daemon:
    """One daemon. Get it from `connect`."""

    def __init__(self, address: DaemonAddress) -> None:
        import docker

        self.address = address
        self.errors = docker.errors
        self.failures = (docker.errors.DockerException, OSError)
        """What a call to the daemon may raise."""
        self._import_lock = threading.Lock()
        self._mountable: dict[Path, bool] = {}
        try:
            files = address.tls_files
            tls = docker.tls.TLSConfig((files[1], files[2]), files[0], verify=True) if files else False
            client = functools.partial(docker.APIClient, address.url, timeout=_TIMEOUT, tls=tls)
            with client(version="auto") as api:
                raw_info = api.info()
                podman = any("Podman" in part["Name"] for part in api.version().get("Components") or [])
                offered = _limits_of_podman(api) if podman else _limits_of_docker(raw_info)
                # Make a client for each use. A long-lived one keeps a connection open for each URL that it has seen.
                self.client: Callable[..., Any] = functools.partial(client, version=api.api_version)
        except self.failures as error:
            hint = START_HINT if address.path else "Check the address, and that the TLS files are that daemon's."
            raise EngineUnavailable(f"Docker did not answer at {address} ({error_text(error)}).", hint) from error
        self._clock_offset = _clock_offset_of(raw_info.get("SystemTime") or "")
        security = " ".join(raw_info.get("SecurityOptions") or [])
        self.memory: int | None = raw_info.get("MemTotal") or None
        self.is_in_a_vm = sys.platform != "linux" or any(
            name in str(raw_info.get("OperatingSystem")) for name in _DESKTOPS
        )
        """True if the daemon can have this machine's files only by file sharing."""
        self.info = DaemonInfo(
            podman=podman,
            rootless="rootless" in security,
            remaps_users="name=userns" in security,
            cores=raw_info["NCPU"],
            offered_limits=offered,
            runtimes=sorted(raw_info.get("Runtimes") or ()),
            default_runtime=raw_info.get("DefaultRuntime") or "runc",
            # Docker Desktop's machine may run the same kernel, as on WSL, and yet share no socket with us.
            shares_our_kernel=raw_info.get("KernelVersion") == os.uname().release and not self.is_in_a_vm,
        )
        log.debug("Connected to the daemon at %s: %r", address, self.info)

    def shares_filesystem(self, folder: Path) -> bool:
        """Return True if the daemon mounts this machine's own files.

        `folder` is a gateway's runtime folder, whose random name no other machine has. A virtual machine's file sharing
        does not count. Its inode numbers differ, so no mount could be checked. And on a disk that ignores letter case,
        `.GIT` would lead past the read-only mount on `.git`.
        """
        return not self.is_in_a_vm and self._can_mount(folder)

    def has_file_sharing(self, folder: Path) -> bool:
        """Return True if the daemon runs in a virtual machine that can mount this machine's files."""
        return self.is_in_a_vm and not self.info.podman and self._can_mount(folder)

    def _can_mount(self, folder: Path) -> bool:
        """Ask the daemon for a container that mounts `folder`, since even a unix socket may be forwarded from anywhere.

        Docker checks mounts before the image. So with a missing image, the check is one request that creates nothing.
        """
        if self.address.path and folder not in self._mountable:
            image = self.empty_image(()) if self.info.podman else _NO_IMAGE
            name = f"sandbox-kernel-{secrets.token_hex(8)}"
            context = BoxContext(folder.name.removeprefix("g-"), "", folder, {})
            with self._api("check a mount") as api:
                try:
                    api.create_container_from_config(
                        unstarted_container(image, [Mount(str(folder), "/seen")], context), name
                    )
                except self.errors.APIError as error:
                    self._mountable[folder] = str(folder) not in str(error.explanation)
                else:
                    self._mountable[folder] = self._shows_new_file(api, name, folder)
            log.debug("The daemon at %s can mount this machine's files: %s", self.address, self._mountable[folder])
        return self._mountable.get(folder, False)

    def _shows_new_file(self, api: Any, container: str, folder: Path) -> bool:
        """Check that a new file appears in the container, then remove the container.

        Creating the container proves nothing on Podman, which creates a mount's source if it is missing.
        """
        try:
            with tempfile.NamedTemporaryFile(dir=folder) as marker:
                list(api.get_archive(container, f"/seen/{Path(marker.name).name}")[0])
        except self.errors.NotFound:
            return False
        finally:
            self.remove(container)
        return True

    def image_id(self, image: str) -> str:
        with self._api("look up the image") as api:
            return str(api.inspect_image(image)["Id"])

    def has_image(self, image: str) -> bool:
        with self._api("look up the image") as api:
            try:
                api.inspect_image(image)
            except self.errors.NotFound:
                return False
        return True

    def empty_image(self, symlinks: Sequence[tuple[str, str]]) -> str:
        """Return the name of an empty image with these symlinks, and import it if it is missing."""
        archive = empty_root_archive(symlinks)
        name = f"localhost/sandbox-kernel-host:{hashlib.sha256(archive).hexdigest()[:12]}"
        with self._import_lock, self._api("import the host image") as api:
            if not self.has_image(name):
                api.import_image_from_data(archive, repository=name)  # Podman ignores a separate tag
        return name

    async def ensure_image(self, image: str, progress: Progress) -> None:
        """Pull the image if the daemon lacks it. Our own images cannot be pulled, so a missing one is an error."""
        if await asyncio.to_thread(self.has_image, image):
            return
        if image.startswith(FALLBACK_IMAGE_PREFIX):
            option = " --build-image" if sys.platform == "linux" else ""
            raise SandboxError(
                "image_missing",
                f"Sandboxes here run on an image of your Python environment, and Docker at {self.address} has none.",
                f"Run `jupyter sandbox kernelspec add{option}` to build it. "
                "For a kernel on another environment, give its --python or --conda again.",
            )
        if image.startswith(OWN_IMAGE_PREFIX):
            message = f"The image {image}, which an install of system packages made, is not at {self.address}."
            raise SandboxError("image_missing", message, "Start from the image that it was made of, and install again.")
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()

        def report_on_loop(text: str) -> None:
            if not abandoned.is_set():
                progress(text)

        def report(text: str) -> None:
            loop.call_soon_threadsafe(report_on_loop, text)

        log.debug("Pulling the image %r at %s", image, self.address)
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
        except self.failures as error:
            raise SandboxError(
                "image_missing",
                f"The image {image} is not at {self.address}, and pulling it failed: {error_text(error)}",
                f"Check `image` in sandbox.toml. For a private image, run `docker pull {image}` first.",
            ) from error
        progress(f"Pulled {image}")

    def _begin_pull(self, api: Any, image: str) -> Any:
        """Start a pull, without credentials if Docker Desktop's credential helper is not on our PATH."""
        try:
            return api.pull(image, stream=True, decode=True)
        except self.errors.APIError:
            raise
        except self.errors.DockerException:
            return api.pull(image, stream=True, decode=True, auth_config={})

    def create(self, config: dict[str, Any], name: str) -> None:
        with self._api("create the container") as api:
            api.create_container_from_config(config, name)

    async def attach(self, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Open the container's stdin and output.

        The SDK is not used, because asyncio cannot take over its TLS socket.
        """
        target = f"/containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1"
        headers = [("Host", "docker"), ("Connection", "Upgrade"), ("Upgrade", "tcp"), ("Content-Length", "0")]
        with contextlib.ExitStack() as on_error:
            try:
                reader, writer = await self.address.open()
                on_error.callback(writer.transport.abort)
                writer.write(encode_request("POST", target, headers))
                response = parse_response(await reader.readuntil(b"\r\n\r\n"))
                if response.status_code not in (101, 200):
                    raise ConnectionError(f"status {response.status_code} {response.reason.decode('latin-1')}")
            except (OSError, EOFError, asyncio.LimitOverrunError) as error:
                raise _failure("attach to the container", error) from error
            on_error.pop_all()
        return reader, writer

    def unpack(self, name: str, archive: bytes) -> None:
        """Extract a tar file at the root of a container."""
        with self._api("prepare the sandbox's volumes") as api:
            api.put_archive(name, "/", archive)

    def create_volume(self, name: str, labels: Mapping[str, str]) -> None:
        with self._api("create a volume") as api:
            api.create_volume(name, labels=dict(labels))

    def volumes(self, labels: Mapping[str, str]) -> list[str]:
        """Return the names of the volumes that have all these labels."""
        with self._cleanup_api("list volumes") as api:
            found = api.volumes({"label": [f"{key}={value}" for key, value in labels.items()]})["Volumes"] or []
        return [volume["Name"] for volume in found if labels.items() <= (volume["Labels"] or {}).items()]

    def remove_volumes(self, names: Iterable[str]) -> None:
        for name in names:
            with self._cleanup_api("remove a volume") as api, contextlib.suppress(self.errors.NotFound):
                # A container that its gateway could not remove may still hold it.
                for container in api.containers(all=True, filters={"volume": name}):
                    self.remove(container["Id"])
                api.remove_volume(name)

    def start(self, name: str) -> None:
        with self._api("start the container") as api:
            try:
                api.start(name)
            except self.errors.APIError as error:
                if "could not select device driver" not in error_text(error):
                    raise
                raise SandboxError(
                    "no_gpu",
                    f"Docker at {self.address} has no way to share a GPU.",
                    "Install NVIDIA's container toolkit on its machine, or set gpus = 0. "
                    "Docker Desktop on a Mac has no GPU.",
                ) from None

    def remove(self, name: str) -> None:
        """Kill and remove a container. Return once it has gone, the daemon has gone, or ten seconds have passed."""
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
        log.warning("The container %s at %s could not be removed in time.", name, self.address)

    def remove_containers(self, gateway: str) -> None:
        """Remove all containers of a gateway."""
        with self._cleanup_api("list containers") as api:
            containers = api.containers(all=True, filters={"label": f"{GATEWAY_LABEL}={gateway}"})
        for container in containers:
            log.debug("Removing the container %.12s, which gateway %s left", container["Id"], gateway)
            self.remove(container["Id"])

    def remove_drafts(self, label_prefix: str) -> None:
        """Remove the unnamed images whose draft label starts with this prefix.

        This repeats, because removing one draft exposes the draft that it was based on.
        """
        deadline = time.monotonic() + 5
        is_waiting = True
        while is_waiting:
            with self._cleanup_api("remove a build's images") as api:
                found = api.images(filters={"label": DRAFT_LABEL, "dangling": True})
                drafts = [image["Id"] for image in found if image["Labels"][DRAFT_LABEL].startswith(label_prefix)]
                is_waiting = bool(drafts) and time.monotonic() < deadline
                for image_id in drafts:
                    try:
                        api.remove_image(image_id)
                    except self.errors.APIError:  # the daemon's builder still uses it
                        time.sleep(0.1)

    def first_process(self, name: str) -> tuple[str, int]:
        """Return the container's id and its first process's pid, or ("", 0) if it has gone."""
        try:
            with self.client() as api:
                found = api.inspect_container(name)
        except self.failures:
            return "", 0
        return found["Id"], found["State"]["Pid"]

    def limit_files(self, name: str, python: str) -> dict[str, str]:
        """Read the files of a container's cgroups from inside it. Return {} if that fails."""
        try:
            with self.client() as api:
                command = api.exec_create(name, [python, "-I", "-S", "-c", _READ_LIMITS, *LIMIT_FILES], stderr=False)
                with contextlib.closing(api.exec_start(command, stream=True)) as output:
                    return msgspec.json.decode(next(output, b""), type=dict[str, str])
        except (self.errors.DockerException, OSError, msgspec.DecodeError):
            return {}

    def has_newer_image(self, name: str) -> bool:
        """Return True if the name of the container's image now refers to another image, or if that is unknown."""
        try:
            with self.client() as api:
                found = api.inspect_container(name)
                now = api.inspect_image(found["Config"]["Image"])["Id"]
        except self.failures:
            return True
        return bool(now.removeprefix("sha256:") != found["Image"].removeprefix("sha256:"))

    def stats(self, name: str) -> dict[str, Any]:
        """Return a container's statistics, or {} if it has gone. This may take a second or two."""
        try:
            with self.client() as api:
                is_recent = tuple(map(int, api.api_version.split("."))) >= (1, 41)
                return dict(api.stats(name, stream=False, one_shot=is_recent or None))
        except self.failures:
            return {}

    def memory_kills(self, name: str, since: float) -> int:
        """Count a container's out-of-memory events since a time on our clock."""
        filters = {"container": name, "event": "oom"}
        window = f"{since + self._clock_offset:.3f}", f"{time.time() + self._clock_offset + 0.1:.3f}"
        try:
            with self.client() as api, contextlib.closing(api.events(*window, filters=filters, decode=True)) as events:
                return sum(1 for _ in events)
        except self.failures:
            return 0

    @contextlib.contextmanager
    def _api(self, action: str) -> Iterator[Any]:
        """Yield a client, and turn its errors into a failed start."""
        try:
            with self.client() as api:
                yield api
        except self.failures as error:
            raise _failure(action, error) from error

    @contextlib.contextmanager
    def _cleanup_api(self, action: str) -> Iterator[Any]:
        """Yield a client, and turn its errors into EngineUnavailable, so that a sweep is repeated later."""
        try:
            with self._api(f"{action} at {self.address}") as api:
                yield api
        except SandboxError as error:
            raise EngineUnavailable(error.message, error.hint) from error


def _limits_of_docker(raw_info: Mapping[str, Any]) -> frozenset[str]:
    keys = {"memory": "MemoryLimit", "processes": "PidsLimit", "cpus": "CpuCfsQuota"}
    return frozenset(limit for limit, key in keys.items() if raw_info.get(key))


def _limits_of_podman(api: Any) -> frozenset[str]:
    """Ask Podman's own API which controllers it may use.

    Its Docker API is wrong here: it offers `memory` to a rootless user of cgroups v1, and never offers `cpus` on v2.
    """
    reply = api.get(f"{api.base_url}/v4.0.0/libpod/info", timeout=_TIMEOUT)
    reply.raise_for_status()
    available = reply.json()["host"].get("cgroupControllers") or ()
    return frozenset(limit for limit, controller in CONTROLLERS.items() if controller in available)


def _clock_offset_of(daemon_time: str) -> float:
    """Return the seconds to add to our time to get the daemon's, or 0 if the clocks are close.

    This matters because a daemon that is asked for events up to some time waits until its own clock gets there.
    """
    with contextlib.suppress(ValueError):
        if abs(ahead := datetime.fromisoformat(daemon_time).timestamp() - time.time()) > 2:
            return ahead + 1
    return 0.0


def _failure(action: str, error: Exception) -> SandboxError:
    cause = error_text(error)
    hint = "`jupyter sandbox doctor` checks the engine."
    if "executable file" in cause and "not found" in cause:
        hint = "The image needs Python 3.9 or newer, as `python3`, with ipykernel."
    return SandboxError("start_failed", f"Docker could not {action}: {cause}", hint)


def error_text(error: Exception) -> str:
    return printable(str(getattr(error, "explanation", None) or error), 600)
