"""The host's side of a transfer: which paths it may read and write, and its errors. Everything here blocks."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from ...engines import Mount
from ...errors import SandboxError
from ...hostfs.credentials import holds_credentials
from ...planning import Plan
from ...planning.host import is_environment
from ...policy.autorun_files import is_in_autorun_file, is_shown_whole
from ...policy.folders import SYSTEM, with_home, within
from ...store.write_history import GuestWriteHistory
from ..box.guest_files import printable_path

RUN_BY_HOST = "the host runs what is in it"
_MODULE_SUFFIXES = (".py", ".pyc", ".pth", ".so")
_REASONS = {
    errno.ENOENT: "no_such_file",
    errno.EEXIST: "file_exists",
    errno.ENOTDIR: "not_a_folder",
    errno.EROFS: "read_only",
    errno.ENAMETOOLONG: "bad_request",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "permission_denied"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "no_space"),
}


class AllowedPaths:
    """The host paths that a transfer from or to `top` may read and write.

    `top` has no symlink in it. `roots` are the folders that an MCP client was granted, and are empty for the user.
    """

    def __init__(self, top: str, roots: Sequence[str], plan: Plan, history: GuestWriteHistory) -> None:
        host = plan.mount_plan.host
        self.top = top
        self._root = max((root for root in roots if within(top, root)), key=len, default=None)
        self._host = host
        self._history = history
        self._unprotect = plan.settings.profile.unprotect
        # A private path is allowed if the user has named it, as the transfer's top or as an agent's root.
        named = self._root or top
        private = {**host.private, **dict.fromkeys(_secret_files(plan), "your secrets")}
        self._private = {path: what for path, what in private.items() if not within(named, path)}
        self._dotfiles = tuple(f"{home}/." for home in host.homes if not named.startswith(f"{home}/."))
        code = (*SYSTEM, *host.programs, *host.links)
        self._read_only = [path for path in (*code, *host.private) if within(path, top) or within(top, path)]

    def unreadable(self, path: str) -> str | None:
        """Return the reason why `path` may not be copied into a sandbox, or None if it may."""
        if path.startswith(self._dotfiles):
            return "it lies among your keys and settings"
        if self._root and self._holds_credentials(path):
            return "it holds credentials"
        return next((f"it lies among {what}" for place, what in self._private.items() if within(path, place)), None)

    def unwritable(self, path: str, exists: bool) -> str | None:
        """Return the reason why a guest's file may not be put at `path`, or None. Its parents are not checked."""
        if folder := next((other for other in self._read_only if within(path, other)), None):
            return f"it lies among {self._host.private[folder]}" if folder in self._host.private else RUN_BY_HOST
        if reason := self.unreadable(path):
            return reason
        if exists and self._holds_credentials(path):
            return "it holds your credentials, which the sandbox's file would replace"
        is_module = path.endswith(_MODULE_SUFFIXES) and any(within(path, folder) for folder in self._host.sources)
        if is_module or is_in_autorun_file(path.removeprefix(self._root or "")):
            return RUN_BY_HOST
        return RUN_BY_HOST if exists and (is_environment(path) or self._history.protected_holding(path)) else None

    def _holds_credentials(self, path: str) -> bool:
        return holds_credentials(path) and not is_shown_whole(path.lstrip("/"), self._unprotect)

    def require_readable(self) -> None:
        """Raise SandboxError if `top` may not be copied into a sandbox."""
        if reason := self.unreadable(self.top):
            raise SandboxError(
                "forbidden", f"{printable_path(self.top)} cannot be copied: {reason}.", "Ask the user to upload it."
            )

    def require_writable(self, path: str) -> None:
        """Raise SandboxError if nothing may be downloaded to `path`, because of it or a folder above it."""
        reason = self.unwritable(path, exists=True)
        if not reason and any(is_environment(str(folder)) for folder in PurePosixPath(path).parents):
            reason = RUN_BY_HOST
        if reason:
            hint = "Download it to another place, read it, and move it yourself."
            raise SandboxError("protected", f"Nothing is downloaded to {printable_path(path)}: {reason}.", hint)


def mount_holding(path: str, mounts: Iterable[Mount]) -> Mount | None:
    """Return the innermost mount that holds a path in the guest."""
    holding = (mount for mount in mounts if within(path, mount.target))
    return max(holding, key=lambda mount: len(mount.target), default=None)


@contextlib.contextmanager
def translate_host_errors(path: str) -> Iterator[None]:
    """Turn an OSError in the block into a SandboxError about `path` on the host."""
    try:
        yield
    except OSError as error:
        message = f"{printable_path(path)} on the host cannot be used: {error.strerror}."
        raise SandboxError(_REASONS.get(error.errno or 0, "file_error"), message, "Check it and its folder.") from None


def _secret_files(plan: Plan) -> list[str]:
    home = plan.network_source.caller.home
    written = filter(None, (secret.from_file for secret in plan.settings.profile.secrets.values()))
    return [os.path.realpath(with_home(path, home)) for path in written]
