"""Starting and stopping containers."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...aio import to_thread_uncancellable, uncancellable
from ...errors import suggest
from ...policy.regions import Region
from ...text import quoted
from ...wire import records
from ...wire.mux import WINDOW
from ..base import (
    Box,
    BoxContext,
    BoxSpec,
    Capabilities,
    Counters,
    EngineUnavailable,
    Mount,
    Overmount,
    Progress,
    Usage,
    is_gvisor,
)
from ..images import ImageEngine, Images
from ..linux import cgroups, uid_mapping
from ..linux.memory_watchdog import MEMORY_FOLDERS, MemoryWatchdog
from ..linux.namespaces import BoxNamespaces
from . import config, volumes
from .address import ENV_NAMES, find_address, key_files
from .daemon import (
    NOTE_PREFIX,
    Daemon,
    connect,
    read_frame,
    read_note,
    remove_in_background,
    unambiguous_name,
    wait_for_removals,
)
from .images import DockerImages

log = logging.getLogger(__name__)

_STDERR = 2
_KILL_TIMEOUT = 1.0


class StreamSocket:
    """A socket that carries a container's stream. Docker's attach would cost two more copies each way.

    The socket is mounted into the container. The guest agent connects before it says on stdout that it is ready, so by
    then there is a connection or there never will be. Only that connection is accepted, and the socket is closed before
    any guest code runs.
    """

    def __init__(self, path: Path) -> None:
        """Listen at `path`, which must be in a private folder. Raise OSError on failure."""
        self.mount = Mount(str(path), records.STREAM_SOCKET)
        self._path = path
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.setblocking(False)
            self._listener.bind(str(path))
            path.chmod(0o666)  # root's guest has an id of its own
            self._listener.listen(1)
        except OSError:
            self.close()
            raise

    async def accept(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """Return the agent's connection, or None if it could not connect, as under SELinux. It then uses stdio."""
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return None
        finally:
            self.close()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, WINDOW)
        return await asyncio.open_connection(sock=connection)

    def close(self) -> None:
        self._listener.close()
        self._path.unlink(missing_ok=True)


class Docker(ImageEngine):
    name = "docker"
    is_automatic = True
    env_names = ENV_NAMES

    def is_present(self, env: Mapping[str, str]) -> bool:
        try:
            path = find_address(Region(), env).path
            return path is None or os.access(path, os.W_OK)
        except EngineUnavailable:
            return False

    def runs_host(self, region: Region, env: Mapping[str, str]) -> bool:
        """Return False if the daemon runs in a virtual machine, as Docker Desktop's does."""
        if sys.platform != "linux":
            return False
        with contextlib.suppress(EngineUnavailable):
            return not (self.is_present(env) and _daemon(region, env).is_in_a_vm)
        return True

    def capabilities(self, region: Region, env: Mapping[str, str], folder: Path) -> Capabilities:
        daemon = _daemon(region, env)
        return Capabilities(
            mount=not region.sync and daemon.shares_filesystem(folder),
            place=daemon.address.url,
            key_files=key_files(region, env),
            memory=daemon.memory,
            cpus=daemon.info.cores,
            file_sharing=not region.sync and daemon.has_file_sharing(folder),
        )

    def images(self, context: BoxContext) -> Images:
        return DockerImages(self.name, _daemon(context.region, context.env), context)

    async def start(self, spec: BoxSpec, context: BoxContext, progress: Progress) -> Box:
        daemon = await asyncio.to_thread(_daemon_for, spec, context)
        info = daemon.info
        if spec.runtime:
            _check_runtime(spec.runtime, info)
        if info.podman:
            _check_paths_for_podman(spec)
        if spec.image is None:
            image = await asyncio.to_thread(daemon.empty_image, spec.symlinks)
        else:
            image = unambiguous_name(spec.image)
            spec = replace(spec, image=image)
            await daemon.ensure_image(image, progress)
        name = f"sandbox-kernel-{context.gateway}-{context.box}"
        note = context.folder / f"{NOTE_PREFIX}{context.box}"
        note.write_text(json.dumps(daemon.address))
        staging = uid_mapping.MountStaging(context)
        box = None
        stream_socket = None
        runtime = spec.runtime or info.default_runtime
        try:
            if spec.builder:
                ids = (0, 0)
                staged = spec
            elif spec.volumes:
                ids = (uid_mapping.GUEST_ID, uid_mapping.GUEST_ID)
                staged = await to_thread_uncancellable(
                    volumes.ensure_volumes, daemon, spec, context, ids, f"{name}-volumes"
                )
            else:
                ids = uid_mapping.guest_ids()
                staged = await to_thread_uncancellable(staging.stage, spec)
                if info.shares_our_kernel and _is_runc_like(runtime):
                    with contextlib.suppress(OSError):
                        stream_socket = StreamSocket(context.folder / f"s-{context.box}")
                        staged = replace(staged, mounts=(*staged.mounts, stream_socket.mount))
            await to_thread_uncancellable(daemon.create, config.box_container(staged, context, image, ids, info), name)
            box = _DockerBox(*await daemon.attach(name), daemon, spec, name, note, staging)
            box.stream_socket = stream_socket
            box.describe(runtime, is_remote=bool(spec.volumes))
            await to_thread_uncancellable(daemon.start, name)
        except BaseException:
            if stream_socket:
                stream_socket.close()
            await uncancellable(box.stop() if box else to_thread_uncancellable(_remove, daemon, name, note, staging))
            raise
        log.debug("Started the container %s from %r at %s, on %s", name, image, daemon.address, runtime)
        return box

    def finish(self) -> None:
        wait_for_removals()

    def sweep_boxes(self, gateway: str, folder: Path) -> None:
        for note in folder.glob(f"{NOTE_PREFIX}*"):
            if address := read_note(note):
                connect(address).remove_containers(gateway)
            note.unlink()

    def sweep(self, gateway: str, folder: Path) -> None:
        addresses = {read_note(note) for note in folder.glob(f"{NOTE_PREFIX}*")}
        for address in filter(None, addresses):
            # A daemon that has stopped has ended its containers, and removes them when it starts. Its volumes stay.
            with contextlib.suppress(EngineUnavailable):
                daemon = connect(address)
                daemon.remove_containers(gateway)
                daemon.remove_drafts(f"{gateway}-")
        for sandbox in volumes.noted_sandboxes(folder):
            volumes.release(gateway, folder, sandbox, ())

    def discard_volumes(self, context: BoxContext, names: Collection[str]) -> None:
        volumes.discard(context, names)

    def release_volumes(self, context: BoxContext, spared: Collection[str]) -> list[str]:
        try:
            return volumes.release(context.gateway, context.folder, context.sandbox, spared)
        except EngineUnavailable:
            return volumes.abandon(context, spared) if spared else []  # with none spared, a sweep tries again


def _daemon(region: Region, env: Mapping[str, str]) -> Daemon:
    return connect(find_address(region, env))


def _daemon_for(spec: BoxSpec, context: BoxContext) -> Daemon:
    """Return the region's daemon, after checking that it can mount what the spec needs."""
    daemon = _daemon(context.region, context.env)
    if daemon.info.podman and (context.region.sync or not daemon.shares_filesystem(context.folder)):
        raise EngineUnavailable(
            f"Podman at {daemon.address} cannot mount this machine's files, and only Docker can do without them.",
            "Run Docker on that machine, or use a Podman on this one, with no `sync`.",
        )
    if spec.mounts and not spec.volumes and (context.region.sync or not daemon.shares_filesystem(context.folder)):
        raise EngineUnavailable(
            f'Docker at {daemon.address} cannot mount this machine\'s files, which image = "host" is made of.',
            "Set `image`, in the region or the profile, to one with Python 3.9 and ipykernel. "
            "Or run `jupyter sandbox kernelspec add --build-image` for a kernel on an image of your own environment.",
        )
    return daemon


def _is_runc_like(runtime: str) -> bool:
    """Return True if this runtime's containers are processes of the daemon's own Linux kernel."""
    return any(name in runtime for name in ("runc", "crun")) and not is_gvisor(runtime)


def _check_runtime(runtime: str, info: config.DaemonInfo) -> None:
    if info.podman and runtime != info.default_runtime:
        raise EngineUnavailable(
            f"Podman's API would ignore runtime = '{runtime}' and use {info.default_runtime}.",
            f"Start the service as `podman --runtime {runtime} system service`, or remove the setting.",
        )
    if not info.podman and runtime not in info.runtimes:
        hint = f"{suggest(runtime, info.runtimes)} Others must first be added to the daemon's runtimes."
        raise EngineUnavailable(f"Docker has no runtime '{runtime}'.", hint)


def _check_paths_for_podman(spec: BoxSpec) -> None:
    """Refuse paths that could inject mount options. Podman joins a mount's fields with commas and splits them."""
    for path in (*(mount.source for mount in spec.mounts), *(item.target for item in spec.layout())):
        if set(path) & set(',"\r\n'):
            raise EngineUnavailable(
                f"Podman cannot mount {quoted(path)}: it has a comma, a double quote or a line break.",
                "Rename the folder, or use bubblewrap or Docker.",
            )


def _has_mounts_of(pid: int, container: str) -> bool:
    """Return True if the process has this container's /etc/hostname. This identifies one that has no cgroup."""
    try:
        mounts = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()]
    except OSError:
        return False
    return any(fields[4] == b"/etc/hostname" and container.encode() in fields[3] for fields in mounts)


def _remove(daemon: Daemon, name: str, note: Path, staging: uid_mapping.MountStaging) -> None:
    daemon.remove(name)
    staging.release()
    note.unlink(missing_ok=True)


class _DockerBox(Box):
    engine = Docker.name

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        daemon: Daemon,
        spec: BoxSpec,
        name: str,
        note: Path,
        staging: uid_mapping.MountStaging,
    ) -> None:
        super().__init__(reader, writer)
        self.stream_socket: StreamSocket | None = None
        self._attached = reader, writer
        self._stderr_task: asyncio.Task[None] | None = None
        self._daemon = daemon
        self._spec = spec
        self._first_pid = 0
        self._watchdog: MemoryWatchdog | None = None
        self._name = self.handle = name
        self._note = note
        self._staging = staging
        self._started_at = time.time()
        self._namespaces: BoxNamespaces | None = None
        self._meter: cgroups.UsageMeter | None = None
        self._may_be_reachable = True

    def describe(self, runtime: str, is_remote: bool) -> None:
        """Set the attributes that follow from the runtime. A remote container has volumes in place of mounts."""
        on_gvisor = is_gvisor(runtime)
        product = "Podman" if self._daemon.info.podman else "Docker"
        where = f" at {self._daemon.address}" if is_remote else ""
        self.isolation = f"a {product} container{where} on {runtime}"
        if on_gvisor:
            self.isolation += ", with a kernel of its own in user space"
        elif _is_runc_like(runtime):
            self.isolation += f", sharing {'its' if is_remote else 'the'} host's Linux kernel"
        self.process_rlimit = on_gvisor
        self.dies_of_processes = on_gvisor
        self.has_pinned_mounts = is_remote or uid_mapping.is_real_root()
        self.has_host_inodes = _is_runc_like(runtime)
        self._may_be_reachable = not is_remote

    async def read(self) -> bytes:
        return await (super().read() if self._stderr_task else self._read_attached())

    async def _read_attached(self) -> bytes:
        """Return the next stdout from Docker's attach connection, and collect the stderr that comes before it."""
        while frame := await read_frame(self._attached[0]):
            descriptor, data = frame
            if descriptor == _STDERR:
                self.stderr.add(data)
                await asyncio.sleep(0.001)  # a guest that floods stderr must not stall the event loop
            elif data:
                return data
        return b""

    async def _collect_stderr(self) -> None:
        """Follow the attach connection while the stream uses the socket, and end the stream when it ends.

        The box must not outlive its daemon, which alone can remove it.
        """
        while await self._read_attached():
            await asyncio.sleep(0.001)
        self.writer.transport.abort()

    async def started(self) -> None:
        if self.stream_socket and (direct := await self.stream_socket.accept()):
            self.reader, self.writer = direct
            self._stderr_task = asyncio.create_task(self._collect_stderr())
        await to_thread_uncancellable(self._staging.release)
        self.enforced = await to_thread_uncancellable(self._read_limits_back)
        route = "a socket" if self._stderr_task else "Docker's attach"
        log.debug("The container %s streams over %s, and enforces %s", self._name, route, sorted(self.enforced))
        if "memory" not in self.enforced and self._namespaces and self.has_host_inodes:
            with contextlib.suppress(OSError):  # an ordinary user cannot look into a rootful daemon's container
                self._watchdog = MemoryWatchdog(self._first_pid, self._spec.limits.memory, MEMORY_FOLDERS)
                log.debug("No cgroup limits the memory of %s, so a watchdog does", self._name)

    def _read_limits_back(self) -> frozenset[str]:
        """Return the limits that the container's cgroups enforce. A daemon may accept a limit and then drop it."""
        limits = self._spec.limits
        self._find_namespaces()
        if self._meter:
            found = self._meter.enforced(limits)
        else:
            found = cgroups.enforced_by(self._daemon.limit_files(self._name, self._spec.command[0]), limits)
        if limits.cpus >= self._daemon.info.cores:  # the machine's own size is then the limit
            found |= {"cpus"}
        return found

    def overmount(self, overmounts: Sequence[Overmount]) -> bool:
        namespaces = self._find_namespaces()
        return namespaces is not None and namespaces.overmount(overmounts)

    def is_outdated(self) -> bool:
        return self._daemon.has_newer_image(self._name)

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        namespaces = self._find_namespaces()
        return namespaces.deleted_bytes(devices) if namespaces else 0

    def written_bytes(self) -> int | None:
        namespaces = self._find_namespaces()
        return namespaces.written_bytes() if namespaces else None

    def usage(self) -> Usage | None:
        found = self._usage_from_cgroups() or cgroups.usage_from_docker_stats(self._daemon.stats(self._name))
        if found and not self.has_host_inodes:
            return replace(found, processes=None, estimated=found.estimated | {"processes"})
        return found

    def counters(self) -> Counters:
        if self._watchdog:
            return Counters(memory_kills=self._watchdog.kills)
        meter = self._meter
        return meter.counters() if meter and self.has_host_inodes else Counters()

    def _usage_from_cgroups(self) -> Usage | None:
        self._find_namespaces()
        return meter.usage() if (meter := self._meter) else None

    def _find_namespaces(self) -> BoxNamespaces | None:
        """Find the container's process on this machine, and set up the meter. Return None if it cannot be entered."""
        if self._may_be_reachable and self._namespaces is None:
            container_id, pid = self._daemon.first_process(self._name)
            # The daemon's pids may not be ours, as when we run in a container too.
            namespaces = BoxNamespaces(pid)
            self._may_be_reachable = bool(container_id) and (
                namespaces.is_in_group(container_id) or _has_mounts_of(pid, container_id)
            )
            if self._may_be_reachable:
                self._meter = cgroups.UsageMeter(namespaces, container_id)
                self._namespaces = namespaces
                self._first_pid = pid
        return self._namespaces if self.has_host_inodes else None

    async def memory_kills(self) -> int:
        if self._watchdog:
            return self._watchdog.kills
        return await asyncio.to_thread(self._daemon.memory_kills, self._name, self._started_at)

    async def stop(self) -> None:
        if meter := self._meter:
            self.last_usage = await to_thread_uncancellable(meter.usage)
        namespaces = await to_thread_uncancellable(self._find_namespaces) if self._stderr_task else None
        for writer in (self.writer, self._attached[1]):
            writer.transport.abort()
        if self._watchdog:
            self._watchdog.stop()
        if self.stream_socket:
            self.stream_socket.close()
        if self._stderr_task:
            self._stderr_task.cancel()
        self._namespaces = None
        self._meter = None
        self._may_be_reachable = False
        await to_thread_uncancellable(self._kill_and_remove, namespaces)
        log.debug("Stopped the container %s", self._name)

    def _kill_and_remove(self, namespaces: BoxNamespaces | None) -> None:
        """Wait for Docker's slow removal only if we could not kill the processes ourselves."""
        remove = functools.partial(_remove, self._daemon, self._name, self._note, self._staging)
        if namespaces and namespaces.kill(_KILL_TIMEOUT):
            remove_in_background(remove)
        else:
            remove()
