"""The operations that run things in a sandbox, and its variables."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Cause, Text, Timeout
from .operation import PRIVATE, Operation

Command = str | Annotated[list[str], Meta(min_length=1)]
TerminalSize = Annotated[int, Meta(ge=1, le=10_000)]
RunState = Literal["running", "exited", "killed", "timed out", "lost"]
EXEC_BEST_SHELL = "command -v bash >/dev/null && exec bash; exec /bin/sh"
"""For /bin/sh: becomes the best shell that there is."""


class StartCommand(Addressed, kw_only=True):
    command: Command
    """Text goes to a shell. A list of words is run as it is."""
    cwd: Text | None = None
    """A folder in the sandbox. The workspace by default."""
    env: dict[str, str] = {}
    """Variables for this command alone."""


class Exec(StartCommand, kw_only=True):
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
    rows: TerminalSize = 24
    columns: TerminalSize = 80


class StartJob(StartCommand, kw_only=True):
    name: Text | None = None
    """What to call the job. It gets a number by default."""


class JobRequest(Addressed, kw_only=True):
    job: Text | Annotated[int, Meta(ge=0, le=1 << 53)]
    """Its name or its number."""


class Logs(JobRequest, kw_only=True):
    tail: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    """Only this many of the last lines."""
    follow: bool = False
    """Go on until the job ends, or until the timeout."""
    timeout: Timeout = None
    """How long to follow."""
    stream: bool = False


class Kill(JobRequest, kw_only=True):
    signal: Literal["TERM", "INT", "HUP", "KILL", "USR1", "USR2"] = "TERM"
    """For its whole process group. KILL follows TERM after 3 s."""


class ListHistory(Addressed, kw_only=True):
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
    state: RunState = "running"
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


class SetVariables(Addressed, kw_only=True):
    variables: Annotated[dict[str, str], Meta(min_length=1)]
    """The code can read these. A key belongs in a secret."""


class UnsetVariables(Addressed, kw_only=True):
    names: Annotated[list[Text], Meta(min_length=1)]


class Environment(Struct):
    variables: dict[str, str]


EXEC = Operation("exec", Exec, ExecResult, "Run a command, and wait for it.", guest=True, text="command")
SHELL = Operation("shell", Shell, ExecResult, "Open a shell on a terminal.", faces=frozenset({"cli"}))
TERMINATE = Operation("terminate", Addressed, Runs, "Stop the commands and code that are being waited for.", guest=True)
HISTORY = Operation("history", ListHistory, Runs, "List the last 100 commands.", guest=True, reads=True)
BG = Operation("bg", StartJob, Run, "Start a command in the background, as a job.", guest=True, text="command")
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


SFTP = Operation("sftp", Addressed, ExecResult, "Run an SFTP server in a sandbox.", faces=PRIVATE)


ManagerName = Literal["pip", "npm", "cargo", "conda", "apt", "apk"]


class Install(Addressed, kw_only=True):
    manager: ManagerName
    """apt and apk need a named image. They restart the sandbox, with its files and variables."""
    packages: Annotated[list[Text], Meta(min_length=1, max_length=500)]
    """As that manager writes them, such as numpy>=2 or left-pad@1. No options."""
    timeout: Timeout = 900.0
    """Seconds, or a time such as 5m. After it the manager is killed, and its status is 124."""
    stream: bool = False


class GitRequest(Addressed, kw_only=True):
    timeout: Timeout = 600.0
    """Seconds, or a time such as 5m."""


class GitClone(GitRequest, kw_only=True):
    url: Text
    """An https URL with no password in it, or a folder in the sandbox."""
    path: Text | None = None
    """Where to put it. By default a folder of the repository's name, in the workspace."""
    branch: Text | None = None
    """A branch or a tag."""
    shallow: bool = False
    """Only the latest commit."""
    secret: Text | None = None
    """The name of the secret that holds the token. By default, the one for the URL's host."""


class RepositoryRequest(GitRequest, kw_only=True):
    path: Text | None = None
    """The repository's folder. The workspace by default."""


class GitCheckout(RepositoryRequest, kw_only=True):
    branch: Text
    """A branch, a tag or a commit."""
    create: bool = False
    """Make a new branch of that name."""


class GitRemoteRequest(RepositoryRequest, kw_only=True):
    remote: Text | None = None
    """A remote's name. By default the branch's own, or origin."""
    secret: Text | None = None
    """The name of the secret that holds the token. By default, the one for the remote's host."""


class GitPull(GitRemoteRequest, kw_only=True):
    branch: Text | None = None
    """The remote's branch. By default, the one that is tracked."""
    rebase: bool = False
    """Put your commits on top of theirs, rather than merge."""


class GitPush(GitRemoteRequest, kw_only=True):
    branch: Text | None = None
    """The current one by default."""


class GitCommit(RepositoryRequest, kw_only=True):
    message: Annotated[str, Meta(max_length=65_536, pattern=r"\A[^\x00]*\Z")]
    """What was changed, and why."""
    files: Annotated[list[Text], Meta(max_length=1000)] = []
    """Only these files or folders, from `path`. By default every change, with new files."""
    author: Text | None = None
    """Such as Ada <ada@example.org>. By default Git's own setting, or else Sandbox."""


class Repository(Struct, kw_only=True):
    path: str
    """Its top folder, in the sandbox."""
    branch: str | None
    """None if a tag or a commit is checked out."""
    commit: str | None
    """The full id of the branch's latest. None if there is none yet."""
    output: str
    """What Git said."""
    notices: list[str] = []
    """About the connections that were refused meanwhile."""


INSTALL = Operation(
    "install",
    Install,
    ExecResult,
    "Install packages with pip, npm, cargo, conda, apt or apk.",
    guest=True,
    positional=("manager", "packages"),
)
GIT_CLONE = Operation("git-clone", GitClone, Repository, "Clone a repository.", guest=True, positional=("url", "path"))
GIT_CHECKOUT = Operation(
    "git-checkout", GitCheckout, Repository, "Switch to a branch, or create one.", guest=True, positional=("branch",)
)
GIT_PULL = Operation("git-pull", GitPull, Repository, "Bring in a remote's commits.", guest=True)
GIT_COMMIT = Operation("git-commit", GitCommit, Repository, "Commit changes.", guest=True, text="message")
GIT_PUSH = Operation("git-push", GitPush, Repository, "Push a branch, and track it from then on.", guest=True)
