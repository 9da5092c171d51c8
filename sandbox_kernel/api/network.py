"""The requests and replies of the operations on the network and on secrets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, HostPath, Lasting, Port, Request, Text

Texts = Annotated[list[Text], Meta(max_length=100)]
Decision = Literal["allowed", "blocked", "failed", "withheld"]

MAX_LOG_ENTRIES = 200_000


class Rules(Addressed, kw_only=True):
    rules: Annotated[list[Text], Meta(min_length=1, max_length=1000)]


class Allow(Rules, kw_only=True):
    scope: Literal["sandbox", "folder"] = "sandbox"


class Ask(Addressed, kw_only=True):
    rule: Text
    reason: Annotated[str, Meta(max_length=200)] = ""


class Reject(Addressed, kw_only=True):
    rule: Text
    """A request goes by its rule, so that what the user answers is what they read."""


class Grant(Reject, kw_only=True):
    scope: Literal["once", "sandbox", "folder"] = "sandbox"


class MakeLink(Addressed, kw_only=True):
    target: Text
    """The sandbox that it is to reach."""
    port: Port
    """One that a server there listens on."""


class Unlink(Addressed, kw_only=True):
    target: Text
    """The sandbox that it reaches."""
    port: Port | None = None
    """All by default."""


class ChangeGrants(Request, kw_only=True):
    folder: HostPath = "."
    remove: Texts = []


class ReadLog(Lasting, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_LOG_ENTRIES)] = 1000
    """The latest entries are the ones kept."""


class NameSecret(Addressed, kw_only=True):
    name: Text


class SetSecret(NameSecret, kw_only=True):
    value: str
    hosts: Texts = []
    """With none, only the value of an existing secret changes."""
    headers: Texts = []
    methods: Texts = []
    paths: Texts = []
    query: bool = False
    body: bool = False


class BindKey(NameSecret, kw_only=True):
    hosts: Annotated[list[Text], Meta(min_length=1, max_length=100)]
    """Where its value may go. They are allowed too."""
    headers: Texts = []
    """Where it may be, besides the usual credential headers."""
    query: bool = False
    """In the query too."""
    body: bool = False
    """In the body too."""


class Waiting(Struct, kw_only=True):
    rule: str
    reason: str
    """The guest's own words."""
    expires: float
    held: int
    """How many connections wait for the answer."""


class Open(Struct):
    host: str
    connections: int


class Linked(Struct, kw_only=True):
    source: str | None
    """The sandbox that may connect. None if the caller may not know it."""
    target: str
    host: str
    port: int
    by: Literal["user", "family"]
    blocked: bool
    """By a lock at either end, or by a deny rule."""


class NetStatus(Struct, kw_only=True):
    sandbox: str
    locked: bool
    on_deny: str
    allowed: list[str]
    """By the settings."""
    presets: dict[str, list[str]]
    granted_for_folder: list[str]
    granted: list[str]
    granted_once: list[str]
    for_secrets: list[str]
    denied: list[str]
    revoked: list[str]
    ceilings: list[list[str]]
    proxy: str | None
    open: list[Open]
    requests: list[Waiting]
    parent: str | None = None
    """The sandbox whose network bounds this one's."""
    links: list[Linked] = []
    """From it, and to it."""
    blocked: list[str] = []
    """For the latest 50 hosts that were blocked only for want of a rule, that rule. Oldest first."""
    download_only: list[str] = []
    """Those of `blocked` and `requests` whose host a preset allows already. Allowing one adds uploads and logins."""


class Changed(Struct):
    status: NetStatus
    closed: int
    """How many connections the change ended."""
    notes: list[str]


class Granted(Struct):
    profile: str
    rule: str


class Grants(Struct):
    folder: str
    grants: list[Granted]


class LogEntry(Struct, kw_only=True):
    """All that came to one decision for one host and port in one cell. It is stored as it stands."""

    sandbox: str
    cell: int | None
    """The number that the kernel gave it. None is between cells."""
    cell_id: str | None
    host: str
    port: int | None
    """None for a name that was only looked up."""
    decision: Decision
    reason: str
    """The rule that allowed it, or why it did not go through."""
    count: int = 0
    sent: int = 0
    received: int = 0
    secrets: list[str] = []
    first: float
    last: float


class Log(Struct):
    entries: list[LogEntry]


class Suggestion(Struct):
    allowed: list[str]
    blocked: list[str]
    toml: str


class SecretStatus(Struct, kw_only=True):
    name: str
    source: str
    hosts: list[str]
    headers: list[str]
    methods: list[str]
    paths: list[str]
    query: bool
    body: bool


class KeyStatus(Struct, kw_only=True):
    """One variable of a .env file whose value looks like a key."""

    name: str
    file: str
    """From the top of the workspace, or a full path."""
    state: Literal["known", "bound", "revealed", "masked"]
    """`known` is a well-known key, which goes to its own service. A `masked` one goes nowhere."""
    hosts: list[str]
    blocked: list[str]
    """Those of the hosts that the sandbox may not reach now."""
    can_bind: bool
    """False for a value that no request can carry, such as one of several lines."""


class Secrets(Struct):
    secrets: list[SecretStatus]
    keys: list[KeyStatus] = []
    hidden: list[str] = []
    """The other files whose credentials are hidden."""
    notes: list[str] = []
