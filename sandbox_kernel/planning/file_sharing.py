"""Mounts by a virtual machine's file sharing, beside a workspace that is synced.

There no mount can be checked, and no part of one protected or hidden. So it gets only what needs none of that.
"""

from collections.abc import Collection

from ..engines import Mount
from ..errors import SandboxError
from ..policy.folders import within
from ..store.write_history import GuestWriteHistory
from ..text import printable
from .shares import Extra
from .workspace import Workspace


def mounts(
    extras: Collection[Extra], space: Workspace, hidden: Collection[str], marks: GuestWriteHistory
) -> tuple[Mount, ...]:
    for extra in extras:
        if extra.writable:
            raise _refused(extra, "only read-only mounts are safe there", 'Give it mode = "ro".')
        if within(extra.source, space.path) or marks.folder_holding(extra.source):
            raise _refused(extra, "it is inside a sandbox's workspace", "Move it out of that.")
        if secret := next((path for path in hidden if within(path, extra.source)), None):
            raise _refused(extra, f"{secret} could not be hidden", "Share a folder that does not hold that.")
    return tuple(Mount(extra.source, extra.target) for extra in extras)


def _refused(extra: Extra, why: str, hint: str) -> SandboxError:
    return SandboxError(
        "bad_mount",
        printable(f"{extra.source} cannot be mounted in Docker's virtual machine: {why}."),
        f"{hint} Or take it out of `mounts`, or forget it with `jupyter sandbox mount --remove`.",
    )
