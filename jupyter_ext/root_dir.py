"""The folder that the server serves, and confining host paths to it."""

import os
from dataclasses import dataclass
from typing import Any

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.symlinks import resolve
from sandbox_kernel.policy.folders import within
from sandbox_kernel.store.write_history import GuestWriteHistory
from sandbox_kernel.text import quoted
from sandbox_kernel.wire.filenames import escape_filename, unescape_filename

_MAX_PATH = 4096


@dataclass(frozen=True)
class ServerRoot:
    """The folder that a REST call's host paths must be in."""

    folder: str
    allow_hidden: bool
    write_history: GuestWriteHistory

    def confine(self, path: str) -> str:
        """Return the real path for a path from the root. Raise SandboxError if the server does not serve it.

        The gateway refuses a symlink that a guest puts on that path afterwards. This blocks; call it in a thread.
        """
        if not path:
            raise SandboxError("bad_request", "A path is empty.", "Write . for the server's root.")
        real_root = os.path.realpath(self.folder)
        joined = os.path.normpath(os.path.join(self.folder, path))
        # Check the text before the disk, so that the error reveals nothing about files outside the root.
        is_lexically_inside = within(joined, self.folder) or within(joined, real_root)
        if not is_lexically_inside or not within(real := resolve(joined, self.write_history), real_root):
            hint = "Give a path relative to that root, with no symlink on the way that leads out of it."
            raise SandboxError("forbidden", f"{quoted(path)} is outside the Jupyter server's root.", hint)
        if len(escape_filename(os.fsencode(real))) > _MAX_PATH:
            message = f"With the server's root before it, {quoted(path)} is longer than {_MAX_PATH} characters."
            raise SandboxError("bad_request", message, "Use a shorter path.")
        if not self.allow_hidden and "/." in real.removeprefix(real_root.rstrip("/")):
            hint = "Use the command line, or start Jupyter with ContentsManager.allow_hidden=True."
            raise SandboxError("forbidden", f"{quoted(path)} is hidden, and this server serves no hidden files.", hint)
        return real

    def confine_escaped(self, path: str) -> str:
        """Do as `confine` does, for an escaped name. The path that is checked must be the one that is opened."""
        return escape_filename(os.fsencode(self.confine(os.fsdecode(unescape_filename(path)))))


def root_of(server: Any, contents: Any) -> str:
    """Return the contents manager's root if it has one, which may differ from the server's, or else the server's."""
    folder: str = getattr(contents, "root_dir", None) or server.root_dir
    return os.path.abspath(folder)
