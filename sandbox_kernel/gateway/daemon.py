"""The gateway's life as a process: from the socket that it is handed to its exit."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
from collections import Counter

import zmq

from ..aio import TaskSet, to_thread_uncancellable
from ..api.paths import RuntimePaths
from ..engines import EngineRegistry
from ..engines.poller import POLLER
from ..errors import SandboxError
from ..policy.access import Principal, Role
from ..store.metrics import Metrics, Samples
from ..store.store import Store
from ..wire.aio import SocketDuplex
from ..workers import Workers
from . import logs
from .box.orphans import maintain_stores, sweep_sandboxes, sweep_sockets
from .gateway import Gateway
from .pool.warm_start import WarmStart
from .runtime_folder import RuntimeFolder
from .sandbox.planner import new_id
from .server import serve_connection

log = logging.getLogger(__name__)

_METRICS_BATCH_SECONDS = 1.0
_METRICS_IDLE_SECONDS = 4.0
_MAX_SOCKETS = 16384
_OPEN_FILES = (65536, 10240)
"""The limits on open files to try. macOS starts with 256, and may refuse the first even with no hard limit."""


async def serve(runtime_paths: RuntimePaths, engines: EngineRegistry, agent: bytes) -> None:
    """Run the gateway on the listening socket that is standard input. Exit the process when it stops."""
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _prepare_process()
    identity = new_id()
    folder = RuntimeFolder(runtime_paths, identity, listener)
    logs.configure(folder.log)
    log.info("The gateway %s has started as process %d", identity, os.getpid())
    await folder.claim()
    janitor = _start_janitor(runtime_paths)
    gateway = Gateway(identity, runtime_paths, folder.path, Store(runtime_paths), engines, serve_connection, agent)
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, gateway.stopping.set)
    await sweep_sockets(runtime_paths)
    tasks = TaskSet()
    gateway.swept = tasks.spawn(sweep_sandboxes(runtime_paths, gateway.store, engines))
    exporter = _MetricsExporter(gateway)
    exporting = tasks.spawn(exporter.run())

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(_serve_user(gateway, SocketDuplex(reader, writer)))

    await folder.listen(accept)
    upkeep = TaskSet()
    upkeep.spawn(folder.keep(accept, lambda: _restore_sockets(gateway)))
    upkeep.spawn(maintain_stores(runtime_paths, gateway.store, gateway.snapshot_store))
    await gateway.stopping.wait()
    log.info("The gateway %s is stopping", identity)
    await upkeep.cancel()
    await folder.stop_listening()
    await gateway.destroy_all()
    exporting.cancel()
    await asyncio.wait([gateway.swept, exporting])
    await exporter.finish()
    await asyncio.to_thread(engines.finish)
    with contextlib.suppress(OSError):
        folder.remove()
        janitor.kill()
        janitor.wait()
    # After a return, a thread that is stuck in a DNS lookup or an image pull would keep the process alive.
    os._exit(0)


def _restore_sockets(gateway: Gateway) -> None:
    """Create the sockets of kernels and previews again, if they have been removed."""
    for sandbox in gateway.live_sandboxes:
        sandbox.folder.mkdir(exist_ok=True)
        sandbox.relay.restore_sockets()
    gateway.previews.listeners.restore()


async def _serve_user(gateway: Gateway, duplex: SocketDuplex) -> None:
    """Serve a connection as the user. The socket's folder is private, so the peer has those rights already."""
    with gateway.in_use(), contextlib.closing(duplex):
        await serve_connection(gateway, duplex, Principal(Role.USER, gateway.owner))


def _prepare_process() -> None:
    """Reset what the process inherited from the client that started it, and raise its limits."""
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, wanted), most))
            break
    # Each kernel takes five ZeroMQ sockets, and the default limit is 1,023.
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    # Most of these threads only wait, for a daemon or a disk.
    asyncio.get_running_loop().set_default_executor(Workers(64))


def _start_janitor(runtime_paths: RuntimePaths) -> subprocess.Popen[bytes]:
    """Start a shell that waits on a pipe. If the gateway is killed, the pipe closes and the shell runs a sweep."""
    sweep = [
        sys.executable,
        "-P",
        "-m",
        "sandbox_kernel.gateway",
        "sweep",
        str(runtime_paths.state),
        str(runtime_paths.runtime),
    ]
    # The command is in the environment so that a search for the gateway's process finds only the gateway.
    env = {**os.environ, **{f"W{index}": word for index, word in enumerate(sweep)}}
    script = "read _; exec " + " ".join(f'"$W{index}"' for index in range(len(sweep)))
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, env=env, start_new_session=True)


class _MetricsExporter:
    """Writes this gateway's metrics to the store, from which they are served to Prometheus."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._counts = gateway.telemetry.counts
        self._store = Metrics(gateway.runtime_paths)
        self._gauges: Samples = {}
        self._hits = 0
        self._misses = 0

    async def run(self) -> None:
        """Write the metrics whenever they change. Cancel this once all sandboxes have gone, and then call `finish`."""
        while True:
            await asyncio.sleep(_METRICS_BATCH_SECONDS)
            await self._write(await self._read_gauges())
            await POLLER.wait((), self._counts.changed, _METRICS_IDLE_SECONDS)

    async def finish(self) -> None:
        """Write the last counts, and remove this gateway's gauges."""
        await self._write({})

    async def _read_gauges(self) -> Samples:
        pool = await self._gateway.pool.describe()
        gauges = Counter({("gateways", ""): 1})
        gauges.update({("pool_spares", "box"): pool.warm, ("pool_spares", "kernel"): pool.kernels})
        gauges["pool_memory_bytes", ""] = pool.memory
        gauges.update(("sandboxes", sandbox.status) for sandbox in self._gateway.live_sandboxes)
        for account in self._gateway.telemetry.accounts.values():
            gauges["disk_bytes", ""] += account.disk.used
            if (sampler := account.running) and (reading := sampler.reading):
                gauges["memory_bytes", ""] += max(0, reading.memory - account.sandbox.feature(WarmStart).memory)
                gauges["processes", ""] += reading.processes or 0
        return gauges

    async def _write(self, gauges: Samples) -> None:
        """Write the gauges and the new counts. If that fails, the counts are kept for the next call."""
        counts = self._counts
        pool = self._gateway.pool
        counts.add("pool_hits", "", pool.hits - self._hits)
        counts.add("pool_misses", "", pool.misses - self._misses)
        self._hits = pool.hits
        self._misses = pool.misses
        added = dict(counts.unwritten)
        if added or gauges != self._gauges:
            counts.unwritten.clear()
            try:
                await to_thread_uncancellable(self._store.write, self._gateway.id, added, gauges)
                self._gauges = gauges
            except SandboxError as error:
                log.debug("Could not write the metrics: %s", error.message)
                for key, amount in added.items():
                    counts.unwritten[key] += amount
