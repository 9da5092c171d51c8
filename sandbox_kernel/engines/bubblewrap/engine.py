"""Finding the bubblewrap program, and starting and stopping boxes with it."""

import asyncio
import contextlib
import functools
import json
import logging
import math
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...aio import to_thread_uncancellable, uncancellable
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
from ..linux import cgroups, seccomp, syscalls, uid_mapping
from ..linux.memory_watchdog import MEMORY_FOLDERS, MemoryWatchdog
from ..linux.namespaces import BoxNamespaces, HotMounter
from .arguments import FIRST_FREE_PORT, build_arguments
from .diagnosis import SYSTEM_PROGRAM, find_container, hint_for_refusal, is_restricted, repair_commands

log = logging.getLogger(__name__)

_KILL_TIMEOUT = 1.0

_INSTALL_HINT = "Install bubblewrap 0.4 or newer, for example with `sudo apt install bubblewrap`."
_programs_opening_low_ports: set[str] = set()


@dataclass(frozen=True)
class _Installation:
    """The bubblewrap to run, and what it supports."""

    program: str
    options: frozenset[str]
    seccomp_filter: bytes
    opens_low_ports: bool


def find_program(path: str) -> str | None:
    """Find bubblewrap on `path`. Where AppArmor allows only the system's, prefer that to conda's."""
    program = shutil.which("bwrap", path=path)
    is_from_conda = program and os.path.isdir(f"{os.path.dirname(program)}/../conda-meta")
    return SYSTEM_PROGRAM if is_from_conda and is_restricted() and shutil.which(SYSTEM_PROGRAM) else program


def _inspect_installation(path: str) -> _Installation:
    """Find bubblewrap on `path` and probe it. Raise EngineUnavailable if it or libseccomp is missing. This blocks."""
    program = find_program(path)
    missing = [] if seccomp.is_installed() else ["libseccomp"]
    if program is None:
        commands = repair_commands(path, ["bubblewrap", *missing], bool(find_container()))
        raise EngineRepairable("bubblewrap is not installed.", _INSTALL_HINT, commands)
    if missing:
        raise EngineRepairable(
            "bubblewrap's system call filter needs libseccomp, which is not installed.",
            "Install libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch).",
            repair_commands(path, missing, bool(find_container())),
        )
    options = _supported_options(program, os.stat(program).st_mtime_ns)
    return _Installation(program, options, seccomp.build_filter(), "--file" in options and _opens_low_ports(program))


def _opens_low_ports(program: str) -> bool:
    """Try whether bubblewrap can open a box's low ports by itself. Only a success is cached.

    That avoids a helper, which AppArmor may refuse. It must be tried first, because a failure would end a real box.
    """
    if program not in _programs_opening_low_ports:
        isolation = ["--unshare-user", "--unshare-net", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc"]
        command = [program, *isolation, "--file", "0", FIRST_FREE_PORT, "/bin/true"]
        # If bubblewrap cannot run at all, the start of a box gives a better explanation.
        with (
            contextlib.suppress(EngineUnavailable),
            open(_file_holding(b"0")) as zero_file,
            _spawn(command, zero_file.fileno(), []) as trial,
        ):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if trial.wait(10) == 0:
                    _programs_opening_low_ports.add(program)
            trial.kill()
        log.debug("%s opens low ports by itself: %s", program, program in _programs_opening_low_ports)
    return program in _programs_opening_low_ports


def _spawn(command: list[str], stream: int, pass_fds: list[int]) -> subprocess.Popen[bytes]:
    """Run bubblewrap as the guest's user, with `stream` as its stdin and stdout.

    For a box, call this on the main thread: --die-with-parent fires when the spawning thread ends.
    """
    with contextlib.ExitStack() as stack:
        popen_options: dict[str, Any] = {"start_new_session": True}
        if uid_mapping.is_real_root():
            # The guest's uid may be unable to reach the program by its path, as under /root.
            program = os.open(command[0], os.O_PATH)
            stack.callback(os.close, program)
            pass_fds = [*pass_fds, program]
            uid, gid = uid_mapping.guest_ids()
            popen_options |= {"user": uid, "group": gid, "extra_groups": [], "executable": f"/proc/self/fd/{program}"}
        try:
            return subprocess.Popen(
                command, stdin=stream, stdout=stream, stderr=subprocess.PIPE, pass_fds=pass_fds, env={}, **popen_options
            )
        except OSError as error:
            raise EngineUnavailable(f"Could not run {command[0]}: {error.strerror}.", _INSTALL_HINT) from error


@functools.cache
def _supported_options(program: str, _modified: int) -> frozenset[str]:
    """Read the options from `--help`. The modification time is only a part of the cache's key."""
    try:
        usage = subprocess.run([program, "--help"], capture_output=True, timeout=10, env={}).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineUnavailable(f"Could not run {program}: {error}.", _INSTALL_HINT) from error
    return frozenset(re.findall(r"--[a-z-]+", usage.decode(errors="replace")))


def _file_holding(content: bytes) -> int:
    """Return a descriptor of a new in-memory file with this content."""
    descriptor = syscalls.memory_file()
    os.pwrite(descriptor, content, 0)
    return descriptor


class Bubblewrap(Engine):
    name = "bubblewrap"
    is_automatic = True
    supports_overlays = True
    supports_hot_mount = True
    env_names = ("PATH",)

    async def start(self, spec: BoxSpec, context: BoxContext, progress: Progress) -> Box:
        if spec.image or spec.runtime:
            raise EngineUnavailable(
                "bubblewrap runs only the host image, and takes no runtime.",
                'Set image = "host" and no runtime, or use engine = "docker".',
            )
        if sys.platform != "linux":
            raise EngineUnavailable("bubblewrap runs only on Linux.", "Use Docker with a named image.")
        installation = await asyncio.to_thread(_inspect_installation, context.env.get("PATH", os.defpath))
        if "--overlay" not in installation.options and any(mount.below for mount in spec.mounts):
            raise EngineUnavailable("This bubblewrap makes no overlays.", "Install bubblewrap 0.11 or newer.")
        gateway_end, box_end = socket.socketpair()
        # With room for whole frames, fewer of them are buffered in Python or arrive in parts.
        gateway_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, WINDOW)
        with box_end:
            box = _BubblewrapBox(*await asyncio.open_connection(sock=gateway_end), context, spec)
            try:
                await box.launch(installation, box_end)
            except BaseException:
                await uncancellable(box.stop())
                raise
        return box

    def warm_up(self) -> None:
        if sys.platform == "linux":
            _inspect_installation(os.environ.get("PATH", os.defpath))
            uid_mapping.warm_up()

    def is_present(self, env: Mapping[str, str]) -> bool:
        return sys.platform == "linux" and bool(find_program(env.get("PATH", os.defpath)))

    def sweep(self, gateway: str, folder: Path) -> None:
        cgroups.sweep(folder)


class _BubblewrapBox(Box):
    engine = Bubblewrap.name
    isolation = "namespaces and seccomp, sharing the host's Linux kernel"

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, context: BoxContext, spec: BoxSpec):
        super().__init__(reader, writer)
        self._spec = spec
        self._path = context.env.get("PATH", os.defpath)
        self._staging = uid_mapping.MountStaging(context)
        self._name = f"sandbox-kernel-{context.gateway}-{context.box}"
        self._cgroups = cgroups.Cgroups(self._name, context.folder)
        self._meter: cgroups.UsageMeter | None = None
        self._confine_task: asyncio.Task[int | None] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr_task: asyncio.Task[None] | None = None
        self._watchdog: MemoryWatchdog | None = None
        self._namespaces: BoxNamespaces | None = None
        self._first_process: BoxNamespaces | None = None
        self._hot_mounter: HotMounter | None = None
        self._has_low_ports = False

    async def launch(self, installation: _Installation, stream: socket.socket) -> None:
        """Run bubblewrap with `stream` as the command's stdin and stdout. After an error, call `stop`."""
        spec = await to_thread_uncancellable(self._staging.stage, self._spec)
        options = installation.options
        self._has_low_ports = installation.opens_low_ports
        self.has_pinned_mounts = uid_mapping.is_real_root() or "--bind-fd" in options
        with contextlib.ExitStack() as stack:
            passed: list[int] = []

            def pass_descriptor(descriptor: int) -> int:
                stack.callback(os.close, descriptor)
                passed.append(descriptor)
                return descriptor

            # bubblewrap closes each descriptor as it uses it, so no two options may share one.
            mounts = []
            for mount in spec.mounts:
                if mount.descriptor is not None and "--bind-fd" in options:
                    mount = replace(mount, descriptor=pass_descriptor(os.dup(mount.descriptor)))
                mounts.append(mount)
            args = build_arguments(
                replace(spec, mounts=tuple(mounts)),
                uid_mapping.guest_ids(),
                options,
                pass_descriptor(_file_holding(installation.seccomp_filter)),
                {mask.target: pass_descriptor(_file_holding(b"")) for mask in spec.masks if not mask.is_folder},
                pass_descriptor(_file_holding(b"0")) if installation.opens_low_ports else None,
            )
            gateway_end, box_end = socket.socketpair()
            self._confine_task = asyncio.create_task(self._confine_first_process(gateway_end))
            args += ["--info-fd", str(pass_descriptor(box_end.detach()))]
            args_file = pass_descriptor(_file_holding(b"".join(os.fsencode(word) + b"\0" for word in args)))
            command = [installation.program, "--args", str(args_file), "--", *spec.command]
            self._process = _spawn(command, stream.fileno(), passed)
            log.debug("Started %s as process %d of %s", self._name, self._process.pid, installation.program)
            self._stderr_task = asyncio.create_task(self._collect_stderr(self._process))

    async def started(self) -> None:
        await to_thread_uncancellable(self._staging.release)
        first_pid = await self._confine_task if self._confine_task else None
        if first_pid is None or self._first_process is None:
            raise EngineUnavailable("bubblewrap did not say which process it started.", _INSTALL_HINT)
        self._namespaces = self._first_process
        self._meter = cgroups.UsageMeter(self._namespaces, self._name)
        if "memory" not in self.enforced:
            log.debug("No cgroup limits the memory of %s, so a watchdog does", self._name)
            self._watchdog = MemoryWatchdog(first_pid, self._spec.limits.memory, MEMORY_FOLDERS)

    def explain_failure(self) -> SandboxError | None:
        stderr = self.stderr.text(lines=2)
        if "bwrap:" not in stderr or "execvp" in stderr:
            return None
        message = f"bubblewrap could not start a sandbox ({stderr})."
        if "Unknown option" in stderr:
            return EngineUnavailable(message, _INSTALL_HINT)
        container = find_container()
        if hint := hint_for_refusal(stderr, container):
            return EngineRepairable(message, hint, repair_commands(self._path, [], bool(container)))
        return EngineUnavailable(message, "Check that you can read that path.")

    def overmount(self, overmounts: Sequence[Overmount]) -> bool:
        return self._namespaces is not None and self._namespaces.overmount(overmounts)

    def prepare_hot_mount(self) -> bool:
        self._hot_mounter = HotMounter(self._namespaces) if self._namespaces else None
        return self._hot_mounter is not None and self._hot_mounter.is_ready()

    def hot_mount(self, layout: Sequence[Mount | Mask]) -> bool:
        mounter, self._hot_mounter = self._hot_mounter, None
        if mounter is None:
            return False
        with contextlib.closing(mounter):
            self.has_pinned_mounts = mounter.hot_mount(layout)
        return self.has_pinned_mounts

    def open_low_ports(self) -> bool:
        return self._has_low_ports or (self._namespaces is not None and self._namespaces.open_low_ports())

    def deleted_bytes(self, devices: Sequence[int]) -> int:
        return self._namespaces.deleted_bytes(devices) if self._namespaces else 0

    def written_bytes(self) -> int | None:
        return self._namespaces.written_bytes() if self._namespaces else None

    def usage(self) -> Usage | None:
        return meter.usage() if (meter := self._meter) else None

    def counters(self) -> Counters:
        kills = self._watchdog.kills if self._watchdog else self._cgroups.memory_kills()
        return Counters(kills, self._cgroups.process_refusals())

    async def stop(self) -> None:
        if meter := self._meter:
            self.last_usage = await to_thread_uncancellable(meter.usage)
        self.writer.transport.abort()
        self._namespaces = None
        self._meter = None
        if self._watchdog:
            self._watchdog.stop()
        if self._confine_task:
            self._confine_task.cancel()
            await asyncio.wait([self._confine_task])
        await to_thread_uncancellable(self._remove)
        if self._stderr_task:
            await asyncio.wait([self._stderr_task], timeout=5)
            self._stderr_task.cancel()

    async def _confine_first_process(self, info: socket.socket) -> int | None:
        """Read the first process's pid from bubblewrap, apply the limits to it, and return the pid.

        Joining a cgroup takes as long as the guest agent's start, so the two run at once. That is safe: `started` waits
        for this, and until then the agent is the box's only process.
        """
        with info:
            info.setblocking(False)
            data = b""
            # Read to the end: closing the socket sooner would kill bubblewrap with SIGPIPE.
            while not data.endswith(b"}\n"):
                if not (more := await asyncio.get_running_loop().sock_recv(info, 4096)):
                    return None
                data += more
        pid = int(json.loads(data)["child-pid"])
        self._first_process = BoxNamespaces(pid)
        await to_thread_uncancellable(self._confine, pid)
        return pid

    def _confine(self, pid: int) -> None:
        """Apply the limits by cgroups. For those that fail, fall back on an rlimit and on CPU affinity."""
        limits = self._spec.limits
        self._cgroups.confine(pid, limits)
        self.enforced = self._cgroups.enforced
        # Before Linux 5.14 this limit counted all of the user's processes on the host.
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self.process_rlimit = "processes" not in self.enforced and release >= (5, 14)
        cores = sorted(os.sched_getaffinity(0))
        if "cpus" not in self.enforced and limits.cpus < len(cores):
            log.debug("No cgroup limits the CPU time of %s, so it is pinned to some cores", self._name)
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(pid, random.sample(cores, math.ceil(limits.cpus)))

    def _remove(self) -> None:
        first_process, self._first_process = self._first_process, None
        if first_process:
            # Kill it while bubblewrap is alive to reap it. In a container, PID 1 may not reap orphans.
            first_process.kill(_KILL_TIMEOUT)
        if self._process:
            # Kill the whole group: until the box is set up, bubblewrap's child does not die with it.
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._hot_mounter:
            self._hot_mounter.close()
        self._staging.release()
        self._cgroups.remove()
        log.debug("Stopped %s", self._name)

    async def _collect_stderr(self, process: subprocess.Popen[bytes]) -> None:
        """Copy the box's stderr until its last process has ended."""
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), process.stderr
        )
        with contextlib.closing(transport):
            while data := await reader.read(65536):
                self.stderr.add(data)
                await asyncio.sleep(0.001)  # a guest that floods stderr must not stall the event loop
