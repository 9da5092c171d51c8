"""The field types and the messages that several features share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z")]
HostPath = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z", extra={"host_path": True})]
"""A path on the gateway's machine. The client makes it absolute. An MCP client or a REST caller may give only a path
inside its roots."""
Timeout = Annotated[float, Meta(gt=0)] | Text | None
"""A number of seconds, a time such as "5m", or None for no limit."""
Port = Annotated[int, Meta(ge=1, le=65535)]
Cause = Literal["exit", "signal", "crash", "memory", "timeout", "lifetime", "requested", "destroyed", "stopped"]
"""The reason that something ended. `stopped` means by the gateway or the engine, as for a quota or a full disk."""

PRIVATE_FIELDS = frozenset({"caller", "front", "kernel_id", "overrides", "program", "stream", "live_input", "dump"})
"""The request fields that a face fills in itself, and never offers to its caller.

With `stream`, output is sent as events and is left out of the reply.
"""


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    """The base of every request. An unknown field is an error."""


class Addressed(Request, kw_only=True):
    """A request about one sandbox."""

    sandbox: Text | None = None
    """The sandbox's name, its id or its kernel's id. Code inside a sandbox leaves this out."""


class Caller(Request, kw_only=True):
    """A client's environment. The gateway uses only this, and inherits nothing from the process that started it."""

    python: str
    home: str
    umask: int
    settings: list[str]
    """The paths where sandbox.toml may be, weakest first."""
    required_settings: str | None
    """The settings file that the user named, if any. It must exist."""
    jupyter_runtime: str
    jupyter_folders: list[str]
    """Jupyter's data and configuration folders."""
    variables: dict[str, str]
    secrets: dict[str, str] = {}
    """The values of the secrets that come from the client's environment or from a command, by secret name."""


class Program(Request, kw_only=True):
    """A kernel other than the built-in one, as its kernelspec describes it."""

    argv: Annotated[list[str], Meta(min_length=1)]
    env: dict[str, str] = {}
    resource_dir: str | None = None
    activate: bool = False
    """Include the user's own variables and scripts when the conda environment is activated, and not only those of
    its packages."""


class HistoricalRequest(Addressed, kw_only=True):
    """A request about records that outlast a sandbox. It may name a sandbox that has ended."""

    folder: HostPath | None = None
    """A workspace folder to ask about, instead of a sandbox."""


class Nothing(Struct):
    """The reply of an operation that has no result."""


class MountInfo(Struct):
    """A folder, a file or a volume that is shared with a sandbox."""

    source: str
    target: str
    mode: str


class Event(Struct, omit_defaults=True):
    """One line that the gateway sends while a call is still running."""

    progress: str | None = None
    stdout: bytes | None = None
    stderr: bytes | None = None
    ready: bool = False
    """True once the kernel answers, or once the caller may send input."""
    done: int | None = None
    """The bytes transferred so far, for a progress bar."""
    total: int | None = None
    """The bytes to transfer in all."""
    item: Any = None
    """One item of an open-ended series, such as a sandbox's events."""
