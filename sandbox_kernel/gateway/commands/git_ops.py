"""The Git operations. The guest's own git does the work: the host's would run what the repository tells it to."""

import asyncio
import contextlib
import os
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ...api import commands as c
from ...api import commands as s
from ...engines import Mount
from ...errors import SandboxError, suggest
from ...planning.etc import expand_home
from ...policy.folders import within
from ...text import TailBuffer, printable, quoted
from ..box.connection import AgentConnection, Command
from ..box.probes import probe
from ..call import Call, argument, pair
from ..network.network import Network
from . import git, ops
from .history import RunHistory

_NOT_FOUND = 127
_MAX_NAME = 4096
_MAX_OUTPUT = 16 * 1024


class Git:
    def __init__(
        self, call: Call, connection: AgentConnection, command: Command, limit: float | None, path: str | None
    ) -> None:
        self.plan = call.sandbox.feature(Network).plan
        self.variables = dict(git.VARIABLES)
        self.output = ""
        self.notices: list[str] = []
        self._call, self._connection, self._command, self._limit = call, connection, command, limit
        self._folder = posixpath.join(command.cwd, expand_home(path or ""))
        self._if_refused = ""

    @classmethod
    async def start(cls, call: Call, timeout: float | str | None, path: str | None) -> Self:
        limit = ops.seconds(timeout)
        return cls(call, *await ops.prepare(call, c.StartCommand(command=["git"])), limit, path)

    async def describe(self, folder: str | None = None, branch: str | None = None) -> git.State:
        folder = folder or self._folder
        hint = "Give its folder as `path`. If it lies above the workspace, see `workspace_root` in sandbox.toml."
        problem = f"{printable(posixpath.normpath(folder))} is not in a Git repository."
        parts = (await self._ask(git.describe(folder, branch), "/", "no_repository", problem, hint)).split("\0")[:-1]
        if len(parts) == len(git.State._fields) and max(map(len, parts)) <= _MAX_NAME:
            state = git.State(*parts)
            if re.fullmatch(r"([0-9a-f]{40}|[0-9a-f]{64})?", state.commit):
                return state
        raise SandboxError("git_failed", "Git's answer makes no sense.", "See what `git` is in the sandbox.")

    async def writable(self, branch: str | None = None) -> git.State:
        state = await self.describe(branch=branch)
        if state.is_writable:
            return state
        mount = self._mount_of(state.store)
        if mount is None or mount.source not in self.plan.mount_plan.protected:
            hint = 'Clone it to a folder such as /sandbox/home/work, or share it with the mode "rw".'
            raise SandboxError("read_only", printable(f"{state.store} is read-only in the sandbox."), hint)
        tops = (self.plan.workspace.path, *self.plan.mount_plan.exposed)
        entry = os.path.relpath(mount.source, max((top for top in tops if within(mount.source, top)), key=len))
        raise SandboxError(
            "protected",
            printable(f"{state.store} is protected, since Git on the host runs what is in it."),
            printable(f'Work in a clone of it, or put unprotect = ["{entry}"] in sandbox.toml and start again.'),
        )

    async def real_path(self, path: str) -> str:
        argv = git.real_path(posixpath.join(self._folder, path))
        return (await self._ask(argv, "/", "git_failed", "Git does not run.", "See what `git` is there."))[:-1]

    async def address_of(self, remote: str, to_push: bool) -> str:
        problem, hint = f"The repository has no remote {quoted(remote)}.", "Add it with `exec git remote add NAME URL`."
        return (await self._ask(git.address_of(remote, to_push), self._folder, "git_failed", problem, hint)).strip()

    def in_users_folder(self, path: str) -> str | None:
        """Its place on the host, if the guest writes it there directly."""
        mount = self._mount_of(path) if path == posixpath.normpath(path) and "\0" not in path else None
        is_exposed = mount and mount.writable and any(within(mount.source, top) for top in self.plan.mount_plan.exposed)
        return mount.source + path.removeprefix(mount.target) if mount and is_exposed else None

    def log_in(self, address: str, wanted: str | None, remembered: str = "") -> bool:
        """Whether there is a secret to send there."""
        vault = self._call.sandbox.feature(Network).gate.vault
        fitting = git.secrets_for(address, {name: secret.scope for name, secret in vault.secrets.items()})
        if wanted is not None and wanted not in vault.secrets:
            # It is not quoted, since it may be the token itself.
            hint = suggest(wanted, vault.secrets) if vault.secrets else "Add one with `jupyter sandbox secrets set`."
            raise SandboxError("no_secret", "The sandbox has no secret of that name.", hint)
        if wanted is not None and wanted not in fitting:
            hint = "A secret goes only to its own hosts and paths, over https. `secrets list` shows them."
            raise SandboxError("bad_request", f"The secret {wanted} is not for that repository's address.", hint)
        name = wanted or (remembered if remembered in fitting else fitting[0] if len(fitting) == 1 else None)
        self._if_refused = git.how_to_log_in(address, name, fitting, self._call.sandbox.identity.name)
        if name:
            self.variables[git.TOKEN_VARIABLE] = vault.placeholders()[name]
        return bool(name)

    async def run(self, shown: Sequence[str], argv: Sequence[str], stdin: str = "") -> None:
        """`shown` is for the history, and begins with the verb."""
        entry = self._call.sandbox.feature(RunHistory).begin(
            "exec", shlex.join(["git", *shown]), self._call.principal.label
        )
        command, request = self._in(self._folder, argv), c.Exec(command=list(argv), stdin=stdin)
        result = await ops.run_to_end(self._call, self._connection, command, request, entry, self._limit)
        said = result.stderr + result.stdout
        if result.exit_code:
            (tail := TailBuffer()).add(said.replace("\t", "    ").encode())
            reason, hint = git.explain(said, entry.run.state, self._if_refused)
            ending = "failed" if entry.run.state == "exited" else "timed out" if result.timed_out else "was stopped"
            raise SandboxError(
                reason, f"git {shown[0]} {ending}.\n{tail.text()}".strip(), " ".join(result.notices) or hint
            )
        self.output = said if len(said) <= _MAX_OUTPUT else f"…{said[-_MAX_OUTPUT:]}"
        self.notices += result.notices + [git.UNPROTECT] * git.met_protection(said)

    async def _ask(self, argv: Sequence[str], folder: str, reason: str, problem: str, hint: str) -> str:
        answer = await probe(self._connection, self._in(folder, argv))
        if answer.exit_code == _NOT_FOUND:
            hint = "Install it in /usr, name an image that has it, or run `install conda git`."
            raise SandboxError("no_tool", "The sandbox has no git.", hint)
        if answer.exit_code:
            raise SandboxError(reason, f"{problem}\n{answer.complaint}".strip(), hint)
        return answer.text

    def _in(self, folder: str, argv: Sequence[str]) -> Command:
        return replace(self._command.of(argv), cwd=folder, own_env=self.variables)

    def _mount_of(self, path: str) -> Mount | None:
        holding = (mount for mount in self.plan.mount_plan.mounts if within(path, mount.target))
        return max(holding, key=lambda mount: len(mount.target), default=None)


async def clone(call: Call, request: s.GitClone) -> s.Repository:
    url, branch = argument("URL", git.url, request.url), _ref("branch", request.branch)
    path = request.path or argument("URL", git.folder_for, url)
    tool = await Git.start(call, request.timeout, None)
    logs_in = tool.log_in(url, request.secret)
    folder = await tool.real_path(expand_home(path))
    store = tool.in_users_folder(f"{folder}/.git")
    is_new = store and not await asyncio.to_thread(os.path.lexists, store)
    await tool.run(["clone", url, path], git.clone(url, folder, branch, request.shallow, request.secret, logs_in))
    if store and is_new and await asyncio.to_thread(tool.plan.clones.add, store, tool.plan.mount_plan.pins.values()):
        warning = (
            f"The sandbox can write {store} until it ends. Git runs the hooks and settings in there, "
            "so check them before you use Git in that folder yourself."
        )
        tool.notices.append(printable(warning))
    return await _finish(call, tool, "cloned", folder, url=url)


async def checkout(call: Call, request: s.GitCheckout) -> s.Repository:
    branch = argument("branch", git.ref, request.branch)
    tool = await Git.start(call, request.timeout, request.path)
    state, logs_in = await tool.writable(), False
    if not request.create:
        with contextlib.suppress(SandboxError):  # it may have no origin, and need none
            logs_in = tool.log_in(await tool.address_of("origin", to_push=False), None, state.secret)
    await tool.run(["checkout", *["-b"] * request.create, branch], git.checkout(branch, request.create, logs_in))
    return await _finish(call, tool, "checked-out")


async def pull(call: Call, request: s.GitPull) -> s.Repository:
    remote, branch = _ref("remote", request.remote), _ref("branch", request.branch)
    tool = await Git.start(call, request.timeout, request.path)
    state = await tool.writable()
    remote = remote or _remote_of(state)
    logs_in = tool.log_in(await tool.address_of(remote, to_push=False), request.secret, state.secret)
    await tool.run(["pull", remote, *filter(None, [branch])], git.pull(remote, branch, request.rebase, logs_in))
    return await _finish(call, tool, "pulled", remote=remote)


async def commit(call: Call, request: s.GitCommit) -> s.Repository:
    author = argument("author", git.author, request.author) if request.author is not None else {}
    if not request.message.strip():
        raise SandboxError("bad_request", "The commit's message is empty.", "Say what was changed, and why.")
    tool = await Git.start(call, request.timeout, request.path)
    await tool.writable()
    tool.variables |= author
    await tool.run(["commit", *request.files], git.commit(request.files), request.message)
    return await _finish(call, tool, "committed")


async def push(call: Call, request: s.GitPush) -> s.Repository:
    remote, branch = _ref("remote", request.remote), _ref("branch", request.branch)
    tool = await Git.start(call, request.timeout, request.path)
    state = await tool.writable(branch)
    if not (state.branch and state.commit):
        why = f"the branch {quoted(state.branch)} has no commit" if state.branch else "no branch is checked out"
        raise SandboxError("git_failed", f"There is nothing to push: {why}.", "Check a branch out, and commit to it.")
    remote = remote or _remote_of(state)
    logs_in = tool.log_in(await tool.address_of(remote, to_push=True), request.secret, state.secret)
    await tool.run(["push", remote, state.branch], git.push(remote, state.branch, logs_in))
    return await _finish(call, tool, "pushed", of_branch=branch, remote=remote)


def _ref(name: str, given: str | None) -> str | None:
    return None if given is None else argument(name, git.ref, given)


def _remote_of(state: git.State) -> str:
    """A branch may track a local one, or a URL, which could hold a token."""
    try:
        return git.ref(state.remote)
    except ValueError:
        return "origin"


async def _finish(
    call: Call, tool: Git, event: str, folder: str | None = None, of_branch: str | None = None, **details: str
) -> s.Repository:
    state = await tool.describe(folder, of_branch)
    branch, latest = state.branch or None, state.commit or None
    call.record(event, path=state.top, branch=branch, commit=latest, **details)
    return s.Repository(path=state.top, branch=branch, commit=latest, output=tool.output, notices=tool.notices)


HANDLERS = [
    pair(s.GIT_CLONE, clone),
    pair(s.GIT_CHECKOUT, checkout),
    pair(s.GIT_PULL, pull),
    pair(s.GIT_COMMIT, commit),
    pair(s.GIT_PUSH, push),
]
