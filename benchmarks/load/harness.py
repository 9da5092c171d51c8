"""What all parts share: the options, the checks, and a test user with a Jupyter server."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support import daemons
from tests.support.jupyter import Server
from tests.support.world import World

ENGINES = ("bubblewrap", "docker")
SETTLE_SECONDS = 12
"""A box's folders are walked once more after it has last run, up to 10 s later."""
_NO_JUPYTEXT = "--ServerApp.jpserver_extensions=jupyterlab_jupytext=False"


@dataclass(frozen=True)
class Options:
    kernels: int
    users: int
    idle: float
    cycles: int
    kills: int
    seed: int
    engines: list[str] | None
    costs: bool
    """True to run the checks that depend on the clock."""


class Checks:
    """Prints the result of each check, and remembers those that failed."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def that(self, claim: str, holds: object, otherwise: object = "") -> None:
        if holds:
            print(f"ok      {claim}", flush=True)
        else:
            print(f"FAILED  {claim}: {otherwise}", flush=True)
            self.failed.append(claim)

    def none(self, claim: str, exceptions: list[str]) -> None:
        """Check that a claim has no exceptions."""
        self.that(claim, not exceptions, "".join(f"\n          {line}" for line in exceptions[:20]))

    def cost(self, claim: str, ratio: float, most: float) -> None:
        self.that(f"{claim}, {ratio:.2f}x (at most {most}x)", ratio <= most, "missed")


def note(text: str) -> None:
    print(f"        {text}", flush=True)


@contextlib.contextmanager
def world_on(engine: str, settings: str = "") -> Iterator[World]:
    """Yield a test user on one engine, or raise `daemons.Missing`. Fail at the end if a gateway logged a traceback."""
    with contextlib.ExitStack() as stack:
        if engine == "bubblewrap":
            daemons.need("bwrap")
        daemon = stack.enter_context(daemons.dockerd()) if engine == "docker" else None
        world = stack.enter_context(World(daemon, pool=1, engine=engine))
        world.configure(settings)
        yield world


def serve(world: World, poll: float = 3, python: Path | str = sys.executable) -> Server:
    """Start a Jupyter server that checks its kernels every `poll` seconds.

    Its pings are off, because a client that is not reading does not answer them.
    """
    server: Server = world.server("--ServerApp.websocket_ping_interval=0", _NO_JUPYTEXT, poll=poll, python=python)
    return server
