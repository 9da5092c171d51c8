"""The operations on kernels: running code in one, and those that only a notebook's provisioner calls."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Cause, HostPath, Nothing, Port, Text, Timeout
from .operation import PRIVATE, Operation

BAD_SETTINGS = ("bad_settings", "unknown_profile")
"""The error reasons that do not stop a restart. The kernel then uses the last settings that worked."""


class MoveNotebook(Addressed, kw_only=True):
    folder: HostPath
    """The folder that the notebook has been moved to."""


MOVE_NOTEBOOK = Operation(
    "move-notebook", MoveNotebook, Nothing, "Use another folder at the kernel's next start.", faces=PRIVATE
)
RELEASE_SOCKETS = Operation(
    "release-sockets", Addressed, Nothing, "Stop listening for Jupyter until a kernel runs again.", faces=PRIVATE
)


class RunCode(Addressed, kw_only=True):
    code: str
    """The code to run. Variables and imports last from one call to the next."""
    language: Literal["python", "javascript", "typescript"] = "python"
    """The language of the code. JavaScript and TypeScript share one Deno kernel."""
    timeout: Timeout = 30.0
    """The time limit, in seconds or as a time such as 5m. After it, the code is interrupted."""
    kernel: Literal["auto", "own", "notebook"] = "auto"
    """The kernel to use. With `auto`, Python runs in the notebook's kernel if the sandbox has one."""


class CodeError(Struct):
    """An exception that the code raised."""

    name: str
    value: str
    traceback: str


class CodeResult(Struct, kw_only=True):
    """The result of running code in a kernel."""

    stdout: str
    stderr: str
    text: str | None
    """The value of the last expression."""
    outputs: list[dict[str, Any]]
    """Everything that was displayed, and the last value, each by MIME type. Images are in Base64. Nothing is
    filtered."""
    error: CodeError | None
    duration: float
    timed_out: bool
    cause: Cause | None = None
    """Why the code was stopped or its kernel ended. None if the code ran to its end, even with an exception."""
    notices: list[str]


RUN_CODE = Operation(
    "run-code", RunCode, CodeResult, "Run code in a kernel that keeps its variables.", guest=True, text="code"
)

RECONNECT_SECONDS = 0.3
"""How long ZeroMQ clients need to reconnect after a restart has bound new sockets. They miss earlier output."""


class ConnectionInfo(Struct, kw_only=True):
    """The sockets that Jupyter connects to. The fields are the keys of a connection file."""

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
    is_restart: bool = False
    """True if clients were connected to an earlier kernel at these sockets."""


class SignalKernel(Addressed, kw_only=True):
    signal: Annotated[int, Meta(ge=1, le=64)]


class KernelExit(Struct):
    exit_code: int


RUN_KERNEL = Operation("run-kernel", RunKernel, KernelExit, "Run a kernel until it exits.", faces=PRIVATE)

SIGNAL_KERNEL = Operation("signal-kernel", SignalKernel, Nothing, "Signal a sandbox's kernel.", faces=PRIVATE)
