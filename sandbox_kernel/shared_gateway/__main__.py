"""The shared gateway's process and its HTTP server. `jupyter sandbox serve` executes this module."""

import asyncio
import contextlib
import logging
import os
import re
import resource
import signal
import ssl
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import h11
import msgspec

from ..aio import TaskSet, wait_at_most
from ..api import shared_gateway as s
from ..api.paths import try_lock
from ..engines import default_engines
from ..engines.poller import file_stamp
from ..errors import SandboxError, suggest
from ..text import printable, quoted, wellformed
from ..wire.aio import SocketDuplex, keep_alive
from ..wire.http import HttpPeer
from ..workers import Workers
from . import ops, start_box
from .hub import Hub
from .ops import ServiceCall
from .service import Service, run_periodically
from .user_policy import LoadedSettings

log = logging.getLogger("sandbox_kernel.shared_gateway")  # --debug would not reach a logger named "__main__"

_REQUEST_TIMEOUT = 20
_HEADERS = [("Content-Type", "application/json"), ("Connection", "close")]
_STATUS = {"not_logged_in": 401, "forbidden": 403, "not_found": 404, "unknown_operation": 404, "too_many": 429}
_STATUS |= {"engine_unavailable": 503, "internal": 500, "store_failed": 500}

_Route = tuple[type[s.Request], Callable[[ServiceCall, Any], Awaitable[object]]]
"""The type of a call's request, and its handler."""

_FOR_USERS: dict[str, _Route] = {
    "terms": (s.ProfileRequest, ops.terms),
    "ask": (s.SubmitAccessRequest, ops.ask),
    "discard": (s.VolumesRequest, ops.discard),
    "release": (s.VolumesRequest, ops.release),
    "box": (s.StartBox, start_box.run_box),
    "line": (s.BoxIdRequest, start_box.open_control_connection),
}
_FOR_ADMINISTRATORS: dict[str, _Route] = {
    "sandboxes": (s.AdminQuery, ops.sandboxes),
    "stop": (s.StopBoxes, ops.stop),
    "usage": (s.AdminQuery, ops.usage),
    "audit": (s.AdminQuery, ops.audit),
    "requests": (s.AdminQuery, ops.requests),
    "grant": (s.AnswerAccessRequest, ops.grant),
    "reject": (s.AnswerAccessRequest, ops.reject),
}
_ROUTES = _FOR_USERS | _FOR_ADMINISTRATORS


class Certificate:
    """The service's TLS certificate, which may be renewed on disk while the service runs."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = cert_file, key_file
        self._stamps = list(map(file_stamp, self._files))
        self._load(self.context)

    async def reload_if_changed(self) -> None:
        if (now := list(map(file_stamp, self._files))) != self._stamps:
            # Try a spare context first: loading a pair that is only half replaced would break ours.
            self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self._load(self.context)
            self._stamps = now

    def _load(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            message = f"{' and '.join(self._files)} are not a certificate and its key: {error.strerror}."
            raise SandboxError("bad_settings", message, "Give PEM files that this user can read.") from None


def main(path: str, only_checks: bool) -> None:
    """Serve until SIGTERM or SIGINT. With `only_checks`, validate the settings, list the groups and return."""
    loaded_settings = LoadedSettings(path)
    options = loaded_settings.settings.service
    certificate = Certificate(options.cert_file, options.key_file)
    hub = Hub(options, os.environ)
    for warning in loaded_settings.warnings():
        log.warning("%s", printable(warning))
    if only_checks:
        for name, group in loaded_settings.settings.groups.items():
            print(printable(f"{name}: {', '.join(group.profiles) or 'no profile'}"))
        return
    _lock_state_folder(Path(options.state))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 20), hard_limit))
    asyncio.run(_serve(Service(path, loaded_settings, hub, default_engines()), certificate))


async def _serve(service: Service, certificate: Certificate) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    tasks = TaskSet()
    loop.set_default_executor(Workers(64))  # most threads only wait, for an engine or the Hub
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(_serve_connection(service, reader, writer))

    host, port = service.options.listen
    try:
        server = await asyncio.start_server(
            accept,
            host,
            port,
            ssl=certificate.context,
            ssl_handshake_timeout=_REQUEST_TIMEOUT,
            backlog=1024,
            limit=256 * 1024,
        )
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}."
        raise SandboxError("in_use", message, "Change `listen` under [service].") from None
    log.info("Listening on %s:%d, for the Hub at %s.", *server.sockets[0].getsockname()[:2], service.hub.api)
    periodic_tasks = (
        tasks.spawn(service.run_periodic_tasks()),
        tasks.spawn(run_periodically(2, certificate.reload_if_changed)),
    )
    await stopping.wait()
    server.close()
    for task in periodic_tasks:
        task.cancel()
    while boxes := list(service.boxes.values()):
        for hosted in boxes:
            hosted.end("the shared gateway was stopped")
        await asyncio.gather(*(hosted.gone.wait() for hosted in boxes))
    await wait_at_most(5, tasks.finish())
    await service.flush()
    await asyncio.to_thread(service.engines.finish)
    # Exit at once: a thread stuck in a lookup or a pull would keep the process alive.
    os._exit(0)


def _lock_state_folder(state: Path) -> None:
    """Lock the state folder for the life of this process, so that two services cannot share it."""
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(state, os.O_RDONLY)
    except OSError as error:
        hint = "Set `state` under [service] to a folder that this user can write."
        raise SandboxError("bad_folder", f"Cannot use {state}: {error.strerror}.", hint) from None
    if not try_lock(descriptor):
        raise SandboxError("in_use", f"Another shared gateway uses {state}.", "Give each its own `state`.")


async def _serve_connection(service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Read one call, authenticate it, run its handler, and send the reply or the error.

    A connection carries one call, whose body is decoded only once the Hub knows the caller.
    """
    keep_alive(writer)
    peer = HttpPeer(SocketDuplex(reader, writer), server=True)
    call = None
    with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                if not isinstance(head := await peer.receive(), h11.Request):
                    return
                body = await peer.body(s.MAX_REQUEST_BYTES)
            if body is None:
                raise SandboxError("too_large", "A request to the shared gateway may have 256 KiB.", "Send less.")
            token = _token(head)
            # The Hub revokes a server's token as it stops the server, perhaps before its sandboxes have ended.
            is_release = head.target == f"{s.PREFIX}release".encode()
            call = ServiceCall(service, await service.hub.identify(token, is_release), token, reader, writer)
            status, reply = 200, await _dispatch(call, head, body)
        except SandboxError as error:
            status, reply = _STATUS.get(error.reason, 400), _error_body(error)
        except (OSError, h11.ProtocolError):
            raise
        except Exception:
            log.exception("A call failed")
            failure = SandboxError("internal", "The shared gateway failed.", "Its log has the details.")
            status, reply = 500, _error_body(failure)
        if not (call and call.is_upgraded):
            text = msgspec.json.encode(reply) + b"\n"
            headers = [*_HEADERS, ("Content-Length", str(len(text)))]
            await peer.send(h11.Response(status_code=status, headers=headers), h11.Data(text), h11.EndOfMessage())


async def _dispatch(call: ServiceCall, head: h11.Request, body: bytes) -> object:
    call.account.calls.take()
    name = head.target.decode("latin-1").removeprefix(s.PREFIX)
    if head.method != b"POST" or name not in _ROUTES:
        raise SandboxError("unknown_operation", f"There is no call {quoted(name)}.", suggest(name, _ROUTES))
    try:
        if name in _FOR_ADMINISTRATORS and not call.identity.is_admin:
            hint = "Use a token from the Hub's token page that has admin:servers or custom:sandbox:admin."
            raise SandboxError("forbidden", "Only an administrator may do that.", hint)
        request_type, handler = _ROUTES[name]
        return await handler(call, _decode(body, request_type))
    except SandboxError as error:
        log.debug("Refused the call %s of %r: %r", name, call.identity.name, error.message)
        call.account.count("refused", "", name).add(error.message)
        raise


def _decode(body: bytes, request_type: type[s.Request]) -> s.Request:
    try:
        return msgspec.json.decode(body, type=request_type)
    except (ValueError, RecursionError) as error:
        message = printable(f"The shared gateway cannot use that request: {error}.", 300)
        raise SandboxError("bad_request", message, "Check that both ends have the same release.") from None


def _token(head: h11.Request) -> str:
    authorization = next((value for name, value in head.headers if name == b"authorization"), b"")
    match = re.fullmatch(rb"(?i:token|bearer) +([!-~]{1,1000})", authorization)
    return match[1].decode() if match else ""


def _error_body(error: SandboxError) -> dict[str, str]:
    return {key: wellformed(text) for key, text in error.to_json().items()}


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if "--debug" in sys.argv[2:]:
        # Only our own loggers: a library's debug output may hold a secret.
        logging.getLogger("sandbox_kernel").setLevel(logging.DEBUG)
    try:
        main(sys.argv[1], "--check" in sys.argv[2:])
    except SandboxError as error:
        sys.exit(printable(f"Error: {error}", keep="\n"))
