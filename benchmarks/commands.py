"""A command through the SDK, beside one through Docker's."""

import contextlib
from functools import partial
from typing import Any

import docker

from sandbox_kernel import Sandbox
from tests.support.daemons import IMAGE

from .measure import interleaved, report, timed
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
        ways = {"bare": partial(_docker_exec_true, container)}
        for name, profile in (("bubblewrap", "default"), ("Docker", "docker")):
            ways[name] = partial(exec_true, stack.enter_context(Sandbox.create(profile=profile)))
        times = interleaved({name: partial(timed, way) for name, way in ways.items()}, rounds)
    return [
        report(f'SDK exec("true"), {name}', times[name], "docker exec", times["bare"], 0.1)
        for name in ("bubblewrap", "Docker")
    ]


def exec_true(sandbox: Sandbox) -> None:
    assert sandbox.exec("true").exit_code == 0


def _docker_exec_true(container: Any) -> None:
    assert container.exec_run("true").exit_code == 0
