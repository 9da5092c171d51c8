"""Noticing that something in a host folder has changed."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Sequence

_MAX_WATCHED = 2000
_POLL = 1.0


class Watcher:
    """It is given each folder by name. Left to recurse, watchfiles would follow links and enter what is skipped."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called on this loop: also once a watch has begun, and every second where there is none."""
        self._loop, self._on_change = asyncio.get_running_loop(), on_change
        self._folders: Sequence[str] = ()
        self._stop = threading.Event()

    def watch(self, folders: Sequence[str]) -> None:
        if folders != self._folders:
            self.close()
            self._folders, self._stop = folders, threading.Event()
            threading.Thread(target=self._run, args=(folders, self._stop), name="sync").start()

    def close(self) -> None:
        self._stop.set()

    def _run(self, folders: Sequence[str], stop: threading.Event) -> None:
        import watchfiles  # it would slow every gateway's start

        while not stop.is_set():
            # It fails on a folder that has gone, on a name that is not UTF-8, and when the user has no watches left.
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                batches = watchfiles.watch(
                    *folders[:_MAX_WATCHED],
                    watch_filter=None,
                    recursive=False,
                    debounce=300,
                    stop_event=stop,
                    rust_timeout=int(_POLL * 1000),
                    yield_on_timeout=True,
                )
                for count, changes in enumerate(batches):
                    if changes or not count or len(folders) > _MAX_WATCHED:
                        self._tell()
            self._tell()
            if not stop.wait(_POLL):
                self._tell()

    def _tell(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_change)
