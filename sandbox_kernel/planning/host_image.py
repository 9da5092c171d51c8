"""The `host` image: the system's programs and the user's Python, read-only, and nothing else of the host.

Where no engine can run it, a fallback image that `kernelspec add` built from the same Python is used instead.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..api.images import FALLBACK_IMAGE_PREFIX, FallbackImage
from ..api.messages import Caller, Program
from ..api.paths import RuntimePaths, digest
from ..engines import EngineRegistry, Mask, Mount
from ..errors import SandboxError
from ..hostfs.credentials import credential_files_in
from ..hostfs.symlinks import resolve
from ..policy.folders import HostFolders, outermost, within, within_any
from ..policy.regions import HOST_IMAGE
from ..policy.settings import Settings
from ..store.write_history import GuestWriteHistory
from . import environment, interpreters
from .conda import CondaPlan
from .host import existing_real, real
from .interpreters import Interpreter

_TOP_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PARTS_OF_A_VENV = ("bin", "include", "lib", "lib64", "share", "pyvenv.cfg")
# Package managers keep mirrors' passwords in these, Jupyter its token, and people their API keys.
_HIDDEN_IN_A_PREFIX = (
    *("pip.conf", "uv.toml", ".condarc", "condarc", ".mambarc", "etc/npmrc", "etc/jupyter"),
    *("conda-meta/state", "conda-meta/history", "etc/conda/activate.d/env_vars.sh", "envs", "pkgs"),
    *("bin/activate", "bin/postactivate", "share/jupyter/kernels"),
)
_HIDDEN_IN_A_PROJECT = (".git", ".env", ".envrc", ".netrc", ".npmrc", ".pypirc")


def find_fallback_image(
    settings: Settings, program: Program | None, caller: Caller, paths: RuntimePaths, engines: EngineRegistry
) -> FallbackImage:
    """Name the fallback image for a kernel's Python.

    The name stays the same when the environment is upgraded, and differs between state folders.
    """
    path = environment.python_of(program, caller)
    python = interpreters.describe(path, caller.home, caller.variables)
    tag = digest(str(paths.state), os.path.realpath(python.prefix), os.path.basename(python.executable), length=12)
    return FallbackImage(
        name=FALLBACK_IMAGE_PREFIX + tag, python=path, is_needed=_needs_fallback(settings, caller, engines)
    )


def with_fallback_image(
    settings: Settings, program: Program | None, caller: Caller, paths: RuntimePaths, engines: EngineRegistry
) -> Settings:
    """Replace the `host` image by the fallback image, if no engine can run `host`.

    That image need not exist. If it has not been built, the engine says what to do.
    """
    if not _needs_fallback(settings, caller, engines):
        return settings
    image = find_fallback_image(settings, program, caller, paths, engines).name
    return replace(settings, profile=replace(settings.profile, image=image))


def _needs_fallback(settings: Settings, caller: Caller, engines: EngineRegistry) -> bool:
    profile = settings.profile
    return profile.image == HOST_IMAGE and not engines.runs_host(profile.engine, settings.region, caller.variables)


@dataclass(frozen=True)
class HostImage:
    """The parts of the host that make up a box's root."""

    mounts: list[Mount]
    links: list[tuple[str, str]]
    """The symlinks to create at the top, such as /bin, each with its target."""
    hidden: list[str]
    """The real host paths to mask wherever a mount would show them."""
    notes: list[str]
    conda: CondaPlan = field(default_factory=CondaPlan)


def no_host_image(python: Interpreter) -> HostImage:
    """Return the host's part of a named image: only masks, since the user's environment may lie in the workspace."""
    return HostImage([], [], existing_real(f"{python.prefix}/{name}" for name in _HIDDEN_IN_A_PREFIX), [])


def host_image(
    python: Interpreter,
    host: HostFolders,
    workspace: str,
    extra: Sequence[str],
    write_history: GuestWriteHistory,
    conda: CondaPlan,
) -> HostImage:
    """Work out what to mount and what to hide for the host image. `extra` lists the files of a wrapped kernel."""
    links = [(path, os.readlink(path)) for path in _TOP_FOLDERS if os.path.islink(path)]
    system = ["/usr", *(path for path in _TOP_FOLDERS if os.path.isdir(path) and not os.path.islink(path))]
    own = [f"{python.prefix}/{part}" for part in _PARTS_OF_A_VENV] if python.is_virtual else []
    needed = [*python.base_prefixes, python.executable, *own, *python.site_folders]
    optional = [*python.sources, *python.packages, *filter(None, [python.user_programs]), *extra, *conda.shown]
    shown = []
    in_use = []
    notes = []
    for path in filter(os.path.exists, (*needed, *optional)):
        real_path = real(path)
        if path not in needed and (real_path in host.private or _passes_a_guest_symlink(path, write_history)):
            notes.append(f"{path} is on Python's path but is not shared: it leads to {real_path}.")
        elif not any(within(home, real_path) for home in host.homes):
            shown.append(os.path.normpath(path))
            in_use.append(real_path)
        elif path in needed:
            raise SandboxError(
                "bad_python",
                f"Python is installed in {path}, which cannot be shared without the whole home folder.",
                "Use a Python that has a folder of its own, or a named image.",
            )
        else:
            notes.append(f"{path} is on Python's path but is not shared, because it holds your home folder.")
    targets = outermost((*system, *_TOP_FOLDERS, *shown, *in_use))
    mounts = [
        Mount(real(target), target)
        for target in targets
        if os.path.exists(target) and target not in dict(links) and not within(target, workspace)
    ]
    prefixes = {python.prefix, *python.base_prefixes, "/usr", "/usr/local"}
    projects = [source for source in python.sources if not within(real(source), workspace)]
    hidden = [
        *(f"{prefix}/{name}" for prefix in sorted(prefixes) for name in _HIDDEN_IN_A_PREFIX),
        *(f"{project}/{name}" for project in projects for name in _HIDDEN_IN_A_PROJECT),
        *(path for project in projects for path in credential_files_in(project)),
        *conda.hidden,
        *host.private,
        *host.homes,
    ]
    hidden = existing_real(hidden)
    # The environment may itself lie in a hidden folder, as a conda environment does in its base's `envs`.
    for path in hidden:
        if within_any(path, targets):
            inner = outermost(used for used in in_use if within(used, path))
            mounts += [Mount(used, used) for used in inner if not within(used, workspace)]
    return HostImage(list(dict.fromkeys(mounts)), links, hidden, notes, conda)


def _passes_a_guest_symlink(path: str, write_history: GuestWriteHistory) -> bool:
    try:
        resolve(path, write_history)
    except SandboxError:
        return True
    return False


def masks(hidden: Iterable[str], mounts: Sequence[Mount]) -> list[Mask]:
    """Return a mask for each place where the innermost mount would show a hidden path."""
    found = []
    for path in hidden:
        for mount in mounts:
            if path != mount.source and within(path, mount.source):
                target = mount.target + path.removeprefix(mount.source)
                nearer = (m for m in mounts if within(target, m.target) and len(m.target) > len(mount.target))
                if not any(nearer):
                    found.append(Mask(target, os.path.isdir(path), path))
    return list(dict.fromkeys(found))
