"""Copying bytes both ways."""

import asyncio

from ..wire.aio import Duplex


async def splice(one: Duplex, other: Duplex) -> None:
    """Until both have ended, or either breaks."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(copy(one, other))
            group.create_task(copy(other, one))
    except* OSError:
        pass


async def copy(source: Duplex, sink: Duplex) -> None:
    while data := await source.read():
        await sink.write(data)
    sink.end()
