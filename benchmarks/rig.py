"""What the benchmarks run on: a test user, a private Docker daemon, and a way to wait until both are idle."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.waiting import eventually
from tests.support.world import World

KERNEL = "sandboxed-python"
_TIMEOUT = 120
_IDLE_SECONDS = 0.15


def was_warm(sandbox_id: str) -> bool:
    """Return True if the gateway recorded that the sandbox's box came from the pool."""
    with Sandbox.connect(sandbox_id) as sandbox:
        (created,) = sandbox.events(kind="created")
    return bool(created.details["warm"])


class User(World):
    """A test user. Its pool of warm boxes is off unless `pool` is given."""

    def __init__(self, daemon: daemons.Daemon | None = None, *, pool: int = 0, **profile: object) -> None:
        self.pool = pool
        super().__init__(daemon, pool, **profile)

    def settle(self) -> None:
        """Wait until the pool is full, and the gateway's and Docker's processes are idle."""
        eventually(lambda: not self.pool or Sandbox.info().pool.warm >= self.pool, _TIMEOUT)
        eventually(self._is_idle, _TIMEOUT)

    def settled(self, contender: Callable[[], float]) -> Callable[[], float]:
        """Wrap a contender to settle first, so that it does not pay for a refill or for another's clean-up."""

        def run() -> float:
            self.settle()
            return contender()

        return run

    def wait_for_warm_kernel(self, kernel_id: str) -> None:
        if self.pool:
            with Sandbox.connect(kernel_id) as sandbox:
                eventually(lambda: sandbox.stats().spare_memory, _TIMEOUT)

    def _is_idle(self) -> bool:
        before = self._cpu_seconds_by_process()
        time.sleep(_IDLE_SECONDS)
        after = self._cpu_seconds_by_process()
        return before.keys() == after.keys() and sum(after.values()) - sum(before.values()) < _IDLE_SECONDS / 10

    def _cpu_seconds_by_process(self) -> dict[int, float]:
        roots = [gateway.pid for gateway in self.gateways()]
        if self.daemon:
            roots.append(self.daemon.pid)
            for container in self.daemon.containers():
                with contextlib.suppress(OSError):  # it is being removed
                    roots.append(self.daemon.api.inspect_container(container)["State"]["Pid"])
        seconds = {}
        for root in filter(None, roots):
            with contextlib.suppress(psutil.NoSuchProcess):
                top = psutil.Process(root)
                for process in (top, *top.children(recursive=True)):
                    seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds


class Rig(contextlib.ExitStack[None]):
    """The engines of one run. `is_complete` becomes false if a measurement has to be skipped."""

    def __init__(self, with_docker: bool) -> None:
        super().__init__()
        self._with_docker = with_docker
        self.is_complete = True

    def skip(self, what: str, why: object) -> None:
        print(f"{what} is left out: {why}.", flush=True)
        self.is_complete = False

    @functools.cached_property
    def docker(self) -> Any:
        """A private Docker daemon, started on first use, or None if Docker is skipped."""
        if not self._with_docker:
            return None
        try:
            daemons.need("docker")
            daemon = self.enter_context(daemons.dockerd())
            daemon.kernel_image()
        except daemons.Missing as missing:
            self.skip("Docker", missing)
            return None
        return daemon

    def users(self, pool: int) -> Iterator[tuple[str, User]]:
        """Yield a user for each engine, not yet entered. Each has the `host` image, so all run the same Python."""
        yield "bubblewrap", User(pool=pool, engine="bubblewrap")
        if self.docker:
            yield "Docker", User(self.docker, pool=pool, engine="docker")
