"""The guest's uid on the host, and the idmapped mounts that root's guests need.

An ordinary user's guest runs as that user. Root's guest must not run as root: even with no capabilities, uid 0 owns
/dev/null and every root-only file. So it runs as GUEST_ID and gets the workspace through an idmapped mount. There it
appears to own the files, and what it writes belongs to the folder's owner.

Engines take paths, so these mounts are staged under STAGING while a box starts. Nothing here may delete recursively: a
mount that stayed behind would lead into the user's files.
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
"""The uid and gid of root's guests, from a range that neither Debian nor systemd assigns."""
STAGING = Path("/run/sandbox-kernel")
_ALL_IDS = 2**32 - 1


@functools.cache
def is_real_root() -> bool:
    """Return True if we are root to the kernel. Root inside a user namespace, as in a rootless container, is not."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return False
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(_ALL_IDS)]


def guest_ids() -> tuple[int, int]:
    """Return the uid and gid that a local guest runs as."""
    return (GUEST_ID, GUEST_ID) if os.geteuid() == 0 else (os.geteuid(), os.getegid())


class MountStaging:
    """Puts root's mounts where the guest's uid can reach them. For other users it does nothing. It blocks."""

    def __init__(self, context: BoxContext) -> None:
        self._folder = STAGING / f"{context.gateway}-{context.box}"

    def stage(self, spec: BoxSpec) -> BoxSpec:
        """Return the spec with its sources replaced by staged mounts. The system's own folders need none."""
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
        """Unmount what was staged. A box that has started keeps its own mounts. This may be called twice."""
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
                info = os.fstat(source)
                if stat.S_ISDIR(info.st_mode):
                    target.mkdir()
                else:
                    target.touch()
                syscalls.bind(source, str(target), id_map_for(mount, info))
        except (OSError, subprocess.SubprocessError) as error:
            self.release()
            raise EngineUnavailable(
                f"Root's sandbox needs an idmapped mount of {mount.source}, which failed ({error}).",
                "Run Jupyter as an ordinary user, in a container with `--user` or `runAsUser`. "
                "Root needs CAP_SYS_ADMIN, Linux 5.15 and ext4, XFS or Btrfs.",
            ) from error
        return str(target)


def id_map_for(mount: Mount, source: os.stat_result) -> int | None:
    """Return a descriptor of the user namespace that maps this mount's owner to the guest, if it needs one."""
    is_needed = is_real_root() and (mount.owned or not source.st_mode & stat.S_IROTH)
    return _swapping_namespace(source.st_uid, source.st_gid) if is_needed else None


def warm_up() -> None:
    """Create in advance the user namespace for root's own files."""
    if is_real_root():
        _swapping_namespace(os.geteuid(), os.getegid())


def sweep(gateway: str) -> None:
    """Release the staged mounts that a dead gateway left."""
    if is_real_root():
        for folder in STAGING.glob(f"{gateway}-*"):
            _release(folder)


def _release(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for target in folder.iterdir():
            with contextlib.suppress(OSError):
                syscalls.unmount(str(target))
            if target.is_dir():
                target.rmdir()
            else:
                target.unlink()
        folder.rmdir()


@functools.cache
def _swapping_namespace(uid: int, gid: int) -> int:
    """Create a user namespace in which these ids and the guest's are swapped, and return its descriptor.

    All other ids stay mapped, because a runtime that works as root cannot write where root has no id.
    """
    script = "import ctypes, os; os.write(1, b'%d' % ctypes.CDLL(None).unshare(0x10000000)); os.read(0, 1)"
    command = [sys.executable, "-I", "-S", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if process.stdout.read(1) != b"0":
            raise subprocess.SubprocessError("user namespaces are refused")
        Path(f"/proc/{process.pid}/uid_map").write_text(_swap_map(uid))
        Path(f"/proc/{process.pid}/gid_map").write_text(_swap_map(gid))
        return os.open(f"/proc/{process.pid}/ns/user", os.O_RDONLY)


def _swap_map(owner: int) -> str:
    low, high = sorted((owner, GUEST_ID))
    kept = [(0, low), (low + 1, high - low - 1), (high + 1, _ALL_IDS - high - 1)]
    rows = {(low, high, 1), (high, low, 1), *((start, start, count) for start, count in kept if count > 0)}
    return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in sorted(rows))
