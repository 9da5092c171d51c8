"""SDK methods for installing packages and for Git."""

from collections.abc import Sequence

from ..api import commands as s
from ..api.commands import ExecResult
from .base import AsyncBase, Base, OnText, OutputCallbacks, Timeout, blocking


class AsyncSetup(AsyncBase):
    async def install(
        self,
        manager: s.ManagerName,
        *packages: str,
        timeout: Timeout = 900,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> ExecResult:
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
            s.INSTALL, callbacks, manager=manager, packages=packages, timeout=timeout, stream=callbacks.is_live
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
    ) -> s.Repository:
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
            s.GIT_CLONE, url=url, path=path, branch=branch, shallow=shallow, secret=secret, timeout=timeout
        )

    async def git_checkout(
        self, branch: str, *, create: bool = False, path: str | None = None, timeout: Timeout = 600
    ) -> s.Repository:
        """Switch to a branch, a tag or a commit, and return the repository's state.

        - `branch`: what to switch to.
        - `create`: create a new branch with that name.
        - `path`: the repository's folder. The default is the workspace.
        - `timeout`: as for `git_clone`.

        Raises `no_repository` if `path` holds no repository.
        """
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
        """Fetch a remote's commits and merge them. Return the repository's state.

        - `path`: the repository's folder. The default is the workspace.
        - `remote`: the default is the branch's own remote, or `origin`.
        - `branch`: the remote's branch. The default is the tracked one.
        - `rebase`: put your commits on top of the remote's, instead of merging.
        - `secret`, `timeout`: as for `git_clone`.

        Raises `git_conflict` if the changes conflict.
        """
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
        """Stage and commit changes, and return the repository's state.

        - `message`: the commit message.
        - `path`: the repository's folder. The default is the workspace.
        - `files`: commit only these files or folders, relative to `path`. The default is every change, new files
          included.
        - `author`: such as `"Ada <ada@example.org>"`. The default is Git's own setting, or else `Sandbox`.
        - `timeout`: as for `git_clone`.

        Raises `nothing_to_commit` if nothing has changed.
        """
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
        """Push a branch and track it from then on. Return the repository's state.

        - `path`: the repository's folder. The default is the workspace.
        - `remote`: the default is the branch's own remote, or `origin`.
        - `branch`: the default is the current branch.
        - `secret`, `timeout`: as for `git_clone`.

        A push is never forced. If the remote rejects it, pull first.
        """
        return await self._call(s.GIT_PUSH, path=path, remote=remote, branch=branch, secret=secret, timeout=timeout)


class Setup(Base):
    install = blocking(AsyncSetup.install)
    git_clone = blocking(AsyncSetup.git_clone)
    git_checkout = blocking(AsyncSetup.git_checkout)
    git_pull = blocking(AsyncSetup.git_pull)
    git_commit = blocking(AsyncSetup.git_commit)
    git_push = blocking(AsyncSetup.git_push)
