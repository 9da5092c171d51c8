"""Run by scripts/test-cgroup2 as root of a throwaway machine, whose users and services it changes."""

import contextlib
import json
import os
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.vm.throwaway import shell

TREE = Path("/sys/fs/cgroup")
ALL = ["cpus", "memory", "processes"]
PROBE = "/opt/venv/bin/python /opt/tests/vm/probe.py"
SETTINGS = '[profiles.default]\nengine = "bubblewrap"\nprocesses = 64\n'
FORK = """
import os, signal, sys
children = []
try:
    while len(children) < int(sys.argv[1]):
        children.append(os.fork() or signal.pause())
except BlockingIOError:
    pass
for child in children:
    os.kill(child, 9)
    os.waitpid(child, 0)
print(len(children))
"""
SPIN = """
import time
wall, cpu = time.monotonic(), time.process_time()
while time.process_time() < cpu + 2:
    pass
print(f"used {(time.process_time() - cpu) / (time.monotonic() - wall):.2f} of a core")
"""


def eventually(look, wanted):
    deadline = time.monotonic() + 60
    while look() != wanted and time.monotonic() < deadline:
        time.sleep(0.5)
    assert look() == wanted


def groups():
    return [Path(folder) for folder, _, _ in os.walk(TREE) if Path(folder).name.startswith("sandbox-kernel-")]


def counter(group, file, key):
    return int(dict(line.split() for line in (group / file).read_text().splitlines())[key])


class User:
    def __init__(self, name, logs_in=True):
        """Only a login starts a user manager."""
        shell(f"id {name} || useradd -m {name}")
        self.name, self.uid = name, int(shell(f"id -u {name}").stdout)
        self._become = f"runuser -l {name} -c" if logs_in else f"runuser -u {name} -- sh -c"
        self.run(f"mkdir -p ~/.jupyter && printf %s {shlex.quote(SETTINGS)} >~/.jupyter/sandbox.toml")

    def run(self, command, check=True):
        return shell(f"{self._become} {shlex.quote(command)}", check)

    def sandbox(self, *words, check=True):
        return self.run(f"PATH=/opt/venv/bin:$PATH jupyter sandbox {shlex.join(words)}", check)

    def python(self, code, *arguments):
        return self.sandbox("exec", "x", "--timeout", "5m", "--", "python", "-c", code, *arguments, check=False)

    def enforced(self):
        limits = json.loads(self.sandbox("status", "x", "--json").stdout)["limits"]
        return sorted(name for name, limit in limits.items() if limit["enforced"])

    def leftovers(self):
        manager = "--user" if self.uid else "--system"
        units = self.run(f"systemctl {manager} list-units --all --no-legend 'sandbox-kernel-*'").stdout
        return [*groups(), *units.splitlines()]

    @contextlib.contextmanager
    def box(self, cpus="0.5"):
        self.sandbox("create", "x", "--memory", "200M", "--cpus", cpus, "--lifetime", "1h")
        try:
            yield
        finally:
            self.sandbox("destroy", "x", check=False)


@pytest.fixture(scope="class", params=["user", "root"])
def user(request):
    return User(request.param)


@pytest.fixture(scope="class")
def group(user):
    with user.box():
        (group,) = groups()
        yield group


class TestLimits:
    def test_status_says_that_all_are_enforced(self, user, group):
        print(f"\n{group}\n{user.sandbox('status', 'x').stdout}")
        assert user.enforced() == ALL
        assert group.relative_to(TREE).parts[0] == ("user.slice" if user.uid else "system.slice")

    def test_too_much_memory_ends_one_process_and_the_box_goes_on(self, user, group):
        members = (group / "cgroup.procs").read_text()
        assert user.python("b'x' * (100 << 20)").returncode == 0
        assert user.python("b'x' * (300 << 20)").returncode == 128 + signal.SIGKILL
        assert counter(group, "memory.events", "oom_kill") == 1
        assert user.python("print(6 * 7)").stdout == "42\n"
        assert (group / "cgroup.procs").read_text() == members

    def test_too_many_processes_are_refused(self, user, group):
        assert user.python(FORK, "20").stdout == "20\n"
        assert counter(group, "pids.events", "max") == 0
        started = int(user.python(FORK, "100").stdout)
        print(f"started {started} of 100")
        assert 20 <= started < 64
        assert counter(group, "pids.events", "max") == 1

    def test_a_busy_process_is_throttled(self, user, group):
        before = counter(group, "cpu.stat", "nr_throttled")
        print(user.python(SPIN).stdout)
        assert counter(group, "cpu.stat", "nr_throttled") > before


class TestEnds:
    def test_a_roomy_box_is_not_throttled_and_leaves_nothing_even_after_a_memory_kill(self, user):
        with user.box(cpus="4"):
            (group,) = groups()
            print(user.python(SPIN).stdout)
            assert counter(group, "cpu.stat", "nr_throttled") == 0
            assert user.python("b'x' * (300 << 20)").returncode == 128 + signal.SIGKILL
            assert len(user.leftovers()) == 2
        eventually(user.leftovers, [])

    def test_a_killed_gateway_leaves_nothing(self, user):
        with user.box():
            (group,) = groups()
            members = [Path("/proc", pid, "stat").read_text() for pid in (group / "cgroup.procs").read_text().split()]
            (gateway,) = (int(stat.split()[3]) for stat in members if " (cat) " in stat)
            os.kill(gateway, signal.SIGKILL)
            eventually(user.leftovers, [])

    def test_the_counts_outlive_the_last_process(self, user):
        assert json.loads(user.run(PROBE).stdout) == [ALL, -signal.SIGKILL, 1, 1]
        eventually(user.leftovers, [])


def test_a_controller_that_is_not_delegated_is_best_effort():
    user = User("thrifty")
    override = Path(f"/etc/systemd/system/user@{user.uid}.service.d/delegate.conf")
    override.parent.mkdir()
    override.write_text("[Service]\nDelegate=\nDelegate=memory pids\n")
    # A controller that any sibling uses is there for all of them.
    shell("systemctl stop 'user@*.service' && systemctl daemon-reload")
    with user.box():
        assert user.enforced() == ["memory", "processes"]


def test_a_user_with_no_manager_gets_best_effort():
    user = User("service", logs_in=False)
    with user.box():
        assert (user.enforced(), groups()) == ([], [])


def test_a_hung_manager_means_best_effort_and_leaves_nothing():
    user = User("patient")
    shell(f"loginctl enable-linger {user.name}")
    user.run("busctl --user status")
    manager = int(shell(f"systemctl show --value -p MainPID user@{user.uid}.service").stdout)
    os.kill(manager, signal.SIGSTOP)
    with user.box():
        os.kill(manager, signal.SIGCONT)
        assert user.enforced() == []
        assert user.python("print(6 * 7)").stdout == "42\n"
    eventually(user.leftovers, [])


@pytest.mark.parametrize(("flags", "offered"), [("--fork", "True"), ("--fork --pid", "False")])
def test_a_manager_is_asked_only_if_it_shares_our_pids(flags, offered):
    code = "from sandbox_kernel.engines.linux.cgroups import Path, SystemdScope; "
    code += "print(bool(SystemdScope.find('x', Path('/'))))"
    assert shell(f"unshare {flags} /opt/venv/bin/python -c {shlex.quote(code)}").stdout.strip() == offered


def test_without_systemd_a_group_is_made_below_our_own():
    (TREE / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    script = f"mount -t tmpfs none /run/systemd && echo $$ >{TREE}/cgroup.procs && {PROBE}"
    assert json.loads(shell(f"unshare --mount sh -c {shlex.quote(script)}").stdout) == [ALL, -signal.SIGKILL, 1, 1]
    assert groups() == []
