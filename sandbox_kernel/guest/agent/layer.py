"""The layer's Python environment: a writable virtual environment over the image's read-only Python.

pip installs into it, and its packages come before the image's on `sys.path`.
"""

from __future__ import annotations

import contextlib
import os
import site
import sys

from ...wire import records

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
    with contextlib.suppress(OSError):
        if os.readlink(path) == target:
            return
    draft = _draft_path(path)
    os.symlink(target, draft)
    os.replace(draft, path)


def _draft_path(path: str) -> str:
    return f"{os.path.dirname(path)}/{records.draft_name()}"
