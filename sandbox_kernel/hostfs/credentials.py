"""Read the credential files of a shared folder."""

import contextlib
import os
from collections.abc import Collection, Iterator

from ..policy import credential_files
from ..policy.credential_files import MAX_BYTES, kind_of
from .safe_dir import SafeDir


def read(path: str) -> bytes:
    """Read the start of a regular file, without following any symlink on the way to it."""
    folder, name = os.path.split(path)
    with SafeDir(folder) as directory, directory.open(name) as file:
        return file.read(MAX_BYTES + 1)


def masked_text(path: str) -> str | None:
    """Return a file's text with its credentials left out, or None if it holds none."""
    if kind := kind_of(path):
        with contextlib.suppress(OSError):
            masked = credential_files.mask(kind, read(path))
            return masked.text if masked else None
    return None


def holds_credentials(path: str) -> bool:
    return masked_text(path) is not None


def credential_files_in(folder: str) -> list[str]:
    """List the files that hold credentials in one folder, without searching the folders in it."""
    with contextlib.suppress(OSError):
        real_folder = os.path.realpath(folder)
        paths = (f"{real_folder}/{name}" for name in sorted(os.listdir(real_folder)))
        return list(filter(holds_credentials, paths))
    return []


def hard_links(top: str, inodes: Collection[int]) -> Iterator[tuple[str, int]]:
    """Yield the path and the inode number of each file below `top` that has one of these inodes."""
    pending = [top]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif entry.inode() in inodes:
                    yield entry.path, entry.inode()
