"""A script that prints where the code of the interpreter that runs it lives. It must work on Python 3.9."""

from __future__ import annotations

import glob
import json
import os
import site
import sys
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit


def redirected_packages() -> Iterator[str]:
    """Yield the editable installs that work through an import hook, and so are not on sys.path."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):  # setuptools
            for path in getattr(module, "MAPPING", {}).values():
                yield path if os.path.exists(path) else path + ".py"
        elif name == "editables.redirector":  # hatchling, pdm
            for path in module.RedirectingFinder._redirections.values():
                yield os.path.dirname(path) if path.endswith("/__init__.py") else path


def editable_projects(site_folders: list[str]) -> Iterator[str]:
    """Yield the folder of each project that is installed in editable mode."""
    for folder in site_folders:
        for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
            try:
                with open(record) as file:
                    origin = json.load(file)
                if origin.get("dir_info", {}).get("editable"):
                    yield unquote(urlsplit(origin["url"]).path)
            except (OSError, ValueError, KeyError):
                continue


def describe() -> dict[str, object]:
    user_site = site.getusersitepackages() if site.ENABLE_USER_SITE else None
    candidates = [*filter(None, [user_site]), *site.getsitepackages()]
    site_folders = [path for path in sys.path if path in candidates]
    packages = list(redirected_packages())
    known = [*sys.path, *packages]
    # Other build systems' hooks are opaque, so all of such a project is shown.
    opaque = [
        project
        for project in editable_projects(site_folders)
        if not any((path + "/").startswith(project.rstrip("/") + "/") and path not in site_folders for path in known)
    ]
    return {
        "executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        "prefix": sys.prefix,
        "base_prefixes": sorted({sys.base_prefix, sys.base_exec_prefix}),
        "site_folders": site_folders,
        "watched": candidates,
        "user_programs": os.path.join(site.getuserbase(), "bin") if user_site in site_folders else None,
        "sources": [path for path in (*sys.path, *opaque) if os.path.isabs(path) and path not in site_folders],
        "packages": packages,
    }


if __name__ == "__main__":
    # This runs with -S to skip sitecustomize, which a workspace could supply through an editable install.
    vars(site).update(execsitecustomize=lambda: None, execusercustomize=lambda: None)
    sys.path[:] = filter(None, sys.path)
    site.main()
    print("\n" + json.dumps(describe()))
