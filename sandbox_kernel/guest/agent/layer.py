"""Preparing a box's layer: its Python environment, and the symlinks in its home folder.

The environment is a writable virtual environment over the image's read-only Python. pip installs into it, and its
packages come before the image's on `sys.path`.

The symlinks make `~/project/data.csv` mean in the sandbox what it means on the host. The home folder may outlast the
box and be shared with other boxes, so it gets one symlink for each top-level name, and nothing else. That symlink leads
into a read-only tree that belongs to this box, which holds the folders on the way and the symlinks to the mounts:

    ~/proj -> /run/sandbox/home/proj
              /run/sandbox/home/proj/notebooks -> /home/alice/proj/notebooks
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import site
import sys

from ...wire import records
from ...wire.records import HOME_LINKS
from ..files.walk import walk

_START_HOOK = (
    f"import os; {records.STARTING_VARIABLE!r} in os.environ and "
    f"__import__('{records.PACKAGE}.guest.collector', fromlist='*').hold()"
)


def prepare(folder: str, site_folders: list[str] | None) -> list[str]:
    """Create or update the virtual environment in `folder`, over the image's `site_folders`.

    If `site_folders` is None, use those of the running Python. Return the ones that were used.
    """
    major, minor, micro = sys.version_info[:3]
    abi = "t" if "t" in sys.abiflags else ""
    packages = f"{folder}/lib/python{major}.{minor}{abi}/site-packages"
    os.makedirs(packages, exist_ok=True)
    os.makedirs(f"{folder}/bin", exist_ok=True)
    base = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    write_file(
        f"{folder}/pyvenv.cfg",
        f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\nversion = {major}.{minor}.{micro}\n",
    )
    for name in ("python", "python3", f"python{major}.{minor}"):
        _replace_symlink(f"{folder}/bin/{name}", base)
    # The image's own `pip` command would try to install into the image.
    for name in ("pip", "pip3"):
        write_file(f"{folder}/bin/{name}", f'#!/bin/sh\nexec {folder}/bin/python -m pip "$@"\n', 0o755)
    if site_folders is None:
        site_folders = _own_site_folders()
    # This folder must exist from the start, so that a running kernel finds what conda installs later.
    conda_packages = f"{records.CONDA_PREFIX}/lib/python{major}.{minor}{abi}/site-packages"
    os.makedirs(conda_packages, exist_ok=True)
    # addsitedir also runs each folder's .pth files, which is how editable installs work. The name
    # sorts last, so that editable installs made in the sandbox come before the image's packages.
    lines = [f"import site; site.addsitedir({path!a})\n" for path in (conda_packages, *site_folders)]
    write_file(f"{packages}/~sandbox.pth", "".join(lines) + f"{records.BUNDLE}\n{_START_HOOK}\n")
    return site_folders


def redirect_scripts(folder: str, scripts: list[str], environment: str) -> None:
    """Fill `folder` with commands that run the image's scripts, such as pytest, on the layered Python."""
    os.makedirs(folder, exist_ok=True)
    runners: dict[str, str] = {}
    for script in scripts:
        source, name = os.path.split(script)
        if source not in runners:
            runners[source] = f"{folder}/.run{len(runners)}"
            quoted_source = "'" + source.replace("'", "'\\''") + "'"
            write_file(
                runners[source],
                f'#!/bin/sh\nexec {environment}/bin/python {quoted_source}/"${{0##*/}}" "$@"\n',
                0o755,
            )
        with contextlib.suppress(FileExistsError):
            os.symlink(runners[source], f"{folder}/{name}")


def redirect_conda(environment: str) -> None:
    """Put commands first on PATH that run conda on the layer. The real ones would change the host's environment."""
    for name in records.CONDAS:
        command = f"{environment}/bin/python -I -m {records.PACKAGE}.guest.conda {name}"
        write_file(f"{records.SCRIPTS}/{name}", f'#!/bin/sh\nexec {command} "$@"\n', 0o755)


def _own_site_folders() -> list[str]:
    # The agent runs with -S, which leaves a virtual environment unnoticed before Python 3.14.
    site.venv(set())
    return [path for path in site.getsitepackages() if os.path.isdir(path)]


def write_file(path: str, content: str, mode: int = 0o644) -> None:
    """Replace a file atomically, if its content differs. Another sandbox may be running from the same kept layer."""
    data = content.encode()
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as old:
        if old.read(len(data) + 1) == data:
            return
    draft = _draft_path(path)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        file.write(content)
    os.replace(draft, path)


def _replace_symlink(path: str, target: str) -> None:
    """Replace a symlink atomically, if its target differs."""
    if _target_of(path) == target:
        return
    draft = _draft_path(path)
    os.symlink(target, draft)
    os.replace(draft, path)


def _draft_path(path: str) -> str:
    return f"{os.path.dirname(path)}/{records.draft_name()}"


def link_home(home: str, links: dict[str, str]) -> None:
    """Make each path in `links`, relative to `home`, lead to its target. Call this once for each box."""
    _build_tree(links)
    if _share_layer(os.path.dirname(home)):
        _remove_stale(home, links)
    for relative in links:
        with contextlib.suppress(OSError):  # the guest's own file is in the way, and must not keep it from starting
            _link(home, relative)


def _build_tree(links: dict[str, str]) -> None:
    for relative, target in links.items():
        os.makedirs(os.path.dirname(f"{HOME_LINKS}/{relative}"), exist_ok=True)
        os.symlink(target, f"{HOME_LINKS}/{relative}")
    if os.path.isdir(HOME_LINKS):
        for entry in walk(HOME_LINKS):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, 0o555)
        os.chmod(HOME_LINKS, 0o555)


def _share_layer(layer: str) -> bool:
    """Take a shared lock on the layer for the life of the box. Return True if no other box has one."""
    descriptor = os.open(layer, os.O_RDONLY)
    is_alone = False
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_alone = True
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return is_alone


def _remove_stale(home: str, links: dict[str, str]) -> None:
    """Remove the symlinks to folders that are no longer shared, and any that lead straight to a mount."""
    with contextlib.suppress(OSError):
        for name in os.listdir(home):
            if _target_of(f"{home}/{name}") == f"{HOME_LINKS}/{name}" and not os.path.lexists(f"{HOME_LINKS}/{name}"):
                os.unlink(f"{home}/{name}")
    for relative, target in links.items():
        # A layer from an earlier release has a direct symlink, inside writable folders of its own.
        folder = os.path.dirname(f"{home}/{relative}")
        if _target_of(f"{home}/{relative}") == target and os.path.realpath(folder) == folder:
            with contextlib.suppress(OSError):
                os.unlink(f"{home}/{relative}")
                while relative := os.path.dirname(relative):
                    os.rmdir(f"{home}/{relative}")


def _link(home: str, relative: str) -> None:
    """Make a symlink at the first part of the path that is not a real folder. A folder with the guest's files stays."""
    prefix = ""
    for name in relative.split("/"):
        prefix += f"/{name}"
        if prefix == f"/{relative}":
            with contextlib.suppress(OSError):  # an empty folder from before the user's folder was shared
                os.rmdir(home + prefix)
        if os.path.islink(home + prefix) or not os.path.isdir(home + prefix):
            os.symlink(HOME_LINKS + prefix, home + prefix)
            return


def _target_of(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
