"""The protocol of a Hub's shared gateway, and a client for it. Users' gateways and administrators call it.

Each call is `POST /v1/NAME` over TLS, with JSON both ways and the caller's Hub token as `Authorization: token …`.
A refusal has a status from 400 and the fields of SandboxError. Two calls continue after a status of 101:

  box    lines of BoxEvent, and after the one with `box` in it, the box's own stream
  line   channels, as in wire/mux.py. The user's gateway opens these, each answered by one JSON record:
           dial HOST:PORT   a DialResult, and then the connection's bytes
           usage            a UsageReading
           kills            how many processes the memory limit has ended
           news             a RemoteEvent whenever something happens
         and `blocked HOST:PORT`, which only reports that the user's own rules refused that endpoint.

The two ends may run different releases, so the names of calls and fields must not change.
"""

import asyncio
import contextlib
import functools
import http.client
import os
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from ..errors import SandboxError
from ..policy.remote_policy import TOKEN_VARIABLE, USER_VARIABLE, SharedGateway, shard_of
from ..text import printable
from ..wire.http import encode_request, parse_response

PREFIX = "/v1/"
UPGRADE = "sandbox-stream"
MAX_REQUEST_BYTES = 256 * 1024
MAX_VOLUMES = 256

Key = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,39}\Z")]
Short = Annotated[str, Meta(max_length=300)]


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class ProfileRequest(Request):
    profile: Short


class VolumeTarget(Request):
    """A volume, and where a box mounts it."""

    name: Key
    target: Annotated[str, Meta(max_length=4096)]
    writable: bool


class StartBox(ProfileRequest):
    """A request to start a box. No field can name a path on the shared gateway's machine."""

    sandbox: Key
    """The caller's own name for the sandbox. The same name from another user means another sandbox."""
    image: Short
    command: Annotated[list[Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]], Meta(min_length=1, max_length=32)]
    volumes: Annotated[list[VolumeTarget], Meta(min_length=1, max_length=MAX_VOLUMES)]
    memory: Annotated[int, Meta(ge=64 << 20)]
    cpus: Annotated[float, Meta(ge=0.01)]
    processes: Annotated[int, Meta(ge=64)]
    gpus: Annotated[int, Meta(ge=0)] = 0


class VolumesRequest(Request):
    sandbox: Key
    volumes: Annotated[list[Key], Meta(max_length=MAX_VOLUMES)]


class BoxIdRequest(Request):
    box: Key


class SubmitAccessRequest(ProfileRequest):
    rule: Short
    reason: Short


class AccessRequestResult(Struct):
    is_filed: bool
    """False if no request was needed, because the user's ceiling already allows the rule."""


class KeptVolumes(Struct):
    places: list[str]
    """The names of the volumes that the shared gateway still has."""


class BoxInfo(Struct):
    """The properties of a box that has started."""

    id: str
    isolation: str
    enforced: list[str]
    process_rlimit: bool
    dies_of_processes: bool
    has_interface: bool
    is_first: bool
    """True if the shared gateway had no volumes for this sandbox before."""


class Failure(Struct):
    """A SandboxError as JSON."""

    reason: str
    message: str
    hint: str


class BoxEvent(Struct, omit_defaults=True):
    """One line of the reply to `box`, before the box's own stream begins."""

    progress: str | None = None
    error: Failure | None = None
    box: BoxInfo | None = None


class DialResult(Struct, omit_defaults=True):
    blocked: Failure | None = None
    unreachable: str | None = None
    address: str | None = None
    """The address that was reached. It is left out if a route or a proxy is in between."""


class UsageReading(Struct):
    cpu_seconds: float = 0.0
    memory: int = 0
    processes: int | None = None
    estimated: list[str] = []
    is_known: bool = False


class BoxExit(Struct):
    cause: str | None = None
    stderr: str = ""
    memory_kills: int = 0
    failure: Failure | None = None
    process_refusals: int = 0


class RemoteEvent(Struct, omit_defaults=True):
    """Something that happened to a box, or to its user's policy, on the shared gateway."""

    has_new_terms: bool = False
    notice: str | None = None
    ending: BoxExit | None = None


# The messages from here on are for administrators.
class AdminQuery(Request):
    """The filter of an administrator's listing."""

    user: Short | None = None
    since: Annotated[float, Meta(ge=0, le=1e11)] = 0.0
    after: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    """For the audit log, the last `number` of the previous page."""


class StopBoxes(Request):
    sandbox: Short | None = None
    user: Short | None = None


class AnswerAccessRequest(Request):
    user: Short
    rule: Short


class BoxSummary(Struct):
    id: str
    user: str
    group: str
    profile: str
    started: float
    memory: int
    cpu_seconds: float
    connections: int


class UserUsage(Struct):
    user: str
    starts: int
    cpu_seconds: float
    memory_hours: float
    sent: int
    received: int


class AccessRequestRecord(Struct):
    """A user's request for a rule beyond the ceiling, and its answer."""

    user: str
    rule: str
    reason: str
    state: str
    time: float
    by: str


class AuditEntry(Struct, kw_only=True):
    """One entry of the audit log. It never holds a header, a path, a query or a body."""

    number: int = 0
    time: float
    user: str
    sandbox: str = ""
    event: str
    subject: str = ""
    detail: str = ""
    count: int = 1
    sent: int = 0
    received: int = 0
    secrets: str = ""


T = TypeVar("T")

_CONNECT_TIMEOUT = 15
_CALL_TIMEOUT = 120
_MAX_REPLY_BYTES = 64 << 20


@dataclass(frozen=True)
class SharedClient:
    """A client for one shard of a shared gateway. Every failure is raised as a SandboxError."""

    url: str
    ca_file: str | None
    token: str = field(repr=False)

    @classmethod
    def all(cls, shared: SharedGateway, variables: Mapping[str, str]) -> list["SharedClient"]:
        """Return a client for each shard."""
        if not shared.url:
            hint = 'Set `url` under [remote] in sandbox.toml, as in url = "https://sandbox.example.org:8443".'
            raise SandboxError("bad_settings", "The shared gateway's address is not set.", hint)
        token = variables.get(TOKEN_VARIABLE, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise SandboxError(
                "not_logged_in",
                f"The shared gateway takes a JupyterHub token, and {TOKEN_VARIABLE} does not hold one.",
                "Run this in your server on the Hub, or set that variable to a token from the Hub's token page.",
            )
        return [cls(url, shared.ca_file, token) for url in shared.url]

    @classmethod
    def own(cls, shared: SharedGateway, variables: Mapping[str, str]) -> "SharedClient":
        """Return the client for the shard that serves this user."""
        shards = cls.all(shared, variables)
        return shards[shard_of(variables.get(USER_VARIABLE, ""), len(shards)) - 1]

    def call(self, name: str, request: object, reply: type[T]) -> T:
        """Make one call and return its reply. This blocks; call it in a thread."""
        with self._translate_errors():
            connection = http.client.HTTPSConnection(*self._address, timeout=_CONNECT_TIMEOUT, context=self._context)
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(_CALL_TIMEOUT)
                connection.request("POST", PREFIX + name, msgspec.json.encode(request), self._headers)
                response = connection.getresponse()
                body = response.read(_MAX_REPLY_BYTES)
            if response.status != 200:
                raise error_from(msgspec.json.decode(body, type=Failure))
            return msgspec.json.decode(body, type=reply)

    async def stream(self, name: str, request: object) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Make a call that continues as a byte stream, and return the connection. The caller must close it."""
        body = msgspec.json.encode(request)
        headers = {**self._headers, "Host": urlsplit(self.url).netloc, "Content-Length": str(len(body))}
        headers |= {"Connection": "Upgrade", "Upgrade": UPGRADE}
        with self._translate_errors():
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                reader, writer = await asyncio.open_connection(*self._address, ssl=self._context, limit=256 * 1024)
            try:
                async with asyncio.timeout(_CALL_TIMEOUT):
                    writer.write(encode_request("POST", PREFIX + name, headers.items()) + body)
                    if _status_of(await reader.readuntil(b"\r\n\r\n")) != 101:
                        raise error_from(msgspec.json.decode(await reader.readline(), type=Failure))
            except BaseException:
                writer.transport.abort()
                raise
        return reader, writer

    @property
    def _address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 443

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"token {self.token}", "Content-Type": "application/json"}

    @property
    def _context(self) -> ssl.SSLContext:
        try:
            return _context(self.ca_file, os.stat(self.ca_file).st_mtime_ns if self.ca_file else 0)
        except OSError:
            message = printable(f"remote.ca_file names {self.ca_file}, where there is no certificate to read.")
            raise SandboxError("bad_settings", message, "Give the full path of a PEM file.") from None

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn a network or TLS failure into a SandboxError that names the likely fix."""
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            why = f"did not prove who it is ({error.verify_message.rstrip('.')})"
            hint = "Give its authority's certificate as `ca_file` under [remote], or with --url as --ca-file."
            raise self._unavailable(why, hint) from None
        except (OSError, EOFError, http.client.HTTPException) as error:
            if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
                raise self._unavailable("does not speak TLS", "Check its port. It is not the Hub's.") from None
            cause = "it did not answer in time" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
            why = f"cannot be reached: {cause or 'it hung up'}"
            raise self._unavailable(why, "Try again, and tell an administrator if it lasts.") from None
        except (ValueError, asyncio.LimitOverrunError):
            hint = "Check `url` under [remote], and that both ends have the same release of sandbox-kernel."
            raise self._unavailable("gave an answer that cannot be read", hint) from None

    def _unavailable(self, why: str, hint: str) -> SandboxError:
        return SandboxError("engine_unavailable", printable(f"The shared gateway at {self.url} {why}."), hint)


def _status_of(head: bytes) -> int:
    """Return a response's status. Raise ValueError if it is not HTTP, which is a different fault from a hang-up."""
    try:
        return parse_response(head).status_code
    except ConnectionError as error:
        raise ValueError(str(error)) from None


def error_from(failure: Failure) -> SandboxError:
    """Turn a failure that the shared gateway sent into an error that is safe to print."""
    return SandboxError(printable(failure.reason, 40), printable(failure.message, keep="\n"), printable(failure.hint))


@functools.lru_cache(4)
def _context(ca_file: str | None, modified: int) -> ssl.SSLContext:
    """Build a TLS context. `modified` is only part of the cache's key, so that a changed file is read again."""
    return ssl.create_default_context(cafile=ca_file)
