"""The operations on a sandbox's network rules, access requests, peer links, connection log and secrets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, HistoricalRequest, HostPath, Port, Request, Text
from .operation import OUTSIDE_NOTEBOOKS, Operation

Texts = Annotated[list[Text], Meta(max_length=100)]
Decision = Literal["allowed", "blocked", "failed", "withheld"]

MAX_LOG_ENTRIES = 200_000


class ChangeRules(Addressed, kw_only=True):
    rules: Annotated[list[Text], Meta(min_length=1, max_length=1000)]
    """The rules, such as example.org, *.example.org:8443 or @npm."""


class AllowRules(ChangeRules, kw_only=True):
    scope: Literal["sandbox", "folder"] = "sandbox"
    """Whether the rules are for this sandbox only, or are remembered for its folder."""


class RequestAccess(Addressed, kw_only=True):
    rule: Text
    """The rule to ask for, such as example.org."""
    reason: Annotated[str, Meta(max_length=200)] = ""
    """Why the code needs the host. The user sees this text."""


class RejectAccess(Addressed, kw_only=True):
    rule: Text
    """The rule that was requested. A request is named by its rule, so you answer exactly what you read."""


class GrantAccess(RejectAccess, kw_only=True):
    scope: Literal["once", "sandbox", "folder"] = "sandbox"
    """Whether the grant is for one use, for this sandbox, or is remembered for its folder."""


class CreatePeerLink(Addressed, kw_only=True):
    target: Text
    """The sandbox to reach."""
    port: Port
    """The port that a server in the target listens on."""


class RemovePeerLink(Addressed, kw_only=True):
    target: Text
    """The sandbox that the link reaches."""
    port: Port | None = None
    """The linked port. The default is all ports."""


class ChangeGrants(Request, kw_only=True):
    folder: HostPath = "."
    """The folder whose grants to list or change."""
    remove: Texts = []
    """The rules to take away from the folder."""


class ReadLog(HistoricalRequest, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_LOG_ENTRIES)] = 1000
    """Show only this many of the latest entries."""


class SecretRequest(Addressed, kw_only=True):
    name: Text
    """The name of the secret's or key's environment variable."""


class SetSecret(SecretRequest, kw_only=True):
    value: str
    """The real value, which the sandbox never sees."""
    hosts: Texts = []
    """The hosts that may receive the value. Without any, only the value of an existing secret changes."""
    headers: Texts = []
    """The headers that may carry the value, besides the usual credential headers."""
    methods: Texts = []
    """The HTTP methods that may carry the value. The default is all of them."""
    paths: Texts = []
    """The path prefixes that may receive the value. The default is all paths."""
    query: bool = False
    """Allow the value in a URL's query too."""
    body: bool = False
    """Allow the value in a request's body too."""


class BindKey(SecretRequest, kw_only=True):
    hosts: Annotated[list[Text], Meta(min_length=1, max_length=100)]
    """The hosts that may receive the key. The sandbox is also allowed to reach them."""
    headers: Texts = []
    """The headers that may carry the key, besides the usual credential headers."""
    query: bool = False
    """Allow the key in a URL's query too."""
    body: bool = False
    """Allow the key in a request's body too."""


class PendingRequest(Struct, kw_only=True):
    """A request for network access that the user has not answered yet."""

    rule: str
    reason: str
    """The reason that the sandboxed code gave. Nothing checks it."""
    expires: float
    held: int
    """How many connections wait for the answer."""


class OpenConnections(Struct):
    """The number of open connections to one host."""

    host: str
    connections: int


class PeerLinkInfo(Struct, kw_only=True):
    """A link that lets one sandbox reach a port of another."""

    source: str | None
    """The sandbox that may connect, or None if the caller may not know it."""
    target: str
    host: str
    port: int
    by: Literal["user", "family"]
    blocked: bool
    """True if a lock at either end, or a deny rule, blocks the link."""


class NetStatus(Struct, kw_only=True):
    """A sandbox's network rules, open connections and pending requests."""

    sandbox: str
    locked: bool
    on_deny: str
    allowed: list[str]
    """The rules that the settings allow."""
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
    """The parent sandbox, whose rules also limit this one."""
    links: list[PeerLinkInfo] = []
    """The peer links from and to this sandbox."""
    blocked: list[str] = []
    """The rules that would allow the latest 50 hosts that were blocked only because no rule allows them, oldest
    first."""
    download_only: list[str] = []
    """The rules in `blocked` and `requests` whose host a preset already allows. Allowing one adds uploads and
    logins."""


class NetChange(Struct):
    """The result of changing a sandbox's network rules."""

    status: NetStatus
    closed: int
    """How many connections the change closed."""
    notes: list[str]


class FolderGrant(Struct):
    """A rule that is remembered for a folder's sandboxes of one profile."""

    profile: str
    rule: str


class Grants(Struct):
    folder: str
    grants: list[FolderGrant]


# These are stored as JSON, so renaming a field changes a stored format.
class LogEntry(Struct, kw_only=True):
    """The connections of one cell to one host and port that got the same decision."""

    sandbox: str
    cell: int | None
    """The cell's execution count, or None between cells."""
    cell_id: str | None
    host: str
    port: int | None
    """The port, or None for a name that was only looked up."""
    decision: Decision
    reason: str
    """The rule that allowed the connections, or why they did not go through."""
    count: int = 0
    sent: int = 0
    received: int = 0
    secrets: list[str] = []
    first: float
    last: float


class NetLog(Struct):
    entries: list[LogEntry]


class Suggestion(Struct):
    """A profile drafted from the connection log."""

    allowed: list[str]
    blocked: list[str]
    toml: str


class SecretStatus(Struct, kw_only=True):
    """A secret's source and where it may go, without its value."""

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
    """The file's path relative to the top of the workspace, or its full path."""
    state: Literal["known", "bound", "revealed", "masked"]
    """What happens to the key. A `known` key goes to its own well-known service, and a `masked` key goes nowhere."""
    hosts: list[str]
    blocked: list[str]
    """The key's hosts that the sandbox may not reach at present."""
    can_bind: bool
    """False for a value that no request can carry, such as one with several lines."""


class Secrets(Struct):
    secrets: list[SecretStatus]
    keys: list[KeyStatus] = []
    hidden: list[str] = []
    """The other files whose credentials are hidden."""
    notes: list[str] = []


NET_STATUS = Operation(
    "net-status", Addressed, NetStatus, "Show the network rules and the pending requests.", guest=True, reads=True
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

NET_GRANT = Operation(
    "net-grant", GrantAccess, NetChange, "Grant a sandbox's request for a host.", positional=("rule",)
)

NET_REJECT = Operation(
    "net-reject", RejectAccess, NetChange, "Reject a sandbox's request for a host.", positional=("rule",)
)

NET_GRANTS = Operation(
    "net-grants",
    ChangeGrants,
    Grants,
    "List or remove the rules that were granted to a whole folder.",
    positional=("folder",),
)

NET_ALLOW = Operation("net-allow", AllowRules, NetChange, "Allow hosts, with immediate effect.", positional=("rules",))

NET_DENY = Operation(
    "net-deny", ChangeRules, NetChange, "Revoke rules, and forget the folder's grants of them.", positional=("rules",)
)

NET_REVOKE = Operation(
    "net-revoke",
    ChangeRules,
    NetChange,
    "Take allow rules away, and close their connections.",
    guest=True,
    positional=("rules",),
)

NET_LOCK = Operation("net-lock", Addressed, NetChange, "Turn off the sandbox's network permanently.", guest=True)

NET_LINK = Operation(
    "net-link", CreatePeerLink, NetChange, "Let a sandbox reach a port of another.", positional=("target", "port")
)

NET_UNLINK = Operation(
    "net-unlink",
    RemovePeerLink,
    NetChange,
    "Remove a link to another sandbox, and close its connections.",
    positional=("target", "port"),
)

SECRETS_LIST = Operation(
    "secrets-list", Addressed, Secrets, "List the secrets and their hosts.", guest=True, reads=True
)

# Not a magic: a value that is typed in a cell stays in the notebook.
SECRETS_SET = Operation(
    "secrets-set", SetSecret, Secrets, "Add a secret, or change its value.", faces=OUTSIDE_NOTEBOOKS
)

SECRETS_UNSET = Operation("secrets-unset", SecretRequest, Secrets, "Remove a secret.", positional=("name",))

SECRETS_BIND = Operation(
    "secrets-bind", BindKey, Secrets, "Let a key in a .env file be sent to given hosts.", positional=("name", "hosts")
)

SECRETS_REVEAL = Operation(
    "secrets-reveal", SecretRequest, Secrets, "Let the code read a key in a .env file.", positional=("name",)
)

SECRETS_FORGET = Operation(
    "secrets-forget", SecretRequest, Secrets, "Undo the binding or revealing of a key.", positional=("name",)
)
