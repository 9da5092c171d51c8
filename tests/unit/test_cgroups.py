"""Control groups, against a machine that is only a folder. scripts/test-cgroup2 has the real kernel and systemd."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from sandbox_kernel.engines.base import Limits
from sandbox_kernel.engines.linux import cgroups

PID = 4242
LIMITS = Limits(memory=200_000_000, cpus=0.5, processes=64)
ALL = {"memory", "processes", "cpus"}
SCOPE = "app.slice/box.scope"
V2_FILES = {"memory.max": "199999488", "memory.swap.max": "0", "pids.max": "64", "cpu.max": "50000 100000"}
# The 14th and 15th of busctl's arguments are the pids.
MOVE = f"""for pid in "${{14}}" "${{15}}"; do mkdir -p proc/$pid; echo 0::/{SCOPE} >proc/$pid/cgroup; done"""


class Machine:
    def __init__(self, root):
        self.root = root
        self.tree = root / "sys/fs/cgroup"
        self.notes = root / "notes"
        self.notes.mkdir()
        self.bus = socket.socket(socket.AF_UNIX)
        self.groups = cgroups.Cgroups("box", self.notes, root)

    def write(self, folder, files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            if text is not None:
                (folder / name).write_text(f"{text}\n")

    def read(self, folder):
        return {file.name: file.read_text() for file in (self.tree / folder).iterdir()}

    def v1(self, moves=True):
        names = {"memory": "memory", "pids": "pids", "cpu": "cpu,cpuacct"}
        for controller in names:
            (self.tree / controller / "own").mkdir(parents=True)
        for process, path in (("self", "/own"), (PID, "/own/box" if moves else "/own")):
            lines = [*(f"1:{listed}:{path}" for listed in names.values()), "0::/"]
            self.write(self.root / f"proc/{process}", {"cgroup": "\n".join(lines)})

    def v2(self, available="cpu memory pids", moves=True):
        self.write(self.tree, {"cgroup.controllers": "cpu memory pids"})
        self.write(self.tree / "own", {"cgroup.subtree_control": available})
        self.write(self.root / "proc/self", {"cgroup": "0::/own"})
        self.write(self.root / f"proc/{PID}", {"cgroup": "0::/own/box" if moves else "0::/own"})

    def systemd(self, start=MOVE, get="true", files=V2_FILES, bus="run/user/1000/bus"):
        """`start` and `get` are what busctl does for StartTransientUnit and GetUnit."""
        self.v2(moves=False)
        self.write(self.tree / SCOPE, files)
        (self.root / "run/systemd/system").mkdir(parents=True)
        (self.root / bus).parent.mkdir(parents=True)
        self.bus.bind(str(self.root / bus))
        self.bus.listen()
        script = f'#!/bin/sh\ncd {self.root}; echo "$*" >>calls\nif [ $6 = GetUnit ]; then {get}; else {start}; fi'
        self.write(self.root / "usr/bin", {"busctl": script})
        (self.root / "usr/bin/busctl").chmod(0o755)

    def confine(self):
        self.groups.confine(PID, LIMITS)
        return self.groups.enforced

    def calls(self):
        log = self.root / "calls"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    # A group's files do not stand in the way of its removal.
    monkeypatch.setattr(Path, "rmdir", shutil.rmtree)
    # Only the tests of giving up may depend on how busy this host is.
    monkeypatch.setattr(cgroups, "_SCOPE_TIMEOUT", 60)
    # Not tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as root:
        machine = Machine(Path(root))
        with machine.bus:
            yield machine
        machine.groups.remove()


@pytest.fixture
def new_children():
    before = set(psutil.Process().children())
    return lambda: [child.pid for child in set(psutil.Process().children()) - before]


def test_v1_has_a_group_for_each_controller_below_our_own(machine):
    machine.v1()
    assert machine.confine() == ALL
    assert [machine.read(f"{controller}/own/box") for controller in ("memory", "pids", "cpu")] == [
        {"memory.limit_in_bytes": "200000000", "memory.memsw.limit_in_bytes": "200000000", "cgroup.procs": "4242"},
        {"pids.max": "64", "cgroup.procs": "4242"},
        {"cpu.cfs_period_us": "100000", "cpu.cfs_quota_us": "50000", "cgroup.procs": "4242"},
    ]


def test_a_v1_controller_that_refuses_is_left_out(machine):
    machine.v1()
    shutil.rmtree(machine.tree / "cpu")
    assert machine.confine() == {"memory", "processes"}


def test_v2_without_systemd_has_one_group_below_our_own(machine):
    machine.v2()
    assert machine.confine() == ALL
    assert machine.read("own/box") == {**V2_FILES, "memory.max": "200000000", "cgroup.procs": "4242"}


@pytest.mark.parametrize(("available", "enforced"), [("cpuset memory pids", {"memory", "processes"}), ("", set())])
def test_v2_uses_only_the_controllers_available_below_us(machine, available, enforced):
    machine.v2(available)
    assert machine.confine() == enforced
    assert (machine.tree / "own/box").exists() == bool(enforced)


@pytest.mark.parametrize("version", [Machine.v1, Machine.v2])
def test_a_group_that_the_process_is_not_in_does_not_count(machine, version):
    version(machine, moves=False)
    machine.write(machine.tree / "own", V2_FILES)
    assert machine.confine() == set()


def test_a_machine_with_no_control_groups_enforces_nothing(machine):
    assert machine.confine() == set()
    assert (machine.groups.memory_kills(), machine.groups.process_refusals()) == (0, None)


@pytest.mark.parametrize("version", [Machine.v1, Machine.v2])
@pytest.mark.parametrize("swept", [False, True])
def test_nothing_is_left_after_removal_or_a_sweep(machine, version, swept):
    version(machine)
    machine.confine()
    assert list(machine.tree.rglob("box"))
    cgroups.sweep(machine.notes) if swept else machine.groups.remove()
    assert [*machine.tree.rglob("box"), *machine.notes.iterdir()] == []


@pytest.mark.parametrize(("uid", "bus"), [(1000, "run/user/1000/bus"), (0, "run/dbus/system_bus_socket")])
def test_the_users_own_manager_is_asked_for_a_scope(machine, monkeypatch, new_children, uid, bus):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    machine.systemd(bus=bus)
    assert machine.confine() == ALL
    (keeper,) = new_children()
    assert machine.calls() == [
        f"--address=unix:path={machine.root / bus} call org.freedesktop.systemd1 /org/freedesktop/systemd1"
        " org.freedesktop.systemd1.Manager StartTransientUnit ssa(sv)a(sa(sv)) box.scope fail"
        f" 8 PIDs au 2 4242 {keeper} MemoryMax t 200000000 MemorySwapMax t 0 TasksMax t 64"
        " CPUQuotaPerSecUSec t 500000 Delegate b true CollectMode s inactive-or-failed KillSignal i 9 0"
    ]
    machine.groups.remove()
    assert new_children() == []


@pytest.mark.parametrize(
    ("file", "text", "lost"),
    [
        ("cpu.max", None, {"cpus"}),
        ("cpu.max", "max 100000", {"cpus"}),
        ("cpu.max", "50000 50000", {"cpus"}),
        ("cpu.max", "5000 10000", set()),
        ("memory.max", None, {"memory"}),
        ("memory.max", "max", {"memory"}),
        ("memory.max", "200003584", {"memory"}),
        ("memory.swap.max", "max", {"memory"}),
        ("memory.swap.max", None, set()),
        ("pids.max", "max", {"processes"}),
        ("pids.max", "65", {"processes"}),
        ("pids.max", "63", set()),
    ],
)
def test_only_what_the_scope_really_has_is_enforced(machine, file, text, lost):
    machine.systemd(files={**V2_FILES, file: text})
    assert machine.confine() == ALL - lost


def test_a_job_that_runs_after_the_reply_is_waited_for(machine):
    machine.systemd(start='echo "$@" >job', get=f"set -- $(cat job); {MOVE}")
    assert machine.confine() == ALL


@pytest.mark.parametrize(
    ("start", "get", "calls"), [("exit 1", "true", 1), ("true", "exit 1", 2)], ids=["refused", "failed job"]
)
def test_a_failure_enforces_nothing_and_is_not_waited_out(machine, new_children, start, get, calls):
    machine.systemd(start, get)
    assert machine.confine() == set()
    assert (len(machine.calls()), new_children()) == (calls, [])
    assert not (machine.tree / "own/box").exists()


@pytest.mark.parametrize(
    ("start", "get"),
    [("exec sleep 600", "true"), ("true", "exec sleep 600"), ("true", "true")],
    ids=["no reply", "no second reply", "job never runs"],
)
def test_a_hang_is_given_up_on(machine, monkeypatch, new_children, start, get):
    monkeypatch.setattr(cgroups, "_SCOPE_TIMEOUT", 0.5)
    machine.systemd(start, get)
    assert machine.confine() == set()
    assert new_children() == []


@pytest.mark.parametrize("missing", ["run/systemd/system", "run/user/1000/bus", "usr/bin/busctl"])
def test_with_no_manager_to_ask_the_group_is_made_directly(machine, missing):
    machine.systemd()
    machine.v2()
    (machine.root / missing).rename(machine.root / "gone")
    assert machine.confine() == ALL
    assert machine.calls() == []


def test_removal_waits_for_the_scope_to_empty_and_leaves_its_folder_to_systemd(machine, monkeypatch):
    machine.systemd(files={**V2_FILES, "cgroup.events": "populated 1"})
    machine.confine()
    events = machine.tree / SCOPE / "cgroup.events"
    monkeypatch.setattr(cgroups.time, "sleep", lambda _: events.write_text("populated 0"))
    machine.groups.remove()
    assert events.read_text() == "populated 0"


def test_systemd_is_not_asked_on_v1(machine):
    machine.systemd()
    (machine.tree / "cgroup.controllers").unlink()
    machine.v1()
    assert machine.confine() == ALL
    assert machine.calls() == []


@pytest.mark.parametrize(
    ("version", "memory", "pids"),
    [
        (Machine.v1, "memory/own/box/memory.oom_control", "pids/own/box/pids.events"),
        (Machine.v2, "own/box/memory.events", "own/box/pids.events"),
        (Machine.systemd, f"{SCOPE}/memory.events", f"{SCOPE}/pids.events"),
    ],
)
def test_counts_follow_the_kernel_and_outlive_the_group(machine, version, memory, pids):
    def counts():
        return machine.groups.memory_kills(), machine.groups.process_refusals()

    version(machine)
    machine.confine()
    machine.write(machine.tree, {memory: "max 9\noom_kill 0", pids: "max 0"})
    assert counts() == (0, 0)
    machine.write(machine.tree, {memory: "max 9\noom_kill 1", pids: "max 2"})
    assert counts() == (1, 2)
    machine.write(machine.tree, {memory: "max 9\noom_kill 3", pids: "max 4"})
    machine.groups.remove()
    shutil.rmtree(machine.tree)
    assert counts() == (3, 4)


def test_refusals_are_unknown_where_no_group_limits_processes(machine):
    machine.systemd(files={**V2_FILES, "pids.max": "max", "pids.events": "max 2"})
    machine.confine()
    assert machine.groups.process_refusals() is None
