"""Every operation of the gateway, declared once.

A call is `POST /operations/NAME` with the request as JSON. The reply is JSON Lines: any number of
events, then `{"result": …}` or `{"error": {"reason", "message", "hint"}}`. Hanging up cancels the call.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from ..errors import SandboxError
from ..text import printable
from . import messages as m
from . import network as n

RequestT = TypeVar("RequestT", bound=m.Request)
ReplyT = TypeVar("ReplyT", bound=msgspec.Struct)

MAX_REQUEST_BYTES = 8 << 20


@dataclass(frozen=True)
class Operation(Generic[RequestT, ReplyT]):
    name: str
    request: type[RequestT]
    reply: type[ReplyT]
    summary: str
    guest: bool = False
    """Whether code in a sandbox may call it, on that sandbox."""

    def decode(self, body: bytes) -> RequestT:
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large()
        try:
            return msgspec.json.decode(body or b"{}", type=self.request)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise self.refusal(error) from None

    def refusal(self, error: Exception) -> SandboxError:
        return SandboxError(
            "bad_request",
            f"The request for '{self.name}' is wrong: {printable(str(error), 300)}.",
            f"Send a JSON object. Its keys are: {', '.join(self.request.__struct_fields__) or 'none'}.",
        )


def too_large() -> SandboxError:
    return SandboxError("too_large", "The request is larger than 8 MiB.", "Put large input in a workspace file.")


PING = Operation("ping", m.Request, m.Nothing, "Check that the gateway answers.")
VARIABLES = Operation("variables", m.ListVariables, m.Variables, "Name the variables that a profile needs.")
CREATE = Operation("create", m.Create, m.Status, "Create a sandbox.")
RECONFIGURE = Operation("reconfigure", m.Reconfigure, m.Status, "Apply the settings as they now stand.")
LIST = Operation("list", m.Request, m.Sandboxes, "List your sandboxes.")
STATUS = Operation("status", m.Addressed, m.Status, "Describe a sandbox.", guest=True)
EXEC = Operation("exec", m.Exec, m.ExecResult, "Run a command in a sandbox.", guest=True)
DESTROY = Operation("destroy", m.Addressed, m.Farewell, "End a sandbox. Its workspace stays.")
DIFF = Operation("diff", m.Pending, m.Diff, "Show the changes that wait for review.", guest=True)
APPLY = Operation("apply", m.Apply, m.Settled, "Write reviewed changes to the real folder.")
DISCARD = Operation("discard", m.Pending, m.Settled, "Drop changes that wait for review.")
MOUNT = Operation("mount", m.ChangeMounts, m.Mounts, "Share a path with a folder's sandboxes from now on.")
NET_STATUS = Operation("net-status", m.Addressed, n.NetStatus, "Show the rules and the requests.", guest=True)
NET_LOG = Operation("net-log", n.ReadLog, n.Log, "Show the record of connections.", guest=True)
NET_SUGGEST = Operation("net-suggest", m.Lasting, n.Suggestion, "Draft a profile from that record.")
NET_REQUEST = Operation("net-request", n.Ask, n.Changed, "Ask the user to allow a rule.", guest=True)
NET_GRANT = Operation("net-grant", n.Grant, n.Changed, "Grant a request.")
NET_REJECT = Operation("net-reject", n.Reject, n.Changed, "Turn a request down.")
NET_GRANTS = Operation("net-grants", n.ChangeGrants, n.Grants, "List or remove a folder's grants.")
NET_ALLOW = Operation("net-allow", n.Allow, n.Changed, "Allow rules at once.")
NET_DENY = Operation("net-deny", n.Rules, n.Changed, "Revoke rules, and forget the folder's grants of them.")
NET_REVOKE = Operation("net-revoke", n.Rules, n.Changed, "Give up rules, and close their connections.", guest=True)
NET_LOCK = Operation("net-lock", m.Addressed, n.Changed, "Give up the network for good.", guest=True)
SECRETS_LIST = Operation("secrets-list", m.Addressed, n.Secrets, "Name the secrets and their hosts.", guest=True)
SECRETS_SET = Operation("secrets-set", n.SetSecret, n.Secrets, "Add a secret, or change its value.")
SECRETS_UNSET = Operation("secrets-unset", n.NameSecret, n.Secrets, "Remove a secret.")
RUN_KERNEL = Operation("run-kernel", m.RunKernel, m.KernelExit, "Run a kernel until it exits.")
SIGNAL_KERNEL = Operation("signal-kernel", m.SignalKernel, m.Nothing, "Signal a sandbox's kernel.")
DOCTOR = Operation("doctor", m.Diagnose, m.Diagnosis, "Start a box on each engine and say what to fix.")
STOP = Operation("stop", m.Request, m.Nothing, "End the gateway and all its sandboxes.")

OPERATIONS: dict[str, Operation[Any, Any]] = {
    value.name: value for value in list(globals().values()) if isinstance(value, Operation)
}
