"""`conda`, `mamba` and `micromamba` in a sandbox. Run this as a module, with the tool's name and its arguments.

It runs the real tool on the layer's conda prefix, which is made to look as if it held the image's environment. That
environment is neither copied nor changed. The solver gets a placeholder record for each of the image's packages, so it
fetches only what is missing. A fetched package expects its libraries and data in its own prefix, and finds symlinks to
the image's there. Python packages need no symlinks, since the kernel imports from both places.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ..wire import records
from .agent import layer
from .files.walk import walk

_PLACEHOLDER_KEY = "lent_by_sandbox"
_LARGE_KEYS = ("files", "paths_data", "link", "extracted_package_dir", "package_tarball_full_path")
_NOT_LINKED = re.compile(
    r"conda-meta|envs|pkgs|condabin|etc/(conda|jupyter)|share/jupyter|lib/python[0-9.]+t?|bin/(python|pip)[0-9.]*"
)
_NEVER_LINKED_WHOLE = ("bin", "etc", "lib", "share")
_LOADED_AT_START = ("python", "pyzmq")
_LIBRARY = re.compile(r"lib/[^/]+\.so(\.[0-9.]+)?")

_CACHE = f"{records.CONDA_PREFIX}-cache"
_CHANGING_COMMANDS = ("install", "update", "upgrade", "remove", "uninstall")
_PREFIX_COMMANDS = (*_CHANGING_COMMANDS, "list", "export", "env", "repoquery")
_CONDA_ENV = {
    "CONDA_PREFIX": records.CONDA_PREFIX,
    "MAMBA_ROOT_PREFIX": _CACHE,
    **dict.fromkeys(("CONDA_ALWAYS_YES", "MAMBA_ALWAYS_YES"), "true"),
    **dict.fromkeys(("CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY", "MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY"), "false"),
    "CONDA_AGGRESSIVE_UPDATE_PACKAGES": "",
    "CONDA_NOTIFY_OUTDATED_CONDA": "false",
}


def image_environment() -> str | None:
    """Return the conda environment whose packages the layer's Python imports, if there is one."""
    base = sys.base_prefix
    is_seen = any(path.startswith(f"{base}/lib/") and path.endswith("/site-packages") for path in sys.path)
    return base if is_seen and os.path.isdir(f"{base}/conda-meta") else None


class CondaOverlay:
    """The placeholder records and symlinks that show the image's environment in the layer's prefix."""

    def __init__(self, image: str | None, prefix: str) -> None:
        self._image = image
        self._prefix = prefix
        self._image_records = (
            {record["name"]: (file, record) for file, record in _package_records(image)} if image else {}
        )

    def begin(self) -> None:
        """Prepare the prefix for conda. Remove the symlinks to folders, since conda would write through them."""
        os.makedirs(f"{self._prefix}/conda-meta", exist_ok=True)
        for file, record in _package_records(self._prefix):
            if _PLACEHOLDER_KEY in record:
                os.unlink(file)
        self.end()
        links = set()
        for path in self._image_symlinks():
            if os.path.isfile(path):
                links.add(os.path.relpath(path, self._prefix))
            else:
                os.unlink(path)
        placeholders = {name: self._image_records[name][1] for name in self.image_only()}
        for name, record in placeholders.items():
            # The record lists the symlinks as its files, so conda removes them when it installs another version.
            files = [path for path in record.get("files", ()) if path in links]
            paths = [{"_path": path, "path_type": "softlink"} for path in files]
            placeholder = {key: value for key, value in record.items() if key not in _LARGE_KEYS}
            placeholder |= {"files": files, "paths_data": {"paths_version": 1, "paths": paths}, _PLACEHOLDER_KEY: True}
            layer.write_file(
                f"{self._prefix}/conda-meta/{os.path.basename(self._image_records[name][0])}", json.dumps(placeholder)
            )
        layer.write_file(f"{self._prefix}/conda-meta/pinned", "".join(f"{pin}\n" for pin in self._pins(placeholders)))
        open(f"{self._prefix}/conda-meta/history", "a").close()
        if "python" in placeholders:  # the scripts that conda installs name these in their first line
            for name in ("python", "python3", "python{}.{}".format(*sys.version_info)):
                layer.write_file(f"{self._prefix}/bin/{name}", f'#!/bin/sh\nexec {sys.prefix}/bin/python "$@"\n', 0o755)

    def end(self) -> None:
        """Make a symlink to each of the image's files that the layer lacks, unless its package was replaced."""
        if self._image:
            replaced = {
                record["name"] for _, record in _package_records(self._prefix) if _PLACEHOLDER_KEY not in record
            }
            old = (record for name, (_, record) in self._image_records.items() if name in replaced)
            self._link_missing("", {path for record in old for path in record.get("files", ())})

    def image_only(self) -> list[str]:
        """List the image's packages of which the layer has no record."""
        return sorted(self._image_records.keys() - {record["name"] for _, record in _package_records(self._prefix)})

    def _pins(self, packages: dict[str, dict[str, Any]]) -> Iterator[str]:
        """Pin Python and the libraries that a kernel loads at its start. It would never load newer ones."""
        if "python" not in packages:
            yield "python {}.{}.*".format(*sys.version_info)
        needed = set()
        pending = list(_LOADED_AT_START)
        while pending:
            if (name := pending.pop()) in packages and name not in needed:
                needed.add(name)
                pending += [re.split("[^A-Za-z0-9_.-]", spec)[0] for spec in packages[name].get("depends", ())]
        for name in sorted(needed):
            if name == "python" or any(map(_LIBRARY.fullmatch, packages[name].get("files", ()))):
                yield f"{name} =={packages[name]['version']}"
        with contextlib.suppress(OSError), open(f"{self._image}/conda-meta/pinned") as lines:
            yield from map(str.strip, lines)

    def _image_symlinks(self) -> Iterator[str]:
        """Yield the symlinks that `_link_missing` made. Each leads to the same path in another prefix.

        That prefix need not be this image's, since a snapshot may come from another machine.
        """
        start = len(self._prefix)
        for entry in walk(self._prefix, enter=lambda folder: not _NOT_LINKED.fullmatch(folder.path[start + 1 :])):
            if entry.is_symlink():
                target = os.readlink(entry)
                if os.path.isabs(target) and target.endswith(entry.path[start:]) and target != entry.path:
                    yield entry.path

    def _link_missing(self, folder: str, replaced: set[str]) -> None:
        """Link the image's entries below `folder`. A folder that the layer lacks takes one symlink."""
        if not os.access(f"{self._image}/{folder}", os.R_OK):
            return
        for name in os.listdir(f"{self._image}/{folder}"):
            path = os.path.join(folder, name)
            in_image = f"{self._image}/{path}"
            in_layer = f"{self._prefix}/{path}"
            is_redirected = folder == "bin" and os.path.lexists(f"{records.SCRIPTS}/{name}")
            is_a_setting = not folder and not os.path.isdir(in_image)
            if (
                _NOT_LINKED.fullmatch(path)
                or is_redirected
                or is_a_setting
                or path in replaced
                or os.path.islink(in_layer)
            ):
                continue
            if path in _NEVER_LINKED_WHOLE:
                os.makedirs(in_layer, exist_ok=True)
            if not os.path.exists(in_layer):
                os.symlink(in_image, in_layer)
            elif os.path.isdir(in_layer) and os.path.isdir(in_image):
                self._link_missing(path, replaced)


def _package_records(prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path and the content of each valid package record in a prefix."""
    for file in glob.glob(f"{glob.escape(prefix)}/conda-meta/*.json"):
        with contextlib.suppress(OSError, ValueError), open(file, "rb") as text:
            if isinstance(record := json.load(text), dict) and {"name", "version"} <= record.keys():
                yield file, record


def find_tool(requested: str) -> str | None:
    """Find the real program. Fall back on another kind of conda, since they all take the same commands."""
    path = ":".join(folder for folder in os.get_exec_path() if folder != records.SCRIPTS)
    named = [os.environ.get(name, "") for name in ("CONDA_EXE", "MAMBA_EXE")]
    for name in (requested, *records.CONDAS):
        found = next((tool for tool in named if os.path.basename(tool) == name), name)
        if tool := shutil.which(found, path=path):
            return tool
    return shutil.which(named[1]) if named[1] else None


def without_own_prefix(arguments: list[str], image: str | None) -> list[str]:
    """Drop each option that names the kernel's own environment, such as `--prefix {sys.prefix}`."""
    prefixes = (sys.prefix, image)
    names = (os.environ.get("CONDA_DEFAULT_ENV"),)
    own_values = {"-p": prefixes, "--prefix": prefixes, "-n": names, "--name": names}
    kept: list[str] = []
    for word in arguments:
        option, _, value = word.partition("=")
        if kept and word in own_values.get(kept[-1], ()):
            kept.pop()
        elif value not in own_values.get(option, ()):
            kept.append(word)
    return kept


def main(requested: str, arguments: list[str]) -> int:
    """Run the tool, and return its exit status. Only one command at a time works on the layer's prefix."""
    if not (tool := find_tool(requested)):
        _notice("No conda was found for this kernel. Use `%pip install`, or `%sandbox install conda`.")
        return 127
    command = next((word for word in arguments if not word.startswith("-")), "")
    image = image_environment()
    argv = [tool, *without_own_prefix(arguments, image)]
    env = {"CONDA_PKGS_DIRS": f"{_CACHE}/pkgs", **os.environ, **_CONDA_ENV}
    env.pop("CONDA_DEFAULT_ENV", None)
    if command not in _PREFIX_COMMANDS:
        os.execve(tool, [tool, *arguments], env)
    os.makedirs(f"{_CACHE}/tmp", exist_ok=True)
    signal.signal(signal.SIGINT, lambda *_: None)  # conda gets it too, and undoes its work
    with open(f"{_CACHE}/turn", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        overlay = CondaOverlay(image, records.CONDA_PREFIX)
        try:
            overlay.begin()
            status = subprocess.call(argv, env={**env, "TMPDIR": f"{_CACHE}/tmp"})  # /tmp counts as memory
        finally:
            overlay.end()
            shutil.rmtree(f"{_CACHE}/tmp", ignore_errors=True)
        if kept := [name for name in overlay.image_only() if name in arguments]:
            _notice(f"{image} is read-only, so its own {' and '.join(kept)} can still be used.")
    if status and command in _CHANGING_COMMANDS and "CONDARC" not in env:
        _notice('If it could not reach its channels: add "@conda" to allow_net in sandbox.toml.')
    return status if status >= 0 else 128 - status


def _notice(text: str) -> None:
    print(f"[sandbox] {text}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
