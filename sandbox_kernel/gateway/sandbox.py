"""A sandbox: an identity, a policy and a layer, which outlive the boxes that run them.

starting -> running <-> stopped        a lost box is started again on the next use
     any -> destroyed
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .. import engines
from ..api.messages import Caller
from ..engines import Progress
from ..errors import SandboxError
from ..hostfs.net_log import NetLog
from ..hostfs.removal import empty_tree
from ..policy.access import Target
from ..wire.aio import Channel
from . import bundle
from .files.sync import Sync
from .insight import Insight
from .link import Link
from .network import Network
from .patrol import Covers, DiskMeter, Patrol
from .planner import Planner
from .planning import Plan
from .relay import CellSummary, Relay
from .running import Interpreters, Runs
from .tasks import Interrupted, unless
from .twoway import Keeper

RESET = "it was reset"

State = Literal["starting", "running", "stopped", "destroyed"]


@dataclass(frozen=True)
class Identity:
    id: str
    name: str
    owner: str
    kernel_id: str | None
    gateway: str
    title: str = ""
    agent: str | None = None
    """The one that created it."""


@dataclass(frozen=True)
class Services:
    """The gateway's, which all its sandboxes use."""

    serve_guest: Callable[["Sandbox", Channel, str], Awaitable[None]]
    agent: bytes
    net_log: NetLog
    insight: Insight


class Sandbox:
    def __init__(self, identity: Identity, folder: Path, caller: Caller, planner: Planner, services: Services) -> None:
        self.identity = identity
        self.folder = folder
        """For its sockets and generated files, on the host."""
        self.plan: Plan | None = None
        self.link: Link | None = None
        self.python = ""
        self.relay = Relay(folder)
        self.patrol = Patrol(self.relay, self.record)
        self.twoway = Keeper(self.patrol)
        self.network = Network((identity.id, identity.name, identity.kernel_id), self.relay, services.net_log)
        self.relay.before_cell, self.relay.after_cell = self._before_cell, self._after_cell
        self.relay.on_executed = functools.partial(self.record, "executed", by="user")
        self.network.witness.record = self.record
        self.reading = asyncio.Lock()
        """Long reads go one at a time, or a guest's would take all the gateway's threads."""
        self.runs, self.interpreters = Runs(), Interpreters()
        self.syncs: dict[str, Sync] = {}
        """By their targets."""
        self.shared_with: set[str] = set()
        self.is_set_up = False
        """Whether its creation is over, with the checks that an agent's must pass."""
        self.guest_calls = 0
        self.created = self.last_used = time.time()
        self.expires: float | None = None
        self._caller = caller
        self._planner = planner
        self._services = services
        self._boxes = itertools.count(1)
        self._changing = asyncio.Lock()
        self._destroyed = asyncio.Event()

    @property
    def state(self) -> State:
        if self._destroyed.is_set():
            return "destroyed"
        if self.link is None:
            return "starting"
        return "running" if self.link.alive else "stopped"

    @property
    def target(self) -> Target:
        agents = frozenset({*self.shared_with, *filter(None, [self.identity.agent])})
        return Target(self.identity.owner, self.identity.id, agents)

    def touch(self) -> None:
        self.last_used = time.time()

    def record(self, kind: str, **details: object) -> None:
        self._services.insight.record(self, kind, details)

    async def reset(self, emptied: list[Path]) -> None:
        """End the box, and empty these folders. The next use starts another."""
        async with self._changing:
            if self.link:
                await self.twoway.before_stop()
                self.link.end(RESET)
                await self.link.stop()
            await self.twoway.reset(wipe=bool(self.plan and Path(self.plan.workspace.path) in emptied))
            for folder in emptied:
                await engines.to_completion(empty_tree, folder)
            self.patrol.disk = DiskMeter()

    async def running(self, progress: Progress, caller: Caller | None = None) -> tuple[Link, Plan]:
        """The running box, started if need be. With `caller`, the settings are read again first."""
        link, plan = self.link, self.plan
        is_steady = not (caller or self._changing.locked() or self._destroyed.is_set() or self.patrol.needs_covering)
        if is_steady and link and link.alive and plan:
            self.touch()
            await self.twoway.before_use()
            return link, plan
        try:
            found = await unless(self._ensure_box(progress, caller), self._destroyed.wait())
            await self.twoway.before_use()
            return found
        except Interrupted:
            raise SandboxError("destroyed", "The sandbox was destroyed.", "Create another.") from None

    async def end(self) -> None:
        self._destroyed.set()
        await asyncio.gather(*(sync.stop() for sync in self.syncs.values()))
        is_expired = self.expires is not None and self.expires < time.time() + 0.05
        async with self._changing:
            if self.link:
                await self.patrol.measure_disk(0.05)
                await self._stop_box(self.link, self.plan)
                await self.patrol.last_look()
            await self.twoway.release()
            if self.plan:
                self.plan.close()
        await self.network.keep_record()
        if self.link:
            self.record("deleted", cause="lifetime" if is_expired else "destroyed")
        await self._services.insight.finish(self)
        await self.relay.close()
        self.patrol.notes += await self._planner.finish()

    async def _before_cell(self) -> None:
        await self.patrol.restore_protection()
        await self.twoway.sync()
        await self.network.before_use()

    async def _after_cell(self, cell: CellSummary) -> None:
        await self.twoway.sync()
        await self.patrol.after_cell(cell)

    async def _stop_box(self, link: Link, last: Plan | None) -> None:
        """`last` is its plan, if no more boxes will have that. One that was lost may have left work to fetch."""
        await self.twoway.before_stop()
        was_lost = not link.alive
        await link.stop()
        if was_lost and self.twoway.is_behind and last:
            with contextlib.suppress(SandboxError):
                link = await self._boot(last, lambda _: None)
                await self.twoway.before_stop()
                await link.stop()

    async def _ensure_box(self, progress: Progress, caller: Caller | None) -> tuple[Link, Plan]:
        async with self._changing:
            if self._destroyed.is_set():
                raise asyncio.CancelledError
            self.touch()
            await self.patrol.restore_protection()
            if self.link and self.link.alive and self.plan and caller is None:
                return self.link, self.plan
            self._caller = caller or self._caller
            earlier, plan = self.plan, await self._planner.plan(self._caller, self.plan)
            try:
                await self.network.adopt(plan)
            except BaseException:
                plan.close()
                raise
            self.plan = plan
            if earlier:
                earlier.close()
            if not (self.link and self.link.alive and earlier and earlier.box == plan.box):
                if self.link:
                    await self._stop_box(self.link, None if earlier and earlier.box == plan.box else earlier)
                await self._services.insight.admit(self, plan)
                self.link = await self._boot(plan, progress)
                self._services.insight.watch(self, self.link)
                await self.network.attach(self.link)
            else:
                await self.network.deliver()
            return self.link, plan

    async def _boot(self, plan: Plan, progress: Progress) -> Link:
        box_id = f"{self.identity.id}-{next(self._boxes)}"
        site = engines.Site(
            self.identity.gateway, box_id, self.folder.parent, plan.engine_variables, plan.box.region, self.identity.id
        )
        self.twoway.prepare(plan, site)
        link = None

        def prepare() -> Covers:
            plan.write_files()
            return self.patrol.prepare(plan)

        try:
            with start_timeout(plan):
                async with asyncio.timeout(plan.settings.profile.start_timeout):
                    covers = await asyncio.to_thread(prepare)
                    box = await engines.boot(
                        plan.box.engine, plan.box.spec, site, (self._services.agent, bundle.READY), progress
                    )
                    link = Link(
                        box,
                        lambda channel, label: self._services.serve_guest(self, channel, label),
                        plan.box.spec.limits,
                    )
                    reply = await link.ask("bind", plan.bind_request(box))
            await asyncio.to_thread(plan.verify, box, reply.inodes)
            await self.twoway.attach(link, plan, progress)
        except BaseException:
            if link:
                await link.stop()
            raise
        self.python = reply.python[:20]
        self.patrol.watch(link, plan, covers)
        return link


@contextlib.contextmanager
def start_timeout(plan: Plan) -> Iterator[None]:
    """Puts a TimeoutError into words."""
    try:
        yield
    except TimeoutError:
        profile = plan.settings.profile
        pull = f"If it was being pulled, run `docker pull {profile.image}` first. " if plan.box.spec.image else ""
        raise SandboxError(
            "start_timeout",
            f"The sandbox (image {profile.image}) did not start within {profile.start_timeout:g} s.",
            f"{pull}To wait longer, raise `start_timeout` in sandbox.toml.",
        ) from None
