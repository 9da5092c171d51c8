"""Which spare boxes to have: some for each kind of sandbox that was asked for lately."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from ...aio import TaskSet, to_thread_uncancellable
from ...api import telemetry as insight
from ...api.lifecycle import CreateSandbox
from ...errors import SandboxError
from .. import logs
from .budget import WarmBudget
from .factory import CannotAttach, NotPoolable, WarmBoxFactory
from .warm_box import WarmBox

_AFTER_A_HIT, _AFTER_A_MISS = 0.25, 1.0
"""How long a start has the machine to itself, before its spare is replaced."""
_LONGEST_PUT_OFF = 2.0
"""Or else starts that follow each other closely would all be cold."""
_ROUND = 2.0
_KEPT_FOR = 1800
_REMEMBERED = 256
_ANY = "*"

Key = tuple[bytes, str | None]
"""The kind, and the workspace: a folder, None for a sandbox's own, or _ANY."""

log = logging.getLogger(__name__)


@dataclass
class _Demand:
    request: CreateSandbox
    used: float = 0.0
    spares: list[WarmBox] = field(default_factory=list)
    is_met: bool = False


class Pool:
    def __init__(self, maker: WarmBoxFactory, room: WarmBudget) -> None:
        self.hits = self.misses = 0
        self._maker, self._room = maker, room
        self._demands: dict[Key, _Demand] = {}
        self._attaches: dict[bytes, bool] = {}
        """For each kind that was seen lately."""
        self._held: list[bytes] = []
        self._not_before = 0.0
        self._wanted = asyncio.Event()
        self._tasks, self._discards = TaskSet(), TaskSet()
        self._is_closed = False

    def claim(self, request: CreateSandbox) -> WarmBox | None:
        """It is then the caller's, and so are its folders and its row in the store."""
        self._not_before = time.monotonic() + _AFTER_A_MISS
        demand = self._demands.get(key) if (key := self._key(request)) else None
        spare = next((spare for spare in demand.spares if spare.box.alive), None) if demand else None
        if demand and spare:
            demand.spares.remove(spare)
            demand.is_met = False
            self._room.boxes -= 1
        return spare

    def note(self, request: CreateSandbox, was_warm: bool, is_on: bool) -> None:
        """Call it for each sandbox that has started, and that a spare might have served."""
        self.hits, self.misses = self.hits + was_warm, self.misses + (is_on and not was_warm)
        self._not_before = time.monotonic() + (_AFTER_A_HIT if was_warm else _AFTER_A_MISS)
        kind = _kind(request)
        is_one_off = request.overrides and kind not in self._attaches
        self._remember(kind, self._attaches.get(kind, True))
        if is_on and not is_one_off:
            self._want(request)

    @contextlib.contextmanager
    def holding(self, request: CreateSandbox) -> Iterator[None]:
        """Such spares are kept meanwhile, however long they go unused."""
        self._held.append(kind := _kind(request))
        self._want(request)
        try:
            yield
        finally:
            self._held.remove(kind)

    async def described(self) -> insight.PoolInfo:
        boxes = [spare.box.connection.box for demand in self._demands.values() for spare in demand.spares]
        used = await asyncio.to_thread(lambda: [box.usage() for box in boxes])
        kernels = [standby.memory for standby in self._room.kernels if standby.memory]
        memory = sum(usage.memory for usage in used if usage) + sum(kernels)
        return insight.PoolInfo(
            available=True, warm=len(boxes), kernels=len(kernels), memory=memory, hits=self.hits, misses=self.misses
        )

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.cancel()
        for key in list(self._demands):
            self._give_up(key)
        await self._discards.finish()

    def _key(self, request: CreateSandbox) -> Key | None:
        kind = _kind(request)
        if self._attaches.get(kind, True):
            return kind, _ANY
        # The workspace that goes with a name is not known until that name is asked for.
        return (kind, request.workspace) if request.workspace or not (request.name or request.kernel_id) else None

    def _remember(self, kind: bytes, attaches: bool) -> None:
        self._attaches.pop(kind, None)
        self._attaches[kind] = attaches
        if len(self._attaches) > _REMEMBERED:
            del self._attaches[next(iter(self._attaches))]

    def _want(self, request: CreateSandbox) -> None:
        if self._is_closed or not (key := self._key(request)):
            return
        caller = msgspec.structs.replace(request.caller, secrets={})
        demand = self._demands.setdefault(key, _Demand(request))
        demand.request = msgspec.structs.replace(request, caller=caller, secrets={})
        demand.used, demand.is_met = time.monotonic(), False
        self._wanted.set()
        if not self._tasks:
            self._tasks.spawn(self._tend())

    async def _tend(self) -> None:
        while True:
            logs.current_sandbox.set(logs.NO_SANDBOX)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), _ROUND if self._demands else None)
            latest = time.monotonic() + _LONGEST_PUT_OFF
            while (wait := min(self._not_before, latest) - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, _AFTER_A_HIT))
            self._wanted.clear()
            if await self._drop_stale():
                continue  # for a round: an installation on the host goes on changing things
            if unmet := [key for key, demand in self._demands.items() if not demand.is_met]:
                self._wanted.set()
                await self._add_one(max(unmet, key=lambda key: self._demands[key].used))

    async def _drop_stale(self) -> bool:
        """Whether any was."""
        was_any = False
        for key, demand in list(self._demands.items()):
            if key[0] not in self._held and time.monotonic() - demand.used > _KEPT_FOR:
                self._give_up(key)
            for spare in list(demand.spares):
                if await to_thread_uncancellable(spare.is_stale) and spare in demand.spares:
                    self._discard(demand, spare)
                    demand.is_met, was_any = False, True
                    if not spare.box.alive:  # whatever ended it might end each one after it
                        self._give_up(key)
        return was_any

    async def _add_one(self, key: Key) -> None:
        demand = self._demands[key]
        try:
            settings = await to_thread_uncancellable(self._maker.settings, demand.request)
            if not (settings.pool and settings.max_warm):
                raise NotPoolable
            if len(demand.spares) >= settings.pool or not self._make_room(demand, settings.max_warm):
                demand.is_met = True
                return
            self._room.boxes += 1
            try:
                self._room.trim(settings.max_warm)
                async with self._room.starting:
                    demand.spares.append(await self._maker.make(demand.request, settings.profile, key[1] == _ANY))
            except BaseException:
                self._room.boxes -= 1
                raise
        except CannotAttach:
            self._give_up(key)
            self._remember(key[0], False)
            self._want(demand.request)
        except (NotPoolable, SandboxError, OSError):  # a start of the same kind meets the same error, and reports it
            self._give_up(key)
        except Exception:
            log.exception("A spare box could not be started")
            self._give_up(key)

    def _make_room(self, demand: _Demand, cap: int) -> bool:
        """At the cost of kinds that were used longer ago."""
        for key, other in sorted(self._demands.items(), key=lambda pair: pair[1].used):
            if self._room.boxes >= cap and other.used < demand.used:
                self._give_up(key)
        return self._room.boxes < cap

    def _give_up(self, key: Key) -> None:
        demand = self._demands.pop(key, None)
        while demand and demand.spares:
            self._discard(demand, demand.spares[0])

    def _discard(self, demand: _Demand, spare: WarmBox) -> None:
        demand.spares.remove(spare)
        self._room.boxes -= 1
        self._discards.spawn(self._maker.discard(spare))


def _kind(request: CreateSandbox) -> bytes:
    """All that a box's plan comes from, but for the workspace and the files on the host."""
    caller = msgspec.structs.replace(request.caller, secrets={})
    return msgspec.json.encode((caller, request.profile, request.overrides, request.program), order="sorted")
