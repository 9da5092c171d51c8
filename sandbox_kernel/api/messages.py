"""The requests and replies of the gateway's operations."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z")]
HostPath = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z", extra={"host_path": True})]
"""On the gateway's machine. A client makes it absolute. For an agent or REST it must lie within their roots."""
Timeout = Annotated[float, Meta(gt=0)] | Text | None
Port = Annotated[int, Meta(ge=1, le=65535)]
Cause = Literal["exit", "signal", "crash", "memory", "timeout", "lifetime", "requested", "destroyed", "stopped"]
"""Why something ended. `stopped` is by the gateway or the engine, as for a quota or a full disk."""

PRIVATE_FIELDS = frozenset({"caller", "front", "kernel_id", "overrides", "program", "stream", "live_input", "dump"})
"""A face fills these in, and offers them to nobody. `stream` sends output as events, and leaves it out of the reply."""

NOT_FOR_AGENTS = ("region", "image", "allow_net", "secrets", "profile", "volumes")
"""The fields of `Create` that the user chooses when launching an agent."""

DEFAULT_LIFETIME = "idle"
"""The sandbox ends once it has been unused for ten minutes, or at the ceiling."""
UNTIL_DISCONNECT = "connection"
"""As a lifetime: the sandbox ends when the connection that created it closes."""


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Addressed(Request, kw_only=True):
    sandbox: Text | None = None
    """A name, an id or a kernel's id. A guest leaves it out."""


class Caller(Request, kw_only=True):
    """All that the gateway knows of a client's surroundings. It inherits nothing from its own starter."""

    python: str
    home: str
    umask: int
    settings: list[str]
    """Where sandbox.toml may be, weakest first."""
    required_settings: str | None
    """The one of those that the user named, and which must therefore exist."""
    jupyter_runtime: str
    jupyter_folders: list[str]
    """Jupyter's data and configuration folders."""
    variables: dict[str, str]
    secrets: dict[str, str] = {}
    """The values of those that come from its variables or from a command, by the secret's name."""


class Program(Request, kw_only=True):
    """A kernel other than the built-in one, from its kernelspec."""

    argv: Annotated[list[str], Meta(min_length=1)]
    env: dict[str, str] = {}
    resource_dir: str | None = None
    activate: bool = False
    """Whether its conda environment's activation includes what the user added, besides what its packages did."""


class ListVariables(Request, kw_only=True):
    caller: Caller
    profile: Text
    overrides: dict[str, Any] = {}


class GivenSecret(Request, kw_only=True):
    value: str
    hosts: list[Text]
    headers: list[Text] = []
    methods: list[Text] = []
    paths: list[Text] = []
    query: bool = False
    body: bool = False


class Create(Request, kw_only=True):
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
    secrets: dict[str, GivenSecret] = {}
    """Keys that it cannot, by their variables."""
    lifetime: Text = DEFAULT_LIFETIME
    """When it ends: `idle` after 10 minutes unused, a time such as 1h whatever is running, or `connection` when its
    creator goes."""
    kernel_id: Text | None = None
    overrides: dict[str, Any] = {}
    """More profile keys, spelled as in sandbox.toml."""
    program: Program | None = None


class Warm(Request, kw_only=True):
    caller: Caller
    profile: Text
    program: Program | None
    root: HostPath
    """Where the notebooks are."""


class Terms(Request, kw_only=True):
    """What the user gave an agent when launching it."""

    agent: Text
    profile: Text = "default"
    allow_net: list[Text] = []
    """Besides the profile's."""
    secrets: dict[str, GivenSecret] = {}
    roots: list[Text] = []
    """The host's folders that it may read and write."""


class Extend(Addressed, kw_only=True):
    by: Text
    """A time such as 30m."""


class Remove(Addressed, kw_only=True):
    wipe: bool = False
    """Empty its workspace too, if that is the sandbox's own."""


class Reset(Remove, kw_only=True):
    image: Text | None = None
    """Go on with this image."""


class Share(Addressed, kw_only=True):
    agent: Text = "*"
    """The name that it was launched with. Any of yours by default."""


class Reconfigure(Addressed, kw_only=True):
    caller: Caller


class Lasting(Addressed, kw_only=True):
    """About something that outlasts a sandbox, which may therefore be one that has ended."""

    folder: HostPath | None = None
    """Instead of a sandbox."""


class Pending(Lasting, kw_only=True):
    """Changes in review. A `folder` below the top of the workspace stands for `paths`, if there are none."""

    paths: Annotated[list[Text], Meta(max_length=5000)] = []
    """Files or folders, from the top of the workspace. None means all."""


class Apply(Pending, kw_only=True):
    force: bool = False
    """Overwrite files that have changed in the real folder too."""
    as_shown: Text | None = None
    """The `token` of a diff of the same paths. Nothing is applied if they have changed since."""


class Discard(Pending, kw_only=True):
    as_shown: Text | None = None
    """The `token` of a diff of the same paths. Nothing is discarded if they have changed since."""


class ChangeMounts(Request, kw_only=True):
    caller: Caller
    folder: HostPath = "."
    source: HostPath | None = None
    """With none, the folder's mounts are only listed."""
    target: Text | None = None
    mode: Literal["ro", "rw"] = "ro"
    remove: bool = False


class Sockets(Struct, kw_only=True):
    """Where and how Jupyter connects. These are the keys of a connection file."""

    ip: str
    shell_port: Port
    iopub_port: Port
    stdin_port: Port
    control_port: Port
    hb_port: Port
    transport: Literal["tcp", "ipc"] = "tcp"
    key: str = ""
    signature_scheme: str = "hmac-sha256"
    curve_publickey: str | None = None
    curve_secretkey: str | None = None


class RunKernel(Addressed, kw_only=True):
    sockets: Sockets
    arguments: list[str] = []
    session_name: str | None = None
    notices: list[Text] = []


class SignalKernel(Addressed, kw_only=True):
    signal: Annotated[int, Meta(ge=1, le=64)]


class Nothing(Struct):
    pass


class Variables(Struct):
    names: list[str]
    secrets: dict[str, str | list[str]]
    """For each that the client is to fetch, a variable's name or a command."""


class Limit(Struct):
    value: float
    text: str
    enforced: bool
    used: float | None = None


class Mounted(Struct):
    source: str
    target: str
    mode: str


class Mounts(Struct):
    folder: str
    mounts: list[Mounted]


class Change(Struct):
    path: str
    kind: Literal["added", "modified", "deleted"]
    conflict: bool
    """The real file has changed too."""
    held: str | None
    """Why it cannot be applied, or was not."""


class Diff(Struct):
    folder: str
    changes: list[Change]
    patch: str
    token: str
    paths: list[str]
    """What it was narrowed to."""


class Settled(Struct):
    folder: str
    done: list[Change]
    left: list[Change]
    saved: str | None
    """Where the files that were overwritten or deleted are kept."""


class Farewell(Struct):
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
    mounts: list[Mounted] = []
    volumes: list[Mounted] = []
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
    limits: dict[str, Limit] = {}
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


class KernelExit(Struct):
    exit_code: int


class Check(Struct, kw_only=True):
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
    checks: list[Check]
    bypasses: list[Bypass] | None = None
    """None if they were not looked for. They have no bearing on `ok`."""


class Event(Struct, omit_defaults=True):
    """One line of a reply that is still under way."""

    progress: str | None = None
    stdout: bytes | None = None
    stderr: bytes | None = None
    ready: bool = False
    """The kernel answers, or input may be sent."""
    done: int | None = None
    total: int | None = None
    """Bytes, for a progress bar."""
    item: Any = None
    """One of a series that has no end, such as events."""
