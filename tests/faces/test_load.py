"""The script of load and faults, at its smallest and with no times taken, and races that it seldom meets so small."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client import AsyncKernelManager

from tests.support import daemons

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("words", "claim"),
    [
        ("crowd --kernels 3", "one more is refused"),
        ("cycles --cycles 4", "descriptors"),
        ("faults --kills 1", "snapshots restore"),
        ("upgrade", "has loaded new code"),
    ],
    ids=["crowd", "cycles", "faults", "upgrade"],
)
def test_every_check_holds(words, claim):
    daemons.need("bwrap")
    command = [sys.executable, "-m", "benchmarks.load", "--no-costs", "--engine=bubblewrap", *words.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert any(line.startswith("ok") and claim in line for line in done.stdout.splitlines()), done.stdout


@pytest.mark.parametrize("overtaking", ["restart", "shutdown"])
def test_a_restart_that_is_overtaken_still_ends(world, overtaking):
    async def main():
        manager = AsyncKernelManager(kernel_name="sandboxed-python")
        await manager.start_kernel(cwd=str(world.workspace))
        earlier, first = (
            manager.provisioner._kernel._kernel_connection,
            asyncio.create_task(manager.restart_kernel(now=True)),
        )
        while manager.provisioner._kernel._kernel_connection in (earlier, None):
            await asyncio.sleep(0)
        second = getattr(manager, f"{overtaking}_kernel")(now=True)
        # Jupyter's own record of the two may fail one of them.
        await asyncio.wait_for(asyncio.gather(first, second, return_exceptions=True), 60)
        assert await manager.is_alive() == (overtaking == "restart")
        await manager.shutdown_kernel(now=True)

    asyncio.run(main())
    assert world.leftovers() == []
