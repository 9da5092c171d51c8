"""The pool of warm boxes. It keeps some for each kind of sandbox that was asked for recently."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from ...aio import TaskSet, to_thread_uncancellable, wait_at_most
from ...api.lifecycle import CreateSandbox
from ...api.telemetry import PoolInfo
from ...errors import SandboxError
from .. import logs
from .factory import CannotHotMount, NotPoolable, WarmBoxFactory
from .warm_box import WarmBox
from .warm_start import WarmBudget

_DELAY_AFTER_HIT = 0.25
_DELAY_AFTER_MISS = 1.0
"""Seconds for which a warm or a cold start has the machine to itself, before the pool is refilled."""
_MAX_DELAY = 2.0
"""The longest delay before refilling, so that a burst of starts cannot starve the pool."""
_CHECK_INTERVAL = 2.0
"""Seconds between checks for stale warm boxes."""
_UNUSED_SECONDS = 1800
"""How long a kind of sandbox keeps its warm boxes after it was last asked for."""
_MAX_KINDS = 256
_ANY_WORKSPACE = "*"

Key = tuple[bytes, str | None]
"""A kind of sandbox, and its workspace: a folder, None for a sandbox's own, or _ANY_WORKSPACE."""

log = logging.getLogger(__name__)


@dataclass
class _Demand:
    """One kind of sandbox to keep warm boxes for."""

    request: CreateSandbox
    used: float = 0.0
    """When this kind was last asked for, by the monotonic clock."""
    boxes: list[WarmBox] = field(default_factory=list)
    is_met: bool = False
    """True if no more boxes are needed, or none fits in the budget."""


class Pool:
    """Hands out warm boxes. One background task starts them, and discards those that are stale or unused."""

    def __init__(self, factory: WarmBoxFactory, budget: WarmBudget) -> None:
        self.hits = 0
        self.misses = 0
        self._factory = factory
        self._budget = budget
        self._demands: dict[Key, _Demand] = {}
        self._hot_mounts: dict[bytes, bool] = {}
        """For each recent kind, whether its workspace can be mounted in a running box."""
        self._held: list[bytes] = []
        self._not_before = 0.0
        self._wanted = asyncio.Event()
        self._tasks = TaskSet()
        self._discards = TaskSet()
        self._is_closed = False

    def claim(self, request: CreateSandbox) -> WarmBox | None:
        """Take a warm box for a request, if there is one. The caller then owns it, its folders and its row."""
        self._not_before = time.monotonic() + _DELAY_AFTER_MISS
        key = self._key(request)
        if key is None or key not in self._demands:
            return None
        demand = self._demands[key]
        for warm_box in demand.boxes:
            if warm_box.box.alive:
                demand.boxes.remove(warm_box)
                demand.is_met = False
                self._budget.boxes -= 1
                return warm_box
        return None

    def record_start(self, request: CreateSandbox, was_warm: bool, is_enabled: bool) -> None:
        """Count a start that a warm box could have served, and keep warm boxes for its kind from now on.

        `is_enabled` is False if the sandbox's settings turn the pool off.
        """
        if was_warm:
            self.hits += 1
        elif is_enabled:
            self.misses += 1
        self._not_before = time.monotonic() + (_DELAY_AFTER_HIT if was_warm else _DELAY_AFTER_MISS)
        kind = _kind(request)
        # A request with overrides gets warm boxes only once it has been seen twice.
        is_one_off = request.overrides and kind not in self._hot_mounts
        self._remember(kind, self._hot_mounts.get(kind, True))
        if is_enabled and not is_one_off:
            self._add_demand(request)

    @contextlib.contextmanager
    def holding(self, request: CreateSandbox) -> Iterator[None]:
        """Keep warm boxes for this kind of request during the block, however long they go unused."""
        kind = _kind(request)
        self._held.append(kind)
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
        """Stop refilling, and wait until every warm box has been removed."""
        self._is_closed = True
        await self._tasks.cancel()
        for key in list(self._demands):
            self._drop_demand(key)
        await self._discards.finish()

    def _key(self, request: CreateSandbox) -> Key | None:
        """Return the key of the warm boxes that could serve a request, or None if none could."""
        kind = _kind(request)
        if self._hot_mounts.get(kind, True):
            return kind, _ANY_WORKSPACE
        if not request.workspace and (request.name or request.kernel_id):
            return None  # the workspace that goes with a name is not known until that name is asked for
        return kind, request.workspace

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
        demand.used = time.monotonic()
        demand.is_met = False
        self._wanted.set()
        if not self._tasks:
            self._tasks.spawn(self._refill_until_closed())

    async def _refill_until_closed(self) -> None:
        while not self._is_closed:  # an error in cleaning up can take the place of the cancellation
            logs.current_sandbox.set(logs.NO_SANDBOX)
            await wait_at_most(_CHECK_INTERVAL if self._demands else None, self._wanted.wait())
            latest = time.monotonic() + _MAX_DELAY
            while (wait := min(self._not_before, latest) - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, _DELAY_AFTER_HIT))
            self._wanted.clear()
            if await self._discard_stale():
                continue  # wait for the next check, since an install on the host may still be changing files
            if unmet := [key for key, demand in self._demands.items() if not demand.is_met]:
                self._wanted.set()
                await self._add_one(max(unmet, key=lambda key: self._demands[key].used))

    async def _discard_stale(self) -> bool:
        """Discard stale warm boxes, and those of unused kinds. Return True if any stale one was discarded."""
        was_any = False
        for key, demand in list(self._demands.items()):
            if key[0] not in self._held and time.monotonic() - demand.used > _UNUSED_SECONDS:
                log.debug("Dropping the warm boxes of the unused profile %r", demand.request.profile)
                self._drop_demand(key)
            for warm_box in list(demand.boxes):
                if await to_thread_uncancellable(warm_box.is_stale) and warm_box in demand.boxes:
                    log.debug("The warm box %s is stale (alive: %s)", warm_box.id, warm_box.box.alive)
                    self._discard(demand, warm_box)
                    demand.is_met = False
                    was_any = True
                    if not warm_box.box.alive:  # whatever ended it could end its replacements too
                        self._drop_demand(key)
        return was_any

    async def _add_one(self, key: Key) -> None:
        """Start one more warm box for a demand, or mark it as met. Drop a demand that cannot be met."""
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
                    warm_box = await self._factory.make(demand.request, settings.profile, key[1] == _ANY_WORKSPACE)
                demand.boxes.append(warm_box)
                log.debug("A warm box is ready for the profile %r", demand.request.profile)
            except BaseException:
                self._budget.boxes -= 1
                raise
        except CannotHotMount:
            log.debug("The engine cannot add mounts to a running box, so each warm box will have one workspace")
            self._drop_demand(key)
            self._remember(key[0], False)
            self._add_demand(demand.request)
        except (NotPoolable, SandboxError, OSError) as error:
            # A cold start of the same kind meets the same error, and reports it.
            log.debug("The profile %r gets no warm box: %r", demand.request.profile, error)
            self._drop_demand(key)
        except Exception:
            log.exception("A warm box could not be started")
            self._drop_demand(key)

    def _make_room(self, demand: _Demand, cap: int) -> bool:
        """Drop demands that were used longer ago, until another box fits. Return False if none does."""
        for key, other in sorted(self._demands.items(), key=lambda pair: pair[1].used):
            if self._budget.boxes >= cap and other.used < demand.used:
                log.debug("Dropping the warm boxes of the profile %r to make room", other.request.profile)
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
    """Return everything that a box's plan depends on, except the workspace and the host's files."""
    caller = msgspec.structs.replace(request.caller, secrets={})
    return msgspec.json.encode((caller, request.profile, request.overrides, request.program), order="sorted")
