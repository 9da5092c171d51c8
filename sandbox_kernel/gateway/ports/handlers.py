"""Listing ports, and opening and ending previews."""

import asyncio
import contextlib

import msgspec

from ...api import ports as e
from ...api import ports as p
from ...api.ports import ClosedPort, ExposedPort
from ...errors import SandboxError, destroyed
from ...policy.access import Role
from ...policy.values import parse_duration
from ...text import printable
from ..box.connection import AgentConnection
from ..call import Call, argument, pair
from .addresses import check_public, describe
from .port_forwards import PortForwards
from .preview import ActivePreview
from .registry import refusal_for_code


async def expose(call: Call, request: e.Expose) -> ExposedPort:
    await call.network()
    exposed, is_new = call.sandbox.feature(PortForwards).add(request.port, request.host_port)
    if is_new:
        call.record("exposed", port=exposed.port, host_port=exposed.host_port, removed=False)
    return exposed


async def unexpose(call: Call, request: e.PortRequest) -> ClosedPort:
    last = await call.sandbox.feature(PortForwards).remove(request.port)
    call.record("exposed", port=last.port, host_port=last.host_port, removed=True, connections=last.total)
    return ClosedPort(last.port, last.open)


MAX_LISTED = 256
_PATIENCE = 5


class _Listeners(msgspec.Struct):
    listening: list[p.ListeningPort]


async def ports(call: Call, request: p.ListPorts) -> p.Ports:
    network = await call.network()
    connection = network.ingress.connection
    listening = await _listeners(connection) if connection and connection.alive else []
    previews = [_describe(call, entry, request) for entry in call.gateway.previews.of(call.sandbox)]
    return p.Ports(listening=listening, previews=previews, exposed=call.sandbox.feature(PortForwards).described())


async def preview(call: Call, request: p.MakePreview) -> p.Preview:
    network = await call.network()
    lifetime = argument("lifetime", parse_duration, request.lifetime) if request.lifetime is not None else None
    if call.principal.role is not Role.USER:
        if request.public:
            hint = f"The user can run `jupyter sandbox preview {call.sandbox.identity.name} {request.port} --public`."
            raise SandboxError("forbidden", "Only the user may make a link that others can open.", hint)
        if refusal := refusal_for_code(call.sandbox):
            raise refusal
    network.ingress.check(request.port)
    if request.public:
        check_public(network.rules.settings.preview, request.front or p.PublicOrigin())
    if call.sandbox.is_ending:
        raise destroyed()
    entry = call.gateway.previews.open(call.sandbox, request.port, request.public, call.principal, lifetime)
    return _describe(call, entry, request)


async def unpreview(call: Call, request: p.EndPreview) -> p.ClosedPort:
    previews = call.gateway.previews
    entries = [entry for entry in previews.of(call.sandbox) if entry.port == request.port]
    if not entries:
        raise SandboxError("no_such_preview", f"Port {request.port} has no preview.", "`ports` lists them.")
    return p.ClosedPort(request.port, sum(previews.end(entry, call.principal) for entry in entries))


async def open_preview(call: Call, request: p.OpenPreview) -> p.OpenedPreview:
    await call.network()
    for entry in call.gateway.previews.of(call.sandbox):
        if entry.id == request.id:
            found, name = _describe(call, entry, request), call.sandbox.identity.name
            return p.OpenedPreview(
                preview=found, sandbox=name, has_origin=found.url != found.path_url, sources=entry.sources
            )
    raise SandboxError("no_such_preview", "That preview has ended.", "Open another.")


def _describe(call: Call, entry: ActivePreview, request: p.ListPorts) -> p.Preview:
    """Only the user's word counts for where a browser is, and only the user is told a public link."""
    role = call.principal.role
    is_told = role is Role.USER or (role is Role.AGENT and not entry.public)
    front = request.front if role is Role.USER and request.front else p.PublicOrigin()
    return describe(entry, front if is_told else None, call.gateway.previews.doors)


async def _listeners(connection: AgentConnection) -> list[p.ListeningPort]:
    try:
        async with asyncio.timeout(_PATIENCE):
            with contextlib.closing(await connection.open("ports", {"most": MAX_LISTED})) as channel:
                body = (await connection.read_record(channel))[1]
        connection.parse_reply(body)
        found = msgspec.json.decode(body, type=_Listeners).listening[:MAX_LISTED]
    except (TimeoutError, msgspec.DecodeError):
        raise SandboxError("sandbox_busy", "The sandbox did not list its ports.", "Try again.") from None
    return [
        p.ListeningPort(
            port=one.port, address=printable(one.address, 50), pid=one.pid, command=printable(one.command, 200)
        )
        for one in found
        if 0 < one.port < 65536 and 0 <= (one.pid or 0) < 1 << 32
    ]


HANDLERS = [
    pair(e.EXPOSE, expose),
    pair(e.UNEXPOSE, unexpose),
    pair(p.PORTS, ports),
    pair(p.PREVIEW, preview),
    pair(p.UNPREVIEW, unpreview),
    pair(p.OPEN_PREVIEW, open_preview),
]
