"""Finding the places on this host that a guest must not write, or not even read."""

import contextlib
import glob
import json
import os
import pwd
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..api.messages import Caller
from ..api.paths import RuntimePaths
from ..policy.autorun_files import ENVIRONMENT_MARKS
from ..policy.folders import SYSTEM, HostFolders, within
from .interpreters import Interpreter, search_path
from .lookups import place_of, real

_PERSONAL = (".ssh", ".gnupg", ".aws", ".kube", ".docker", ".config", ".ipython", ".jupyter", ".jupyterhub", ".pip")
_PARTS_OF_AN_ENVIRONMENT = (
    "bin",
    "conda-meta",
    "condabin",
    "envs",
    "etc",
    "include",
    "lib",
    "lib64",
    "pkgs",
    "share",
)
_OUR_CODE = str(Path(__file__).resolve().parents[1])


def find_host_folders(
    caller: Caller, pythons: Iterable[Interpreter], places: RuntimePaths, wanted: str | None
) -> HostFolders:
    homes = [caller.home]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    homes = list(dict.fromkeys(map(real, homes)))
    prefixes = list({sys.prefix, sys.base_prefix, *_kernel_prefixes(caller.jupyter_folders)})
    programs = [_OUR_CODE, *search_path(caller.variables.get("PATH"))]
    sources = []
    for python in pythons:
        prefixes += [python.prefix, *python.base_prefixes]
        programs += [*python.site_folders, *python.packages, *filter(None, [python.user_programs])]
        sources += python.sources
    written = {*prefixes, *programs, *sources}
    parts = existing_real(f"{prefix}/{part}" for prefix in prefixes for part in _PARTS_OF_AN_ENVIRONMENT)
    programs = [*map(real, dict.fromkeys(programs)), *parts]
    sources = list(map(real, dict.fromkeys((*sources, *prefixes))))
    if wanted:
        programs += _package_holding(real(wanted), sources)

    # Jupyter's folders inside an environment or the system are read-only along with the rest of it.
    covered = [*SYSTEM, *existing_real(f"{prefix}/{part}" for prefix in prefixes for part in ("etc", "share"))]
    named = {f"{home}/{name}": "your keys and settings" for home in homes for name in _PERSONAL}
    for paths, what in (
        (caller.jupyter_folders, "Jupyter's own files"),
        (caller.settings, "the sandbox's settings"),
    ):
        named |= {path: what for path in paths if not _within_any(real(path), covered)}
    named[caller.jupyter_runtime] = "Jupyter's own files"
    named[str(places.state)] = "the sandboxes' state"
    named[str(places.runtime.parent)] = "the sandboxes' sockets"
    private = {real(path): what for path, what in named.items()}
    links = {link: what for path, what in named.items() for link in _links_in(path)}
    # A link cannot be made read-only, and whoever can replace it chooses what the host runs.
    for link in (link for path in written for link in _links_in(path)):
        if not _within_any(link, (*covered, *programs)):
            links[link] = "programs that run outside the sandbox"
    return HostFolders(homes, private, programs, sources, links)


def existing_real(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(real, filter(os.path.exists, dict.fromkeys(paths)))))


def is_environment(folder: str) -> bool:
    return any(os.path.lexists(f"{folder}/{name}") for name in ENVIRONMENT_MARKS)


def _kernel_prefixes(jupyter_folders: Iterable[str]) -> Iterator[str]:
    """The environments that installed kernels run on, sandboxed or not."""
    for folder in dict.fromkeys(jupyter_folders):
        for file in glob.glob(f"{glob.escape(folder)}/kernels/*/kernel.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), open(file) as text:
                spec = json.load(text)
                wrapped = spec.get("metadata", {}).get("kernel_provisioner", {}).get("config", {}).get("kernel")
                programs = os.path.dirname(program := (wrapped or spec)["argv"][0])
                # One that has been removed would be a guest's to make again, and the gateway would then run it.
                has_gone = wrapped and "/bin/python" in program and not os.path.exists(program)
                if os.path.isabs(programs) and (has_gone or is_environment(os.path.dirname(programs))):
                    yield os.path.dirname(programs)


def _within_any(path: str, folders: Iterable[str]) -> bool:
    return any(within(path, folder) for folder in folders)


def _links_in(path: str) -> list[str]:
    """Where each link on the way to `path` itself lies."""
    links = []
    while (parent := os.path.dirname(path)) != path:
        if real(path) != path and os.path.islink(path):
            links.append(place_of(path))
        path = parent
    return links


def _package_holding(folder: str, sources: Iterable[str]) -> list[str]:
    """The importable package, if any, that a folder below a source folder is part of."""
    tops = (
        os.path.join(s, os.path.relpath(folder, s).split("/")[0]) for s in sources if within(folder, s) and folder != s
    )
    return [top for top in tops if os.path.exists(f"{top}/__init__.py")]
