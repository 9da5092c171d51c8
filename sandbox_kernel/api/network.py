"""The requests and replies of the operations on the network and on secrets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, HistoricalRequest, HostPath, Port, Request, Text
from .operation import OUTSIDE_NOTEBOOKS, Operation

Texts = Annotated[list[Text], Meta(max_length=100)]
Decision = Literal["allowed", "blocked", "failed", "withheld"]

MAX_LOG_ENTRIES = 200_000


class ChangeRules(Addressed, kw_only=True):
    rules: Annotated[list[Text], Meta(min_length=1, max_length=1000)]


class AllowRules(ChangeRules, kw_only=True):
    scope: Literal["sandbox", "folder"] = "sandbox"


class RequestAccess(Addressed, kw_only=True):
    rule: Text
    reason: Annotated[str, Meta(max_length=200)] = ""


class RejectAccess(Addressed, kw_only=True):
    rule: Text
    """A request goes by its rule, so that what the user answers is what they read."""


class GrantAccess(RejectAccess, kw_only=True):
    scope: Literal["once", "sandbox", "folder"] = "sandbox"


class CreatePeerLink(Addressed, kw_only=True):
    target: Text
    """The sandbox that it is to reach."""
    port: Port
    """One that a server there listens on."""


class RemovePeerLink(Addressed, kw_only=True):
    target: Text
    """The sandbox that it reaches."""
    port: Port | None = None
    """All by default."""


class ChangeGrants(Request, kw_only=True):
    folder: HostPath = "."
    remove: Texts = []


class ReadLog(HistoricalRequest, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_LOG_ENTRIES)] = 1000
    """The latest entries are the ones kept."""


class SecretRequest(Addressed, kw_only=True):
    name: Text


class SetSecret(SecretRequest, kw_only=True):
    value: str
    hosts: Texts = []
    """With none, only the value of an existing secret changes."""
    headers: Texts = []
    methods: Texts = []
    paths: Texts = []
    query: bool = False
    body: bool = False


class BindKey(SecretRequest, kw_only=True):
    hosts: Annotated[list[Text], Meta(min_length=1, max_length=100)]
    """Where its value may go. They are allowed too."""
    headers: Texts = []
    """Where it may be, besides the usual credential headers."""
    query: bool = False
    """In the query too."""
    body: bool = False
    """In the body too."""


class PendingRequest(Struct, kw_only=True):
    rule: str
    reason: str
    """The guest's own words."""
    expires: float
    held: int
    """How many connections wait for the answer."""


class OpenConnections(Struct):
    host: str
    connections: int


class PeerLinkInfo(Struct, kw_only=True):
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
    open: list[OpenConnections]
    requests: list[PendingRequest]
    parent: str | None = None
    """The sandbox whose network bounds this one's."""
    links: list[PeerLinkInfo] = []
    """From it, and to it."""
    blocked: list[str] = []
    """For the latest 50 hosts that were blocked only for want of a rule, that rule. Oldest first."""
    download_only: list[str] = []
    """Those of `blocked` and `requests` whose host a preset allows already. Allowing one adds uploads and logins."""


class NetChange(Struct):
    status: NetStatus
    closed: int
    """How many connections the change ended."""
    notes: list[str]


class FolderGrant(Struct):
    profile: str
    rule: str


class Grants(Struct):
    folder: str
    grants: list[FolderGrant]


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


class NetLog(Struct):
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


NET_STATUS = Operation(
    "net-status", Addressed, NetStatus, "Show the network's rules, and the requests.", guest=True, reads=True
)

NET_LOG = Operation("net-log", ReadLog, NetLog, "Show each cell's connections.", guest=True, reads=True)

NET_SUGGEST = Operation("net-suggest", HistoricalRequest, Suggestion, "Draft a profile from the log.", reads=True)

NET_REQUEST = Operation(
    "net-request",
    RequestAccess,
    NetChange,
    "Ask the user to allow a host.",
    guest=True,
    positional=("rule",),
    text="reason",
)

NET_GRANT = Operation("net-grant", GrantAccess, NetChange, "Grant a request.", positional=("rule",))

NET_REJECT = Operation("net-reject", RejectAccess, NetChange, "Turn a request down.", positional=("rule",))

NET_GRANTS = Operation("net-grants", ChangeGrants, Grants, "List or remove a folder's grants.", positional=("folder",))

NET_ALLOW = Operation("net-allow", AllowRules, NetChange, "Allow rules at once.", positional=("rules",))

NET_DENY = Operation(
    "net-deny", ChangeRules, NetChange, "Revoke rules, and forget the folder's grants of them.", positional=("rules",)
)

NET_REVOKE = Operation(
    "net-revoke",
    ChangeRules,
    NetChange,
    "Give up rules, and close their connections.",
    guest=True,
    positional=("rules",),
)

NET_LOCK = Operation("net-lock", Addressed, NetChange, "Give up the network for good.", guest=True)

NET_LINK = Operation(
    "net-link", CreatePeerLink, NetChange, "Let a sandbox reach a port of another.", positional=("target", "port")
)

NET_UNLINK = Operation(
    "net-unlink", RemovePeerLink, NetChange, "Remove a link, and close its connections.", positional=("target", "port")
)

SECRETS_LIST = Operation(
    "secrets-list", Addressed, Secrets, "Name the secrets and their hosts.", guest=True, reads=True
)

# Not a magic: a value that is typed in a cell stays in the notebook.
SECRETS_SET = Operation(
    "secrets-set", SetSecret, Secrets, "Add a secret, or change its value.", faces=OUTSIDE_NOTEBOOKS
)

SECRETS_UNSET = Operation("secrets-unset", SecretRequest, Secrets, "Remove a secret.", positional=("name",))

SECRETS_BIND = Operation(
    "secrets-bind", BindKey, Secrets, "Let a key of a .env file go to hosts.", positional=("name", "hosts")
)

SECRETS_REVEAL = Operation(
    "secrets-reveal", SecretRequest, Secrets, "Let the code read a key of a .env file.", positional=("name",)
)

SECRETS_FORGET = Operation(
    "secrets-forget", SecretRequest, Secrets, "Undo the binding or revealing of a key.", positional=("name",)
)
