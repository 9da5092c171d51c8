"""The Git operations. They run the guest's git, since the host's would run whatever the repository tells it to."""

import asyncio
import contextlib
import logging
import os
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ...api import commands as c
from ...errors import SandboxError, suggest
from ...planning.etc import expand_home
from ...policy.folders import within
from ...policy.values import argument
from ...text import TailBuffer, printable, quoted
from ..box.connection import AgentConnection, Command, probe
from ..call import Call, pair
from ..files.host_access import mount_holding
from ..network.network import Network
from . import git, ops

log = logging.getLogger(__name__)

_NOT_FOUND = 127
_MAX_NAME = 4096
_MAX_OUTPUT = 16 * 1024
_CHECK_GIT = "Check which program `git` is in the sandbox."


class GitRunner:
    """Runs the Git commands of one operation in the guest, and collects their output and notices."""

    def __init__(
        self, call: Call, connection: AgentConnection, command: Command, limit: float | None, path: str | None
    ) -> None:
        self.plan = call.sandbox.feature(Network).plan
        self.variables = dict(git.VARIABLES)
        self.output = ""
        self.notices: list[str] = []
        self._call = call
        self._connection = connection
        self._command = command
        self._limit = limit
        self._folder = posixpath.join(command.cwd, expand_home(path or ""))
        self._login_hint = ""

    @classmethod
    async def start(cls, call: Call, timeout: float | str | None, path: str | None) -> Self:
        limit = ops.seconds(timeout)
        return cls(call, *await ops.prepare(call, c.StartCommand(command=["git"])), limit, path)

    async def describe(self, folder: str | None = None, branch: str | None = None) -> git.State:
        """Read a repository's state. The answer comes from the guest, so it is checked."""
        folder = folder or self._folder
        hint = "Give its folder as `path`. If it lies above the workspace, see `workspace_root` in sandbox.toml."
        problem = f"{printable(posixpath.normpath(folder))} is not in a Git repository."
        parts = (await self._query(git.describe(folder, branch), "/", "no_repository", problem, hint)).split("\0")[:-1]
        if len(parts) == len(git.State._fields) and max(map(len, parts)) <= _MAX_NAME:
            state = git.State(*parts)
            if re.fullmatch(r"([0-9a-f]{40}|[0-9a-f]{64})?", state.commit):
                return state
        raise SandboxError("git_failed", "Git gave an answer that cannot be read.", _CHECK_GIT)

    async def writable(self, branch: str | None = None) -> git.State:
        """Read the repository's state. Raise SandboxError, with the fix, if the guest cannot write the repository."""
        state = await self.describe(branch=branch)
        if state.is_writable:
            return state
        mount = mount_holding(state.store, self.plan.mount_plan.mounts)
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
        return (await self._query(argv, "/", "git_failed", "Git does not run.", _CHECK_GIT))[:-1]

    async def address_of(self, remote: str, to_push: bool) -> str:
        problem = f"The repository has no remote {quoted(remote)}."
        hint = "Add it with `exec git remote add NAME URL`."
        return (await self._query(git.address_of(remote, to_push), self._folder, "git_failed", problem, hint)).strip()

    def host_path_of(self, path: str) -> str | None:
        """Return where a guest's path is on the host, if the guest writes there directly."""
        if path != posixpath.normpath(path) or "\0" in path:
            return None
        mount = mount_holding(path, self.plan.mount_plan.mounts)
        is_exposed = mount and mount.writable and any(within(mount.source, top) for top in self.plan.mount_plan.exposed)
        return mount.source + path.removeprefix(mount.target) if mount and is_exposed else None

    def choose_secret(self, address: str, requested: str | None, remembered: str = "") -> bool:
        """Choose the secret to send to an address. Return True if there is one.

        `requested` is the secret that the caller named, and `remembered` the one that the repository was cloned with.
        """
        vault = self._call.sandbox.feature(Network).gate.vault
        matching = git.secrets_for(address, {name: secret.scope for name, secret in vault.secrets.items()})
        if requested is not None and requested not in vault.secrets:
            # The name is not quoted, since the caller may have given the token itself.
            hint = suggest(requested, vault.secrets) if vault.secrets else "Add one with `jupyter sandbox secrets set`."
            raise SandboxError("no_secret", "The sandbox has no secret of that name.", hint)
        if requested is not None and requested not in matching:
            hint = "A secret goes only to its own hosts and paths, over https. `secrets list` shows them."
            raise SandboxError("bad_request", f"The secret {requested} is not for that repository's address.", hint)
        name = requested
        if not name and remembered in matching:
            name = remembered
        elif not name and len(matching) == 1:
            name = matching[0]
        self._login_hint = git.how_to_log_in(address, name, matching, self._call.sandbox.identity.name)
        log.debug("Git logs in with %s; %d secrets match the address", "a secret" if name else "none", len(matching))
        if name:
            self.variables[git.TOKEN_VARIABLE] = vault.placeholders()[name]
        return bool(name)

    async def run(self, shown: Sequence[str], argv: Sequence[str], stdin: str = "") -> None:
        """Run a Git command, and raise SandboxError if it fails. `shown` is the words after "git" in the history."""
        record = ops.begin(self._call, "exec", shlex.join(["git", *shown]))
        command = self._command_in(self._folder, argv)
        request = c.Exec(command=list(argv), stdin=stdin)
        result = await ops.run_to_end(self._call, self._connection, command, request, record, self._limit)
        output = result.stderr + result.stdout
        if result.exit_code:
            tail = TailBuffer()
            tail.add(output.replace("\t", "    ").encode())
            reason, hint = git.explain(output, record.run.state, self._login_hint)
            ending = {"exited": "failed", "timed out": "timed out"}.get(record.run.state, "was stopped")
            raise SandboxError(
                reason, f"git {shown[0]} {ending}.\n{tail.text()}".strip(), " ".join(result.notices) or hint
            )
        self.output = output if len(output) <= _MAX_OUTPUT else f"…{output[-_MAX_OUTPUT:]}"
        self.notices += result.notices
        if git.hit_protected_file(output):
            self.notices.append(git.UNPROTECT)

    async def _query(self, argv: Sequence[str], folder: str, reason: str, problem: str, hint: str) -> str:
        result = await probe(self._connection, self._command_in(folder, argv))
        if result.exit_code == _NOT_FOUND:
            hint = "Install it in /usr, name an image that has it, or run `install conda git`."
            raise SandboxError("no_tool", "The sandbox has no git.", hint)
        if result.exit_code:
            raise SandboxError(reason, f"{problem}\n{result.stderr}".strip(), hint)
        return result.stdout

    def _command_in(self, folder: str, argv: Sequence[str]) -> Command:
        return replace(self._command.with_argv(argv), cwd=folder, own_env=self.variables)


async def clone(call: Call, request: c.GitClone) -> c.Repository:
    url = argument("URL", git.url, request.url)
    branch = _ref("branch", request.branch)
    path = request.path or argument("URL", git.folder_for, url)
    runner = await GitRunner.start(call, request.timeout, None)
    with_login = runner.choose_secret(url, request.secret)
    folder = await runner.real_path(expand_home(path))
    store = runner.host_path_of(f"{folder}/.git")
    is_new = store and not await asyncio.to_thread(os.path.lexists, store)
    await runner.run(["clone", url, path], git.clone(url, folder, branch, request.shallow, request.secret, with_login))
    if (
        store
        and is_new
        and await asyncio.to_thread(runner.plan.clones.add, store, runner.plan.mount_plan.pins.values())
    ):
        warning = (
            f"The sandbox can write {store} until it ends. Git runs the hooks and settings in there, "
            "so check them before you use Git in that folder yourself."
        )
        runner.notices.append(printable(warning))
    return await _finish(call, runner, "cloned", folder, url=url)


async def checkout(call: Call, request: c.GitCheckout) -> c.Repository:
    branch = argument("branch", git.ref, request.branch)
    runner = await GitRunner.start(call, request.timeout, request.path)
    state = await runner.writable()
    with_login = False
    if not request.create:
        with contextlib.suppress(SandboxError):  # a repository with no origin needs no login
            with_login = runner.choose_secret(await runner.address_of("origin", to_push=False), None, state.secret)
    shown = ["checkout", "-b", branch] if request.create else ["checkout", branch]
    await runner.run(shown, git.checkout(branch, request.create, with_login))
    return await _finish(call, runner, "checked-out")


async def pull(call: Call, request: c.GitPull) -> c.Repository:
    remote = _ref("remote", request.remote)
    branch = _ref("branch", request.branch)
    runner = await GitRunner.start(call, request.timeout, request.path)
    state = await runner.writable()
    remote = remote or _remote_of(state)
    with_login = runner.choose_secret(await runner.address_of(remote, to_push=False), request.secret, state.secret)
    await runner.run(["pull", remote, *filter(None, [branch])], git.pull(remote, branch, request.rebase, with_login))
    return await _finish(call, runner, "pulled", remote=remote)


async def commit(call: Call, request: c.GitCommit) -> c.Repository:
    author = argument("author", git.author, request.author) if request.author is not None else {}
    if not request.message.strip():
        raise SandboxError("bad_request", "The commit's message is empty.", "Say what was changed, and why.")
    runner = await GitRunner.start(call, request.timeout, request.path)
    await runner.writable()
    runner.variables |= author
    await runner.run(["commit", *request.files], git.commit(request.files), request.message)
    return await _finish(call, runner, "committed")


async def push(call: Call, request: c.GitPush) -> c.Repository:
    remote = _ref("remote", request.remote)
    branch = _ref("branch", request.branch)
    runner = await GitRunner.start(call, request.timeout, request.path)
    state = await runner.writable(branch)
    if not (state.branch and state.commit):
        why = f"the branch {quoted(state.branch)} has no commit" if state.branch else "no branch is checked out"
        raise SandboxError("git_failed", f"There is nothing to push: {why}.", "Check a branch out, and commit to it.")
    remote = remote or _remote_of(state)
    with_login = runner.choose_secret(await runner.address_of(remote, to_push=True), request.secret, state.secret)
    await runner.run(["push", remote, state.branch], git.push(remote, state.branch, with_login))
    return await _finish(call, runner, "pushed", of_branch=branch, remote=remote)


def _ref(name: str, given: str | None) -> str | None:
    return None if given is None else argument(name, git.ref, given)


def _remote_of(state: git.State) -> str:
    """Return the branch's remote, or "origin". A branch may instead track a local branch, or a URL with a token."""
    try:
        return git.ref(state.remote)
    except ValueError:
        return "origin"


async def _finish(
    call: Call, runner: GitRunner, event: str, folder: str | None = None, of_branch: str | None = None, **details: str
) -> c.Repository:
    state = await runner.describe(folder, of_branch)
    branch = state.branch or None
    latest = state.commit or None
    call.record(event, path=state.top, branch=branch, commit=latest, **details)
    return c.Repository(path=state.top, branch=branch, commit=latest, output=runner.output, notices=runner.notices)


HANDLERS = [
    pair(c.GIT_CLONE, clone),
    pair(c.GIT_CHECKOUT, checkout),
    pair(c.GIT_PULL, pull),
    pair(c.GIT_COMMIT, commit),
    pair(c.GIT_PUSH, push),
]
