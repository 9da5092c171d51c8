"""The host's side of a transfer: what it may touch there, and what its failures mean. All of this blocks."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence

from ...errors import SandboxError
from ...hostfs.credentials import holds_credentials
from ...planning import Plan
from ...planning.host import is_environment
from ...policy.autorun_files import is_in_autorun_file, is_shown_whole
from ...policy.folders import SYSTEM, with_home, within
from ...store.write_history import GuestWriteHistory
from ..box.guest_files import printable_path

RUN_BY_HOST = "the host runs what is in it"
_MODULES = (".py", ".pyc", ".pth", ".so")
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
    """For a transfer from or to `top`, which has no link in it. `roots` are an agent's."""

    def __init__(self, top: str, roots: Sequence[str], plan: Plan, marks: GuestWriteHistory) -> None:
        self.top, host = top, plan.mount_plan.host
        self._root = max((root for root in roots if within(top, root)), key=len, default=None)
        self._host, self._marks = host, marks
        self._unprotect = plan.settings.profile.unprotect
        # The user who names a private place means it.
        named, private = self._root or top, {**host.private, **dict.fromkeys(_secret_files(plan), "your secrets")}
        self._private = {path: what for path, what in private.items() if not within(named, path)}
        self._dotfiles = tuple(start for home in host.homes if not named.startswith(start := f"{home}/."))
        code = (*SYSTEM, *host.programs, *host.links)
        self._fixed = [path for path in (*code, *host.private) if within(path, top) or within(top, path)]

    def unreadable(self, path: str) -> str | None:
        """Why it may not be copied into a sandbox."""
        if path.startswith(self._dotfiles):
            return "it lies among your keys and settings"
        if self._root and self._holds_credentials(path):
            return "it holds credentials"
        return next((f"it lies among {what}" for place, what in self._private.items() if within(path, place)), None)

    def unwritable(self, path: str, is_there: bool) -> str | None:
        """Why a guest's file may not be put at `path`, given that the folder which holds it is fine."""
        if fixed := next((other for other in self._fixed if within(path, other)), None):
            return f"it lies among {self._host.private[fixed]}" if fixed in self._host.private else RUN_BY_HOST
        if why := self.unreadable(path):
            return why
        if is_there and self._holds_credentials(path):
            return "it holds your credentials, which the sandbox's file would replace"
        is_module = path.endswith(_MODULES) and any(within(path, folder) for folder in self._host.sources)
        if is_module or is_in_autorun_file(path.removeprefix(self._root or "")):
            return RUN_BY_HOST
        return RUN_BY_HOST if is_there and (is_environment(path) or self._marks.protected_holding(path)) else None

    def _holds_credentials(self, path: str) -> bool:
        return holds_credentials(path) and not is_shown_whole(path.lstrip("/"), self._unprotect)

    def require_readable(self) -> None:
        if why := self.unreadable(self.top):
            raise SandboxError(
                "forbidden", f"{printable_path(self.top)} cannot be copied: {why}.", "Ask the user to upload it."
            )

    def require_writable(self, path: str) -> None:
        why, folder = self.unwritable(path, is_there=True), path
        while not why and folder != "/":
            why = RUN_BY_HOST if is_environment(folder := os.path.dirname(folder)) else None
        if why:
            hint = "Download it to another place, read it, and move it yourself."
            raise SandboxError("protected", f"Nothing is downloaded to {printable_path(path)}: {why}.", hint)


@contextlib.contextmanager
def translate_host_errors(path: str) -> Iterator[None]:
    """Puts an OSError into words."""
    try:
        yield
    except OSError as error:
        message = f"{printable_path(path)} on the host cannot be used: {error.strerror}."
        raise SandboxError(_REASONS.get(error.errno or 0, "file_error"), message, "Check it and its folder.") from None


def _secret_files(plan: Plan) -> list[str]:
    home = plan.network_source.caller.home
    written = filter(None, (secret.from_file for secret in plan.settings.profile.secrets.values()))
    return [os.path.realpath(with_home(path, home)) for path in written]
