"""Sharing NVIDIA GPUs: either this machine's devices and driver, or a request to the engine's machine."""

import glob
import logging
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..engines import Capabilities, Mount
from ..engines.base import Device
from ..errors import SandboxError
from ..policy.folders import within
from ..policy.host_resources import ALL_GPUS, Gpus
from ..policy.settings import Settings

log = logging.getLogger(__name__)

_ROOT = "NVIDIA_DRIVER_ROOT"
"""NVIDIA's own variable for where the driver is installed, if that is not /."""
VARIABLES = (_ROOT,)

_NEEDED = ("nvidiactl", "nvidia-uvm")
_OPTIONAL = ("nvidia-uvm-tools",)
_LIBRARY_FOLDERS = (
    *("usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/nvidia/current", "usr/lib64", "usr/lib"),
    *("usr/local/nvidia/lib64", "run/opengl-driver/lib"),
)
# These are the libraries for computing and video. Graphics would need more devices.
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvidia-(allocator|cfg|encode|gpucomp|ml|nvvm\d*|opencl|opticalflow|pkcs11.*"
    r"|ptxjitcompiler|sandboxutils))\.so[.\d]*"
)
_PROGRAMS = ("usr/bin/nvidia-smi", "usr/local/nvidia/bin/nvidia-smi")
_IMAGE_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64")
"""Every distribution's loader looks in one of these, so the image's own LD_LIBRARY_PATH can stay."""
_HOST_IMAGE_FOLDER = "/nvidia"


@dataclass(frozen=True)
class GpuPlan:
    """What the shared GPUs add to a box."""

    devices: tuple[Device, ...] = ()
    request: Gpus = field(default_factory=Gpus)
    """The GPUs to ask the engine for, if they are on another machine."""
    mounts: tuple[Mount, ...] = ()
    folder: str | None = None
    """A folder in the box to put on PATH and LD_LIBRARY_PATH."""
    notes: tuple[str, ...] = ()

    def added_to(self, env: dict[str, str]) -> dict[str, str]:
        """Return the environment with `folder` first on LD_LIBRARY_PATH."""
        if not self.folder:
            return env
        folders = filter(None, (self.folder, env.get("LD_LIBRARY_PATH")))
        return env | {"LD_LIBRARY_PATH": ":".join(folders)}


def plan(settings: Settings, variables: Mapping[str, str], capabilities: Capabilities, on_host: bool) -> GpuPlan:
    """Plan the GPUs that the profile asks for, within the ceiling. Raise SandboxError if this machine lacks them."""
    requested = settings.profile.gpus
    root = os.path.join("/", variables.get(_ROOT, ""))
    allowed = requested.at_most(settings.max_gpus)
    present = _present(root) if capabilities.mount else []
    if not allowed:
        if requested:
            return GpuPlan(notes=("No GPU is shared: the ceiling allows none.",))
        if not present:
            return GpuPlan()
        hint = 'To share one, set gpus = "all" in sandbox.toml.' if settings.max_gpus else "The ceiling allows none."
        return GpuPlan(notes=(f"This machine has an NVIDIA GPU, which is not shared. {hint}",))
    if not (present or on_host):
        return GpuPlan(request=allowed, notes=(f"The engine shares {_describe(allowed)}.",))
    numbers = _choose(allowed, present, is_capped=allowed != requested)
    devices = _devices(root, numbers)
    notes = (f"NVIDIA GPU {', '.join(map(str, numbers))} of this machine's {len(present)}: shared.",)
    libraries, programs = _driver(root)
    log.debug("Sharing the GPUs %s, with the driver at %s", numbers, libraries["libcuda.so.1"])
    if not on_host:
        mounts = [
            Mount(path, f"{folder}/{name}") for name, path in libraries.items() for folder in _IMAGE_LIBRARY_FOLDERS
        ]
        mounts += [Mount(path, f"/usr/bin/{name}") for name, path in programs.items()]
        return GpuPlan(devices, mounts=tuple(mounts), notes=notes)
    if root == "/" and all(within(path, "/usr") and "/local/" not in path for path in libraries.values()):
        return GpuPlan(devices, notes=notes)  # the host image has this driver already
    mounts = [Mount(path, f"{_HOST_IMAGE_FOLDER}/{name}") for name, path in (libraries | programs).items()]
    return GpuPlan(devices, mounts=tuple(mounts), folder=_HOST_IMAGE_FOLDER, notes=notes)


def _present(root: str) -> list[int]:
    """List the numbers of this machine's GPUs."""
    names = glob.glob("nvidia[0-9]*", root_dir=f"{root}/dev")
    return sorted(int(name[6:]) for name in names if name[6:].isdecimal() and _is_device(f"{root}/dev/{name}"))


def _is_device(path: str) -> bool:
    """Return True for a character device. A symlink does not count, since it could lead to any other device."""
    try:
        return stat.S_ISCHR(os.lstat(path).st_mode)
    except OSError:
        return False


def _choose(requested: Gpus, present: list[int], is_capped: bool) -> list[int]:
    """Return the numbers of the GPUs to share. A count that the ceiling set may exceed what the machine has."""
    if not present:
        hint = "Check that `nvidia-smi` works outside the sandbox, or set gpus = 0."
        raise SandboxError("no_gpu", "`gpus` is set, and this machine has no NVIDIA GPU.", hint)
    is_too_many = len(present) < requested.count < ALL_GPUS and not is_capped
    if is_too_many or not set(requested.numbers) <= set(present):
        message = f"`gpus` asks for {_describe(requested)}, and this machine has {present}."
        raise SandboxError("no_gpu", message, "A GPU's number is the one in its name, as in /dev/nvidia0.")
    return list(requested.numbers or present[: requested.count])


def _devices(root: str, numbers: list[int]) -> tuple[Device, ...]:
    names = (*_NEEDED, *_OPTIONAL, *(f"nvidia{number}" for number in numbers))
    found = {name: path for name in names if _is_device(path := os.path.join(root, "dev", name))}
    for name in _NEEDED:
        if name not in found:
            hint = "Run `nvidia-modprobe -u -c 0`, which loads that part of the driver. A sandbox cannot."
            raise SandboxError("no_gpu", f"CUDA needs /dev/{name}, which this machine does not have yet.", hint)
    return tuple(Device(path, f"/dev/{name}") for name, path in found.items())


def _driver(root: str) -> tuple[dict[str, str], dict[str, str]]:
    """Find the driver's libraries and its programs, each by file name."""

    def files(*patterns: str) -> dict[str, str]:
        paths = (os.path.join(root, path) for pattern in patterns for path in sorted(glob.glob(pattern, root_dir=root)))
        usable = [path for path in paths if "/i386-" not in path and os.path.isfile(path)]
        # Reversed, so that the first file of each name wins.
        return {os.path.basename(path): os.path.realpath(path) for path in reversed(usable)}

    found = files(*(f"{folder}/lib{start}*" for folder in _LIBRARY_FOLDERS for start in ("cuda", "nv")))
    libraries = {name: found[name] for name in sorted(found) if _LIBRARY.fullmatch(name)}
    if "libcuda.so.1" not in libraries:
        hint = f"Install NVIDIA's driver with its CUDA library, or set {_ROOT} to where it is."
        raise SandboxError("no_gpu", "This machine has an NVIDIA GPU, but libcuda.so.1 was not found.", hint)
    return libraries, files(*_PROGRAMS)


def _describe(gpus: Gpus) -> str:
    if gpus.numbers:
        return f"the GPUs {list(gpus.numbers)}"
    if gpus.count == ALL_GPUS:
        return "all GPUs"
    return "1 GPU" if gpus.count == 1 else f"{gpus.count} GPUs"
