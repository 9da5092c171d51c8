"""A command through the SDK, beside one through Docker's."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import docker

from sandbox_kernel import Sandbox
from tests.support import daemons
from tests.support.world import World

from .measure import interleaved, report


def run(rounds: int) -> list[bool]:
    with contextlib.ExitStack() as stack:
        try:
            daemon = stack.enter_context(daemons.dockerd())
            image = daemon.kernel_image()
        except daemons.Missing as missing:
            print(f"Commands are left out, since their baseline is Docker: {missing}.")
            return []
        world = stack.enter_context(World(daemon, engine="bubblewrap"))
        world.configure(f'[profiles.docker]\nengine = "docker"\nimage = "{image}"')
        client = stack.enter_context(contextlib.closing(docker.DockerClient(daemon.url)))
        container = client.containers.run(image, ["sleep", "3600"], detach=True, network_mode="none")
        stack.callback(container.remove, force=True)
        ways: dict[str, Callable[[], int | None]] = {"bare": lambda: container.exec_run("true").exit_code}
        for name, profile in (("bubblewrap", "default"), ("Docker", "docker")):
            ways[name] = partial(_true, stack.enter_context(Sandbox.create(profile=profile)))
        times = interleaved({name: partial(_timed, way) for name, way in ways.items()}, rounds)
    return [
        report(f'exec("true"), {name}', times[name], "docker exec", times["bare"], 0.1)
        for name in ("bubblewrap", "Docker")
    ]


def _true(box: Sandbox) -> int:
    return box.exec("true").exit_code


def _timed(way: Callable[[], int | None]) -> float:
    began = time.perf_counter()
    status = way()
    took = time.perf_counter() - began
    assert status == 0
    return took
