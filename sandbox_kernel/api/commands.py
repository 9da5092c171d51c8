"""The operations that run things in a sandbox, and its variables."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Cause, Text, Timeout
from .operation import Operation

Command = str | Annotated[list[str], Meta(min_length=1)]
Cells = Annotated[int, Meta(ge=1, le=10_000)]
State = Literal["running", "exited", "killed", "timed out", "lost"]
LOGIN = "command -v bash >/dev/null && exec bash; exec /bin/sh"
"""For /bin/sh: becomes the best shell that there is."""


class Start(Addressed, kw_only=True):
    command: Command
    """Text goes to a shell. A list of words is run as it is."""
    cwd: Text | None = None
    """A folder in the sandbox. The workspace by default."""
    env: dict[str, str] = {}
    """Variables for this command alone."""


class Exec(Start, kw_only=True):
    stdin: str = ""
    """Its input."""
    timeout: Timeout = 30.0
    """Seconds, or a time such as 5m. After it the command is killed, and its status is 124."""
    stream: bool = False
    live_input: bool = False


class ExecResult(Struct, kw_only=True):
    stdout: str
    stderr: str
    exit_code: int
    duration: float
    timed_out: bool
    cause: Cause | None = None
    """Why it ended."""
    notices: list[str] = []
    """About the connections that were refused meanwhile, and why it ended unless it exited or timed out."""


class Shell(Addressed, kw_only=True):
    command: list[str] = []
    """bash by default, or sh where there is none."""
    cwd: Text | None = None
    env: dict[str, str] = {}
    term: Text = "xterm-256color"
    rows: Cells = 24
    columns: Cells = 80


class Background(Start, kw_only=True):
    name: Text | None = None
    """What to call the job. It gets a number by default."""


class NameJob(Addressed, kw_only=True):
    job: Text | Annotated[int, Meta(ge=0, le=1 << 53)]
    """Its name or its number."""


class Logs(NameJob, kw_only=True):
    tail: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    """Only this many of the last lines."""
    follow: bool = False
    """Go on until the job ends, or until the timeout."""
    timeout: Timeout = None
    """How long to follow."""
    stream: bool = False


class Kill(NameJob, kw_only=True):
    signal: Literal["TERM", "INT", "HUP", "KILL", "USR1", "USR2"] = "TERM"
    """For its whole process group. KILL follows TERM after 3 s."""


class History(Addressed, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 100
    """Only this many of the latest."""


class Run(Struct, kw_only=True):
    id: int
    kind: Literal["exec", "job", "shell", "code"]
    name: str | None
    command: str
    by: str
    """user, guest, or an agent's name."""
    started: float
    duration: float = 0.0
    state: State = "running"
    exit_code: int | None = None
    cause: Cause | None = None
    """Why it ended. None while it runs, and for code that ran to its end."""
    message: str | None = None
    """The same in words."""


class Runs(Struct):
    runs: list[Run]


class JobLog(Struct):
    job: Run
    output: str
    """stdout and stderr together."""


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


class SetVariables(Addressed, kw_only=True):
    variables: Annotated[dict[str, str], Meta(min_length=1)]
    """The code can read these. A key belongs in a secret."""


class UnsetVariables(Addressed, kw_only=True):
    names: Annotated[list[Text], Meta(min_length=1)]


class Environment(Struct):
    variables: dict[str, str]


EXEC = Operation("exec", Exec, ExecResult, "Run a command, and wait for it.", guest=True, text="command")
SHELL = Operation("shell", Shell, ExecResult, "Open a shell on a terminal.", faces=frozenset({"cli"}))
RUN_CODE = Operation(
    "run-code", RunCode, CodeResult, "Run code in a kernel that keeps its variables.", guest=True, text="code"
)
TERMINATE = Operation("terminate", Addressed, Runs, "Stop the commands and code that are being waited for.", guest=True)
HISTORY = Operation("history", History, Runs, "List the last 100 commands.", guest=True, reads=True)
BG = Operation("bg", Background, Run, "Start a command in the background, as a job.", guest=True, text="command")
PS = Operation("ps", Addressed, Runs, "List the jobs, and what else is running.", guest=True, reads=True)
LOGS = Operation("logs", Logs, JobLog, "Show a job's output.", guest=True, reads=True, positional=("job",))
KILL = Operation("kill", Kill, Run, "Stop a job.", guest=True, positional=("job",))
ENV_SET = Operation(
    "env-set",
    SetVariables,
    Environment,
    "Set variables for all later commands and cells.",
    guest=True,
    positional=("variables",),
)
ENV_UNSET = Operation(
    "env-unset", UnsetVariables, Environment, "Remove variables that were set.", guest=True, positional=("names",)
)
ENV_LIST = Operation("env-list", Addressed, Environment, "List the variables that were set.", guest=True, reads=True)
