"""Why the system refuses bubblewrap, and how to fix it. Nothing here changes the system.

A container can block bubblewrap in up to three ways, and bubblewrap reports only the first. So the hint comes from what
this process can see of its own confinement, and names every change that is still needed.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SYSTEM_PROGRAM = "/usr/bin/bwrap"
"""The only bubblewrap that Ubuntu's AppArmor profile covers."""
_RESTRICTION = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
_PROFILES = Path("/etc/apparmor.d")
_SHIPPED = Path("/usr/share/apparmor/extra-profiles/bwrap-userns-restrict")
_BUBBLEWRAP_PROFILE = re.compile(rb"""(?m)^\s*(profile\s+(\S+\s+)?)?"?(/usr/bin/)?bwrap"?\s[^#\n]*\{\s*(#.*)?$""")
_INSTALL_ARGUMENTS = {
    "apt-get": ["install", "--yes", "--no-install-recommends"],
    "dnf": ["install", "--assumeyes"],
    "zypper": ["--non-interactive", "install"],
    "pacman": ["--sync", "--needed", "--noconfirm"],
}
_LIBSECCOMP = {"apt-get": "libseccomp2", "zypper": "libseccomp2"}

_GUIDE = "docs/admin/containers.md says what that gives up. Do not make the container privileged."
_HOST_HINT = (
    "On Ubuntu 24.04 and later, AppArmor blocks it: install apparmor-profiles, copy "
    "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict to /etc/apparmor.d/ and reload AppArmor. "
    "That profile covers only /usr/bin/bwrap. Elsewhere, check that user.max_user_namespaces is not 0, and that no "
    "service's settings forbid namespaces or cover parts of /proc. For a container, see docs/admin/containers.md."
)
_OUR_APPARMOR = "sandbox-kernel-nested"
# Each fix is worded for Docker, and then for a pod.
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
_REFUSED_AT_PROC = re.compile(r"mount(ing)? proc")
_REFUSED_BY_HOST = re.compile(r"ENOSPC|RTM_NEWADDR|[ug]id map")
"""Matches a limit on namespaces, or a namespace with no capabilities. A seccomp filter causes neither."""
# The kernel keeps these empty for mounting on, so a mount there hides nothing.
_EMPTY_IN_PROC = ("/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd")


def is_restricted() -> bool:
    """Return True if AppArmor denies user namespaces to programs with no profile, as on Ubuntu 24.04 and later."""
    return _read(Path(_RESTRICTION)).strip() == "1"


def repair_commands(path: str, missing: Sequence[str], in_a_container: bool) -> list[list[str]]:
    """Return the commands, for root, that would make bubblewrap work. `doctor --fix` offers them.

    `missing` may name "bubblewrap" and "libseccomp". In a container, AppArmor is left out: only the host can change it.
    """
    manager = next((name for name in _INSTALL_ARGUMENTS if shutil.which(name, path=path)), None)
    packages = [_LIBSECCOMP.get(manager or "", name) if name == "libseccomp" else name for name in missing]
    apparmor_commands = []
    if is_restricted() and not in_a_container and manager == "apt-get":
        if not os.path.exists(SYSTEM_PROGRAM):
            packages.append("bubblewrap")
        # With two profiles for one program, AppArmor applies neither.
        if not (profile := _installed_profile()):
            profile = _PROFILES / _SHIPPED.name
            if not _SHIPPED.exists():
                packages.append("apparmor-profiles")
            apparmor_commands.append(["install", "--mode=644", str(_SHIPPED), str(profile)])
        apparmor_commands.append(["apparmor_parser", "--replace", str(profile)])
    if not (packages and manager):
        return apparmor_commands
    refresh = [["apt-get", "update"]] if manager == "apt-get" else []
    return [*refresh, [manager, *_INSTALL_ARGUMENTS[manager], *dict.fromkeys(packages)], *apparmor_commands]


def _installed_profile() -> Path | None:
    """Return the AppArmor profile for bubblewrap that is already installed, if any."""
    for file in sorted(_PROFILES.glob("*")):
        with contextlib.suppress(OSError):
            if file.is_file() and _BUBBLEWRAP_PROFILE.search(file.read_bytes()):
                return file
    return None


@dataclass(frozen=True)
class Container:
    """The confinement of the container that this process runs in."""

    is_pod: bool
    filters_calls: bool
    masks_proc: bool
    apparmor: str
    """The name of the enforced AppArmor profile, or ""."""


def find_container(root: Path = Path("/")) -> Container | None:
    """Describe the container that this process runs in, or return None if it runs on a host."""
    is_pod = os.path.exists(root / "dev/termination-log")
    if not is_pod and not any(os.path.exists(root / mark) for mark in (".dockerenv", "run/.containerenv")):
        return None
    mounts = [line.split()[4] for line in _read(root / "proc/self/mountinfo").splitlines()]
    label = _read(root / "proc/self/attr/apparmor/current") or _read(root / "proc/self/attr/current")
    enforced = re.match(r"(.+) \(enforce\)", label)
    return Container(
        is_pod=is_pod,
        filters_calls=bool(re.search(r"(?m)^Seccomp:\s+2", _read(root / "proc/self/status"))),
        masks_proc=any(mount.startswith("/proc/") and mount not in _EMPTY_IN_PROC for mount in mounts),
        apparmor=enforced[1] if enforced else "",
    )


def hint_for_refusal(stderr: str, container: Container | None) -> str | None:
    """Return a hint for bubblewrap's error, or None if the error is not a refusal by the system."""
    if not _REFUSED.search(stderr):
        return None
    if container is None:
        return _HOST_HINT
    # A filter answers EPERM. And by the time bubblewrap mounts /proc, the filter has let it make namespaces and mounts.
    has_other_cause = (
        _REFUSED_BY_HOST.search(stderr) or _REFUSED_AT_PROC.search(stderr) or "Permission denied" in stderr
    )
    fixes = []
    if container.filters_calls and not has_other_cause:
        fixes.append(_SECCOMP)
    if container.masks_proc:
        fixes.append(_PROC)
    if container.apparmor not in ("", _OUR_APPARMOR):
        fixes.append(_APPARMOR)
    if not fixes and container.filters_calls and not container.apparmor and "ENOSPC" not in stderr:
        fixes.append(_APPARMOR)  # Ubuntu restricts the namespaces of any program that has no profile
    if not fixes:
        return _HOST_HINT
    if container.is_pod:
        return f"This pod does not allow sandboxes. Give it {', and '.join(pod for _, pod in fixes)}. {_GUIDE}"
    options = " ".join(docker for docker, _ in fixes)
    return f"This container does not allow sandboxes. Start it with `{options}`. {_GUIDE}"


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""
