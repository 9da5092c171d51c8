"""An idle sandbox's proportional memory (PSS), beside that of an idle kernel with no sandbox."""

import contextlib
import os
import statistics
from typing import Any

import psutil

from sandbox_kernel import Sandbox

from .contenders import PLAIN, connected, execute, running
from .measure import MIB, report
from .rig import KERNEL, Rig, User, spare_memory


def run(rig: Rig, rounds: int) -> list[bool]:
    met = []
    # With the pool off there is no spare, so nothing has to be taken off, and no page is shared with one.
    for engine, user in rig.users(pool=0):
        with user:
            ours, plain, gateway, spare = zip(*(_sample(user) for _ in range(rounds)), strict=True)
        assert not any(spare)
        met.append(report(f"idle memory, {engine}", list(ours), PLAIN, list(plain), 1.35, unit="MiB"))
        print(f"  The gateway, which all sandboxes share, has {statistics.median(gateway) / MIB:.1f} MiB.")
    with User(pool=1, engine="bubblewrap") as user:
        whole, _, _, spared = _sample(user)
    print(
        f"  With the pool on, a sandbox has {whole / MIB:.1f} MiB in all, and says {spared / MIB:.1f} is its spare's."
    )
    return met


def _sample(user: User) -> tuple[float, float, float, float]:
    """Both kernels run at once, so that each has the same share of the libraries."""
    with running(KERNEL, user.workspace) as ours, running("python3", user.workspace) as plain:
        for manager in (ours, plain):
            with connected(manager.client()) as client:
                execute(client, "1 + 1")
        with Sandbox.connect(str(ours.kernel_id)) as box:
            namespace = box.exec(["readlink", "/proc/self/ns/pid"]).stdout.strip()
            user.await_spare(box.id)
            user.settle()
            spare = spare_memory(box)
        provisioner: Any = plain.provisioner
        return _pss(_box(namespace)), _pss([psutil.Process(provisioner.pid)]), _pss(user.gateways()), spare


def _box(namespace: str) -> list[psutil.Process]:
    """All that is in the box, and what holds it from outside: bubblewrap itself, or containerd's shim."""
    inside = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                inside.append(process)
    assert len(inside) >= 2, "the agent and the kernel"
    return list({*inside, *(psutil.Process(process.ppid()) for process in inside)})


def _pss(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes)
