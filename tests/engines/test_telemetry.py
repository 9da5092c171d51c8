"""Stats, health and the limits' events, on every engine."""

import contextlib
import re
import signal
from pathlib import Path

import psutil
import pytest

from sandbox_kernel import Sandbox
from sandbox_kernel.engines.docker import daemon as docker_daemon
from sandbox_kernel.engines.docker.address import DaemonAddress
from sandbox_kernel.engines.linux.cgroups import usage_from_docker_stats
from sandbox_kernel.engines.linux.namespaces import BoxNamespaces
from sandbox_kernel.wire.records import draft_name
from tests.support.sandboxes import refusal
from tests.support.waiting import eventually
from tests.support.world import processes_with

MIB = 1 << 20
BURN = "python3 -c 'import time\nwhile time.process_time() < 0.3: pass'"
THREADS = "python3 -c 'import threading as t, time\nwhile 1: t.Thread(target=time.sleep, args=[9], daemon=1).start()'"
HOLD = "python3 -c 'import time; hog = b\"x\" * ({} << 20); print(1, flush=True); time.sleep(600)' {}"


@pytest.fixture(scope="module")
def box(shared_world):
    shared_world.configure(memory="300M", processes=100, disk="20M")
    with Sandbox.create() as box:
        yield box


@contextlib.contextmanager
def holding(box, mebibytes):
    """Yields the process, as the host sees it where it can."""
    job = box.bg(HOLD.format(mebibytes, marker := f"held-in-{box.id}"))
    eventually(lambda: box.logs(job.id).output, 60)
    try:
        yield next(iter(processes_with(marker)), None)
    finally:
        box.kill(job.id)


def warnings(box):
    return {warning.reason: warning for warning in box.health().warnings}


def limits_met(box):
    return {event.details["limit"]: event.details for event in box.events(kind="limit-exceeded")}


def test_stats_follow_what_the_sandbox_does(box):
    before = box.stats()
    box.exec(f"{BURN}; head -c 3M /dev/urandom > three")
    with holding(box, 60):
        eventually(lambda: box.stats().memory - before.memory > 55 * MIB)  # a pod's figures come a moment later
        found = box.stats()
    assert found.cpu_seconds - before.cpu_seconds >= 0.25
    assert 55 * MIB < found.memory - before.memory < 150 * MIB
    assert (found.memory_limit, found.process_limit, found.disk_limit) == (300 * MIB, 100, 20 * MIB)
    assert found.processes > before.processes
    assert found.uptime > before.uptime
    eventually(lambda: 3 * MIB <= box.stats().disk < 5 * MIB)
    loose = {name for name, limit in box.status().limits.items() if not limit.enforced}
    assert set(found.best_effort) - {"cpu"} == loose - {"cpus"}
    assert (box.health().ok, warnings(box)) == (True, {})


@pytest.mark.engines("bubblewrap", "docker")
@pytest.mark.not_on("kubernetes", "a pod is measured in one way only")
def test_the_other_ways_to_measure_agree(box, shared_world, engine):
    box.exec(BURN)
    with holding(box, 60) as process:
        if engine == "docker":
            daemon = docker_daemon.connect(DaemonAddress(shared_world.daemon.url))
            container = re.search("[0-9a-f]{64}", str(BoxNamespaces(process.pid).groups()))[0]
            other = usage_from_docker_stats(daemon.stats(container))
        else:
            other = BoxNamespaces(process.pid).usage()
        found = box.stats()
    assert other.cpu_seconds == pytest.approx(found.cpu_seconds, rel=0.3)
    assert other.memory == pytest.approx(found.memory, rel=0.3)
    assert other.processes == pytest.approx(found.processes, abs=5)


@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_a_draft_counts_only_where_the_guest_could_have_written_it(box, engine):
    """Otherwise a synced file would count twice while its next version arrives."""
    before, name = box.stats().disk, draft_name()
    if engine == "kubernetes":
        (Path(box.status().workspace) / name).write_bytes(b"x" * 5 * MIB)
    else:
        box.exec(f"head -c 5M /dev/urandom > {name}")
    box.exec("head -c 1M /dev/urandom > other")
    eventually(lambda: round((box.stats().disk - before) / MIB) == (1 if engine == "kubernetes" else 6), 30)
    box.exec(f"rm -f other {name}")
    (Path(box.status().workspace) / name).unlink(missing_ok=True)
    eventually(lambda: box.stats().disk < before + MIB / 2)


@pytest.mark.slow
@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_health_warns_near_each_limit(box):
    eventually(lambda: box.stats().memory < 55 * MIB)  # a pod's figure may still count the last test's
    with holding(box, 275 - box.stats().memory // MIB):
        assert "`memory`" in eventually(lambda: warnings(box).get("near_memory")).hint
    box.exec(f"head -c {19 * MIB - box.stats().disk} /dev/zero > big")
    assert "of 20MiB" in eventually(lambda: warnings(box).get("near_disk")).message
    box.exec("rm big")
    job = box.bg(f"for n in $(seq {90 - box.stats().processes}); do sleep 600 & done; wait")
    assert "of 100" in eventually(lambda: warnings(box).get("near_processes")).message
    box.kill(job.id)
    eventually(lambda: not warnings(box))
    assert limits_met(box) == {}


@pytest.mark.slow
@pytest.mark.engines("bubblewrap", "docker", "podman", "kubernetes")
def test_each_limit_that_acts_is_an_event(box, engine):
    assert box.exec("python3 -c 'b\"x\" * (600 << 20)'").exit_code == 137
    assert limits_met(box) == {"memory": {"limit": "memory", "value": 300 * MIB, "times": 1}}
    if engine == "kubernetes":  # a pod has no such limit, so it is ended for passing ours
        assert "ran out of processes" in refusal(box.exec, "for n in $(seq 110); do sleep 600 & done; wait").message
        box.exec("true")
    else:
        box.exec(THREADS)
    assert limits_met(box)["processes"]["value"] == 100
    box.exec("head -c 11M /dev/zero > one; head -c 11M /dev/zero > two")
    assert eventually(lambda: limits_met(box).get("disk"))["used"] >= 20 * MIB
    box.exec("rm one two")


@pytest.mark.slow
@pytest.mark.engines("bubblewrap", "docker", "kubernetes")
def test_health_answers_for_a_stuck_box_and_a_lost_one(box):
    with holding(box, 1) as process:
        agent = next(parent for parent in process.parents() if is_first_in_its_box(parent))
    used = box.stats().cpu_seconds
    agent.send_signal(signal.SIGSTOP)
    try:
        found = box.health()
        assert (found.ok, found.warnings[0].reason, box.stats().state) == (False, "not_answering", "running")
    finally:
        agent.kill()
    eventually(lambda: "sandbox_lost" in warnings(box))
    assert (box.stats().state, box.stats().memory) == ("stopped", 0)
    box.exec("true")
    assert box.health().ok
    assert box.stats().cpu_seconds > used


def is_first_in_its_box(process: psutil.Process):
    with open(f"/proc/{process.pid}/status") as lines:
        return any(line.startswith("NSpid") and line.split()[2:][-1:] == ["1"] for line in lines)
