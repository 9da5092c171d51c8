"""Finding the places on this host that a guest must not write, or must not even read."""

import contextlib
import glob
import json
import os
import pwd
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from ..api.messages import Caller
from ..api.paths import RuntimePaths
from ..policy.autorun_files import ENVIRONMENT_MARKS
from ..policy.folders import SYSTEM, HostFolders, within, within_any
from .interpreters import Interpreter, search_path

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

_resolved: ContextVar[dict[str, str]] = ContextVar("resolved")


def find_host_folders(
    caller: Caller, pythons: Iterable[Interpreter], runtime_paths: RuntimePaths, workspace: str | None
) -> HostFolders:
    """Collect the home folders, the private folders, and every folder that the host runs code from.

    If the requested `workspace` is part of a package that the host imports, that whole package counts as code.
    """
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
    as_written = {*prefixes, *programs, *sources}
    parts = existing_real(f"{prefix}/{part}" for prefix in prefixes for part in _PARTS_OF_AN_ENVIRONMENT)
    programs = [*map(real, dict.fromkeys(programs)), *parts]
    sources = list(map(real, dict.fromkeys((*sources, *prefixes))))
    if workspace:
        programs += _package_holding(real(workspace), sources)

    # Jupyter's folders inside an environment or the system are read-only along with the rest of it.
    read_only = [*SYSTEM, *existing_real(f"{prefix}/{part}" for prefix in prefixes for part in ("etc", "share"))]
    private_as_written = {f"{home}/{name}": "your keys and settings" for home in homes for name in _PERSONAL}
    for paths, what in (
        (caller.jupyter_folders, "Jupyter's own files"),
        (caller.settings, "the sandbox's settings"),
    ):
        private_as_written |= {path: what for path in paths if not within_any(real(path), read_only)}
    private_as_written[caller.jupyter_runtime] = "Jupyter's own files"
    private_as_written[str(runtime_paths.state)] = "the sandboxes' state"
    private_as_written[str(runtime_paths.runtime.parent)] = "the sandboxes' sockets"
    private = {real(path): what for path, what in private_as_written.items()}
    links = {link: what for path, what in private_as_written.items() for link in _symlinks_on_the_way(path)}
    # A symlink cannot be made read-only, and whoever can replace it chooses what the host runs.
    for link in (link for path in as_written for link in _symlinks_on_the_way(path)):
        if not within_any(link, (*read_only, *programs)):
            links[link] = "programs that run outside the sandbox"
    return HostFolders(homes, private, programs, sources, links)


def existing_real(paths: Iterable[str]) -> list[str]:
    """Resolve the paths that exist, and drop duplicates."""
    return list(dict.fromkeys(map(real, filter(os.path.exists, dict.fromkeys(paths)))))


def is_environment(folder: str) -> bool:
    """Return True if a folder is a virtual environment or a conda environment."""
    return any(os.path.lexists(f"{folder}/{name}") for name in ENVIRONMENT_MARKS)


def _kernel_prefixes(jupyter_folders: Iterable[str]) -> Iterator[str]:
    """Yield the Python environment of each installed kernel, sandboxed or not."""
    for folder in dict.fromkeys(jupyter_folders):
        for file in glob.glob(f"{glob.escape(folder)}/kernels/*/kernel.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), open(file) as text:
                spec = json.load(text)
                wrapped = spec.get("metadata", {}).get("kernel_provisioner", {}).get("config", {}).get("kernel")
                program = (wrapped or spec)["argv"][0]
                programs = os.path.dirname(program)
                # A guest could create a removed environment again, and the gateway would then run its Python.
                has_gone = wrapped and "/bin/python" in program and not os.path.exists(program)
                if os.path.isabs(programs) and (has_gone or is_environment(os.path.dirname(programs))):
                    yield os.path.dirname(programs)


def _symlinks_on_the_way(path: str) -> list[str]:
    """List the location of each symlink among a path and its parents."""
    links = []
    while (parent := os.path.dirname(path)) != path:
        if real(path) != path and os.path.islink(path):
            links.append(place_of(path))
        path = parent
    return links


def _package_holding(folder: str, sources: Iterable[str]) -> list[str]:
    """Return the top-level package, if any, that holds a folder below one of the source folders."""
    tops = (
        os.path.join(source, os.path.relpath(folder, source).split("/")[0])
        for source in sources
        if within(folder, source) and folder != source
    )
    return [top for top in tops if os.path.exists(f"{top}/__init__.py")]


@contextlib.contextmanager
def path_cache() -> Iterator[None]:
    """Cache the results of `real` inside this block, in this thread only.

    One plan asks about the same few folders hundreds of times, and every start makes a plan, even a warm one. The
    cache saves a fifth to a third of the plan's CPU time.
    """
    token = _resolved.set({})
    try:
        yield
    finally:
        _resolved.reset(token)


def real(path: str) -> str:
    """Return `os.path.realpath(path)`, reusing the results for its parents inside `path_cache`."""
    if (known := _resolved.get(None)) is None:
        return os.path.realpath(path)
    if path not in known:
        parent, _, name = path.rpartition("/")
        is_plain = path.startswith("/") and name not in ("", ".", "..")
        place = f"{real(parent or '/').rstrip('/')}/{name}" if is_plain else path
        known[path] = place if is_plain and not os.path.islink(place) else os.path.realpath(place)
    return known[path]


def place_of(path: str) -> str:
    """Return the real location of a path itself, without following a final symlink."""
    return os.path.join(real(os.path.dirname(path)), os.path.basename(path))
