"""Which folders are safe to let a guest write. The paths that it judges are absolute, with their links resolved."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

LAYER = "/sandbox"
"""Where the guest finds its home folder and installed packages."""
WORKSPACE = "/workspace"
NEVER_COPIED = ("__pycache__", ".ipynb_checkpoints")

# There /etc and /var are links into /private.
_OF_A_MAC = ("/Applications", "/Library", "/System", "/opt/homebrew", "/private/etc", "/private/var/run")
SYSTEM = (
    *("/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/proc", "/sbin", "/sys"),
    *("/run/user", "/run/sandbox", "/var/run", "/var/spool", "/var/lib/dpkg", LAYER),
    *(f"{top}/{part}" for top in ("/usr", "/usr/local") for part in ("bin", "etc", "include", "sbin", "share")),
    *(f"{top}/{part}" for top in ("/usr", "/usr/local") for part in ("lib", "lib32", "lib64", "libexec")),
    *(_OF_A_MAC if sys.platform == "darwin" else ()),
)
_LIVE = ("/dev", "/proc", "/sys", "/run/user", "/var/run")
"""What is in these leads to devices, processes and services, even on a read-only mount."""


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it. /w2 is not within /w."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def with_home(path: str, home: str) -> str:
    """With `home` in the place of a leading ~."""
    return home + path[1:] if path.partition("/")[0] == "~" else path


def outermost(paths: Iterable[str]) -> list[str]:
    """The paths that are within no other, sorted."""
    kept: list[str] = []
    for path in sorted(set(paths)):
        if not any(within(path, other) for other in kept):
            kept.append(path)
    return kept


def between(folder: str, path: str) -> list[str]:
    """The folders strictly below `folder` that lead to `path`, outermost first."""
    parents = (str(parent) for parent in reversed(PurePosixPath(path).parents))
    return [parent for parent in parents if within(parent, folder) and parent != folder]


@dataclass(frozen=True)
class HostFolders:
    """The places on the host that a guest must not get."""

    homes: Sequence[str] = ()
    private: Mapping[str, str] = field(default_factory=dict)
    """Files and folders that a guest must not even read, each with what it holds."""
    programs: Sequence[str] = ()
    """Environments, packages and PATH entries: the host runs anything in them, at any depth."""
    sources: Sequence[str] = ()
    """Folders that the host's Python imports from, such as the root of an editable install."""
    links: Mapping[str, str] = field(default_factory=dict)
    """Links on the way to any of these, each with what it leads to. No mount can protect a link."""

    def unsafe_to_read(self, folder: str) -> str | None:
        """Why the guest must not see this folder, or None."""
        if folder == "/":
            return "is the root of the machine"
        if folder in self.homes:
            return "is your home folder"
        if any(within(home, folder) for home in self.homes):
            return "holds your home folder"
        return next((f"holds {what}" for path, what in self.private.items() if within(path, folder)), None)

    def unsafe_to_mount(self, path: str) -> str | None:
        """Why this cannot be shared even to be read, or None."""
        if why := self.unsafe_to_read(path):
            return why
        if what := next((what for private, what in self.private.items() if within(path, private)), None):
            return f"lies among {what}"
        if any(within(path, folder) or within(folder, path) for folder in _LIVE):
            return "belongs to the system"
        return None

    def unsafe_to_write(self, folder: str) -> str | None:
        """Why this folder cannot be a workspace, or None. Code strictly inside it is made read-only instead."""
        if why := self.unsafe_to_mount(folder):
            return why
        if any(within(folder, path) or within(path, folder) for path in SYSTEM):
            return "belongs to the system"
        if what := next((what for path, what in self.links.items() if within(path, folder)), None):
            return f"holds a link to {what}"
        if any(within(folder, path) for path in self.programs):
            return "holds programs that run outside the sandbox"
        if folder in self.sources:
            return "is a folder that Python outside the sandbox imports from"
        return None

    def code_inside(self, folder: str) -> list[str]:
        return outermost(path for path in (*self.programs, *self.sources) if within(path, folder))
