"""The operations that list a sandbox's ports, forward them or tunnel to them, and open and end previews."""

import asyncio
import contextlib

import msgspec

from ...api import messages as m
from ...api import ports as p
from ...api.ports import ClosedPort, ExposedPort, Preview, PublicOrigin
from ...errors import SandboxError, destroyed
from ...policy import previews
from ...policy.access import Role
from ...policy.previews import PreviewSettings
from ...policy.values import argument, parse_duration
from ...text import printable
from ..box.connection import AgentConnection
from ..call import Call, pair
from ..network.network import Network
from .port_forwards import PortForwards, forward_tcp
from .preview import PATH_MODE, ActivePreview
from .registry import PreviewListeners, refusal_unless_user

MAX_LISTED = 256
_LIST_TIMEOUT = 5
_SAMPLE_KEY = previews.new_key("0" * 8)


def _check_public_domain(settings: PreviewSettings, origin: PublicOrigin) -> None:
    """Raise SandboxError unless there is a usable domain for public previews."""
    if not settings.public_domain:
        hint = "Set `public_domain` under [previews] in sandbox.toml. `jupyter sandbox serve-previews` can serve it."
        raise SandboxError("no_public_domain", "No domain is set up for links that others may open.", hint)
    if why := _why_unusable(settings.public_domain, origin):
        raise SandboxError("no_public_domain", why, "Use a private preview, or ask whoever manages sandbox.toml.")


def _choose_urls(
    preview: ActivePreview, origin: PublicOrigin, listeners: PreviewListeners
) -> tuple[str | None, str | None, list[str]]:
    """Return the preview's best URL, its URL in path mode, and notes for the user."""
    settings = preview.settings
    label = previews.label(preview.key, origin.route)
    if preview.public:
        return settings.public_domain and f"https://{label}.{settings.public_domain}/", None, []
    host = origin.host or f"127.0.0.1:{listeners.loopback_port()}"
    base = origin.base_url + previews.PATH if origin.host else "/"
    path_url = f"{origin.scheme}://{host}{base}{preview.key}/"
    if settings.mode == "auto" and origin.is_direct and origin.scheme == "http" and previews.is_local(host):
        port = host.rpartition("]")[2].partition(":")[2]
        suffix = f":{port}" if port else ""
        return f"http://{preview.key}.localhost{suffix}/", path_url, []
    if settings.mode == "auto" and settings.domain:
        if why := _why_unusable(settings.domain, origin):
            return path_url, path_url, [why, PATH_MODE]
        return f"https://{label}.{settings.domain}/", path_url, []
    return path_url, path_url, [PATH_MODE]


def _why_unusable(domain: str, origin: PublicOrigin) -> str | None:
    if previews.is_same_site(domain, origin.host):
        return (
            f"The domain {domain} is not used: it is on Jupyter's own site, where a page could set Jupyter's cookies."
        )
    if len(previews.label(_SAMPLE_KEY, origin.route)) > previews.MAX_LABEL:
        return f"The domain {domain} is not used: this user's and server's names are too long for a host name."
    return None


async def expose(call: Call, request: p.Expose) -> ExposedPort:
    await call.network()
    exposed, is_new = call.sandbox.feature(PortForwards).add(request.port, request.host_port)
    if is_new:
        call.record("exposed", port=exposed.port, host_port=exposed.host_port, removed=False)
    return exposed


async def unexpose(call: Call, request: p.PortRequest) -> ClosedPort:
    last = await call.sandbox.feature(PortForwards).remove(request.port)
    call.record("exposed", port=last.port, host_port=last.host_port, removed=True, connections=last.total)
    return ClosedPort(last.port, last.open)


class _PortsReply(msgspec.Struct):
    listening: list[p.ListeningPort]


async def list_ports(call: Call, request: p.ListPorts) -> p.Ports:
    network = await call.network()
    connection = network.ingress.connection
    listening = await _listening_ports(connection) if connection and connection.alive else []
    listed = [_describe(call, preview, request) for preview in call.gateway.previews.of(call.sandbox)]
    return p.Ports(listening=listening, previews=listed, exposed=call.sandbox.feature(PortForwards).described())


async def create_preview(call: Call, request: p.MakePreview) -> Preview:
    network = await call.network()
    lifetime = argument("lifetime", parse_duration, request.lifetime) if request.lifetime is not None else None
    if call.principal.role is not Role.USER:
        if request.public:
            hint = f"The user can run `jupyter sandbox preview {call.sandbox.identity.name} {request.port} --public`."
            raise SandboxError("forbidden", "Only the user may make a link that others can open.", hint)
        if refusal := refusal_unless_user(call.sandbox):
            raise refusal
    network.ingress.check(request.port)
    if request.public:
        _check_public_domain(network.rules.settings.preview, request.front or PublicOrigin())
    if call.sandbox.is_ending:
        raise destroyed()
    preview = call.gateway.previews.open(call.sandbox, request.port, request.public, call.principal, lifetime)
    return _describe(call, preview, request)


async def unpreview(call: Call, request: p.EndPreview) -> ClosedPort:
    registry = call.gateway.previews
    active = [preview for preview in registry.of(call.sandbox) if preview.port == request.port]
    if not active:
        raise SandboxError("no_such_preview", f"Port {request.port} has no preview.", "`ports` lists them.")
    return ClosedPort(request.port, sum(registry.end(preview, call.principal) for preview in active))


async def open_preview(call: Call, request: p.OpenPreview) -> p.OpenedPreview:
    await call.network()
    for preview in call.gateway.previews.of(call.sandbox):
        if preview.id == request.id:
            found = _describe(call, preview, request)
            name = call.sandbox.identity.name
            return p.OpenedPreview(
                preview=found, sandbox=name, has_origin=found.url != found.path_url, sources=preview.sources
            )
    raise SandboxError("no_such_preview", "That preview has ended.", "Open another.")


def _describe(call: Call, preview: ActivePreview, request: p.ListPorts) -> Preview:
    """Describe a preview for the caller.

    A guest gets no URL, and only the user gets a public link. Only the user may say which origin the browser uses.
    """
    role = call.principal.role
    url = path_url = None
    notes: list[str] = []
    if role is Role.USER or (role is Role.AGENT and not preview.public):
        origin = request.front if role is Role.USER and request.front else PublicOrigin()
        url, path_url, notes = _choose_urls(preview, origin, call.gateway.previews.listeners)
    return Preview(
        id=preview.id,
        port=preview.port,
        public=preview.public,
        by=preview.by.label,
        created=preview.created,
        expires=preview.expires,
        url=url,
        path_url=path_url,
        notes=[*filter(None, [preview.path_mode_problem]), *notes],
    )


async def _listening_ports(connection: AgentConnection) -> list[p.ListeningPort]:
    """Ask the guest which ports are listening. Its reply is not trusted, so it is capped and made printable."""
    try:
        async with asyncio.timeout(_LIST_TIMEOUT):
            with contextlib.closing(await connection.open("ports", {"most": MAX_LISTED})) as channel:
                body = (await connection.read_record(channel))[1]
        connection.parse_reply(body)
        found = msgspec.json.decode(body, type=_PortsReply).listening[:MAX_LISTED]
    except (TimeoutError, msgspec.DecodeError):
        raise SandboxError("sandbox_busy", "The sandbox did not list its ports.", "Try again.") from None
    return [
        p.ListeningPort(
            port=item.port, address=printable(item.address, 50), pid=item.pid, command=printable(item.command, 200)
        )
        for item in found
        if 0 < item.port < 65536 and 0 <= (item.pid or 0) < 1 << 32
    ]


class _CallStream:
    """A call's input and its events, as one two-way stream."""

    def __init__(self, call: Call) -> None:
        self._emit = call.emit
        self._records = call.input.records()
        self._ending: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        async for _, data in self._records:
            return data
        return b""

    async def write(self, data: bytes) -> None:
        if self._ending:
            raise BrokenPipeError
        await self._emit(m.Event(stdout=data))

    def end(self) -> None:
        self._ending = self._ending or asyncio.create_task(self._send_end())

    def close(self) -> None:
        if self._ending:
            self._ending.cancel()

    abort = close

    async def _send_end(self) -> None:
        with contextlib.suppress(OSError):
            await self._emit(m.Event(stdout=b""))


async def tunnel(call: Call, request: p.PortRequest) -> m.Nothing:
    """Join the caller to a port in the sandbox, for `ssh -L`."""
    sandbox = call.sandbox
    server = await sandbox.feature(Network).ingress.dial(request.port)
    with contextlib.closing(server), contextlib.closing(_CallStream(call)) as caller:
        sandbox.touch()
        await sandbox.unless_destroyed(forward_tcp(caller, server, sandbox.identity.name, request.port))
    return m.Nothing()


HANDLERS = [
    pair(p.EXPOSE, expose),
    pair(p.UNEXPOSE, unexpose),
    pair(p.PORTS, list_ports),
    pair(p.PREVIEW, create_preview),
    pair(p.UNPREVIEW, unpreview),
    pair(p.OPEN_PREVIEW, open_preview),
    pair(p.TUNNEL, tunnel),
]
