"""Checks on whether a kernel may start early, as a warm kernel. The agent and the warm kernel both use them."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping, Sequence

_CODE_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONHOME")
_IPYTHON_FOLDERS = ("/etc/ipython", "/usr/local/etc/ipython", "/sandbox/env/etc/ipython")


def path_entries(env: Mapping[str, str], *names: str) -> list[str]:
    """Return the entries of these colon-separated variables."""
    return [entry for name in names if env.get(name) for entry in env[name].split(":")]


def early_start_obstacle(env: Mapping[str, str]) -> str | None:
    """Name what would run too early, or find the wrong files, in a kernel that is not yet in its working folder."""
    if env.get("PYTHONSTARTUP"):
        return "PYTHONSTARTUP is set"
    for name in (*_CODE_VARIABLES, "IPYTHONDIR", "HOME"):
        for entry in path_entries(env, name):
            is_library_name = name == "LD_PRELOAD" and "/" not in entry
            if not (os.path.isabs(entry) or is_library_name):
                return f"{name} depends on the working directory"
    user_folder = env.get("IPYTHONDIR") or f"{env.get('HOME')}/.ipython"
    for base in (f"{user_folder}/profile_default", user_folder, *_IPYTHON_FOLDERS):
        for folder, prefix in ((base, "ipython_"), (f"{base}/startup", "")):
            with contextlib.suppress(OSError):
                for file in os.listdir(folder):
                    if file.startswith(prefix) and file.endswith((".py", ".ipy", ".json")):
                        return f"IPython has settings in {folder}"
    return None


def writable_imports(env: Mapping[str, str], site_folders: Sequence[str]) -> str | None:
    """Name a folder that Python imports from and that a guest can write, if there is one.

    An earlier guest may have left code there. A warm kernel would run it before any user asked for a kernel.
    """
    for path in (*path_entries(env, *_CODE_VARIABLES), *pth_folders(pth_files(site_folders))):
        while not os.path.exists(path):
            path = os.path.dirname(path)
        if os.access(path, os.W_OK):
            return f"Python imports from {path}, which a guest can write"
    return None


def pth_files(site_folders: Sequence[str]) -> list[str]:
    return [file for folder in site_folders for file in glob.glob(f"{glob.escape(folder)}/*.pth")]


def pth_folders(files: Sequence[str]) -> Iterator[str]:
    """Yield the folders that these .pth files name. Python adds those that exist at its start to `sys.path`."""
    for file in files:
        with contextlib.suppress(OSError), open(file, errors="replace") as lines:
            for line in lines:
                if line.rstrip() and not line.startswith(("#", "import ", "import\t")):
                    yield os.path.join(os.path.dirname(file), line.rstrip())
