"""The containers that we ask Docker for, as plain values. There is no I/O here."""

import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...policy.folders import outermost, within
from ...policy.host_resources import ALL_GPUS
from ...wire.records import NAME_SERVER, RUN_FOLDER
from ..base import (
    GATEWAY_LABEL,
    NO_GPUS,
    RUN_FOLDER_SIZE,
    BoxContext,
    BoxSpec,
    EngineUnavailable,
    Limits,
    Mount,
    Volume,
    is_gvisor,
    writable_mount_parents,
)
from ..images import BuildStep

DRAFT_LABEL = "sandbox-kernel.draft"
# Enough for a package manager to own files and change users. Docker's default also has raw sockets and devices.
_BUILDER_CAPABILITIES = (
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETFCAP",
    "SETGID",
    "SETUID",
    "SYS_CHROOT",
)
# Podman copies these from its own environment, passwords and all, unless the container sets them.
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy")
# Podman would make these writable in a read-only container, and what is written there would vanish.
_PODMANS_SCRATCH = ("/run", "/var/tmp")


@dataclass(frozen=True)
class DaemonInfo:
    """What distinguishes one daemon from another."""

    podman: bool
    rootless: bool
    remaps_users: bool
    cores: int
    offered_limits: frozenset[str]
    """The limits that the daemon says it can set. Only reading them back proves that it has."""
    runtimes: Sequence[str]
    default_runtime: str
    shares_our_kernel: bool = False


def box_container(
    spec: BoxSpec, context: BoxContext, image: str, ids: tuple[int, int], info: DaemonInfo
) -> dict[str, Any]:
    """Return the configuration of a box's container. `ids` are the guest's uid and gid."""
    limits = spec.limits
    scratch = "rw,nosuid,nodev,exec,mode=1777,size="
    tmpfs = {"/tmp": f"{scratch}{limits.memory}", RUN_FOLDER: f"{scratch}{RUN_FOLDER_SIZE}"}
    mounts = list(map(_volume, spec.volumes))
    read_only = "ro,nosuid,nodev,mode=755,size=4096" + (",notmpcopyup" if info.podman else "")
    tmpfs |= dict.fromkeys(outermost(writable_mount_parents(spec)), read_only)
    if info.podman and not spec.builder:
        for folder in _PODMANS_SCRATCH:
            if not any(within(folder, mount.target) for mount in spec.mounts):
                tmpfs[folder] = "ro,nosuid,nodev,mode=755"
    for item in spec.layout():
        if isinstance(item, Mount):
            mounts.append(_bind(item.source, item.target, item.writable))
        elif item.is_folder:
            tmpfs[item.target] = read_only
        else:
            mounts.append(_bind("/dev/null", item.target, writable=False))
    host: dict[str, Any] = {
        "NetworkMode": "none",
        "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
        "IpcMode": "private",
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "ReadonlyRootfs": True,
        "AutoRemove": True,
        # Any other driver would store the whole stream on the daemon's disk.
        "LogConfig": {"Type": "none"},
        "Mounts": mounts,
        "Tmpfs": tmpfs,
        "ShmSize": limits.memory,
    }
    host |= _limit_options(limits, spec.runtime, info) | _gpu_options(spec, info)
    if spec.volumes or (spec.builder and not info.podman):
        # Docker lays its own resolv.conf and hosts over those in /etc.
        host |= {"Dns": [NAME_SERVER], "DnsOptions": ["ndots:0"], "DnsSearch": ["."]}
    if spec.builder:
        host |= {"ReadonlyRootfs": False, "CapAdd": _BUILDER_CAPABILITIES}
    elif spec.volumes:  # none of the user's files are there, so the daemon may map the guest's ids as it likes
        host["ExtraHosts"] = ["sandbox:127.0.0.1"]
    elif info.rootless and info.podman:
        host["UsernsMode"] = "keep-id"
    elif info.rootless:
        ids = (0, 0)  # the only id that rootless Docker maps to the user
    elif info.remaps_users:
        host["UsernsMode"] = "host"
    # A build leaves RUN_FOLDER in its image, and a tmpfs takes the mode of the folder below it. So set the owner.
    if spec.image:
        tmpfs[RUN_FOLDER] += ",U" if info.podman else f",uid={ids[0]},gid={ids[1]}"
    env = [] if spec.builder and not info.podman else _empty_proxy_env()
    return {
        "Image": image,
        "Entrypoint": spec.command[:1],
        "Cmd": spec.command[1:],
        "User": f"{ids[0]}:{ids[1]}",
        "Hostname": "sandbox",
        "WorkingDir": "/",
        "Env": env if spec.builder or spec.gpus else [*env, "=".join(NO_GPUS)],
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {GATEWAY_LABEL: context.gateway},
        # With StdinOnce, the guest agent sees the end of its input when the gateway exits, even by a crash.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "Tty": False,
        "HostConfig": host,
    }


def step_container(image: str, step: BuildStep, context: BoxContext, info: DaemonInfo) -> dict[str, Any]:
    """Return the configuration of a build step's container.

    Whatever is set outside `HostConfig` stays in the image, unless the commit overrides it.
    """
    names = [_bind(mount.source, mount.target, writable=False) for mount in step.dns_files]
    return {
        "Image": image,
        "Entrypoint": step.argv,
        "Env": _empty_proxy_env() if info.podman else [],
        "Labels": {GATEWAY_LABEL: context.gateway},
        "HostConfig": {
            "NetworkMode": f"container:{step.network.handle}",
            "IpcMode": "private",
            "CapDrop": ["ALL"],
            "CapAdd": _BUILDER_CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            "LogConfig": {"Type": "none"},
            # An unnamed volume is removed with the container. A tmpfs could not be filled before the start.
            "Mounts": [{"Type": "volume", "Target": RUN_FOLDER}, *names],
            **_limit_options(step.limits, step.runtime, info),
        },
    }


def as_changes(config: Mapping[str, Any], labels: Mapping[str, str]) -> list[str]:
    """Return the Containerfile instructions that give an image this configuration."""
    return [
        *(f"{key.upper()} {json.dumps(config.get(key) or [])}" for key in ("Entrypoint", "Cmd")),
        *(f"{word} {config[key]}" for word, key in (("USER", "User"), ("WORKDIR", "WorkingDir")) if config.get(key)),
        *(f"ENV {entry}" for entry in config.get("Env") or ()),
        *(f"EXPOSE {port}" for port in config.get("ExposedPorts") or ()),
        *(f"LABEL {key}={value}" for key, value in labels.items()),
    ]


def unstarted_container(image: str, mounts: Sequence[Volume | Mount], context: BoxContext) -> dict[str, Any]:
    """Return the configuration of a container that is never started. Files can still be copied in and out."""
    listed = [_volume(item) if isinstance(item, Volume) else _bind(item.source, item.target, False) for item in mounts]
    return {
        "Image": image,
        "Entrypoint": ["/never-started"],
        "Labels": {GATEWAY_LABEL: context.gateway},
        "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}, "Mounts": listed},
    }


def empty_root_archive(symlinks: Sequence[tuple[str, str]]) -> bytes:
    """Return the tar file of an image that holds only an empty /etc and these symlinks."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        folder = tarfile.TarInfo("etc")
        folder.type = tarfile.DIRTYPE
        folder.mode = 0o755
        tar.addfile(folder)
        for path, destination in symlinks:
            symlink = tarfile.TarInfo(path.lstrip("/"))
            symlink.type = tarfile.SYMTYPE
            symlink.linkname = destination
            tar.addfile(symlink)
    return archive.getvalue()


def _empty_proxy_env() -> list[str]:
    return [f"{spelling}=" for name in _PROXY_VARIABLES for spelling in (name, name.upper())]


def _limit_options(limits: Limits, runtime: str | None, info: DaemonInfo) -> dict[str, Any]:
    host: dict[str, Any] = {}
    if "memory" in info.offered_limits:
        host |= {"Memory": limits.memory, "MemorySwap": limits.memory}
    if "processes" in info.offered_limits:
        # On gVisor this limit counts gVisor's own threads, and reaching it ends the box. An rlimit caps the guest's.
        on_gvisor = is_gvisor(runtime or info.default_runtime)
        host["PidsLimit"] = 4 * limits.processes + 256 if on_gvisor else limits.processes
    if "cpus" in info.offered_limits and limits.cpus < info.cores:
        host |= {"CpuPeriod": 100_000, "CpuQuota": int(limits.cpus * 100_000)}
    if runtime:
        host["Runtime"] = runtime
    return host


def _gpu_options(spec: BoxSpec, info: DaemonInfo) -> dict[str, Any]:
    if spec.devices:
        devices = [
            {"PathOnHost": device.source, "PathInContainer": device.target, "CgroupPermissions": "rw"}
            for device in spec.devices
        ]
        return {"Devices": devices}
    if not spec.gpus:
        return {}
    if info.podman:
        hint = "Check that `nvidia-smi` works outside the sandbox, or set gpus = 0."
        raise EngineUnavailable("Podman can be given only this machine's GPUs, and it has none.", hint)
    request: dict[str, Any] = {"Capabilities": [["gpu"]]}
    if spec.gpus.numbers:
        request["DeviceIDs"] = list(map(str, spec.gpus.numbers))
    else:
        request["Count"] = -1 if spec.gpus.count == ALL_GPUS else spec.gpus.count
    return {"DeviceRequests": [request]}


def _volume(volume: Volume) -> dict[str, Any]:
    """Return the mount of a volume. Only the one at /etc starts with the image's files."""
    return {
        "Type": "volume",
        "Source": volume.name,
        "Target": volume.target,
        "ReadOnly": not volume.writable,
        "VolumeOptions": {"NoCopy": volume.target != "/etc"},
    }


def _bind(source: str, target: str, writable: bool) -> dict[str, Any]:
    # Before Docker 25, mounts below a read-only bind stay writable, so a read-only bind leaves them out.
    options = {"Propagation": "rprivate", "NonRecursive": not writable}
    return {
        "Type": "bind",
        "Source": source,
        "Target": target,
        "ReadOnly": not writable,
        "BindOptions": options,
    }
