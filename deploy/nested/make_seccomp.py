"""Prints seccomp.json: the system calls of a container in which Jupyter starts bubblewrap sandboxes.

    python deploy/nested/make_seccomp.py > deploy/nested/seccomp.json

A profile replaces the runtime's default and cannot extend it. So this one begins with the sandboxes' own list, which
lies within that default. It uses only the keys of the OCI specification, which Docker and Kubernetes both read.
"""

import errno
import json
from typing import Any

from sandbox_kernel.engines.linux.seccomp import ALLOWED, NEW_NAMESPACE

# Docker's default has these as well. Sandboxes do without them, but the container's other programs may not.
ORDINARY = ("adjtimex", "clock_adjtime", "openat2", "socketpair")
# The rest is what this adds to the default.
FOR_BUBBLEWRAP = ("mount", "pivot_root", "sethostname", "umount2")
FOR_RUNNING_BOXES = ("fsconfig", "fsmount", "fsopen", "mount_setattr", "move_mount", "open_tree", "setns")
"""The calls that mount a folder in a warm box, and that protect a replaced file again."""

_NEW_USER, _NEW_MOUNTS, _VSOCK = 0x10000000, 0x20000, 40


def _allow(*names: str, **first_argument: int | str) -> dict[str, Any]:
    rule = {"names": sorted(names), "action": "SCMP_ACT_ALLOW"}
    return {**rule, "args": [{"index": 0, **first_argument}]} if first_argument else rule


def profile() -> dict[str, Any]:
    rules = [
        _allow(*ALLOWED, *ORDINARY),
        # Every family below AF_VSOCK, which reaches a virtual machine's host.
        _allow("socket", op="SCMP_CMP_LT", value=_VSOCK),
        *(_allow("personality", op="SCMP_CMP_EQ", value=persona) for persona in (0, 0xFFFFFFFF)),
        # A filter cannot see clone3's flags. With this answer the C library uses clone.
        {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
        _allow("clone", op="SCMP_CMP_MASKED_EQ", value=NEW_NAMESPACE, valueTwo=0),
        # Every namespace at once, as a sandbox has.
        _allow("clone", op="SCMP_CMP_MASKED_EQ", value=NEW_NAMESPACE, valueTwo=NEW_NAMESPACE),
        *(_allow("unshare", op="SCMP_CMP_EQ", value=kind) for kind in (_NEW_USER, _NEW_MOUNTS)),
        _allow(*FOR_BUBBLEWRAP),
        _allow(*FOR_RUNNING_BOXES),
    ]
    return {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}


if __name__ == "__main__":
    print(json.dumps(profile(), indent=2))
