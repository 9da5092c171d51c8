"""A user of this run's own, on one engine."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from tests.support import daemons
from tests.support.jupyter import Server
from tests.support.world import World

ENGINES = ("bubblewrap", "docker")
SETTLING = 12
"""A box's folders are walked once more after it has last run, up to 10 s later."""
_NO_FRONTENDS = [
    f"--ServerApp.jpserver_extensions={name}=False"
    for name in ("jupyterlab", "notebook", "jupyter_lsp", "jupyterlab_jupytext")
]


@contextlib.contextmanager
def world_on(engine: str, settings: str = "") -> Iterator[World]:
    """Raises `daemons.Missing`. Leaving it fails if a gateway has logged a traceback."""
    with contextlib.ExitStack() as stack:
        if engine == "bubblewrap":
            daemons.need("bwrap")
        daemon = stack.enter_context(daemons.dockerd()) if engine == "docker" else None
        world = stack.enter_context(World(daemon, pool=1, engine=engine))
        world.configure(settings)
        yield world


def serve(world: World, poll: float = 3, python: Path | str = sys.executable) -> Server:
    """`poll` is how often it asks whether a kernel lives. A client that is not reading answers no pings."""
    server: Server = world.server("--ServerApp.websocket_ping_interval=0", *_NO_FRONTENDS, poll=poll, python=python)
    return server
