"""A kernel's start and a trivial cell, beside a kernel with no sandbox."""

import contextlib
from functools import partial

from tests.support import daemons
from tests.support.world import World

from .contenders import Start, bare_docker, cold_start, managed, trivial_cell
from .measure import interleaved, report


def run(rounds: int) -> list[bool]:
    with contextlib.ExitStack() as stack:
        daemon = image = None
        try:
            daemons.need("docker")
            daemon = stack.enter_context(daemons.dockerd())
            image = daemon.kernel_image()
        except daemons.Missing as missing:
            print(f"Docker is left out: {missing}.")
        world = stack.enter_context(World(daemon, engine="bubblewrap"))
        starts: dict[str, Start] = {"plain": partial(managed, "python3", world.workspace)}
        starts["bubblewrap"] = partial(managed, "sandboxed-python", world.workspace)
        if image:
            world.configure(
                f'[profiles.docker]\nengine = "docker"\nimage = "{image}"\n[profiles.host]\nengine = "docker"'
            )
            for profile in ("docker", "host"):
                world.cli("kernelspec", "add", profile, "--profile", profile)
                starts[profile] = partial(managed, profile, world.workspace)
            starts["bare"] = partial(bare_docker, image)

        cold = interleaved({name: partial(cold_start, start) for name, start in starts.items()}, rounds)
        clients = {
            name: stack.enter_context(starts[name]()) for name in ("plain", "bubblewrap", "host") if name in starts
        }
        for client in clients.values():
            client.wait_for_ready(60)
        cell = interleaved({name: partial(trivial_cell, client) for name, client in clients.items()}, rounds * 25)

    met = [
        report("cold start, bubblewrap", cold["bubblewrap"], "plain ipykernel", cold["plain"], 1.3),
        report("trivial cell, bubblewrap", cell["bubblewrap"], "plain ipykernel", cell["plain"], 1.3),
    ]
    if image:
        met.append(report("cold start, Docker", cold["docker"], "bare docker run", cold["bare"], 1.25))
        met.append(report("trivial cell, Docker", cell["host"], "plain ipykernel", cell["plain"], 1.3))
    return met
