"""What to change when the system refuses bubblewrap.

A container stands in its way up to three times, and bubblewrap reports only the first. So the advice comes from what
this process can see of its own confinement, and names all that is left to do.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SYSTEM_PROGRAM = "/usr/bin/bwrap"
"""The only one that Ubuntu's AppArmor profile covers."""
_RESTRICTION = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
_PROFILES = Path("/etc/apparmor.d")
_SHIPPED = Path("/usr/share/apparmor/extra-profiles/bwrap-userns-restrict")
_FOR_BUBBLEWRAP = re.compile(rb"""(?m)^\s*(profile\s+(\S+\s+)?)?"?(/usr/bin/)?bwrap"?\s[^#\n]*\{\s*(#.*)?$""")
_MANAGERS = {
    "apt-get": ["install", "--yes", "--no-install-recommends"],
    "dnf": ["install", "--assumeyes"],
    "zypper": ["--non-interactive", "install"],
    "pacman": ["--sync", "--needed", "--noconfirm"],
}
_LIBSECCOMP = {"apt-get": "libseccomp2", "zypper": "libseccomp2"}


def is_restricted() -> bool:
    """Whether AppArmor keeps user namespaces from programs with no profile, as on Ubuntu 24.04 and later."""
    with contextlib.suppress(OSError):
        return Path(_RESTRICTION).read_text().strip() == "1"
    return False


def repair_commands(path: str, missing: Sequence[str], in_a_container: bool) -> list[list[str]]:
    """`missing` may name bubblewrap and libseccomp. A container's AppArmor is its host's to change."""
    manager = next((name for name in _MANAGERS if shutil.which(name, path=path)), None)
    packages = [_LIBSECCOMP.get(manager or "", name) if name == "libseccomp" else name for name in missing]
    loading = []
    if is_restricted() and not in_a_container and manager == "apt-get":
        packages += [] if os.path.exists(SYSTEM_PROGRAM) else ["bubblewrap"]
        # With two profiles for one program, AppArmor applies neither.
        if not (profile := _profile_in_place()):
            profile = _PROFILES / _SHIPPED.name
            packages += [] if _SHIPPED.exists() else ["apparmor-profiles"]
            loading.append(["install", "--mode=644", str(_SHIPPED), str(profile)])
        loading.append(["apparmor_parser", "--replace", str(profile)])
    if not (packages and manager):
        return loading
    refresh = [["apt-get", "update"]] if manager == "apt-get" else []
    return [*refresh, [manager, *_MANAGERS[manager], *dict.fromkeys(packages)], *loading]


def _profile_in_place() -> Path | None:
    for file in sorted(_PROFILES.glob("*")):
        with contextlib.suppress(OSError):
            if file.is_file() and _FOR_BUBBLEWRAP.search(file.read_bytes()):
                return file
    return None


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


def hint_for_refusal(said: str, container: Container | None) -> str | None:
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
