"""Which of the host's folders are safe to share with a guest. Paths must be absolute, with symlinks resolved."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

LAYER = "/sandbox"
"""The path in the box of the guest's home folder and installed packages."""
WORKSPACE = "/workspace"
NEVER_COPIED = ("__pycache__", ".ipynb_checkpoints")

# On macOS, /etc and /var are symlinks into /private.
_MACOS_SYSTEM = ("/Applications", "/Library", "/System", "/opt/homebrew", "/private/etc", "/private/var/run")
SYSTEM = (
    *("/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/proc", "/sbin", "/sys"),
    *("/run/user", "/run/sandbox", "/var/run", "/var/spool", "/var/lib/dpkg", LAYER),
    *(f"{top}/{part}" for top in ("/usr", "/usr/local") for part in ("bin", "etc", "include", "sbin", "share")),
    *(f"{top}/{part}" for top in ("/usr", "/usr/local") for part in ("lib", "lib32", "lib64", "libexec")),
    *(_MACOS_SYSTEM if sys.platform == "darwin" else ()),
)
_DEVICES_AND_SOCKETS = ("/dev", "/proc", "/sys", "/run/user", "/var/run")
"""The folders that lead to devices, processes and services, even through a read-only mount."""


def within(path: str, folder: str) -> bool:
    """Return True if `path` is `folder` or lies below it. /w2 is not within /w."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def within_any(path: str, folders: Iterable[str]) -> bool:
    return any(within(path, folder) for folder in folders)


def overlaps_any(path: str, others: Iterable[str]) -> bool:
    """Return True if `path` is within one of the others, or holds one."""
    return any(within(path, other) or within(other, path) for other in others)


def path_and_parents(path: str) -> list[str]:
    """List a path and each folder above it, nearest first."""
    pure = PurePosixPath(path)
    return list(map(str, (pure, *pure.parents)))


def with_home(path: str, home: str) -> str:
    """Replace a leading ~ in a path by `home`."""
    return home + path[1:] if path.partition("/")[0] == "~" else path


def outermost(paths: Iterable[str]) -> list[str]:
    """Sort the paths, and drop each that is within another."""
    kept: list[str] = []
    # In this order, all the paths inside a folder come right after it.
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if not (kept and within(path, kept[-1])):
            kept.append(path)
    return sorted(kept)


def between(folder: str, path: str) -> list[str]:
    """List the folders strictly between `folder` and `path`, outermost first."""
    parents = (str(parent) for parent in reversed(PurePosixPath(path).parents))
    return [parent for parent in parents if within(parent, folder) and parent != folder]


@dataclass(frozen=True)
class HostFolders:
    """The places on the host that a guest must not read, or must not write.

    Each `unsafe_to_*` method returns None if the path is safe. Otherwise it returns the reason as the rest of a
    sentence that begins with the path, such as "is your home folder".
    """

    homes: Sequence[str] = ()
    private: Mapping[str, str] = field(default_factory=dict)
    """The files and folders that a guest must not even read, each with words for what it holds."""
    programs: Sequence[str] = ()
    """Environments, packages and PATH entries. The host may run anything in them, at any depth."""
    sources: Sequence[str] = ()
    """Folders that the host's Python imports from, such as the root of an editable install."""
    links: Mapping[str, str] = field(default_factory=dict)
    """The symlinks on the way to any of these, each with words for what it leads to. No mount can protect one."""

    def unsafe_to_read(self, folder: str) -> str | None:
        """Say why a guest must not see this folder, judging by what it holds."""
        if folder == "/":
            return "is the root of the machine"
        if folder in self.homes:
            return "is your home folder"
        if any(within(home, folder) for home in self.homes):
            return "holds your home folder"
        return next((f"holds {what}" for path, what in self.private.items() if within(path, folder)), None)

    def unsafe_to_mount(self, path: str) -> str | None:
        """Say why this path cannot be shared, even read-only."""
        if why := self.unsafe_to_read(path):
            return why
        if what := next((what for private, what in self.private.items() if within(path, private)), None):
            return f"lies among {what}"
        if overlaps_any(path, _DEVICES_AND_SOCKETS):
            return "belongs to the system"
        return None

    def unsafe_to_write(self, folder: str) -> str | None:
        """Say why this folder cannot be shared for writing. Code strictly inside it is made read-only instead."""
        if why := self.unsafe_to_mount(folder):
            return why
        if overlaps_any(folder, SYSTEM):
            return "belongs to the system"
        if what := next((what for path, what in self.links.items() if within(path, folder)), None):
            return f"holds a symlink to {what}"
        if within_any(folder, self.programs):
            return "holds programs that run outside the sandbox"
        if folder in self.sources:
            return "is a folder that Python outside the sandbox imports from"
        return None

    def code_inside(self, folder: str) -> list[str]:
        """List the outermost folders in `folder` from which the host runs or imports code."""
        return outermost(path for path in (*self.programs, *self.sources) if within(path, folder))
