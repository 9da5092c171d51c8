"""Helpers that wait for warm boxes and warm kernels, and tell whether one was used."""

from sandbox_kernel import client
from sandbox_kernel.api import telemetry
from sandbox_kernel.sdk.base import run_blocking

from .waiting import eventually

WAS_WARM = "'_sandbox_guest.guest.kernel.warm_kernel' in sys.modules"


def _ask(operation, make):
    async def ask():
        with await client.connect() as connection:
            return await connection.call(operation, make())

    return run_blocking(ask())  # Playwright keeps an event loop running on this thread


def pool():
    return _ask(telemetry.INFO, lambda: telemetry.GetInfo(caller=client.base_caller())).pool


def until_warm(count=1):
    eventually(lambda: pool().warm == count, 90)


def until_warm_kernels(count=1):
    eventually(lambda: pool().kernels == count, 90)


def warm_box_ids(world):
    """Return the ids of the layers that belong to no sandbox."""
    return {path.name for path in world.state.glob("layers/*")} - {box["id"] for box in world.sandboxes()}
