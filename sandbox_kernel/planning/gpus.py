"""NVIDIA GPUs: this machine's devices and driver, or a request to the machine that the engine runs on."""

import glob
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..engines import Capabilities, Mount
from ..engines.base import Device
from ..errors import SandboxError
from ..policy.folders import within
from ..policy.gpus import ALL, Gpus
from ..policy.settings import Settings

_ROOT = "NVIDIA_DRIVER_ROOT"
"""NVIDIA's own name for where a driver is installed, if not in /."""
VARIABLES = (_ROOT,)

_NEEDED, _OPTIONAL = ("nvidiactl", "nvidia-uvm"), ("nvidia-uvm-tools",)
_LIBRARY_FOLDERS = (
    *("usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/nvidia/current", "usr/lib64", "usr/lib"),
    *("usr/local/nvidia/lib64", "run/opengl-driver/lib"),
)
# Those for computing and video. Graphics would need more devices.
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvidia-(allocator|cfg|encode|gpucomp|ml|nvvm\d*|opencl|opticalflow|pkcs11.*"
    r"|ptxjitcompiler|sandboxutils))\.so[.\d]*"
)
_PROGRAMS = ("usr/bin/nvidia-smi", "usr/local/nvidia/bin/nvidia-smi")
_IN_AN_IMAGE = ("/usr/lib", "/usr/lib64")
"""Every distribution's loader looks in one of these, so the image's own LD_LIBRARY_PATH can stay."""
_BESIDE_THE_HOSTS = "/nvidia"


@dataclass(frozen=True)
class GpuPlan:
    devices: tuple[Device, ...] = ()
    request: Gpus = field(default_factory=Gpus)
    mounts: tuple[Mount, ...] = ()
    folder: str | None = None
    """One to put on PATH and LD_LIBRARY_PATH."""
    notes: tuple[str, ...] = ()

    def added_to(self, env: dict[str, str]) -> dict[str, str]:
        folders = filter(None, (self.folder, env.get("LD_LIBRARY_PATH")))
        return env | {"LD_LIBRARY_PATH": ":".join(folders)} if self.folder else env


def plan(settings: Settings, variables: Mapping[str, str], can: Capabilities, on_host: bool) -> GpuPlan:
    asked, root = settings.profile.gpus, os.path.join("/", variables.get(_ROOT, ""))
    wanted, present = asked.at_most(settings.max_gpus), _present(root) if can.mount else []
    if not wanted:
        if asked:
            return GpuPlan(notes=("No GPU is shared: the ceiling allows none.",))
        how = 'To share one, set gpus = "all" in sandbox.toml.' if settings.max_gpus else "The ceiling allows none."
        return GpuPlan(notes=(f"This machine has an NVIDIA GPU, which is not shared. {how}",) if present else ())
    if not (present or on_host):
        return GpuPlan(request=wanted, notes=(f"The engine shares {_in_words(wanted)}.",))
    numbers = _choose(wanted, present, is_capped=wanted != asked)
    devices = _devices(root, numbers)
    notes = (f"NVIDIA GPU {', '.join(map(str, numbers))} of this machine's {len(present)}: shared.",)
    libraries, programs = _driver(root)
    if not on_host:
        mounts = [Mount(path, f"{folder}/{name}") for name, path in libraries.items() for folder in _IN_AN_IMAGE]
        mounts += [Mount(path, f"/usr/bin/{name}") for name, path in programs.items()]
        return GpuPlan(devices, mounts=tuple(mounts), notes=notes)
    if root == "/" and all(within(path, "/usr") and "/local/" not in path for path in libraries.values()):
        return GpuPlan(devices, notes=notes)
    mounts = [Mount(path, f"{_BESIDE_THE_HOSTS}/{name}") for name, path in (libraries | programs).items()]
    return GpuPlan(devices, mounts=tuple(mounts), folder=_BESIDE_THE_HOSTS, notes=notes)


def _present(root: str) -> list[int]:
    names = glob.glob("nvidia[0-9]*", root_dir=f"{root}/dev")
    return sorted(int(name[6:]) for name in names if name[6:].isdecimal() and _is_device(f"{root}/dev/{name}"))


def _is_device(path: str) -> bool:
    """A link is not: it could lead to any other."""
    try:
        return stat.S_ISCHR(os.lstat(path).st_mode)
    except OSError:
        return False


def _choose(wanted: Gpus, present: list[int], is_capped: bool) -> list[int]:
    if not present:
        hint = "Check that `nvidia-smi` works outside the sandbox, or set gpus = 0."
        raise SandboxError("no_gpu", "`gpus` is set, and this machine has no NVIDIA GPU.", hint)
    is_too_many = len(present) < wanted.count < ALL and not is_capped
    if is_too_many or not set(wanted.numbers) <= set(present):
        message = f"`gpus` asks for {_in_words(wanted)}, and this machine has {present}."
        raise SandboxError("no_gpu", message, "A GPU's number is the one in its name, as in /dev/nvidia0.")
    return list(wanted.numbers or present[: wanted.count])


def _devices(root: str, numbers: list[int]) -> tuple[Device, ...]:
    names = (*_NEEDED, *_OPTIONAL, *(f"nvidia{number}" for number in numbers))
    found = {name: path for name in names if _is_device(path := os.path.join(root, "dev", name))}
    for name in _NEEDED:
        if name not in found:
            hint = "Run `nvidia-modprobe -u -c 0`, which loads that part of the driver. A sandbox cannot."
            raise SandboxError("no_gpu", f"CUDA needs /dev/{name}, which this machine does not have yet.", hint)
    return tuple(Device(path, f"/dev/{name}") for name, path in found.items())


def _driver(root: str) -> tuple[dict[str, str], dict[str, str]]:
    """Its libraries and its programs, by name."""

    def files(*patterns: str) -> dict[str, str]:
        paths = (os.path.join(root, path) for pattern in patterns for path in sorted(glob.glob(pattern, root_dir=root)))
        ours = [path for path in paths if "/i386-" not in path and os.path.isfile(path)]
        return {os.path.basename(path): os.path.realpath(path) for path in reversed(ours)}

    found = files(*(f"{folder}/lib{start}*" for folder in _LIBRARY_FOLDERS for start in ("cuda", "nv")))
    libraries = {name: found[name] for name in sorted(found) if _LIBRARY.fullmatch(name)}
    if "libcuda.so.1" not in libraries:
        hint = f"Install NVIDIA's driver with its CUDA library, or set {_ROOT} to where it is."
        raise SandboxError("no_gpu", "This machine has an NVIDIA GPU, but libcuda.so.1 was not found.", hint)
    return libraries, files(*_PROGRAMS)


def _in_words(gpus: Gpus) -> str:
    if gpus.numbers:
        return f"the GPUs {list(gpus.numbers)}"
    return "all GPUs" if gpus.count == ALL else f"{gpus.count} GPU{'s' * (gpus.count > 1)}"
