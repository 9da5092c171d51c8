"""What to change when the system refuses bubblewrap.

A container stands in its way up to three times, and bubblewrap reports only the first. So the advice comes from what
this process can see of its own confinement, and names all that is left to do.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_GUIDE = "docs/admin/containers.md says what that gives up. Do not make the container privileged."
_ON_A_HOST = (
    "On Ubuntu 24.04 and later, AppArmor blocks it: install apparmor-profiles, copy "
    "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict to /etc/apparmor.d/ and reload AppArmor. "
    "That profile covers only /usr/bin/bwrap. Elsewhere, check that user.max_user_namespaces is not 0, and that no "
    "service's settings forbid namespaces or cover parts of /proc. For a container, see docs/admin/containers.md."
)
_OUR_APPARMOR = "sandbox-kernel-nested"
# Each is for Docker, and then for a pod.
_SECCOMP = (
    "--security-opt seccomp=deploy/nested/seccomp.json",
    "deploy/nested/seccomp.json as a Localhost seccompProfile",
)
_PROC = ("--security-opt systempaths=unconfined", "procMount: Unmasked (which needs hostUsers: false)")
_APPARMOR = (
    f"--security-opt apparmor={_OUR_APPARMOR} (load deploy/nested/apparmor first)",
    "deploy/nested/apparmor as a Localhost appArmorProfile",
)

_REFUSED = re.compile(
    r"RTM_NEWADDR|new namespace|unshare user ns|[ug]id map|mount(ing)? proc|make / slave|pivot_root|old root|set host"
)
_AT_PROC = re.compile(r"mount(ing)? proc")
_BY_THE_HOST = re.compile(r"ENOSPC|RTM_NEWADDR|[ug]id map")
"""A limit on namespaces, or one that was granted with no capability in it. No filter of system calls does that."""
# The kernel keeps these empty for mounting on, so a mount there hides nothing.
_EMPTY_IN_PROC = ("/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd")


@dataclass(frozen=True)
class Container:
    """The one that this process is in."""

    is_pod: bool
    filters_calls: bool
    masks_proc: bool
    apparmor: str
    """The profile that is enforced, if any."""


def find_container(root: Path = Path("/")) -> Container | None:
    is_pod = os.path.exists(root / "dev/termination-log")
    if not is_pod and not any(os.path.exists(root / mark) for mark in (".dockerenv", "run/.containerenv")):
        return None
    mounts = [line.split()[4] for line in _read(root / "proc/self/mountinfo").splitlines()]
    label = _read(root / "proc/self/attr/apparmor/current") or _read(root / "proc/self/attr/current")
    return Container(
        is_pod=is_pod,
        filters_calls=bool(re.search(r"(?m)^Seccomp:\s+2", _read(root / "proc/self/status"))),
        masks_proc=any(mount.startswith("/proc/") and mount not in _EMPTY_IN_PROC for mount in mounts),
        apparmor=enforced[1] if (enforced := re.match(r"(.+) \(enforce\)", label)) else "",
    )


def for_refusal(said: str, container: Container | None) -> str | None:
    """`said` is bubblewrap's error. None if it is not the system's refusal."""
    if not _REFUSED.search(said):
        return None
    if container is None:
        return _ON_A_HOST
    is_by_the_host = bool(_BY_THE_HOST.search(said))
    needs = {
        # By the time it mounts /proc, the filter has let it make namespaces and mounts. A filter answers EPERM.
        _SECCOMP: container.filters_calls
        and not (is_by_the_host or _AT_PROC.search(said) or "Permission denied" in said),
        _PROC: container.masks_proc,
        _APPARMOR: container.apparmor not in ("", _OUR_APPARMOR),
    }
    if not (options := [wording[container.is_pod] for wording, is_needed in needs.items() if is_needed]):
        if container.filters_calls and not container.apparmor and "ENOSPC" not in said:
            options = [_APPARMOR[container.is_pod]]  # Ubuntu restricts the namespaces of whatever has no profile
        else:
            return _ON_A_HOST
    if container.is_pod:
        return f"This pod does not allow sandboxes. Give it {', and '.join(options)}. {_GUIDE}"
    return f"This container does not allow sandboxes. Start it with `{' '.join(options)}`. {_GUIDE}"


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""
