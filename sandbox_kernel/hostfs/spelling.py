"""Names on a disk that ignores letter case and the form of accents, as a Mac's and Windows' do.

Every rule about paths compares them as text, so there `VENV/x` would get past one about `venv`.
"""

import contextlib
import os
import unicodedata


def as_listed(folder: int | str, name: str) -> str:
    """The entry that `name` leads to in a folder, as that lists it, or "" if there is no telling."""
    if name.isascii() and (name.swapcase() == name or not _exists(folder, name.swapcase())):
        return name
    with contextlib.suppress(OSError):
        if _exists(folder, name) and name not in (listed := os.listdir(folder)):
            return next((entry for entry in listed if _folded(entry) == _folded(name)), "")
    return name


def respelled(path: str) -> str:
    """An absolute path with no link in it."""
    done = "/"
    for name in filter(None, path.split("/")):
        done = os.path.join(done, as_listed(done, name) or name)
    return done


def _exists(folder: int | str, name: str) -> bool:
    try:
        os.lstat(name, dir_fd=folder) if isinstance(folder, int) else os.lstat(os.path.join(folder, name))
    except OSError:
        return False
    return True


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
