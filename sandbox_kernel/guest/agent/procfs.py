"""Reading the box's processes, listening ports and limit counters from /proc and /sys."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

_LISTEN_STATE = "0A"
_DEBUGGER = "debugpy/adapter"


def memory_kills() -> int | None:
    """Count the kills by the memory limit, if the box can see its cgroup. Podman reports them in no other way."""
    return _read_cgroup_counter("oom_kill", "memory.events", "memory/memory.oom_control")


def process_refusals() -> int | None:
    """Count the forks that the process limit refused, if the box can see its cgroup."""
    return _read_cgroup_counter("max", "pids.events", "pids/pids.events")


def thread_count() -> int:
    """Count the threads of all processes. The gateway asks when the host cannot see the box's processes."""
    count = 0
    for pid in _pids():
        with contextlib.suppress(OSError):
            count += len(os.listdir(f"/proc/{pid}/task"))
    return count


def live_processes() -> Iterator[tuple[int, int]]:
    """Yield the id of each process that has not exited, with its parent's id."""
    for pid in _pids():
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                yield pid, int(parent)


def sockets_of(pid: int | str) -> set[str]:
    """Return the inodes of a process's sockets."""
    inodes = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                if target.startswith("socket:["):
                    inodes.add(target[len("socket:[") : -1])
    return inodes


def listening_ports(kernel_sockets: set[str]) -> list[dict[str, object]]:
    """Describe each listening TCP port, in order. Leave out the agent's, the debugger's and `kernel_sockets`."""
    listeners = sorted(_tcp_listeners())
    hidden = kernel_sockets | sockets_of("self")
    # A socket that several processes share is counted for the lowest pid, which is most likely the parent.
    owners = {inode: pid for pid in sorted(_pids(), reverse=True) for inode in sockets_of(pid)}
    ports: dict[int, dict[str, object]] = {}
    for port, address, inode in listeners:
        if inode in hidden or port in ports:
            continue
        pid = owners.get(inode)
        command = _command_line(pid)
        if _DEBUGGER not in command:
            ports[port] = {"port": port, "address": address, "pid": pid, "command": command[:300]}
    return list(ports.values())


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _read_cgroup_counter(key: str, *files: str) -> int | None:
    """Read a counter from the first file that has it. Versions 1 and 2 of cgroups use different files."""
    for file in files:
        with contextlib.suppress(OSError, KeyError), open(f"/sys/fs/cgroup/{file}") as lines:
            return int(dict(line.split() for line in lines)[key])
    return None


def _tcp_listeners() -> Iterator[tuple[int, str, str]]:
    """Yield the port, address and inode of each listening socket."""
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            for row in map(str.split, file):
                if row[3] == _LISTEN_STATE:
                    # The address is written as 32-bit words in hex, each in the machine's byte order.
                    address, _, port = row[1].partition(":")
                    words = (int(address[start : start + 8], 16) for start in range(0, len(address), 8))
                    packed = b"".join(socket.htonl(word).to_bytes(4, "big") for word in words)
                    yield int(port, 16), socket.inet_ntop(family, packed), row[9]


def _command_line(pid: int | None) -> str:
    """Return a process's command line without its program's folder, or "" if it cannot be read."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            program, *arguments = file.read(4096).decode(errors="replace").rstrip("\0").split("\0")
    except OSError:
        return ""
    return " ".join([os.path.basename(program), *arguments])
