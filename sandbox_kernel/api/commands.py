"""The operations that run programs in a sandbox: commands, jobs, installs and Git, and their environment variables."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .messages import Addressed, Cause, Text, Timeout
from .operation import PRIVATE, Operation

Command = str | Annotated[list[str], Meta(min_length=1)]
TerminalSize = Annotated[int, Meta(ge=1, le=10_000)]
RunState = Literal["running", "exited", "killed", "timed out", "lost"]
EXEC_BEST_SHELL = "command -v bash >/dev/null && exec bash; exec /bin/sh"
"""A script for /bin/sh that replaces itself with bash, if there is one."""


class StartCommand(Addressed, kw_only=True):
    command: Command
    """The command to run. Text goes to a shell, and a list of words is run directly."""
    cwd: Text | None = None
    """The folder in the sandbox to run in. The default is the workspace."""
    env: dict[str, str] = {}
    """Environment variables for this command only."""


class Exec(StartCommand, kw_only=True):
    stdin: str = ""
    """The text to give the command as its input."""
    timeout: Timeout = 30.0
    """The time limit, in seconds or as a time such as 5m. After it, the command is killed with status 124."""
    stream: bool = False
    live_input: bool = False


class ExecResult(Struct, kw_only=True):
    """The output and the exit status of a command."""

    stdout: str
    stderr: str
    exit_code: int
    duration: float
    timed_out: bool
    cause: Cause | None = None
    """Why the command ended."""
    notices: list[str] = []
    """Messages about the connections that were refused while it ran, and about any end other than an exit or a
    timeout."""


class Shell(Addressed, kw_only=True):
    command: list[str] = []
    """The program to run. The default is bash, or sh if there is no bash."""
    cwd: Text | None = None
    """The folder in the sandbox to start in. The default is the workspace."""
    env: dict[str, str] = {}
    """Environment variables for this shell only."""
    term: Text = "xterm-256color"
    """The terminal's type, for TERM."""
    rows: TerminalSize = 24
    """The terminal's height, in lines."""
    columns: TerminalSize = 80
    """The terminal's width, in characters."""


class StartJob(StartCommand, kw_only=True):
    name: Text | None = None
    """The job's name. By default the job has only a number."""


class JobRequest(Addressed, kw_only=True):
    job: Text | Annotated[int, Meta(ge=0, le=1 << 53)]
    """The job's name or number."""


class Logs(JobRequest, kw_only=True):
    tail: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    """Show only this many of the last lines."""
    follow: bool = False
    """Keep showing output until the job ends or the timeout passes."""
    timeout: Timeout = None
    """How long to follow, in seconds or as a time such as 5m."""
    stream: bool = False


class Kill(JobRequest, kw_only=True):
    signal: Literal["TERM", "INT", "HUP", "KILL", "USR1", "USR2"] = "TERM"
    """The signal to send to the job's whole process group. TERM is followed by KILL after 3 s."""


class ListHistory(Addressed, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 100
    """List only this many of the latest commands."""


class Run(Struct, kw_only=True):
    """One command, job, shell or piece of code that runs, or has run, in a sandbox."""

    id: int
    kind: Literal["exec", "job", "shell", "code"]
    name: str | None
    command: str
    by: str
    """Who started the run: `user`, `guest` or an AI agent's name."""
    started: float
    duration: float = 0.0
    state: RunState = "running"
    exit_code: int | None = None
    cause: Cause | None = None
    """Why the run ended. None while it runs, and for code that ran to its end."""
    message: str | None = None
    """The cause in words."""


class Runs(Struct):
    runs: list[Run]


class JobLog(Struct):
    job: Run
    output: str
    """The job's stdout and stderr together."""


class SetVariables(Addressed, kw_only=True):
    variables: Annotated[dict[str, str], Meta(min_length=1)]
    """The environment variables to set. The code can read them, so use a secret for a key."""


class UnsetVariables(Addressed, kw_only=True):
    names: Annotated[list[Text], Meta(min_length=1)]
    """The names of the environment variables to remove."""


class Environment(Struct):
    """The environment variables that have been set for a sandbox."""

    variables: dict[str, str]


EXEC = Operation("exec", Exec, ExecResult, "Run a command, and wait for it.", guest=True, text="command")
SHELL = Operation("shell", Shell, ExecResult, "Open a shell on a terminal.", faces=frozenset({"cli"}))
TERMINATE = Operation(
    "terminate", Addressed, Runs, "Stop all commands and code that run in the foreground.", guest=True
)
HISTORY = Operation("history", ListHistory, Runs, "List the last 100 commands.", guest=True, reads=True)
BG = Operation("bg", StartJob, Run, "Start a command in the background, as a job.", guest=True, text="command")
PS = Operation("ps", Addressed, Runs, "List the jobs and everything else that is running.", guest=True, reads=True)
LOGS = Operation("logs", Logs, JobLog, "Show a job's output.", guest=True, reads=True, positional=("job",))
KILL = Operation("kill", Kill, Run, "Stop a job.", guest=True, positional=("job",))
ENV_SET = Operation(
    "env-set",
    SetVariables,
    Environment,
    "Set environment variables for all later commands and cells.",
    guest=True,
    positional=("variables",),
)
ENV_UNSET = Operation(
    "env-unset",
    UnsetVariables,
    Environment,
    "Remove environment variables that were set.",
    guest=True,
    positional=("names",),
)
ENV_LIST = Operation(
    "env-list", Addressed, Environment, "List the environment variables that were set.", guest=True, reads=True
)


SFTP = Operation("sftp", Addressed, ExecResult, "Run an SFTP server in a sandbox.", faces=PRIVATE)


ManagerName = Literal["pip", "npm", "cargo", "conda", "apt", "apk"]


class Install(Addressed, kw_only=True):
    manager: ManagerName
    """The package manager. apt and apk need a named image, and restart the sandbox with its files and variables."""
    packages: Annotated[list[Text], Meta(min_length=1, max_length=500)]
    """The packages, in the manager's own syntax, such as numpy>=2 or left-pad@1. Options are not allowed."""
    timeout: Timeout = 900.0
    """The time limit, in seconds or as a time such as 5m. After it, the manager is killed with status 124."""
    stream: bool = False


class GitRequest(Addressed, kw_only=True):
    timeout: Timeout = 600.0
    """The time limit, in seconds or as a time such as 5m."""


class GitClone(GitRequest, kw_only=True):
    url: Text
    """The repository: an https URL with no password in it, or a folder in the sandbox."""
    path: Text | None = None
    """The folder to clone into. The default is one in the workspace that is named after the repository."""
    branch: Text | None = None
    """The branch or tag to check out."""
    shallow: bool = False
    """Fetch only the latest commit."""
    secret: Text | None = None
    """The name of the secret that holds the token. The default is the secret for the URL's host."""


class RepositoryRequest(GitRequest, kw_only=True):
    path: Text | None = None
    """The repository's folder. The default is the workspace."""


class GitCheckout(RepositoryRequest, kw_only=True):
    branch: Text
    """The branch, tag or commit to switch to."""
    create: bool = False
    """Create a new branch with that name."""


class GitRemoteRequest(RepositoryRequest, kw_only=True):
    remote: Text | None = None
    """The remote's name. The default is the branch's own remote, or origin."""
    secret: Text | None = None
    """The name of the secret that holds the token. The default is the secret for the remote's host."""


class GitPull(GitRemoteRequest, kw_only=True):
    branch: Text | None = None
    """The remote's branch to pull. The default is the tracked branch."""
    rebase: bool = False
    """Put your commits on top of the remote's, instead of merging."""


class GitPush(GitRemoteRequest, kw_only=True):
    branch: Text | None = None
    """The branch to push. The default is the current branch."""


class GitCommit(RepositoryRequest, kw_only=True):
    message: Annotated[str, Meta(max_length=65_536, pattern=r"\A[^\x00]*\Z")]
    """The commit message."""
    files: Annotated[list[Text], Meta(max_length=1000)] = []
    """Commit only these files or folders, relative to `path`. The default is every change, including new files."""
    author: Text | None = None
    """The author, such as Ada <ada@example.org>. The default is Git's own setting, or else Sandbox."""


class Repository(Struct, kw_only=True):
    """The state of a repository after a Git operation."""

    path: str
    """The repository's top folder in the sandbox."""
    branch: str | None
    """The current branch, or None if a tag or a commit is checked out."""
    commit: str | None
    """The full id of the branch's latest commit, or None if it has no commit yet."""
    output: str
    """What Git printed."""
    notices: list[str] = []
    """Messages about the connections that were refused while Git ran."""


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
GIT_PULL = Operation("git-pull", GitPull, Repository, "Pull commits from a remote.", guest=True)
GIT_COMMIT = Operation("git-commit", GitCommit, Repository, "Commit changes.", guest=True, text="message")
GIT_PUSH = Operation("git-push", GitPush, Repository, "Push a branch, and track it from then on.", guest=True)
