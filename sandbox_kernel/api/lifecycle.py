from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Caller, Cause, HostPath, MountInfo, Nothing, Program, Request, Text
from .operation import OUTSIDE_NOTEBOOKS, PRIVATE, Operation

NOT_FOR_AGENTS = ("region", "image", "allow_net", "secrets", "profile", "volumes")
"""The fields of `CreateSandbox` that the user chooses when launching an agent."""


DEFAULT_LIFETIME = "idle"
"""The sandbox ends once it has been unused for ten minutes, or at the ceiling."""

UNTIL_DISCONNECT = "connection"
"""As a lifetime: the sandbox ends when the connection that created it closes."""


class ListRequiredEnv(Request, kw_only=True):
    caller: Caller
    profile: Text
    overrides: dict[str, Any] = {}


class InlineSecret(Request, kw_only=True):
    value: str
    hosts: list[Text]
    headers: list[Text] = []
    methods: list[Text] = []
    paths: list[Text] = []
    query: bool = False
    body: bool = False


class CreateSandbox(Request, kw_only=True):
    caller: Caller
    name: Text | None = None
    """Letters, digits, dots, hyphens and underscores. It gets one by default."""
    title: Annotated[str, Meta(max_length=200)] = ""
    """What it is for."""
    profile: Text = "default"
    """A profile in sandbox.toml."""
    region: Text | None = None
    """A place to run that sandbox.toml names."""
    image: Text | None = None
    """host, or the name of an image."""
    workspace: HostPath | None = None
    """The folder to share, created if missing. Without it, the sandbox has its own, which is kept if it has a name."""
    snapshot: Text | None = None
    """Begin with the packages and files of this one."""
    volumes: dict[str, str] = {}
    """By their paths in the sandbox, as in /models=models, or /models=models:ro to only read it."""
    memory: Text | None = None
    """Such as 512M or 4GiB."""
    cpus: float | None = None
    allow_net: list[Text] | None = None
    """Takes the place of the profile's list."""
    env: dict[str, str] = {}
    """Variables, which the code can read."""
    secrets: dict[str, InlineSecret] = {}
    """Keys that it cannot, by their variables."""
    lifetime: Text = DEFAULT_LIFETIME
    """When it ends: `idle` after 10 minutes unused, a time such as 1h whatever is running, or `connection` when its
    creator goes."""
    kernel_id: Text | None = None
    overrides: dict[str, Any] = {}
    """More profile keys, spelled as in sandbox.toml."""
    program: Program | None = None


class KeepWarm(Request, kw_only=True):
    caller: Caller
    profile: Text
    program: Program | None
    root: HostPath
    """Where the notebooks are."""


class AgentGrant(Request, kw_only=True):
    """What the user gave an agent when launching it."""

    agent: Text
    profile: Text = "default"
    allow_net: list[Text] = []
    """Besides the profile's."""
    secrets: dict[str, InlineSecret] = {}
    roots: list[Text] = []
    """The host's folders that it may read and write."""


class ExtendLifetime(Addressed, kw_only=True):
    by: Text
    """A time such as 30m."""


class DestroySandbox(Addressed, kw_only=True):
    wipe: bool = False
    """Empty its workspace too, if that is the sandbox's own."""


class ResetSandbox(DestroySandbox, kw_only=True):
    image: Text | None = None
    """Go on with this image."""


class ShareSandbox(Addressed, kw_only=True):
    agent: Text = "*"
    """The name that it was launched with. Any of yours by default."""


class Reconfigure(Addressed, kw_only=True):
    caller: Caller


class RequiredEnv(Struct):
    names: list[str]
    secrets: dict[str, str | list[str]]
    """For each that the client is to fetch, a variable's name or a command."""


class LimitStatus(Struct):
    value: float
    text: str
    enforced: bool
    used: float | None = None


class DestroyResult(Struct):
    notes: list[str]


class Status(Struct, kw_only=True):
    id: str
    name: str
    title: str
    kernel_id: str | None
    agent: str | None
    """The one that created it."""
    shared_with: list[str]
    parent: str | None = None
    """The name of the sandbox that spawned it."""
    host: str = ""
    """Its name for the sandboxes that are linked to it."""
    state: Literal["starting", "running", "stopped", "destroyed"]
    created: float
    expires: float | None
    """When it ends by itself. With an `idle_timeout`, each use puts that off, up to the ceiling."""
    idle: float
    idle_timeout: float | None = None
    """With the default lifetime, the seconds without use after which it ends."""
    cause: Cause | None = None
    """Why its box ended, while its state is `stopped`."""
    message: str | None = None
    """The same in words, with what was lost and what is kept."""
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
    """The one that it was created from, or last restored to."""
    checkpoints: list[int | None] = []
    """The cells that `undo` can go back before."""
    protected: list[str] = []
    masked: list[str] = []
    """The files that the code sees without their credentials."""
    outputs: str = ""
    allow_net: list[str] = []
    deny_net: list[str] = []
    revoked: list[str] = []
    locked: bool = False
    secrets: list[str] = []
    limits: dict[str, LimitStatus] = {}
    origins: dict[str, str] = {}
    notes: list[str] = []
    settings_error: str | None = None
    """Why the settings files cannot be used, while the sandbox runs on the last good ones."""
    kept: bool = False
    """Whether its packages and home folder outlast it."""
    workspace_kept: bool = True
    """Whether the files that its code writes in the workspace outlast it."""


class Sandboxes(Struct):
    sandboxes: list[Status]


class DoctorCheck(Struct, kw_only=True):
    name: str
    ok: bool
    message: str
    hint: str = ""
    fix: list[list[str]] = []
    """Commands that should put it right, for root to run."""


class Bypass(Struct):
    """A way around an administrator's policy."""

    name: str
    message: str
    hint: str
    """How to close it."""
    servers: list[str] = []
    """The base URLs of those that leave it open."""


class Diagnose(Request, kw_only=True):
    caller: Caller
    profile: Text = "default"
    bypasses: bool = False
    """List the ways around a policy even where there is neither a Hub nor an administrator's ceiling."""


class Diagnosis(Struct):
    ok: bool
    """Whether a kernel with this profile would start."""
    checks: list[DoctorCheck]
    bypasses: list[Bypass] | None = None
    """None if they were not looked for. They have no bearing on `ok`."""


PING = Operation("ping", Request, Nothing, "Check that the gateway answers.", agent=True, faces=PRIVATE)

NARROW = Operation("narrow", AgentGrant, Nothing, "Make this connection an agent's, for good.", faces=PRIVATE)

VARIABLES = Operation(
    "variables", ListRequiredEnv, RequiredEnv, "Name the variables that a profile needs.", agent=True, faces=PRIVATE
)

RECONFIGURE = Operation("reconfigure", Reconfigure, Status, "Apply the settings as they now stand.", faces=PRIVATE)

WARM = Operation("warm", KeepWarm, Nothing, "Keep spare boxes for kernels, until the caller leaves.", faces=PRIVATE)

STOP = Operation("stop", Request, Nothing, "End the gateway and all its sandboxes.", faces=PRIVATE)


CREATE = Operation("create", CreateSandbox, Status, "Create a sandbox.", agent=True, positional=("name",))

LIST = Operation("list", Request, Sandboxes, "List your sandboxes.", agent=True, reads=True)

STATUS = Operation(
    "status", Addressed, Status, "Show a sandbox's engine, folder, network and limits.", guest=True, reads=True
)

EXTEND = Operation("extend", ExtendLifetime, Status, "Give a sandbox more time.", agent=True, positional=("by",))

RESET = Operation(
    "reset", ResetSandbox, Status, "Stop all that runs, and remove the packages and home folder.", guest=True
)

DESTROY = Operation("destroy", DestroySandbox, DestroyResult, "End a sandbox, and all that runs in it.", agent=True)

SHARE = Operation("share", ShareSandbox, Status, "Let an AI agent use a sandbox.", positional=("agent",))

UNSHARE = Operation("unshare", ShareSandbox, Status, "Take a sandbox back from an AI agent.", positional=("agent",))

DOCTOR = Operation(
    "doctor", Diagnose, Diagnosis, "Start a box on each engine and say what to fix.", faces=OUTSIDE_NOTEBOOKS
)
