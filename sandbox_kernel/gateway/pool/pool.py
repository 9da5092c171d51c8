"""Which warm_box boxes to have: some for each kind of sandbox that was asked for lately."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from ...aio import TaskSet, to_thread_uncancellable
from ...api.lifecycle import CreateSandbox
from ...api.telemetry import PoolInfo
from ...errors import SandboxError
from .. import logs
from .budget import WarmBudget
from .factory import CannotHotMount, NotPoolable, WarmBoxFactory
from .warm_box import WarmBox

_DELAY_AFTER_HIT, _DELAY_AFTER_MISS = 0.25, 1.0
"""How long a start has the machine to itself, before its warm_box is replaced."""
_MAX_DELAY = 2.0
"""Or else starts that follow each other closely would all be cold."""
_CHECK_INTERVAL = 2.0
_UNUSED_SECONDS = 1800
_MAX_KINDS = 256
_ANY_WORKSPACE = "*"

Key = tuple[bytes, str | None]
"""The kind, and the workspace: a folder, None for a sandbox's own, or _ANY_WORKSPACE."""

log = logging.getLogger(__name__)


@dataclass
class _Demand:
    request: CreateSandbox
    used: float = 0.0
    boxes: list[WarmBox] = field(default_factory=list)
    is_met: bool = False


class Pool:
    def __init__(self, factory: WarmBoxFactory, budget: WarmBudget) -> None:
        self.hits = self.misses = 0
        self._factory, self._budget = factory, budget
        self._demands: dict[Key, _Demand] = {}
        self._hot_mounts: dict[bytes, bool] = {}
        """For each kind that was seen lately."""
        self._held: list[bytes] = []
        self._not_before = 0.0
        self._wanted = asyncio.Event()
        self._tasks, self._discards = TaskSet(), TaskSet()
        self._is_closed = False

    def claim(self, request: CreateSandbox) -> WarmBox | None:
        """It is then the caller's, and so are its folders and its row in the store."""
        self._not_before = time.monotonic() + _DELAY_AFTER_MISS
        demand = self._demands.get(key) if (key := self._key(request)) else None
        warm_box = next((warm_box for warm_box in demand.boxes if warm_box.box.alive), None) if demand else None
        if demand and warm_box:
            demand.boxes.remove(warm_box)
            demand.is_met = False
            self._budget.boxes -= 1
        return warm_box

    def record_start(self, request: CreateSandbox, was_warm: bool, is_enabled: bool) -> None:
        """Call it for each sandbox that has started, and that a warm_box might have served."""
        self.hits, self.misses = self.hits + was_warm, self.misses + (is_enabled and not was_warm)
        self._not_before = time.monotonic() + (_DELAY_AFTER_HIT if was_warm else _DELAY_AFTER_MISS)
        kind = _kind(request)
        is_one_off = request.overrides and kind not in self._hot_mounts
        self._remember(kind, self._hot_mounts.get(kind, True))
        if is_enabled and not is_one_off:
            self._add_demand(request)

    @contextlib.contextmanager
    def holding(self, request: CreateSandbox) -> Iterator[None]:
        """Such boxes are kept meanwhile, however long they go unused."""
        self._held.append(kind := _kind(request))
        self._add_demand(request)
        try:
            yield
        finally:
            self._held.remove(kind)

    async def describe(self) -> PoolInfo:
        boxes = [warm_box.box.connection.box for demand in self._demands.values() for warm_box in demand.boxes]
        used = await asyncio.to_thread(lambda: [box.usage() for box in boxes])
        kernels = [holder.memory for holder in self._budget.kernels if holder.memory]
        memory = sum(usage.memory for usage in used if usage) + sum(kernels)
        return PoolInfo(
            available=True, warm=len(boxes), kernels=len(kernels), memory=memory, hits=self.hits, misses=self.misses
        )

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.cancel()
        for key in list(self._demands):
            self._drop_demand(key)
        await self._discards.finish()

    def _key(self, request: CreateSandbox) -> Key | None:
        kind = _kind(request)
        if self._hot_mounts.get(kind, True):
            return kind, _ANY_WORKSPACE
        # The workspace that goes with a name is not known until that name is asked for.
        return (kind, request.workspace) if request.workspace or not (request.name or request.kernel_id) else None

    def _remember(self, kind: bytes, hot_mounts: bool) -> None:
        self._hot_mounts.pop(kind, None)
        self._hot_mounts[kind] = hot_mounts
        if len(self._hot_mounts) > _MAX_KINDS:
            del self._hot_mounts[next(iter(self._hot_mounts))]

    def _add_demand(self, request: CreateSandbox) -> None:
        if self._is_closed or not (key := self._key(request)):
            return
        caller = msgspec.structs.replace(request.caller, secrets={})
        demand = self._demands.setdefault(key, _Demand(request))
        demand.request = msgspec.structs.replace(request, caller=caller, secrets={})
        demand.used, demand.is_met = time.monotonic(), False
        self._wanted.set()
        if not self._tasks:
            self._tasks.spawn(self._refill_forever())

    async def _refill_forever(self) -> None:
        while True:
            logs.current_sandbox.set(logs.NO_SANDBOX)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), _CHECK_INTERVAL if self._demands else None)
            latest = time.monotonic() + _MAX_DELAY
            while (wait := min(self._not_before, latest) - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, _DELAY_AFTER_HIT))
            self._wanted.clear()
            if await self._discard_stale():
                continue  # for a round: an installation on the host goes on changing things
            if unmet := [key for key, demand in self._demands.items() if not demand.is_met]:
                self._wanted.set()
                await self._add_one(max(unmet, key=lambda key: self._demands[key].used))

    async def _discard_stale(self) -> bool:
        """Whether any was."""
        was_any = False
        for key, demand in list(self._demands.items()):
            if key[0] not in self._held and time.monotonic() - demand.used > _UNUSED_SECONDS:
                self._drop_demand(key)
            for warm_box in list(demand.boxes):
                if await to_thread_uncancellable(warm_box.is_stale) and warm_box in demand.boxes:
                    self._discard(demand, warm_box)
                    demand.is_met, was_any = False, True
                    if not warm_box.box.alive:  # whatever ended it might end each one after it
                        self._drop_demand(key)
        return was_any

    async def _add_one(self, key: Key) -> None:
        demand = self._demands[key]
        try:
            settings = await to_thread_uncancellable(self._factory.settings, demand.request)
            if not (settings.pool and settings.max_warm):
                raise NotPoolable
            if len(demand.boxes) >= settings.pool or not self._make_room(demand, settings.max_warm):
                demand.is_met = True
                return
            self._budget.boxes += 1
            try:
                self._budget.trim(settings.max_warm)
                async with self._budget.starting:
                    demand.boxes.append(
                        await self._factory.make(demand.request, settings.profile, key[1] == _ANY_WORKSPACE)
                    )
            except BaseException:
                self._budget.boxes -= 1
                raise
        except CannotHotMount:
            self._drop_demand(key)
            self._remember(key[0], False)
            self._add_demand(demand.request)
        except (NotPoolable, SandboxError, OSError):  # a start of the same kind meets the same error, and reports it
            self._drop_demand(key)
        except Exception:
            log.exception("A warm_box box could not be started")
            self._drop_demand(key)

    def _make_room(self, demand: _Demand, cap: int) -> bool:
        """At the cost of kinds that were used longer ago."""
        for key, other in sorted(self._demands.items(), key=lambda pair: pair[1].used):
            if self._budget.boxes >= cap and other.used < demand.used:
                self._drop_demand(key)
        return self._budget.boxes < cap

    def _drop_demand(self, key: Key) -> None:
        demand = self._demands.pop(key, None)
        while demand and demand.boxes:
            self._discard(demand, demand.boxes[0])

    def _discard(self, demand: _Demand, warm_box: WarmBox) -> None:
        demand.boxes.remove(warm_box)
        self._budget.boxes -= 1
        self._discards.spawn(self._factory.discard(warm_box))


def _kind(request: CreateSandbox) -> bytes:
    """All that a box's plan comes from, but for the workspace and the files on the host."""
    caller = msgspec.structs.replace(request.caller, secrets={})
    return msgspec.json.encode((caller, request.profile, request.overrides, request.program), order="sorted")
