"""When a kernel must not start before it is wanted."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping, Sequence

_SEARCHED = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONHOME", "IPYTHONDIR", "HOME")
_SETTINGS = ("/etc/ipython", "/usr/local/etc/ipython", "/sandbox/env/etc/ipython")


def entries(env: Mapping[str, str], *names: str) -> list[str]:
    return [entry for name in names if env.get(name) for entry in env[name].split(":")]


def obstacle(env: Mapping[str, str]) -> str | None:
    """What would run too early, or find the wrong files, in a kernel that is not yet in its folder."""
    if env.get("PYTHONSTARTUP"):
        return "PYTHONSTARTUP is set"
    for name in _SEARCHED:
        # A bare name in LD_PRELOAD is a library's, and not a path.
        if any(not os.path.isabs(entry) and (name != "LD_PRELOAD" or "/" in entry) for entry in entries(env, name)):
            return f"{name} depends on the working directory"
    own = env.get("IPYTHONDIR") or f"{env.get('HOME')}/.ipython"
    for folder in (f"{own}/profile_default", own, *_SETTINGS):
        for place, prefix in ((folder, "ipython_"), (f"{folder}/startup", "")):
            with contextlib.suppress(OSError):
                if any(n.startswith(prefix) and n.endswith((".py", ".ipy", ".json")) for n in os.listdir(place)):
                    return f"IPython has settings in {place}"
    return None


def writable_imports(env: Mapping[str, str], site_folders: Sequence[str]) -> str | None:
    """Where an earlier guest may have left code that would run, with its folder at hand, before anybody asked."""
    for path in (*entries(env, *_SEARCHED[:4]), *added_by(path_files(site_folders))):
        while not os.path.exists(path):
            path = os.path.dirname(path)
        if os.access(path, os.W_OK):
            return f"Python imports from {path}, which a guest can write"
    return None


def path_files(site_folders: Sequence[str]) -> list[str]:
    return [file for folder in site_folders for file in glob.glob(f"{glob.escape(folder)}/*.pth")]


def added_by(files: Sequence[str]) -> Iterator[str]:
    """The folders that these put on `sys.path`, if they exist as Python starts."""
    for file in files:
        with contextlib.suppress(OSError), open(file, errors="replace") as lines:
            paths = (line.rstrip() for line in lines if not line.startswith(("#", "import ", "import\t")))
            yield from (os.path.join(os.path.dirname(file), path) for path in paths if path)
