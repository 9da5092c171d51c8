"""The confinement that each engine is asked for."""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from sandbox_kernel.engines.base import BoxContext, BoxSpec, Limits, Mask, Mount
from sandbox_kernel.engines.bubblewrap.arguments import build_arguments
from sandbox_kernel.engines.docker.config import DaemonInfo, box_container, empty_root_archive

GIB = 1 << 30
AWKWARD = "/data/a,b:c --share-net"
SPEC = BoxSpec(
    image=None,
    runtime=None,
    command=("python", "--privileged"),
    mounts=(Mount("/p/.git", "/w/.git"), Mount(AWKWARD, "/w", writable=True, descriptor=7)),
    masks=(Mask("/w/.git/keys", is_folder=True), Mask("/w/.git/token", is_folder=False)),
    symlinks=(("/bin", "usr/bin"),),
    limits=Limits(memory=GIB, cpus=1.5, processes=100),
)
DOCKER = DaemonInfo(False, False, False, 4, frozenset({"memory", "processes", "cpus"}), ["runc"], "runc")


def docker(spec=SPEC, **traits):
    site = BoxContext("gateway", "box", Path("/runtime"), {})
    return box_container(spec, site, "image", (1000, 100), replace(DOCKER, **traits))


@pytest.mark.parametrize("recent", [True, False])
def test_bubblewrap_gets_exactly_this_confinement(recent):
    def if_recent(*words):
        return words if recent else ()

    options = if_recent("--size", "--disable-userns", "--bind-fd")
    assert build_arguments(SPEC, (1000, 100), options, 3, {"/w/.git/token": 5}, 6) == [
        *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
        *("--unshare-cgroup", *if_recent("--disable-userns")),
        *("--uid", "1000", "--gid", "100", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--new-session", "--die-with-parent", "--as-pid-1", "--chdir", "/"),
        *("--seccomp", "3", "--proc", "/proc", "--dev", "/dev"),
        *("--file", "6", "/proc/sys/net/ipv4/ip_unprivileged_port_start"),
        *(*if_recent("--size", str(GIB)), "--tmpfs", "/tmp"),
        *(*if_recent("--size", str(GIB)), "--tmpfs", "/dev/shm"),
        *(*if_recent("--size", str(16 << 20)), "--tmpfs", "/run/sandbox"),
        *("--symlink", "usr/bin", "/bin"),
        *(("--bind-fd", "7", "/w") if recent else ("--bind", AWKWARD, "/w")),
        *(
            "--ro-bind",
            "/p/.git",
            "/w/.git",
            "--tmpfs",
            "/w/.git/keys",
            "--ro-bind-data",
            "5",
            "/w/.git/token",
        ),
        *("--remount-ro", "/w/.git/keys", "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def test_docker_gets_exactly_this_confinement():
    def bind(source, target, read_only):
        options = {"Propagation": "rprivate", "NonRecursive": read_only}
        return {
            "Type": "bind",
            "Source": source,
            "Target": target,
            "ReadOnly": read_only,
            "BindOptions": options,
        }

    config = docker()
    assert config["HostConfig"] == {
        "NetworkMode": "none",
        "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
        "IpcMode": "private",
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "ReadonlyRootfs": True,
        "AutoRemove": True,
        "LogConfig": {"Type": "none"},
        "Mounts": [
            bind(AWKWARD, "/w", False),
            bind("/p/.git", "/w/.git", True),
            bind("/dev/null", "/w/.git/token", True),
        ],
        "Tmpfs": {
            "/tmp": f"rw,nosuid,nodev,exec,mode=1777,size={GIB}",
            "/run/sandbox": f"rw,nosuid,nodev,exec,mode=1777,size={16 << 20}",
            "/w/.git/keys": "ro,nosuid,nodev,mode=755,size=4096",
        },
        **dict.fromkeys(("ShmSize", "Memory", "MemorySwap"), GIB),
        "PidsLimit": 100,
        "CpuPeriod": 100_000,
        "CpuQuota": 150_000,
    }
    assert (config["Entrypoint"], config["Cmd"]) == (("python",), ("--privileged",))
    assert (config["Tty"], config["StdinOnce"], config["Healthcheck"]) == (False, True, {"Test": ["NONE"]})
    assert {"http_proxy=", "https_proxy=", "HTTP_PROXY=", "HTTPS_PROXY="} <= set(config["Env"])


@pytest.mark.parametrize(
    ("traits", "user", "changes"),
    [
        ({}, "1000:100", {}),
        ({"rootless": True}, "0:0", {}),
        ({"remaps_users": True}, "1000:100", {"UsernsMode": "host"}),
        ({"cores": 1}, "1000:100", {"CpuPeriod": None, "CpuQuota": None}),
        ({"offered_limits": {"cpus"}}, "1000:100", {"Memory": None, "MemorySwap": None, "PidsLimit": None}),
    ],
)
def test_a_daemons_traits_change_only_what_they_must(traits, user, changes):
    config = docker(**traits)
    expected = {key: value for key, value in (docker()["HostConfig"] | changes).items() if value is not None}
    assert (config["User"], config["HostConfig"]) == (user, expected)


def test_rootless_podman_keeps_the_user_and_copies_nothing_into_a_mask():
    config = docker(replace(SPEC, runtime="runsc"), podman=True, rootless=True)
    host = config["HostConfig"]
    assert (config["User"], host["UsernsMode"], host["Runtime"]) == ("1000:100", "keep-id", "runsc")
    assert "notmpcopyup" in host["Tmpfs"]["/w/.git/keys"].split(",")


def test_the_empty_image_holds_only_its_links():
    with tarfile.open(fileobj=io.BytesIO(empty_root_archive(SPEC.symlinks))) as archive:
        members = [(member.name, member.type, member.linkname) for member in archive]
    assert members == [("etc", tarfile.DIRTYPE, ""), ("bin", tarfile.SYMTYPE, "usr/bin")]
