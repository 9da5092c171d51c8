"""The operations that create, inspect, reset and destroy sandboxes, and those on the gateway itself."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Caller, Cause, HostPath, MountInfo, Nothing, Program, Request, Text
from .operation import OUTSIDE_NOTEBOOKS, PRIVATE, Operation

NOT_FOR_AGENTS = ("region", "image", "allow_net", "secrets", "profile", "volumes")
"""The fields of `CreateSandbox` that an MCP client may not set. The user chooses them when launching it."""


DEFAULT_LIFETIME = "idle"
"""The lifetime that ends a sandbox after ten minutes without use, or at the ceiling."""

UNTIL_DISCONNECT = "connection"
"""The lifetime that ends a sandbox when the connection that created it closes."""


class ListRequiredEnv(Request, kw_only=True):
    """A client's question, before it creates a sandbox, about what to send from its environment."""

    caller: Caller
    profile: Text
    overrides: dict[str, Any] = {}


class InlineSecret(Request, kw_only=True):
    """A secret that is given in a request, with its value."""

    value: str
    """The real value, which the sandbox never sees."""
    hosts: list[Text]
    """The hosts that may receive the value."""
    headers: list[Text] = []
    """The headers that may carry the value, besides the usual credential headers."""
    methods: list[Text] = []
    """The HTTP methods that may carry the value. The default is all of them."""
    paths: list[Text] = []
    """The path prefixes that may receive the value. The default is all paths."""
    query: bool = False
    """Allow the value in a URL's query too."""
    body: bool = False
    """Allow the value in a request's body too."""


class CreateSandbox(Request, kw_only=True):
    caller: Caller
    name: Text | None = None
    """The sandbox's name, of letters, digits, dots, hyphens and underscores. By default a name is generated."""
    title: Annotated[str, Meta(max_length=200)] = ""
    """A short description of what the sandbox is for."""
    profile: Text = "default"
    """The profile in sandbox.toml to use."""
    region: Text | None = None
    """The region in sandbox.toml to run in."""
    image: Text | None = None
    """The name of a container image, or `host` for this machine's own Python and programs."""
    workspace: HostPath | None = None
    """The folder to share, which is created if it is missing. Without this, the sandbox gets a folder of its own,
    which is kept if the sandbox has a name."""
    snapshot: Text | None = None
    """The snapshot whose packages and files the sandbox starts with."""
    volumes: dict[str, str] = {}
    """The volumes to attach, by path in the sandbox: /models=models, or /models=models:ro for read-only."""
    memory: Text | None = None
    """The memory limit, such as 512M or 4GiB."""
    cpus: float | None = None
    """The CPU limit, in cores. It may be a fraction."""
    allow_net: list[Text] | None = None
    """The network rules to use instead of the profile's list."""
    env: dict[str, str] = {}
    """Environment variables to set. The code can read them."""
    secrets: dict[str, InlineSecret] = {}
    """Keys that the code can use but not read, by variable name."""
    lifetime: Text = DEFAULT_LIFETIME
    """When the sandbox ends: `idle` after 10 minutes without use, a time such as 1h even if it is busy, or
    `connection` when its creator disconnects."""
    kernel_id: Text | None = None
    overrides: dict[str, Any] = {}
    """More profile keys, written as in sandbox.toml."""
    program: Program | None = None


class KeepWarm(Request, kw_only=True):
    caller: Caller
    profile: Text
    program: Program | None
    root: HostPath
    """The folder that holds the server's notebooks."""


class AgentGrant(Request, kw_only=True):
    """The rights that the user gave an MCP client when launching it."""

    agent: Text
    profile: Text = "default"
    allow_net: list[Text] = []
    """Network rules to add to the profile's."""
    secrets: dict[str, InlineSecret] = {}
    roots: list[Text] = []
    """The host folders that the MCP client may read and write."""


class ExtendLifetime(Addressed, kw_only=True):
    by: Text
    """The time to add, such as 30m."""


class DestroySandbox(Addressed, kw_only=True):
    wipe: bool = False
    """Empty the workspace too, if it is the sandbox's own."""


class ResetSandbox(DestroySandbox, kw_only=True):
    image: Text | None = None
    """The image to use from now on."""


class ShareSandbox(Addressed, kw_only=True):
    agent: Text = "*"
    """The name that the AI agent was launched with. The default is any of your agents."""


class Reconfigure(Addressed, kw_only=True):
    caller: Caller


class RequiredEnv(Struct):
    names: list[str]
    """The environment variables to send. A trailing * matches any ending."""
    secrets: dict[str, str | list[str]]
    """The secrets that the client must fetch, each with its variable's name or its command."""


class LimitStatus(Struct):
    """One resource limit of a sandbox, and how much of it is used."""

    value: float
    text: str
    enforced: bool
    used: float | None = None


class DestroyResult(Struct):
    notes: list[str]


class Status(Struct, kw_only=True):
    """A sandbox's state and settings."""

    id: str
    name: str
    title: str
    kernel_id: str | None
    agent: str | None
    """The AI agent that created the sandbox, if any."""
    shared_with: list[str]
    parent: str | None = None
    """The name of the sandbox that spawned this one."""
    host: str = ""
    """The host name by which linked sandboxes reach this one."""
    state: Literal["starting", "running", "stopped", "destroyed"]
    created: float
    expires: float | None
    """When the sandbox ends by itself. With an `idle_timeout`, each use moves this later, up to the ceiling."""
    idle: float
    """The seconds since the sandbox was last used."""
    idle_timeout: float | None = None
    """The seconds without use after which the sandbox ends, if it has the default lifetime."""
    cause: Cause | None = None
    """Why the box ended, while the state is `stopped`."""
    message: str | None = None
    """The cause in words, with what was lost and what is kept."""
    # The rest are empty while the sandbox is starting.
    profile: str = ""
    region: str | None = None
    engine: str = ""
    isolation: str = ""
    image: str = ""
    python: str = ""
    workspace: str = ""
    workspace_mode: str = ""
    cwd: str = ""
    mounts: list[MountInfo] = []
    volumes: list[MountInfo] = []
    snapshot: str | None = None
    """The snapshot that the sandbox was created from, or last restored to."""
    checkpoints: list[int | None] = []
    """The numbers of the cells that `undo` can undo."""
    protected: list[str] = []
    """The paths in shared folders that the code can only read."""
    masked: list[str] = []
    """The files that the code sees without their credentials."""
    outputs: str = ""
    allow_net: list[str] = []
    granted: list[str] = []
    """The rules in `allow_net` that come not from the settings, but from `net allow` or the panel."""
    deny_net: list[str] = []
    revoked: list[str] = []
    locked: bool = False
    secrets: list[str] = []
    limits: dict[str, LimitStatus] = {}
    origins: dict[str, str] = {}
    """Where each profile key that differs from its default was set."""
    notes: list[str] = []
    settings_error: str | None = None
    """Why the settings files cannot be used, while the sandbox runs on the last good settings."""
    kept: bool = False
    """True if the packages and the home folder outlast the sandbox."""
    workspace_kept: bool = True
    """True if the files that the code writes in the workspace outlast the sandbox."""
    pending: bool = False
    """True in the reply to a `reset` that waits for the end of the cell that asked for it."""


class Sandboxes(Struct):
    sandboxes: list[Status]


class DoctorCheck(Struct, kw_only=True):
    """The result of one of `doctor`'s checks."""

    name: str
    ok: bool
    message: str
    hint: str = ""
    fix: list[list[str]] = []
    """Commands for root to run that should fix the problem."""


class Bypass(Struct):
    """A way around an administrator's policy."""

    name: str
    message: str
    hint: str
    """How to close the bypass."""
    servers: list[str] = []
    """The base URLs of the servers that leave the bypass open."""


class Diagnose(Request, kw_only=True):
    caller: Caller
    profile: Text = "default"
    """The profile in sandbox.toml to check."""
    bypasses: bool = False
    """List the ways around a policy, even if there is no Hub and no administrator's ceiling."""


class Diagnosis(Struct):
    ok: bool
    """True if a kernel with this profile would start."""
    checks: list[DoctorCheck]
    bypasses: list[Bypass] | None = None
    """The ways around a policy, or None if they were not looked for. They do not affect `ok`."""


PING = Operation("ping", Request, Nothing, "Check that the gateway answers.", agent=True, faces=PRIVATE)

NARROW = Operation("narrow", AgentGrant, Nothing, "Limit this connection to an AI agent's rights.", faces=PRIVATE)

VARIABLES = Operation(
    "variables",
    ListRequiredEnv,
    RequiredEnv,
    "List the environment variables that a profile needs.",
    agent=True,
    faces=PRIVATE,
)

RECONFIGURE = Operation("reconfigure", Reconfigure, Status, "Apply the current settings.", faces=PRIVATE)

WARM = Operation("warm", KeepWarm, Nothing, "Keep warm boxes for kernels until the caller disconnects.", faces=PRIVATE)

STOP = Operation("stop", Request, Nothing, "End the gateway and all its sandboxes.", faces=PRIVATE)


CREATE = Operation("create", CreateSandbox, Status, "Create a sandbox.", agent=True, positional=("name",))

LIST = Operation("list", Request, Sandboxes, "List your sandboxes.", agent=True, reads=True)

STATUS = Operation(
    "status", Addressed, Status, "Show a sandbox's engine, folder, network and limits.", guest=True, reads=True
)

EXTEND = Operation("extend", ExtendLifetime, Status, "Give a sandbox more time.", agent=True, positional=("by",))

RESET = Operation(
    "reset", ResetSandbox, Status, "Stop all processes, and remove the packages and home folder.", guest=True
)

DESTROY = Operation(
    "destroy", DestroySandbox, DestroyResult, "End a sandbox and everything that runs in it.", agent=True
)

SHARE = Operation("share", ShareSandbox, Status, "Let an AI agent use a sandbox.", positional=("agent",))

UNSHARE = Operation("unshare", ShareSandbox, Status, "Stop sharing a sandbox with an AI agent.", positional=("agent",))

DOCTOR = Operation(
    "doctor", Diagnose, Diagnosis, "Start a box on each engine and say what to fix.", faces=OUTSIDE_NOTEBOOKS
)
