"""Making the layer's conda prefix look as if it held the image's environment, which is neither copied nor changed.

The solver is given a record of each of the image's packages, so it fetches only what is missing. What it fetches
expects its libraries and data in its own prefix, and finds links to the image's there. Python's packages need no
links, since the kernel imports from both places.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..wire import records
from . import layer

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


class Loan:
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
