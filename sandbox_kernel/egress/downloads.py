"""Holding one request to a download, where only a preset allows its host. `policy/downloads.py` says what one is."""

import asyncio
import contextlib

import h11

from ..policy import downloads
from ..wire.http import Headers, HttpPeer, header
from .errors import Blocked
from .gate import EgressConnection, Gate
from .presets import STAND_IN_TOKEN
from .substitution import MIRROR, Substitution

QUERY_TIMEOUT = 60
_DRAIN_SECONDS = 5


async def admit(
    gate: Gate, connection: EgressConnection, client: HttpPeer, request: h11.Request, target: bytes
) -> bytes | None:
    """Raise Blocked unless the request is a download, or the user allows it. Return its body if that had to be read."""
    endpoint = connection.endpoint
    if not gate.check_upload(connection):
        return None
    headers = {name: header(request, name) for name, _ in request.headers}
    try:
        query = downloads.check_head(request.method, target, headers, gate.policy.presets_for(endpoint))
    except downloads.NotADownload as error:
        if denial := await gate.appeal_upload(connection, str(error)):
            await _drain(client)
            raise Blocked(denial) from None
        return None
    if query is None:
        return None
    if client.state.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    async with gate.query_slots, asyncio.timeout(QUERY_TIMEOUT):
        body = await client.body(downloads.MAX_QUERY_BYTES)
    try:
        downloads.check_body(query, body, header(request, b"content-encoding"))
    except downloads.NotADownload as error:
        # A body that was only partly read cannot be sent on, so the user is not asked about it.
        denial = await gate.appeal_upload(connection, str(error)) if body else gate.check_upload(connection, str(error))
        if denial:
            await _drain(client)
            raise Blocked(denial) from None
    return body


def without_own_login(gate: Gate, connection: EgressConnection, sent: Headers, change: Substitution) -> Headers:
    """Put the user's secrets into the headers that the guest sent, and take out any login that is the guest's own.

    The request goes on without it, since a public file is still served. The user is told.
    """
    endpoint, presets = connection.endpoint, gate.policy.presets_for(connection.endpoint)
    headers = change.headers(sent)
    denial = gate.check_upload(connection, "the code's own login")
    if denial is None or gate.may_hold_unseen_tokens(presets):
        return headers
    kept: Headers = []
    has_lost_login = False
    for name, value in headers:
        is_the_users = (name, value) not in sent or (MIRROR in change.used and name.lower() == b"authorization")
        if is_the_users or downloads.is_download_header(name.lower()):
            kept.append((name, value))
            continue
        parts = [part.strip() for part in value.split(b";")] if name.lower() == b"cookie" else [value]
        if issued := [part for part in parts if gate.tokens.has(presets, (name, part))]:
            kept.append((name, b"; ".join(issued)))
        if issued != parts and downloads.is_login_header(name.lower()) and value not in (b"", STAND_IN_TOKEN.encode()):
            has_lost_login = True
    if has_lost_login and not change.withheld:
        gate.observer.refused(endpoint, denial)
    return kept


async def _drain(client: HttpPeer) -> None:
    """Read and drop the rest of the request. A client that is cut off while it sends never sees the refusal."""
    with contextlib.suppress(TimeoutError, h11.RemoteProtocolError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while client.state.their_state is h11.SEND_BODY and not client.state.they_are_waiting_for_100_continue:
                await client.receive()
