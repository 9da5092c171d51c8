"""Cleaning up after a dead gateway."""

import asyncio
import time

from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.engines import EngineRegistry
from sandbox_kernel.gateway.box.orphans import sweep
from tests.support.fake_engine import FakeEngine
from tests.support.world import World


def test_a_janitor_and_a_new_gateway_do_not_remove_a_folder_under_each_other():
    class SlowEngine(FakeEngine):
        def sweep(self, gateway, folder):
            time.sleep(delays.pop())
            notes.append([note.name for note in folder.iterdir()])

    async def sweep_twice():
        await asyncio.gather(*(sweep(paths, EngineRegistry([SlowEngine()])) for _ in range(2)))

    delays = [0.5, 0.1]
    notes = []
    with World():
        paths = RuntimePaths.locate()
        paths.prepare()
        (folder := paths.runtime / "g-dead").mkdir()
        (folder / "note").touch()
        asyncio.run(sweep_twice())
        assert (notes, delays, folder.exists()) == ([["note"]], [0.5], False)
