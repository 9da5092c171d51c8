"""The operations for setting a sandbox up: packages and Git."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .commands import ExecResult
from .messages import Addressed, Text, Timeout
from .operation import Operation

Manager = Literal["pip", "npm", "cargo", "conda", "apt", "apk"]


class Install(Addressed, kw_only=True):
    manager: Manager
    """apt and apk need a named image. They restart the sandbox, with its files and variables."""
    packages: Annotated[list[Text], Meta(min_length=1, max_length=500)]
    """As that manager writes them, such as numpy>=2 or left-pad@1. No options."""
    timeout: Timeout = 900.0
    """Seconds, or a time such as 5m. After it the manager is killed, and its status is 124."""
    stream: bool = False


class Git(Addressed, kw_only=True):
    timeout: Timeout = 600.0
    """Seconds, or a time such as 5m."""


class GitClone(Git, kw_only=True):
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


class InRepository(Git, kw_only=True):
    path: Text | None = None
    """The repository's folder. The workspace by default."""


class GitCheckout(InRepository, kw_only=True):
    branch: Text
    """A branch, a tag or a commit."""
    create: bool = False
    """Make a new branch of that name."""


class WithRemote(InRepository, kw_only=True):
    remote: Text | None = None
    """A remote's name. By default the branch's own, or origin."""
    secret: Text | None = None
    """The name of the secret that holds the token. By default, the one for the remote's host."""


class GitPull(WithRemote, kw_only=True):
    branch: Text | None = None
    """The remote's branch. By default, the one that is tracked."""
    rebase: bool = False
    """Put your commits on top of theirs, rather than merge."""


class GitPush(WithRemote, kw_only=True):
    branch: Text | None = None
    """The current one by default."""


class GitCommit(InRepository, kw_only=True):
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
