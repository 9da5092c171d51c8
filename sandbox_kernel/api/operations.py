"""The table of operations. The larger areas declare theirs beside their messages."""

from typing import Any

from . import commands, exposure, family, files, images, insight, kernels, ports, setup, ssh, state
from . import messages as m
from . import network as n
from .operation import PRIVATE, Operation

_BY_HAND = frozenset({"cli", "rest", "sdk"})

PING = Operation("ping", m.Request, m.Nothing, "Check that the gateway answers.", agent=True, faces=PRIVATE)
NARROW = Operation("narrow", m.Terms, m.Nothing, "Make this connection an agent's, for good.", faces=PRIVATE)
VARIABLES = Operation(
    "variables", m.ListVariables, m.Variables, "Name the variables that a profile needs.", agent=True, faces=PRIVATE
)
RECONFIGURE = Operation("reconfigure", m.Reconfigure, m.Status, "Apply the settings as they now stand.", faces=PRIVATE)
WARM = Operation("warm", m.Warm, m.Nothing, "Keep spare boxes for kernels, until the caller leaves.", faces=PRIVATE)
RUN_KERNEL = Operation("run-kernel", m.RunKernel, m.KernelExit, "Run a kernel until it exits.", faces=PRIVATE)
SIGNAL_KERNEL = Operation("signal-kernel", m.SignalKernel, m.Nothing, "Signal a sandbox's kernel.", faces=PRIVATE)
STOP = Operation("stop", m.Request, m.Nothing, "End the gateway and all its sandboxes.", faces=PRIVATE)

CREATE = Operation("create", m.Create, m.Status, "Create a sandbox.", agent=True, positional=("name",))
LIST = Operation("list", m.Request, m.Sandboxes, "List your sandboxes.", agent=True, reads=True)
STATUS = Operation(
    "status", m.Addressed, m.Status, "Show a sandbox's engine, folder, network and limits.", guest=True, reads=True
)
EXTEND = Operation("extend", m.Extend, m.Status, "Give a sandbox more time.", agent=True, positional=("by",))
RESET = Operation(
    "reset", m.Reset, m.Status, "Stop all that runs, and remove the packages and home folder.", guest=True
)
DESTROY = Operation("destroy", m.Remove, m.Farewell, "End a sandbox, and all that runs in it.", agent=True)
SHARE = Operation("share", m.Share, m.Status, "Let an AI agent use a sandbox.", positional=("agent",))
UNSHARE = Operation("unshare", m.Share, m.Status, "Take a sandbox back from an AI agent.", positional=("agent",))
DOCTOR = Operation("doctor", m.Diagnose, m.Diagnosis, "Start a box on each engine and say what to fix.", faces=_BY_HAND)

DIFF = Operation(
    "diff", m.Pending, m.Diff, "Show the changes that wait for review.", guest=True, reads=True, positional=("paths",)
)
APPLY = Operation("apply", m.Apply, m.Settled, "Write reviewed changes to the real folder.", positional=("paths",))
DISCARD = Operation("discard", m.Discard, m.Settled, "Drop changes that wait for review.", positional=("paths",))
MOUNT = Operation(
    "mount", m.ChangeMounts, m.Mounts, "Share a path with a folder's sandboxes from now on.", positional=("source",)
)

NET_STATUS = Operation(
    "net-status", m.Addressed, n.NetStatus, "Show the network's rules, and the requests.", guest=True, reads=True
)
NET_LOG = Operation("net-log", n.ReadLog, n.Log, "Show each cell's connections.", guest=True, reads=True)
NET_SUGGEST = Operation("net-suggest", m.Lasting, n.Suggestion, "Draft a profile from the log.", reads=True)
NET_REQUEST = Operation(
    "net-request", n.Ask, n.Changed, "Ask the user to allow a host.", guest=True, positional=("rule",), text="reason"
)
NET_GRANT = Operation("net-grant", n.Grant, n.Changed, "Grant a request.", positional=("rule",))
NET_REJECT = Operation("net-reject", n.Reject, n.Changed, "Turn a request down.", positional=("rule",))
NET_GRANTS = Operation(
    "net-grants", n.ChangeGrants, n.Grants, "List or remove a folder's grants.", positional=("folder",)
)
NET_ALLOW = Operation("net-allow", n.Allow, n.Changed, "Allow rules at once.", positional=("rules",))
NET_DENY = Operation(
    "net-deny", n.Rules, n.Changed, "Revoke rules, and forget the folder's grants of them.", positional=("rules",)
)
NET_REVOKE = Operation(
    "net-revoke", n.Rules, n.Changed, "Give up rules, and close their connections.", guest=True, positional=("rules",)
)
NET_LOCK = Operation("net-lock", m.Addressed, n.Changed, "Give up the network for good.", guest=True)
NET_LINK = Operation(
    "net-link", n.MakeLink, n.Changed, "Let a sandbox reach a port of another.", positional=("target", "port")
)
NET_UNLINK = Operation(
    "net-unlink", n.Unlink, n.Changed, "Remove a link, and close its connections.", positional=("target", "port")
)
SECRETS_LIST = Operation(
    "secrets-list", m.Addressed, n.Secrets, "Name the secrets and their hosts.", guest=True, reads=True
)
# Not a magic: a value that is typed in a cell stays in the notebook.
SECRETS_SET = Operation("secrets-set", n.SetSecret, n.Secrets, "Add a secret, or change its value.", faces=_BY_HAND)
SECRETS_UNSET = Operation("secrets-unset", n.NameSecret, n.Secrets, "Remove a secret.", positional=("name",))
SECRETS_BIND = Operation(
    "secrets-bind", n.BindKey, n.Secrets, "Let a key of a .env file go to hosts.", positional=("name", "hosts")
)
SECRETS_REVEAL = Operation(
    "secrets-reveal", n.NameSecret, n.Secrets, "Let the code read a key of a .env file.", positional=("name",)
)
SECRETS_FORGET = Operation(
    "secrets-forget", n.NameSecret, n.Secrets, "Undo the binding or revealing of a key.", positional=("name",)
)

_AREAS = commands, files, setup, insight, state, images, family, ports, exposure, ssh, kernels
OPERATIONS: dict[str, Operation[Any, Any]] = {
    value.name: value
    for names in (globals(), *map(vars, _AREAS))
    for value in list(names.values())
    if isinstance(value, Operation)
}


def offered(face: str) -> list[Operation[Any, Any]]:
    return [op for op in OPERATIONS.values() if face in op.faces and (face != "mcp" or op.agent or op.guest)]


def outlasts_its_sandbox(operation: str, request: object) -> bool:
    """Whether it may be about one that has ended."""
    return isinstance(request, m.Lasting) or (operation == DESTROY.name and getattr(request, "wipe", False))
