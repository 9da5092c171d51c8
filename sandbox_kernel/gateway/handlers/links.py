"""Linking and unlinking sandboxes."""

from dataclasses import replace

from ...api import network as n
from ...api.network import NET_LINK, NET_UNLINK
from ...errors import SandboxError
from ...policy.access import authorize
from ...text import quoted
from ..call import Call, pair
from ..sandbox import Sandbox
from ..ties import Tie
from . import network


async def link(call: Call, request: n.CreatePeerLink) -> n.NetChange:
    own = await call.network()
    tie = Tie(call.sandbox, await _target(call, request.target), request.port)
    denial = replace(own.gate.policy, linked=[tie.endpoint]).check_name(tie.endpoint)
    if denial:
        raise SandboxError(denial.reason, f"The link could not be used: {denial.message}.", denial.hint)
    call.gateway.ties.add(tie)
    _record(call, tie, removed=False)
    note = f"{call.sandbox.identity.name} reaches {tie.target.identity.name} at {tie.endpoint}."
    return n.NetChange(network.describe(call, own), 0, [note])


async def unlink(call: Call, request: n.RemovePeerLink) -> n.NetChange:
    own, target = await call.network(), await _target(call, request.target)
    gone, closed = call.gateway.ties.remove(call.sandbox, target, request.port)
    if not gone:
        port = f" on port {request.port}" if request.port else ""
        message = f"You have not linked {call.sandbox.identity.name} to {target.identity.name}{port}."
        hint = "`jupyter sandbox net status` lists the links. A family's are the `ports` of its `spawn` table."
        raise SandboxError("no_such_link", message, hint)
    for tie in gone:
        _record(call, tie, removed=True)
    return n.NetChange(network.describe(call, own), closed, [])


async def _target(call: Call, reference: str) -> Sandbox:
    target = call.gateway.find(reference)
    if target is None or authorize(call.principal, NET_LINK, target.target):
        hint = "`jupyter sandbox list` shows the running ones. Both must come from one Python environment."
        raise SandboxError("not_found", f"There is no sandbox {quoted(reference)} to link to.", hint)
    await replace(call, addressed=target).network()
    return target


def _record(call: Call, tie: Tie, removed: bool) -> None:
    """The target's own code can read its events, so they do not say who the source is."""
    details = {"by": call.principal.label, "target": tie.target.identity.name, "port": tie.port, "removed": removed}
    tie.source.record("linked", **details)
    tie.target.record("linked", **details)


HANDLERS = [pair(NET_LINK, link), pair(NET_UNLINK, unlink)]
