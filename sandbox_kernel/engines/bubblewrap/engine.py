"""The embedded engine: one bubblewrap process for each box, and no daemon."""

import asyncio
import contextlib
import json
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...wire.mux import WINDOW
from ..base import (
    Box,
    BoxContext,
    BoxSpec,
    Counters,
    Engine,
    EngineRepairable,
    EngineUnavailable,
    Mask,
    Mount,
    Overmount,
    Progress,
    Usage,
)
from ..linux import cgroups, uid_mapping
from ..linux.memory_watchdog import MEMORY_FOLDERS, MemoryWatchdog
from ..linux.namespaces import BoxNamespaces, HotMounter
from ..linux.usage import UsageMeter
from .arguments import build_arguments
from .diagnosis import find_container, hint_for_refusal, repair_commands
from .program import INSTALL, Tools, file_holding, find_program, find_tools, spawn

_KILL_PATIENCE = 1.0


class Bubblewrap(Engine):
    name = "bubblewrap"
    supports_overlays = True
    supports_hot_mount = True
    env_names = ("PATH",)

    async def start(self, spec: BoxSpec, site: BoxContext, progress: Progress) -> Box:
        if spec.image or spec.runtime:
            raise EngineUnavailable(
                "bubblewrap runs only the host image, and takes no runtime.",
                'Set image = "host" and no runtime, or use engine = "docker".',
            )
        if sys.platform != "linux":
            raise EngineUnavailable("bubblewrap runs only on Linux.", "Use Docker with a named image.")
        tools = await asyncio.to_thread(find_tools, site.env.get("PATH", os.defpath))
        if "--overlay" not in tools.options and any(mount.below for mount in spec.mounts):
            raise EngineUnavailable("This bubblewrap makes no overlays.", "Install bubblewrap 0.11 or newer.")
        ours, theirs = socket.socketpair()
        # With room for whole frames, fewer of them are copied to wait, or arrive in parts.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, WINDOW)
        with theirs:
            box = _Box(*await asyncio.open_connection(sock=ours), site, spec)
            try:
                await box.launch(tools, theirs)
            except BaseException:
                await asyncio.shield(box.stop())
                raise
        return box

    def warm_up(self) -> None:
        if sys.platform == "linux":
            find_tools(os.environ.get("PATH", os.defpath))
            uid_mapping.foresee()

    def is_present(self, variables: Mapping[str, str]) -> bool:
        return sys.platform == "linux" and bool(find_program(variables.get("PATH", os.defpath)))

    def sweep(self, gateway: str, folder: Path) -> None:
        cgroups.sweep(folder)


class _Box(Box):
    engine = Bubblewrap.name
    isolation = "namespaces and seccomp, sharing the host's Linux kernel"

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, site: BoxContext, spec: BoxSpec):
        super().__init__(reader, writer)
        self._spec, self._path = spec, site.env.get("PATH", os.defpath)
        self._staging = uid_mapping.MountStaging(site)
        self._name = f"sandbox-kernel-{site.gateway}-{site.box}"
        self._cgroups = cgroups.Cgroups(self._name, site.folder)
        self._meter: UsageMeter | None = None
        self._confining: asyncio.Task[int | None] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._errors: asyncio.Task[None] | None = None
        self._watchdog: MemoryWatchdog | None = None
        self._inside: BoxNamespaces | None = None
        self._first: BoxNamespaces | None = None
        self._attacher: HotMounter | None = None
        self._has_low_ports = False

    async def launch(self, tools: Tools, stream: socket.socket) -> None:
        spec = await to_thread_uncancellable(self._staging.stage, self._spec)
        program, options, self._has_low_ports = tools.program, tools.options, tools.opens_low_ports
        self.has_pinned_mounts = uid_mapping.is_real_root() or "--bind-fd" in options
        with contextlib.ExitStack() as stack:
            passed: list[int] = []

            def lend(descriptor: int) -> int:
                stack.callback(os.close, descriptor)
                passed.append(descriptor)
                return descriptor

            # bubblewrap closes each descriptor as it uses it, so no two options may share one.
            mounts = [
                replace(mount, descriptor=lend(os.dup(mount.descriptor)))
                if mount.descriptor is not None and "--bind-fd" in options
                else mount
                for mount in spec.mounts
            ]
            words = build_arguments(
                replace(spec, mounts=tuple(mounts)),
                uid_mapping.guest_ids(),
                options,
                lend(file_holding(tools.call_filter)),
                {mask.target: lend(file_holding(b"")) for mask in spec.masks if not mask.is_folder},
                lend(file_holding(b"0")) if tools.opens_low_ports else None,
            )
            ours, theirs = socket.socketpair()
            self._confining = asyncio.create_task(self._confine_first_process(ours))
            words += ["--info-fd", str(lend(theirs.detach()))]
            listed = lend(file_holding(b"".join(os.fsencode(word) + b"\0" for word in words)))
            self._process = spawn([program, "--args", str(listed), "--", *spec.command], stream.fileno(), passed)
            self._errors = asyncio.create_task(self._collect_errors(self._process))

    async def started(self) -> None:
        await to_thread_uncancellable(self._staging.release)
        first_pid = await self._confining if self._confining else None
        if first_pid is None or self._first is None:
            raise EngineUnavailable("bubblewrap did not say which process it started.", INSTALL)
        self._inside = self._first
        self._meter = UsageMeter(self._inside, self._name)
        if "memory" not in self.enforced:
            self._watchdog = MemoryWatchdog(first_pid, self._spec.limits.memory, MEMORY_FOLDERS)

    def explain_failure(self) -> SandboxError | None:
        said = self.stderr.text(lines=2)
        if "bwrap:" not in said or "execvp" in said:
            return None
        message = f"bubblewrap could not start a sandbox ({said})."
        if "Unknown option" in said:
            return EngineUnavailable(message, INSTALL)
        if hint := hint_for_refusal(said, container := find_container()):
            return EngineRepairable(message, hint, repair_commands(self._path, [], bool(container)))
        return EngineUnavailable(message, "Check that you can read that path.")

    def overmount(self, covers: Sequence[Overmount]) -> bool:
        return self._inside is not None and self._inside.overmount(covers)

    def prepare_hot_mount(self) -> bool:
        self._attacher = HotMounter(self._inside) if self._inside else None
        return self._attacher is not None and self._attacher.is_ready()

    def hot_mount(self, layout: Sequence[Mount | Mask]) -> bool:
        attacher, self._attacher = self._attacher, None
        if attacher is None:
            return False
        with contextlib.closing(attacher):
            self.has_pinned_mounts = attacher.hot_mount(layout)
        return self.has_pinned_mounts

    def open_low_ports(self) -> bool:
        return self._has_low_ports or (self._inside is not None and self._inside.open_low_ports())

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        return self._inside.deleted_bytes(devices) if self._inside else 0

    def written_bytes(self) -> int | None:
        return self._inside.written_bytes() if self._inside else None

    def usage(self) -> Usage | None:
        return meter.usage() if (meter := self._meter) else None

    def counters(self) -> Counters:
        kills = self._watchdog.kills if self._watchdog else self._cgroups.memory_kills()
        return Counters(kills, self._cgroups.process_refusals())

    async def memory_kills(self) -> int:
        return self.counters().memory_kills or 0

    async def stop(self) -> None:
        if meter := self._meter:
            self.last_usage = await to_thread_uncancellable(meter.usage)
        self.writer.transport.abort()
        self._inside = self._meter = None
        if self._watchdog:
            self._watchdog.stop()
        if self._confining:
            self._confining.cancel()
            await asyncio.wait([self._confining])
        await to_thread_uncancellable(self._remove)
        if self._errors:
            await asyncio.wait([self._errors], timeout=5)
            self._errors.cancel()

    async def _confine_first_process(self, info: socket.socket) -> int | None:
        """Joining a control group takes as long as the agent's start, so both happen at once.

        `started` waits for this, and until then the agent is the box's only process.
        """
        with info:
            info.setblocking(False)
            said = b""
            # To the very end: hanging up sooner would kill bubblewrap with SIGPIPE.
            while not said.endswith(b"}\n"):
                if not (more := await asyncio.get_running_loop().sock_recv(info, 4096)):
                    return None
                said += more
        pid = int(json.loads(said)["child-pid"])
        self._first = BoxNamespaces(pid)
        await to_thread_uncancellable(self._confine, pid)
        return pid

    def _confine(self, pid: int) -> None:
        limits = self._spec.limits
        self._cgroups.confine(pid, limits)
        self.enforced = self._cgroups.enforced
        # Before Linux 5.14 this limit counted all of the user's processes on the host.
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self.process_rlimit = "processes" not in self.enforced and release >= (5, 14)
        cores = sorted(os.sched_getaffinity(0))
        if "cpus" not in self.enforced and limits.cpus < len(cores):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(pid, random.sample(cores, math.ceil(limits.cpus)))

    def _remove(self) -> None:
        first, self._first = self._first, None
        if first:  # while bubblewrap is there to wait for it. A container's first process may wait for no orphans.
            first.kill(_KILL_PATIENCE)
        if self._process:
            # The group: until it has set the box up, bubblewrap's child does not die with it.
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._attacher:
            self._attacher.close()
        self._staging.release()
        self._cgroups.remove()

    async def _collect_errors(self, process: subprocess.Popen[bytes]) -> None:
        """Ends when the last process of the box has."""
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), process.stderr
        )
        with contextlib.closing(transport):
            while data := await reader.read(65536):
                self.stderr.add(data)
                await asyncio.sleep(0.001)
