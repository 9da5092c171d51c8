"""Hands its input and output to the container's first process, and stays to keep them open: `DOOR`.

The container's own output would be written to the node's log, and with it all that crosses the stream.
On stderr it reports what the container uses. The guest can end this process, and the box with it, but not speak for it.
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

_ROUND, _HEARTBEAT = 0.25, 10
_SET_DUMPABLE = 4
_STEPS = {"cpu": 0.02, "memory": 1 << 20, "processes": 1}
"""Less than this is not worth a message."""


def _shield() -> bool:
    """Whether a process of the same user can now neither trace this one nor open its descriptors."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_IGN)
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0, 0, 0, 0) == 0)


def _read(*files: str) -> list[str]:
    """The words of the first that the container's control groups have. Any other failure ends the box."""
    for name in files:
        with contextlib.suppress(FileNotFoundError), open(f"/sys/fs/cgroup/{name}") as file:
            return file.read().split()
    return []


def _table(*files: str) -> dict[str, int]:
    words = _read(*files)
    return dict(zip(words[::2], map(int, words[1::2])))


def _counted() -> dict[str, float]:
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
    """Return the control groups' files for memory and CPU, from which the gateway reads the limits back."""
    names = ["memory.max", "memory.swap.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
    names += ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"]
    return {name: " ".join(_read(name, f"{name.split('.')[0]}/{name}")) for name in names}


def _summed() -> dict[str, float]:
    ticks = pages = threads = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            ticks, pages = ticks + sum(map(int, fields[11:15])), pages + int(fields[21])
            threads += max(1, int(fields[17]))
    return {"cpu": ticks / os.sysconf("SC_CLK_TCK"), "memory": pages * os.sysconf("SC_PAGE_SIZE"), "processes": threads}


def _say(message: dict[str, object]) -> None:
    print(json.dumps(message), file=sys.stderr, flush=True)


def main(door: str) -> None:
    is_shielded = _shield()
    said, saying = os.pipe()
    with socket.socket(socket.AF_UNIX) as first:
        while first.connect_ex("\0" + door):
            time.sleep(0.01)
        socket.send_fds(first, [b"!"], [0, 1, saying])
    os.close(saying)
    os.set_blocking(said, False)
    _say({"limits": _limits()})
    stream = select.poll()
    stream.register(0, 0)
    last, last_at = dict.fromkeys(_STEPS, 0.0), 0.0
    while True:
        counted = _counted()
        now = counted if len(counted) == len(_STEPS) else {**_summed(), **counted}
        if time.monotonic() > last_at + _HEARTBEAT or any(abs(now[key] - last[key]) >= _STEPS[key] for key in _STEPS):
            last, last_at = now, time.monotonic()
            _say({"usage": now, "estimated": [key for key in _STEPS if not (is_shielded and key in counted)]})
        if stream.poll(_ROUND * 1000):  # the gateway has gone, and the first process may take no notice
            with contextlib.suppress(OSError):
                os.kill(-1, signal.SIGKILL)
            time.sleep(_ROUND)
        with contextlib.suppress(BlockingIOError):
            if text := os.read(said, 16384):
                _say({"stderr": text[-4000:].decode(errors="replace")})


if __name__ == "__main__":
    main(sys.argv[1])
