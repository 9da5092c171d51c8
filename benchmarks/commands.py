"""A command through the SDK, beside one through Docker's."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import docker

from sandbox_kernel import Sandbox
from tests.support.daemons import IMAGE

from .measure import interleaved, report
from .rig import Rig, User


def run(rig: Rig, rounds: int) -> list[bool]:
    if not (daemon := rig.docker):
        return []
    with contextlib.ExitStack() as stack:
        user = stack.enter_context(User(daemon, engine="bubblewrap"))
        user.configure(f'[profiles.docker]\nengine = "docker"\nimage = "{IMAGE}"')
        client = stack.enter_context(contextlib.closing(docker.DockerClient(daemon.url)))
        container = client.containers.run(IMAGE, ["sleep", "3600"], detach=True, network_mode="none")
        stack.callback(container.remove, force=True)
        ways: dict[str, Callable[[], int | None]] = {"bare": lambda: container.exec_run("true").exit_code}
        for name, profile in (("bubblewrap", "default"), ("Docker", "docker")):
            ways[name] = partial(_true, stack.enter_context(Sandbox.create(profile=profile)))
        times = interleaved({name: partial(_timed, way) for name, way in ways.items()}, rounds)
    return [
        report(f'SDK exec("true"), {name}', times[name], "docker exec", times["bare"], 0.1)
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
