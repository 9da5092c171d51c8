"""SDK methods for commands, code, jobs, environment variables, packages and Git."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal

from ..api import commands as c
from ..api.kernels import RUN_CODE, CodeResult
from ..errors import SandboxError
from .base import AsyncBase, Base, OnText, OutputCallbacks, Timeout, blocking


class AsyncCommands(AsyncBase):
    async def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes = "",
        timeout: Timeout = 30,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> c.ExecResult:
        """Run a command and wait for it to end.

        - `command`: a string, which a shell runs, or a list of words, which needs no quoting.
        - `cwd`: a folder in the sandbox. The default is the workspace.
        - `env`: environment variables for this command only.
        - `stdin`: the command's input.
        - `timeout`: seconds, a time such as `"5m"`, or `None` for no limit. After it, the command is killed and its
          exit code is 124.
        - `on_stdout`, `on_stderr`: called with each piece of output as it arrives.

        Returns the output, the `exit_code` and the `cause` of the end. A command that fails raises nothing: check
        `exit_code`. Of very long output, the result keeps the start and the end. Cancelling the call, or Ctrl-C, kills
        the command.
        """

        async def feed() -> AsyncIterator[bytes]:
            yield input_bytes

        try:
            input_bytes = stdin.encode(errors="surrogateescape") if isinstance(stdin, str) else bytes(memoryview(stdin))
        except (TypeError, UnicodeEncodeError) as error:
            raise SandboxError("bad_request", f"`stdin` is wrong: {error}.", "Give text or bytes.") from None
        callbacks = OutputCallbacks(on_stdout, on_stderr)
        fields = {"command": command, "cwd": cwd, "env": dict(env or {}), "timeout": timeout, "live_input": bool(stdin)}
        result = await self._call(c.EXEC, callbacks, feed() if stdin else None, stream=callbacks.is_live, **fields)
        return callbacks.complete(result)

    async def run_code(
        self,
        code: str,
        *,
        language: Literal["python", "javascript", "typescript"] = "python",
        timeout: Timeout = 30,
        kernel: Literal["auto", "own", "notebook"] = "auto",
    ) -> CodeResult:
        """Run code in a kernel that keeps its variables between calls.

        - `code`: the source text.
        - `language`: JavaScript and TypeScript share a kernel, which needs Deno.
        - `timeout`: seconds, a time such as `"5m"`, or `None`. After it, the code is interrupted and the variables
          stay.
        - `kernel`: with `"auto"`, Python runs in the notebook's kernel if the sandbox has one. `"notebook"` requires
          that kernel, and `"own"` uses a separate one.

        Returns what the code printed, the last expression's value as `text`, and its displays as `outputs`. An
        exception in the code is in `error`, and is not raised. The outputs are not filtered, so do not put their HTML
        in a page.
        """
        return await self._call(RUN_CODE, code=code, language=language, timeout=timeout, kernel=kernel)

    async def terminate(self) -> list[c.Run]:
        """Stop the commands and code that callers are waiting for, and return them. Jobs keep running."""
        return (await self._call(c.TERMINATE)).runs

    async def history(self, limit: int = 100) -> list[c.Run]:
        """Return the latest commands, jobs and pieces of code, oldest first. `limit` is how many."""
        return (await self._call(c.HISTORY, limit=limit)).runs

    async def bg(
        self,
        command: str | Sequence[str],
        *,
        name: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> c.Run:
        """Start a command in the background, and return the new job at once.

        - `command`, `cwd`, `env`: as for `exec`.
        - `name`: the job's name, for `logs` and `kill`. The default is a number.

        Raises `name_taken` if a running job has that name.
        """
        return await self._call(c.BG, command=command, name=name, cwd=cwd, env=dict(env or {}))

    async def ps(self) -> list[c.Run]:
        """Return the jobs, and the commands and code that are running."""
        return (await self._call(c.PS)).runs

    async def logs(
        self,
        job: str | int,
        *,
        tail: int | None = None,
        follow: bool = False,
        timeout: Timeout = None,
        on_output: OnText | None = None,
    ) -> c.JobLog:
        """Return a job's state and output.

        - `job`: the job's name or number.
        - `tail`: return only this many of the last lines.
        - `follow`: wait until the job ends or `timeout` passes.
        - `timeout`: how long to follow: seconds, a time such as `"5m"`, or `None` for no limit.
        - `on_output`: called with each piece of output as it arrives.

        Raises `no_job` if there is no such job.
        """
        callbacks = OutputCallbacks(on_output)
        log = await self._call(
            c.LOGS, callbacks, job=str(job), tail=tail, follow=follow, timeout=timeout, stream=callbacks.is_live
        )
        log.output = log.output or callbacks.stdout
        return log

    async def kill(
        self, job: str | int, signal: Literal["TERM", "INT", "HUP", "KILL", "USR1", "USR2"] = "TERM"
    ) -> c.Run:
        """Send a signal to a job's process group, and return the job.

        - `job`: the job's name or number.
        - `signal`: if the job still runs 3 seconds after `"TERM"`, it is sent `"KILL"`.

        Raises `no_job` if there is no such job.
        """
        return await self._call(c.KILL, job=str(job), signal=signal)

    async def env_set(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Set environment variables for all later commands and cells, and return all that are set.

        The sandbox's code can read them, so use `secrets_set` for a key.
        """
        return (await self._call(c.ENV_SET, variables=dict(variables))).variables

    async def env_unset(self, *names: str) -> dict[str, str]:
        """Remove environment variables that `env_set` set, and return those that remain.

        Raises `no_variable` for a name that was not set.
        """
        return (await self._call(c.ENV_UNSET, names=names)).variables

    async def env_list(self) -> dict[str, str]:
        """Return the environment variables that were set for this sandbox."""
        return (await self._call(c.ENV_LIST)).variables

    async def install(
        self,
        manager: c.ManagerName,
        *packages: str,
        timeout: Timeout = 900,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> c.ExecResult:
        """Install packages into the sandbox.

        - `manager`: `"pip"`, `"npm"`, `"cargo"`, `"conda"`, `"apt"` or `"apk"`. apt and apk need a named image. They
          restart the sandbox, which keeps its files and variables.
        - `packages`: written as the manager expects, such as `"numpy>=2"`. Options are not accepted.
        - `timeout`, `on_stdout`, `on_stderr`: as for `exec`.

        Returns the manager's output. An install that fails raises nothing: check `exit_code`. Raises `no_tool` if the
        sandbox lacks the manager, `not_allowed` if its registry is not allowed, and `needs_image` for apt or apk
        without a named image.
        """
        callbacks = OutputCallbacks(on_stdout, on_stderr)
        result = await self._call(
            c.INSTALL, callbacks, manager=manager, packages=packages, timeout=timeout, stream=callbacks.is_live
        )
        return callbacks.complete(result)

    async def git_clone(
        self,
        url: str,
        path: str | None = None,
        *,
        branch: str | None = None,
        shallow: bool = False,
        secret: str | None = None,
        timeout: Timeout = 600,
    ) -> c.Repository:
        """Clone a repository into the sandbox, and return its path, branch and commit.

        - `url`: an https URL with no password in it, or a folder in the sandbox.
        - `path`: where to put the clone. The default is a folder with the repository's name, in the workspace.
        - `branch`: a branch or a tag to check out.
        - `shallow`: fetch only the latest commit.
        - `secret`: the name of the secret that holds the token. The default is the secret for the URL's host.
        - `timeout`: seconds, a time such as `"5m"`, or `None`.

        Like the other Git methods, it raises `no_tool` if the sandbox has no Git, `not_allowed` if the host is not
        allowed, `git_login_failed` if the host refuses the token, `timed_out`, or `git_failed` for any other failure.
        """
        return await self._call(
            c.GIT_CLONE, url=url, path=path, branch=branch, shallow=shallow, secret=secret, timeout=timeout
        )

    async def git_checkout(
        self, branch: str, *, create: bool = False, path: str | None = None, timeout: Timeout = 600
    ) -> c.Repository:
        """Switch to a branch, a tag or a commit, and return the repository's state.

        - `branch`: what to switch to.
        - `create`: create a new branch with that name.
        - `path`: the repository's folder. The default is the workspace.
        - `timeout`: as for `git_clone`.

        Raises `no_repository` if `path` holds no repository.
        """
        return await self._call(c.GIT_CHECKOUT, branch=branch, create=create, path=path, timeout=timeout)

    async def git_pull(
        self,
        *,
        path: str | None = None,
        remote: str | None = None,
        branch: str | None = None,
        rebase: bool = False,
        secret: str | None = None,
        timeout: Timeout = 600,
    ) -> c.Repository:
        """Fetch a remote's commits and merge them. Return the repository's state.

        - `path`: the repository's folder. The default is the workspace.
        - `remote`: the default is the branch's own remote, or `origin`.
        - `branch`: the remote's branch. The default is the tracked one.
        - `rebase`: put your commits on top of the remote's, instead of merging.
        - `secret`, `timeout`: as for `git_clone`.

        Raises `git_conflict` if the changes conflict.
        """
        return await self._call(
            c.GIT_PULL, path=path, remote=remote, branch=branch, rebase=rebase, secret=secret, timeout=timeout
        )

    async def git_commit(
        self,
        message: str,
        *,
        path: str | None = None,
        files: Sequence[str] = (),
        author: str | None = None,
        timeout: Timeout = 600,
    ) -> c.Repository:
        """Stage and commit changes, and return the repository's state.

        - `message`: the commit message.
        - `path`: the repository's folder. The default is the workspace.
        - `files`: commit only these files or folders, relative to `path`. The default is every change, new files
          included.
        - `author`: such as `"Ada <ada@example.org>"`. The default is Git's own setting, or else `Sandbox`.
        - `timeout`: as for `git_clone`.

        Raises `nothing_to_commit` if nothing has changed.
        """
        return await self._call(c.GIT_COMMIT, message=message, path=path, files=files, author=author, timeout=timeout)

    async def git_push(
        self,
        *,
        path: str | None = None,
        remote: str | None = None,
        branch: str | None = None,
        secret: str | None = None,
        timeout: Timeout = 600,
    ) -> c.Repository:
        """Push a branch and track it from then on. Return the repository's state.

        - `path`: the repository's folder. The default is the workspace.
        - `remote`: the default is the branch's own remote, or `origin`.
        - `branch`: the default is the current branch.
        - `secret`, `timeout`: as for `git_clone`.

        A push is never forced. If the remote rejects it, pull first.
        """
        return await self._call(c.GIT_PUSH, path=path, remote=remote, branch=branch, secret=secret, timeout=timeout)


class Commands(Base):
    exec = blocking(AsyncCommands.exec)
    run_code = blocking(AsyncCommands.run_code)
    terminate = blocking(AsyncCommands.terminate)
    history = blocking(AsyncCommands.history)
    bg = blocking(AsyncCommands.bg)
    ps = blocking(AsyncCommands.ps)
    logs = blocking(AsyncCommands.logs)
    kill = blocking(AsyncCommands.kill)
    env_set = blocking(AsyncCommands.env_set)
    env_unset = blocking(AsyncCommands.env_unset)
    env_list = blocking(AsyncCommands.env_list)
    install = blocking(AsyncCommands.install)
    git_clone = blocking(AsyncCommands.git_clone)
    git_checkout = blocking(AsyncCommands.git_checkout)
    git_pull = blocking(AsyncCommands.git_pull)
    git_commit = blocking(AsyncCommands.git_commit)
    git_push = blocking(AsyncCommands.git_push)
