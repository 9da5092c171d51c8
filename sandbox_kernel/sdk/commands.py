"""Methods for commands, code and variables. A timeout is seconds, a time such as "5m", or None."""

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
        """Run a command and wait for it. A non-zero status is a result, not an error. Callbacks get output live."""

        async def feed() -> AsyncIterator[bytes]:
            yield given

        try:
            given = stdin.encode(errors="surrogateescape") if isinstance(stdin, str) else bytes(memoryview(stdin))
        except (TypeError, UnicodeEncodeError) as error:
            raise SandboxError("bad_request", f"`stdin` is wrong: {error}.", "Give text or bytes.") from None
        listener = OutputCallbacks(on_stdout, on_stderr)
        fields = {"command": command, "cwd": cwd, "env": dict(env or {}), "timeout": timeout, "live_input": bool(stdin)}
        result = await self._call(c.EXEC, listener, feed() if stdin else None, stream=listener.is_live, **fields)
        return listener.complete(result)

    async def run_code(
        self,
        code: str,
        *,
        language: Literal["python", "javascript", "typescript"] = "python",
        timeout: Timeout = 30,
        kernel: Literal["auto", "own", "notebook"] = "auto",
    ) -> CodeResult:
        """Run code in a kernel that keeps its variables. An exception in the code is in the result's `error`."""
        return await self._call(RUN_CODE, code=code, language=language, timeout=timeout, kernel=kernel)

    async def terminate(self) -> list[c.Run]:
        """Stop the commands and code that are being waited for. Jobs go on."""
        return (await self._call(c.TERMINATE)).runs

    async def history(self, limit: int = 100) -> list[c.Run]:
        """The latest commands, oldest first."""
        return (await self._call(c.HISTORY, limit=limit)).runs

    async def bg(
        self,
        command: str | Sequence[str],
        *,
        name: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> c.Run:
        """Start a job."""
        return await self._call(c.BG, command=command, name=name, cwd=cwd, env=dict(env or {}))

    async def ps(self) -> list[c.Run]:
        """The jobs, and what else is running."""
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
        """A job's output. With `follow`, until the job ends or the timeout passes."""
        listener = OutputCallbacks(on_output)
        found = await self._call(
            c.LOGS, listener, job=str(job), tail=tail, follow=follow, timeout=timeout, stream=listener.is_live
        )
        found.output = found.output or listener.stdout
        return found

    async def kill(
        self, job: str | int, signal: Literal["TERM", "INT", "HUP", "KILL", "USR1", "USR2"] = "TERM"
    ) -> c.Run:
        """Signal a job's process group. KILL follows TERM after 3 s."""
        return await self._call(c.KILL, job=str(job), signal=signal)

    async def env_set(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Set variables for all later commands and cells. Returns all that are set."""
        return (await self._call(c.ENV_SET, variables=dict(variables))).variables

    async def env_unset(self, *names: str) -> dict[str, str]:
        """Remove variables that were set."""
        return (await self._call(c.ENV_UNSET, names=names)).variables

    async def env_list(self) -> dict[str, str]:
        """The variables that were set."""
        return (await self._call(c.ENV_LIST)).variables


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
