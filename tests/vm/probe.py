"""Confines a process that goes past two limits and dies, and prints what `Cgroups` then knows."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbox_kernel.engines.base import Limits
from sandbox_kernel.engines.linux.cgroups import Cgroups

GREEDY = """
import threading
input()
try:
    for _ in range(20):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
except RuntimeError:
    pass
b"x" * (200 << 20)
"""

with tempfile.TemporaryDirectory() as notes:
    groups = Cgroups("sandbox-kernel-probe", Path(notes))
    with subprocess.Popen([sys.executable, "-I", "-c", GREEDY], stdin=subprocess.PIPE) as process:
        groups.confine(process.pid, Limits(memory=100_000_000, cpus=0.75, processes=10))
        process.communicate(b"\n")
    # Time for systemd to remove the group, if nothing keeps it.
    time.sleep(2)
    groups.remove()
    print(json.dumps([sorted(groups.enforced), process.returncode, groups.memory_kills(), groups.process_refusals()]))
