"""Who the guest is on the host.

An ordinary user's guest runs as that user. Root's guest must not: even with no capabilities, uid 0 owns
/dev/null and every root-only file. So it runs as GUEST_ID, and gets the workspace through an idmapped
mount, on which it appears to own the files and what it writes belongs to the folder's owner.

Engines take paths, so those mounts are staged under STAGING for the moment that a box takes to start.
Nothing here ever deletes recursively: a mount that stayed would lead into the user's files.
"""

import contextlib
import functools
import os
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from ...policy.folders import SYSTEM, within
from ..base import BoxContext, BoxSpec, EngineUnavailable, Mount
from . import syscalls

GUEST_ID = 60700
"""From a range that neither Debian nor systemd hands out."""
STAGING = Path("/run/sandbox-kernel")
_ALL_IDS = 2**32 - 1


@functools.cache
def is_real_root() -> bool:
    """Root inside a user namespace, as in a rootless container, is an ordinary user to the kernel."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return False
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(_ALL_IDS)]


def guest_ids() -> tuple[int, int]:
    return (GUEST_ID, GUEST_ID) if os.geteuid() == 0 else (os.geteuid(), os.getegid())


class MountStaging:
    """Root's mounts, put where the guest's uid can reach them. For any other user it does nothing."""

    def __init__(self, site: BoxContext) -> None:
        self._folder = STAGING / f"{site.gateway}-{site.box}"

    def stage(self, spec: BoxSpec) -> BoxSpec:
        if not is_real_root():
            return spec
        staged: dict[str, str] = {}
        mounts = []
        for mount in spec.mounts:
            if mount.below:  # its source and its work folder must be on one mount
                parent, name = os.path.split(mount.source)
                for source in (parent, mount.below):
                    staged[source] = self._stage(replace(mount, source=source), str(len(staged)))
                mount = replace(mount, source=f"{staged[parent]}/{name}", below=staged[mount.below])
            elif mount.owned or not any(within(mount.source, folder) for folder in ("/usr", *SYSTEM)):
                if mount.source not in staged:
                    staged[mount.source] = self._stage(mount, str(len(staged)))
                mount = replace(mount, source=staged[mount.source], descriptor=None)
            mounts.append(mount)
        return replace(spec, mounts=tuple(mounts))

    def release(self) -> None:
        _release(self._folder)

    def _stage(self, mount: Mount, name: str) -> str:
        target = self._folder / name
        try:
            for folder in (STAGING, self._folder):
                folder.mkdir(exist_ok=True)
                folder.chmod(0o710)
                os.chown(folder, 0, GUEST_ID)
            with contextlib.ExitStack() as stack:
                source = mount.descriptor
                if source is None:
                    source = os.open(mount.source, os.O_PATH)
                    stack.callback(os.close, source)
                found = os.fstat(source)
                target.mkdir() if stat.S_ISDIR(found.st_mode) else target.touch()
                syscalls.bind(source, str(target), translation(mount, found))
        except (OSError, subprocess.SubprocessError) as error:
            self.release()
            raise EngineUnavailable(
                f"Root's sandbox needs an idmapped mount of {mount.source}, which failed ({error}).",
                "Run Jupyter as an ordinary user, in a container with `--user` or `runAsUser`. "
                "Root needs CAP_SYS_ADMIN, Linux 5.15 and ext4, XFS or Btrfs.",
            ) from error
        return str(target)


def translation(mount: Mount, source: os.stat_result) -> int | None:
    """The user namespace to idmap it by, if it needs one."""
    is_needed = is_real_root() and (mount.owned or not source.st_mode & stat.S_IROTH)
    return _swap(source.st_uid, source.st_gid) if is_needed else None


def foresee() -> None:
    if is_real_root():
        _swap(os.geteuid(), os.getegid())


def sweep(gateway: str) -> None:
    if is_real_root():
        for folder in STAGING.glob(f"{gateway}-*"):
            _release(folder)


def _release(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for target in folder.iterdir():
            with contextlib.suppress(OSError):
                syscalls.unmount(str(target))
            target.rmdir() if target.is_dir() else target.unlink()
        folder.rmdir()


@functools.cache
def _swap(uid: int, gid: int) -> int:
    """A user namespace in which these ids and the guest's have changed places.

    All other ids stay mapped, because a runtime that works as root cannot write where root has no id.
    """
    hold = "import ctypes, os; os.write(1, b'%d' % ctypes.CDLL(None).unshare(0x10000000)); os.read(0, 1)"
    command = [sys.executable, "-I", "-S", "-c", hold]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        if holder.stdout.read(1) != b"0":
            raise subprocess.SubprocessError("user namespaces are refused")
        Path(f"/proc/{holder.pid}/uid_map").write_text(_swap_map(uid))
        Path(f"/proc/{holder.pid}/gid_map").write_text(_swap_map(gid))
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


def _swap_map(owner: int) -> str:
    low, high = sorted((owner, GUEST_ID))
    kept = [(0, low), (low + 1, high - low - 1), (high + 1, _ALL_IDS - high - 1)]
    rows = {(low, high, 1), (high, low, 1), *((start, start, count) for start, count in kept if count > 0)}
    return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in sorted(rows))
