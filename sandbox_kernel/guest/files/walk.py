"""The guest's one directory walker."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import AnyStr


def walk(
    top: AnyStr,
    select: Callable[[Iterator[os.DirEntry[AnyStr]]], Iterable[os.DirEntry[AnyStr]]] = list,
    enter: Callable[[os.DirEntry[AnyStr]], bool] = lambda folder: True,
    on_error: Callable[[AnyStr, OSError], object] | None = None,
    with_stat: bool = False,
) -> Iterator[os.DirEntry[AnyStr]]:
    """Yield the entries below `top`, breadth first. No symlink below `top` is followed.

    A folder is yielded before it is listed, so the caller can change its mode first. The walk does not recurse,
    because the agent's threads have small stacks.

    `select` filters and orders the entries of one folder. The default reads the whole folder first, so the caller
    may remove entries during the walk. Pass `iter` to read only as much as the caller takes.

    `enter` says whether to list a folder that was yielded.

    `on_error` gets a folder that cannot be read, and the error. The walk then goes on with the next folder. Without
    `on_error`, the error is raised.

    With `with_stat`, `entry.stat(follow_symlinks=False)` is cached for each entry and cannot fail. An entry that
    has vanished is left out.
    """
    pending = deque([top])
    while pending:
        folder = pending.popleft()
        try:
            with os.scandir(folder) as entries:
                for entry in select(entries):
                    if with_stat:
                        try:
                            entry.stat(follow_symlinks=False)
                        except FileNotFoundError:
                            continue
                    is_folder = entry.is_dir(follow_symlinks=False)
                    yield entry
                    if is_folder and enter(entry):
                        pending.append(entry.path)
        except OSError as error:
            if on_error is None:
                raise
            on_error(folder, error)


def ignore_error(folder: str | bytes, error: OSError) -> None:
    """Skip a folder that cannot be read. Pass this as `on_error`."""
