"""The Git operations. The guest's own git does the work: the host's would run what the repository tells it to."""

import asyncio
import contextlib
import os

from ...api import commands as s
from ...errors import SandboxError
from ...planning.etc import expand_home
from ...policy import git
from ...text import printable, quoted
from ..call import Call, argument, pair
from .git_runner import Git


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
