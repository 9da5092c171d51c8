"""Limits requests to downloads, on hosts that only a preset allows. `policy/downloads.py` defines a download."""

import asyncio
import contextlib

import h11

from ..policy import downloads
from ..wire.http import Headers, HttpPeer, header
from .errors import Blocked
from .gate import EgressConnection, Gate
from .presets import STAND_IN_TOKEN
from .substitution import MIRROR_CREDENTIALS, Substitution

QUERY_TIMEOUT = 60
_DRAIN_SECONDS = 5


async def check_request(
    gate: Gate, connection: EgressConnection, client: HttpPeer, request: h11.Request, target: bytes
) -> bytes | None:
    """Raise Blocked unless the request is a download, or the user allows it.

    Return the request's body if it had to be read for the check, and otherwise None.
    """
    endpoint = connection.endpoint
    if not gate.check_upload(connection):
        return None
    headers = {name: header(request, name) for name, _ in request.headers}
    try:
        query = downloads.check_head(request.method, target, headers, gate.policy.presets_for(endpoint))
    except downloads.NotADownload as error:
        if denial := await gate.ask_for_upload(connection, str(error)):
            await _drain(client)
            raise Blocked(denial) from None
        return None
    if query is None:
        return None
    await client.send_continue()
    async with gate.query_slots, asyncio.timeout(QUERY_TIMEOUT):
        body = await client.body(downloads.MAX_QUERY_BYTES)
    try:
        downloads.check_body(query, body, header(request, b"content-encoding"))
    except downloads.NotADownload as error:
        if body:
            denial = await gate.ask_for_upload(connection, str(error))
        else:  # a body that was only partly read cannot be sent on, so the user is not asked about it
            denial = gate.check_upload(connection, str(error))
        if denial:
            await _drain(client)
            raise Blocked(denial) from None
    return body


def prepare_headers(gate: Gate, connection: EgressConnection, sent: Headers, substitution: Substitution) -> Headers:
    """Return the headers to send, with the user's secrets put in.

    On a download-only host, any login that the guest supplied itself is removed, and the user is told. The request goes
    on without it, since a public file is still served.
    """
    endpoint = connection.endpoint
    presets = gate.policy.presets_for(connection.endpoint)
    headers = substitution.headers(sent)
    denial = gate.check_upload(connection, "the code's own login")
    if denial is None or gate.may_hold_unseen_tokens(presets):
        return headers
    kept: Headers = []
    has_lost_login = False
    for name, value in headers:
        is_from_user = (name, value) not in sent or (
            MIRROR_CREDENTIALS in substitution.used and name.lower() == b"authorization"
        )
        if is_from_user or downloads.is_download_header(name.lower()):
            kept.append((name, value))
            continue
        parts = [part.strip() for part in value.split(b";")] if name.lower() == b"cookie" else [value]
        if issued := [part for part in parts if gate.tokens.has(presets, (name, part))]:
            kept.append((name, b"; ".join(issued)))
        is_login = downloads.is_login_header(name.lower()) and value not in (b"", STAND_IN_TOKEN.encode())
        if is_login and issued != parts:
            has_lost_login = True
    if has_lost_login and not substitution.withheld:
        gate.observer.refused(endpoint, denial)
    return kept


async def _drain(client: HttpPeer) -> None:
    """Read and drop the rest of the request. A client that is disconnected while it sends never sees the refusal."""
    with contextlib.suppress(TimeoutError, h11.RemoteProtocolError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while client.state.their_state is h11.SEND_BODY and not client.state.they_are_waiting_for_100_continue:
                await client.receive()
