"""The requests and replies of the gateway's operations."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z")]
HostPath = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z", extra={"host_path": True})]
"""On the gateway's machine. A client makes it absolute. For an agent or REST it must lie within their roots."""
Timeout = Annotated[float, Meta(gt=0)] | Text | None
Port = Annotated[int, Meta(ge=1, le=65535)]
Cause = Literal["exit", "signal", "crash", "memory", "timeout", "lifetime", "requested", "destroyed", "stopped"]
"""Why something ended. `stopped` is by the gateway or the engine, as for a quota or a full disk."""

PRIVATE_FIELDS = frozenset({"caller", "front", "kernel_id", "overrides", "program", "stream", "live_input", "dump"})
"""A face fills these in, and offers them to nobody. `stream` sends output as events, and leaves it out of the reply."""


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Addressed(Request, kw_only=True):
    sandbox: Text | None = None
    """A name, an id or a kernel's id. A guest leaves it out."""


class Caller(Request, kw_only=True):
    """All that the gateway knows of a client's surroundings. It inherits nothing from its own starter."""

    python: str
    home: str
    umask: int
    settings: list[str]
    """Where sandbox.toml may be, weakest first."""
    required_settings: str | None
    """The one of those that the user named, and which must therefore exist."""
    jupyter_runtime: str
    jupyter_folders: list[str]
    """Jupyter's data and configuration folders."""
    variables: dict[str, str]
    secrets: dict[str, str] = {}
    """The values of those that come from its variables or from a command, by the secret's name."""


class Program(Request, kw_only=True):
    """A kernel other than the built-in one, from its kernelspec."""

    argv: Annotated[list[str], Meta(min_length=1)]
    env: dict[str, str] = {}
    resource_dir: str | None = None
    activate: bool = False
    """Whether its conda environment's activation includes what the user added, besides what its packages did."""


class HistoricalRequest(Addressed, kw_only=True):
    """About something that outlasts a sandbox, which may therefore be one that has ended."""

    folder: HostPath | None = None
    """Instead of a sandbox."""


class Nothing(Struct):
    pass


class MountInfo(Struct):
    source: str
    target: str
    mode: str


class Event(Struct, omit_defaults=True):
    """One line of a reply that is still under way."""

    progress: str | None = None
    stdout: bytes | None = None
    stderr: bytes | None = None
    ready: bool = False
    """The kernel answers, or input may be sent."""
    done: int | None = None
    total: int | None = None
    """Bytes, for a progress bar."""
    item: Any = None
    """One of a series that has no end, such as events."""
