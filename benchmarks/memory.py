"""An idle sandbox's proportional memory (PSS), beside that of an idle kernel with no sandbox."""

import contextlib
import os
import statistics
from typing import Any

import psutil

from sandbox_kernel import Sandbox

from .contenders import PLAIN, connected, execute, running
from .measure import MIB, report
from .rig import KERNEL, Rig, User


def run(rig: Rig, rounds: int) -> list[bool]:
    met = []
    # With the pool off there is no warm kernel, whose memory would have to be subtracted and would share pages.
    for engine, user in rig.users(pool=0):
        with user:
            samples = [_sample(user) for _ in range(rounds)]
        assert not any(sample["warm_kernel"] for sample in samples)
        ours = [sample["inside"] + sample["outside"] for sample in samples]
        met.append(report(f"idle memory, {engine}", ours, PLAIN, [sample["plain"] for sample in samples], 1.35, "MiB"))
        usual = {part: statistics.median(sample[part] for sample in samples) / MIB for part in samples[0]}
        print(
            f"  {usual['inside']:.1f} MiB ({usual['inside'] / usual['plain']:.2f}x) is in the box, and "
            f"{usual['outside']:.1f} is the engine's process for it. "
            f"The gateway, which all boxes share, has {usual['gateway']:.1f}."
        )
    with User(pool=1, engine="bubblewrap") as user:
        sample = _sample(user)
    whole = sample["inside"] / MIB
    warm_kernel = sample["warm_kernel"] / MIB
    print(f"  With the pool on a box has {whole:.1f} MiB, and says that {warm_kernel:.1f} is its warm kernel's.")
    return met


def _sample(user: User) -> dict[str, float]:
    """Measure both kernels while they run together, so that each has the same share of the libraries."""
    with running(KERNEL, user.workspace) as ours, running("python3", user.workspace) as plain:
        for manager in (ours, plain):
            with connected(manager.client()) as client:
                execute(client, "1 + 1")
        with Sandbox.connect(str(ours.kernel_id)) as sandbox:
            namespace = sandbox.exec(["readlink", "/proc/self/ns/pid"]).stdout.strip()
            user.wait_for_warm_kernel(sandbox.id)
            user.settle()
            warm_kernel = sandbox.stats().spare_memory
        provisioner: Any = plain.provisioner
        inside = _processes_in(namespace)
        holders = {psutil.Process(process.ppid()) for process in inside}  # bubblewrap, or containerd's shim
        groups = {
            "inside": inside,
            "outside": holders - inside,
            "plain": {psutil.Process(provisioner.pid)},
            "gateway": set(user.gateways()),
        }
        sizes = {name: sum(process.memory_full_info().pss for process in group) for name, group in groups.items()}
        return {**sizes, "warm_kernel": warm_kernel}


def _processes_in(namespace: str) -> set[psutil.Process]:
    inside = set()
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                inside.add(process)
    assert len(inside) >= 2, "the agent and the kernel"
    return inside
