"""`conda`, `mamba` and `micromamba` in a sandbox: the real one, aimed at the layer. Run as a module, with its name."""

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

_MARK = "lent_by_sandbox"
_BULK = ("files", "paths_data", "link", "extracted_package_dir", "package_tarball_full_path")
_NOT_LINKED = re.compile(
    r"conda-meta|envs|pkgs|condabin|etc/(conda|jupyter)|share/jupyter|lib/python[0-9.]+t?|bin/(python|pip)[0-9.]*"
)
_NEVER_WHOLE = ("bin", "etc", "lib", "share")
_LOADED_AT_START = ("python", "pyzmq")
_LIBRARY = re.compile(r"lib/[^/]+\.so(\.[0-9.]+)?")


def image_environment() -> str | None:
    """The conda environment whose packages the layer's Python sees, if there is one."""
    base = sys.base_prefix
    is_seen = any(path.startswith(f"{base}/lib/") and path.endswith("/site-packages") for path in sys.path)
    return base if is_seen and os.path.isdir(f"{base}/conda-meta") else None


class CondaOverlay:
    def __init__(self, image: str | None, prefix: str) -> None:
        self._image, self._prefix = image, prefix
        self._theirs = {record["name"]: (file, record) for file, record in _records(image)} if image else {}

    def begin(self) -> None:
        """Before the manager runs. It would write through a link to a folder, so those go meanwhile."""
        os.makedirs(f"{self._prefix}/conda-meta", exist_ok=True)
        for file, record in _records(self._prefix):
            if _MARK in record:
                os.unlink(file)
        self.end()
        links = set()
        for path in self._links(self._prefix):
            if os.path.isfile(path):
                links.add(os.path.relpath(path, self._prefix))
            else:
                os.unlink(path)
        lent = {name: self._theirs[name][1] for name in self.absent()}
        for name, record in lent.items():
            # With its links as its files, a package gives way when another version is installed.
            files = [path for path in record.get("files", ()) if path in links]
            paths = [{"_path": path, "path_type": "softlink"} for path in files]
            brief = {key: value for key, value in record.items() if key not in _BULK}
            brief |= {"files": files, "paths_data": {"paths_version": 1, "paths": paths}, _MARK: True}
            layer.write(f"{self._prefix}/conda-meta/{os.path.basename(self._theirs[name][0])}", json.dumps(brief))
        layer.write(f"{self._prefix}/conda-meta/pinned", "".join(f"{pin}\n" for pin in self._pins(lent)))
        open(f"{self._prefix}/conda-meta/history", "a").close()
        if "python" in lent:  # for the first lines of the scripts that are installed
            for name in ("python", "python3", "python{}.{}".format(*sys.version_info)):
                layer.write(f"{self._prefix}/bin/{name}", f'#!/bin/sh\nexec {sys.prefix}/bin/python "$@"\n', 0o755)

    def end(self) -> None:
        if self._image:
            replaced = {record["name"] for _, record in _records(self._prefix) if _MARK not in record}
            old = (record for name, (_, record) in self._theirs.items() if name in replaced)
            self._link_missing("", {path for record in old for path in record.get("files", ())})

    def absent(self) -> list[str]:
        """The image's packages of which the layer has no record."""
        return sorted(self._theirs.keys() - {record["name"] for _, record in _records(self._prefix)})

    def _pins(self, packages: dict[str, dict[str, Any]]) -> Iterator[str]:
        """A kernel loads some of the image's libraries as it starts, and would then never load newer ones."""
        if "python" not in packages:
            yield "python {}.{}.*".format(*sys.version_info)
        needed, waiting = set(), list(_LOADED_AT_START)
        while waiting:
            if (name := waiting.pop()) in packages and name not in needed:
                needed.add(name)
                waiting += [re.split("[^A-Za-z0-9_.-]", spec)[0] for spec in packages[name].get("depends", ())]
        for name in sorted(needed):
            if name == "python" or any(map(_LIBRARY.fullmatch, packages[name].get("files", ()))):
                yield f"{name} =={packages[name]['version']}"
        with contextlib.suppress(OSError), open(f"{self._image}/conda-meta/pinned") as lines:
            yield from map(str.strip, lines)

    def _links(self, folder: str) -> Iterator[str]:
        """Ours: each leads to the same place in another prefix, which may be that of a snapshot's maker."""
        for entry in list(os.scandir(folder)):
            below = entry.path[len(self._prefix) :]
            if entry.is_symlink():
                target = os.readlink(entry)
                if os.path.isabs(target) and target.endswith(below) and target != entry.path:
                    yield entry.path
            elif entry.is_dir() and not _NOT_LINKED.fullmatch(below[1:]):
                yield from self._links(entry.path)

    def _link_missing(self, folder: str, replaced: set[str]) -> None:
        """One link stands for a whole folder in which the layer has nothing."""
        for name in os.listdir(f"{self._image}/{folder}") if os.access(f"{self._image}/{folder}", os.R_OK) else ():
            path = os.path.join(folder, name)
            theirs, ours = f"{self._image}/{path}", f"{self._prefix}/{path}"
            is_redirected = folder == "bin" and os.path.lexists(f"{records.SCRIPTS}/{name}")
            is_a_setting = not folder and not os.path.isdir(theirs)
            if _NOT_LINKED.fullmatch(path) or is_redirected or is_a_setting or path in replaced or os.path.islink(ours):
                continue
            if path in _NEVER_WHOLE:
                os.makedirs(ours, exist_ok=True)
            if not os.path.exists(ours):
                os.symlink(theirs, ours)
            elif os.path.isdir(ours) and os.path.isdir(theirs):
                self._link_missing(path, replaced)


def _records(prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in glob.glob(f"{glob.escape(prefix)}/conda-meta/*.json"):
        with contextlib.suppress(OSError, ValueError), open(file, "rb") as text:
            if isinstance(record := json.load(text), dict) and {"name", "version"} <= record.keys():
                yield file, record


_CACHE = f"{records.CONDA_PREFIX}-cache"
_CHANGING = ("install", "update", "upgrade", "remove", "uninstall")
_ABOUT_A_PREFIX = (*_CHANGING, "list", "export", "env", "repoquery")
_SETTINGS = {
    "CONDA_PREFIX": records.CONDA_PREFIX,
    "MAMBA_ROOT_PREFIX": _CACHE,
    **dict.fromkeys(("CONDA_ALWAYS_YES", "MAMBA_ALWAYS_YES"), "true"),
    **dict.fromkeys(("CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY", "MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY"), "false"),
    "CONDA_AGGRESSIVE_UPDATE_PACKAGES": "",
    "CONDA_NOTIFY_OUTDATED_CONDA": "false",
}


def real_tool(wanted: str) -> str | None:
    """Any of them will do, since they take the same commands."""
    path = ":".join(folder for folder in os.get_exec_path() if folder != records.SCRIPTS)
    named = [os.environ.get(name, "") for name in ("CONDA_EXE", "MAMBA_EXE")]
    for name in (wanted, *records.CONDAS):
        found = next((tool for tool in named if os.path.basename(tool) == name), name)
        if tool := shutil.which(found, path=path):
            return tool
    return shutil.which(named[1]) if named[1] else None


def for_the_layer(arguments: list[str], image: str | None) -> list[str]:
    """Without an option that names the kernel's own environment, as in `--prefix {sys.prefix}`."""
    prefixes, names = (sys.prefix, image), (os.environ.get("CONDA_DEFAULT_ENV"),)
    meant = {"-p": prefixes, "--prefix": prefixes, "-n": names, "--name": names}
    kept: list[str] = []
    for word in arguments:
        option, _, value = word.partition("=")
        if kept and word in meant.get(kept[-1], ()):
            kept.pop()
        elif value not in meant.get(option, ()):
            kept.append(word)
    return kept


def main(wanted: str, arguments: list[str]) -> int:
    if not (tool := real_tool(wanted)):
        _say("No conda was found for this kernel. Use `%pip install`, or `%sandbox install conda`.")
        return 127
    command, image = next((word for word in arguments if not word.startswith("-")), ""), image_environment()
    argv, env = (
        [tool, *for_the_layer(arguments, image)],
        {"CONDA_PKGS_DIRS": f"{_CACHE}/pkgs", **os.environ, **_SETTINGS},
    )
    env.pop("CONDA_DEFAULT_ENV", None)
    if command not in _ABOUT_A_PREFIX:
        os.execve(tool, [tool, *arguments], env)
    os.makedirs(f"{_CACHE}/tmp", exist_ok=True)
    signal.signal(signal.SIGINT, lambda *_: None)  # the manager gets it too, and undoes its work
    with open(f"{_CACHE}/turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        loan = CondaOverlay(image, records.CONDA_PREFIX)
        try:
            loan.begin()
            status = subprocess.call(argv, env={**env, "TMPDIR": f"{_CACHE}/tmp"})  # /tmp counts as memory
        finally:
            loan.end()
            shutil.rmtree(f"{_CACHE}/tmp", ignore_errors=True)
        if kept := [name for name in loan.absent() if name in arguments]:
            _say(f"{image} is read-only, so its own {' and '.join(kept)} can still be used.")
    if status and command in _CHANGING and "CONDARC" not in env:
        _say('If it could not reach its channels: add "@conda" to allow_net in sandbox.toml.')
    return status if status >= 0 else 128 - status


def _say(text: str) -> None:
    print(f"[sandbox] {text}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
