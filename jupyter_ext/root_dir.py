"""The folder that a server serves."""

import os
from dataclasses import dataclass
from typing import Any

from sandbox_kernel.errors import SandboxError
from sandbox_kernel.hostfs.symlinks import resolve
from sandbox_kernel.policy.folders import within
from sandbox_kernel.store.write_history import GuestWriteHistory
from sandbox_kernel.text import quoted
from sandbox_kernel.wire.filenames import escape_filename, unescape_filename

_LONGEST = 4096


@dataclass(frozen=True)
class ServerRoot:
    folder: str
    allow_hidden: bool
    marks: GuestWriteHistory

    def confine(self, path: str) -> str:
        """Blocks. The full path, with no link in it. The gateway refuses one that a guest makes afterwards."""
        if not path:
            raise SandboxError("bad_request", "A path is empty.", "Write . for the server's root.")
        real_root, joined = os.path.realpath(self.folder), os.path.normpath(os.path.join(self.folder, path))
        # By its spelling first, so that the answer tells nothing of what lies outside.
        is_near = within(joined, self.folder) or within(joined, real_root)
        if not is_near or not within(real := resolve(joined, self.marks), real_root):
            hint = "Give a path relative to that root, with no link on the way that leads out of it."
            raise SandboxError("forbidden", f"{quoted(path)} is outside the Jupyter server's root.", hint)
        if len(escape_filename(os.fsencode(real))) > _LONGEST:
            message = f"With the server's root before it, {quoted(path)} is longer than {_LONGEST} characters."
            raise SandboxError("bad_request", message, "Use a shorter path.")
        if not self.allow_hidden and "/." in real.removeprefix(real_root.rstrip("/")):
            hint = "Use the command line, or start Jupyter with ContentsManager.allow_hidden=True."
            raise SandboxError("forbidden", f"{quoted(path)} is hidden, and this server serves no hidden files.", hint)
        return real

    def confine_spelled(self, path: str) -> str:
        """For a field with escapes in it. What is checked must be what the gateway will open."""
        return escape_filename(os.fsencode(self.confine(os.fsdecode(unescape_filename(path)))))


def root_of(server: Any, contents: Any) -> str:
    """The contents manager's own, if it has one, which may differ from the server's."""
    folder: str = getattr(contents, "root_dir", None) or server.root_dir
    return os.path.abspath(folder)
