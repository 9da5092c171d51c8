"""What the guest's file service may say, and what its failures mean to a caller."""

import errno
import os
from typing import Annotated

from msgspec import Meta, Struct

from ...api.files import Kind
from ...errors import SandboxError
from ...planning import Plan
from ...policy.folders import WORKSPACE, within
from ...text import printable
from ...wire.names import spell, unspell

_Name = Annotated[str, Meta(max_length=32 * 1024, pattern=r"\A[^\x00]*\Z")]
_Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

_FULL = "no_space", "There is no room for {}", "Remove some files, or raise `disk` in sandbox.toml."
_DENIED = "permission_denied", "The sandbox's user has no permission for {}", "Check its mode and its folder's."
_MEANINGS = {
    "ENOENT": ("no_such_file", "There is no {} in the sandbox", "Paths begin at the workspace, which `ls` lists."),
    "EEXIST": ("file_exists", "{} is there already", "Choose another name, or remove it. `mv` can `overwrite` it."),
    "ENOTEMPTY": ("file_exists", "The folder {} is not empty", "`rm` with `recursive` removes all that it holds."),
    "EISDIR": ("not_a_file", "{} is a folder", "Name a file. `ls`, `upload` and `download` take folders."),
    "ENXIO": ("not_a_file", "{} is a pipe, a socket or a device", "Use a command for anything but an ordinary file."),
    "ENOTDIR": ("not_a_folder", "Something on the way to {} is not a folder", "Check the path with `ls`."),
    "ELOOP": ("bad_request", "The links in {} go round in a circle", "Remove one of them."),
    "ENAMETOOLONG": ("bad_request", "A name is too long in {}", "A name may have 255 bytes, and a path 4,095."),
    "EALREADY": ("bad_request", "{} is, or lies inside, what is being moved", "Choose another target."),
    "EDOM": ("bad_request", "{} does not end in a name", "Name the folder itself, rather than . or .. or /."),
    "ESTALE": ("changed", "{} changed while it was being read", "Try again."),
    "EROFS": ("read_only", "{} is read-only in the sandbox", "`status` shows the modes of the workspace and mounts."),
    "EBUSY": ("read_only", "{} is, or holds, the workspace or a mount", "Change what is inside it instead."),
    **dict.fromkeys(("EACCES", "EPERM"), _DENIED),
    **dict.fromkeys(("ENOSPC", "EDQUOT", "EFBIG"), _FULL),
}


class Entry(Struct):
    path: _Name
    kind: Kind
    size: _Number
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    modified: _Number
    """In nanoseconds."""
    target: _Name | None
    unreadable: bool = False

    def __post_init__(self) -> None:
        self.path, self.target = native(self.path), self.target and native(self.target)


class Reply(Struct):
    entry: Entry | None = None
    unreadable: _Name | None = None
    truncated: bool | None = None
    size: _Number = 0
    more: bool = False
    path: _Name = ""
    errno: _Name | None = None
    really: _Name = ""
    error: str | None = None


def native(text: str) -> str:
    """A path as `os` takes it, from its spelling in JSON."""
    return os.fsdecode(unspell(text))


def spelled(path: str) -> str:
    return spell(os.fsencode(path))


def shown(path: str) -> str:
    return printable(spelled(path), 500)


def failure(reply: Reply, plan: Plan) -> SandboxError:
    path = printable(reply.path, 500)
    if reply.errno in ("EROFS", "EBUSY", "EACCES") and (name := _masked(native(reply.really), plan)):
        return SandboxError(
            "protected",
            f"{path} cannot be changed: it holds credentials, and the sandbox sees it without them.",
            f'Edit it outside the sandbox. Or add "{shown(name)}" to `unprotect` in sandbox.toml to show it whole.',
        )
    if reply.errno in ("EROFS", "EBUSY") and (protected := _protected(native(reply.really), reply.errno, plan)):
        top = plan.workspace.path
        entry = os.path.relpath(protected, top) if within(protected, top) else os.path.basename(protected)
        return SandboxError(
            "protected",
            f"{path} cannot be changed: {shown(entry)} is protected, since the host runs what is in it.",
            f'To allow it, add "{shown(entry)}" to `unprotect` in sandbox.toml, and start the sandbox again.',
        )
    code = next((code for code, name in errno.errorcode.items() if name == reply.errno), errno.EIO)
    other = "file_error", f"{{}} could not be used: {os.strerror(code)}", "Check it with `ls`."
    reason, message, hint = _MEANINGS.get(reply.errno or "", other)
    return SandboxError(reason, message.format(path) + ".", hint)


def _masked(path: str, plan: Plan) -> str | None:
    """Return the name of the credential file that has this path in the box, if one has."""
    space = plan.workspace
    real = space.path + path.removeprefix(WORKSPACE) if within(path, WORKSPACE) else path
    return next((os.path.basename(file.path) for file in plan.sharing.masked.needed if file.path == real), None)


def _protected(path: str, code: str, plan: Plan) -> str | None:
    """On the host. A folder that holds something protected cannot be moved or removed either."""
    is_top = path == WORKSPACE or within(plan.workspace.inside, path)
    for mount in plan.mounts:
        holds_it = code == "EBUSY" and within(mount.target, path) and not is_top
        if mount.source in plan.sharing.protected and (within(path, mount.target) or holds_it):
            return mount.source
    return None
