"""The command line of bubblewrap. bubblewrap has no policy of its own: these arguments are the policy."""

import os
from collections.abc import Collection, Mapping

from ...wire.records import RUN_FOLDER
from ..base import RUN_FOLDER_SIZE, BoxSpec, Mount
from ..linux.memory_watchdog import MEMORY_FOLDERS

FIRST_FREE_PORT = "/proc/sys/net/ipv4/ip_unprivileged_port_start"
"""The lowest port that needs no privilege. Each network namespace has its own setting."""
# CUDA does not start without them.
_GPU_SYSFS_FOLDERS = ("/sys/bus/pci", "/sys/devices", "/sys/module/nvidia", "/sys/module/nvidia_uvm")


def build_arguments(
    spec: BoxSpec,
    ids: tuple[int, int],
    options: Collection[str],
    seccomp_filter: int,
    empty_files: Mapping[str, int],
    zero_file: int | None = None,
) -> list[str]:
    """Return bubblewrap's arguments, without the command. `options` are those that this bubblewrap supports.

    The integers are open descriptors. `empty_files` has one for each masked file, by target. `zero_file` holds "0", and
    is written to FIRST_FREE_PORT to open the low ports.
    """

    def tmpfs(target: str, size: int) -> list[str]:
        size_args = ["--size", str(size)] if "--size" in options else []
        return [*size_args, "--tmpfs", target]

    # Each namespace by name: --unshare-all would go on without a user namespace if it could not get one.
    args = [f"--unshare-{kind}" for kind in ("user", "pid", "net", "ipc", "uts", "cgroup")]
    # The system call filter forbids new namespaces too, which covers a bubblewrap without this option.
    if "--disable-userns" in options:
        args.append("--disable-userns")
    args += ["--uid", str(ids[0]), "--gid", str(ids[1]), "--hostname", "sandbox", "--cap-drop", "ALL"]
    args += ["--new-session", "--die-with-parent", "--as-pid-1", "--chdir", "/", "--seccomp", str(seccomp_filter)]
    args += ["--proc", "/proc", "--dev", "/dev"]
    if zero_file is not None:
        args += ["--file", str(zero_file), FIRST_FREE_PORT]
    for folder in MEMORY_FOLDERS:
        args += tmpfs(folder, RUN_FOLDER_SIZE if folder == RUN_FOLDER else spec.limits.memory)
    for device in spec.devices:
        args += ["--dev-bind", device.source, device.target]
    if spec.devices:
        for folder in _GPU_SYSFS_FOLDERS:
            args += ["--ro-bind-try", folder, folder]
    for path, destination in spec.symlinks:
        args += ["--symlink", destination, path]
    read_only = ["/dev", "/"]
    for item in spec.layout():
        if isinstance(item, Mount) and item.below:
            work = os.path.join(os.path.dirname(item.source), "work")
            args += ["--overlay-src", item.below, "--overlay", item.source, work, item.target]
        elif isinstance(item, Mount):
            option = "--bind" if item.writable else "--ro-bind"
            if item.descriptor is not None and "--bind-fd" in options:
                args += [f"{option}-fd", str(item.descriptor), item.target]
            else:
                args += [option, item.source, item.target]
        elif item.is_folder:
            args += ["--tmpfs", item.target]
            read_only.insert(0, item.target)
        else:
            args += ["--ro-bind-data", str(empty_files[item.target]), item.target]
    for target in read_only:
        args += ["--remount-ro", target]
    return args
