"""The pod of ours that each new box must first reach, and then fail to. Starts share one for as long as they come."""

import asyncio
import contextlib
from collections.abc import Iterator

from ...aio import to_thread_uncancellable
from ..base import Progress
from . import manifests, status
from .api import Api
from .errands import Errands
from .pod import Pod

_KEPT_FOR = 600

_listeners: dict[object, "Listener"] = {}


class Listener:
    def __init__(self, api: Api, setting: manifests.Setting) -> None:
        self.pod = Pod(api, manifests.listener(setting), setting.cluster.pending_timeout, self._tell, "listener")
        self._users: list[Progress] = []
        self._timer: asyncio.TimerHandle | None = None
        self._started = asyncio.create_task(self._start())
        self._is_over = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    @property
    def addresses(self) -> list[str]:
        return status.addresses(self.pod.seen)

    @property
    def is_usable(self) -> bool:
        started = self._started
        if self._is_over.is_set() or started.get_loop() is not asyncio.get_running_loop():
            return False
        return not started.done() or (not started.cancelled() and not started.exception() and started.result().is_alive)

    async def errands(self) -> Errands:
        return await asyncio.shield(self._started)

    @contextlib.contextmanager
    def used(self, progress: Progress) -> Iterator["Listener"]:
        if self._timer:
            self._timer.cancel()
        self._users.append(progress)
        try:
            yield self
        finally:
            self._users.remove(progress)
            if not self._users:
                is_worth_keeping = self._started.done() and self.is_usable
                self._timer = asyncio.get_running_loop().call_later(_KEPT_FOR * is_worth_keeping, self.end)

    def end(self) -> None:
        self._is_over.set()

    def _tell(self, text: str) -> None:
        for progress in self._users:
            progress(text)

    async def _start(self) -> Errands:
        await self.pod.create()
        async with contextlib.AsyncExitStack() as undo:
            errands = await self.pod.errands(manifests.PREPARE)
            undo.push_async_callback(errands.close)
            await errands.ask("listen", manifests.PORT)
            undo.pop_all()
        return errands

    async def _live(self) -> None:
        try:
            await self._is_over.wait()
        finally:
            self._started.cancel()
            (errands,) = await asyncio.gather(self._started, return_exceptions=True)
            if isinstance(errands, Errands):
                await errands.close()
            await to_thread_uncancellable(self.pod.delete)
            for key in [key for key, other in _listeners.items() if other is self]:
                del _listeners[key]


def find(api: Api, setting: manifests.Setting) -> Listener:
    """Use it at once. A new one starts if need be."""
    key = api, setting.site.gateway, setting.cluster, setting.helper_image
    if (known := _listeners.get(key)) and known.is_usable:
        return known
    if known:
        known.end()
        _listeners[known] = known  # until it has gone
    found = _listeners[key] = Listener(api, setting)
    return found


def delete_all() -> None:
    """Blocks."""
    for listener in list(_listeners.values()):
        listener.pod.delete()
