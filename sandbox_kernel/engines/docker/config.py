"""The container that we ask Docker for, as plain values."""

import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...policy.folders import outermost, within
from ...policy.gpus import ALL
from ...wire.records import NAME_SERVER, RUN_FOLDER
from ..base import (
    RUN_FOLDER_SIZE,
    BoxContext,
    BoxSpec,
    EngineUnavailable,
    Limits,
    Mount,
    Volume,
    writable_mount_parents,
)
from ..containers import GATEWAY_LABEL, NO_GPUS, is_gvisor
from ..images import BuildStep

DRAFT_LABEL = "sandbox-kernel.draft"
# Enough for a package manager to own files and change users. Docker's default also has raw sockets and devices.
_BUILDERS_RIGHTS = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETFCAP", "SETGID", "SETUID", "SYS_CHROOT")
# Podman copies these from its own environment, passwords and all, unless the container sets them.
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy")
# Podman would make these writable in a read-only container, and what is written there would vanish.
_PODMANS_SCRATCH = ("/run", "/var/tmp")


@dataclass(frozen=True)
class DaemonInfo:
    """What sets one daemon apart from another."""

    podman: bool
    rootless: bool
    remaps_users: bool
    cores: int
    offered: frozenset[str]
    """The limits that it says it can set. Only reading them back shows that it has."""
    runtimes: Sequence[str]
    default_runtime: str
    has_our_kernel: bool = False


def box_container(
    spec: BoxSpec, site: BoxContext, image: str, ids: tuple[int, int], traits: DaemonInfo
) -> dict[str, Any]:
    limits = spec.limits
    scratch = "rw,nosuid,nodev,exec,mode=1777,size="
    tmpfs = {"/tmp": f"{scratch}{limits.memory}", RUN_FOLDER: f"{scratch}{RUN_FOLDER_SIZE}"}
    mounts = list(map(_volume, spec.volumes))
    read_only = "ro,nosuid,nodev,mode=755,size=4096" + (",notmpcopyup" if traits.podman else "")
    tmpfs |= dict.fromkeys(outermost(writable_mount_parents(spec)), read_only)
    if traits.podman and not spec.builder:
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
    host |= _confined(limits, spec.runtime, traits) | _gpus(spec, traits)
    if spec.volumes or (spec.builder and not traits.podman):
        # Docker lays its own resolv.conf and hosts over those in /etc.
        host |= {"Dns": [NAME_SERVER], "DnsOptions": ["ndots:0"], "DnsSearch": ["."]}
    if spec.builder:
        host |= {"ReadonlyRootfs": False, "CapAdd": _BUILDERS_RIGHTS}
    elif spec.volumes:  # none of the user's files are there, so the daemon may map the guest's ids as it likes
        host["ExtraHosts"] = ["sandbox:127.0.0.1"]
    elif traits.rootless and traits.podman:
        host["UsernsMode"] = "keep-id"
    elif traits.rootless:
        ids = (0, 0)  # the only id that rootless Docker maps to the user
    elif traits.remaps_users:
        host["UsernsMode"] = "host"
    # A build leaves that folder in its image, and a tmpfs takes the mode of what it covers.
    if spec.image:
        tmpfs[RUN_FOLDER] += ",U" if traits.podman else f",uid={ids[0]},gid={ids[1]}"
    env = [] if spec.builder and not traits.podman else _no_proxies()
    return {
        "Image": image,
        "Entrypoint": spec.command[:1],
        "Cmd": spec.command[1:],
        "User": f"{ids[0]}:{ids[1]}",
        "Hostname": "sandbox",
        "WorkingDir": "/",
        "Env": env if spec.builder or spec.gpus else [*env, "=".join(NO_GPUS)],
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {GATEWAY_LABEL: site.gateway},
        # With StdinOnce the agent sees the end of its input when the gateway goes, however it goes.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "Tty": False,
        "HostConfig": host,
    }


def step_container(image: str, wanted: BuildStep, site: BoxContext, traits: DaemonInfo) -> dict[str, Any]:
    """What is set outside `HostConfig` would stay in the image, unless the commit sets it too."""
    names = [_bind(mount.source, mount.target, writable=False) for mount in wanted.dns_files]
    return {
        "Image": image,
        "Entrypoint": wanted.argv,
        "Env": _no_proxies() if traits.podman else [],
        "Labels": {GATEWAY_LABEL: site.gateway},
        "HostConfig": {
            "NetworkMode": f"container:{wanted.network.handle}",
            "IpcMode": "private",
            "CapDrop": ["ALL"],
            "CapAdd": _BUILDERS_RIGHTS,
            "SecurityOpt": ["no-new-privileges"],
            "LogConfig": {"Type": "none"},
            # With no name, it goes with the container. A tmpfs could not be filled beforehand.
            "Mounts": [{"Type": "volume", "Target": RUN_FOLDER}, *names],
            **_confined(wanted.limits, wanted.runtime, traits),
        },
    }


def as_changes(config: Mapping[str, Any], labels: Mapping[str, str]) -> list[str]:
    """Instructions that give a container's image this configuration."""
    return [
        *(f"{key.upper()} {json.dumps(config.get(key) or [])}" for key in ("Entrypoint", "Cmd")),
        *(f"{word} {config[key]}" for word, key in (("USER", "User"), ("WORKDIR", "WorkingDir")) if config.get(key)),
        *(f"ENV {entry}" for entry in config.get("Env") or ()),
        *(f"EXPOSE {port}" for port in config.get("ExposedPorts") or ()),
        *(f"LABEL {key}={value}" for key, value in labels.items()),
    ]


def unstarted_container(image: str, mounts: Sequence[Volume | Mount], site: BoxContext) -> dict[str, Any]:
    """A container that is never started."""
    listed = [_volume(item) if isinstance(item, Volume) else _bind(item.source, item.target, False) for item in mounts]
    return {
        "Image": image,
        "Entrypoint": ["/never-started"],
        "Labels": {GATEWAY_LABEL: site.gateway},
        "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}, "Mounts": listed},
    }


def empty_root_archive(links: Sequence[tuple[str, str]]) -> bytes:
    """The archive of an image that holds nothing but these links."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        folder = tarfile.TarInfo("etc")
        folder.type, folder.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(folder)
        for path, destination in links:
            link = tarfile.TarInfo(path.lstrip("/"))
            link.type, link.linkname = tarfile.SYMTYPE, destination
            tar.addfile(link)
    return archive.getvalue()


def _no_proxies() -> list[str]:
    return [f"{spelling}=" for name in _PROXY_VARIABLES for spelling in (name, name.upper())]


def _confined(limits: Limits, runtime: str | None, traits: DaemonInfo) -> dict[str, Any]:
    host: dict[str, Any] = {}
    if "memory" in traits.offered:
        host |= {"Memory": limits.memory, "MemorySwap": limits.memory}
    if "processes" in traits.offered:
        # There this counts gVisor's own threads, and reaching it ends the box. The guest's are limited inside.
        on_gvisor = is_gvisor(runtime or traits.default_runtime)
        host["PidsLimit"] = 4 * limits.processes + 256 if on_gvisor else limits.processes
    if "cpus" in traits.offered and limits.cpus < traits.cores:
        host |= {"CpuPeriod": 100_000, "CpuQuota": int(limits.cpus * 100_000)}
    if runtime:
        host["Runtime"] = runtime
    return host


def _gpus(spec: BoxSpec, traits: DaemonInfo) -> dict[str, Any]:
    if spec.devices:
        paths = ({"PathOnHost": device.source, "PathInContainer": device.target} for device in spec.devices)
        return {"Devices": [pair | {"CgroupPermissions": "rw"} for pair in paths]}
    if not (wanted := spec.gpus):
        return {}
    if traits.podman:
        hint = "Check that `nvidia-smi` works outside the sandbox, or set gpus = 0."
        raise EngineUnavailable("Podman can be given only this machine's GPUs, and it has none.", hint)
    count = {"Count": -1 if wanted.count == ALL else wanted.count}
    which = {"DeviceIDs": list(map(str, wanted.numbers))} if wanted.numbers else count
    return {"DeviceRequests": [{"Capabilities": [["gpu"]], **which}]}


def _volume(volume: Volume) -> dict[str, Any]:
    """Only /etc begins with what the image has there."""
    return {
        "Type": "volume",
        "Source": volume.name,
        "Target": volume.target,
        "ReadOnly": not volume.writable,
        "VolumeOptions": {"NoCopy": volume.target != "/etc"},
    }


def _bind(source: str, target: str, writable: bool) -> dict[str, Any]:
    # Before Docker 25, what is mounted below a read-only bind stays writable, so leave that out.
    options = {"Propagation": "rprivate", "NonRecursive": not writable}
    return {
        "Type": "bind",
        "Source": source,
        "Target": target,
        "ReadOnly": not writable,
        "BindOptions": options,
    }
