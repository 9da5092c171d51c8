"""Many notebooks at once on one Jupyter server, each in a repository of its own.

A second server and gateway have a tenth as many. The two are measured at the same time, or in turns.
"""

import statistics
import time
from collections.abc import Callable

from tests.support.jupyter import Socket
from tests.support.world import World

from .harness import SETTLE_SECONDS, Checks, Options, note, serve, world_on
from .leaks import LeakTracker, cpu_seconds


class Crowd:
    """A Jupyter server with `size` running kernels."""

    def __init__(self, world: World, size: int) -> None:
        self.size = size
        self.server = serve(world)
        self._workspace = world.workspace
        self.kernels: list[Socket] = []
        self.seconds: list[float] = []
        self.gateway_cpu: list[float] = []
        while len(self.kernels) < size:
            self.add()
        (self.gateway,) = world.gateways()

    def add(self) -> None:
        number = len(self.kernels)
        (self._workspace / f"{number}/.git").mkdir(parents=True, exist_ok=True)
        self.kernels.append(self.server.start_kernel(f"{number}/notebook.ipynb"))
        self.kernels[-1].run(f"number = {number}")

    def remove(self) -> None:
        self.server.request("DELETE", self.kernels.pop().path).raise_for_status()

    def restart_last(self, pause: float) -> None:
        """Replace the last kernel, and record the cost. The pause includes later work, such as refilling the pool."""
        self.remove()
        started_at = time.perf_counter()
        cpu = cpu_seconds(self.gateway)
        self.add()
        self.seconds.append(time.perf_counter() - started_at)
        time.sleep(pause)
        self.gateway_cpu.append(cpu_seconds(self.gateway) - cpu)


def run(engine: str, options: Options, checks: Checks) -> None:
    with world_on(engine, f"[ceiling]\nsandboxes = {options.kernels}") as world:
        leaks = LeakTracker(world)
        many = Crowd(world, options.kernels)
        if options.costs:
            with world_on(engine) as other:
                _compare(Crowd(other, max(1, many.size // 10)), many, options, checks)
        _check_answers(many.kernels, checks)
        _check_limit(many, checks)
        leaks.remember_ids()
        while many.kernels:  # stopping so many containers may take longer than a server is given to stop
            many.remove()
        many.server.stop()
        checks.none("nothing is left", leaks.after_stop())


def _compare(few: Crowd, many: Crowd, options: Options, checks: Checks) -> None:
    def judge(what: str, figure: Callable[[Crowd], float]) -> None:
        figures = f"{figure(few) * 1000:.1f} ms at {few.size}, {figure(many) * 1000:.1f} ms at {many.size}"
        checks.cost(f"{what}: {figures}", figure(many) / figure(few), 1.5)

    time.sleep(SETTLE_SECONDS)
    before = {crowd: cpu_seconds(crowd.gateway) for crowd in (few, many)}
    time.sleep(options.idle)
    idle = {crowd: (cpu_seconds(crowd.gateway) - cpu) / options.idle for crowd, cpu in before.items()}
    judge("the idle gateway's CPU in a second", idle.__getitem__)
    for crowd in (few, many):
        memory = crowd.gateway.memory_info().rss >> 20
        threads = crowd.gateway.num_threads()
        note(f"at {crowd.size} it has {memory} MiB, {threads} threads and {crowd.gateway.num_fds()} descriptors")
    for crowd in (few, many) * 15:
        crowd.restart_last(pause=1.5)
    judge("the gateway's CPU for a start", lambda crowd: statistics.median(crowd.gateway_cpu))
    judge("a start, up to a first cell's end", lambda crowd: statistics.median(crowd.seconds))


def _check_answers(kernels: list[Socket], checks: Checks) -> None:
    started_at = time.perf_counter()
    asked = [kernel.send("import socket; print(f'{socket.gethostname()} {number}', end='')") for kernel in kernels]
    wrong = []
    for number, (kernel, request) in enumerate(zip(kernels, asked, strict=True)):
        output = "".join(message["content"].get("text", "") for message in kernel.until_state("idle", request))
        if output != f"sandbox {number}":
            wrong.append(f"kernel {number} said {output!r}")
    took = time.perf_counter() - started_at
    checks.none(f"{len(kernels)} kernels that are asked at once each give their own answer, in {took:.1f} s", wrong)


def _check_limit(crowd: Crowd, checks: Checks) -> None:
    responses = [crowd.server.open_session("one-too-many.ipynb") for _ in range(9 if crowd.seconds else 1)]
    took = statistics.median(each.elapsed.total_seconds() for each in responses)
    response = responses[-1]
    output = response.json().get("message", "")
    is_clear = f"{crowd.size} sandboxes are running" in output and "[ceiling]" in output
    checks.that("one more is refused, with the limit and its setting", is_clear, response.text)
    if crowd.seconds:
        checks.cost(f"that takes {took * 1000:.0f} ms, against a start", took / statistics.median(crowd.seconds), 1)
    crowd.remove()
    output = crowd.server.start_kernel("one-too-many.ipynb").run("print(6 * 7)")
    checks.that("once another has stopped, it starts", output == "42", output)
