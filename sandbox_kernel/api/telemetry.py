"""The operations that report on sandboxes: statistics, health, usage and events.

Sizes are in bytes, and points in time are in seconds since 1970.
"""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from .messages import Addressed, Caller, HistoricalRequest, Request, Text, Timeout
from .operation import PRIVATE, Operation

Kind = Literal[
    "created",
    "deleted",
    "reset",
    "executed",
    "terminated",
    "command-run",
    "file-read",
    "file-written",
    "packages-installed",
    "cloned",
    "checked-out",
    "pulled",
    "committed",
    "pushed",
    "snapshot-saved",
    "restored",
    "sandbox-cloned",
    "promoted",
    "spawned",
    "linked",
    "previewed",
    "exposed",
    "requested",
    "rules-changed",
    "job-ended",
    "kernel-ended",
    "stopped",
    "reviewed",
    "permission-violated",
    "limit-exceeded",
]
KINDS: tuple[str, ...] = get_args(Kind)
MAX_PAGE = 1000
Page = Annotated[int, Meta(ge=0, le=MAX_PAGE)]
Cursor = Annotated[int, Meta(ge=0, le=1 << 53)]


class Stats(Struct, kw_only=True):
    """A sandbox's current use of resources."""

    id: str
    name: str
    state: Literal["starting", "running", "stopped", "destroyed"]
    uptime: float
    """The seconds since the sandbox's box last started."""
    cpu_seconds: float
    """The CPU time used since the sandbox was created."""
    cpu_percent: float
    """The recent CPU use, where 100 is one core."""
    cpus: float
    memory: int
    spare_memory: int = 0
    """The memory that a warm kernel reports using. It counts against the limit, but is left out of `memory`."""
    memory_limit: int
    processes: int
    """The number of processes and threads."""
    process_limit: int
    disk: int
    """The bytes that the sandbox has added to the disk."""
    disk_limit: int
    sent: int
    received: int
    connections: int
    best_effort: list[str]
    """Which of cpu, memory, processes and disk are only estimates."""


class HealthWarning(Struct):
    reason: str
    message: str
    hint: str


class Health(Struct, kw_only=True):
    ok: bool
    """True if the sandbox runs and answers. It may still have warnings."""
    warnings: list[HealthWarning]


class GetInfo(Request, kw_only=True):
    caller: Caller
    profile: Text = "default"
    """The profile whose limits to show."""


class EngineInfo(Struct, kw_only=True):
    name: str
    found: bool
    """True if the engine's program or socket exists. `doctor` checks that it works."""
    runs_images: bool


class PoolInfo(Struct, kw_only=True):
    """The state of the gateway's warm boxes and warm kernels."""

    available: bool
    """True if this version can keep warm boxes."""
    warm: int
    """The number of warm boxes that are ready."""
    kernels: int = 0
    """The number of warm kernels in running sandboxes."""
    memory: int = 0
    """The memory that warm boxes and warm kernels use together."""
    hits: int = 0
    """How many starts have used a warm box since the gateway started."""
    misses: int = 0
    """How many starts have found no warm box since the gateway started."""


class Info(Struct, kw_only=True):
    """Facts about the gateway. They include no path, address or sandbox name, because they are served without a key."""

    version: str
    engines: list[EngineInfo]
    regions: list[str]
    limits: dict[str, float | None]
    """A new sandbox's memory, cpus, processes and disk, the longest lifetime, and how many sandboxes may run."""
    pool: PoolInfo


class GetUsage(Request, kw_only=True):
    caller: Caller
    name: Text | None = None
    """Show only the sandboxes with this name, id or kernel id."""
    limit: Page = 50
    """List only this many of the latest sandboxes."""


class UsageAmounts(Struct, kw_only=True):
    cpu_seconds: float = 0.0
    memory_hours: float = 0.0
    """The memory used over time, where 1 is 1 GiB for one hour."""
    sent: int = 0
    received: int = 0
    storage: int = 0


class SandboxUsage(UsageAmounts, kw_only=True):
    id: str
    name: str
    agent: str | None
    created: float
    ended: float | None


class QuotaUsage(Struct, kw_only=True):
    name: Literal["cpu", "memory_hours", "egress", "storage"]
    limit: float
    used: float
    left: float
    period: str | None
    renews: float | None


class Usage(Struct, kw_only=True):
    sandboxes: list[SandboxUsage]
    total: UsageAmounts
    """The sum over all matching sandboxes, listed or not. Its storage counts only those that have not ended."""
    quotas: list[QuotaUsage]
    """The quotas, each of which covers all your sandboxes together."""


class ReadEvents(HistoricalRequest, kw_only=True):
    limit: Page = 50
    """Show only this many of the latest events, or with `after`, of the next events."""
    since: Text | None = None
    """Show only events since a time ago such as 10m, or since a date such as 2030-01-31T09:00. A date is in UTC
    unless it has an offset."""
    after: Cursor | None = None
    """Show only the events after this event id, or after this cursor from an earlier reply."""
    kind: Annotated[list[Kind], Meta(max_length=100)] = []
    """Show only these kinds: created, deleted, reset, executed, terminated, command-run, file-read, file-written,
    packages-installed, cloned, checked-out, pulled, committed, pushed, snapshot-saved, restored, sandbox-cloned,
    promoted, spawned, linked, previewed, exposed, requested, rules-changed, job-ended, kernel-ended, stopped,
    reviewed, permission-violated, limit-exceeded."""
    follow: bool = False
    """Keep showing events until the sandbox ends or the timeout passes. If the reply is not streamed, wait for one
    event."""
    timeout: Timeout = None
    """How long to follow, in seconds or as a time such as 5m."""
    stream: bool = False


class FollowEvents(Request, kw_only=True):
    """A request for the events of all the caller's sandboxes.

    With `follow`, the gateway sends `ready` once no event can be missed, and then sends each event as an `item`.
    """

    limit: Page = 0
    """Begin with this many of the latest events."""
    since: Text | None = None
    after: Cursor | None = None
    kind: Annotated[list[Kind], Meta(max_length=100)] = []
    follow: bool = True
    """Keep sending events as they happen. Without this, the events are in the reply."""
    timeout: Timeout = None


class SandboxEvent(Struct, kw_only=True):
    """One thing that happened in a sandbox."""

    id: int
    time: float
    kind: str
    sandbox: str | None
    """The sandbox's id, or None for a refused call that reached no sandbox."""
    name: str | None
    kernel_id: str | None
    by: str | None
    """Who caused the event: `user`, `guest`, an AI agent's name, or None for the gateway itself."""
    details: dict[str, Any]


class Events(Struct):
    events: list[SandboxEvent]
    """The events, oldest first."""
    cursor: int
    """The value to pass as `after` to get the events that follow."""


STATS = Operation(
    "stats", Addressed, Stats, "Show a sandbox's CPU, memory, processes, disk and traffic.", guest=True, reads=True
)
HEALTH = Operation(
    "health", Addressed, Health, "Check that a sandbox answers, and warn of limits.", guest=True, reads=True
)
EVENTS = Operation("events", ReadEvents, Events, "Show what has happened in a sandbox.", guest=True, reads=True)
ALL_EVENTS = Operation(
    "all-events", FollowEvents, Events, "Follow all your sandboxes' events.", agent=True, reads=True, faces=PRIVATE
)
USAGE = Operation(
    "usage",
    GetUsage,
    Usage,
    "Show what sandboxes have used, and what is left of the quotas.",
    agent=True,
    reads=True,
    positional=("name",),
)
INFO = Operation("info", GetInfo, Info, "Show the version, engines, regions, limits and pool.", agent=True, reads=True)
