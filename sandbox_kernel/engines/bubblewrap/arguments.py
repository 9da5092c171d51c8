"""bubblewrap has no policy of its own: these arguments are the policy."""

import os
from collections.abc import Collection, Mapping

from ...wire.records import RUN_FOLDER
from ..base import RUN_FOLDER_SIZE, BoxSpec, Mount
from ..linux.memory_watchdog import MEMORY_FOLDERS

FIRST_FREE_PORT = "/proc/sys/net/ipv4/ip_unprivileged_port_start"
"""Each network namespace has its own."""
# CUDA does not start without them.
_FOR_GPUS = ("/sys/bus/pci", "/sys/devices", "/sys/module/nvidia", "/sys/module/nvidia_uvm")


def build_arguments(
    spec: BoxSpec,
    ids: tuple[int, int],
    options: Collection[str],
    call_filter: int,
    empty_files: Mapping[str, int],
    zero: int | None = None,
) -> list[str]:
    """All but the command. `options` are those that this bubblewrap has; the numbers are descriptors.

    `zero` is a file that holds a 0, to open the low ports with.
    """

    def tmpfs(target: str, size: int) -> list[str]:
        return [*(("--size", str(size)) if "--size" in options else ()), "--tmpfs", target]

    # Each namespace by name: --unshare-all would go on without a user namespace if it could not get one.
    words = [f"--unshare-{kind}" for kind in ("user", "pid", "net", "ipc", "uts", "cgroup")]
    # The system call filter forbids new namespaces too, which covers a bubblewrap without this option.
    words += ["--disable-userns"] if "--disable-userns" in options else []
    words += ["--uid", str(ids[0]), "--gid", str(ids[1]), "--hostname", "sandbox", "--cap-drop", "ALL"]
    words += ["--new-session", "--die-with-parent", "--as-pid-1", "--chdir", "/", "--seccomp", str(call_filter)]
    words += ["--proc", "/proc", "--dev", "/dev"]
    words += [] if zero is None else ["--file", str(zero), FIRST_FREE_PORT]
    for folder in MEMORY_FOLDERS:
        words += tmpfs(folder, RUN_FOLDER_SIZE if folder == RUN_FOLDER else spec.limits.memory)
    for device in spec.devices:
        words += ["--dev-bind", device.source, device.target]
    for folder in _FOR_GPUS if spec.devices else ():
        words += ["--ro-bind-try", folder, folder]
    for path, destination in spec.symlinks:
        words += ["--symlink", destination, path]
    frozen = ["/dev", "/"]
    for item in spec.layout():
        if isinstance(item, Mount) and item.below:
            work = os.path.join(os.path.dirname(item.source), "work")
            words += ["--overlay-src", item.below, "--overlay", item.source, work, item.target]
        elif isinstance(item, Mount):
            option = "--bind" if item.writable else "--ro-bind"
            by_descriptor = item.descriptor is not None and "--bind-fd" in options
            words += [f"{option}-fd", str(item.descriptor)] if by_descriptor else [option, item.source]
            words.append(item.target)
        elif item.is_folder:
            words += ["--tmpfs", item.target]
            frozen.insert(0, item.target)
        else:
            words += ["--ro-bind-data", str(empty_files[item.target]), item.target]
    for target in frozen:
        words += ["--remount-ro", target]
    return words
