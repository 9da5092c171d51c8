"""The operations for seeing into sandboxes. Sizes are bytes, and moments are seconds since 1970."""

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
    id: str
    name: str
    state: Literal["starting", "running", "stopped", "destroyed"]
    uptime: float
    """Seconds since its box last started."""
    cpu_seconds: float
    """Since it was created."""
    cpu_percent: float
    """Lately. 100 is one core."""
    cpus: float
    memory: int
    spare_memory: int = 0
    """A spare kernel's, by its own word. It counts against the limit, and is left out of `memory`."""
    memory_limit: int
    processes: int
    """Threads included."""
    process_limit: int
    disk: int
    """What it has added."""
    disk_limit: int
    sent: int
    received: int
    connections: int
    best_effort: list[str]
    """Those of cpu, memory, processes and disk that are estimates."""


class HealthWarning(Struct):
    reason: str
    message: str
    hint: str


class Health(Struct, kw_only=True):
    ok: bool
    """Whether it runs and answers. It may have warnings even so."""
    warnings: list[HealthWarning]


class GetInfo(Request, kw_only=True):
    caller: Caller
    profile: Text = "default"
    """The profile whose limits to show."""


class EngineInfo(Struct, kw_only=True):
    name: str
    found: bool
    """Whether its program or its socket is there. `doctor` tries it."""
    runs_images: bool


class PoolInfo(Struct, kw_only=True):
    available: bool
    """Whether this version can keep sandboxes warm."""
    warm: int
    """Boxes that are ready."""
    kernels: int = 0
    """Spare kernels in running sandboxes."""
    memory: int = 0
    """Of both."""
    hits: int = 0
    misses: int = 0
    """Starts with a spare box and without, since the gateway's own."""


class Info(Struct, kw_only=True):
    """Holds no path, address or name of a sandbox, since it is offered without a key."""

    version: str
    engines: list[EngineInfo]
    regions: list[str]
    limits: dict[str, float | None]
    """A new sandbox's memory, cpus, processes and disk; the longest lifetime; and how many sandboxes may run."""
    pool: PoolInfo


class GetUsage(Request, kw_only=True):
    caller: Caller
    name: Text | None = None
    """Only the sandboxes with this name, id or kernel's id."""
    limit: Page = 50
    """List only this many of the latest."""


class UsageAmounts(Struct, kw_only=True):
    cpu_seconds: float = 0.0
    memory_hours: float = 0.0
    """One is 1 GiB in use for an hour."""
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
    """Of all that match, listed or not. Its storage is that of those that have not ended."""
    quotas: list[QuotaUsage]
    """Each is for all your sandboxes together."""


class ReadEvents(HistoricalRequest, kw_only=True):
    limit: Page = 50
    """Only this many of the latest, or with `after` of the next."""
    since: Text | None = None
    """A time ago such as 10m, or a date such as 2030-01-31T09:00, in UTC unless it has an offset."""
    after: Cursor | None = None
    """Only those after this event's id, or an earlier reply's cursor."""
    kind: Annotated[list[Kind], Meta(max_length=100)] = []
    """Only these kinds: created, deleted, reset, executed, terminated, command-run, file-read, file-written,
    packages-installed, cloned, checked-out, pulled, committed, pushed, snapshot-saved, restored, sandbox-cloned,
    promoted, spawned, linked, previewed, exposed, requested, rules-changed, job-ended, kernel-ended, stopped, reviewed,
    permission-violated, limit-exceeded."""
    follow: bool = False
    """Go on until the sandbox ends or the timeout. Where the reply is not streamed, wait for one."""
    timeout: Timeout = None
    """How long to follow."""
    stream: bool = False


class FollowEvents(Request, kw_only=True):
    """Following, it says `ready` once nothing can be missed, and then sends each event as an `item`."""

    limit: Page = 0
    """Begin with this many of the latest."""
    since: Text | None = None
    after: Cursor | None = None
    kind: Annotated[list[Kind], Meta(max_length=100)] = []
    follow: bool = True
    """Without it, the events are in the reply."""
    timeout: Timeout = None


class SandboxEvent(Struct, kw_only=True):
    id: int
    time: float
    kind: str
    sandbox: str | None
    """Its id. None for a refused call that reached no sandbox."""
    name: str | None
    kernel_id: str | None
    by: str | None
    """user, guest or an agent's name. None is the gateway itself."""
    details: dict[str, Any]


class Events(Struct):
    events: list[SandboxEvent]
    """Oldest first."""
    cursor: int
    """Pass it as `after` to go on from here."""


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
