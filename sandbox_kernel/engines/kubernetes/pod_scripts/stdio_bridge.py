"""Hands its stdin and stdout to the container's first process, and stays to keep them open.

Usage: `stdio_bridge.py SOCKET_NAME`. The container's own stdout cannot carry the stream, because the node logs it. On
stderr, this script reports what the container uses. The guest can kill it, which ends the box, but cannot forge its
reports.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time

_ROUND = 0.25
_HEARTBEAT = 10
_SET_DUMPABLE = 4
_MIN_CHANGE = {"cpu": 0.02, "memory": 1 << 20, "processes": 1}
"""Smaller changes wait for the next heartbeat."""


def _shield() -> bool:
    """Ignore signals, and forbid the same user to trace this process or open its descriptors.

    Return True on success.
    """
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_IGN)
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0, 0, 0, 0) == 0)


def _read(*files: str) -> list[str]:
    """Return the words of the first of these cgroup files that exists. Any other error ends the box."""
    for name in files:
        with contextlib.suppress(FileNotFoundError), open(f"/sys/fs/cgroup/{name}") as file:
            return file.read().split()
    return []


def _table(*files: str) -> dict[str, int]:
    words = _read(*files)
    return dict(zip(words[::2], map(int, words[1::2])))


def _cgroup_usage() -> dict[str, float]:
    found: dict[str, float] = {}
    if "usage_usec" in (table := _table("cpu.stat")):
        found["cpu"] = table["usage_usec"] / 1e6
    elif words := _read("cpuacct/cpuacct.usage"):
        found["cpu"] = int(words[0]) / 1e9
    if words := _read("memory.current", "memory/memory.usage_in_bytes"):
        table = _table("memory.stat", "memory/memory.stat")
        found["memory"] = max(0, int(words[0]) - table.get("active_file", 0) - table.get("inactive_file", 0))
    if words := _read("pids.current", "pids/pids.current"):
        found["processes"] = int(words[0])
    return found


def _limits() -> dict[str, str]:
    """Return the cgroup files for memory and CPU, from which the gateway reads the limits back."""
    names = ["memory.max", "memory.swap.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
    names += ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"]
    return {name: " ".join(_read(name, f"{name.split('.')[0]}/{name}")) for name in names}


def _process_usage() -> dict[str, float]:
    ticks = pages = threads = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            ticks += sum(map(int, fields[11:15]))
            pages += int(fields[21])
            threads += max(1, int(fields[17]))
    return {"cpu": ticks / os.sysconf("SC_CLK_TCK"), "memory": pages * os.sysconf("SC_PAGE_SIZE"), "processes": threads}


def _send(message: dict[str, object]) -> None:
    print(json.dumps(message), file=sys.stderr, flush=True)


def main(socket_name: str) -> None:
    is_shielded = _shield()
    stderr_reader, stderr_writer = os.pipe()
    with socket.socket(socket.AF_UNIX) as init:
        while init.connect_ex("\0" + socket_name):
            time.sleep(0.01)
        socket.send_fds(init, [b"!"], [0, 1, stderr_writer])
    os.close(stderr_writer)
    os.set_blocking(stderr_reader, False)
    _send({"limits": _limits()})
    stream = select.poll()
    stream.register(0, 0)
    last = dict.fromkeys(_MIN_CHANGE, 0.0)
    last_sent_at = 0.0
    while True:
        counted = _cgroup_usage()
        now = counted if len(counted) == len(_MIN_CHANGE) else {**_process_usage(), **counted}
        has_changed = any(abs(now[key] - last[key]) >= _MIN_CHANGE[key] for key in _MIN_CHANGE)
        if has_changed or time.monotonic() > last_sent_at + _HEARTBEAT:
            last = now
            last_sent_at = time.monotonic()
            _send({"usage": now, "estimated": [key for key in _MIN_CHANGE if not (is_shielded and key in counted)]})
        if stream.poll(_ROUND * 1000):  # the gateway has gone, and the first process may not notice
            with contextlib.suppress(OSError):
                os.kill(-1, signal.SIGKILL)
            time.sleep(_ROUND)
        with contextlib.suppress(BlockingIOError):
            if text := os.read(stderr_reader, 16384):
                _send({"stderr": text[-4000:].decode(errors="replace")})


if __name__ == "__main__":
    main(sys.argv[1])
