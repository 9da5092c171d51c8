"""The engine for anything that speaks Docker's API: Docker with runc or gVisor, and Podman."""

import asyncio
import contextlib
import functools
import json
import os
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...errors import SandboxError, suggest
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
    Engine,
    EngineUnavailable,
    Mount,
    Overmount,
    Progress,
    Usage,
)
from ..containers import is_gvisor
from ..images import Images
from ..linux import cgroups, uid_mapping
from ..linux.memory_watchdog import MEMORY_FOLDERS, MemoryWatchdog
from ..linux.namespaces import BoxNamespaces
from ..linux.usage import UsageMeter, usage_from_docker_stats
from . import address as docker_address
from . import config, daemon
from . import daemon as docker_daemon
from . import volumes as docker_volumes
from .daemon import NOTE, Daemon, frame
from .images import DockerImages


class StreamSocket:
    def __init__(self, path: Path) -> None:
        """Raises OSError. `path` is in a private folder."""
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

    async def take(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """None if the agent could not connect, as under SELinux. It has then kept its stdin and stdout."""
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


_STDERR = 2
_KILL_PATIENCE = 1.0


class Docker(Engine):
    name = "docker"
    runs_images = True
    env_names = docker_address.VARIABLES

    def capabilities(self, region: Region, variables: Mapping[str, str], folder: Path) -> Capabilities:
        daemon = _daemon(region, variables)
        mounts, keys = not region.sync and daemon.sees(folder), docker_address.key_files(region, variables)
        return Capabilities(
            mounts,
            daemon.address.url,
            keys,
            memory=daemon.memory,
            cpus=daemon.traits.cores,
            file_sharing=not region.sync and daemon.has_file_sharing(folder),
        )

    def is_in_a_vm(self, region: Region, variables: Mapping[str, str]) -> bool:
        """Blocks."""
        return _daemon(region, variables).is_in_a_vm

    def images(self, site: BoxContext) -> Images:
        return DockerImages(self.name, _daemon(site.region, site.env), site)

    async def start(self, spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
        daemon = await asyncio.to_thread(_daemon_for, spec, site)
        spec, traits = replace(spec, image=spec.image and docker_daemon.as_name(spec.image)), daemon.traits
        if spec.runtime and (spec.runtime not in traits.runtimes or traits.podman):
            _check_runtime(spec.runtime, traits)
        if traits.podman:
            _check_paths_for_podman(spec)
        image = await _image(daemon, spec, progress)
        name = f"sandbox-kernel-{site.gateway}-{site.box}"
        note = site.folder / f"{NOTE}{site.box}"
        note.write_text(json.dumps(daemon.address))
        staging = uid_mapping.MountStaging(site)
        box = shortcut = None
        runtime = spec.runtime or traits.default_runtime
        try:
            if spec.builder:
                ids, staged = (0, 0), spec
            elif spec.volumes:
                ids = uid_mapping.GUEST_ID, uid_mapping.GUEST_ID
                staged = await to_thread_uncancellable(
                    docker_volumes.provide, daemon, spec, site, ids, f"{name}-volumes"
                )
            else:
                ids, staged = uid_mapping.guest_ids(), await to_thread_uncancellable(staging.stage, spec)
                if traits.has_our_kernel and _is_plain(runtime):
                    with contextlib.suppress(OSError):
                        shortcut = StreamSocket(site.folder / f"s-{site.box}")
                        staged = replace(staged, mounts=(*staged.mounts, shortcut.mount))
            await to_thread_uncancellable(daemon.create, config.box_container(staged, site, image, ids, traits), name)
            box = _Box(*await daemon.attach(name), daemon, spec, name, note, staging)
            box.shortcut = shortcut
            box.describe(runtime, is_far=bool(spec.volumes))
            await to_thread_uncancellable(daemon.start, name)
        except BaseException:
            if shortcut:
                shortcut.close()
            await asyncio.shield(box.stop() if box else to_thread_uncancellable(_remove, daemon, name, note, staging))
            raise
        return box

    def is_present(self, variables: Mapping[str, str]) -> bool:
        try:
            path = docker_address.find_address(Region(), variables).path
            return path is None or os.access(path, os.W_OK)
        except EngineUnavailable:
            return False

    def finish(self) -> None:
        daemon.wait_for_removals()

    def sweep_boxes(self, gateway: str, folder: Path) -> None:
        for note in folder.glob(f"{NOTE}*"):
            if address := docker_daemon.noted(note):
                docker_daemon.connect(address).remove_all(gateway)
            note.unlink()

    def sweep(self, gateway: str, folder: Path) -> None:
        for address in filter(None, set(map(docker_daemon.noted, folder.glob(f"{NOTE}*")))):
            # A daemon that has stopped has ended its containers, and removes them when it starts. Its volumes stay.
            with contextlib.suppress(EngineUnavailable):
                (daemon := docker_daemon.connect(address)).remove_all(gateway)
                daemon.remove_drafts(f"{gateway}-")
        for sandbox in docker_volumes.sandboxes(folder):
            docker_volumes.release(gateway, folder, sandbox, ())

    def discard_volumes(self, site: BoxContext, volumes: Collection[str]) -> None:
        docker_volumes.discard(site, volumes)

    def release_volumes(self, site: BoxContext, spared: Collection[str]) -> list[str]:
        try:
            return docker_volumes.release(site.gateway, site.folder, site.sandbox, spared)
        except EngineUnavailable:
            return docker_volumes.abandon(site, spared) if spared else []  # or else a sweep tries again


def _daemon(region: Region, variables: Mapping[str, str]) -> Daemon:
    return docker_daemon.connect(docker_address.find_address(region, variables))


def _daemon_for(spec: BoxSpec, site: BoxContext) -> Daemon:
    daemon = _daemon(site.region, site.env)
    if daemon.traits.podman and (site.region.sync or not daemon.sees(site.folder)):
        raise EngineUnavailable(
            f"Podman at {daemon.address} cannot mount this machine's files, and only Docker can do without them.",
            "Run Docker on that machine, or use a Podman on this one, with no `sync`.",
        )
    if spec.mounts and not spec.volumes and (site.region.sync or not daemon.sees(site.folder)):
        raise EngineUnavailable(
            f'Docker at {daemon.address} cannot mount this machine\'s files, which image = "host" is made of.',
            "Set `image`, in the region or the profile, to one with Python 3.9 and ipykernel. "
            "Or run `jupyter sandbox kernelspec add --build-image` for a kernel on an image of your own environment.",
        )
    return daemon


def _is_plain(runtime: str) -> bool:
    """Whether its containers are processes of the daemon's own Linux kernel."""
    return any(name in runtime for name in ("runc", "crun")) and not is_gvisor(runtime)


def _check_runtime(runtime: str, traits: config.DaemonInfo) -> None:
    if not traits.podman:
        hint = f"{suggest(runtime, traits.runtimes)} Others must first be added to the daemon's runtimes."
        raise EngineUnavailable(f"Docker has no runtime '{runtime}'.", hint)
    if runtime != traits.default_runtime:
        raise EngineUnavailable(
            f"Podman's API would ignore runtime = '{runtime}' and use {traits.default_runtime}.",
            f"Start the service as `podman --runtime {runtime} system service`, or remove the setting.",
        )


def _check_paths_for_podman(spec: BoxSpec) -> None:
    """Podman joins a mount's fields with commas and splits them again, so a path could add fields of its own."""
    for path in (*(mount.source for mount in spec.mounts), *(item.target for item in spec.layout())):
        if set(path) & set(',"\r\n'):
            raise EngineUnavailable(
                f"Podman cannot mount {quoted(path)}: it has a comma, a double quote or a line break.",
                "Rename the folder, or use bubblewrap or Docker.",
            )


async def _image(daemon: Daemon, spec: BoxSpec, progress: Progress) -> str:
    if spec.image is None:
        return await asyncio.to_thread(daemon.empty_image, spec.symlinks)
    await daemon.provide(spec.image, progress)
    return spec.image


def _has_mounts_of(pid: int, container: str) -> bool:
    """Return True if the process is that container's, by its /etc/hostname. For one that has no control group."""
    try:
        mounts = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()]
    except OSError:
        return False
    return any(fields[4] == b"/etc/hostname" and container.encode() in fields[3] for fields in mounts)


def _remove(daemon: Daemon, name: str, note: Path, staging: uid_mapping.MountStaging) -> None:
    daemon.remove(name)
    staging.release()
    note.unlink(missing_ok=True)


class _Box(Box):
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
        self.shortcut: StreamSocket | None = None
        self._attached = reader, writer
        self._listening: asyncio.Task[None] | None = None
        self._daemon = daemon
        self._spec = spec
        self._first_pid = 0
        self._watchdog: MemoryWatchdog | None = None
        self._name = self.handle = name
        self._note = note
        self._staging = staging
        self._began = time.time()
        self._inside: BoxNamespaces | None = None
        self._meter: UsageMeter | None = None
        self._may_be_reachable = True

    def describe(self, runtime: str, is_far: bool) -> None:
        traits = self._daemon.traits
        gvisor = self.process_rlimit = is_gvisor(runtime)
        kernel = (
            "with a kernel of its own in user space"
            if gvisor
            else f"sharing {'its' if is_far else 'the'} host's Linux kernel"
        )
        usual = gvisor or _is_plain(runtime)
        product = "Podman" if traits.podman else "Docker"
        where = f" at {self._daemon.address}" if is_far else ""
        self.isolation = f"a {product} container{where} on {runtime}" + (f", {kernel}" if usual else "")
        self.dies_of_processes = gvisor
        self.has_pinned_mounts = is_far or uid_mapping.is_real_root()
        self.has_host_inodes = _is_plain(runtime)
        self._may_be_reachable = not is_far

    async def read(self) -> bytes:
        return await (super().read() if self._listening else self._read_attached())

    async def _read_attached(self) -> bytes:
        while found := await frame(self._attached[0]):
            if found[0] == _STDERR:
                self.stderr.add(found[1])
                await asyncio.sleep(0.001)
            elif found[1]:
                return found[1]
        return b""

    async def _listen(self) -> None:
        """For stderr, and because the box must not outlive its daemon, which alone can remove it."""
        while await self._read_attached():
            await asyncio.sleep(0.001)
        self.writer.transport.abort()

    async def started(self) -> None:
        if self.shortcut and (direct := await self.shortcut.take()):
            self.reader, self.writer = direct
            self._listening = asyncio.create_task(self._listen())
        await to_thread_uncancellable(self._staging.release)
        self.enforced = await to_thread_uncancellable(self._read_limits_back)
        if "memory" not in self.enforced and self._inside and self.has_host_inodes:
            with contextlib.suppress(OSError):  # an ordinary user cannot look into a rootful daemon's container
                self._watchdog = MemoryWatchdog(self._first_pid, self._spec.limits.memory, MEMORY_FOLDERS)

    def _read_limits_back(self) -> frozenset[str]:
        """Return the limits that the container's control groups hold. A daemon may accept one and drop it."""
        limits = self._spec.limits
        self._reach()
        if self._meter:
            found = self._meter.enforced(limits)
        else:
            found = cgroups.enforced_by(self._daemon.limit_files(self._name, self._spec.command[0]), limits)
        if limits.cpus >= self._daemon.traits.cores:  # the machine has no more
            found |= {"cpus"}
        return found

    def explain_failure(self) -> SandboxError | None:
        return None

    def overmount(self, covers: Sequence[Overmount]) -> bool:
        inside = self._reach()
        return inside is not None and inside.overmount(covers)

    def is_outdated(self) -> bool:
        return self._daemon.has_newer_image(self._name)

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        inside = self._reach()
        return inside.deleted_bytes(devices) if inside else 0

    def written_bytes(self) -> int | None:
        inside = self._reach()
        return inside.written_bytes() if inside else None

    def usage(self) -> Usage | None:
        found = self._usage_here() or usage_from_docker_stats(self._daemon.stats(self._name))
        if found and not self.has_host_inodes:
            return replace(found, processes=None, estimated=found.estimated | {"processes"})
        return found

    def counters(self) -> Counters:
        if self._watchdog:
            return Counters(memory_kills=self._watchdog.kills)
        return meter.counters() if (meter := self._meter) and self.has_host_inodes else Counters()

    def _usage_here(self) -> Usage | None:
        self._reach()
        return meter.usage() if (meter := self._meter) else None

    def _reach(self) -> BoxNamespaces | None:
        if self._may_be_reachable and self._inside is None:
            id, pid = self._daemon.first_process(self._name)
            # The daemon's numbers for processes may not be ours, as when we are in a container too.
            inside = BoxNamespaces(pid)
            self._may_be_reachable = bool(id) and (inside.is_in_group(id) or _has_mounts_of(pid, id))
            if self._may_be_reachable:
                self._meter, self._inside = UsageMeter(inside, id), inside
                self._first_pid = pid
        return self._inside if self.has_host_inodes else None

    async def memory_kills(self) -> int:
        if self._watchdog:
            return self._watchdog.kills
        return await asyncio.to_thread(self._daemon.memory_kills, self._name, self._began)

    async def stop(self) -> None:
        if meter := self._meter:
            self.last_usage = await to_thread_uncancellable(meter.usage)
        inside = await to_thread_uncancellable(self._reach) if self._listening else None
        for writer in (self.writer, self._attached[1]):
            writer.transport.abort()
        if self._watchdog:
            self._watchdog.stop()
        if self.shortcut:
            self.shortcut.close()
        if self._listening:
            self._listening.cancel()
        self._inside, self._meter, self._may_be_reachable = None, None, False
        remove = functools.partial(_remove, self._daemon, self._name, self._note, self._staging)
        await to_thread_uncancellable(
            lambda: daemon.remove_in_background(remove) if inside and inside.kill(_KILL_PATIENCE) else remove()
        )
