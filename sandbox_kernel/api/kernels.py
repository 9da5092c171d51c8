"""Operations that only a kernel's provisioner calls, between the kernel's starts."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Cause, HostPath, Nothing, Port, Text, Timeout
from .operation import PRIVATE, Operation

BAD_SETTINGS = ("bad_settings", "unknown_profile")
"""The errors in spite of which a kernel restarts, on the last settings that worked."""


class MoveNotebook(Addressed, kw_only=True):
    folder: HostPath
    """Where the notebook now is."""


MOVE_NOTEBOOK = Operation(
    "move-notebook", MoveNotebook, Nothing, "Have a kernel's next start use another folder.", faces=PRIVATE
)
RELEASE_SOCKETS = Operation(
    "release-sockets", Addressed, Nothing, "Stop listening for Jupyter until a kernel runs again.", faces=PRIVATE
)


class RunCode(Addressed, kw_only=True):
    code: str
    """Variables and imports last from one call to the next."""
    language: Literal["python", "javascript", "typescript"] = "python"
    """JavaScript and TypeScript share a kernel, which is Deno's."""
    timeout: Timeout = 30.0
    """Seconds, or a time such as 5m. After it the code is interrupted."""
    kernel: Literal["auto", "own", "notebook"] = "auto"
    """By default, Python runs in the notebook's kernel if the sandbox has one."""


class CodeError(Struct):
    name: str
    value: str
    traceback: str


class CodeResult(Struct, kw_only=True):
    stdout: str
    stderr: str
    text: str | None
    """The value of the last expression."""
    outputs: list[dict[str, Any]]
    """Each thing that was displayed, and that value, by MIME type. Images are in Base64. Nothing is filtered."""
    error: CodeError | None
    duration: float
    timed_out: bool
    cause: Cause | None = None
    """Why the code was stopped, or its kernel ended. None if it ran to its end, with or without an exception."""
    notices: list[str]


RUN_CODE = Operation(
    "run-code", RunCode, CodeResult, "Run code in a kernel that keeps its variables.", guest=True, text="code"
)


class ConnectionInfo(Struct, kw_only=True):
    """Where and how Jupyter connects. These are the keys of a connection file."""

    ip: str
    shell_port: Port
    iopub_port: Port
    stdin_port: Port
    control_port: Port
    hb_port: Port
    transport: Literal["tcp", "ipc"] = "tcp"
    key: str = ""
    signature_scheme: str = "hmac-sha256"
    curve_publickey: str | None = None
    curve_secretkey: str | None = None


class RunKernel(Addressed, kw_only=True):
    sockets: ConnectionInfo
    arguments: list[str] = []
    session_name: str | None = None
    notices: list[Text] = []


class SignalKernel(Addressed, kw_only=True):
    signal: Annotated[int, Meta(ge=1, le=64)]


class KernelExit(Struct):
    exit_code: int


RUN_KERNEL = Operation("run-kernel", RunKernel, KernelExit, "Run a kernel until it exits.", faces=PRIVATE)

SIGNAL_KERNEL = Operation("signal-kernel", SignalKernel, Nothing, "Signal a sandbox's kernel.", faces=PRIVATE)
