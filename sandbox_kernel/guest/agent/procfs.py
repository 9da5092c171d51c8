"""What listens in the box, other than the agent and the kernels themselves."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator


def memory_kills() -> int | None:
    """Podman tells this in no other way."""
    return _read_cgroup_counter("oom_kill", "memory.events", "memory/memory.oom_control")


def process_refusals() -> int | None:
    return _read_cgroup_counter("max", "pids.events", "pids/pids.events")


def thread_count() -> int:
    """For a box whose processes the host cannot see."""
    count = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            count += len(os.listdir(f"/proc/{pid}/task"))
    return count


def _read_cgroup_counter(key: str, *files: str) -> int | None:
    for file in files:
        with contextlib.suppress(OSError, KeyError), open(f"/sys/fs/cgroup/{file}") as lines:
            return int(dict(line.split() for line in lines)[key])
    return None


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LISTEN = "0A"
_DEBUGGER = "debugpy/adapter"


def sockets_of(pid: int | str) -> set[str]:
    """Their inodes."""
    found = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("socket:["):
                    found.add(target[8:-1])
    return found


def listening(kernels: set[str], most: int) -> list[dict[str, Any]]:
    """`kernels` are the sockets that those had before any cell ran."""
    listeners = list(_listeners())
    ours = kernels | sockets_of("self")
    pids = sorted((int(name) for name in os.listdir("/proc") if name.isdigit()), reverse=True)
    owners = {inode: pid for pid in pids for inode in sockets_of(pid)}
    found: dict[int, dict[str, Any]] = {}
    for port, address, inode in sorted(listeners):
        if inode not in ours and port not in found and _DEBUGGER not in (command := _command(owners.get(inode))):
            found[port] = {"port": port, "address": address, "pid": owners.get(inode), "command": command[:300]}
    return list(found.values())[:most]


def _listeners() -> Iterator[tuple[int, str, str]]:
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            for row in map(str.split, file):
                if row[3] == _LISTEN:
                    address, _, port = row[1].partition(":")
                    words = (int(address[at : at + 8], 16) for at in range(0, len(address), 8))
                    packed = b"".join(socket.htonl(word).to_bytes(4, "big") for word in words)
                    yield int(port, 16), socket.inet_ntop(family, packed), row[9]


def _command(pid: int | None) -> str:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            program, *arguments = file.read(4096).decode(errors="replace").rstrip("\0").split("\0")
    except OSError:
        return ""
    return " ".join([os.path.basename(program), *arguments])
