"""Checking the files and folders that the user shares besides the workspace."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from ..api.messages import Caller
from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..hostfs.symlinks import resolve
from ..policy.autorun_files import is_in_autorun_file
from ..policy.folders import SYSTEM, WORKSPACE, HostFolders, with_home, within
from ..policy.mounts import MountSpec
from ..store.write_history import GuestWriteHistory
from ..text import printable
from . import interpreters
from .host import find_host_folders


@dataclass(frozen=True)
class ExtraMount:
    """A mount that has passed its checks."""

    source: str
    """The path on the host, with no symlink in it."""
    target: str
    writable: bool


def check(
    spec: MountSpec, workspace: str, home: str, host: HostFolders, write_history: GuestWriteHistory
) -> ExtraMount:
    """Resolve a mount's source and target, or raise SandboxError if it is unsafe to share."""
    path_given = with_home(spec.source, home)
    source = resolve(path_given, write_history)
    writable = spec.mode == "rw"
    # A symlink in the workspace is mounted where the guest ends up by following it.
    target = spec.target or (_link_target(path_given) if within(path_given, workspace) else path_given)

    def refuse(why: str, hint: str) -> SandboxError:
        return SandboxError("bad_mount", printable(f"{path_given} cannot be mounted: {why}."), hint)

    if not (os.path.isdir(source) or os.path.isfile(source)):
        why = "it is not a file or a folder" if os.path.exists(source) else "it does not exist"
        raise refuse(why, "Correct its path, or take it out of `mounts`.")
    unsafe = host.unsafe_to_write(source) if writable else host.unsafe_to_mount(source)
    if unsafe:
        raise refuse(f"it {unsafe}", "Share a folder that holds only what the code needs.")
    if writable and (
        is_in_autorun_file(source) or (write_history.protected_holding(source) and within(source, workspace))
    ):
        raise refuse("the host runs what is in it", "Mount it read-only, or use `unprotect`.")
    if source == workspace or (writable and within(workspace, source)):
        raise refuse("it is, or holds, the workspace", "Use the settings `workspace` and `workspace_root` for that.")
    if target == "/tmp" or any(within(target, path) or within(path, target) for path in SYSTEM):
        raise refuse(f"the sandbox has its own {target}", "Give it another target, such as /data.")
    if target != source and any(within(target, path) or within(path, target) for path in (workspace, WORKSPACE)):
        raise refuse(f"{target} overlaps the workspace", "Give it another target, such as /data, and link to that.")
    return ExtraMount(source, target, writable)


def check_no_overlap(extras: Iterable[ExtraMount], taken: Iterable[str]) -> None:
    """Refuse mounts that overlap each other or a path in `taken`.

    A mount point inside another mount would be created in the user's folder. So nesting is allowed only inside a
    read-only mount, and only where the host's folders are nested in the same way.
    """
    others = [ExtraMount(path, path, False) for path in taken]
    for extra in extras:
        for other in others:
            inner, outer = sorted((extra, other), key=lambda item: -len(item.target))
            as_on_host = inner.source.removeprefix(outer.source) == inner.target.removeprefix(outer.target) != ""
            if within(inner.target, outer.target) and (outer.writable or not as_on_host):
                raise SandboxError(
                    "bad_mount",
                    printable(f"The mounts at {outer.target} and {inner.target} overlap."),
                    "Give one another target, or remove it. `jupyter sandbox mount` lists those of this folder.",
                )
        others.append(extra)


def check_saved_mount(
    spec: MountSpec,
    folder: str,
    others: Iterable[MountSpec],
    caller: Caller,
    paths: RuntimePaths,
    write_history: GuestWriteHistory,
) -> MountSpec:
    """Check a mount that is to be remembered. Return it with its real path, so that no symlink can redirect it
    later."""
    python = interpreters.describe(caller.python, caller.home, caller.variables)
    extra = check(spec, folder, caller.home, find_host_folders(caller, [python], paths, folder), write_history)
    kept = [
        ExtraMount(other.source, other.target or other.source, other.mode == "rw")
        for other in others
        if other.target != extra.target
    ]
    check_no_overlap([*kept, extra], [])
    return MountSpec(extra.source, extra.target, spec.mode)


def _link_target(path: str) -> str:
    if os.path.islink(path):
        return os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return os.path.realpath(path)
