"""Methods for setting a sandbox up: packages and Git. Paths are the sandbox's, from its workspace."""

from collections.abc import Sequence

from ..api import commands as s
from ..api.commands import ExecResult
from .base import AsyncBase, Base, OnText, OutputCallbacks, Timeout, blocking


class AsyncSetUp(AsyncBase):
    async def install(
        self,
        manager: s.ManagerName,
        *packages: str,
        timeout: Timeout = 900,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> ExecResult:
        """Install packages into the sandbox. As for `exec`, the manager's failure is a result, not an error."""
        listener = OutputCallbacks(on_stdout, on_stderr)
        result = await self._call(
            s.INSTALL, listener, manager=manager, packages=packages, timeout=timeout, stream=listener.is_live
        )
        return listener.complete(result)

    async def git_clone(
        self,
        url: str,
        path: str | None = None,
        *,
        branch: str | None = None,
        shallow: bool = False,
        secret: str | None = None,
        timeout: Timeout = 600,
    ) -> s.Repository:
        """Clone a repository. `secret` is a secret's name, and by default the one for the URL's host."""
        return await self._call(
            s.GIT_CLONE, url=url, path=path, branch=branch, shallow=shallow, secret=secret, timeout=timeout
        )

    async def git_checkout(
        self, branch: str, *, create: bool = False, path: str | None = None, timeout: Timeout = 600
    ) -> s.Repository:
        """Switch to a branch, a tag or a commit, or create a branch."""
        return await self._call(s.GIT_CHECKOUT, branch=branch, create=create, path=path, timeout=timeout)

    async def git_pull(
        self,
        *,
        path: str | None = None,
        remote: str | None = None,
        branch: str | None = None,
        rebase: bool = False,
        secret: str | None = None,
        timeout: Timeout = 600,
    ) -> s.Repository:
        """Merge a remote's commits, or rebase on them."""
        return await self._call(
            s.GIT_PULL, path=path, remote=remote, branch=branch, rebase=rebase, secret=secret, timeout=timeout
        )

    async def git_commit(
        self,
        message: str,
        *,
        path: str | None = None,
        files: Sequence[str] = (),
        author: str | None = None,
        timeout: Timeout = 600,
    ) -> s.Repository:
        """Commit these files, or else every change."""
        return await self._call(s.GIT_COMMIT, message=message, path=path, files=files, author=author, timeout=timeout)

    async def git_push(
        self,
        *,
        path: str | None = None,
        remote: str | None = None,
        branch: str | None = None,
        secret: str | None = None,
        timeout: Timeout = 600,
    ) -> s.Repository:
        """Push a branch, and track it from then on."""
        return await self._call(s.GIT_PUSH, path=path, remote=remote, branch=branch, secret=secret, timeout=timeout)


class SetUp(Base):
    install = blocking(AsyncSetUp.install)
    git_clone = blocking(AsyncSetUp.git_clone)
    git_checkout = blocking(AsyncSetUp.git_checkout)
    git_pull = blocking(AsyncSetUp.git_pull)
    git_commit = blocking(AsyncSetUp.git_commit)
    git_push = blocking(AsyncSetUp.git_push)
