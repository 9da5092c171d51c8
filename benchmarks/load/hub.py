"""A class on a real Hub: each user has a server with three kernels, all through one shared gateway on Docker."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import psutil

from tests.support import daemons
from tests.support.hub import Hub
from tests.support.internet import FETCH, Internet
from tests.support.shared import ROLES, Shared
from tests.support.waiting import eventually

from ..measure import timed
from .harness import SETTLE_SECONDS, Checks, Options, note
from .leaks import cpu_seconds

_KERNELS = 3
_KEY = "the key of the class"
_REQUESTS = 10
_DOWNLOAD = 100 << 20
_CALL = "fetch('https://api.test/', {'X-Api-Key': os.environ['KEY']})"


@contextlib.contextmanager
def _hub_with_gateway() -> Iterator[tuple[Hub, Shared, Any]]:
    with daemons.dockerd() as daemon, Hub(ROLES) as hub, Internet(SimpleNamespace(home=hub.root)) as internet:
        daemon.kernel_image()
        api = internet.api("api.test:443", "data.test:443")
        shared = Shared(hub, daemon)
        (shared.folder / "key").write_text(_KEY)
        routes = ", ".join(f'"{name}" = "127.0.0.1:{port}"' for name, port in internet.routes.items())
        more = f"""
            allow_net = ["data.test"]
            secrets.KEY = {{ from_file = "{shared.folder}/key", hosts = ["api.test"] }}
            [ceiling]
            sandboxes = {_KERNELS}
            [quota]
            cpu = "100h"
            egress = "100GiB"
            [network]
            ca_file = "{hub.root}/ca.pem"
            routes = {{ {routes} }}
        """
        shared.write(shared.settings(more))
        hub.settings.write_text(f'{shared.section()}[profiles.default]\nengine = "remote"\n')
        with shared.running():
            yield hub, shared, api


def run(engine: str, options: Options, checks: Checks) -> None:
    with _hub_with_gateway() as (hub, shared, api), ThreadPoolExecutor(options.users) as pool:
        service = psutil.Process(shared.pid)
        count = options.users * _KERNELS
        users = [hub.add_user(f"user{number}") for number in range(options.users)]
        traits = {"notebook_dir": "~/work", "args": ["--ServerApp.websocket_ping_interval=0"]}
        with ThreadPoolExecutor(3) as few:
            servers = list(few.map(lambda user: user.start(**traits), users))

        def start_all(server: Any) -> list[tuple[Any, float]]:
            started = []
            for number in range(_KERNELS):
                started_at = time.perf_counter()
                kernel = server.start_kernel(f"{number}.ipynb")
                kernel.run(f"{FETCH}\nwho = '{server.user.name} {number}'; open(who, 'w').close()")
                started.append((kernel, time.perf_counter() - started_at))
            return started

        empty = _footprint(service)
        started_at = time.perf_counter()
        cpu = cpu_seconds(service)
        started = [each for own in pool.map(start_all, servers) for each in own]
        took = time.perf_counter() - started_at
        cpu = cpu_seconds(service) - cpu
        kernels = [kernel for kernel, _ in started]
        note(f"{count} kernels, with all {options.users} users starting theirs at once, took {took:.1f} s")
        note(f"each took a median of {statistics.median(seconds for _, seconds in started):.1f} s in that rush")
        note(f"the service's CPU for a start: {cpu / count * 1000:.0f} ms")
        _check_isolation(users, kernels, pool.map, checks)

        cpu = cpu_seconds(service)
        list(pool.map(lambda kernel: kernel.run(f"for _ in range({_REQUESTS}): {_CALL}"), kernels))
        cpu = (cpu_seconds(service) - cpu) / count / _REQUESTS
        checks.that("every request carried the key", api.header("x-api-key") == [_KEY] * count * _REQUESTS)
        note(f"the service's CPU for a request with the key, on a new connection: {cpu * 1000:.1f} ms")
        refused = servers[0].open_session("one-too-many.ipynb")
        checks.that("a user's fourth kernel is refused", f"your ceiling is {_KERNELS}" in refused.text, refused.text)
        if options.costs:
            _idle_costs(hub, shared, empty, count, options.idle)
            _single_user_costs(servers[0], kernels[0], service)
        for server in servers:
            server.stop()
        with contextlib.suppress(AssertionError):
            eventually(lambda: not shared.daemon.containers() and not shared.daemon.volumes(), 60)
        checks.none("nothing is left", [*map(str, shared.daemon.containers()), *shared.daemon.volumes()])


def _check_isolation(users: list[Any], kernels: list[Any], each: Callable[..., Iterable[str]], checks: Checks) -> None:
    started_at = time.perf_counter()
    output = list(each(lambda kernel: kernel.run("print(who, {name.split()[0] for name in os.listdir()})"), kernels))
    expected = [f"{user.name} {number} {{'{user.name}'}}" for user in users for number in range(_KERNELS)]
    claim = f"all answer at once, and see only their own user's files, in {time.perf_counter() - started_at:.1f} s"
    checks.none(
        claim, [f"{wanted}: {found}" for wanted, found in zip(expected, output, strict=True) if wanted != found]
    )


def _footprint(service: psutil.Process) -> tuple[int, int]:
    return service.memory_info().rss, service.num_fds()


def _idle_costs(hub: Hub, shared: Shared, empty: tuple[int, int], count: int, seconds: float) -> None:
    time.sleep(SETTLE_SECONDS)
    service = psutil.Process(shared.pid)
    daemon = psutil.Process(shared.daemon.pid)
    firsts = (shared.daemon.api.inspect_container(each)["State"]["Pid"] for each in shared.daemon.containers())
    shims = [shim for pid in firsts if (shim := psutil.Process(pid).parent())]
    parts = {
        "the service": [service],
        "dockerd and containerd": [daemon, *daemon.children()],
        "the boxes, with their shims": [each for shim in shims for each in (shim, *shim.children(recursive=True))],
        "the users' gateways": [each for each in hub.processes() if "sandbox_kernel.gateway" in each.cmdline()],
    }
    before = {name: sum(map(cpu_seconds, processes)) for name, processes in parts.items()}
    time.sleep(seconds)
    for name, processes in parts.items():
        cpu = (sum(map(cpu_seconds, processes)) - before[name]) / seconds / count
        memory = sum(process.memory_full_info().pss for process in processes) / count / (1 << 20)
        note(f"for each idle sandbox, {name}: {cpu * 1000:.2f} ms of CPU a second, and {memory:.1f} MiB")
    memory, descriptors = ((now - then) / count for now, then in zip(_footprint(service), empty, strict=True))
    note(f"the service began at {empty[0] >> 20} MiB")
    note(f"each sandbox added {memory / (1 << 20):.2f} MiB and {descriptors:.1f} descriptors to it")


def _single_user_costs(server: Any, kernel: Any, service: psutil.Process) -> None:
    """Measure one user's cell, download and start while all other users are idle."""
    note(f"a trivial cell: {statistics.median(timed(lambda: kernel.run('1')) for _ in range(30)) * 1000:.0f} ms")
    cpu = cpu_seconds(service)
    took = timed(lambda: kernel.run(f"assert len(fetch('https://data.test/bytes?n={_DOWNLOAD}')) == {_DOWNLOAD}"))
    cpu = cpu_seconds(service) - cpu
    note(f"a download of {_DOWNLOAD >> 20} MiB: {took:.1f} s, and {cpu:.1f} s of the service's CPU")
    starts = []
    for _ in range(5):
        server.request("DELETE", kernel.path).raise_for_status()
        started_at = time.perf_counter()
        kernel = server.start_kernel()
        kernel.run("1")
        starts.append(time.perf_counter() - started_at)
    note(f"a start, up to a first cell's end: {statistics.median(starts):.2f} s")
