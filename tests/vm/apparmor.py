"""Run by scripts/test-apparmor as root of a throwaway machine, whose packages and profiles it changes.

Ubuntu's kernel leaves a program that has no profile without capabilities in its user namespaces. Debian's has no such
switch, so `restricted` does that to a login, and a plain file stands for the switch. The rest is real.
"""

import contextlib
import json
import shlex
import types
from pathlib import Path

import docker
import pexpect
import pytest

from sandbox_kernel.engines.bubblewrap import diagnosis
from tests.support import nested
from tests.support.container_checks import CONFINED
from tests.vm.throwaway import shell

RESTRICTED = """
abi <abi/4.0>,
profile restricted flags=(attach_disconnected, mediate_deleted) {
  network, unix, ptrace, signal, dbus, mqueue, io_uring, userns, mount, umount, pivot_root,
  /{**,} rwlkm,
  /** pix,
  /usr/bin/sudo ux,
}
"""
PROFILE = Path("/etc/apparmor.d/bwrap-userns-restrict")
PASSWORD = "open sesame"
APPARMOR = ("--security-opt", "apparmor=sandbox-kernel-nested")
WARM = {**CONFINED, "warm": True, "name server": True, "outlives a replaced file": True}


@pytest.fixture(scope="module", autouse=True)
def like_ubuntu():
    shell(f"useradd --create-home --groups sudo ada && echo 'ada:{PASSWORD}' | chpasswd")
    shell(f"echo {shlex.quote(RESTRICTED)} | apparmor_parser --replace")
    shell("echo 1 >/etc/restriction")
    shell(f"sed -i 's|{diagnosis._RESTRICTION}|/etc/restriction|' {diagnosis.__file__}")
    shell(f"python3 -m py_compile {diagnosis.__file__}")


def as_ada(command, profile="restricted"):
    line = f"PATH=/opt/venv/bin:/usr/bin:/bin PYTHONPATH=/opt exec aa-exec --profile {profile} -- {command}"
    return f"runuser --login ada --session-command {shlex.quote(line)}"


def visit(function, profile="restricted"):
    call = f"import json; from tests.support import container_checks; print(json.dumps(container_checks.{function}()))"
    return json.loads(shell(as_ada(f"python -c {shlex.quote(call)}", profile)).stdout.splitlines()[-1])


def fix(answer):
    """Its status, what it proposed, and what it said after the answer."""
    with pexpect.spawn("sh", ["-c", as_ada("jupyter sandbox doctor --fix")], encoding="utf-8", timeout=900) as terminal:
        terminal.expect_exact("Run them? [y/N]")
        proposed = [line.split()[1] for line in terminal.before.splitlines() if line.startswith("    sudo ")]
        terminal.sendline(answer)
        if answer == "y":
            terminal.expect("password for ada")
            terminal.sendline(PASSWORD)
        said = terminal.read()
    print(said)
    return terminal.exitstatus, proposed, said


def is_loaded():
    return "bwrap (enforce)" in Path("/sys/kernel/security/apparmor/profiles").read_text().splitlines()


def test_doctor_installs_bubblewrap_and_its_profile_only_when_told_to():
    commands = ["apt-get", "apt-get", "install", "apparmor_parser"]
    assert fix("")[:2] == (1, commands)
    assert (Path("/usr/bin/bwrap").exists(), PROFILE.exists(), is_loaded()) == (False, False, False)
    status, proposed, said = fix("y")
    assert (status, proposed, "will start" in said, is_loaded()) == (0, commands, True, True)


@pytest.fixture
def installed():
    shell("apt-get install --yes --no-install-recommends bubblewrap apparmor-profiles")
    shell(f"cp {diagnosis._SHIPPED} {PROFILE} && apparmor_parser --replace {PROFILE}")


def test_with_no_profile_no_kernel_starts_and_doctor_adds_it(installed):
    shell(f"apparmor_parser --remove {PROFILE} && rm {PROFILE}")
    seen = visit("refusal")
    print(seen)
    assert (seen["reason"], seen["left"]) == ("engine_unavailable", [])
    assert "AppArmor" in seen["hint"]
    assert "doctor --fix" in seen["hint"]
    assert fix("y")[:2] == (0, ["install", "apparmor_parser"])
    assert is_loaded()


def test_the_profile_confines_the_guest(installed):
    code = "from sandbox_kernel import Sandbox\nwith Sandbox.create() as box:\n"
    code += " print(box.exec('cat /proc/self/attr/current').stdout)"
    assert "unpriv_bwrap (enforce)" in shell(as_ada(f"python -c {shlex.quote(code)}")).stdout


def test_under_the_profile_a_kernel_starts_warm_and_is_confined(installed):
    seen = visit("notebook_in_a_new_folder", "unconfined")
    assert {**seen, "enforced": []} == WARM


def test_where_apparmor_refuses_the_helper_it_starts_cold_and_is_as_confined(installed):
    seen = visit("notebook_in_a_new_folder")
    assert {**seen, "enforced": []} == {**WARM, "warm": False, "outlives a replaced file": False}


@pytest.fixture(scope="module")
def dockerd():
    Path("/etc/docker/daemon.json").write_text('{"bridge": "none", "iptables": false}')
    shell("systemctl restart docker")
    shell("apparmor_parser -r deploy/nested/apparmor")
    url = "unix:///run/docker.sock"
    with contextlib.closing(docker.APIClient(url, timeout=300)) as api:
        yield types.SimpleNamespace(url=url, api=api)


def test_in_a_container_with_our_profile_a_kernel_starts_warm_and_is_confined(dockerd):
    label = nested.run(dockerd, nested.options(), "cat", "/proc/self/attr/current").stdout
    assert label.strip() == "sandbox-kernel-nested (enforce)"
    assert nested.visit(dockerd, nested.options(), "notebook_in_a_new_folder") == WARM


def test_with_dockers_own_profile_no_kernel_starts_and_the_error_names_ours(dockerd):
    seen = nested.visit(dockerd, nested.options(APPARMOR), "refusal")
    assert (seen["reason"], seen["left"]) == ("engine_unavailable", [])
    assert " ".join(APPARMOR) in seen["hint"]
