"""Helpers that the harnesses share."""

import itertools
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def split(data: bytes, pattern: int) -> list[bytes]:
    """Cut the data into chunks, as a network might. `pattern` is one byte, which chooses their sizes."""
    sizes = itertools.cycle((1 + pattern % 16, 1 + pattern // 16 * 7, 1 + len(data) // 40))
    chunks = []
    start = 0
    while start < len(data):
        end = start + next(sizes)
        chunks.append(data[start:end])
        start = end
    return chunks


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine with no event loop. All its input has arrived, so it is a fault if it waits."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waits for input after the end of the stream")
