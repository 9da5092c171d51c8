"""The commands that would make bubblewrap work on this machine. `doctor --fix` offers them; nothing is run here."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from .base import EngineUnavailable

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


class Repairable(EngineUnavailable):
    def __init__(self, message: str, hint: str, commands: Sequence[list[str]]) -> None:
        super().__init__(message, f"{hint} `jupyter sandbox doctor --fix` offers to do that." if commands else hint)
        self.commands = list(commands)
        """For root to run, in order."""


def is_restricted() -> bool:
    """Whether AppArmor keeps user namespaces from programs with no profile, as on Ubuntu 24.04 and later."""
    with contextlib.suppress(OSError):
        return Path(_RESTRICTION).read_text().strip() == "1"
    return False


def repairs(path: str, missing: Sequence[str], in_a_container: bool) -> list[list[str]]:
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
