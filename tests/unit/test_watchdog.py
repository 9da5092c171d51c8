"""The memory watchdog counts each kind of memory, and none of them twice. The box is a real one, with no cgroup."""

import asyncio
import json
import subprocess
import sys

import pytest

from sandbox_kernel.engines.linux.memory_watchdog import MemoryWatchdog
from tests.support.daemons import need

MIB = 1 << 20
LIMIT = 100 * MIB
HELPERS = """
import ctypes, mmap, os, sys
SIZE, kept = 60 << 20, []
libc = ctypes.CDLL(None)
libc.shmat.restype = libc.mmap.restype = ctypes.c_void_p
def fill(descriptor):
    for _ in range(60): os.write(descriptor, bytes(1 << 20))
    return descriptor
def memfd(): return fill(libc.memfd_create(b"data", 0))
def file(): return fill(os.open("/dev/shm/" + os.urandom(4).hex(), os.O_CREAT | os.O_RDWR))
def mapped(descriptor=-1):
    flags = mmap.MAP_SHARED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    ctypes.memset(libc.mmap(None, SIZE, 3, flags, descriptor, 0), 1, SIZE)
    return descriptor
def system_v(): ctypes.memset(libc.shmat(libc.shmget(0, SIZE, 0o1600), None, 0), 1, SIZE)
def shared_with_a_child():
    if not os.fork(): sys.stdin.read(); os._exit(0)
"""


@pytest.mark.parametrize(
    ("code", "is_over"),
    [
        ("memfd(); memfd()", True),
        ("memfd(); file()", True),
        ("mapped(); file()", True),
        ("system_v(); memfd()", True),
        ("os.close(mapped(memfd())); file()", True),
        ("mapped(memfd()); shared_with_a_child()", False),
        ("mapped(file())", False),
    ],
)
def test_shared_memory(code, is_over):
    need("bwrap")
    box = ["bwrap", "--unshare-all", "--as-pid-1", "--die-with-parent", "--ro-bind", "/", "/", "--proc", "/proc"]
    box += ["--dev", "/dev", "--tmpfs", "/dev/shm", "--info-fd", "2"]
    program = f"{HELPERS}\n{code}\nprint(flush=True)\nsys.stdin.read()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    async def kills(pid):
        watchdog = MemoryWatchdog(pid, LIMIT, ["/dev/shm"])
        watchdog._check()
        found = watchdog.kills
        await asyncio.sleep(0)  # its task closes its folders
        watchdog.stop()
        return found

    with subprocess.Popen([*box, sys.executable, "-I", "-S", "-c", program], **pipes) as process:
        assert process.stdout.readline() == b"\n"
        assert asyncio.run(kills(json.loads(process.stderr.read1())["child-pid"])) == is_over
