"""What passes between a user's gateway, or an administrator, and a Hub's shared gateway.

Each call is `POST /v1/NAME` over TLS, with JSON both ways and the caller's Hub token as `Authorization: token …`.
A refusal has a status from 400 and the fields of SandboxError. Two calls go on after a status of 101:

  box    lines of BoxEvent, and after the one with `box` in it, the box's own stream
  line   channels, as in wire/mux.py. The user's gateway opens these, each answered by one JSON record:
           dial HOST:PORT   a Dialled, and then the connection's bytes
           usage            a Reading
           kills            how many processes the memory limit has ended
           news             a News whenever there is any
         and `blocked HOST:PORT`, which only says that its own rules refused that.
"""

from typing import Annotated

from msgspec import Meta, Struct

PREFIX = "/v1/"
UPGRADE = "sandbox-stream"
MAX_REQUEST_BYTES = 256 * 1024
MAX_VOLUMES = 256

Key = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,39}\Z")]
Short = Annotated[str, Meta(max_length=300)]


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class ForProfile(Request):
    profile: Short


class Place(Request):
    name: Key
    target: Annotated[str, Meta(max_length=4096)]
    writable: bool


class StartBox(ForProfile):
    """It has no field for a path of the shared gateway's machine."""

    sandbox: Key
    """The caller's own name for it. The same name from another user is another sandbox."""
    image: Short
    command: Annotated[list[Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]], Meta(min_length=1, max_length=32)]
    volumes: Annotated[list[Place], Meta(min_length=1, max_length=MAX_VOLUMES)]
    memory: Annotated[int, Meta(ge=64 << 20)]
    cpus: Annotated[float, Meta(ge=0.01)]
    processes: Annotated[int, Meta(ge=64)]
    gpus: Annotated[int, Meta(ge=0)] = 0


class OfVolumes(Request):
    sandbox: Key
    volumes: Annotated[list[Key], Meta(max_length=MAX_VOLUMES)]


class OfBox(Request):
    box: Key


class Ask(ForProfile):
    rule: Short
    reason: Short


class Asked(Struct):
    is_filed: bool
    """If not, the user's ceiling allows it already."""


class Kept(Struct):
    places: list[str]


class BoxFacts(Struct):
    id: str
    isolation: str
    enforced: list[str]
    process_rlimit: bool
    dies_of_processes: bool
    has_interface: bool
    is_first: bool
    """Whether the sandbox had no volumes there."""


class Failure(Struct):
    reason: str
    message: str
    hint: str


class BoxEvent(Struct, omit_defaults=True):
    progress: str | None = None
    error: Failure | None = None
    box: BoxFacts | None = None


class Dialled(Struct, omit_defaults=True):
    blocked: Failure | None = None
    unreachable: str | None = None
    address: str | None = None
    """Left out where a route or a proxy is in between."""


class Reading(Struct):
    cpu_seconds: float = 0.0
    memory: int = 0
    processes: int | None = None
    estimated: list[str] = []
    is_known: bool = False


class Ending(Struct):
    cause: str | None = None
    stderr: str = ""
    memory_kills: int = 0
    failure: Failure | None = None
    process_refusals: int = 0


class News(Struct, omit_defaults=True):
    has_new_terms: bool = False
    notice: str | None = None
    ending: Ending | None = None


class Among(Request):
    """For an administrator, as is all that follows."""

    user: Short | None = None
    since: Annotated[float, Meta(ge=0, le=1e11)] = 0.0
    after: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    """For the audit: the last `number` of the page before."""


class Stop(Request):
    sandbox: Short | None = None
    user: Short | None = None


class Answer(Request):
    user: Short
    rule: Short


class Running(Struct):
    id: str
    user: str
    group: str
    profile: str
    started: float
    memory: int
    cpu_seconds: float
    connections: int


class Use(Struct):
    user: str
    starts: int
    cpu_seconds: float
    memory_hours: float
    sent: int
    received: int


class Appeal(Struct):
    user: str
    rule: str
    reason: str
    state: str
    time: float
    by: str


class Entry(Struct, kw_only=True):
    """Of the audit. It never holds a header, a path, a query or a body."""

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
